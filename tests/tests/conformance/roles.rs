//! Leaders, shards and watches.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures_util::FutureExt;
use lockattr::{ErrorKind, Holder};
use lockattr_tests::{Crew, eventually, is_free, kind, ms};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::{Pair, outlast};

pub async fn one_leads_until_it_stops(Pair { a, b }: Pair) {
    let crew = Crew::default();
    let first = crew.join(0, a.leader("k").label("first"));
    crew.settle(1, 1).await;
    let second = crew.join(1, b.leader("k").label("second"));
    let idle = crew.join(2, b.leader("k"));
    outlast(&a, ms(400)).await;
    idle.stop().await;
    assert_eq!(b.inspect("k").await.unwrap().unwrap().holders()[0].label(), Some("first"));
    assert!(!is_free(&b, "k").await);
    first.stop().await;
    assert_eq!((crew.settle(1, 1).await.len(), crew.shares()), (1, [(1, 1)].into()));
    second.stop().await;
    assert!(crew.shares().is_empty() && is_free(&a, "k").await);
}

pub async fn work_leaves_under_its_lock(Pair { a, b }: Pair) {
    let ((stop, stopped), (report, mut steps)) = (oneshot::channel::<()>(), mpsc::channel(2));
    let rival = b.clone();
    let run = tokio::spawn(a.leader("k").run(stopped.map(drop), move |duty| {
        let (report, rival) = (report.clone(), rival.clone());
        async move {
            report.send(duty.lease().key() == "k" && duty.shard() == 0).await.unwrap();
            duty.asked_to_leave().await;
            duty.asked_to_leave().await;
            report.send(rival.inspect("k").await.unwrap().is_some()).await.unwrap();
        }
    }));
    assert_eq!(steps.recv().await, Some(true));
    drop(stop);
    run.await.unwrap().unwrap();
    assert!(steps.try_recv() == Ok(true) && is_free(&b, "k").await);
}

pub async fn it_stands_again_after_a_return_a_panic_and_a_loss(Pair { a, b }: Pair) {
    let (starts, began) = (Arc::new(AtomicU32::new(0)), tokio::time::Instant::now());
    let counted = starts.clone();
    let run = tokio::spawn(a.leader("k").ttl(ms(3000)).run(pending(), move |_| {
        let earlier = counted.fetch_add(1, SeqCst);
        assert!(earlier != 1, "this panic is expected");
        async move {
            if earlier > 0 {
                pending().await
            }
        }
    }));
    eventually!("it has stood twice more", starts.load(SeqCst) == 3);
    assert!(began.elapsed() >= ms(1500), "it did not back off");
    assert!(b.force_release("k").await.unwrap());
    eventually!("it has stood after the loss", starts.load(SeqCst) == 4);
    run.abort();
    eventually!("the work is dropped", Arc::strong_count(&starts) == 1);
}

pub async fn bad_roles_and_watches_end_at_once(Pair { a, .. }: Pair) {
    let too_long = "k".repeat(100_000);
    let roles = [
        a.leader(""),
        a.leader("k").ttl(ms(1)),
        a.leader(&too_long),
        a.shards("", 2),
        a.leader("k").label("l".repeat(301)),
    ];
    for role in roles.into_iter().chain([0, 10_001].map(|count| a.shards("k", count))) {
        assert_eq!(kind(role.run(pending(), async |_| {}).await), ErrorKind::InvalidInput);
    }
    for role in [a.shards("k", 2), a.leader(""), a.leader("k").ttl(ms(1))] {
        assert_eq!(kind(role.campaign()), ErrorKind::InvalidInput);
    }
    assert_eq!(kind(a.watch("").changed().await), ErrorKind::InvalidInput);
}

pub async fn a_watch_gives_each_change_of_holder(Pair { a, b }: Pair) {
    let mut watch = b.watch("k");
    assert!(watch.changed().await.unwrap().is_none());
    for label in ["first", "second"] {
        let guard = a.lock("k").label(label).acquire().await.unwrap();
        // It is cancelled more often than it polls.
        let holder = loop {
            if let Ok(Ok(Some(holder))) = timeout(ms(150), watch.changed()).await {
                break holder;
            }
        };
        assert_eq!(Holder::token(&holder), Some(guard.token()));
        assert!(timeout(ms(900), watch.changed()).await.is_err(), "nothing has changed");
        guard.release().await.unwrap();
    }
    assert!(watch.changed().await.unwrap().is_none());
    assert!(timeout(ms(900), watch.changed()).await.is_err(), "it is still free");
}

pub async fn the_fewest_shards_move(Pair { a, b }: Pair) {
    let (crew, mut members) = (Crew::default(), Vec::new());
    for (member, (client, moves)) in [(&a, 12), (&b, 6), (&a, 4), (&b, 3)].into_iter().enumerate() {
        members.push(crew.join(member, client.shards("k", 12)));
        assert_eq!(crew.settle(12, member + 1).await.len(), moves);
    }
    outlast(&a, ms(1000)).await;
    assert_eq!(crew.settle(12, 4).await, [], "shards moved among steady members");
    let busy = a.lock("k").segments(0..12).wait(ms(0)).run(async {}).await;
    assert_eq!(kind(busy), ErrorKind::Busy);
    for (leaver, moves) in [(1, 3), (0, 4), (1, 6)] {
        members.remove(leaver).stop().await;
        assert_eq!(crew.settle(12, members.len()).await.len(), moves);
    }
    members.remove(0).stop().await;
    assert!(a.inspect("k:roster").await.unwrap().is_none() && is_free(&a, "k:10").await);
}

pub async fn a_shard_that_is_held_by_hand_waits_and_holds_up_no_other(Pair { a, b }: Pair) {
    let (crew, by_hand) = (Crew::default(), b.lock("k:1").acquire().await.unwrap());
    let member = crew.join(0, a.shards("k", 3));
    crew.settle(2, 1).await;
    outlast(&a, ms(600)).await;
    assert_eq!(crew.shares(), [(0, 2)].into());
    drop(by_hand);
    crew.settle(3, 1).await;
    member.task.abort();
    eventually!("its work is dropped", crew.shares().is_empty());
}

pub async fn members_that_disagree_leave_no_shard_idle(Pair { a, b }: Pair) {
    let crew = Crew::default();
    let old = crew.join(0, a.shards("k", 4));
    crew.settle(4, 1).await;
    let new = crew.join(1, b.shards("k", 6));
    eventually!("the new shards have work", crew.shares() == [(0, 4), (1, 2)].into());
    old.stop().await;
    crew.settle(6, 1).await;
    new.stop().await;
}

pub async fn a_member_whose_entry_is_removed_joins_again(Pair { a, b }: Pair) {
    let crew = Crew::default();
    // No renewal comes in time to tell it, so it must see that the roster lacks it.
    let first = crew.join(0, a.shards("k", 4).ttl(ms(600_000)));
    crew.settle(4, 1).await;
    assert!(b.force_release("k:roster").await.unwrap());
    let second = crew.join(1, b.shards("k", 4));
    crew.settle(4, 2).await;
    tokio::join!(first.stop(), second.stop());
}

pub async fn a_stop_during_a_rebalance_waits_for_work_that_is_slow_to_leave(Pair { a, b }: Pair) {
    let (stop, stopped) = oneshot::channel::<()>();
    let (report, mut events) = mpsc::unbounded_channel();
    let may_leave = Arc::new(tokio::sync::Semaphore::new(0));
    let permits = may_leave.clone();
    let run = tokio::spawn(a.shards("k", 2).run(stopped.map(drop), move |duty| {
        let (report, permits) = (report.clone(), permits.clone());
        async move {
            report.send("works").unwrap();
            duty.asked_to_leave().await;
            report.send("is asked").unwrap();
            // The shard that the rebalance moves is the slow one.
            if duty.shard() == 1 {
                drop(permits.acquire().await);
            }
            report.send("leaves").unwrap();
        }
    }));
    assert_eq!([events.recv().await, events.recv().await], [Some("works"); 2]);
    let crew = Crew::default();
    let newcomer = crew.join(1, b.shards("k", 2));
    assert_eq!(events.recv().await, Some("is asked"));
    drop(stop);
    assert_eq!([events.recv().await, events.recv().await], [Some("is asked"), Some("leaves")]);
    crew.settle(1, 1).await;
    outlast(&a, ms(400)).await;
    assert!(!run.is_finished() && crew.shares() == [(1, 1)].into());
    may_leave.add_permits(1);
    run.await.unwrap().unwrap();
    assert_eq!(events.try_recv(), Ok("leaves"));
    crew.settle(2, 1).await;
    newcomer.stop().await;
}

pub async fn a_campaign_leads_only_while_its_lease_lasts(Pair { a, b }: Pair) {
    let address = "orders-0.orders-headless.production-payments.svc.cluster.local:50051";
    let first = a.leader("k").ttl(ms(3000)).label(address).campaign().unwrap();
    let lease = first.elected().await.unwrap();
    assert_eq!(b.watch("k").changed().await.unwrap().unwrap().label(), Some(address));
    assert!(b.force_release("k").await.unwrap());
    lease.lost().await;
    assert!(first.elected().await.unwrap().token() != lease.token());

    let second = b.leader("k").campaign().unwrap();
    outlast(&a, ms(300)).await;
    assert!(first.is_leader() && !second.is_leader());
    first.resign().await;
    second.elected().await.unwrap();
    assert!(!first.is_leader() && second.is_leader());
    assert_eq!(kind(first.elected().await), ErrorKind::InvalidInput);
    drop(second);
    eventually!("a campaign that is dropped releases", is_free(&a, "k").await);
}

pub async fn the_longest_label_of_a_role_arrives_whole(Pair { a, b }: Pair) {
    let label = ": ,".repeat(100);
    let held = b.lock("k").acquire().await.unwrap();
    let campaign = a.leader("k").label(&label).campaign().unwrap();
    outlast(&a, ms(200)).await;
    held.release().await.unwrap();
    campaign.elected().await.unwrap();
    assert_eq!(b.inspect("k").await.unwrap().unwrap().holders()[0].label(), Some(&*label));
}
