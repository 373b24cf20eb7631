//! The one background thread, and the schedule of renewals that it runs.
//!
//! It has its own runtime and connections, so it works while callers' threads are blocked and
//! after their runtimes are gone. A short hold costs it nothing: the thread is woken only for a
//! lease that is due before it would wake anyway.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use once_cell::sync::OnceCell;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::lease::hold::{Hold, Phase, State};
use crate::lease::release;
use crate::types::error::{LockError, Result};
use crate::types::util::{before, earliest, locked};

/// Renewals started between two looks at the connections.
const BURST: usize = 512;

struct Schedule {
    /// By time, then by address.
    due: BTreeMap<(Instant, usize), Arc<Hold>>,
    wakes_at: Option<Instant>,
}

static SCHEDULE: Mutex<Schedule> = Mutex::new(Schedule { due: BTreeMap::new(), wakes_at: None });
static SOONER: Notify = Notify::const_new();

pub(crate) fn runtime() -> Result<&'static Handle> {
    static RUNTIME: OnceCell<Handle> = OnceCell::new();
    let start = || {
        let (send, receive) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("lockattr".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = send.send(Ok(runtime.handle().clone()));
                    runtime.block_on(watch());
                }
                Err(error) => drop(send.send(Err(error))),
            }
        })?;
        receive.recv().map_err(std::io::Error::other)?
    };
    RUNTIME
        .get_or_try_init(start)
        .map_err(|error| LockError::unavailable(format!("the watchdog cannot start: {error}")))
}

/// A third of the way through the lease, rounded down so that neighbours share a request.
pub(crate) fn renewal_time(until: Instant, ttl: Duration) -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let exact = until.checked_sub(ttl * 2 / 3).unwrap_or(*ORIGIN);
    let step = (ttl / 32).min(Duration::from_millis(50));
    let excess = (exact - *ORIGIN).as_nanos() % step.as_nanos().max(1);
    exact - Duration::from_nanos(excess.try_into().unwrap_or(0))
}

/// Moves the hold in the schedule. Taking its state keeps two threads' moves in order.
pub(crate) fn schedule(hold: &Arc<Hold>, state: &mut State, due: Option<Instant>) {
    if state.due == due {
        return;
    }
    let address = Arc::as_ptr(hold).addr();
    let mut schedule = locked(&SCHEDULE);
    if let Some(old) = std::mem::replace(&mut state.due, due) {
        schedule.due.remove(&(old, address));
    }
    if let Some(due) = due {
        schedule.due.insert((due, address), hold.clone());
        if schedule.wakes_at.is_none_or(|planned| due < planned) {
            schedule.wakes_at = Some(due);
            SOONER.notify_one();
        }
    }
}

async fn watch() {
    loop {
        let now = Instant::now();
        let mut ready = Vec::new();
        let next = {
            let mut schedule = locked(&SCHEDULE);
            while let Some(first) = schedule
                .due
                .first_entry()
                .filter(|first| first.key().0 <= now && ready.len() < BURST)
            {
                ready.push(first.remove_entry());
            }
            // A planned time stands even if its lease is gone, or each new lease would wake us.
            let first = schedule.due.first_key_value().map(|((due, _), _)| *due);
            schedule.wakes_at = earliest(first, schedule.wakes_at.filter(|planned| *planned > now));
            schedule.wakes_at
        };
        if ready.is_empty() {
            before(next, SOONER.notified()).await;
        }
        for ((due, _), hold) in ready {
            tend(hold, due, now);
        }
        tokio::task::yield_now().await;
    }
}

fn tend(hold: Arc<Hold>, due: Instant, now: Instant) {
    let mut state = hold.state();
    if state.due != Some(due) {
        return;
    }
    state.due = None;
    if state.phase == Phase::Releasing {
        drop(state);
        tokio::spawn(release::until_done(hold));
    } else if state.renewing && hold.status(&mut state, now).is_ok() {
        // If this renewal hangs, the next goes beside it, on a new connection.
        schedule(&hold, &mut state, Some(now + hold.policy.ttl / 6));
        drop(state);
        tokio::spawn(renew(hold));
    }
}

async fn renew(hold: Arc<Hold>) {
    let Err(error) = hold.renew().await else { return };
    let (mut state, now) = (hold.state(), Instant::now());
    if hold.status(&mut state, now).is_ok() {
        if state.trouble.is_none() {
            tracing::warn!(key = error.key(), %error, "lock renewal failed; retrying");
        }
        state.trouble = Some(error);
        let soon = now + (hold.policy.ttl / 20).min(Duration::from_millis(200));
        let due = earliest(state.due, Some(soon));
        schedule(&hold, &mut state, due);
    }
}
