//! The native script on a real Redis, for `backend/model_test.rs`.

use std::collections::BTreeSet;
use std::num::NonZero;

use lockattr_tests::Server;
use redis::{Commands, FromRedisValue, Value};

use super::wire;
use crate::backend::model_test::{CLIENTS, EPOCH, Machine};
use crate::backend::remote::store::{Answer, Batch, Report};
use crate::types::info::LockInfo;
use crate::types::options::Terms;
use crate::types::time::millis;
use crate::types::token::Token;

pub(in crate::backend) struct Lua {
    redis: redis::Connection,
    script: redis::Script,
    key: String,
    elapsed: u64,
    clients_listen: bool,
}

impl Lua {
    pub(in crate::backend) fn new(server: &Server, key: &str, clients_listen: bool) -> Self {
        let source = [include_str!("scripts/clock_test.lua"), &super::native::source()].concat();
        let script = redis::Script::new(&source);
        Self {
            redis: server.connect().unwrap(),
            script,
            key: key.into(),
            elapsed: 0,
            clients_listen,
        }
    }

    fn call<T: FromRedisValue>(&mut self, verb: &str, arguments: &[&str]) -> T {
        let mut call = self.script.key(&self.key);
        call.arg(verb).arg("").arg("").arg(arguments);
        call.arg(self.clients_listen).arg(EPOCH + self.elapsed).invoke(&mut self.redis).unwrap()
    }
}

impl Machine for Lua {
    fn grants_tickets(&self) -> bool {
        self.clients_listen
    }

    fn set_clock(&mut self, elapsed: u64) {
        self.elapsed = elapsed;
    }

    /// `SET NX` would go by the real clock.
    fn try_lock(&mut self, client: usize, token: &Token, terms: Terms) -> bool {
        self.exchange(client, &Batch::one_try(token, terms)).answers == [Answer::Granted]
    }

    fn exchange(&mut self, client: usize, batch: &Batch) -> Report {
        let steps = batch.to_string();
        let (report,): (Value,) = self.call("exchange", &[CLIENTS[client], "", "", &steps]);
        wire::report(report, batch.holdings(), batch.asks.len()).unwrap()
    }

    fn renew(&mut self, token: &Token, ttl: u64) -> bool {
        self.call::<(bool,)>("renew", &[&token.text, &ttl.to_string()]).0
    }

    fn release(&mut self, token: &Token, keep: u64) -> bool {
        self.call::<(bool,)>("release", &[&token.text, &keep.to_string()]).0
    }

    fn transfer(&mut self, from: &Token, to: &Token, terms: Terms) -> bool {
        self.call("transfer", &[&to.text, &millis(terms.ttl).to_string(), &from.text])
    }

    fn force(&mut self, only: Option<&str>) -> bool {
        self.call("force", &[only.unwrap_or_default()])
    }

    fn wake_ups(&mut self) -> BTreeSet<usize> {
        let messages: Vec<String> = self.redis.lpop("published", NonZero::new(999)).unwrap();
        let client = |message: &String| CLIENTS.iter().position(|id| message.starts_with(id));
        messages.iter().map(|message| client(message).unwrap()).collect()
    }

    fn inspect(&mut self) -> Option<LockInfo> {
        wire::info(self.call("inspect", &[])).unwrap()
    }

    fn is_stored(&mut self) -> bool {
        self.redis.exists(&self.key).unwrap()
    }
}
