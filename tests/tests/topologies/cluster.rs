use lockattr::ErrorKind;
use lockattr_tests::{Cluster, Server, eventually, has_waiters, kind, ms, soon, unprefixed};

use crate::Contended;

fn calls(cluster: &Cluster, command: &str) -> u64 {
    cluster.nodes.iter().map(|node| node.calls(command)).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_span_slots_and_wake_ups_stay_in_their_shard() {
    let cluster = Cluster::start(false);
    for prefix in ["", "{app}:", "open{", "{}"] {
        let client = unprefixed(cluster.url()).prefix(prefix).build().unwrap();
        let keys = ["a", "b", "c", "{", "}", "{}x", "x{y}{z}", "{{a}}"];
        let guard = client.lock_all(keys).acquire().await.unwrap();
        guard.fence().await.unwrap();
        assert_eq!(client.list().await.unwrap().len(), keys.len());
        let waiters = keys.map(|key| tokio::spawn(client.lock(key).wait_forever().run(async {})));
        for key in keys {
            has_waiters(&client, key, 1).await;
        }
        let sharded = cluster.nodes[0].major_version() >= 7;
        let listing = |node: &Server| {
            node.query::<Vec<String>>(&[
                "PUBSUB",
                if sharded { "SHARDCHANNELS" } else { "CHANNELS" },
            ])
        };
        // Empty braces make Redis hash whole names, so there polling does the work.
        assert!(
            !sharded
                || prefix == "{}"
                || cluster
                    .nodes
                    .iter()
                    .flat_map(listing)
                    .any(|channel| channel.starts_with(prefix))
        );
        guard.release().await.unwrap();
        for waiter in waiters {
            soon(waiter).await.unwrap().unwrap();
        }
        assert_eq!(
            calls(&cluster, if sharded { "publish" } else { "spublish" }),
            if sharded { 3 } else { 0 }
        );
    }
    let error = cluster.nodes[0].client().lock(cluster.key_on(1)).acquire().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains("redis+cluster://"),
        "{error}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_and_its_queue_move_with_their_slot() {
    let cluster = Cluster::start(false);
    let lock = Contended::on(&cluster.url(), "{k}", 1500).await;
    let client = unprefixed(cluster.url()).build().unwrap();
    let midway = || {
        let renewals = calls(&cluster, "mget");
        lockattr_tests::until("it is renewed in mid-move", || {
            calls(&cluster, "mget") > renewals + 1
        });
        let cycle = async { Contended::on(&cluster.url(), "{k}new", 5000).await.hand_over().await };
        tokio::runtime::Handle::current().block_on(cycle);
    };
    tokio::task::block_in_place(|| cluster.move_slot("{k}", midway));
    assert_eq!(client.inspect("{k}").await.unwrap().unwrap().waiters(), 1);
    lock.hand_over().await;
    assert!(cluster.nodes.iter().all(|node| node.keys().is_empty()));
}

#[tokio::test(flavor = "multi_thread")]
async fn follows_failovers_and_a_dead_shard_stalls_no_other() {
    let mut cluster = Cluster::start(true);
    let keys = [0, 1, 2].map(|node| cluster.key_on(node));
    let planned = Contended::on(&cluster.url(), &keys[0], 15_000).await;
    cluster.fail_over(0);
    // The old primary holds writes back until it hears of its successor.
    cluster.settle();
    planned.hand_over().await;

    let crashed = Contended::on(&cluster.url(), &keys[1], 15_000).await;
    cluster.nodes[1].kill();
    eventually!("it is renewed on the new primary", cluster.nodes[4].calls("mget") > 0);
    crashed.hand_over().await;

    let client = unprefixed(cluster.url()).build().unwrap();
    let [healthy, doomed] =
        [&keys[0], &keys[2]].map(|key| client.lock(key).ttl(ms(1500)).wait_forever().acquire());
    let (healthy, doomed) = tokio::try_join!(healthy, doomed).unwrap();
    cluster.nodes[5].kill();
    cluster.nodes[2].freeze();
    assert_eq!(kind(doomed.run(std::future::pending::<()>()).await), ErrorKind::Lost);
    healthy.release().await.unwrap();
}
