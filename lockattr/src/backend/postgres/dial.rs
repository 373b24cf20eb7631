//! Reaches one of the URL's hosts, and logs in to it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{BoxFuture, TryFutureExt};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_postgres::config::{SslMode, SslNegotiation};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::{AsyncMessage, Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::failure::{self, failure, refused, unreachable};
use super::url::{Host, Url};
use crate::backend::{Credentials, Provider, Settings};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};

/// A session's `application_name` starts with this until its first query, which so finds out about a pooler.
pub(super) const NAME_MARK: &str = "connecting: ";

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The driver's half of a connection. It must be polled for the client to work.
pub(super) type Socket = BoxStream<'static, Result<AsyncMessage, tokio_postgres::Error>>;

/// The protocol's `SSLRequest`: its length, and its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

/// A session that has logged in, and has sent nothing else.
pub(super) struct Dialed {
    pub(super) client: Client,
    pub(super) socket: Socket,
    pub(super) login: Login,
}

/// Keep this for as long as the connection. Dropping it makes the next dial ask the provider again,
/// since the server may have hung up because the credentials expired.
pub(super) struct Login(Option<(Arc<Provider>, Credentials)>);

impl Drop for Login {
    fn drop(&mut self) {
        if let Some((provider, supplied)) = &self.0 {
            provider.forget(supplied);
        }
    }
}

pub(super) struct Dialer {
    url: Url,
    credentials: Option<Credentials>,
    provider: Option<Arc<Provider>>,
    /// For a name's other addresses. If those drop packets, there is still time to report the first one's error.
    patience: Duration,
    has_fallen_back: AtomicBool,
}

impl Dialer {
    pub(super) fn new(url: Url, settings: &Settings) -> Self {
        Self {
            url,
            credentials: settings.credentials.clone(),
            provider: settings.provider.clone(),
            patience: settings.timeouts.connect() / 4,
            has_fallen_back: AtomicBool::new(false),
        }
    }

    /// How many hosts the URL names, which is at least one. The other methods take an index below it.
    pub(super) fn hosts(&self) -> usize {
        self.url.hosts.len()
    }

    /// The host as messages name it.
    pub(super) fn name(&self, host: usize) -> String {
        let Host { name, port, .. } = &self.url.hosts[host];
        format!("PostgreSQL at {name}:{port}")
    }

    /// The sessions' `application_name`, without the mark.
    pub(super) fn application(&self) -> &str {
        self.url.config.get_application_name().unwrap_or_default()
    }

    /// It has no time limit of its own.
    pub(super) async fn dial(&self, host: usize) -> Result<Dialed> {
        let Some(provider) = &self.provider else {
            return self.log_in(host, self.credentials.as_ref()).await;
        };
        match self.log_in_through(provider, host).await {
            // Those credentials may have expired, and are now forgotten.
            Err(error) if error.kind() == ErrorKind::Config => {
                self.log_in_through(provider, host).await
            }
            outcome => outcome,
        }
    }

    async fn log_in_through(&self, provider: &Arc<Provider>, host: usize) -> Result<Dialed> {
        let supplied = provider.credentials().await?;
        let mut dialed = self.log_in(host, Some(&supplied)).await.inspect_err(|error| {
            if error.kind() == ErrorKind::Config {
                provider.forget(&supplied);
            }
        })?;
        dialed.login = Login(Some((provider.clone(), supplied)));
        Ok(dialed)
    }

    async fn log_in(&self, host: usize, credentials: Option<&Credentials>) -> Result<Dialed> {
        let outcome = self.try_addresses(&self.url.hosts[host], credentials).await;
        outcome.map_err(|error| error.privately(self.name(host)))
    }

    /// A name may have several addresses, of which the first to answer need not be one that will do.
    async fn try_addresses(
        &self,
        host: &Host,
        credentials: Option<&Credentials>,
    ) -> Result<Dialed> {
        let mut config = self.url.config.clone();
        config.application_name(format!("{NAME_MARK}{}", self.application()));
        if let Some(Credentials { user, password }) = credentials {
            config.password(password);
            if !user.is_empty() {
                config.user(user);
            }
        }
        #[cfg(unix)]
        if host.address.starts_with('/') {
            let path = format!("{}/.s.PGSQL.{}", host.address, host.port);
            let stream = tokio::net::UnixStream::connect(path).await.map_err(unreachable)?;
            let started = start_plain(&config, Box::new(stream)).await;
            return started.map_err(|error| refused(error, &config));
        }
        let mut stream = env::connect(&host.address, host.port).await.map_err(unreachable)?;
        let (mut tried, mut first_error) = (Vec::new(), None);
        loop {
            let peer = stream.peer_addr().map_err(unreachable)?;
            let outcome = self.negotiate(&config, Box::new(stream), &host.name, peer);
            let error = match outcome.and_then(|dialed| self.screen(dialed)).await {
                Ok(dialed) => return Ok(dialed),
                Err(error) => first_error.unwrap_or(error),
            };
            tried.push(peer);
            let next = env::connect_except(&host.address, host.port, &tried);
            let Ok(Ok(next)) = timeout(self.patience, next).await else { return Err(error) };
            (stream, first_error) = (next, Some(error));
        }
    }

    /// Under `sslmode=prefer` it falls back to plain text, as libpq does, but never from a bad certificate.
    async fn negotiate(
        &self,
        config: &Config,
        mut stream: Box<dyn Stream>,
        name: &str,
        peer: SocketAddr,
    ) -> Result<Dialed> {
        if !agree_on_tls(config, &mut stream).await? {
            return start_plain(config, stream).await.map_err(|error| refused(error, config));
        }
        let error = match start_encrypted(config, stream, self.tls()?, name).await {
            Ok(dialed) => return Ok(dialed),
            Err(error) => error,
        };
        let may_be_tls = match failure::of_tls(&error) {
            Some(cause) => !matches!(cause, rustls::Error::InvalidCertificate(_)),
            // `pg_hba.conf` may have only a `hostnossl` line for this role.
            None => error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION),
        };
        let error = refused(error, config);
        if !may_be_tls || config.get_ssl_mode() != SslMode::Prefer {
            return Err(error);
        }
        let stream =
            env::connect(&peer.ip().to_string(), peer.port()).await.map_err(unreachable)?;
        let dialed = start_plain(config, Box::new(stream)).await.map_err(|second| {
            let second = refused(second, config);
            if second.explanation() == error.explanation() {
                return second;
            }
            second.privately(format_args!("{}; and without TLS", error.explanation()))
        })?;
        if !self.has_fallen_back.swap(true, Relaxed) {
            let cause = error.explanation();
            let advice = "the connection to PostgreSQL is not encrypted, which `sslmode=require` would forbid";
            env::report(move || tracing::warn!(cause, "{advice}"));
        }
        Ok(dialed)
    }

    /// Every connection finds out whether it is read-only, but too late to try the name's next address.
    async fn screen(&self, mut dialed: Dialed) -> Result<Dialed> {
        if !self.url.seeks_primary {
            return Ok(dialed);
        }
        let asked = "SELECT current_setting('transaction_read_only') = 'off'";
        let row = tokio::select! {
            biased;
            row = dialed.client.query_typed_one(asked, &[]) => row.map_err(failure)?,
            error = ended(&mut dialed.socket) => return Err(error),
        };
        let is_writable = row.try_get(0).map_err(failure)?;
        if is_writable { Ok(dialed) } else { Err(LockError::unavailable("it is read-only")) }
    }

    fn tls(&self) -> Result<MakeRustlsConnect> {
        let tls = self.url.tls.config().map_err(|error| LockError::config(error.to_string()))?;
        Ok(MakeRustlsConnect::new((**tls).clone()))
    }
}

/// Drives the connection until it ends.
pub(super) async fn ended(socket: &mut Socket) -> LockError {
    loop {
        match socket.next().await {
            Some(Ok(_)) => {}
            Some(Err(error)) => return failure(error),
            None => return LockError::unavailable("the connection closed"),
        }
    }
}

/// Whether the session is to be encrypted. The driver would take the error of a server that
/// cannot fork for the lack of TLS.
async fn agree_on_tls(config: &Config, stream: &mut Box<dyn Stream>) -> Result<bool> {
    let mode = config.get_ssl_mode();
    if mode == SslMode::Disable || config.get_ssl_negotiation() == SslNegotiation::Direct {
        return Ok(mode != SslMode::Disable);
    }
    stream.write_all(&SSL_REQUEST).await.map_err(unreachable)?;
    match stream.read_u8().await.map_err(unreachable)? {
        b'S' => Ok(true),
        b'N' if mode == SslMode::Prefer => Ok(false),
        b'N' => Err(LockError::config(
            "the server does not support TLS, which is required: turn on its `ssl`",
        )),
        _ => Err(LockError::unavailable("the server cannot start a session now")),
    }
}

type StartUp = Result<Dialed, tokio_postgres::Error>;

async fn start_plain(config: &Config, stream: Box<dyn Stream>) -> StartUp {
    start_up(config.clone().ssl_mode(SslMode::Disable), stream, NoTls).await
}

/// The server has agreed already, so the driver begins with the handshake.
async fn start_encrypted(
    config: &Config,
    stream: Box<dyn Stream>,
    mut tls: MakeRustlsConnect,
    name: &str,
) -> StartUp {
    let Ok(tls) = MakeTlsConnect::<Box<dyn Stream>>::make_tls_connect(&mut tls, name);
    let mut config = config.clone();
    config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
    start_up(&config, stream, tls).await
}

/// The future is boxed because the compiler cannot otherwise prove that its callers are `Send`.
fn start_up<T>(config: &Config, stream: Box<dyn Stream>, tls: T) -> BoxFuture<'_, StartUp>
where
    T: TlsConnect<Box<dyn Stream>, Stream: Send, Future: Send> + Send + 'static,
{
    Box::pin(config.connect_raw(stream, tls).map_ok(|(client, mut connection)| {
        let socket = stream::poll_fn(move |cx| connection.poll_message(cx)).boxed();
        Dialed { client, socket, login: Login(None) }
    }))
}
