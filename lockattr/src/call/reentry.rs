//! Re-entry along the call tree.
//!
//! While a locked body is being polled, its frame is the current one, so a call that it awaits
//! finds the holds above it and a spawned task finds none. Calls that share a hold still take turns
//! at each key. Each takes its `Turn` at the `Gate` of the nearest caller that has the key, and has a
//! gate of its own for the calls inside it, so the work of entering does not grow with the depth.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::task;
use tokio::time::Instant;

use super::request::Request;
use crate::env;
use crate::lease::{Lease, Retained};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::{Limit, Wait};
use crate::types::time::timeout_at;

tokio::task_local! {
    static CURRENT: (Arc<Frame>, Reach);
}

/// Which of the calls on this thread are inside the current frame.
#[derive(Clone, Copy)]
enum Reach {
    All,
    /// A blocking body can drive a runtime, whose tasks then run on its thread.
    Task(Option<task::Id>),
}

/// One locked call.
pub(super) struct Frame {
    parent: Option<Arc<Frame>>,
    /// Over the keys that it took itself.
    own: Option<Lease>,
    gates: OnceLock<Box<Gates>>,
    /// At the keys that it inherits, in key order.
    turns: Box<[Arc<Turn>]>,
}

type Gates = Mutex<HashMap<Key, Arc<Gate>>>;

/// A read-write lock among the calls directly inside one holder of a key.
#[derive(Default)]
struct Gate {
    /// In order of arrival.
    visitors: Mutex<BTreeMap<u64, Visitor>>,
    left: Notify,
}

#[derive(Clone, Copy)]
struct Visitor {
    reads: bool,
    is_inside: bool,
}

/// A visitor's entry at a gate, removed on drop.
struct Visit(Arc<Gate>, u64);

/// A nested call's right to one key. It lasts until the calls inside that one have ended too.
pub(super) struct Turn {
    key: Key,
    lease: Lease,
    reads: bool,
    /// The turn of the caller that it inherits the key from, unless that one took the key itself.
    outer: Option<Arc<Turn>>,
    /// At the nearest gate, and for a write inside reads, at each of theirs too.
    visits: Vec<Visit>,
    inner: Arc<Gate>,
}

/// Where a call finds a key that its callers hold.
enum Source<'a> {
    Owner(&'a Frame, &'a Lease),
    Turn(&'a Arc<Turn>),
}

impl Frame {
    pub(super) fn current() -> Option<Arc<Self>> {
        let reached = |(frame, reach): &(Arc<Self>, Reach)| match reach {
            Reach::Task(task) if *task != task::try_id() => None,
            _ => Some(frame.clone()),
        };
        CURRENT.try_with(reached).ok()?
    }

    pub(super) fn new(
        parent: Option<Arc<Self>>,
        own: Option<Lease>,
        turns: Vec<Arc<Turn>>,
    ) -> Arc<Self> {
        Arc::new(Self { parent, own, gates: OnceLock::new(), turns: turns.into() })
    }

    pub(super) fn scope<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope((self.clone(), Reach::All), poll)
    }

    pub(super) fn scope_blocking<T>(self: &Arc<Self>, body: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope((self.clone(), Reach::Task(task::try_id())), body)
    }

    /// The keys that it inherits, and the lease of each.
    pub(super) fn inherited(&self) -> impl Iterator<Item = (&Key, &Lease)> {
        self.turns.iter().map(|turn| (&turn.key, &turn.lease))
    }

    /// Makes `future` a call inside `frame`, on whichever task or thread it is polled.
    pub(super) fn carry<F: Future>(
        frame: Option<Arc<Self>>,
        future: F,
    ) -> impl Future<Output = F::Output> {
        match frame {
            Some(frame) => CURRENT.scope((frame, Reach::All), future).left_future(),
            None => future.right_future(),
        }
    }

    /// Keeps its locks held, and those of the calls above it.
    pub(super) fn retain_all(&self) -> Vec<Retained> {
        self.leases().map(Lease::retain).collect()
    }

    /// One for each hold that it or a call above it has taken.
    pub(super) fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.chain().filter_map(|frame| frame.own.as_ref())
    }

    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |frame| frame.parent.as_deref())
    }

    fn source(&self, request: &Request, key: &str) -> Option<Source<'_>> {
        let is_ours = |lease: &Lease| Arc::ptr_eq(lease.hold().watchdog(), &request.core.watchdog);
        self.chain().find_map(|frame| {
            let turn = frame
                .turns
                .binary_search_by(|turn| (*turn.key).cmp(key))
                .ok()
                .map(|at| &frame.turns[at]);
            let own = || frame.own.as_ref().filter(|own| is_ours(own) && own.hold().has_key(key));
            turn.filter(|turn| is_ours(&turn.lease))
                .map(Source::Turn)
                .or_else(|| Some(Source::Owner(frame, own()?)))
        })
    }

    /// Takes the keys that the call tree holds out of `request`, and waits for a turn at each.
    pub(super) async fn inherit(&self, request: &mut Request) -> Result<Vec<Arc<Turn>>> {
        let (mut found, mut rest) = (Vec::new(), Vec::new());
        for (index, key) in request.keys.iter().enumerate() {
            let Some(source) = self.source(request, key) else {
                rest.push(key.clone());
                continue;
            };
            let segment = request.segments.get(index).copied();
            let lease = source.lease().narrowed(key, segment);
            refuse_upgrade(request, &lease)?;
            found.push((key.clone(), lease, source));
            if segment.is_some() {
                rest.clear();
                break;
            }
        }
        request.keys = rest;
        let mut turns = Vec::new();
        for (key, lease, source) in found {
            turns.push(Turn::take(request, key, lease, source).await?);
        }
        Ok(turns)
    }
}

impl Source<'_> {
    fn lease(&self) -> &Lease {
        match self {
            Self::Owner(_, lease) => lease,
            Self::Turn(turn) => &turn.lease,
        }
    }
}

fn refuse_upgrade(request: &Request, lease: &Lease) -> Result<()> {
    let (wanted, held) = (request.policy.limit, lease.hold().policy().limit);
    if wanted < held && (wanted == Limit::EXCLUSIVE || held == Limit::READ) {
        let holding = if held == Limit::READ { "for reading" } else { "with a permit" };
        let cause = format!("a caller holds it {holding}, which this call would have to exclude");
        return Err(LockError::new(ErrorKind::Deadlock, cause).for_key(lease.key()));
    }
    Ok(())
}

/// A guard can leave the call tree, so it cannot share the tree's hold, and would wait for ever.
pub(super) fn refuse_held(request: &Request) -> Result<()> {
    let Some(frame) = Frame::current() else { return Ok(()) };
    let held: Vec<_> =
        request.keys.iter().filter(|key| frame.source(request, key).is_some()).collect();
    match held.first() {
        Some(key) if request.segments.is_empty() || held.len() == request.keys.len() => {
            let cause =
                "a caller holds it, and `acquire()` cannot re-enter: use `run` or the attribute";
            Err(LockError::new(ErrorKind::Deadlock, cause).for_key(request.short(key)))
        }
        _ => Ok(()),
    }
}

impl Turn {
    async fn take(
        request: &Request,
        key: Key,
        lease: Lease,
        source: Source<'_>,
    ) -> Result<Arc<Self>> {
        let reads = request.policy.limit == Limit::READ;
        let deadline = if request.wait == Wait::Never {
            Some(Instant::now())
        } else {
            request.wait.deadline()
        };
        let (gate, outer) = match source {
            Source::Turn(turn) => (turn.inner.clone(), Some(turn.clone())),
            Source::Owner(frame, _) => (
                locked(frame.gates.get_or_init(Box::default))
                    .entry(key.clone())
                    .or_default()
                    .clone(),
                None,
            ),
        };
        // A write inside a read must also keep out those who read beside that one.
        let readers = std::iter::successors(outer.as_deref(), |turn| turn.outer.as_deref());
        let readers =
            readers.take_while(|turn| !reads && turn.reads).filter_map(|turn| turn.visits.first());
        let gates: Vec<_> = [(gate, None)]
            .into_iter()
            .chain(readers.map(|visit| (visit.0.clone(), Some(visit.1))))
            .collect();
        let mut visits = Vec::new();
        for (gate, caller) in gates {
            let Some(visit) = timeout_at(deadline, gate.enter(reads, caller)).await else {
                let cause = "held by another call inside the same holder";
                return Err(LockError::new(ErrorKind::Busy, cause).for_key(lease.key()));
            };
            visits.push(visit);
        }
        Ok(Arc::new(Self { key, lease, reads, outer, visits, inner: Arc::default() }))
    }
}

impl Gate {
    /// Blocked by a visitor that is inside, or that came first. One that is inside `caller`'s read
    /// cannot wait for those who came first, since they may be waiting for that caller.
    async fn enter(self: Arc<Self>, reads: bool, caller: Option<u64>) -> Visit {
        let visit = {
            let mut visitors = locked(&self.visitors);
            let number = visitors.last_key_value().map_or(0, |(last, _)| last + 1);
            visitors.insert(number, Visitor { reads, is_inside: false });
            Visit(self.clone(), number)
        };
        let blocks = |(number, other): (&u64, &Visitor)| {
            let is_ahead = other.is_inside || (*number < visit.1 && caller.is_none());
            is_ahead && !(reads && other.reads) && Some(*number) != caller
        };
        loop {
            let left = pin!(self.left.notified());
            {
                let mut visitors = locked(&self.visitors);
                if !visitors.iter().any(blocks) {
                    visitors.insert(visit.1, Visitor { reads, is_inside: true });
                    break;
                }
            }
            env::shielded(left).await;
        }
        visit
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        locked(&self.0.visitors).remove(&self.1);
        self.0.left.notify_waiters();
    }
}
