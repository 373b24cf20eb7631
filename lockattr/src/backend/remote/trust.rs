//! How much of a lease can be trusted, and how much a body needs to start.

use std::time::Duration;

use tokio::time::Instant;

use crate::types::options::Terms;
use crate::types::time::deadline_after;

/// The margin covers clocks whose rates differ by 1%, and a server's rounding to milliseconds.
pub(super) fn trusted_until(from: Instant, span: Duration) -> Instant {
    let drift = span / 100 + Duration::from_millis(2);
    deadline_after(from, span.saturating_sub(drift)).unwrap_or(from)
}

/// Whether enough is left of a grant to start a body under it. A third leaves time for a renewal.
pub(super) fn is_worth_taking(until: Instant, terms: Terms, now: Instant) -> bool {
    until >= now + if terms.renewed { terms.ttl / 3 } else { terms.ttl / 2 }
}

/// A lease that began before its caller had it is renewed first, unless it is nearly whole.
pub(super) fn is_nearly_whole(until: Instant, terms: Terms, now: Instant) -> bool {
    until >= now + terms.ttl * 3 / 4
}
