//! A read-write lock among the calls directly inside one holder of a key.
//!
//! Calls enter in order of arrival. One whose future is kept but no longer polled is passed over,
//! and has its place back if it is ever polled again.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::env;
use crate::types::locked;
use crate::types::time::timeout_at;

/// A waiting call that has not looked for this long is taken to be no longer polled, and is passed over. A
/// runtime that is only busy polls its tasks sooner.
pub(super) const UNPOLLED: Duration = Duration::from_secs(1);

/// How often a call looks whether those ahead of it are still polled. With `UNPOLLED`, it stays
/// within the 2 s that the guarantees allow.
pub(super) const LOOK_AGAIN: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Gate {
    /// In order of arrival.
    visitors: Mutex<BTreeMap<u64, Visitor>>,
    /// The end of the lock delay of a call that has left.
    closed_until: Mutex<Option<Instant>>,
    left: Notify,
}

#[derive(Clone, Copy)]
struct Visitor {
    reads: bool,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// It was last polled at this time.
    Waiting(Instant),
    Inside,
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
    pub(super) async fn enter(self: Arc<Self>, reads: bool, caller: Option<u64>) -> Visit {
        let mut visit = {
            let mut visitors = locked(&self.visitors);
            let number = visitors.last_key_value().map_or(0, |(last, _)| last + 1);
            visitors.insert(number, Visitor { reads, stage: Stage::Waiting(Instant::now()) });
            Visit { gate: self.clone(), number, has_waited: false }
        };
        loop {
            let left = pin!(self.left.notified());
            if self.try_to_enter(visit.number, reads, caller) {
                return visit;
            }
            visit.has_waited = true;
            let next_look = self.reopens_at().unwrap_or(Instant::now() + LOOK_AGAIN);
            let next_look = next_look.min(Instant::now() + LOOK_AGAIN);
            timeout_at(Some(next_look), env::shielded(left)).await;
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

    fn try_to_enter(&self, own: u64, reads: bool, caller: Option<u64>) -> bool {
        let (mut visitors, now) = (locked(&self.visitors), Instant::now());
        let is_blocked = visitors.iter().any(|(&number, other)| match other.stage {
            _ if (reads && other.reads) || Some(number) == caller => false,
            Stage::Inside => true,
            Stage::Waiting(polled) => number < own && caller.is_none() && now < polled + UNPOLLED,
        });
        let is_blocked = is_blocked || self.reopens_at().is_some();
        let stage = if is_blocked { Stage::Waiting(now) } else { Stage::Inside };
        visitors.insert(own, Visitor { reads, stage });
        !is_blocked
    }
}

impl Visit {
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
        self.gate.left.notify_waiters();
    }
}
