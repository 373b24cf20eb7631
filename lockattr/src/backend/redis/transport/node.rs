//! One server, and the connections to it.
//!
//! A connection dies with the runtime that opened it, so each runtime gets its own. Requests that
//! wait for replicas get a second one, because `WAIT` blocks its connection.

#[cfg(any(feature = "cluster", feature = "sentinel"))]
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use redis::FromRedisValue;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::batch::Job;
use super::context::Context;
use super::failure::{Detour, Failure};
use super::link::Link;
use super::request::{Reply, Request, parse};
use super::server::Server;
use super::url::Address;
use crate::env::{self, RuntimeId};
use crate::types::error::{LockError, Result};
use crate::types::locked;

/// A replica that is being promoted is missing from its old primary's count for less than this.
#[cfg(any(feature = "cluster", feature = "sentinel"))]
const PROMOTION: std::time::Duration = std::time::Duration::from_secs(1);

pub(super) struct Node {
    server: Arc<Server>,
    links: Mutex<Vec<(Lane, Link)>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Lane {
    runtime: RuntimeId,
    waits: bool,
}

impl Node {
    pub(super) fn new(address: Address, context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { server: Arc::new(Server::new(address, context)), links: Mutex::default() })
    }

    pub(super) fn outage(&self) -> Option<LockError> {
        let is_connected = locked(&self.links).iter().any(|(_, link)| link.has_connected());
        locked(&self.server.outage).clone().filter(|_| !is_connected)
    }

    pub(super) fn address(&self) -> &Address {
        &self.server.address
    }

    /// A lower count must persist before it applies. A replica also drops out for a moment when
    /// it is promoted, and that is just when this node must not grant alone.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) fn expect_replicas(&self, census: &super::replicas::Census) {
        let (mut agreed, now) = (locked(&self.server.agreed), tokio::time::Instant::now());
        let mut count = self.server.expected_replicas.load(SeqCst);
        match census.agreed() {
            Some(new) if new >= count || agreed.is_none_or(|at| now > at + PROMOTION) => {
                (count, *agreed) = (new, Some(now));
            }
            Some(_) => {}
            None if agreed.is_none() => count = census.listed,
            None => (count, *agreed) = (census.highest().max(count), Some(now)),
        }
        self.server.expected_replicas.store(count, SeqCst);
    }

    /// `None` until a majority has agreed on a count.
    #[cfg(feature = "cluster")]
    pub(super) fn expected_replicas(&self) -> Option<usize> {
        locked(&self.server.agreed).map(|_| self.server.expected_replicas.load(SeqCst))
    }

    pub(super) fn waits_for_replicas(&self) -> bool {
        self.server.acks() > 0
    }

    fn lane(&self, runtime: &Handle, replicated: bool) -> Lane {
        Lane { runtime: env::runtime_id(runtime), waits: replicated && self.waits_for_replicas() }
    }

    pub(super) fn submit(
        self: &Arc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<Reply, Failure>> + use<> {
        let (reply, answer) = oneshot::channel();
        let job = Job { request, reply };
        match env::runtime() {
            Ok(runtime) => self.enqueue(&runtime, job),
            Err(error) => job.fail(error),
        }
        let ended = || {
            Failure::Final(LockError::unavailable("the connection's runtime shut down").in_doubt())
        };
        answer.map(move |answer| answer.unwrap_or_else(|_| Err(ended())))
    }

    /// A lane has two links at most. While the first is stalled or overdue, a second is tried
    /// beside it, and takes its place once it has connected.
    fn enqueue(self: &Arc<Self>, runtime: &Handle, job: Job) {
        let lane = self.lane(runtime, job.request.replicated);
        let mut links = locked(&self.links);
        let is_fit = |link: &Link| {
            link.is_open()
                && !link.is_overdue()
                && !job.request.patience.is_some_and(|patience| link.is_stalled(patience))
        };
        if let Some((_, link)) = links.iter().rfind(|(at, link)| *at == lane && is_fit(link)) {
            link.push(job);
            let mut own = links.iter().enumerate().filter(|(_, (at, _))| *at == lane);
            if let (Some((first, _)), Some((_, (_, second)))) = (own.next(), own.next())
                && second.has_connected()
            {
                links.remove(first);
            }
            return;
        }
        links.retain(|(_, link)| link.is_open());
        if let Some((second, _)) =
            links.iter().enumerate().filter(|(_, (at, _))| *at == lane).nth(1)
        {
            links.remove(second).1.abort();
        }
        let link = Link::open(runtime, self.server.clone(), lane.waits, self.server.next_dial());
        link.push(job);
        links.push((lane, link));
        drop(links);
        if !env::is_background() {
            let node = self.clone();
            env::spawn_background(async move { node.connect_ahead(lane.waits) });
        }
    }

    /// Opens the background thread's link beside a caller's. A password may have changed by the
    /// first renewal, and the first waiter should not pay for a handshake.
    fn connect_ahead(&self, waits: bool) {
        let Ok(runtime) = env::runtime() else { return };
        let (lane, mut links) = (self.lane(&runtime, waits), locked(&self.links));
        if !links.iter().any(|(at, link)| *at == lane && link.is_open()) {
            links.push((
                lane,
                Link::open(&runtime, self.server.clone(), waits, self.server.next_dial()),
            ));
        }
    }

    /// A request for this very server, which is not routed by key.
    pub(super) async fn ask<T: FromRedisValue>(self: &Arc<Self>, request: Request) -> Result<T> {
        match self.submit(request.expecting(|reply| T::from_redis_value_ref(reply).is_ok())).await {
            Ok(reply) => parse(reply.value),
            Err(Failure::Final(error) | Failure::Detour(_, Detour::Reconnect(error))) => Err(error),
            Err(Failure::Detour(..)) => {
                Err(LockError::unavailable("the server redirected the request")
                    .privately(self.address()))
            }
        }
    }
}
