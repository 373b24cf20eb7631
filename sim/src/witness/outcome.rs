//! Checks that a call ends as it should, and that each error has a true cause.

use std::time::Duration;

use lockattr::{ErrorKind, LockError};
use simulated_system::reached;

use super::Witness;
use crate::call::Failure;
use crate::scenario::{Fault, RECOVERED, SALE, STALL, STEADY, Topology, ms};
use crate::server::Shared;

impl Witness {
    /// A retry is safe only if no body of the call tree has started.
    fn check_retryable(&self, error: &LockError) {
        let is_in_a_body = self.call.is_nested() || self.call.under.is_some();
        let may_pass = matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable);
        self.check(error.is_retryable() == (may_pass && !is_in_a_body), || {
            format!("has `is_retryable()` wrong for {error:?}")
        });
    }

    /// For the error of `fence`, `proof` or `extend`, which a body that has started calls.
    pub fn lease_failed(&self, error: &LockError) {
        self.check(!error.is_retryable(), || format!("may retry after {error:?} from its lease"));
    }

    /// `None` for a call that is being dropped.
    pub fn end(&self, outcome: Option<Result<(), Failure>>) {
        self.world.note(format!("#{} of process {} ends: {outcome:?}", self.id, self.process));
        let (now, has_entered) = (self.world.now(), self.entered.get().is_some());
        if !self.call.nap.is_zero() && !has_entered {
            reached("a waiter goes unpolled");
        }
        // Guarantee 5.
        let has_own_error = self.has_finished.get() && self.call.fails();
        let Some(outcome) = outcome else { return };
        self.check(has_own_error == matches!(outcome, Err(Failure::Own)), || {
            "had its body's error replaced".into()
        });
        if self.call.keys[0].starts_with(STEADY) && (now < STALL.start || self.began >= RECOVERED) {
            self.check(outcome.is_ok(), || {
                format!("gave {outcome:?} under a load that was carried before")
            });
            if self.began >= RECOVERED {
                reached("a load is carried again after a stall");
            }
        }
        if outcome.is_ok() {
            self.check_hid_no_loss();
        }
        let Err(Failure::Lock(error)) = outcome else { return };
        let held_for = self.held_for();
        self.check_refusal(&error);
        self.check_kept_no_longer(&error);
        self.check_retryable(&error);
        let is_right = match error.kind() {
            ErrorKind::Busy if error.cycle().is_some() => {
                reached("a deadlock is broken");
                self.world.history.borrow_mut().rings.chosen(self.id)
            }
            ErrorKind::Busy
                if self.call.keys[0] == SALE && self.began > self.world.calm_since() =>
            {
                false
            }
            ErrorKind::Busy => {
                if self.call.is_nested() {
                    reached("a nested call gives up");
                }
                !has_entered && now + ms(1) >= self.began + self.call.wait
            }
            ErrorKind::Deadlock => {
                reached("a nested call is refused");
                self.call.cannot_enter()
            }
            ErrorKind::Unavailable => {
                // A reply that nobody looked at cannot be told from a slow one.
                let nap = self.longest_nap();
                let overslept = !nap.is_zero()
                    && (nap >= self.call.wait || error.to_string().contains("grant took"));
                // `wait` includes I/O, and a free key with `min_hold` can take four round trips.
                // With replicas one batch is in flight at a time, so each trip may first wait for another.
                let scenario = &self.world.scenario;
                let has_replicas =
                    scenario.topology == Topology::Sentinel || scenario.has_replica();
                let trips = if has_replicas { 8 } else { 4 };
                // At a server that never gets a break, each trip also waits behind the other clients' requests.
                let is_saturated = |server: &Shared| server.borrow().has_had_work_since(self.began);
                let queueing = ms(if self.world.servers.iter().any(is_saturated) { 8 } else { 0 });
                let shortest = ((scenario.latency + ms(1)) * 2 + queueing) * trips;
                let had_no_time = !self.call.wait.is_zero() && self.time_for_io() <= shortest;
                !has_entered && (self.may_have_met_a_fault() || overslept || had_no_time)
            }
            ErrorKind::HeldTooLong => {
                self.call.is_nested() || held_for + ms(1) >= self.call.max_hold
            }
            ErrorKind::Lost => {
                reached("a lease is lost");
                self.world.history.borrow_mut().losses += 1;
                let entered = self.entered.get().map_or(now, |(at, _)| at);
                let suspended = self.world.history.borrow().suspended_since(entered);
                if suspended >= self.call.ttl {
                    reached("a suspension ends a lease");
                }
                let may_have_expired = (self.may_have_met_a_fault() || !self.call.renew)
                    && held_for + suspended + ms(1) >= self.call.ttl / 3;
                may_have_expired || self.call.is_nested() || self.was_robbed()
            }
            _ => false,
        };
        self.check(is_right, || format!("should not have failed with {error:?}"));
    }

    /// Whether a fault can excuse its failure. Rows that an operator locks must stop only their own key.
    fn may_have_met_a_fault(&self) -> bool {
        let history = self.world.history.borrow();
        let is_blocked = |blocked: &String| {
            blocked.is_empty() || self.call.keys.iter().any(|key| blocked.contains(key))
        };
        !self.is_calm
            && (self.world.scenario.faults != [Fault::Force, Fault::LockRows]
                || history.blocked.iter().any(is_blocked))
    }

    /// A nested call is polled by its callers, so their naps delay it as its own does.
    fn longest_nap(&self) -> Duration {
        let history = self.world.history.borrow();
        let callers = self.call.inside.iter().map(|(id, _)| history.call(*id).nap);
        callers.fold(self.call.nap, Duration::max)
    }

    /// What is left of its `wait` once the other calls on an inherited key have ended.
    fn time_for_io(&self) -> Duration {
        if !self.call.is_nested() {
            return self.call.wait;
        }
        let others_ended = self.world.history.borrow_mut().room(&self.call.keys[0]).last_nested_end;
        self.call.wait.saturating_sub(others_ended.saturating_sub(self.began))
    }
}
