//! More callers than the lock can serve, and callers that go away. These count outcomes and
//! requests; `benches/run stress` measures the same loads at full size.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use lockattr::{ErrorKind, Guard, Lock};
use lockattr_tests::{
    Deployment, Metronome, Racy, Server, Topology, eventually, has_waiters, kind, ms, offer,
    proxied, soon, unprefixed,
};
use tokio::sync::Barrier;
use tokio::time::{Instant, sleep, sleep_until, timeout};

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_is_served_to_its_end_and_leaves_nothing() {
    use Topology::{Cluster, PgBouncer, Postgres, Quorum, Redisson, Sentinel, Single};
    for (topology, is_dropped) in [
        (Single, false),
        (Single, true),
        (Redisson, true),
        (Quorum, true),
        (Sentinel, true),
        (Cluster, false),
        (Postgres, false),
        (PgBouncer, true),
    ] {
        let deployment = Deployment::start(topology);
        let (client, count, patience) = (deployment.client(""), Racy::default(), ms(600));
        let other = client.lock("other").ttl(ms(2000)).acquire().await.unwrap();
        let call = |at| {
            let (lock, count) = (
                client.lock("k").wait(if is_dropped { Duration::MAX } else { patience }),
                count.clone(),
            );
            let body = async move {
                sleep(ms(5)).await;
                count.increment().await;
            };
            timeout(if is_dropped { patience } else { Duration::MAX }, lock.run(body))
                .map(move |outcome| (at, outcome))
        };
        let outcomes = offer(1500.0, ms(3000), call).await;
        let served: Vec<_> = outcomes
            .iter()
            .filter(|(_, outcome)| matches!(outcome, Ok(Ok(()))))
            .map(|(at, _)| *at)
            .collect();
        // A wedged lock serves nobody who comes once the queue has filled.
        let late = served.iter().filter(|at| **at > patience * 2).count();
        assert!(
            late > 40 && served.len() as u64 <= count.get(),
            "{topology:?}, {is_dropped}: {late}"
        );
        assert!(outcomes.iter().all(
            |(_, outcome)| !matches!(outcome, Ok(Err(error)) if error.kind() != ErrorKind::Busy)
        ));
        if topology == Single {
            // Most of the callers never get the key, and cost no request.
            let scripts = deployment.servers()[0].scripts_run();
            assert!(scripts < outcomes.len() as u64 * 2 / 3, "{scripts}");
        }
        other.release().await.unwrap();
        client.lock("k").run(async {}).await.unwrap();
        eventually!("nothing is left", deployment.keys().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patient_caller_is_served_in_the_midst_of_a_burst() {
    let server = Server::start();
    let client = server.client();
    let burst = offer(1500.0, ms(60_000), |_| {
        client.lock("k").wait(ms(300)).run(async { sleep(ms(5)).await })
    });
    let patient = async {
        eventually!("the burst is under way", server.scripts_run() > 150);
        soon(client.lock("k").wait_forever().run(async {})).await.unwrap();
    };
    tokio::select! {
        _ = burst => panic!("it was starved"),
        () = patient => {}
    }
}

#[tokio::test]
async fn many_callers_of_one_client_keep_their_order() {
    let server = Server::start();
    let (client, count) = (server.client(), Racy::default());
    let guard = client.lock("k").acquire().await.unwrap();
    let call =
        |_| client.lock("k").wait_forever().run(async { (count.get(), count.increment().await).0 });
    let mut first = Box::pin(call(0));
    tokio::select! {
        _ = &mut first => panic!("it entered beside the holder"),
        () = has_waiters(&client, "k", 1) => {}
    }
    let releasing = guard.run(async { has_waiters(&server.client(), "k", 600).await });
    let (first, rest, ()) =
        tokio::try_join!(first, try_join_all((1..600).map(call)), releasing).unwrap();
    assert_eq!((first, rest), (0, Vec::from_iter(1..600)));
}

/// Their `ttl` is longer than this test may take.
#[tokio::test]
async fn a_ticket_that_is_abandoned_on_a_silent_link_costs_no_ttl() {
    let (server, proxy) = proxied();
    let (rival, client) =
        (server.client(), unprefixed(proxy.url()).io_timeout(ms(600_000)).build().unwrap());
    let guard = rival.lock("k").acquire().await.unwrap();
    let leavers: Vec<_> =
        (0..10).map(|_| tokio::spawn(client.lock("k").wait_forever().acquire())).collect();
    has_waiters(&rival, "k", 10).await;
    let next = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    has_waiters(&rival, "k", 11).await;
    proxy.strand();
    leavers.iter().for_each(tokio::task::JoinHandle::abort);
    guard.release().await.unwrap();
    eventually!(
        "the next has its turn",
        rival.inspect("k").await.unwrap().is_none_or(|info| info.waiters() == 0)
    );
    proxy.cut();
    soon(next).await.unwrap().unwrap();
}

/// One after another, they would take far longer than this test may.
#[tokio::test]
async fn futures_that_are_no_longer_polled_are_passed_together_and_ask_again() {
    for topology in [
        Topology::Memory,
        Topology::Single,
        Topology::Redisson,
        Topology::Quorum,
        Topology::Postgres,
    ] {
        let deployment = Deployment::start(topology);
        let (clients, count) = ([(); 3].map(|()| deployment.client("")), Racy::default());
        let guard = clients[0].lock("k").acquire().await.unwrap();
        let call =
            |number: usize| clients[number % 3].lock("k").wait_forever().run(count.increment());
        let mut kept = Box::pin(try_join_all((0..90).map(call)));
        assert!(timeout(ms(500), &mut kept).await.is_err());
        let live = tokio::spawn(clients[1].lock("k").wait_forever().run(async {}));
        guard.release().await.unwrap();
        soon(live).await.unwrap().unwrap();
        assert_eq!(count.get(), 0);
        soon(kept).await.unwrap();
        assert_eq!(count.get(), 90);
    }
}

#[tokio::test]
async fn a_future_that_slept_through_its_turn_and_its_wait_does_not_blame_the_server() {
    let server = Server::start();
    let (client, wait) = (server.client(), ms(500));
    let guard = client.lock("k").acquire().await.unwrap();
    let first = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    has_waiters(&client, "k", 1).await;
    let mut kept = Box::pin(client.lock("k").wait(wait).run(async {}));
    assert!((&mut kept).now_or_never().is_none());
    let deadline = Instant::now() + wait;
    guard.release().await.unwrap();
    soon(first).await.unwrap().unwrap();
    soon(client.lock("k").wait_forever().run(async {})).await.unwrap();
    sleep_until(deadline).await;
    assert_eq!(kind(kept.await), ErrorKind::Busy);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_costs_the_same_however_many_there_are() {
    for share in [Lock::read, |lock: Lock| lock.permits(5000)] {
        let server = Server::start();
        // From now on it counts what it writes.
        drop(server.replica());
        let (client, mut guards) = (server.client(), Vec::new());
        let mut bytes_for = async |holders: u64| {
            let before = server.info::<u64>("master_repl_offset").unwrap();
            for _ in 0..holders {
                guards.push(share(client.lock("k")).ttl(ms(600_000)).acquire().await.unwrap());
            }
            (server.info::<u64>("master_repl_offset").unwrap() - before) / holders
        };
        let (few, many) = (bytes_for(200).await, bytes_for(2000).await);
        assert!(many < few * 3, "{few} {many}");
        assert_eq!(client.inspect("k").await.unwrap().unwrap().holders().len(), 2200);
        try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
        assert_eq!(server.keys(), [""; 0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_that_pile_up_behind_a_writer_all_enter_together() {
    for deployment in [Topology::Single, Topology::Postgres].map(Deployment::start) {
        let (client, all) = (deployment.client(""), Arc::new(Barrier::new(1500)));
        let writer = client.lock("k").acquire().await.unwrap();
        let read = |_| {
            let all = all.clone();
            tokio::spawn(
                client.lock("k").read().wait_forever().run(async move { all.wait().await }),
            )
        };
        let readers = try_join_all((0..1500).map(read));
        writer.run(has_waiters(&client, "k", 1500)).await.unwrap();
        assert!(soon(readers).await.unwrap().iter().all(Result::is_ok));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_leaves_few_dials_and_no_clean_up() {
    let (server, proxy) = proxied();
    let client = proxy.client();
    proxy.set_refusing(true);
    let outcomes =
        offer(1000.0, ms(3000), |at| client.lock(format!("{at:?}")).wait(ms(700)).run(async {}))
            .await;
    assert!(outcomes.into_iter().all(|outcome| kind(outcome) == ErrorKind::Unavailable));
    assert!(proxy.dials() < 75, "3,000 calls dialled {} times", proxy.dials());
    proxy.set_refusing(false);
    client.lock("k").run(async {}).await.unwrap();
    client.shutdown().await;
    assert!(server.scripts_run() < 5);
}

#[test]
fn a_runtime_that_is_dropped_releases_its_calls_together() {
    let (server, proxy) = proxied();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = unprefixed(proxy.url()).io_timeout(ms(10_000)).build().unwrap();
    for number in 0..1000 {
        runtime.spawn(client.lock(number.to_string()).lock_delay(ms(0)).run(pending::<()>()));
    }
    lockattr_tests::until("all are held", || server.keys().len() == 1000);
    proxy.set_delay(ms(10));
    drop(runtime);
    assert_eq!(server.keys(), [""; 0]);
    assert!(server.scripts_run() < 250, "{}", server.scripts_run());
}

#[tokio::test]
async fn a_slow_link_is_no_outage() {
    let (server, proxy) = proxied();
    let _held = server
        .client()
        .lock_all((0..100).map(|segment| format!("k:{segment}")))
        .acquire()
        .await
        .unwrap();
    let client = unprefixed(proxy.url()).io_timeout(ms(5000)).build().unwrap();
    client.ping().await.unwrap();
    proxy.set_delay(ms(100));
    let segments = || client.lock("k").segments(0..100);
    // Each is out of time in the middle of its second request, or of many.
    for lock in [
        client.lock("k:0").wait(ms(380)),
        segments().wait(ms(380)),
        segments().wait(ms(1500)),
        segments().wait(Duration::ZERO),
    ] {
        assert_eq!(kind(lock.acquire().await), ErrorKind::Busy);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_share_their_bids_on_segments() {
    let server = Server::start();
    let client = server.client();
    let _held =
        client.lock_all((0..300).map(|segment| format!("k:{segment}"))).acquire().await.unwrap();
    let outcomes =
        join_all((0..100).map(|_| client.lock("k").segments(0..300).wait(ms(1500)).acquire()))
            .await;
    assert!(outcomes.into_iter().all(|outcome| kind(outcome) == ErrorKind::Busy));
    assert!(server.scripts_run() < 100 * 300 / 5, "{}", server.scripts_run());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_of_clients_polls_less_often() {
    let metronome = Metronome::start().await;
    for topology in [Topology::Single, Topology::Redisson, Topology::Quorum] {
        let deployment = Deployment::start(topology);
        let server = &deployment.servers()[0];
        let guard = deployment.client("").lock("k").acquire().await.unwrap();
        let calls =
            try_join_all((0..100).map(|_| {
                tokio::spawn(deployment.client("").lock("k").wait_forever().run(async {}))
            }));
        eventually!("all have asked twice", server.scripts_run() > 400);
        // At their `retry`, it would be 1,000.
        let polls = metronome.growth_in_ten_polls(|| server.scripts_run()).await;
        assert!(polls < 500, "{topology:?}: {polls}");
        assert!(server.info::<u32>("connected_clients").unwrap() <= 3 * 101);
        guard.release().await.unwrap();
        assert!(soon(calls).await.unwrap().iter().all(Result::is_ok));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn quick_turns_share_their_requests() {
    let server = Server::start();
    let client = server.client();
    let guard = client.lock("k").acquire().await.unwrap();
    let tasks: Vec<_> =
        (0..320).map(|_| tokio::spawn(client.lock("k").wait_forever().run(async {}))).collect();
    has_waiters(&client, "k", 320).await;
    let before = server.scripts_run();
    guard.release().await.unwrap();
    for task in tasks {
        task.await.unwrap().unwrap();
    }
    assert!(server.scripts_run() - before < 160, "{}", server.scripts_run() - before);
}

#[tokio::test]
async fn many_free_keys_take_a_few_round_trips() {
    let (server, link) = lockattr_tests::proxied();
    link.set_delay(ms(25));
    let lock = link.client().lock_all((0..1000).map(|number| format!("k{number}")));
    // One round trip for each key would take 50 s.
    let held = lock.wait(ms(10_000)).run(async { server.keys().len() }).await;
    assert_eq!((held.unwrap(), server.keys().len()), (1000, 0));
}
