//! One piece of work under one lock, in a task of its own.

use std::fmt;
use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use crate::api::Guard;
use crate::env;
use crate::lease::Lease;
use crate::types::error::Result;

/// Work that keeps ending at once is started no more often than this. Roles are then still filled
/// within 2 s of an outage's end.
const RESTART: Duration = Duration::from_secs(1);

/// Where the server keeps no queue, a rival needs about one poll to take the lock.
pub(super) const SHORTEST_REST: Duration = Duration::from_millis(100);

/// Work that returns this soon has failed, although it gave no error.
const AT_ONCE: Duration = Duration::from_secs(1);

/// Work that has run for this long has shown that this member can do it, however it ends.
pub(super) const PROVEN: Duration = Duration::from_secs(10);

/// A role's work, and the options that concern it. The work gives the text of its error.
#[derive(Clone)]
pub(super) struct Work {
    pub(super) start: Arc<dyn Fn(Duty) -> BoxFuture<'static, Result<(), String>> + Send + Sync>,
    pub(super) name: &'static str,
    pub(super) leave_within: Option<Duration>,
}

/// How work ended that nobody had asked to leave.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Finished,
    Failed,
    /// It says nothing of this member's health.
    Lost,
}

/// What a [`Role`](super::Role)'s work is given: its shard, its lease, and word of when to leave.
pub struct Duty {
    shard: u32,
    lease: Lease,
    is_asked: watch::Receiver<bool>,
}

impl Duty {
    /// The shard's number, or 0 for a leader.
    #[must_use]
    pub fn shard(&self) -> u32 {
        self.shard
    }

    /// The lease on the role's key, as for a [`proof`](Lease::proof).
    #[must_use]
    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Ends once `stop` has come, or the shard is wanted elsewhere. Finish the present step then, and
    /// return: the lock is held until you do. It is safe to cancel, and to call again.
    pub async fn asked_to_leave(&self) {
        let _ = self.is_asked.clone().wait_for(|is_asked| *is_asked).await;
    }
}

impl fmt::Debug for Duty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut duty = f.debug_struct("Duty");
        duty.field("shard", &self.shard).field("lease", &self.lease).finish_non_exhaustive()
    }
}

/// The means to ask one piece of work to leave.
pub(super) struct Leave(watch::Sender<bool>);

impl Leave {
    pub(super) fn ask(self) {
        self.0.send_replace(true);
    }
}

/// Logs that a role is taken, and on drop that it is given up.
pub(super) struct Term {
    lease: Lease,
    name: &'static str,
}

impl Term {
    pub(super) fn begin(lease: &Lease, name: &'static str) -> Self {
        let term = Self { lease: lease.clone(), name };
        term.log("role taken");
        term
    }

    fn log(&self, message: &'static str) {
        let (lease, template) = (self.lease.clone(), self.name);
        env::report(move || tracing::info!(key = lease.shown_key(), template, "{message}"));
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.log("role given up");
    }
}

/// Starts the work. The future ends after the release, and dropping it stops the work.
///
/// If nobody has asked the work to leave, the future also waits out the back-off, and says how the work ended.
pub(super) fn start(
    guard: Guard,
    shard: u32,
    work: &Work,
) -> Result<(Leave, impl Future<Output = Option<End>> + use<>)> {
    let (leave, mut is_asked) = watch::channel(false);
    let duty = Duty { shard, lease: guard.clone(), is_asked: is_asked.clone() };
    let (mut running, ended) = oneshot::channel();
    let working = perform(guard, duty, work.clone());
    let task = async move {
        let end = tokio::select! {
            biased;
            () = running.closed() => return,
            end = working => end,
        };
        let _ = running.send(end);
    };
    env::spawn(&env::runtime()?, task.in_current_span());
    let began = Instant::now();
    let ended = async move {
        let end = ended.await.unwrap_or(End::Lost);
        let rest = env::jitter(RESTART).saturating_sub(began.elapsed()).max(SHORTEST_REST);
        tokio::select! {
            biased;
            _ = is_asked.wait_for(|is_asked| *is_asked).map(drop) => None,
            () = sleep(rest) => Some(end),
        }
    };
    Ok((Leave(leave), ended))
}

async fn perform(guard: Guard, duty: Duty, work: Work) -> End {
    let (lease, mut is_asked) = (duty.lease.clone(), duty.is_asked.clone());
    let (template, began) = (work.name, Instant::now());
    let _term = Term::begin(&lease, template);
    let has_returned = AtomicBool::new(false);
    let overstays = async {
        let _ = is_asked.wait_for(|is_asked| *is_asked).await;
        match work.leave_within {
            Some(limit) => sleep(limit).await,
            None => pending().await,
        }
        if has_returned.load(Relaxed) {
            // Only its release is left.
            pending().await
        }
    };
    let body = async {
        let outcome = (work.start)(duty).await;
        has_returned.store(true, Relaxed);
        if let Err(error) = outcome.clone() {
            let lease = lease.clone();
            env::report(move || {
                tracing::warn!(key = lease.shown_key(), template, error, "a role's work failed")
            });
        }
        // Before the release, which a slow store would add to.
        (outcome.is_ok(), began.elapsed())
    };
    let outcome = tokio::select! {
        biased;
        outcome = AssertUnwindSafe(guard.run_fallible(body, |(is_ok, _)| !is_ok)).catch_unwind() => outcome,
        () = overstays => {
            let (lease, message) = (lease.clone(), "a role's work did not leave in time, and was dropped");
            env::report(move || tracing::warn!(key = lease.shown_key(), template, "{message}"));
            return End::Lost;
        }
    };
    // A loss has been logged, and a panic printed.
    match outcome {
        Ok(Err(_)) => End::Lost,
        Ok(Ok((true, lasted))) if lasted >= AT_ONCE => End::Finished,
        _ if began.elapsed() >= PROVEN => End::Finished,
        _ => End::Failed,
    }
}
