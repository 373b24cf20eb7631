//! The native script on a real Redis, for `backend/model_test.rs`.

use std::num::NonZero;

use lockattr_tests::Server;
use redis::{Commands, FromRedisValue, Value};

use super::transport::parse;
use super::wire::{self, RawHolder};
use crate::backend::model_test::{CLIENTS, EPOCH, Machine, Snapshot, serial};
use crate::backend::remote::store::{Batch, Report};
use crate::types::options::Terms;
use crate::types::time::millis;
use crate::types::token::Token;

pub(in crate::backend) struct Lua {
    redis: redis::Connection,
    script: redis::Script,
    key: String,
    elapsed: u64,
}

impl Lua {
    pub(in crate::backend) fn new(server: &Server, key: &str) -> Self {
        let source = [include_str!("scripts/clock_test.lua"), &super::native::source()].concat();
        let script = redis::Script::new(&source);
        Self { redis: server.connect().unwrap(), script, key: key.into(), elapsed: 0 }
    }

    fn call<T: FromRedisValue>(&mut self, verb: &str, arguments: &[&str]) -> T {
        let mut call = self.script.key(&self.key);
        call.arg(verb)
            .arg("wake:")
            .arg("")
            .arg(arguments)
            .arg(EPOCH + self.elapsed)
            .invoke(&mut self.redis)
            .unwrap()
    }
}

impl Machine for Lua {
    fn set_clock(&mut self, elapsed: u64) {
        self.elapsed = elapsed;
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report {
        let steps = wire::steps(batch, self.elapsed);
        let (report,): (Value,) = self.call("exchange", &[CLIENTS[client], "", &steps]);
        wire::report(report, batch.asks.len()).unwrap()
    }

    fn renew(&mut self, token: &Token, terms: Terms, remark: Option<&str>, bulk: bool) -> bool {
        let arguments = [&*token.text, &millis(terms.ttl).to_string()];
        match remark {
            Some(remark) => self.call("renew", &[arguments[0], arguments[1], remark]),
            None if bulk => self.call::<(bool,)>("renew_all", &arguments).0,
            None => self.call("renew", &arguments),
        }
    }

    fn release(&mut self, _client: usize, token: &Token, keep: u64, bulk: bool) -> bool {
        if bulk && keep == 0 {
            return self.call::<(bool,)>("release_all", &[&token.text]).0;
        }
        self.call("release", &[&token.text, &keep.to_string()])
    }

    fn transfer(&mut self, from: &Token, to: &Token, terms: Terms) -> bool {
        self.call("transfer", &[&to.text, &millis(terms.ttl).to_string(), &from.text])
    }

    fn force(&mut self) -> bool {
        self.call("force", &[])
    }

    fn wake_ups(&mut self) -> Vec<(usize, u64)> {
        let messages: Vec<String> = self.redis.lpop("published", NonZero::new(999)).unwrap();
        let read = |message: &String| {
            let numbers: Vec<u64> =
                message.split(' ').take(3).map(|field| field.parse().unwrap()).collect();
            (numbers[0] as usize, numbers[1] + numbers[2])
        };
        messages.iter().map(read).collect()
    }

    fn snapshot(&mut self) -> Snapshot {
        let (waiters, holders, queue): (usize, Vec<Value>, Vec<Value>) = self.call("inspect", &[]);
        let raw = |value| parse::<RawHolder>(value).unwrap();
        let holders = holders.into_iter().map(raw);
        Snapshot {
            holders: holders
                .map(|(token, left, limit)| (serial(&token), left as u64, limit))
                .collect(),
            waiters,
            queue: queue.into_iter().map(|value| serial(&raw(value).0)).collect(),
            is_stored: self.redis.exists(&self.key).unwrap(),
        }
    }
}

#[test]
fn a_key_that_expires_inside_the_script_leaves_no_fragment() {
    use crate::types::options::Limit;

    let server = Server::start();
    let mut lua = Lua::new(&server, "k");
    let terms = Terms { ttl: std::time::Duration::from_secs(1), limit: Limit(2), renewed: false };
    let tokens = [0, 1].map(|serial| Token::from_text(&format!("lockattr1:aa:{serial}:1:host:")));
    for token in &tokens {
        assert!(lua.try_lock(0, token, terms));
    }
    server.run(&["SET", "stall", "1"]);
    lua.release(0, &tokens[0], 0, false);
    assert_eq!(server.get("k"), None);
}
