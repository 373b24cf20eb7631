//! Opens a connection, and finds out what kind of server is at the other end.
//!
//! It asks for RESP3, which carries wake-ups beside replies. A server that refuses `HELLO`, or a
//! proxy that hangs up on it, is dialled again and spoken to in RESP2.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::aio::{AsyncPushSender, MultiplexedConnection};
use redis::{
    AsyncConnectionConfig, ProtocolVersion, PushInfo, PushKind, RedisConnectionInfo, RedisResult,
    Value,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::Instant;

use super::context::News;
use super::failure::{self, Greeting};
use super::server::Server;
use super::status::Status;
use super::url::Address;
use crate::backend::Credentials;
use crate::env;
use crate::types::error::{ErrorKind, Result};
use crate::types::locked;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Resp3,
    /// It answers a command that it lacks with an error.
    Resp2,
    /// RESP2, from what may be a proxy that hangs up on a command that it lacks.
    Terse,
}

pub(super) struct Connection {
    pub(super) redis: MultiplexedConnection,
    /// It must be polled for the connection to work.
    pub(super) driver: BoxFuture<'static, ()>,
    pub(super) dialect: Dialect,
    /// What it logged in with.
    pub(super) credentials: Option<Credentials>,
    pub(super) answers_info: bool,
}

pub(super) async fn dial(server: &Server, status: &Arc<Status>) -> Result<Connection> {
    let (context, status) = (server.context.clone(), status.clone());
    let pushes = move |push: PushInfo| {
        let text = |at| match push.data.get(at) {
            Some(Value::BulkString(bytes)) => std::str::from_utf8(bytes).unwrap_or_default(),
            _ => "",
        };
        match push.kind {
            PushKind::Message | PushKind::SMessage => {
                (context.listener)(News::Message { channel: text(0), text: text(1) })
            }
            // The channel's slot has moved away.
            PushKind::SUnsubscribe => drop(locked(&status.channels).remove(text(0))),
            _ => {}
        }
        Ok::<(), ()>(())
    };
    Box::pin(connect(server, pushes)).await
}

async fn connect(server: &Server, pushes: impl AsyncPushSender + Clone) -> Result<Connection> {
    let Some(provider) = &server.context.provider else {
        let credentials = server.context.credentials.as_ref();
        let is_name_only = credentials.is_some_and(|credentials| credentials.password.is_empty());
        return log_in(server, credentials, pushes).await.map_err(|error| match error.kind() {
            ErrorKind::Config if is_name_only => error.reworded(
                ErrorKind::Config,
                format!(
                    "{}; `name@host` is a user, and a password alone is `:password@host`",
                    error.cause()
                ),
            ),
            _ => error,
        });
    };
    let credentials = provider.credentials().await?;
    match log_in(server, Some(&credentials), pushes.clone()).await {
        Err(error) if error.kind() == ErrorKind::Config => {
            provider.forget(&credentials);
            log_in(server, Some(&provider.credentials().await?), pushes).await
        }
        first => first,
    }
}

async fn log_in(
    server: &Server,
    credentials: Option<&Credentials>,
    pushes: impl AsyncPushSender + Clone,
) -> Result<Connection> {
    let connection = async {
        if server.context.is_resp2 {
            return open_resp2(server, credentials, Dialect::Terse).await;
        }
        let mut greeting = open_resp3(server, credentials, pushes.clone()).await?;
        if let Err(Dialect::Terse) = greeting {
            // A restart or a broken link can cut one `HELLO`. A proxy hangs up again, after it has shown that it is up.
            let terse = open_resp2(server, credentials, Dialect::Terse).await?;
            greeting = open_resp3(server, credentials, pushes).await?;
            if let Err(Dialect::Terse) = greeting {
                return Ok(terse);
            }
        }
        match greeting {
            Ok(connection) => Ok(connection),
            Err(dialect) => open_resp2(server, credentials, dialect).await,
        }
    };
    connection.await.map_err(|error| failure::from_connecting(&server.name, &error))
}

/// The inner error is the dialect to try instead.
async fn open_resp3(
    server: &Server,
    credentials: Option<&Credentials>,
    pushes: impl AsyncPushSender,
) -> RedisResult<Result<Connection, Dialect>> {
    let mut hello = no_greeting().set_protocol(ProtocolVersion::RESP3);
    if let Some(credentials) = credentials {
        let user = user_of(credentials).unwrap_or("default");
        hello = hello.set_username(user).set_password(&credentials.password);
    }
    let (stream, config) = (open(server).await?, no_timeouts().set_push_sender(pushes));
    match MultiplexedConnection::new_with_config(&hello, stream, config).await {
        Ok((redis, driver)) => {
            let connection = Connection::new(redis, driver.boxed(), Dialect::Resp3, credentials);
            connection.prepare(server, redis::pipe()).await.map(Ok)
        }
        Err(error) => match failure::of_hello(&error) {
            Greeting::Unknown => Ok(Err(Dialect::Resp2)),
            Greeting::HungUp => Ok(Err(Dialect::Terse)),
            Greeting::Failed => Err(error),
        },
    }
}

async fn open_resp2(
    server: &Server,
    credentials: Option<&Credentials>,
    dialect: Dialect,
) -> RedisResult<Connection> {
    let stream = open(server).await?;
    let (redis, driver) =
        MultiplexedConnection::new_with_config(&no_greeting(), stream, no_timeouts()).await?;
    let mut first = redis::pipe();
    match credentials {
        Some(credentials) => first.cmd("AUTH").arg(user_of(credentials)).arg(&credentials.password),
        // A server that is going down hangs up too, and must not pass for connected.
        None => first.cmd("PING"),
    };
    Connection::new(redis, driver.boxed(), dialect, credentials).prepare(server, first).await
}

fn no_greeting() -> RedisConnectionInfo {
    RedisConnectionInfo::default().set_skip_set_lib_name()
}

fn no_timeouts() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None)
}

/// `None` for the default user.
fn user_of(credentials: &Credentials) -> Option<&str> {
    Some(&*credentials.user).filter(|user| !["", "default"].contains(user))
}

async fn open(server: &Server) -> RedisResult<Box<dyn Stream>> {
    match &server.address {
        Address::Tcp(host, port) => {
            let stream = env::connect(host, *port).await?;
            #[cfg(feature = "__rustls")]
            if let Some(tls) = &server.context.tls {
                return Ok(Box::new(tls.connect(host, stream).await?));
            }
            Ok(Box::new(stream))
        }
        #[cfg(unix)]
        Address::Unix(path) => Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
        #[cfg(not(unix))]
        Address::Unix(_) => {
            Err((redis::ErrorKind::InvalidClientConfig, "this system has no Unix sockets").into())
        }
    }
}

/// So many keys are likely to reach each shard behind a proxy that has up to ten.
const PROXY_PROBES: usize = 48;

impl Connection {
    fn new(
        redis: MultiplexedConnection,
        driver: BoxFuture<'static, ()>,
        dialect: Dialect,
        credentials: Option<&Credentials>,
    ) -> Self {
        Self { redis, driver, dialect, credentials: credentials.cloned(), answers_info: false }
    }

    /// Sends the `set_up` commands, selects the database, and reads the server's health, all at once.
    async fn prepare(mut self, server: &Server, mut set_up: redis::Pipeline) -> RedisResult<Self> {
        let context = &server.context;
        if context.database != 0 {
            set_up.cmd("SELECT").arg(context.database);
        }
        let may_be_proxy = context.is_single && self.dialect == Dialect::Terse;
        let mut all = set_up.clone();
        add_probes(&mut all, context.earlier_scripts, may_be_proxy);
        let probes = all.len() - set_up.len();
        if context.stores_locks && !may_be_proxy {
            all.cmd("INFO");
        }
        if all.is_empty() {
            return Ok(self);
        }
        let mut replies = tokio::select! {
            biased;
            replies = self.redis.send_packed_commands(&all, 0, all.len()) => replies?.into_iter(),
            () = &mut self.driver => return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
        };
        // Each reply after it would be taken for the next request's.
        if replies.as_slice().iter().any(is_message) {
            return Err(io::Error::other("it gave a reply of an unexpected shape").into());
        }
        replies.by_ref().take(set_up.len()).try_for_each(check_set_up)?;
        let scripts: Vec<_> = replies.by_ref().take(probes).collect();
        if scripts.iter().any(has_run) {
            context.is_used_by_earlier.store(true, Relaxed);
        }
        let info = replies.next().map(info).transpose()?.flatten();
        note_health(server, info.as_deref().unwrap_or_default(), may_be_proxy)?;
        Ok(Self { answers_info: info.is_some(), ..self })
    }
}

/// Asks whether the server has run an earlier release's scripts. The verb that it uses changes nothing.
fn add_probes(commands: &mut redis::Pipeline, hashes: &[&str], may_be_proxy: bool) {
    let routes = if may_be_proxy { PROXY_PROBES } else { 1 };
    for number in 0..routes {
        // A proxy needs a key to route by, and a cluster's node may not own it.
        let key = may_be_proxy.then(|| format!("lock:{number}:lockattr:ping"));
        for hash in hashes {
            commands.cmd("EVALSHA").arg(hash).arg(key.iter().len()).arg(&key).arg("is_lock");
        }
    }
}

fn note_health(server: &Server, info: &str, may_be_proxy: bool) -> io::Result<()> {
    let (context, now) = (&server.context, Instant::now());
    let mut health = locked(&server.health);
    if may_be_proxy && health.has_answered_lately(now) {
        // It is the same server, and a connection that sends no `INFO` would miss its replicas or a restart.
        return Err(io::ErrorKind::ConnectionAborted.into());
    }
    let start = health.read(info, context.allows_eviction, now);
    server.count_replicas(&mut health, info, now);
    drop(health);
    if start.is_new {
        (context.listener)(News::Disrupted);
    }
    if start.is_loading {
        // The pause after a restart must count from a reading after the loading, which only a dial makes.
        return Err(io::Error::other("it answered LOADING"));
    }
    Ok(())
}

/// What some servers and proxies send in the place of a reply.
pub(super) fn is_message(value: &Value) -> bool {
    matches!(value, Value::Array(fields) if matches!(&fields[..], [Value::BulkString(kind), _, _, ..] if kind.ends_with(b"message")))
}

fn check_set_up(reply: Value) -> RedisResult<()> {
    match reply.extract_error() {
        // The user lacks `PING`, but the server is there.
        Err(error) if error.code() == Some("NOPERM") && error.to_string().contains("'ping'") => {
            Ok(())
        }
        reply => reply.map(drop),
    }
}

/// Whether a reply to `EVALSHA` comes from the script, which may have failed for lack of a key.
fn has_run(reply: &Value) -> bool {
    match reply {
        Value::ServerError(error) => {
            error.details().is_some_and(|text| text.contains("user_script"))
        }
        _ => true,
    }
}

/// Reads a reply to `INFO`. `None` if the server refuses, as it does a user who may not run that.
pub(super) fn info(reply: Value) -> io::Result<Option<String>> {
    match reply {
        Value::BulkString(text) => Ok(String::from_utf8(text).ok()),
        Value::VerbatimString { text, .. } => Ok(Some(text)),
        Value::ServerError(error) if failure::is_passing(&format!("{} ", error.code())) => {
            Err(io::Error::other(format!("it answered {}", error.code())))
        }
        Value::ServerError(_) => Ok(None),
        _ => Err(io::Error::other("it gave a reply of an unexpected shape")),
    }
}
