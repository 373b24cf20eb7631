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
mod backend;
mod claim;
mod driver;
mod line;
mod lines;
mod outcome;
mod releaser;
mod remark;
pub(super) mod store;
mod timing;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Settings;
use super::timing::RoundTrip;
use crate::env::{self, ExitDelay, Process, Unawaited};
use crate::types::error::LockError;
use crate::types::key::{Key, Prefix};
use crate::types::telemetry::Site;
use crate::types::token::Mint;
pub(super) use lines::Lines;
pub(super) use releaser::PendingRelease;
use releaser::Watchers;
use store::Store;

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

    fn warn_of_release(&self, site: Site, key: &Key, error: &LockError) {
        let error = self.prefix.mark(error.retold().for_key(self.prefix.short(key)));
        env::report(move || site.warn("lock release failed; retrying in the background", &error));
    }
}
