//! Hand-overs: each turn has a lease of its own, starts only on a fresh confirmation, and hears of a loss.

use std::time::Duration;

use lockattr::Lease;
use simulated_system::reached;

use super::Witness;
use crate::call::{Call, Form, Kind, OnLost};
use crate::scenario::{Topology, ms};

/// A turn starts without a request only this soon after the server last saw its key held.
const FRESH: Duration = ms(20);

/// Without a queue, a client hands a key over for no longer.
const LONGEST_RUN: Duration = ms(100);

impl Witness {
    /// Nothing comes between its grant and its body, and its end is its lease's.
    fn is_one_turn(&self) -> bool {
        let Call { keys, kind, form, min_hold, nap, nested, .. } = &*self.call;
        let is_prompt = min_hold.is_zero() && nap.is_zero() && !matches!(kind, Kind::Segments(_));
        is_prompt
            && keys.len() == 1
            && *form == Form::Body
            && nested.is_empty()
            && !self.call.is_nested()
    }

    /// For a body that starts. The turns of one run share their tokens' id.
    pub(super) fn take_turn(&self, lease: &Lease) {
        let (now, mut history) = (self.world.now(), self.world.history.borrow_mut());
        let run = &mut history.room(lease.key()).run;
        let id = |token: &str| token.split(',').next().map(str::to_owned);
        let last = std::mem::replace(&mut run.token, lease.token().into());
        if id(&last) != id(lease.token()) {
            run.began = now;
            return;
        }
        let length = now - run.began;
        history.passes += 1;
        let links_were_healthy = history.links_were_healthy();
        let removal =
            history.removals.iter().find(|(key, at)| key == lease.key() && *at >= now - length);
        let unconfirmed = removal.map(|(_, at)| now - *at);
        drop(history);

        reached("a key is handed over");
        self.check(last != lease.token(), || "has the token of the turn before".into());
        if self.is_one_turn() && links_were_healthy {
            // A turn may first renew the lease.
            let round_trip = (self.world.scenario.latency + ms(1)) * 2;
            let is_in_time = self.world.scenario.has_queue() || length <= LONGEST_RUN + round_trip;
            self.check(is_in_time, || format!("starts {length:?} into a run"));
            let is_fresh = self.has_key(lease) || unconfirmed.is_none_or(|age| age <= FRESH);
            self.check(is_fresh, || format!("starts {unconfirmed:?} after its key was removed"));
        }
    }

    /// For a body that is polled. Soon after its start, the servers show its own token, and so its label.
    pub(super) fn check_shown(&self, lease: &Lease) {
        let is_due = self.held_for() > self.world.scenario.latency * 8 + ms(15);
        if is_due && self.is_calm && !self.call.is_nested() {
            let is_shown = self.world.shows(lease.key(), lease.token());
            self.check(is_shown, || "is shown under another turn's token".into());
        }
    }

    pub(super) fn note_end(&self, lease: &Lease) {
        let is_without_key = self.was_robbed() && lease.is_held() && !self.has_key(lease);
        if is_without_key && !self.was_granted_across_a_removal(lease) {
            reached("a turn ends after its key was removed");
            self.ended_without_key.set(true);
        }
    }

    /// On a quorum such a call loses the key on some servers, and gets it on the others afterwards. To the client that
    /// looks like the failure of a minority.
    fn was_granted_across_a_removal(&self, lease: &Lease) -> bool {
        let Some((entered, _)) = self.entered.get() else { return false };
        let is_handed_over = lease.token().matches(',').count() > 2;
        let asked = entered.saturating_sub(self.world.scenario.latency * 2).max(self.began);
        let history = self.world.history.borrow();
        let mut removals =
            history.removals_since(asked).iter().filter(|(key, _)| key == lease.key());
        self.world.scenario.topology == Topology::Quorum
            && !is_handed_over
            && removals.next_back().is_some_and(|(_, at)| *at <= entered)
    }

    /// For a call that gives `Ok`. A release that fails in transit may leave a loss unknown.
    pub(super) fn check_hid_no_loss(&self) {
        let Call { renew, on_lost, releases_in_background, .. } = *self.call;
        let is_told =
            self.is_one_turn() && renew && on_lost != OnLost::Keep && !releases_in_background;
        if is_told && self.world.history.borrow().links_were_healthy() {
            self.check(!self.ended_without_key.get(), || "gave `Ok` without its key".into());
        }
    }
}
