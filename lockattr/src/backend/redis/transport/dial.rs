//! Opens a connection.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::io::tcp::TcpSettings;
use redis::io::tcp::socket2::TcpKeepalive;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, InfoDict, IntoConnectionInfo,
    RedisResult,
};

use super::failure;
use super::node::Server;
use super::url::Address;
use crate::env;
use crate::types::error::Result;

/// Stops a firewall from silently dropping an idle connection.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

/// A connection, and the future that must be polled for it to work.
type Connected = (MultiplexedConnection, BoxFuture<'static, ()>);

pub(super) async fn connect(server: &Server, pushes: impl AsyncPushSender) -> Result<Connected> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None)
        .set_push_sender(pushes);
    let explain = |error| failure::from_connecting(&server.name, &error);
    let client = match (&server.address, &*server.context) {
        #[cfg(feature = "tls")]
        (Address::Tcp(host, port), super::plan::Context { tls: Some(certificates), .. }) => {
            let target = ConnectionAddr::TcpTls {
                host: host.clone(),
                port: *port,
                insecure: false,
                tls_params: None,
            };
            super::tls::client(certificates, info(server, target).map_err(explain)?)?
        }
        (Address::Tcp(host, port), _) => {
            return tcp(server, host, *port, config).await.map_err(explain);
        }
        (Address::Unix(path), _) => info(server, ConnectionAddr::Unix(path.into()))
            .and_then(redis::Client::open)
            .map_err(explain)?,
    };
    // The redis crate drives these in a task of its own.
    let connection = client.get_multiplexed_async_connection_with_config(&config).await;
    Ok((connection.map_err(explain)?, std::future::ready(()).boxed()))
}

async fn tcp(
    server: &Server,
    host: &str,
    port: u16,
    config: AsyncConnectionConfig,
) -> RedisResult<Connected> {
    let stream = env::connect(host, port).await?;
    let (connection, driver) =
        MultiplexedConnection::new_with_config(&server.context.login, stream, config).await?;
    Ok((connection, driver.boxed()))
}

fn info(server: &Server, target: ConnectionAddr) -> RedisResult<ConnectionInfo> {
    let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(KEEPALIVE);
    Ok(target
        .into_connection_info()?
        .set_tcp_settings(tcp)
        .set_redis_settings(server.context.login.clone()))
}

/// Asks each server once, and warns once for each client. A user who may not run `INFO` goes unwarned.
pub(super) async fn warn_of_eviction(server: &Server, mut connection: MultiplexedConnection) {
    let warned = &server.context.eviction_warned;
    if !warned.load(Ordering::Relaxed)
        && !server.eviction_checked.swap(true, Ordering::Relaxed)
        && let Ok(info) =
            redis::cmd("INFO").arg("memory").query_async::<InfoDict>(&mut connection).await
        && let Some(policy) =
            info.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction")
        && !warned.swap(true, Ordering::Relaxed)
    {
        let server = server.name.clone();
        env::report(move || {
            let advice =
                "Redis may evict locks when it is full; set maxmemory-policy to noeviction";
            tracing::warn!(server, policy, "{advice}");
        });
    }
}
