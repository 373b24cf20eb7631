use std::future::pending;
use std::time::{Duration, Instant};

use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{
    Proxy, Server, Trap, eventually, has_waiters, kind, ms, proxied, soon, unprefixed,
};

#[tokio::test]
async fn wait_bounds_io_too() {
    let (_server, proxy) = proxied();
    let hour = Duration::from_secs(3600);
    let client = unprefixed(proxy.url()).io_timeout(hour).connect_timeout(hour).build().unwrap();
    for is_connected in [true, false] {
        if is_connected {
            client.ping().await.unwrap();
        }
        proxy.set_silent(true);
        let call = client.lock("k").wait(ms(300)).run(async { panic!("the body ran") });
        assert_eq!(kind(soon(call).await), ErrorKind::Unavailable);
        proxy.cut();
    }
    assert_eq!(
        kind(soon(proxy.client().lock("k").wait(Duration::ZERO).acquire()).await),
        ErrorKind::Unavailable
    );
    proxy.set_silent(false);
    proxy.cut();
    client.shutdown().await;
}

#[tokio::test]
async fn an_outage_under_a_waiter_is_not_busy() {
    for silent in [false, true] {
        let (server, proxy) = proxied();
        let (rival, client) = (server.client(), proxy.client());
        let _held = rival.lock("k").acquire().await.unwrap();
        let outage = async {
            has_waiters(&rival, "k", 1).await;
            if silent { proxy.set_silent(true) } else { proxy.set_refusing(true) }
        };
        let (result, ()) = tokio::join!(client.lock("k").wait(ms(1500)).acquire(), outage);
        assert_eq!(kind(result), ErrorKind::Unavailable);
    }
}

#[tokio::test]
async fn a_cancelled_acquire_is_cleaned_up_whichever_way_it_is_delayed() {
    for trap in [Trap::DelayReply(ms(5000)), Trap::DelayRequest(ms(500))] {
        let (server, proxy) = proxied();
        let client = proxy.client();
        proxy.set_trap("NX", trap);
        tokio::select! {
            _ = client.lock("k").acquire() => panic!("the trap did not hold it up"),
            () = async { eventually!("the request is on its way", proxy.is_trap_sprung()) } => {}
        }
        eventually!(
            "it is granted and released",
            server.calls("set") == 1 && server.keys().is_empty()
        );
        assert_eq!(server.calls("pexpire"), 0);
    }
}

#[tokio::test]
async fn a_lost_reply_does_not_count_twice() {
    for (request, wait) in [("NX", ms(3000)), ("NX", Duration::ZERO), ("\r\nrelease\r\n", ms(3000))]
    {
        let (server, proxy) = proxied();
        proxy.set_trap(request, Trap::DropReply);
        let mut runs = 0;
        proxy.client().lock("k").wait(wait).run(async { runs += 1 }).await.unwrap();
        assert!(proxy.is_trap_sprung());
        assert_eq!((runs, server.keys().len()), (1, 0));
    }
}

#[tokio::test]
async fn a_resent_waiter_keeps_one_ticket() {
    let (server, proxy) = proxied();
    let rival = server.client();
    let held = rival.lock("k").acquire().await.unwrap();
    proxy.set_trap("\r\nexchange\r\n", Trap::DropReply);
    let waiter = tokio::spawn(proxy.client().lock("k").wait_forever().run(async {}));
    eventually!("it has checked in twice", proxy.is_trap_sprung() && server.calls("zadd") > 4);
    assert_eq!(rival.inspect("k").await.unwrap().unwrap().waiters(), 1);
    held.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn closed_and_half_open_connections_recover_unseen() {
    for fault in [Proxy::cut, Proxy::strand] {
        let (server, proxy) = proxied();
        let client = proxy.client();
        client.ping().await.unwrap();
        fault(&proxy);
        let body = async {
            for _ in 0..2 {
                let renewals = server.calls("pexpire");
                eventually!("it is renewed", server.calls("pexpire") > renewals + 1);
                fault(&proxy);
            }
        };
        client.lock("k").ttl(ms(1400)).wait(ms(10_000)).run(body).await.unwrap();
        client.lock("l").wait(ms(10_000)).run(async { fault(&proxy) }).await.unwrap();
        eventually!("both are released", server.keys().is_empty());
    }
}

#[tokio::test]
async fn one_attempt_gets_past_a_closed_connection() {
    let (_server, proxy) = proxied();
    let client = proxy.client();
    for _ in 0..20 {
        client.lock("k").wait(Duration::ZERO).run(async {}).await.unwrap();
        proxy.cut();
    }
}

#[tokio::test]
async fn a_short_outage_across_a_renewal_is_no_loss() {
    let (server, proxy) = proxied();
    let guard = proxy.client().lock("k").ttl(ms(3000)).acquire().await.unwrap();
    // The server's expiry will not do. An outage can swallow the reply to a renewal that it has run,
    // and then outlast the lease that the client knows of.
    let lease = guard.clone();
    let time_left = || lockattr::__tool::time_left(&lease).unwrap();
    let body = async {
        for outage in [Proxy::set_refusing, Proxy::set_silent] {
            eventually!("the lease is fresh", time_left() > ms(2500));
            outage(&proxy, true);
            // The renewal is due with 2 s left.
            eventually!("it is overdue", time_left() < ms(1800));
            outage(&proxy, false);
        }
        server.client().lock("k").wait(ms(3500)).acquire().await
    };
    assert_eq!(kind(guard.run(body).await.unwrap()), ErrorKind::Busy);
}

#[tokio::test]
async fn a_holder_that_is_cut_off_stops_before_a_rival_enters() {
    let (server, proxy) = proxied();
    let guard = proxy.client().lock("k").ttl(ms(600)).acquire().await.unwrap();
    proxy.set_silent(true);
    let rival = tokio::spawn(
        server.client().lock("k").wait_forever().retry(ms(1)).run(async { Instant::now() }),
    );
    let mut last_poll = Instant::now();
    let body = async {
        loop {
            last_poll = Instant::now();
            tokio::task::yield_now().await;
        }
    };
    assert_eq!(kind(guard.run(body).await), ErrorKind::Lost);
    assert!(last_poll < rival.await.unwrap().unwrap());
}

#[tokio::test]
async fn a_grant_delayed_past_its_lease_is_not_used() {
    let (server, proxy) = proxied();
    let client = unprefixed(proxy.url()).io_timeout(ms(10_000)).build().unwrap();
    proxy.set_trap("NX", Trap::DelayReply(ms(900)));
    let guard = client.lock("k").ttl(ms(600)).renew(false).wait_forever().acquire().await.unwrap();
    assert_eq!(server.get("k").as_deref(), Some(guard.token()));
}

#[tokio::test]
async fn no_body_starts_after_an_extension_that_took_most_of_the_lease() {
    let (server, proxy) = proxied();
    let client = unprefixed(proxy.url()).io_timeout(ms(10_000)).build().unwrap();
    proxy.set_trap("renew", Trap::DelayReply(ms(2200)));
    let lock = client.lock("k").ttl(ms(3000)).renew(false).min_hold(ms(1)).wait(Duration::ZERO);
    assert_eq!(kind(lock.run(async {}).await), ErrorKind::Unavailable);
    assert!(proxy.is_trap_sprung());
    eventually!("nothing is left", server.keys().is_empty());
}

#[tokio::test]
async fn a_failed_release_is_retried_and_the_result_stands() {
    let (server, proxy) = proxied();
    let client = proxy.client();
    let body = async {
        proxy.set_refusing(true);
        7
    };
    assert_eq!(client.lock("k").run(body).await.unwrap(), 7);
    assert_eq!(server.keys(), ["k"]);
    proxy.set_refusing(false);
    client.shutdown().await;
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn roles_swap_under_a_holder_with_sockets_open() {
    let (old, proxy) = proxied();
    let new = old.replica();
    let guard = proxy.client().lock("k").ttl(ms(3000)).acquire().await.unwrap();
    eventually!("the watchdog has a connection", new.calls("pexpireat") + new.calls("pexpire") > 0);
    new.run(&["REPLICAOF", "NO", "ONE"]);
    proxy.set_target(new.port);
    old.run(&["REPLICAOF", "127.0.0.1", &new.port.to_string()]);
    new.run(&["SCRIPT", "FLUSH"]);
    let renewals = new.calls("mget");
    let body =
        async { eventually!("it has outlived its ttl there", new.calls("mget") > renewals + 3) };
    guard.run(body).await.unwrap();
    assert_eq!(new.keys(), [""; 0]);
}

#[tokio::test]
async fn each_cause_has_its_kind_and_none_shows_the_password() {
    let mut server = Server::with("requirepass r1ght/p@ss");
    let url = |login| format!("redis://{login}127.0.0.1:{}/2", server.port);
    let [client, wrong, none] =
        [":r1ght/p@ss@", ":wr0ng@", ""].map(|login| Client::open(&url(login)).unwrap());
    let old = Server::with("rename-command HELLO \"\"\nrequirepass r1ght");
    let too_old = unprefixed(old.url()).credentials("default", "wr0ng").build().unwrap();
    let no_database = Client::open(&url(":r1ght/p@ss@").replace("/2", "/99")).unwrap();

    let held = client.lock("the-key").ttl(ms(1500)).acquire().await.unwrap();
    let mut errors = vec![(
        client.lock("the-key").wait(Duration::ZERO).acquire().await.unwrap_err(),
        ErrorKind::Busy,
        "held by",
    )];
    for (client, cause) in [
        (&wrong, "password"),
        (&none, "needs a password"),
        (&too_old, "password"),
        (&no_database, "database"),
    ] {
        errors.push((
            soon(client.lock("the-key").wait_forever().acquire()).await.unwrap_err(),
            ErrorKind::Config,
            cause,
        ));
    }
    server.kill();
    errors.push((held.run(pending::<()>()).await.unwrap_err(), ErrorKind::Lost, "renewal"));
    errors.push((
        client.lock("the-key").wait(ms(300)).acquire().await.unwrap_err(),
        ErrorKind::Unavailable,
        "connect",
    ));
    for (error, expected, cause) in errors {
        let text =
            format!("{error} {error:?} {client:?} {:?}", Client::builder("redis://:wr0ng@h"));
        assert!(
            error.kind() == expected && text.contains("the-key") && text.contains(cause),
            "{text}"
        );
        assert!(!text.contains("r1ght") && !text.contains("wr0ng"), "{text}");
    }
}

#[tokio::test]
async fn a_renewal_does_not_shorten_min_hold() {
    let (server, proxy) = proxied();
    proxy.set_trap("60000", Trap::DelayReply(ms(900)));
    let client = unprefixed(proxy.url()).io_timeout(ms(10_000)).build().unwrap();
    let _guard = client.lock("k").ttl(ms(1800)).min_hold(ms(60_000)).acquire().await.unwrap();
    eventually!("it is renewed", server.calls("pttl") > 1);
    assert!(server.query::<u64>(&["PTTL", "k"]) > 30_000);
}

#[tokio::test]
async fn segments_report_silence_as_unavailable_within_one_timeout() {
    let (server, proxy) = proxied();
    let client = proxy.client();
    // Twice, since calls start from each segment in turn.
    for key in ["first", "second"] {
        client.ping().await.unwrap();
        server.run(&["SET", &format!("{key}:0"), "rival"]);
        proxy.set_trap(&format!("{key}:1"), Trap::DelayRequest(ms(5000)));
        assert_eq!(
            kind(client.lock(key).segments(0..2).wait(ms(400)).acquire().await),
            ErrorKind::Unavailable
        );
        proxy.cut();
    }
    proxy.set_silent(true);
    assert_eq!(
        kind(soon(client.lock("k").segments(0..99).wait(Duration::ZERO).acquire()).await),
        ErrorKind::Unavailable
    );
}

#[tokio::test]
async fn a_late_renewal_does_not_stretch_min_hold() {
    for protocol in [Protocol::Native, Protocol::Redisson] {
        let (server, proxy) = proxied();
        let client =
            unprefixed(proxy.url()).protocol(protocol).io_timeout(ms(10_000)).build().unwrap();
        let guard = client.lock("k").ttl(ms(6000)).min_hold(ms(4000)).acquire().await.unwrap();
        proxy.set_trap("6000\r", Trap::DelayRequest(ms(300)));
        eventually!("a renewal is held up", proxy.is_trap_sprung());
        guard.release().await.unwrap();
        let time_left = || server.query::<i64>(&["PTTL", "k"]);
        eventually!("the key goes", {
            assert!(time_left() <= 4000);
            time_left() < 0
        });
    }
}

#[tokio::test]
async fn a_release_of_several_keys_keeps_a_loss_beside_a_failure() {
    let server = Server::with("user locks on nopass ~* +@all");
    let client = unprefixed(server.url()).credentials("locks", "any").build().unwrap();
    let body = async {
        server.run(&["DEL", "gone"]);
        server.run(&["ACL", "SETUSER", "locks", "resetkeys", "~gone"]);
    };
    let error = client.lock_all(["barred", "gone"]).read().run(body).await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Lost, Some("gone")));
}

#[tokio::test]
async fn shutdown_waits_for_the_release_that_follows_a_late_request() {
    let (server, proxy) = proxied();
    let client = proxy.client();
    proxy.set_trap("NX", Trap::DelayRequest(ms(500)));
    tokio::select! {
        _ = client.lock("k").acquire() => panic!("the trap did not hold it up"),
        () = async { eventually!("the request is on its way", proxy.is_trap_sprung()) } => {}
    }
    client.shutdown().await;
    assert_eq!((server.calls("set"), server.keys().len()), (1, 0));
}

/// The first key comes free just before the `wait` ends, and the second is never answered for.
#[tokio::test]
async fn busy_does_not_blame_a_later_key_on_an_earlier_holder() {
    let (server, proxy) = proxied();
    let client = unprefixed(proxy.url()).io_timeout(ms(10_000)).build().unwrap();
    let _expiring =
        server.client().lock("first").ttl(ms(3000)).renew(false).acquire().await.unwrap();
    proxy.set_trap("the-second", Trap::DelayRequest(ms(5000)));
    let error =
        client.lock_all(["first", "the-second"]).wait(ms(4000)).acquire().await.unwrap_err();
    assert!(proxy.is_trap_sprung());
    assert_eq!((error.kind(), error.key()), (ErrorKind::Busy, Some("first")), "{error}");
    assert!(error.to_string().contains("others for most of the wait"), "{error}");
}
