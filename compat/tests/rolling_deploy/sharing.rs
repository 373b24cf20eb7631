//! Old and new processes exclude each other, and draw rising fences. On PostgreSQL they also share one queue and shared locks.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use lockattr_tests::{Racy, Topology, has_waiters, soon};

use crate::sides::{Kind, deploy, leaves_nothing, new_client, take};

#[tokio::test(flavor = "multi_thread")]
async fn writers_exclude_each_other_and_fences_rise() {
    use Topology::{Cluster, Postgres, Quorum, Redisson, Sentinel, Single, Twemproxy};
    for topology in [Single, Redisson, Quorum, Sentinel, Cluster, Twemproxy, Postgres] {
        let (deployment, sides) = deploy(topology).await;
        let count = Racy::default();
        let last = Mutex::new(0);
        let work = async |number: usize| {
            for _ in 0..15 {
                let held = take(
                    &sides[number % 2],
                    [Kind::Write, Kind::Segment, Kind::Several][number / 2],
                )
                .await;
                count.increment().await;
                if topology != Topology::Quorum {
                    let fence = (held.fence)().await;
                    assert!(std::mem::replace(&mut *last.lock().unwrap(), fence) < fence);
                }
                held.release.await;
            }
        };
        join_all((0..6).map(work)).await;
        assert_eq!(count.get(), 90, "{topology:?}");
        for (holder, rival) in [(0, 1), (1, 0)] {
            take(&sides[holder], Kind::MinHold).await.release.await;
            assert!(sides[rival](Kind::Write, Duration::ZERO).await.is_none());
        }
        leaves_nothing(&deployment).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_there_is_one_queue_whoever_leaves_it() {
    let (deployment, sides) = deploy(Topology::Postgres).await;
    let (client, order) = (new_client(&deployment), Arc::new(Mutex::new(Vec::new())));
    let (first, mut tasks) = (take(&sides[0], Kind::Write).await, Vec::new());
    for number in 0..40 {
        let (taking, order) = (sides[number / 2 % 2](Kind::Write, Duration::MAX), order.clone());
        tasks.push(tokio::spawn(async move {
            let held = taking.await.unwrap();
            order.lock().unwrap().push(number);
            held.release.await;
        }));
        has_waiters(&client, "k:0", number + 1).await;
    }
    tasks.iter().step_by(5).for_each(|task| task.abort());
    has_waiters(&client, "k:0", 32).await;
    first.release.await;
    soon(join_all(tasks)).await;
    // An old waiter takes the end of the queue, and so may pass a new caller that has no ticket yet.
    let order = order.lock().unwrap().clone();
    let of_side = |side| order.iter().filter(move |number| *number / 2 % 2 == side);
    assert!(order.len() == 32 && of_side(0).is_sorted() && of_side(1).is_sorted(), "{order:?}");
    assert_eq!(order[..2], [1, 2]);
    leaves_nothing(&deployment).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_redis_even_readers_take_turns() {
    let (deployment, sides) = deploy(Topology::Single).await;
    for kind in [Kind::Read, Kind::Permits(2)] {
        for (holder, rival) in [(0, 1), (1, 0)] {
            let held = take(&sides[holder], kind).await;
            assert!(sides[rival](kind, Duration::from_millis(300)).await.is_none());
            let (next, ()) = tokio::join!(take(&sides[rival], kind), held.release);
            next.release.await;
        }
    }
    leaves_nothing(&deployment).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_readers_and_permits_are_counted_together() {
    let (deployment, sides) = deploy(Topology::Postgres).await;
    for (kind, next) in [(Kind::Read, Kind::Write), (Kind::Permits(100), Kind::Permits(100))] {
        let mut holders = Vec::new();
        for number in 0..100 {
            holders.push(take(&sides[usize::from(number % 7 > 0)], kind).await);
        }
        for side in &sides {
            assert!(side(next, Duration::ZERO).await.is_none());
        }
        let (client, left) = (new_client(&deployment), AtomicU32::new(100));
        let waiter = async |side| {
            let held = take(side, next).await;
            assert!(left.load(SeqCst) < if let Kind::Read = kind { 1 } else { 100 });
            held.release.await;
        };
        let releasing = async {
            has_waiters(&client, "k:0", 2).await;
            for held in holders {
                left.fetch_sub(1, SeqCst);
                held.release.await;
            }
        };
        tokio::join!(waiter(&sides[0]), waiter(&sides[1]), releasing);
        leaves_nothing(&deployment).await;
    }
}
