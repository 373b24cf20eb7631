//! The task that sends one runtime's requests.
//!
//! A lane has one statement in flight, which carries all that queued up meanwhile. After any failure
//! it drops its connection. The background thread's lane dials again when there is work. It also
//! listens for wake-ups, and clears away what dead holders have left.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc::{UnboundedReceiver, WeakUnboundedSender};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, blocked};
use super::connection::Connection;
use super::job::{Job, Kind};
use super::link::Link;
use super::server::Server;
use super::wire::LOCKED;
use crate::backend::timing::{RoundTrip, SILENCE};
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::time::{earliest, timeout_at};

/// A log-in costs the server about as much as this many requests, so fewer do not earn a second connection.
const WORTH_A_CONNECTION: usize = 100;

/// Expired rows block nobody, so a sweep only has to keep the tables from growing.
const SWEEP_EVERY: Duration = Duration::from_secs(5);

/// How long sweeps go on after a write. Then the client is silent, and a serverless database can sleep.
const SWEEP_FOR: Duration = Duration::from_secs(15);

pub(super) struct Lane {
    server: Arc<Server>,
    inbox: UnboundedReceiver<Job>,
    backlog: Backlog,
    link: Link,
    round_trip: RoundTrip,
}

impl Lane {
    pub(super) fn new(server: Arc<Server>, inbox: UnboundedReceiver<Job>) -> Self {
        let (backlog, link) = (Backlog::default(), Link::new(server.clone()));
        Self { server, inbox, backlog, link, round_trip: RoundTrip::default() }
    }

    /// While it has no connection, it passes its jobs to the `background` lane.
    pub(super) async fn serve_callers(mut self, background: WeakUnboundedSender<Job>) {
        let (server, mut passed) = (self.server.clone(), 0);
        loop {
            let unlinked = server.unlinked.notified();
            let has_work = self.collect();
            let retires_at = self.link.connection.as_ref().map(Connection::retires_at);
            // By the clock, since the timer of a runtime that has been idle has yet to fire.
            if retires_at.is_some_and(|at| at <= Instant::now() || !server.is_linked()) {
                self.link.hang_up();
            } else if !has_work {
                if !self.idle(retires_at, unlinked).await {
                    return self.link.hang_up();
                }
            } else if retires_at.is_some() {
                self.send_batch().await;
            } else if let Some(background) = background.upgrade() {
                passed += self.backlog.drain().map(|job| drop(background.send(job))).count();
                if passed >= WORTH_A_CONNECTION && server.is_linked() {
                    passed = 0;
                    self.link.dial_spare();
                }
            } else {
                return;
            }
        }
    }

    pub(super) async fn serve_in_background(mut self) {
        let server = self.server.clone();
        let (mut sweep_due, mut sweeps_end) = (None, Instant::now());
        loop {
            let has_work = self.collect();
            if self.link.connection.is_none() {
                server.set_linked(false);
            }
            if has_work {
                if self.connect().await {
                    self.send_batch().await;
                }
            } else {
                let wrote = async {
                    match sweep_due {
                        None => server.wrote.notified().await,
                        Some(_) => std::future::pending().await,
                    }
                    // So that it is still there to be seen below.
                    server.wrote.notify_one();
                };
                if !self.idle(earliest(sweep_due, self.link.successor_due()), wrote).await {
                    return self.link.hang_up();
                }
            }
            let now = Instant::now();
            if self.link.successor_due().is_some_and(|due| due <= now) {
                self.link.dial_spare();
            }
            if sweep_due.is_none_or(|due| due <= now) {
                if server.wrote.notified().now_or_never().is_some() {
                    sweeps_end = now + SWEEP_FOR;
                }
                sweep_due = None;
                if now < sweeps_end {
                    let (pause, has_more) = self.sweep().await;
                    let due = Instant::now() + env::jitter(pause);
                    sweeps_end = if has_more { due + SWEEP_EVERY } else { sweeps_end };
                    sweep_due = Some(due);
                }
            }
        }
    }

    /// Takes in the jobs and connections that have arrived. True if there is anything to send.
    fn collect(&mut self) -> bool {
        while let Ok(job) = self.inbox.try_recv() {
            self.backlog.push(job);
        }
        self.link.collect();
        self.backlog.has_work(Instant::now())
    }

    /// Waits for anything to happen. False once the client has been dropped.
    async fn idle(&mut self, deadline: Option<Instant>, event: impl Future<Output = ()>) -> bool {
        tokio::select! {
            biased;
            () = self.link.idle() => {}
            job = self.inbox.recv() => match job {
                Some(job) => self.backlog.push(job),
                None => return false,
            },
            _ = timeout_at(earliest(deadline, self.backlog.next_repeat()), event) => {}
        }
        true
    }

    /// Fails all that has queued up if it cannot.
    async fn connect(&mut self) -> bool {
        let (began, had_connection) = (Instant::now(), self.link.connection.is_some());
        let outcome = self.link.connect().await;
        if !had_connection {
            // A log-in takes several round trips, so the estimate starts on the patient side.
            self.round_trip = RoundTrip::default();
            self.round_trip.record(began.elapsed());
        }
        self.collect();
        self.server.set_outage(outcome.as_ref().err());
        if let Err(error) = &outcome {
            self.backlog.drain().for_each(|job| job.fail(error.clone()));
        }
        outcome.is_ok()
    }

    async fn send_batch(&mut self) {
        let (jobs, requests) = self.backlog.take_batch(self.round_trip.get(), Instant::now());
        let Some(mut connection) = self.link.connection.take_if(|_| !jobs.is_empty()) else {
            return;
        };
        if jobs[0].kind != Kind::Read {
            self.server.wrote.notify_one();
        }
        let (count, began) = (jobs.len(), Instant::now());
        let mut statement = Box::pin(async move {
            let answers = connection.run(requests).await.map_err(LockError::in_doubt)?;
            if answers.len() == count { Ok((connection, answers)) } else { Err(odd_answer()) }
        });
        let failures = self.link.failures.saturating_add(1);
        self.link.failures = match self.unless_silent(&mut statement).await {
            Ok(Ok((connection, answers))) => {
                self.link.put_back(connection);
                if let Some(at) = answers.iter().position(|answer| answer == LOCKED) {
                    self.server.set_blocked(&jobs[at].key);
                }
                let times = (began.elapsed(), self.server.io_timeout);
                self.backlog.settle(jobs.into_iter().zip(answers), times, Instant::now());
                0
            }
            Ok(Err(error)) => {
                jobs.into_iter().for_each(|job| job.fail(error.clone()));
                failures
            }
            Err(silence) => {
                let until = jobs.iter().filter_map(Job::until).max();
                let renewals = Overdue::new(jobs, silence.in_doubt());
                if env::is_background() {
                    self.link.finish(until, statement.map(|outcome| renewals.settle(outcome)));
                }
                failures
            }
        };
    }

    /// Waits for one I/O timeout, or less if a renewal behind the statement cannot afford that.
    async fn unless_silent<T>(&mut self, statement: impl Future<Output = T>) -> Result<T> {
        let (began, limit) = (Instant::now(), self.server.io_timeout);
        let pressed = async {
            sleep(self.round_trip.silence(SILENCE)).await;
            while !(self.collect() && self.backlog.is_pressed(began.elapsed())) {
                sleep(SILENCE / 4).await;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = statement => Ok(outcome),
            () = sleep(limit) => Err(format!("no answer within {limit:?}")),
            () = pressed => Err("no answer in time for a renewal".into()),
        };
        self.round_trip.record(began.elapsed());
        outcome.map_err(|cause| LockError::unavailable(cause).privately(self.server.name()))
    }

    /// Gives the pause until the next, and whether there is more to clear away. A sweep scans the
    /// locks, so the more there are, the rarer it is. It is not worth a dial.
    async fn sweep(&mut self) -> (Duration, bool) {
        let Some(mut connection) = self.link.connection.take() else { return (SWEEP_EVERY, false) };
        let began = Instant::now();
        let mut sweep = Box::pin(async move { Ok((connection.sweep().await?, connection)) });
        match self.unless_silent(&mut sweep).await {
            Ok(Ok((has_more, connection))) => {
                self.link.put_back(connection);
                let took = began.elapsed();
                return (if has_more { took * 4 } else { SWEEP_EVERY.max(took * 100) }, has_more);
            }
            Ok(Err(_)) => {}
            Err(_) => self.link.finish(None, sweep.map(|swept: Result<_>| Ok(swept?.1))),
        }
        (SWEEP_EVERY, false)
    }
}

pub(super) fn odd_answer() -> LockError {
    LockError::unavailable("PostgreSQL gave an answer of an unexpected shape").in_doubt()
}

/// The renewals of an overdue statement that may wait for it, each in its position. Dropping this fails them.
struct Overdue {
    jobs: Vec<Option<Job>>,
    error: LockError,
}

impl Overdue {
    /// Fails the other jobs.
    fn new(jobs: Vec<Job>, error: LockError) -> Self {
        let keep = |job: Job| {
            if job.until().is_some() {
                return Some(job);
            }
            job.fail(error.clone());
            None
        };
        Self { jobs: jobs.into_iter().map(keep).collect(), error }
    }

    fn settle(mut self, outcome: Result<(Connection, Vec<String>)>) -> Result<Connection> {
        let (connection, answers) = outcome.inspect_err(|error| self.error = error.clone())?;
        env::reached!("an overdue statement renews a lease" if self.jobs.iter().any(Option::is_some));
        for (job, answer) in self.jobs.drain(..).zip(answers) {
            match job {
                Some(job) if answer == LOCKED => job.fail(blocked()),
                Some(job) => job.answer(answer),
                None => {}
            }
        }
        Ok(connection)
    }
}

impl Drop for Overdue {
    fn drop(&mut self) {
        self.jobs.drain(..).flatten().for_each(|job| job.fail(self.error.clone()));
    }
}
