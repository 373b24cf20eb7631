//! One address, and what can change behind it.

use std::time::{Duration, Instant};

use lockattr::{Client, ErrorKind};
use lockattr_tests::{Proxy, Server, eventually, has_waiters, kind, ms, short_lived, soon, until};

/// Puts the server in a script that never ends.
fn make_busy(server: &Server) {
    let mut connection = server.connect().unwrap();
    std::thread::spawn(move || {
        redis::cmd("EVAL").arg("while true do end").arg(0).exec(&mut connection)
    });
    until("it is busy", || server.try_query::<()>(&["GET", "k"]).is_err());
}

/// Has the server take a minute over loading its data.
fn make_loading(server: &Server) {
    server.run(&[
        "EVAL",
        "for i = 1, 6000 do redis.call('set', 'data' .. i, string.rep('x', 200) .. i) end",
        "0",
    ]);
    let mut connection = server.connect().unwrap();
    std::thread::spawn(move || redis::cmd("DEBUG").arg("RELOAD").exec(&mut connection));
    until("it is loading", || server.try_query::<()>(&["GET", "k"]).is_err());
}

/// A server of the same version, which can be made busy or loading.
fn frail(like: &Server) -> Server {
    let debug = if like.major_version() >= 7 { "enable-debug-command yes" } else { "" };
    let config =
        "lua-time-limit 50\nreplica-serve-stale-data no\nkey-load-delay 10000\nrdbcompression no";
    Server::with(&format!("{config}\nloading-process-events-interval-bytes 1024\n{debug}"))
}

#[tokio::test]
async fn the_pause_after_a_restart_counts_from_the_end_of_loading() {
    let before = Server::start();
    let (after, proxy) = (frail(&before), Proxy::to(before.port));
    let client = proxy.client();
    let attempt = || client.lock("k").wait(ms(0)).run(async {});
    attempt().await.unwrap();
    make_loading(&after);
    proxy.set_target(after.port);
    proxy.cut();
    for _ in 0..3 {
        assert_eq!(kind(attempt().await), ErrorKind::Unavailable);
    }
    // The whole of a pause that began with those attempts.
    tokio::time::sleep(ms(2100)).await;
    after.run(&["CONFIG", "SET", "key-load-delay", "0"]);
    until("it has loaded", || after.try_query::<()>(&["GET", "k"]).is_ok());
    assert_eq!(kind(attempt().await), ErrorKind::Unavailable);
}

#[tokio::test]
async fn it_leaves_a_server_that_can_no_longer_grant() {
    let states: [fn(&Server); 4] = [
        make_loading,
        make_busy,
        |server| server.run(&["REPLICAOF", "127.0.0.1", &server.port.to_string()]),
        |server| server.run(&["CONFIG", "SET", "min-replicas-to-write", "1"]),
    ];
    let new = Server::start();
    for enter in states {
        let old = frail(&new);
        let proxy = Proxy::to(old.port);
        let client = proxy.client();
        client.ping().await.unwrap();
        enter(&old);
        proxy.set_target(new.port);
        // The new server passes for the old one after a restart.
        let guard = client.lock("k").wait(Duration::from_secs(5)).acquire().await.unwrap();
        assert_eq!(new.get("k").as_deref(), Some(guard.token()));
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_busy_server_is_not_misconfigured() {
    let server = Server::with("lua-time-limit 50");
    make_busy(&server);
    for tail in ["", "/1", "/1?protocol=resp2"] {
        assert_eq!(
            kind(Client::open(&(server.url() + tail)).unwrap().ping().await),
            ErrorKind::Unavailable
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_are_replaced_unseen_and_so_follow_an_address() {
    let (old, new, steady) = (Server::start(), Server::start(), Server::start());
    let proxy = Proxy::to(old.port);
    let (repointed, client) = (short_lived(proxy.url()), short_lived(steady.url()));
    repointed.ping().await.unwrap();
    proxy.set_target(new.port);

    let guard = client.lock("held").ttl(ms(2000)).acquire().await.unwrap();
    let waiter = tokio::spawn(client.lock("held").wait_forever().run(async {}));
    has_waiters(&client, "held", 1).await;
    let oldest = || {
        let list = steady.query::<String>(&["CLIENT", "LIST"]);
        list.lines()
            .filter_map(|line| line.strip_prefix("id=")?.split(' ').next()?.parse::<u64>().ok())
            .min()
    };
    let (start, newest) = (Instant::now(), steady.query::<u64>(&["CLIENT", "ID"]));
    while new.calls("set") == 0 || oldest() < Some(newest) {
        assert!(start.elapsed() < ms(60_000), "a connection has no bound on its age");
        // The call that spans the move finds its key gone.
        drop(repointed.lock("k").wait(Duration::ZERO).run(async {}).await);
        client
            .lock("k")
            .wait(Duration::ZERO)
            .run(async { tokio::time::sleep(ms(20)).await })
            .await
            .unwrap();
    }
    eventually!(
        "it is subscribed again",
        steady.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).len() == 1
    );
    guard.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap();
}

/// The runtime does not run between the ticks, so none of its timers fire.
#[test]
fn a_job_runs_after_a_firewall_has_forgotten_its_connection() {
    let server = Server::start();
    let (proxy, runtime) = (
        Proxy::to(server.port),
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
    );
    let client = short_lived(proxy.url());
    let tick = || runtime.block_on(client.lock("job").wait(Duration::ZERO).run(async {}));
    tick().unwrap();
    until("it has been idle for longer than its age", || {
        server.query::<String>(&["CLIENT", "LIST"]).contains(" idle=5 ")
    });
    proxy.strand();
    tick().unwrap();
}
