//! The lock delay: rivals stay out after a body that ends abruptly, and for no longer than that.

use std::time::Duration;

use lockattr::{Lease, LockError};
use simulated_system::reached;

use super::Witness;
use crate::call::Kind;
use crate::history::Delay;
use crate::scenario::{at_least, ms};
use crate::waits::Waits;

/// An `Err` straight after a wait of this length counts as the body's own timeout.
const TIMEOUT: Duration = ms(100);

impl Witness {
    /// For a body that ends now.
    pub(super) fn lock_delay(&self, waits: &Waits) -> Duration {
        let has_timed_out = self.call.fails() && waits.last() >= TIMEOUT;
        let is_abrupt = has_timed_out || !self.has_finished.get();
        if !is_abrupt || self.call.kind == Kind::Read || self.call.is_guarded() {
            return Duration::ZERO;
        }
        self.call.lock_delay.unwrap_or_else(|| waits.default_delay())
    }

    pub(super) fn start_delay(&self, lease: &Lease, delay: Duration) {
        if delay.is_zero() || self.was_robbed() || !self.still_has_keys(lease) {
            return;
        }
        reached(match self.has_finished.get() {
            true => "a body that times out keeps its key",
            false => "a body that is dropped keeps its key",
        });
        let until = self.world.now() + at_least(delay.min(self.can_keep_for(lease)));
        let (holder, kind) = self.call.inside.first().copied().unwrap_or((self.id, self.call.kind));
        let mut history = self.world.history.borrow_mut();
        for key in self.keys.borrow().iter() {
            history.room(key).delay(holder, Delay { until, limit: kind.limit() });
        }
    }

    /// `max_hold` ends a lease too, but leaves it its key.
    fn still_has_keys(&self, lease: &Lease) -> bool {
        let has_one_key = self.call.keys.len() == 1 && !self.call.is_nested();
        let has_overrun = has_one_key && self.held_for() >= self.call.max_hold;
        lease.is_held()
            || (has_overrun && self.world.time_left(lease.key(), lease.token()).is_some())
    }

    /// Notes that the library may keep its keys for `span` from now.
    pub(super) fn may_keep_keys(&self, span: Duration) {
        // A server's clock may run slow.
        let until = self.world.now() + span.div_f64(1.0 - self.world.scenario.drift);
        let mut history = self.world.history.borrow_mut();
        history.all_kept_until = history.all_kept_until.max(until);
        for key in self.call.keys.iter().chain(self.keys.borrow().iter()) {
            let room = history.room(key);
            room.may_be_kept_until = room.may_be_kept_until.max(until);
        }
    }

    /// A refusal shows for how long a key is kept after its holder's end, and some call must have asked for that.
    pub(super) fn check_kept_no_longer(&self, error: &LockError) {
        let (Some(key), Some(span)) = (error.key(), error.retry_after()) else { return };
        if !self.is_calm || matches!(self.call.kind, Kind::Segments(_)) {
            return;
        }
        let allowed = self.world.history.borrow_mut().room(key).may_be_kept_until;
        // A release can wait behind another request, and the span counts from when it arrives.
        let travel = (self.world.scenario.latency + ms(1)) * 8;
        self.check(self.began + at_least(span) <= allowed + travel, || {
            format!("found {key} kept for {span:?}, but no call keeps it after {allowed:?}")
        });
    }
}
