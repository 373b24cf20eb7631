//! A call's side of taking one key: try it, and if it is held, wait in its line.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Remote;
use super::claim::{History, RemoteClaim};
use super::line::{End, Line, Offer, Run, Ticket};
use super::outcome::{Evidence, Heard};
use super::releaser::{PendingRelease, Watchers};
use super::remark::Remark;
use super::store::{Attempt, Holding, Sent};
use super::timing::{is_worth_taking, trusted_until};
use crate::backend::{Bid, Grant};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::locked;
use crate::types::options::{Limit, Wait};
use crate::types::receipt::Receipt;
use crate::types::time::{earliest, timeout_at};

/// How long a call that found the lock busy stays to see its place removed. It covers a round trip to a
/// healthy server, and adds little to a `wait`.
const CLEAN_UP: Duration = Duration::from_millis(50);

/// A busy machine can be silent for this long, so that proves no outage, however short the `wait`.
const HICCUP: Duration = Duration::from_millis(150);

/// A bid under way. Dropping it gives back whatever it may have.
struct Bidder {
    remote: Arc<Remote>,
    bid: Bid,
    arrived: Instant,
    stage: Stage,
    evidence: Evidence,
    /// How long its own grant took, if too long. Its polls may be to blame, so its line is not told.
    late: Option<Duration>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    /// Its own request may have taken the key, unknown to it.
    InDoubt(Receipt),
    InLine(Ticket),
}

pub(super) async fn acquire(remote: Arc<Remote>, bid: Bid) -> Result<Grant> {
    let (arrived, (stage, evidence, late)) = (Instant::now(), Default::default());
    let one_attempt = (bid.wait == Wait::Never).then(|| arrived + remote.io_timeout);
    let deadline = earliest(bid.deadline, one_attempt);
    let mut bidder = Bidder { remote, bid, arrived, stage, evidence, late };
    match timeout_at(deadline, bidder.run()).await {
        Some(outcome) => outcome,
        None => Err(Box::pin(bidder.give_up()).await),
    }
}

impl Bidder {
    async fn run(&mut self) -> Result<Grant> {
        for lapses in 0.. {
            let has_line =
                self.remote.lines.peek(&self.bid.key, |line| line.is_wanted(self.arrived));
            if has_line != Some(true)
                && let Some(grant) = self.try_alone().await?
            {
                return Ok(grant);
            }
            if let Some(grant) = Box::pin(self.wait_in_line(lapses)).await? {
                return Ok(grant);
            }
            self.renew_token();
        }
        Err(self.error())
    }

    fn renew_token(&mut self) {
        self.bid.token = self.remote.mint.token(self.bid.site.function, &self.bid.label);
    }

    /// `None` if the call is to go on in the line.
    async fn try_alone(&mut self) -> Result<Option<Grant>> {
        let Bid { key, token, terms, .. } = &self.bid;
        let (sent, Sent { reply, receipt }) =
            (Instant::now(), self.remote.store.try_lock(key, token, *terms));
        (self.stage, self.evidence.unanswered_since) = (Stage::InDoubt(receipt), Some(sent));
        let (attempt, now) = (reply.await, Instant::now());
        match (attempt, std::mem::take(&mut self.stage)) {
            (Ok(Attempt::Granted), _) => {
                let until = trusted_until(sent, terms.ttl);
                let is_alone = terms.limit == Limit::EXCLUSIVE;
                let holding = Holding { key: key.clone(), token: token.clone(), is_alone };
                let run = self.bid.is_batched.then(|| Run::new(*terms, until, now));
                let mut claim = RemoteClaim::new(self.remote.clone(), holding, &self.bid);
                claim.history = run.map(|_| Box::new(History { run, ..History::default() }));
                if is_worth_taking(until, *terms, now) {
                    return Ok(Some(Grant { claim, until: Some(until), has_waited: false }));
                }
                env::reached!("a grant comes too late");
                self.late = Some(now - sent);
            }
            (Ok(Attempt::Held(holder)), _) => {
                locked(&self.remote.round_trip).record(now - sent);
                self.evidence.hear(Heard::Held);
                self.evidence.saw(holder, now);
                if self.bid.wait == Wait::Never && self.evidence.holder().is_some() {
                    return Err(self.error());
                }
                if self.remote.store.abilities(key).has_queue {
                    return Ok(None);
                }
            }
            (Err(error), stage) => {
                if matches!(&stage, Stage::InDoubt(receipt) if !receipt.withdraw() && error.is_in_doubt())
                {
                    self.stage = stage;
                }
                if error.kind() != ErrorKind::Unavailable {
                    return Err(error);
                }
                self.evidence.hear(Heard::Failed(error));
            }
        }
        // The attempt may be being undone, and the next must not be undone with it.
        if let Stage::Idle = self.stage {
            self.renew_token();
        }
        Ok(None)
    }

    /// `None` if the line dropped this call, which had stopped being polled.
    async fn wait_in_line(&mut self, lapses: u32) -> Result<Option<Grant>> {
        let (remote, key) = (self.remote.clone(), self.bid.key.clone());
        // A call that comes this late would swap places with one that has long been queued, and cost it its turn.
        let arrived = if self.arrived.elapsed() < HICCUP { self.arrived } else { Instant::now() };
        let doubt =
            if let Stage::InDoubt(receipt) = &self.stage { Some(receipt.clone()) } else { None };
        let join = |line: &mut Line, now| {
            line.join(&self.bid, (arrived, lapses), (&self.evidence, doubt), now)
        };
        let ticket = remote.open_line(&key, join);
        self.stage = Stage::InLine(ticket);
        if self.bid.wait != Wait::Never {
            let (site, prefix, key) = (self.bid.site, remote.prefix.clone(), key.clone());
            env::report(move || site.waiting(prefix.shown(&key)));
        }
        let end = poll_fn(|cx| {
            let end = remote.lines.change(&key, |line, now| line.look(ticket, cx.waker(), now));
            end.unwrap_or(Poll::Ready(End::Lapsed))
        });
        let end = end.await;
        self.stage = Stage::Idle;
        match end {
            End::Granted(token, doubt, Offer { until, run, .. }) => {
                let is_alone = !remote.store.abilities(&key).has_queue
                    && self.bid.terms.limit == Limit::EXCLUSIVE;
                let holding = Holding { key, token, is_alone };
                let remark = Remark::new(&remote, &holding, &self.bid);
                let history = History { waited: Some(arrived..Instant::now()), run, remark };
                let mut claim = RemoteClaim::new(remote, holding, &self.bid);
                (claim.doubt, claim.history) = (doubt, Some(Box::new(history)));
                Ok(Some(Grant { claim, until: Some(until), has_waited: true }))
            }
            End::Refused(evidence) => {
                self.evidence = evidence;
                Err(self.error())
            }
            End::Lapsed => {
                // It missed its turn. If its `wait` is over too, the server is not to blame.
                self.evidence.hear(Heard::Held);
                Ok(None)
            }
        }
    }

    async fn give_up(&mut self) -> LockError {
        let (caller, removed) = oneshot::channel();
        self.withdraw(Some(caller));
        let error = self.error();
        if error.kind() == ErrorKind::Busy {
            timeout_at(Some(Instant::now() + CLEAN_UP), env::shielded(removed)).await;
        }
        error
    }

    /// Gives back what it may have. The `caller` is told when its place is gone.
    fn withdraw(&mut self, caller: Option<oneshot::Sender<()>>) {
        let Self { remote, bid, evidence, .. } = self;
        match std::mem::take(&mut self.stage) {
            Stage::InLine(ticket) if remote.process.is_current() => {
                let watchers = Watchers { caller, ..remote.watchers() };
                remote.lines.change(&bid.key, |line, now| {
                    evidence.clone_from(&line.evidence);
                    line.leave(ticket, watchers, now);
                });
            }
            Stage::InDoubt(doubt) if !doubt.withdraw() => {
                remote.give_back(
                    &bid.key,
                    PendingRelease::new(bid.token.clone(), bid.terms.ttl, Some(doubt)),
                );
            }
            _ => {}
        }
    }

    fn error(&self) -> LockError {
        let (remote, bid, now) = (&self.remote, &self.bid, Instant::now());
        if self.evidence.holder().is_some_and(|holder| holder.is_data()) {
            // It will never come free, and `Busy` is often ignored.
            let template = bid.site.template;
            env::report(move || tracing::warn!(template, "a lock's key holds data"));
        }
        let waited = now - bid.began;
        let tolerated =
            locked(&remote.round_trip).silence(HICCUP.max(waited / 2)).min(remote.io_timeout / 2);
        let cause = remote.store.outage(&bid.key).or(self.late.map(LockError::too_late));
        self.evidence.error(bid, tolerated, cause, now).unwrap_or_else(|| match &bid.delayed_by {
            Some(key) => LockError::delayed(waited).for_key(remote.prefix.short(key)),
            None => LockError::unanswered(now - self.arrived),
        })
    }
}

impl Drop for Bidder {
    fn drop(&mut self) {
        self.withdraw(None);
    }
}
