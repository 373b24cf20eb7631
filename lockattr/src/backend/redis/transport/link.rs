//! One connection, and the task that feeds it.
//!
//! The task sends whatever has queued up as one batch. A lone request leaves at once, and
//! concurrent ones share a write. A link never reconnects: once it fails, its node opens another.

use std::collections::{HashSet, VecDeque};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{FuturesOrdered, StreamExt};
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{PushInfo, PushKind, Value};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::batch::{Batch, Job, Session};
use super::dial;
use super::failure::Detour;
use super::mailbox::Mailbox;
use super::node::Server;
use super::plan::Acks;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::locked;

/// Enough to keep both ends busy. Beyond it, requests wait and so form larger batches.
const MAX_IN_FLIGHT: usize = 4;
/// Nothing ever unsubscribes. A link with this many channels makes way for a new one.
const MAX_CHANNELS: usize = 32_768;

/// Dropping it retires the connection, which still finishes what it was given.
pub(super) struct Link(Arc<Status>);

pub(super) struct Status {
    mailbox: Mailbox,
    pulse: Mutex<Pulse>,
    pub(super) channels: Mutex<HashSet<String>>,
    closed: Notify,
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

async fn run(server: Arc<Server>, running: Running, waits: bool, dial_at: Instant) {
    let (status, limit) = (&running.0, server.context.connect_timeout);
    if dial_at > Instant::now() {
        sleep_until(dial_at).await;
    }
    let unanswered =
        |cause| LockError::unavailable(format!("cannot connect to {}: {cause}", server.name));
    let connection: Result<_> = tokio::select! {
        biased;
        connection = timeout(limit, dial::connect(&server, pushes(&server, status))) => {
            connection.unwrap_or_else(|_| Err(unanswered(format!("no answer within {limit:?}"))))
        }
        () = status.closed.notified() => Err(unanswered("no answer yet".into())),
    };
    *locked(&server.outage) = connection.as_ref().err().cloned();
    let was_connected = connection.is_ok();
    let mut unsent = Vec::new();
    let error = match connection {
        Ok((connection, driver)) => {
            locked(&status.pulse).round_trip = Some(dial_at.elapsed() / 2);
            let driving = async {
                driver.await;
                // `feed` hears of the end, and has jobs to answer.
                std::future::pending().await
            };
            tokio::select! {
                biased;
                error = feed(&server, status, connection, &mut unsent, waits) => error,
                never = driving => never,
            }
        }
        Err(error) => error,
    };
    for job in unsent.into_iter().chain(status.mailbox.drain()) {
        if was_connected {
            job.detour(Detour::Reconnect(error.clone()))
        } else {
            job.fail(error.clone())
        }
    }
}

fn pushes(server: &Server, status: &Arc<Status>) -> impl AsyncPushSender {
    let (context, status) = (server.context.clone(), status.clone());
    move |push: PushInfo| {
        let text = |at| match push.data.get(at) {
            Some(Value::BulkString(bytes)) => std::str::from_utf8(bytes).unwrap_or_default(),
            _ => "",
        };
        match push.kind {
            PushKind::Message | PushKind::SMessage => (context.listener)(text(0), text(1)),
            // The channel's slot has moved away.
            PushKind::SUnsubscribe => drop(locked(&status.channels).remove(text(0))),
            PushKind::Disconnection => status.closed.notify_one(),
            _ => {}
        }
        Ok::<(), ()>(())
    }
}

/// Runs until the connection fails, or the link is let go and has nothing left to do.
async fn feed(
    server: &Arc<Server>,
    status: &Arc<Status>,
    connection: MultiplexedConnection,
    unsent: &mut Vec<Job>,
    waits: bool,
) -> LockError {
    let io_timeout = server.context.io_timeout;
    let silence =
        || LockError::unavailable(format!("{} did not answer within {io_timeout:?}", server.name));
    // Each `WAIT` can take half the timeout, so two in flight could pass for a dead connection.
    let (window, most) = if waits { (1, 1) } else { (MAX_IN_FLIGHT, 2 * MAX_IN_FLIGHT) };
    let mut closed = pin!(status.closed.notified());
    tokio::select! {
        biased;
        () = dial::warn_of_eviction(server, connection.clone()) => {}
        () = &mut closed => return silence(),
        () = sleep(io_timeout) => return silence(),
    }
    let mut session = Session::new(server.clone(), status.clone());
    let mut replicas = Replicas::default();
    let mut batches: VecDeque<Batch> = VecDeque::new();
    let mut replies = FuturesOrdered::new();
    // Left running between batches: setting a timer for each would cost more than its rare firing.
    let mut alarm = pin!(sleep(io_timeout));
    let (mailbox, mut is_open, mut heard) = (&status.mailbox, true, Instant::now());
    let mut is_new = true;
    let mut round_trip = locked(&status.pulse).round_trip;

    let error = loop {
        if !unsent.is_empty() {
            let Ok(acks) = (if waits {
                timeout(io_timeout, replicas.needed(server, connection.clone())).await
            } else {
                Ok(0)
            }) else {
                break silence();
            };
            let (batch, pipeline) = session.pack(unsent.drain(..), acks);
            if !pipeline.is_empty() {
                let mut connection = connection.clone();
                replies.push_back(async move {
                    connection.send_packed_commands(&pipeline, 0, pipeline.len()).await
                });
                batches.push_back(batch);
            }
            if session.channels > MAX_CHANNELS {
                mailbox.close();
            }
        }
        let oldest = batches.front().map(|batch| batch.sent);
        *locked(&status.pulse) =
            Pulse { silent_since: oldest.map(|sent| sent.max(heard)), round_trip };
        if oldest.is_none() && !is_open {
            break LockError::unavailable("the connection was retired");
        }
        tokio::select! {
            biased;
            Some(reply) = replies.next() => match reply {
                Ok(values) => {
                    let Some(batch) = batches.pop_front() else { continue };
                    let was_first = std::mem::take(&mut is_new);
                    heard = Instant::now();
                    // One slow reply says little of the next.
                    round_trip = Some(round_trip.map_or(heard - batch.sent, |old| (old * 7 + (heard - batch.sent)) / 8));
                    if session.unpack(batch, values, unsent, || mailbox.close()) {
                        replicas = Replicas::default();
                    }
                    if was_first && mailbox.is_open() {
                        server.answered();
                    }
                }
                Err(error) => break LockError::unavailable(format!("the connection to {} failed: {error}", server.name)),
            },
            () = &mut closed => break LockError::unavailable(format!("{} closed the connection", server.name)),
            () = &mut alarm, if oldest.is_some() => match oldest.map(|sent| sent + io_timeout) {
                Some(deadline) if deadline > Instant::now() => alarm.as_mut().reset(deadline),
                _ => break silence(),
            },
            is_more = mailbox.take(unsent, batches.len() >= window), if is_open && batches.len() < most => is_open = is_more,
        }
    };
    // Before anyone hears of the failure and tries again.
    mailbox.close();
    for batch in batches {
        batch.fail(&error.clone().in_doubt());
    }
    error
}

/// The primary's own count of its replicas, and when it was read.
#[derive(Default)]
struct Replicas(Option<(usize, Instant)>);

impl Replicas {
    async fn needed(&mut self, server: &Server, mut connection: MultiplexedConnection) -> usize {
        if let Acks::Exactly(count) = server.context.acks {
            return count;
        }
        if self.0.is_none_or(|(_, read)| read.elapsed() > Duration::from_secs(1)) {
            // A user who may not run `INFO` has only the topology's count.
            let info =
                redis::cmd("INFO").arg("replication").query_async::<String>(&mut connection).await;
            self.0 = Some((
                info.unwrap_or_default().lines().filter(|line| is_live_replica(line)).count(),
                Instant::now(),
            ));
        }
        self.0.map_or(0, |(count, _)| count).max(locked(&server.replicas).0)
    }
}

/// Reads `slave0:ip=..,state=online,offset=..,lag=0`. A replica reports every second.
fn is_live_replica(line: &str) -> bool {
    let lag = line.split(',').find_map(|field| field.strip_prefix("lag=")?.parse::<u32>().ok());
    line.contains("state=online") && lag.is_some_and(|seconds| seconds <= 2)
}
