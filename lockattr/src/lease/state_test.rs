//! Steps a hold's state machine through time, with no I/O and no clock.

use std::time::Duration;

use tokio::time::Instant;

use super::state::{Check, State};
use crate::backend::{Abandoned, Claim, Pending, ReleaseOptions};
use crate::types::error::{ErrorKind, LockError};
use crate::types::options::{Limit, OnLoss, Policy, Terms};
use crate::types::telemetry::Site;
use crate::types::token::Token;

struct Inert(Token);

impl Claim for Inert {
    fn token(&self) -> &Token {
        &self.0
    }

    fn extend(&self, _: Terms, _: Option<Instant>) -> Pending<bool> {
        unreachable!("the state machine makes no requests")
    }

    fn release(self: Box<Self>, _: ReleaseOptions) -> Pending<bool> {
        unreachable!("the state machine makes no requests")
    }

    fn abandon(self: Box<Self>, _: ReleaseOptions, _: Abandoned) {}
}

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The time that the machine had spent suspended before the test.
const AWAKE: Duration = secs(1000);

pub(super) const PLAIN: Policy = Policy {
    site: Site::BUILDER,
    ttl: secs(30),
    limit: Limit::EXCLUSIVE,
    min_hold: Duration::ZERO,
    max_hold: None,
    lock_delay: None,
    renew: true,
    on_loss: OnLoss::Cancel,
    release_in_background: false,
};

/// A hold whose keys `a`, `b` and so on last for these numbers of seconds, and a clock for it.
fn granted(policy: Policy, spans: &[u64]) -> (State, impl Fn(u64) -> Instant + use<>) {
    let (mut state, zero) = (State::new(policy, spans.len(), AWAKE), Instant::now());
    for (key, span) in ["a", "b", "c"].into_iter().zip(spans) {
        state.granted(key.into(), Box::new(Inert(Token::from_text(key))), Some(zero + secs(*span)));
    }
    (state, move |seconds| zero + secs(seconds))
}

fn started(policy: Policy, spans: &[u64]) -> (State, impl Fn(u64) -> Instant + use<>) {
    let (mut state, at) = granted(policy, spans);
    state.complete(at(0));
    state.start(at(0));
    (state, at)
}

/// Whether it passes `Held`, `InTime` and `Unbroken`.
fn checks(state: &mut State, now: Instant) -> [bool; 3] {
    state.advance(now, AWAKE);
    [Check::Held, Check::InTime, Check::Unbroken].map(|check| state.passes(check, now))
}

#[test]
fn the_earliest_key_sets_the_deadline_and_no_late_reply_revives_it() {
    let (mut state, at) = started(PLAIN, &[30, 20]);
    assert_eq!((state.next_deadline(), checks(&mut state, at(19))), (Some(at(20)), [true; 3]));
    state.extended(1, Some(at(50)), AWAKE);
    assert_eq!(state.until(), Some(at(20)));
    assert!(state.renewal_failed(LockError::unavailable("first")));
    assert!(!state.renewal_failed(LockError::unavailable("second")));
    assert_eq!(checks(&mut state, at(20)), [false, true, false]);
    assert!(state.new_loss().is_some_and(|fault| fault.1.explanation().contains("second")));
    state.extended(2, Some(at(90)), AWAKE);
    assert_eq!(checks(&mut state, at(21)), [false, true, false]);
    assert!(state.new_loss().is_none() && state.renews_by(at(21)).is_none());
    assert_eq!(state.next_deadline(), None);
    assert_eq!(state.record(at(22)), Some((secs(22), Some(ErrorKind::Lost))));
}

#[test]
fn a_renewal_never_shortens_a_lease_and_an_extension_never_delays_a_renewal() {
    let (mut state, at) = started(PLAIN, &[30]);
    state.extended(1, Some(at(3600)), AWAKE);
    state.extended(1, Some(at(40)), AWAKE);
    assert_eq!((state.until(), state.renews_by(at(10))), (Some(at(3600)), Some(at(40))));
    assert_eq!(state.renews_by(at(3590)), Some(at(3600)));
}

#[test]
fn a_start_needs_a_request_only_for_a_stale_grant_min_hold_or_the_end_of_renewals() {
    let extension = |policy, spans: &[u64], now| {
        let (mut state, at) = granted(policy, spans);
        state.complete(at(now)).map(|terms| (terms.ttl, terms.renewed))
    };
    assert_eq!(extension(PLAIN, &[30], 20), None);
    assert_eq!(extension(PLAIN, &[30], 21), Some((secs(30), true)));
    assert_eq!(extension(PLAIN, &[30, 30], 0), None);
    assert_eq!(extension(Policy { min_hold: secs(1), ..PLAIN }, &[30], 0), Some((secs(30), true)));
    assert_eq!(extension(Policy { min_hold: secs(60), ..PLAIN }, &[30], 0), Some((secs(60), true)));
    let unrenewed = Policy { renew: false, ..PLAIN };
    assert_eq!(extension(unrenewed, &[30], 0), None);
    assert_eq!(extension(unrenewed, &[30, 30], 0), Some((secs(30), false)));
    let (mut state, at) = started(unrenewed, &[30, 30]);
    assert_eq!((state.terms().renewed, checks(&mut state, at(30))[0]), (false, false));
    assert!(state.fault(at(30)).1.cause().contains("`renew` is off"));
}

#[test]
fn max_hold_releases_only_where_no_body_runs() {
    let (mut state, at) = started(Policy { max_hold: Some(secs(10)), ..PLAIN }, &[30]);
    assert_eq!((state.next_deadline(), state.is_overdue(at(9))), (Some(at(10)), false));
    state.run();
    assert!(state.share() && state.share() && state.is_shared());
    assert_eq!(checks(&mut state, at(10)), [false, false, true]);
    assert_eq!(state.record(at(10)), Some((secs(10), Some(ErrorKind::HeldTooLong))));
    assert!(!state.leave(false) && !state.is_overdue(at(10)));
    assert!(!state.leave(true) && state.is_overdue(at(10)) && !state.is_shared());
    state.advance(at(30), AWAKE);
    assert!(state.is_overdue(at(30)) && state.fault(at(30)).1.kind() == ErrorKind::HeldTooLong);
    assert!(state.leave(false) && !state.end(at(30)).was_running && !state.share());
    state.run();
    assert_eq!(checks(&mut state, at(30)), [false; 3]);
}

#[test]
fn each_key_is_kept_for_the_longest_that_was_asked() {
    let partings = |mut state: State, now| -> Vec<_> {
        let claims = state.end(now).claims.into_iter();
        claims.map(|(_, options)| (options.keep_until, options.passable_until.is_some())).collect()
    };
    let (mut state, at) = started(Policy { min_hold: secs(5), ..PLAIN }, &[30, 30, 30]);
    [9, 7].into_iter().for_each(|until| state.keep(Some(1), at(until)));
    state.keep(Some(2), at(2));
    let kept = [(Some(at(5)), false), (Some(at(9)), false), (Some(at(5)), false)];
    assert_eq!(partings(state, at(1)), kept);

    let (state, at) = started(Policy { min_hold: secs(5), ..PLAIN }, &[30]);
    assert_eq!(partings(state, at(5)), [(None, true)]);
    let (state, at) = granted(Policy { min_hold: secs(5), ..PLAIN }, &[30]);
    assert_eq!(partings(state, at(1)), [(None, false)]);
    let (mut state, at) = started(PLAIN, &[30]);
    state.revoked(0);
    assert_eq!(partings(state, at(1)), [(None, false)]);
}

#[test]
fn a_key_that_the_release_finds_gone_is_a_loss_only_within_the_lease() {
    for (now, lost) in [(29, Some("b")), (30, None)] {
        let (mut state, at) = started(PLAIN, &[30, 30]);
        state.end(at(28));
        state.advance(at(now), AWAKE);
        state.revoked(0);
        state.found_gone(1, at(now));
        assert_eq!(state.loss().as_ref().map(|fault| &*fault.0), lost);
    }
    let (mut state, at) = granted(PLAIN, &[30]);
    state.found_gone(0, at(1));
    assert!(state.loss().is_none() && state.record(at(1)).is_none());
}

#[test]
fn a_suspension_counts_against_every_request_that_left_before_it() {
    let (mut state, at) = started(PLAIN, &[30]);
    state.advance(at(1), AWAKE + secs(10));
    assert_eq!(state.until(), Some(at(20)));
    state.extended(1, Some(at(31)), AWAKE);
    assert_eq!(state.until(), Some(at(21)));
    state.extended(1, Some(at(32)), AWAKE + secs(10));
    assert_eq!(state.until(), Some(at(32)));
    state.granted("b".into(), Box::new(Inert(Token::from_text("b"))), Some(at(30)));
    assert_eq!(state.until(), Some(at(20)));
    state.advance(at(2), AWAKE + secs(28));
    assert!(!state.passes(Check::Unbroken, at(2)));
}
