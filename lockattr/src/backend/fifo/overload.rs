//! Notices when arrival order has stopped serving anyone.
//!
//! With more callers than turns, the first in the queue is always about to give up: a grant finds
//! it gone, or its body is cancelled as it starts. Once that has happened turn after turn, the key
//! counts as overloaded. Callers near the age at which others gave up are then skipped. Those who
//! are older have shown that they wait longer, and still come first.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// Each wasted turn adds one to the score, and a good one takes one away. Stray cancellations never add up to this.
const THRESHOLD: u8 = 16;

/// A body that is cancelled leaves the key idle for its lock delay, and so wastes about this many turns.
const CANCELLED_BODY: u8 = 8;

/// From the threshold on, a wasted turn gives this score. Skipping makes most turns good, so overload
/// ends only after 48 good turns in a row.
const TOP: u8 = 64;

/// Overload also ends this long after the last caller gave up, so that order is soon exact again.
const CALM: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Overload {
    score: u8,
    /// How many turns have been wasted since the last one.
    wasted: u8,
    /// Whether a caller has joined since the last turn.
    has_arrival: bool,
    last_departure: Option<Departure>,
}

/// The first caller gave up.
#[derive(Clone, Copy)]
struct Departure {
    at: Instant,
    age: Duration,
}

impl Overload {
    pub(super) fn note_arrival(&mut self) {
        self.has_arrival = true;
    }

    pub(super) fn note_departure(&mut self, arrived: Instant, now: Instant) {
        if self.score >= THRESHOLD && self.patience(now).is_none() {
            self.score = 0;
        }
        // Each departure counts as a wasted turn, since a line among many clients hears of only some of their turns.
        // The cap is below the threshold, so the departures during one long turn are no overload.
        self.wasted = (self.wasted + 1).min(CANCELLED_BODY);
        self.last_departure = Some(Departure { at: now, age: now - arrived });
    }

    pub(super) fn note_cancellation(&mut self, arrived: Instant, now: Instant) {
        self.note_departure(arrived, now);
        self.wasted = CANCELLED_BODY;
    }

    /// A queue that only shrinks is not overloaded, whoever leaves it.
    pub(super) fn note_turn(&mut self, is_wasted: bool) {
        let wasted = std::mem::take(&mut self.wasted).max(is_wasted.into());
        self.score = match (wasted, std::mem::take(&mut self.has_arrival)) {
            (0, _) => self.score.saturating_sub(1),
            (_, false) => self.score,
            (_, true) if self.score + wasted >= THRESHOLD => TOP,
            (_, true) => self.score + wasted,
        };
    }

    pub(super) fn patience(&self, now: Instant) -> Option<Duration> {
        let last = self.last_departure.filter(|last| now < last.at + CALM)?;
        (self.score >= THRESHOLD).then_some(last.age)
    }

    /// The times of arrival of the callers to skip: from half of the patience to a little past it.
    pub(super) fn doomed(&self, now: Instant) -> Option<Range<Instant>> {
        let patience = self.patience(now)?;
        let oldest = patience + patience / 8 + Duration::from_millis(5);
        Some(now.checked_sub(oldest)?..now.checked_sub(patience / 2)?)
    }
}
