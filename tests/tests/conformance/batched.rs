use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lockattr::{Client, ErrorKind, Lease, LockError, distributed_lock};
use lockattr_tests::{Racy, has_waiters, is_free, kind, ms};
use tokio::time::sleep;

use crate::Pair;

#[distributed_lock(key = "k", client = client, wait = "forever", order = "batched", guard = lease)]
async fn turn<T>(client: &Client, body: impl AsyncFnOnce(&Lease) -> T) -> Result<T, LockError> {
    Ok(body(lease).await)
}

pub async fn excludes_beside_arrival_order(Pair { a, b }: Pair) {
    let count = Racy::default();
    let work = async |number: usize| {
        for _ in 0..8 {
            let lock = [&a, &b][number % 2].lock("k").wait_forever();
            let lock = if number < 8 { lock.batched() } else { lock };
            lock.run(count.increment()).await.unwrap();
        }
    };
    join_all((0..10).map(work)).await;
    assert_eq!(count.get(), 80);
}

/// How many of 60 batched callers that each take `work` go ahead of a rival that came just after the first.
async fn turns_before_a_rival(Pair { a, b }: Pair, work: Duration) -> usize {
    let (log, guard) = (Arc::new(Mutex::new(Vec::new())), a.lock("k").acquire().await.unwrap());
    let mut tasks = Vec::new();
    for number in 0..61 {
        let lock = if number == 1 { b.lock("k") } else { a.lock("k").batched() };
        let log = log.clone();
        tasks.push(tokio::spawn(lock.wait_forever().run(async move {
            log.lock().unwrap().push(number);
            if number < 20 && !work.is_zero() {
                sleep(work).await;
            }
        })));
        has_waiters(&a, "k", number + 1).await;
    }
    guard.release().await.unwrap();
    try_join_all(tasks).await.unwrap().into_iter().for_each(Result::unwrap);
    let mut log = log.lock().unwrap().clone();
    let ahead = log.iter().position(|number| *number == 1).unwrap();
    log.remove(ahead);
    assert!(log.is_sorted(), "{log:?}");
    ahead
}

pub async fn a_run_has_at_most_16_turns(pair: Pair) {
    assert!((1..=16).contains(&turns_before_a_rival(pair, Duration::ZERO).await));
}

pub async fn no_turn_starts_after_100_ms(pair: Pair) {
    assert!((1..=3).contains(&turns_before_a_rival(pair, ms(40)).await));
}

pub async fn each_turn_has_its_own_lease_and_fence(Pair { a, .. }: Pair) {
    let seen = Mutex::new(Vec::<(Lease, i64)>::new());
    let body = async |lease: &Lease| {
        let fence = lease.fence().await.unwrap();
        let mut seen = seen.lock().unwrap();
        assert!(seen.iter().all(|(earlier, lower)| !earlier.is_held() && *lower < fence));
        seen.push((lease.clone(), fence));
    };
    try_join_all((0..20).map(|_| turn(&a, body))).await.unwrap();
}

pub async fn min_hold_ends_a_run(Pair { a, .. }: Pair) {
    let first = a.lock("k").batched().min_hold(ms(2000)).acquire().await.unwrap();
    let next = a.lock("k").batched().wait(ms(300)).run(async {});
    let (next, released) = tokio::join!(biased; next, first.release());
    released.unwrap();
    assert_eq!(kind(next), ErrorKind::Busy);
}

pub async fn a_lost_turn_passes_nothing_on(Pair { a, b }: Pair) {
    let first = a.lock("k").batched().acquire().await.unwrap();
    assert!(b.force_release("k").await.unwrap());
    let rival = b.lock("k").acquire().await.unwrap();
    assert_eq!(kind(first.fence().await), ErrorKind::Lost);
    let next = a.lock("k").batched().wait(ms(300)).run(async {});
    let (next, released) = tokio::join!(biased; next, first.release());
    assert_eq!([kind(next), kind(released)], [ErrorKind::Busy, ErrorKind::Lost]);
    rival.release().await.unwrap();
}

pub async fn a_turn_that_is_never_collected_is_released(Pair { a, b }: Pair) {
    let first = a.lock("k").batched().acquire().await.unwrap();
    let mut next = Box::pin(a.lock("k").batched().wait_forever().acquire());
    tokio::select! {
        _ = &mut next => panic!("it entered beside the holder"),
        () = crate::comes_to_wait(&a, "k") => {}
    }
    first.release().await.unwrap();
    b.lock("k").wait_forever().run(async {}).await.unwrap();
    drop(next);
    lockattr_tests::eventually!("the key is free", is_free(&b, "k").await);
}

pub async fn a_detached_turn_passes_nothing_on(Pair { a, b }: Pair) {
    let first = a.lock("k").batched().acquire().await.unwrap();
    let next = a.lock("k").batched().wait_forever().acquire();
    let (next, handle) = tokio::join!(biased; next, first.detach(ms(0)));
    assert_eq!(kind(b.resume(&handle.unwrap()).await), ErrorKind::Lost);
    next.unwrap().release().await.unwrap();
}
