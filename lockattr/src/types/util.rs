//! Small helpers over std and tokio.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::types::error::{LockError, Result};

/// Only a waker or a log subscriber could panic under our mutexes, and neither leaves data half-written.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The future's output, or `None` once the deadline passes.
pub(crate) fn before<F: Future>(
    deadline: Option<Instant>,
    future: F,
) -> impl Future<Output = Option<F::Output>> {
    // Not an `async fn`, which would hold room for `future` twice.
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, future).map(Result::ok).left_future(),
        None => future.map(Some).right_future(),
    }
}

/// `None` stands for never, which is also what a span too long for the clock means.
pub(crate) fn after(from: Instant, span: Duration) -> Option<Instant> {
    const DECADE: Duration = Duration::from_secs(10 * 365 * 86_400);
    (span < DECADE).then(|| from + span)
}

pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// Half to all of `span`, so that rivals drift apart and none sleeps longer than it was told.
pub(crate) fn jitter(span: Duration) -> Duration {
    span.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Rounded up: Redis must keep a key at least as long as we count on it.
pub(crate) fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

pub(crate) fn require_runtime() -> Result<Handle> {
    Handle::try_current()
        .map_err(|_| LockError::config("lockattr must be called inside a tokio runtime"))
}
