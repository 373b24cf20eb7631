//! Locks in the format of Redisson's `RLock`. `scripts/redisson.lua` is the other half.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::time::Instant;

use super::transport::{Net, Plan, Purpose, Request, Script};
use super::{probe, wire};
use crate::backend::remote::Lines;
use crate::backend::remote::store::{Abilities, Attempt, Batch, Holding, Report, Sent, Store};
use crate::backend::{Boards, Description, Fence, Pending, Queries, Settings};
use crate::types::error::{LockError, Result};
use crate::types::info::LockInfo;
use crate::types::key::{Key, Prefix};
use crate::types::options::{Limit, Terms};
use crate::types::time::millis;
use crate::types::token::Token;

static LOCK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("scripts/redisson.lua")));

const CHANNEL: &str = "redisson_lock__channel:";
const FENCE_COUNTER: &str = "redisson_lock_token:";

#[derive(Clone)]
pub(super) struct Redisson {
    net: Net,
    prefix: Prefix,
}

impl Redisson {
    pub(super) fn new(plan: Plan, settings: &Settings, lines: Arc<Lines>) -> Self {
        let net = plan.open(wire::listener(lines, |lines, channel, _text| {
            // The locks `a` and `{a}` share one channel.
            let name = channel.strip_prefix(CHANNEL).unwrap_or_default();
            let unwrapped = name.strip_prefix('{').and_then(|name| name.strip_suffix('}'));
            for key in [name].into_iter().chain(unwrapped) {
                lines.freed(key);
            }
        }));
        Self { net, prefix: settings.prefix() }
    }

    fn request(&self, verb: &'static str, key: &Key) -> Request {
        Request::script(&LOCK, key)
            .arg(verb)
            .arg(helper_name(CHANNEL, key))
            .arg(self.net.sharding())
    }

    fn draw(&self, key: &str, at_least: i64) -> Pending<i64> {
        let request = self.request("fence", &helper_name(FENCE_COUNTER, key).into());
        wire::send(&self.net, request.arg(at_least.to_string()).replicated(), wire::FENCE)
    }
}

fn helper_name(kind: &str, key: &str) -> String {
    if key.contains('{') { format!("{kind}{key}") } else { format!("{kind}{{{key}}}") }
}

impl Store for Redisson {
    fn abilities(&self, key: &Key) -> Abilities {
        Abilities {
            has_queue: false,
            has_wake_ups: !self.net.lacks_wake_ups(),
            grants_need_renewal: self.net.waits_for_replicas(key),
        }
    }

    fn supports(&self, limit: Limit) -> Result<()> {
        if limit == Limit::EXCLUSIVE {
            return Ok(());
        }
        Err(LockError::config(
            "Protocol::Redisson has only exclusive locks, so no `read` and no `permits`",
        ))
    }

    fn try_lock(&self, key: &Key, token: &Token, terms: Terms) -> Sent<Attempt> {
        let request = self.request("exchange", key).arg(Batch::one_try(token, terms).to_string());
        wire::send_tracked(&self.net, request.purpose(Purpose::Grant).replicated(), wire::ATTEMPT)
    }

    fn exchange(&self, key: &Key, batch: &Batch) -> Sent<Report> {
        let mut request = self.request("exchange", key).arg(batch.to_string());
        if !batch.asks.is_empty() {
            request = request.purpose(Purpose::Grant);
        }
        if batch.listens {
            request = request.listening(helper_name(CHANNEL, key));
        }
        wire::exchange(&self.net, request, batch)
    }

    fn renew(&self, holding: &Holding, ttl: Duration, until: Option<Instant>) -> Pending<bool> {
        let request = self.request("renew", &holding.key).arg(&holding.token.text).arg(millis(ttl));
        wire::send(&self.net, request.replicated().urgent(until).patience(ttl / 8), wire::STATUS)
    }

    fn release(&self, holding: &Holding, keep: Duration) -> Pending<bool> {
        let request = self.request("release", &holding.key).arg(&holding.token.text);
        wire::send(&self.net, request.arg(millis(keep)), wire::STATUS)
    }

    fn transfer(&self, from: &Token, to: &Holding, terms: Terms) -> Sent<bool> {
        let request = self.request("transfer", &to.key).arg(&to.token.text).arg(millis(terms.ttl));
        let request = request.arg(&from.text).purpose(Purpose::Grant);
        wire::send_tracked(&self.net, request.replicated(), wire::STATUS)
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        wire::send(&self.net, self.request("inspect", key), wire::INFO)
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        let request = self.request("force", key).arg(only.unwrap_or_default().to_owned());
        wire::send(&self.net, request, wire::FORCED)
    }

    fn outage(&self, key: &Key) -> Option<LockError> {
        self.net.outage(key)
    }

    fn ping(&self) -> Pending<()> {
        Box::pin(probe::ping(self.net.clone(), self.prefix.clone(), "redisson"))
    }
}

impl Queries for Redisson {
    fn draw_fence(&self, holdings: &[(Key, Token)]) -> Pending<Fence> {
        let (this, keys) = (self.clone(), holdings.to_vec());
        Box::pin(async move {
            // Each key has its own counter. The first pass ends on the highest, and the second
            // lifts the others to it.
            let mut drawn = 0;
            for (key, _) in &keys {
                drawn = this.draw(key, drawn).await?;
            }
            for (key, _) in keys.iter().rev().skip(1) {
                this.draw(key, drawn).await?;
            }
            Ok(Fence { number: drawn, is_confirmed: false })
        })
    }

    fn keys(&self, start: &str) -> Pending<Vec<Key>> {
        let (this, start) = (self.clone(), start.to_owned());
        Box::pin(async move {
            wire::lock_keys(&this.net, &start, Some("hash"), |key| this.request("is_lock", key))
                .await
        })
    }

    fn boards(&self) -> Option<&dyn Boards> {
        Some(&self.net)
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        Box::pin(self.net.clone().describe())
    }
}
