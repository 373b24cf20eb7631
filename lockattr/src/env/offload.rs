//! Keeps users' code off the background thread.
//!
//! A subscriber, a metrics recorder or a waker can block or panic. Those that the background thread
//! would run go to one of two threads that start on first use, so that a stuck log holds up no
//! wake-up either.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Wake, Waker};

use once_cell::sync::OnceCell;

use super::{PerProcess, system};

/// Reports beyond this many are dropped while the subscriber is stuck. They then take a few MB.
const MAX_REPORTS: usize = 65_536;

#[derive(Default)]
struct Helper {
    jobs: OnceCell<Sender<Box<dyn FnOnce() + Send>>>,
    backlog: AtomicUsize,
}

static REPORTS: PerProcess<Helper> = PerProcess::new();
static WAKE_UPS: PerProcess<Helper> = PerProcess::new();

impl Helper {
    fn run(&'static self, thread: &str, job: impl FnOnce() + Send + 'static) {
        let start = || {
            let (send, jobs) = channel::<Box<dyn FnOnce() + Send>>();
            let run = move || {
                for job in jobs {
                    contain(job);
                    self.backlog.fetch_sub(1, Relaxed);
                }
            };
            std::thread::Builder::new().name(thread.into()).spawn(run).map(|_| send)
        };
        match system::HAS_THREADS.then(|| self.jobs.get_or_try_init(start)) {
            Some(Ok(jobs)) => {
                self.backlog.fetch_add(1, Relaxed);
                let _ = jobs.send(Box::new(job));
            }
            _ => contain(job),
        }
    }
}

fn contain(job: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(job));
}

/// Emits events and metrics. The caller must hold none of our mutexes.
pub(crate) fn report(emit: impl FnOnce() + Send + 'static) {
    if !system::is_background() {
        contain(emit);
    } else if REPORTS.get().backlog.load(Relaxed) < MAX_REPORTS {
        REPORTS.get().run("lockattr-report", emit);
    }
}

/// Wakes a user's future from any thread. The caller must hold none of our mutexes.
pub(crate) fn wake(waker: Waker) {
    if system::is_background() && !is_task(&waker) {
        WAKE_UPS.get().run("lockattr-wake", move || waker.wake());
    } else {
        contain(|| waker.wake());
    }
}

/// Whether it is the waker of a tokio task, which only queues that task.
fn is_task(waker: &Waker) -> bool {
    system::task_waker().is_some_and(|task| std::ptr::eq(waker.vtable(), task.vtable()))
}

struct Shield(Waker);

impl Wake for Shield {
    fn wake(self: Arc<Self>) {
        wake(self.0.clone());
    }
}

/// For a user's future that the background thread may wake through one of tokio's own primitives.
pub(crate) async fn shielded<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    poll_fn(|cx| {
        if is_task(cx.waker()) {
            return future.as_mut().poll(cx);
        }
        let shield = Waker::from(Arc::new(Shield(cx.waker().clone())));
        future.as_mut().poll(&mut Context::from_waker(&shield))
    })
    .await
}
