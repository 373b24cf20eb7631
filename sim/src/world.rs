//! The hosts of one run, and the loop that steps them from the storm through to the last check.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use turmoil::Sim;

use crate::faults::Faults;
use crate::history::{History, Summary};
use crate::process;
use crate::scenario::{Fault, SETTLING, Scenario, Topology, ms};
use crate::server::postgres::{self, Database, Instance};
use crate::server::{self, Server, Shared, View};

/// For how long calls go on in the calm, and how long the last of them may then take.
const CALM: Duration = ms(1000);
const PROGRESS: Duration = ms(30_000);

/// What is left this long after the last call is left and the last span that it asked to keep is left for good:
/// the releases in doubt have been repeated.
const TIDYING: Duration = ms(400);
const REPEATING: Duration = ms(4000);

/// The longest that the renewal of a long lease waits on a silent connection, with the timeout that ends it.
const SLOWEST_RENEWAL: Duration = ms(31_000);

#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
pub enum Phase {
    Storm,
    Settling,
    /// Every call must now end as it would with no fault.
    Calm,
    /// No more calls start.
    Draining,
    /// The clients are dropped.
    Ending,
}

pub struct World {
    pub scenario: Scenario,
    pub servers: Vec<Shared>,
    pub sentinels: Vec<Shared>,
    pub history: RefCell<History>,
    pub state: RefCell<State>,
}

pub struct State {
    pub now: Duration,
    pub phase: Phase,
    pub calm_since: Duration,
    /// The server that the sentinels' majority names.
    pub primary: usize,
    /// Each client host's current process, and how many of its workers have yet to end.
    pub processes: Vec<(usize, usize)>,
}

pub fn server_host(index: usize) -> String {
    format!("server{index}")
}

pub fn sentinel_host(index: usize) -> String {
    format!("sentinel{index}")
}

pub fn client_host(index: usize) -> String {
    format!("client{index}")
}

impl World {
    fn new(scenario: Scenario, random: &mut Rng) -> Rc<Self> {
        let is_sentinel = scenario.topology == Topology::Sentinel;
        let is_quorum = scenario.topology == Topology::Quorum;
        let replicas = if is_sentinel { 2 } else { usize::from(scenario.has_replica()) };
        let count = if is_quorum { 3 } else { 1 + replicas };
        // Replicas copy expiries as times of day, so a set of them has one clock.
        let drift = |random: &mut Rng| scenario.drift * if random.bool() { 1.0 } else { -1.0 };
        let shared = drift(random);
        let servers: Vec<_> = (0..count)
            .map(|_| Server::new(random.u64(..), if replicas > 0 { shared } else { drift(random) }))
            .collect();
        servers.iter().for_each(|server| server.borrow_mut().is_sharded = scenario.is_sharded);
        let sentinels: Vec<_> =
            (0..if is_sentinel { 3 } else { 0 }).map(|_| Server::new(0, 0.0)).collect();
        for (index, sentinel) in sentinels.iter().enumerate() {
            sentinel.borrow_mut().view = Some(View {
                name: sentinel_host(index),
                peers: (0..3).filter(|peer| *peer != index).map(sentinel_host).collect(),
                epoch: 0,
                primary: (server_host(0), true),
                replicas: (1..3).map(|replica| (server_host(replica), true, true)).collect(),
            });
        }
        for index in 1..=replicas {
            servers[0].borrow_mut().adopt(index, &mut servers[index].borrow_mut());
        }
        let state = State {
            now: Duration::ZERO,
            phase: Phase::Storm,
            calm_since: Duration::MAX,
            primary: 0,
            processes: vec![(0, 1); scenario.clients],
        };
        Rc::new(Self {
            scenario,
            servers,
            sentinels,
            history: RefCell::default(),
            state: RefCell::new(state),
        })
    }

    pub fn now(&self) -> Duration {
        self.state.borrow().now
    }

    pub fn phase(&self) -> Phase {
        self.state.borrow().phase
    }

    pub fn calm_since(&self) -> Duration {
        self.state.borrow().calm_since
    }

    pub fn note(&self, text: String) {
        self.history.borrow_mut().note(self.now(), text);
    }

    pub fn check(&self, holds: bool, complaint: impl FnOnce() -> String) {
        if !holds {
            let complaint = complaint();
            self.history.borrow_mut().fail(self.now(), complaint);
        }
    }

    /// For how much longer a renewal can be waiting on a connection that a fault has silenced for good.
    fn silence_left(&self) -> Duration {
        let history = self.history.borrow();
        let silences = |fault: &Fault| matches!(fault, Fault::LostReplies | Fault::Partition);
        if !history.struck.iter().any(silences) {
            return Duration::ZERO;
        }
        (history.links_heal_at + SLOWEST_RENEWAL).saturating_sub(self.now())
    }

    fn check_deadlocks(&self) {
        let calm_since =
            if self.scenario.faults.is_empty() { Duration::ZERO } else { self.calm_since() };
        if self.now().saturating_sub(calm_since) > ms(2000) {
            let stuck = self.history.borrow().rings.overdue(self.now(), self.scenario.has_queue());
            self.check(stuck.is_empty(), || format!("the deadlock of {stuck:?} was not broken"));
        }
    }

    pub fn database(&self) -> Option<RefMut<'_, Database>> {
        RefMut::filter_map(self.servers[0].borrow_mut(), |server| server.database.as_mut()).ok()
    }

    /// The servers whose word on a lock counts.
    pub fn deciding_servers(&self) -> &[Shared] {
        match self.scenario.topology {
            Topology::Sentinel => std::slice::from_ref(&self.servers[self.state.borrow().primary]),
            _ => &self.servers,
        }
    }
}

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

    fn play(&mut self) {
        let world = self.world.clone();
        self.enter(Phase::Storm, world.scenario.storm);
        self.enter(Phase::Settling, Duration::ZERO);
        self.step_until(PROGRESS, |run| run.faults.are_over());
        if !world.history.borrow().struck.is_empty() || world.scenario.has_roles {
            self.step_until(SETTLING, |_| false);
        } else if let Some(rush) = world.scenario.rush {
            // Each turn is a body and a hand-off, with a few more round trips for replicas or votes.
            let turn = process::SALE_WORK + world.scenario.latency * 6 + ms(6);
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
        let is_empty = |_: &Self| {
            processes().iter().all(|(process, _)| simulated_system::tasks_of(*process) == 1)
        };
        let has_ended = self.step_until(REPEATING.max(world.silence_left()), is_empty);
        world.check(has_ended, || "a client that was dropped still has tasks".into());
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
