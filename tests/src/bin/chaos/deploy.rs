//! A rolling deploy of real processes that share shards and a leader's role, and then a crash.
//!
//! Each process reports when its work starts and when it was last polled, by the machine's one clock.

use std::collections::BTreeMap;
use std::fs::{File, read_to_string};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockattr::Duty;
use lockattr_tests::{Deployment, Process, Topology, ms, until};
use tokio::signal::unix::{SignalKind, signal};

use crate::history::now;

const MEMBERS: usize = 4;
const SHARDS: usize = 14;
const TTL: Duration = ms(3000);

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_values = ["single", "quorum", "postgres", "pg-bouncer"])]
    topologies: Vec<Topology>,
    /// Be a member: the file to report to, and the locks' URLs.
    #[arg(long, hide = true, num_args = 2..)]
    member: Vec<String>,
}

pub async fn run(args: &Args) -> Result<()> {
    if let [report, urls @ ..] = &args.member[..] {
        return member(args.topologies[0], report, urls).await;
    }
    println!(
        "| Store | Moves | Median gap | Longest gap | Slowest change | After a crash, beyond `ttl` |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    args.topologies.iter().try_for_each(|topology| deploy(*topology))
}

async fn member(topology: Topology, report: &str, urls: &[String]) -> Result<()> {
    let (client, file) =
        (topology.builder(urls).build()?, File::options().append(true).open(report)?);
    let file = Arc::new(file);
    let work = move |duty: Duty| {
        let file = file.clone();
        async move {
            let report = |event: &str| {
                let (process, key, time) = (std::process::id(), duty.lease().key(), now());
                (&*file).write_all(format!("{event} {process} {key} {time}\n").as_bytes()).unwrap();
            };
            report("start");
            duty.asked_to_leave().await;
            tokio::time::sleep(ms(30)).await;
            report("end");
        }
    };
    let stop = || {
        let mut terminated = signal(SignalKind::terminate()).unwrap();
        async move { terminated.recv().await.unwrap() }
    };
    tokio::try_join!(
        client.leader("leader").ttl(TTL).run(stop(), work.clone()),
        client.shards("shard", SHARDS as u32).ttl(TTL).run(stop(), work),
    )?;
    Ok(())
}

/// What the reports say so far.
#[derive(Default)]
struct Reports {
    workers: BTreeMap<String, u32>,
    gaps: Vec<Duration>,
    overlaps: Vec<String>,
}

struct Fleet {
    deployment: Deployment,
    file: PathBuf,
    members: Vec<Process>,
    killed: Option<u32>,
}

impl Fleet {
    fn start(&mut self) {
        let topology = clap::ValueEnum::to_possible_value(&self.deployment.topology()).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["deploy", topology.get_name(), "--member"]).arg(&self.file);
        self.members.push(Process::spawn(command.args(self.deployment.urls())));
    }

    fn read(&self) -> Reports {
        let (mut reports, mut ends) = (Reports::default(), BTreeMap::new());
        for line in read_to_string(&self.file).unwrap().lines() {
            let [event, process, key, time] = line.split(' ').collect::<Vec<_>>()[..] else {
                continue;
            };
            let (process, time): (u32, u64) = (process.parse().unwrap(), time.parse().unwrap());
            if event == "end" {
                reports.workers.remove(key);
                ends.insert(key.to_owned(), time);
                continue;
            }
            let before = reports.workers.insert(key.into(), process);
            reports
                .overlaps
                .extend((before.is_some() && before != self.killed).then(|| line.into()));
            reports.gaps.extend(ends.remove(key).map(|end| Duration::from_micros(time - end)));
        }
        reports
    }

    /// How long it takes until the living members have every role, in even shares.
    fn settle(&self) -> Duration {
        let began = Instant::now();
        until("the roles are filled and even", || {
            let mut workers = self.read().workers;
            let has_leader = workers.remove("leader").is_some_and(|id| Some(id) != self.killed);
            let share =
                |member: &Process| workers.values().filter(|id| **id == member.id()).count();
            let shares: Vec<_> = self.members.iter().map(share).collect();
            let fair = SHARDS / shares.len()..=SHARDS.div_ceil(shares.len());
            has_leader
                && shares.iter().sum::<usize>() == SHARDS
                && shares.iter().all(|s| fair.contains(s))
        });
        began.elapsed()
    }
}

fn deploy(topology: Topology) -> Result<()> {
    let (deployment, file) = (Deployment::start(topology), tempfile::NamedTempFile::new()?);
    let mut fleet =
        Fleet { deployment, file: file.path().into(), members: Vec::new(), killed: None };
    for _ in 0..MEMBERS {
        fleet.start();
        fleet.settle();
    }
    let (before, mut slowest, mut due) = (fleet.read().gaps.len(), Duration::ZERO, 0);
    for _ in 0..MEMBERS {
        fleet.start();
        slowest = slowest.max(fleet.settle());
        let mut old = fleet.members.remove(0);
        // The newcomer's share may be rounded either way.
        let movers = [old.id(), fleet.members[MEMBERS - 1].id()];
        due += fleet.read().workers.values().filter(|id| movers.contains(id)).count();
        old.terminate();
        slowest = slowest.max(fleet.settle());
        ensure!(old.wait().success(), "a member failed on {topology:?}");
        // Its leader's role may have been the last to go.
        until("it has a successor", || fleet.read().workers.contains_key("leader"));
    }
    let mut gaps = fleet.read().gaps.split_off(before);
    // A newcomer may draw a spare shard, and take it after the shares are already even.
    let is_few = (due..=due + MEMBERS).contains(&gaps.len());
    ensure!(is_few, "{} roles moved on {topology:?}, and {due} had to", gaps.len());
    gaps.sort_unstable();

    let leader = fleet.read().workers["leader"];
    fleet.members.retain(|member| member.id() != leader);
    fleet.killed = Some(leader);
    let recovery = fleet.settle();
    ensure!(recovery > TTL / 2, "roles were taken on {topology:?} before their leases had ended");
    let overlaps = fleet.read().overlaps;
    ensure!(overlaps.is_empty(), "a role had two workers on {topology:?}: {overlaps:?}");
    let (median, longest, late) =
        (gaps[gaps.len() / 2], gaps[gaps.len() - 1], recovery.saturating_sub(TTL));
    println!(
        "| {topology:?} | {due} | {median:.0?} | {longest:.0?} | {slowest:.0?} | {late:.0?} |"
    );
    Ok(())
}
