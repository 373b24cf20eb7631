//! Any backend behind one face, for the suites that run on all of them.

use lockattr::{Client, ClientBuilder, Protocol};

use crate::{Cluster, PgBouncer, Postgres, Sentinels, Server, Twemproxy};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Topology {
    Memory,
    Single,
    /// One primary, whose replica must acknowledge.
    Replicated,
    Sentinel,
    Cluster,
    Quorum,
    Redisson,
    /// One server, with `protocol=resp2`.
    Resp2,
    OneNodeCluster,
    Twemproxy,
    Postgres,
    /// PostgreSQL behind it, in transaction mode.
    PgBouncer,
}

pub enum Deployment {
    Memory(Client),
    Servers(Topology, Vec<Server>),
    Sentinel(Sentinels),
    Cluster(Cluster),
    Twemproxy(Twemproxy),
    /// The primary, and any standby.
    Postgres(Vec<Postgres>),
    PgBouncer(PgBouncer, Postgres),
}

impl Topology {
    /// A client for this topology at these URLs.
    pub fn builder(self, urls: &[String]) -> ClientBuilder {
        match self {
            Self::Quorum => Client::quorum_builder(urls),
            Self::Replicated => Client::builder(&urls[0]).replicas(1),
            Self::Redisson => Client::builder(&urls[0]).protocol(Protocol::Redisson),
            Self::Resp2 => Client::builder(format!("{}?protocol=resp2", urls[0])),
            _ => Client::builder(&urls[0]),
        }
    }
}

impl Deployment {
    pub fn start(topology: Topology) -> Self {
        match topology {
            Topology::Memory => Self::Memory(Client::in_memory()),
            Topology::OneNodeCluster => Self::Servers(topology, vec![Server::one_node_cluster("")]),
            Topology::Twemproxy => Self::Twemproxy(Twemproxy::start()),
            Topology::Postgres => Self::Postgres(vec![Postgres::start()]),
            Topology::PgBouncer => {
                let server = Postgres::start();
                Self::PgBouncer(PgBouncer::to(&server), server)
            }
            Topology::Single | Topology::Redisson | Topology::Resp2 => {
                Self::Servers(topology, vec![Server::start()])
            }
            Topology::Replicated => {
                let primary = Server::start();
                let replica = primary.replica();
                Self::Servers(topology, vec![primary, replica])
            }
            Topology::Quorum => Self::Servers(topology, (0..3).map(|_| Server::start()).collect()),
            Topology::Sentinel => Self::Sentinel(Sentinels::start(1)),
            Topology::Cluster => Self::Cluster(Cluster::start(true)),
        }
    }

    pub fn topology(&self) -> Topology {
        match self {
            Self::Memory(_) => Topology::Memory,
            Self::Servers(topology, _) => *topology,
            Self::Sentinel(_) => Topology::Sentinel,
            Self::Cluster(_) => Topology::Cluster,
            Self::Twemproxy(_) => Topology::Twemproxy,
            Self::Postgres(_) => Topology::Postgres,
            Self::PgBouncer(..) => Topology::PgBouncer,
        }
    }

    pub fn urls(&self) -> Vec<String> {
        match self {
            Self::Memory(_) => vec!["memory://".into()],
            Self::Servers(_, servers) => servers.iter().map(Server::url).collect(),
            Self::Sentinel(sentinels) => vec![sentinels.url()],
            Self::Cluster(cluster) => vec![cluster.url()],
            Self::Twemproxy(proxy) => vec![proxy.url()],
            Self::Postgres(servers) => vec![servers[0].url()],
            Self::PgBouncer(pooler, _) => vec![pooler.url()],
        }
    }

    pub fn postgres(&self) -> Option<&Postgres> {
        match self {
            Self::Postgres(servers) => servers.first(),
            Self::PgBouncer(_, server) => Some(server),
            _ => None,
        }
    }

    /// All that is stored of locks, on any server.
    pub fn keys(&self) -> Vec<String> {
        self.servers()
            .iter()
            .flat_map(Server::keys)
            .chain(self.postgres().into_iter().flat_map(Postgres::keys))
            .collect()
    }

    /// For each server.
    pub fn cpu_seconds(&self) -> Vec<f64> {
        self.servers()
            .iter()
            .map(Server::cpu_seconds)
            .chain(self.postgres().map(Postgres::cpu_seconds))
            .collect()
    }

    /// Its Redis servers.
    pub fn servers(&self) -> &[Server] {
        match self {
            Self::Memory(_) | Self::Postgres(_) | Self::PgBouncer(..) => &[],
            Self::Servers(_, servers)
            | Self::Sentinel(Sentinels { servers, .. })
            | Self::Twemproxy(Twemproxy { shards: servers, .. })
            | Self::Cluster(Cluster { nodes: servers }) => servers,
        }
    }

    /// A rival of every other client with this prefix.
    pub fn client(&self, prefix: &str) -> Client {
        match self {
            Self::Memory(client) => client.clone(),
            _ => self.topology().builder(&self.urls()).prefix(prefix).build().unwrap(),
        }
    }
}
