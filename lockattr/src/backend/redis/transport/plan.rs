//! From a URL and settings to a `Net`.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::context::{Acks, Context, Listener};
use super::net::Net;
use super::node::Node;
use super::topology::Topology;
use super::url::{self, Address, Shape, Url};
use crate::backend::settings::Timeouts;
#[cfg(feature = "__rustls")]
use crate::backend::tls::{Proof, Tls};
use crate::backend::{Protocol, Settings};
use crate::types::error::{LockError, Result};

/// It keeps locks apart from the data that they guard, which is often stored under the same names.
const DEFAULT_PREFIX: &str = "lock:";

/// The lock scripts of the releases whose default prefix was empty.
const UNPREFIXED_RELEASES: [&str; 3] = [
    "e372d046eb3a92ab1059398d50fd211e3808b49a",
    "397f262fed3c124a468a237e438c08e3dbb94447",
    "85972073ca7bbd4546dd98a04912a1a018ac4abc",
];

/// A checked URL with its settings.
pub(crate) struct Plan {
    url: Url,
    settings: Settings,
    has_default_prefix: bool,
    #[cfg(feature = "__rustls")]
    tls: Option<Arc<Tls>>,
}

impl Plan {
    /// One for each URL. What the URLs say goes into `settings`, unless the builder has said it.
    pub(crate) fn all(settings: &mut Settings) -> Result<Vec<Self>> {
        let urls = settings
            .urls
            .iter()
            .map(|url| url::parse(url).map_err(LockError::config))
            .collect::<Result<Vec<_>>>()?;
        let mut prefixes = urls.iter().filter_map(|url| url.prefix.as_deref());
        if settings.prefix.is_none()
            && let Some(first) = prefixes.next()
        {
            if prefixes.any(|other| other != first) {
                return Err(LockError::config("the URLs name different prefixes"));
            }
            settings.prefix = Some(first.into());
        }
        // Redisson's own keys have no prefix.
        let has_default_prefix = settings.prefix.is_none() && settings.protocol == Protocol::Native;
        if has_default_prefix {
            settings.prefix = Some(DEFAULT_PREFIX.into());
        }
        settings.replicas = settings.replicas.or(urls.iter().filter_map(|url| url.replicas).max());
        settings.timeouts.fill(Timeouts {
            io: urls.iter().filter_map(|url| url.timeouts.io).max(),
            connect: urls.iter().filter_map(|url| url.timeouts.connect).max(),
        });
        let plan = |url| {
            Ok(Self {
                #[cfg(feature = "__rustls")]
                tls: tls(&url, settings)?,
                url,
                settings: settings.clone(),
                has_default_prefix,
            })
        };
        urls.into_iter().map(plan).collect()
    }

    pub(crate) fn single_server(&self) -> Option<String> {
        self.url
            .addresses
            .first()
            .filter(|_| self.url.shape == Shape::Single)
            .map(Address::to_string)
    }

    fn acks(&self) -> Acks {
        match self.settings.replicas {
            None if !self.settings.is_quorum => Acks::Connected,
            None | Some(0) => Acks::None,
            Some(count) => Acks::Exactly(count),
        }
    }

    pub(crate) fn open(self, listener: impl Listener) -> Net {
        let context = Arc::new(Context {
            acks: self.acks(),
            #[cfg(feature = "cluster")]
            is_cluster: self.url.shape == Shape::Cluster,
            database: self.url.database,
            credentials: self.settings.credentials.clone().or(self.url.credentials.clone()),
            provider: self.settings.provider.clone(),
            listener: Box::new(listener),
            is_single: self.url.shape == Shape::Single,
            stores_locks: true,
            allows_eviction: self.settings.allows_eviction || self.url.allows_eviction,
            earlier_scripts: if self.has_default_prefix { &UNPREFIXED_RELEASES } else { &[] },
            ..self.bare_context()
        });
        let topology: Arc<dyn Topology> = match &self.url.shape {
            Shape::Single => Arc::new(Node::new(self.url.addresses[0].clone(), &context)),
            #[cfg(feature = "cluster")]
            Shape::Cluster => {
                Arc::new(super::cluster::Cluster::new(&self.url.addresses, context.clone()))
            }
            #[cfg(feature = "sentinel")]
            Shape::Sentinel(name) => {
                let credentials = self
                    .settings
                    .sentinel_credentials
                    .clone()
                    .or(self.url.sentinel_credentials.clone());
                let watching = Arc::new(Context { credentials, ..self.bare_context() });
                Arc::new(super::sentinel::Sentinel::new(
                    &self.url.addresses,
                    watching,
                    name,
                    context.clone(),
                ))
            }
        };
        Net { topology, context }
    }

    /// For a server that stores no locks.
    fn bare_context(&self) -> Context {
        Context {
            io_timeout: self.settings.timeouts.io(),
            connect_timeout: self.settings.timeouts.connect(),
            connection_age: self.settings.connection_age,
            acks: Acks::None,
            is_cluster: false,
            is_single: false,
            is_resp2: self.url.is_resp2,
            database: 0,
            credentials: None,
            provider: None,
            #[cfg(feature = "__rustls")]
            tls: self.tls.clone(),
            listener: Box::new(|_| ()),
            lacks_wake_ups: AtomicBool::new(false),
            stores_locks: false,
            allows_eviction: true,
            earlier_scripts: &[],
            is_used_by_earlier: Default::default(),
        }
    }
}

#[cfg(feature = "__rustls")]
fn tls(url: &Url, settings: &Settings) -> Result<Option<Arc<Tls>>> {
    let mut given = settings.tls.clone();
    given.server_name = given.server_name.or_else(|| url.tls_server_name.clone());
    if !url.tls {
        let cause = "TLS certificates or a server name are set, but the URL is not encrypted: use rediss://";
        return if given.is_any() { Err(LockError::config(cause)) } else { Ok(None) };
    }
    let seeds = url.addresses.iter().filter_map(|address| match address {
        Address::Tcp(host, _) => Some(host.as_str()),
        Address::Unix(_) => None,
    });
    let proof = if url.is_insecure { Proof::Nothing } else { Proof::ChainAndName };
    let tls = Tls::new(&given, proof, &seeds.collect::<Vec<_>>())?;
    if url.is_insecure {
        crate::env::report(|| tracing::warn!("TLS certificates are not checked, as the URL asks"));
    }
    Ok(Some(Arc::new(tls)))
}
