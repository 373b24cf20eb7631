//! Waiting and clean-up for any backend that is a server.
//!
//! A call that finds its key free talks to the server itself: one request to take it, and one to
//! release it. Everything else about a key goes through this client's `Line` for it, which a task on
//! the background thread drives with one request in flight. That request carries all that piled up
//! meanwhile, so the work for the server does not grow with the callers.
//!
//! | Decision | Owner |
//! |---|---|
//! | Who is next in this client | `line/waiters`, with `overload` and `batched` |
//! | How the key is won | `line/queued` or `line/polling` |
//! | When to ask again | `timing` |
//! | What the error is | `outcome` |
//! | When to repeat a release | `releaser` |
//!
//! None of those does I/O or reads a clock. `acquire` and `claim` are a call's side, before and after its
//! grant. `lines` is the table of lines, `driver` does a line's I/O, and `store` is the server's contract.

mod acquire;
mod claim;
mod driver;
mod line;
mod lines;
mod outcome;
mod releaser;
mod remark;
pub(super) mod store;
mod timing;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::{BoxFuture, try_join};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::timing::RoundTrip;
use super::{Backend, Bid, Grant, Pending, Queries, Settings, retry};
use crate::env::{self, ExitDelay, Process, Unawaited};
use crate::types::error::{LockError, Result};
use crate::types::info::LockInfo;
use crate::types::key::{Key, Prefix};
use crate::types::options::{Limit, Terms};
use crate::types::telemetry::Site;
use crate::types::token::{Mint, Token};
use line::Line;
use lines::Change;
pub(super) use lines::Lines;
pub(super) use releaser::PendingRelease;
use releaser::Watchers;
use store::{Holding, Store};
use timing::trusted_until;

pub(super) struct Remote {
    store: Box<dyn Store>,
    lines: Arc<Lines>,
    mint: Arc<Mint>,
    prefix: Prefix,
    io_timeout: Duration,
    process: Process,
    round_trip: Mutex<RoundTrip>,
    /// How many releases are on callers' connections.
    releasing: AtomicUsize,
    unawaited: Unawaited,
}

impl Remote {
    /// `lines` is where the store sends its wake-ups.
    pub(super) fn new(
        store: impl Store + 'static,
        lines: Arc<Lines>,
        settings: &Settings,
        mint: &Arc<Mint>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: Box::new(store),
            lines,
            mint: mint.clone(),
            prefix: settings.prefix(),
            io_timeout: settings.timeouts.io(),
            process: Process::current(),
            round_trip: Mutex::default(),
            releasing: AtomicUsize::new(0),
            unawaited: Unawaited::default(),
        })
    }

    /// Releases a token in the background. The end of the current runtime waits for that.
    pub(super) fn give_back(self: &Arc<Self>, key: &Key, release: PendingRelease) {
        self.release_later(key, PendingRelease { watchers: self.watchers(), ..release });
    }

    fn release_later(self: &Arc<Self>, key: &Key, release: PendingRelease) {
        // A forked child that drops its copy of a call must not release its parent's key.
        if self.process.is_current() {
            self.open_line(key, |line, now| line.releaser.add(release, now));
        }
    }

    fn watchers(&self) -> Watchers {
        Watchers { exit_delay: ExitDelay::new(self.io_timeout), ..Watchers::default() }
    }

    /// Changes the key's line, which is started if there is none.
    fn open_line<T>(self: &Arc<Self>, key: &Key, change: impl Change<T>) -> T {
        let new = || Line::new(self.store.abilities(key), self.mint.clone(), Instant::now());
        let (result, sooner) = self.lines.open(key, new, change);
        if let Some(sooner) = sooner {
            env::spawn_background(driver::drive(self.clone(), key.clone(), sooner));
        }
        result
    }

    fn warn_of_release(&self, site: Site, key: &Key, error: &LockError) {
        let error = self.prefix.mark(error.retold().for_key(self.prefix.short(key)));
        env::report(move || site.warn("lock release failed; retrying in the background", &error));
    }
}

impl Backend for Remote {
    fn admit(&self, limit: Limit) -> Result<()> {
        self.store.supports(limit)?;
        env::prepare()
    }

    fn acquire(self: Arc<Self>, bid: Bid) -> Pending<Grant> {
        Box::pin(acquire::acquire(self, bid))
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

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        let backlog = self.lines.peek(key, |line| line.unseen(Instant::now())).unwrap_or(0);
        let with_backlog =
            move |info: LockInfo| LockInfo { waiters: info.waiters + backlog, ..info };
        Box::pin(self.store.inspect(key).map_ok(move |info| info.map(with_backlog)))
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        let Some(text) = only else { return self.store.force_release(key) };
        // Its serial is another client's, and must not be taken for one of ours.
        let token = Token { text: text.into(), serial: 0 };
        self.store.release(&Holding { key: key.clone(), token, is_alone: false }, Duration::ZERO)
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
