//! Waiting, before a process ends, for what its calls have left under way.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Core;
use crate::backend::DEFAULT_TIMEOUT;
use crate::env;
use crate::types::time::deadline_after;

/// Releases end on several threads and connections, and to look at them is cheaper than to have each signal.
const POLL: Duration = Duration::from_millis(2);

/// Enough for a release to time out, reconnect and be sent again, twice.
const IO_TIMEOUTS: u32 = 5;

impl Core {
    pub(crate) async fn shutdown(&self) {
        let outliving = self.watchdog.outliving();
        let limit = self.backend().io_timeout().unwrap_or(DEFAULT_TIMEOUT) * IO_TIMEOUTS;
        // In the order in which work passes from one to the next.
        let is_over = || {
            !outliving.has_finishing() && self.backend().is_settled() && self.detector.is_settled()
        };
        until(is_over, limit).await;
        for body in outliving.finishing() {
            env::report(move || body.site.unfinished(body.key.as_deref()));
        }
        if !self.backend().is_settled() {
            let warning = "some lock releases are unconfirmed; those locks end at their `ttl`";
            env::report(move || tracing::warn!("{warning}"));
        }
    }

    pub(crate) async fn drain(&self, limit: Duration) -> bool {
        let outliving = self.watchdog.outliving();
        let is_over = || outliving.is_empty() && self.backend().is_settled();
        until(is_over, limit).await
    }
}

/// Without a runtime there is no timer, so it only looks.
async fn until(is_over: impl Fn() -> bool, limit: Duration) -> bool {
    let deadline = deadline_after(Instant::now(), limit);
    while !is_over() {
        if env::runtime().is_err() || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return false;
        }
        sleep(POLL).await;
    }
    true
}
