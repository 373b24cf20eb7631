//! A client's settings.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{self, Backend, Credentials, Protocol, Provider, Settings};
use crate::call::{Core, Defaults, check_ttl};
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::token::Mint;

/// Settings for a [`Client`](crate::Client), from [`Client::builder`](crate::Client::builder) or [`Client::quorum_builder`](crate::Client::quorum_builder).
///
/// ```
/// # fn main() -> Result<(), lockattr::LockError> {
/// let client = lockattr::Client::builder("redis://127.0.0.1:6379")
///     .prefix("shop:")
///     .io_timeout(std::time::Duration::from_millis(500))
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "call `build`"]
pub struct ClientBuilder {
    defaults: Defaults,
    pub(super) settings: Settings,
}

impl ClientBuilder {
    pub(super) fn new(urls: impl IntoIterator<Item = impl AsRef<str>>, is_quorum: bool) -> Self {
        let urls = urls.into_iter().map(|url| url.as_ref().to_owned()).collect();
        let defaults = Defaults { ttl: Duration::from_secs(30), wait: Duration::from_secs(3) };
        Self { defaults, settings: Settings::new(urls, is_quorum) }
    }

    /// Starts every key and channel with this. By default it is `lock:` on Redis in the native format,
    /// and empty elsewhere. Redisson's format keeps its own names for channels and fencing counters,
    /// around the prefixed key.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.settings.prefix = Some(prefix.into());
        self
    }

    /// Keeps keys out of events, for keys that hold personal data. Events still name the template,
    /// and the errors that calls return still name the key.
    pub fn hide_keys(mut self) -> Self {
        self.settings.hides_keys = true;
        self
    }

    /// The format of locks in Redis.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.settings.protocol = protocol;
        self
    }

    /// How many replicas must acknowledge each grant, renewal and fence. By default, all
    /// that are connected.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.settings.replicas = Some(replicas);
        self
    }

    /// Accepts a Redis that evicts keys when it is full, which otherwise gives `Config`. A lock that
    /// is evicted can have two holders.
    pub fn allow_eviction(mut self) -> Self {
        self.settings.allows_eviction = true;
        self
    }

    /// The `ttl` of calls that give none; 30 s by default.
    pub fn default_ttl(mut self, ttl: Duration) -> Self {
        self.defaults.ttl = ttl;
        self
    }

    /// The `wait` of calls that give none; 3 s by default.
    pub fn default_wait(mut self, wait: Duration) -> Self {
        self.defaults.wait = wait;
        self
    }

    /// How long the server may take to answer before its connection is replaced; 1 s by default.
    /// It overrides the URL's `io_timeout`. A renewal may still use the time that its lease has.
    pub fn io_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeouts.io = Some(timeout);
        self
    }

    /// How long connecting and logging in may take; 1 s by default. It overrides the URL's
    /// `connect_timeout`.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeouts.connect = Some(timeout);
        self
    }

    /// Logs in with these, in place of any in the URL. The user of `requirepass` is `"default"`.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.settings.provider = None;
        self.settings.credentials =
            Some(Credentials { user: user.into(), password: password.into() });
        self
    }

    /// Logs in with the user and password that `provider` gives, for passwords that are tokens and
    /// expire. An empty user is the default user.
    ///
    /// Its answer is kept, and never logged. It is asked again whenever the server refuses or closes
    /// a connection, and its failure is `Unavailable`. It runs on a thread and runtime of its own.
    ///
    /// ```
    /// # async fn fetch_token() -> std::io::Result<String> { Ok("token".into()) }
    /// let client = lockattr::Client::builder("redis://127.0.0.1:6379")
    ///     .credentials_provider(|| async { fetch_token().await.map(|token| ("shop".to_owned(), token)) })
    ///     .build();
    /// ```
    pub fn credentials_provider<F, E>(
        mut self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let supply = move || {
            let answer = provider();
            Box::pin(async move { answer.await.map_err(Into::into) }) as _
        };
        self.settings.provider = Some(Arc::new(Provider::new(supply)));
        self
    }

    /// Logs in to the sentinels with these. The URL's credentials are for the Redis servers only.
    #[cfg(feature = "sentinel")]
    pub fn sentinel_credentials(
        mut self,
        user: impl Into<String>,
        password: impl Into<String>,
    ) -> Self {
        self.settings.sentinel_credentials =
            Some(Credentials { user: user.into(), password: password.into() });
        self
    }

    /// Checks certificates against this name, whatever address the URL or a node gives.
    #[cfg(feature = "__rustls")]
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.settings.tls.server_name = Some(name.into());
        self
    }

    /// Trusts these PEM certificates, in place of the system's. A server that presents one of them
    /// itself, as a self-signed one does, is trusted within its dates, and on Redis under any name.
    #[cfg(feature = "__rustls")]
    pub fn tls_roots(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.settings.tls.roots = Some(pem.into());
        self
    }

    /// Presents this PEM certificate chain and private key to the server.
    #[cfg(feature = "__rustls")]
    pub fn tls_identity(
        mut self,
        certificate_pem: impl Into<Vec<u8>>,
        key_pem: impl Into<Vec<u8>>,
    ) -> Self {
        self.settings.tls.identity = Some((certificate_pem.into(), key_pem.into()));
        self
    }

    pub(super) fn open(mut self) -> Result<Core> {
        check_ttl(self.defaults.ttl)?;
        if !self.settings.timeouts.are_in_range() {
            return Err(LockError::config("a timeout must be from 1 ms to a day"));
        }
        let mint = Arc::new(Mint::new(env::identity()));
        let backend = backend::open(&mut self.settings, &mint)?;
        Ok(self.assemble(backend, mint))
    }

    pub(super) fn in_memory(self) -> Core {
        let backend = backend::in_memory(&self.settings);
        self.assemble(backend, Arc::new(Mint::new(env::identity())))
    }

    fn assemble(self, backend: Arc<dyn Backend>, mint: Arc<Mint>) -> Core {
        Core::new(backend, self.settings.prefix(), mint, self.defaults)
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("prefix", &self.settings.prefix().as_str())
            .field("protocol", &self.settings.protocol)
            .finish_non_exhaustive()
    }
}
