//! A call's options once they are checked.

use std::time::Duration;

use tokio::time::Instant;

use super::error::{LockError, Result};
use super::telemetry::Site;
pub(crate) use super::terms::{Limit, Terms};

/// It covers a monthly job. A longer span is most likely in the wrong unit.
pub(crate) const MAX_TTL: Duration = Duration::from_secs(30 * 86_400);

/// The options that last as long as the lease.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) site: Site,
    pub(crate) ttl: Duration,
    pub(crate) limit: Limit,
    pub(crate) min_hold: Duration,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) lock_delay: Option<Duration>,
    pub(crate) renew: bool,
    pub(crate) on_loss: OnLoss,
    pub(crate) release_in_background: bool,
}

/// What a loss does to a body.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnLoss {
    Cancel,
    Finish,
    /// It finishes, and its result stands.
    Keep,
}

/// Checks a time for which a key is to stay on the server.
pub(crate) fn check_span(what: &str, span: Duration) -> Result<()> {
    if span <= MAX_TTL {
        return Ok(());
    }
    Err(LockError::invalid(format!("{what} must be at most 30 days")))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    /// One attempt.
    Never,
    Until(Instant),
    Forever,
}

impl Wait {
    pub(crate) fn deadline(self) -> Option<Instant> {
        if let Self::Until(deadline) = self { Some(deadline) } else { None }
    }

    pub(crate) fn is_over(self) -> bool {
        self == Self::Never || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }
}
