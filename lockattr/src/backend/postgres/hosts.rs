//! Finding a host that can grant locks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::connection::Connection;
use super::server::Server;
use crate::types::error::{ErrorKind, LockError, Result};

pub(super) type LogIn = BoxFuture<'static, Result<Connection>>;

/// Tries each host in turn, for the connect timeout. A log-in that takes longer goes to `overdue`.
pub(super) async fn connect(server: &Arc<Server>, overdue: impl Fn(LogIn)) -> Result<Connection> {
    let (first, limit, mut failures) =
        (server.favourite.load(Relaxed), server.connect_timeout, Vec::new());
    for host in (first..server.dialer.hosts()).chain(0..first) {
        let mut log_in: LogIn = Box::pin(log_in(server.clone(), host));
        match timeout(limit, &mut log_in).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => failures.push(error),
            Err(_) => {
                overdue(log_in);
                let late = LockError::unavailable(format!("no answer within {limit:?}"));
                failures.push(late.privately(server.dialer.name(host)));
            }
        }
    }
    Err(LockError::of_several(failures.iter()).unwrap_or_else(|| ErrorKind::Config.into()))
}

async fn log_in(server: Arc<Server>, host: usize) -> Result<Connection> {
    let connection = Connection::open(&server, host).await?;
    server.favourite.store(host, Relaxed);
    Ok(connection)
}
