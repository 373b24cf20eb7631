//! All that one client wants of one contended key. Events and the time go in, and requests come out.
//!
//! Waiters own *places*: tokens that are in the server's queue, or on their way there. A place that is
//! granted the key is offered to the next waiter, which collects it when it is polled. A place that
//! nobody wants goes to the releaser. This file has the waiters' side, and `exchange` the server's.
//!
//! Two rules keep it safe. A token is never offered while a request that asks with it is in flight,
//! so the holder's release cannot be overtaken unnoticed. And a token that has been released is never
//! asked with again.

mod batched;
mod exchange;
mod overload;
mod places;
mod polling;
mod queued;
#[cfg(test)]
mod tests;
mod waiters;

use std::mem::{replace, take};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::outcome::{Evidence, Heard};
use super::releaser::{Releaser, Watchers};
use super::store::Abilities;
use super::timing::{Pace, is_worth_taking};
use crate::backend::Bid;
use crate::types::info::Holder;
use crate::types::receipt::Receipt;
use crate::types::token::{Mint, Token};
pub(super) use batched::{MAX_RUN, Run};
pub(super) use exchange::{Failure, Step};
pub(super) use places::Offer;
use places::{Place, Places, Stage};
use polling::Polling;
use queued::{MAX_PLACES, Queued};
pub(super) use waiters::Ticket;
use waiters::{Class, Manner, Waiters};

pub(super) struct Line {
    pub(super) abilities: Abilities,
    mint: Arc<Mint>,
    waiters: Waiters,
    places: Places,
    strategy: Strategy,
    pub(super) releaser: Releaser,
    /// The request that has no answer yet.
    sent: Option<InFlight>,
    pub(super) pace: Pace,
    pub(super) evidence: Evidence,
    /// The end of the present run. Until then batched waiters ask for no place.
    run: Option<Instant>,
}

/// How the key is won. It follows the server's last answer to a waiter.
enum Strategy {
    Queued(Queued),
    Polling(Polling),
}

impl Strategy {
    fn new(has_queue: bool, now: Instant) -> Self {
        if has_queue { Self::Queued(Queued::new(now)) } else { Self::Polling(Polling::default()) }
    }
}

/// How a wait ends.
pub(super) enum End {
    /// With any request for the token that was never answered.
    Granted(Token, Option<Receipt>, Offer),
    Refused(Evidence),
    /// The waiter was not polled in time, and must join again.
    Lapsed,
}

struct InFlight {
    sent: Instant,
    /// The serial of each ask.
    asked: Vec<u64>,
    /// The waiters whose single attempts it decides.
    attempts: Vec<Ticket>,
    /// How many places were handed the key since it left. Its report may still count them.
    handed: usize,
}

impl Line {
    pub(super) fn new(abilities: Abilities, mint: Arc<Mint>, now: Instant) -> Self {
        let (waiters, places, releaser, evidence, sent, run) = Default::default();
        let (strategy, pace) = (Strategy::new(abilities.has_queue, now), Pace::new(now));
        Self { abilities, mint, waiters, places, strategy, releaser, sent, pace, evidence, run }
    }

    /// `evidence` and `doubt` come from the call's own attempt.
    pub(super) fn join(
        &mut self,
        bid: &Bid,
        (arrived, lapses): (Instant, u32),
        (evidence, doubt): (&Evidence, Option<Receipt>),
        now: Instant,
    ) -> Ticket {
        if !self.is_wanted(now) {
            self.evidence = Evidence::default();
        }
        self.evidence.merge(evidence);
        let class = Class::of(bid);
        if class.manner != Manner::Once {
            self.pace.add_waiter(bid, self.waiters.waiting.is_empty(), now);
        } else if let Strategy::Polling(polling) = &mut self.strategy {
            polling.split.take_if(|_| self.waiters.trying.is_empty());
        }
        let ticket = self.waiters.add(bid, arrived, lapses);
        let is_free = |place: &&mut Place| place.is_vacant() && place.class == class;
        if doubt.is_some() {
            let place = Place::new(bid.token.clone(), class, ticket, Stage::Unsure);
            self.places.all.push(Place { doubt, ..place });
        } else if class.manner == Manner::InOrder
            && self.waiters.overload.is_on(now)
            && let Some(place) = self.places.all.iter_mut().find(is_free)
        {
            (place.owner, place.watchers) = (Some(ticket), Watchers::default());
        }
        ticket
    }

    pub(super) fn look(&mut self, ticket: Ticket, waker: &Waker, now: Instant) -> Poll<End> {
        if let Some(place) = self.places.take(|p| p.owner == Some(ticket) && p.is_offered())
            && let (Stage::Offered(mut offer), class) = (place.stage, place.class)
        {
            if let Some(run) = offer.run.filter(|run| !run.admits(now)) {
                self.end_run(run, Duration::ZERO, now);
                self.releaser.add(place, now);
            } else if is_worth_taking(offer.until, class.terms, now) {
                self.waiters.remove(ticket);
                if class.is_batched() {
                    let run = *offer.run.get_or_insert(Run::new(class.terms, offer.until, now));
                    self.begin_run(&place.token, run, now);
                }
                return Poll::Ready(End::Granted(place.token, place.doubt, offer));
            } else {
                self.places.all.push(Place { stage: Stage::Granted, ..place });
            }
        }
        self.waiters.poll(ticket, waker).map(|refusal| refusal.map_or(End::Lapsed, End::Refused))
    }

    /// The `watchers` are kept only if its place is soon to be released.
    pub(super) fn leave(&mut self, ticket: Ticket, watchers: Watchers, now: Instant) {
        let is_backed_up = self.is_backed_up();
        self.waiters.give_up(ticket, now);
        let Some(at) = self.places.all.iter().position(|p| p.owner == Some(ticket)) else { return };
        let Place { class, stage, .. } = self.places.all[at];
        // `placeless` takes every owner to be a waiter.
        self.places.all[at].owner = None;
        // With others waiting for a place, to leave the queue and join it again would be work for nothing.
        let successor = (is_backed_up || class.is_batched())
            .then(|| self.placeless().find(|(_, next)| next.manner == class.manner))
            .flatten()
            .and_then(|(ticket, next)| (next == class).then_some(ticket));
        let place = &mut self.places.all[at];
        place.owner = successor;
        if successor.is_none() {
            // An overloaded line keeps the place for a while, and the call must not wait for that.
            let caller = watchers.caller.filter(|_| !self.waiters.overload.is_on(now));
            place.watchers = Watchers { caller, ..watchers };
        }
        if let Stage::Offered(Offer { until, run, .. }) = stage {
            let place = self.places.all.remove(at);
            let Some(run) = run else { return self.grant(place, Some(until), now) };
            self.end_run(run, Duration::ZERO, now);
            self.releaser.add(place, now);
        }
    }

    /// A call was dropped in its body. If most of its time had gone in waiting, the wait is to blame.
    pub(super) fn cancelled(&mut self, waited: Range<Instant>, now: Instant) {
        if now - waited.end < waited.end - waited.start {
            self.waiters.overload.cancelled(waited.start, now);
        }
    }

    /// Ends a batched turn. True if the next waiter is offered `token`, so that it must not be released.
    pub(super) fn end_turn(
        &mut self,
        token: Option<&Token>,
        run: Run,
        round_trip: Duration,
        now: Instant,
    ) -> bool {
        let (run, first) = (run.next_turn(), self.waiters.waiting.keys().next().copied());
        let fits = |_, class: Class| class.is_batched() && class.terms == run.terms;
        if let Some(token) =
            token.filter(|_| run.admits(now) && !self.places.any(Place::is_offered))
            && let Some(next) = self.waiters.next((MAX_PLACES, first), fits, now)
            && let Some(class) = self.waiters.get(next).map(|waiter| waiter.class)
        {
            self.begin_run(token, run, now);
            self.waiters.overload.turn(false);
            self.give_up_batched_places(now);
            let place = Place::new(token.clone(), class, next, Stage::Granted);
            self.offer(place, run.until, Some(run), now);
            return true;
        }
        self.end_run(run, round_trip, now);
        false
    }

    /// Whether a newcomer has to join the line, and may not try the key by itself.
    pub(super) fn is_wanted(&self, now: Instant) -> bool {
        self.waiters.want_the_key() || self.is_in_run(now)
    }

    pub(super) fn has_releases(&self) -> bool {
        !self.releaser.is_empty() || self.places.any(|place| place.owner.is_none())
    }

    /// How many wait for the key that the server's queue will not show.
    pub(super) fn unseen(&self, now: Instant) -> usize {
        let Strategy::Queued(_) = self.strategy else { return 0 };
        let placed = self.places.count(|place| place.waits() && place.owner.is_some());
        self.waiters.waiting.len().saturating_sub(placed + self.to_place(now).count())
    }

    /// The first of the waiters who have no place, in order.
    fn placeless(&self) -> impl Iterator<Item = (Ticket, Class)> {
        let placed = self.places.count(|place| place.waits() && place.owner.is_some());
        let reach = if placed < self.waiters.waiting.len() { placed + MAX_PLACES } else { 0 };
        let mut owners = None;
        self.waiters.waiting.iter().take(reach).filter_map(move |(ticket, waiter)| {
            let sorted = || self.places.owners(Place::waits).into_iter().peekable();
            let owner = owners.get_or_insert_with(sorted).next_if_eq(ticket);
            owner.is_none().then_some((*ticket, waiter.class))
        })
    }

    /// Those of them that there is room for. Batched waiters share one place, and need none during a run.
    fn to_place(&self, now: Instant) -> impl Iterator<Item = (Ticket, Class)> {
        let room = match &self.strategy {
            Strategy::Queued(queued) => queued.room(&self.places),
            Strategy::Polling(_) => Polling::room(&self.places),
        };
        let has_place = |place: &Place| place.class.is_batched() && place.owner.is_some();
        let mut is_served = room == 0 || self.is_in_run(now) || self.places.any(has_place);
        let needs_one = move |(_, class): &(Ticket, Class)| {
            !class.is_batched() || !replace(&mut is_served, true)
        };
        self.placeless().filter(needs_one).take(room)
    }

    /// Whether some waiters have no room in the server's queue.
    fn is_backed_up(&self) -> bool {
        let Strategy::Queued(queued) = &self.strategy else { return false };
        self.waiters.waiting.len() > queued.share + self.places.count(Place::is_offered)
    }

    /// Gives a place that holds the key to the next waiter. Without `until`, its lease is restarted first.
    fn grant(&mut self, mut place: Place, until: Option<Instant>, now: Instant) {
        let Some(next) = self.next_for(&place, now) else { return self.releaser.add(place, now) };
        let (former, watchers) = (place.owner.replace(next), take(&mut place.watchers));
        if let Some(other) = self.places.of(next) {
            (other.owner, other.watchers) = (former, Watchers { caller: None, ..watchers });
        }
        match until {
            Some(until) => self.offer(place, until, None, now),
            None => self.places.all.push(Place { stage: Stage::Granted, ..place }),
        }
    }

    fn next_for(&self, place: &Place, now: Instant) -> Option<Ticket> {
        if !place.waits() || (place.class.is_batched() && place.owner.is_none()) {
            return place.owner;
        }
        // While the queue has all waiters, nobody who came after the owner may have the place: other
        // clients may have queued in between.
        let is_exact = matches!(self.strategy, Strategy::Queued(_)) && !self.is_backed_up();
        let latest =
            if is_exact { place.owner } else { self.waiters.waiting.keys().next_back().copied() };
        let offered = self.places.owners(Place::is_offered);
        let fits = |ticket, class| class == place.class && offered.binary_search(&ticket).is_err();
        self.waiters.next((offered.len() + MAX_PLACES, latest), fits, now).or(place.owner)
    }

    fn offer(&mut self, place: Place, until: Instant, run: Option<Run>, now: Instant) {
        let Some(owner) = place.owner.and_then(|owner| self.waiters.get(owner)) else {
            return self.releaser.add(place, now);
        };
        let stage = Stage::Offered(Offer { until, lapses: owner.wake(now), run });
        self.places.all.push(Place { stage, ..place });
        self.evidence.hear(Heard::Held);
    }

    /// Once an offer has lapsed, all who are absent leave together, so that they cost one delay in all.
    fn drop_absent(&mut self, now: Instant) {
        if self.places.any(|place| place.lapses().is_some_and(|lapses| lapses <= now)) {
            // The last goes first, so that no offer passes from one of them to the next.
            for ticket in self.waiters.absent(now).into_iter().rev() {
                self.leave(ticket, Watchers::default(), now);
            }
        }
    }

    fn is_in_run(&self, now: Instant) -> bool {
        self.run.is_some_and(|end| now < end)
    }

    fn begin_run(&mut self, token: &Token, run: Run, now: Instant) {
        if self.run.replace(run.closes) != Some(run.closes) {
            self.evidence.saw(Some(Holder::of(token, run.terms)), now);
        }
    }

    fn end_run(&mut self, run: Run, round_trip: Duration, now: Instant) {
        self.run = None;
        self.give_up_batched_places(now);
        if let Strategy::Polling(_) = self.strategy {
            // With no queue on the server, pause so that other clients can hear of the release and win.
            let pause = (round_trip * 2 + Duration::from_millis(1)).min(MAX_RUN);
            (self.run, self.pace.next_poll) = ((!run.admits(now)).then(|| now + pause), now);
        }
    }

    fn give_up_batched_places(&mut self, now: Instant) {
        let is_batched = |place: &Place| place.class.is_batched() && !place.is_offered();
        self.places.all.iter_mut().filter(|p| is_batched(p)).for_each(|place| place.owner = None);
        // One that a request is about to report on is dealt with then.
        while let Some(place) = self.places.take(|place| is_batched(place) && place.is_vacant()) {
            self.releaser.add(place, now);
        }
    }
}
