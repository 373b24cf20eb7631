//! What a client's builder says about its backend.

use std::sync::Arc;
use std::time::Duration;

use super::Provider;
use crate::types::key::Prefix;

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

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Credentials {
    pub(crate) user: String,
    pub(crate) password: String,
}

#[cfg(feature = "tls")]
#[derive(Clone, Default)]
pub(crate) struct Certificates {
    /// In PEM, as is `identity`.
    pub(crate) roots: Option<Vec<u8>>,
    /// A certificate chain and its private key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
    pub(crate) server_name: Option<String>,
}

#[cfg(feature = "tls")]
impl Certificates {
    pub(super) fn is_any(&self) -> bool {
        self.roots.is_some() || self.identity.is_some() || self.server_name.is_some()
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) urls: Vec<String>,
    pub(crate) is_quorum: bool,
    pub(crate) prefix: Option<String>,
    pub(crate) hides_keys: bool,
    pub(crate) protocol: Protocol,
    pub(crate) io_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) replicas: Option<usize>,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) provider: Option<Arc<Provider>>,
    #[cfg(feature = "sentinel")]
    pub(crate) sentinel_credentials: Option<Credentials>,
    #[cfg(feature = "tls")]
    pub(crate) tls: Certificates,
}

impl Settings {
    pub(crate) fn prefix(&self) -> Prefix {
        Prefix::new(self.prefix.as_deref().unwrap_or_default(), self.hides_keys)
    }

    pub(crate) fn new(urls: Vec<String>, is_quorum: bool) -> Self {
        Self {
            urls,
            is_quorum,
            prefix: None,
            hides_keys: false,
            protocol: Protocol::Native,
            io_timeout: Duration::from_secs(1),
            connect_timeout: Duration::from_secs(1),
            replicas: None,
            credentials: None,
            provider: None,
            #[cfg(feature = "sentinel")]
            sentinel_credentials: None,
            #[cfg(feature = "tls")]
            tls: Certificates::default(),
        }
    }
}
