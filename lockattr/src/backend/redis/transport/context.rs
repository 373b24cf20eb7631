//! The settings and findings that all the servers of one deployment share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::request::Purpose;
#[cfg(feature = "__rustls")]
use crate::backend::tls::Tls;
use crate::backend::{Credentials, Provider};
use crate::types::error::LockError;

/// How many replicas must have a write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Acks {
    None,
    Exactly(usize),
    Connected,
}

/// What a server's connections tell their client, apart from replies.
#[derive(Clone, Copy)]
pub(crate) enum News<'a> {
    Message {
        channel: &'a str,
        text: &'a str,
    },
    /// A connection has ended with its subscriptions.
    Unsubscribed,
    /// The server has hung up or been replaced, so it may have lost keys.
    Disrupted,
}

pub(crate) trait Listener: Fn(News<'_>) + Send + Sync + 'static {}
impl<F: Fn(News<'_>) + Send + Sync + 'static> Listener for F {}

pub(super) struct Context {
    pub(super) io_timeout: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) connection_age: Duration,
    pub(super) acks: Acks,
    pub(super) is_cluster: bool,
    /// The URL names one address, which may be a proxy's.
    pub(super) is_single: bool,
    pub(super) is_resp2: bool,
    pub(super) database: i64,
    pub(super) credentials: Option<Credentials>,
    pub(super) provider: Option<Arc<Provider>>,
    #[cfg(feature = "__rustls")]
    pub(super) tls: Option<Arc<Tls>>,
    pub(super) listener: Box<dyn Listener>,
    /// A subscription has been refused or left out.
    pub(super) lacks_wake_ups: AtomicBool,
    /// False for a sentinel.
    pub(super) stores_locks: bool,
    pub(super) allows_eviction: bool,
    /// The hashes of scripts whose presence shows processes that lock under another default prefix.
    pub(super) earlier_scripts: &'static [&'static str],
    /// Some server has known one of those scripts. That counts for all servers, since a prefix moves a key to another shard.
    /// The flag is never cleared, since a restart or a failover makes a server forget the scripts of processes that still run.
    pub(super) is_used_by_earlier: AtomicBool,
}

impl Context {
    /// Why a request with this purpose must not be sent to any of its servers.
    pub(super) fn objection(&self, purpose: Purpose) -> Option<LockError> {
        let is_refused =
            !matches!(purpose, Purpose::Upkeep) && self.is_used_by_earlier.load(Relaxed);
        is_refused.then(|| {
            LockError::config(
                "an earlier release of lockattr has used this server, and its default prefix was empty: \
                 add `?prefix=` to the URL to share locks with such processes, or `?prefix=lock:` if none is left",
            )
        })
    }
}
