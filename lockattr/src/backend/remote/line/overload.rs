//! Notices when arrival order has stopped serving anyone.
//!
//! With more callers than turns, the front of the queue is always about to give up: a grant finds
//! its caller gone, or the body is cancelled as it starts. Once that has happened turn after turn,
//! the line passes over callers who are near the age at which others gave up. Those who are older
//! than that have shown that they wait longer, and still come first.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// A bad turn adds two and a good one takes one away.
const THRESHOLD: u8 = 16;

/// Overload ends this long after the last caller gave up.
const CALM: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Overload {
    score: u8,
    is_bad_turn: bool,
    /// When a caller at the front last gave up, and at what age.
    last_loss: Option<(Instant, Duration)>,
}

impl Overload {
    pub(super) fn gave_up(&mut self, arrived: Instant, now: Instant) {
        if self.last_loss.is_some_and(|(at, _)| at + CALM <= now) && self.score >= THRESHOLD {
            self.score = 0;
        }
        (self.is_bad_turn, self.last_loss) = (true, Some((now, now - arrived)));
    }

    /// The key has come to this line.
    pub(super) fn turn(&mut self, is_wasted: bool) {
        let is_bad = std::mem::take(&mut self.is_bad_turn) || is_wasted;
        if self.score < THRESHOLD {
            self.score = if is_bad { self.score + 2 } else { self.score.saturating_sub(1) };
        }
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        self.score >= THRESHOLD && self.last_loss.is_some_and(|(at, _)| now < at + CALM)
    }

    /// The times of arrival of the callers to pass over.
    pub(super) fn doomed(&self, now: Instant) -> Option<Range<Instant>> {
        let (_, age) = self.last_loss.filter(|_| self.is_on(now))?;
        Some(now.checked_sub(age + age / 8 + Duration::from_millis(5))?..now.checked_sub(age / 2)?)
    }
}
