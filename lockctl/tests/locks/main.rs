mod postgres;

use std::process::Command;

use lockattr::{Client, ErrorKind};
use lockattr_tests::{Cluster, Deployment, Server, Topology, eventually, has_waiters, kind, ms};
use serde_json::{Value, json};

fn lockctl(url: &str, arguments: &[&str]) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_lockctl"))
        .env("LOCKATTR_URL", url)
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn json_of(url: &str, arguments: &[&str]) -> Value {
    serde_json::from_str(&lockctl(url, &[arguments, &["--json"]].concat()).1).unwrap()
}

async fn on_each_store(case: impl AsyncFn(String, Client)) {
    for deployment in [Topology::Single, Topology::Postgres].map(Deployment::start) {
        let url = deployment.urls().remove(0);
        case(url.clone(), Client::open(&url).unwrap()).await;
    }
}

#[tokio::test]
async fn lists_shows_and_releases_across_a_cluster() {
    let cluster = Cluster::start(false);
    let url = cluster.url();
    let mut keys = [0, 1, 2].map(|node| cluster.key_on(node));
    keys.sort();
    let guard = Client::open(&url).unwrap().lock_all(&keys).acquire().await.unwrap();

    let listed = json_of(&url, &["list"]);
    assert_eq!(
        listed.as_array().unwrap().iter().map(|lock| &lock["key"]).collect::<Vec<_>>(),
        keys.each_ref()
    );
    assert_eq!(json_of(&url, &["show", &keys[1]])["holders"][0]["process"], std::process::id());
    assert_eq!(json_of(&url, &["release", &keys[1]]), json!({ "key": keys[1], "released": true }));
    assert_eq!(lockctl(&url, &["show", &keys[1]]).0, 1);
    assert_eq!(kind(guard.release().await), ErrorKind::Lost);
}

#[tokio::test]
async fn leaves_data_alone_and_escapes_keys() {
    let server = Server::start();
    let url = server.unprefixed_url();
    server.run(&["SET", "app:cache", "data", "EX", "600"]);
    let key = "evil\u{1b}[2J\u{9b}\r\n";
    let _guard = server.client().lock(format!("app:{key}")).acquire().await.unwrap();

    let (status, message) = lockctl(&url, &["release", "app:cache"]);
    assert!(status == 2 && message.contains("left alone"), "{message}");
    assert_eq!(server.get("app:cache").unwrap(), "data");
    assert_eq!(json_of(&url, &["list", "--prefix", "app:"])[0]["key"], key);
    assert_eq!(json_of(&url, &["list", "--prefix", "a*"]), json!([]));
    for arguments in
        [&["list"][..], &["list", "--json"], &["show", key, "--prefix", "app:"], &["release", key]]
    {
        let (_, text) = lockctl(&url, arguments);
        assert!(text.contains("evil") && !text.contains(['\u{1b}', '\u{9b}', '\r']), "{text:?}");
    }
    let (status, message) = lockctl(&url.replace("://", "://nobody:s3cret@"), &["list"]);
    assert!(status == 2 && !message.contains("s3cret"), "{message}");
    assert!(!lockctl("redis://:s3cret@h", &["--help"]).1.contains("s3cret"));
}

#[tokio::test]
async fn lists_the_longest_held_first_and_shows_the_queue() {
    on_each_store(lists_and_shows).await;
}

async fn lists_and_shows(url: String, client: Client) {
    let _old = client.lock("job:z").label("nightly").acquire().await.unwrap();
    let held_for = async || client.inspect("job:z").await.unwrap().unwrap().holders()[0].held_for();
    eventually!("it is older than any other", held_for().await > Some(ms(500)));
    let _new = client.lock_all(["job:a", "other"]).acquire().await.unwrap();
    let _waiter = tokio::spawn(client.lock("job:z").label("req 7").wait_forever().acquire());
    has_waiters(&client, "job:z", 1).await;

    let (_, table) = lockctl(&url, &["list", "j?b:*"]);
    let keys: Vec<_> = table.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert!(keys == ["KEY", "\"job:z\"", "\"job:a\""] && table.contains("nightly"), "{table}");
    assert!(lockctl(&url, &["show", "job:z"]).1.contains("1. process"));
    let shown = json_of(&url, &["show", "job:z"]);
    assert_eq!([&shown["holders"][0]["label"], &shown["queue"][0]["label"]], ["nightly", "req 7"]);
    assert!(shown["holders"][0]["held_for_ms"].as_u64() >= Some(500));
}

#[tokio::test]
async fn a_key_that_is_only_kept_is_marked_and_comes_last() {
    on_each_store(async |url: String, client: Client| {
        let minute = std::time::Duration::from_secs(60);
        client.lock("a-finished").min_hold(minute).run(async {}).await.unwrap();
        let _guard = client.lock("b-running").acquire().await.unwrap();
        let (_, list) = lockctl(&url, &["list"]);
        let rows: Vec<_> = list.lines().skip(1).collect();
        assert!(rows[0].contains("b-running") && !rows[0].contains("kept"), "{list}");
        assert!(rows[1].contains("kept, after the end of process"), "{list}");
        assert!(lockctl(&url, &["show", "a-finished"]).1.contains("kept, after the end of"));
        assert_eq!(json_of(&url, &["show", "a-finished"])["holders"][0]["has_ended"], true);
        let refusal = client.lock("a-finished").min_hold(minute).acquire().await.unwrap_err();
        let text = lockattr_tests::in_full(&refusal);
        assert!(text.contains("kept for ") && text.contains("whose work has ended"), "{text}");
    })
    .await;
}

#[tokio::test]
async fn releases_one_holder_by_its_token() {
    on_each_store(releases_by_token).await;
}

async fn releases_by_token(url: String, client: Client) {
    let reader = || client.lock("k").read().acquire();
    let (stuck, other) = (reader().await.unwrap(), reader().await.unwrap());
    let release = || lockctl(&url, &["release", "k", "--token", stuck.token()]).0;
    assert_eq!([release(), release()], [0, 1]);
    assert_eq!(kind(stuck.release().await), ErrorKind::Lost);
    other.release().await.unwrap();
}

#[tokio::test]
async fn deadlocks_prints_who_waits_for_whom() {
    on_each_store(prints_waits).await;
}

async fn prints_waits(url: String, client: Client) {
    // A command that only looks installs no schema.
    client.ping().await.unwrap();
    assert!(lockctl(&url, &["deadlocks"]).1.starts_with("no call"));
    let _held = client.lock("c").label("slow").acquire().await.unwrap();
    for [outer, inner] in [["b", "c"], ["a", "b"]] {
        let [client, rival] = [(); 2].map(|()| Client::open(&url).unwrap());
        tokio::spawn(client.lock(outer).run(client.lock(inner).wait_forever().run(async {})));
        has_waiters(&rival, inner, 1).await;
    }
    eventually!("both have posted", json_of(&url, &["deadlocks"]).as_array().unwrap().len() == 2);
    let (status, text) = lockctl(&url, &["deadlocks"]);
    let is_told = ["holds \"b\"", "waits for \"c\"", "slow", "waits for \"b\""]
        .iter()
        .all(|part| text.contains(part));
    assert!(status == 0 && is_told && !text.contains("DEADLOCK"), "{text}");
}

#[test]
fn deadlocks_prints_a_cycle_that_nobody_breaks() {
    let server = Server::start();
    let url = server.unprefixed_url();
    // As a client that has frozen since would leave it.
    server.run(&["SET", "x", "lockattr1:aa:1:7:h:f", "PX", "60000"]);
    server.run(&["SET", "y", "lockattr1:aa:2:7:h:g", "PX", "60000"]);
    server.run(&[
        "SET",
        "lockattr:waits:aa",
        "lockattr-waits1 1\nlockattr1:aa:3:7:h:f 5 1 x=1 y\nlockattr1:aa:4:7:h:g 6 1 y=2 x",
    ]);
    assert_eq!(lockctl(&url, &["deadlocks"]).1.matches("DEADLOCK").count(), 2);
}

#[test]
fn doctor_says_what_is_unsafe() {
    let levels = |url: &str| {
        let findings = json_of(url, &["doctor"]);
        let level = |topic: &str| {
            findings
                .as_array()
                .unwrap()
                .iter()
                .find(|f| f["topic"] == topic)
                .map(|f| f["level"].clone())
        };
        json!(["ping", "round trip", "eviction", "persistence", "replicas"].map(level))
    };
    let careless = Server::with("maxmemory 100mb\nmaxmemory-policy allkeys-lru");
    let _replica = careless.replica();
    assert_eq!(levels(&careless.url()), json!(["failure", null, "failure", "ok", "ok"]));
    let accepted = format!("{}?eviction=allow&replicas=0", careless.url());
    assert_eq!(levels(&accepted), json!(["ok", "ok", "warning", "ok", "warning"]));
    let careful = Server::with("appendonly yes");
    assert_eq!(levels(&careful.url()), json!(["ok", "ok", "ok", "ok", "ok"]));
    careful.run(&["ACL", "SETUSER", "default", "-zadd"]);
    let (status, text) = lockctl(&careful.url(), &["doctor"]);
    assert!(status == 2 && text.to_lowercase().contains("need zadd"), "{text}");
    careful.run(&["ACL", "SETUSER", "default", "resetkeys", "~shop:*"]);
    assert_eq!(levels(&careful.unprefixed_url())[0], "warning");
    assert_eq!(levels(&format!("{}?prefix=shop:", careful.url()))[0], "failure");
}

#[test]
fn it_names_the_prefix_that_it_looked_under_and_refuses_memory() {
    let server = Server::start();
    let expected = "\"k\" is not held under the prefix \"lock:\"\n";
    assert_eq!(lockctl(&server.url(), &["show", "k"]), (1, expected.into()));
    for arguments in [&["list"][..], &["run", "k", "--", "true"]] {
        let (status, text) = lockctl("memory://", arguments);
        assert!(status == 2 && text.contains("exclude nobody"), "{text}");
    }
}
