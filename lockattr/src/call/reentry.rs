//! Re-entry along the call tree.
//!
//! While a locked body is being polled, its frame is the current one, so a call that it awaits
//! finds the holds above it and a spawned task finds none. Calls that share a hold still exclude each
//! other at each key. Each takes its `Share` at the `Gate` of the nearest caller that has the key, and has a
//! gate of its own for the calls inside it, so the work of entering does not grow with the depth.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::task;
use tokio::time::Instant;

use super::gate::{Gate, Visit};
use super::request::Request;
use crate::lease::{Lease, Retained};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::{Limit, Wait};
use crate::types::time::timeout_at;

tokio::task_local! {
    /// With the task that runs its body. A body can drive other tasks on its own thread, through a
    /// `LocalSet` or a runtime, and those are outside the call.
    static CURRENT: (Arc<Frame>, Option<task::Id>);
}

/// One locked call.
pub(super) struct Frame {
    parent: Option<Arc<Frame>>,
    /// Over the keys that it took itself.
    own: Option<Lease>,
    gates: OnceLock<Box<Gates>>,
    /// At the keys that it inherits, in key order.
    shares: Box<[Arc<Share>]>,
}

type Gates = Mutex<HashMap<Key, Arc<Gate>>>;

/// A nested call's right to one key. It lasts until the calls inside that one have ended too.
pub(super) struct Share {
    key: Key,
    lease: Lease,
    reads: bool,
    /// The share of the caller that it inherits the key from, unless that one took the key itself.
    outer: Option<Arc<Share>>,
    /// At the nearest gate, and for a write inside reads, at each of theirs too.
    visits: Vec<Visit>,
    inner: Arc<Gate>,
}

/// Where a call finds a key that its callers hold.
enum Source<'a> {
    Owner(&'a Frame, &'a Lease),
    Share(&'a Arc<Share>),
}

impl Frame {
    pub(super) fn current() -> Option<Arc<Self>> {
        let reached =
            |(frame, task): &(Arc<Self>, _)| (*task == task::try_id()).then(|| frame.clone());
        CURRENT.try_with(reached).ok()?
    }

    pub(super) fn new(
        parent: Option<Arc<Self>>,
        own: Option<Lease>,
        shares: Vec<Arc<Share>>,
    ) -> Arc<Self> {
        Arc::new(Self { parent, own, gates: OnceLock::new(), shares: shares.into() })
    }

    /// For a call with `when = false`. It has no key, but the calls in its body are nested.
    pub(super) fn unlocked() -> Arc<Self> {
        Self::new(Self::current(), None, Vec::new())
    }

    pub(super) fn scope<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope((self.clone(), task::try_id()), poll)
    }

    /// The keys that it inherits, and the lease of each.
    pub(super) fn inherited(&self) -> impl Iterator<Item = (&Key, &Lease)> {
        self.shares.iter().map(|share| (&share.key, &share.lease))
    }

    /// Keeps the calls beside it out of the keys that it inherits, for `span` from now.
    pub(super) fn delay_siblings(&self, span: Duration) {
        for visit in self.shares.iter().flat_map(|share| &share.visits) {
            visit.gate().close_until(Instant::now() + span);
        }
    }

    /// Makes `future`, which is to be a task of its own, a call inside `frame`.
    pub(super) async fn carry<F: Future>(frame: Option<Arc<Self>>, future: F) -> F::Output {
        match frame {
            Some(frame) => CURRENT.scope((frame, task::try_id()), future).await,
            None => future.await,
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
            let share = frame
                .shares
                .binary_search_by(|share| (*share.key).cmp(key))
                .ok()
                .map(|at| &frame.shares[at]);
            let own = || frame.own.as_ref().filter(|own| is_ours(own) && own.hold().has_key(key));
            share
                .filter(|share| is_ours(&share.lease))
                .map(Source::Share)
                .or_else(|| Some(Source::Owner(frame, own()?)))
        })
    }

    /// Takes the keys that the call tree holds out of `request`, and waits for a share of each.
    pub(super) async fn inherit(&self, request: &mut Request) -> Result<Vec<Arc<Share>>> {
        let (mut found, mut rest) = (Vec::new(), Vec::new());
        for (index, key) in request.keys.iter().enumerate() {
            let Some(source) = self.source(request, key) else {
                rest.push(key.clone());
                continue;
            };
            let segment = request.segments.get(index).copied();
            let lease = source.lease().narrowed(key, segment);
            refuse_sharing(request, &lease)?;
            found.push((key.clone(), lease, source));
            if segment.is_some() {
                rest.clear();
                break;
            }
        }
        request.keys = rest.into();
        let mut shares = Vec::new();
        for (key, lease, source) in found {
            let share = Share::take(request, key, lease, source).await?;
            if share.visits.iter().any(|visit| visit.has_waited) {
                request.delayed_by = Some(share.key.clone());
            }
            shares.push(share);
        }
        Ok(shares)
    }
}

impl Source<'_> {
    fn lease(&self) -> &Lease {
        match self {
            Self::Owner(_, lease) => lease,
            Self::Share(share) => &share.lease,
        }
    }
}

fn refuse_sharing(request: &Request, lease: &Lease) -> Result<()> {
    let (wanted, held) = (request.policy.limit, lease.hold().policy().limit);
    let cause = if !request.is_reentrant {
        "a caller holds it, and `reentrant` is off, as it is by default on a `blocking` call: \
         set `reentrant = true` if this call is always nested, and never a job that its thread has stolen"
    } else if wanted < held && held == Limit::READ {
        "a caller holds it for reading, which this call would have to exclude"
    } else if wanted < held && wanted == Limit::EXCLUSIVE {
        "a caller holds it with a permit, which this call would have to exclude"
    } else {
        return Ok(());
    };
    Err(LockError::new(ErrorKind::Deadlock, cause).for_key(lease.key()))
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

impl Share {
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
            Source::Share(share) => (share.inner.clone(), Some(share.clone())),
            Source::Owner(frame, _) => (
                locked(frame.gates.get_or_init(Box::default))
                    .entry(key.clone())
                    .or_default()
                    .clone(),
                None,
            ),
        };
        // A write inside a read must also keep out those who read beside that one.
        let readers = std::iter::successors(outer.as_deref(), |share| share.outer.as_deref());
        let readers = readers
            .take_while(|share| !reads && share.reads)
            .filter_map(|share| share.visits.first());
        let gates: Vec<_> = [(gate, None)]
            .into_iter()
            .chain(readers.map(|visit| (visit.gate().clone(), Some(visit.number()))))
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
