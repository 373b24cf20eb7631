//! Locks in our own format, on one Redis deployment. `lock.lua` is the other half.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::Value;
use tokio::time::Instant;

use super::{Answer, Backend, Key, Kind, Pending, Standing, Terms, Ticket, reply};
use crate::backend::lines::{CHECK_IN, Grant, Lines};
use crate::backend::redis::transport::{Net, Plan, Request, Script, parse};
use crate::types::error::Result;
use crate::types::info::LockInfo;
use crate::types::util::{after, millis};

static LOCK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lock.lua")));
static FENCE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("fence.lua")));

pub(crate) struct Native {
    pub(super) net: Net,
    client: Arc<str>,
    /// A client's wake-up channel is this, then its id.
    channels: Arc<str>,
    fence_counter: Key,
    /// The zero of the clock readings that waiters leave in Redis.
    epoch: Instant,
}

impl Native {
    pub(crate) fn new(plan: Plan, prefix: &str, client: &str, lines: Arc<Lines>) -> Self {
        let epoch = Instant::now();
        // A hand-off is not known to be replicated until the waiter has asked for it again.
        let trusted = !plan.waits_for_replicas();
        let net = plan.open(move |_, message| {
            if let Some((key, serial, grant)) = hand_off(message, epoch) {
                lines.hand_off(key, serial, trusted.then_some(grant));
            }
        });
        Self::over(net, prefix, client, epoch)
    }

    pub(super) fn over(net: Net, prefix: &str, client: &str, epoch: Instant) -> Self {
        Self {
            net,
            client: client.into(),
            channels: format!("{prefix}lockattr:wake:").into(),
            fence_counter: format!("{prefix}lockattr:fence").into(),
            epoch,
        }
    }

    fn request(&self, verb: &'static str, key: &Key) -> Request {
        Request::script(&LOCK, key)
            .arg(verb)
            .arg(self.net.beside(key, &self.channels))
            .arg(self.net.sharding())
    }

    fn stamp(&self) -> u64 {
        u64::try_from(self.epoch.elapsed().as_millis()).unwrap_or(0)
    }

    /// A request that never joins the queue.
    pub(super) fn attempt(&self, ticket: &Ticket, terms: Terms) -> Request {
        let request = self.request("acquire", &ticket.key).arg(&ticket.token.text);
        request.arg(millis(terms.ttl)).arg(u64::from(terms.limit.0)).replicated()
    }

    /// The bulk verbs read whole values, which is cheap only where no queue is likely.
    fn owner_request(&self, [single, bulk]: [&'static str; 2], ticket: &Ticket) -> Request {
        let request = if ticket.seized {
            self.request(bulk, &ticket.key).mergeable()
        } else {
            self.request(single, &ticket.key)
        };
        request.arg(&ticket.token.text)
    }

    pub(super) fn releasing(&self, ticket: &Ticket, delay: Duration) -> Request {
        let request = if delay.is_zero() {
            self.owner_request(["release", "release_all"], ticket)
        } else {
            self.request("release_in", &ticket.key).arg(&ticket.token.text).arg(millis(delay))
        };
        request.even_if_abandoned()
    }

    pub(super) fn renewing(&self, ticket: &Ticket, ttl: Duration) -> Request {
        self.owner_request(["renew", "renew_all"], ticket)
            .arg(millis(ttl))
            .replicated()
            .patience(ttl / 8)
    }

    async fn join(&self, ticket: &Ticket, terms: Terms) -> Result<Answer> {
        let channel = [&*self.net.beside(&ticket.key, &self.channels), &self.client].concat();
        let request = self.attempt(ticket, terms).arg(self.stamp()).listening(channel);
        reply::answer(self.net.send(request).await?)
    }
}

/// Reads `serial stamp span key`.
fn hand_off(message: &str, epoch: Instant) -> Option<(&str, u64, Grant)> {
    let mut fields = message.splitn(4, ' ');
    let mut number = || fields.next()?.parse::<u64>().ok();
    let (serial, stamp, span) = (number()?, number()?, number()?);
    let from = after(epoch, Duration::from_millis(stamp))?;
    Some((fields.next()?, serial, Grant { from, span: Duration::from_millis(span) }))
}

impl Backend for Native {
    fn kind(&self) -> Kind {
        Kind::Native
    }

    fn seize<'a>(&'a self, ticket: &'a Ticket, ttl: Duration) -> Option<Pending<'a, bool>> {
        Some(Box::pin(async move {
            let request = Request::command("SET", &ticket.key).arg(&ticket.token.text);
            let reply =
                self.net.send(request.arg("NX").arg("PX").arg(millis(ttl)).replicated()).await?;
            if reply.value == Value::Nil { Ok(false) } else { reply.replicated.map(|()| true) }
        }))
    }

    fn acquire<'a>(&'a self, ticket: &'a Ticket, terms: Terms, wait: bool) -> Pending<'a, Answer> {
        if wait {
            return Box::pin(self.join(ticket, terms));
        }
        Box::pin(async move { reply::answer(self.net.send(self.attempt(ticket, terms)).await?) })
    }

    fn check_in<'a>(&'a self, key: &'a Key) -> Option<Pending<'a, Standing>> {
        Some(Box::pin(async move {
            let request = self
                .request("check_in", key)
                .arg(&self.client)
                .arg(self.stamp())
                .patience(CHECK_IN / 2);
            let (queued, holding, holder) = parse(self.net.send(request).await?.value)?;
            Ok(Standing { queued, holding, holder: reply::holder(holder) })
        }))
    }

    fn renew<'a>(&'a self, ticket: &'a Ticket, terms: Terms) -> Pending<'a, bool> {
        Box::pin(
            async move { reply::confirmed(self.net.send(self.renewing(ticket, terms.ttl)).await?) },
        )
    }

    fn release<'a>(&'a self, ticket: &'a Ticket, delay: Duration) -> Pending<'a, bool> {
        Box::pin(async move { parse(self.net.send(self.releasing(ticket, delay)).await?.value) })
    }

    fn draw_fence<'a>(&'a self, _keys: &'a [Key]) -> Pending<'a, i64> {
        Box::pin(async move {
            reply::fence(
                self.net.send(Request::script(&FENCE, &self.fence_counter).replicated()).await?,
            )
        })
    }

    fn inspect<'a>(&'a self, key: &'a Key) -> Pending<'a, Option<LockInfo>> {
        Box::pin(
            async move { reply::info(key, self.net.send(self.request("inspect", key)).await?) },
        )
    }

    fn force_release<'a>(&'a self, key: &'a Key) -> Pending<'a, bool> {
        Box::pin(async move {
            reply::forced(self.net.send(self.request("force", key).even_if_abandoned()).await?)
        })
    }

    fn keys<'a>(&'a self, prefix: &'a str) -> Pending<'a, Vec<Key>> {
        Box::pin(reply::lock_keys(&self.net, prefix, "string", |key| self.request("is_lock", key)))
    }

    fn ping(&self) -> Pending<'_, ()> {
        Box::pin(self.net.ping())
    }
}
