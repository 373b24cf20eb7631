//! Drives `lock.lua` and the memory backend with the same random requests, and compares them.
//!
//! Apart from both, it keeps what each claimant has been told, and checks exclusion on that.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use lockattr_tests::Server;
use redis::{Commands, FromRedisValue, Value};

use super::reply::RawHolder;
use super::{Answer, Backend, Key, Limit, Memory, Pending, Terms, Ticket};
use crate::lease::hold::Hold;
use crate::types::token::Token;

const CLIENTS: [&str; 3] = ["aa", "bb", "cc"];

#[derive(Clone, Copy, Debug)]
enum Step {
    Acquire { claim: usize, wait: bool },
    Renew { claim: usize, bulk: bool },
    Release { claim: usize, bulk: bool },
    ReleaseIn { claim: usize, millis: u64 },
    Force,
    Pass { millis: u64 },
    Die { client: usize },
}

struct Model {
    redis: redis::Connection,
    script: redis::Script,
    memory: Memory,
    key: Key,
    now: u64,
    /// By serial.
    claims: Vec<(Ticket, Terms, usize)>,
    /// Until when each claimant may believe that it holds the key.
    beliefs: BTreeMap<usize, u64>,
}

fn done<T>(request: Pending<'_, T>) -> T {
    request.now_or_never().unwrap().unwrap()
}

impl Model {
    fn new(server: &Server, key: &str) -> Self {
        Self {
            redis: server.connect().unwrap(),
            script: redis::Script::new(concat!(
                include_str!("model_clock.lua"),
                include_str!("lock.lua")
            )),
            memory: Memory::new(Arc::default()),
            key: key.into(),
            now: 1_800_000_000_000,
            claims: Vec::new(),
            beliefs: BTreeMap::new(),
        }
    }

    fn lua<T: FromRedisValue>(&mut self, verb: &str, arguments: &[String]) -> T {
        let mut call = self.script.key(&*self.key);
        call.arg(verb)
            .arg("wake:")
            .arg("")
            .arg(arguments)
            .arg(self.now)
            .invoke(&mut self.redis)
            .unwrap()
    }

    fn status(&mut self, verb: &str, bulk: bool, arguments: &[String]) -> bool {
        if bulk {
            self.lua::<(bool,)>(&format!("{verb}_all"), arguments).0
        } else {
            self.lua(verb, arguments)
        }
    }

    fn new_claim(&mut self, random: &mut fastrand::Rng) -> usize {
        let (serial, client) = (self.claims.len(), random.usize(..CLIENTS.len()));
        let text = format!(
            "lockattr1:{}:{serial}:1:host:{}",
            CLIENTS[client],
            "f".repeat(random.usize(..200))
        );
        let token = Token { text: text.into(), serial: serial as u64 };
        let ticket =
            Ticket { key: self.key.clone(), token, seized: false, owner: Weak::<Hold>::new() };
        let limit = random
            .choice([Limit(1), Limit(1), Limit(2), Limit(4), Limit::READ, Limit::READ])
            .unwrap();
        self.claims.push((
            ticket,
            Terms { ttl: Duration::from_millis(random.u64(1..30) * 100), limit, renewed: false },
            client,
        ));
        serial
    }

    async fn apply(&mut self, step: Step) {
        let parts = |claim: usize| {
            let (ticket, terms, _) = self.claims[claim].clone();
            (ticket.token.text.to_string(), crate::types::util::millis(terms.ttl), ticket, terms)
        };
        match step {
            Step::Acquire { claim, wait } => {
                let (token, ttl, ticket, terms) = parts(claim);
                let mut arguments = vec![token, ttl.to_string(), terms.limit.0.to_string()];
                arguments.extend(wait.then(|| self.now.to_string()));
                let status = match done(self.memory.acquire(&ticket, terms, wait)) {
                    Answer::Refused(_) => 0,
                    Answer::Granted => 1,
                    Answer::Queued(_) => 2,
                };
                assert_eq!(self.lua::<Vec<Value>>("acquire", &arguments)[0], Value::Int(status));
                self.believe(claim, status == 1, ttl);
            }
            Step::Renew { claim, bulk } => {
                let (token, ttl, ticket, terms) = parts(claim);
                let held = done(self.memory.renew(&ticket, terms));
                assert_eq!(self.status("renew", bulk, &[token, ttl.to_string()]), held);
                self.believe(claim, held, ttl);
            }
            Step::Release { claim, bulk } => {
                let (token, _, ticket, _) = parts(claim);
                let held = done(self.memory.release(&ticket, Duration::ZERO));
                assert_eq!(self.status("release", bulk, &[token]), held);
                self.beliefs.remove(&claim);
            }
            Step::ReleaseIn { claim, millis } => {
                let (token, _, ticket, _) = parts(claim);
                let held = done(self.memory.release(&ticket, Duration::from_millis(millis)));
                assert_eq!(self.lua::<bool>("release_in", &[token, millis.to_string()]), held);
                self.beliefs.remove(&claim);
                self.believe(claim, held, millis);
            }
            Step::Force => {
                assert_eq!(
                    self.lua::<bool>("force", &[]),
                    done(self.memory.force_release(&self.key))
                );
                self.beliefs.clear();
            }
            Step::Pass { millis } => self.pass(millis, None).await,
            Step::Die { client } => {
                self.pass(0, None).await;
                self.pass(1000, Some(client)).await;
                // Nothing dies in memory, so its waiters leave at the moment that Redis drops them.
                let (_, holders) = self.memory_view();
                self.pass(500, Some(client)).await;
                for (ticket, _, owner) in &self.claims {
                    if *owner == client
                        && !holders.iter().any(|(token, ..)| **token == *ticket.token.text)
                    {
                        done(self.memory.release(ticket, Duration::ZERO));
                    }
                }
            }
        }
        self.compare();
    }

    fn believe(&mut self, claim: usize, held: bool, ttl: u64) {
        if held {
            let until = self.beliefs.entry(claim).or_default();
            *until = (*until).max(self.now + ttl);
        }
    }

    async fn pass(&mut self, millis: u64, silent: Option<usize>) {
        self.now += millis;
        tokio::time::advance(Duration::from_millis(millis)).await;
        for (_, client) in CLIENTS.iter().enumerate().filter(|(index, _)| Some(*index) != silent) {
            self.lua::<Value>("check_in", &[client.to_string(), self.now.to_string()]);
        }
    }

    fn memory_view(&self) -> (usize, Vec<RawHolder>) {
        let Some(info) = done(self.memory.inspect(&self.key)) else { return (0, Vec::new()) };
        let raw = |holder: crate::Holder| {
            (
                holder.token.unwrap(),
                holder.time_left.unwrap().as_millis().try_into().unwrap(),
                holder.limit.0,
            )
        };
        let mut holders: Vec<_> = info.holders.into_iter().map(raw).collect();
        holders.sort();
        (info.waiters, holders)
    }

    fn compare(&mut self) {
        let (waiters, holders): (usize, Vec<Value>) = self.lua("inspect", &[]);
        let mut holders: Vec<RawHolder> = holders
            .into_iter()
            .map(|raw| crate::backend::redis::transport::parse(raw).unwrap())
            .collect();
        holders.sort();
        assert_eq!(self.redis.exists(&*self.key), Ok(!holders.is_empty()));
        assert_eq!((waiters, holders), self.memory_view());

        for message in
            self.redis.lpop::<_, Vec<String>>("published", std::num::NonZero::new(999)).unwrap()
        {
            let numbers: Vec<u64> =
                message.split(' ').take(3).map(|field| field.parse().unwrap()).collect();
            self.beliefs.insert(numbers[0].try_into().unwrap(), numbers[1] + numbers[2]);
        }
        self.beliefs.retain(|_, until| *until > self.now);
        assert_eq!(
            self.beliefs.len(),
            self.memory_view().1.len(),
            "a holder was not told, or a lease outlived its key"
        );
        assert!(
            self.beliefs
                .keys()
                .all(|claim| self.beliefs.len() <= self.claims[*claim].1.limit.0 as usize),
            "too many holders"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn lua_and_memory_agree_and_exclude() {
    let server = Server::start();
    let mut longest_queue = 0;
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut model = Model::new(&server, &format!("key{seed}"));
        // From mostly free to a queue long enough to be compacted.
        let arrivals = 10 + 20 * (seed % 4);
        let mut history = vec![Step::Force];
        model.new_claim(&mut random);
        for _ in 0..500 {
            let recent = random.usize(model.claims.len().saturating_sub(20)..model.claims.len());
            let holder = random.choice(model.beliefs.keys().copied()).unwrap_or(recent);
            let (claim, bulk) = (if random.u8(..3) == 0 { recent } else { holder }, random.bool());
            let step = match random.u64(..60 + arrivals) {
                0..24 => Step::Release { claim, bulk },
                24..26 => Step::ReleaseIn { claim, millis: random.u64(1..40) * 100 },
                26..32 => Step::Renew { claim, bulk },
                32..44 => Step::Pass { millis: random.u64(0..10) * 100 },
                44..58 => history[random.usize(history.len().saturating_sub(10)..history.len())],
                58 => Step::Force,
                59 => Step::Die { client: random.usize(..CLIENTS.len()) },
                _ => {
                    Step::Acquire { claim: model.new_claim(&mut random), wait: random.u8(..5) > 0 }
                }
            };
            history.push(step);
            println!("seed {seed}: {step:?}");
            model.apply(step).await;
            longest_queue = longest_queue.max(model.memory_view().0);
        }
    }
    assert!(longest_queue > 60, "{longest_queue}");
}

#[test]
fn a_key_that_expires_inside_the_script_leaves_no_fragment() {
    let server = Server::start();
    let mut model = Model::new(&server, "k");
    let [first, second] = [1, 2].map(|serial| format!("lockattr1:aa:{serial}:1:host:"));
    for token in [&first, &second] {
        model.lua::<Value>("acquire", &[token.clone(), "10".into(), "2".into()]);
    }
    server.run(&["SET", "stall", "1"]);
    model.lua::<Value>("release", &[first]);
    assert_eq!(server.get("k"), None);
}
