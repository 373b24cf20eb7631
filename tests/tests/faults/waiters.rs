use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use lockattr::Guard;
use lockattr_tests::{Deployment, Metronome, Server, Topology, eventually, has_waiters, ms, soon};

#[tokio::test(flavor = "multi_thread")]
async fn waiters_enter_although_half_cancel_and_the_subscriber_is_cut() {
    let server = Server::start();
    let (holder, client) = (server.client(), server.client());
    let key = |number: usize| format!("k{}", number % 100);
    let guards =
        try_join_all((0..100).map(|number| holder.lock(key(number)).acquire())).await.unwrap();
    let mut tasks: Vec<_> = (0..500)
        .map(|number| tokio::spawn(client.lock(key(number)).wait_forever().run(async {})))
        .collect();
    eventually!(
        "all wait",
        holder.list().await.unwrap().iter().map(lockattr::LockInfo::waiters).sum::<usize>() == 500
    );
    fastrand::Rng::with_seed(1).shuffle(&mut tasks);
    tasks.drain(..250).for_each(|task| task.abort());
    assert!(server.query::<u32>(&["CLIENT", "KILL", "TYPE", "pubsub"]) > 0);
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    soon(try_join_all(tasks)).await.unwrap().into_iter().for_each(Result::unwrap);
    eventually!("nothing is left", server.keys().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_load_does_not_grow_with_waiters() {
    let metronome = Metronome::start().await;
    for is_ours in [true, false] {
        let server = Server::start();
        let client = server.client();
        let guard = client.lock(if is_ours { "k" } else { "other" }).acquire().await.unwrap();
        server.run(&["SET", "k", "another library", "NX", "PX", "600000"]);
        let mut calls = Box::pin(try_join_all(
            (0..2000).map(|_| client.lock("k").wait_forever().run(async {})),
        ));
        assert!(tokio::task::unconstrained(&mut calls).now_or_never().is_none());
        let tasks = tokio::spawn(calls);
        eventually!("they are in line", server.calls("evalsha") > 2);
        has_waiters(&client, "k", if is_ours { 2000 } else { 0 }).await;

        let commands = || server.info("total_commands_processed").unwrap();
        let commands = metronome.growth_in_ten_polls(commands).await;
        assert!(commands < 500, "2,000 waiters cost {commands} commands");

        guard.release().await.unwrap();
        if !is_ours {
            server.run(&["DEL", "k"]);
        }
        soon(tasks).await.unwrap().unwrap();
        assert_eq!(server.keys(), [""; 0]);
    }
}

#[tokio::test]
async fn waiters_queue_again_in_order_after_a_restart() {
    let mut server = Server::start();
    let client = server.client();
    let _lost = client.lock("k").acquire().await.unwrap();
    let mut tasks = Vec::new();
    for count in 1..=5 {
        tasks.push(tokio::spawn(client.lock("k").wait_forever().run(async { Instant::now() })));
        has_waiters(&client, "k", count).await;
    }
    server.restart();
    assert!(soon(try_join_all(tasks)).await.unwrap().into_iter().map(Result::unwrap).is_sorted());
}

#[tokio::test]
async fn renewals_and_releases_are_batched() {
    let server = Server::start();
    let client = server.client();
    let guards =
        try_join_all((0..1000).map(|key| client.lock(key.to_string()).ttl(ms(3000)).acquire()))
            .await
            .unwrap();
    eventually!("all are renewed", server.calls("pexpire") >= 1000);
    try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
    assert!(server.calls("eval") + server.calls("evalsha") < 200);
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_waiter_enters_although_the_poller_cannot_connect() {
    let server = Server::with("user locks on >old ~* +@all");
    let client =
        lockattr::Client::builder(server.url()).credentials("locks", "old").build().unwrap();
    client.ping().await.unwrap();
    server.run(&["ACL", "SETUSER", "locks", "resetpass", ">new"]);
    let _expiring = server.client().lock("k").ttl(ms(2500)).renew(false).acquire().await.unwrap();
    soon(client.lock("k").wait_forever().run(async {})).await.unwrap();
}

/// Redisson's waiters sleep for the time left that they last saw, unless a message comes.
#[tokio::test]
async fn min_hold_wakes_the_waiters_of_redissons_format() {
    let server = Server::start();
    let client = lockattr::Client::builder(server.url())
        .protocol(lockattr::Protocol::Redisson)
        .build()
        .unwrap();
    let guard = client.lock("k").ttl(ms(600_000)).min_hold(ms(1500)).acquire().await.unwrap();
    let waiter = tokio::spawn(client.lock("k").retry(ms(3_600_000)).wait_forever().run(async {}));
    eventually!("it listens", server.calls("subscribe") > 0);
    guard.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap();
}

/// In Redisson's format a waiter has no ticket to keep alive, so its last news is as old as its wait.
#[tokio::test]
async fn retry_after_counts_from_the_end_of_the_wait() {
    let (deployment, span, wait) = (Deployment::start(Topology::Redisson), ms(600_000), ms(4000));
    let lock = || deployment.client("").lock("k");
    lock().acquire().await.unwrap().release_after(span).await.unwrap();
    let error = lock().retry(span).wait(wait).acquire().await.unwrap_err();
    let left = error.retry_after().unwrap();
    assert!(span / 2 < left && left < span - wait / 2, "{left:?}");
}
