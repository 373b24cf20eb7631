//! Sharing locks with the real Redisson, redis-py and rslock. `scripts/interop` runs these.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{
    Cluster, Process, Server, eventually, has_waiters, in_full, is_free, kind, ms, soon, unprefixed,
};
use tokio::time::sleep;

const HOUR: Duration = Duration::from_secs(3600);

struct Peer(Process);

impl Peer {
    fn start(name: &str, arguments: &[&str]) -> Self {
        let script = format!("{}/../peers/{name}/run", env!("CARGO_MANIFEST_DIR"));
        let process = Process::spawn(Command::new(script).args(arguments));
        assert_eq!(process.line_within(Duration::from_secs(600)), "ready");
        Self(process)
    }

    fn ask(&mut self, request: &str) -> String {
        self.0.say(request);
        self.0.line()
    }
}

/// Adds to `count` from our side while the other side does too, until both have had 200 turns.
/// Gives our turns.
async fn count_beside(client: &Client, key: &str, store: &Server) -> u64 {
    let (ours, done) = (std::cell::Cell::new(0), AtomicBool::new(false));
    let task = async |_| {
        let mut connection = redis::Client::open(store.url())
            .unwrap()
            .get_multiplexed_async_connection()
            .await
            .unwrap();
        while !done.load(SeqCst) {
            let body = async {
                let count: u64 =
                    redis::cmd("GET").arg("count").query_async(&mut connection).await.unwrap();
                redis::cmd("SET")
                    .arg("count")
                    .arg(count + 1)
                    .exec_async(&mut connection)
                    .await
                    .unwrap();
                ours.set(ours.get() + 1);
                done.fetch_or(ours.get() >= 200 && count + 1 - ours.get() >= 200, SeqCst);
            };
            client.lock(key).retry(ms(2)).wait_forever().run(body).await.unwrap();
            // A queue that never empties never frees the key for a client that only polls.
            sleep(ms(fastrand::u64(..6))).await;
        }
    };
    tokio::time::timeout(ms(120_000), join_all((0..3).map(task)))
        .await
        .expect("both sides should make progress");
    ours.get()
}

/// `servers` are those of one deployment. `owner` finds the one that serves a key.
async fn beside_redisson<'a>(
    url: &str,
    mode: &str,
    servers: &'a [Server],
    owner: impl Fn(&str) -> &'a Server,
) {
    let client = unprefixed(url).protocol(Protocol::Redisson).build().unwrap();
    let mut java = Peer::start("redisson", &["Peer.java", &servers[0].url(), mode, "1500"]);
    let mut patient_java =
        Peer::start("redisson", &["Peer.java", &servers[0].url(), mode, "3600000"]);
    let subscribers = |key: &str| {
        let listing = |server: &Server, verb| {
            server.try_query::<Vec<String>>(&["PUBSUB", verb]).unwrap_or_default()
        };
        let channels = servers.iter().flat_map(|server| {
            [listing(server, "CHANNELS"), listing(server, "SHARDCHANNELS")].concat()
        });
        channels.filter(|channel| channel.contains(key)).count()
    };

    for key in ["plain", "tagged{t}"] {
        // Each side excludes the other, for longer than a lease without its watchdog.
        assert_eq!(java.ask(&format!("try {key}")), "true");
        let error = client.lock(key).wait(ms(3500)).acquire().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Busy && in_full(&error).contains("Redisson owner"),
            "{error}"
        );
        assert_eq!(client.list().await.unwrap()[0].key(), key);
        assert_eq!(java.ask(&format!("unlock {key}")), "unlocked");
        let guard = client.lock(key).ttl(ms(1500)).acquire().await.unwrap();
        for _ in 0..7 {
            sleep(ms(500)).await;
            assert_eq!(java.ask(&format!("try {key}")), "false");
        }
        guard.release().await.unwrap();

        // Each side's release wakes the other, which would otherwise sleep for an hour.
        let key = &format!("wake-{key}");
        let guard = client.lock(key).ttl(HOUR).acquire().await.unwrap();
        let attempts = || owner(key).calls("pttl");
        let before = attempts();
        patient_java.0.say(&format!("lock {key}"));
        eventually!("Redisson waits", subscribers(key) > 0 && attempts() >= before + 2);
        guard.release().await.unwrap();
        assert_eq!(patient_java.0.line(), "locked");
        let before = owner(key).calls("hlen");
        let waiter = tokio::spawn(client.lock(key).retry(HOUR).wait_forever().run(async {}));
        eventually!("we wait", owner(key).calls("hlen") >= before + 2);
        patient_java.ask(&format!("unlock {key}"));
        soon(waiter).await.unwrap().unwrap();

        let mut fences = Vec::new();
        for _ in 0..3 {
            fences.push(java.ask(&format!("fence {key}")).parse().unwrap());
            let guard = client.lock(key).acquire().await.unwrap();
            fences.push(guard.fence().await.unwrap());
            guard.release().await.unwrap();
        }
        assert!(fences.is_sorted_by(|earlier, later| earlier < later), "{fences:?}");
        assert_eq!([fences[0], fences[2], fences[4]], [1, fences[1] + 1, fences[3] + 1]);
    }

    owner("count").run(&["SET", "count", "0"]);
    java.0.say("count k");
    let ours = count_beside(&client, "k", owner("count")).await;
    owner("stop").run(&["SET", "stop", "1"]);
    assert_eq!(
        ours + java.0.line().parse::<u64>().unwrap(),
        owner("count").query::<u64>(&["GET", "count"])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn redisson_on_one_server_and_on_a_cluster() {
    let server = [Server::start()];
    beside_redisson(&server[0].url(), "single", &server, |_| &server[0]).await;
    let cluster = Cluster::start(false);
    beside_redisson(&cluster.url(), "cluster", &cluster.nodes, |key| {
        &cluster.nodes[cluster.owner(key)]
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_py() {
    let server = Server::start();
    let (client, mut python) = (server.client(), Peer::start("redis-py", &[&server.url()]));
    assert_eq!(python.ask("try k"), "true");
    assert_eq!(kind(client.lock("k").wait(ms(300)).acquire().await), ErrorKind::Busy);

    // Its lock expires, and its late release meets a key of ours with a queue, which is no string.
    server.run(&["PEXPIRE", "k", "1"]);
    let guard = client.lock("k").acquire().await.unwrap();
    let waiter = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    has_waiters(&client, "k", 1).await;
    assert_eq!((python.ask("unlock k"), python.ask("try k")), ("WRONGTYPE".into(), "false".into()));
    assert_eq!(
        client.inspect("k").await.unwrap().unwrap().holders()[0].token(),
        Some(guard.token())
    );
    guard.release().await.unwrap();
    waiter.await.unwrap().unwrap();

    server.run(&["SET", "count", "0"]);
    python.0.say("count k");
    let ours = count_beside(&client, "k", &server).await;
    server.run(&["SET", "stop", "1"]);
    assert_eq!(
        ours + python.0.line().parse::<u64>().unwrap(),
        server.query::<u64>(&["GET", "count"])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn rslock() {
    let server = Server::start();
    let (client, mut theirs) = (server.client(), rslock::LockManager::new(vec![server.url()]));
    theirs.set_retry(3, ms(2));
    let lock = theirs.lock("k", HOUR).await.unwrap();
    assert!(!is_free(&client, "k").await);
    theirs.unlock(&lock).await;
    // A failed attempt of rslock's ends with its release script.
    let reader = client.lock("k").read().acquire().await.unwrap();
    assert!(theirs.lock("k", HOUR).await.is_err());
    reader.release().await.unwrap();

    server.run(&["SET", "count", "0"]);
    let stop = AtomicBool::new(false);
    let their_side = async {
        let (mut turns, mut store) = (
            0,
            redis::Client::open(server.url())
                .unwrap()
                .get_multiplexed_async_connection()
                .await
                .unwrap(),
        );
        while !stop.load(SeqCst) {
            let lock = theirs.acquire_no_guard("k", HOUR).await.unwrap();
            let count: u64 = redis::cmd("GET").arg("count").query_async(&mut store).await.unwrap();
            redis::cmd("SET").arg("count").arg(count + 1).exec_async(&mut store).await.unwrap();
            theirs.unlock(&lock).await;
            turns += 1;
        }
        turns
    };
    let our_side =
        async { (count_beside(&client, "k", &server).await, stop.store(true, SeqCst)).0 };
    let (theirs, ours) = tokio::join!(their_side, our_side);
    assert_eq!(theirs + ours, server.query::<u64>(&["GET", "count"]));
}
