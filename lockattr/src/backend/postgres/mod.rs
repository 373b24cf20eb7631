//! Locks in PostgreSQL, as leased rows. `schema` is the other half, with the state machine.
//!
//! A request is a `job`. `lanes` hands it to a `lane`, which has one `connection` and sends all that
//! has queued up in its `backlog` as one statement, so that they share a commit. No lock or waiter
//! depends on a connection: `link` replaces it, `hosts` chooses a host, and `dial` logs in there.
//! `wire` writes requests and reads answers, and `url` reads libpq's URLs.

mod backlog;
mod connection;
mod diagnosis;
mod dial;
mod failure;
mod fences;
mod hosts;
mod job;
mod lane;
mod lanes;
mod link;
#[cfg(test)]
pub(super) mod model_test;
mod options;
mod pooler;
mod schema;
mod server;
mod shortcut;
mod ssl;
mod transaction;
mod url;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::remote::store::{Abilities, Attempt, Batch, Holding, Report, Sent, Store};
use super::remote::{Lines, Remote};
use super::{Backend, Boards, Description, Fence, Pending, Protocol, Queries, Settings};
use crate::types::blocker::Blocker;
use crate::types::error::{LockError, Result};
use crate::types::info::LockInfo;
use crate::types::key::Key;
use crate::types::options::{Limit, Terms};
use crate::types::time::millis;
use crate::types::token::{Mint, Token};
use job::{Job, Kind, UnsentRenewals};
use lanes::Lanes;
pub use schema::SCHEMA;
use server::Server;

/// A longer key does not fit a notification. `lockattr.wake_first` has the same number.
const LONGEST_NOTIFIED_KEY: usize = 3900;

#[derive(Clone)]
struct Postgres {
    lanes: Arc<Lanes>,
    server: Arc<Server>,
    unsent: UnsentRenewals,
}

pub(super) fn open(settings: &mut Settings, mint: &Arc<Mint>) -> Result<Arc<dyn Backend>> {
    if settings.replicas.is_some() || settings.protocol != Protocol::Native {
        return Err(LockError::config(
            "PostgreSQL has neither Protocol::Redisson nor `replicas`: set synchronous_standby_names on the server",
        ));
    }
    let lines = Arc::<Lines>::default();
    Ok(Remote::new(Postgres::new(settings, mint, lines.clone())?, lines, settings, mint))
}

impl Postgres {
    fn new(settings: &mut Settings, mint: &Mint, lines: Arc<Lines>) -> Result<Self> {
        let server = Arc::new(Server::new(url::parse(settings)?, settings, mint, lines));
        let (lanes, unsent) = (Arc::new(Lanes::new(server.clone())), UnsentRenewals::default());
        Ok(Self { lanes, server, unsent })
    }

    fn ask<T: 'static>(
        &self,
        kind: Kind,
        key: &Key,
        request: String,
        read: fn(&str) -> Option<T>,
    ) -> Pending<T> {
        self.lanes.send(Job::new(kind, key, request), read).reply
    }

    /// `table` is `locks` or `boards`.
    fn scan(&self, table: &'static str, start: &str) -> Pending<Vec<Key>> {
        let (this, start) = (self.clone(), Key::from(start));
        Box::pin(async move {
            let (mut keys, mut after) = (Vec::new(), String::new());
            loop {
                let (next, page) =
                    this.ask(Kind::Read, &start, format!("{table} {after}"), wire::page).await?;
                keys.extend(page);
                if next.is_empty() {
                    return Ok(keys);
                }
                after = next;
            }
        })
    }
}

impl Store for Postgres {
    fn abilities(&self, key: &Key) -> Abilities {
        let has_wake_ups = !self.server.lacks_wake_ups() && key.len() <= LONGEST_NOTIFIED_KEY;
        Abilities { has_queue: true, has_wake_ups, grants_need_renewal: false }
    }

    fn try_lock(&self, key: &Key, token: &Token, terms: Terms) -> Sent<Attempt> {
        if terms.limit != Limit::EXCLUSIVE {
            let job =
                Job::new(Kind::Write, key, format!("exchange{}", Batch::one_try(token, terms)));
            return self.lanes.send(job, |answer| Some(wire::report(answer, 0, 1)?.of_one_try()));
        }
        let request = format!("seize {} {}", token.text, millis(terms.ttl));
        let (mut job, answer) = Job::new(Kind::Write, key, request);
        job.has_shortcut = true;
        self.lanes.send((job, answer), |answer| {
            Some(if wire::status(answer)? { Attempt::Granted } else { Attempt::Held(None) })
        })
    }

    fn exchange(&self, key: &Key, batch: &Batch) -> Sent<Report> {
        let kind = if batch.queue.is_some() { Kind::CheckIn } else { Kind::Write };
        let (holdings, asks) = (batch.holdings(), batch.asks.len());
        let job = Job::new(kind, key, format!("exchange{batch}"));
        self.lanes.send(job, move |answer| wire::report(answer, holdings, asks))
    }

    fn renew(&self, holding: &Holding, ttl: Duration, until: Option<Instant>) -> Pending<bool> {
        let Holding { key, token, is_alone } = holding;
        let request = format!("renew {} {}", token.text, millis(ttl));
        let (mut job, answer) = Job::new(Kind::Renewal { ttl, until }, key, request);
        job.has_shortcut = !is_alone;
        job.unsent = until.map(|_| self.unsent.add(token.serial));
        self.lanes.send((job, answer), wire::status).reply
    }

    fn is_renewal_unsent(&self, token: &Token) -> bool {
        self.unsent.contains(token.serial)
    }

    fn release(&self, holding: &Holding, keep: Duration) -> Pending<bool> {
        let request = format!("release {} {}", holding.token.text, millis(keep));
        let (mut job, answer) = Job::new(Kind::Write, &holding.key, request);
        job.has_shortcut = holding.is_alone;
        self.lanes.send((job, answer), wire::status).reply
    }

    fn transfer(&self, from: &Token, to: &Holding, terms: Terms) -> Sent<bool> {
        let request = format!("transfer {} {} {}", to.token.text, millis(terms.ttl), from.text);
        self.lanes.send(Job::new(Kind::Write, &to.key, request), wire::status)
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        self.ask(Kind::Read, key, "inspect".into(), wire::info)
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        let request = only.map_or("force".into(), |token| format!("force {token}"));
        self.ask(Kind::Write, key, request, wire::status)
    }

    fn ping(&self) -> Pending<()> {
        let this = self.clone();
        Box::pin(async move {
            let missing =
                this.ask(Kind::Read, &Key::default(), "missing".into(), wire::text).await?;
            if !missing.is_empty() {
                return Err(LockError::config(format!(
                    "locks need {missing}, which the role lacks"
                )));
            }
            // It takes and gives back a row, so that a commit is proved too.
            this.ask(
                Kind::Write,
                &format!("lockattr:ping:{}", crate::env::random()).into(),
                "force".into(),
                wire::status,
            )
            .await
            .map(drop)
        })
    }

    fn outage(&self, key: &Key) -> Option<LockError> {
        self.server.outage().or_else(|| self.server.is_blocked(key).then(backlog::blocked))
    }
}

impl Queries for Postgres {
    fn draw_fence(&self, holdings: &[(Key, Token)]) -> Pending<Fence> {
        let (mut job, answer) = Job::new(Kind::Fence, &Key::default(), String::new());
        job.holdings = holdings.to_vec();
        self.lanes.send((job, answer), fences::read).reply
    }

    fn keys(&self, start: &str) -> Pending<Vec<Key>> {
        self.scan("locks", start)
    }

    fn boards(&self) -> Option<&dyn Boards> {
        Some(self)
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        Box::pin(diagnosis::describe(self.server.clone()))
    }

    fn blockers(&self) -> Pending<Vec<Blocker>> {
        Box::pin(diagnosis::blockers(self.server.clone()))
    }
}

impl Boards for Postgres {
    fn post(&self, name: &Key, text: &Arc<str>, ttl: Duration) -> Pending<()> {
        self.ask(Kind::Write, name, format!("post {}\n{text}", millis(ttl)), |answer| {
            wire::status(answer).map(drop)
        })
    }

    fn read(&self, name: &Key) -> Pending<Option<String>> {
        self.ask(Kind::Read, name, "read".into(), |answer| {
            Some((!answer.is_empty()).then(|| answer.into()))
        })
    }

    fn names(&self, start: &str) -> Pending<Vec<Key>> {
        self.scan("boards", start)
    }
}
