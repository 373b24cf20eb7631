use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{Cluster, Sentinels, Server, eventually, in_full, kind, unprefixed};

use crate::contend;

const MANUAL: &str = include_str!("../../../docs/deployment.md");

fn documented(start: &str) -> Vec<&'static str> {
    MANUAL.lines().find(|line| line.starts_with(start)).unwrap().split(' ').collect()
}

async fn refusal(client: Client) -> String {
    let error = client.ping().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    in_full(&error).to_lowercase()
}

#[tokio::test]
async fn it_names_each_right_that_is_missing() {
    let server = Server::start();
    let builder = unprefixed(server.url()).credentials("locks", "secret").prefix("app:");
    let rules = documented("ACL SETUSER locks");
    let native = rules.iter().filter_map(|rule| rule.strip_prefix('+'));
    // A server with no replica locks without these.
    let native = native.filter(|command| !["info", "wait"].contains(command));
    let redisson =
        ["hset", "hlen", "hgetall", "hdel", "pexpire"].map(|command| (Protocol::Redisson, command));
    for (protocol, command) in native.map(|command| (Protocol::Native, command)).chain(redisson) {
        server.run(&[&rules[..], &["+@hash"]].concat());
        let client = builder.clone().protocol(protocol).build().unwrap();
        client.ping().await.unwrap();
        server.run(&["ACL", "SETUSER", "locks", &format!("-{command}")]);
        assert!(refusal(client.clone()).await.contains(command), "{command}");
        // Nor does a lock that meets the refusal leave a key with no expiry.
        drop(client.lock("k").ttl(lockattr_tests::ms(500)).run(async {}).await);
        assert!(server.keys().iter().all(|key| server.query::<i64>(&["PTTL", key]) != -1));
        server.run(&["FLUSHALL"]);
    }
    server.run(&rules);
    assert!(refusal(builder.clone().prefix("other:").build().unwrap()).await.contains("other:"));
    let elsewhere = unprefixed(server.url() + "/1").credentials("locks", "secret");
    assert!(refusal(elsewhere.build().unwrap()).await.contains("select"));
    server.run(&["ACL", "SETUSER", "locks", "-wait"]);
    assert!(refusal(builder.clone().replicas(1).build().unwrap()).await.contains("wait"));
    // With no prefix, it cannot know which keys will be locked.
    builder.prefix("").build().unwrap().ping().await.unwrap();
    assert_eq!(kind(server.replica().client().ping().await), ErrorKind::Unavailable);
}

#[tokio::test]
async fn it_tries_every_shard() {
    let cluster = Cluster::start(false);
    let client = unprefixed(cluster.url()).build().unwrap();
    client.ping().await.unwrap();
    cluster.nodes[2].run(&["ACL", "SETUSER", "default", "-zadd"]);
    assert!(refusal(client).await.contains("zadd"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_documented_sentinel_user_finds_the_other_sentinels() {
    let mut set = Sentinels::start(0);
    set.sentinels.iter().for_each(|sentinel| sentinel.run(&documented("ACL SETUSER watcher")));
    let url = format!(
        "redis+sentinel://127.0.0.1:{}/main?sentinel_user=watcher&sentinel_pass=secret",
        set.sentinels[0].port
    );
    let client = unprefixed(&url).build().unwrap();
    client.ping().await.unwrap();
    eventually!(
        "it watches the third",
        set.sentinels[2].query::<String>(&["CLIENT", "LIST"]).contains("user=watcher")
    );
    set.servers.push(set.servers[0].replica());
    set.settle();
    set.sentinels.remove(0).kill();
    set.fail_over();
    eventually!("it has followed", client.ping().await.is_ok() && set.servers[1].scripts_run() > 0);
    contend(&client).await;
}

/// Redis Enterprise has no `ASKING`, and never sends the redirect that needs it.
#[tokio::test]
async fn a_cluster_may_lack_asking_but_not_forbid_it() {
    let ping = async |config| {
        let server = Server::one_node_cluster(config);
        Client::open(&server.url().replace("redis", "redis+cluster")).unwrap().ping().await
    };
    ping("rename-command ASKING \"\"").await.unwrap();
    let error = ping("user default on nopass ~* &* +@all -asking").await.unwrap_err();
    assert!(in_full(&error).contains("asking"), "{error}");
}
