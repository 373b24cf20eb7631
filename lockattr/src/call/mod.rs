//! One locked call, from its options to its release.
//!
//! `request` checks the options. `reentry` takes out the keys that the call's own callers hold, and
//! `acquire` bids for the rest: through `several` for all of many, or `segments` for any one. `entry`
//! then polls the body for as long as the lease holds, drops it, and releases.

mod acquire;
mod entry;
mod reentry;
mod request;
mod segments;
mod several;

use std::sync::Arc;
use std::time::Duration;

use crate::backend::Backend;
use crate::lease::Watchdog;
use crate::types::key::Prefix;
use crate::types::token::Mint;
pub(crate) use acquire::acquire_alone;
pub use entry::{Entry, Outcome};
pub(crate) use request::{MAX_KEYS, Options, Request, check_ttl};

/// What the calls of one client share.
pub(crate) struct Core {
    watchdog: Arc<Watchdog>,
    mint: Arc<Mint>,
    defaults: Defaults,
    races: segments::Races,
}

#[derive(Clone, Copy)]
pub(crate) struct Defaults {
    pub(crate) ttl: Duration,
    pub(crate) wait: Duration,
}

impl Core {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        prefix: Prefix,
        mint: Arc<Mint>,
        defaults: Defaults,
    ) -> Self {
        Self {
            watchdog: Watchdog::new(backend, prefix),
            mint,
            defaults,
            races: segments::Races::new(),
        }
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        self.watchdog.backend()
    }

    pub(crate) fn prefix(&self) -> &Prefix {
        self.watchdog.prefix()
    }
}
