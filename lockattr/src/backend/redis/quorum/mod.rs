//! A majority of independent servers, each holding the native format without a queue.
//!
//! Every request goes to all of them, and `vote` counts the answers. An attempt that fails is
//! undone, and `tracker` sees to that and to the servers that a release does not reach. After each
//! renewal the token is offered to the servers that lack it, so that a lease that was won on a bare
//! majority comes to survive the loss of one of those.

#[cfg(test)]
mod tests;
mod tracker;
mod vote;

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::native::Native;
use super::transport::Plan;
use crate::backend::remote::store::{
    Abilities, Answer, Ask, Attempt, Batch, Held, Holding, Report, Sent, Store,
};
use crate::backend::remote::{Lines, Remote};
use crate::backend::{Boards, Description, Fence, Pending, Protocol, Queries, Settings};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::info::{Holder, LockInfo};
use crate::types::key::Key;
use crate::types::options::{Limit, Terms};
use crate::types::receipt::Receipt;
use crate::types::token::{Mint, Token};
use tracker::{Tracked, Tracker};
use vote::{Enough, VoteCounter, Votes};

#[derive(Clone)]
pub(super) struct Quorum {
    servers: Arc<[Native]>,
    counter: Arc<VoteCounter>,
    tracker: Arc<Tracker>,
}

impl Quorum {
    pub(super) fn new(
        plans: Vec<Plan>,
        settings: &Settings,
        mint: &Arc<Mint>,
        lines: &Arc<Lines>,
    ) -> Result<Self> {
        let voter = |plan| Native::voter(plan, settings, mint, lines.clone());
        let servers: Arc<[Native]> = independent(plans, settings)?.into_iter().map(voter).collect();
        let cleaner = |server: &Native| Remote::new(server.clone(), Arc::default(), settings, mint);
        let tracker = Tracker::new(servers.iter().map(cleaner).collect());
        Ok(Self { counter: Arc::new(VoteCounter::new(servers.len())), servers, tracker })
    }

    fn ask_all<T>(&self, ask: impl Fn(&Native) -> Sent<T>) -> (Vec<Pending<T>>, Vec<Receipt>) {
        self.servers.iter().map(ask).map(|sent| (sent.reply, sent.receipt)).unzip()
    }

    /// The answers of a majority, whatever they are.
    fn gather<T: Send + 'static, U>(
        &self,
        ask: impl Fn(&Native) -> Pending<T>,
        merge: impl FnOnce(Votes<T>) -> U + Send + 'static,
    ) -> Pending<U> {
        let (counter, replies) = (self.counter.clone(), self.servers.iter().map(ask).collect());
        Box::pin(async move {
            let votes = counter.collect(replies, |votes| votes.on_quorum(Enough::Yes)).await;
            if votes.has_quorum() { Ok(merge(votes)) } else { Err(votes.too_few()) }
        })
    }

    /// Each server announces after its own release, so whichever refused a waiter also wakes it.
    fn announce(&self, key: &str) {
        self.servers.iter().for_each(|server| server.announce(key));
    }

    /// Keeps the token if it has won, and undoes it if not.
    fn settle<T>(
        &self,
        mut tracked: Tracked,
        votes: &Votes<T>,
        is_yes: impl Fn(&T) -> bool,
    ) -> bool {
        votes.noes(&is_yes).for_each(|server| tracked.is_not_on(server));
        let has_won = votes.outcome(is_yes) == Some(true);
        if has_won {
            tracked.won();
        }
        has_won
    }

    /// Leaves the other servers to the cleaners.
    fn released<T>(&self, tracked: Option<Tracked>, votes: &Votes<T>) {
        if let Some(mut tracked) = tracked {
            (0..self.servers.len())
                .filter(|server| votes.of(*server).is_some())
                .for_each(|server| tracked.is_not_on(server));
        }
    }
}

fn independent(plans: Vec<Plan>, settings: &Settings) -> Result<Vec<Plan>> {
    if settings.replicas.is_some_and(|replicas| replicas > 0)
        || settings.protocol != Protocol::Native
    {
        return Err(LockError::config(
            "a quorum supports neither `replicas` nor Protocol::Redisson",
        ));
    }

    let servers = plans.iter().map(Plan::single_server).collect::<Option<Vec<_>>>();
    let mut servers = servers
        .ok_or_else(|| LockError::config("each URL of a quorum must be one Redis server"))?;
    servers.sort_unstable();
    if let Some([twice, _]) = servers.windows(2).find(|pair| pair[0] == pair[1]) {
        let cause = "a server is in the quorum twice, and would vote twice";
        return Err(LockError::config(cause).privately(twice));
    }
    if plans.is_empty() {
        Err(LockError::config("a quorum needs at least one URL"))
    } else {
        Ok(plans)
    }
}

/// What a majority's reports add up to, but for the answers. The `undone` tokens hold nothing.
fn summary(votes: &Votes<Report>, undone: &[&str]) -> Report {
    let stays = |holder: &&Holder| holder.token().is_none_or(|token| !undone.contains(&token));
    let holders: Vec<_> =
        votes.answers().filter_map(|report| report.holder.as_ref()).filter(stays).collect();
    // Servers may name different readers, and any of them keeps a writer out.
    let is_reader = |holder: &Holder| holder.permits().is_none();
    let are_allies = |a: &Holder, b: &Holder| a.id() == b.id() || (is_reader(a) && is_reader(b));
    let support = |of: &Holder| holders.iter().filter(|holder| are_allies(holder, of)).count();
    let holder = holders.iter().copied().max_by_key(|holder| support(holder));
    let support = holder.map_or(0, support);
    Report {
        ahead: votes.answers().map(|report| report.ahead).max().unwrap_or(0),
        held: if support >= votes.majority() {
            Held::Surely
        } else if support + votes.missing() >= votes.majority() {
            Held::Possibly
        } else {
            Held::ByNobody
        },
        holder: holder.cloned(),
        ..Report::default()
    }
}

/// How many servers agree with `view`: on one of its holders, or that the key is free.
fn support(views: &Votes<Option<LockInfo>>, view: &Option<LockInfo>) -> usize {
    let agrees = |other: &&Option<LockInfo>| match (view, other) {
        (Some(LockInfo { holders, .. }), Some(other)) => holders
            .first()
            .is_some_and(|first| other.holders.iter().any(|holder| holder.id() == first.id())),
        _ => view.is_none() && other.is_none(),
    };
    views.answers().filter(agrees).count()
}

impl Store for Quorum {
    fn abilities(&self, key: &Key) -> Abilities {
        let has_wake_ups = self.servers.iter().all(|server| server.abilities(key).has_wake_ups);
        Abilities { has_queue: false, has_wake_ups, grants_need_renewal: false }
    }

    fn supports(&self, limit: Limit) -> Result<()> {
        if limit == Limit::EXCLUSIVE || limit == Limit::READ {
            return Ok(());
        }
        Err(LockError::config(
            "a quorum cannot enforce `permits`: different majorities would admit too many holders",
        ))
    }

    fn try_lock(&self, key: &Key, token: &Token, terms: Terms) -> Sent<Attempt> {
        let (replies, receipts) = self.ask_all(|server| server.try_lock(key, token, terms));
        let (this, tracked) = (self.clone(), self.tracker.attempt(key, token, terms, &receipts));
        let reply = Box::pin(async move {
            let is_yes = |attempt: &Attempt| matches!(attempt, Attempt::Granted);
            let enough = |votes: &Votes<_>| {
                votes.outcome(is_yes).map_or(votes.on_quorum(Enough::Soon), |_| Enough::Yes)
            };
            let votes = this.counter.collect(replies, enough).await;
            match (this.settle(tracked, &votes, is_yes), votes.outcome(is_yes)) {
                (true, _) => Ok(Attempt::Granted),
                (_, None) if !votes.has_quorum() => Err(votes.too_few()),
                _ => Ok(Attempt::Held(None)),
            }
        });
        Sent { reply, receipt: Receipt::default() }
    }

    fn exchange(&self, key: &Key, batch: &Batch) -> Sent<Report> {
        let leaving: Vec<_> = batch
            .releases
            .iter()
            .map(|gone| self.tracker.release(key, &gone.token, gone.keep))
            .collect();
        let confirmation = batch.confirm.as_ref().map(|token| self.tracker.watch(key, token));
        let (replies, receipts) = self.ask_all(|server| server.exchange(key, batch));
        if !leaving.is_empty() {
            self.announce(key);
        }
        let attempt = |ask: &Ask| self.tracker.attempt(key, &ask.token, ask.terms, &receipts);
        let (this, attempts) = (self.clone(), batch.asks.iter().map(attempt).collect::<Vec<_>>());
        let (batch, receipt) = (batch.clone(), Receipt::default());
        if !leaving.is_empty() {
            // The tracker undoes asks that fail. A release may have run although the request fails.
            receipt.answer();
        }
        let reply = Box::pin(async move {
            let was_held = |step: usize| move |report: &Report| report.were_held[step];
            let is_undecided = |votes: &Votes<_>| {
                let is_held = was_held(batch.releases.len());
                confirmation.as_ref().is_some_and(|watch| watch.outcome(votes, is_held).is_none())
            };
            let is_yes = |ask: usize| move |report: &Report| report.answers[ask] == Answer::Granted;
            let (asks, is_release) = (attempts.len(), !leaving.is_empty());
            let enough = |votes: &Votes<_>| {
                if is_undecided(votes) {
                    return Enough::No;
                }
                let is_won =
                    !is_release && (0..asks).all(|ask| votes.outcome(is_yes(ask)) == Some(true));
                votes.on_quorum(if is_won { Enough::Yes } else { Enough::Soon })
            };
            let votes = this.counter.collect(replies, enough).await;
            leaving.into_iter().for_each(|tracked| this.released(tracked, &votes));
            // This check must precede `settle`, which would keep a grant that the error hides from its caller.
            if is_undecided(&votes) {
                return Err(votes.too_few());
            }
            let answer = |(ask, tracked)| {
                if this.settle(tracked, &votes, is_yes(ask)) {
                    Answer::Granted
                } else {
                    Answer::Refused
                }
            };
            let answers: Vec<_> = attempts.into_iter().enumerate().map(answer).collect();
            if !votes.has_quorum() {
                return Err(votes.too_few());
            }
            // As for a lone release, only a veto proves a loss.
            let were_held = (0..batch.holdings())
                .map(|step| votes.outcome(was_held(step)) != Some(false))
                .collect();
            let refused =
                batch.asks.iter().zip(&answers).filter(|(_, answer)| **answer == Answer::Refused);
            let undone: Vec<_> = refused.map(|(ask, _)| &*ask.token.text).collect();
            let summary = summary(&votes, &undone);
            let is_contested = summary.held != Held::Surely && answers.contains(&Answer::Refused);
            let held = if answers.contains(&Answer::Granted) { Held::Surely } else { summary.held };
            Ok(Report { were_held, answers, is_contested, held, ..summary })
        });
        Sent { reply, receipt }
    }

    fn renew(&self, holding: &Holding, ttl: Duration, until: Option<Instant>) -> Pending<bool> {
        self.tracker.extend(&holding.key, &holding.token, ttl);
        let watch = self.tracker.watch(&holding.key, &holding.token);
        let replies = self.servers.iter().map(|server| server.renew(holding, ttl, until)).collect();
        let (this, Holding { key, token, .. }) = (self.clone(), holding.clone());
        Box::pin(async move {
            let enough = |votes: &Votes<bool>| match watch.outcome(votes, |held| *held) {
                Some(true) => Enough::Soon,
                Some(false) => Enough::Yes,
                None => Enough::No,
            };
            let votes = this.counter.collect(replies, enough).await;
            crate::env::reached!("a quorum's renewal is undecided" if enough(&votes) == Enough::No);
            let is_held = watch.outcome(&votes, |held| *held).ok_or_else(|| votes.too_few())?;
            for (index, server) in this.servers.iter().enumerate() {
                if is_held && votes.of(index) != Some(&true) {
                    this.tracker.spread(&key, &token, index, |terms| {
                        server.try_lock(&key, &token, Terms { ttl, ..terms }).receipt
                    });
                }
            }
            Ok(is_held)
        })
    }

    fn release(&self, holding: &Holding, keep: Duration) -> Pending<bool> {
        let (this, tracked) =
            (self.clone(), self.tracker.release(&holding.key, &holding.token, keep));
        let replies = self.servers.iter().map(|server| server.release(holding, keep)).collect();
        self.announce(&holding.key);
        Box::pin(async move {
            // The process may end next, so the rest get a moment too.
            let votes = this.counter.collect(replies, |votes| votes.on_quorum(Enough::Soon)).await;
            this.released(tracked, &votes);
            votes
                .outcome(|held| *held)
                .or(votes.has_quorum().then_some(true))
                .ok_or_else(|| votes.too_few())
        })
    }

    fn transfer(&self, from: &Token, to: &Holding, terms: Terms) -> Sent<bool> {
        let (replies, receipts) = self.ask_all(|server| server.transfer(from, to, terms));
        let (this, tracked) =
            (self.clone(), self.tracker.attempt(&to.key, &to.token, terms, &receipts));
        let reply = Box::pin(async move {
            let is_yes = |moved: &bool| *moved;
            let enough =
                |votes: &Votes<_>| votes.outcome(is_yes).map_or(Enough::No, |_| Enough::Soon);
            let votes = this.counter.collect(replies, enough).await;
            this.settle(tracked, &votes, is_yes);
            votes.outcome(is_yes).ok_or_else(|| votes.too_few())
        });
        Sent { reply, receipt: Receipt::default() }
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        let replies = self.servers.iter().map(|server| server.inspect(key)).collect();
        let counter = self.counter.clone();
        Box::pin(async move {
            // Any majority includes a server that knows of the holder. Another may show a rival's
            // attempt that is about to be undone, so a divided answer waits for the rest.
            let enough = |views: &Votes<_>| {
                let is_agreed =
                    views.answers().any(|view| support(views, view) >= views.majority());
                views.on_quorum(if is_agreed { Enough::Yes } else { Enough::Soon })
            };
            let views = counter.collect(replies, enough).await;
            let rank = |view: &&Option<LockInfo>| {
                // A server that lags may lack the latest renewal.
                let info = view.as_ref()?;
                Some((info.holders.len(), support(&views, view), info.time_left()))
            };
            let best = views.answers().max_by_key(rank).cloned().flatten();
            if views.has_quorum() { Ok(best) } else { Err(views.too_few()) }
        })
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        let replies = self.servers.iter().map(|server| server.force_release(key, only)).collect();
        let (this, key) = (self.clone(), key.clone());
        Box::pin(async move {
            let votes = this.counter.collect(replies, |votes| votes.on_quorum(Enough::Soon)).await;
            if !votes.has_quorum() {
                let refusal =
                    votes.failures().find(|error| error.kind() == ErrorKind::InvalidInput);
                return Err(refusal.map_or_else(|| votes.too_few(), LockError::clone));
            }
            this.announce(&key);
            Ok(votes.into_answers().any(|was_held| was_held))
        })
    }

    fn ping(&self) -> Pending<()> {
        self.gather(Native::ping, drop)
    }

    fn is_settled(&self) -> bool {
        self.tracker.is_settled()
    }
}

impl Queries for Quorum {
    fn draw_fence(&self, _holdings: &[(Key, Token)]) -> Pending<Fence> {
        let cause = "a quorum has no single counter to order its leases, so no `fence()`";
        Box::pin(ready(Err(LockError::config(cause))))
    }

    fn keys(&self, start: &str) -> Pending<Vec<Key>> {
        self.gather(|server| server.keys(start), |lists| lists.into_answers().flatten().collect())
    }

    fn boards(&self) -> Option<&dyn Boards> {
        Some(self)
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        let each = join_all(self.servers.iter().map(Native::describe));
        let or_why = |server: Result<Vec<_>>| {
            server.unwrap_or_else(|error| vec![(error.explanation(), String::new())])
        };
        Box::pin(each.map(move |servers| Ok(servers.into_iter().flat_map(or_why).collect())))
    }
}

impl Boards for Quorum {
    fn post(&self, name: &Key, text: &Arc<str>, ttl: Duration) -> Pending<()> {
        self.gather(|server| server.net().post(name, text, ttl), drop)
    }

    fn read(&self, name: &Key) -> Pending<Option<String>> {
        self.gather(|server| server.net().read(name), |texts| texts.into_answers().flatten().max())
    }

    fn names(&self, start: &str) -> Pending<Vec<Key>> {
        self.gather(
            |server| server.net().names(start),
            |lists| lists.into_answers().flatten().collect(),
        )
    }
}
