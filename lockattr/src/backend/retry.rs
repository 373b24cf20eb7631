//! Sending a request again after a failure in transit.

use crate::types::error::{ErrorKind, Result};

/// Repeats a request once, which gets past a connection that had silently died.
pub(crate) async fn once<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    match request().await {
        Err(error) if error.kind() == ErrorKind::Unavailable => request().await,
        first => first,
    }
}
