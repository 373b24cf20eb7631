use std::future::pending;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::try_join_all;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{Racy, eventually, is_free, kind, ms};
use tokio::time::{Instant, sleep};

use crate::{Pair, comes_to_wait, outlast};

pub async fn opposite_orders(Pair { a, b }: Pair) {
    let count = Racy::default();
    let transfers = async |client: &Client, keys: [&str; 3]| {
        for _ in 0..20 {
            client
                .lock_all(keys)
                .wait_forever()
                .retry(ms(10))
                .run(count.increment())
                .await
                .unwrap();
        }
    };
    tokio::join!(transfers(&a, ["x", "y", "x"]), transfers(&b, ["y", "x", "y"]));
    assert_eq!(count.get(), 40);
}

pub async fn all_or_none(Pair { a, b }: Pair) {
    let held = b.lock("y").acquire().await.unwrap();
    // The wait also covers its first connections.
    let error = a.lock_all(["z", "y", "x"]).wait(ms(2000)).acquire().await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Busy, Some("y")), "{error}");
    eventually!("the first key is given back", is_free(&b, "x").await);
    held.release().await.unwrap();
}

pub async fn losing_one_key_loses_all(Pair { a, b }: Pair) {
    let guard = a.lock_all(["y", "x"]).ttl(ms(900)).acquire().await.unwrap();
    assert_eq!(guard.key(), "x");
    b.force_release("y").await.unwrap();
    let error = guard.run(pending::<()>()).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Lost, Some("y")));
}

pub async fn first_key_outlasts_the_wait(Pair { a, b }: Pair) {
    let held = b.lock("y").acquire().await.unwrap();
    let both = a.lock_all(["x", "y"]).ttl(ms(900)).renew(false).wait_forever().acquire();
    let (_, guard) = tokio::join!(held.run(outlast(&b, ms(1500))), both);
    assert!(!is_free(&b, "x").await);
    assert_eq!(kind(guard.unwrap().run(pending::<()>()).await), ErrorKind::Lost);
}

pub async fn segments_spread(Pair { a, b }: Pair) {
    let mut seen = Vec::new();
    for _ in 0..3 {
        let guard = a.lock("k").segments([7, 2, 4, 2]).acquire().await.unwrap();
        let segment = guard.segment().unwrap();
        assert_eq!(guard.key(), format!("k:{segment}"));
        assert!(!is_free(&b, guard.key()).await);
        guard.release().await.unwrap();
        seen.push(segment);
    }
    seen.sort_unstable();
    assert_eq!(seen, [2, 4, 7]);
}

pub async fn first_free_segment(Pair { a, b }: Pair) {
    let mut guards = Vec::new();
    for _ in 0..3 {
        guards.push(a.lock("k").segments(0..3).wait(Duration::ZERO).acquire().await.unwrap());
    }
    assert_eq!(
        kind(b.lock("k").segments(0..3).wait(Duration::ZERO).acquire().await),
        ErrorKind::Busy
    );
    assert_eq!(kind(b.lock("k").segments(0..3).wait(ms(400)).acquire().await), ErrorKind::Busy);
    let freed = guards.swap_remove(1);
    let segment = freed.segment();
    let key = freed.key().to_owned();
    let (_, taken) = tokio::join!(
        freed.run(comes_to_wait(&b, &key)),
        b.lock("k").segments(0..3).wait_forever().acquire()
    );
    assert_eq!(taken.unwrap().segment(), segment);
}

pub async fn min_hold_keeps_others_out(Pair { a, b }: Pair) {
    let start = Instant::now();
    a.lock("k").min_hold(ms(2000)).run(async {}).await.unwrap();
    // Had the first call waited, or this one, the key would be free.
    assert_eq!(kind(b.lock("k").min_hold(ms(2000)).run(async {}).await), ErrorKind::Busy);
    b.lock("k").wait_forever().run(async {}).await.unwrap();
    assert!(start.elapsed() >= ms(2000));
    // A body that has outlasted it releases as usual.
    a.lock("l").min_hold(ms(20)).run(sleep(ms(40))).await.unwrap();
    b.lock("l").run(async {}).await.unwrap();
}

pub async fn max_hold_stops_a_body(Pair { a, b }: Pair) {
    let start = Instant::now();
    let call = a.lock("k").max_hold(ms(200)).finish_on_loss().run(pending::<()>());
    assert_eq!(kind(call.await), ErrorKind::HeldTooLong);
    assert!(start.elapsed() >= ms(200));
    b.lock("k").run(async {}).await.unwrap();
}

pub async fn max_hold_releases_a_guard(Pair { a, b }: Pair) {
    let guard = a.lock("k").max_hold(ms(200)).acquire().await.unwrap();
    assert!(!b.lock("k").wait_forever().run(async { guard.is_held() }).await.unwrap());
    assert_eq!(kind(guard.release().await), ErrorKind::HeldTooLong);
}

pub async fn readers_share(Pair { a, b }: Pair) {
    let readers =
        try_join_all([&a, &b].repeat(15).iter().map(|client| client.lock("k").read().acquire()))
            .await
            .unwrap();
    assert!(!is_free(&a, "k").await);
    try_join_all(readers.into_iter().map(lockattr::Guard::release)).await.unwrap();
    let writer = a.lock("k").acquire().await.unwrap();
    assert_eq!(kind(b.lock("k").read().wait(Duration::ZERO).acquire().await), ErrorKind::Busy);
    writer.release().await.unwrap();
}

pub async fn each_reader_has_a_lease(Pair { a, b }: Pair) {
    let long = a.lock("k").read().ttl(ms(2000)).renew(false).acquire().await.unwrap();
    let short = b.lock("k").read().ttl(ms(400)).renew(false).acquire().await.unwrap();
    short.lost().await;
    assert!(!b.lock("k").wait_forever().run(async { long.is_held() }).await.unwrap());
}

pub async fn permits_bound_holders(Pair { a, b }: Pair) {
    let (inside, most) = (AtomicU32::new(0), AtomicU32::new(0));
    let body = async || {
        most.fetch_max(inside.fetch_add(1, SeqCst) + 1, SeqCst);
        eventually!("three are inside together", most.load(SeqCst) >= 3);
        tokio::task::yield_now().await;
        inside.fetch_sub(1, SeqCst);
    };
    try_join_all(
        [&a, &b]
            .repeat(10)
            .iter()
            .map(|client| client.lock("k").permits(3).wait_forever().run(body())),
    )
    .await
    .unwrap();
    assert_eq!(most.load(SeqCst), 3);
}

pub async fn smallest_limit_holds(Pair { a, b }: Pair) {
    let take =
        |client: &Client, permits| client.lock("k").permits(permits).wait(Duration::ZERO).acquire();
    let (strict, _lax) = (take(&a, 2).await.unwrap(), take(&b, 9).await.unwrap());
    assert_eq!(kind(take(&b, 9).await), ErrorKind::Busy);
    strict.release().await.unwrap();
    let _more = take(&b, 9).await.unwrap();
    assert_eq!(kind(take(&a, 2).await), ErrorKind::Busy);
}

pub async fn fences_rise(Pair { a, b }: Pair) {
    let mut last = [0, 0];
    for (client, keys) in [
        (&a, 0..1),
        (&b, 0..1),
        (&a, 0..1),
        (&a, 0..2),
        (&b, 1..2),
        (&a, 1..2),
        (&b, 0..2),
        (&a, 0..1),
    ] {
        let guard = client.lock_all(&["x", "y"][keys.clone()]).acquire().await.unwrap();
        let fence = guard.fence().await.unwrap();
        assert_eq!(guard.clone().fence().await.unwrap(), fence);
        for key in keys {
            assert!(fence > std::mem::replace(&mut last[key], fence));
        }
        guard.release().await.unwrap();
    }
}

pub async fn no_fence_after_a_loss(Pair { a, b }: Pair) {
    let guard = a.lock("k").acquire().await.unwrap();
    b.force_release("k").await.unwrap();
    assert_eq!(kind(guard.fence().await), ErrorKind::Lost);
    assert!(!guard.is_held());
    // Asking for a fence does not renew a lease that is not to be renewed.
    let fixed = a.lock("k").ttl(ms(1500)).renew(false).acquire().await.unwrap();
    let time_left = async || b.inspect("k").await.unwrap().unwrap().time_left().unwrap();
    // A confirmation writes the time left back, which can move the key's end by a moment.
    eventually!("it has aged", time_left().await < ms(1200));
    fixed.fence().await.unwrap();
    assert!(time_left().await < ms(1300));
}

pub async fn nested_fence_covers_inherited_keys(Pair { a, b }: Pair) {
    #[lockattr::distributed_lock(key = "<keys[]>", client = client, guard = lock)]
    async fn fence(client: &Client, keys: &[&str]) -> Result<i64, lockattr::LockError> {
        lock.fence().await
    }
    let mut before = 0;
    for _ in 0..5 {
        before = fence(&b, &["y"]).await.unwrap();
    }
    let nested = a.lock("x").run(fence(&a, &["x", "y"])).await.unwrap().unwrap();
    assert!(before < nested && nested < fence(&b, &["x"]).await.unwrap());
}

/// Whichever lines the waiters start in, the one segment that comes free serves them all.
pub async fn no_waiter_stays_behind_a_stuck_segment(Pair { a, b }: Pair) {
    let _stuck = a.lock_all(["k:0", "k:2"]).acquire().await.unwrap();
    let (freed, count) = (a.lock("k:1").acquire().await.unwrap(), Racy::default());
    let waiter = |_| b.lock("k").segments(0..3).wait_forever().run(count.increment());
    tokio::try_join!(try_join_all((0..9).map(waiter)), freed.run(comes_to_wait(&b, "k:1")))
        .unwrap();
    assert_eq!(count.get(), 9);
}

pub async fn overlapping_lists(Pair { a, b }: Pair) {
    let counts: Vec<_> = (0..40).map(|_| Racy::default()).collect();
    // Each list begins with a key of its own, so that they meet in the middle of a wave.
    let work = async |number: usize| {
        let shared = || (0..40).filter(|key| !(key + number).is_multiple_of(3));
        let keys = shared().map(|key| format!("k{key}")).chain([format!("a{number}")]);
        let lock = [&a, &b][number % 2].lock_all(keys).wait_forever();
        for _ in 0..2 {
            let body = futures_util::future::join_all(shared().map(|key| counts[key].increment()));
            lock.clone().run(body).await.unwrap();
        }
    };
    futures_util::future::join_all((0..6).map(work)).await;
    assert!(counts.iter().all(|count| count.get() == 8));
}

pub async fn one_attempt_finds_the_only_free_segment(Pair { a, b }: Pair) {
    for count in [3, 7] {
        let _held =
            b.lock_all((1..count).map(|at| format!("k{count}:{at}"))).acquire().await.unwrap();
        let any = || a.lock(format!("k{count}")).segments(0..count);
        // The first choice rotates, so every one is tried.
        for _ in 0..count {
            any().wait(Duration::ZERO).acquire().await.unwrap().release().await.unwrap();
        }
        let _last = any().acquire().await.unwrap();
        let mut waiter = Box::pin(any().wait_forever().acquire());
        assert!(tokio::time::timeout(ms(200), &mut waiter).await.is_err());
        assert_eq!(kind(any().wait(Duration::ZERO).acquire().await), ErrorKind::Busy);
    }
}
