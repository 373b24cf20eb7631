//! Events and metrics, from a call to its release. Events are at debug level unless something has failed.
//!
//! These run the user's subscriber and recorder, so they are called through `env::report`.

use std::time::Duration;

use super::error::{ErrorKind, LockError};

/// The code that asks for a lock.
#[derive(Clone, Copy)]
pub struct Site {
    /// The annotated function's path, which goes into its tokens.
    pub function: &'static str,
    /// The label for metrics: unlike keys, templates are few.
    pub template: &'static str,
}

/// How a body came to end before it had returned.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Interruption {
    Cancelled,
    Panicked,
}

/// Runs the block with `$metrics` as each version of the crate that is on. A recorder sees only its own.
macro_rules! record {
    ($metrics:ident => $block:block) => {
        #[cfg(feature = "metrics")]
        {
            use ::metrics as $metrics;
            $block
        }
        #[cfg(feature = "metrics-0-24")]
        {
            use ::metrics_0_24 as $metrics;
            $block
        }
    };
}

impl Site {
    /// Computed keys have no template, and must not become labels themselves.
    pub(crate) const BUILDER: Self = Self { function: "", template: "(builder)" };

    pub(crate) fn waiting(&self, key: Option<&str>) {
        tracing::debug!(key, template = self.template, "waiting for lock");
    }

    pub(crate) fn warn(&self, message: &str, error: &LockError) {
        let error = error.shown();
        tracing::warn!(key = error.key(), template = self.template, error = %error.logged(), "{message}");
    }

    pub(crate) fn lost(&self, label: Option<&str>, error: &LockError) {
        let error = error.shown();
        tracing::warn!(key = error.key(), template = self.template, label, error = %error.logged(), "lock lost");
    }

    pub(crate) fn unfinished(&self, key: Option<&str>) {
        let message = "a body that is to finish is still running after `shutdown`; use `drain` to wait longer";
        tracing::warn!(key, template = self.template, "{message}");
    }

    pub(crate) fn acquired(&self, key: Option<&str>, waited: Duration) {
        tracing::debug!(key, template = self.template, ?waited, "lock acquired");
        record!(metrics => {
            metrics::histogram!("lockattr_wait_seconds", "key" => self.template).record(waited);
            metrics::gauge!("lockattr_held", "key" => self.template).increment(1);
        });
    }

    pub(crate) fn refused(&self, error: &LockError, waited: Duration) {
        let error = error.shown();
        tracing::debug!(key = error.key(), template = self.template, ?waited, error = %error.logged(), "lock not acquired");
        record!(metrics => {
            metrics::histogram!("lockattr_wait_seconds", "key" => self.template).record(waited);
            metrics::counter!("lockattr_outcomes_total", "key" => self.template, "outcome" => outcome(Some(error.kind())))
                .increment(1);
        });
    }

    pub(crate) fn released(
        &self,
        key: Option<&str>,
        held: Duration,
        failure: Option<ErrorKind>,
        interruption: Option<Interruption>,
    ) {
        let outcome = match (failure, interruption) {
            (None, Some(Interruption::Cancelled)) => "cancelled",
            (None, Some(Interruption::Panicked)) => "panicked",
            _ => outcome(failure),
        };
        tracing::debug!(key, template = self.template, ?held, ?failure, outcome, "lock released");
        record!(metrics => {
            metrics::histogram!("lockattr_hold_seconds", "key" => self.template).record(held);
            metrics::gauge!("lockattr_held", "key" => self.template).decrement(1);
            metrics::counter!("lockattr_outcomes_total", "key" => self.template, "outcome" => outcome)
                .increment(1);
        });
    }
}

fn outcome(failure: Option<ErrorKind>) -> &'static str {
    match failure {
        None => "ok",
        Some(ErrorKind::Busy) => "busy",
        Some(ErrorKind::Unavailable) => "unavailable",
        Some(ErrorKind::Config) => "config",
        Some(ErrorKind::InvalidInput) => "invalid_input",
        Some(ErrorKind::Deadlock) => "deadlock",
        Some(ErrorKind::Lost) => "lost",
        Some(ErrorKind::HeldTooLong) => "held_too_long",
    }
}
