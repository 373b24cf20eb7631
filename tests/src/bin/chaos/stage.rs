//! The servers and workers of one scenario, and the faults that befall them.

use std::process::Command;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result};
use lockattr_tests::{
    Deployment, PATIENCE, Postgres, Process, Proxy, Server, Topology, Trap, ms, until,
};
use tempfile::NamedTempFile;

use crate::history::{History, now};
use crate::scenario::{Fault, Scenario};
use crate::worker::{TTL_MS, all_keys};

const WORKERS: usize = 4;

/// The tables that an operator meddles with. The first is the likeliest.
const TABLES: [&str; 6] = ["locks", "locks", "holders", "waiters", "clients", "counter"];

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
            Scenario::PostgresStandby => {
                let primary = Postgres::start();
                let standby = primary.synchronous_standby();
                Deployment::Postgres(vec![primary, standby])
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
            Deployment::Postgres(servers) => vec![Proxy::to(servers[0].port)],
            Deployment::PgBouncer(pooler, _) => vec![Proxy::to(pooler.port)],
            _ => Vec::new(),
        };
        let urls = if proxies.is_empty() {
            self.deployment.urls()
        } else if self.scenario.is_postgres() {
            vec![Postgres::url_at(proxies[0].port)]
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
        let (worker, server) = (
            self.random.usize(..WORKERS),
            self.random.usize(..self.deployment.servers().len().max(1)),
        );
        let pause = ms(self.random.u64(50..2 * TTL_MS));
        let proxy = || &self.workers[worker].proxies[server];
        let during = |set: &dyn Fn(bool), pause| {
            set(true);
            sleep(pause);
            set(false);
        };
        let (process, servers) = (&self.workers[worker].process, self.deployment.servers());
        let postgres = self.deployment.postgres();
        match fault {
            Fault::KillWorker => self.workers[worker] = self.worker(),
            Fault::FreezeWorker => {
                during(&|on| if on { process.freeze() } else { process.thaw() }, pause)
            }
            Fault::FreezeServer if postgres.is_some() => {
                during(&|on| postgres.unwrap().set_frozen(on), pause)
            }
            Fault::CloseConnections if postgres.is_some() => postgres.unwrap().close_connections(),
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
                // A lone request for a free lock has only its key and token.
                let texts = if postgres.is_some() {
                    ["exchange", "mutex"]
                } else {
                    ["exchange", "release"]
                };
                proxy().set_trap(self.random.choice(texts).unwrap(), Trap::DropReply);
                until("a reply is dropped", || self.broken || proxy().is_trap_sprung());
            }
            Fault::DeleteRows => {
                let delete =
                    format!("DELETE FROM lockattr.{}", self.random.choice(TABLES).unwrap());
                // It can lose a deadlock to a worker's statement.
                until("the rows are deleted", || postgres.unwrap().try_query(&delete).is_ok());
            }
            Fault::LockRows => {
                let (table, seconds) = (self.random.choice(TABLES).unwrap(), pause.as_secs_f64());
                postgres.unwrap().query(&format!(
                    "BEGIN; SELECT FROM lockattr.{table} LIMIT 5 FOR UPDATE SKIP LOCKED; SELECT pg_sleep({seconds}); COMMIT"
                ));
            }
            Fault::SlowDisk => {
                let flush = ms(self.random.u64(10..=100));
                during(&|on| postgres.unwrap().set_flush(on.then_some(flush)), pause)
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
            Deployment::Postgres(servers) if fault == Fault::KillPrimary => {
                drop(servers.remove(0));
                servers[0].promote();
                let standby = servers[0].synchronous_standby();
                self.workers
                    .iter()
                    .for_each(|worker| worker.proxies[0].set_target(servers[0].port));
                servers.push(standby);
            }
            Deployment::Postgres(servers) => servers[0].restart(),
            Deployment::PgBouncer(_, server) => server.restart(),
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
        // Rows outlast their leases until some client sweeps, which none is left to do.
        if let Some(server) = self.deployment.postgres() {
            until("the leases have ended", || {
                server
                    .query("SELECT lockattr.sweep_expired(); SELECT count(*) FROM lockattr.locks")
                    .ends_with("\n0")
            });
        }
        let start = Instant::now();
        loop {
            let left: Vec<_> = self
                .deployment
                .keys()
                .into_iter()
                .filter(|key| {
                    !key.ends_with("lockattr:fence") && !key.starts_with("redisson_lock_token:")
                })
                .collect();
            if left.is_empty() || start.elapsed() > ms(3 * TTL_MS) {
                return left;
            }
            sleep(ms(20));
        }
    }
}
