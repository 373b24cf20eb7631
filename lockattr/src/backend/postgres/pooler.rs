//! Finds out whether a pooler passes on notifications, as one in session mode does.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use super::dial::{Dialed, ended};
use super::server::Server;

/// How long a busy server may take to pass a notification from one of its processes to another.
const NOTIFICATION_DELAY: Duration = Duration::from_millis(50);

/// A pooler in transaction mode is unlikely to keep two sessions apart this many times in a row.
const ROUNDS: usize = 3;

/// Notifies `channel` from a second session, while `listener` is idle. `heard` is told if that arrives.
pub(super) async fn notifies(
    server: &Server,
    host: usize,
    listener: &Client,
    channel: &str,
    heard: &Notify,
) -> bool {
    let began = Instant::now();
    let Ok(Dialed { client, mut socket, .. }) = server.dialer.dial(host).await else {
        return false;
    };
    let is_sent = tokio::select! {
        biased;
        outcome = send(&client, listener, channel) => outcome.unwrap_or(false),
        _ = ended(&mut socket) => false,
    };
    drop(client);
    ended(&mut socket).now_or_never();
    is_sent && timeout(began.elapsed() + NOTIFICATION_DELAY, heard.notified()).await.is_ok()
}

/// False if `listener` has no server process of its own. A `LISTEN` would then stay behind in the pool.
async fn send(sender: &Client, listener: &Client, channel: &str) -> Result<bool, Error> {
    let own = process_of(listener).await?;
    for _ in 0..ROUNDS {
        if process_of(sender).await? == own || process_of(listener).await? != own {
            return Ok(false);
        }
    }
    listener.batch_execute(&format!("LISTEN {channel}")).await?;
    sender.query_typed("SELECT pg_notify($1, '')", &[(&channel, Type::TEXT)]).await?;
    Ok(true)
}

async fn process_of(session: &Client) -> Result<i32, Error> {
    session.query_typed_one("SELECT pg_backend_pid()", &[]).await?.try_get(0)
}
