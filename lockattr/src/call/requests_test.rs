//! Which requests a call makes, when it makes them, and whom it blames when they fail.

use std::sync::Arc;

use lockattr_tests::ms;
use tokio::time::{Instant, sleep, timeout};

use super::deadlock::blocked_calls;
use super::scripted_test::{IO_TIMEOUT, NEVER, Scripted, request};
use super::{Core, Entry, Options, acquire_alone};
use crate::lease::{Keeper, Lease};
use crate::types::error::ErrorKind::{self, Busy, Config, Lost, Unavailable};
use crate::types::error::Result;

#[track_caller]
fn kind<T>(outcome: Result<T>) -> ErrorKind {
    outcome.err().expect("the call should have failed").kind()
}

fn prompt() -> Scripted {
    Scripted::new(|_| (0, None))
}

/// Only the requests that start with `verb` are slow, or fail.
fn with(verb: &'static str, delay: u64, failure: Option<ErrorKind>) -> Scripted {
    Scripted::new(move |text| if text.starts_with(verb) { (delay, failure) } else { (0, None) })
}

async fn take(
    core: &Arc<Core>,
    keys: &[&str],
    set: impl FnOnce(&mut Options),
) -> Result<(Keeper, Lease)> {
    acquire_alone(request(core, keys, set)).await
}

/// A rival holds these keys for so many ms.
async fn hold(store: &Scripted, keys: &[&str], span: u64) {
    let held = take(&store.rival().core(), keys, |_| ()).await.unwrap();
    tokio::spawn(async move {
        sleep(ms(span)).await;
        drop(held);
    });
}

fn segments(count: u32, wait: u64) -> impl FnOnce(&mut Options) {
    move |options| (options.segments, options.wait) = (Some((0..count).collect()), Some(ms(wait)))
}

async fn run<T>(
    core: &Arc<Core>,
    key: &str,
    wait: u64,
    body: impl Future<Output = T>,
) -> Result<T> {
    let (mut entry, _) =
        Entry::enter(request(core, &[key], |options| options.wait = Some(ms(wait)))).await?;
    entry.run(std::pin::pin!(Some(body)), |_| false).await.into_value()
}

#[tokio::test(start_paused = true)]
async fn a_start_that_fails_blames_whoever_used_most_of_the_wait() {
    let secured =
        |options: &mut Options| (options.policy.min_hold, options.wait) = (ms(1), Some(ms(1000)));
    for (held, delay, failure, expected, took) in [
        (0, 10, Some(Config), Config, 10),
        (0, 300, Some(Unavailable), Unavailable, 1000),
        (900, NEVER, None, Busy, 1000),
        (500, NEVER, None, Unavailable, 1000),
        (100, NEVER, None, Unavailable, 1000),
    ] {
        let (store, start) = (with("extend", delay, failure), Instant::now());
        hold(&store, &["k"], held).await;
        let outcome = take(&store.core(), &["k"], secured).await;
        assert_eq!((kind(outcome), start.elapsed()), (expected, ms(took)), "held for {held}");
    }
    let slow = Scripted::new(|text| (if text.starts_with("bid") { 900 } else { NEVER }, None));
    assert_eq!(kind(take(&slow.core(), &["k"], secured).await), Unavailable);
}

#[tokio::test(start_paused = true)]
async fn renewals_go_beside_one_that_hangs_and_soon_after_one_that_fails() {
    let hanging = with("extend", NEVER, None);
    let (_keeper, lease) = take(&hanging.core(), &["k"], |_| ()).await.unwrap();
    lease.lost().await;
    assert_eq!(hanging.asked("extend").0, [8000, 12_000, 16_000, 20_000, 22_000, 23_000]);

    let failing = with("extend", 10, Some(Unavailable));
    let _held = take(&failing.core(), &["k"], |_| ()).await.unwrap();
    sleep(ms(8500)).await;
    assert_eq!(failing.asked("extend").0, [8000, 8210, 8420]);
}

#[tokio::test(start_paused = true)]
async fn a_fence_is_drawn_once_and_lengthens_no_unrenewed_lease() {
    let store = prompt();
    let (_keeper, lease) =
        take(&store.core(), &["j", "k"], |options| options.policy.renew = false).await.unwrap();
    assert_eq!(lease.fence().await.unwrap(), lease.fence().await.unwrap());
    assert_eq!(store.asked("").1[4..], ["fence j k", "extend 1ms j", "extend 1ms k"]);
}

#[tokio::test(start_paused = true)]
async fn only_a_release_that_finds_a_loss_changes_the_result() {
    let core = with("release", 0, Some(Unavailable)).core();
    run(&core, "k", 0, async {}).await.unwrap();
    let core = prompt().core();
    let removed = async { core.backend().force_release(&"k".into(), None).await };
    assert_eq!(kind(run(&core, "k", 0, removed).await), Lost);
}

#[tokio::test(start_paused = true)]
async fn only_an_ordinary_lock_on_one_key_is_batched() {
    let store = prompt();
    type Setting = fn(&mut Options);
    let kinds: [(&[&str], Setting); 4] = [
        (&["k"], |_| ()),
        (&["k"], |options| options.read = true),
        (&["k"], |options| options.segments = Some(vec![0])),
        (&["j", "k"], |_| ()),
    ];
    for (keys, set) in kinds {
        let batched = |options: &mut Options| {
            set(options);
            options.batched = true;
        };
        take(&store.core(), keys, batched).await.unwrap();
    }
    assert_eq!(store.asked("bid").1, ["bid k batched", "bid k", "bid k:0 once", "bid j", "bid k"]);
}

#[tokio::test(start_paused = true)]
async fn a_wave_is_twice_what_the_last_one_kept() {
    let store = prompt();
    hold(&store, &["c"], 100).await;
    take(&store.core(), &["a", "b", "c", "d", "e", "f", "g", "h"], |_| ()).await.unwrap();
    let bids: Vec<_> = store
        .asked("bid")
        .1
        .iter()
        .map(|bid| bid[4..].replace(" once", "?").replace(" delayed", "!"))
        .collect();
    assert_eq!(bids.join(" "), "a b? c? d? e? f? g? h? c! d?! e?! f?! g?! h!");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_skips_another_has_that_one_s_arrival_at_its_next_key() {
    let core = prompt().core();
    let call = |keys: &[&str], wait| {
        tokio::spawn(acquire_alone(request(&core, keys, |options| options.wait = Some(ms(wait)))))
    };
    // Before each turn a caller gives up after 100 ms, which overloads the first key.
    let mut held = call(&["a"], 0).await.unwrap().unwrap();
    for _ in 0..20 {
        assert_eq!(kind(call(&["a"], 100).await.unwrap()), Busy);
        let next = call(&["a"], 100);
        sleep(ms(1)).await;
        drop(held);
        held = next.await.unwrap().unwrap();
    }
    let second = call(&["b"], 0).await.unwrap().unwrap();
    let _skipped = call(&["a"], 1000);
    sleep(ms(40)).await;
    let between = call(&["b"], 1000);
    sleep(ms(40)).await;
    let both = call(&["a", "b"], 1000);
    for key in [held, second] {
        sleep(ms(1)).await;
        drop(key);
    }
    sleep(ms(1)).await;
    assert_eq!([both.is_finished(), between.is_finished()], [true, false]);
    both.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_attempt_tries_a_few_segments_and_looks_at_the_rest() {
    for (count, inspected) in [(3, 0), (4, 0), (5, 5)] {
        let store = prompt();
        hold(&store, &["k:0", "k:1", "k:2", "k:3", "k:4"], NEVER).await;
        assert_eq!(kind(take(&store.core(), &["k"], segments(count, 0)).await), Busy);
        let marks: Vec<_> = store.asked("bid").1.iter().map(|bid| bid[8..].to_owned()).collect();
        assert_eq!(
            marks,
            ["once", "once delayed", "once delayed", "once delayed"][..count.min(4) as usize]
        );
        assert_eq!(store.asked("inspect").1.len(), inspected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_on_any_segment_is_not_reported_as_busy() {
    for failure in [Unavailable, Config] {
        let store = with("bid k:1", 0, Some(failure));
        hold(&store, &["k:0", "k:2"], NEVER).await;
        let core = store.core();
        // The first choice rotates, so it comes first, second and last.
        for _ in 0..3 {
            assert_eq!(kind(take(&core, &["k"], segments(3, 0)).await), failure);
        }
        assert_eq!(store.asked("bid").1.len(), if failure == Config { 6 } else { 9 });
    }
    let (slow, start) = (with("bid", 500, Some(Unavailable)), Instant::now());
    assert_eq!(kind(take(&slow.core(), &["k"], segments(4, 0)).await), Unavailable);
    assert_eq!(start.elapsed(), IO_TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn waiters_on_segments_share_bids_that_double() {
    let (store, keys) = (prompt(), Vec::from_iter((0..20).map(|segment| format!("k:{segment}"))));
    hold(&store, &keys.iter().map(String::as_str).collect::<Vec<_>>(), 500).await;
    let core = store.core();
    let later = async {
        sleep(ms(100)).await;
        take(&core, &["k"], segments(20, 1000)).await
    };
    tokio::try_join!(take(&core, &["k"], segments(20, 1000)), later).unwrap();
    let (times, _) = store.asked("bid");
    // Four attempts and a bid of its own come first. The later call adds only its own.
    let at = |time| times.iter().filter(|at| **at == time).count();
    assert_eq!([0, 5, 10, 15, 100].map(at), [4 + 1 + 4, 4, 8, 3, 1]);
    assert!(store.asked("transfer").1.is_empty());
}

/// Two clients that wait for each other. The first one's wait ends sooner. Gives whether it was ended
/// early, and when it ended.
async fn deadlock(first: &Scripted, second: &Scripted) -> (bool, u128) {
    let (a, b, start) = (first.core(), second.core(), Instant::now());
    let nested = async |core, inner, wait| {
        tokio::task::yield_now().await;
        (run(core, inner, wait, async {}).await, start.elapsed().as_millis())
    };
    let both = tokio::try_join!(
        run(&a, "x", 0, nested(&a, "y", 5000)),
        run(&b, "y", 0, nested(&b, "x", 60_000))
    );
    let ((chosen, time), (other, _)) = both.unwrap();
    other.unwrap();
    (chosen.unwrap_err().cycle().is_some(), time)
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_ended_only_on_boards_that_were_written_after_the_cycle_was_seen() {
    let store = prompt();
    let (is_broken, time) = deadlock(&store, &store.rival()).await;
    assert!(is_broken && (600..1100).contains(&time), "{time}");
    // The second client's board stays at its first version, as if that client had died.
    for last_version in
        ["post lockattr-waits1 00000000000000000002", "post lockattr-waits1 00000000000000000003"]
    {
        let stuck = with(last_version, NEVER, None);
        assert_eq!(deadlock(&stuck.rival(), &stuck).await, (false, 5000), "{last_version}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_nested_wait_is_posted_and_surveyed_at_a_steady_pace() {
    for (failure, posts) in [(None, 5), (Some(Unavailable), 5), (Some(Config), 1)] {
        let store = with("post", 0, failure);
        hold(&store, &["y"], 1100).await;
        let core = store.core();
        run(&core, "x", 0, run(&core, "y", 5000, async {})).await.unwrap().unwrap();
        assert_eq!(store.asked("post").0, [200, 400, 600, 800, 1000][..posts]);
        assert_eq!(store.asked("inspect").0, [200, 401, 602, 803, 1004]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_list_of_blocked_calls_tells_a_cycle_from_a_wait_behind_it() {
    let store = prompt();
    let cores = [(); 3].map(|()| store.rival().core());
    let call = async |number: usize, outer, inner| {
        let nested = async {
            tokio::task::yield_now().await;
            run(&cores[number], inner, 60_000, async {}).await
        };
        run(&cores[number], outer, 0, nested).await
    };
    let mut calls = Box::pin(futures_util::future::join3(
        call(0, "x", "y"),
        call(1, "y", "x"),
        call(2, "z", "x"),
    ));
    assert!(timeout(ms(300), &mut calls).await.is_err());
    let blocked = blocked_calls(&store.core()).await.unwrap();
    let mut blocked: Vec<_> = blocked
        .iter()
        .map(|call| (&*call.holds[0], call.wants[0].key(), call.is_deadlocked))
        .collect();
    blocked.sort_unstable();
    assert_eq!(blocked, [("x", "y", true), ("y", "x", true), ("z", "x", false)]);
}

#[tokio::test(start_paused = true)]
async fn one_key_whose_renewals_fail_or_hang_ends_the_lease_whatever_the_others_answer() {
    let faults = [(0, Some(Unavailable)), (50, Some(Unavailable)), (NEVER, None)];
    for (key, fault) in ["i", "j", "k"].into_iter().flat_map(|key| faults.map(|fault| (key, fault)))
    {
        let store = Scripted::new(move |text| match text.starts_with("extend") {
            true if text.ends_with(key) => fault,
            true => (10, None),
            false => (0, None),
        });
        let began = Instant::now();
        let (_keeper, lease) = take(&store.core(), &["i", "j", "k"], |_| ()).await.unwrap();
        assert!(!matches!(timeout(IO_TIMEOUT, lease.extend(ms(60_000))).await, Ok(Ok(()))));
        timeout(ms(30_000), lease.lost()).await.expect("the lease outlived a key");
        assert_eq!(began.elapsed(), ms(24_000), "{key}: {fault:?}");
    }
}
