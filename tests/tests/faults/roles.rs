//! Roles and watches through outages and crashes, what they cost, and where they cannot run.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{Crew, Postgres, Proxy, Server, eventually, ms, soon};
use tokio::time::{Instant, sleep};

async fn outage(url: &str) {
    let (proxy, url) = Proxy::before(url);
    let client = || Client::open(&url).unwrap();
    let (leaders, workers) = (Crew::default(), Crew::default());
    let join = |member| {
        let (leader, shards) = (client().leader("leader"), client().shards("k", 7));
        [leaders.join(member, leader.ttl(ms(1500))), workers.join(member, shards.ttl(ms(1500)))]
    };
    let members = [0, 1, 2].map(join);
    tokio::join!(leaders.settle(1, 1), workers.settle(7, 3));
    let mut watch = client().watch("leader");
    let before = watch.changed().await.unwrap().unwrap();
    let watching = tokio::spawn(async move { watch.changed().await });

    proxy.set_refusing(true);
    eventually!("all work is dropped", leaders.shares().is_empty() && workers.shares().is_empty());
    proxy.set_refusing(false);
    tokio::join!(leaders.settle(1, 1), workers.settle(7, 3));
    let after = soon(watching).await.unwrap().unwrap();
    assert!(after.is_none_or(|after| after.token() != before.token()));

    proxy.set_refusing(true);
    for member in members.into_iter().flatten() {
        soon(member.stop()).await;
    }
}

#[tokio::test]
async fn roles_are_filled_again_after_an_outage_and_can_stop_during_one() {
    let (redis, postgres) = (Server::start(), Postgres::start());
    let urls = [redis.url(), postgres.url()];
    tokio::join!(outage(&urls[0]), outage(&urls[1]));
}

#[tokio::test]
async fn a_role_that_cannot_work_says_why() {
    let (open, guarded) = (Server::start(), Server::with("requirepass s3cret"));
    let redisson = Client::builder(open.url()).protocol(Protocol::Redisson).build().unwrap();
    let stranger = Client::open(&guarded.url()).unwrap();
    for role in [redisson.shards("k", 2), stranger.shards("k", 2), stranger.leader("k")] {
        let error = soon(role.run(pending(), async |_| {})).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    }
}

#[tokio::test]
async fn work_that_keeps_ending_costs_no_look_at_the_other_shards() {
    let (server, crew) = (Server::start(), Crew::default());
    let _steady = crew.join(0, server.client().shards("k", 200));
    crew.settle(200, 1).await;
    let restarts = Arc::new(AtomicU64::new(0));
    let counted = restarts.clone();
    let _returning = tokio::spawn(server.client().shards("k", 200).run(pending(), move |_| {
        counted.fetch_add(1, SeqCst);
        sleep(ms(1200))
    }));
    eventually!("each has ended twice", restarts.load(SeqCst) >= 300);
    let (scripts, before) = (server.scripts_run(), restarts.load(SeqCst));
    eventually!("and twice more", restarts.load(SeqCst) >= before + 200);
    let each = (server.scripts_run() - scripts) / (restarts.load(SeqCst) - before);
    assert!(each < 3, "{each} scripts for each restart");
    assert_eq!(crew.shares(), [(0, 100)].into());
}

#[tokio::test]
async fn the_healthy_keep_their_shards_beside_a_member_that_keeps_crashing() {
    let (server, crew) = (Server::start(), Crew::default());
    let _healthy = [0, 1].map(|member| crew.join(member, server.client().shards("k", 24)));
    crew.settle(24, 2).await;
    for _ in 0..5 {
        let (proxy, lives) = (Proxy::to(server.port), Crew::default());
        let member = lives.join(2, proxy.client().shards("k", 24));
        let crash = Instant::now() + ms(3000);
        while Instant::now() < crash {
            assert!(crew.shares().values().sum::<usize>() >= 16, "{:?}", crew.shares());
            sleep(ms(20)).await;
        }
        // Its releases reach nobody, as after a crash.
        proxy.set_refusing(true);
        member.task.abort();
    }
}

#[tokio::test]
async fn no_shard_has_two_workers_when_redis_restarts_empty() {
    let (mut server, crew) = (Server::start(), Crew::default());
    let _members = [0, 1, 2].map(|member| crew.join(member, server.client().shards("k", 24)));
    crew.settle(24, 3).await;
    server.restart();
    let mut starts = 0;
    eventually!("all work has started again", {
        starts += crew.settle(24, 3).await.len();
        starts >= 24
    });
}

#[tokio::test]
async fn a_role_that_has_worked_outlasts_a_refusal() {
    let (server, leaders, workers) = (Server::start(), Crew::default(), Crew::default());
    let allow = || server.run(&["ACL", "SETUSER", "locks", "on", ">s3cret", "~*", "&*", "+@all"]);
    allow();
    let client = || Client::builder(server.url()).credentials("locks", "s3cret").build().unwrap();
    let join = |member| {
        let (leader, shards) = (client().leader("leader"), client().shards("k", 4));
        [leaders.join(member, leader.ttl(ms(1500))), workers.join(member, shards.ttl(ms(1500)))]
    };
    let members = [0, 1].map(join);
    tokio::join!(leaders.settle(1, 1), workers.settle(4, 2));
    let observer = Client::open(&server.url()).unwrap();
    lockattr_tests::has_waiters(&observer, "leader", 1).await;

    server.run(&["ACL", "DELUSER", "locks"]);
    eventually!("all work is dropped", leaders.shares().is_empty() && workers.shares().is_empty());
    allow();
    tokio::join!(leaders.settle(1, 1), workers.settle(4, 2));
    assert!(members.iter().flatten().all(|member| !member.task.is_finished()));
}

#[tokio::test]
async fn three_idle_nodes_run_few_scripts() {
    let idle = async |role: fn(Client) -> lockattr::Role, count| {
        let (server, crew) = (Server::start(), Crew::default());
        let _members = [0, 1, 2].map(|member| crew.join(member, role(server.client())));
        crew.settle(count, 3).await;
        eventually!("they have calmed down to 8 scripts a second", {
            let (before, start) = (server.scripts_run(), Instant::now());
            sleep(ms(4000)).await;
            (server.scripts_run() - before) as f64 <= 8.0 * start.elapsed().as_secs_f64()
        });
    };
    tokio::join!(idle(|client| client.leader("k"), 1), idle(|client| client.shards("k", 24), 24));
}
