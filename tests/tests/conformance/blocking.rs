use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use lockattr::{Client, ErrorKind, LockError, distributed_lock};
use lockattr_tests::{kind, ms, until};

use crate::Pair;

/// On a thread that has no runtime.
async fn on_a_thread(work: impl FnOnce() + Send + 'static) {
    let thread = std::thread::spawn(work);
    tokio::task::spawn_blocking(|| thread.join().unwrap()).await.unwrap();
}

#[distributed_lock(key = "k", client = client, wait = "forever", blocking = true, reentrant = true)]
fn increment(client: &Client, count: &AtomicU32, depth: u32) -> Result<(), LockError> {
    if depth > 0 {
        return increment(client, count, depth - 1);
    }
    let read = count.load(SeqCst);
    std::thread::sleep(ms(1));
    count.store(read + 1, SeqCst);
    Ok(())
}

pub async fn threads_exclude_and_re_enter(Pair { a, b }: Pair) {
    on_a_thread(move || {
        let count = AtomicU32::new(0);
        std::thread::scope(|scope| {
            for client in [&a, &a, &b, &b] {
                scope.spawn(|| (0..5).for_each(|depth| increment(client, &count, depth).unwrap()));
            }
        });
        assert_eq!(count.into_inner(), 20);
        let guard = a.lock("k").acquire_blocking().unwrap();
        assert_eq!(kind(b.lock("k").wait(Duration::ZERO).run_blocking(|| ())), ErrorKind::Busy);
        drop(guard);
        assert_eq!(
            kind(b.lock("k").run_blocking(|| b.lock("k").acquire_blocking()).unwrap()),
            ErrorKind::Deadlock
        );
    })
    .await;
}

pub async fn a_loss_and_max_hold_show_in_the_result(Pair { a, b }: Pair) {
    #[distributed_lock(key = "k", client = client, ttl = "900ms", max_hold = max_hold, blocking = true, guard = lock)]
    fn outlive(client: &Client, max_hold: Duration, first: impl FnOnce()) -> Result<(), LockError> {
        first();
        until("the lease ends", || !lock.is_held());
        Ok(())
    }
    on_a_thread(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let force = || assert!(runtime.block_on(b.force_release("k")).unwrap());
        assert_eq!(kind(outlive(&a, Duration::MAX, force)), ErrorKind::Lost);
        assert_eq!(kind(outlive(&a, ms(100), || ())), ErrorKind::HeldTooLong);
        // The body cannot be stopped, so the key is released under it.
        let is_free = || runtime.block_on(b.inspect("k")).unwrap().is_none();
        let overrun = a.lock("k").max_hold(ms(400)).run_blocking(|| until("it is free", is_free));
        assert_eq!(kind(overrun), ErrorKind::HeldTooLong);
    })
    .await;
}

pub async fn it_works_inside_a_runtime(Pair { a, .. }: Pair) {
    on_a_thread(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let count = AtomicU32::new(0);
        runtime.block_on(a.lock("k").run(async { increment(&a, &count, 1) })).unwrap().unwrap();
        runtime.block_on(async { increment(&a, &count, 0) }).unwrap();
        let attempt = || a.lock("k").wait(Duration::ZERO).run(async {});
        let body = || {
            runtime.block_on(attempt()).unwrap();
            assert_eq!(kind(runtime.block_on(runtime.spawn(attempt())).unwrap()), ErrorKind::Busy);
        };
        a.lock("k").run_blocking(body).unwrap();
    })
    .await;
}

/// A pool's thread that waits inside one job runs another, which looks like a nested call.
pub async fn a_stolen_job_does_not_enter(Pair { a, .. }: Pair) {
    #[distributed_lock(key = "k", client = client, blocking = true)]
    fn job(client: &Client, steal: &dyn Fn() -> Result<(), LockError>) -> Result<(), LockError> {
        steal()
    }
    on_a_thread(move || {
        let error = job(&a, &|| job(&a, &|| unreachable!())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadlock);
        assert!(error.to_string().contains("reentrant = true"), "{error}");
    })
    .await;
}

pub async fn a_thread_draws_fences(Pair { a, .. }: Pair) {
    on_a_thread(move || {
        let draw = || a.lock("k").acquire_blocking().unwrap().fence_blocking().unwrap();
        assert!(draw() < draw());
    })
    .await;
}
