//! When a line asks the server again.
//!
//! A line that gets wake-ups asks only to keep its ticket, and when something in its way is due to expire.
//! One that gets none polls at its callers' `retry`. Many clients on one key, or many keys in one client,
//! slow down in step with their number.

use std::time::Duration;

use tokio::time::Instant;

use crate::backend::remote::store::{Abilities, Answer, Report};
use crate::backend::timing::back_off;
use crate::env::{jitter, up_to};
use crate::types::options::MAX_TTL;
use crate::types::time::{doubled, earliest};

/// A ticket survives at this interval even if one check-in has to be sent twice.
const CHECK_IN: Duration = Duration::from_millis(700);

/// Confirmations, and corrections of a ticket, wait this long after the last request, so that quick turns share one.
const GATHER: Duration = Duration::from_millis(2);

/// A ticket's count of callers is brought up to date this often, times its position in the queue.
const RECOUNT: Duration = Duration::from_millis(20);

/// Rivals' requests are spread over this much for each of them, which is about a round trip in a data centre.
const SPACING: Duration = Duration::from_millis(2);

/// This many clients on a key poll at full speed. At the default `retry` they cost Redis about 1% of a core.
const FEW_CLIENTS: u32 = 16;

/// This many lines of a client poll at full speed. Their polls fit in one request.
const FEW_LINES: u32 = 256;

/// A line outlasts its last turn by this much, so that the next call on a hot key goes straight to it.
const LINGER: Duration = Duration::from_millis(100);

pub(super) struct Pace {
    /// The shortest among the callers.
    retry: Duration,
    /// About how many clients may get the key before this one.
    ahead: u32,
    /// How many lines the client has.
    pub(super) lines: u32,
    round_trip: Duration,
    /// Of the last request, or of a grant that came without one.
    last_contact: Instant,
    last_turn_ended: Instant,
    last_nudge: Instant,
    requests: u64,
    /// `None` while a request that asks is in flight, unless something has called for another.
    next_ask: Option<Instant>,
    /// Without a queue, rivals get until then to take a key that this client has released.
    yields_until: Instant,
    /// How many reports in a row have shown rivals in each other's way.
    contests: u32,
    /// How many requests in a row have failed. After that, even urgent work waits until `not_before`.
    pub(super) failures: u32,
    pub(super) not_before: Instant,
    pub(super) has_just_failed: bool,
}

impl Pace {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            retry: CHECK_IN,
            ahead: 0,
            lines: 1,
            round_trip: Duration::ZERO,
            last_contact: now,
            last_turn_ended: now,
            last_nudge: now,
            requests: 0,
            next_ask: None,
            yields_until: now,
            contests: 0,
            failures: 0,
            not_before: now,
            has_just_failed: false,
        }
    }

    pub(super) fn next_ask(&self) -> Option<Instant> {
        self.next_ask.map(|due| due.max(self.yields_until))
    }

    pub(super) fn gathered(&self) -> Instant {
        self.last_contact + GATHER
    }

    pub(super) fn recount_due(&self, patience: Option<Duration>) -> Instant {
        let pause = RECOUNT.saturating_mul(self.ahead.saturating_add(1));
        // Under overload the ticket must stay younger than the callers of other clients who are about to give up.
        self.last_contact + patience.map_or(pause, |patience| pause.min(patience / 4).max(GATHER))
    }

    pub(super) fn lingers_until(&self, is_contended: bool) -> Instant {
        let last_use = self.last_contact.max(self.last_turn_ended);
        if is_contended { last_use + LINGER } else { last_use }
    }

    pub(super) fn next_stamp(&mut self) -> u64 {
        self.requests += 1;
        self.requests
    }

    /// Whether it is time to wake the first callers, which is so at each check-in.
    pub(super) fn take_nudge(&mut self, now: Instant) -> bool {
        let is_due = self.last_nudge + CHECK_IN / 2 <= now;
        if is_due {
            self.last_nudge = now;
        }
        is_due
    }

    pub(super) fn ask_by(&mut self, due: Instant) {
        self.next_ask = earliest(self.next_ask, Some(due));
    }

    pub(super) fn add_caller(&mut self, retry: Duration, is_first: bool, now: Instant) {
        if is_first || retry < self.retry {
            self.retry = retry.min(MAX_TTL);
            self.ask_by(now);
        }
    }

    pub(super) fn end_turn(&mut self, has_queue: bool, now: Instant) {
        self.last_turn_ended = now;
        self.ask_by(now);
        if !has_queue && self.yields_until <= now {
            // The release and a rival's attempt take a round trip each.
            self.yields_until = now + self.round_trip * 3 + Duration::from_millis(1);
        }
    }

    /// A release wakes the whole crowd, and only one can win. So a client that is one of many asks at a random time.
    pub(super) fn freed(&mut self, now: Instant) {
        let spread = if self.ahead > FEW_CLIENTS { self.spread() } else { Duration::ZERO };
        // Each server of a quorum announces, and the earliest of several draws would bunch the crowd up.
        if self.next_ask.is_none_or(|planned| now + spread < planned) {
            self.ask_by(now + up_to(spread));
        }
    }

    pub(super) fn sent(&mut self, has_asks: bool, now: Instant) {
        self.last_contact = now;
        self.has_just_failed = false;
        self.next_ask.take_if(|_| has_asks);
    }

    pub(super) fn awarded(&mut self, now: Instant) {
        self.last_contact = now;
        // The next caller needs a ticket, unless the turn ends first.
        self.next_ask = Some(self.gathered());
    }

    /// Plans the next request after a report on asks.
    pub(super) fn plan(&mut self, report: &Report, abilities: Abilities, now: Instant) {
        self.ahead = report.ahead.try_into().unwrap_or(u32::MAX);
        self.round_trip = (now - self.last_contact).min(LINGER);
        self.failures = 0;
        let pause = jitter(self.pause(report, abilities));
        self.ask_by(now + pause);

        let holder_left = report.holder.as_ref().and_then(|holder| holder.time_left);
        if let Some(left) = holder_left.into_iter().chain(report.rival_time_left).min() {
            // Those further back look later, or all would ask at once. The server rounds the time left down.
            let behind = if abilities.has_queue { self.spread() } else { up_to(self.spread()) };
            self.ask_by(now + pause.min(left + behind + Duration::from_millis(2)));
        }

        self.contests = if report.is_contested { self.contests + 1 } else { 0 };
        if report.is_contested {
            let first = self.spread().max(SPACING * 2) / 2;
            self.ask_by(now + up_to(doubled(first, self.contests, pause)));
        }
    }

    pub(super) fn failed(&mut self, now: Instant) {
        self.failures = self.failures.saturating_add(1);
        self.has_just_failed = true;
        // Even with a tiny `retry`, a server that is down gets at most 100 requests a second.
        let longest = self.polling_pause().clamp(Duration::from_millis(10), CHECK_IN);
        self.not_before = now + back_off(self.failures, longest);
        self.ask_by(now);
    }

    fn pause(&self, report: &Report, abilities: Abilities) -> Duration {
        let has_ticket = report.answers.contains(&Answer::Queued);
        // Another library's release is not announced.
        let is_foreign = report.holder.as_ref().is_some_and(|holder| holder.token.is_none());
        match (has_ticket, abilities.has_wake_ups) {
            (true, true) => CHECK_IN,
            (true, false) => self.polling_pause().min(CHECK_IN),
            (false, true) if !abilities.has_queue && !is_foreign => self.retry.max(CHECK_IN),
            (false, _) => self.polling_pause(),
        }
    }

    fn polling_pause(&self) -> Duration {
        let crowd = self.ahead.div_ceil(FEW_CLIENTS).max(self.lines.div_ceil(FEW_LINES));
        self.retry.saturating_mul(crowd).min(CHECK_IN).max(self.retry)
    }

    fn spread(&self) -> Duration {
        SPACING.saturating_mul(self.ahead)
    }
}
