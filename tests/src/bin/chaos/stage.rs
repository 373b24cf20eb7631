//! The servers and workers of one scenario, and the faults that befall them.

use std::process::Command;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use lockattr::Client;
use lockattr_tests::{Deployment, PATIENCE, Process, Proxy, Server, Topology, Trap, ms, until};
use tempfile::NamedTempFile;

use crate::history::{History, now};
use crate::worker::{TTL_MS, all_keys};

const WORKERS: usize = 4;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// One server with an append-only file.
    Single,
    /// One server that saves nothing.
    Volatile,
    Redisson,
    /// Three servers, each with an append-only file.
    Quorum,
    Sentinel,
    /// With `replicas(0)`.
    SentinelAsync,
    Cluster,
    /// With `replicas(0)`.
    ClusterAsync,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    KillWorker,
    FreezeWorker,
    FreezeServer,
    FlushScripts,
    CloseConnections,
    StrandLink,
    SilenceLink,
    DelayLink,
    DropReply,
    Restart,
    PlannedFailover,
    KillPrimary,
    Reshard,
}

impl Scenario {
    pub fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().into()
    }

    pub fn topology(self) -> Topology {
        match self {
            Self::Single | Self::Volatile => Topology::Single,
            Self::Redisson => Topology::Redisson,
            Self::Quorum => Topology::Quorum,
            Self::Sentinel | Self::SentinelAsync => Topology::Sentinel,
            Self::Cluster | Self::ClusterAsync => Topology::Cluster,
        }
    }

    pub fn client(self, urls: &[String]) -> Client {
        let builder = self.topology().builder(urls);
        if matches!(self, Self::SentinelAsync | Self::ClusterAsync) {
            builder.replicas(0)
        } else {
            builder
        }
        .build()
        .unwrap()
    }

    /// Sentinel and Cluster hand out their servers' own addresses, so no proxy can sit in between.
    pub fn faults(self) -> Vec<Fault> {
        let common = [
            Fault::KillWorker,
            Fault::FreezeWorker,
            Fault::FreezeServer,
            Fault::FlushScripts,
            Fault::CloseConnections,
        ];
        let own: &[Fault] = match self.topology() {
            Topology::Sentinel => &[Fault::PlannedFailover, Fault::KillPrimary],
            Topology::Cluster => &[Fault::PlannedFailover, Fault::KillPrimary, Fault::Reshard],
            _ => &[
                Fault::StrandLink,
                Fault::SilenceLink,
                Fault::DelayLink,
                Fault::DropReply,
                Fault::Restart,
            ],
        };
        // A failover takes many seconds, so the quick faults come twice as often beside it.
        [&common.repeat(if own.contains(&Fault::KillPrimary) { 2 } else { 1 }), own].concat()
    }

    pub fn can_lose_locks(self, fault: Fault) -> bool {
        match fault {
            Fault::Restart => self == Self::Volatile,
            Fault::PlannedFailover => self.topology() == Topology::Sentinel,
            other => other == Fault::KillPrimary,
        }
    }
}

struct Worker {
    process: Process,
    /// One for each server.
    proxies: Vec<Proxy>,
}

pub struct Stage {
    workers: Vec<Worker>,
    scenario: Scenario,
    broken: bool,
    deployment: Deployment,
    file: NamedTempFile,
    pub store: Server,
    pub history: History,
    pub random: fastrand::Rng,
}

impl Stage {
    pub fn start(scenario: Scenario, seed: u64, broken: bool) -> Self {
        let durable = |_| Server::with("appendonly yes\nappendfsync no");
        let deployment = match scenario {
            Scenario::Single | Scenario::Redisson => {
                Deployment::Servers(scenario.topology(), (0..1).map(durable).collect())
            }
            Scenario::Quorum => {
                Deployment::Servers(Topology::Quorum, (0..3).map(durable).collect())
            }
            _ => Deployment::start(scenario.topology()),
        };
        let file = NamedTempFile::new().unwrap();
        let (history, random) =
            (History::new(file.reopen().unwrap()), fastrand::Rng::with_seed(seed));
        let mut stage = Self {
            workers: Vec::new(),
            scenario,
            broken,
            deployment,
            file,
            store: Server::start(),
            history,
            random,
        };
        stage.workers = (0..WORKERS).map(|_| stage.worker()).collect();
        stage
    }

    fn worker(&mut self) -> Worker {
        let proxies: Vec<_> = match &self.deployment {
            Deployment::Servers(_, servers) => {
                servers.iter().map(|server| Proxy::to(server.port)).collect()
            }
            _ => Vec::new(),
        };
        let urls = if proxies.is_empty() {
            self.deployment.urls()
        } else {
            proxies.iter().map(Proxy::url).collect()
        };
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([self.scenario.name(), format!("--seed={}", self.random.u64(..))])
            .args(self.broken.then_some("--broken"));
        Worker {
            process: Process::spawn(
                command.arg("--worker").arg(self.file.path()).arg(self.store.url()).args(urls),
            ),
            proxies,
        }
    }

    /// Waits until every worker has entered again, and the history has this many leases.
    pub fn await_progress(&mut self, leases: usize) {
        loop {
            let since = now();
            until("every worker makes progress", || {
                assert!(
                    !self.workers.iter_mut().any(|worker| worker.process.has_ended()),
                    "a worker failed"
                );
                self.history.catch_up();
                self.workers
                    .iter()
                    .all(|worker| self.history.latest.get(&worker.process.id()) > Some(&since))
            });
            if self.history.leases.len() >= leases {
                return;
            }
        }
    }

    /// Returns once the fault is healed.
    pub fn inject(&mut self, fault: Fault) {
        let (worker, server) =
            (self.random.usize(..WORKERS), self.random.usize(..self.deployment.servers().len()));
        let pause = ms(self.random.u64(50..2 * TTL_MS));
        let proxy = || &self.workers[worker].proxies[server];
        let during = |set: &dyn Fn(bool), pause| {
            set(true);
            sleep(pause);
            set(false);
        };
        let (process, servers) = (&self.workers[worker].process, self.deployment.servers());
        match fault {
            Fault::KillWorker => self.workers[worker] = self.worker(),
            Fault::FreezeWorker => {
                during(&|on| if on { process.freeze() } else { process.thaw() }, pause)
            }
            Fault::FreezeServer => {
                // Too short to start a failover, where there can be one.
                let pause = if self.workers[worker].proxies.is_empty() { pause / 5 } else { pause };
                during(
                    &|on| if on { servers[server].freeze() } else { servers[server].thaw() },
                    pause,
                );
            }
            Fault::FlushScripts => {
                servers.iter().for_each(|server| server.run(&["SCRIPT", "FLUSH"]))
            }
            Fault::CloseConnections => ["normal", "pubsub"]
                .iter()
                .for_each(|kind| servers[server].run(&["CLIENT", "KILL", "TYPE", kind])),
            Fault::StrandLink => proxy().strand(),
            Fault::SilenceLink => during(&|on| proxy().set_silent(on), pause),
            Fault::DelayLink => {
                during(&|on| proxy().set_delay(if on { pause / 3 } else { ms(0) }), pause)
            }
            Fault::DropReply => {
                proxy()
                    .set_trap(self.random.choice(["acquire", "release"]).unwrap(), Trap::DropReply);
                until("a reply is dropped", || self.broken || proxy().is_trap_sprung());
            }
            Fault::Restart | Fault::PlannedFailover | Fault::KillPrimary | Fault::Reshard => {
                self.rearrange(fault, server)
            }
        }
    }

    fn rearrange(&mut self, fault: Fault, server: usize) {
        let key = self.random.choice(all_keys()).unwrap();
        match &mut self.deployment {
            Deployment::Servers(_, servers) => {
                servers[server].restart();
                until("the server has loaded", || {
                    servers[server].try_query::<u64>(&["DBSIZE"]).is_ok()
                });
            }
            Deployment::Sentinel(set) => {
                let old = set.primary();
                if fault == Fault::PlannedFailover {
                    set.fail_over();
                } else {
                    set.servers[old].kill();
                    until("a replica is promoted", || set.primary() != old);
                    let primary = set.servers[set.primary()].port;
                    set.servers[old].restart_with(&format!("replicaof 127.0.0.1 {primary}"));
                }
                set.settle();
            }
            Deployment::Cluster(cluster) => {
                let old = cluster.owner(&key);
                if fault == Fault::Reshard {
                    cluster.move_slot(&key, || sleep(ms(100)));
                } else if fault == Fault::PlannedFailover {
                    cluster.fail_over(old);
                } else {
                    cluster.nodes[old].kill();
                    until("a replica is promoted", || cluster.nodes[(old + 3) % 6].is_primary());
                    cluster.nodes[old].restart();
                }
                cluster.settle();
            }
            _ => {}
        }
    }

    /// No key is stuck, while the workers go on.
    pub async fn take_every_key(&self) -> Result<()> {
        let client = self.scenario.client(&self.deployment.urls());
        for key in all_keys() {
            client
                .lock(key)
                .retry(ms(5))
                .wait(PATIENCE)
                .run(async {})
                .await
                .context("no progress after healing")?;
        }
        Ok(())
    }

    /// Gives the keys that outlast the workers by more than their leases.
    pub fn stop(&mut self) -> Vec<String> {
        self.workers.iter_mut().for_each(|worker| worker.process.say("stop"));
        assert!(
            self.workers.iter_mut().all(|worker| worker.process.wait().success()),
            "a worker failed"
        );
        self.history.catch_up();
        let start = Instant::now();
        loop {
            let keys = self.deployment.servers().iter().flat_map(Server::keys);
            let left: Vec<_> = keys
                .filter(|key| key != "lockattr:fence" && !key.starts_with("redisson_lock_token:"))
                .collect();
            if left.is_empty() || start.elapsed() > ms(3 * TTL_MS) {
                return left;
            }
            sleep(ms(20));
        }
    }
}
