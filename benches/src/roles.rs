//! What roles and watches cost a server while nothing happens, and how soon they follow a change.

use std::time::Instant;

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use lockattr_tests::{Crew, Deployment, Topology, ms};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::stress::cpu_during;

const STORES: [Topology; 2] = [Topology::Single, Topology::Postgres];
const MEMBERS: usize = 50;
const KEYS: usize = 1000;

pub async fn report() -> Result<()> {
    println!("\n### {MEMBERS} members and {KEYS} shards\n");
    println!(
        "| Store | All start at once | Idle server CPU | Change | Takes | Moves | Longest gap |"
    );
    println!("|---|--:|--:|---|--:|--:|--:|");
    for topology in STORES {
        shards(&Deployment::start(topology)).await;
    }
    println!(
        "\n| Store | Server CPU for {KEYS} waiters | For {KEYS} watches | The last sees a change in |"
    );
    println!("|---|--:|--:|--:|");
    for topology in STORES {
        watches(&Deployment::start(topology)).await?;
    }
    returning(&Deployment::start(Topology::Single)).await;
    Ok(())
}

async fn shards(deployment: &Deployment) {
    let (crew, began) = (Crew::default(), Instant::now());
    let join = |member| crew.join(member, deployment.client("").shards("k", KEYS as u32));
    let mut members: Vec<_> = (0..MEMBERS).map(join).collect();
    crew.settle(KEYS, MEMBERS).await;
    let start = began.elapsed();
    sleep(ms(3000)).await;
    // It is long enough for a renewal of every lease.
    let (cpu, ()) = cpu_during(deployment, sleep(ms(10_000))).await;
    crew.settle(KEYS, MEMBERS).await;
    for change in ["one leaves", "one joins"] {
        let began = Instant::now();
        match change {
            "one leaves" => members.remove(0).stop().await,
            _ => members.push(join(MEMBERS)),
        }
        let gaps = crew.settle(KEYS, members.len()).await;
        let longest = gaps.iter().flatten().max().copied().unwrap_or_default();
        let (store, took, moves) = (deployment.topology(), began.elapsed(), gaps.len());
        println!(
            "| {store:?} | {start:.1?} | {cpu:.1}% | {change} | {took:.1?} | {moves} | {longest:.0?} |"
        );
    }
    join_all(members.into_iter().map(|member| member.stop())).await;
}

/// The work on each shard returns by itself, and one of ten members leaves.
async fn returning(deployment: &Deployment) {
    const SHARDS: u32 = 10_000;
    let crew = Crew::default();
    let join = |member| {
        let ((stop, stopped), crew) = (oneshot::channel::<()>(), crew.clone());
        let work = move |duty| {
            timeout(ms(fastrand::u64(15_000..45_000)), crew.clone().work(member, duty)).map(drop)
        };
        (stop, tokio::spawn(deployment.client("").shards("k", SHARDS).run(stopped.map(drop), work)))
    };
    let mut members: Vec<_> = (0..10).map(join).collect();
    sleep(ms(25_000)).await;
    let fewest_working = async |seconds: u32| {
        let mut fewest = usize::MAX;
        for _ in 0..seconds * 50 {
            fewest = fewest.min(crew.shares().values().sum());
            sleep(ms(20)).await;
        }
        fewest
    };
    println!(
        "\n| Of {SHARDS} shards whose work returns every 15 to 45 s | The fewest with a worker |"
    );
    println!("|---|--:|");
    println!("| With ten members | {} |", fewest_working(5).await);
    members.pop();
    println!("| In the 3 s after one is stopped | {} |", fewest_working(3).await);
    println!("| In the next 10 s | {} |", fewest_working(10).await);
    join_all(members.into_iter().map(|(_, task)| task).collect::<Vec<_>>()).await;
}

async fn watches(deployment: &Deployment) -> Result<()> {
    let (holder, client) = (deployment.client(""), deployment.client(""));
    let keys: Vec<_> = (0..KEYS).map(|key| format!("k:{key}")).collect();
    let guards = try_join_all(keys.iter().map(|key| holder.lock(key).acquire())).await?;
    let steady_cpu = async || {
        sleep(ms(2000)).await;
        cpu_during(deployment, sleep(ms(10_000))).await.0
    };
    let wait = |key| client.lock(key).wait_forever().acquire();
    let waiters: tokio::task::JoinSet<_> = keys.iter().map(wait).collect();
    let waiting = steady_cpu().await;
    drop(waiters);

    let watch = |key| {
        let mut watch = client.watch(key);
        tokio::spawn(async move { while watch.changed().await.unwrap().is_some() {} })
    };
    let watches: Vec<_> = keys.iter().map(watch).collect();
    let watching = steady_cpu().await;
    let began = Instant::now();
    drop(guards);
    try_join_all(watches).await?;
    let (store, seen) = (deployment.topology(), began.elapsed());
    println!("| {store:?} | {waiting:.1}% | {watching:.1}% | {seen:.0?} |");
    Ok(())
}
