//! Turns that have their key from the turn before.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join_all};
use lockattr::{Client, ErrorKind, Lease, LockError, distributed_lock};
use lockattr_tests::{Racy, has_waiters, is_free, kind, ms};
use tokio::time::sleep;

use crate::Pair;

#[distributed_lock(key = "k", client = client, wait = "forever", guard = lease)]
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

/// The rival comes just after the first of 30 callers, who all arrive within the tolerance.
pub async fn only_batched_calls_pass_a_rival_and_not_for_long(Pair { a, b }: Pair) {
    for is_batched in [false, true] {
        let (log, guard) = (Arc::new(Mutex::new(Vec::new())), a.lock("k").acquire().await.unwrap());
        let spawn = |lock: lockattr::Lock, number: usize| {
            let log = log.clone();
            tokio::spawn(lock.wait_forever().run(async move {
                log.lock().unwrap().push(number);
                sleep(ms(10)).await;
            }))
        };
        let own = || if is_batched { a.lock("k").batched() } else { a.lock("k") };
        let mut tasks = vec![spawn(own(), 0)];
        has_waiters(&a, "k", 1).await;
        tasks.push(spawn(b.lock("k"), 1));
        has_waiters(&a, "k", 2).await;
        // A margin for the time that requests take, which an age leaves out.
        sleep(ms(if is_batched { 0 } else { 50 })).await;
        tasks.extend((2..31).map(|number| spawn(own(), number)));
        has_waiters(&a, "k", 31).await;
        guard.release().await.unwrap();
        try_join_all(tasks).await.unwrap().into_iter().for_each(Result::unwrap);
        let ahead = log.lock().unwrap().iter().position(|number| *number == 1).unwrap();
        assert!((1..=if is_batched { 11 } else { 1 }).contains(&ahead), "{ahead}");
    }
}

/// Turns go on for a moment after the removal, beside a rival. None of those may give `Ok`.
pub async fn no_turn_gives_ok_after_its_key_was_removed(Pair { a, b }: Pair) {
    let (rival, is_removed) = (tokio::sync::Mutex::new(None), AtomicBool::new(false));
    let body = async |number: usize| {
        if number == 5 {
            assert!(b.force_release("k").await.unwrap());
            *rival.lock().await = b.lock("k").wait(ms(0)).acquire().await.ok();
            is_removed.store(true, SeqCst);
        }
        rival.lock().await.is_some()
    };
    let call = async |number| {
        let outcome = a.lock("k").wait_forever().finish_on_loss().run(body(number)).await;
        if number == 5 {
            rival.lock().await.take();
        }
        outcome
    };
    let outcomes = join_all((0..20).map(call)).await;
    assert!(is_removed.load(SeqCst));
    assert_eq!(outcomes[5].as_ref().unwrap_err().kind(), ErrorKind::Lost);
    assert!(outcomes.iter().all(|outcome| !matches!(outcome, Ok(true))), "{outcomes:?}");
}

pub async fn a_call_that_waited_is_resumed_under_its_own_label(Pair { a, b }: Pair) {
    let guard = b.lock("k").acquire().await.unwrap();
    let wait = |label| tokio::spawn(a.lock("k").label(label).wait_forever().acquire());
    let mut calls = Vec::new();
    for label in ["leaves", "first", "second"] {
        calls.push(wait(label));
        has_waiters(&b, "k", calls.len()).await;
    }
    calls.remove(0).abort();
    guard.release().await.unwrap();
    drop(calls.remove(0).await.unwrap().unwrap());
    let handle = calls.remove(0).await.unwrap().unwrap().detach(ms(60_000)).await.unwrap();
    let label =
        async || b.inspect("k").await.unwrap().unwrap().holders()[0].label().map(String::from);
    assert_eq!(label().await.unwrap(), "second");
    let _resumed = b.resume(&handle).await.unwrap();
    assert_eq!(label().await.unwrap(), "second");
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
