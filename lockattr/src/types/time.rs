//! Deadlines, in which `None` stands for never.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

/// The future's output, or `None` once the deadline passes.
pub(crate) fn timeout_at<F: Future>(
    deadline: Option<Instant>,
    future: F,
) -> impl Future<Output = Option<F::Output>> {
    // Not an `async fn`, which would hold room for `future` twice.
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, future).map(Result::ok).left_future(),
        None => future.map(Some).right_future(),
    }
}

/// Never, for a span that is too long for the clock.
pub(crate) fn deadline_after(from: Instant, span: Duration) -> Option<Instant> {
    const DECADE: Duration = Duration::from_secs(10 * 365 * 86_400);
    (span < DECADE).then(|| from + span)
}

pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}

/// Rounded up: a server must keep a key at least as long as we count on it.
pub(crate) fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

/// `first`, doubled for each round, up to `most`.
pub(crate) fn doubled(first: Duration, rounds: u32, most: Duration) -> Duration {
    first.saturating_mul(1 << rounds.min(20)).min(most)
}
