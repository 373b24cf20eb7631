//! Drives the native script and the memory backend with the same random requests, and compares them.
//!
//! Apart from both, it keeps what each caller has been told, and checks exclusion on that. A renewed
//! lease has no expiry in memory, so in Redis the model plays its watchdog.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use lockattr_tests::Server;
use redis::{Commands, FromRedisValue, Value};
use tokio::time::Instant;

use super::transport::parse;
use super::wire::{self, RawHolder};
use crate::backend::memory::state::{Seat, Standing, State};
use crate::backend::remote::store::{Answer, Ask, Batch, Release, Report};
use crate::types::options::{Limit, Terms};
use crate::types::time::millis;
use crate::types::token::Token;

const CLIENTS: [&str; 3] = ["aa", "bb", "cc"];
const EPOCH: u64 = 1_800_000_000_000;

#[derive(Clone, Copy, Debug)]
enum Step {
    Acquire {
        caller: usize,
        waits: bool,
    },
    Renew {
        caller: usize,
        bulk: bool,
    },
    /// By the verb for one key, for many, or for a line.
    Release {
        caller: usize,
        verb: u8,
    },
    Keep {
        caller: usize,
        millis: u64,
    },
    /// The client names its places, and leaves out every other one.
    Resync {
        client: usize,
    },
    /// A new caller takes over from this one.
    Transfer {
        caller: usize,
    },
    Force,
    Pass {
        millis: u64,
    },
    Die {
        client: usize,
    },
}

#[derive(Clone)]
struct Caller {
    ask: Ask,
    client: usize,
    /// Its number in memory, which a caller that asks again after leaving draws anew.
    seat: u64,
    /// It has released with a time to keep, after which its token is never used again.
    is_kept: bool,
}

struct Model {
    redis: redis::Connection,
    script: redis::Script,
    memory: State,
    key: String,
    start: Instant,
    elapsed: u64,
    /// By serial.
    callers: Vec<Caller>,
    seats: u64,
    /// Until when each caller may believe that it holds the key.
    beliefs: BTreeMap<usize, u64>,
}

impl Model {
    fn new(server: &Server, key: &str) -> Self {
        let source = [include_str!("scripts/model_clock.lua"), super::native::SOURCE].concat();
        Self {
            redis: server.connect().unwrap(),
            script: redis::Script::new(&source),
            memory: State::default(),
            key: key.into(),
            start: Instant::now(),
            elapsed: 0,
            callers: Vec::new(),
            seats: 0,
            beliefs: BTreeMap::new(),
        }
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.elapsed)
    }

    fn lua<T: FromRedisValue>(&mut self, verb: &str, arguments: &[&str]) -> T {
        let mut call = self.script.key(&self.key);
        call.arg(verb)
            .arg("wake:")
            .arg("")
            .arg(arguments)
            .arg(EPOCH + self.elapsed)
            .invoke(&mut self.redis)
            .unwrap()
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report {
        let steps = wire::steps(batch, self.elapsed);
        let (report,): (Value,) = self.lua("exchange", &[CLIENTS[client], "", &steps]);
        let report = wire::report(report, batch.asks.len()).unwrap();
        let answered = batch
            .asks
            .iter()
            .zip(&report.answers)
            .filter(|(_, answer)| **answer == Answer::Granted);
        for serial in answered.map(|(ask, _)| ask.token.serial).chain(report.granted.clone()) {
            self.believe(serial as usize, millis(self.callers[serial as usize].ask.terms.ttl));
        }
        report
    }

    fn new_caller(&mut self, random: &mut fastrand::Rng, limits: &[Limit]) -> usize {
        let (serial, client) = (self.callers.len(), random.usize(..CLIENTS.len()));
        let text = format!(
            "lockattr1:{}:{serial}:1:host:{}",
            CLIENTS[client],
            "f".repeat(random.usize(..200))
        );
        let ttl = Duration::from_millis(random.u64(10..40) * 100);
        let terms = Terms { ttl, limit: *random.choice(limits).unwrap(), renewed: random.bool() };
        let ask =
            Ask { token: Token { text: text.into(), serial: serial as u64 }, terms, waits: true };
        self.callers.push(Caller { ask, client, seat: 0, is_kept: false });
        serial
    }

    fn apply(&mut self, step: Step) {
        let now = self.now();
        match step {
            Step::Acquire { caller, .. }
            | Step::Renew { caller, .. }
            | Step::Release { caller, .. }
            | Step::Keep { caller, .. }
                if self.callers[caller].is_kept =>
            {
                let token = self.callers[caller].ask.token.text.clone();
                assert!(
                    !self.lua::<bool>("renew", &[&token, "9999"]),
                    "a late renewal stretches `min_hold`"
                );
            }
            Step::Acquire { caller, waits } => {
                let Caller { ask, client, mut seat, .. } = self.callers[caller].clone();
                if matches!(self.memory.look(seat, now), Standing::Absent) {
                    self.seats += 1;
                    (seat, self.callers[caller].seat) = (self.seats, self.seats);
                    self.memory.arrive(
                        seat,
                        Seat::new(ask.token.text.clone(), ask.terms, waits.then(Arc::default)),
                        now,
                    );
                }
                let expected = match self.memory.extend(seat, ask.terms, now) {
                    true => Answer::Granted,
                    false if waits => Answer::Queued,
                    false => Answer::Refused,
                };
                let batch = Batch { asks: vec![Ask { waits, ..ask }], ..Batch::default() };
                assert_eq!(self.exchange(client, &batch).answers, [expected]);
            }
            Step::Renew { caller, bulk } => self.renew(caller, bulk),
            Step::Release { caller, verb } => {
                let Caller { ask: Ask { token, .. }, client, seat, .. } =
                    self.callers[caller].clone();
                // Only a line's request gives up a place.
                let is_holder = self.beliefs.remove(&caller).is_some();
                if verb == 2 || is_holder {
                    assert_eq!(self.memory.leave(seat, None), is_holder);
                }
                match verb {
                    0 => assert_eq!(self.lua::<bool>("release", &[&token.text, "0"]), is_holder),
                    1 => {
                        assert_eq!(self.lua::<(bool,)>("release_all", &[&token.text]).0, is_holder)
                    }
                    _ => drop(self.exchange(
                        client,
                        &Batch {
                            releases: vec![Release { token, keep: Duration::ZERO }],
                            ..Batch::default()
                        },
                    )),
                }
            }
            Step::Keep { caller, millis } => {
                let Caller { ask, seat, .. } = self.callers[caller].clone();
                let is_holder = self.beliefs.remove(&caller).is_some();
                assert_eq!(
                    self.lua::<bool>("release", &[&ask.token.text, &millis.to_string()]),
                    is_holder
                );
                if is_holder {
                    assert!(self.memory.leave(seat, Some(now + Duration::from_millis(millis))));
                    self.callers[caller].is_kept = true;
                    self.believe(caller, millis);
                }
            }
            Step::Transfer { caller } => {
                let (old, heir) = (self.callers[caller].clone(), self.callers.len());
                let token =
                    Token::from_text(&format!("lockattr1:{}:{heir}:1:host:", CLIENTS[old.client]));
                let (from, terms, was_holder) =
                    (&old.ask.token.text, old.ask.terms, self.beliefs.remove(&caller).is_some());
                self.seats += 1;
                let seat = Seat::new(token.text.clone(), terms, None);
                assert_eq!(self.memory.transfer(from, self.seats, seat, now), was_holder);
                for _ in 0..2 {
                    let arguments = [&*token.text, &millis(terms.ttl).to_string(), from];
                    assert_eq!(self.lua::<bool>("transfer", &arguments), was_holder);
                }
                let ask = Ask { token, terms, waits: true };
                self.callers.push(Caller {
                    ask,
                    client: old.client,
                    seat: self.seats,
                    is_kept: false,
                });
                if was_holder {
                    self.believe(heir, millis(terms.ttl));
                }
            }
            Step::Resync { client } => {
                let waiting = self.waiting(client);
                waiting
                    .iter()
                    .skip(1)
                    .step_by(2)
                    .for_each(|gone| assert!(!self.memory.leave(gone.seat, None)));
                let asks: Vec<_> =
                    waiting.into_iter().step_by(2).map(|caller| caller.ask).collect();
                self.exchange(client, &Batch { asks, is_complete: true, ..Batch::default() });
            }
            Step::Force => {
                assert_eq!(self.lua::<bool>("force", &[]), !self.memory.force(None).is_empty());
                self.beliefs.clear();
            }
            Step::Pass { millis } => self.pass(millis, None),
            Step::Die { client } => {
                self.pass(0, None);
                self.pass(900, Some(client));
                self.pass(500, Some(client));
                // Nothing dies in memory, so its waiters leave at the moment that Redis drops them.
                self.waiting(client)
                    .iter()
                    .for_each(|gone| assert!(!self.memory.leave(gone.seat, None)));
                self.pass(100, Some(client));
            }
        }
        self.compare();
    }

    fn waiting(&mut self, client: usize) -> Vec<Caller> {
        let now = self.now();
        let waits = |caller: &&Caller| {
            caller.client == client
                && matches!(self.memory.look(caller.seat, now), Standing::Waits(_))
        };
        self.callers.iter().filter(waits).cloned().collect()
    }

    fn renew(&mut self, caller: usize, bulk: bool) {
        let Caller { ask: Ask { token, terms, .. }, seat, .. } = self.callers[caller].clone();
        let arguments = [&*token.text, &millis(terms.ttl).to_string()];
        let held = if bulk {
            self.lua::<(bool,)>("renew_all", &arguments).0
        } else if caller.is_multiple_of(2) {
            self.lua("renew", &[arguments[0], arguments[1], "5,a%20label,f"])
        } else {
            self.lua("renew", &arguments)
        };
        assert_eq!(self.memory.extend(seat, terms, self.now()), held);
        if held {
            self.believe(caller, millis(terms.ttl));
        }
    }

    fn believe(&mut self, caller: usize, span: u64) {
        let until = self.beliefs.entry(caller).or_default();
        *until = (*until).max(self.elapsed + span);
    }

    fn is_renewed(&self, caller: usize) -> bool {
        self.callers[caller].ask.terms.renewed && !self.callers[caller].is_kept
    }

    fn pass(&mut self, millis: u64, silent: Option<usize>) {
        let is_due = |(caller, until): (&usize, &u64)| {
            (self.is_renewed(*caller) && *until <= self.elapsed + millis).then_some(*caller)
        };
        let due: Vec<usize> = self.beliefs.iter().filter_map(is_due).collect();
        due.into_iter().for_each(|caller| self.renew(caller, false));
        self.elapsed += millis;
        for client in (0..CLIENTS.len()).filter(|client| Some(*client) != silent) {
            self.exchange(client, &Batch::default());
        }
        self.catch_up();
    }

    /// Delivers the wake-ups on both sides.
    fn catch_up(&mut self) {
        let now = self.now();
        self.memory.advance(now);
        for caller in &self.callers {
            self.memory.look(caller.seat, now);
        }
        for message in
            self.redis.lpop::<_, Vec<String>>("published", std::num::NonZero::new(999)).unwrap()
        {
            let numbers: Vec<u64> =
                message.split(' ').take(3).map(|field| field.parse().unwrap()).collect();
            self.beliefs.insert(numbers[0] as usize, numbers[1] + numbers[2]);
        }
        self.beliefs.retain(|_, until| *until > self.elapsed);
    }

    fn compare(&mut self) {
        self.catch_up();
        let (waiters, holders, queue): (usize, Vec<Value>, Vec<Value>) = self.lua("inspect", &[]);
        let queue = queue.into_iter().map(|raw| Some(parse::<RawHolder>(raw).unwrap().0));
        assert!(queue.eq(self.memory.queue().take(100).map(|waiter| waiter.0.token)));
        let serial = |token: &str| token.split(':').nth(2).unwrap().parse::<usize>().unwrap();
        let in_redis: BTreeSet<_> =
            holders.into_iter().map(|raw| parse::<RawHolder>(raw).unwrap()).collect();
        let view = |token: &str, left: u64, limit| {
            (serial(token), (!self.is_renewed(serial(token))).then_some(left), limit)
        };
        let in_memory = self.memory.holders(self.now());
        assert_eq!(
            (
                waiters,
                in_redis
                    .iter()
                    .map(|(token, left, limit)| view(token, *left as u64, *limit))
                    .collect::<BTreeSet<_>>()
            ),
            (
                self.memory.waiters(),
                in_memory
                    .map(|h| view(h.token().unwrap(), millis(h.time_left.unwrap()), h.limit.0))
                    .collect()
            ),
        );
        let leases: BTreeMap<_, _> = in_redis
            .iter()
            .map(|(token, left, _)| (serial(token), self.elapsed + *left as u64))
            .collect();
        assert_eq!(self.beliefs, leases, "a holder was not told, or a lease outlived its key");
        assert_eq!(self.redis.exists(&self.key), Ok(!leases.is_empty()));
        let is_tolerated =
            |caller: &usize| leases.len() <= self.callers[*caller].ask.terms.limit.0 as usize;
        assert!(leases.keys().all(is_tolerated), "too many holders");
    }
}

#[test]
fn lua_and_memory_agree_and_exclude() {
    let server = Server::start();
    let (mut longest_queue, mut most_holders) = (0, 0);
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut model = Model::new(&server, &format!("key{seed}"));
        // From mostly free to a queue long enough to be compacted, and holders enough to be spread.
        let (arrivals, is_shared) = (10 + 20 * (seed % 4), seed % 3 == 2);
        let limits: &[Limit] = if is_shared {
            &[Limit::READ, Limit::READ, Limit(90), Limit(70)]
        } else {
            &[Limit(1), Limit(1), Limit(2), Limit(4), Limit::READ, Limit::READ]
        };
        let mut history = vec![Step::Force];
        model.new_caller(&mut random, limits);
        for _ in 0..500 {
            let recent = random.usize(model.callers.len().saturating_sub(20)..model.callers.len());
            let holder = random.choice(model.beliefs.keys().copied()).unwrap_or(recent);
            let (caller, client) =
                (if random.u8(..3) == 0 { recent } else { holder }, random.usize(..CLIENTS.len()));
            let step = match random.u64(..61 + arrivals) {
                0..24 => Step::Release { caller, verb: random.u8(..3) },
                24..26 => Step::Keep { caller, millis: random.u64(1..40) * 100 },
                26..28 => Step::Transfer { caller },
                28..32 => Step::Renew { caller, bulk: random.bool() },
                // Spread holders are removed up to 250 ms late, which memory does not do.
                32..44 if is_shared => Step::Pass { millis: random.u64(0..5) / 4 * 300 },
                32..44 => Step::Pass { millis: random.u64(0..10) * 100 },
                44..58 => history[random.usize(history.len().saturating_sub(10)..history.len())],
                58 if !is_shared || random.u8(..4) == 0 => Step::Force,
                59 if !is_shared => Step::Die { client },
                60 => Step::Resync { client },
                _ => Step::Acquire {
                    caller: model.new_caller(&mut random, limits),
                    waits: random.u8(..5) > 0,
                },
            };
            history.push(step);
            println!("seed {seed}: {step:?}");
            model.apply(step);
            longest_queue = longest_queue.max(model.memory.waiters());
            most_holders = most_holders.max(model.beliefs.len());
        }
    }
    assert!(longest_queue > 60 && most_holders > 60, "{longest_queue} {most_holders}");
}

#[test]
fn a_key_that_expires_inside_the_script_leaves_no_fragment() {
    let server = Server::start();
    let (mut model, mut random) = (Model::new(&server, "k"), fastrand::Rng::with_seed(0));
    for _ in 0..2 {
        let caller = model.new_caller(&mut random, &[Limit(2)]);
        model.apply(Step::Acquire { caller, waits: false });
    }
    server.run(&["SET", "stall", "1"]);
    let token = model.callers[0].ask.token.text.clone();
    model.lua::<Value>("release", &[&token, "0"]);
    assert_eq!(server.get("k"), None);
}
