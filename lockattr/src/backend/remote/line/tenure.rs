//! One exclusive grant across the turns that share it, and the rule for a hand-over.

use std::sync::Weak;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use crate::backend::Owner;
use crate::env;
use crate::types::options::Terms;
use crate::types::token::{Label, Mint, Token};

/// A turn starts without a request only this soon after the server last saw the key held. So a key that is
/// removed can start further turns for no longer.
const FRESH: Duration = Duration::from_millis(20);

/// A batched caller may pass callers of other clients that arrived up to this much before it.
const TOLERANCE: Duration = Duration::from_millis(20);

/// Turns go out of arrival order only this early in a tenure. It must be a small part of the default `wait`.
const LONGEST_RUN: Duration = Duration::from_millis(100);

/// What a line knows of one of its callers.
pub(super) struct Caller {
    pub(super) terms: Terms,
    pub(super) function: &'static str,
    pub(super) label: Label,
    pub(super) is_batched: bool,
    pub(super) waker: Option<Waker>,
}

/// An instant, from which the monotonic clock counts truly only if the machine is not suspended.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub(super) at: Instant,
    suspended: Duration,
}

impl Moment {
    pub(super) fn new(now: Instant) -> Self {
        Self { at: now, suspended: env::time_suspended() }
    }

    /// `span` later, but not after `now`.
    pub(super) fn after(self, span: Duration, now: Instant) -> Self {
        Self { at: self.at + span.min(now - self.at), ..self }
    }
}

pub(super) struct Tenure {
    /// That of the present turn. All turns' tokens have one id.
    pub(super) token: Token,
    terms: Terms,
    turns: u64,
    began: Instant,
    /// No later than when the server last saw the key held.
    confirmed: Moment,
    /// No caller of another client arrived before this.
    clear_until: Option<Instant>,
    /// A turn has started since the last confirmation was sent.
    pub(super) needs_confirmation: bool,
    /// The present turn's lease.
    pub(super) owner: Option<Weak<dyn Owner>>,
}

impl Tenure {
    /// When it was `granted`, the oldest rival ticket had this age.
    pub(super) fn new(token: Token, terms: Terms, granted: Moment, rival_age: Duration) -> Self {
        Self {
            token,
            terms,
            turns: 1,
            began: granted.at,
            confirmed: granted,
            clear_until: granted.at.checked_sub(rival_age),
            needs_confirmation: false,
            owner: None,
        }
    }

    /// The tokens of all its turns have one serial.
    pub(super) fn is_of(&self, serial: u64) -> bool {
        self.token.serial == serial
    }

    pub(super) fn confirm(&mut self, confirmed: Moment, rival_age: Duration) {
        self.confirmed = confirmed;
        self.clear_until = confirmed.at.checked_sub(rival_age);
    }

    pub(super) fn is_fresh(&self, now: Instant) -> bool {
        now < self.confirmed.at + FRESH && self.confirmed.suspended == env::time_suspended()
    }

    /// Whether `next`, who `arrived` then, may have the key with no request, after a turn that asked for `ttl` at most.
    pub(super) fn admits(
        &self,
        ttl: Duration,
        arrived: Instant,
        next: &Caller,
        has_queue: bool,
        now: Instant,
    ) -> bool {
        // Without renewals a turn needs all of its `ttl`, and an extended key would outlast a crash for too long.
        let lease_suits = next.terms == self.terms
            && self.terms.renewed
            && ttl < self.terms.ttl + Duration::from_millis(1);
        let is_early = now < self.began + LONGEST_RUN;
        let tolerance = if next.is_batched && is_early { TOLERANCE } else { Duration::ZERO };
        let is_next = match has_queue {
            true => self.clear_until.is_some_and(|clear| arrived <= clear + tolerance),
            false => is_early,
        };
        lease_suits && is_next && self.is_fresh(now)
    }

    /// Gives the new turn's token.
    pub(super) fn next_turn(&mut self, mint: &Mint, next: &Caller) -> Token {
        self.turns += 1;
        self.token = mint.for_turn(&self.token, self.turns, next.function, &next.label);
        self.needs_confirmation = true;
        self.owner = None;
        self.token.clone()
    }
}
