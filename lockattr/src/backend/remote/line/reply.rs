//! What a line makes of the server's replies and wake-ups, and of requests that fail.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::tenure::{Moment, Tenure};
use super::{Asked, InFlight, Line, Ticket};
use crate::backend::remote::outcome::Heard;
use crate::backend::remote::releaser::PendingRelease;
use crate::backend::remote::store::{Answer, Award, Report};
use crate::backend::remote::trust::trusted_until;
use crate::env;
use crate::types::error::{ErrorKind, LockError};
use crate::types::info::Holder;
use crate::types::options::Limit;
use crate::types::receipt::Receipt;
use crate::types::telemetry::Site;
use crate::types::token;

pub(crate) struct Failure {
    /// `None` if the driver only stopped waiting.
    pub(crate) error: Option<LockError>,
    /// The request, if it has left this process, and so may have run or may yet.
    pub(crate) left: Option<Receipt>,
}

impl Line {
    /// Takes in the answer to the request in flight.
    pub(crate) fn reported(&mut self, report: &Report, now: Instant) {
        let Some(mut request) = self.in_flight.take() else { return };
        self.evidence.unanswered_since = None;
        self.give_verdicts(&mut request, report, now);
        if !request.asked.is_empty() {
            let award = request.award;
            self.take_answers(request, report, now);
            award.into_iter().for_each(|award| self.awarded(award, now));
        } else if self.callers.is_empty() {
            self.pace.failures = 0;
        }
    }

    /// Tells the turns that have ended whether their key was still held.
    fn give_verdicts(&mut self, request: &mut InFlight, report: &Report, now: Instant) {
        let mut verdicts = BTreeMap::from_iter(self.releaser.confirmed(&report.were_held, now));
        if let Some(serial) = request.confirms {
            let is_held = report.were_held.last() == Some(&true);
            env::reached!("a confirmation finds the key gone" if !is_held);
            verdicts.insert(serial, is_held);
            match self.tenure.as_mut().filter(|tenure| tenure.is_of(serial)) {
                Some(tenure) if is_held => tenure.confirm(request.sent, report.rival_age),
                Some(_) => self.lose_tenure(),
                None => {}
            }
        }
        for turn in request.ended_turns.drain(..) {
            let _ = turn.verdict.send(Ok(verdicts.get(&turn.serial) == Some(&true)));
        }
    }

    fn take_answers(&mut self, request: InFlight, report: &Report, now: Instant) {
        let InFlight { stamp, sent, asked, mut callers, barrier, .. } = request;
        self.last_granted = report.answers.iter().filter(|a| **a == Answer::Granted).count();
        let is_all_granted = self.last_granted == asked.len();
        self.was_contended = !is_all_granted || !report.rival_age.is_zero() || report.ahead > 1;
        let last_holder = self.evidence.holder().and_then(Holder::token);
        let holder = report.holder.as_ref().and_then(Holder::token);
        if self.last_granted == 0 && (holder.is_none() || holder != last_holder) {
            self.callers.note_rival_turn();
        }
        // A token of its own that has strayed onto the key is no sign of a rival.
        if !holder.is_some_and(|holder| self.releaser.hasten(token::id(holder), now)) {
            self.evidence.hear_report(report, sent.at, now);
        }
        self.pace.plan(report, self.abilities, now);

        let is_shared = asked.first().is_some_and(|first| first.terms.limit != Limit::EXCLUSIVE);
        if is_shared && self.last_granted > 0 && self.last_granted + 1 >= asked.len() {
            // More may fit than were asked for.
            self.pace.ask_by(now);
        } else if is_all_granted && self.abilities.has_queue {
            // A caller may have joined meanwhile, and needs a ticket.
            self.pace.ask_by(self.pace.gathered());
        }
        for (asked, answer) in asked.into_iter().zip(&report.answers) {
            match answer {
                Answer::Granted => {
                    callers = callers.saturating_sub(1);
                    let until = trusted_until(sent.at, asked.terms.ttl);
                    self.accept(asked, sent, until, report.rival_age, now);
                }
                Answer::Queued => {
                    // Nobody knows the limits of those who joined while the request was in flight.
                    let is_outdated = barrier.is_none() && callers != self.callers.len();
                    self.ticket =
                        Some(Ticket { asked, stamp, sent, callers, barrier, is_outdated });
                }
                Answer::Refused => {}
            }
        }
        if self.callers.is_empty()
            && let Some(ticket) = self.ticket.take()
        {
            self.releaser.add(ticket.asked.into(), now);
        }
    }

    /// A wake-up has granted a ticket the key.
    pub(crate) fn awarded(&mut self, award: Award, now: Instant) {
        if let Some(request) = self.in_flight.as_mut().filter(|request| !request.asked.is_empty()) {
            // An award to this request's ticket is kept until its reply. An older one is dropped, since this request
            // claims or releases that grant. To ask again as well would keep a request in flight at every award.
            request.award = request.award.or((award.stamp == request.stamp).then_some(award));
            return;
        }
        let is_current = |ticket: &mut Ticket| {
            ticket.asked.token.serial == award.serial && ticket.stamp == award.stamp
        };
        let Some(Ticket { asked, sent, .. }) = self.ticket.take_if(is_current) else {
            return self.ask_again(now);
        };
        self.pace.awarded(now);
        self.was_contended = true;
        // The lease counts from the request, so that the margin for drift covers the ticket's wait too.
        let granted = sent.after(award.after, now);
        let until = trusted_until(sent.at, (granted.at - sent.at) + asked.terms.ttl);
        self.accept(asked, granted, until, award.rival_age, now);
    }

    /// The server has `granted` a token the key, which can be trusted `until` then.
    fn accept(
        &mut self,
        asked: Asked,
        granted: Moment,
        until: Instant,
        rival_age: Duration,
        now: Instant,
    ) {
        // The server would not have granted the key beside an exclusive holder.
        self.lose_tenure();
        if asked.terms.limit == Limit::EXCLUSIVE {
            self.tenure = Some(Tenure::new(asked.token.clone(), asked.terms, granted, rival_age));
        }
        let until = (!self.abilities.grants_need_renewal).then_some(until);
        self.offer(asked, until, false, now);
    }

    fn lose_tenure(&mut self) {
        let Some(tenure) = self.tenure.take() else { return };
        for turn in self.ended_turns.extract_if(.., |turn| tenure.is_of(turn.serial)) {
            let _ = turn.verdict.send(Ok(false));
        }
        self.lost = Some(tenure.token.serial);
        self.to_revoke = tenure.owner.or(self.to_revoke.take());
    }

    /// The server has asked for a request, or a wake-up may have been missed.
    pub(crate) fn ask_again(&mut self, now: Instant) {
        self.pace.ask_by(now);
    }

    /// A wake-up from a server that keeps no queue.
    pub(crate) fn freed(&mut self, now: Instant) {
        self.pace.freed(now);
    }

    /// This client has released the key without the line.
    pub(crate) fn released_elsewhere(&mut self, now: Instant) {
        if !self.abilities.has_wake_ups {
            self.ask_again(now);
        }
    }

    /// The request in flight has failed. Gives what to warn of, if a release has failed for the first time.
    pub(crate) fn failed(&mut self, failure: Failure, now: Instant) -> Option<(Site, LockError)> {
        let (Failure { error, left }, request) = (failure, self.in_flight.take()?);
        let is_final = error.as_ref().is_some_and(|error| error.kind() != ErrorKind::Unavailable);
        // If the asks were refused, the releases and the confirmation may still pass without them.
        let is_hopeless = is_final && request.asked.is_empty();
        self.pace.failed(now);
        let site = error.as_ref().and_then(|_| self.releaser.take_site());
        if is_hopeless {
            self.releaser.give_up();
        } else {
            self.releaser.retry(left.is_some(), now);
        }
        self.ended_turns.extend(request.ended_turns);
        if let Some(tenure) = &mut self.tenure {
            tenure.needs_confirmation |= request.confirms.is_some_and(|of| tenure.is_of(of));
            tenure.needs_confirmation &= !is_hopeless;
        }
        // Its tokens may hold the key or be a ticket. The next request asks with new ones, at the same ages.
        for asked in request.asked {
            if left.is_some() || request.former_ticket == Some(asked.token.serial) {
                self.releaser.add(PendingRelease { doubt: left.clone(), ..asked.into() }, now);
            }
        }
        let error = error?;
        if is_hopeless || self.pace.failures > 1 {
            self.releaser.stop_watching();
            self.ended_turns.drain(..).for_each(|it| _ = it.verdict.send(Err(error.retold())));
        }
        if is_final {
            for (position, caller) in self.callers.take_all() {
                self.to_wake.extend(caller.waker);
                self.offers.insert(position, Err(error.retold()));
            }
        }
        self.evidence.hear(Heard::Failed(error.clone()));
        site.zip(Some(error))
    }
}
