//! Sending a request again after a failure in transit.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::types::error::{ErrorKind, Result};
use crate::types::util::jitter;

/// Repeats a request once, which gets past a connection that had silently died.
pub(crate) async fn once<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    match request().await {
        Err(error) if error.kind() == ErrorKind::Unavailable => request().await,
        first => first,
    }
}

/// Repeats a release until it gets through, or the key would have expired anyway.
pub(crate) async fn within<T, F: Future<Output = Result<T>>>(
    ttl: Duration,
    release: impl Fn() -> F,
) {
    let give_up = Instant::now() + ttl;
    let mut pause = Duration::from_millis(20);
    while release().await.is_err_and(|error| error.kind() == ErrorKind::Unavailable)
        && Instant::now() < give_up
    {
        sleep(jitter(pause)).await;
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}
