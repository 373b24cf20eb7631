use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use lockattr::{ErrorKind, Lock};
use lockattr_tests::{has_waiters, kind, ms};
use tokio::sync::{Barrier, Notify};
use tokio::task::JoinHandle;

use crate::{Pair, hand_over_often};

/// An age leaves out the time that its request takes, so closer arrivals can change places.
const APART: Duration = ms(100);

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<usize>>>);

impl Log {
    fn spawn(&self, lock: Lock, number: usize) -> JoinHandle<()> {
        let log = self.clone();
        tokio::spawn(async move {
            lock.wait_forever().run(async { log.0.lock().unwrap().push(number) }).await.unwrap()
        })
    }

    fn entries(&self) -> Vec<usize> {
        self.0.lock().unwrap().clone()
    }
}

pub async fn release_wakes_the_waiter(Pair { a, b }: Pair) {
    hand_over_often(&a, &b, |guard| async { guard.release().await.unwrap() }).await;
}

pub async fn arrival_order(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let mut tasks = Vec::new();
    for number in 0..12 {
        tasks.push(log.spawn([&a, &b, &b][number % 3].lock("k"), number));
        has_waiters(&a, "k", number + 1).await;
        tokio::time::sleep(APART).await;
    }
    guard.release().await.unwrap();
    try_join_all(tasks).await.unwrap();
    assert_eq!(log.entries(), Vec::from_iter(0..12));
}

pub async fn a_call_that_pauses_before_it_queues_costs_nobody_a_turn(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let mut paused = Box::pin(a.lock("k").wait_forever().run(async {}));
    assert!(paused.as_mut().now_or_never().is_none());
    tokio::time::sleep(ms(200)).await;
    // In memory, its first poll has queued it.
    let (early, mut tasks) = (b.inspect("k").await.unwrap().unwrap().waiters(), Vec::new());
    for (number, client) in [&a, &b].into_iter().enumerate() {
        tasks.push(log.spawn(client.lock("k"), number));
        has_waiters(&b, "k", early + number + 1).await;
        tokio::time::sleep(APART).await;
    }
    tokio::try_join!(paused, guard.run(has_waiters(&b, "k", 3))).unwrap();
    try_join_all(tasks).await.unwrap();
    assert_eq!(log.entries(), [0, 1]);
}

pub async fn releaser_does_not_barge(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let waiter = log.spawn(b.lock("k"), 1);
    has_waiters(&a, "k", 1).await;
    guard.release().await.unwrap();
    assert_eq!(a.lock("k").wait_forever().run(async { log.entries() }).await.unwrap(), [1]);
    waiter.await.unwrap();
}

pub async fn leavers_leave_the_queue(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let mut tasks = Vec::new();
    for number in 0..4 {
        tasks.push(log.spawn(b.lock("k"), number));
        has_waiters(&a, "k", number + 1).await;
    }
    assert_eq!(kind(b.lock("k").wait(ms(400)).acquire().await), ErrorKind::Busy);
    tasks.remove(2).abort();
    tasks.remove(0).abort();
    has_waiters(&a, "k", 2).await;
    guard.release().await.unwrap();
    try_join_all(tasks).await.unwrap();
    assert_eq!(log.entries(), [1, 3]);
}

pub async fn cancelled_bodies_leave_the_order_alone(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let mut tasks = Vec::new();
    for number in 0..30 {
        let (lock, log, entered) = (b.lock("k").wait_forever(), log.clone(), Notify::new());
        tasks.push(tokio::spawn(async move {
            let body = async {
                log.0.lock().unwrap().push(number);
                entered.notify_one();
                std::future::pending::<()>().await;
            };
            tokio::select! {
                outcome = lock.run(body) => panic!("{outcome:?}"),
                () = entered.notified() => {}
            }
        }));
        has_waiters(&a, "k", number + 1).await;
    }
    guard.release().await.unwrap();
    try_join_all(tasks).await.unwrap();
    assert_eq!(log.entries(), Vec::from_iter(0..30));
}

pub async fn grant_crosses_departure(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let mut leaver = Box::pin(b.lock("k").wait_forever().acquire());
    tokio::select! {
        _ = &mut leaver => panic!("it entered beside the holder"),
        () = has_waiters(&a, "k", 1) => {}
    }
    let next = log.spawn(a.lock("k"), 1);
    has_waiters(&a, "k", 2).await;
    guard.release().await.unwrap();
    drop(leaver);
    next.await.unwrap();
}

pub async fn writer_is_not_passed(Pair { a, b }: Pair) {
    let (log, reader) = (Log::default(), a.lock("k").read().acquire().await.unwrap());
    let writer = log.spawn(b.lock("k"), 1);
    has_waiters(&a, "k", 1).await;
    assert_eq!(kind(a.lock("k").read().wait(Duration::ZERO).acquire().await), ErrorKind::Busy);
    let late = log.spawn(a.lock("k").read(), 2);
    has_waiters(&a, "k", 2).await;
    reader.release().await.unwrap();
    try_join_all([writer, late]).await.unwrap();
    assert_eq!(log.entries(), [1, 2]);
}

pub async fn readers_enter_together(Pair { a, b }: Pair) {
    let (all, writer) = (Barrier::new(6), a.lock("k").acquire().await.unwrap());
    let clients = [&a, &b].repeat(3);
    let readers = try_join_all(
        clients.iter().map(|client| client.lock("k").read().wait_forever().run(all.wait())),
    );
    tokio::try_join!(readers, writer.run(has_waiters(&a, "k", 6))).unwrap();
}

/// One request cannot ask for all of the readers.
pub async fn a_writer_behind_many_readers_is_not_passed(Pair { a, b }: Pair) {
    let (log, guard) = (Log::default(), a.lock("k").acquire().await.unwrap());
    let mut tasks: Vec<_> = (0..40).map(|_| log.spawn(a.lock("k").read(), 0)).collect();
    has_waiters(&a, "k", 40).await;
    tasks.push(log.spawn(a.lock("k"), 1));
    has_waiters(&a, "k", 41).await;
    // A margin for the time that requests take, which an age leaves out.
    tokio::time::sleep(ms(100)).await;
    tasks.push(log.spawn(b.lock("k").read(), 2));
    has_waiters(&a, "k", 42).await;
    guard.release().await.unwrap();
    try_join_all(tasks).await.unwrap();
    assert_eq!(log.entries()[40..], [1, 2]);
}

pub async fn nested_read_passes_a_writer(Pair { a, b }: Pair) {
    let log = Log::default();
    let outer = a.lock("k").read().run(async {
        let writer = log.spawn(b.lock("k"), 1);
        has_waiters(&a, "k", 1).await;
        a.lock("k").read().wait(Duration::ZERO).run(async {}).await.unwrap();
        [writer]
    });
    try_join_all(outer.await.unwrap()).await.unwrap();
}

/// It keeps its caller's key idle while it waits, so it goes ahead of those who came after that caller.
pub async fn a_nested_call_has_its_callers_position(Pair { a, b }: Pair) {
    let (log, guards) = (Log::default(), [b.lock("outer").acquire(), b.lock("k").acquire()]);
    let [outer, inner] = try_join_all(guards).await.unwrap().try_into().unwrap();
    let nested = a.lock("k").wait_forever().run({
        let log = log.clone();
        async move { log.0.lock().unwrap().push(0) }
    });
    let caller = tokio::spawn(a.lock("outer").wait_forever().run(nested));
    has_waiters(&b, "outer", 1).await;
    let later = log.spawn(b.lock("k"), 1);
    has_waiters(&b, "k", 1).await;
    outer.release().await.unwrap();
    has_waiters(&b, "k", 2).await;
    inner.release().await.unwrap();
    caller.await.unwrap().unwrap().unwrap();
    later.await.unwrap();
    assert_eq!(log.entries(), [0, 1]);
}

/// Each miss costs a rival the same short delay, which its `wait` covers several times over.
pub async fn a_future_that_keeps_missing_its_turn_gets_it_in_the_end(Pair { a, b }: Pair) {
    let mut sleeper = Box::pin(a.lock("k").wait_forever().run(async {}));
    let mut guard = b.lock("k").acquire().await.unwrap();
    for _ in 0..4 {
        tokio::select! {
            _ = &mut sleeper => panic!("it entered beside the holder"),
            () = has_waiters(&b, "k", 1) => {}
        }
        guard.release().await.unwrap();
        guard = b.lock("k").wait(ms(4000)).acquire().await.unwrap();
    }
    guard.release().await.unwrap();
    sleeper.await.unwrap();
}
