//! Giving a lease back: awaited, in the background, or from a drop.
//!
//! Whatever a caller leaves unfinished, the watchdog's thread finishes.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::backend::retry;
use crate::backend::{Key, Kind, Ticket};
use crate::lease::hold::{Hold, Phase, State};
use crate::lease::watchdog;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::util::{after, before, locked};

/// How long a background release may sit on its caller's runtime, which may have gone idle.
const TAKE_OVER: Duration = Duration::from_millis(100);

/// An unanswered request to acquire can arrive after the release. These pauses, in ms, separate
/// the further releases that catch it.
const SWEEPS: [u64; 6] = [25, 75, 200, 400, 800, 1600];

/// The sole right to end a hold. Dropping it releases.
pub(crate) struct Tenure(pub(crate) Arc<Hold>);

impl Tenure {
    /// Fails with `Lost` if the lease had ended early, or with why the release is unconfirmed.
    pub(crate) fn release(self) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.release_and_wait())
    }

    async fn release_and_wait(self) -> Result<()> {
        let hold = &self.0;
        let closed = close(hold);
        if hold.state().phase == Phase::Released {
            return closed;
        }
        let attempts = async {
            match send(hold).await {
                // A second sending finds no key if the first arrived, so it proves no loss.
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    send(hold).await.map(|_| None)
                }
                first => first,
            }
        };
        let patience =
            (hold.core.kind != Kind::Memory).then(|| Instant::now() + hold.core.io_timeout);
        let missing = before(patience, attempts)
            .await
            .unwrap_or_else(|| Err(LockError::unavailable("the release got no answer")));
        // Past its deadline, a key may have expired after the work was done.
        let was_in_use = |state: &State| {
            state.started.is_some() && state.until.is_none_or(|until| Instant::now() < until)
        };
        let verdict = match missing {
            Ok(Some(key)) if closed.is_ok() && was_in_use(&hold.state()) => {
                let loss = hold.gone(&key);
                tracing::warn!(key = loss.key(), error = %loss, "lock lost");
                hold.state().loss = Some(loss.clone());
                Err(loss)
            }
            Ok(_) => Ok(()),
            Err(error) => return closed.and(Err(report_failure(hold, &error))),
        };
        settle(hold);
        closed.and(verdict)
    }

    /// Starts the release at once, so that it precedes the caller's next request.
    pub(crate) fn release_in_background(self) {
        let _ = close(&self.0);
        let hold = self.0.clone();
        let mut releasing = Box::pin(async move {
            if send(&self.0).await.is_ok() {
                settle(&self.0);
            }
            drop(self);
        });
        if let Ok(runtime) = Handle::try_current()
            && (&mut releasing).now_or_never().is_none()
        {
            watchdog::schedule(&hold, &mut hold.state(), Some(Instant::now() + TAKE_OVER));
            runtime.spawn(releasing);
        }
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        if !abandon(&self.0) {
            // The process may be about to end. If a runtime is here, only its own end says so.
            let linger = Linger(self.0.clone());
            if let Ok(runtime) = Handle::try_current() {
                runtime.spawn(async move {
                    released(&linger.0).await;
                    drop(linger);
                });
            }
        }
    }
}

/// Ends the hold without waiting. True if nothing remains to be done.
pub(crate) fn abandon(hold: &Arc<Hold>) -> bool {
    let _ = close(hold);
    if hold.state().phase == Phase::Released {
        return true;
    }
    if hold.core.kind == Kind::Memory {
        send(hold).now_or_never();
    } else if let Ok(runtime) = watchdog::runtime() {
        runtime.spawn(until_done(hold.clone()));
        return false;
    }
    settle(hold);
    true
}

/// Stops renewals and fixes the verdict on the lease so far.
fn close(hold: &Arc<Hold>) -> Result<()> {
    let mut state = hold.state();
    if state.phase < Phase::Releasing {
        hold.notice_expiry(&mut state, Instant::now());
        state.phase = Phase::Releasing;
        hold.core.releases.count.fetch_add(1, Ordering::SeqCst);
        watchdog::schedule(hold, &mut state, None);
        hold.changed.notify_waiters();
    }
    let verdict = state.loss.clone().map_or(Ok(()), Err);
    let is_empty = state.claims.iter().all(|claim| !claim.known && claim.unanswered == 0);
    drop(state);
    if is_empty {
        settle(hold);
    }
    verdict
}

/// One request for each key. Gives a key that was no longer ours, if there is one.
async fn send(hold: &Hold) -> Result<Option<Key>> {
    let (tickets, owed) = {
        let state = hold.state();
        let claims = state.claims.iter().filter(|claim| claim.known || claim.unanswered > 0);
        (
            claims.map(|claim| claim.ticket.clone()).collect::<Vec<_>>(),
            hold.owed(&state, Instant::now()),
        )
    };
    let request = |ticket| hold.core.backend.release(ticket, owed);
    if let [ticket] = &tickets[..] {
        return Ok((!request(ticket).await?).then(|| ticket.key.clone()));
    }
    let answers = join_all(tickets.iter().map(request)).await;
    match answers.iter().position(|answer| matches!(answer, Ok(false))) {
        Some(at) if answers.iter().all(Result::is_ok) => Ok(Some(tickets[at].key.clone())),
        _ => answers.into_iter().try_fold(None, |_, answer| answer.map(|_| None)),
    }
}

/// Runs on the watchdog's thread.
pub(crate) async fn until_done(hold: Arc<Hold>) {
    let attempt = || async {
        if hold.state().phase == Phase::Released {
            return Ok(None);
        }
        send(&hold).await.map_err(|error| report_failure(&hold, &error))
    };
    retry::within(hold.policy.ttl, attempt).await;
    settle(&hold);
}

/// Warns once for each lease. A failed acquisition has already told its caller.
fn report_failure(hold: &Hold, error: &LockError) -> LockError {
    let mut state = hold.state();
    let error = hold.error(&state, error.kind(), error.cause());
    if !std::mem::replace(&mut state.release_failed, true) && state.started.is_some() {
        tracing::warn!(key = error.key(), %error, "lock release failed; retrying in the background");
    }
    error
}

fn settle(hold: &Arc<Hold>) {
    let mut state = hold.state();
    if std::mem::replace(&mut state.phase, Phase::Released) == Phase::Released {
        return;
    }
    watchdog::schedule(hold, &mut state, None);
    let doubted = state.claims.iter().filter(|claim| claim.unanswered > 0);
    let doubted: Vec<Ticket> = doubted.map(|claim| claim.ticket.clone()).collect();
    let now = Instant::now();
    let owed = hold.owed(&state, now);
    let report = state
        .started
        .zip(state.claims.first())
        .map(|(started, claim)| (claim.ticket.key.clone(), now - started));
    let failure = state
        .loss
        .as_ref()
        .map(LockError::kind)
        .or(hold.overran(&state, now).then_some(ErrorKind::HeldTooLong));
    drop(state);

    if let Some((key, held)) = report {
        hold.policy.site.released(hold.core.short(&key), held, failure);
    }
    if !doubted.is_empty()
        && let Ok(runtime) = watchdog::runtime()
    {
        let core = hold.core.clone();
        runtime.spawn(async move {
            for pause in SWEEPS.map(Duration::from_millis) {
                sleep(pause).await;
                // Never ahead of the end of `min_hold`.
                if Instant::now() >= now + owed {
                    before(
                        after(Instant::now(), pause),
                        join_all(
                            doubted
                                .iter()
                                .map(|ticket| core.backend.release(ticket, Duration::ZERO)),
                        ),
                    )
                    .await;
                }
            }
        });
    }
    hold.changed.notify_waiters();
    if hold.core.releases.count.fetch_sub(1, Ordering::SeqCst) == 1 {
        hold.core.releases.none_left.notify_waiters();
    }
}

async fn released(hold: &Hold) {
    loop {
        let changed = pin!(hold.changed.notified());
        if hold.state().phase == Phase::Released {
            return;
        }
        changed.await;
    }
}

/// Blocks on drop until the release is done, for at most one I/O timeout. It is dropped early only
/// outside a runtime or by one that is shutting down, where no task is held up.
struct Linger(Arc<Hold>);

impl Drop for Linger {
    fn drop(&mut self) {
        let hold = self.0.clone();
        let core = &self.0.core;
        // With Redis down, a thousand guards must not each wait out the timeout.
        let is_futile =
            locked(&core.releases.timed_out).is_some_and(|at| at.elapsed() < core.io_timeout * 5);
        if is_futile || hold.state().phase == Phase::Released {
            return;
        }
        let Ok(runtime) = watchdog::runtime() else { return };
        let (done, wait) = std::sync::mpsc::channel();
        runtime.spawn(async move {
            released(&hold).await;
            let _ = done.send(());
        });
        if wait.recv_timeout(core.io_timeout).is_err() {
            *locked(&core.releases.timed_out) = Some(Instant::now());
        }
    }
}

/// A client's releases that are under way.
#[derive(Default)]
pub(crate) struct Releases {
    count: AtomicUsize,
    none_left: Notify,
    timed_out: Mutex<Option<Instant>>,
}

impl Releases {
    pub(crate) async fn finished(&self) {
        loop {
            let none_left = pin!(self.none_left.notified());
            if self.count.load(Ordering::SeqCst) == 0 {
                return;
            }
            none_left.await;
        }
    }
}
