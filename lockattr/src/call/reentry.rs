//! Re-entry along the call tree.
//!
//! While a locked body is being polled, its frame is the current one, so a call that it awaits
//! finds the holds above it and a spawned task finds none. Calls that share a hold still take turns
//! at each key, as visitors of the frame that owns it.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::api::lease::Lease;
use crate::backend::{Key, Limit};
use crate::call::request::{Request, Wait};
use crate::lease::hold::Hold;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::util::{before, locked};

tokio::task_local! {
    static CURRENT: Arc<Frame>;
}

/// One locked call.
pub(crate) struct Frame {
    parent: Option<Arc<Frame>>,
    hold: OnceLock<Arc<Hold>>,
    gate: OnceLock<Box<Gate>>,
}

#[derive(Default)]
struct Gate {
    /// In order of arrival.
    visitors: Mutex<HashMap<Key, Vec<Visitor>>>,
    left: Notify,
}

struct Visitor {
    frame: Arc<Frame>,
    reads: bool,
    inside: bool,
}

/// A nested call's turn at the keys it inherits, given up on drop.
pub(crate) struct Visit {
    frame: Arc<Frame>,
    reads: bool,
    /// In key order, each with the frame that owns it.
    keys: Vec<(Key, Arc<Frame>)>,
}

impl Frame {
    pub(crate) fn inside_current() -> Arc<Self> {
        Arc::new(Self {
            parent: CURRENT.try_with(Arc::clone).ok(),
            hold: OnceLock::new(),
            gate: OnceLock::new(),
        })
    }

    pub(crate) fn own(&self, hold: &Arc<Hold>) {
        let _ = self.hold.set(hold.clone());
    }

    pub(crate) fn scope<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), poll)
    }

    fn ancestors(&self) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(self.parent.as_ref(), |frame| frame.parent.as_ref())
    }

    fn owner(&self, request: &Request, key: &str) -> Option<(&Arc<Self>, &Arc<Hold>)> {
        let mut holds = self.ancestors().filter_map(|frame| Some((frame, frame.hold.get()?)));
        holds.find(|(_, hold)| Arc::ptr_eq(&hold.core, &request.core) && hold.holds(key))
    }

    fn gate(&self) -> &Gate {
        self.gate.get_or_init(Box::default)
    }

    /// Takes the keys that the call tree holds out of `request`, and gives a lease over them.
    pub(crate) fn inherit(
        self: &Arc<Self>,
        request: &mut Request,
    ) -> Result<Option<(Visit, Lease)>> {
        if self.parent.is_none() {
            return Ok(None);
        }
        let wanted = request.policy.limit;
        let mut visit =
            Visit { frame: self.clone(), reads: wanted == Limit::READ, keys: Vec::new() };
        let mut holds: Vec<Arc<Hold>> = Vec::new();
        let (mut rest, mut segment) = (Vec::new(), None);
        for (index, key) in request.keys.iter().enumerate() {
            let Some((owner, hold)) = self.owner(request, key) else {
                rest.push(key.clone());
                continue;
            };
            let held = hold.policy.limit;
            if wanted < held && (wanted == Limit::EXCLUSIVE || held == Limit::READ) {
                let holding = if held == Limit::READ { "for reading" } else { "with a permit" };
                let cause =
                    format!("a caller holds it {holding}, which this call would have to exclude");
                return Err(
                    LockError::new(ErrorKind::Deadlock, cause).for_key(request.core.short(key))
                );
            }
            visit.keys.push((key.clone(), owner.clone()));
            if !holds.iter().any(|known| Arc::ptr_eq(known, hold)) {
                holds.push(hold.clone());
            }
            if let Some(&number) = request.segments.get(index) {
                (rest, segment) = (Vec::new(), Some(number));
                break;
            }
        }
        let (Some((key, _)), Some((first, others))) = (visit.keys.first(), holds.split_first())
        else {
            return Ok(None);
        };
        let lease = Lease { key: key.clone(), others: others.into(), ..Lease::of(first, segment) };
        request.keys = rest;
        Ok(Some((visit, lease)))
    }
}

/// A guard can leave the call tree, so it cannot share the tree's hold, and would wait for ever.
pub(crate) fn refuse_held(request: &Request) -> Result<()> {
    let frame = Frame::inside_current();
    let held: Vec<_> =
        request.keys.iter().filter(|key| frame.owner(request, key).is_some()).collect();
    match held.first() {
        Some(key) if request.segments.is_empty() || held.len() == request.keys.len() => {
            let cause =
                "a caller holds it, and `acquire()` cannot re-enter: use `run` or the attribute";
            Err(LockError::new(ErrorKind::Deadlock, cause).for_key(request.core.short(key)))
        }
        _ => Ok(()),
    }
}

impl Visit {
    pub(crate) async fn wait_for_turn(&self, request: &Request) -> Result<()> {
        let deadline = if request.wait == Wait::Never {
            Some(Instant::now())
        } else {
            request.wait.deadline()
        };
        for (key, owner) in &self.keys {
            let gate = owner.gate();
            let visitor = Visitor { frame: self.frame.clone(), reads: self.reads, inside: false };
            locked(&gate.visitors).entry(key.clone()).or_default().push(visitor);
            loop {
                let left = pin!(gate.left.notified());
                if locked(&gate.visitors)
                    .get_mut(key)
                    .is_some_and(|visitors| self.try_enter(visitors))
                {
                    break;
                }
                if before(deadline, left).await.is_none() {
                    let cause = "held by another call inside the same holder";
                    return Err(
                        LockError::new(ErrorKind::Busy, cause).for_key(request.core.short(key))
                    );
                }
            }
        }
        Ok(())
    }

    /// Blocked by a visitor that is inside and not our caller, or by a sibling that came first.
    fn try_enter(&self, visitors: &mut [Visitor]) -> bool {
        let Some(own) =
            visitors.iter().position(|visitor| Arc::ptr_eq(&visitor.frame, &self.frame))
        else {
            return false;
        };
        let parent = |frame: &Frame| frame.parent.as_ref().map(Arc::as_ptr);
        let blocks = |(index, other): (usize, &Visitor)| {
            if self.reads && other.reads {
                false
            } else if other.inside {
                !self.frame.ancestors().any(|ancestor| Arc::ptr_eq(ancestor, &other.frame))
            } else {
                index < own && parent(&other.frame) == parent(&self.frame)
            }
        };
        visitors[own].inside = !visitors.iter().enumerate().any(blocks);
        visitors[own].inside
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        for (key, owner) in &self.keys {
            if let Some(visitors) = locked(&owner.gate().visitors).get_mut(key) {
                visitors.retain(|visitor| !Arc::ptr_eq(&visitor.frame, &self.frame));
            }
            owner.gate().left.notify_waiters();
        }
    }
}
