use std::future::{pending, poll_fn};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::try_join_all;
use lockattr::{ErrorKind, Lease};
use lockattr_tests::{Racy, eventually, is_free, kind, ms};
use tokio::time::{Instant, sleep};

use crate::{Pair, comes_to_wait, outlast};

pub async fn excludes(Pair { a, b }: Pair) {
    let count = Racy::default();
    let task = |client: &lockattr::Client| {
        let (lock, count) = (client.lock("k").wait_forever().retry(ms(10)), count.clone());
        tokio::spawn(async move {
            for _ in 0..10 {
                lock.clone().run(count.increment()).await.unwrap();
            }
        })
    };
    try_join_all([&a, &b].repeat(4).into_iter().map(task)).await.unwrap();
    assert_eq!(count.get(), 80);
}

pub async fn zero_wait_is_one_attempt(Pair { a, b }: Pair) {
    let guard = a.lock("k").wait(Duration::ZERO).acquire().await.unwrap();
    let error = b.lock("k").wait(Duration::ZERO).acquire().await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Busy, Some("k")));
    let start = Instant::now();
    assert_eq!(kind(b.lock("k").wait(ms(400)).acquire().await), ErrorKind::Busy);
    assert!(start.elapsed() >= ms(400));
    guard.release().await.unwrap();
}

pub async fn wait_is_not_tied_to_ttl(Pair { a, b }: Pair) {
    let guard = a.lock("k").acquire().await.unwrap();
    let waiter = b.lock("k").ttl(ms(600)).wait(ms(15_000)).run(async { 7 });
    let (held, waited) = tokio::join!(guard.run(outlast(&a, ms(2000))), waiter);
    assert_eq!((held.unwrap(), waited.unwrap()), ((), 7));
}

pub async fn watchdog_outlasts_ttl(Pair { a, b }: Pair) {
    let guard = a.lock("k").ttl(ms(900)).acquire().await.unwrap();
    assert_eq!(kind(b.lock("k").wait(ms(2700)).acquire().await), ErrorKind::Busy);
    guard.release().await.unwrap();
}

pub async fn lease_ends_without_renewal(Pair { a, b }: Pair) {
    let start = Instant::now();
    let guard = a.lock("k").ttl(ms(500)).renew(false).acquire().await.unwrap();
    let lease = guard.clone();
    let rival = b.lock("k").wait_forever().run(async { lease.is_held() });
    let (stopped, overlapped) = tokio::join!(guard.run(pending::<()>()), rival);
    assert_eq!(kind(stopped), ErrorKind::Lost);
    assert!(!overlapped.unwrap() && start.elapsed() >= ms(490));
}

pub async fn late_release_harms_nobody(Pair { a, b }: Pair) {
    let late = a.lock("k").ttl(ms(400)).renew(false).acquire().await.unwrap();
    let next = b.lock("k").wait_forever().acquire().await.unwrap();
    assert_eq!(kind(late.release().await), ErrorKind::Lost);
    let info = b.inspect("k").await.unwrap().unwrap();
    assert_eq!(info.holders()[0].token(), Some(next.token()));
    assert!(info.time_left().unwrap() > ms(20_000));
    next.release().await.unwrap();
}

pub async fn long_wait_for_a_short_lease(Pair { a, b }: Pair) {
    let guard = a.lock("k").acquire().await.unwrap();
    let waiter = b.lock("k").ttl(ms(800)).renew(false).wait_forever().run(sleep(ms(100)));
    let (held, waited) = tokio::join!(guard.run(outlast(&a, ms(2000))), waiter);
    held.and(waited).unwrap();
}

pub async fn loss_stops_the_body(Pair { a, b }: Pair) {
    let body = async {
        assert!(b.force_release("k").await.unwrap());
        pending::<()>().await;
    };
    let error = a.lock("k").ttl(ms(900)).run(body).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Lost, Some("k")));
    // A loss that no renewal has met yet is found by the release.
    assert_eq!(kind(a.lock("k").run(b.force_release("k")).await), ErrorKind::Lost);
}

pub async fn loss_lets_a_body_finish(Pair { a, b }: Pair) {
    let guard = a.lock("k").ttl(ms(900)).finish_on_loss().acquire().await.unwrap();
    let (lease, mut finished) = (guard.clone(), false);
    let body = async {
        b.force_release("k").await.unwrap();
        lease.lost().await;
        tokio::task::yield_now().await;
        finished = true;
    };
    assert_eq!(kind(guard.run(body).await), ErrorKind::Lost);
    assert!(finished);
}

/// Drops a call after one poll, then after two, until one gets to its end.
pub async fn drop_at_every_await_releases(Pair { a, b }: Pair) {
    for polls in 1.. {
        let mut call = Box::pin(a.lock_all(["k", "l"]).run(tokio::task::yield_now()));
        let mut left = polls;
        let finished = poll_fn(|cx| {
            left -= 1;
            match call.as_mut().poll(cx) {
                Poll::Pending if left > 0 => Poll::Pending,
                outcome => Poll::Ready(outcome.map(Result::unwrap).is_ready()),
            }
        })
        .await;
        drop(call);
        b.lock_all(["k", "l"]).wait(ms(10_000)).run(async {}).await.unwrap();
        if finished {
            return assert!(polls > 1);
        }
    }
}

pub async fn panic_releases(Pair { a, b }: Pair) {
    let body = async { std::panic::resume_unwind(Box::new("in the body")) };
    assert!(tokio::spawn(a.lock("k").run(body)).await.unwrap_err().is_panic());
    eventually!("the lock is free", is_free(&b, "k").await);
}

pub async fn body_drops_before_release(Pair { a, .. }: Pair) {
    struct Witness<'a>(Lease, &'a AtomicBool);
    impl Drop for Witness<'_> {
        fn drop(&mut self) {
            self.1.store(self.0.is_held(), Ordering::SeqCst);
        }
    }
    for polled in [false, true] {
        let was_held = AtomicBool::new(false);
        let guard = a.lock("k").wait_forever().acquire().await.unwrap();
        let witness = Witness(guard.clone(), &was_held);
        let mut call = Box::pin(guard.run(async move {
            let _witness = witness;
            pending::<()>().await;
        }));
        assert!(!polled || futures_util::FutureExt::now_or_never(&mut call).is_none());
        drop(call);
        assert!(was_held.load(Ordering::SeqCst));
    }
}

pub async fn a_clone_does_not_prolong(Pair { a, b }: Pair) {
    let guard = a.lock("k").acquire().await.unwrap();
    let lease = guard.clone();
    assert!(lease.is_held());
    drop(guard);
    assert!(!lease.is_held());
    lease.lost().await;
    a.shutdown().await;
    b.lock("k").run(async {}).await.unwrap();
}

pub async fn keys_are_only_text(Pair { a, b }: Pair) {
    let long = "x".repeat(4096);
    for key in [
        "a b\r\nc",
        "'); redis.call('flushall') --",
        "{",
        "}{",
        "{}x",
        "a{b}{c}",
        "%s*[",
        "库存\0",
        &long,
    ] {
        let guard = a.lock(key).acquire().await.unwrap();
        assert_eq!(guard.key(), key);
        assert!(!is_free(&b, key).await);
        let (held, waited) =
            tokio::join!(guard.run(comes_to_wait(&b, key)), b.lock(key).run(async {}));
        held.and(waited).unwrap();
    }
}

pub async fn bad_input_is_refused(Pair { a, .. }: Pair) {
    for (lock, cause) in [
        (a.lock(""), "empty"),
        (a.lock_all([""; 0]), "empty"),
        (a.lock("x".repeat(4097)), "4096"),
        (a.lock_all((0..10_001).map(|n| n.to_string())), "10000"),
        (a.lock("k").ttl(ms(9)), "10 ms"),
        (a.lock("k").ttl(Duration::MAX), "30 days"),
        (a.lock("k").retry(Duration::ZERO), "retry"),
        (a.lock("k").max_hold(Duration::ZERO), "max_hold"),
        (a.lock("k").min_hold(Duration::MAX), "min_hold"),
        (a.lock("k").min_hold(ms(2)).max_hold(ms(1)), "longer"),
        (a.lock("k").permits(0), "permits"),
        (a.lock("k").permits(2).read(), "combined"),
        (a.lock("k").segments(0..0), "segments"),
        (a.lock("k").segments(0..), "10000"),
        (a.lock("k").segments(0..2).read(), "combined"),
        (a.lock("k").segments(0..2).permits(2), "combined"),
        (a.lock_all(["k", "l"]).segments(0..2), "several keys"),
    ] {
        let error = lock.run(async { panic!("the body ran") }).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
    a.lock("k")
        .wait(Duration::MAX)
        .retry(Duration::MAX)
        .max_hold(Duration::MAX)
        .run(sleep(ms(1)))
        .await
        .unwrap();
}
