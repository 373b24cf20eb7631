//! One hold: its state, and the requests that extend it.

use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use super::proof::Draws;
use super::state::{Check, Ending, Fault, State};
use super::watchdog::{Booking, Renewable, Watchdog, pause_after_failure, pause_after_renewal};
use crate::backend::{Grant, Owner, retry};
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::{OnLoss, Policy, Terms};
use crate::types::time::{earliest, timeout_at};
use crate::types::token::{Label, Token};

/// The longest that one renewal keeps a silent connection open. A new one does better by then.
const SLOWEST_RENEWAL: Duration = Duration::from_secs(30);

pub(crate) struct Hold {
    watchdog: Arc<Watchdog>,
    /// Of the policy, what a call needs before it has checked the lease. A forked child may not take the mutex.
    pub(crate) on_loss: OnLoss,
    pub(crate) lock_delay: Option<Duration>,
    pub(crate) releases_in_background: bool,
    /// Under one mutex, so that two threads' moves in the schedule keep their order.
    inner: Mutex<(State, Booking)>,
    /// A loss, or the end.
    changed: Notify,
    label: Label,
    /// The caller's, for the report of a loss. Only a report may drop it, since that runs the subscriber.
    span: Mutex<Option<Span>>,
    lazy: OnceLock<Box<Lazy>>,
}

/// What is made on first use. It is boxed, since most holds need none of it.
#[derive(Default)]
struct Lazy {
    draws: Draws,
    keys: OnceLock<Vec<Key>>,
}

impl Hold {
    pub(super) fn new(
        watchdog: &Arc<Watchdog>,
        policy: Policy,
        label: Label,
        keys: usize,
    ) -> Arc<Self> {
        let inner =
            Mutex::new((State::new(policy, keys, env::time_suspended()), watchdog.booking()));
        Arc::new(Self {
            watchdog: watchdog.clone(),
            on_loss: policy.on_loss,
            lock_delay: policy.lock_delay,
            releases_in_background: policy.release_in_background,
            inner,
            changed: Notify::new(),
            label,
            span: Mutex::default(),
            lazy: OnceLock::new(),
        })
    }

    pub(crate) fn watchdog(&self) -> &Arc<Watchdog> {
        &self.watchdog
    }

    pub(crate) fn policy(&self) -> Policy {
        *locked(&self.inner).0.policy()
    }

    pub(crate) fn terms(&self) -> Terms {
        locked(&self.inner).0.terms()
    }

    pub(super) fn run(&self) {
        locked(&self.inner).0.run();
    }

    pub(crate) fn time_left(&self) -> Option<Duration> {
        self.step(|state, _, now| Some(state.until()? - now))
    }

    pub(crate) fn min_hold_ends(&self) -> Option<Instant> {
        locked(&self.inner).0.min_hold_ends()
    }

    pub(crate) fn has_key(&self, key: &str) -> bool {
        locked(&self.inner).0.slot_of(key).is_some()
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        locked(&self.inner).0.keys().cloned().collect()
    }

    /// Each key, with the token that holds it.
    pub(crate) fn holdings(&self) -> Vec<(Key, Token)> {
        let state = &locked(&self.inner).0;
        state.keys().cloned().zip(state.claims().map(|claim| claim.token().clone())).collect()
    }

    pub(super) fn draws(&self) -> &Draws {
        &self.lazy.get_or_init(Box::default).draws
    }

    /// The keys, for borrowing. The first call fixes them, so it must come after the last grant.
    pub(super) fn final_keys(&self) -> &[Key] {
        self.lazy.get_or_init(Box::default).keys.get_or_init(|| self.keys())
    }

    /// One step of the state machine, at the present time. A loss is told once the mutex is free.
    pub(super) fn step<T>(&self, step: impl FnOnce(&mut State, &mut Booking, Instant) -> T) -> T {
        let mut inner = locked(&self.inner);
        let ((state, booking), now) = (&mut *inner, Instant::now());
        state.advance(now, env::time_suspended());
        let result = step(state, booking, now);
        let (loss, site) = (state.new_loss(), state.policy().site);
        drop(inner);
        if let Some(loss) = loss {
            self.changed.notify_waiters();
            let (error, label, span) = (self.error(loss), self.label.clone(), self.take_span());
            report_in(span, move || site.lost(label.as_deref(), &error));
        }
        result
    }

    /// A loss is to be reported in the present span, if this is a caller's thread.
    pub(crate) fn note_span(&self) {
        if !env::is_background() && self.watchdog.process().is_current() {
            let span = Span::current();
            if !span.is_disabled() {
                // It is dropped once the mutex is free.
                let _earlier = locked(&self.span).replace(span);
            }
        }
    }

    fn take_span(&self) -> Span {
        locked(&self.span).take().unwrap_or_else(Span::none)
    }

    pub(super) fn report_release(self: &Arc<Self>) {
        let record = self.step(|state, _, now| {
            Some((state.record(now)?, state.interruption, state.key(0), state.policy().site))
        });
        let Some(((held, failure), interruption, key, site)) = record else { return };
        let (hold, span) = (self.clone(), self.take_span());
        report_in(span, move || {
            site.released(hold.watchdog.prefix().shown(&key), held, failure, interruption);
        });
    }

    pub(super) fn error(&self, Fault(key, error): Fault) -> LockError {
        let prefix = self.watchdog.prefix();
        prefix.mark(error.for_key(prefix.short(&key))).after_start()
    }

    /// A step that needs the hold to pass `check`.
    fn step_if<T>(
        &self,
        check: Check,
        step: impl FnOnce(&mut State, &mut Booking, Instant) -> T,
    ) -> Result<T> {
        self.watchdog.process().check("this lease")?;
        self.step(|state, booking, now| {
            if state.passes(check, now) {
                Ok(step(state, booking, now))
            } else {
                Err(state.fault(now))
            }
        })
        .map_err(|fault| self.error(fault))
    }

    pub(crate) fn check(&self, check: Check) -> Result<()> {
        self.step_if(check, |_, _, _| ())
    }

    pub(crate) async fn until_fails(&self, check: Check) {
        loop {
            let changed = pin!(self.changed.notified());
            let suspended = env::time_suspended();
            let Ok(deadline) = self.step_if(check, |state, _, _| state.next_deadline()) else {
                return;
            };
            let mut alarm = pin!(timeout_at(deadline, env::shielded(changed)));
            // A suspension brings the deadline nearer, and the timer does not know.
            poll_fn(|cx| {
                if env::time_suspended() > suspended {
                    return Poll::Ready(None);
                }
                alarm.as_mut().poll(cx)
            })
            .await;
        }
    }

    pub(super) fn add(self: &Arc<Self>, key: Key, grant: Grant) {
        let has_owner = grant.claim.watch(Arc::<Self>::downgrade(self));
        self.step(|state, booking, now| {
            state.granted(key.clone(), grant.claim, grant.until);
            self.book_renewal(state, booking, now);
        });
        if !has_owner {
            self.revoked(&key);
        }
    }

    /// Ends the acquisition, with a request only if the options or the time left need one.
    pub(super) async fn start(self: &Arc<Self>) -> Result<Instant> {
        if let Some(terms) = self.step(|state, _, now| state.complete(now)) {
            Box::pin(retry::once(|| self.extend(None, terms, Some(self.terms()), None))).await?;
            if self.step(|state, _, now| state.is_running_out(now)) {
                return Err(LockError::unavailable("a slow reply left too little of the `ttl`"));
            }
        }
        self.step_if(Check::Held, |state, _, now| {
            state.start(now);
            now
        })
    }

    /// Renews every key, or for `renew = false` only confirms that they are still held.
    pub(super) async fn renew(self: &Arc<Self>, until: Option<Instant>) -> Result<()> {
        let terms = self.terms();
        let ttl = if terms.renewed { terms.ttl } else { Duration::from_millis(1) };
        self.extend(None, Terms { ttl, ..terms }, terms.renewed.then_some(terms), until).await
    }

    /// Moves the deadline to at least `span` from now.
    pub(super) async fn prolong(self: &Arc<Self>, span: Duration) -> Result<()> {
        let (now, terms) = (Instant::now(), Terms { ttl: span, ..self.terms() });
        let trusted = self.watchdog.backend().deadline(now, terms);
        let margin = trusted.map_or(Duration::ZERO, |trusted| now + span - trusted);
        let terms = Terms { ttl: span + margin * 2, ..terms };
        retry::once(|| self.extend(None, terms, Some(terms), None)).await
    }

    /// Keeps others out of one key, or all, for `span` from now, even if the hold ends sooner.
    pub(crate) fn keep(&self, key: Option<&str>, span: Duration) {
        if self.watchdog.process().is_current() {
            self.step(|state, _, now| {
                state.keep(key.and_then(|key| state.slot_of(key)), now + span)
            });
        }
    }

    /// As `keep`, and even after a crash.
    pub(crate) async fn secure(self: &Arc<Self>, key: &str, span: Duration) -> Result<()> {
        let (slot, terms) = self.step(|state, _, _| (state.slot_of(key), state.terms()));
        retry::once(|| self.extend(slot, Terms { ttl: span, ..terms }, None, None)).await?;
        self.keep(Some(key), span);
        Ok(())
    }

    /// Extends one slot, or all, to `terms`. The deadline then moves to that of `trusted`.
    /// With `until`, the requests may take until then, whatever the client's timeouts.
    async fn extend(
        self: &Arc<Self>,
        only: Option<usize>,
        terms: Terms,
        trusted: Option<Terms>,
        until: Option<Instant>,
    ) -> Result<()> {
        let disruptions = self.watchdog.disruptions();
        let (sent, suspended, mut answers) = self.step_if(Check::Held, |state, _, now| {
            let answers = state
                .claims()
                .enumerate()
                .filter(|(slot, _)| only.is_none_or(|only| only == *slot))
                .map(|(slot, claim)| claim.extend(terms, until).map(move |held| (slot, held)));
            (now, state.suspended(), answers.collect::<FuturesUnordered<_>>())
        })?;
        let (slots, mut failure) = (answers.len(), None);
        while let Some((slot, held)) = answers.next().await {
            match held {
                Ok(true) => {}
                // At once: another key's server may be slow to answer.
                Ok(false) => self.step(|state, _, _| state.revoked(slot)),
                Err(error) => failure = Some((slot, error)),
            }
        }
        let outcome = self.step_if(Check::Held, |state, booking, now| {
            if let Some((slot, error)) = failure {
                return Err(Fault(state.key(slot), error));
            }
            if let Some(trusted) = trusted {
                state.extended(slots, self.watchdog.backend().deadline(sent, trusted), suspended);
            }
            if only.is_none() {
                booking.confirmed_after = booking.confirmed_after.max(disruptions);
                self.book_renewal(state, booking, now);
            }
            Ok(())
        });
        outcome?.map_err(|fault| self.error(fault))
    }

    fn book_renewal(self: &Arc<Self>, state: &State, booking: &mut Booking, now: Instant) {
        let is_in_doubt = booking.confirmed_after < self.watchdog.disruptions();
        let due = match state.renews_by(now) {
            Some(_) if is_in_doubt => Some(now),
            Some(until) if state.terms().renewed => {
                Some(self.watchdog.renewal_time(until, state.policy().ttl))
            }
            Some(_) => state.until(),
            None => None,
        };
        self.watchdog.book(self, booking, due);
    }

    async fn renew_as_booked(self: Arc<Self>, due: Instant) {
        let Some((until, confirmed)) = self.step(|state, booking, now| {
            let until = state.renews_by(now).filter(|_| booking.is_for(due))?;
            self.watchdog.book(
                &self,
                booking,
                Some(now + pause_after_renewal(until - now, state.policy().ttl)),
            );
            let is_queued = state.claims().any(|claim| claim.is_renewal_unsent());
            (!is_queued).then(|| (until, state.until()))
        }) else {
            return;
        };
        let limit = until.min(Instant::now() + SLOWEST_RENEWAL);
        let Err(error) = self.renew(Some(limit)).await else { return };
        let is_first = self.step_if(Check::Held, |state, booking, now| {
            // A later renewal has got through meanwhile.
            if state.until() > confirmed {
                return false;
            }
            let soon = now + pause_after_failure(state.policy().ttl);
            self.watchdog.book(&self, booking, earliest(booking.due(), Some(soon)));
            state.renewal_failed(error.clone())
        });
        if let Ok(true) = is_first {
            let site = self.policy().site;
            env::report(move || site.warn("lock renewal failed; retrying", &error));
        }
    }

    /// Ends the hold if `only_if` agrees.
    pub(super) fn end(
        self: &Arc<Self>,
        only_if: impl FnOnce(&mut State, Instant) -> bool,
    ) -> Option<Ending> {
        if !self.watchdog.process().is_current() {
            return None;
        }
        let ending = self.step(|state, booking, now| {
            only_if(state, now).then(|| {
                self.watchdog.book(self, booking, None);
                state.end(now)
            })
        });
        self.changed.notify_waiters();
        ending
    }
}

/// A report that finds the subscriber stuck is dropped. Its span then leaks, since closing it would block too.
fn report_in(span: Span, emit: impl FnOnce() + Send + 'static) {
    let span = ManuallyDrop::new(span);
    env::report(move || ManuallyDrop::into_inner(span).in_scope(emit));
}

impl Renewable for Hold {
    fn renew_if_due(self: Arc<Self>, due: Instant) -> BoxFuture<'static, ()> {
        Box::pin(self.renew_as_booked(due))
    }

    fn book_again(self: Arc<Self>) {
        self.step(|state, booking, now| self.book_renewal(state, booking, now));
    }
}

impl Owner for Hold {
    fn revoked(&self, key: &Key) {
        self.step(|state, _, _| {
            state.slot_of(key).into_iter().for_each(|slot| state.revoked(slot))
        });
    }
}
