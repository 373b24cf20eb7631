//! Holds what a client believes against what the servers have.
//!
//! Two bodies overlap only if a bug meets bad luck. These checks fail on the bug alone, and during faults too.

use std::time::Duration;

use lockattr::{Lease, LockError};
use simulated_system::reached;

use super::Witness;
use crate::call::{Call, Form, Kind};
use crate::scenario::{LONGEST_TTL, Topology, at_least};

fn client_of(lease: &Lease) -> &str {
    &lease.token()[..42]
}

impl Witness {
    /// The soonest that a server ends `span`. It also counts the time for which clients were suspended.
    fn end_of(&self, from: Duration, span: Duration) -> Duration {
        (from + at_least(span)).saturating_sub(self.world.history.borrow().suspended_since(from))
    }

    /// Only the first key is sure to have the lease's token. The others have one of its client's.
    fn time_left_on(&self, key: &str, lease: &Lease) -> Option<Duration> {
        let is_first = key == lease.key() && !self.call.is_nested();
        self.world.time_left(key, if is_first { lease.token() } else { client_of(lease) })
    }

    /// Its keys are its own, and stay so until the deadline that it trusts.
    pub(super) fn check_keys(&self, lease: &Lease, when: &str) {
        // A nested call can have several holds, and its callers' are checked when they are polled.
        let trusted = lockattr::__tool::time_left(lease).filter(|_| !self.call.is_nested());
        for key in self.keys.borrow().iter() {
            let left = self.time_left_on(key, lease);
            self.check(left.is_some(), || format!("{when} while it does not hold {key}"));
            self.check(trusted <= left, || {
                format!("{when} and trusts {key} for {trusted:?}, but the servers have {left:?}")
            });
        }
    }

    /// The servers keep the lease's keys for `span` after `from`, even if its process dies now.
    /// The allowance for a fast clock covers the whole span, also the part that has passed.
    pub fn check_kept(&self, lease: &Lease, from: Duration, span: Duration, why: &str) {
        let promised = self.end_of(from, span).saturating_sub(self.world.now());
        if promised.is_zero() || self.was_robbed() {
            return;
        }
        if promised > self.call.ttl {
            reached("a key is kept for longer than its ttl");
        }
        for key in self.keys.borrow().iter() {
            let left = self.world.time_left(key, client_of(lease));
            self.check(left >= Some(promised), || {
                format!("{why} for {promised:?} more, but the servers have {key} for {left:?}")
            });
        }
    }

    /// A fault can come between the request for `min_hold` and the body, so it then counts from the call.
    pub(super) fn start_min_hold(&self, lease: &Lease) {
        if !self.call.min_hold.is_zero() {
            self.check_kept(lease, self.began, self.call.min_hold, "has `min_hold`");
            let is_prompt = self.is_calm && self.call.nap.is_zero();
            self.keep_others_out(
                if is_prompt { self.world.now() } else { self.began },
                self.call.min_hold,
            );
        }
    }

    pub(super) fn cool_down(&self, lease: &Lease) {
        if !self.call.cooldown.is_zero() && !self.call.fails() && lease.is_held() {
            self.keep_others_out(
                self.world.now(),
                self.call.cooldown.min(self.can_keep_for(lease)),
            );
        }
    }

    /// A fault can lose the release that asks to keep a key, and the key then ends with its lease.
    pub(super) fn can_keep_for(&self, lease: &Lease) -> Duration {
        if self.is_calm && self.call.renew && !self.call.is_nested() && lease.is_held() {
            return Duration::MAX;
        }
        let keys = self.keys.borrow();
        let left = keys.iter().map(|key| self.world.time_left(key, client_of(lease))).min();
        left.flatten().unwrap_or_default()
    }

    fn keep_others_out(&self, from: Duration, span: Duration) {
        let holder = self.call.inside.first().map_or(self.call.kind, |(_, kind)| *kind);
        if matches!(holder, Kind::Write | Kind::Segments(_)) && !self.was_robbed() {
            let until = self.end_of(from, span);
            let mut history = self.world.history.borrow_mut();
            for key in self.keys.borrow().iter() {
                let room = history.room(key);
                room.kept_until = room.kept_until.max(until);
            }
        }
    }

    /// A detach first extends the lease, by `span` and twice the margin for drift.
    pub fn detaching(&self, span: Duration) {
        self.may_keep_keys(span.min(LONGEST_TTL).mul_f64(1.03));
    }

    /// Until the handle is resumed, its keys are rightly left on the servers.
    pub fn detached(&self, lease: &Lease, from: Duration, span: Duration) {
        self.check_kept(lease, from, span, "was detached");
        self.world.history.borrow_mut().detached.extend(self.keys.borrow().iter().cloned());
    }

    /// Of two who tried one handle.
    pub fn resumed(&self, winners: usize, has_loser: bool) {
        let is_prompt = self.is_calm && self.call.nap.is_zero();
        let is_right = if is_prompt { winners == 1 && has_loser } else { winners <= 1 };
        self.check(is_right, || format!("was resumed by {winners}"));
        if winners == 1 {
            reached("a handle is resumed");
        }
        // A quorum's server that misses the resume keeps the handle's entry.
        if winners == 1 && (self.is_calm || self.world.scenario.topology != Topology::Quorum) {
            let keys = self.keys.borrow();
            self.world.history.borrow_mut().detached.retain(|key| !keys.contains(key));
        }
    }

    /// A proof names every key of the lease, inherited ones too.
    pub fn proved(&self, proof: Result<String, LockError>) {
        let Ok(proof) = proof.inspect_err(|error| self.lease_failed(error)) else { return };
        reached("a lease is proved");
        let keys =
            if self.call.is_nested() { self.call.keys.clone() } else { self.keys.borrow().clone() };
        let is_named = |key: &String| proof.contains(&format!("{}=", key.replace('~', "~176")));
        self.check(proof.matches('=').count() == keys.len() && keys.iter().all(is_named), || {
            format!("has the proof {proof}")
        });
    }

    /// A refusal names a call that asked for the key, and promises no more than that call could keep.
    pub(super) fn check_refusal(&self, error: &LockError) {
        let label = error.holder().and_then(|holder| holder.label()?.parse().ok());
        let Some(holder) = label.map(|id| self.world.history.borrow().call(id).clone()) else {
            return;
        };
        let key = error.key().and_then(|key| key.split(':').next());
        let wants = |call: &Call, key| call.keys.iter().any(|asked| asked.split(':').next() == key);
        self.check(wants(&holder, key), || format!("was refused in the name of {holder:?}"));
        if let Some(span) = error.retry_after() {
            reached("a refusal says when to retry");
            let longest = if let Form::Resumed(span) = holder.form { span } else { Duration::ZERO };
            let longest = longest.max(holder.ttl).max(LONGEST_TTL);
            self.check(span <= longest.mul_f64(1.05), || {
                format!("was told to retry after {span:?}")
            });
        }
    }
}
