use std::time::Duration;

use futures_util::future::join_all;
use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{PATIENCE, Proxy, Racy, Server, Trap, eventually, kind, ms, soon, unprefixed};

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_or_dead_minority_is_never_waited_for() {
    let mut servers = [(); 5].map(|()| Server::start());
    let hour = Duration::from_secs(3600);
    let builder = Client::quorum_builder(servers.iter().map(Server::url))
        .prefix("")
        .io_timeout(hour)
        .connect_timeout(hour);
    let (a, b) = (builder.clone().build().unwrap(), builder.build().unwrap());
    let held = a.lock("held").ttl(ms(900)).acquire().await.unwrap();
    eventually!("all five have it", servers.iter().all(|server| server.get("held").is_some()));
    servers[0].freeze();
    servers[1].kill();

    let count = Racy::default();
    let work = async |client: &Client| {
        for _ in 0..20 {
            client.lock("k").wait_forever().retry(ms(10)).run(count.increment()).await.unwrap();
        }
    };
    soon(async { tokio::join!(work(&a), work(&b)) }).await;
    assert_eq!(count.get(), 40);
    assert_eq!(kind(b.lock("held").wait(ms(1200)).acquire().await), ErrorKind::Busy);
    assert!(held.is_held());

    servers[2].kill();
    assert_eq!(kind(a.lock("k").wait(ms(300)).acquire().await), ErrorKind::Unavailable);
    soon(held.lost()).await;
    servers[0].kill();
    eventually!(
        "the minority's grant is undone",
        servers[3..].iter().all(|server| server.get("k").is_none())
    );
}

/// Each server in turn is the one that the waiter cannot hear, and that answers the holder last.
#[tokio::test]
async fn a_release_wakes_a_waiter_through_any_majority() {
    let servers = [(); 3].map(|()| Server::start());
    let links = || servers.each_ref().map(|server| Proxy::to(server.port));
    let client = |links: &[Proxy; 3]| Client::quorum(links.iter().map(Proxy::url)).unwrap();
    for unheard in 0..3 {
        let (holder_links, waiter_links) = (links(), links());
        waiter_links[unheard].set_silent(true);
        let (a, b) = (client(&holder_links), client(&waiter_links));
        let guard = a.lock("k").acquire().await.unwrap();
        eventually!("all three have it", servers.iter().all(|it| it.get("lock:k").is_some()));
        holder_links[unheard].set_delay(ms(5));
        guard.extend(ms(60_000)).await.unwrap();

        let waiter = tokio::spawn(b.lock("k").retry(ms(3_600_000)).wait_forever().run(async {}));
        let is_subscribed = |server: &&Server| {
            !server.query::<Vec<String>>(&["PUBSUB", "CHANNELS", "*freed*"]).is_empty()
        };
        eventually!("it has been refused", servers.iter().filter(is_subscribed).count() == 2);
        guard.release().await.unwrap();
        // Its connections are replaced a little after this, which would wake it too.
        tokio::time::timeout(PATIENCE / 2, waiter).await.expect("not woken").unwrap().unwrap();
        drop((a, b, holder_links, waiter_links));
        eventually!("it has left", servers.iter().filter(is_subscribed).count() == 0);
    }
}

#[tokio::test]
async fn a_split_vote_is_busy_and_is_undone() {
    let servers = [(); 3].map(|()| Server::start());
    let client =
        Client::quorum_builder(servers.iter().map(Server::url)).prefix("").build().unwrap();
    let attempt = || client.lock("k").wait(ms(500)).run(async {});
    servers[0].run(&["SET", "k", "rival"]);
    attempt().await.unwrap();
    servers[1].run(&["SET", "k", "rival"]);
    assert_eq!(kind(attempt().await), ErrorKind::Busy);
    eventually!("the lone grant is undone", servers[2].keys().is_empty());
}

#[tokio::test]
async fn backends_refuse_what_they_cannot_do_safely() {
    let servers = [(); 3].map(|()| Server::start());
    let urls = servers.each_ref().map(Server::url);
    let quorum = Client::quorum(&urls).unwrap();
    let redisson = unprefixed(&urls[0]).protocol(Protocol::Redisson).build().unwrap();
    for lock in
        [quorum.lock("k").permits(2), redisson.lock("k").permits(2), redisson.lock("k").read()]
    {
        assert_eq!(kind(lock.acquire().await), ErrorKind::Config);
    }
    assert_eq!(kind(quorum.lock("k").acquire().await.unwrap().fence().await), ErrorKind::Config);
    for builder in [
        Client::quorum_builder(&urls).replicas(1),
        Client::quorum_builder(&urls).protocol(Protocol::Redisson),
        Client::quorum_builder([""; 0]),
        Client::quorum_builder([&urls[0], &urls[1], &format!("{}/1", urls[0])]),
        Client::quorum_builder([&urls[0], "memory://"]),
    ] {
        assert_eq!(kind(builder.build()), ErrorKind::Config);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_attempt_granted_late_by_a_stalled_majority_is_undone() {
    let servers = [(); 3].map(|()| Server::start());
    let client = Client::quorum_builder(servers.iter().map(Server::url))
        .prefix("")
        .io_timeout(ms(300))
        .connect_timeout(ms(300))
        .build()
        .unwrap();
    client.lock("warm").run(async {}).await.unwrap();
    eventually!("all have served it", servers.iter().all(|server| server.calls("del") == 1));
    servers[..2].iter().for_each(Server::freeze);
    assert_eq!(kind(client.lock("k").wait(ms(1500)).acquire().await), ErrorKind::Unavailable);
    servers[..2].iter().for_each(Server::thaw);
    eventually!(
        "nothing is left",
        servers.iter().all(|server| server.calls("set") > 1 && server.keys().is_empty())
    );
}

#[tokio::test]
async fn a_release_that_overtakes_its_attempt_leaves_nothing() {
    let servers = [(); 3].map(|()| Server::start());
    let slow = Proxy::to(servers[2].port);
    let builder =
        Client::quorum_builder([servers[0].url(), servers[1].url(), slow.url()]).prefix("");
    let client = builder.io_timeout(ms(10_000)).build().unwrap();
    slow.set_trap("late-key", Trap::DelayRequest(ms(1000)));
    let guard = client.lock("late-key").acquire().await.unwrap();
    eventually!("the attempt is held up", slow.is_trap_sprung());
    // A drop releases over the watchdog's connections.
    drop(guard);
    eventually!("the slow server has granted it", servers[2].calls("set") > 0);
    eventually!("nothing is left", servers.iter().all(|server| server.keys().is_empty()));
}

#[tokio::test]
async fn a_lease_won_on_a_bare_majority_comes_to_survive_one_of_them() {
    let mut servers = [(); 3].map(|()| Server::start());
    let client =
        Client::quorum_builder(servers.iter().map(Server::url)).prefix("").build().unwrap();
    servers[2].run(&["SET", "k", "a rival that lost"]);
    let guard = client.lock("k").ttl(ms(1500)).acquire().await.unwrap();
    eventually!("it is renewed", servers[0].calls("pexpire") > 0);
    assert_eq!(servers[2].get("k").unwrap(), "a rival that lost");
    servers[2].run(&["DEL", "k"]);
    eventually!("it has spread", servers[2].get("k").as_deref() == Some(guard.token()));
    servers[0].kill();
    let renewals = servers[1].calls("pexpire");
    let body = async {
        eventually!("it has outlived its ttl", servers[1].calls("pexpire") > renewals + 4)
    };
    guard.run(body).await.unwrap();
    assert!(servers[1..].iter().all(|server| server.keys().is_empty()));
}

#[tokio::test]
async fn a_reader_is_not_kept_out_by_a_writer_that_waits_in_its_own_client() {
    let servers = [(); 3].map(|()| Server::start());
    let client =
        Client::quorum_builder(servers.iter().map(Server::url)).prefix("").build().unwrap();
    let first = client.lock("k").read().acquire().await.unwrap();
    let scripts = || servers[0].calls("evalsha") + servers[0].calls("eval");
    let before = scripts();
    let writer = tokio::spawn(client.lock("k").wait_forever().retry(ms(10)).run(async {}));
    eventually!("the writer polls", scripts() > before + 5);

    let second = soon(client.lock("k").read().wait_forever().acquire()).await.unwrap();
    assert!(!writer.is_finished());
    drop((first, second));
    soon(writer).await.unwrap().unwrap();
}

/// A client that is next to one server, and far from the others.
fn in_zone(zone: usize, servers: &[Server]) -> (Client, Vec<Proxy>) {
    let proxies: Vec<_> = servers.iter().map(|server| Proxy::to(server.port)).collect();
    for (at, proxy) in proxies.iter().enumerate() {
        proxy.set_delay(ms(if at == zone { 0 } else { 5 }));
    }
    let builder =
        Client::quorum_builder(proxies.iter().map(Proxy::url)).prefix("").io_timeout(ms(5000));
    (builder.build().unwrap(), proxies)
}

#[tokio::test(flavor = "multi_thread")]
async fn one_of_three_zones_wins_each_single_attempt() {
    let servers = [(); 3].map(|()| Server::start());
    let zones = [0, 1, 2].map(|zone| in_zone(zone, &servers));
    let mut wrong = Vec::new();
    for tick in 0..40 {
        let attempt = |client: &Client| {
            let key = format!("job{tick}");
            let lock = match tick % 4 {
                0 => client.lock(key).min_hold(ms(60_000)),
                1 => client.lock(key),
                2 => client.lock(key).segments(0..1),
                _ => client.lock_all([format!("{key}a"), format!("{key}b"), format!("{key}c")]),
            };
            lock.wait(Duration::ZERO).acquire()
        };
        // Each client has two callers, so that one shares the other's request.
        let calls = zones.iter().flat_map(|(client, _)| [attempt(client), attempt(client)]);
        let outcomes = join_all(calls).await;
        let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        if errors.len() != 5 || errors.iter().any(|error| error.kind() != ErrorKind::Busy) {
            wrong.push(format!("{tick}: {} failed: {:?}", errors.len(), errors.first()));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn a_single_attempt_is_busy_only_if_a_rival_can_have_a_majority() {
    let mut servers = [(); 3].map(|()| Server::start());
    let hour = Duration::from_secs(3600);
    let builder = Client::quorum_builder(servers.iter().map(Server::url)).prefix("");
    let client = builder.io_timeout(hour).build().unwrap();
    let attempt = async || kind(soon(client.lock("k").wait(Duration::ZERO).acquire()).await);
    let leave_on = |server: &Server| server.client().lock("k").ttl(hour).acquire();
    let _leftovers = tokio::try_join!(leave_on(&servers[0]), leave_on(&servers[1])).unwrap();
    // A server that answers late may be the rest of a majority, so a busy machine can say `Busy`.
    let mut attempts = 0;
    eventually!("two leftovers are no holder", {
        attempts += 1;
        attempt().await == ErrorKind::Unavailable
    });
    assert!(servers[0].scripts_run() < 40 * attempts, "{}", servers[0].scripts_run());
    servers[1].kill();
    assert_eq!(attempt().await, ErrorKind::Busy);
}

#[tokio::test]
async fn a_renewal_with_one_yes_one_no_and_one_failure_confirms_nothing() {
    let mut servers = [(); 3].map(|()| Server::start());
    let client =
        Client::quorum_builder(servers.iter().map(Server::url)).prefix("").build().unwrap();
    let guard = client.lock("k").ttl(ms(1500)).acquire().await.unwrap();
    servers[0].run(&["SET", "k", "rival", "PX", "3600000"]);
    servers[1].kill();
    soon(guard.lost()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_no_from_a_server_that_has_since_been_given_the_token_is_no_loss() {
    let servers = [(); 3].map(|()| Server::start());
    let slow = Proxy::to(servers[1].port);
    let builder = Client::quorum_builder([servers[0].url(), slow.url(), servers[2].url()]);
    let client = builder.prefix("").io_timeout(ms(10_000)).build().unwrap();
    let guard = client.lock("k").ttl(ms(60_000)).acquire().await.unwrap();
    eventually!("all have it", servers.iter().all(|server| server.get("k").is_some()));
    servers[2].run(&["DEL", "k"]);
    slow.set_trap("renew", Trap::DelayRequest(ms(2000)));
    let meanwhile = async {
        eventually!("one has said no", slow.is_trap_sprung() && servers[2].calls("mget") > 0);
        // Another runtime has its own connections, so its renewal overtakes the first.
        let (lease, other) = ((*guard).clone(), tokio::runtime::Runtime::new().unwrap());
        other.spawn(async move { lease.extend(ms(70_000)).await }).await.unwrap().unwrap();
        eventually!("it has spread", servers[2].get("k").is_some());
        other.shutdown_background();
        servers[1].run(&["DEL", "k"]);
    };
    tokio::join!(guard.extend(ms(70_000)), meanwhile).0.unwrap();
    guard.release().await.unwrap();
}

#[tokio::test]
async fn inspect_names_the_holder_and_not_a_rival_that_has_one_server() {
    let servers = [(); 3].map(|()| Server::start());
    let client =
        Client::quorum_builder(servers.iter().map(Server::url)).prefix("").build().unwrap();
    let guard = client.lock("k").ttl(ms(600_000)).acquire().await.unwrap();
    eventually!("all three have it", servers.iter().all(|server| server.get("k").is_some()));
    for server in &servers {
        server.run(&["SET", "k", "lockattr2:ab:1,5:7:rival:", "KEEPTTL"]);
        // A server that is slow on a busy machine is not waited for.
        let mut right = 0;
        eventually!("it is right 20 times in a row", {
            let info = client.inspect("k").await.unwrap().unwrap();
            right = if info.holders()[0].token() == Some(guard.token()) { right + 1 } else { 0 };
            right == 20
        });
        server.run(&["SET", "k", guard.token(), "KEEPTTL"]);
    }
}
