//! All that the library takes from the process around it.
//!
//! One background thread serves every client, so renewals and clean-up go on while callers' threads
//! are blocked, and after their runtimes are gone. It must never run a user's code, which could
//! block or panic: `offload` moves events and wake-ups to other threads. `exit` makes an ending runtime wait
//! for its last releases. `fork` gives a forked child threads and clients of its own.
//!
//! `system` is the only source of background tasks, sockets, identity, randomness, the date and suspensions. The simulator
//! builds the library over another one.

mod apart;
mod detector;
mod exit;
mod fork;
mod offload;
mod repolled;
#[cfg(not(lockattr_simulated))]
mod suspension;
#[cfg(not(lockattr_simulated))]
mod system;
mod unawaited;

use std::time::Duration;

#[cfg(lockattr_simulated)]
use simulated_system as system;
use tokio::runtime::Handle;

use crate::types::error::{LockError, Result};
use crate::types::token::Identity;
pub(crate) use apart::Apart;
pub(crate) use detector::WakeDetector;
pub(crate) use exit::{ExitDelay, await_loose_releases, note_runtime};
pub(crate) use fork::{PerProcess, Process};
pub(crate) use offload::{report, shielded, wake};
pub(crate) use repolled::repolled;
#[cfg(feature = "postgres")]
pub(crate) use system::connect_except;
pub(crate) use system::{
    RuntimeId, connect, is_background, random, runtime_id, spawn, time_suspended, unix_millis,
};
pub(crate) use unawaited::Unawaited;

/// Marks a rare path that the simulator must reach, if a condition holds. Any other build has nothing of it.
macro_rules! reached {
    ($path:literal $(if $condition:expr)?) => {
        #[cfg(lockattr_simulated)]
        if true $(&& $condition)? {
            simulated_system::reached($path);
        }
    };
}
pub(crate) use reached;

pub(crate) fn runtime() -> Result<Handle> {
    Handle::try_current()
        .map_err(|_| LockError::config("lockattr must be called inside a tokio runtime"))
}

/// Comes before any request to a server.
pub(crate) fn prepare() -> Result<()> {
    exit::watch_runtime(&runtime()?)?;
    start_background()
}

pub(crate) fn start_background() -> Result<()> {
    system::start_background()
        .map_err(|error| LockError::unavailable(format!("the watchdog cannot start: {error}")))
}

/// Does nothing unless `start_background` has succeeded, as it has before any request.
pub(crate) fn spawn_background(task: impl Future<Output = ()> + Send + 'static) {
    system::spawn_background(task);
}

/// Runs `task` on the background thread, and so with that thread's connections.
pub(crate) async fn in_background<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let (send, outcome) = tokio::sync::oneshot::channel();
    spawn_background(async move { drop(send.send(task.await)) });
    shielded(outcome)
        .await
        .unwrap_or_else(|_| Err(LockError::unavailable("the watchdog has ended")))
}

/// Runs `task` on the background thread, and blocks this one. It needs nothing of any runtime here.
pub(crate) fn block_on<T: Send + 'static>(
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    start_background()?;
    let (send, outcome) = std::sync::mpsc::sync_channel(1);
    spawn_background(async move { drop(send.send(task.await)) });
    outcome.recv().unwrap_or_else(|_| Err(LockError::unavailable("the watchdog has ended")))
}

pub(crate) fn identity() -> Identity {
    let (client, process, host) = system::identity();
    Identity { client: format!("{client:032x}"), process, host, clock: unix_millis }
}

/// Three quarters to all of `span`, so that rivals drift apart and none sleeps longer than it was told.
pub(crate) fn jitter(span: Duration) -> Duration {
    span.mul_f64(1.0 - f64::from(random() % 1024) / 4096.0)
}

/// A random part of `most`.
pub(crate) fn up_to(most: Duration) -> Duration {
    most.mul_f64(f64::from(random()) / f64::from(u32::MAX))
}
