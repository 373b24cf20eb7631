//! One lock in memory, with the time passed in.
//!
//! With one client, its callers' FIFO is the whole queue, and needs no tickets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Weak};

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::backend::Owner;
use crate::backend::fifo::{Fifo, Position};
use crate::types::error::Result;
use crate::types::info::{Holder, Waiter};
use crate::types::options::{Limit, Terms};

#[derive(Default)]
pub(super) struct State {
    holders: BTreeMap<Position, Seat>,
    queue: Fifo<(Seat, Arc<Notify>)>,
    /// The holders again, by what is asked of them all.
    limits: BTreeSet<(Limit, Position)>,
    expiries: BTreeSet<(Instant, Position)>,
    to_wake: Vec<Arc<Notify>>,
}

pub(super) struct Seat {
    token: Arc<str>,
    terms: Terms,
    since: Option<Instant>,
    expiry: Option<Instant>,
    /// The arrival of the oldest caller that was skipped for this one, under overload.
    skipped: Option<Instant>,
    has_ended: bool,
    owner: Option<Weak<dyn Owner>>,
}

pub(super) enum Standing {
    Holds {
        skipped: Option<Instant>,
    },
    /// With the next expiry of a holder, at which to look again.
    Waits(Option<Instant>),
    /// It was granted the key, and removed by force before it looked.
    Absent,
}

impl Seat {
    pub(super) fn new(token: Arc<str>, terms: Terms) -> Self {
        Self {
            token,
            terms,
            since: None,
            expiry: None,
            skipped: None,
            has_ended: false,
            owner: None,
        }
    }

    fn describe(&self, now: Instant) -> Holder {
        let time_left = self.expiry.map_or(self.terms.ttl, |expiry| expiry - now);
        let mut holder = Holder::new(Some(&self.token), Some(time_left), self.terms.limit);
        holder.held_for = self.since.map(|since| now - since);
        holder.has_ended = self.has_ended;
        holder
    }
}

impl State {
    /// False if there is no room, or anyone waits.
    pub(super) fn try_seat(&mut self, id: Position, seat: Seat, now: Instant) -> bool {
        let terms = seat.terms;
        if self.queue.is_empty() && self.fits(terms.limit) {
            self.seat(id, seat, now);
        }
        self.extend(id, terms, now)
    }

    pub(super) fn join(
        &mut self,
        id: Position,
        seat: Seat,
        holds_a_key: bool,
        wake_up: Arc<Notify>,
    ) -> Result<()> {
        if self.fits(seat.terms.limit) {
            // Only a waiter is in its way. If that is no longer polled, a wake-up shows it to the roll call.
            self.wake_first();
        }
        self.queue.join(id, (seat, wake_up), holds_a_key)
    }

    /// A waiter that has been granted the key starts its lease here.
    pub(super) fn look(&mut self, id: Position, terms: Terms, now: Instant) -> Standing {
        if self.extend(id, terms, now) {
            Standing::Holds { skipped: self.holders.get(&id).and_then(|seat| seat.skipped) }
        } else if self.queue.get_mut(id).is_some() {
            Standing::Waits(self.expiries.first().map(|(expiry, _)| *expiry))
        } else {
            Standing::Absent
        }
    }

    /// Never shortens a lease that has an expiry. A renewed one has none, since its owner cannot
    /// die alone.
    pub(super) fn extend(&mut self, id: Position, terms: Terms, now: Instant) -> bool {
        let Some(seat) = self.holders.get(&id) else { return false };
        let expiry = seat.expiry.max(Some(now + terms.ttl)).filter(|_| !terms.renewed);
        self.set_expiry(id, expiry);
        true
    }

    /// True if it was a holder.
    pub(super) fn leave(
        &mut self,
        id: Position,
        keep_until: Option<Instant>,
        now: Instant,
    ) -> bool {
        self.queue.give_up(id, now);
        let was_holder = self.holders.get_mut(&id).map(|seat| seat.has_ended = true).is_some();
        match keep_until {
            Some(_) => self.set_expiry(id, keep_until),
            None => drop(self.unseat(id)),
        }
        was_holder
    }

    pub(super) fn note_cancellation(&mut self, waited: Range<Instant>, now: Instant) {
        self.queue.note_cancellation(waited, now);
    }

    pub(super) fn seat_of(&self, token: &str) -> Option<Position> {
        self.holders.iter().find(|(_, seat)| *seat.token == *token).map(|(id, _)| *id)
    }

    /// Gives the place of the holder `from` to a new seat.
    pub(super) fn transfer(&mut self, from: &str, id: Position, seat: Seat, now: Instant) -> bool {
        let terms = seat.terms;
        self.seat_of(from).and_then(|old| self.unseat(old)).is_some_and(|_| {
            self.seat(id, seat, now);
            self.extend(id, terms, now)
        })
    }

    pub(super) fn set_owner(&mut self, id: Position, owner: Weak<dyn Owner>) -> bool {
        self.holders.get_mut(&id).map(|seat| seat.owner = Some(owner)).is_some()
    }

    /// Removes every holder, or only one, and gives each one's owner.
    pub(super) fn force(&mut self, only: Option<&str>) -> Vec<Option<Weak<dyn Owner>>> {
        let chosen =
            self.holders.iter().filter(|(_, seat)| only.is_none_or(|only| *seat.token == *only));
        let ids: Vec<_> = chosen.map(|(id, _)| *id).collect();
        ids.into_iter().filter_map(|id| self.unseat(id)).map(|seat| seat.owner).collect()
    }

    /// Brings the lock up to `now`. It runs before and after each of the steps above.
    pub(super) fn advance(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.expiries.first().filter(|(expiry, _)| *expiry <= now) {
            self.unseat(id);
        }
        while let Some((id, (next, _))) = self.queue.next(now)
            && self.fits(next.terms.limit)
            && let Some((seat, wake_up)) = self.queue.serve(id)
        {
            self.to_wake.push(wake_up);
            self.seat(id, Seat { skipped: self.queue.skipped_by(id, now), ..seat }, now);
        }
    }

    /// The first waiter, and the expiry that it must wake for.
    pub(super) fn alarm(&self) -> Option<(Position, Instant)> {
        Some((self.queue.by_arrival().next()?.0, self.expiries.first()?.0))
    }

    /// The waiters to wake after a step that began with `alarm`.
    pub(super) fn wake_ups(&mut self, alarm: Option<(Position, Instant)>) -> Vec<Arc<Notify>> {
        if self.alarm().is_some_and(|new| Some(new) != alarm) {
            self.wake_first();
        }
        std::mem::take(&mut self.to_wake)
    }

    pub(super) fn holders(&self, now: Instant) -> impl Iterator<Item = Holder> {
        self.holders.values().map(move |seat| seat.describe(now))
    }

    /// Or any holder, if none has an expiry.
    pub(super) fn first_to_expire(&self, now: Instant) -> Option<Holder> {
        let first = self.expiries.first().and_then(|(_, id)| self.holders.get(id));
        first.or_else(|| self.holders.values().next()).map(|seat| seat.describe(now))
    }

    pub(super) fn queue(&self) -> impl Iterator<Item = Waiter> {
        self.queue.by_arrival().map(|(_, (seat, _))| Waiter::new(&seat.token, seat.terms.limit))
    }

    pub(super) fn waiters(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn is_free(&self, now: Instant) -> bool {
        let all_expire = self.queue.is_empty() && self.expiries.len() == self.holders.len();
        all_expire && self.expiries.last().is_none_or(|(expiry, _)| *expiry <= now)
    }

    fn wake_first(&mut self) {
        let first = self.queue.by_arrival().next();
        self.to_wake.extend(first.map(|(_, (_, wake_up))| wake_up.clone()));
    }

    fn fits(&self, limit: Limit) -> bool {
        let limit = self.limits.first().map_or(limit, |(least, _)| limit.min(*least));
        self.holders.len() < limit.0 as usize
    }

    fn seat(&mut self, id: Position, mut seat: Seat, now: Instant) {
        seat.since = Some(now);
        self.limits.insert((seat.terms.limit, id));
        self.holders.insert(id, seat);
    }

    fn unseat(&mut self, id: Position) -> Option<Seat> {
        self.set_expiry(id, None);
        let seat = self.holders.remove(&id)?;
        self.limits.remove(&(seat.terms.limit, id));
        Some(seat)
    }

    fn set_expiry(&mut self, id: Position, expiry: Option<Instant>) {
        let Some(seat) = self.holders.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut seat.expiry, expiry) {
            self.expiries.remove(&(old, id));
        }
        self.expiries.extend(expiry.map(|expiry| (expiry, id)));
    }
}
