//! A request that keeps a key for far longer than its `ttl`, and whose reply is lost.

use std::time::Duration;

use lockattr::{Client, ErrorKind};
use lockattr_tests::{
    Deployment, Proxy, Server, Topology, Trap, eventually, kind, ms, proxied, soon, unprefixed,
};

const HOUR: Duration = Duration::from_secs(3600);
const TTL: Duration = ms(1500);

/// Replies are lost from when the server has run the extension until well after `ttl`.
async fn is_released_after_the_outage(call: impl AsyncFn(&Client, &dyn Fn(&str)) -> ErrorKind) {
    for topology in [Topology::Single, Topology::Redisson, Topology::Quorum, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let (proxies, urls): (Vec<_>, Vec<_>) =
            deployment.urls().iter().map(|url| Proxy::before(url)).unzip();
        let (client, rival) =
            (topology.builder(&urls).prefix("").build().unwrap(), deployment.client(""));
        // The first calls load the scripts, so that the extension is one request.
        client.lock("warm").min_hold(ms(1)).run(async {}).await.unwrap();
        let time_left = async || rival.inspect("k").await.unwrap()?.time_left();

        let arm = |text: &str| proxies.iter().for_each(|proxy| proxy.set_trap(text, Trap::Outage));
        assert_eq!(call(&client, &arm).await, ErrorKind::Unavailable, "{topology:?}");
        assert!(time_left().await > Some(HOUR / 2), "{topology:?}");
        tokio::time::sleep(TTL * 2).await;
        proxies.iter().for_each(|proxy| proxy.set_refusing(false));
        let is_stored = |key: &String| key == "k";
        eventually!("the key is released", !deployment.keys().iter().any(is_stored));
        assert_eq!(time_left().await, None);
    }
}

#[tokio::test]
async fn a_failed_detach_is_released_after_an_outage() {
    is_released_after_the_outage(async |client, arm| {
        let guard = client.lock("k").ttl(TTL).acquire().await.unwrap();
        // An hour in ms, with the margin for drift.
        arm("3672004");
        kind(guard.detach(HOUR).await)
    })
    .await;
}

#[tokio::test]
async fn a_min_hold_that_never_started_is_released_after_an_outage() {
    is_released_after_the_outage(async |client, arm| {
        arm("3600000");
        kind(client.lock("k").ttl(TTL).min_hold(HOUR).run(async { panic!("the body ran") }).await)
    })
    .await;
}

/// The server has kept the key for the hour, but the caller leaves before it has the handle.
#[tokio::test]
async fn a_cancelled_detach_keeps_the_key_for_its_min_hold_and_no_longer() {
    let (server, proxy) = proxied();
    let client = unprefixed(proxy.url()).io_timeout(HOUR).build().unwrap();
    let rival = server.client();
    let holder = async || rival.inspect("k").await.unwrap()?.holders().first().cloned();
    client.lock("warm").min_hold(HOUR).run(async {}).await.unwrap();
    let guard = client.lock("k").min_hold(HOUR / 4).acquire().await.unwrap();
    proxy.set_trap("\r\nrelease\r\n", Trap::DelayReply(ms(5000)));
    let is_kept = async {
        eventually!("the server keeps it", holder().await.is_some_and(|holder| holder.has_ended()));
    };
    tokio::select! {
        biased;
        () = is_kept => assert!(proxy.is_trap_sprung()),
        outcome = guard.detach(HOUR) => panic!("the reply was not held up: {outcome:?}"),
    }
    let time_left = async || holder().await?.time_left();
    eventually!("the hour is given up", time_left().await < Some(HOUR / 2));
    assert!(time_left().await > Some(HOUR / 8), "`min_hold` was cut short");
}

/// The next turn gives up on a release after its own `ttl`, and would leave the key for the hour.
#[tokio::test]
async fn a_batched_turn_does_not_pass_on_its_extension() {
    let server = Server::start();
    let client = server.client();
    // A run is short, so a busy machine may end one before its second turn.
    for round in 0..10 {
        let key = format!("k{round}");
        let turn = || client.lock(&key).batched().wait_forever().acquire();
        let first = turn().await.unwrap();
        let ending = async {
            first.extend(HOUR).await.unwrap();
            first.release().await.unwrap();
        };
        let _next = soon(async { tokio::join!(biased; turn(), ending) }).await.0.unwrap();
        let left = client.inspect(&key).await.unwrap().unwrap().time_left().unwrap();
        assert!(left < HOUR / 2, "the next turn has {left:?}");
    }
}

/// A majority confirms the release, so nothing else would clear the server that missed it.
#[tokio::test]
async fn an_extended_key_is_released_on_a_quorums_server_that_was_away() {
    let (servers, proxies): (Vec<_>, Vec<_>) = (0..3).map(|_| proxied()).unzip();
    let client = Client::quorum_builder(proxies.iter().map(Proxy::url)).prefix("").build().unwrap();
    let guard = soon(client.lock("k").ttl(TTL).wait_forever().acquire()).await.unwrap();
    let has_the_hour = |server: &Server| server.query::<i64>(&["PTTL", "k"]) > 1_800_000;
    eventually!("every server has extended it", {
        guard.extend(HOUR).await.unwrap();
        servers.iter().all(has_the_hour)
    });
    proxies[0].set_refusing(true);
    proxies[0].cut();
    guard.release().await.unwrap();
    tokio::time::sleep(TTL * 2).await;
    assert!(has_the_hour(&servers[0]));
    proxies[0].set_refusing(false);
    eventually!("the key is released", !has_the_hour(&servers[0]));
}
