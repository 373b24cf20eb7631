//! What a caller is told.

use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use lockattr::{ErrorKind, LockError};

pub enum Failure {
    Invalid(&'static str),
    /// Someone else has an account. The time is known if they only keep it for a set span.
    Busy(Option<Duration>),
    /// The lock was lost, and `verify` refused the transaction.
    Stale,
    /// The transfer may have been made, as when the reply to the commit is lost.
    Unknown(anyhow::Error),
}

impl From<LockError> for Failure {
    fn from(error: LockError) -> Self {
        match error.kind() {
            ErrorKind::Busy if error.is_retryable() => Self::Busy(error.retry_after()),
            _ => Self::Unknown(error.into()),
        }
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error().and_then(|error| error.code()).as_deref() {
            Some("LK001") => Self::Stale,
            _ => Self::Unknown(error.into()),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self {
            Self::Invalid(reason) => (StatusCode::UNPROCESSABLE_ENTITY, reason).into_response(),
            Self::Busy(None) => (StatusCode::CONFLICT, "an account is busy").into_response(),
            Self::Busy(Some(wait)) => {
                let retry_after = [(header::RETRY_AFTER, wait.as_secs_f64().ceil().to_string())];
                (StatusCode::TOO_MANY_REQUESTS, retry_after, "an account is on hold")
                    .into_response()
            }
            Self::Stale => {
                eprintln!("LK001: a transfer outlived its lock, and was refused");
                (StatusCode::CONFLICT, "a later transfer came first").into_response()
            }
            Self::Unknown(cause) => {
                eprintln!("{cause:#}");
                (StatusCode::SERVICE_UNAVAILABLE, "send it again with the same key").into_response()
            }
        }
    }
}
