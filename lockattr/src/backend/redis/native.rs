//! Locks in our own format, on one Redis deployment. The scripts are the other half.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use super::transport::{Listener, Net, Plan, Purpose, Request, Script};
use super::{probe, wire};
use crate::backend::remote::Lines;
use crate::backend::remote::store::{
    Abilities, Attempt, Award, Batch, GRACE, Holding, Report, Sent, Store,
};
use crate::backend::{Boards, Description, Fence, Pending, Queries, Settings};
use crate::types::error::LockError;
use crate::types::info::LockInfo;
use crate::types::key::{Key, Prefix};
use crate::types::options::{Limit, Terms};
use crate::types::time::millis;
use crate::types::token::{Mint, Token};

/// The parts that come before a script's verbs.
fn preamble() -> String {
    let (bare, record) = (include_str!("scripts/bare.lua"), include_str!("scripts/record.lua"));
    format!("{bare}local GRACE_MS = {}\n{record}", GRACE.as_millis())
}

pub(super) fn source() -> String {
    preamble() + include_str!("scripts/lock.lua")
}

static LOCK: LazyLock<Script> = LazyLock::new(|| Script::new(source()));
static FROM_FORMAT_1: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        preamble() + include_str!("scripts/format_1.lua") + include_str!("scripts/lock.lua"),
    )
});
static FENCE: LazyLock<Script> =
    LazyLock::new(|| Script::new(preamble() + include_str!("scripts/fence.lua")));

#[derive(Clone)]
pub(super) struct Native {
    net: Net,
    client: Arc<str>,
    prefix: Prefix,
    /// A client's wake-up channel is this, then its id.
    channels: Arc<str>,
    /// On a quorum's server, a key's releases are announced on this, then the key.
    announcements: Option<Arc<str>>,
}

impl Native {
    pub(super) fn new(plan: Plan, settings: &Settings, mint: &Mint, lines: Arc<Lines>) -> Self {
        let listener = wire::listener(lines, |lines, _channel, text| match wake_up(text) {
            Some((key, Award { serial: 0, .. })) => lines.wake(key),
            Some((key, award)) => lines.grant(key, award),
            None => {}
        });
        Self::listening(plan, settings, mint, listener)
    }

    /// One server of a quorum. Its requests go out even once the vote is decided.
    pub(super) fn voter(plan: Plan, settings: &Settings, mint: &Mint, lines: Arc<Lines>) -> Self {
        let base: Arc<str> = format!("{}lockattr:freed:", settings.prefix().as_str()).into();
        let announcements = Some(base.clone());
        let listener = wire::listener(lines, move |lines, channel, _text| {
            lines.freed(channel.strip_prefix(&*base).unwrap_or_default());
        });
        Self { announcements, ..Self::listening(plan, settings, mint, listener) }
    }

    fn listening(plan: Plan, settings: &Settings, mint: &Mint, listener: impl Listener) -> Self {
        Self {
            net: plan.open(listener),
            client: mint.client().clone(),
            prefix: settings.prefix(),
            channels: format!("{}lockattr:wake:", settings.prefix().as_str()).into(),
            announcements: None,
        }
    }

    /// Its boards, for a quorum to gather.
    pub(super) fn net(&self) -> &dyn Boards {
        &self.net
    }

    pub(super) fn announce(&self, key: &str) {
        if let Some(base) = &self.announcements {
            let request = Request::command("PUBLISH", &[base, key].concat().into()).arg("");
            self.net.post(request.expecting(|reply| matches!(reply, Value::Int(_))));
        }
    }

    fn request(&self, verb: &'static str, key: &Key) -> Request {
        self.request_of(&LOCK, verb, key)
    }

    fn request_of(&self, script: &'static Script, verb: &'static str, key: &Key) -> Request {
        let request =
            Request::script(script, key).arg(verb).arg(self.net.beside(key, &self.channels));
        self.for_vote(request.arg(self.net.sharding()))
    }

    fn for_vote(&self, request: Request) -> Request {
        if self.announcements.is_some() { request.even_if_abandoned() } else { request }
    }

    fn exchanging(&self, key: &Key, batch: &Batch) -> Request {
        let request = self.request("exchange", key).arg(&self.client);
        let request = match &self.announcements {
            Some(base) => request.arg(base),
            None => request.arg(""),
        };
        // A full server can fail an ask, so releases alone are never merged with one.
        let request = match batch.asks.is_empty() {
            true => request.arg("releases"),
            false => request.arg("asks").purpose(Purpose::Grant),
        };
        // Merged requests move ahead of others, and a single attempt must follow its task's last release.
        let is_attempt = !batch.listens && !batch.asks.is_empty();
        let request = if is_attempt { request.listed() } else { request.mergeable() };
        request.arg(batch.to_string())
    }
}

/// Reads `SERIAL STAMP AFTER RIVAL_AGE KEY`, with the spans in µs. A serial of 0 grants nothing.
fn wake_up(message: &str) -> Option<(&str, Award)> {
    let mut fields = message.splitn(5, ' ');
    let mut number = || fields.next()?.parse::<u64>().ok();
    let award = Award {
        serial: number()?,
        stamp: number()?,
        after: Duration::from_micros(number()?),
        rival_age: Duration::from_micros(number()?),
    };
    Some((fields.next()?, award))
}

impl Store for Native {
    fn abilities(&self, key: &Key) -> Abilities {
        Abilities {
            has_queue: true,
            has_wake_ups: !self.net.lacks_wake_ups(),
            grants_need_renewal: self.net.waits_for_replicas(key),
        }
    }

    fn try_lock(&self, key: &Key, token: &Token, terms: Terms) -> Sent<Attempt> {
        if terms.limit != Limit::EXCLUSIVE {
            let request = self.exchanging(key, &Batch::one_try(token, terms));
            return wire::send_tracked(&self.net, request.replicated(), wire::ATTEMPT);
        }
        let request = Request::command("SET", key)
            .arg(&token.text)
            .arg("NX")
            .arg("PX")
            .arg(millis(terms.ttl))
            .purpose(Purpose::Grant);
        wire::send_tracked(&self.net, self.for_vote(request).replicated(), wire::SET)
    }

    fn exchange(&self, key: &Key, batch: &Batch) -> Sent<Report> {
        let mut request = self.exchanging(key, batch);
        if batch.listens {
            request = request.listening(match &self.announcements {
                Some(base) => [&**base, key].concat(),
                None => [&*self.net.beside(key, &self.channels), &self.client].concat(),
            });
        }
        wire::exchange(&self.net, request, batch)
    }

    fn renew(&self, holding: &Holding, ttl: Duration, until: Option<Instant>) -> Pending<bool> {
        let request = self.request("renew", &holding.key).mergeable();
        let request = request.arg(&holding.token.text).arg(millis(ttl));
        wire::send(&self.net, request.replicated().urgent(until).patience(ttl / 8), wire::STATUS)
    }

    fn release(&self, holding: &Holding, keep: Duration) -> Pending<bool> {
        let request = self.request("release", &holding.key).mergeable();
        wire::send(&self.net, request.arg(&holding.token.text).arg(millis(keep)), wire::STATUS)
    }

    fn transfer(&self, from: &Token, to: &Holding, terms: Terms) -> Sent<bool> {
        let script = if from.is_format_1() { &FROM_FORMAT_1 } else { &LOCK };
        let request = self.request_of(script, "transfer", &to.key);
        let request = request.arg(&to.token.text).arg(millis(terms.ttl)).arg(&from.text);
        wire::send_tracked(&self.net, request.purpose(Purpose::Grant).replicated(), wire::MOVED)
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        wire::send(&self.net, self.request("inspect", key).purpose(Purpose::Inspection), wire::INFO)
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        let request = self.request("force", key).arg(only.unwrap_or_default().to_owned());
        wire::send(&self.net, request.even_if_abandoned(), wire::FORCED)
    }

    fn outage(&self, key: &Key) -> Option<LockError> {
        self.net.outage(key)
    }

    fn ping(&self) -> Pending<()> {
        Box::pin(probe::ping(self.net.clone(), self.prefix.clone(), "native"))
    }
}

impl Queries for Native {
    fn draw_fence(&self, holdings: &[(Key, Token)]) -> Pending<Fence> {
        let counter = format!("{}lockattr:fence", self.prefix.as_str()).into();
        let request = Request::script(&FENCE, &counter).arg("fence");
        let request = holdings
            .iter()
            .fold(request, |request, (key, token)| request.also_key(key).arg(&token.text));
        wire::send(&self.net, request.replicated(), wire::CONFIRMED_FENCE)
    }

    fn keys(&self, start: &str) -> Pending<Vec<Key>> {
        let (this, start) = (self.clone(), start.to_owned());
        Box::pin(async move {
            let is_lock = |key: &Key| this.request("is_lock", key).mergeable();
            wire::lock_keys(&this.net, &start, None, is_lock).await
        })
    }

    fn boards(&self) -> Option<&dyn Boards> {
        Some(&self.net)
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        Box::pin(self.net.clone().describe())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_wake_up_reads_back(serial: u64, stamp: u64, after: u64, age: u64, key in "(?s).{1,20}") {
            let message = format!("{serial} {stamp} {after} {age} {key}");
            let (after, rival_age) = (Duration::from_micros(after), Duration::from_micros(age));
            prop_assert_eq!(wake_up(&message), Some((&*key, Award { serial, stamp, after, rival_age })));
        }

        #[test]
        fn any_message_is_ignored_or_ends_in_its_key(message in "([0-9]{1,21} ){0,5}\\PC{0,8}") {
            prop_assert!(wake_up(&message).is_none_or(|(key, _)| message.ends_with(key)));
        }
    }
}
