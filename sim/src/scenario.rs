//! What a seed chooses: the topology, the load, and which faults are on and how strongly.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// The longest `ttl` of a call on a key that others use too.
pub const LONGEST_TTL: Duration = ms(2500);

/// Once faults stop: the leases of the dead end, clean-up is repeated, and dials come back.
pub const SETTLING: Duration = ms(4500);

/// The key of a rush, and how long its body takes.
pub const SALE: &str = "sale";

pub const SALE_WORK: Duration = ms(4);

/// The keys of a steady load start with this.
pub const STEADY: &str = "item";

/// The least that `span` lasts on a server whose clock is fast, and rounds to milliseconds.
pub fn at_least(span: Duration) -> Duration {
    span.mul_f64(0.99).saturating_sub(ms(2))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Single,
    Redisson,
    Quorum,
    Sentinel,
    Postgres,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A link holds its messages back, and then delivers them.
    Delay,
    /// A link drops its messages in one direction.
    Partition,
    LostReplies,
    /// A published message arrives in the place of a reply.
    StrayReplies,
    LostWakeUps,
    /// Every request that names one key fails, as when its shard is down.
    FailKey,
    PauseClient,
    /// Every client is suspended at once. That takes no simulated time, but the servers' clocks move on.
    Suspend,
    PauseServer,
    /// Each statement or script keeps the server busy for a few ms more, as a slow disk does.
    SlowCommits,
    CrashClient,
    /// On a quorum, a second server also forgets the locks that a majority keeps without it.
    CrashServer,
    /// A single Redis is killed, and comes back empty.
    Restart,
    /// The primary crashes, or is cut off with one sentinel and one client, or a replica crashes.
    Failover,
    /// An operator removes a lock. On PostgreSQL it deletes the key's rows from any one table.
    Force,
    /// An open transaction on PostgreSQL locks a key's rows in any one table.
    LockRows,
}

/// Calls on one key that arrive all through the storm, whether or not the earlier ones have ended.
#[derive(Clone, Copy, Debug)]
pub struct Rush {
    /// The time between two of a client's calls.
    pub gap: Duration,
    /// After this long a call gives up.
    pub patience: Duration,
    /// It does so by being dropped, in its body too, and not by its `wait`.
    pub is_dropped: bool,
}

/// In some seeds the only fault is this stall of the server, under a steady load on many keys. Calls
/// must succeed before it, and again from one `wait` and 2 s after it.
pub const STALL: Range<Duration> = ms(2000)..ms(4000);
pub const STEADY_WAIT: Duration = ms(1500);
pub const RECOVERED: Duration = STALL.end.saturating_add(STEADY_WAIT).saturating_add(ms(2000));

#[derive(Debug)]
pub struct Scenario {
    pub seed: u64,
    pub topology: Topology,
    pub clients: usize,
    pub workers: usize,
    pub keys: usize,
    /// Nearly all calls read, so that a key has many holders.
    pub is_read_mostly: bool,
    /// Nearly all calls have the same `ttl`, so that they can hand a key over.
    pub has_one_ttl: bool,
    /// Its one key is removed again and again, and some turns outlast their confirmation.
    pub is_robbed: bool,
    /// The most that a message takes, one way.
    pub latency: Duration,
    /// How far the servers' clocks are off the clients' rate, at most.
    pub drift: f64,
    /// The share of calls that are dropped at an await.
    pub cancellations: f64,
    /// Some waiting calls are kept for a while without a poll.
    pub has_naps: bool,
    /// The share of calls that are in batched order.
    pub batched: f64,
    pub faults: Vec<Fault>,
    /// The mean time between two faults.
    pub fault_gap: Duration,
    /// Faults start until then.
    pub storm: Duration,
    pub rush: Option<Rush>,
    pub has_stall: bool,
    /// Each client also stands for a leader's role and for shards.
    pub has_roles: bool,
    /// Workers in each client whose nested calls take keys in any order.
    pub crossers: usize,
    /// Clients get no wake-ups: they speak RESP2, or seem to be behind a pooler.
    pub is_deaf: bool,
    pub is_sharded: bool,
}

impl Scenario {
    pub fn new(seed: u64, is_postgres: bool) -> Self {
        use Fault::*;
        let random = &mut Rng::with_seed(seed);
        let topologies = [
            Topology::Single,
            Topology::Single,
            Topology::Redisson,
            Topology::Quorum,
            Topology::Sentinel,
        ];
        let topology =
            if is_postgres { Topology::Postgres } else { topologies[(seed % 5) as usize] };
        let all = [
            Delay,
            Partition,
            LostReplies,
            LostWakeUps,
            PauseClient,
            PauseServer,
            CrashClient,
            CrashServer,
            Failover,
            Force,
            StrayReplies,
            LockRows,
        ];
        let is_fleet =
            seed % 21 == 20 && !matches!(topology, Topology::Redisson | Topology::Quorum);
        let rush = (seed % 7 == 6).then(|| {
            let gap = Duration::from_micros(*random.choice(&[500, 2000]).unwrap());
            let patience = ms(*random.choice(&[150, 1000]).unwrap());
            // A fleet has 2,000 calls waiting.
            let (gap, patience) = if is_fleet { (ms(25), ms(1000)) } else { (gap, patience) };
            Rush { gap, patience, is_dropped: random.bool() }
        });
        // Without faults, a rush is also held to what it serves.
        let share = if rush.is_some() && random.bool() { 0.0 } else { random.f64() };
        let workers = match rush {
            // Their checks of timing assume a server with time to spare, which 50 log-ins at once do not leave.
            Some(_) if is_fleet => 0,
            Some(_) => 3,
            None => *random.choice(&[1, 3, 8, 24, 48]).unwrap(),
        };
        // Without wake-ups, a long queue would not drain in time.
        let may_poll = workers <= 8 && rush.is_none();
        let is_on = |fault: &Fault| match fault {
            // With no other fault, the keys that an operator leaves alone are held to the calm's rules.
            _ if is_postgres && seed.is_multiple_of(4) => matches!(fault, Force | LockRows),
            LockRows if !is_postgres => false,
            Failover => topology == Topology::Sentinel && share > 0.0 && random.f64() < 0.7,
            StrayReplies if !may_poll || is_postgres => false,
            CrashServer if topology == Topology::Sentinel => false,
            CrashServer if topology == Topology::Quorum => share > 0.0,
            _ => random.f64() < share,
        };
        let mut faults: Vec<_> = all.into_iter().filter(is_on).collect();
        if seed % 4 == 1 && !faults.is_empty() {
            faults.push(SlowCommits);
        }
        if seed % 8 == 3 && !faults.is_empty() {
            faults.push(Suspend);
        }
        if seed % 3 == 1 && !is_postgres && !faults.is_empty() {
            faults.push(FailKey);
        }
        let is_alone = matches!(topology, Topology::Single | Topology::Redisson) && seed % 10 != 1;
        if is_alone && rush.is_none() && matches!(seed % 15, 2 | 5) {
            // Holders answer for how soon they notice only while their links are healthy.
            faults = vec![Restart];
        } else if is_alone && faults.contains(&CrashServer) {
            faults.push(Restart);
        }
        // Turns answer for hearing of a loss only while their links are healthy.
        let is_robbed = seed % 11 == 4 && rush.is_none();
        if is_robbed {
            faults = vec![Force];
        }
        let scenario = Self {
            seed,
            has_one_ttl: is_robbed || seed % 4 == 2,
            is_robbed,
            has_stall: false,
            has_roles: seed % 3 == 2 && rush.is_none(),
            topology,
            clients: if is_fleet { 50 } else { random.usize(2..=4) },
            workers,
            is_deaf: may_poll && random.u8(..4) == 0,
            is_sharded: random.u8(..4) == 0,
            keys: if is_robbed { 1 } else { *random.choice(&[1, 3, 12, 200, 2000]).unwrap() },
            is_read_mostly: random.u8(..8) == 0,
            latency: ms(*random.choice(&[0, 1, 1, 2, 5]).unwrap()),
            drift: *random.choice(&[0.0, 0.009]).unwrap(),
            cancellations: *random.choice(&[0.0, 0.05, 0.3]).unwrap(),
            batched: *random.choice(&[0.0, 0.0, 0.4, 0.95]).unwrap(),
            crossers: if is_fleet { 0 } else { *random.choice(&[0, 0, 1, 2]).unwrap() },
            has_naps: seed.is_multiple_of(3),
            faults,
            rush,
            fault_gap: ms(if is_robbed { 40 } else { random.u64(100..1200) }),
            // The longer one outlasts a connection.
            storm: if workers == 1 && random.bool() {
                ms(28_000)
            } else {
                ms(random.u64(3000..7000))
            },
        };
        if seed % 21 != 10 {
            return scenario;
        }
        let (faults, storm) = (vec![PauseServer], RECOVERED + ms(1500));
        Self { has_stall: true, workers: 0, crossers: 0, faults, storm, ..scenario }
    }

    /// The single server has a replica, of which the clients' URL says nothing.
    pub fn has_replica(&self) -> bool {
        self.topology == Topology::Single && self.seed % 10 == 1 && self.reads_info()
    }

    /// A client that speaks RESP2 to one address takes it for a proxy, and does not send `INFO`.
    pub fn reads_info(&self) -> bool {
        !self.is_deaf
    }

    /// What the library puts before each key by default.
    pub fn prefix(&self) -> &'static str {
        match self.topology {
            Topology::Redisson | Topology::Postgres => "",
            _ => "lock:",
        }
    }

    pub fn has_queue(&self) -> bool {
        matches!(self.topology, Topology::Single | Topology::Sentinel | Topology::Postgres)
    }
}
