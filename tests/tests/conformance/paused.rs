//! How soon things happen, in memory and on a paused clock, where time passes only for a timer.

use std::sync::{Arc, Mutex};

use lockattr::{Client, ErrorKind};
use lockattr_tests::ms;
use tokio::time::{Instant, sleep};

#[tokio::test(start_paused = true)]
async fn a_member_that_leaves_hands_its_shards_over_with_no_gap() {
    let (client, crew, mut members) =
        (Client::in_memory(), lockattr_tests::Crew::default(), Vec::new());
    for size in [1, 2, 3, 2, 1] {
        let is_join = members.len() < size;
        match is_join {
            true => members.push(crew.join(size, client.shards("k", 64))),
            false => members.remove(0).stop().await,
        }
        let gaps = crew.settle(64, size).await;
        // These members share a client, so a newcomer cannot tell which shards will be given up.
        let longest = if is_join { ms(200) } else { ms(0) };
        assert!(gaps.iter().flatten().all(|gap| *gap <= longest), "to {size}: {gaps:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_member_that_stops_waits_for_work_that_was_already_leaving() {
    let (client, start) = (Client::in_memory(), Instant::now());
    let run = tokio::spawn(client.shards("k", 2).run(sleep(ms(10_000)), async |duty| {
        if duty.shard() == 0 {
            return sleep(ms(3000)).await;
        }
        duty.asked_to_leave().await;
        sleep(ms(60_000)).await;
    }));
    sleep(ms(1000)).await;
    // One shard goes to this call and the other is wanted by the newcomer, so it has none at its stop.
    let _by_hand = tokio::spawn(client.lock("k:0").wait_forever().acquire());
    let _newcomer = lockattr_tests::Crew::default().join(0, client.shards("k", 2));
    run.await.unwrap().unwrap();
    assert!((ms(61_000)..ms(62_000)).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn each_shard_whose_work_keeps_ending_starts_about_once_a_second() {
    let starts = Arc::new(Mutex::new([0; 3]));
    let counted = starts.clone();
    let run = Client::in_memory().shards("k", 3).run(sleep(ms(30_000)), move |duty| {
        counted.lock().unwrap()[duty.shard() as usize] += 1;
        async {}
    });
    run.await.unwrap();
    let starts = *starts.lock().unwrap();
    assert!(starts.iter().all(|count| (25..=41).contains(count)), "{starts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_role_that_keeps_failing_tries_about_twice_a_second() {
    let (test, crew, start) =
        (lockattr::testing::isolate(), lockattr_tests::Crew::default(), Instant::now());
    (0..28).for_each(|_| test.fail_next("k", ErrorKind::Unavailable));
    let _leader = crew.join(0, test.client().leader("k"));
    crew.settle(1, 1).await;
    // The first eight pauses are shorter, and come to less than a second.
    assert!((ms(7500)..ms(11_000)).contains(&start.elapsed()), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn calls_on_segments_follow_each_other_with_no_pause() {
    let client = Client::in_memory();
    let keys = (0..40).map(|segment| format!("k:{segment}"));
    let held = futures_util::future::try_join_all(keys.map(|key| client.lock(key).acquire()));
    let mut held = held.await.unwrap();
    let any = || client.lock("k").segments(0..40).wait_forever();
    let calls: Vec<_> = (0..10).map(|_| tokio::spawn(any().run(async {}))).collect();
    sleep(ms(1000)).await;
    let freed = Instant::now();
    held.pop();
    for call in calls {
        call.await.unwrap().unwrap();
    }
    assert!(freed.elapsed() < ms(100), "{:?}", freed.elapsed());
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_only_until_the_waits_have_left_the_board() {
    let client = Client::in_memory();
    let held = client.lock("inner").acquire().await.unwrap();
    let nested = client.lock("inner").wait_forever().run(async {});
    let call = tokio::spawn(client.lock("outer").run(nested));
    sleep(ms(1000)).await;
    let time_to_shut_down = async || {
        let start = Instant::now();
        client.shutdown().await;
        start.elapsed()
    };
    assert_eq!(time_to_shut_down().await, ms(0), "a call that still waits is its owner's to end");
    drop(held);
    call.await.unwrap().unwrap().unwrap();
    assert!((ms(1)..ms(500)).contains(&time_to_shut_down().await));
    assert_eq!(time_to_shut_down().await, ms(0));
}

#[tokio::test(start_paused = true)]
async fn nested_calls_enter_in_order_of_arrival() {
    let (client, order) = (Client::in_memory(), Mutex::new(Vec::new()));
    let (client, order) = (&client, &order);
    // Each turn outlasts several of the waiters' looks, and the latest to arrive is polled first.
    let call = async |number: u64| {
        sleep(ms(number)).await;
        let body = async {
            order.lock().unwrap().push(number);
            sleep(ms(2500)).await;
        };
        client.lock("k").wait_forever().run(body).await
    };
    let calls = futures_util::future::try_join_all((0..5).rev().map(call));
    client.lock("k").run(calls).await.unwrap().unwrap();
    assert_eq!(*order.lock().unwrap(), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn each_limit_is_itself_allowed() {
    let (client, month) = (Client::in_memory(), ms(30 * 86_400_000));
    for lock in [
        client.lock("x".repeat(4096)).ttl(ms(10)).retry(ms(1)).max_hold(ms(1)),
        client.lock_all((0..10_000).map(|number| number.to_string())),
        client.lock("k").segments(0..10_000),
        client.lock("k").ttl(month).min_hold(month).max_hold(month),
    ] {
        lock.run(async {}).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn debug_output_names_the_key() {
    let lock = Client::in_memory().lock("till");
    let guard = lock.clone().acquire().await.unwrap();
    for text in [format!("{lock:?}"), format!("{guard:?}"), format!("{:?}", guard.retain())] {
        assert!(text.contains("till"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_ignores_a_stop_is_dropped_after_leave_within() {
    let (client, start) = (Client::in_memory(), Instant::now());
    let role = client.leader("k").leave_within(ms(2000));
    role.run(sleep(ms(5000)), |_| std::future::pending()).await.unwrap();
    assert!((ms(7000)..ms(7100)).contains(&start.elapsed()), "{:?}", start.elapsed());
    client.lock("k").wait(ms(1100)).run(async {}).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn shards_leave_a_member_whose_work_fails_and_return_once_it_is_well() {
    let (crew, client) = (lockattr_tests::Crew::default(), Client::in_memory());
    let _healthy = [0, 1].map(|member| crew.join(member, client.shards("k", 24)));
    let (is_sick, failures) = (Arc::new(Mutex::new(true)), Arc::new(Mutex::new(0)));
    let (sick, failed, shared) = (is_sick.clone(), failures.clone(), crew.clone());
    let work = move |duty| {
        let (is_sick, crew) = (*sick.lock().unwrap(), shared.clone());
        *failed.lock().unwrap() += usize::from(is_sick);
        async move {
            if is_sick {
                return Err("no database");
            }
            crew.work(2, duty).await;
            Ok(())
        }
    };
    tokio::spawn(client.shards("k", 24).try_run(std::future::pending(), work));
    sleep(ms(10_000)).await;
    let (before, mut idle) = (*failures.lock().unwrap(), 0);
    for _ in 0..3000 {
        let worked: usize = crew.shares().values().sum();
        assert!(worked >= 23, "{:?}", crew.shares());
        idle += 24 - worked;
        sleep(ms(100)).await;
    }
    let tries = *failures.lock().unwrap() - before;
    assert!(idle < 100 && (4..30).contains(&tries), "{idle} idle samples, {tries} tries");
    *is_sick.lock().unwrap() = false;
    sleep(ms(90_000)).await;
    assert!(crew.is_even(24, 3), "{:?}", crew.shares());
}

#[tokio::test(start_paused = true)]
async fn the_spare_shards_of_many_sets_spread_over_the_nodes() {
    let client = Client::in_memory();
    let crews: Vec<_> = (0..60).map(|_| lockattr_tests::Crew::default()).collect();
    let mut members = Vec::new();
    for node in 0..4 {
        let sets = crews.iter().enumerate();
        members
            .extend(sets.map(|(set, crew)| crew.join(node, client.shards(format!("set{set}"), 2))));
        sleep(ms(5000)).await;
    }
    let of = |node| crews.iter().filter(|crew| crew.shares().contains_key(&node)).count();
    let shares = [0, 1, 2, 3].map(of);
    // Each has 30 on average, and under 8 once in a billion runs.
    assert!(
        shares.iter().sum::<usize>() == 120 && shares.iter().all(|share| *share >= 8),
        "{shares:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_shard_whose_work_fails_slowly_in_one_member_moves_to_another() {
    let (crew, client) = (lockattr_tests::Crew::default(), Client::in_memory());
    let shared = crew.clone();
    tokio::spawn(client.shards("k", 8).try_run(std::future::pending(), move |duty| {
        let crew = shared.clone();
        async move {
            if duty.shard() == 0 {
                sleep(ms(500)).await;
                return Err("it timed out");
            }
            crew.work(0, duty).await;
            Ok(())
        }
    }));
    sleep(ms(100)).await;
    let _healthy = crew.join(1, client.shards("k", 8));
    sleep(ms(4900)).await;
    assert_eq!(crew.shares().values().sum::<usize>(), 8);
}
