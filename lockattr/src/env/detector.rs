//! Tells a poll that a future has asked for from one that only its task has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};

use futures_util::task::AtomicWaker;

/// Stands between a future and its task's waker, and notes each wake-up.
#[derive(Default)]
pub(crate) struct WakeDetector(Arc<Relay>);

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

impl WakeDetector {
    /// Whether there has been a wake-up since this was last asked.
    pub(crate) fn take(&self) -> bool {
        self.0.is_woken.swap(false, SeqCst)
    }

    /// The waker to poll the future with, in place of its task's.
    pub(crate) fn waker(&self, task: &Waker) -> Waker {
        self.0.task.register(task);
        self.0.clone().into()
    }
}
