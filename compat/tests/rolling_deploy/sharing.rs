//! Old and new processes share every kind of lock, one queue and rising fences.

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
async fn there_is_one_queue_whoever_leaves_it() {
    for topology in [Topology::Single, Topology::Postgres] {
        let (deployment, sides) = deploy(topology).await;
        let (client, order) = (new_client(&deployment), Arc::new(Mutex::new(Vec::new())));
        let (first, mut tasks) = (take(&sides[0], Kind::Write).await, Vec::new());
        for number in 0..40 {
            let (taking, order) =
                (sides[number / 2 % 2](Kind::Write, Duration::MAX), order.clone());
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
        assert_eq!(*order.lock().unwrap(), Vec::from_iter((0..40).filter(|number| number % 5 > 0)));
        leaves_nothing(&deployment).await;
    }
}

/// With enough of them for the script to spread the holders out.
#[tokio::test(flavor = "multi_thread")]
async fn readers_and_permits_are_counted_together() {
    for topology in [Topology::Single, Topology::Postgres] {
        let (deployment, sides) = deploy(topology).await;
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
}
