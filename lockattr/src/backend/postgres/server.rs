//! What one client's connections share.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::dial::Dialer;
use super::url::Url;
use crate::backend::Settings;
use crate::backend::remote::Lines;
use crate::types::error::LockError;
use crate::types::key::Key;
use crate::types::locked;
use crate::types::token::Mint;

pub(super) struct Server {
    pub(super) dialer: Dialer,
    pub(super) client: Arc<str>,
    pub(super) io_timeout: Duration,
    pub(super) connect_timeout: Duration,
    pub(super) connection_age: Duration,
    pub(super) installs_schema: bool,
    pub(super) lines: Arc<Lines>,
    /// The host that worked last.
    pub(super) favourite: AtomicUsize,
    pub(super) is_pooled: AtomicBool,
    /// Whether the pooler passes on notifications, once that has been tried.
    pub(super) pooler_notifies: OnceLock<bool>,
    outage: Mutex<Option<LockError>>,
    /// The key whose row was last found locked, and when.
    blocked: Mutex<Option<(Key, Instant)>>,
    is_linked: AtomicBool,
    /// Tells the callers' lanes that `is_linked` has turned false.
    pub(super) unlinked: Notify,
    /// Tells the background lane that the client is in use, and should take its turn at sweeping.
    pub(super) wrote: Notify,
}

impl Server {
    pub(super) fn new(url: Url, settings: &Settings, mint: &Mint, lines: Arc<Lines>) -> Self {
        Self {
            connect_timeout: settings.timeouts.connect(),
            dialer: Dialer::new(url, settings),
            client: mint.client().clone(),
            io_timeout: settings.timeouts.io(),
            connection_age: settings.connection_age,
            installs_schema: settings.installs_schema,
            lines,
            favourite: AtomicUsize::new(0),
            is_pooled: AtomicBool::new(false),
            pooler_notifies: OnceLock::new(),
            outage: Mutex::default(),
            blocked: Mutex::default(),
            is_linked: AtomicBool::new(false),
            unlinked: Notify::new(),
            wrote: Notify::new(),
        }
    }

    pub(super) fn name(&self) -> String {
        self.dialer.name(self.favourite.load(Relaxed))
    }

    pub(super) fn lacks_wake_ups(&self) -> bool {
        self.is_pooled.load(Relaxed) && self.pooler_notifies.get() != Some(&true)
    }

    pub(super) fn outage(&self) -> Option<LockError> {
        locked(&self.outage).clone()
    }

    pub(super) fn set_blocked(&self, key: &Key) {
        *locked(&self.blocked) = Some((key.clone(), Instant::now()));
    }

    /// Whether a locked row is why a request on `key` has no answer yet.
    pub(super) fn is_blocked(&self, key: &Key) -> bool {
        let last = locked(&self.blocked);
        last.as_ref().is_some_and(|(last, at)| last == key && at.elapsed() < self.io_timeout)
    }

    /// Records whether the background lane has got a connection.
    pub(super) fn set_outage(&self, outage: Option<&LockError>) {
        *locked(&self.outage) = outage.cloned();
        self.set_linked(outage.is_none());
    }

    /// False if the background lane's last dial failed, or it has lost its connection since.
    pub(super) fn is_linked(&self) -> bool {
        self.is_linked.load(Relaxed)
    }

    pub(super) fn set_linked(&self, is_linked: bool) {
        if self.is_linked.swap(is_linked, Relaxed) && !is_linked {
            self.unlinked.notify_waiters();
        }
    }
}
