//! The state machine of one hold. It has no I/O and no clock.
//!
//! ```text
//! Acquiring --start--> Held --run--> Running
//!      \-----------------\-------------\------end--> Ended
//! ```
//!
//! A loss can come in any phase but the last, and is final. A body that ends while others keep the
//! hold takes it back to `Held`.
//!
//! The monotonic clock stands still while the machine is suspended, and the server's does not. So each
//! step is also told the total time spent suspended, and deadlines move back by what that has gained.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::backend::{Claim, ReleaseOptions};
use crate::types::Few;
use crate::types::error::{ErrorKind, LockError};
use crate::types::key::Key;
use crate::types::options::{Policy, Terms};
use crate::types::telemetry::Interruption;
use crate::types::time::{deadline_after, earliest};

pub(super) struct State {
    policy: Policy,
    phase: Phase,
    /// In key order.
    slots: Few<Slot>,
    /// The earliest deadline among them.
    until: Option<Instant>,
    /// The machine's time spent suspended: before the first bid, and at the last step.
    suspended_at_first: Duration,
    suspended: Duration,
    started: Option<Instant>,
    keepers: u32,
    /// Until when each slot's key is to stay after the end, beyond what `min_hold` asks.
    #[expect(clippy::box_collection, reason = "most holds have none")]
    kept: Option<Box<BTreeMap<usize, Instant>>>,
    is_renewed: bool,
    loss: Option<Loss>,
    is_loss_told: bool,
    pub(super) interruption: Option<Interruption>,
    /// The last renewal's failure.
    trouble: Option<LockError>,
}

struct Slot {
    key: Key,
    /// `None` once the hold has ended.
    claim: Option<Box<dyn Claim>>,
    until: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Acquiring,
    Held,
    /// A body is running, so only its caller may end the hold.
    Running,
    Ended,
}

#[derive(Clone, Copy)]
enum Loss {
    Expired,
    /// It expired after `max_hold`, from when it was no longer renewed.
    Overran,
    /// The key in this slot is gone.
    Revoked(u32),
}

/// What a holder needs of its hold.
#[derive(Clone, Copy)]
pub(crate) enum Check {
    Held,
    /// It has not ended, nor passed `max_hold`. It may be lost.
    InTime,
    /// No rival can have entered. `max_hold` may have passed.
    Unbroken,
}

/// What is left to release.
pub(super) struct Ending {
    pub(super) claims: Few<(Box<dyn Claim>, ReleaseOptions)>,
    pub(super) was_running: bool,
}

/// An error about a key that still has its prefix.
pub(super) struct Fault(pub(super) Key, pub(super) LockError);

impl State {
    pub(super) fn new(policy: Policy, keys: usize, suspended: Duration) -> Self {
        Self {
            policy,
            phase: Phase::Acquiring,
            slots: Few::with_capacity(keys),
            until: None,
            suspended_at_first: suspended,
            suspended,
            started: None,
            keepers: 1,
            kept: None,
            // The first keys must outlast the wait for the others.
            is_renewed: policy.renew || keys > 1,
            loss: None,
            is_loss_told: false,
            interruption: None,
            trouble: None,
        }
    }

    pub(super) fn policy(&self) -> &Policy {
        &self.policy
    }

    pub(super) fn terms(&self) -> Terms {
        Terms { ttl: self.policy.ttl, limit: self.policy.limit, renewed: self.is_renewed }
    }

    pub(super) fn until(&self) -> Option<Instant> {
        self.until
    }

    pub(super) fn suspended(&self) -> Duration {
        self.suspended
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.slots.iter().map(|slot| &slot.key)
    }

    pub(super) fn slot_of(&self, key: &str) -> Option<usize> {
        self.slots.binary_search_by(|slot| (*slot.key).cmp(key)).ok()
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = &dyn Claim> {
        self.slots.iter().filter_map(|slot| slot.claim.as_deref())
    }

    pub(super) fn granted(&mut self, key: Key, claim: Box<dyn Claim>, until: Option<Instant>) {
        let until = sooner(until, self.suspended - self.suspended_at_first);
        self.slots.push(Slot { key, claim: Some(claim), until });
        self.until = earliest(self.until, until);
    }

    /// All keys are granted, so `renew = false` applies. Gives the terms to which each key must be
    /// extended before the start, if any: that restarts its lease, and puts `min_hold` where a
    /// crash cannot undo it.
    pub(super) fn complete(&mut self, now: Instant) -> Option<Terms> {
        let was_renewed = std::mem::replace(&mut self.is_renewed, self.policy.renew);
        let terms = Terms { ttl: self.policy.ttl.max(self.policy.min_hold), ..self.terms() };
        // A grant may have aged since it was made, as the first keys do during the wait for the others.
        let is_stale = self.is_running_out(now);
        crate::env::reached!("a grant has aged before its body starts" if is_stale);
        (was_renewed != self.is_renewed || is_stale || !self.policy.min_hold.is_zero())
            .then_some(terms)
    }

    /// Too little is left to start a body.
    pub(super) fn is_running_out(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| until - now < self.policy.ttl / 3)
    }

    /// From here `min_hold` and `max_hold` count.
    pub(super) fn start(&mut self, now: Instant) {
        (self.phase, self.started) = (Phase::Held, Some(now));
    }

    pub(super) fn run(&mut self) {
        if self.phase == Phase::Held {
            self.phase = Phase::Running;
        }
    }

    /// Adds a keeper, unless it has ended.
    pub(super) fn share(&mut self) -> bool {
        let is_open = self.phase != Phase::Ended;
        self.keepers += u32::from(is_open);
        is_open
    }

    pub(super) fn is_shared(&self) -> bool {
        self.keepers > 1
    }

    /// A keeper lets go. True if it was the last.
    pub(super) fn leave(&mut self, ran_the_body: bool) -> bool {
        self.keepers -= 1;
        if ran_the_body && self.keepers > 0 && self.phase == Phase::Running {
            self.phase = Phase::Held;
        }
        self.keepers == 0
    }

    /// Keeps others out of one slot, or all, until then, even if the hold ends sooner.
    pub(super) fn keep(&mut self, slot: Option<usize>, until: Instant) {
        let kept = self.kept.get_or_insert_default();
        for slot in slot.map_or(0..self.slots.len(), |slot| slot..slot + 1) {
            kept.entry(slot).and_modify(|old| *old = until.max(*old)).or_insert(until);
        }
    }

    /// The first `slots` keys are confirmed until then, by a request that left at that total of `suspended`.
    pub(super) fn extended(&mut self, slots: usize, until: Option<Instant>, suspended: Duration) {
        let until = sooner(until, self.suspended - suspended);
        self.slots.iter_mut().take(slots).for_each(|slot| slot.until = slot.until.max(until));
        self.until = self.slots.iter().filter_map(|slot| slot.until).min();
        self.trouble = None;
    }

    /// True for the first failure in a row.
    pub(super) fn renewal_failed(&mut self, error: LockError) -> bool {
        self.trouble.replace(error).is_none()
    }

    pub(super) fn revoked(&mut self, slot: usize) {
        if self.phase != Phase::Ended {
            self.loss.get_or_insert(Loss::Revoked(slot as u32));
        }
    }

    /// The release found a key gone. Past the deadline, it may have expired after the work was done.
    pub(super) fn found_gone(&mut self, slot: usize, now: Instant) {
        if self.started.is_some() && self.until.is_none_or(|until| now < until) {
            self.loss.get_or_insert(Loss::Revoked(slot as u32));
        }
    }

    /// Turns a deadline that has passed into a loss. It comes before every other step.
    pub(super) fn advance(&mut self, now: Instant, suspended: Duration) {
        let missed = suspended.saturating_sub(self.suspended);
        if !missed.is_zero() {
            self.slots.iter_mut().for_each(|slot| slot.until = sooner(slot.until, missed));
            self.until = sooner(self.until, missed);
            self.suspended = suspended;
        }
        if let Some(until) = self.until.filter(|until| *until <= now && self.phase != Phase::Ended)
        {
            let loss = if self.has_overrun(until) { Loss::Overran } else { Loss::Expired };
            self.loss.get_or_insert(loss);
        }
    }

    /// Stops renewals, and fixes the verdict on the hold so far.
    pub(super) fn end(&mut self, now: Instant) -> Ending {
        let was_running = std::mem::replace(&mut self.phase, Phase::Ended) == Phase::Running;
        let min_hold = self.min_hold_ends();
        let is_intact = self.started.is_some() && self.loss.is_none();
        let part = |(index, slot): (usize, &mut Slot)| {
            let kept = self.kept.as_ref().and_then(|kept| kept.get(&index).copied());
            let keep_until = min_hold.max(kept).filter(|until| now < *until);
            // A handle may name its token, even if no time is left to keep it.
            let is_passable = is_intact && kept.is_none() && keep_until.is_none();
            let passable_until = slot.until.filter(|_| is_passable);
            Some((slot.claim.take()?, ReleaseOptions { keep_until, passable_until }))
        };
        Ending { claims: self.slots.iter_mut().enumerate().filter_map(part).collect(), was_running }
    }

    pub(super) fn min_hold_ends(&self) -> Option<Instant> {
        // Not even for a moment without one: a thread outside a paused runtime has another clock.
        let started = self.started.filter(|_| !self.policy.min_hold.is_zero());
        started.map(|started| started + self.policy.min_hold)
    }

    /// It is past `max_hold`, with no body that would have to be dropped first.
    pub(super) fn is_overdue(&self, now: Instant) -> bool {
        self.phase == Phase::Held
            && self.has_overrun(now)
            && matches!(self.loss, None | Some(Loss::Overran))
    }

    /// The deadline by which to plan the next renewal, while the hold lasts. A renewal also finds
    /// a key that is gone, so a lease that was extended past its `ttl` gets them no less often.
    pub(super) fn renews_by(&self, now: Instant) -> Option<Instant> {
        let until = self.until.filter(|_| self.passes(Check::Held, now))?;
        Some(until.min(now + self.policy.ttl))
    }

    /// When a check could next fail with no event.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        earliest(self.until.filter(|_| self.loss.is_none()), self.stop_at())
    }

    pub(super) fn passes(&self, check: Check, now: Instant) -> bool {
        let (is_lost, has_overrun) = (self.loss.is_some(), self.has_overrun(now));
        self.phase != Phase::Ended
            && match check {
                Check::Held => !is_lost && !has_overrun,
                Check::InTime => !has_overrun,
                Check::Unbroken => !is_lost,
            }
    }

    /// Why a check has failed.
    pub(super) fn fault(&self, now: Instant) -> Fault {
        self.loss().unwrap_or_else(|| {
            if self.has_overrun(now) {
                self.too_long()
            } else {
                self.lost(0, "its holder has released it".into())
            }
        })
    }

    pub(super) fn loss(&self) -> Option<Fault> {
        let ttl = self.policy.ttl;
        Some(match self.loss? {
            Loss::Revoked(slot) => {
                self.lost(slot as usize, "the key is gone, or has another owner".into())
            }
            Loss::Overran => self.too_long(),
            Loss::Expired if self.is_renewed => {
                let cause = format!("no renewal was confirmed within the `ttl` of {ttl:?}");
                let Fault(key, error) = self.lost(0, cause);
                let trouble = self.trouble.iter().map(LockError::explanation);
                Fault(key, trouble.fold(error, LockError::privately))
            }
            Loss::Expired => {
                self.lost(0, format!("its `ttl` of {ttl:?} passed, and `renew` is off"))
            }
        })
    }

    /// The loss, the first time that this is asked after it.
    pub(super) fn new_loss(&mut self) -> Option<Fault> {
        if self.loss.is_none() || std::mem::replace(&mut self.is_loss_told, true) {
            None
        } else {
            self.loss()
        }
    }

    /// For a hold that started: how long it has lasted, and how it failed if it did.
    pub(super) fn record(&self, now: Instant) -> Option<(Duration, Option<ErrorKind>)> {
        let overrun = self.has_overrun(now).then_some(ErrorKind::HeldTooLong);
        Some((now - self.started?, self.loss().map(|fault| fault.1.kind()).or(overrun)))
    }

    pub(super) fn key(&self, slot: usize) -> Key {
        self.slots.get(slot).map(|slot| slot.key.clone()).unwrap_or_default()
    }

    fn stop_at(&self) -> Option<Instant> {
        deadline_after(self.started?, self.policy.max_hold?)
    }

    fn has_overrun(&self, now: Instant) -> bool {
        self.stop_at().is_some_and(|stop| stop <= now)
    }

    fn lost(&self, slot: usize, cause: String) -> Fault {
        Fault(self.key(slot), LockError::new(ErrorKind::Lost, cause))
    }

    fn too_long(&self) -> Fault {
        Fault(self.key(0), LockError::too_long(self.policy.max_hold.unwrap_or_default()))
    }
}

fn sooner(deadline: Option<Instant>, by: Duration) -> Option<Instant> {
    // The clock has room for far more than any suspension on each system that counts one.
    deadline.map(|deadline| deadline.checked_sub(by).unwrap_or(deadline))
}
