//! What is stored in Redis. Other releases and other libraries depend on it.

use std::time::Duration;

use lockattr::{ErrorKind, Protocol};
use lockattr_tests::{Server, eventually, has_waiters, kind, ms, unprefixed};

#[tokio::test]
async fn an_uncontended_lock_is_its_token_and_a_contended_one_still_a_string() {
    let server = Server::start();
    let client = unprefixed(server.url()).prefix("app:").build().unwrap();
    let guard = client.lock("k").ttl(ms(60_000)).acquire().await.unwrap();
    assert_eq!(server.get("app:k").as_deref(), Some(guard.token()));
    assert!((30_000..=60_000).contains(&server.query::<i64>(&["PTTL", "app:k"])));
    let waiter = tokio::spawn(client.lock("k").wait_forever().acquire());
    has_waiters(&client, "k", 1).await;
    assert!(server.get("app:k").unwrap().starts_with("lockattr1 0 "));
    assert_eq!(server.keys(), ["app:k"]);
    assert!(
        server
            .query::<Vec<String>>(&["PUBSUB", "CHANNELS"])
            .iter()
            .all(|channel| channel.starts_with("app:"))
    );
    guard.release().await.unwrap();
    let next = waiter.await.unwrap().unwrap();
    assert_eq!(server.get("app:k").as_deref(), Some(next.token()));
}

/// Written out, as a process of this release would leave it for a later one.
#[tokio::test]
async fn a_record_of_format_1_is_served() {
    let server = Server::start();
    let client = server.client();
    let record = "lockattr1 25 55 9999999999999 lockattr1:aa:1:7:h:f 9999999999999 1 | @bb 9999999999999 5 1 2 . 7 .  \n\
                  lockattr1:bb:1:8:h: 99 1\nlockattr1:bb:2:8:h: 9999999 3\n";
    server.run(&["SET", "k", record, "PX", "600000"]);
    let info = client.inspect("k").await.unwrap().unwrap();
    assert_eq!((info.waiters(), info.holders()[0].to_string()), (1, "f in process 7 on h".into()));
    assert!(client.force_release("k").await.unwrap());
    let info = client.inspect("k").await.unwrap().unwrap();
    let next = &info.holders()[0];
    assert_eq!(
        (info.waiters(), next.token(), next.permits()),
        (0, Some("lockattr1:bb:2:8:h:"), Some(3))
    );
}

#[tokio::test]
async fn data_and_other_locks_are_busy_and_never_changed() {
    let server = Server::start();
    for protocol in [Protocol::Native, Protocol::Redisson] {
        let client = unprefixed(server.url()).protocol(protocol).build().unwrap();
        for (command, cause) in [
            (&["SET", "k", "private"][..], "looks like data"),
            (&["SET", "k", ""], "looks like data"),
            (&["HSET", "k", "private", "1"], "looks like data"),
            (&["RPUSH", "k", "private"], "looks like data"),
            (&["SET", "k", "private", "PX", "600000"], "another library"),
            (&["SET", "k", "lockattr2:private", "PX", "600000"], "another library"),
        ] {
            server.run(command);
            let before: Vec<u8> = server.query(&["DUMP", "k"]);
            for wait in [Duration::ZERO, ms(300)] {
                let error = client.lock("k").wait(wait).acquire().await.unwrap_err();
                let text = format!("{error:?} {:?}", client.inspect("k").await.unwrap().unwrap());
                assert!(
                    error.kind() == ErrorKind::Busy
                        && text.contains(cause)
                        && !text.contains("private"),
                    "{text}"
                );
            }
            assert_eq!(kind(client.force_release("k").await), ErrorKind::InvalidInput);
            assert!(client.list().await.unwrap().is_empty());
            assert_eq!(server.query::<Vec<u8>>(&["DUMP", "k"]), before);
            server.run(&["DEL", "k"]);
        }
    }
}

#[tokio::test]
async fn a_key_that_is_overwritten_is_lost_and_left_alone() {
    let server = Server::start();
    let body = async {
        server.run(&["DEL", "k"]);
        server.run(&["RPUSH", "k", "data"]);
        std::future::pending::<()>().await;
    };
    assert_eq!(kind(server.client().lock("k").ttl(ms(900)).run(body).await), ErrorKind::Lost);
    assert_eq!(server.query::<i64>(&["PTTL", "k"]), -1);
}

#[tokio::test]
async fn a_remark_and_a_board_of_format_1_are_read() {
    let server = Server::start();
    let client = server.client();
    let record = "lockattr1 0 0 9999999999999 lockattr1:aa:1,+5000,old:7:h:f 9999999999999 1+1000,a%20b,g | .\n";
    server.run(&["SET", "y", record, "PX", "600000"]);
    let holder = client.inspect("y").await.unwrap().unwrap().holders()[0].clone();
    assert_eq!((holder.label(), holder.function()), (Some("a b"), Some("g")));
    assert!(holder.held_for() > Some(Duration::from_secs(50 * 365 * 86_400)));

    // Its process waits for `x`. A board that no longer changes proves nothing.
    let post = |version: u32| {
        let board =
            format!("lockattr-waits1 {version}\nlockattr1:aa:2,5:7:h:g {} 1 y=1 x", u64::MAX);
        server.run(&["SET", "lockattr:waits:aa", &board, "PX", "600000"]);
    };
    let nested = |wait| client.lock("x").run(client.lock("y").wait(wait).run(async {}));
    post(1);
    assert_eq!(nested(ms(2500)).await.unwrap().unwrap_err().cycle(), None);
    let (call, mut versions) = (tokio::spawn(nested(ms(600_000))), 2..);
    eventually!("the wait is ended", {
        post(versions.next().unwrap());
        call.is_finished()
    });
    assert_eq!(call.await.unwrap().unwrap().unwrap_err().cycle().unwrap(), ["y", "x"]);
}

#[tokio::test]
async fn only_a_long_wait_that_holds_something_is_posted() {
    let server = Server::start();
    let rights = "on >p ~app:* resetchannels +eval +evalsha +set +get +mget +del +getrange +setrange +append +pexpire +pttl +time";
    server
        .run(&["ACL", "SETUSER", "locks"].into_iter().chain(rights.split(' ')).collect::<Vec<_>>());
    let client = unprefixed(server.url()).credentials("locks", "p").prefix("app:").build().unwrap();
    let _held = client.lock("y").acquire().await.unwrap();
    let boards = || server.query::<Vec<String>>(&["KEYS", "app:lockattr:waits:*"]);
    let alone = tokio::spawn(client.lock("y").wait(ms(900)).run(async {}));
    eventually!("it gives up", {
        assert!(boards().is_empty());
        alone.is_finished()
    });
    let nested = tokio::spawn(client.lock("x").run(client.lock("y").wait_forever().run(async {})));
    eventually!("it is posted", boards().len() == 1);
    assert!((1..=2000).contains(&server.query::<i64>(&["PTTL", &boards()[0]])));
    nested.abort();
    eventually!("the board is gone", boards().is_empty());
}

#[tokio::test]
async fn what_is_known_already_costs_no_request() {
    let server = Server::start();
    let client = server.client();
    let guard = client.lock_all(["k:0", "k:1"]).ttl(ms(600_000)).acquire().await.unwrap();
    let attempt = || client.lock("k").segments(0..2).wait(ms(0)).acquire();
    let (fence, _) = (guard.fence().await.unwrap(), attempt().await);
    let before = server.scripts_run();
    assert_eq!((guard.fence().await.unwrap(), server.scripts_run()), (fence, before));
    // One script names each segment's holder. Both have been tried, so no survey follows.
    assert!(attempt().await.is_err());
    assert_eq!(server.scripts_run(), before + 2);
}

#[tokio::test]
async fn a_proof_of_several_keys_is_one_request() {
    let server = Server::start();
    let lock = server.client().lock_all(["a", "b"]).ttl(ms(600_000));
    // The first round loads the script.
    for expected in [None, Some(1)] {
        let (guard, before) = (lock.clone().acquire().await.unwrap(), server.scripts_run());
        guard.proof().await.unwrap();
        assert!(expected.is_none_or(|scripts| server.scripts_run() == before + scripts));
        guard.release().await.unwrap();
    }
    for gone in ["a", "b"] {
        let guard = lock.clone().acquire().await.unwrap();
        server.run(&["DEL", gone]);
        assert_eq!(guard.proof().await.unwrap_err().kind(), lockattr::ErrorKind::Lost);
    }
}

#[tokio::test]
async fn a_reader_that_has_expired_but_is_still_in_the_record_gets_no_fence() {
    let server = Server::start();
    let lock = server.client().lock("k").read().ttl(ms(600_000));
    let (expired, other) = (lock.clone().acquire().await.unwrap(), lock.acquire().await.unwrap());
    // Its expiry follows its token, and without its first digit lies in the past.
    let token = format!("{} ", expired.token());
    let expiry = server.get("k").unwrap().find(&token).unwrap() + token.len();
    server.run(&["SETRANGE", "k", &expiry.to_string(), "0"]);
    assert_eq!(kind(expired.fence().await), ErrorKind::Lost);
    other.fence().await.unwrap();
}
