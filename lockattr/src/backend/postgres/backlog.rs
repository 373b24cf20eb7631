//! The requests that wait in a lane, and which of them go next. It does no I/O, and reads no clock.
//!
//! A transaction that keeps a row locked must stop only that row's key. The server waits a little
//! for a row, and then answers `locked`. Such a request is repeated after a pause, until its time is
//! up. A key that stays locked is *stuck*: for ever longer spells, its requests go without that wait.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::job::{Job, Kind};
use super::wire::{LOCKED, Requests};
use crate::env;
use crate::types::error::LockError;
use crate::types::key::Key;

/// Bounds the time for which one statement keeps its rows locked. At about 40 µs each, it stays well below
/// the 150 ms that other statements wait for a row.
const MAX_REQUESTS: usize = 512;

/// The same bound for requests that have many steps, each of about 128 bytes.
const MAX_BYTES: usize = 64 * 1024;

/// The part of a batch that renewals leave to other writes, so that too many leases do not stop the client.
const WRITES_SHARE: usize = MAX_REQUESTS / 8;

/// After a spell of at most this, a stuck key waits for its row again, since a row that is only busy
/// is seldom won without waiting. It is twenty times the server's wait, which so takes 5% of the time.
const LONGEST_SPELL: Duration = Duration::from_secs(3);

/// How many blocked requests are repeated together, so that they leave most of a batch to the others.
const MAX_REPEATS: usize = MAX_REQUESTS / 4;

/// The least pause before a blocked request is repeated. It is about two slow commits.
const REPEAT_AFTER: Duration = Duration::from_millis(20);

/// The pause doubles up to this, since the repeats of many clients would keep a busy row busy.
const LONGEST_PAUSE: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Backlog {
    renewals: VecDeque<Job>,
    writes: VecDeque<Job>,
    reads: VecDeque<Job>,
    was_reading: bool,
    /// Since when each key has been found locked, and until when it counts as stuck.
    stuck: BTreeMap<Key, Range<Instant>>,
    /// The jobs that found their row locked, by when to repeat them. `bounces` breaks ties.
    blocked: BTreeMap<(Instant, u64), Job>,
    bounces: u64,
    /// No job is repeated before this.
    rests_until: Option<Instant>,
}

impl Backlog {
    pub(super) fn push(&mut self, job: Job) {
        let queue = match job.kind {
            Kind::Renewal { .. } => &mut self.renewals,
            Kind::Write | Kind::CheckIn | Kind::Fence => &mut self.writes,
            Kind::Read => &mut self.reads,
        };
        queue.push_back(job);
    }

    pub(super) fn has_work(&mut self, now: Instant) -> bool {
        if self.next_repeat().is_some_and(|at| at <= now) {
            self.rests_until = Some(now + REPEAT_AFTER);
            for _ in 0..MAX_REPEATS {
                let first = self.blocked.first_entry().filter(|first| first.key().0 <= now);
                let Some(job) = first.map(|first| first.remove()) else { break };
                self.push(job);
            }
        }
        !(self.renewals.is_empty() && self.writes.is_empty() && self.reads.is_empty())
    }

    /// When there will be work, even if no job comes.
    pub(super) fn next_repeat(&self) -> Option<Instant> {
        self.blocked.first_key_value().and_then(|((due, _), _)| Some(*due).max(self.rests_until))
    }

    /// Whether a renewal waits that cannot afford a silence of this length.
    pub(super) fn is_pressed(&self, silence: Duration) -> bool {
        self.renewals
            .iter()
            .any(|job| matches!(job.kind, Kind::Renewal { ttl, .. } if ttl / 6 <= silence))
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Job> {
        let queues = [&mut self.renewals, &mut self.writes, &mut self.reads];
        let blocked = std::mem::take(&mut self.blocked).into_values();
        blocked.chain(queues.into_iter().flat_map(|queue| queue.drain(..)))
    }

    /// The next statement's jobs, with their requests.
    pub(super) fn take_batch(
        &mut self,
        round_trip: Duration,
        now: Instant,
    ) -> (Vec<Job>, Requests) {
        let has_writes = !(self.renewals.is_empty() && self.writes.is_empty());
        let must_write = self.was_reading && has_writes;
        self.was_reading = !(self.reads.is_empty() || must_write);
        let mut batch = Batch::default();
        if self.was_reading {
            batch.fill(&mut self.reads, MAX_REQUESTS, now);
        } else {
            // A server that is behind would otherwise spend all its time on leases that end before its answer.
            let is_behind = self.renewals.len() > MAX_REQUESTS;
            let answered = if is_behind { now + round_trip * 3 } else { now };
            batch.fill(
                &mut self.renewals,
                MAX_REQUESTS - self.writes.len().min(WRITES_SHARE),
                answered,
            );
            batch.fill(&mut self.writes, MAX_REQUESTS, now);
        }
        self.stuck.retain(|_, spell| now < spell.end + LONGEST_SPELL);
        let is_stuck = |job: &Job| self.stuck.get(&job.key).is_some_and(|spell| now < spell.end);
        let rank = |job: &Job| (job.kind == Kind::Fence, is_stuck(job));
        // Rows are locked in the order of their keys.
        batch.jobs.sort_by(|a, b| (rank(a), &a.key).cmp(&(rank(b), &b.key)));
        let requests = Requests::of(&batch.jobs, is_stuck);
        (batch.jobs, requests)
    }

    /// Gives each job its answer, or keeps it to be repeated. The statement `took` this long, and a
    /// job may be blocked for `patience`.
    pub(super) fn settle(
        &mut self,
        answered: impl Iterator<Item = (Job, String)>,
        (took, patience): (Duration, Duration),
        now: Instant,
    ) {
        for (mut job, answer) in answered {
            if answer != LOCKED {
                // A check-in may only have read, which says nothing of the row.
                if !matches!(job.kind, Kind::Read | Kind::CheckIn) {
                    self.stuck.remove(&job.key);
                }
                job.answer(answer);
                continue;
            }
            env::reached!("a request finds its row locked");
            job.bounce();
            let spell = self.stuck.entry(job.key.clone()).or_insert(now..now);
            if spell.end <= now {
                spell.end = now + LONGEST_SPELL.min((now - spell.start) * 2);
            }
            // The pause is at least as long as the statement took, so stuck keys use at most half of the lane's time.
            let least = REPEAT_AFTER.max(took);
            if job.blocked_since.is_some() {
                self.rests_until = Some(now + least);
            }
            let since = *job.blocked_since.get_or_insert(now - took);
            let left = job.until().unwrap_or(since + patience) - now;
            let pause = (now - spell.start).min(LONGEST_PAUSE).min(left / 2).max(least);
            if pause < left {
                self.bounces += 1;
                self.blocked.insert((now + pause, self.bounces), job);
            } else {
                job.fail(blocked());
            }
        }
    }
}

pub(super) fn blocked() -> LockError {
    LockError::unavailable(
        "another transaction keeps its row in PostgreSQL locked; `lockctl blockers` names it",
    )
}

#[derive(Default)]
struct Batch {
    jobs: Vec<Job>,
    bytes: usize,
}

impl Batch {
    /// Takes jobs until it has `limit`. A renewal that is of no use when `answered` fails instead.
    fn fill(&mut self, queue: &mut VecDeque<Job>, limit: usize, answered: Instant) {
        // As for their number, renewals leave a part of the bytes.
        while self.jobs.len() < limit
            && self.bytes < MAX_BYTES * limit / MAX_REQUESTS
            && let Some(mut job) = queue.pop_front()
        {
            if job.until().is_some_and(|until| until <= answered) {
                job.fail(LockError::unavailable(
                    "PostgreSQL cannot renew this many leases in time",
                ));
            } else if job.depart() {
                let tokens: usize = job.holdings.iter().map(|(_, token)| token.text.len()).sum();
                self.bytes += job.request.len() + tokens;
                self.jobs.push(job);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::Receiver;

    use super::super::job::UnsentRenewals;
    use super::*;
    use crate::types::error::Result;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn add(backlog: &mut Backlog, kind: Kind, key: usize) -> Receiver<Result<String>> {
        let (job, answer) = Job::new(kind, &key.to_string().into(), "request".into());
        backlog.push(job);
        answer
    }

    fn renewal(until: Instant) -> Kind {
        Kind::Renewal { ttl: ms(6000), until: Some(until) }
    }

    /// Sends what is due, finds every row locked, and gives how many were sent and how many were patient.
    fn bounce(backlog: &mut Backlog, now: Instant) -> (usize, usize) {
        backlog.has_work(now);
        let (jobs, requests) = backlog.take_batch(ms(1), now);
        let sent = jobs.len();
        backlog.settle(jobs.into_iter().map(|job| (job, LOCKED.into())), (ms(1), PATIENCE), now);
        (sent, requests.patient)
    }

    #[test]
    fn a_server_that_is_behind_gets_only_renewals_that_can_still_count_and_some_writes() {
        let (mut backlog, now) = (Backlog::default(), Instant::now());
        let mut late: Vec<_> =
            (0..600).map(|key| add(&mut backlog, renewal(now + ms(150)), key)).collect();
        let _timely: Vec<_> =
            (0..600).map(|key| add(&mut backlog, renewal(now + ms(900)), key)).collect();
        let _writes: Vec<_> = (0..600).map(|key| add(&mut backlog, Kind::Write, key)).collect();
        let (jobs, _) = backlog.take_batch(ms(100), now);
        let count = |kind| jobs.iter().filter(|job| job.kind == kind).count();
        assert_eq!((count(renewal(now + ms(900))), count(Kind::Write), jobs.len()), (448, 64, 512));
        assert!(late.iter_mut().all(|answer| matches!(answer.try_recv(), Ok(Err(_)))));
    }

    #[test]
    fn a_locked_row_is_waited_for_again_at_once_and_then_ever_more_rarely() {
        let (mut backlog, start) = (Backlog::default(), Instant::now());
        let _answer = add(&mut backlog, Kind::Write, 0);
        let times = (0..500).map(|step| step * 20);
        let waits: Vec<_> =
            times.filter(|at| bounce(&mut backlog, start + ms(*at)) == (1, 1)).collect();
        assert_eq!(waits, [0, 20, 80, 320, 1220, 3920, 6920, 9920]);
    }

    #[test]
    fn blocked_requests_are_repeated_a_few_at_a_time_until_their_time_is_up() {
        let (mut backlog, now) = (Backlog::default(), Instant::now());
        let mut answers: Vec<_> = (0..200).map(|key| add(&mut backlog, Kind::Write, key)).collect();
        let sent = [0, 19, 20, 39, 40].map(|at| bounce(&mut backlog, now + ms(at)).0);
        assert_eq!(sent, [200, 0, 128, 0, 128]);
        assert!(answers.iter_mut().all(|answer| answer.try_recv().is_err()));
        (0..2).for_each(|step| _ = bounce(&mut backlog, now + PATIENCE + ms(300 * step)));
        assert!(answers.iter_mut().all(|answer| matches!(answer.try_recv(), Ok(Err(_)))));
    }

    #[test]
    fn repeats_slow_down_and_keep_no_new_request_waiting() {
        let (mut backlog, start) = (Backlog::default(), Instant::now());
        let _old = add(&mut backlog, Kind::Write, 0);
        let sends: Vec<_> =
            (0..1000).filter(|at| bounce(&mut backlog, start + ms(*at)).0 > 0).collect();
        assert_eq!(sends, [0, 20, 40, 80, 160, 320, 620, 920]);
        let _new = add(&mut backlog, Kind::Write, 1);
        assert_eq!([1000, 1020].map(|at| bounce(&mut backlog, start + ms(at)).0), [1, 1]);
    }

    #[test]
    fn a_renewal_is_unsent_whenever_it_waits_here() {
        let (mut backlog, now, unsent) =
            (Backlog::default(), Instant::now(), UnsentRenewals::default());
        let (mut job, answer) = Job::new(renewal(now + PATIENCE), &"k".into(), "renew".into());
        let receipt = job.receipt.clone();
        job.unsent = Some(unsent.add(7));
        backlog.push(job);
        assert!(unsent.contains(7));
        let (jobs, _) = backlog.take_batch(ms(1), now);
        assert!(!unsent.contains(7));
        backlog.settle(jobs.into_iter().map(|job| (job, LOCKED.into())), (ms(1), PATIENCE), now);
        assert!(unsent.contains(7));
        drop(answer);
        assert_eq!(bounce(&mut backlog, now + ms(20)), (0, 0));
        assert!(!unsent.contains(7) && !receipt.may_still_arrive());
    }
}
