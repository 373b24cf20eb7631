//! Drives the memory backend, the native script and the SQL with the same random requests, and compares them.
//!
//! Apart from all three, it keeps what each caller has been told, and checks exclusion on that. A renewed
//! lease has no expiry in memory, so on a server the model plays its watchdog.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::memory::state::{Seat, Standing, State};
#[cfg(feature = "postgres")]
use super::postgres::model_test::Sql;
use super::redis::model_test::Lua;
use super::remote::store::{Answer, Ask, Batch, Release, Report};
use crate::types::info::{Holder, LockInfo};
use crate::types::options::{Limit, Terms};
use crate::types::time::millis;
use crate::types::token::Token;

pub(super) const CLIENTS: [&str; 3] = ["aa", "bb", "cc"];
pub(super) const EPOCH: u64 = 1_800_000_000_000;

/// One key's state machine on a real server, under the model's clock. Times are in ms.
pub(super) trait Machine {
    fn set_clock(&mut self, elapsed: u64);

    /// A new token's one attempt, by the cheapest request.
    fn try_lock(&mut self, client: usize, token: &Token, terms: Terms) -> bool {
        self.exchange(client, &Batch::one_try(token, terms)).answers == [Answer::Granted]
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report;

    /// `bulk` chooses the request that is meant for many keys, where there are two.
    fn renew(&mut self, token: &Token, terms: Terms, remark: Option<&str>, bulk: bool) -> bool;

    fn release(&mut self, client: usize, token: &Token, keep: u64, bulk: bool) -> bool;

    fn transfer(&mut self, from: &Token, to: &Token, terms: Terms) -> bool;

    fn force(&mut self) -> bool;

    /// The callers that have been sent a grant since the last call, and until when each may trust it.
    fn wake_ups(&mut self) -> Vec<(usize, u64)>;

    fn snapshot(&mut self) -> Snapshot;
}

#[derive(Debug, PartialEq)]
pub(super) struct Snapshot {
    /// Each one's serial, time left and limit.
    pub(super) holders: BTreeSet<(usize, u64, u32)>,
    pub(super) waiters: usize,
    /// The serials of the first 100.
    pub(super) queue: Vec<usize>,
    pub(super) is_stored: bool,
}

impl Snapshot {
    pub(super) fn of(info: &LockInfo, is_stored: bool) -> Self {
        let number = |party: &Holder| serial(party.token().unwrap());
        let lease = |holder| (number(holder), millis(holder.time_left.unwrap()), holder.limit.0);
        Self {
            holders: info.holders.iter().map(lease).collect(),
            waiters: info.waiters,
            queue: info.queue.iter().map(|waiter| number(&waiter.0)).collect(),
            is_stored,
        }
    }
}

pub(super) fn serial(token: &str) -> usize {
    token.split(':').nth(2).unwrap().parse().unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Acquire {
        caller: usize,
        waits: bool,
    },
    /// A new caller tries once.
    Seize {
        caller: usize,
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
    /// It was waiting when its client died. The servers differ on where it rejoins, so it never does.
    has_lapsed: bool,
}

struct Model {
    /// The script, then the SQL.
    machines: Vec<Box<dyn Machine>>,
    memory: State,
    start: Instant,
    elapsed: u64,
    /// By serial.
    callers: Vec<Caller>,
    seats: u64,
    /// Until when each caller may believe that it holds the key.
    beliefs: BTreeMap<usize, u64>,
}

impl Model {
    fn new(machines: Vec<Box<dyn Machine>>) -> Self {
        Self {
            machines,
            memory: State::default(),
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

    /// Sends a request to every server, and gives their one answer.
    #[track_caller]
    fn agreed<T: PartialEq + Debug>(&mut self, request: impl Fn(&mut dyn Machine) -> T) -> T {
        let mut answers = self.machines.iter_mut().map(|machine| request(&mut **machine));
        let lua = answers.next().unwrap();
        for sql in answers {
            assert_eq!(lua, sql, "the script (left) and the SQL differ");
        }
        lua
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Vec<Answer> {
        let (answers, granted, _) = self.agreed(|machine| {
            let Report { answers, granted, queued, .. } = machine.exchange(client, batch);
            (answers, granted, queued)
        });
        let answered =
            batch.asks.iter().zip(&answers).filter(|(_, answer)| **answer == Answer::Granted);
        for serial in answered.map(|(ask, _)| ask.token.serial).chain(granted) {
            self.believe(serial as usize, millis(self.callers[serial as usize].ask.terms.ttl));
        }
        answers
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
        self.callers.push(Caller { ask, client, seat: 0, is_kept: false, has_lapsed: false });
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
                let Ask { token, terms, .. } = self.callers[caller].ask.clone();
                let terms = Terms { ttl: Duration::from_secs(10), ..terms };
                let is_held = self.agreed(|machine| machine.renew(&token, terms, None, false));
                assert!(!is_held, "a late renewal stretches `min_hold`");
            }
            Step::Seize { caller } => {
                let Caller { ask: Ask { token, terms, .. }, client, .. } =
                    self.callers[caller].clone();
                self.seats += 1;
                self.callers[caller].seat = self.seats;
                self.memory.arrive(self.seats, Seat::new(token.text.clone(), terms, None), now);
                let is_granted = self.agreed(|machine| machine.try_lock(client, &token, terms));
                assert_eq!(self.memory.extend(self.seats, terms, now), is_granted);
                if is_granted {
                    self.believe(caller, millis(terms.ttl));
                }
            }
            Step::Acquire { caller, .. } if self.callers[caller].has_lapsed => {}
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
                assert_eq!(self.exchange(client, &batch), [expected]);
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
                if verb == 2 {
                    let releases = vec![Release { token, keep: Duration::ZERO }];
                    self.exchange(client, &Batch { releases, ..Batch::default() });
                } else {
                    let sender = self.sender_of_release(caller, is_holder);
                    let was_held =
                        self.agreed(|machine| machine.release(sender, &token, 0, verb == 1));
                    assert_eq!(was_held, is_holder);
                }
            }
            Step::Keep { caller, millis } => {
                let Caller { ask, seat, .. } = self.callers[caller].clone();
                let is_holder = self.beliefs.remove(&caller).is_some();
                let sender = self.sender_of_release(caller, is_holder);
                assert_eq!(
                    self.agreed(|machine| machine.release(sender, &ask.token, millis, false)),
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
                    (&old.ask.token, old.ask.terms, self.beliefs.remove(&caller).is_some());
                self.seats += 1;
                let seat = Seat::new(token.text.clone(), terms, None);
                assert_eq!(self.memory.transfer(&from.text, self.seats, seat, now), was_holder);
                for _ in 0..2 {
                    assert_eq!(
                        self.agreed(|machine| machine.transfer(from, &token, terms)),
                        was_holder
                    );
                }
                let ask = Ask { token, terms, waits: true };
                self.callers.push(Caller {
                    ask,
                    client: old.client,
                    seat: self.seats,
                    is_kept: false,
                    has_lapsed: false,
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
                assert_eq!(
                    self.agreed(|machine| machine.force()),
                    !self.memory.force(None).is_empty()
                );
                self.beliefs.clear();
            }
            Step::Pass { millis } => self.pass(millis, None),
            Step::Die { client } => {
                self.pass(0, None);
                self.pass(900, Some(client));
                self.pass(500, Some(client));
                // Nothing dies in memory, so its waiters leave at the moment that the servers drop them.
                for gone in self.waiting(client) {
                    assert!(!self.memory.leave(gone.seat, None));
                    self.callers[gone.ask.token.serial as usize].has_lapsed = true;
                }
                self.pass(100, Some(client));
            }
        }
        self.compare();
    }

    /// The servers differ on a waiter's lone release from its own client, so that comes from another.
    fn sender_of_release(&self, caller: usize, is_holder: bool) -> usize {
        (self.callers[caller].client + usize::from(!is_holder)) % CLIENTS.len()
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
        let remark = (!bulk && caller.is_multiple_of(2)).then_some("5,a%20label,f");
        let held = self.agreed(|machine| machine.renew(&token, terms, remark, bulk));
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
        self.machines.iter_mut().for_each(|machine| machine.set_clock(self.elapsed));
        for client in (0..CLIENTS.len()).filter(|client| Some(*client) != silent) {
            self.exchange(client, &Batch::default());
        }
        self.catch_up();
    }

    /// Delivers the wake-ups on every side.
    fn catch_up(&mut self) {
        let now = self.now();
        self.memory.advance(now);
        for caller in &self.callers {
            self.memory.look(caller.seat, now);
        }
        let wake_ups = self.agreed(|machine| machine.wake_ups());
        self.beliefs.extend(wake_ups);
        self.beliefs.retain(|_, until| *until > self.elapsed);
    }

    fn compare(&mut self) {
        self.catch_up();
        let stored = self.agreed(|machine| machine.snapshot());
        let leases: BTreeMap<_, _> =
            stored.holders.iter().map(|(caller, left, _)| (*caller, self.elapsed + left)).collect();
        let info = LockInfo {
            holders: self.memory.holders(self.now()).collect(),
            waiters: self.memory.waiters(),
            queue: self.memory.queue().take(100).collect(),
            ..LockInfo::free()
        };
        let in_memory = Snapshot::of(&info, !info.holders.is_empty());
        let view = |snapshot: Snapshot| {
            let timeless = |(caller, left, limit)| {
                (caller, if self.is_renewed(caller) { 0 } else { left }, limit)
            };
            Snapshot { holders: snapshot.holders.into_iter().map(timeless).collect(), ..snapshot }
        };
        assert_eq!(view(stored), view(in_memory), "the servers (left) and memory differ");
        assert_eq!(self.beliefs, leases, "a holder was not told, or a lease outlived its key");
        let is_tolerated =
            |caller: &usize| leases.len() <= self.callers[*caller].ask.terms.limit.0 as usize;
        assert!(leases.keys().all(is_tolerated), "too many holders");
    }
}

#[test]
fn memory_lua_and_sql_agree_and_exclude() {
    let redis = lockattr_tests::Server::start();
    #[cfg(feature = "postgres")]
    let postgres = lockattr_tests::Postgres::start();
    #[cfg(feature = "postgres")]
    Sql::install(&postgres);
    let (mut longest_queue, mut most_holders) = (0, 0);
    // A step costs several times as much with the SQL, so by default it joins one seed for each rate of arrivals.
    let sql_seeds = std::env::var("LOCKATTR_SQL_SEEDS").map_or(4, |count| count.parse().unwrap());
    for seed in 0..sql_seeds.max(24) {
        let (mut random, key) = (fastrand::Rng::with_seed(seed), format!("key{seed}"));
        let mut model = Model::new(vec![Box::new(Lua::new(&redis, &key))]);
        #[cfg(feature = "postgres")]
        if seed < sql_seeds {
            model.machines.push(Box::new(Sql::new(&postgres, &key)));
        }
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
                _ if random.u8(..if model.beliefs.is_empty() { 2 } else { 20 }) == 0 => {
                    Step::Seize { caller: model.new_caller(&mut random, limits) }
                }
                _ => Step::Acquire {
                    caller: model.new_caller(&mut random, limits),
                    waits: random.u8(..5) > 0,
                },
            };
            // A token that is seized with is new, so it repeats as an ordinary attempt.
            history.push(match step {
                Step::Seize { caller } => Step::Acquire { caller, waits: false },
                step => step,
            });
            println!("seed {seed}: {step:?}");
            model.apply(step);
            longest_queue = longest_queue.max(model.memory.waiters());
            most_holders = most_holders.max(model.beliefs.len());
        }
    }
    assert!(longest_queue > 60 && most_holders > 60, "{longest_queue} {most_holders}");
}

/// Neither is unsound, but the random steps must keep clear of them.
#[cfg(feature = "postgres")]
#[test]
fn the_script_and_the_sql_have_two_known_differences() {
    let (redis, postgres) = (lockattr_tests::Server::start(), lockattr_tests::Postgres::start());
    Sql::install(&postgres);
    let terms = Terms { ttl: Duration::from_secs(9), limit: Limit::EXCLUSIVE, renewed: false };
    let token = |client: usize| {
        Token::from_text(&format!("lockattr1:{}:{client}:1:host:", CLIENTS[client]))
    };
    let queues = |machine: &mut dyn Machine| {
        // Client 1 is silent for longer than a place lasts, and asks again after client 2 has.
        for (elapsed, client) in [(0, 0), (0, 1), (1000, 2), (2000, 2), (2000, 1)] {
            machine.set_clock(elapsed);
            let asks = vec![Ask { token: token(client), terms, waits: true }];
            machine.exchange(client, &Batch { asks, ..Batch::default() });
        }
        let after_a_lapse = machine.snapshot().queue;
        // Only a holder's release is meant to go by this request.
        assert!(!machine.release(2, &token(2), 0, false));
        (after_a_lapse, machine.snapshot().queue)
    };
    // The script sends a lapsed waiter to the back. The SQL gives it its place, if that row is still there.
    // The script ignores a lone release of a waiter's token. The SQL takes it for a departure.
    assert_eq!(queues(&mut Lua::new(&redis, "k")), (vec![2, 1], vec![2, 1]));
    assert_eq!(queues(&mut Sql::new(&postgres, "k")), (vec![1, 2], vec![1]));
}
