//! A call's own requests for a key, outside any line: its first try, and all of a call that does not wait.
//!
//! On a quorum, rivals that each reach a different server first can all fail. So a call that does not wait
//! tries again after a random pause, until its refusal shows a holder. A failed attempt is undone within a
//! round trip, so a token that stays belongs to a holder that is partly out of sight, or to a dead client.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Remote;
use super::claim::RemoteClaim;
use super::outcome::{Evidence, Heard};
use super::releaser::PendingRelease;
use super::store::{Answer, Attempt, Batch, Held, Report, Sent};
use super::trust::{is_worth_taking, trusted_until};
use crate::backend::{Bid, Grant};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::info::Holder;
use crate::types::locked;
use crate::types::options::Limit;
use crate::types::receipt::Receipt;
use crate::types::time::doubled;

/// A busy machine can be silent for this long, so that proves no outage, however short the `wait`.
const HICCUP: Duration = Duration::from_millis(150);

/// The pause before a split vote is repeated starts at two round trips in a data centre. It stops
/// growing where an I/O timeout still has room for several.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// How long, beyond a few round trips, a rival on a busy machine may take to undo its attempt.
const UNDO: Duration = Duration::from_millis(250);

/// A bid under way. Dropping it gives back whatever its own requests may have taken.
pub(super) struct Bidder {
    pub(super) remote: Arc<Remote>,
    pub(super) bid: Bid,
    pub(super) evidence: Evidence,
    started: Instant,
    /// The requests with the bid's token that have failed, but may have run.
    doubt: Option<Receipt>,
    in_flight: Option<Receipt>,
    /// How long its own grant took, if too long. The caller's runtime may have caused that, so its line is not told.
    late: Option<Duration>,
}

impl Bidder {
    pub(super) fn new(remote: Arc<Remote>, bid: Bid, started: Instant) -> Self {
        Self {
            remote,
            bid,
            evidence: Evidence::default(),
            started,
            doubt: None,
            in_flight: None,
            late: None,
        }
    }

    /// The cheapest request for a free key. `None` if the key is held, or the request failed in a way that may pass.
    pub(super) async fn try_lock(&mut self) -> Result<Option<Grant>> {
        let sent = Instant::now();
        let request = self.remote.store.try_lock(&self.bid.key, &self.bid.token, self.bid.terms);
        match self.reply_to(request, sent).await? {
            Some(Attempt::Granted) => return Ok(self.granted(sent)),
            Some(Attempt::Held(holder)) => {
                let now = Instant::now();
                locked(&self.remote.round_trip).record(now - sent);
                self.evidence.hear(Heard::Held);
                self.evidence.saw(holder, now);
                self.replace_token();
            }
            None => {}
        }
        Ok(None)
    }

    /// For a call that does not wait, and has not yet heard who holds the key. It gives up at its second failure.
    pub(super) async fn try_once(&mut self) -> Result<Grant> {
        let mut has_failed = matches!(self.evidence.last, Heard::Failed(_));
        let mut split = Split::default();
        loop {
            let (sent, batch) = (Instant::now(), Batch::one_try(&self.bid.token, self.bid.terms));
            let request = self.remote.store.exchange(&self.bid.key, &batch);
            let Some(report) = self.reply_to(request, sent).await? else {
                if std::mem::replace(&mut has_failed, true) {
                    return Err(self.error());
                }
                continue;
            };
            if report.answers == [Answer::Granted] {
                return self.granted_in_exchange(sent).await;
            }
            self.replace_token();
            self.evidence.hear_report(&report, sent, Instant::now());
            match split.pause_after(&report, sent) {
                Some(pause) => sleep(pause).await,
                None => return Err(self.error()),
            }
        }
    }

    /// `None` after a failure that may pass.
    async fn reply_to<T>(&mut self, request: Sent<T>, sent: Instant) -> Result<Option<T>> {
        let Sent { reply, receipt } = request;
        self.in_flight = Some(receipt);
        self.evidence.unanswered_since = Some(sent);
        let outcome = reply.await;
        if outcome.as_ref().is_err_and(LockError::is_in_doubt) {
            self.stop_waiting();
        }
        self.in_flight = None;
        match outcome {
            Ok(reply) => Ok(Some(reply)),
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                self.evidence.hear(Heard::Failed(error));
                // With a doubt, the token may hold the key, and only a request with that token can tell.
                if self.doubt.is_none() {
                    self.replace_token();
                }
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn claim(&mut self, is_alone: bool) -> Box<RemoteClaim> {
        let mut claim = RemoteClaim::new(&self.remote, &self.bid, self.bid.token.clone(), is_alone);
        claim.doubt = self.doubt.take();
        claim
    }

    /// `None` if it has come too late to be of use.
    fn granted(&mut self, sent: Instant) -> Option<Grant> {
        let (terms, now) = (self.bid.terms, Instant::now());
        let claim = self.claim(terms.limit == Limit::EXCLUSIVE);
        let until = trusted_until(sent, terms.ttl);
        if is_worth_taking(until, terms, now) {
            return Some(Grant::at_once(claim, until));
        }
        env::reached!("a grant comes too late");
        self.late = Some(now - sent);
        self.replace_token();
        None
    }

    async fn granted_in_exchange(&mut self, sent: Instant) -> Result<Grant> {
        let (claim, terms) = (self.claim(false), self.bid.terms);
        let is_trusted = !self.remote.store.abilities(&self.bid.key).grants_need_renewal;
        let until = is_trusted.then(|| trusted_until(sent, terms.ttl));
        let lost =
            || LockError::unavailable("the server lost the key as soon as it had granted it");
        let until = claim.ready_for_body(until, terms).await?.ok_or_else(lost)?;
        Ok(Grant::at_once(claim, until))
    }

    /// A token that is being given back, as on a quorum after any refusal, must not take the key again.
    pub(super) fn replace_token(&mut self) {
        self.give_back();
        self.bid.token = self.remote.mint.token(self.bid.site.function, &self.bid.label);
    }

    /// The request in flight is withdrawn, or if it has left, is in doubt from now on.
    fn stop_waiting(&mut self) {
        let left = self.in_flight.take().filter(|receipt| !receipt.withdraw());
        self.doubt = Receipt::of_both(self.doubt.take(), left);
    }

    pub(super) fn give_back(&mut self) {
        self.stop_waiting();
        if let Some(doubt) = self.doubt.take() {
            let Bid { key, token, terms, .. } = &self.bid;
            self.remote.give_back(key, PendingRelease::new(token.clone(), terms.ttl, Some(doubt)));
        }
    }

    pub(super) fn learn_from_line(&mut self) {
        if self.remote.process.is_current() {
            self.remote.lines.peek(&self.bid.key, |line| self.evidence.update_from(&line.evidence));
        }
    }

    /// Why it has not got the key.
    pub(super) fn error(&self) -> LockError {
        let (remote, bid, now) = (&self.remote, &self.bid, Instant::now());
        if self.evidence.holder().is_some_and(Holder::is_data) {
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
            None => LockError::unanswered(now - self.started),
        })
    }
}

impl Drop for Bidder {
    fn drop(&mut self) {
        self.give_back();
    }
}

/// The refusals so far that showed no holder.
#[derive(Default)]
struct Split {
    /// The token with the most votes, and since when it has been that one.
    rival: Option<(Option<String>, Instant)>,
    rounds: u32,
}

impl Split {
    /// `None` if the refusal is final.
    fn pause_after(&mut self, report: &Report, sent: Instant) -> Option<Duration> {
        let now = Instant::now();
        let round_trip = now - sent;
        let rival = report.holder.as_ref().and_then(Holder::id).map(str::to_owned);
        self.rival.take_if(|(last, _)| *last != rival);
        let (_, since) = self.rival.get_or_insert((rival, now));
        if report.held == Held::Surely || sent >= *since + UNDO + round_trip * 2 {
            return None;
        }
        let longest = LONGEST_PAUSE.max(round_trip * 2);
        let pause = doubled(FIRST_PAUSE.max(round_trip), self.rounds, longest);
        self.rounds += 1;
        Some(env::up_to(pause))
    }
}
