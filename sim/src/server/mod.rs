//! A small Redis: enough of it to run the real scripts, with pub/sub, replicas and sentinels.
//!
//! Clients reach it over the simulated network. Servers do not talk to each other: replication is a
//! log that the simulation carries across, and a sentinel answers from a view that it is given.
//!
//! A server with a `postgres` database keeps its locks there, and uses only the clock and the faults here.

pub mod data;
mod listen;
mod lua;
pub mod postgres;
mod resp;
mod sorted;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;

use data::{Data, Entry};
pub use listen::{PORT, SHOWN_KEY, listen};
use resp::{Bytes, Reply};

const EPOCH_MICROS: i64 = 1_800_000_000_000_000;

const TICK: Duration = Duration::from_millis(1);

/// About what Redis takes, a script's share included.
const COMMAND_COST: Duration = Duration::from_micros(5);
const BYTE_COST: Duration = Duration::from_nanos(8);

pub type Shared = Rc<RefCell<Server>>;

pub struct Server {
    pub data: Data,
    pub database: Option<postgres::Database>,
    /// The simulation's time, and how much faster this clock runs.
    pub elapsed: Duration,
    pub drift: f64,
    pub is_replica: bool,
    /// It refuses a script with several keys.
    pub is_sharded: bool,
    pub replicas: Vec<Replica>,
    /// For a sentinel.
    pub view: Option<View>,
    pub faults: Faults,
    /// An error inside a script or a statement, which no client should cause.
    pub script_error: Option<String>,
    /// It changes when the server comes back empty, and its uptime then starts again.
    run_id: u64,
    started: Duration,
    /// It works on one request at a time, and has work until then.
    busy_until: Duration,
    /// When it last had nothing to do.
    last_idle: Duration,
    offset: u64,
    scripts: BTreeSet<Bytes>,
    /// By channel and connection.
    subscribers: BTreeMap<(Bytes, u64), UnboundedSender<Reply>>,
    random: fastrand::Rng,
}

#[derive(Default)]
pub struct Faults {
    pub lost_wake_ups: f64,
    pub lost_replies: f64,
    pub stray_replies: f64,
    pub failing_key: Option<Bytes>,
    pub is_paused: bool,
    /// What a commit adds to the cost of a request.
    pub flush: Duration,
}

pub struct Replica {
    pub server: usize,
    pub is_connected: bool,
    acknowledged: u64,
    /// Each write's offset and time.
    log: VecDeque<(u64, Duration, Bytes, Option<Entry>)>,
}

#[derive(Clone)]
pub struct View {
    pub name: String,
    pub peers: Vec<String>,
    pub epoch: u64,
    pub primary: (String, bool),
    /// Each with whether it is up, and whether its link to the primary is.
    pub replicas: Vec<(String, bool, bool)>,
}

impl Server {
    pub fn new(seed: u64, drift: f64) -> Shared {
        Rc::new(RefCell::new(Self {
            data: Data::default(),
            database: None,
            elapsed: Duration::ZERO,
            drift,
            is_replica: false,
            is_sharded: false,
            replicas: Vec::new(),
            view: None,
            faults: Faults::default(),
            script_error: None,
            run_id: 0,
            started: Duration::ZERO,
            busy_until: Duration::ZERO,
            last_idle: Duration::ZERO,
            offset: 0,
            scripts: BTreeSet::new(),
            subscribers: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
        }))
    }

    fn micros(&self) -> i64 {
        let elapsed = self.elapsed + simulated_system::time_suspended();
        EPOCH_MICROS + (elapsed.as_micros() as f64 * (1.0 + self.drift)) as i64
    }

    pub fn now(&self) -> i64 {
        self.micros() / 1000
    }

    pub fn has_had_work_since(&self, start: Duration) -> bool {
        self.last_idle <= start && self.elapsed <= self.busy_until
    }

    fn is_busy(&self) -> bool {
        self.faults.is_paused || self.busy_until > self.elapsed + TICK
    }

    /// All but its data, as after a restart with an append-only file.
    pub fn forget_connections(&mut self) {
        self.scripts.clear();
        self.subscribers.clear();
    }

    pub fn start_anew(&mut self) {
        self.run_id += 1;
        self.started = self.elapsed;
    }

    fn info(&self) -> String {
        let online = self.replicas.iter().filter(|replica| replica.is_connected).count();
        let replicas = "slave:state=online,lag=0\r\n".repeat(online);
        // Redis subtracts whole seconds.
        let uptime = self.elapsed.as_secs() - self.started.as_secs();
        let run_id = self.run_id;
        format!(
            "run_id:{run_id:040x}\r\nuptime_in_seconds:{uptime}\r\n{replicas}maxmemory_policy:noeviction\r\n"
        )
    }

    /// Gives `replica` a full copy, and every write from now on.
    pub fn adopt(&mut self, index: usize, replica: &mut Self) {
        (replica.data, replica.is_replica, replica.offset) = (self.data.clone(), true, self.offset);
        replica.replicas.clear();
        self.replicas.retain(|replica| replica.server != index);
        self.replicas.push(Replica {
            server: index,
            is_connected: true,
            acknowledged: self.offset,
            log: VecDeque::new(),
        });
    }

    /// Carries the writes that are older than `lag` to the connected replicas.
    pub fn replicate(&mut self, servers: &[Shared], lag: Duration) {
        for replica in self.replicas.iter_mut().filter(|replica| replica.is_connected) {
            while replica.log.front().is_some_and(|(_, at, ..)| *at + lag <= self.elapsed)
                && let Some((offset, _, key, entry)) = replica.log.pop_front()
            {
                let mut server = servers[replica.server].borrow_mut();
                server.data.replace(&key, entry);
                server.data.written.clear();
                (replica.acknowledged, server.offset) = (offset, offset);
            }
        }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    fn log_writes(&mut self) {
        for key in std::mem::take(&mut self.data.written) {
            self.offset += 1;
            for replica in &mut self.replicas {
                replica.log.push_back((
                    self.offset,
                    self.elapsed,
                    key.clone(),
                    self.data.entries.get(&key).cloned(),
                ));
            }
        }
    }

    fn listeners(&self, channel: &Bytes) -> impl Iterator<Item = &UnboundedSender<Reply>> {
        self.subscribers
            .range((channel.clone(), 0)..(channel.clone(), u64::MAX))
            .map(|(_, sender)| sender)
    }

    /// A command that a script may run too.
    fn run(&mut self, words: &[Bytes]) -> Reply {
        let reply = self.dispatch(words);
        let read = if let Reply::Bulk(bytes) = &reply { bytes.len() } else { 0 };
        let bytes = read + words.iter().map(Vec::len).sum::<usize>();
        if self.busy_until < self.elapsed {
            (self.last_idle, self.busy_until) = (self.elapsed, self.elapsed);
        }
        self.busy_until += COMMAND_COST + BYTE_COST * bytes as u32;
        reply
    }

    fn dispatch(&mut self, words: &[Bytes]) -> Reply {
        let name = String::from_utf8_lossy(&words[0]).to_lowercase();
        match (name.as_str(), &words[1..]) {
            ("time", []) => Reply::Array(vec![
                Reply::text(self.micros() / 1_000_000),
                Reply::text(self.micros() % 1_000_000),
            ]),
            ("ping", []) => Reply::Status("PONG"),
            ("hello", _) => Reply::Map(vec![Reply::text("proto"), Reply::Int(3)]),
            ("info", _) => Reply::text(self.info()),
            ("pubsub", [_, channel]) => Reply::Array(vec![
                Reply::Bulk(channel.clone()),
                Reply::Int(self.listeners(channel).count() as i64),
            ]),
            ("publish", [channel, message]) => {
                let push = Reply::Push(vec![
                    Reply::text("message"),
                    Reply::Bulk(channel.clone()),
                    Reply::Bulk(message.clone()),
                ]);
                let is_lost = self.random.f64() < self.faults.lost_wake_ups;
                Reply::Int(
                    self.listeners(channel)
                        .filter(|listener| is_lost || listener.send(push.clone()).is_ok())
                        .count() as i64,
                )
            }
            ("sentinel", [what, ..]) if self.view.is_some() => {
                self.view.as_ref().map_or(Reply::Nil, |view| view.answer(what))
            }
            (name, _) if self.is_replica && Data::is_write(name) => {
                Reply::Error("READONLY You can't write against a read only replica.".into())
            }
            (name, arguments) => self.data.run(name, arguments, self.now()),
        }
    }
}

impl View {
    fn answer(&self, what: &[u8]) -> Reply {
        let fields = |host: &str, is_up: bool, more: &[&dyn ToString]| {
            let common: [&dyn ToString; 6] =
                [&"ip", &host, &"port", &PORT, &"flags", &if is_up { "" } else { "s_down" }];
            Reply::Map(
                common.iter().chain(more).map(|word| Reply::text(word.to_string())).collect(),
            )
        };
        let (primary, is_up) = &self.primary;
        match what {
            b"MYID" => Reply::text(&self.name),
            b"GET-MASTER-ADDR-BY-NAME" => {
                Reply::Array(vec![Reply::text(primary), Reply::text(PORT)])
            }
            b"MASTER" => fields(
                primary,
                *is_up,
                &[&"config-epoch", &self.epoch, &"num-other-sentinels", &self.peers.len()],
            ),
            b"SENTINELS" => Reply::Array(
                self.peers.iter().map(|peer| fields(peer, true, &[&"runid", peer])).collect(),
            ),
            _ => {
                let replica = |(host, is_up, is_linked): &(String, bool, bool)| {
                    fields(
                        host,
                        *is_up,
                        &[&"master-link-status", &if *is_linked { "ok" } else { "err" }],
                    )
                };
                Reply::Array(self.replicas.iter().map(replica).collect())
            }
        }
    }
}
