//! Guarantee 7: waiters enter in arrival order.

use std::time::Duration;

use simulated_system::reached;

use super::Witness;
use crate::call::{Call, Kind};
use crate::history::{Room, overloads};
use crate::scenario::{SALE, ms};

/// How far back a batched call may pass, and how long a holder goes by what it last heard of its rivals.
const TOLERANCE: Duration = ms(20);

/// Order is exact again this long after the last caller gave up.
const OVERLOAD_LASTS: Duration = ms(1000);

impl Witness {
    /// Whether it has a turn among the calls on its key.
    pub(super) fn is_in_order(&self) -> bool {
        let Call { keys, kind, inside, wait, nap, .. } = &*self.call;
        let is_plain = keys.len() == 1
            && keys[0] != SALE
            && inside.is_empty()
            && nap.is_zero()
            && !matches!(kind, Kind::Segments(_));
        is_plain && self.is_calm && !wait.is_zero() && self.world.scenario.has_queue()
    }

    /// For a body that starts.
    pub(super) fn check_order(&self, room: &str) {
        if !self.is_in_order() {
            return;
        }
        let has_earlier =
            |room: &Room| room.waiting.values().any(|it| it.wait.start + ms(10) < self.began);
        if self.call.is_batched && has_earlier(self.world.history.borrow_mut().room(room)) {
            reached("a batched turn passes a rival");
        }
        // A call that has its caller's arrival is older than the last news of its rivals can be.
        let has_tolerance = self.call.is_batched || self.call.under.is_some();
        let passed = self.passed(room, if has_tolerance { TOLERANCE } else { Duration::ZERO });
        self.check(passed.is_none(), || format!("entered {room} ahead of {passed:?}"));
    }

    /// An earlier call that still waits. Two who may share the key can be granted it together, and hear
    /// of it in either order.
    fn passed(&self, room: &str, tolerance: Duration) -> Option<u64> {
        // An earlier call is in the queue once its first two requests are through.
        let lead = self.world.scenario.latency * 8 + ms(15) + tolerance;
        let (now, mut history) = (self.world.now(), self.world.history.borrow_mut());
        let room = history.room(room);
        let has_departure = room.last_departure.is_some_and(|at| now < at + OVERLOAD_LASTS + lead);
        room.waiting.iter().find_map(|(id, other)| {
            if has_departure && other.overloads < overloads() {
                return None;
            }
            let is_earlier =
                other.wait.start + lead < self.began && other.arrived + lead < self.arrived;
            (is_earlier && now < other.wait.end && self.limit().min(other.limit) == 1)
                .then_some(*id)
        })
    }
}
