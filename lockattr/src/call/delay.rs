//! The lock delay: how long a key is kept after a body that may have left a request on its way.
//!
//! A body that is dropped, or that gives up on a slow reply, cannot recall what it has sent. If the
//! next holder read before that write landed, one update would be lost. The longer the body had
//! waited, the slower its store is, and so the longer the key is kept.

use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use crate::env::WakeDetector;

/// It covers a healthy commit that was sent just before the body ended.
const SHORTEST: Duration = Duration::from_millis(50);

/// A longer delay would cost a hot key most of its rate.
const LONGEST: Duration = Duration::from_secs(1);

/// An `Err` straight after a wait of this length is taken for the body's own timeout.
const TIMEOUT: Duration = Duration::from_millis(100);

/// Times one body's waits.
pub(super) struct Delay {
    /// The `lock_delay` option.
    fixed: Option<Duration>,
    /// When the body's last wait began. `None` unless it has started and not finished.
    waiting_since: Option<Instant>,
    wakes: WakeDetector,
}

impl Delay {
    pub(super) fn new(fixed: Option<Duration>) -> Self {
        Self { fixed, waiting_since: None, wakes: WakeDetector::default() }
    }

    /// For a body that blocks its thread, which counts as one wait.
    pub(super) fn start(&mut self) {
        self.waiting_since = Some(Instant::now());
    }

    /// Only a poll that the body was woken for ends its wait. A caller's `timeout` or `select!` also
    /// polls it for reasons of its own.
    pub(super) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        body: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let woken_at = self.wakes.take().then(Instant::now);
        self.waiting_since.get_or_insert_with(Instant::now);
        let poll = body(&mut Context::from_waker(&self.wakes.waker(cx.waker())));
        if poll.is_pending() {
            self.waiting_since = woken_at.or(self.waiting_since);
        }
        poll
    }

    pub(super) fn succeeded(&mut self) {
        self.waiting_since = None;
    }

    /// The body has returned an `Err`. Gives the time to keep its keys.
    pub(super) fn failed(&mut self) -> Duration {
        let timeout = self.last_wait().filter(|wait| *wait >= TIMEOUT);
        self.after(timeout)
    }

    /// Gives the time to keep the keys, which is zero unless the body is stopped half-way.
    pub(super) fn stopped(&mut self) -> Duration {
        let wait = self.last_wait();
        self.after(wait)
    }

    fn last_wait(&mut self) -> Option<Duration> {
        self.waiting_since.take().map(|since| since.elapsed())
    }

    fn after(&self, wait: Option<Duration>) -> Duration {
        let Some(wait) = wait else { return Duration::ZERO };
        self.fixed.unwrap_or_else(|| (SHORTEST + wait * 3).min(LONGEST))
    }
}
