//! A key that a server has granted, and the ways to give it back.
//!
//! If the client has callers waiting for the key, the claim goes back to their line, which hands it over or
//! releases it. Otherwise the release is sent once on the caller's own connection, where there is a caller
//! to see it through. Whatever is left unconfirmed goes to the line's releaser.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use tokio::time::Instant;

use super::Remote;
use super::line::{Line, Verdict};
use super::releaser::{PendingRelease, Watchers};
use super::store::{Holding, Sent};
use super::trust::{is_nearly_whole, is_worth_taking, trusted_until};
use crate::backend::{Abandoned, Bid, Claim, Grant, Owner, Pending, ReleaseOptions};
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::options::Terms;
use crate::types::receipt::Receipt;
use crate::types::telemetry::Site;
use crate::types::time::{millis, timeout_at};
use crate::types::token::Token;

pub(super) struct RemoteClaim {
    remote: Arc<Remote>,
    holding: Holding,
    site: Site,
    /// The longest `ttl` that was asked for, in ms, whether or not a reply came. The key may last
    /// that long, so its release is worth trying for as long.
    longest: AtomicU64,
    /// A request with this token that was never answered.
    pub(super) doubt: Option<Receipt>,
    /// Its call's time in the line. It is boxed, since most calls find their key free.
    pub(super) waited: Option<Box<Range<Instant>>>,
    is_ended: bool,
}

impl RemoteClaim {
    pub(super) fn new(remote: &Arc<Remote>, bid: &Bid, token: Token, is_alone: bool) -> Box<Self> {
        Box::new(Self {
            remote: remote.clone(),
            holding: Holding { key: bid.key.clone(), token, is_alone },
            site: bid.site,
            longest: millis(bid.terms.ttl).into(),
            doubt: None,
            waited: None,
            is_ended: false,
        })
    }

    /// The deadline under which a body may start. It takes a renewal, unless the lease is `trusted` for
    /// most of its `ttl`. `None` if that finds the key gone.
    pub(super) async fn ready_for_body(
        &self,
        trusted: Option<Instant>,
        terms: Terms,
    ) -> Result<Option<Instant>> {
        let sent = Instant::now();
        if trusted.is_some_and(|until| is_nearly_whole(until, terms, sent)) {
            return Ok(trusted);
        }
        if !self.extend(terms, None).await? {
            return Ok(None);
        }
        let (until, now) = (trusted_until(sent, terms.ttl), Instant::now());
        if !is_worth_taking(until, terms, now) {
            return Err(LockError::too_late(now - sent));
        }
        Ok(Some(until))
    }

    pub(super) async fn take_over(
        remote: Arc<Remote>,
        bid: Bid,
        from: Token,
    ) -> Result<Option<Grant>> {
        let mut claim = Self::new(&remote, &bid, bid.token.clone(), false);
        let mut unanswered = None;
        loop {
            let sent = Instant::now();
            let Sent { reply, receipt } =
                claim.remote.store.transfer(&from, &claim.holding, bid.terms);
            claim.doubt = Receipt::of_both(unanswered.clone(), Some(receipt.clone()));
            let reply = reply.await;
            // If it arrived, the hold is this token's, and nobody else could ask again.
            if unanswered.is_none() && reply.as_ref().is_err_and(LockError::is_in_doubt) {
                unanswered = Some(receipt);
                continue;
            }
            let (is_granted, until) = (reply?, trusted_until(sent, bid.terms.ttl));
            (claim.is_ended, claim.doubt) = (!is_granted && unanswered.is_none(), unanswered);
            return Ok(is_granted.then_some(Grant::at_once(claim, until)));
        }
    }

    fn pending_release(
        &mut self,
        keep_until: Option<Instant>,
        watchers: Watchers,
    ) -> PendingRelease {
        self.is_ended = true;
        PendingRelease {
            token: self.holding.token.clone(),
            ttl: Duration::from_millis(*self.longest.get_mut()),
            keep_until,
            doubt: self.doubt.take(),
            watchers,
        }
    }

    /// Ends its turn in the line, if the line has a use for the key. The server's next reply gives the verdict.
    fn return_to_line(&mut self, options: ReleaseOptions, site: Option<Site>) -> Option<Verdict> {
        if self.remote.lines.is_empty() || !self.remote.process.is_current() {
            return None;
        }
        let (remote, key) = (self.remote.clone(), self.holding.key.clone());
        let serial = self.holding.token.serial;
        let ttl = Duration::from_millis(*self.longest.get_mut());
        let end_turn = |line: &mut Line, now| {
            if options.passable_until.is_some_and(|until| line.hand_over(serial, ttl, until, now)) {
                self.is_ended = true;
            } else if line.end_turn(serial, now) {
                let watchers = Watchers { site, ..remote.watchers() };
                line.releaser.add(self.pending_release(options.keep_until, watchers), now);
            }
            self.is_ended.then(|| line.await_verdict(serial))
        };
        remote.lines.change(&key, end_turn).flatten()
    }

    fn leave_to_releaser(&mut self, keep_until: Option<Instant>, watchers: Watchers) {
        let release = self.pending_release(keep_until, watchers);
        self.remote.release_later(&self.holding.key, release);
    }

    /// Waits for the line to hear from the server, and warns if it does not.
    async fn await_verdict(&self, verdict: Verdict, deadline: Instant) -> Result<bool> {
        let verdict = timeout_at(Some(deadline), env::shielded(verdict)).await;
        let verdict = verdict.and_then(Result::ok).unwrap_or_else(|| Err(no_answer()));
        verdict
            .inspect_err(|error| self.remote.warn_of_release(self.site, &self.holding.key, error))
    }

    fn watchers(&self) -> Watchers {
        Watchers { site: Some(self.site), ..self.remote.watchers() }
    }
}

fn no_answer() -> LockError {
    LockError::unavailable("the release got no answer")
}

impl Claim for RemoteClaim {
    fn token(&self) -> &Token {
        &self.holding.token
    }

    fn extend(&self, terms: Terms, until: Option<Instant>) -> Pending<bool> {
        let (remote, holding) = (self.remote.clone(), self.holding.clone());
        self.longest.fetch_max(millis(terms.ttl), SeqCst);
        Box::pin(async move { remote.store.renew(&holding, terms.ttl, until).await })
    }

    fn is_renewal_unsent(&self) -> bool {
        self.remote.store.is_renewal_unsent(&self.holding.token)
    }

    fn release(mut self: Box<Self>, options: ReleaseOptions) -> Pending<bool> {
        let deadline = Instant::now() + self.remote.io_timeout;
        if let Some(verdict) = self.return_to_line(options, None) {
            return Box::pin(async move { self.await_verdict(verdict, deadline).await });
        }
        let mut release = DirectRelease::new(self, options.keep_until, None);
        let reply = release.send();
        Box::pin(async move {
            if let Some(Ok(was_held)) = timeout_at(Some(deadline), reply).await {
                release.confirmed();
                return Ok(was_held);
            }
            let claim = &mut release.claim;
            let again = claim.pending_release(options.keep_until, claim.remote.watchers());
            let verdict = claim.remote.open_line(&claim.holding.key, |line, now| {
                line.releaser.add(again, now);
                line.await_verdict(claim.holding.token.serial)
            });
            // A second sending finds no key if the first arrived, so it proves no loss.
            claim.await_verdict(verdict, deadline).await.map(|_| true)
        })
    }

    fn abandon(mut self: Box<Self>, mut options: ReleaseOptions, reason: Abandoned) {
        if reason == Abandoned::Cancelled {
            // What a cancelled body has sent should have a round trip's start on the next turn.
            options.passable_until = None;
            if let Some(waited) = self.waited.take() {
                let note = |line: &mut Line, now| line.note_cancellation(*waited, now);
                self.remote.lines.change(&self.holding.key, note);
            }
        }
        if self.return_to_line(options, Some(self.site)).is_some() {
            return;
        }
        let watchers = self.watchers();
        if reason != Abandoned::InBackground {
            return self.leave_to_releaser(options.keep_until, watchers);
        }
        let unawaited = self.remote.unawaited.clone();
        let release = DirectRelease::new(self, options.keep_until, Some(watchers));
        // An error may only mean that its runtime has ended, so the releaser decides whether to warn.
        let reply = release.send().map_ok(move |_| release.confirmed());
        unawaited.watch(reply.map(drop));
    }

    fn watch(&self, owner: Weak<dyn Owner>) -> bool {
        let watch = |line: &mut Line, _| line.set_owner(self.holding.token.serial, owner);
        self.waited.is_none() || self.remote.lines.change(&self.holding.key, watch) != Some(false)
    }
}

impl Drop for RemoteClaim {
    fn drop(&mut self) {
        if !self.is_ended && self.return_to_line(Default::default(), Some(self.site)).is_none() {
            self.leave_to_releaser(None, self.watchers());
        }
    }
}

/// A release on the caller's connection. If it is dropped unconfirmed, it goes to the releaser.
struct DirectRelease {
    claim: Box<RemoteClaim>,
    keep_until: Option<Instant>,
    /// They are made in advance if it may be dropped outside the caller's runtime.
    watchers: Option<Watchers>,
}

impl DirectRelease {
    fn new(claim: Box<RemoteClaim>, keep_until: Option<Instant>, early: Option<Watchers>) -> Self {
        claim.remote.releasing.fetch_add(1, SeqCst);
        Self { claim, keep_until, watchers: early }
    }

    fn send(&self) -> Pending<bool> {
        let keep = self.keep_until.map_or(Duration::ZERO, |until| until - Instant::now());
        self.claim.remote.store.release(&self.claim.holding, keep)
    }

    fn confirmed(mut self) {
        let claim = &mut self.claim;
        // A caller may have joined the line meanwhile, and may get no wake-up.
        claim.remote.lines.change(&claim.holding.key, Line::released_elsewhere);
        if claim.doubt.is_some() {
            claim.leave_to_releaser(None, Watchers::default());
        }
        claim.is_ended = true;
    }
}

impl Drop for DirectRelease {
    fn drop(&mut self) {
        if !self.claim.is_ended {
            let watchers = self.watchers.take().unwrap_or_else(|| self.claim.watchers());
            self.claim.leave_to_releaser(self.keep_until, watchers);
        }
        self.claim.remote.releasing.fetch_sub(1, SeqCst);
    }
}
