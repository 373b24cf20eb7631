//! Times a body's waits, apart from the library.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::time::Instant;

use crate::scenario::ms;

/// The default lock delay after no wait at all.
pub const SHORTEST_DELAY: Duration = ms(50);

pub struct Waits {
    since: Cell<Instant>,
    is_woken: Arc<AtomicBool>,
}

struct Relay {
    is_woken: Arc<AtomicBool>,
    task: Waker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
        self.task.wake_by_ref();
    }
}

impl Waits {
    pub fn start() -> Self {
        Self { since: Cell::new(Instant::now()), is_woken: Arc::default() }
    }

    /// A new wait starts when the body is woken and does not finish. Other polls are its caller's doing.
    pub fn poll(&self, body: Pin<&mut impl Future<Output = ()>>, cx: &Context) -> Poll<()> {
        let was_woken = self.is_woken.swap(false, Relaxed);
        let relay = Relay { is_woken: self.is_woken.clone(), task: cx.waker().clone() };
        let poll = body.poll(&mut Context::from_waker(&Arc::new(relay).into()));
        if was_woken && poll.is_pending() {
            self.since.set(Instant::now());
        }
        poll
    }

    pub fn last(&self) -> Duration {
        self.since.get().elapsed()
    }

    /// The lock delay of a call that does not set one.
    pub fn default_delay(&self) -> Duration {
        (SHORTEST_DELAY + self.last() * 3).min(ms(1000))
    }
}
