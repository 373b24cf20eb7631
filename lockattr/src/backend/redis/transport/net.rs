//! Sends a request to the server that owns its key, and follows redirects.

use std::sync::Arc;

use super::context::{Acks, Context};
use super::failure::Detour;
use super::node::Node;
use super::request::{Reply, Request};
use super::topology::Topology;
use crate::backend::Description;
use crate::env;
use crate::types::error::{LockError, Result};

/// Enough for a slot that moves twice under one request.
const MAX_DETOURS: usize = 6;

#[derive(Clone)]
pub(crate) struct Net {
    pub(super) topology: Arc<dyn Topology>,
    pub(super) context: Arc<Context>,
}

impl Net {
    /// The request is on its way before the future is polled, if its route is known. So requests
    /// from one task to one server leave in order.
    pub(crate) fn send(&self, request: Request) -> impl Future<Output = Result<Reply>> + use<> {
        let mut state = match self.topology.route(&request.key) {
            Some(node) => Ok((node.submit(request), node)),
            None => Err(Box::new(request)),
        };
        let topology = self.topology.clone();
        async move {
            let mut detours = 0;
            loop {
                let (sent, node) = match state {
                    Ok(sent) => sent,
                    Err(request) => {
                        let node = Box::pin(discover(&*topology, &request.key)).await?;
                        (node.submit(*request), node)
                    }
                };
                let (mut request, detour) = match sent.await {
                    Ok(reply) => return Ok(reply),
                    Err(failure) => failure.into_detour().inspect_err(|_| topology.suspect())?,
                };
                topology.suspect();
                detours += 1;
                state = match detour {
                    Detour::Reconnect(error) if detours > 2 => return Err(error),
                    Detour::Reconnect(_) => Err(request),
                    Detour::Redirect { .. } if detours > MAX_DETOURS => {
                        return Err(LockError::unavailable(
                            "the cluster keeps redirecting the request",
                        ));
                    }
                    Detour::Redirect { to, for_good } => {
                        let next = topology.follow(&node, &request.key, &to, for_good)?;
                        request.asking = !for_good;
                        Ok((next.submit(*request), next))
                    }
                };
            }
        }
    }

    /// Sends a request that nothing depends on.
    pub(crate) fn post(&self, request: Request) {
        drop(self.send(request.even_if_abandoned().optional()));
    }

    pub(crate) fn beside(&self, key: &str, base: &Arc<str>) -> Arc<str> {
        self.topology.beside(key, base)
    }

    /// Tells a script whether to publish within the shard.
    pub(crate) fn sharding(&self) -> &'static str {
        if self.context.is_cluster { "sharded" } else { "" }
    }

    pub(crate) fn outage(&self, key: &str) -> Option<LockError> {
        self.topology.route(key)?.outage()
    }

    /// Whether the key's server has replicas that a grant must wait for.
    pub(crate) fn waits_for_replicas(&self, key: &str) -> bool {
        match self.context.acks {
            Acks::None => false,
            // A failover can change the key's server, and the count with it.
            _ if !self.context.is_single => true,
            _ => self.topology.route(key).is_none_or(|node| node.waits_for_replicas()),
        }
    }

    /// Whether wake-ups are known not to arrive.
    pub(crate) fn lacks_wake_ups(&self) -> bool {
        self.context.lacks_wake_ups.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Finds the primaries, checks what routing needs of them, and gives a name on each.
    pub(crate) async fn survey(&self, base: &str) -> Result<Vec<String>> {
        env::shielded(self.topology.discover()).await?;
        for node in self.topology.primaries().iter().filter(|_| self.context.is_cluster) {
            match node.ask::<String>(Request::command("ASKING", &Arc::default())).await {
                // A service that lacks the command never sends the redirect that needs it. An ACL says `NOPERM`.
                Err(error) if error.explanation().contains("answered: ERR") => {}
                outcome => drop(outcome?),
            }
        }
        Ok(self.topology.one_on_each(base))
    }

    /// Each primary's `INFO`, and what this client does about replicas and eviction.
    pub(crate) async fn describe(self) -> Result<Vec<Description>> {
        env::shielded(self.topology.discover()).await?;
        let (mut described, waits) = (Vec::new(), u8::from(self.context.acks != Acks::None));
        for node in self.topology.primaries() {
            let info: String = node.ask(Request::command("INFO", &Arc::default())).await?;
            let allows = u8::from(self.context.allows_eviction);
            let settings = format!("{info}\nwaits_for_replicas:{waits}\nallows_eviction:{allows}");
            described.push((node.address().to_string(), settings));
        }
        Ok(described)
    }

    pub(crate) async fn scan(
        &self,
        prefix: &str,
        redis_type: Option<&'static str>,
    ) -> Result<Scan> {
        env::shielded(self.topology.discover()).await?;
        let escape = |c| "*?[]\\".contains(c).then_some('\\').into_iter().chain([c]);
        let pattern = prefix.chars().flat_map(escape).chain(['*']).collect();
        Ok(Scan { nodes: self.topology.primaries(), cursor: 0, pattern, redis_type })
    }
}

async fn discover(topology: &dyn Topology, key: &str) -> Result<Arc<Node>> {
    env::shielded(topology.discover()).await?;
    topology.route(key).ok_or_else(|| LockError::unavailable("no server owns the key's slot"))
}

/// A `SCAN` of every primary in turn.
pub(crate) struct Scan {
    nodes: Vec<Arc<Node>>,
    cursor: u64,
    pattern: String,
    redis_type: Option<&'static str>,
}

impl Scan {
    pub(crate) async fn next_page(&mut self) -> Result<Option<Vec<Arc<str>>>> {
        let Some(node) = self.nodes.last() else { return Ok(None) };
        let request = Request::command("SCAN", &self.cursor.to_string().into())
            .arg("MATCH")
            .arg(self.pattern.clone())
            .arg("COUNT")
            .arg(1000);
        let page = match self.redis_type {
            Some(redis_type) => node.ask(request.arg("TYPE").arg(redis_type)).await,
            None => node.ask(request).await,
        };
        let (cursor, keys): (u64, Vec<Vec<u8>>) = page.map_err(|error| {
            error.reworded(
                error.kind(),
                format!(
                    "{}; if this is a proxy, it may lack SCAN, which listing needs",
                    error.cause()
                ),
            )
        })?;
        self.cursor = cursor;
        if cursor == 0 {
            self.nodes.pop();
        }
        Ok(Some(
            keys.into_iter().filter_map(|key| String::from_utf8(key).ok()).map(Arc::from).collect(),
        ))
    }
}
