//! The hosts of one run, and its phase.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use crate::history::History;
use crate::scenario::{Fault, Scenario, Topology, ms};
use crate::server::postgres::Database;
use crate::server::{Server, Shared, View};

/// The longest that the renewal of a long lease waits on a silent connection is 30 s. It can be sent there
/// until one timeout has shown the silence, and another timeout ends it.
const SLOWEST_RENEWAL: Duration = ms(32_000);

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
    pub fn new(scenario: Scenario, random: &mut Rng) -> Rc<Self> {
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
    pub fn silence_left(&self) -> Duration {
        let history = self.history.borrow();
        let silences = |fault: &Fault| {
            matches!(fault, Fault::LostReplies | Fault::Partition | Fault::Failover)
        };
        if !history.struck.iter().any(silences) {
            return Duration::ZERO;
        }
        (history.links_heal_at + SLOWEST_RENEWAL).saturating_sub(self.now())
    }

    pub fn check_deadlocks(&self) {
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
