//! Finds the primary through sentinels, and keeps watching.
//!
//! The redis crate asks only when it connects. That misses a planned failover, after which the old
//! primary keeps its connections and accepts writes for several seconds.
//!
//! Each sentinel is asked by a task of its own, so that a frozen one delays nothing. The sentinels
//! in the URL are always watched, and the others for as long as any sentinel names them.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::context::{Acks, Context, News};
use super::node::Node;
use super::replicas::Census;
use super::request::Request;
use super::topology::Topology;
use super::url::Address;
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::locked;

/// How often each sentinel is asked for the primary. A failover is then seen well within one I/O timeout.
const POLL: Duration = Duration::from_millis(250);

/// How long a report has a vote. It spans four polls, so one slow answer does not cost a sentinel its vote.
const FRESH: Duration = Duration::from_secs(1);

/// How often a sentinel is asked who it is, and who the others are. Only an operator changes that.
const ROLL_CALL: Duration = Duration::from_secs(5);

/// After this long unconfirmed, an epoch stops outranking lower ones: the sentinels may be new.
const EPOCH_LIFE: Duration = Duration::from_secs(10);

pub(super) struct Sentinel {
    seeds: Vec<Address>,
    name: Arc<str>,
    /// For the sentinels, and for the servers.
    watching: Arc<Context>,
    context: Arc<Context>,
    view: Mutex<View>,
    heard: Notify,
    started: Once,
}

#[derive(Default)]
struct View {
    primary: Option<Primary>,
    watchers: BTreeMap<Address, Watcher>,
}

struct Primary {
    node: Arc<Node>,
    epoch: u64,
    confirmed: Instant,
}

#[derive(Default)]
struct Watcher {
    last: Option<Result<Report>>,
    /// One sentinel can have two addresses, and must not vote twice.
    id: Option<String>,
    /// The other sentinels, by id.
    peers: Vec<(String, Address)>,
}

struct Report {
    at: Instant,
    address: Address,
    epoch: u64,
    is_primary_up: bool,
    sentinels: usize,
    healthy_replicas: usize,
    listed_replicas: usize,
}

type Fields = HashMap<String, String>;

fn field<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).map_or("", String::as_str)
}

fn is_up(fields: &Fields) -> bool {
    !["down", "disconnected"].iter().any(|flag| field(fields, "flags").contains(flag))
}

impl Report {
    fn read(
        primary: &Fields,
        (host, port): (String, u16),
        mut replicas: Vec<Fields>,
        at: Instant,
    ) -> Self {
        let is_primary = |server: &Fields| {
            field(server, "ip") == host && field(server, "port") == port.to_string()
        };
        let promoted = replicas.iter().position(is_primary).map(|at| replicas.remove(at));
        let is_healthy =
            |replica: &&Fields| is_up(replica) && field(replica, "master-link-status") == "ok";
        Self {
            at,
            epoch: field(primary, "config-epoch").parse().unwrap_or(0),
            is_primary_up: is_up(promoted.as_ref().unwrap_or(primary)),
            sentinels: field(primary, "num-other-sentinels")
                .parse()
                .unwrap_or(0_usize)
                .saturating_add(1),
            healthy_replicas: replicas.iter().filter(is_healthy).count(),
            listed_replicas: replicas.len(),
            address: Address::Tcp(host, port),
        }
    }
}

impl Sentinel {
    pub(super) fn new(
        seeds: &[Address],
        watching: Arc<Context>,
        name: &str,
        context: Arc<Context>,
    ) -> Arc<Self> {
        let (view, heard, started) = (Mutex::default(), Notify::new(), Once::new());
        Arc::new(Self {
            seeds: seeds.into(),
            name: name.into(),
            watching,
            context,
            view,
            heard,
            started,
        })
    }

    fn request(&self, what: &str) -> Request {
        Request::command("SENTINEL", &what.into()).arg(&self.name)
    }

    async fn ask(&self, sentinel: &Arc<Node>) -> Result<Report> {
        let counts_replicas = self.context.acks == Acks::Connected;
        // The epoch first, so that the address is at least as new. `MASTER` has an address too,
        // but changes it only at the end of a failover.
        let at = Instant::now();
        let (primary, address, replicas): (Fields, Option<(String, u16)>, Vec<Fields>) = tokio::try_join!(
            biased;
            sentinel.ask(self.request("MASTER")),
            sentinel.ask(self.request("GET-MASTER-ADDR-BY-NAME")),
            async { if counts_replicas { sentinel.ask(self.request("REPLICAS")).await } else { Ok(Vec::new()) } },
        )?;
        let address = address.ok_or_else(|| LockError::config("it knows no such primary"))?;
        Ok(Report::read(&primary, address, replicas, at))
    }

    async fn call_roll(self: &Arc<Self>, sentinel: &Arc<Node>) -> Result<()> {
        let id = sentinel.ask(Request::command("SENTINEL", &"MYID".into()));
        let (id, peers): (String, Vec<Fields>) =
            tokio::try_join!(biased; id, sentinel.ask(self.request("SENTINELS")))?;
        let peer = |peer: &Fields| {
            let address = Address::Tcp(field(peer, "ip").into(), field(peer, "port").parse().ok()?);
            Some((field(peer, "runid").to_owned(), address))
        };
        let peers: Vec<_> = peers.iter().filter_map(peer).collect();
        let mut view = locked(&self.view);
        for (id, address) in &peers {
            if view.watchers.values().all(|watcher| watcher.id.as_ref() != Some(id)) {
                self.start_watching(&mut view, address);
            }
        }
        if let Some(watcher) = view.watchers.get_mut(sentinel.address()) {
            (watcher.id, watcher.peers) = (Some(id), peers);
        }
        Ok(())
    }

    fn start_watching(self: &Arc<Self>, view: &mut View, address: &Address) {
        if !view.watchers.contains_key(address) {
            view.watchers.insert(address.clone(), Watcher::default());
            env::spawn_background(watch(
                Arc::downgrade(self),
                Node::new(address.clone(), &self.watching),
            ));
        }
    }

    /// False once the sentinel is no longer worth watching.
    fn take_in(&self, from: &Address, report: Result<Report>) -> bool {
        let mut view = locked(&self.view);
        let is_named = |watcher: &Watcher| watcher.peers.iter().any(|(_, address)| address == from);
        let id = view.watchers.get(from).and_then(|watcher| watcher.id.as_ref());
        let is_seed_too = self.seeds.iter().any(|seed| {
            id.is_some() && view.watchers.get(seed).is_some_and(|seed| seed.id.as_ref() == id)
        });
        if !self.seeds.contains(from) && (is_seed_too || !view.watchers.values().any(is_named)) {
            view.watchers.remove(from);
            return false;
        }
        let mut failover = None;
        if let Ok(Report { address, epoch, .. }) = &report
            && view
                .primary
                .as_ref()
                .is_none_or(|known| *epoch >= known.epoch || known.confirmed.elapsed() > EPOCH_LIFE)
        {
            let node = match view.primary.take() {
                Some(known) if known.node.address() == address => known.node,
                known => {
                    failover = known.map(|_| address.to_string());
                    Node::new(address.clone(), &self.context)
                }
            };
            view.primary = Some(Primary { node, epoch: *epoch, confirmed: Instant::now() });
        }
        view.watchers.entry(from.clone()).or_default().last = Some(report);
        if let Some(primary) = &view.primary {
            primary.node.expect_replicas(&view.census(primary.node.address()));
        }
        drop(view);
        if let Some(primary) = failover {
            (self.context.listener)(News::Disrupted);
            env::report(move || tracing::info!(%primary, "following a failover"));
        }
        self.heard.notify_waiters();
        true
    }

    /// `None` while a sentinel has yet to answer.
    fn outcome(&self) -> Option<Result<()>> {
        let view = locked(&self.view);
        if view.primary.is_some() {
            return Some(Ok(()));
        }
        let failures = view.watchers.values().map(|watcher| watcher.last.as_ref()?.as_ref().err());
        let failures: Vec<&LockError> = failures.collect::<Option<_>>()?;
        let error = failures.into_iter().max_by_key(|error| error.kind() == ErrorKind::Config)?;
        let cause = format!("no sentinel gave the primary: {}", error.cause());
        Some(Err(error.reworded(error.kind(), cause).privately(format_args!("{:?}", self.name))))
    }
}

impl View {
    /// A sentinel that has lost the primary may be about to replace it, and so has no vote.
    fn census(&self, primary: &Address) -> Census {
        let mut census = Census { counts: Vec::new(), observers: 1, listed: 0 };
        let mut voted = Vec::new();
        for watcher in self.watchers.values() {
            let Some(Ok(report)) = &watcher.last else { continue };
            if report.address != *primary || report.at.elapsed() > FRESH {
                continue;
            }
            census.observers = census.observers.max(report.sentinels);
            census.listed = census.listed.max(report.listed_replicas);
            if report.is_primary_up && !voted.contains(&&watcher.id) {
                voted.extend(watcher.id.is_some().then_some(&watcher.id));
                census.counts.push(report.healthy_replicas);
            }
        }
        census
    }
}

/// It ends with the client.
async fn watch(topology: Weak<Sentinel>, sentinel: Arc<Node>) {
    let mut next_roll_call = Instant::now();
    while let Some(topology) = topology.upgrade() {
        let roll_call = async {
            // A user who may not ask this has only the sentinels in the URL.
            if next_roll_call <= Instant::now()
                && !topology
                    .call_roll(&sentinel)
                    .await
                    .is_err_and(|error| error.kind() == ErrorKind::Unavailable)
            {
                next_roll_call = Instant::now() + ROLL_CALL;
            }
        };
        let ((), report) = tokio::join!(biased; roll_call, topology.ask(&sentinel));
        if !topology.take_in(sentinel.address(), report) {
            return;
        }
        drop(topology);
        sleep(POLL).await;
    }
}

impl Topology for Arc<Sentinel> {
    fn route(&self, _key: &str) -> Option<Arc<Node>> {
        locked(&self.view).primary.as_ref().map(|primary| primary.node.clone())
    }

    fn primaries(&self) -> Vec<Arc<Node>> {
        self.route("").into_iter().collect()
    }

    fn discover(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            env::start_background()?;
            self.started.call_once(|| {
                let mut view = locked(&self.view);
                self.seeds.iter().for_each(|seed| self.start_watching(&mut view, seed));
            });
            loop {
                let heard = pin!(self.heard.notified());
                if let Some(outcome) = self.outcome() {
                    return outcome;
                }
                heard.await;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::seeded;
    use proptest::prelude::*;

    fn fields() -> impl Strategy<Value = Fields> {
        let name = "ip|port|flags|master-link-status|config-epoch|num-other-sentinels";
        prop::collection::hash_map(name, "h|1|ok|s_down|-1|18446744073709551615|\\PC{0,4}", 0..6)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_fields_give_a_consistent_report(primary in fields(), replicas in prop::collection::vec(fields(), 0..4)) {
            let is_promoted = replicas.iter().any(|server| field(server, "ip") == "h" && field(server, "port") == "1");
            let others = replicas.len() - usize::from(is_promoted);
            let report = Report::read(&primary, ("h".into(), 1), replicas, Instant::now());
            prop_assert_eq!((report.address, report.listed_replicas), (Address::Tcp("h".into(), 1), others));
            prop_assert!(report.healthy_replicas <= others && report.sentinels >= 1);
        }
    }
}
