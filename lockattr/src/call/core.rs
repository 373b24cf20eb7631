//! What the calls of one client share.

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "testing")]
use super::Rehearsal;
use super::deadlock::{Detector, Surveyor};
use super::race::Races;
use crate::backend::Backend;
use crate::lease::Watchdog;
use crate::types::key::Prefix;
use crate::types::token::Mint;

pub(crate) struct Core {
    pub(super) watchdog: Arc<Watchdog>,
    pub(super) mint: Arc<Mint>,
    pub(crate) defaults: Defaults,
    pub(super) races: Races,
    pub(super) detector: Arc<Detector>,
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
        let surveyor = Surveyor::new(backend.clone(), prefix.clone(), mint.client().clone());
        Self {
            watchdog: Watchdog::new(backend, prefix),
            mint,
            defaults,
            races: Races::new(),
            detector: Detector::new(surveyor),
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
