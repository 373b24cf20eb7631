//! One lane's connection: getting one, and replacing it in time.
//!
//! Silence does not tell a dead connection from a slow one. So a lane stops waiting for a log-in or
//! a statement that is overdue, and lets it finish in a task. If its connection turns out to work,
//! that comes back here, since a log-in over a slow link takes many round trips.
//!
//! An address can be repointed while the old server stays up, and a firewall can forget a
//! connection without a word. So no connection is used past a bounded age, if a new one can be had.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::time::{Instant, sleep, timeout_at};

use super::connection::Connection;
use super::hosts::{self, LogIn};
use super::server::Server;
use crate::backend::timing::{LONGEST_DIAL_PAUSE, back_off, dial_again};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};

/// How many overdue statements may run on. Each takes one of the server's few connections.
const MAX_STATEMENTS: usize = 3;

/// Overdue log-ins have permits of their own, so that dead ones leave room for the statement that follows a
/// slow one.
const MAX_LOG_INS: usize = 2;

/// How long an overdue statement without a renewal keeps its connection for the renewals to come. It is
/// enough for a link that is five times too slow for the default I/O timeout.
const SPARE_FOR: Duration = Duration::from_secs(5);

/// As long as the slowest renewal, and longer than a server that sleeps takes to wake.
const SLOWEST_LOG_IN: Duration = Duration::from_secs(30);

pub(super) struct Link {
    pub(super) connection: Option<Connection>,
    /// Failed dials and statements, in a row.
    pub(super) failures: u32,
    tasks: Tasks,
    arrivals: Receiver<Result<Connection>>,
    /// Why the server turned away a log-in that was overdue.
    refusal: Option<LockError>,
    next_spare_dial: Instant,
    last_used: Instant,
}

/// What the tasks beside a lane need.
#[derive(Clone)]
struct Tasks {
    server: Arc<Server>,
    statements: Arc<Semaphore>,
    log_ins: Arc<Semaphore>,
    send: Sender<Result<Connection>>,
}

impl Tasks {
    /// Drops the work if there is no permit for it.
    fn spawn(
        &self,
        permits: &Arc<Semaphore>,
        until: Instant,
        work: impl Future<Output = Result<Connection>> + Send + 'static,
    ) {
        let (Ok(permit), Ok(runtime)) = (permits.clone().try_acquire_owned(), env::runtime())
        else {
            return;
        };
        let send = self.send.clone();
        let task = async move {
            tokio::select! {
                biased;
                () = send.closed() => {}
                outcome = timeout_at(until, work) => if let Ok(outcome) = outcome {
                    drop(send.try_send(outcome));
                },
            }
            drop(permit);
        };
        env::spawn(&runtime, Box::pin(task));
    }

    fn finish_log_in(&self, log_in: LogIn) {
        self.spawn(&self.log_ins, Instant::now() + SLOWEST_LOG_IN, log_in);
    }

    async fn dial(&self) -> Result<Connection> {
        hosts::connect(&self.server, |overdue| self.finish_log_in(overdue)).await
    }
}

impl Link {
    pub(super) fn new(server: Arc<Server>) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        let ((send, arrivals), now) = (channel(MAX_STATEMENTS + MAX_LOG_INS), Instant::now());
        let (statements, log_ins) = (permits(MAX_STATEMENTS), permits(MAX_LOG_INS));
        Self {
            connection: None,
            failures: 0,
            tasks: Tasks { server, statements, log_ins, send },
            arrivals,
            refusal: None,
            next_spare_dial: now,
            last_used: now,
        }
    }

    /// Keeps the younger of two connections.
    fn adopt(&mut self, arrival: Result<Connection>) {
        match (arrival, &self.connection) {
            (Ok(new), Some(old)) if new.retires_at() <= old.retires_at() => new.close(),
            (Ok(new), _) => {
                env::reached!("a connection is replaced while it works" if self.connection.is_some());
                self.hang_up();
                (self.connection, self.refusal) = (Some(new), None);
            }
            (Err(error), _) if error.kind() == ErrorKind::Config => self.refusal = Some(error),
            (Err(_), _) => {}
        }
    }

    /// Returns a connection that was taken for a statement. Another may have arrived meanwhile.
    pub(super) fn put_back(&mut self, connection: Connection) {
        self.adopt(Ok(connection));
    }

    /// Takes in what the tasks have sent.
    pub(super) fn collect(&mut self) {
        while let Ok(arrival) = self.arrivals.try_recv() {
            self.adopt(arrival);
        }
    }

    /// Receives wake-ups, until a connection ends or arrives.
    pub(super) async fn idle(&mut self) {
        tokio::select! {
            biased;
            Some(()) = OptionFuture::from(self.connection.as_mut().map(Connection::idle)) => {
                self.connection = None;
                self.tasks.server.lines.disrupted();
            }
            Some(arrival) = self.arrivals.recv() => self.adopt(arrival),
        }
    }

    pub(super) fn hang_up(&mut self) {
        self.connection.take().into_iter().for_each(Connection::close);
    }

    /// Dials without keeping the lane waiting, unless that was done just now.
    pub(super) fn dial_spare(&mut self) {
        let (tasks, now) = (self.tasks.clone(), Instant::now());
        if let Ok(runtime) = env::runtime()
            && self.next_spare_dial <= now
        {
            self.next_spare_dial = now + dial_again(tasks.server.connection_age);
            let dial = async move { drop(tasks.send.try_send(tasks.dial().await)) };
            env::spawn(&runtime, Box::pin(dial));
        }
    }

    /// When to dial the connection's successor. One that is not in use needs none, so an idle client is silent.
    pub(super) fn successor_due(&self) -> Option<Instant> {
        let due = self.connection.as_ref()?.retires_at().max(self.next_spare_dial);
        (due <= self.last_used + self.tasks.server.connection_age).then_some(due)
    }

    /// Makes sure of a connection. One that has grown old in disuse is replaced first, but goes on if
    /// that fails, as after a change of password.
    pub(super) async fn connect(&mut self) -> Result<()> {
        let (now, is_watched) = (Instant::now(), self.successor_due().is_some());
        self.last_used = now;
        if self.connection.as_ref().is_some_and(|old| is_watched || now < old.retires_at()) {
            return Ok(());
        }
        let pause = back_off(self.failures, LONGEST_DIAL_PAUSE);
        let (old, tasks) = (self.connection.take(), self.tasks.clone());
        let mut dial = std::pin::pin!(async {
            OptionFuture::from((!pause.is_zero()).then(|| sleep(pause))).await;
            tasks.dial().await
        });
        while self.connection.is_none() {
            tokio::select! {
                biased;
                Some(arrival) = self.arrivals.recv() => self.adopt(arrival),
                outcome = &mut dial => match outcome {
                    Ok(new) => self.adopt(Ok(new)),
                    Err(_) if old.is_some() => {
                        (self.connection, self.next_spare_dial) = (old, now + dial_again(tasks.server.connection_age));
                        return Ok(());
                    }
                    Err(error) => {
                        self.failures = self.failures.saturating_add(1);
                        return Err(self.refusal.take().unwrap_or(error));
                    }
                },
            }
        }
        old.into_iter().for_each(Connection::close);
        Ok(())
    }

    /// Lets an overdue statement run on, for as long as its renewals have.
    pub(super) fn finish(
        &self,
        until: Option<Instant>,
        statement: impl Future<Output = Result<Connection>> + Send + 'static,
    ) {
        let until = until.unwrap_or_else(|| Instant::now() + SPARE_FOR);
        self.tasks.spawn(&self.tasks.statements, until, statement);
    }
}
