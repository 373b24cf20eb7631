//! What is stored in Redis. Other releases and other libraries depend on it.

use std::time::Duration;

use lockattr::{ErrorKind, Protocol};
use lockattr_tests::{Server, eventually, has_waiters, kind, ms, unprefixed};

#[tokio::test]
async fn an_uncontended_lock_is_its_token_and_a_contended_one_a_sorted_set() {
    let server = Server::start();
    let client = unprefixed(server.url()).prefix("app:").build().unwrap();
    let guard = client.lock("k").ttl(ms(60_000)).acquire().await.unwrap();
    assert_eq!(server.get("app:k").as_deref(), Some(guard.token()));
    assert!((30_000..=60_000).contains(&server.query::<i64>(&["PTTL", "app:k"])));
    let waiter = tokio::spawn(client.lock("k").wait_forever().acquire());
    has_waiters(&client, "k", 1).await;
    assert_eq!(server.query::<Vec<String>>(&["ZRANGE", "app:k", "0", "0"]), [guard.token()]);
    assert!((30_000..=60_002).contains(&server.query::<i64>(&["PTTL", "app:k"])));
    assert_eq!(server.query::<Option<String>>(&["SET", "app:k", "other", "NX"]), None);
    assert_eq!(server.keys(), ["app:k"]);
    assert!(
        server
            .query::<Vec<String>>(&["PUBSUB", "CHANNELS"])
            .iter()
            .all(|channel| channel.starts_with("app:"))
    );
    guard.release().await.unwrap();
    let next = waiter.await.unwrap().unwrap();
    next.release().await.unwrap();
    assert_eq!(server.keys(), [""; 0]);
}

/// Written out, as a process of this release would leave it for a later one.
#[tokio::test]
async fn a_record_of_format_2_is_served() {
    let server = Server::start();
    let client = server.client();
    let (holder, waiter) = ("lockattr2:aa:1,5:7:h:f", "lockattr2:bb:2,6,first:8:h:");
    for (score, member) in [
        ("999999999999900", holder),
        ("1000000000000001", &format!("{holder} limit")),
        ("2000000000000000", &format!("{holder} since")),
        ("3000000000000700", &format!("{waiter} 9000 3 4 700 1 999999999000000")),
        ("4000000000000700", "lockattr2:bb arrival"),
        ("5999999999150000", "lockattr2:bb deadline"),
    ] {
        server.run(&["ZADD", "k", score, member]);
    }
    let info = client.inspect("k").await.unwrap().unwrap();
    assert_eq!(format!("{:#}", info.holders()[0]), "f in process 7 on h");
    assert_eq!((info.waiters(), info.queue()[0].label()), (4, Some("first")));
    assert!(client.force_release("k").await.unwrap());
    // The key now waits for that ticket.
    assert_eq!(kind(client.lock("k").wait(ms(200)).acquire().await), ErrorKind::Busy);
    assert!(client.inspect("k").await.unwrap().unwrap().holders().is_empty());
}

/// A handle for the key `k` and the token `lockattr1:aa:SERIAL,5,job:7:h:f`.
fn handle_of_format_1(limit: u32, serial: u32) -> String {
    let token = format!("lockattr1~3Aaa~3A{serial}~2C5~2Cjob~3A7~3Ah~3Af");
    let text = format!("lockattr1.30000.{limit}.1..k.{token}");
    let step = |sum: u32, byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    format!("{text}.{:08x}", text.bytes().fold(0x811c_9dc5, step))
}

#[tokio::test]
async fn a_lock_of_format_1_keeps_others_out_and_its_handle_is_resumed_once() {
    let (server, kept) = (Server::start(), "lockattr1:aa:01,5,job:7:h:f");
    let client = server.client();
    let with_a_waiter = format!(
        "lockattr1 0 28 9999999999999 {kept} 9999999999999 1+1000,job,f | @bb 9999999999999 5 1 2 .   \n\
         lockattr1:bb:2:8:h: 99999 1\n"
    );
    for value in [kept, &with_a_waiter] {
        server.run(&["SET", "k", value, "PX", "600000"]);
        assert_eq!(kind(client.lock("k").wait(ms(200)).acquire().await), ErrorKind::Busy);
        assert_eq!(kind(client.resume(&handle_of_format_1(1, 2)).await), ErrorKind::Lost);
        assert_eq!(
            (server.get("k").unwrap(), client.list().await.unwrap().len()),
            (value.into(), 1)
        );
        let guard = client.resume(&handle_of_format_1(1, 1)).await.unwrap();
        assert_eq!(client.inspect("k").await.unwrap().unwrap().holders()[0].label(), Some("job"));
        assert_eq!(kind(client.resume(&handle_of_format_1(1, 1)).await), ErrorKind::Lost);
        guard.release().await.unwrap();

        server.run(&["SET", "k", value, "PX", "600000"]);
        assert!(client.force_release("k").await.unwrap() && server.keys().is_empty());
    }
}

#[tokio::test]
async fn a_permit_of_format_1_is_resumed_once_no_other_holder_is_running() {
    let server = Server::start();
    let client = server.client();
    let store_beside = |serial| {
        let holders =
            ["01", serial].map(|it| format!("lockattr1:aa:{it},5,job:7:h:f 9999999999999 2"));
        let record = format!("lockattr1 0 0 9999999999999 {} | .  \n", holders.join(" "));
        server.run(&["SET", "k", &record, "PX", "600000"]);
    };
    store_beside("2");
    assert_eq!(kind(client.resume(&handle_of_format_1(2, 1)).await), ErrorKind::Unavailable);
    assert!(server.get("k").unwrap().starts_with("lockattr1 "));
    store_beside("02");
    let _first = client.resume(&handle_of_format_1(2, 1)).await.unwrap();
    assert_eq!(kind(client.lock("k").permits(2).wait(ms(0)).acquire().await), ErrorKind::Busy);
    client.resume(&handle_of_format_1(2, 2)).await.unwrap().release().await.unwrap();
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
            (&["ZADD", "k", "1", "private", "2", "too"], "looks like data"),
            (&["SET", "k", "private", "PX", "600000"], "another library"),
            (&["SET", "k", "lockattr3:private", "PX", "600000"], "another library"),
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

/// A call that leaves ends its line, on another thread, and must still know what the line has heard.
#[tokio::test]
async fn every_call_that_gives_up_names_its_holder() {
    let server = Server::start();
    let client = unprefixed(server.url()).build().unwrap();
    let keys: Vec<_> = (0..100).map(|index| format!("k{index}")).collect();
    keys.iter().for_each(|key| server.run(&["SET", key, "rival", "PX", "600000"]));
    // The calls give up at different times, so that each has to wake the background thread.
    let call = |(index, key): (u64, &String)| {
        client.lock(key).wait(ms(2000 + 10 * index)).retry(ms(60_000)).acquire()
    };
    let outcomes = futures_util::future::join_all((0..).zip(&keys).map(call)).await;
    let errors = outcomes.into_iter().map(Result::unwrap_err);
    assert_eq!(errors.filter(|error| error.holder().is_none()).count(), 0);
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
async fn a_board_of_format_1_is_read() {
    let server = Server::start();
    let client = server.client();
    server.run(&["SET", "y", "lockattr1:aa:1,+5000,old:7:h:f", "PX", "600000"]);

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
    let rights = "on >p ~app:* resetchannels +eval +evalsha +set +get +mget +del +zadd +zrem +zrange +zscore +zcount +pexpire +pttl +time";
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
    server.run(&["ZADD", "k", "1", expired.token()]);
    assert_eq!(kind(expired.fence().await), ErrorKind::Lost);
    other.fence().await.unwrap();
}
