//! What a line sends the server, and what it makes of the answer. One request is in flight at most.

use std::time::Duration;

use tokio::time::Instant;

use super::places::{Asking, Count, Place, Stage};
use super::polling::Polling;
use super::queued::MAX_PLACES;
use super::waiters::{Manner, Ticket};
use super::{InFlight, Line, Strategy};
use crate::backend::remote::outcome::Heard;
use crate::backend::remote::store::{Answer, Batch, Held, Report};
use crate::backend::remote::timing::{is_fit_to_pass_on, is_worth_taking, trusted_until};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::options::Limit;
use crate::types::receipt::Receipt;
use crate::types::telemetry::Site;
use crate::types::token::Token;

/// What the driver is to do now.
pub(crate) struct Step {
    /// With how many requests in a row have failed before it.
    pub(crate) send: Option<(Batch, u32)>,
    /// Tokens to renew, each with its `ttl`.
    pub(crate) confirm: Vec<(Token, Duration)>,
    /// The request in flight is to be withdrawn if it has not left yet.
    pub(crate) withdraw: bool,
    pub(crate) next: Option<Instant>,
}

type Warning = (Site, LockError);

/// The error, unless the driver only stopped waiting, and the request if it may have run or may yet.
pub(crate) type Failure = (Option<LockError>, Option<Receipt>);

impl Line {
    /// When `step` next has something to do, if no event comes first.
    pub(crate) fn next_step(&self, now: Instant) -> Option<Instant> {
        if self.is_finished() || self.places.any(|place| place.stage == Stage::Granted) {
            return Some(now);
        }
        let lapse = self.places.all.iter().filter_map(Place::lapses).min();
        let times = [self.next_request(now), lapse, self.waiters.next_nudge, self.run];
        times.into_iter().flatten().min()
    }

    /// `None` once the line has nothing left to do.
    pub(crate) fn step(&mut self, now: Instant) -> Option<Step> {
        self.waiters.nudge(now);
        self.drop_absent(now);
        self.run.take_if(|end| *end <= now);
        let mut confirm = Vec::new();
        for place in self.places.all.iter_mut().filter(|place| place.stage == Stage::Granted) {
            place.stage = Stage::Confirming;
            confirm.push((place.token.clone(), place.class.terms.ttl));
        }
        let is_due = self.next_request(now).is_some_and(|due| due <= now);
        let send = is_due.then(|| (self.request(now), self.pace.failures));
        let (withdraw, next) = (self.is_asking_for_nobody(), self.next_step(now));
        (!self.is_finished()).then_some(Step { send, confirm, withdraw, next })
    }

    /// In an outage requests wait long for a connection, and would all be sent when it ends.
    pub(crate) fn is_asking_for_nobody(&self) -> bool {
        let is_known = |place: &Place| place.stage != Stage::Asking(Asking::First);
        let has_failed = self.pace.failures > 0 || matches!(self.evidence.last, Heard::Failed(_));
        (has_failed && self.sent.is_some())
            && self.waiters.are_gone()
            && self.releaser.is_empty()
            && !self.places.any(is_known)
    }

    fn is_finished(&self) -> bool {
        let is_idle = self.sent.is_none() && self.run.is_none();
        is_idle && self.waiters.are_gone() && self.places.all.is_empty() && self.releaser.is_empty()
    }

    fn next_request(&self, now: Instant) -> Option<Instant> {
        if self.sent.is_some() {
            return None;
        }
        let has = |stage| self.places.any(|place| place.stage == stage);
        let resync = (has(Stage::Unsure) || self.places.count == Count::Unexplained).then_some(now);
        let check_in = has(Stage::Queued).then_some(self.pace.next_poll);
        let joins = self.to_place(now).next().map(|_| self.joins_due(now));
        let (departures, attempts) = (self.departures_due(now), self.attempts_due(now));
        let all = [resync, check_in, joins, departures, attempts, self.releaser.next_due()];
        all.into_iter().flatten().min().map(|due| due.max(self.pace.not_before))
    }

    fn joins_due(&self, now: Instant) -> Instant {
        let Strategy::Polling(polling) = &self.strategy else { return now };
        polling.after_release.map_or(self.pace.next_poll, |at| at.min(self.pace.next_poll))
    }

    fn departures_due(&self, now: Instant) -> Option<Instant> {
        self.places.any(Place::is_vacant).then_some(match &self.strategy {
            Strategy::Queued(queued) if !self.waiters.waiting.is_empty() => queued.next_departures,
            _ => now,
        })
    }

    fn attempts_due(&self, now: Instant) -> Option<Instant> {
        let placed = || self.places.count(|place| !place.waits() && place.owner.is_some());
        let trying = self.waiters.trying.len();
        (trying > 0 && placed() < trying).then_some(match &self.strategy {
            Strategy::Polling(Polling { split: Some(split), .. }) => split.retry_at,
            _ => now,
        })
    }

    fn request(&mut self, now: Instant) -> Batch {
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        let is_complete = self.places.count == Count::Unexplained;
        let is_overloaded = self.waiters.overload.is_on(now);
        // A release hands the key on, and should not hand it to a vacant place.
        let is_releasing = is_due(self.releaser.next_due()) && !is_overloaded;
        let departs =
            self.departures_due(now).is_some_and(|due| due <= now || is_complete || is_releasing);
        if departs && let Strategy::Queued(queued) = &mut self.strategy {
            queued.sent_departures(self.pace.crowd, is_overloaded, now);
        }
        let is_unwanted = |place: &mut Place| {
            (departs && place.is_vacant())
                || (place.owner.is_none() && place.stage == Stage::Unsure)
        };
        for place in self.places.all.extract_if(.., is_unwanted) {
            self.releaser.add(place, now);
        }
        for place in &mut self.places.all {
            if place.stage == Stage::Unsure || (is_complete && place.stage == Stage::Queued) {
                place.stage = Stage::Asking(Asking::Again);
            }
        }
        if self.joins_due(now) <= now {
            self.place_waiters(now);
        }
        let mut attempts =
            if is_due(self.attempts_due(now)) { self.place_attempts() } else { Vec::new() };
        attempts.extend(self.places.owners(|place| place.ask().is_some_and(|ask| !ask.waits)));

        let asks: Vec<_> = self.places.all.iter().filter_map(Place::ask).collect();
        let asked = asks.iter().map(|ask| ask.token.serial).collect();
        self.sent = Some(InFlight { sent: now, asked, attempts, handed: 0 });
        self.evidence.unanswered_since.get_or_insert(now);
        let listens = !self.waiters.waiting.is_empty();
        Batch { releases: self.releaser.send(now), asks, is_complete, listens }
    }

    fn place_waiters(&mut self, now: Instant) {
        let mut chosen =
            self.to_place(now).map(|(ticket, class)| (ticket, class.terms.limit)).collect();
        if let Strategy::Polling(polling) = &mut self.strategy {
            polling.after_release = None;
            Polling::choose(&mut chosen, self.evidence.holder(), now);
        }
        chosen.into_iter().for_each(|(ticket, _)| self.place(ticket));
    }

    /// Makes one attempt for all who want the whole key, and gives those who only share its result:
    /// whatever that is, the key is then held.
    fn place_attempts(&mut self) -> Vec<Ticket> {
        let placed = self.places.owners(|place| !place.waits());
        let trying =
            self.waiters.trying.iter().filter(|(ticket, _)| placed.binary_search(ticket).is_err());
        let (mut whole, shared): (Vec<_>, Vec<_>) = trying
            .map(|(ticket, waiter)| (*ticket, waiter.class.terms.limit))
            .partition(|(_, limit)| *limit == Limit::EXCLUSIVE);
        let sharing = whole.split_off(whole.len().min(1));
        whole.into_iter().chain(shared).take(MAX_PLACES).for_each(|(ticket, _)| self.place(ticket));
        sharing.into_iter().map(|(ticket, _)| ticket).collect()
    }

    fn place(&mut self, ticket: Ticket) {
        let Some(waiter) = self.waiters.get(ticket) else { return };
        let (class, label) = (waiter.class, &waiter.label);
        let token = match (class.manner, waiter.token.take()) {
            (Manner::Once, Some(own)) => own,
            // A new serial is the client's highest, so the server need not search its queue for it.
            (Manner::InOrder | Manner::Batched, _) if self.abilities.has_queue => {
                self.mint.token_to_queue(class.terms.ttl, class.function, label)
            }
            _ => self.mint.token(class.function, label),
        };
        self.places.all.push(Place::new(token, class, ticket, Stage::Asking(Asking::First)));
    }

    /// Takes in the answer to the request in flight.
    pub(crate) fn reported(&mut self, mut report: Report, now: Instant) {
        let Some(request) = self.sent.take() else { return };
        let InFlight { sent, asked, attempts, mut handed } = request;
        self.releaser.confirmed(now);
        (self.pace.failures, self.evidence.unanswered_since) = (0, None);
        // A request that only released says nothing of the key, or of when to ask for it.
        let is_news = !asked.is_empty() || report.queued > 0;
        let answers = || asked.iter().zip(&report.answers);
        let is_of_waiter =
            |(serial, _): &(&u64, _)| self.places.any(|p| p.token.serial == **serial && p.waits());
        if let Some((_, answer)) = answers().rfind(is_of_waiter) {
            self.follow(*answer, now);
        }
        if is_news {
            self.pace.plan(&report, now);
        }
        let mut is_final = true;
        match &mut self.strategy {
            Strategy::Queued(queued) => queued.reported(&report),
            Strategy::Polling(polling) if is_news => {
                polling.reported(&report, &mut self.pace, now);
                is_final = attempts.is_empty() || polling.tried(&report, sent, now);
            }
            Strategy::Polling(_) => {}
        }
        crate::env::reached!("a full queue keeps callers in their client" if self.is_backed_up() && report.length > Some(report.queued + 3 * MAX_PLACES));

        for (serial, answer) in answers() {
            handed += usize::from(self.take_answer(*serial, *answer, sent, now));
        }
        for serial in &report.granted {
            let is_it = |p: &Place| p.token.serial == *serial && p.stage == Stage::Queued;
            if let Some(place) = self.places.take(is_it) {
                let until = trusted_until(sent, place.class.terms.ttl);
                self.accept(place, until, now);
            }
        }
        self.places.reconcile(report.queued, handed);

        // A grant that has yet to be confirmed is no news, or it would hide a failure to confirm.
        let is_confirming =
            self.places.any(|p| matches!(p.stage, Stage::Granted | Stage::Confirming));
        if is_news && !is_confirming {
            let is_split = report.held == Held::ByNobody;
            self.evidence.hear(if is_split { Heard::Split(sent) } else { Heard::Held });
        }
        self.evidence.saw(report.holder.take(), now);
        for ticket in attempts {
            if is_final && self.places.of(ticket).is_none() {
                self.refuse(ticket, now);
            }
        }
    }

    /// A server with a queue refuses a waiter only while another library has the key.
    fn follow(&mut self, answer: Answer, now: Instant) {
        let is_refused = answer == Answer::Refused;
        let has_queue = self.abilities.has_queue && !is_refused;
        if has_queue != matches!(self.strategy, Strategy::Queued(_)) {
            self.strategy = Strategy::new(has_queue, now);
        }
        if let Strategy::Polling(polling) = &mut self.strategy {
            polling.has_lost = is_refused;
        }
    }

    /// True if a hand-off had overtaken the answer.
    fn take_answer(&mut self, serial: u64, answer: Answer, sent: Instant, now: Instant) -> bool {
        let Some(at) = self.places.position(serial) else { return false };
        let Place { stage, class, .. } = self.places.all[at];
        let until = match (answer, stage) {
            (Answer::Granted, Stage::Asking(_)) => Some(trusted_until(sent, class.terms.ttl)),
            (Answer::Queued, Stage::Asking(Asking::Handed(until))) => Some(until),
            (Answer::Queued, Stage::Asking(_)) => {
                self.places.all[at].stage = Stage::Queued;
                return false;
            }
            (Answer::Refused, Stage::Asking(_)) => None,
            _ => return false,
        };
        match (self.places.all.remove(at), until) {
            (place, Some(until)) => self.accept(place, until, now),
            // An earlier request may yet bring it to the server.
            (place, None) if place.doubt.is_some() => self.releaser.add(place, now),
            _ => {}
        }
        answer == Answer::Queued
    }

    /// The server has granted `place` the key.
    fn accept(&mut self, place: Place, until: Instant, now: Instant) {
        if place.waits() {
            self.waiters.overload.turn(place.owner.is_none());
        }
        if place.class.terms.limit != Limit::EXCLUSIVE
            && let Strategy::Polling(polling) = &mut self.strategy
        {
            // The next waiter may fit too.
            polling.after_release = Some(now);
        }
        let is_usable =
            !self.abilities.confirms_grants && is_fit_to_pass_on(until, place.class.terms, now);
        self.grant(place, is_usable.then_some(until), now);
    }

    /// A wake-up with a grant. It may be a repeat, or concern a token that is being released.
    pub(crate) fn handed(&mut self, serial: u64, until: Instant, now: Instant) {
        let Some(at) = self.places.position(serial) else { return };
        match &mut self.places.all[at].stage {
            Stage::Asking(asking) => *asking = Asking::Handed(until),
            Stage::Queued | Stage::Unsure => {
                self.sent.iter_mut().for_each(|request| request.handed += 1);
                let place = self.places.all.remove(at);
                self.accept(place, until, now);
            }
            Stage::Granted | Stage::Confirming | Stage::Offered(_) => {}
        }
    }

    /// A wake-up from a server that keeps no queue.
    pub(crate) fn freed(&mut self, now: Instant) {
        let Strategy::Polling(polling) = &mut self.strategy else { return };
        let first = self.waiters.waiting.values().next();
        polling.freed(self.pace.crowd, first.is_some_and(|first| first.class.is_batched()), now);
    }

    /// The outcome of restarting the lease of a place, with a request that was `sent` then.
    pub(crate) fn confirmed(
        &mut self,
        serial: u64,
        sent: Instant,
        held: Result<bool>,
        now: Instant,
    ) {
        let Some(place) = self.places.take(|place| place.token.serial == serial) else { return };
        let until = trusted_until(sent, place.class.terms.ttl);
        let error = match held {
            Ok(true) if is_worth_taking(until, place.class.terms, now) => {
                return self.grant(place, Some(until), now);
            }
            Ok(true) => Some(LockError::too_late(now - sent)),
            // The wake-up was stale.
            Ok(false) => None,
            Err(error) => Some(error),
        };
        let attempts = place.owner.filter(|_| !place.waits());
        // Asked with again, the token keeps the key or its place, whichever it has.
        match self.abilities.has_queue {
            true => self.places.all.push(Place { stage: Stage::Unsure, ..place }),
            false => self.releaser.add(place, now),
        }
        if let Some(error) = error {
            self.pace.failed(now);
            self.take_error(error, attempts.as_slice(), now);
        }
    }

    /// The request in flight has failed. Gives what to warn of, if a release has failed for the first time.
    pub(crate) fn failed(&mut self, failure: Failure, now: Instant) -> Option<Warning> {
        let (request, (error, doubt)) = (self.sent.take()?, failure);
        self.pace.failed(now);
        self.places.all.retain_mut(|place| {
            let Stage::Asking(asking) = place.stage else { return true };
            (place.stage, place.doubt) =
                (Stage::Unsure, Receipt::of_both(place.doubt.take(), doubt.clone()));
            // The server cannot know a new token whose request did not run.
            asking != Asking::First || doubt.is_some()
        });
        let site = self.releaser.failed(error.as_ref(), now);
        self.take_error(error.clone()?, &request.attempts, now);
        if self.pace.failures > 1 {
            self.releaser.stop_watching();
        }
        site.zip(error)
    }

    /// A single attempt is sent twice at most. An error that no retry can cure ends every wait.
    fn take_error(&mut self, error: LockError, attempts: &[Ticket], now: Instant) {
        let mut ended = Vec::new();
        if error.kind() != ErrorKind::Unavailable {
            ended.extend(self.waiters.waiting.keys().chain(self.waiters.trying.keys()));
        }
        for ticket in attempts {
            if let Some(waiter) = self.waiters.get(*ticket) {
                waiter.failures += 1;
                ended.extend((waiter.failures > 1).then_some(ticket));
            }
        }
        self.evidence.hear(Heard::Failed(error));
        ended.into_iter().for_each(|ticket| self.refuse(ticket, now));
    }

    fn refuse(&mut self, ticket: Ticket, now: Instant) {
        match self.places.of(ticket) {
            Some(place) if place.is_offered() => return,
            place => place.into_iter().for_each(|place| place.owner = None),
        }
        let mut evidence = self.evidence.clone();
        // Only a grant that is being confirmed refuses an attempt without news, and that grant holds the key.
        if let Heard::Nothing = evidence.last {
            evidence.hear(Heard::Held);
        }
        self.waiters.refuse(ticket, evidence, now);
    }
}
