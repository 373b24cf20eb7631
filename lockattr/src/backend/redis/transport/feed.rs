//! Feeds one connection from a link's mailbox, until it fails or its successor is ready.
//!
//! An address can be repointed while the old server stays up, and a firewall can forget a
//! connection without a word. So each connection has a bounded age. Its successor is dialled beside
//! it, and takes over once every reply is in. If that dial fails, as after a change of password,
//! the old connection goes on.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::Fuse;
use futures_util::stream::{FuturesOrdered, StreamExt};
use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::batch::{Batch, Job};
use super::context::News;
use super::dial::{Connection, dial};
use super::failure::Detour;
use super::server::Server;
use super::session::Session;
use super::status::Status;
use crate::backend::timing::dial_again;
use crate::env;
use crate::types::error::{LockError, Result};

/// Enough to keep both ends busy. Beyond it, requests wait and so form larger batches.
const MAX_IN_FLIGHT: usize = 4;

/// Gives the successor. The jobs in `unsent` have not left.
pub(super) async fn feed(
    server: &Arc<Server>,
    status: &Arc<Status>,
    redis: MultiplexedConnection,
    session: &mut Session,
    unsent: &mut Vec<Job>,
    waits: bool,
) -> Result<Connection> {
    let (io_timeout, mailbox) = (server.context.io_timeout, &status.mailbox);
    let failure =
        |what: &str| LockError::unavailable(format!("the server {what}")).privately(&server.name);
    let silence = || failure(&format!("did not answer within {io_timeout:?}"));
    let send_elsewhere = |job: Job| job.detour(Detour::Reconnect(silence()));
    // Each `WAIT` can take half the timeout, so two in flight could pass for a dead connection.
    let (window, with_urgent) = if waits { (1, 1) } else { (MAX_IN_FLIGHT, 2 * MAX_IN_FLIGHT) };
    let (mut batches, mut replies) = (VecDeque::<Batch>::new(), FuturesOrdered::new());
    let mut closed = pin!(status.closed.notified());
    // Left running between batches: setting a timer for each would cost more than its rare firing.
    let mut alarm = pin!(sleep(io_timeout));
    let age = server.context.connection_age;
    let mut old_age = pin!(sleep_until(Instant::now() + env::jitter(age)));
    let (mut dialling, mut is_dialling, mut successor) = (pin!(Fuse::terminated()), false, None);
    let (mut is_open, mut is_new, mut heard) = (true, true, Instant::now());

    let error = loop {
        // By the clock, since the timer of a runtime that has been idle has yet to fire.
        let now = Instant::now();
        if !is_dialling && old_age.deadline() <= now {
            dialling.set(timeout(server.context.connect_timeout, dial(server, status)).fuse());
            is_dialling = true;
        }
        let is_held_back = successor.is_some() || (is_dialling && now > heard + age);
        if !unsent.is_empty() && !is_held_back {
            let (batch, pipeline) = session.pack(unsent.drain(..));
            if !pipeline.is_empty() {
                let mut redis = redis.clone();
                replies.push_back(async move {
                    redis.send_packed_commands(&pipeline, 0, pipeline.len()).await
                });
                batches.push_back(batch);
            }
        }
        let oldest = batches.front().map(|batch| batch.sent);
        status.set_silent_since(oldest.map(|sent| sent.max(heard)));
        if oldest.is_none() {
            if let Some(successor) = successor.take() {
                return Ok(successor);
            }
            if !is_open && unsent.is_empty() {
                break LockError::unavailable("the connection was retired");
            }
        }
        let has_room = is_open && unsent.is_empty() && batches.len() < with_urgent;
        tokio::select! {
            biased;
            Some(reply) = replies.next() => {
                let values = match reply {
                    Ok(values) => values,
                    Err(error) => {
                        (server.context.listener)(News::Disrupted);
                        break LockError::unavailable("the connection failed").privately(format_args!("{}: {error}", server.name));
                    }
                };
                let Some(batch) = batches.front().is_some_and(|batch| session.fits(batch, &values)).then(|| batches.pop_front()).flatten() else {
                    // Every later reply may belong to another request than it seems to.
                    break failure("gave a reply of an unexpected shape");
                };
                heard = Instant::now();
                status.took(heard - batch.sent);
                session.unpack(batch, values, unsent);
                if std::mem::take(&mut is_new) && mailbox.is_open() {
                    server.answered();
                }
            }
            () = &mut closed => break failure("closed the connection"),
            () = &mut alarm, if oldest.is_some() => match oldest.map(|sent| sent + io_timeout) {
                Some(deadline) if deadline > Instant::now() => alarm.as_mut().reset(deadline),
                _ if status.waits_on(server) => {
                    alarm.as_mut().reset(Instant::now() + io_timeout);
                    batches.iter_mut().for_each(|batch| batch.time_out(&silence().in_doubt()));
                    unsent.drain(..).chain(mailbox.shed(|_| false)).for_each(send_elsewhere);
                }
                _ => break silence(),
            },
            dialled = &mut dialling => {
                successor = dialled.ok().and_then(Result::ok);
                is_dialling = successor.is_some();
                old_age.as_mut().reset(Instant::now() + dial_again(age));
            }
            is_more = mailbox.take(unsent, batches.len() >= window), if has_room => is_open = is_more,
            () = &mut old_age, if !is_dialling => {}
        }
    };
    // Before anyone hears of the failure and tries again.
    mailbox.close();
    batches.into_iter().for_each(|batch| batch.fail(&error.clone().in_doubt()));
    Err(error)
}
