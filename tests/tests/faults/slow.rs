//! Every reply takes longer than the client's timeouts, but well within a lease's time.

use std::time::Duration;

use lockattr::{Client, ClientBuilder, ErrorKind, Guard, Protocol};
use lockattr_tests::{
    Cluster, Postgres, Proxy, Sentinels, Server, Trap, kind, ms, proxied, soon, unprefixed,
};

const TIMEOUT: Duration = ms(250);
const ROUND_TRIP: Duration = ms(400);
const TTL: Duration = ms(9000);

async fn hold(builder: ClientBuilder) -> (Client, Guard) {
    let client = builder.io_timeout(TIMEOUT).connect_timeout(TIMEOUT).build().unwrap();
    let guard = soon(client.lock("k").ttl(TTL).wait_forever().acquire()).await.unwrap();
    (client, guard)
}

async fn is_kept_for(guard: &Guard, span: Duration) {
    let lost = tokio::time::timeout(span, guard.lost()).await;
    assert!(lost.is_err(), "{lost:?}");
}

/// The lease is renewed on a slow connection, and then on one that is opened over the slow link.
async fn outlives_a_slow_link(builder: ClientBuilder, proxies: &[Proxy]) {
    let (client, guard) = hold(builder).await;
    proxies.iter().for_each(|proxy| proxy.set_delay(ROUND_TRIP / 2));
    // Other requests fail as before, and must not take the renewals with them.
    let _waiter = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    assert_eq!(kind(client.inspect("k").await), ErrorKind::Unavailable);
    is_kept_for(&guard, TTL / 2).await;
    proxies.iter().for_each(Proxy::strand);
    is_kept_for(&guard, TTL * 7 / 6).await;
}

/// Makes `server` give out the address of a proxy as its own.
fn behind_a_proxy(server: &Server, setting: &str) -> Proxy {
    let proxy = Proxy::to(server.port);
    server.run(&["CONFIG", "SET", setting, &proxy.port.to_string()]);
    proxy
}

#[tokio::test(flavor = "multi_thread")]
async fn on_one_server() {
    let on = async |protocol, query| {
        let (_server, proxy) = proxied();
        let builder = unprefixed(proxy.url() + query).protocol(protocol);
        outlives_a_slow_link(builder, &[proxy]).await;
    };
    tokio::join!(
        on(Protocol::Native, "/1"),
        on(Protocol::Native, "?protocol=resp2"),
        on(Protocol::Redisson, "")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_quorum() {
    let (_servers, proxies): (Vec<_>, Vec<_>) = (0..3).map(|_| proxied()).unzip();
    outlives_a_slow_link(
        Client::quorum_builder(proxies.iter().map(Proxy::url)).prefix(""),
        &proxies,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_cluster() {
    let cluster = Cluster::start(false);
    let proxies: Vec<_> =
        cluster.nodes.iter().map(|node| behind_a_proxy(node, "cluster-announce-port")).collect();
    let is_announced = |node: &Server| {
        let nodes: String = node.query(&["CLUSTER", "NODES"]);
        proxies.iter().all(|proxy| nodes.contains(&format!(":{}@", proxy.port)))
    };
    lockattr_tests::until("all know the proxies", || cluster.nodes.iter().all(is_announced));
    let url = proxies[0].url().replace("redis:", "redis+cluster:");
    outlives_a_slow_link(unprefixed(url), &proxies).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn under_sentinel() {
    let sentinels = Sentinels::start(1);
    let primary = Proxy::to(sentinels.servers[sentinels.primary()].port);
    let (sentinel, port) = (&sentinels.sentinels[0], primary.port.to_string());
    sentinel.run(&["SENTINEL", "MONITOR", "far", "127.0.0.1", &port, "3"]);
    let sentinel = Proxy::to(sentinel.port);
    let url = sentinel.url().replace("redis:", "redis+sentinel:") + "/far";
    outlives_a_slow_link(unprefixed(url), &[primary, sentinel]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port);
    // Logging in takes many round trips, and each needs its share of the lease.
    let builder = unprefixed(Postgres::url_at(proxy.port));
    let client = builder.io_timeout(TIMEOUT).connect_timeout(TIMEOUT * 4).build().unwrap();
    let guard = soon(client.lock("k").ttl(TTL * 2).wait_forever().acquire()).await.unwrap();
    proxy.set_delay(ROUND_TRIP / 2);
    let _waiter = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    is_kept_for(&guard, TTL).await;
    proxy.strand();
    is_kept_for(&guard, TTL * 13 / 6).await;
}

/// The renewals fall due at different times, and each finds its connection silent.
#[tokio::test(flavor = "multi_thread")]
async fn leases_outlive_a_long_silence_and_keep_few_connections_open() {
    let on = async |url: String, proxy: Proxy| {
        let (client, first) = hold(unprefixed(url)).await;
        let mut guards = vec![first];
        for key in 0..30 {
            let lock = client.lock(key.to_string()).ttl(TTL + ms(300 * key));
            guards.push(soon(lock.wait_forever().acquire()).await.unwrap());
        }
        proxy.set_silent(true);
        let left = lockattr::__tool::time_left(&guards[0]).unwrap();
        is_kept_for(&guards[0], left.saturating_sub(TTL / 4)).await;
        assert!(proxy.open_connections() <= 12, "{}", proxy.open_connections());
        proxy.set_silent(false);
        is_kept_for(&guards[0], TTL * 2 / 3).await;
        assert!(guards.iter().all(|guard| guard.is_held()));
    };
    let ((_redis, proxy), postgres) = (proxied(), Postgres::start());
    let other = Proxy::to(postgres.port);
    tokio::join!(on(proxy.url(), proxy), on(Postgres::url_at(other.port), other));
}

#[tokio::test]
async fn a_wave_that_met_a_held_key_is_busy_even_with_no_time_to_ask_again() {
    let (server, proxy) = proxied();
    let _held = server.client().lock("c").acquire().await.unwrap();
    let client = unprefixed(proxy.url()).io_timeout(ms(5000)).build().unwrap();
    client.ping().await.unwrap();
    proxy.set_delay(ms(200));
    // The first key takes one round trip, and the wave's refusal two. The wait ends in the fourth.
    let error = client.lock_all(["a", "b", "c"]).wait(ms(1500)).acquire().await.unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Busy, Some("c")), "{error}");
}

#[tokio::test]
async fn a_slow_resume_gives_a_lease_with_time_left() {
    for keys in [&["k"][..], &["j", "k"]] {
        let (_server, proxy) = proxied();
        let client = unprefixed(proxy.url()).io_timeout(ms(5000)).build().unwrap();
        let guard = client.lock_all(keys).ttl(ms(3000)).renew(false).acquire().await.unwrap();
        let handle = guard.detach(ms(60_000)).await.unwrap();
        proxy.set_trap("\r\ntransfer\r\n", Trap::DelayReply(ms(2100)));
        let guard = client.resume(handle).await.unwrap();
        assert!(proxy.is_trap_sprung() && lockattr::__tool::time_left(&guard) > Some(ms(1000)));
    }
}

#[tokio::test]
async fn a_nested_call_that_spent_its_wait_behind_another_does_not_blame_the_server() {
    let (_server, proxy) = proxied();
    let client = unprefixed(proxy.url()).io_timeout(ms(5000)).build().unwrap();
    let outer = client.lock("a").run(async {
        proxy.set_delay(ms(300));
        let first = client.lock("a").run(async { tokio::time::sleep(ms(900)).await });
        let second = client.lock_all(["a", "b"]).wait(ms(1000)).run(async {});
        tokio::join!(biased; first, second).1.unwrap_err()
    });
    let error = outer.await.unwrap();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Busy, Some("a")), "{error}");
}
