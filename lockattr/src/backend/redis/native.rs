//! Locks in our own format, on one Redis deployment. The scripts are the other half.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use super::transport::{Listener, Net, Plan, Purpose, Request, Script};
use super::{probe, wire};
use crate::backend::remote::Lines;
use crate::backend::remote::store::{
    Abilities, Attempt, Batch, GRACE, Holding, Report, Sent, Store,
};
use crate::backend::{Boards, Description, Fence, Pending, Queries, Settings};
use crate::types::error::LockError;
use crate::types::info::LockInfo;
use crate::types::key::{Key, Prefix};
use crate::types::options::{Limit, Terms};
use crate::types::time::{deadline_after, millis};
use crate::types::token::{Mint, Token};

/// The parts that come before a script's verbs.
fn preamble() -> String {
    let (bare, record) = (include_str!("scripts/bare.lua"), include_str!("scripts/record.lua"));
    format!("{bare}local GRACE = {}\n{record}", GRACE.as_millis())
}

pub(super) fn source() -> String {
    preamble() + include_str!("scripts/lock.lua")
}

static LOCK: LazyLock<Script> = LazyLock::new(|| Script::new(source()));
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
    /// The zero of the clock readings that waiters leave in Redis.
    epoch: Instant,
}

impl Native {
    pub(super) fn new(plan: Plan, settings: &Settings, mint: &Mint, lines: Arc<Lines>) -> Self {
        let epoch = Instant::now();
        let listener = wire::listener(lines, move |lines, _channel, text| {
            if let Some((key, serial, from, span)) = hand_off(text, epoch) {
                lines.hand_off(key, serial, from, span);
            }
        });
        Self { epoch, ..Self::listening(plan, settings, mint, listener) }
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
            epoch: Instant::now(),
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
        let request =
            Request::script(&LOCK, key).arg(verb).arg(self.net.beside(key, &self.channels));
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
        // A full server can fail an ask, and would fail the other keys' requests with it.
        let request = if batch.asks.is_empty() {
            request.mergeable()
        } else {
            request.listed().purpose(Purpose::Grant)
        };
        request
            .arg(wire::steps(batch, u64::try_from(self.epoch.elapsed().as_millis()).unwrap_or(0)))
    }
}

/// Reads `serial stamp span key`.
fn hand_off(message: &str, epoch: Instant) -> Option<(&str, u64, Instant, Duration)> {
    let mut fields = message.splitn(4, ' ');
    let mut number = || fields.next()?.parse::<u64>().ok();
    let (serial, stamp, span) = (number()?, number()?, number()?);
    let from = deadline_after(epoch, Duration::from_millis(stamp))?;
    Some((fields.next()?, serial, from, Duration::from_millis(span)))
}

impl Store for Native {
    fn abilities(&self, key: &Key) -> Abilities {
        Abilities { has_queue: true, confirms_grants: self.net.waits_for_replicas(key) }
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

    fn renew(
        &self,
        holding: &Holding,
        ttl: Duration,
        remark: Option<&str>,
        until: Option<Instant>,
    ) -> Pending<bool> {
        let Holding { key, token, is_alone } = holding;
        // The bulk verbs read whole values, which is cheap only where no queue is likely.
        let request = if *is_alone && remark.is_none() {
            self.request("renew_all", key).mergeable()
        } else {
            self.request("renew", key)
        };
        let request = request.arg(&token.text).arg(millis(ttl));
        let request =
            remark.into_iter().fold(request, |request, remark| request.arg(remark.to_owned()));
        wire::send(&self.net, request.replicated().urgent(until).patience(ttl / 8), wire::STATUS)
    }

    fn release(&self, holding: &Holding, keep: Duration) -> Pending<bool> {
        let Holding { key, token, is_alone } = holding;
        let request = if *is_alone && keep.is_zero() {
            self.request("release_all", key).mergeable().arg(&token.text)
        } else {
            self.request("release", key).arg(&token.text).arg(millis(keep))
        };
        wire::send(&self.net, request, wire::STATUS)
    }

    fn transfer(&self, from: &Token, to: &Holding, terms: Terms) -> Sent<bool> {
        let request = self.request("transfer", &to.key).arg(&to.token.text).arg(millis(terms.ttl));
        let request = request.arg(&from.text).purpose(Purpose::Grant);
        wire::send_tracked(&self.net, request.replicated(), wire::STATUS)
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        wire::send(&self.net, self.request("inspect", key).purpose(Purpose::Inspection), wire::INFO)
    }

    fn force_release(&self, key: &Key) -> Pending<bool> {
        wire::send(&self.net, self.request("force", key).even_if_abandoned(), wire::FORCED)
    }

    fn lacks_wake_ups(&self) -> bool {
        self.net.lacks_wake_ups()
    }

    fn outage(&self, key: &Key) -> Option<LockError> {
        self.net.outage(key)
    }

    fn ping(&self) -> Pending<()> {
        Box::pin(probe::ping(self.net.clone(), self.prefix.clone(), "string"))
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
            wire::lock_keys(&this.net, &start, "string", |key| {
                this.request("is_lock", key).mergeable()
            })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_hand_off_reads_back(serial: u64, stamp in 0..99_999_999_999_u64, span: u64, key in "(?s).{1,20}") {
            let (epoch, ms) = (Instant::now(), Duration::from_millis);
            let message = format!("{serial} {stamp:011} {span} {key}");
            prop_assert_eq!(hand_off(&message, epoch), Some((&*key, serial, epoch + ms(stamp), ms(span))));
        }

        #[test]
        fn any_message_is_ignored_or_ends_in_its_key(message in "([0-9]{1,21} ){0,4}\\PC{0,8}") {
            prop_assert!(hand_off(&message, Instant::now()).is_none_or(|(key, ..)| message.ends_with(key)));
        }
    }
}
