//! Routes keys to the shards of a cluster.
//!
//! The redis crate's cluster client sends a request again after a broken connection, unseen, and
//! its one setting against that also stops it following redirects. It does not say whether a
//! request left, and it drops a channel whose slot moves. A lock must know of each, so only routing
//! is done here, over the same connections as for a single server.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};
use futures_util::stream::{FuturesUnordered, StreamExt};
use redis::Value;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::context::{Acks, Context};
use super::node::Node;
use super::replicas::Census;
use super::request::{Request, parse};
use super::slot;
use super::topology::Topology;
use super::url::Address;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::locked;

/// The least and the most time between two readings of the slot map, while the client is in use. The least
/// keeps a burst of failures from flooding the nodes, and the most finds a failover well within one I/O
/// timeout.
const REFRESH: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(500)];

/// How long one node has to give the map before all are asked. A healthy one takes far less.
const ONE_NODE: Duration = Duration::from_millis(100);

pub(super) struct Cluster {
    seeds: Vec<Address>,
    context: Arc<Context>,
    view: Mutex<View>,
    stale: Arc<Notify>,
    refreshed: Notify,
    started: Once,
}

#[derive(Default)]
struct View {
    /// Seeds, primaries and replicas: any of them may be the last that answers.
    nodes: BTreeMap<Address, Arc<Node>>,
    /// First slot, last slot and owner, sorted.
    ranges: Vec<(u16, u16, Arc<Node>)>,
    /// Redirects since `ranges` was read.
    moved: HashMap<u16, Arc<Node>>,
    names: HashMap<u16, Arc<str>>,
    failure: Option<LockError>,
    /// A key has been routed since `ranges` was read.
    is_used: bool,
    /// Nothing reads the map until a key is routed.
    is_resting: bool,
}

struct Shard {
    slots: (u16, u16),
    primary: Address,
    replicas: Vec<Address>,
    connected_replicas: usize,
}

impl View {
    fn node(&mut self, address: Address, context: &Arc<Context>) -> Arc<Node> {
        self.nodes
            .entry(address)
            .or_insert_with_key(|address| Node::new(address.clone(), context))
            .clone()
    }
}

/// A node that does not know its own host name leaves it out.
fn address(host: &str, port: u16, asked: &Address) -> Address {
    match asked {
        Address::Tcp(own, _) if host.is_empty() || host == "?" => Address::Tcp(own.clone(), port),
        _ => Address::Tcp(host.trim_matches(['[', ']']).into(), port),
    }
}

/// Reads the replies of `asked` to `CLUSTER SLOTS` and `CLUSTER NODES`.
fn shards(ranges: Vec<Vec<Value>>, links: &str, asked: &Address) -> Result<Vec<Shard>> {
    let is_connected = |id: &str| {
        links.lines().any(|line| {
            line.starts_with(id) && line.contains(" connected") && !line.contains("fail?")
        })
    };

    let mut shards = Vec::new();
    for range in ranges {
        let mut fields = range.into_iter();
        let mut bound = || parse::<u16>(fields.next().unwrap_or(Value::Nil));
        let slots = (bound()?, bound()?);
        let mut members = Vec::new();
        for member in fields {
            let known = parse::<Vec<Value>>(member)?.into_iter().take(3).collect();
            let (host, port, id): (Option<String>, u16, String) = parse(Value::Array(known))?;
            members.push((address(&host.unwrap_or_default(), port, asked), is_connected(&id)));
        }
        if let Some(((primary, _), replicas)) = members.split_first() {
            shards.push(Shard {
                slots,
                primary: primary.clone(),
                connected_replicas: replicas
                    .iter()
                    .filter(|(_, is_connected)| *is_connected)
                    .count(),
                replicas: replicas.iter().map(|(address, _)| address.clone()).collect(),
            });
        }
    }
    if shards.is_empty() {
        Err(LockError::unavailable("a node knows of no slots").privately(asked))
    } else {
        Ok(shards)
    }
}

impl Cluster {
    pub(super) fn new(seeds: &[Address], context: Arc<Context>) -> Arc<Self> {
        let mut view = View::default();
        for seed in seeds {
            view.node(seed.clone(), &context);
        }
        Arc::new(Self {
            seeds: seeds.into(),
            context,
            view: Mutex::new(view),
            stale: Arc::default(),
            refreshed: Notify::new(),
            started: Once::new(),
        })
    }

    async fn ask(&self, node: &Arc<Node>) -> Result<Vec<Shard>> {
        let request = |what: &str| Request::command("CLUSTER", &what.into());
        let ranges: Vec<Vec<Value>> = node.ask(request("SLOTS")).await?;
        // `SLOTS` lists a dead replica until the cluster agrees that it has failed.
        let links: String = if self.context.acks == Acks::Connected {
            node.ask(request("NODES")).await?
        } else {
            String::new()
        };
        shards(ranges, &links, node.address())
    }

    /// If one node's map would lower a count of replicas, the maps of all the primaries that
    /// answer, and how many primaries there are.
    async fn second_opinions(&self, shards: &[Shard]) -> Option<(Vec<Vec<Shard>>, usize)> {
        let is_lower = |shard: &Shard| {
            let expected = self.primary_of(shard).expected_replicas();
            shard.connected_replicas < expected.unwrap_or(shard.replicas.len())
        };
        if self.context.acks != Acks::Connected || !shards.iter().any(is_lower) {
            return None;
        }
        Some(self.ask_primaries(shards).await)
    }

    /// The maps of those that answer in time, and how many primaries there are.
    async fn ask_primaries(&self, shards: &[Shard]) -> (Vec<Vec<Shard>>, usize) {
        let primaries: BTreeMap<_, _> =
            shards.iter().map(|shard| (&shard.primary, self.primary_of(shard))).collect();
        let maps: FuturesUnordered<_> = primaries.values().map(|node| self.ask(node)).collect();
        let maps: Vec<_> = maps.take_until(sleep(REFRESH[1])).collect().await;
        (maps.into_iter().flatten().collect(), primaries.len())
    }

    fn primary_of(&self, shard: &Shard) -> Arc<Node> {
        locked(&self.view).node(shard.primary.clone(), &self.context)
    }

    async fn refresh(&self) {
        let nodes: Vec<Arc<Node>> = locked(&self.view).nodes.values().cloned().collect();
        let Some(first) = nodes.get(env::random() as usize % nodes.len().max(1)) else { return };
        let shards = match timeout(ONE_NODE, self.ask(first)).await {
            Ok(Ok(shards)) => Ok(shards),
            _ => select_ok(nodes.iter().map(|node| Box::pin(self.ask(node))))
                .await
                .map(|(shards, _)| shards),
        };
        let is_first = locked(&self.view).ranges.is_empty();
        if let Ok(shards) = &shards
            && is_first
            && !self.context.earlier_scripts.is_empty()
        {
            // An earlier release may have used only one primary, so each is dialled before a key is routed.
            self.ask_primaries(shards).await;
        }
        let opinions = match &shards {
            Ok(shards) => self.second_opinions(shards).await,
            Err(_) => None,
        };
        let mut view = locked(&self.view);
        view.failure = shards.as_ref().err().cloned();
        if let Ok(mut shards) = shards {
            shards.sort_by_key(|shard| shard.slots);
            let is_member = |address: &Address| {
                shards
                    .iter()
                    .any(|shard| shard.primary == *address || shard.replicas.contains(address))
            };
            view.nodes.retain(|address, _| self.seeds.contains(address) || is_member(address));
            view.moved.clear();
            view.ranges.clear();
            for Shard { slots: (first, last), primary, replicas, connected_replicas } in shards {
                let seen = |shards: &Vec<Shard>| {
                    Some(shards.iter().find(|shard| shard.primary == primary)?.connected_replicas)
                };
                let listed = replicas.len();
                let census = match &opinions {
                    Some((maps, observers)) => Census {
                        counts: maps.iter().filter_map(seen).collect(),
                        observers: *observers,
                        listed,
                    },
                    None => Census { counts: vec![connected_replicas], observers: 1, listed },
                };
                for replica in replicas {
                    view.node(replica, &self.context);
                }
                let owner = view.node(primary, &self.context);
                owner.expect_replicas(&census);
                view.ranges.push((first, last, owner));
            }
        }
        drop(view);
        self.refreshed.notify_waiters();
    }
}

/// Ends with the client.
async fn watch(weak: Weak<Cluster>, stale: Arc<Notify>) {
    while let Some(topology) = weak.upgrade() {
        topology.refresh().await;
        drop(topology);
        sleep(REFRESH[0]).await;
        if timeout(REFRESH[1], stale.notified()).await.is_err() && comes_to_rest(&weak) {
            stale.notified().await;
        }
    }
}

fn comes_to_rest(cluster: &Weak<Cluster>) -> bool {
    cluster.upgrade().is_some_and(|cluster| {
        let mut view = locked(&cluster.view);
        view.is_resting = !std::mem::take(&mut view.is_used);
        view.is_resting
    })
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stale.notify_one();
    }
}

impl Topology for Arc<Cluster> {
    fn route(&self, key: &str) -> Option<Arc<Node>> {
        let (slot, mut view) = (slot::of(key), locked(&self.view));
        view.is_used = true;
        if std::mem::take(&mut view.is_resting) {
            self.suspect();
        }
        let range = view.ranges.get(view.ranges.partition_point(|(_, last, _)| *last < slot));
        let owner = range.filter(|(first, ..)| *first <= slot).map(|(.., owner)| owner);
        view.moved.get(&slot).or(owner).cloned()
    }

    fn primaries(&self) -> Vec<Arc<Node>> {
        let view = locked(&self.view);
        let owns_slots =
            |node: &&Arc<Node>| view.ranges.iter().any(|(.., owner)| Arc::ptr_eq(owner, node));
        view.nodes.values().filter(owns_slots).cloned().collect()
    }

    fn discover(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            env::start_background()?;
            self.route("");
            let refreshed = pin!(self.refreshed.notified());
            self.started.call_once(|| {
                env::spawn_background(watch(Arc::downgrade(self), self.stale.clone()))
            });
            if locked(&self.view).ranges.is_empty() {
                self.suspect();
                refreshed.await;
            }
            let view = locked(&self.view);
            let failure = view.failure.as_ref().filter(|_| view.ranges.is_empty());
            failure.map_or(Ok(()), |error| Err(error.retold()))
        })
    }

    fn suspect(&self) {
        self.stale.notify_one();
    }

    fn follow(&self, from: &Node, key: &str, to: &str, for_good: bool) -> Result<Arc<Node>> {
        let target = to
            .rsplit_once(':')
            .and_then(|(host, port)| Some(address(host, port.parse().ok()?, from.address())));
        let target = target.ok_or_else(|| {
            LockError::unavailable("a node redirected to no valid address")
                .privately(format_args!("{} named {to:?}", from.address()))
        })?;
        let mut view = locked(&self.view);
        let node = view.node(target, &self.context);
        if for_good {
            view.moved.insert(slot::of(key), node.clone());
        }
        Ok(node)
    }

    fn one_on_each(&self, base: &str) -> Vec<String> {
        let view = locked(&self.view);
        let slots: BTreeMap<_, _> =
            view.ranges.iter().map(|(first, _, owner)| (owner.address(), *first)).collect();
        slots.into_values().map(|slot| slot::name_in(slot, base)).collect()
    }

    /// One client has one `base`, so the slot alone finds a name again.
    fn beside(&self, key: &str, base: &Arc<str>) -> Arc<str> {
        let slot = slot::of(key);
        locked(&self.view)
            .names
            .entry(slot)
            .or_insert_with(|| slot::name_in(slot, base).into())
            .clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::{any_reply, bulk, damaged, seeded};
    use proptest::prelude::*;

    fn slot_map((first, last): (u16, u16), host: &str, port: u16) -> Value {
        let number = |number: u16| Value::Int(number.into());
        let member = |id| Value::Array(vec![bulk(host), number(port), bulk(id), Value::Nil]);
        let range = vec![number(first), number(last), member("primary"), member("replica")];
        Value::Array(vec![Value::Array(range)])
    }

    fn read(slots: Value, links: &str) -> Result<Vec<Shard>> {
        shards(parse(slots)?, links, &Address::Tcp("asked".into(), 1))
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_slot_map_reads_back(slots: (u16, u16), host in "[a-z0-9.:]{0,12}", port: u16, is_up: bool) {
            let links = format!("replica h:2@3 slave primary 0 0 1 {}", if is_up { "connected" } else { "disconnected" });
            let shard = read(slot_map(slots, &host, port), &links).unwrap().remove(0);
            let host = if host.is_empty() { "asked".into() } else { host };
            prop_assert_eq!((shard.slots, shard.primary), (slots, Address::Tcp(host, port)));
            prop_assert_eq!((shard.replicas.len(), shard.connected_replicas), (1, usize::from(is_up)));
        }

        #[test]
        fn a_damaged_map_is_refused_or_usable(path in prop::collection::vec(0..4_usize, 0..4), part in any_reply(), links in "\\PC{0,20}") {
            if let Ok(shards) = read(damaged(slot_map((0, 9), "h", 1), &path, part), &links) {
                prop_assert!(!shards.is_empty());
                prop_assert!(shards.iter().all(|shard| shard.connected_replicas <= shard.replicas.len()));
            }
        }
    }
}
