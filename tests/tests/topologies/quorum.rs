use std::time::Duration;

use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{Proxy, Racy, Server, Trap, eventually, kind, ms, soon};

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_or_dead_minority_is_never_waited_for() {
    let mut servers = [(); 5].map(|()| Server::start());
    let hour = Duration::from_secs(3600);
    let builder = Client::quorum_builder(servers.iter().map(Server::url))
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

#[tokio::test]
async fn a_split_vote_is_busy_and_is_undone() {
    let servers = [(); 3].map(|()| Server::start());
    let client = Client::quorum(servers.iter().map(Server::url)).unwrap();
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
    let redisson = Client::builder(&urls[0]).protocol(Protocol::Redisson).build().unwrap();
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
    let builder = Client::quorum_builder([servers[0].url(), servers[1].url(), slow.url()]);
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
    let client = Client::quorum(servers.iter().map(Server::url)).unwrap();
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
    let client = Client::quorum(servers.iter().map(Server::url)).unwrap();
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
