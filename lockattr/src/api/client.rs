//! The client.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{ClientBuilder, Guard};
use crate::backend::retry;
use crate::call::{self, Core};
use crate::env::{self, PerProcess};
use crate::types::error::{LockError, Result};
use crate::types::info::LockInfo;
use crate::types::options::Limit;

/// Where locks live. It is cheap to clone, and works from any number of runtimes.
///
/// | URL | Needs the feature |
/// |---|---|
/// | `redis://[user:password@]host[:port][/db]`, or `valkey://` | |
/// | `unix:///path/redis.sock[?db=1&user=u&pass=p]` | |
/// | `memory://` | |
/// | `redis+sentinel://[user:password@]h1:p,h2:p/NAME[/db]` | `sentinel` |
/// | `redis+cluster://[user:password@]h1:p,h2:p` | `cluster` |
/// | `postgres://[user:password@]host[:port]/database[?sslmode=require]`, as libpq reads it | `postgres` |
/// | `rediss://`, `rediss+sentinel://`, `rediss+cluster://` | also `tls` |
///
/// A Redis URL's query also takes `prefix`, `replicas`, `eviction=allow`, `protocol=resp2`, `sentinel_user`, `sentinel_pass`,
/// `tls_server_name` and `ssl_cert_reqs=none`. A call on the builder wins over the URL.
///
/// # After `fork`
///
/// The client works in the child, with an identity and connections of its own, from a runtime that the
/// child has built. Leases stay the parent's: in the child they give `Config`, and a drop releases nothing.
#[derive(Clone)]
pub struct Client(Arc<Cores>);

struct Cores {
    /// What a forked child builds its own core from.
    builder: ClientBuilder,
    cores: PerProcess<Arc<Core>>,
}

impl Client {
    pub(super) fn new(builder: ClientBuilder, core: Core) -> Self {
        env::note_runtime();
        Self(Arc::new(Cores { builder, cores: Arc::new(core).into() }))
    }

    pub(super) fn core(&self) -> Result<&Arc<Core>> {
        self.0.cores.get_or_try(|| self.0.builder.clone().open().map(Arc::new))
    }

    pub(crate) fn default_ttl(&self) -> Result<Duration> {
        Ok(self.core()?.defaults.ttl)
    }

    #[cfg(feature = "testing")]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Only the backend in memory makes no requests.
    pub(super) fn is_in_memory(&self) -> bool {
        self.core().is_ok_and(|core| core.backend().io_timeout().is_none())
    }

    /// For a request that takes no lock.
    pub(super) fn ready_core(&self) -> Result<&Arc<Core>> {
        let core = self.core()?;
        core.backend().admit(Limit::EXCLUSIVE).map(|()| core)
    }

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
        let builder = Self::builder("memory://");
        Self::new(builder.clone(), builder.in_memory())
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

    /// Takes up a lock that [`Guard::detach`] has left, in any process with the same server and
    /// prefix. The guard has that lock's keys, kind, `ttl` and `renew`, and a new token and fence.
    ///
    /// # Errors
    ///
    /// `Lost` for all but the first who tries a handle, and once its time has passed. `InvalidInput`
    /// for a malformed handle. After `Unavailable` the handle may be spent, and the lock released.
    pub async fn resume(&self, handle: impl AsRef<str>) -> Result<Guard, LockError> {
        let resuming: BoxFuture<_> = Box::pin(call::resume(self.core()?.clone(), handle.as_ref()));
        resuming.await.map(|(keeper, lease)| Guard::new(keeper, lease))
    }

    /// Connects, and tries on a key of its own all that this client's locks will need. So a wrong
    /// address or password, a missing right or a read-only server fails at start-up, and is named.
    ///
    /// # Errors
    ///
    /// `Unavailable` or `Config`.
    pub async fn ping(&self) -> Result<(), LockError> {
        let backend = self.ready_core()?.backend();
        retry::once(|| backend.clone().ping()).await.map_err(call::in_call_tree)
    }

    /// Waits for bodies with `on_cancel = "finish"`, and for the releases that are under way or being
    /// repeated, for at most five I/O timeouts: 5 s by default. It warns of what is left.
    ///
    /// Call it before the process exits. Locks that are still held stay held, and the client stays usable.
    pub async fn shutdown(&self) {
        if let Ok(core) = self.core() {
            core.shutdown().await;
        }
    }

    /// Waits up to `limit` for bodies with `on_cancel = "finish"`, for [`Retained`](crate::Retained)
    /// holds and for releases. True if none is left.
    ///
    /// New calls are still served, so stop taking requests first.
    pub async fn drain(&self, limit: Duration) -> bool {
        let Ok(core) = self.core() else { return true };
        core.drain(limit).await
    }

    /// Who holds `key`, or `None` if it is free.
    ///
    /// # Errors
    ///
    /// `Unavailable`, `Config`, or `InvalidInput` for a bad key.
    pub async fn inspect(&self, key: impl AsRef<str>) -> Result<Option<LockInfo>, LockError> {
        let (key, core) = (key.as_ref(), self.ready_core()?);
        let full = core.prefix().full(key)?;
        let info = retry::once(|| core.backend().inspect(&full))
            .await
            .map_err(|error| call::in_call_tree(error.for_key(key)))?;
        Ok(info.map(|info| LockInfo { key: key.into(), ..info }))
    }

    /// Every lock under this client's prefix, in key order. It scans the database, on every shard.
    ///
    /// # Errors
    ///
    /// `Unavailable` or `Config`.
    pub async fn list(&self) -> Result<Vec<LockInfo>, LockError> {
        self.list_some("", |_| true).await.map_err(call::in_call_tree)
    }

    pub(super) async fn list_some(
        &self,
        start: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<LockInfo>> {
        let core = self.ready_core()?;
        let start = [core.prefix().as_str(), start].concat();
        let mut keys = retry::once(|| core.backend().queries().keys(&start)).await?;
        keys.sort_unstable();
        keys.dedup();
        let names: Vec<String> = keys
            .iter()
            .map(|key| core.prefix().short(key).to_owned())
            .filter(|name| is_wanted(name) && core.prefix().full(&**name).is_ok())
            .collect();
        let found: Vec<_> =
            stream::iter(names).map(|name| self.inspect(name)).buffered(256).try_collect().await?;
        // Data can start as a lock does.
        let is_lock = |info: &LockInfo| info.holders.iter().all(|holder| holder.token().is_some());
        Ok(found.into_iter().flatten().filter(is_lock).collect())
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
        self.force(key.as_ref(), None).await
    }

    /// As [`force_release`](Self::force_release), for only the holder with this
    /// [token](crate::Holder::token). False if that is not there, so it is safe to repeat.
    ///
    /// # Errors
    ///
    /// `Unavailable`, `Config`, or `InvalidInput` for a bad key.
    pub async fn force_release_holder(
        &self,
        key: impl AsRef<str>,
        token: impl AsRef<str>,
    ) -> Result<bool, LockError> {
        self.force(key.as_ref(), Some(token.as_ref())).await
    }

    async fn force(&self, key: &str, only: Option<&str>) -> Result<bool> {
        let core = self.core()?;
        let full = core.prefix().full(key)?;
        // This request is never repeated, so the connection is tried first.
        let forcing = async {
            let holders = self.inspect(key).await?.map(|info| info.holders).unwrap_or_default();
            if only.is_some()
                && !holders
                    .iter()
                    .any(|holder| holder.token() == only && holder.time_left().is_some())
            {
                return Ok(false);
            }
            core.backend().force_release(&full, only).await
        };
        let released = forcing.await.map_err(|error| error.for_key(key).after_start())?;
        if released {
            let key = core.prefix().shown(&full).map(str::to_owned);
            env::report(move || tracing::warn!(key, "lock released by force"));
        }
        Ok(released)
    }
}

impl ClientBuilder {
    /// Checks the settings. The client connects on first use.
    ///
    /// # Errors
    ///
    /// `Config` for a bad URL, or a setting that the backend cannot honour. `InvalidInput` for a
    /// default `ttl` out of range.
    pub fn build(self) -> Result<Client, LockError> {
        Ok(Client::new(self.clone(), self.open()?))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("prefix", &self.core().map_or("", |core| core.prefix().as_str()))
            .finish_non_exhaustive()
    }
}
