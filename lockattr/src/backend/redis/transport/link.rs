//! One task with a connection to one server.
//!
//! The task sends whatever has queued up as one batch. A lone request leaves at once, and
//! concurrent ones share a write. A link never reconnects: once it fails, its node opens another.
//!
//! Silence does not tell a dead connection from a slow one. So a link that has been given a renewal
//! is not closed at a timeout, but becomes *overdue*: its other requests fail, new ones go to
//! another link, and it waits on for as long as the lease lasts. A reply puts it back in use.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::batch::Job;
use super::context::News;
use super::dial::{Connection, dial};
use super::failure::{CANNOT_CONNECT, Detour};
use super::feed::feed;
use super::server::Server;
use super::session::Session;
use super::status::Status;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::locked;

/// Dropping it retires the connection, which still finishes what it was given.
pub(super) struct Link(Arc<Status>);

impl Link {
    pub(super) fn open(
        runtime: &Handle,
        server: Arc<Server>,
        waits: bool,
        dial_at: Instant,
    ) -> Self {
        let status = Arc::new(Status::new(dial_at));
        let task = Box::pin(run(server, Running(status.clone()), waits, dial_at));
        env::spawn(runtime, env::repolled(task));
        Self(status)
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.mailbox.is_open()
    }

    pub(super) fn has_connected(&self) -> bool {
        self.is_open() && !self.is_overdue() && locked(&self.0.pulse).round_trip.is_known()
    }

    pub(super) fn is_overdue(&self) -> bool {
        locked(&self.0.pulse).overdue.is_some()
    }

    /// A slow link is not a stalled one, so its own round trips count too.
    pub(super) fn is_stalled(&self, patience: Duration) -> bool {
        let pulse = locked(&self.0.pulse);
        // To connect takes about four round trips.
        let patience = if pulse.round_trip.is_known() {
            pulse.round_trip.silence(patience)
        } else {
            patience * 4
        };
        pulse.silent_since.is_some_and(|since| since.elapsed() > patience)
    }

    pub(super) fn push(&self, job: Job) {
        if job.request.until.is_some() {
            let needed_until = &mut locked(&self.0.pulse).needed_until;
            *needed_until = job.request.until.max(*needed_until);
        }
        if let Some(job) = self.0.mailbox.push(job) {
            job.detour(Detour::Reconnect(LockError::unavailable("the connection closed")));
        }
    }

    /// Closes the connection without waiting for its replies, unless a renewal may need them.
    pub(super) fn abort(self) {
        if !locked(&self.0.pulse).is_needed() {
            self.0.closed.notify_one();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.mailbox.close();
    }
}

/// Fails the jobs of a task that its runtime drops.
struct Running(Arc<Status>);

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.0.mailbox.drain());
        locked(&self.0.pulse).overdue = None;
    }
}

async fn run(server: Arc<Server>, running: Running, waits: bool, dial_at: Instant) {
    let status = &running.0;
    if dial_at > Instant::now() {
        sleep_until(dial_at).await;
    }
    let limit = server.context.connect_timeout;
    let late = || unanswered(&server, &format!("no answer within {limit:?}"));
    let time_out = || {
        *locked(&server.outage) = Some(late());
        status.mailbox.shed(Job::has_time).into_iter().for_each(|job| job.fail(late()));
    };
    let mut next = tokio::select! {
        biased;
        dialled = status.patiently(&server, limit, dial(&server, status), time_out) => dialled.unwrap_or_else(|| Err(late())),
        () = status.closed.notified() => Err(unanswered(&server, "no answer yet")),
    };
    *locked(&server.outage) = next.as_ref().err().cloned();
    let (was_connected, mut unsent) = (next.is_ok(), Vec::new());
    if was_connected {
        status.took(dial_at.elapsed() / 2);
    }
    let error = loop {
        match next {
            Ok(connection) => next = serve(&server, status, connection, &mut unsent, waits).await,
            Err(error) => break error,
        }
    };
    for job in unsent.into_iter().chain(status.mailbox.drain()) {
        if was_connected {
            job.detour(Detour::Reconnect(error.clone()))
        } else {
            job.fail(error.clone())
        }
    }
}

/// Runs one connection until it fails or is replaced.
async fn serve(
    server: &Arc<Server>,
    status: &Arc<Status>,
    connection: Connection,
    unsent: &mut Vec<Job>,
    waits: bool,
) -> Result<Connection> {
    let Connection { redis, driver, dialect, credentials, answers_info } = connection;
    let mut session = Session::new(server.clone(), status.clone(), dialect, answers_info);
    let driving = async {
        driver.await;
        (server.context.listener)(News::Disrupted);
        // `feed` has jobs to answer.
        status.closed.notify_one();
        std::future::pending().await
    };
    let successor = tokio::select! {
        biased;
        successor = feed(server, status, redis, &mut session, unsent, waits) => successor,
        never = driving => never,
    };
    if let (Err(_), Some(provider), Some(credentials)) =
        (&successor, &server.context.provider, &credentials)
    {
        provider.forget(credentials);
    }
    if !std::mem::take(&mut *locked(&status.channels)).is_empty() {
        (server.context.listener)(News::Unsubscribed);
    }
    successor
}

fn unanswered(server: &Server, cause: &str) -> LockError {
    LockError::unavailable(format!("{CANNOT_CONNECT}: {cause}")).privately(&server.name)
}
