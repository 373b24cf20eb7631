//! One server, and the connections to it.
//!
//! A connection dies with the runtime that opened it, so each runtime gets its own. Requests that
//! wait for replicas get a second one, because `WAIT` blocks its connection.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use redis::FromRedisValue;
use tokio::runtime::{Handle, Id};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::batch::Job;
use super::failure::{Detour, Failure};
use super::link::Link;
use super::plan::{Acks, Context};
use super::url::Address;
use super::{Reply, Request, parse};
use crate::types::error::{LockError, Result};
use crate::types::util::{locked, require_runtime};

pub(super) struct Node {
    server: Arc<Server>,
    links: Mutex<Vec<(Lane, Link)>>,
}

/// What a node's connections share.
pub(super) struct Server {
    pub(super) address: Address,
    pub(super) name: String,
    pub(super) context: Arc<Context>,
    pub(super) eviction_checked: AtomicBool,
    /// The replicas that the topology counts as healthy, and when it last counted that many.
    pub(super) replicas: Mutex<(usize, Instant)>,
}

#[derive(Clone, Copy, PartialEq)]
struct Lane {
    runtime: Id,
    waits: bool,
}

impl Node {
    pub(super) fn new(address: Address, context: &Arc<Context>) -> Arc<Self> {
        let server = Server {
            name: address.to_string(),
            address,
            context: context.clone(),
            eviction_checked: AtomicBool::new(false),
            replicas: Mutex::new((0, Instant::now())),
        };
        Arc::new(Self { server: Arc::new(server), links: Mutex::default() })
    }

    pub(super) fn address(&self) -> &Address {
        &self.server.address
    }

    /// A lower count must persist before it applies. A replica also drops out for a moment when
    /// it is promoted, and that is just when this node must not grant alone.
    #[cfg_attr(not(any(feature = "cluster", feature = "sentinel")), allow(dead_code))]
    pub(super) fn expect_replicas(&self, count: usize) {
        let mut replicas = locked(&self.server.replicas);
        if count >= replicas.0 || replicas.1.elapsed() > Duration::from_secs(1) {
            *replicas = (count, Instant::now());
        }
    }

    fn lane(&self, runtime: &Handle, replicated: bool) -> Lane {
        Lane { runtime: runtime.id(), waits: replicated && self.server.context.acks != Acks::None }
    }

    pub(super) fn submit(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<Reply, Failure>> + use<> {
        let (reply, answer) = oneshot::channel();
        let job = Job { request, reply };
        match require_runtime() {
            Ok(runtime) => self.enqueue(&runtime, job),
            Err(error) => job.fail(error),
        }
        let ended = || {
            Failure::Final(LockError::unavailable("the connection's runtime shut down").in_doubt())
        };
        answer.map(move |answer| answer.unwrap_or_else(|_| Err(ended())))
    }

    fn enqueue(&self, runtime: &Handle, job: Job) {
        let lane = self.lane(runtime, job.request.replicated);
        let mut links = locked(&self.links);
        if let Some((_, link)) =
            links.iter().find(|(at, link)| *at == lane && link.is_usable(job.request.patience))
        {
            return link.push(job);
        }
        // A link that is let go still finishes what it was given.
        links.retain(|(at, link)| *at != lane && link.is_usable(None));
        let link = Link::open(runtime, self.server.clone(), lane.waits);
        link.push(job);
        links.push((lane, link));
    }

    /// A request for this very server, which is not routed by key.
    pub(super) async fn ask<T: FromRedisValue>(&self, request: Request) -> Result<T> {
        match self.submit(request).await {
            Ok(reply) => parse(reply.value),
            Err(Failure::Final(error) | Failure::Detour(_, Detour::Reconnect(error))) => Err(error),
            Err(Failure::Detour(..)) => {
                Err(LockError::unavailable(format!("{} redirected the request", self.address())))
            }
        }
    }

    pub(super) fn is_listening(&self, channel: &str) -> bool {
        let lane = require_runtime().ok().map(|runtime| self.lane(&runtime, true));
        locked(&self.links).iter().any(|(at, link)| Some(*at) == lane && link.is_listening(channel))
    }
}
