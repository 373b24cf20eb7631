//! Locks in the format of Redisson's `RLock`. `redisson.lua` is the other half.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{Answer, Backend, Key, Kind, Limit, Pending, Terms, Ticket, reply};
use crate::backend::lines::Lines;
use crate::backend::redis::transport::{Net, Plan, Request, Script, parse};
use crate::types::error::{LockError, Result};
use crate::types::info::LockInfo;
use crate::types::util::millis;

static LOCK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("redisson.lua")));

const CHANNEL: &str = "redisson_lock__channel:";
const FENCE_COUNTER: &str = "redisson_lock_token:";

pub(crate) struct Redisson {
    net: Net,
}

impl Redisson {
    pub(crate) fn new(plan: Plan, lines: Arc<Lines>) -> Self {
        let net = plan.open(move |channel, _| {
            // The locks `a` and `{a}` share one channel.
            let name = channel.strip_prefix(CHANNEL).unwrap_or_default();
            let unwrapped = name.strip_prefix('{').and_then(|name| name.strip_suffix('}'));
            for key in [name].into_iter().chain(unwrapped) {
                lines.freed(key);
            }
        });
        Self { net }
    }

    fn freeing(&self, verb: &'static str, key: &Key) -> Request {
        request(verb, key).arg(helper_name(CHANNEL, key)).arg(self.net.sharding())
    }

    async fn draw(&self, key: &str, at_least: i64) -> Result<i64> {
        let counter = helper_name(FENCE_COUNTER, key).into();
        let request = request("fence", &counter).arg(at_least.to_string()).replicated();
        reply::fence(self.net.send(request).await?)
    }
}

fn request(verb: &'static str, key: &Key) -> Request {
    Request::script(&LOCK, key).arg(verb)
}

fn helper_name(kind: &str, key: &str) -> String {
    if key.contains('{') { format!("{kind}{key}") } else { format!("{kind}{{{key}}}") }
}

impl Backend for Redisson {
    fn kind(&self) -> Kind {
        Kind::Redisson
    }

    fn supports(&self, limit: Limit) -> Result<()> {
        if limit == Limit::EXCLUSIVE {
            return Ok(());
        }
        Err(LockError::config(
            "Protocol::Redisson has only exclusive locks, so no `read` and no `permits`",
        ))
    }

    fn acquire<'a>(&'a self, ticket: &'a Ticket, terms: Terms, wait: bool) -> Pending<'a, Answer> {
        Box::pin(async move {
            let attempt = || {
                request("acquire", &ticket.key)
                    .arg(&ticket.token.text)
                    .arg(millis(terms.ttl))
                    .replicated()
            };
            let answer = reply::answer(self.net.send(attempt()).await?)?;
            let channel = helper_name(CHANNEL, &ticket.key);
            if !wait
                || matches!(answer, Answer::Granted)
                || self.net.is_listening(&ticket.key, &channel)
            {
                return Ok(answer);
            }
            // Only a contended key is worth a subscription, and its release may just have passed.
            reply::answer(self.net.send(attempt().listening(channel)).await?)
        })
    }

    fn renew<'a>(&'a self, ticket: &'a Ticket, terms: Terms) -> Pending<'a, bool> {
        let request = request("renew", &ticket.key).arg(&ticket.token.text).arg(millis(terms.ttl));
        Box::pin(async move {
            reply::confirmed(self.net.send(request.replicated().patience(terms.ttl / 8)).await?)
        })
    }

    fn release<'a>(&'a self, ticket: &'a Ticket, delay: Duration) -> Pending<'a, bool> {
        let request = if delay.is_zero() {
            self.freeing("release", &ticket.key).arg(&ticket.token.text)
        } else {
            request("release_in", &ticket.key).arg(&ticket.token.text).arg(millis(delay))
        };
        Box::pin(async move { parse(self.net.send(request.even_if_abandoned()).await?.value) })
    }

    fn draw_fence<'a>(&'a self, keys: &'a [Key]) -> Pending<'a, i64> {
        Box::pin(async move {
            // Each key has its own counter. The first pass ends on the highest, and the second
            // lifts the others to it.
            let mut drawn = 0;
            for key in keys {
                drawn = self.draw(key, drawn).await?;
            }
            for key in keys.iter().rev().skip(1) {
                self.draw(key, drawn).await?;
            }
            Ok(drawn)
        })
    }

    fn inspect<'a>(&'a self, key: &'a Key) -> Pending<'a, Option<LockInfo>> {
        Box::pin(async move { reply::info(key, self.net.send(request("inspect", key)).await?) })
    }

    fn force_release<'a>(&'a self, key: &'a Key) -> Pending<'a, bool> {
        Box::pin(async move { reply::forced(self.net.send(self.freeing("force", key)).await?) })
    }

    fn keys<'a>(&'a self, prefix: &'a str) -> Pending<'a, Vec<Key>> {
        Box::pin(reply::lock_keys(&self.net, prefix, "hash", |key| request("is_lock", key)))
    }

    fn ping(&self) -> Pending<'_, ()> {
        Box::pin(self.net.ping())
    }
}
