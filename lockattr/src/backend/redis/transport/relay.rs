//! Lets two futures in one task wake each other without the scheduler.
//!
//! A request passes from its caller to the link, and on to the redis crate's driver. As three tasks,
//! that chain is long enough for tokio to wake a second worker thread on every round trip.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

/// Polls in a row, before other tasks get a turn.
const ROUNDS: usize = 8;

#[derive(Default)]
struct Relay {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == IDLE {
            self.task.wake();
        }
    }
}

/// Polls `future` again at once if it is woken while it is being polled.
pub(super) async fn relayed<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    let relay = Arc::<Relay>::default();
    let waker = Waker::from(relay.clone());
    poll_fn(|cx| {
        relay.task.register(cx.waker());
        for _ in 0..ROUNDS {
            relay.state.store(POLLING, SeqCst);
            let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
            if poll.is_ready()
                || relay.state.compare_exchange(POLLING, IDLE, SeqCst, SeqCst).is_ok()
            {
                return poll;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
