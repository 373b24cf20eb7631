//! Tells a poll that a future has asked for from one that only its task has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};

use futures_util::task::AtomicWaker;

/// Stands between a future and its task's waker, and notes each wake-up.
pub(crate) struct WakeDetector {
    relay: Arc<Relay>,
    waker: Waker,
}

#[derive(Default)]
struct Relay {
    is_woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }
}

impl Default for WakeDetector {
    fn default() -> Self {
        let relay = Arc::<Relay>::default();
        Self { waker: relay.clone().into(), relay }
    }
}

impl WakeDetector {
    /// Whether there has been a wake-up since this was last asked.
    pub(crate) fn take(&self) -> bool {
        self.relay.is_woken.swap(false, SeqCst)
    }

    /// The context to poll the future with, in place of its task's.
    pub(crate) fn context(&self, task: &Context<'_>) -> Context<'_> {
        self.relay.task.register(task.waker());
        Context::from_waker(&self.waker)
    }
}
