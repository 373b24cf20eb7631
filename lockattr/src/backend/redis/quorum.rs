//! A majority of independent servers, each holding the native format without a queue.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{Shared, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use futures_util::{FutureExt, TryFutureExt};
use tokio::time::Instant;

use super::{Answer, Backend, Key, Kind, Limit, Native, Pending, Terms, Ticket, reply};
use crate::backend::lines::Lines;
use crate::backend::redis::transport::{Plan, Reply, Request, parse};
use crate::backend::retry;
use crate::lease::watchdog;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::info::LockInfo;
use crate::types::util::{before, locked};

/// How long a split vote waits for the rest, once a majority has answered. They may be frozen.
const STRAGGLERS: Duration = Duration::from_millis(30);

pub(crate) struct Quorum {
    servers: Vec<Arc<Native>>,
    /// For each server, whether it missed the last release.
    lagging: Vec<AtomicBool>,
    /// A key's releases are announced on this, then the key.
    channels: String,
    /// By key and token serial, the attempts that are neither undone nor released.
    attempts: Mutex<HashMap<(Key, u64), Attempt>>,
}

/// Outlives its grant, which needs only a majority: a release on another connection can overtake
/// the request to a slower server.
struct Attempt {
    ballots: Vec<Shared<Pending<'static, Answer>>>,
    ttl: Duration,
}

struct Votes<T> {
    yes: Vec<T>,
    no: Vec<T>,
    failures: Vec<LockError>,
}

impl Quorum {
    pub(crate) fn new(plans: Vec<Plan>, prefix: &str, client: &str, lines: &Arc<Lines>) -> Self {
        let channels = format!("{prefix}lockattr:freed:");
        let server = |plan: Plan| {
            let (lines, channels) = (lines.clone(), channels.clone());
            let net = plan.open(move |channel, _| {
                lines.freed(channel.strip_prefix(&channels).unwrap_or_default())
            });
            Arc::new(Native::over(net, prefix, client, Instant::now()))
        };
        let lagging = plans.iter().map(|_| AtomicBool::new(false)).collect();
        let servers = plans.into_iter().map(server).collect();
        Self { lagging, servers, channels, attempts: Mutex::default() }
    }

    fn majority(&self) -> usize {
        self.servers.len() / 2 + 1
    }

    /// Counts every server's answer, and stops listening as soon as the outcome is known. Requests that must
    /// still reach the others are marked `even_if_abandoned`.
    async fn poll<T>(
        &self,
        ballots: impl Iterator<Item = impl Future<Output = Result<T>>>,
        is_yes: fn(&T) -> bool,
        grace: Option<Duration>,
    ) -> Votes<T> {
        let mut open: FuturesUnordered<_> = ballots.collect();
        let mut votes = Votes { yes: Vec::new(), no: Vec::new(), failures: Vec::new() };
        let mut deadline = None;
        while let Some(Some(vote)) = before(deadline, open.next()).await {
            match vote {
                Ok(vote) if is_yes(&vote) => votes.yes.push(vote),
                Ok(vote) => votes.no.push(vote),
                Err(error) => votes.failures.push(error),
            }
            if votes.yes.len() >= self.majority()
                || self.is_veto(votes.no.len())
                || self.is_veto(votes.failures.len())
            {
                break;
            }
            if deadline.is_none() && votes.yes.len() + votes.no.len() >= self.majority() {
                deadline = grace.map(|grace| Instant::now() + grace);
            }
        }
        votes
    }

    fn each<'a, F>(&'a self, ask: impl Fn(&'a Native) -> F) -> std::vec::IntoIter<F> {
        self.servers.iter().map(|server| ask(server)).collect::<Vec<_>>().into_iter()
    }

    /// Whether so many servers leave too few for a majority.
    fn is_veto(&self, count: usize) -> bool {
        self.servers.len() - count < self.majority()
    }

    /// The answers of a majority, whatever they are.
    async fn gather<'a, T>(&'a self, ask: impl Fn(&'a Native) -> Pending<'a, T>) -> Result<Vec<T>> {
        let votes = self.poll(self.each(ask), |_| true, None).await;
        if votes.yes.len() >= self.majority() { Ok(votes.yes) } else { Err(self.too_few(&votes)) }
    }

    fn too_few<T>(&self, votes: &Votes<T>) -> LockError {
        let refusals =
            votes.failures.iter().filter(|error| error.kind() == ErrorKind::Config).count();
        let kind = if self.is_veto(refusals) { ErrorKind::Config } else { ErrorKind::Unavailable };
        let causes: Vec<_> = votes.failures.iter().map(LockError::cause).collect();
        let (needed, all) = (self.majority(), self.servers.len());
        LockError::new(
            kind,
            format!("{needed} of {all} servers must agree, and too few did: {}", causes.join("; ")),
        )
        .in_doubt()
    }

    fn channel(&self, key: &str) -> String {
        [&self.channels, key].concat()
    }

    async fn attempt(&self, ticket: &Ticket, terms: Terms, wait: bool) -> Result<Answer> {
        let ask = |server| {
            let request = Native::attempt(server, ticket, terms).even_if_abandoned();
            server.net.send_detached(request).map(|reply| reply::answer(reply?)).boxed().shared()
        };
        let ballots = self.each(ask);
        let attempt = Attempt { ballots: ballots.clone().collect(), ttl: terms.ttl };
        locked(&self.attempts).insert((ticket.key.clone(), ticket.token.serial), attempt);
        let mut votes = self
            .poll(ballots.clone(), |answer| matches!(answer, Answer::Granted), Some(STRAGGLERS))
            .await;
        if votes.yes.len() >= self.majority() {
            return Ok(Answer::Granted);
        }
        self.take_attempt(ticket);
        let undo = |(server, ballot): (&Arc<Native>, _)| {
            // Follows the attempt on the same connection. Nobody is woken: nothing was freed.
            let request = server.releasing(ticket, Duration::ZERO);
            let first = server.net.send_detached(if wait {
                request.listening(self.channel(&ticket.key))
            } else {
                request
            });
            let first = first.map(was_held);
            finish_undoing(server.clone(), ticket.clone(), terms.ttl, Duration::ZERO, ballot, first)
        };
        watchdog::runtime()?.spawn(join_all(self.servers.iter().zip(ballots).map(undo)));
        let answered = votes.yes.len() + votes.no.len();
        let is_busy = answered >= self.majority() || self.is_veto(votes.no.len());
        votes.no.pop().filter(|_| is_busy).ok_or_else(|| self.too_few(&votes))
    }

    fn take_attempt(&self, ticket: &Ticket) -> Option<Attempt> {
        locked(&self.attempts).remove(&(ticket.key.clone(), ticket.token.serial))
    }

    /// Sees `releases` through on the servers that have yet to answer the ticket's attempt.
    fn follow_stragglers(
        &self,
        ticket: &Ticket,
        delay: Duration,
        releases: impl Iterator<Item = Shared<Pending<'static, bool>>>,
    ) -> Result<()> {
        let Some(Attempt { ballots, ttl }) = self.take_attempt(ticket) else { return Ok(()) };
        for ((server, ballot), release) in self.servers.iter().zip(ballots).zip(releases) {
            if ballot.clone().now_or_never().is_none() {
                let (server, ticket) = (server.clone(), ticket.clone());
                watchdog::runtime()?
                    .spawn(finish_undoing(server, ticket, ttl, delay, ballot, release));
            }
        }
        Ok(())
    }

    fn announce(&self, server: &Native, key: &str) {
        server.net.post(Request::command("PUBLISH", &self.channel(key).into()).arg(""));
    }
}

fn was_held(release: Result<Reply>) -> Result<bool> {
    parse(release?.value)
}

/// A server that stalls can grant an attempt long after it is over, and nobody else knows its token.
async fn finish_undoing(
    server: Arc<Native>,
    ticket: Ticket,
    ttl: Duration,
    delay: Duration,
    attempt: impl Future<Output = Result<Answer>>,
    first_release: impl Future<Output = Result<bool>>,
) {
    let may_hold = attempt
        .await
        .map_or_else(|error| error.is_in_doubt(), |answer| matches!(answer, Answer::Granted));
    if may_hold && !matches!(first_release.await, Ok(true)) {
        retry::within(ttl, || server.release(&ticket, delay)).await;
    }
}

impl Backend for Quorum {
    fn kind(&self) -> Kind {
        Kind::Quorum
    }

    fn supports(&self, limit: Limit) -> Result<()> {
        if limit == Limit::EXCLUSIVE || limit == Limit::READ {
            return Ok(());
        }
        Err(LockError::config(
            "a quorum cannot enforce `permits`: different majorities would admit too many holders",
        ))
    }

    fn acquire<'a>(&'a self, ticket: &'a Ticket, terms: Terms, wait: bool) -> Pending<'a, Answer> {
        Box::pin(self.attempt(ticket, terms, wait))
    }

    fn renew<'a>(&'a self, ticket: &'a Ticket, terms: Terms) -> Pending<'a, bool> {
        Box::pin(async move {
            let ask = |server| {
                let request = Native::renewing(server, ticket, terms.ttl).even_if_abandoned();
                server.net.send(request).map(|reply| reply::confirmed(reply?))
            };
            let votes = self.poll(self.each(ask), |held| *held, None).await;
            let held = votes.yes.len() >= self.majority();
            if held || self.is_veto(votes.no.len()) { Ok(held) } else { Err(self.too_few(&votes)) }
        })
    }

    fn release<'a>(&'a self, ticket: &'a Ticket, delay: Duration) -> Pending<'a, bool> {
        Box::pin(async move {
            let ask = |server| {
                let request = Native::releasing(server, ticket, delay);
                let reply = server.net.send_detached(request);
                self.announce(server, &ticket.key);
                reply.map(was_held).boxed().shared()
            };
            let ballots = self.each(ask);
            self.follow_stragglers(ticket, delay, ballots.clone())?;
            let votes = self.poll(ballots.clone(), |held| *held, Some(STRAGGLERS)).await;
            // The process may end next, so the rest get a moment too, unless they wasted the last one.
            let grace = Instant::now() + STRAGGLERS;
            for (ballot, lagging) in ballots.zip(&self.lagging) {
                let answer = if lagging.load(Relaxed) {
                    ballot.now_or_never()
                } else {
                    before(Some(grace), ballot).await
                };
                lagging.store(!matches!(answer, Some(Ok(_))), Relaxed);
            }
            if self.is_veto(votes.no.len()) {
                return Ok(false);
            }
            if votes.yes.len() + votes.no.len() >= self.majority() {
                Ok(true)
            } else {
                Err(self.too_few(&votes))
            }
        })
    }

    fn draw_fence<'a>(&'a self, _keys: &'a [Key]) -> Pending<'a, i64> {
        let cause = "a quorum has no single counter to order its leases, so no `fence()`";
        Box::pin(std::future::ready(Err(LockError::config(cause))))
    }

    fn inspect<'a>(&'a self, key: &'a Key) -> Pending<'a, Option<LockInfo>> {
        // Any majority includes a server that knows of the holder.
        let fullest = |views: Vec<Option<LockInfo>>| {
            views.into_iter().flatten().max_by_key(|info| info.holders.len())
        };
        Box::pin(self.gather(move |server| server.inspect(key)).map_ok(fullest))
    }

    fn force_release<'a>(&'a self, key: &'a Key) -> Pending<'a, bool> {
        Box::pin(async move {
            let refusal = |error: &LockError| error.kind() == ErrorKind::InvalidInput;
            let votes =
                self.poll(self.each(|server| server.force_release(key)), |_| true, None).await;
            if votes.yes.len() < self.majority() {
                let refused = votes.failures.iter().position(refusal);
                return Err(
                    refused.map_or_else(|| self.too_few(&votes), |at| votes.failures[at].clone())
                );
            }
            self.servers.iter().for_each(|server| self.announce(server, key));
            Ok(votes.yes.contains(&true))
        })
    }

    fn keys<'a>(&'a self, prefix: &'a str) -> Pending<'a, Vec<Key>> {
        Box::pin(self.gather(move |server| server.keys(prefix)).map_ok(|lists| lists.concat()))
    }

    fn ping(&self) -> Pending<'_, ()> {
        Box::pin(self.gather(Native::ping).map_ok(drop))
    }
}
