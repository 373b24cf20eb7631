use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lockattr::{Client, ErrorKind, Guard};
use lockattr_tests::{
    Cluster, Deployment, Proxy, Server, Topology, Trap, eventually, in_full, kind, ms, unprefixed,
};

use crate::{contend, renews};

const MESSAGE: &str = "*3\r\n$7\r\nmessage\r\n$1\r\nc\r\n$1\r\nm\r\n";

/// The stray reply shifts each later one to the next request, and the free keys' are grants.
#[tokio::test]
async fn only_the_exact_reply_is_a_grant() {
    for stray in [MESSAGE, "*1\r\n:1\r\n", ":1\r\n", "+QUEUED\r\n", "$2\r\nOK\r\n"] {
        let server = Server::start();
        let proxy = Proxy::to(server.port);
        let client = proxy.client();
        client.ping().await.unwrap();
        let _held = server.client().lock_all(["first", "third"]).acquire().await.unwrap();
        proxy.set_trap("first", Trap::Inject(stray));
        let dials = proxy.dials();
        let outcomes = join_all(
            ["first", "second", "third"]
                .map(|key| client.lock(key).wait(Duration::ZERO).run(async {})),
        )
        .await;
        let kinds: Vec<_> =
            outcomes.into_iter().map(|outcome| outcome.err().map(|error| error.kind())).collect();
        assert_eq!(kinds, [Some(ErrorKind::Busy), None, Some(ErrorKind::Busy)], "{stray:?}");
        assert!(proxy.dials() > dials);
    }
}

#[tokio::test]
async fn no_other_request_takes_a_stray_reply_for_its_own() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let client = proxy.client();
    let guard = client.lock("k").ttl(ms(1500)).acquire().await.unwrap();
    proxy.set_trap("lockattr:fence", Trap::Inject("$1\r\n7\r\n"));
    assert!(guard.fence().await.unwrap() > 7);
    proxy.set_trap("\r\nrenew\r\n", Trap::Inject("*1\r\n$1\r\n0\r\n"));
    eventually!("a renewal has met it", proxy.is_trap_sprung());
    renews(&server, 2).await;
    proxy.set_trap("inspect", Trap::Inject(MESSAGE));
    assert!(client.inspect("k").await.unwrap().is_some());
    proxy.set_trap("\r\nrelease\r\n", Trap::Inject(":0\r\n"));
    guard.release().await.unwrap();
    contend(&client).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_command_spans_shards() {
    for topology in [Topology::OneNodeCluster, Topology::Twemproxy] {
        let deployment = Deployment::start(topology);
        let client = deployment.client("");
        client.ping().await.unwrap();
        let guards =
            try_join_all((0..60).map(|key| client.lock(format!("k{key}")).ttl(ms(1500)).acquire()))
                .await
                .unwrap();
        let renewals =
            || deployment.servers().iter().map(|server| server.calls("pexpire")).sum::<u64>();
        eventually!("they have outlived their ttl", renewals() > 60 * 4);
        assert!(deployment.servers().iter().all(|server| !server.keys().is_empty()));
        try_join_all(guards.into_iter().map(Guard::release)).await.unwrap();
        assert!(deployment.servers().iter().all(|server| server.keys().is_empty()));
    }
}

#[tokio::test]
async fn a_server_without_hello_is_spoken_to_in_resp2() {
    let server = Server::with("rename-command HELLO \"\"\nrequirepass s3cret");
    let url = |login| server.url().replace("//", &format!("//{login}")) + "/3";
    contend(&Client::open(&url(":s3cret@")).unwrap()).await;
    for login in [":wr0ng@", ""] {
        let error = Client::open(&url(login)).unwrap().ping().await.unwrap_err();
        let text = in_full(&error);
        assert!(
            error.kind() == ErrorKind::Config
                && text.contains("password")
                && !text.contains("wr0ng"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn the_url_carries_the_settings_and_the_builder_wins() {
    let server = Server::with("user plain on nopass ~* &* +@all");
    let url = server.url().replace("//", "//plain@") + "?family=0&protocol=resp2&prefix=a%40b:";
    let _guard = Client::open(&url).unwrap().lock("k").acquire().await.unwrap();
    assert_eq!((server.keys(), server.calls("hello")), (vec!["a@b:k".into()], 0));
    assert!(server.query::<String>(&["CLIENT", "LIST"]).contains("user=plain"));
    let replicated = unprefixed(url + "&replicas=1");
    assert_eq!(kind(replicated.clone().build().unwrap().ping().await), ErrorKind::Unavailable);
    let _guard =
        replicated.replicas(0).prefix("").build().unwrap().lock("k").acquire().await.unwrap();
    assert!(server.get("k").is_some());
    assert_eq!(
        kind(Client::quorum(["redis://a?prefix=x", "redis://b?prefix=y"])),
        ErrorKind::Config
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_cluster_client_falls_silent_and_databases_are_the_servers_choice() {
    let cluster = Cluster::start(false);
    let client = Client::open(&cluster.url()).unwrap();
    contend(&client).await;
    let readings = || {
        cluster
            .nodes
            .iter()
            .map(|node| node.calls("cluster") + node.calls("cluster|slots"))
            .sum::<u64>()
    };
    let (mut seen, mut since) = (readings(), std::time::Instant::now());
    eventually!("it has been silent for 3 s", {
        if readings() > seen {
            (seen, since) = (readings(), std::time::Instant::now());
        }
        since.elapsed() > ms(3000)
    });
    contend(&client).await;
    eventually!("it reads the map again", readings() > seen);

    let has_databases =
        !cluster.nodes[0].query::<Vec<String>>(&["CONFIG", "GET", "cluster-databases"]).is_empty();
    let server = Server::one_node_cluster(if has_databases { "cluster-databases 4" } else { "" });
    let outcome =
        Client::open(&format!("redis+cluster://127.0.0.1:{}/2", server.port)).unwrap().ping().await;
    assert_eq!(
        outcome.err().map(|error| error.to_string().contains("database")),
        (!has_databases).then_some(true)
    );
}
