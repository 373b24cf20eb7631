//! The client, and the default client.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use once_cell::sync::OnceCell;
use tokio::time::Instant;

use crate::api::builder::ClientBuilder;
use crate::api::lock::Lock;
use crate::backend::lines::Lines;
use crate::backend::retry;
use crate::backend::{Backend, Key, Kind};
use crate::call::request::check_key;
use crate::lease::release::Releases;
use crate::types::error::{LockError, Result};
use crate::types::info::LockInfo;
use crate::types::telemetry::Site;
use crate::types::token::Mint;
use crate::types::util::{after, before, require_runtime};

/// Where locks live. It is cheap to clone, and works from any number of runtimes.
///
/// | URL | Needs the feature |
/// |---|---|
/// | `redis://[user:password@]host[:port][/db]`, or `valkey://` | |
/// | `unix:///path/redis.sock[?db=1&user=u&pass=p]` | |
/// | `memory://` | |
/// | `redis+sentinel://[user:password@]h1:p,h2:p/NAME[/db]` | `sentinel` |
/// | `redis+cluster://[user:password@]h1:p,h2:p` | `cluster` |
/// | `rediss://`, `rediss+sentinel://`, `rediss+cluster://` | also `tls` |
#[derive(Clone)]
pub struct Client {
    pub(crate) core: Arc<Core>,
}

pub(crate) struct Core {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) kind: Kind,
    pub(crate) lines: Arc<Lines>,
    pub(crate) mint: Mint,
    pub(crate) releases: Releases,
    pub(crate) prefix: String,
    pub(crate) io_timeout: Duration,
    pub(crate) default_ttl: Duration,
    pub(crate) default_wait: Duration,
    pub(crate) segment_turn: AtomicUsize,
}

impl Core {
    pub(crate) fn full(&self, key: &str) -> Result<Key> {
        check_key(key)?;
        Ok(if self.prefix.is_empty() { key.into() } else { [&self.prefix, key].concat().into() })
    }

    pub(crate) fn short<'a>(&self, key: &'a str) -> &'a str {
        key.get(self.prefix.len()..).unwrap_or(key)
    }

    pub(crate) fn next_segment(&self) -> usize {
        self.segment_turn.fetch_add(1, Ordering::Relaxed)
    }
}

impl Client {
    /// A client with the default settings. This only parses: it connects on first use.
    ///
    /// # Errors
    ///
    /// `Config` for a bad URL, or one that needs a feature that is off.
    pub fn open(url: &str) -> Result<Self, LockError> {
        Self::builder(url).build()
    }

    /// Locks that exclude only the users of this client and its clones, for unit tests and for
    /// running without Redis. It works under tokio's paused clock.
    #[must_use]
    pub fn in_memory() -> Self {
        Self::builder("memory://").in_memory()
    }

    /// Locks that need a majority of these independent servers.
    ///
    /// # Errors
    ///
    /// `Config` for no URLs, a bad or repeated one, or one that is not a single server.
    pub fn quorum(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, LockError> {
        Self::quorum_builder(urls).build()
    }

    /// As [`open`](Self::open), with settings.
    pub fn builder(url: impl AsRef<str>) -> ClientBuilder {
        ClientBuilder::new([url], false)
    }

    /// As [`quorum`](Self::quorum), with settings.
    pub fn quorum_builder(urls: impl IntoIterator<Item = impl AsRef<str>>) -> ClientBuilder {
        ClientBuilder::new(urls, true)
    }

    /// A lock on one key. The key is a real Redis key, so no data may live there.
    pub fn lock(&self, key: impl AsRef<str>) -> Lock {
        self.lock_all([key])
    }

    /// A lock on all of these keys or none. Their order and any repeats do not matter.
    pub fn lock_all(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Lock {
        let keys = keys.into_iter().map(|key| key.as_ref().to_owned()).collect();
        Lock::new(Ok(self.clone()), &Site::BUILDER, keys)
    }

    /// Connects, so that a wrong address or password fails at start-up.
    ///
    /// # Errors
    ///
    /// `Unavailable` or `Config`.
    pub async fn ping(&self) -> Result<(), LockError> {
        require_runtime()?;
        retry::once(|| self.core.backend.ping()).await
    }

    /// Waits for the releases that are under way, for at most five I/O timeouts. Call it before the
    /// process exits. Locks that are still held stay held, and the client stays usable.
    pub async fn shutdown(&self) {
        let deadline =
            require_runtime().ok().and_then(|_| after(Instant::now(), self.core.io_timeout * 5));
        if before(deadline, self.core.releases.finished()).await.is_none() {
            tracing::warn!("some lock releases are unconfirmed; those locks end at their `ttl`");
        }
    }

    /// Who holds `key`, or `None` if it is free.
    ///
    /// # Errors
    ///
    /// `Unavailable`, `Config`, or `InvalidInput` for a bad key.
    pub async fn inspect(&self, key: impl AsRef<str>) -> Result<Option<LockInfo>, LockError> {
        let (key, core) = (key.as_ref(), &self.core);
        let full = require_runtime().and_then(|_| core.full(key))?;
        let info = retry::once(|| core.backend.inspect(&full))
            .await
            .map_err(|error| error.for_key(key))?;
        Ok(info.map(|info| LockInfo { key: key.into(), ..info }))
    }

    /// Every lock under this client's prefix, in key order. It scans the database, on every shard.
    ///
    /// # Errors
    ///
    /// `Unavailable` or `Config`.
    pub async fn list(&self) -> Result<Vec<LockInfo>, LockError> {
        require_runtime()?;
        let mut keys = retry::once(|| self.core.backend.keys(&self.core.prefix)).await?;
        keys.sort_unstable();
        keys.dedup();
        let names: Vec<String> = keys
            .iter()
            .map(|key| self.core.short(key).to_owned())
            .filter(|name| check_key(name).is_ok())
            .collect();
        let found: Vec<_> =
            stream::iter(names).map(|name| self.inspect(name)).buffered(256).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Takes `key` from its holders and gives it to the next waiter. False if nobody held it.
    ///
    /// A holder gets `Lost` at its next renewal, and runs beside the new one until then.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the key holds data or another library's lock, which is left alone.
    /// After `Unavailable`, inspect before you try again: a repeat could remove the next holder.
    pub async fn force_release(&self, key: impl AsRef<str>) -> Result<bool, LockError> {
        let key = key.as_ref();
        let full = self.core.full(key)?;
        // This request is never repeated, so the connection is tried first.
        let forcing = async {
            self.inspect(key).await?;
            self.core.backend.force_release(&full).await
        };
        let released = forcing.await.map_err(|error| error.for_key(key))?;
        if released {
            tracing::warn!(key, "lock released by force");
        }
        Ok(released)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("prefix", &self.core.prefix).finish_non_exhaustive()
    }
}

static DEFAULT: OnceCell<Client> = OnceCell::new();

/// Sets the client that the attribute uses when it has no `client` option. Without this call, that
/// is the one that the environment variable `LOCKATTR_URL` names.
///
/// # Errors
///
/// `Config` if there already is a default client: two would not exclude each other.
pub fn init(client: Client) -> Result<(), LockError> {
    DEFAULT.set(client).map_err(|_| {
        LockError::config("the default client is already set, by an earlier `init` or by a call that read LOCKATTR_URL")
    })
}

pub(crate) fn default<'a>() -> Result<&'a Client> {
    DEFAULT.get_or_try_init(|| {
        match std::env::var_os("LOCKATTR_URL").filter(|url| !url.is_empty()) {
            Some(url) => Client::open(&url.to_string_lossy())
                .map_err(|error| LockError::config(format!("LOCKATTR_URL: {}", error.cause()))),
            None => Err(LockError::config(
                "there is no client: call `lockattr::init`, or set LOCKATTR_URL",
            )),
        }
    })
}
