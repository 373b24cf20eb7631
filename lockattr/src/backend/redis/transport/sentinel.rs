//! Finds the primary through sentinels, and keeps watching.
//!
//! The redis crate asks only when it connects. That misses a planned failover, after which the old
//! primary keeps its connections and accepts writes for several seconds.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::node::Node;
use super::plan::{Acks, Context};
use super::url::Address;
use super::{Request, Topology};
use crate::lease::watchdog;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::util::locked;

const POLL: Duration = Duration::from_millis(250);

/// After this long unconfirmed, an epoch stops outranking lower ones: the sentinels may be new.
const EPOCH_LIFE: Duration = Duration::from_secs(10);

pub(super) struct Sentinel {
    sentinels: Vec<Arc<Node>>,
    name: Arc<str>,
    context: Arc<Context>,
    view: Mutex<View>,
    heard: Notify,
    started: Once,
}

struct View {
    primary: Option<Primary>,
    /// Each sentinel's last failure.
    failures: Vec<Option<LockError>>,
}

struct Primary {
    node: Arc<Node>,
    epoch: u64,
    confirmed: Instant,
}

struct Report {
    address: Address,
    epoch: u64,
    replicas: usize,
}

type Fields = HashMap<String, String>;

impl Sentinel {
    pub(super) fn new(sentinels: Vec<Arc<Node>>, name: &str, context: Arc<Context>) -> Arc<Self> {
        let view = Mutex::new(View { primary: None, failures: vec![None; sentinels.len()] });
        Arc::new(Self {
            sentinels,
            name: name.into(),
            context,
            view,
            heard: Notify::new(),
            started: Once::new(),
        })
    }

    async fn ask(&self, sentinel: &Node) -> Result<Report> {
        let request = |what: &str| Request::command("SENTINEL", &what.into()).arg(&self.name);
        // The epoch first, so that the address is at least as new. `MASTER` has an address too,
        // but changes it only at the end of a failover.
        let (primary, (host, port), replicas): (Fields, (String, u16), Vec<Fields>) = tokio::try_join!(
            biased;
            sentinel.ask(request("MASTER")),
            sentinel.ask(request("GET-MASTER-ADDR-BY-NAME")),
            async { if self.context.acks == Acks::Connected { sentinel.ask(request("REPLICAS")).await } else { Ok(Vec::new()) } },
        )?;
        let is_healthy = |replica: &&Fields| {
            let field = |name| replica.get(name).map_or("", String::as_str);
            let is_promoted = field("ip") == host && field("port") == port.to_string();
            field("master-link-status") == "ok"
                && !is_promoted
                && !field("flags").contains("down")
                && !field("flags").contains("disconnected")
        };
        Ok(Report {
            epoch: primary.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0),
            replicas: replicas.iter().filter(is_healthy).count(),
            address: Address::Tcp(host, port),
        })
    }

    fn take_in(&self, index: usize, report: Result<Report>) {
        let mut view = locked(&self.view);
        view.failures[index] = report.as_ref().err().cloned();
        if let Ok(Report { address, epoch, replicas }) = report
            && view
                .primary
                .as_ref()
                .is_none_or(|known| epoch >= known.epoch || known.confirmed.elapsed() > EPOCH_LIFE)
        {
            let node = match view.primary.take() {
                Some(known) if *known.node.address() == address => known.node,
                known => {
                    if known.is_some() {
                        tracing::info!(primary = %address, "following a failover");
                    }
                    Node::new(address, &self.context)
                }
            };
            node.expect_replicas(replicas);
            view.primary = Some(Primary { node, epoch, confirmed: Instant::now() });
        }
        self.heard.notify_waiters();
    }

    /// `None` while a sentinel has yet to answer.
    fn outcome(&self) -> Option<Result<()>> {
        let view = locked(&self.view);
        if view.primary.is_some() {
            return Some(Ok(()));
        }
        let failures: Vec<&LockError> =
            view.failures.iter().map(Option::as_ref).collect::<Option<_>>()?;
        let error = failures.into_iter().max_by_key(|error| error.kind() == ErrorKind::Config)?;
        Some(Err(LockError::new(
            error.kind(),
            format!("no sentinel gave the primary {:?}: {}", self.name, error.cause()),
        )))
    }
}

/// One task for each sentinel, so that a frozen one delays nothing. It ends with the client.
async fn watch(topology: Weak<Sentinel>, index: usize) {
    while let Some(topology) = topology.upgrade() {
        let report = topology.ask(&topology.sentinels[index]).await;
        topology.take_in(index, report);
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
            let runtime = watchdog::runtime()?;
            self.started.call_once(|| {
                (0..self.sentinels.len())
                    .for_each(|index| drop(runtime.spawn(watch(Arc::downgrade(self), index))));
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
