//! What happened in one run: the trace, its digest, and who was inside each lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::call::Call;
use crate::reach;
use crate::rings::Rings;
use crate::scenario::{Fault, Scenario};

/// How many of the last events a failure shows.
pub static TRACE: AtomicUsize = AtomicUsize::new(150);

#[derive(Default)]
pub struct History {
    digest: DefaultHasher,
    trace: VecDeque<(Duration, String)>,
    faults: Vec<(Duration, String)>,
    failure: Option<String>,
    pub calls: u64,
    pub acquisitions: u64,
    pub losses: u64,
    /// Turns that had their key from the turn before.
    pub passes: u64,
    /// The rush's calls that ran to their end, in the second half of the storm.
    pub sales: u32,
    crashes: BTreeMap<usize, Duration>,
    /// When the clients were suspended, and for how long.
    suspensions: Vec<(Duration, Duration)>,
    pub has_failed_over: bool,
    /// The faults that have started so far.
    pub struck: Vec<Fault>,
    /// The end of the last fault that can keep a client from hearing its server.
    pub links_heal_at: Duration,
    /// When the server was down, before it last came back empty.
    pub outage: Option<Range<Duration>>,
    /// When each process first had a lock, by which time it knew its server.
    pub first_entries: BTreeMap<usize, Duration>,
    /// Keys that an operator removed or a restart lost, and when.
    pub removals: Vec<(String, Duration)>,
    /// Keys whose rows an operator has locked. An empty one stands for all.
    pub blocked: BTreeSet<String>,
    pub grants_to_the_dead: BTreeSet<String>,
    /// The calls that have begun and not ended.
    pub open: BTreeSet<u64>,
    /// Every call and when it began, by its number less one.
    pub asked: Vec<Rc<Call>>,
    pub beginnings: Vec<Duration>,
    /// The bodies that are running, each with its process.
    pub running: BTreeMap<u64, (usize, Rc<Call>)>,
    /// Keys whose handle has not been resumed.
    pub detached: BTreeSet<String>,
    /// When the last `min_hold`, cooldown, lock delay or handle ends.
    pub all_kept_until: Duration,
    pub rings: Rings,
    pub roles: Roles,
    pub rooms: BTreeMap<String, Room>,
}

#[derive(Default)]
pub struct Roles {
    pub started: u64,
    /// By its number, the key, host and token of each piece of work that is running.
    pub working: BTreeMap<u64, (String, usize, String)>,
    /// The token that each host's watch gave last.
    pub watched: BTreeMap<usize, Option<String>>,
    /// That of the first host, while it lasts.
    pub sickness: Option<Sickness>,
    /// When the last work on each key ended.
    pub last_worked: BTreeMap<String, Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sickness {
    Crashes,
    FailsAtOnce,
}

/// One key.
#[derive(Default)]
pub struct Room {
    inside: Vec<Guest>,
    /// The calls that wait for it in arrival order.
    pub waiting: BTreeMap<u64, Waiter>,
    /// The highest fence, and the acquisition that drew it.
    pub fence: (i64, u64),
    /// Until when `min_hold` or a cooldown keeps others out.
    pub kept_until: Duration,
    /// The lock delays that keep a place in it, each by the call that had the hold.
    delays: BTreeMap<u64, Delay>,
    /// After this, no call that has ended has a reason to keep it.
    pub may_be_kept_until: Duration,
    /// When a call on it last ended before its body did.
    pub last_departure: Option<Duration>,
    /// When a call that inherited it last ended.
    pub last_nested_end: Duration,
    pub run: Run,
}

/// How often an overloaded line has passed callers over so far.
pub fn overloads() -> u64 {
    simulated_system::times_reached("an overloaded line passes callers over")
}

pub struct Waiter {
    pub wait: Range<Duration>,
    pub arrived: Duration,
    pub limit: usize,
    /// How often an overloaded line had passed callers over when it began.
    pub overloads: u64,
}

/// The turns that have had a key from one another.
#[derive(Default)]
pub struct Run {
    pub began: Duration,
    /// That of the last turn.
    pub token: String,
}

#[derive(Clone, Copy)]
pub struct Delay {
    pub until: Duration,
    pub limit: usize,
}

struct Guest {
    call: u64,
    limit: usize,
    /// The least limit among those who were inside before it and have been polled since, and who
    /// they are. Each of them held the key at the moment when this one entered.
    beside: (usize, Vec<u64>),
    has_left: bool,
}

impl Room {
    pub fn enter(&mut self, call: u64, limit: usize) {
        self.inside.push(Guest { call, limit, beside: (limit, Vec::new()), has_left: false });
    }

    /// Gives a call with which this poll proves an overlap. A body that lost its lease and is never
    /// polled again overlaps with nobody.
    pub fn poll(&mut self, call: u64) -> Option<u64> {
        let at = self.inside.iter().position(|guest| guest.call == call)?;
        let limit = self.inside[at].limit;
        self.inside[at + 1..].iter_mut().find_map(|later| {
            let (least, others) = &mut later.beside;
            others.extend((!others.contains(&call)).then_some(call));
            *least = limit.min(*least);
            (others.len() >= *least).then_some(later.call)
        })
    }

    pub fn delay(&mut self, holder: u64, delay: Delay) {
        let longest = self.delays.entry(holder).or_insert(delay);
        longest.until = longest.until.max(delay.until);
    }

    /// Whether lock delays leave no place for a call with this limit.
    pub fn is_delayed(&mut self, limit: usize, now: Duration) -> bool {
        self.delays.retain(|_, delay| now < delay.until);
        self.delays.len() >= self.delays.values().map(|delay| delay.limit).fold(limit, usize::min)
    }

    /// The servers have lost the key, so nothing keeps others out.
    pub fn open(&mut self) {
        self.kept_until = Duration::ZERO;
        self.delays.clear();
    }

    pub fn leave(&mut self, call: u64) {
        self.inside
            .iter_mut()
            .filter(|guest| guest.call == call)
            .for_each(|guest| guest.has_left = true);
        let gone = self.inside.iter().take_while(|guest| guest.has_left).count();
        self.inside.drain(..gone);
    }
}

#[derive(Default)]
pub struct Summary {
    pub reached: reach::Counts,
    pub counts: [u64; 6],
    pub digest: u64,
    pub failure: Option<String>,
}

impl History {
    /// Calls are numbered from 1, in the order in which they were made.
    pub fn call(&self, id: u64) -> &Rc<Call> {
        &self.asked[id as usize - 1]
    }

    pub fn note(&mut self, now: Duration, text: String) {
        (now, &text).hash(&mut self.digest);
        if self.failure.is_some() {
            return;
        }
        if !text.starts_with('#') {
            self.faults.push((now, text.clone()));
        }
        if self.trace.len() == TRACE.load(Relaxed) {
            self.trace.pop_front();
        }
        self.trace.push_back((now, text));
    }

    pub fn fail(&mut self, now: Duration, complaint: String) {
        self.failure.get_or_insert(format!("at {now:?}, {complaint}"));
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn strike(&mut self, fault: Fault, end: Duration) {
        self.struck.push(fault);
        if !matches!(fault, Fault::Restart | Fault::Force | Fault::LostWakeUps | Fault::CrashClient)
        {
            self.links_heal_at = self.links_heal_at.max(end);
        }
    }

    /// No fault so far can have delayed or failed a request.
    pub fn links_were_healthy(&self) -> bool {
        let is_harmless =
            |fault: &Fault| matches!(fault, Fault::Force | Fault::LostWakeUps | Fault::CrashClient);
        self.struck.iter().all(is_harmless)
    }

    /// The keys that have been removed or lost since then, and when.
    pub fn removals_since(&self, since: Duration) -> &[(String, Duration)] {
        &self.removals[self.removals.partition_point(|(_, at)| *at < since)..]
    }

    /// What the servers keep now ends that much sooner in simulated time.
    pub fn suspended(&mut self, now: Duration, length: Duration) {
        self.suspensions.push((now, length));
        for room in self.rooms.values_mut() {
            room.kept_until = room.kept_until.saturating_sub(length);
            for delay in room.delays.values_mut() {
                delay.until = delay.until.saturating_sub(length);
            }
        }
    }

    pub fn suspended_since(&self, since: Duration) -> Duration {
        self.suspensions.iter().filter(|(at, _)| since < *at).map(|(_, length)| *length).sum()
    }

    pub fn crashed(&mut self, process: usize, now: Duration) {
        self.crashes.insert(process, now);
    }

    pub fn crash_of(&self, process: usize) -> Option<Duration> {
        self.crashes.get(&process).copied()
    }

    pub fn open_calls(&self) -> String {
        format!("{:?}", self.open)
    }

    pub fn room(&mut self, name: &str) -> &mut Room {
        self.rooms.entry(name.to_owned()).or_default()
    }

    pub fn summary(&self, scenario: &Scenario) -> Summary {
        let lines = |events: &mut dyn Iterator<Item = &(Duration, String)>| -> String {
            events.map(|(at, text)| format!("{:>7} ms  {text}\n", at.as_millis())).collect()
        };
        let report = |failure| {
            let (faults, trace) = (lines(&mut self.faults.iter()), lines(&mut self.trace.iter()));
            format!(
                "{scenario:?}\nFaults:\n{faults}Last events:\n{trace}Seed {} failed {failure}",
                scenario.seed
            )
        };
        let faults = self.struck.len() as u64;
        let counts =
            [self.calls, self.acquisitions, self.losses, faults, self.passes, self.rings.broken];
        Summary {
            reached: simulated_system::take_reached(),
            counts,
            digest: self.digest.finish(),
            failure: self.failure.as_ref().map(report),
        }
    }
}
