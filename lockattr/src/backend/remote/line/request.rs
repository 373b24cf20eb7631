//! When a line sends a request, and what that request carries. One is in flight at most.

use std::collections::BTreeSet;
use std::sync::Weak;
use std::time::Duration;

use tokio::time::Instant;

use super::tenure::Moment;
use super::{Asked, EndedTurn, InFlight, Line, Ticket};
use crate::backend::Owner;
use crate::backend::fifo::Position;
use crate::backend::remote::outcome::Heard;
use crate::backend::remote::store::{Abilities, Ask, Batch, Queueing};
use crate::types::options::Limit;
use crate::types::time::earliest;

/// A request asks for this many readers or permits, or for twice as many as the last one was granted.
const FEW_ASKS: usize = 16;

/// So many fit in a request of about 30 KB.
const MAX_ASKS: usize = 256;

/// A check-in wakes this many of the first callers. The roll call then finds those who are no longer
/// polled before their turn comes.
const NUDGED: usize = 8;

/// Without a queue, a reader stays behind a writer of its line for this long while others read. Those may be
/// waiting for it, which no deadlock detector could see.
const COURTESY: Duration = Duration::from_millis(500);

/// What the driver is to do now.
pub(crate) struct Step {
    pub(crate) send: Option<Batch>,
    /// How many requests in a row have failed.
    pub(crate) failures: u32,
    /// The request in flight is to be withdrawn if it has not left yet.
    pub(crate) withdraw: bool,
    /// A turn that has lost its key.
    pub(crate) revoke: Option<Weak<dyn Owner>>,
    pub(crate) next: Option<Instant>,
}

impl Line {
    pub(crate) fn set_context(&mut self, abilities: Abilities, lines: usize) {
        self.abilities = abilities;
        self.pace.lines = lines.try_into().unwrap_or(u32::MAX);
    }

    /// `None` once the line has nothing left to do.
    pub(crate) fn step(&mut self, now: Instant) -> Option<Step> {
        if self.ends_at().is_some_and(|end| end <= now) {
            return None;
        }
        let is_due = self.next_request(now).is_some_and(|due| due <= now);
        Some(Step {
            send: is_due.then(|| self.request(now)),
            failures: self.pace.failures,
            withdraw: self.is_asking_for_nobody(),
            revoke: self.to_revoke.take(),
            next: self.next_step(now),
        })
    }

    /// When `step` next has something to do, if no event comes first.
    pub(crate) fn next_step(&self, now: Instant) -> Option<Instant> {
        let revocation = self.to_revoke.is_some().then_some(now);
        earliest(revocation, earliest(self.next_request(now), self.ends_at()))
    }

    /// In an outage requests wait long for a connection, and would all be sent when it ends.
    pub(crate) fn is_asking_for_nobody(&self) -> bool {
        let has_failed = self.pace.failures > 0 || matches!(self.evidence.last, Heard::Failed(_));
        let only_asks = |request: &InFlight| !request.has_releases && request.confirms.is_none();
        has_failed && self.callers.is_empty() && self.in_flight.as_ref().is_some_and(only_asks)
    }

    /// `None` while it has work.
    fn ends_at(&self) -> Option<Instant> {
        let has_callers = !self.callers.is_empty() || !self.offers.is_empty();
        let has_requests = self.in_flight.is_some()
            || self.ticket.is_some()
            || self.needs_confirmation()
            || !self.releaser.is_empty();
        let is_busy = has_callers || has_requests || self.to_revoke.is_some();
        (!is_busy).then(|| self.pace.lingers_until(self.was_contended))
    }

    fn needs_confirmation(&self) -> bool {
        self.tenure.as_ref().is_some_and(|tenure| tenure.needs_confirmation)
    }

    fn next_request(&self, now: Instant) -> Option<Instant> {
        if self.in_flight.is_some() {
            return None;
        }
        let confirmation = self.needs_confirmation().then(|| self.pace.gathered());
        let times = [self.releaser.next_due(), confirmation, self.ask_due(now)];
        times.into_iter().flatten().min().map(|due| due.max(self.pace.not_before))
    }

    /// When to ask for the key, or to bring the ticket up to date.
    fn ask_due(&self, now: Instant) -> Option<Instant> {
        let Some((next, _)) = self.callers.next(now) else {
            return self.ticket.as_ref().map(|_| self.pace.gathered());
        };
        let correction =
            self.ticket.as_ref().and_then(|ticket| self.correction_due(ticket, next, now));
        earliest(self.pace.next_ask(), correction)
    }

    fn correction_due(&self, ticket: &Ticket, next: Position, now: Instant) -> Option<Instant> {
        let patience = self.callers.patience(now);
        let is_wrong = ticket.asked.position != next || ticket.is_outdated;
        // Under overload the next caller changes all the time.
        let is_overloaded = patience.is_some();
        if is_wrong && !is_overloaded {
            return Some(self.pace.gathered());
        }
        (is_wrong || ticket.callers != self.callers.len()).then(|| self.pace.recount_due(patience))
    }

    fn request(&mut self, now: Instant) -> Batch {
        let mut batch = Batch { listens: !self.callers.is_empty(), ..Batch::default() };
        let mut request = InFlight::new(self.pace.next_stamp(), Moment::new(now));
        let has_other_work =
            self.needs_confirmation() || self.releaser.next_due().is_some_and(|due| due <= now);
        // A server may refuse all that could take a key, and that must not hold up a release.
        let goes_alone = has_other_work && self.pace.has_just_failed;
        let is_ask_due = self.ask_due(now).is_some_and(|due| due <= now);
        if !goes_alone && (is_ask_due || self.ticket.is_some()) {
            self.add_asks(&mut batch, &mut request, now);
        }

        batch.releases = self.releaser.send(now);
        if let Some(tenure) = self.tenure.as_mut().filter(|tenure| tenure.needs_confirmation) {
            tenure.needs_confirmation = false;
            batch.confirm = Some(tenure.token.clone());
        }
        request.confirms = batch.confirm.as_ref().map(|token| token.serial);
        request.has_releases = !batch.releases.is_empty();
        request.ended_turns = self.take_ended_turns(&batch);

        self.withdrawn = None;
        self.pace.sent(!batch.asks.is_empty(), now);
        self.evidence.unanswered_since.get_or_insert(now);
        self.in_flight = Some(request);
        batch
    }

    fn add_asks(&mut self, batch: &mut Batch, request: &mut InFlight, now: Instant) {
        let positions = self.choose(now);
        let mut ticket = self.ticket.take();
        if let Some(first) = positions.first().filter(|_| self.abilities.has_queue) {
            // Under overload a ticket whose turn has come would otherwise lose it by being corrected.
            let former = ticket.as_ref().filter(|_| self.callers.patience(now).is_some());
            let former = former.map_or(first.arrived, |ticket| ticket.asked.position.arrived);
            request.callers = self.callers.len();
            request.barrier = self.barrier(now);
            batch.queue = Some(Queueing {
                stamp: request.stamp,
                callers: request.callers,
                barrier: request.barrier.map(|at| now - at),
                head_start: first.arrived - former,
            });
        }
        let kept = ticket.take_if(|ticket| Some(&ticket.asked.position) == positions.first());
        request.former_ticket = kept.as_ref().map(|ticket| ticket.asked.token.serial);
        // The server may have granted a ticket the key by now, so one that is not asked with again is released.
        ticket.into_iter().for_each(|ticket| self.releaser.add(ticket.asked.into(), now));

        let mut kept_token = kept.map(|ticket| ticket.asked.token);
        for position in positions {
            let Some(caller) = self.callers.get_mut(position) else { continue };
            let new_token = || self.mint.token(caller.function, &caller.label);
            let (token, terms) = (kept_token.take().unwrap_or_else(new_token), caller.terms);
            batch.asks.push(Ask { token: token.clone(), terms, age: now - position.arrived });
            request.asked.push(Asked { position, token, terms });
        }
        if self.pace.take_nudge(now) {
            let first = self.callers.by_turn(now).take(NUDGED);
            self.to_wake.extend(first.filter_map(|(_, caller)| caller.waker.clone()));
        }
    }

    /// The callers to ask for: those at the front who can hold the key together.
    fn choose(&self, now: Instant) -> Vec<Position> {
        let Some(limit) = self.callers.next(now).map(|(_, next)| next.terms.limit) else {
            return Vec::new();
        };
        let most = (self.last_granted * 2).clamp(FEW_ASKS, MAX_ASKS).min(limit.0 as usize);
        let callers = || self.callers.by_turn(now);
        let together = callers().take(most).take_while(|(_, caller)| caller.terms.limit == limit);
        let mut chosen: Vec<_> = together.map(|(position, _)| position).collect();
        let mut behind = callers().skip(chosen.len()).take(MAX_ASKS);
        if self.abilities.has_queue {
            // If all of those are granted, this one becomes the ticket, and no rival passes it meanwhile.
            chosen.extend(behind.next().map(|(position, _)| position));
        } else if self.evidence.holder().is_some_and(|holder| holder.limit == Limit::READ) {
            let overdue = behind.filter(|(position, caller)| {
                caller.terms.limit == Limit::READ && position.arrived + COURTESY <= now
            });
            chosen.extend(overdue.map(|(position, _)| position));
        }
        chosen
    }

    /// The arrival of the first caller that may have another limit than the next one. It does not look far.
    fn barrier(&self, now: Instant) -> Option<Instant> {
        let mut callers = self.callers.by_turn(now);
        let limit = callers.next()?.1.terms.limit;
        if limit == Limit::EXCLUSIVE {
            // Nobody passes such a ticket, nor the one that may follow it.
            return self.callers.next(now).map(|(next, _)| next.arrived);
        }
        let is_barrier = |index, other| other != limit || index == MAX_ASKS;
        let barrier = callers.enumerate().find(|(index, (_, c))| is_barrier(*index, c.terms.limit));
        barrier.map(|(_, (position, _))| position.arrived)
    }

    /// The ended turns that the reply to `batch` will answer. Those who have stopped waiting are dropped.
    fn take_ended_turns(&mut self, batch: &Batch) -> Vec<EndedTurn> {
        self.ended_turns.retain(|turn| !turn.verdict.is_closed());
        let tokens = batch.releases.iter().map(|release| &release.token).chain(&batch.confirm);
        let serials: BTreeSet<_> = tokens.map(|token| token.serial).collect();
        self.ended_turns.extract_if(.., |turn| serials.contains(&turn.serial)).collect()
    }
}
