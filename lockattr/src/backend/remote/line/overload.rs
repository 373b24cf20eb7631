//! Notices when arrival order has stopped serving anyone.
//!
//! With more waiters than turns, the front of the queue is always about to give up: a grant finds
//! its waiter gone, or the body is cancelled as it starts. Once that has happened turn after turn,
//! the line passes over waiters who are near the age at which others gave up. Those who are older
//! than that have shown that they wait longer, and still come first.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// A wasted turn adds one to the score, and a good one takes one away. Stray cancellations never add up to this.
const THRESHOLD: u8 = 16;

/// A body that is cancelled leaves the key idle for its lock delay, and so wastes about this many turns.
const CANCELLED_BODY: u8 = 8;

/// From the threshold on, a wasted turn gives this score. Passing waiters over makes most turns good,
/// and overload must last through 48 of those.
const TOP: u8 = 64;

/// Overload ends this long after the last waiter gave up, so that order is soon exact again.
const CALM: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Overload {
    score: u8,
    /// What has happened since the last turn: how many turns were wasted, and whether anyone came.
    wasted: u8,
    pub(super) has_arrival: bool,
    /// When a waiter at the front last gave up, and at what age.
    last_loss: Option<(Instant, Duration)>,
}

impl Overload {
    pub(super) fn gave_up(&mut self, arrived: Instant, now: Instant) {
        if self.score >= THRESHOLD && !self.is_on(now) {
            self.score = 0;
        }
        self.wasted = self.wasted.max(1);
        self.last_loss = Some((now, now - arrived));
    }

    /// A waiter gave up soon after its body had started.
    pub(super) fn cancelled(&mut self, arrived: Instant, now: Instant) {
        self.gave_up(arrived, now);
        self.wasted = CANCELLED_BODY;
    }

    /// The key has come to this line. A queue that only shrinks is not overloaded, whoever leaves it.
    pub(super) fn turn(&mut self, is_wasted: bool) {
        let wasted = std::mem::take(&mut self.wasted).max(is_wasted.into());
        self.score = match (wasted, std::mem::take(&mut self.has_arrival)) {
            (0, _) => self.score.saturating_sub(1),
            (_, false) => self.score,
            (_, true) if self.score + wasted >= THRESHOLD => TOP,
            (_, true) => self.score + wasted,
        };
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        self.score >= THRESHOLD && self.last_loss.is_some_and(|(at, _)| now < at + CALM)
    }

    /// The times of arrival of the waiters to pass over.
    pub(super) fn doomed(&self, now: Instant) -> Option<Range<Instant>> {
        let (_, age) = self.last_loss.filter(|_| self.is_on(now))?;
        Some(now.checked_sub(age + age / 8 + Duration::from_millis(5))?..now.checked_sub(age / 2)?)
    }
}
