use std::time::Duration;

use lockattr::{Client, ErrorKind};
use lockattr_tests::{Server, eventually, has_waiters, in_full, kind, ms, soon};

#[tokio::test]
async fn flushed_scripts_are_sent_again() {
    let server = Server::start();
    let client = server.client();
    for _ in 0..2 {
        let body = async {
            let renewals = server.calls("pexpire");
            server.run(&["SCRIPT", "FLUSH"]);
            eventually!("it is renewed", server.calls("pexpire") > renewals);
            server.run(&["SCRIPT", "FLUSH"]);
        };
        client.lock("k").ttl(ms(1500)).run(body).await.unwrap();
        assert_eq!(server.keys(), [""; 0]);
    }
}

#[tokio::test]
async fn a_full_server_lets_holders_renew_hand_over_and_release() {
    let server = Server::start();
    let client = server.client();
    let plain = client.lock("plain").ttl(ms(1500)).acquire().await.unwrap();
    let shared = client.lock("k").read().ttl(ms(1500)).acquire().await.unwrap();
    let waiter = tokio::spawn(
        client
            .lock("k")
            .ttl(ms(1500))
            .wait_forever()
            .run(async { tokio::time::sleep(ms(1700)).await }),
    );
    has_waiters(&client, "k", 1).await;
    server.run(&["CONFIG", "SET", "maxmemory", "1"]);
    let error = client.lock("new").wait(ms(1700)).acquire().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && in_full(&error).contains("maxmemory"),
        "{error}"
    );
    tokio::try_join!(plain.release(), shared.release()).unwrap();
    soon(waiter).await.unwrap().unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn fences_rise_through_a_restart_and_cost_nothing_unasked() {
    let mut server = Server::start();
    let client = server.client();
    let fence = async |key: &str| {
        let guard = client.lock(key).acquire().await.unwrap();
        let fence = guard.fence().await.unwrap();
        guard.release().await.map(|()| fence).unwrap()
    };
    client.lock("k").run(async {}).await.unwrap();
    assert_eq!((server.keys().len(), server.calls("time")), (0, 0));
    let before = fence("k").await;
    server.restart();
    assert!(fence("k").await > before);
    // As after the clock has stepped back.
    server.run(&["SET", "lockattr:fence", "9000000000000001"]);
    assert_eq!(
        (fence("l").await, fence("m").await),
        (9_000_000_000_000_002, 9_000_000_000_000_003)
    );
    assert_eq!(server.keys(), ["lockattr:fence"]);
}

/// The line under test is the one in the manual.
#[tokio::test]
async fn the_documented_acl_takes_every_kind_of_lock() {
    let manual = include_str!("../../../docs/deployment.md");
    let line = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    for rules in [line, "ACL SETUSER locks on >secret ~app:* resetchannels +@all -@dangerous"] {
        let server = Server::start();
        server.run(&rules.split(' ').collect::<Vec<_>>());
        let client = |prefix| {
            Client::builder(server.url())
                .credentials("locks", "secret")
                .prefix(prefix)
                .build()
                .unwrap()
        };
        let (a, b) = (client("app:"), client("app:"));
        a.ping().await.unwrap();
        for (held, wanted) in [
            (a.lock("k"), b.lock("k").read()),
            (a.lock("k").read(), b.lock("k").permits(1)),
            (a.lock("k").permits(2).min_hold(ms(50)), b.lock_all(["j", "k"])),
            (a.lock("k:0"), b.lock("k").segments(0..1)),
        ] {
            let guard = held.ttl(ms(1500)).acquire().await.unwrap();
            guard.fence().await.unwrap();
            let key = guard.key().to_owned();
            let both = async {
                tokio::try_join!(
                    guard.run(has_waiters(&a, &key, 1)),
                    wanted.wait_forever().run(async {})
                )
            };
            soon(both).await.unwrap();
        }
        assert_eq!(server.keys(), ["app:lockattr:fence"]);
        assert_eq!(
            kind(soon(client("other:").lock("k").wait_forever().acquire()).await),
            ErrorKind::Config
        );
    }
}

#[tokio::test]
async fn databases_and_sockets_come_from_the_url() {
    let server = Server::with("unixsocket redis.sock");
    let socket = format!("unix://{}/redis.sock?db=3", server.directory().display());
    let _guard = Client::open(&socket).unwrap().lock("k").acquire().await.unwrap();
    let attempt = |database| {
        Client::open(&format!("{}/{database}", server.url()))
            .unwrap()
            .lock("k")
            .wait(Duration::ZERO)
            .run(async {})
    };
    assert_eq!(kind(attempt(3).await), ErrorKind::Busy);
    attempt(0).await.unwrap();
}

#[tokio::test]
async fn fences_in_redissons_format_rise_across_an_empty_restart() {
    let mut server = Server::start();
    let client =
        Client::builder(server.url()).protocol(lockattr::Protocol::Redisson).build().unwrap();
    let draw = async |keys: &[&str]| {
        let guard = client.lock_all(keys.iter().copied()).wait(ms(10_000)).acquire().await.unwrap();
        let fence = guard.fence().await.unwrap();
        guard.release().await.unwrap();
        fence
    };
    let first = draw(&["a", "b"]).await;
    let counter: i64 = server.query(&["GET", "redisson_lock_token:{b}"]);
    assert_eq!(counter, first);
    // Redisson draws its own like this.
    let script = "return redis.call('incr', KEYS[1])";
    let theirs: i64 = server.query(&["EVAL", script, "1", "redisson_lock_token:{b}"]);
    assert_eq!(theirs, first + 1);
    server.restart();
    assert_eq!(server.keys(), [""; 0]);
    assert!(draw(&["b"]).await > theirs);
    // The counter leads when the clock has stepped back.
    server.run(&["SET", "redisson_lock_token:{a}", "8000000000000001"]);
    assert_eq!(draw(&["a", "b"]).await, 8_000_000_000_000_002);
    assert!(draw(&["b"]).await > 8_000_000_000_000_002);
}

#[tokio::test]
async fn a_refused_renewal_is_repeated_after_a_pause() {
    let server = Server::start();
    let guard = server.client().lock("k").ttl(ms(1500)).acquire().await.unwrap();
    server.run(&["ACL", "SETUSER", "default", "-evalsha", "-eval"]);
    soon(guard.lost()).await;
    // Two thirds of `ttl` have room for 14, a twentieth apart.
    let refused: u32 = server.info("total_error_replies").unwrap();
    assert!((1..50).contains(&refused), "{refused}");
}
