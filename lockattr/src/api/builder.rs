//! A client's settings, and the choice of backend.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::api::client::{Client, Core};
use crate::backend::lines::Lines;
use crate::backend::redis::transport::{Credentials, Plan, Settings};
use crate::backend::{Backend, Memory, Native, Quorum, Redisson};
use crate::call::request::check_ttl;
use crate::lease::release::Releases;
use crate::types::error::{LockError, Result};
use crate::types::token::Mint;

/// The format of locks in Redis. All users of one key must agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Every kind of lock, in arrival order. It also excludes plain `SET NX PX` token locks.
    #[default]
    Native,
    /// Redisson's `RLock`, to share locks with JVM services. It has no `read`, no `permits` and no
    /// order among waiters.
    Redisson,
}

/// Settings for a [`Client`], from [`Client::builder`] or [`Client::quorum_builder`].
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
    urls: Vec<String>,
    is_quorum: bool,
    prefix: String,
    protocol: Protocol,
    default_ttl: Duration,
    default_wait: Duration,
    settings: Settings,
}

impl ClientBuilder {
    pub(crate) fn new(urls: impl IntoIterator<Item = impl AsRef<str>>, is_quorum: bool) -> Self {
        Self {
            urls: urls.into_iter().map(|url| url.as_ref().to_owned()).collect(),
            is_quorum,
            prefix: String::new(),
            protocol: Protocol::Native,
            default_ttl: Duration::from_secs(30),
            default_wait: Duration::from_secs(3),
            settings: Settings::default(),
        }
    }

    /// Starts every key and channel with this. Redisson's format keeps its own names for channels
    /// and fencing counters, around the prefixed key.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The format of locks in Redis.
    pub fn protocol(mut self, protocol: Protocol) -> Self {
        self.protocol = protocol;
        self
    }

    /// How many replicas must acknowledge each grant, hand-off, renewal and fence. By default none
    /// on a single server, and the connected replicas under Sentinel and Cluster.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.settings.replicas = Some(replicas);
        self
    }

    /// The `ttl` of calls that give none; 30 s by default.
    pub fn default_ttl(mut self, ttl: Duration) -> Self {
        self.default_ttl = ttl;
        self
    }

    /// The `wait` of calls that give none; 3 s by default.
    pub fn default_wait(mut self, wait: Duration) -> Self {
        self.default_wait = wait;
        self
    }

    /// How long Redis may take to answer before its connection is replaced; 1 s by default.
    pub fn io_timeout(mut self, timeout: Duration) -> Self {
        self.settings.io_timeout = timeout;
        self
    }

    /// How long connecting and logging in may take; 1 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// Logs in with these, in place of any in the URL. The user of `requirepass` is `"default"`.
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.settings.credentials =
            Some(Credentials { user: user.into(), password: password.into() });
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

    /// Trusts these PEM certificates, in place of the system's.
    #[cfg(feature = "tls")]
    pub fn tls_roots(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.settings.tls.roots = Some(pem.into());
        self
    }

    /// Presents this PEM certificate chain and private key to the server.
    #[cfg(feature = "tls")]
    pub fn tls_identity(
        mut self,
        certificate_pem: impl Into<Vec<u8>>,
        key_pem: impl Into<Vec<u8>>,
    ) -> Self {
        self.settings.tls.identity = Some((certificate_pem.into(), key_pem.into()));
        self
    }

    /// Checks the settings. The client connects on first use.
    ///
    /// # Errors
    ///
    /// `Config` for a bad URL, or a setting that the backend cannot honour. `InvalidInput` for a
    /// default `ttl` out of range.
    pub fn build(self) -> Result<Client, LockError> {
        check_ttl(self.default_ttl)?;
        let range = Duration::from_millis(1)..=Duration::from_secs(86_400);
        if !range.contains(&self.settings.io_timeout)
            || !range.contains(&self.settings.connect_timeout)
        {
            return Err(LockError::config("a timeout must be from 1 ms to a day"));
        }
        let plans = self
            .urls
            .iter()
            .map(|url| Plan::new(url, &self.settings))
            .collect::<Result<Vec<_>>>()?;
        let replicated = self.settings.replicas.is_some_and(|replicas| replicas > 0);
        let (mint, lines) = (Mint::new(), Arc::<Lines>::default());

        let backend: Box<dyn Backend> = if self.is_quorum {
            if replicated || self.protocol != Protocol::Native {
                return Err(LockError::config(
                    "a quorum supports neither `replicas` nor Protocol::Redisson",
                ));
            }
            Box::new(Quorum::new(independent(plans)?, &self.prefix, &mint.client, &lines))
        } else {
            match (plans.into_iter().flatten().next(), self.protocol) {
                (Some(plan), Protocol::Native) => {
                    Box::new(Native::new(plan, &self.prefix, &mint.client, lines.clone()))
                }
                (Some(plan), Protocol::Redisson) => Box::new(Redisson::new(plan, lines.clone())),
                // Settings for Redis are ignored, so that a test changes only the URL.
                (None, _) => return Ok(self.in_memory()),
            }
        };
        Ok(self.assemble(backend, mint, lines))
    }

    pub(crate) fn in_memory(self) -> Client {
        let lines = Arc::<Lines>::default();
        self.assemble(Box::new(Memory::new(lines.clone())), Mint::new(), lines)
    }

    fn assemble(self, backend: Box<dyn Backend>, mint: Mint, lines: Arc<Lines>) -> Client {
        let core = Core {
            kind: backend.kind(),
            backend,
            lines,
            mint,
            releases: Releases::default(),
            prefix: self.prefix,
            io_timeout: self.settings.io_timeout,
            default_ttl: self.default_ttl,
            default_wait: self.default_wait,
            segment_turn: usize::from(fastrand::u16(..)).into(),
        };
        Client { core: Arc::new(core) }
    }
}

fn independent(plans: Vec<Option<Plan>>) -> Result<Vec<Plan>> {
    let single = |plan: Option<Plan>| plan.filter(|plan| plan.single_server().is_some());
    let plans: Vec<Plan> = plans
        .into_iter()
        .map(single)
        .collect::<Option<_>>()
        .ok_or_else(|| LockError::config("each URL of a quorum must be one Redis server"))?;
    let mut servers: Vec<_> = plans.iter().filter_map(Plan::single_server).collect();
    servers.sort_unstable();
    if let Some([twice, _]) = servers.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(LockError::config(format!(
            "{twice} is in the quorum twice, and would vote twice"
        )));
    }
    if plans.is_empty() {
        Err(LockError::config("a quorum needs at least one URL"))
    } else {
        Ok(plans)
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder")
            .field("prefix", &self.prefix)
            .field("protocol", &self.protocol)
            .finish_non_exhaustive()
    }
}
