//! From a URL and settings to a `Net`.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use redis::{ProtocolVersion, RedisConnectionInfo};

use super::node::Node;
use super::url::{self, Address, Shape, Url};
use super::{Net, Topology};
use crate::backend::{Credentials, Settings};
use crate::types::error::{LockError, Result};

/// How many replicas must have a write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Acks {
    None,
    Exactly(usize),
    Connected,
}

/// A checked URL with its settings.
pub(crate) struct Plan {
    url: Url,
    settings: Settings,
}

/// Takes a channel and a message.
type Listener = Box<dyn Fn(&str, &str) + Send + Sync>;

/// What all the servers of one deployment share.
pub(super) struct Context {
    pub(super) io_timeout: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) acks: Acks,
    pub(super) is_cluster: bool,
    pub(super) listener: Listener,
    pub(super) eviction_warned: AtomicBool,
    pub(super) login: RedisConnectionInfo,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<crate::backend::settings::Certificates>,
}

impl Plan {
    pub(crate) fn new(url: &str, settings: &Settings) -> Result<Self> {
        let url = url::parse(url).map_err(LockError::config)?;
        #[cfg(feature = "tls")]
        super::tls::check(&settings.tls, url.tls)?;
        Ok(Self { url, settings: settings.clone() })
    }

    pub(crate) fn single_server(&self) -> Option<String> {
        self.url
            .addresses
            .first()
            .filter(|_| self.url.shape == Shape::Single)
            .map(Address::to_string)
    }

    pub(crate) fn waits_for_replicas(&self) -> bool {
        self.acks() != Acks::None
    }

    fn acks(&self) -> Acks {
        match self.settings.replicas {
            None if self.url.shape != Shape::Single => Acks::Connected,
            None | Some(0) => Acks::None,
            Some(count) => Acks::Exactly(count),
        }
    }

    pub(crate) fn open(self, listener: impl Fn(&str, &str) + Send + Sync + 'static) -> Net {
        let credentials = self.settings.credentials.as_ref().or(self.url.credentials.as_ref());
        let mut context = self.context(credentials, self.url.database, Box::new(listener));
        #[cfg(feature = "cluster")]
        {
            context.is_cluster = self.url.shape == Shape::Cluster;
        }
        context.acks = self.acks();
        let (is_cluster, context) = (context.is_cluster, Arc::new(context));
        let topology: Arc<dyn Topology> = match &self.url.shape {
            Shape::Single => Arc::new(Node::new(self.url.addresses[0].clone(), &context)),
            #[cfg(feature = "cluster")]
            Shape::Cluster => Arc::new(super::cluster::Cluster::new(&self.url.addresses, context)),
            #[cfg(feature = "sentinel")]
            Shape::Sentinel(name) => {
                let watchers = self.context(
                    self.settings.sentinel_credentials.as_ref(),
                    0,
                    Box::new(|_, _| ()),
                );
                // Sentinels store no locks.
                let watchers =
                    Arc::new(Context { eviction_warned: AtomicBool::new(true), ..watchers });
                Arc::new(super::sentinel::Sentinel::new(
                    &self.url.addresses,
                    watchers,
                    name,
                    context,
                ))
            }
        };
        Net { topology, is_cluster }
    }

    fn context(
        &self,
        credentials: Option<&Credentials>,
        database: i64,
        listener: Listener,
    ) -> Context {
        // RESP3 carries wake-ups on the same connection as requests.
        let mut login = RedisConnectionInfo::default()
            .set_protocol(ProtocolVersion::RESP3)
            .set_db(database)
            .set_skip_set_lib_name();
        if let Some(Credentials { user, password }) = credentials {
            login = login
                .set_username(if user.is_empty() { "default" } else { user })
                .set_password(password);
        }
        Context {
            io_timeout: self.settings.io_timeout,
            connect_timeout: self.settings.connect_timeout,
            acks: Acks::None,
            is_cluster: false,
            listener,
            eviction_warned: AtomicBool::new(false),
            login,
            #[cfg(feature = "tls")]
            tls: self.url.tls.then(|| self.settings.tls.clone()),
        }
    }
}
