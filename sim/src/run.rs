//! The loop that steps one run's hosts, from the storm through to the last check.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use turmoil::Sim;

use crate::faults::Faults;
use crate::history::{Sickness, Summary};
use crate::process;
use crate::roles::{SHORT_LIFE, SICKNESS};
use crate::scenario::{SALE_WORK, SETTLING, Scenario, ms};
use crate::server;
use crate::server::postgres::{self, Database, Instance};
use crate::world::{Phase, World, client_host, sentinel_host, server_host};

/// For how long calls go on in the calm, and how long the last of them may then take.
const CALM: Duration = ms(1000);
const PROGRESS: Duration = ms(30_000);

/// What is left this long after the last call is left and the last span that it asked to keep is left for good:
/// the releases in doubt have been repeated.
const TIDYING: Duration = ms(400);
const REPEATING: Duration = ms(4000);

struct Run<'a> {
    world: Rc<World>,
    sim: Sim<'a>,
    faults: Faults,
}

impl Run<'_> {
    /// False if `is_done` does not come in time, or a check fails.
    fn step_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let end = self.world.now() + limit;
        while !is_done(self) && self.world.now() < end && !self.world.history.borrow().has_failed()
        {
            let now = self.sim.elapsed();
            self.world.state.borrow_mut().now = now;
            self.world
                .servers
                .iter()
                .chain(&self.world.sentinels)
                .for_each(|server| server.borrow_mut().elapsed = now);
            for server in &self.world.servers {
                server.borrow_mut().replicate(&self.world.servers, self.world.scenario.latency * 2);
                let error = server.borrow_mut().script_error.take();
                self.world.check(error.is_none(), || {
                    format!("a script or a statement failed: {error:?}")
                });
            }
            self.faults.step(&self.world, &mut self.sim);
            if now.as_millis().is_multiple_of(50) {
                self.world.check_dead_waiters();
                self.world.check_deadlocks();
                self.world.check_gaps();
            }
            let stepped = self.sim.step();
            self.world.check(stepped.is_ok(), || format!("a host failed: {stepped:?}"));
        }
        is_done(self)
    }

    fn enter(&mut self, phase: Phase, length: Duration) {
        self.world.note(format!("{phase:?} begins"));
        self.world.state.borrow_mut().phase = phase;
        self.step_until(length, |_| false);
    }

    fn sicken_a_host(&mut self) {
        let world = self.world.clone();
        let sickness =
            [Sickness::Crashes, Sickness::FailsAtOnce][(world.scenario.seed / 3 % 2) as usize];
        world.note(format!("host 0 is sick: {sickness:?}"));
        world.history.borrow_mut().roles.sickness = Some(sickness);
        for _ in 0..SICKNESS.as_millis() / SHORT_LIFE.as_millis() {
            if sickness == Sickness::Crashes {
                self.faults.crash_and_restart(0, &world, &mut self.sim);
            }
            self.step_until(SHORT_LIFE, |_| false);
        }
        world.history.borrow_mut().roles.sickness = None;
    }

    fn play(&mut self) {
        let world = self.world.clone();
        self.enter(Phase::Storm, world.scenario.storm);
        self.enter(Phase::Settling, Duration::ZERO);
        self.step_until(PROGRESS, |run| run.faults.are_over());
        if world.scenario.has_roles {
            self.step_until(SETTLING, |_| false);
            self.sicken_a_host();
        }
        if !world.history.borrow().struck.is_empty() || world.scenario.has_roles {
            self.step_until(SETTLING, |_| false);
        } else if let Some(rush) = world.scenario.rush {
            // Each turn is a body and a hand-off, with a few more round trips for replicas or votes.
            let turn = SALE_WORK + world.scenario.latency * 6 + ms(6);
            let sales = world.history.borrow().sales;
            world.check(turn * sales >= world.scenario.storm / 2, || {
                format!("the rush made only {sales} sales")
            });
            self.step_until(rush.patience, |_| false);
        }
        let now = world.now();
        world.state.borrow_mut().calm_since = now;
        self.enter(Phase::Calm, CALM);
        if world.scenario.has_roles {
            world.check_roles();
        }
        self.enter(Phase::Draining, Duration::ZERO);
        let processes = || world.state.borrow().processes.clone();
        let has_drained = self.step_until(PROGRESS, |_| {
            processes().iter().all(|(_, workers)| *workers == 0)
                && world.history.borrow().open.is_empty()
        });
        world.check(has_drained, || {
            format!("no progress: {} still wait", world.history.borrow().open_calls())
        });
        let kept = world.history.borrow().all_kept_until.saturating_sub(world.now());
        self.step_until(kept + TIDYING, |_| world.leftovers().is_empty());
        world.check(world.leftovers().is_empty(), || {
            format!("left on a server: {:?}", world.leftovers())
        });

        self.enter(Phase::Ending, Duration::ZERO);
        // Each process keeps its main task.
        let tasks =
            || processes().into_iter().map(|(process, _)| simulated_system::tasks_of(process));
        let is_empty = |_: &Self| tasks().all(|tasks| tasks.len() == 1);
        let has_ended = self.step_until(REPEATING.max(world.silence_left()), is_empty);
        world.check(has_ended, || {
            format!("a client that was dropped still has tasks: {:?}", Vec::from_iter(tasks()))
        });
    }
}

pub fn run(seed: u64, instance: Option<&Instance>) -> Summary {
    let mut random = Rng::with_seed(!seed);
    simulated_system::reset(random.u64(..));
    let world = World::new(Scenario::new(seed, instance.is_some()), &mut random);
    world.servers[0].borrow_mut().database =
        instance.map(|instance| Database::new(instance, world.scenario.is_deaf));
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .simulation_duration(Duration::MAX)
        .min_message_latency(Duration::ZERO)
        .max_message_latency(world.scenario.latency)
        .tcp_capacity(4096)
        .enable_random_order()
        .build();
    sim.set_message_latency_curve(2.0);
    let servers =
        world.servers.iter().enumerate().map(|(index, server)| (server_host(index), server));
    for (host, server) in servers.chain(
        world.sentinels.iter().enumerate().map(|(index, server)| (sentinel_host(index), server)),
    ) {
        let server = server.clone();
        if instance.is_some() {
            sim.host(host, move || postgres::listen(server.clone()));
        } else {
            sim.host(host, move || server::listen(server.clone()));
        }
    }
    for index in 0..world.scenario.clients {
        let world = world.clone();
        sim.host(client_host(index), move || process::run(world.clone(), index));
    }
    let mut run = Run { world: world.clone(), sim, faults: Faults::new(random.fork()) };
    run.play();
    let summary = world.history.borrow().summary(&world.scenario);
    drop(run);
    summary
}
