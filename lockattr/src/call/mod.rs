//! One locked call, from its options to its release.
//!
//! `request` checks the options. `reentry` takes out the keys that the call's own callers hold, and
//! `acquire` bids for the rest: through `several` for all of many, or `segments` for any one. `entry`
//! then polls the body for as long as the lease holds, drops it, and releases. `blocking` and
//! `finishing` are the two other ways to run a body, and `detach` moves a hold to another process.
//! `delay` keeps the keys of a body that ends abruptly, and `deadlock` ends a wait that is part of a cycle.

mod acquire;
mod blocking;
pub(crate) mod deadlock;
mod delay;
mod detach;
mod entry;
mod finishing;
mod gate;
mod handle;
mod race;
mod reentry;
#[cfg(feature = "testing")]
mod rehearsal;
mod request;
#[cfg(test)]
mod requests_test;
#[cfg(test)]
mod scripted_test;
mod segments;
mod several;
mod shutdown;

use std::sync::Arc;
use std::time::Duration;

use crate::backend::Backend;
use crate::lease::Watchdog;
use crate::types::error::LockError;
use crate::types::key::Prefix;
use crate::types::token::Mint;
pub(crate) use acquire::acquire_alone;
pub(crate) use blocking::block_on;
pub(crate) use detach::{detach, resume};
pub use entry::{Entry, Outcome};
#[cfg(feature = "testing")]
pub(crate) use rehearsal::Rehearsal;
pub(crate) use request::{MAX_KEYS, Options, Request, check_ttl};

/// A waiting call that has not looked for this long is taken to be no longer polled, and is passed over. A
/// runtime that is only busy polls its tasks sooner.
const UNPOLLED: Duration = Duration::from_secs(1);

/// How often a call looks whether those ahead of it are still polled. With `UNPOLLED`, it stays
/// within the 2 s that the guarantees allow.
const LOOK_AGAIN: Duration = Duration::from_millis(300);

/// Marks an error that is raised inside a locked body, whose work a retry would repeat.
pub(crate) fn in_call_tree(error: LockError) -> LockError {
    if reentry::Frame::current().is_some() { error.after_start() } else { error }
}

/// What the calls of one client share.
pub(crate) struct Core {
    watchdog: Arc<Watchdog>,
    mint: Arc<Mint>,
    defaults: Defaults,
    races: race::Races,
    detector: Arc<deadlock::Detector>,
    #[cfg(feature = "testing")]
    pub(crate) rehearsal: Option<Arc<Rehearsal>>,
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
            races: race::Races::new(),
            detector: Arc::default(),
            #[cfg(feature = "testing")]
            rehearsal: None,
        }
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        self.watchdog.backend()
    }

    pub(crate) fn prefix(&self) -> &Prefix {
        self.watchdog.prefix()
    }
}
