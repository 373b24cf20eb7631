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
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::batch::{Batch, Job, Session};
use super::dial;
use super::failure::Detour;
use super::node::Server;
use super::plan::Acks;
use super::relay::relayed;
use crate::types::error::LockError;
use crate::types::util::locked;

/// Bounds the time for which one script blocks Redis.
const MAX_BATCH: usize = 256;
/// Enough to keep both ends busy. Beyond it, requests wait and so form larger batches.
const MAX_IN_FLIGHT: usize = 4;
/// Nothing ever unsubscribes. A link with this many channels makes way for a new one.
const MAX_CHANNELS: usize = 4096;

pub(super) struct Link {
    jobs: mpsc::UnboundedSender<Job>,
    status: Arc<Status>,
}

pub(super) struct Status {
    /// Since when a reply is owed, and a factor for the round trips that it takes.
    owed: Mutex<Option<(Instant, u32)>>,
    pub(super) channels: Mutex<HashSet<String>>,
    closed: Notify,
}

impl Link {
    pub(super) fn open(runtime: &Handle, server: Arc<Server>, waits: bool) -> Self {
        let (jobs, queue) = mpsc::unbounded_channel();
        let status = Arc::new(Status {
            owed: Mutex::new(Some((Instant::now(), 4))),
            channels: Mutex::default(),
            closed: Notify::new(),
        });
        runtime.spawn(Box::pin(relayed(run(server, status.clone(), queue, waits))));
        Self { jobs, status }
    }

    pub(super) fn is_usable(&self, patience: Option<Duration>) -> bool {
        let is_stalled = |patience| {
            locked(&self.status.owed)
                .is_some_and(|(since, trips)| since.elapsed() > patience * trips)
        };
        !self.jobs.is_closed() && !patience.is_some_and(is_stalled)
    }

    pub(super) fn is_listening(&self, channel: &str) -> bool {
        !self.jobs.is_closed() && locked(&self.status.channels).contains(channel)
    }

    pub(super) fn push(&self, job: Job) {
        if let Err(refused) = self.jobs.send(job) {
            refused.0.detour(Detour::Reconnect(LockError::unavailable("the connection closed")));
        }
    }
}

async fn run(
    server: Arc<Server>,
    status: Arc<Status>,
    mut queue: mpsc::UnboundedReceiver<Job>,
    waits: bool,
) {
    let limit = server.context.connect_timeout;
    let connection = timeout(limit, dial::connect(&server, pushes(&server, &status)))
        .await
        .unwrap_or_else(|_| {
            Err(LockError::unavailable(format!(
                "cannot connect to {}: no answer within {limit:?}",
                server.name
            )))
        });
    let was_connected = connection.is_ok();
    let mut unsent = Vec::new();
    let error = match connection {
        Ok((connection, driver)) => {
            let driving = async {
                driver.await;
                // `feed` hears of the end, and has jobs to answer.
                std::future::pending().await
            };
            tokio::select! {
                biased;
                error = feed(&server, &status, connection, &mut queue, &mut unsent, waits) => error,
                never = driving => never,
            }
        }
        Err(error) => error,
    };
    queue.close();
    while queue.recv_many(&mut unsent, usize::MAX).await > 0 {}
    for job in unsent {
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
    queue: &mut mpsc::UnboundedReceiver<Job>,
    unsent: &mut Vec<Job>,
    waits: bool,
) -> LockError {
    let io_timeout = server.context.io_timeout;
    let silence =
        || LockError::unavailable(format!("{} did not answer within {io_timeout:?}", server.name));
    // Each `WAIT` can take half the timeout, so two in flight could pass for a dead connection.
    let window = if waits { 1 } else { MAX_IN_FLIGHT };
    if timeout(io_timeout, dial::warn_of_eviction(server, connection.clone())).await.is_err() {
        return silence();
    }
    let mut session = Session::new(server.clone(), status.clone());
    let mut replicas = Replicas::default();
    let mut batches: VecDeque<Batch> = VecDeque::new();
    let mut replies = FuturesOrdered::new();
    let mut closed = pin!(status.closed.notified());
    // Left running between batches: setting a timer for each would cost more than its rare firing.
    let mut alarm = pin!(sleep(io_timeout));
    let mut is_open = true;

    let error = loop {
        if !unsent.is_empty() && batches.len() < window {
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
                queue.close();
            }
        }
        let oldest = batches.front().map(|batch| batch.sent);
        *locked(&status.owed) = oldest.map(|sent| (sent, 1));
        if oldest.is_none() && !is_open {
            break LockError::unavailable("the connection was retired");
        }
        tokio::select! {
            biased;
            Some(reply) = replies.next() => match reply {
                Ok(values) => {
                    if let Some(batch) = batches.pop_front() && session.unpack(batch, values, unsent, || queue.close()) {
                        replicas = Replicas::default();
                    }
                }
                Err(error) => break LockError::unavailable(format!("the connection to {} failed: {error}", server.name)),
            },
            () = &mut closed => break LockError::unavailable(format!("{} closed the connection", server.name)),
            () = &mut alarm, if oldest.is_some() => match oldest.map(|sent| sent + io_timeout) {
                Some(deadline) if deadline > Instant::now() => alarm.as_mut().reset(deadline),
                _ => break silence(),
            },
            count = queue.recv_many(unsent, MAX_BATCH), if is_open && batches.len() < window => is_open = count > 0,
        }
    };
    // Before anyone hears of the failure and tries again.
    queue.close();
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
