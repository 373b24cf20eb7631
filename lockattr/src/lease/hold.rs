//! The state of one lease: its keys, its deadline, and whether it has ended.
//!
//! The deadline counts from when a request was sent, so it passes before Redis lets a rival in.
//! A loss is final: no late reply revives a lease that anyone could have seen as lost.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Notify, OnceCell};
use tokio::time::Instant;

use crate::api::client::Core;
use crate::backend::retry;
use crate::backend::{Key, Kind, Owner, Terms, Ticket};
use crate::call::request::Policy;
use crate::lease::watchdog;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::token::Token;
use crate::types::util::{after, before, earliest, locked};

pub(crate) struct Hold {
    pub(crate) core: Arc<Core>,
    pub(crate) policy: Policy,
    pub(crate) fence: OnceCell<i64>,
    state: Mutex<State>,
    /// A loss, or a new phase.
    pub(crate) changed: Notify,
}

pub(crate) struct State {
    /// In key order. The first `granted` are held, and one more may be on its way.
    pub(crate) claims: Vec<Claim>,
    pub(crate) granted: usize,
    /// The earliest deadline among the held keys.
    pub(crate) until: Option<Instant>,
    /// When the caller was given the lease.
    pub(crate) started: Option<Instant>,
    pub(crate) renewing: bool,
    pub(crate) loss: Option<LockError>,
    /// The last renewal's failure.
    pub(crate) trouble: Option<LockError>,
    pub(crate) release_failed: bool,
    pub(crate) phase: Phase,
    /// Its key in the watchdog's schedule.
    pub(crate) due: Option<Instant>,
}

pub(crate) struct Claim {
    pub(crate) ticket: Ticket,
    until: Option<Instant>,
    /// The backend has confirmed a grant or a place in the queue.
    pub(crate) known: bool,
    /// Requests to acquire that got no answer, and so may still arrive.
    pub(crate) unanswered: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    /// A body is running, so only its caller may release.
    Running,
    Releasing,
    Released,
}

impl Hold {
    pub(crate) fn new(core: Arc<Core>, policy: Policy, keys: usize) -> Arc<Self> {
        let state = State {
            claims: Vec::with_capacity(keys),
            granted: 0,
            until: None,
            started: None,
            // The first keys must outlast the wait for the others.
            renewing: policy.renew || keys > 1,
            loss: None,
            trouble: None,
            release_failed: false,
            phase: Phase::Open,
            due: None,
        };
        Arc::new(Self {
            core,
            policy,
            fence: OnceCell::new(),
            state: Mutex::new(state),
            changed: Notify::new(),
        })
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    pub(crate) fn ticket(self: &Arc<Self>, key: Key, token: Token) -> Ticket {
        Ticket { key, token, seized: false, owner: Arc::<Self>::downgrade(self) }
    }

    pub(crate) fn terms(&self, state: &State) -> Terms {
        Terms { ttl: self.policy.ttl, limit: self.policy.limit, renewed: state.renewing }
    }

    pub(crate) fn holds(&self, key: &str) -> bool {
        self.state().claims.binary_search_by(|claim| (*claim.ticket.key).cmp(key)).is_ok()
    }

    /// Notes a request before it goes, so that a cancellation knows what to clean up.
    pub(crate) fn asking(&self, ticket: &Ticket) {
        let mut state = self.state();
        let granted = state.granted;
        match state.claims.get_mut(granted) {
            Some(claim) if claim.ticket.token.serial == ticket.token.serial => {
                claim.unanswered += 1
            }
            _ => {
                state.claims.truncate(granted);
                state.claims.push(Claim {
                    ticket: ticket.clone(),
                    until: None,
                    known: false,
                    unanswered: 1,
                });
            }
        }
    }

    pub(crate) fn answered(&self, took_effect: bool) {
        if let Some(claim) = self.state().claims.last_mut() {
            claim.unanswered = claim.unanswered.saturating_sub(1);
            claim.known |= took_effect;
        }
    }

    /// Accepts the grant of the key last asked for, unless too little of its lease is left.
    pub(crate) fn admit(self: &Arc<Self>, from: Instant, span: Duration, seized: bool) -> bool {
        let mut state = self.state();
        let until = self.deadline(&state, from, span);
        let needed = if state.renewing { self.policy.ttl / 3 } else { self.policy.ttl / 2 };
        if until.is_some_and(|until| until < Instant::now() + needed) {
            return false;
        }
        let Some(claim) = state.claims.last_mut() else { return false };
        (claim.until, claim.known, claim.ticket.seized) = (until, true, seized);
        state.granted += 1;
        state.until = earliest(state.until, until);
        self.plan_renewal(&mut state);
        true
    }

    fn deadline(&self, state: &State, from: Instant, span: Duration) -> Option<Instant> {
        if self.core.kind == Kind::Memory {
            return after(from, span).filter(|_| !state.renewing);
        }
        // Covers clocks that run at different rates, and Redis's rounding to milliseconds.
        let drift = span / 100 + Duration::from_millis(2);
        Some(after(from, span.saturating_sub(drift)).unwrap_or(from))
    }

    pub(crate) fn plan_renewal(self: &Arc<Self>, state: &mut State) {
        if state.phase < Phase::Releasing {
            let due = state.until.filter(|_| state.renewing);
            watchdog::schedule(
                self,
                state,
                due.map(|until| watchdog::renewal_time(until, self.policy.ttl)),
            );
        }
    }

    /// Whether `start` needs no request.
    pub(crate) fn starts_at_once(&self) -> bool {
        self.policy.min_hold.is_zero() && self.state().renewing == self.policy.renew
    }

    /// Ends the acquisition: from here `min_hold`, `max_hold` and `renew = false` apply.
    pub(crate) async fn start(self: &Arc<Self>) -> Result<Instant> {
        if !self.starts_at_once() {
            self.state().renewing = self.policy.renew;
            // Restarts every key's lease, and puts `min_hold` where a crash cannot undo it.
            let ttl = self.policy.ttl.max(self.policy.min_hold);
            Box::pin(retry::once(|| self.extend(ttl, true))).await?;
        }
        let now = Instant::now();
        let mut state = self.state();
        self.status(&mut state, now)?;
        state.started = Some(now);
        Ok(now)
    }

    /// Renews every held key, or for `renew = false` only confirms that they are still held.
    pub(crate) async fn renew(self: &Arc<Self>) -> Result<()> {
        let renewing = self.state().renewing;
        self.extend(if renewing { self.policy.ttl } else { Duration::from_millis(1) }, renewing)
            .await
    }

    /// What remains of `min_hold`.
    pub(crate) fn owed(&self, state: &State, now: Instant) -> Duration {
        state.started.map_or(Duration::ZERO, |started| started + self.policy.min_hold - now)
    }

    async fn extend(self: &Arc<Self>, ttl: Duration, moves_deadline: bool) -> Result<()> {
        let sent = Instant::now();
        let (tickets, terms) = {
            let mut state = self.state();
            self.status(&mut state, sent)?;
            let tickets: Vec<_> =
                state.claims[..state.granted].iter().map(|claim| claim.ticket.clone()).collect();
            (tickets, Terms { ttl, ..self.terms(&state) })
        };
        let answers = join_all(tickets.iter().map(|ticket| async {
            let answer = self.core.backend.renew(ticket, terms).await;
            // At once: another key's server may be slow to answer.
            if let Ok(false) = answer {
                self.revoked(&ticket.key);
            }
            answer.map_err(|error| error.for_key(self.core.short(&ticket.key)))
        }))
        .await;

        let mut state = self.state();
        self.status(&mut state, Instant::now())?;
        answers.into_iter().try_for_each(|answer| answer.map(drop))?;
        state.trouble = None;
        if moves_deadline {
            let until = self.deadline(&state, sent, self.policy.ttl);
            for claim in &mut state.claims[..tickets.len()] {
                claim.until = claim.until.max(until);
            }
            state.until =
                state.claims[..state.granted].iter().filter_map(|claim| claim.until).min();
            self.plan_renewal(&mut state);
        }
        Ok(())
    }

    fn stop_at(&self, state: &State) -> Option<Instant> {
        after(state.started?, self.policy.max_hold?)
    }

    pub(crate) fn overran(&self, state: &State, now: Instant) -> bool {
        self.stop_at(state).is_some_and(|stop| stop <= now)
    }

    pub(crate) fn error(
        &self,
        state: &State,
        kind: ErrorKind,
        cause: impl Into<String>,
    ) -> LockError {
        let key = state.claims.first().map_or("", |claim| self.core.short(&claim.ticket.key));
        LockError::new(kind, cause).for_key(key)
    }

    fn held_too_long(&self, state: &State) -> LockError {
        let limit = self.policy.max_hold.unwrap_or_default();
        self.error(state, ErrorKind::HeldTooLong, format!("`max_hold` is {limit:?}"))
    }

    /// Turns a deadline that has passed into a loss.
    pub(crate) fn notice_expiry(&self, state: &mut State, now: Instant) {
        let Some(until) = state.until.filter(|until| *until <= now) else { return };
        if state.loss.is_some() || state.phase >= Phase::Releasing {
            return;
        }
        let ttl = self.policy.ttl;
        let loss = if self.overran(state, until) {
            self.held_too_long(state)
        } else if state.renewing {
            let trouble = state
                .trouble
                .as_ref()
                .map(|error| format!(" ({})", error.cause()))
                .unwrap_or_default();
            self.error(
                state,
                ErrorKind::Lost,
                format!("no renewal was confirmed within the `ttl` of {ttl:?}{trouble}"),
            )
        } else {
            self.error(
                state,
                ErrorKind::Lost,
                format!("its `ttl` of {ttl:?} passed, and `renew` is off"),
            )
        };
        self.lose(state, loss);
    }

    fn lose(&self, state: &mut State, loss: LockError) {
        if state.loss.is_none() && state.phase < Phase::Releasing {
            tracing::warn!(key = loss.key(), error = %loss, "lock lost");
            state.loss = Some(loss);
            self.changed.notify_waiters();
        }
    }

    pub(crate) fn gone(&self, key: &Key) -> LockError {
        LockError::new(ErrorKind::Lost, "the key is gone, or has another owner")
            .for_key(self.core.short(key))
    }

    pub(crate) fn status(&self, state: &mut State, now: Instant) -> Result<()> {
        self.notice_expiry(state, now);
        if let Some(loss) = &state.loss {
            Err(loss.clone())
        } else if self.overran(state, now) {
            Err(self.held_too_long(state))
        } else if state.phase >= Phase::Releasing {
            Err(self.error(state, ErrorKind::Lost, "its holder has released it"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.status(&mut self.state(), Instant::now())
    }

    /// As `check`, but passes a loss that a running body may outlive.
    pub(crate) fn check_body(&self) -> Result<()> {
        let (mut state, now) = (self.state(), Instant::now());
        let may_finish = self.policy.finish_on_loss && state.phase < Phase::Releasing;
        let status = self.status(&mut state, now);
        if may_finish && !self.overran(&state, now) { Ok(()) } else { status }
    }

    /// As `check`, but passes a lease that is intact and only past `max_hold`.
    pub(crate) fn check_unbroken(&self) -> Result<()> {
        let mut state = self.state();
        let status = self.status(&mut state, Instant::now());
        if state.loss.is_none() && state.phase < Phase::Releasing { Ok(()) } else { status }
    }

    /// Completes when `check` fails.
    pub(crate) async fn until_fails(&self, check: fn(&Self) -> Result<()>) {
        loop {
            let changed = pin!(self.changed.notified());
            if check(self).is_err() {
                return;
            }
            let next = {
                let state = self.state();
                earliest(state.until.filter(|_| state.loss.is_none()), self.stop_at(&state))
            };
            before(next, changed).await;
        }
    }
}

impl Owner for Hold {
    fn revoked(&self, key: &Key) {
        let mut state = self.state();
        self.notice_expiry(&mut state, Instant::now());
        self.lose(&mut state, self.gone(key));
    }
}
