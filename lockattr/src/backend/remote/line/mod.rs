//! All that one client wants of one contended key. Events and the time go in, and requests come out.
//!
//! This file has the callers' side: they `join`, `collect` an offer or `leave`, and end their turn by a
//! `hand_over` or with `end_turn`. `request` and `reply` have the server's side.
//!
//! Two rules keep it safe. A token is never offered while a request that asks with it may still arrive, so
//! nothing can take the key again behind its holder's release. And a token that is being released is never
//! asked with again.

mod pace;
mod reply;
mod request;
mod tenure;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::outcome::{Evidence, Heard};
use super::releaser::{PendingRelease, Releaser, Watchers};
use super::store::{Abilities, Award, TICKET_LIFE};
use crate::backend::fifo::{Fifo, Position};
use crate::backend::{Bid, Owner};
use crate::types::error::Result;
use crate::types::options::{Limit, Terms};
use crate::types::token::{Mint, Token};
use pace::Pace;
pub(super) use reply::Failure;
pub(super) use request::Step;
use tenure::{Caller, Moment, Tenure};

pub(super) struct Line {
    abilities: Abilities,
    mint: Arc<Mint>,
    callers: Fifo<Caller>,
    /// The answers that callers have yet to collect.
    offers: BTreeMap<Position, Result<PendingOffer>>,
    /// `None` while a request that asks is in flight, since its reply decides.
    ticket: Option<Ticket>,
    /// The exclusive grant that this line has won, while its turns may pass it on.
    tenure: Option<Tenure>,
    pub(super) releaser: Releaser,
    /// The turns that have ended, and await the next request about their token.
    ended_turns: Vec<EndedTurn>,
    in_flight: Option<InFlight>,
    pace: Pace,
    pub(super) evidence: Evidence,
    /// The last report showed that others want the key, or that this client has to wait for it.
    was_contended: bool,
    /// How many asks the last report granted.
    last_granted: usize,
    /// The ticket that is being released because its callers have left.
    withdrawn: Option<u64>,
    to_wake: Vec<Waker>,
    /// The serial of the last tenure that was lost, and its running turn.
    lost: Option<u64>,
    to_revoke: Option<Weak<dyn Owner>>,
}

/// A token that is asked with on behalf of one caller.
struct Asked {
    position: Position,
    token: Token,
    terms: Terms,
}

/// This client's entry in the server's queue, as its last request left it.
struct Ticket {
    asked: Asked,
    /// The number of that request, and when it was sent.
    stamp: u64,
    sent: Moment,
    callers: usize,
    /// The arrival of the first caller that rivals with the ticket's limit must not pass.
    barrier: Option<Instant>,
    /// It lets rivals pass a caller that has joined since.
    is_outdated: bool,
}

struct InFlight {
    stamp: u64,
    sent: Moment,
    asked: Vec<Asked>,
    /// What the ticket will say, if one of the asks becomes that.
    callers: usize,
    barrier: Option<Instant>,
    /// The ticket that the server had when it left, if that is among the asks.
    former_ticket: Option<u64>,
    /// The serial of the tenure that it confirms.
    confirms: Option<u64>,
    has_releases: bool,
    /// A grant to the ticket that it sets, which has overtaken its reply.
    award: Option<Award>,
    ended_turns: Vec<EndedTurn>,
}

impl InFlight {
    fn new(stamp: u64, sent: Moment) -> Self {
        Self {
            stamp,
            sent,
            asked: Vec::new(),
            callers: 0,
            barrier: None,
            former_ticket: None,
            confirms: None,
            has_releases: false,
            award: None,
            ended_turns: Vec::new(),
        }
    }
}

struct PendingOffer {
    offer: Offer,
    terms: Terms,
    is_handed_over: bool,
}

/// A token that holds the key.
pub(super) struct Offer {
    pub(super) token: Token,
    /// `None` if the caller must renew it before its body may start.
    pub(super) until: Option<Instant>,
    /// The arrival of the oldest caller that was skipped for this one, under overload.
    pub(super) skipped: Option<Instant>,
}

/// Whether a token held the key to the end of its turn.
pub(super) type Verdict = oneshot::Receiver<Result<bool>>;

struct EndedTurn {
    serial: u64,
    verdict: oneshot::Sender<Result<bool>>,
}

impl Line {
    pub(super) fn new(abilities: Abilities, mint: Arc<Mint>, now: Instant) -> Self {
        Self {
            abilities,
            mint,
            callers: Fifo::default(),
            offers: BTreeMap::new(),
            ticket: None,
            tenure: None,
            releaser: Releaser::default(),
            ended_turns: Vec::new(),
            in_flight: None,
            pace: Pace::new(now),
            evidence: Evidence::default(),
            was_contended: false,
            last_granted: 0,
            withdrawn: None,
            to_wake: Vec::new(),
            lost: None,
            to_revoke: None,
        }
    }

    /// Whether a newcomer should join the line, and not first try the key by itself.
    pub(super) fn is_contended(&self) -> bool {
        !self.callers.is_empty() || self.was_contended
    }

    /// `seen` is what the call has learnt from its own attempt.
    pub(super) fn join(
        &mut self,
        position: Position,
        bid: &Bid,
        seen: &mut Evidence,
        now: Instant,
    ) -> Result<()> {
        if !self.is_contended() {
            self.evidence.forget();
        }
        self.evidence.merge(seen);
        if matches!((&seen.last, &self.evidence.last), (Heard::Nothing, Heard::Held)) {
            // The line may have ended by the time that this call gives up.
            seen.hear(Heard::Held);
        }
        self.pace.add_caller(bid.retry, self.callers.is_empty(), now);
        if let Some(ticket) = &mut self.ticket {
            let is_before_barrier = ticket.barrier.is_none_or(|at| position.arrived < at);
            ticket.is_outdated |= is_before_barrier && bid.terms.limit != ticket.asked.terms.limit;
        }
        let caller = Caller {
            terms: bid.terms,
            function: bid.site.function,
            label: bid.label.clone(),
            is_batched: bid.is_batched,
            waker: None,
        };
        self.callers.join(position, caller, bid.holds_a_key)
    }

    /// `None` while the caller has to wait. `waker` is then told of its offer.
    pub(super) fn collect(
        &mut self,
        position: Position,
        waker: &Waker,
        now: Instant,
    ) -> Option<Result<Offer>> {
        if let Some(caller) = self.callers.get_mut(position) {
            caller.waker = Some(waker.clone());
            return None;
        }
        let offer = |PendingOffer { offer, terms, is_handed_over }| {
            let tenure = self.tenure.as_ref().filter(|tenure| tenure.is_of(offer.token.serial));
            let is_fresh = match tenure {
                Some(tenure) => !is_handed_over || tenure.is_fresh(now),
                None => terms.limit != Limit::EXCLUSIVE,
            };
            Offer { until: offer.until.filter(|_| is_fresh), ..offer }
        };
        Some(self.offers.remove(&position)?.map(offer))
    }

    /// `watchers` makes those of a release, if the caller leaves a grant or a ticket behind.
    pub(super) fn leave(
        &mut self,
        position: Position,
        watchers: impl Fn() -> Watchers,
        now: Instant,
    ) {
        if self.callers.give_up(position, now).is_none() {
            self.callers.note_unused_turn(position, now);
        }
        if let Some(Ok(PendingOffer { offer, terms, .. })) = self.offers.remove(&position) {
            self.end_turn(offer.token.serial, now);
            let release = PendingRelease::new(offer.token, terms.ttl, None);
            self.releaser.add(PendingRelease { watchers: watchers(), ..release }, now);
        }
        if self.callers.is_empty()
            && let Some(ticket) = self.ticket.take()
        {
            self.withdrawn = Some(ticket.asked.token.serial);
            self.releaser.add(PendingRelease { watchers: watchers(), ..ticket.asked.into() }, now);
        }
    }

    /// Gives the key of a turn that has ended to the next caller, if the tenure allows it. The turn has asked the
    /// server for `ttl` at most, and its lease can be trusted `until` then.
    pub(super) fn hand_over(
        &mut self,
        serial: u64,
        ttl: Duration,
        until: Instant,
        now: Instant,
    ) -> bool {
        let Some(tenure) = self.tenure.as_mut().filter(|tenure| tenure.is_of(serial)) else {
            return false;
        };
        let Some((position, next)) = self.callers.next(now) else { return false };
        if !tenure.admits(ttl, position.arrived, next, self.abilities.has_queue, now) {
            return false;
        }
        let token = tenure.next_turn(&self.mint, next);
        self.offer(Asked { position, token, terms: next.terms }, Some(until), true, now);
        true
    }

    /// A turn has ended, and its token is to be released. True if that must go with this line's next request:
    /// callers wait, or a confirmation must not be overtaken.
    pub(super) fn end_turn(&mut self, serial: u64, now: Instant) -> bool {
        self.tenure.take_if(|tenure| tenure.is_of(serial));
        self.pace.end_turn(self.abilities.has_queue, now);
        !self.callers.is_empty() || self.in_flight.is_some() || !self.ended_turns.is_empty()
    }

    /// For a turn that has just ended.
    pub(super) fn await_verdict(&mut self, serial: u64) -> Verdict {
        let (verdict, receiver) = oneshot::channel();
        self.ended_turns.push(EndedTurn { serial, verdict });
        receiver
    }

    /// `None` unless the last caller has just left a ticket behind, whose release has yet to be sent.
    pub(super) fn await_withdrawal(&mut self) -> Option<Verdict> {
        let serial = self.withdrawn.take()?;
        Some(self.await_verdict(serial))
    }

    /// `owner` is told if a confirmation finds that this turn has lost the key. False if one has already.
    pub(super) fn set_owner(&mut self, serial: u64, owner: Weak<dyn Owner>) -> bool {
        if let Some(tenure) = self.tenure.as_mut().filter(|tenure| tenure.is_of(serial)) {
            tenure.owner = Some(owner);
        }
        self.lost != Some(serial)
    }

    pub(super) fn note_cancellation(&mut self, waited: Range<Instant>, now: Instant) {
        self.callers.note_cancellation(waited, now);
    }

    /// They must be woken with no mutex held.
    pub(super) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.to_wake)
    }

    pub(super) fn has_releases(&self) -> bool {
        let is_asking = self.in_flight.as_ref().is_some_and(|request| !request.asked.is_empty());
        !self.releaser.is_empty()
            || (self.callers.is_empty() && (is_asking || self.ticket.is_some()))
    }

    /// Passes a token that holds the key to its caller, or releases it if that caller has left.
    fn offer(&mut self, asked: Asked, until: Option<Instant>, is_handed_over: bool, now: Instant) {
        let Asked { position, token, terms } = asked;
        let skipped = self.callers.skipped_by(position, now);
        self.evidence.hear(Heard::Held);
        match self.callers.serve(position) {
            Some(caller) => {
                self.to_wake.extend(caller.waker);
                let offer = Offer { token, until, skipped };
                self.offers.insert(position, Ok(PendingOffer { offer, terms, is_handed_over }));
            }
            None => {
                self.end_turn(token.serial, now);
                self.releaser.add(PendingRelease::new(token, terms.ttl, None), now);
            }
        }
    }
}

/// For a token that may be a ticket, or may hold the key.
impl From<Asked> for PendingRelease {
    fn from(Asked { token, terms, .. }: Asked) -> Self {
        Self::new(token, terms.ttl.max(TICKET_LIFE), None)
    }
}
