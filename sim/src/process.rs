//! The client processes, and when their workers make which calls.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use lockattr::{Client, LockError, Protocol};
use simulated_system::reached;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::call::{Body, Call, Form};
use crate::rings;
use crate::scenario::{
    LONGEST_TTL, Rush, SALE, SALE_WORK, STEADY, STEADY_WAIT, Scenario, Topology, ms,
};
use crate::server::{PORT, postgres};
use crate::workload::Worker;
use crate::world::{Phase, World, sentinel_host, server_host};

impl Worker {
    /// Once the storm is over, it goes on at a rate that the key can serve.
    async fn rush(self, host: usize, rush: Rush) {
        let wait = if rush.is_dropped { Duration::MAX } else { rush.patience };
        let is_batched = self.world.scenario.batched > 0.0;
        let call =
            Call { ttl: LONGEST_TTL, work: SALE_WORK, is_batched, ..Call::plain(SALE, wait) };
        let mut next = Instant::now();
        while self.world.phase() < Phase::Draining {
            let (worker, call) = (self.clone(), call.clone());
            self.world.state.borrow_mut().processes[host].1 += 1;
            self.spawn(async move {
                let is_calm = worker.world.phase() >= Phase::Calm;
                let limit = if rush.is_dropped { rush.patience } else { ms(60_000) };
                let has_ended = timeout(limit, worker.make(call)).await.is_ok();
                worker
                    .world
                    .check(has_ended || !is_calm, || "a sale timed out after the rush".into());
                worker.world.state.borrow_mut().processes[host].1 -= 1;
            });
            next = if self.world.phase() == Phase::Storm {
                next + rush.gap
            } else {
                // The clients take turns.
                let round = ms(100) * self.world.scenario.clients as u32;
                let since_own =
                    (self.world.now() + ms(100) * host as u32).as_millis() % round.as_millis();
                Instant::now() + round - ms(since_own as u64)
            };
            // In steps, so that it does not keep the client once the run ends.
            while Instant::now() < next && self.world.phase() < Phase::Draining {
                sleep_until(next.min(Instant::now() + ms(100))).await;
            }
        }
    }

    /// Each client calls every 4 ms, whether or not its earlier calls have ended, and each key is wanted once a second.
    async fn steady(self, host: usize) {
        for key in (0..250).cycle().take_while(|_| self.world.phase() == Phase::Storm) {
            let call = Call::plain(&format!("{STEADY}{host}:{key}"), STEADY_WAIT);
            let worker = self.clone();
            self.spawn(async move {
                worker.make(Call { ttl: LONGEST_TTL, work: SALE_WORK, ..call }).await
            });
            sleep(ms(4)).await;
        }
    }

    async fn cross(self, host: usize, mut random: Rng) {
        while self.world.phase() < Phase::Draining {
            let outer = random.usize(..rings::KEYS.len());
            let inner = (outer + random.usize(1..rings::KEYS.len())) % rings::KEYS.len();
            self.make(Call { body: Body::Cross(inner), ..self.on_a_ring(outer, random.u64(..)) })
                .await;
            sleep(ms(random.u64(..30))).await;
        }
        self.world.state.borrow_mut().processes[host].1 -= 1;
    }

    /// Neither `drain` nor `shutdown` may end early while a body that outlives its caller is running.
    async fn wind_down(&self, is_shutdown: bool) {
        let finishing = || {
            let running = &self.world.history.borrow().running;
            let mut own = running.iter().filter(|(_, (process, _))| *process == self.process);
            own.find(|(_, (_, call))| call.form == Form::Finishing).map(|(id, _)| *id)
        };
        let (began, had_body) = (Instant::now(), finishing().is_some());
        let is_over = if is_shutdown {
            // Its own bound is longer than this.
            timeout(ms(50), self.client.shutdown()).await.is_ok() && began.elapsed() <= ms(50)
        } else {
            self.client.drain(ms(50)).await
        };
        if is_over && had_body {
            reached("a drain waits for a body");
        }
        let left = finishing().filter(|_| is_over);
        self.world.check(left.is_none(), || format!("a drain ended while {left:?} was running"));
    }

    async fn work(self, host: usize, mut random: Rng) {
        while self.world.phase() < Phase::Draining {
            let may_nap = self.world.scenario.has_naps && self.world.phase() == Phase::Storm;
            self.make(Call::random(&self.world.scenario, may_nap, &mut random)).await;
            if random.u8(..200) == 0 {
                self.wind_down(random.bool()).await;
            }
            // Roles take long to settle, and a full load meanwhile would only slow the run.
            let is_idle = self.world.scenario.has_roles && self.world.phase() == Phase::Settling;
            sleep(ms(random.u64(..if is_idle { 200 } else { 3 }))).await;
        }
        self.world.state.borrow_mut().processes[host].1 -= 1;
    }
}

fn client(scenario: &Scenario) -> Result<Client, LockError> {
    let query = if scenario.is_deaf { "?protocol=resp2" } else { "" };
    let url = |index| format!("redis://{}:{PORT}{query}", server_host(index));
    match scenario.topology {
        Topology::Single => Client::open(&url(0)),
        Topology::Redisson => Client::builder(url(0)).protocol(Protocol::Redisson).build(),
        Topology::Quorum => Client::quorum((0..3).map(url)),
        Topology::Postgres => Client::open(&format!(
            "postgres://postgres@{}:{}/{}?sslmode=disable",
            server_host(0),
            postgres::PORT,
            postgres::DATABASE
        )),
        // It learns of the third.
        Topology::Sentinel => Client::open(&format!(
            "redis+sentinel://{}:{PORT},{}:{PORT}/main",
            sentinel_host(0),
            sentinel_host(1)
        )),
    }
}

pub async fn run(world: Rc<World>, host: usize) -> turmoil::Result {
    let process = simulated_system::new_process();
    world.state.borrow_mut().processes[host] =
        (process, world.scenario.workers + world.scenario.crossers);
    let main = async {
        // Until the servers listen.
        sleep(ms(5)).await;
        let worker = Worker { client: client(&world.scenario)?, world: world.clone(), process };
        for _ in 0..world.scenario.workers {
            worker.spawn(
                worker.clone().work(host, Rng::with_seed(simulated_system::random().into())),
            );
        }
        for _ in 0..world.scenario.crossers {
            worker.spawn(
                worker.clone().cross(host, Rng::with_seed(simulated_system::random().into())),
            );
        }
        if let Some(rush) = world.scenario.rush {
            worker.spawn(worker.clone().rush(host, rush));
        }
        if world.scenario.has_roles {
            worker.stand_for_roles(host);
        }
        if world.scenario.has_stall {
            worker.spawn(worker.clone().steady(host));
        }
        while world.phase() < Phase::Ending {
            sleep(ms(100)).await;
        }
        drop(worker);
        std::future::pending().await
    };
    simulated_system::within((process, false), main).await
}
