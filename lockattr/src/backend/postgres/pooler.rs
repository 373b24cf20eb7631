//! Finds out whether a pooler passes on notifications, as one in session mode does.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row};

use super::dial::{Dialed, ended};
use super::server::Server;
use super::transaction;

/// How long a busy server may take to pass a notification from one of its processes to another.
const NOTIFICATION_DELAY: Duration = Duration::from_millis(50);

/// A pooler in transaction mode is unlikely to keep two sessions apart this many times in a row.
const ROUNDS: usize = 3;

const PROCESS: &str = "SELECT pg_backend_pid()";

/// Notifies `channel` from a second session, while `listener` is idle. `heard` is told if that arrives.
pub(super) async fn notifies(
    server: &Server,
    host: usize,
    listener: &Client,
    channel: &str,
    heard: &Notify,
) -> Result<bool, Error> {
    let (began, limit) = (Instant::now(), server.connect_timeout / 4);
    let Ok(Ok(dialed)) = timeout(limit, server.dialer.dial(host)).await else { return Ok(false) };
    let mut sender = Sender { dialed, began, limit };
    let is_sent = send(&mut sender, listener, channel).await?;
    let patience = sender.time_left().min(began.elapsed() + NOTIFICATION_DELAY);
    sender.close();
    Ok(is_sent && timeout(patience, heard.notified()).await.is_ok())
}

/// False if `listener` has no server process of its own. A `LISTEN` would then stay behind in the pool.
async fn send(sender: &mut Sender, listener: &Client, channel: &str) -> Result<bool, Error> {
    let Some(own) = process_of(listener).await? else { return Ok(false) };
    for _ in 0..ROUNDS {
        let other = sender.ask(PROCESS, &[]).await.and_then(|row| row.try_get(0).ok());
        if other.is_none_or(|other: i32| other == own) || process_of(listener).await? != Some(own) {
            return Ok(false);
        }
    }
    let listen = format!("LISTEN {channel}");
    if transaction::run(listener, listener.batch_execute(&listen)).await?.is_err() {
        return Ok(false);
    }
    Ok(sender.ask("SELECT pg_notify($1, '')", &[(&channel, Type::TEXT)]).await.is_some())
}

/// `None` if the server will not say.
async fn process_of(session: &Client) -> Result<Option<i32>, Error> {
    let row = transaction::run(session, session.query_typed_one(PROCESS, &[])).await?;
    Ok(row.and_then(|row| row.try_get(0)).ok())
}

/// The second session. Only its statements are given up when time runs out, since the listener goes on to take locks.
struct Sender {
    dialed: Dialed,
    began: Instant,
    limit: Duration,
}

impl Sender {
    fn time_left(&self) -> Duration {
        self.limit.saturating_sub(self.began.elapsed())
    }

    async fn ask(&mut self, sql: &str, values: &[(&(dyn ToSql + Sync), Type)]) -> Option<Row> {
        let time_left = self.time_left();
        tokio::select! {
            biased;
            row = self.dialed.client.query_typed_one(sql, values) => row.ok(),
            _ = timeout(time_left, ended(&mut self.dialed.socket)) => None,
        }
    }

    fn close(mut self) {
        drop(self.dialed.client);
        ended(&mut self.dialed.socket).now_or_never();
    }
}
