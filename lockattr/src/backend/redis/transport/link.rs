//! One task with a connection to one server.
//!
//! The task sends whatever has queued up as one batch. A lone request leaves at once, and
//! concurrent ones share a write. A link never reconnects: once it fails, its node opens another.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{PushInfo, PushKind, Value};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::batch::Job;
use super::dial::{self, Connection};
use super::failure::Detour;
use super::feed::feed;
use super::mailbox::Mailbox;
use super::node::Server;
use super::session::Session;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::locked;

/// Dropping it retires the connection, which still finishes what it was given.
pub(super) struct Link(Arc<Status>);

pub(super) struct Status {
    pub(super) mailbox: Mailbox,
    pulse: Mutex<Pulse>,
    /// Nothing unsubscribes, but no connection lasts long.
    pub(super) channels: Mutex<HashSet<String>>,
    pub(super) closed: Notify,
}

struct Pulse {
    /// Since when a reply is owed and none has come.
    silent_since: Option<Instant>,
    /// `None` until it has connected.
    round_trip: Option<Duration>,
}

impl Link {
    pub(super) fn open(
        runtime: &Handle,
        server: Arc<Server>,
        waits: bool,
        dial_at: Instant,
    ) -> Self {
        let status = Arc::new(Status {
            mailbox: Mailbox::default(),
            pulse: Mutex::new(Pulse { silent_since: Some(dial_at), round_trip: None }),
            channels: Mutex::default(),
            closed: Notify::new(),
        });
        env::spawn(runtime, Box::pin(run(server, Running(status.clone()), waits, dial_at)));
        Self(status)
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.mailbox.is_open()
    }

    pub(super) fn has_connected(&self) -> bool {
        self.is_open() && locked(&self.0.pulse).round_trip.is_some()
    }

    /// A slow link is not a stalled one, so its own round trips count too.
    pub(super) fn is_stalled(&self, patience: Duration) -> bool {
        let pulse = locked(&self.0.pulse);
        let patience =
            pulse.round_trip.map_or(patience * 4, |round_trip| patience.max(round_trip * 3));
        pulse.silent_since.is_some_and(|since| since.elapsed() > patience)
    }

    pub(super) fn push(&self, job: Job) {
        if let Some(job) = self.0.mailbox.push(job) {
            job.detour(Detour::Reconnect(LockError::unavailable("the connection closed")));
        }
    }

    /// Closes the connection without waiting for its replies.
    pub(super) fn abort(self) {
        self.0.closed.notify_one();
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
    }
}

impl Status {
    pub(super) fn set_silent_since(&self, since: Option<Instant>) {
        locked(&self.pulse).silent_since = since;
    }

    /// One slow reply says little of the next.
    pub(super) fn took(&self, took: Duration) {
        let round_trip = &mut locked(&self.pulse).round_trip;
        *round_trip = Some(round_trip.map_or(took, |old| (old * 7 + took) / 8));
    }
}

async fn run(server: Arc<Server>, running: Running, waits: bool, dial_at: Instant) {
    let status = &running.0;
    if dial_at > Instant::now() {
        sleep_until(dial_at).await;
    }
    let mut next = tokio::select! {
        biased;
        connection = dial(&server, status) => connection,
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

/// One connection's life.
async fn serve(
    server: &Arc<Server>,
    status: &Arc<Status>,
    connection: Connection,
    unsent: &mut Vec<Job>,
    waits: bool,
) -> Result<Connection> {
    let Connection { redis, driver, dialect, credentials } = connection;
    let mut session = Session::new(server.clone(), status.clone(), dialect);
    let driving = async {
        driver.await;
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
        (server.context.listener)(None);
    }
    successor
}

fn unanswered(server: &Server, cause: &str) -> LockError {
    LockError::unavailable(format!("cannot connect to {}: {cause}", server.name))
}

pub(super) async fn dial(server: &Server, status: &Arc<Status>) -> Result<Connection> {
    let (context, status, limit) =
        (server.context.clone(), status.clone(), server.context.connect_timeout);
    let pushes = move |push: PushInfo| {
        let text = |at| match push.data.get(at) {
            Some(Value::BulkString(bytes)) => std::str::from_utf8(bytes).unwrap_or_default(),
            _ => "",
        };
        match push.kind {
            PushKind::Message | PushKind::SMessage => (context.listener)(Some((text(0), text(1)))),
            // The channel's slot has moved away.
            PushKind::SUnsubscribe => drop(locked(&status.channels).remove(text(0))),
            _ => {}
        }
        Ok::<(), ()>(())
    };
    let dialled = timeout(limit, Box::pin(dial::connect(server, pushes))).await;
    dialled.unwrap_or_else(|_| Err(unanswered(server, &format!("no answer within {limit:?}"))))
}
