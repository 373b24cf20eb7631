//! The contract of a backend, on a server.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::{BoxFuture, try_join};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::trust::trusted_until;
use super::{PendingRelease, Remote, acquire, claim};
use crate::backend::{Backend, Bid, Grant, Pending, Queries, RollCall, retry};
use crate::env;
use crate::types::error::Result;
use crate::types::info::LockInfo;
use crate::types::key::Key;
use crate::types::options::{Limit, Terms};
use crate::types::token::Token;

impl Backend for Remote {
    fn admit(&self, limit: Limit) -> Result<()> {
        self.store.supports(limit)?;
        env::prepare()
    }

    fn acquire(self: Arc<Self>, bid: Bid) -> Pending<Grant> {
        acquire::acquire(self, bid)
    }

    fn take_over(self: Arc<Self>, bid: Bid, from: Token) -> Pending<Option<Grant>> {
        Box::pin(claim::RemoteClaim::take_over(self, bid, from))
    }

    fn revoke_kept(
        self: Arc<Self>,
        key: &Key,
        token: Token,
        span: Duration,
        keep_until: Option<Instant>,
    ) {
        // In this order, because the release that renames the token may still be on its way.
        for token in [token.clone(), token.kept()] {
            self.give_back(
                key,
                PendingRelease { keep_until, ..PendingRelease::new(token, span, None) },
            );
        }
    }

    fn deadline(&self, from: Instant, terms: Terms) -> Option<Instant> {
        Some(trusted_until(from, terms.ttl))
    }

    fn io_timeout(&self) -> Option<Duration> {
        Some(self.io_timeout)
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        env::spawn_background(task);
    }

    fn disruptions(&self) -> Arc<Notify> {
        self.lines.disruptions.clone()
    }

    fn queries(&self) -> &dyn Queries {
        &*self.store
    }

    fn roll_call(&self) -> &Arc<RollCall> {
        &self.roll_call
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        self.store.inspect(key)
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        self.store.force_release(key, only)
    }

    fn ping(self: Arc<Self>) -> Pending<()> {
        // Renewals and waiting use the connections of the background thread.
        let own = self.store.ping();
        let background = env::in_background(async move { retry::once(|| self.store.ping()).await });
        Box::pin(try_join(own, background).map_ok(drop))
    }

    fn is_settled(&self) -> bool {
        // In the order in which a release passes from one to the next.
        let is_releasing = self.releasing.load(SeqCst) > 0 || self.lines.have_releases();
        !is_releasing && self.store.is_settled()
    }
}
