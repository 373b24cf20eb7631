use lockattr::{Client, ErrorKind};
use lockattr_tests::{Sentinels, eventually, in_full, kind, ms, soon, unprefixed};

use crate::Contended;

#[tokio::test(flavor = "multi_thread")]
async fn follows_a_failover_with_a_holder_and_a_waiter() {
    for planned in [true, false] {
        let mut set = Sentinels::start(1);
        let lock = Contended::on(&set.url(), "k", 12_000).await;
        if planned {
            set.fail_over();
        } else {
            set.servers[0].kill();
        }
        let new = &set.servers[1];
        eventually!(
            "the lease is renewed on the new primary",
            new.is_primary() && new.calls("mget") > 0
        );
        lock.hand_over().await;
        assert_eq!(new.keys(), [""; 0]);
    }
}

/// The old primary stays writable after its replica is promoted.
#[tokio::test(flavor = "multi_thread")]
async fn an_old_primary_does_not_grant_alone() {
    let set = Sentinels::start(1);
    let client = unprefixed(set.url()).build().unwrap();
    client.ping().await.unwrap();
    set.sentinels[0].run(&["SENTINEL", "FAILOVER", "main"]);
    eventually!("the replica is promoted", set.servers[1].is_primary());
    let guard = soon(client.lock("k").wait_forever().acquire()).await.unwrap();
    assert_eq!(set.servers[1].get("k").as_deref(), Some(guard.token()));
}

#[tokio::test(flavor = "multi_thread")]
async fn waits_for_connected_replicas_unless_told_not_to() {
    let mut set = Sentinels::start(1);
    let client = unprefixed(set.url()).build().unwrap();
    client.ping().await.unwrap();
    set.sentinels[0].freeze();
    set.servers[1].freeze();
    assert_eq!(kind(client.lock("k").wait(ms(800)).acquire().await), ErrorKind::Unavailable);
    let alone = unprefixed(set.url()).replicas(0).build().unwrap();
    alone.lock("l").run(async {}).await.unwrap();
    set.servers[1].kill();
    soon(client.lock("k").wait_forever().run(async {})).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_have_their_own_credentials() {
    let set = Sentinels::start(0);
    set.servers[0].run(&["ACL", "SETUSER", "app", "on", ">data-secret", "~*", "+@all"]);
    let builder = unprefixed(set.url().replace("://", "://app:data-secret@") + "/4");
    let error = Client::open(&set.url().replace("main", "typo")).unwrap().ping().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && in_full(&error).contains("typo"), "{error}");
    for sentinel in &set.sentinels {
        sentinel.run(&["ACL", "SETUSER", "default", "resetpass", ">watch-secret"]);
    }
    assert_eq!(kind(builder.clone().build().unwrap().ping().await), ErrorKind::Config);
    let _guard = builder
        .sentinel_credentials("default", "watch-secret")
        .build()
        .unwrap()
        .lock("k")
        .acquire()
        .await
        .unwrap();
    assert!(set.servers[0].info::<String>("db4").is_some());
}

/// From inside the minority, a partition looks as if the other side had frozen.
#[tokio::test(flavor = "multi_thread")]
async fn a_minority_of_sentinels_cannot_excuse_a_replica() {
    let mut set = Sentinels::start(1);
    let only_the_first = format!("redis+sentinel://127.0.0.1:{}/main", set.sentinels[0].port);
    let early = unprefixed(&only_the_first).build().unwrap();
    early.lock("k").run(async {}).await.unwrap();
    let other_side = [&set.servers[1], &set.sentinels[1], &set.sentinels[2]];
    other_side.iter().for_each(|server| server.freeze());
    let sees = |words: &[&str]| format!("{:?}", set.sentinels[0].query::<redis::Value>(words));
    eventually!(
        "it has lost the replica",
        sees(&["SENTINEL", "REPLICAS", "main"]).contains("s_down")
    );
    let call = async |client: &Client, key| kind(client.lock(key).wait(ms(5000)).acquire().await);
    let late = unprefixed(set.url()).build().unwrap();
    assert_eq!(
        <[_; 2]>::from(tokio::join!(call(&early, "k"), call(&late, "l"))),
        [ErrorKind::Unavailable; 2]
    );
    // The majority is back, and agrees. The first client has to know of sentinels that it was not given.
    other_side[1..].iter().for_each(|server| server.thaw());
    set.servers[1].kill();
    soon(early.lock("k").wait_forever().run(async {})).await.unwrap();
}
