//! A read-write lock among the calls directly inside one holder of a key.
//!
//! Calls enter in order of arrival.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::backend::RollCall;
use crate::types::locked;
use crate::types::time::timeout_at;

#[derive(Default)]
pub(super) struct Gate {
    /// In order of arrival.
    visitors: Mutex<BTreeMap<u64, Visitor>>,
    arrivals: AtomicU64,
    /// The end of the lock delay of a call that has left.
    closed_until: Mutex<Option<Instant>>,
    changed: Notify,
}

#[derive(Clone, Copy)]
struct Visitor {
    reads: bool,
    is_inside: bool,
}

/// A visitor's entry at a gate, removed on drop.
pub(super) struct Visit {
    gate: Arc<Gate>,
    number: u64,
    pub(super) has_waited: bool,
}

impl Gate {
    /// `caller` is a read that this visit is nested in. Such a visit cannot wait for those who came
    /// first, since they may be waiting for that caller.
    pub(super) async fn enter(
        self: Arc<Self>,
        reads: bool,
        caller: Option<u64>,
        roll_call: &Arc<RollCall>,
    ) -> Visit {
        let number = self.arrivals.fetch_add(1, Relaxed);
        let mut has_waited = false;
        loop {
            let visit = Visit { gate: self.clone(), number, has_waited };
            match roll_call.attend(Box::pin(visit.wait(reads, caller))).await {
                Some(visit) => return visit,
                None => has_waited = true,
            }
        }
    }

    pub(super) fn close_until(&self, until: Instant) {
        let mut closed_until = locked(&self.closed_until);
        *closed_until = closed_until.max(Some(until));
    }

    /// `None` if it is open.
    fn reopens_at(&self) -> Option<Instant> {
        locked(&self.closed_until).filter(|until| Instant::now() < *until)
    }

    /// A visitor that cannot enter is left waiting.
    fn try_to_enter(&self, own: u64, reads: bool, caller: Option<u64>) -> bool {
        let mut visitors = locked(&self.visitors);
        let is_blocked = visitors.iter().any(|(&number, other)| {
            let may_share = (reads && other.reads) || Some(number) == caller;
            let is_ahead = number < own && caller.is_none();
            !may_share && (other.is_inside || is_ahead)
        });
        let is_inside = !is_blocked && self.reopens_at().is_none();
        visitors.insert(own, Visitor { reads, is_inside });
        is_inside
    }
}

impl Visit {
    async fn wait(mut self, reads: bool, caller: Option<u64>) -> Self {
        let gate = self.gate.clone();
        loop {
            let changed = pin!(gate.changed.notified());
            // If it closes after this, the call that closed it has yet to leave, which wakes this one.
            let reopens_at = gate.reopens_at();
            if gate.try_to_enter(self.number, reads, caller) {
                return self;
            }
            if !std::mem::replace(&mut self.has_waited, true) && reads {
                // A writer ahead that is no longer polled is found only if something wakes it.
                gate.changed.notify_waiters();
            }
            timeout_at(reopens_at, changed).await;
        }
    }

    pub(super) fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        locked(&self.gate.visitors).remove(&self.number);
        self.gate.changed.notify_waiters();
    }
}
