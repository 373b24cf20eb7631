//! Drives the native script and the SQL with random requests, and holds each to a plain model of `Store`'s rules.
//!
//! The model has no indexes, counters or shortcuts. It also checks exclusion after each step.

use std::collections::BTreeSet;

use fastrand::Rng;
use lockattr_tests::ms;

#[cfg(feature = "postgres")]
use super::postgres::model_test::Sql;
use super::redis::model_test::Lua;
use super::remote::store::{Answer, Ask, Batch, GRACE, Queueing, Release, Report};
use crate::types::info::{Holder, LockInfo};
use crate::types::options::{Limit, Terms};
use crate::types::time::millis;
use crate::types::token::{self, Token};

pub(super) const CLIENTS: [&str; 4] = ["aa", "bb", "cc", "dd"];
pub(super) const EPOCH: u64 = 1_800_000_000_000;

/// One key's state machine on a real server, under the model's clock. Times are in ms.
pub(super) trait Machine {
    /// Whether a wake-up grants an exclusive ticket the key.
    fn grants_tickets(&self) -> bool;

    fn set_clock(&mut self, elapsed: u64);

    /// A new token's one attempt, by the cheapest request. It may refuse a key that has only expired.
    fn try_lock(&mut self, client: usize, token: &Token, terms: Terms) -> bool;

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report;

    fn renew(&mut self, token: &Token, ttl: u64) -> bool;

    fn release(&mut self, token: &Token, keep: u64) -> bool;

    fn transfer(&mut self, from: &Token, to: &Token, terms: Terms) -> bool;

    fn force(&mut self, only: Option<&str>) -> bool;

    /// The clients that have been woken since the last call.
    fn wake_ups(&mut self) -> BTreeSet<usize>;

    fn inspect(&mut self) -> Option<LockInfo>;

    fn is_stored(&mut self) -> bool;
}

#[derive(Clone)]
struct Lease {
    token: Token,
    limit: Limit,
    expiry: u64,
}

struct Ticket {
    client: usize,
    ask: Ask,
    arrival: u64,
    callers: usize,
    barrier: u64,
    deadline: u64,
}

#[derive(Default)]
struct Model {
    now: u64,
    holders: Vec<Lease>,
    /// By arrival.
    tickets: Vec<Ticket>,
}

impl Model {
    fn expire(&mut self) {
        self.holders.retain(|lease| lease.expiry > self.now);
        self.tickets.retain(|ticket| ticket.deadline > self.now);
    }

    fn find(&mut self, token: &Token) -> Option<&mut Lease> {
        self.holders.iter_mut().find(|lease| token::id(&lease.token.text) == token::id(&token.text))
    }

    fn room(&self, limit: Limit) -> usize {
        let least = self.holders.iter().map(|lease| lease.limit).fold(limit, Limit::min);
        (least.0 as usize).saturating_sub(self.holders.len())
    }

    fn may_enter(&self, limit: Limit, arrival: u64) -> bool {
        let earlier = || self.tickets.iter().filter(|ticket| ticket.arrival < arrival);
        earlier().all(|ticket| ticket.ask.terms.limit == limit && ticket.barrier > arrival)
            && earlier().map(|ticket| ticket.callers).sum::<usize>() < self.room(limit)
    }

    fn seat(&mut self, Ask { token, terms, .. }: &Ask) {
        let expiry = self.now + millis(terms.ttl);
        self.holders.push(Lease { token: token.clone(), limit: terms.limit, expiry });
    }

    fn renew(&mut self, token: &Token, ttl: u64) -> bool {
        let ends = self.now + ttl;
        self.find(token).map(|lease| lease.expiry = lease.expiry.max(ends)).is_some()
    }

    fn release(&mut self, token: &Token, keep: u64) -> bool {
        let expiry = self.now + keep;
        let was_held = self.find(token).map(|it| (it.token, it.expiry) = (token.kept(), expiry));
        self.expire();
        was_held.is_some()
    }

    /// Gives the letters of `Report::of_letters`.
    fn exchange(&mut self, client: usize, batch: &Batch) -> String {
        let mut letters = String::new();
        let own = self.tickets.iter().find(|ticket| ticket.client == client);
        let former = own.map(|ticket| (ticket.ask.token.serial, ticket.arrival));
        for Release { token, keep } in &batch.releases {
            letters.push(if self.release(token, millis(*keep)) { '1' } else { '0' });
            self.tickets.retain(|it| it.client != client || it.ask.token.serial != token.serial);
        }
        if let Some(token) = &batch.confirm {
            let renamed = self.find(token).map(|lease| lease.token = token.clone());
            letters.push(if renamed.is_some() { '1' } else { '0' });
        }
        self.tickets.retain(|ticket| ticket.client != client || batch.queue.is_none());
        for (index, ask) in batch.asks.iter().enumerate() {
            let kept = former.filter(|(serial, _)| *serial == ask.token.serial);
            let claimed = self.now - millis(ask.age);
            let arrival = kept.map_or(claimed, |(_, arrival)| arrival.min(claimed));
            let first = batch.queue.as_ref().filter(|_| index == 0);
            let rank = arrival.min(claimed - first.map_or(0, |queue| millis(queue.head_start)));
            let has_more = batch.queue.as_ref().is_some_and(|it| it.callers > batch.asks.len());
            let holds_place = has_more && index > 0 && index + 1 == batch.asks.len();
            letters.push(if letters.contains('q') {
                'r'
            } else if self.renew(&ask.token, millis(ask.terms.ttl)) {
                'g'
            } else if !holds_place && self.may_enter(ask.terms.limit, rank) {
                self.seat(ask);
                'g'
            } else if let Some(queue) = &batch.queue {
                self.tickets.push(Ticket {
                    client,
                    ask: ask.clone(),
                    arrival,
                    callers: queue.callers - index,
                    barrier: queue.barrier.map_or(u64::MAX, |age| self.now - millis(age)),
                    deadline: self.now + millis(GRACE),
                });
                self.tickets.sort_by_key(|ticket| ticket.arrival);
                'q'
            } else {
                'r'
            });
        }
        letters
    }

    /// The client whose turn has come.
    fn serve(&mut self, grants_tickets: bool) -> Option<usize> {
        let first = self.tickets.first().filter(|first| self.room(first.ask.terms.limit) > 0)?;
        let client = first.client;
        if grants_tickets && first.ask.terms.limit == Limit::EXCLUSIVE {
            let ticket = self.tickets.remove(0);
            self.seat(&ticket.ask);
        }
        Some(client)
    }
}

struct Walk {
    machine: Box<dyn Machine>,
    model: Model,
    random: Rng,
    limits: &'static [Limit],
    serials: u64,
    /// Every arrival so far. The stores break ties differently, so there are none.
    arrivals: BTreeSet<u64>,
    /// Tokens that have left the key, as late requests still name them.
    gone: Vec<Token>,
}

impl Walk {
    fn token(&mut self, client: usize) -> Token {
        self.serials += 1;
        Token::from_text(&format!("lockattr2:{}:{},5:1:host:f", CLIENTS[client], self.serials))
    }

    fn ask(&mut self, client: usize, limit: Limit, since: u64) -> Ask {
        let (ttl, now) = (ms(self.random.u64(3..40) * 100), self.model.now);
        let mut arrival = self.random.u64(since..=now - 100);
        while !self.arrivals.insert(arrival) {
            arrival -= 1;
        }
        let terms = Terms { ttl, limit, renewed: true };
        Ask { token: self.token(client), terms, age: ms(now - arrival) }
    }

    /// Mostly that of a holder who has not ended.
    fn any_token(&mut self) -> Token {
        let is_running = |token: &&Token| token::origin(&token.text).is_some_and(|it| !it.is_kept);
        let holders = self.model.holders.iter().map(|lease| &lease.token).filter(is_running);
        let holder = self.random.choice(holders.collect::<Vec<_>>()).cloned();
        let gone = self.random.choice(&self.gone).cloned();
        holder.filter(|_| self.random.u8(..5) > 0).or(gone).unwrap_or_else(|| self.token(0))
    }

    fn keep(&mut self) -> u64 {
        if self.random.u8(..6) == 0 { self.random.u64(1..20) * 100 } else { 0 }
    }

    /// As a line sends it: its ticket again or a new one, with some of those behind it.
    fn queueing(&mut self, client: usize) -> Batch {
        let (mut batch, now) = (Batch { listens: true, ..Batch::default() }, self.model.now);
        if let Some(own) = self.model.tickets.iter().find(|ticket| ticket.client == client) {
            match self.random.u8(..4) {
                0 => batch.releases.push(Release { token: own.ask.token.clone(), keep: ms(0) }),
                _ => batch.asks.push(Ask { age: ms(now - own.arrival), ..own.ask.clone() }),
            }
        }
        let mut limit = batch.asks.first().map(|first| first.terms.limit);
        let limit = *limit.get_or_insert(*self.random.choice(self.limits).unwrap());
        let more = self.random.usize(..(limit.0 as usize).min(12));
        for _ in batch.asks.len()..=more {
            let since = batch.asks.last().map_or(3000, |last| millis(last.age).max(100));
            batch.asks.push(self.ask(client, limit, now - since));
        }
        let youngest = batch.asks[batch.asks.len() - 1].age;
        batch.queue = Some(Queueing {
            stamp: self.serials,
            callers: batch.asks.len() + self.random.usize(..2),
            barrier: self.random.bool().then_some(youngest / 2).map(|age| ms(millis(age))),
            head_start: ms(if self.random.u8(..8) == 0 { 2000 } else { 0 }),
        });
        // A store need not notice that only the barrier has moved.
        let former =
            self.model.tickets.iter().find(|it| it.ask.token.text == batch.asks[0].token.text);
        if let (Some(former), Some(queue)) = (former, &mut batch.queue) {
            queue.barrier = (former.barrier < u64::MAX).then(|| ms(now - former.barrier));
        }
        batch
    }

    fn exchange(&mut self, client: usize, batch: &Batch) {
        let (report, letters) =
            (self.machine.exchange(client, batch), self.model.exchange(client, batch));
        let expected = Report::of_letters(&letters, batch.holdings(), batch.asks.len()).unwrap();
        assert_eq!((&report.were_held, &report.answers), (&expected.were_held, &expected.answers));
        let is_served = self.machine.grants_tickets()
            && self.model.holders.is_empty()
            && !self.model.tickets.is_empty();
        let rival = self.model.tickets.iter().find(|ticket| ticket.client != client);
        let rival_age = rival.map_or(0, |rival| self.model.now - rival.arrival);
        assert!(is_served || report.rival_age == ms(rival_age), "{:?}", report.rival_age);
        assert!(is_served || report.holder.is_some() != self.model.holders.is_empty());
    }

    /// True if it must have woken the first ticket, should that fit.
    fn step(&mut self) -> bool {
        let client = self.random.usize(..CLIENTS.len());
        let (token, keep) = (self.any_token(), self.keep());
        let terms = Terms { ttl: ms(1000), limit: Limit::EXCLUSIVE, renewed: true };
        let kind = self.random.u8(..40);
        println!("at {}, step {kind} of client {client}, {}", self.model.now, token.text);
        match kind {
            0..14 => {
                let batch = self.queueing(client);
                println!("{batch}");
                self.exchange(client, &batch);
                return false;
            }
            14..19 => {
                let mut batch =
                    if self.random.bool() { self.queueing(client) } else { Batch::default() };
                batch.releases.push(Release { token: token.clone(), keep: ms(keep) });
                self.exchange(client, &batch);
            }
            19..25 => {
                assert_eq!(self.machine.release(&token, keep), self.model.release(&token, keep))
            }
            25..27 => assert_eq!(self.machine.renew(&token, 900), self.model.renew(&token, 900)),
            27..29 if self.model.holders.iter().all(|lease| lease.limit == Limit::EXCLUSIVE) => {
                self.serials += 1;
                let turn = format!("{},5,,{}:1:host:g", token::id(&token.text), self.serials);
                self.exchange(
                    client,
                    &Batch { confirm: Some(Token::from_text(&turn)), ..Batch::default() },
                );
            }
            29..32 => {
                let (token, limit) =
                    (self.token(client), *self.random.choice(self.limits).unwrap());
                let terms = Terms { limit, ..terms };
                let batch = Batch::one_try(&token, terms);
                if self.machine.try_lock(client, &token, terms) {
                    assert_eq!(self.model.exchange(client, &batch), "g");
                } else if limit == Limit::EXCLUSIVE {
                    self.exchange(client, &batch);
                } else {
                    assert_eq!(self.model.exchange(client, &batch), "r");
                }
                return false;
            }
            32..34 => {
                let (heir, expiry) = (self.token(client), self.model.now + millis(terms.ttl));
                let from =
                    if self.model.find(&token).is_some() { token.clone() } else { token.kept() };
                let moved =
                    self.model.find(&from).map(|it| (it.token, it.expiry) = (heir.clone(), expiry));
                for _ in 0..2 {
                    assert_eq!(self.machine.transfer(&token, &heir, terms), moved.is_some());
                }
            }
            34 => {
                let only = self.random.bool().then_some(&*token.text);
                let before = self.model.holders.len();
                self.model
                    .holders
                    .retain(|lease| only.is_some_and(|only| *lease.token.text != *only));
                assert_eq!(self.machine.force(only), self.model.holders.len() < before);
            }
            _ => {
                self.model.now += self.random.u64(1..6) * 100;
                self.model.expire();
                self.machine.set_clock(self.model.now);
                // Nothing happens on a server until a request comes.
                assert!(!self.machine.force(Some("nobody")));
            }
        }
        self.gone.push(token);
        kind < 25
    }

    fn compare(&mut self, must_wake: bool) {
        let (turn, woken) =
            (self.model.serve(self.machine.grants_tickets()), self.machine.wake_ups());
        assert!(
            !must_wake || turn.is_none_or(|client| woken.contains(&client)),
            "{turn:?} was not woken"
        );

        let info = self.machine.inspect().unwrap_or_else(LockInfo::free);
        let lease =
            |it: &Holder| (it.token().unwrap().into(), millis(it.time_left.unwrap()), it.limit);
        let stored: BTreeSet<(String, _, _)> = info.holders.iter().map(lease).collect();
        let Model { now, holders, tickets } = &self.model;
        let expected =
            holders.iter().map(|it| (it.token.text.to_string(), it.expiry - now, it.limit));
        assert_eq!(stored, expected.collect());
        let queue: Vec<_> = info.queue.iter().map(|waiter| waiter.0.token().unwrap()).collect();
        assert_eq!(queue, Vec::from_iter(tickets.iter().map(|ticket| &*ticket.ask.token.text)));
        assert_eq!(info.waiters, tickets.iter().map(|ticket| ticket.callers).sum());
        assert!(holders.iter().all(|it| holders.len() <= it.limit.0 as usize), "too many holders");
        assert_eq!(self.machine.is_stored(), !holders.is_empty() || !tickets.is_empty());
    }
}

/// From exclusive holders alone to many readers.
fn walk(mut machine: Box<dyn Machine>, seed: u64) -> usize {
    const KINDS: [&[Limit]; 4] = [
        &[Limit(1)],
        &[Limit(1), Limit(1), Limit(2), Limit(4), Limit::READ],
        &[Limit::READ, Limit::READ, Limit::READ, Limit(1)],
        &[Limit(9), Limit(9), Limit(9), Limit(30)],
    ];
    println!("seed {seed}");
    let model = Model { now: 10_000, ..Model::default() };
    machine.set_clock(model.now);
    let (random, limits) = (Rng::with_seed(seed), KINDS[seed as usize % KINDS.len()]);
    let (arrivals, gone) = (BTreeSet::new(), Vec::new());
    let mut walk = Walk { machine, model, random, limits, serials: 0, arrivals, gone };
    let mut most_holders = 0;
    for _ in 0..400 {
        let must_wake = walk.step();
        walk.compare(must_wake);
        most_holders = most_holders.max(walk.model.holders.len());
    }
    most_holders
}

/// A reader's ask that was slow on its way finds room beside the entry that its detach has left.
fn resume_after_a_late_ask(machine: &mut dyn Machine) {
    let terms = Terms { ttl: ms(9000), limit: Limit::READ, renewed: true };
    let [detached, first, second] = [1, 2, 3]
        .map(|serial| Token::from_text(&format!("lockattr2:{}:{serial},5:1:h:f", CLIENTS[0])));
    let ask = Batch::one_try(&detached, terms);
    machine.set_clock(10_000);
    assert_eq!(machine.exchange(0, &ask).answers, [Answer::Granted]);
    assert!(machine.release(&detached, 9000));
    machine.exchange(0, &ask);
    assert!(machine.transfer(&detached, &first, terms));
    assert!(!machine.transfer(&detached, &second, terms));
    assert!(machine.release(&first, 0) && !machine.is_stored());
}

#[test]
fn the_script_gives_a_handle_once_although_its_token_has_asked_again() {
    resume_after_a_late_ask(&mut Lua::new(&lockattr_tests::Server::start(), "key", false));
}

#[cfg(feature = "postgres")]
#[test]
fn the_sql_gives_a_handle_once_although_its_token_has_asked_again() {
    let server = lockattr_tests::Postgres::start();
    Sql::install(&server);
    resume_after_a_late_ask(&mut Sql::new(&server, "key"));
}

#[test]
fn the_script_keeps_the_rules() {
    let server = lockattr_tests::Server::start();
    let lua = |seed: u64| Box::new(Lua::new(&server, &format!("key{seed}"), seed % 8 < 4));
    assert!((0..24).map(|seed| walk(lua(seed), seed)).max() > Some(30));
}

#[test]
fn tickets_with_one_arrival_do_not_block_each_other() {
    let server = lockattr_tests::Server::start();
    let mut lua = Lua::new(&server, "key", false);
    let terms = Terms { ttl: ms(9000), limit: Limit::EXCLUSIVE, renewed: true };
    let token =
        |client: usize| Token::from_text(&format!("lockattr2:{}:1,5:1:h:f", CLIENTS[client]));
    let ask = |lua: &mut Lua, client| {
        let queue = Some(Queueing { stamp: 1, callers: 1, barrier: None, head_start: ms(0) });
        lua.exchange(client, &Batch { queue, ..Batch::one_try(&token(client), terms) }).answers[0]
    };
    assert_eq!(
        [0, 1, 2].map(|client| ask(&mut lua, client)),
        [Answer::Granted, Answer::Queued, Answer::Queued]
    );
    assert!(lua.release(&token(0), 0));
    assert_eq!(ask(&mut lua, 1), Answer::Granted);
}

#[cfg(feature = "postgres")]
#[test]
fn the_sql_keeps_the_rules() {
    let server = lockattr_tests::Postgres::start();
    Sql::install(&server);
    let seeds = std::env::var("LOCKATTR_SQL_SEEDS").map_or(4, |count| count.parse().unwrap());
    let sql = |seed: u64| Box::new(Sql::new(&server, &format!("key{seed}")));
    assert!((0..seeds).map(|seed| walk(sql(seed), seed)).max() > Some(8));
}
