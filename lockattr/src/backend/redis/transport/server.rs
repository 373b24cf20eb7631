//! What the connections to one server share.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::context::{Acks, Context};
use super::health::{Health, live_replicas};
use super::url::Address;
use crate::backend::timing::{LONGEST_DIAL_PAUSE, back_off};
use crate::types::error::LockError;
use crate::types::locked;

/// Dials that are no sign of a failure: a caller's link and the background thread's open side by side.
const FREE_DIALS: u32 = 2;

/// Bounds the connections that wait past their timeouts. It is enough for all the renewals that
/// one lease sends into a silence.
const MAX_OVERDUE: usize = 8;

pub(super) struct Server {
    pub(super) address: Address,
    pub(super) name: String,
    pub(super) context: Arc<Context>,
    pub(super) health: Mutex<Health>,
    /// Its one address has turned out to hide several shards.
    pub(super) is_sharded: AtomicBool,
    /// It has sent a published message in the place of a reply, and is no longer subscribed to.
    pub(super) garbles_messages: AtomicBool,
    /// How many replicas the server has reported. Every grant reads this count and the next, so they need no mutex.
    connected_replicas: AtomicUsize,
    /// How many replicas the topology counts as healthy.
    pub(super) expected_replicas: AtomicUsize,
    /// When a majority last agreed on `expected_replicas`. Whoever changes that count holds this mutex.
    #[cfg(any(feature = "cluster", feature = "sentinel"))]
    pub(super) agreed: Mutex<Option<Instant>>,
    /// How many dials there have been since the server last answered, and when the last is due.
    dials: Mutex<(u32, Instant)>,
    /// Each overdue link has one permit.
    pub(super) overdue: Arc<Semaphore>,
    /// The last dial's failure.
    pub(super) outage: Mutex<Option<LockError>>,
}

impl Server {
    pub(super) fn new(address: Address, context: &Arc<Context>) -> Self {
        Self {
            name: address.to_string(),
            address,
            context: context.clone(),
            health: Mutex::default(),
            is_sharded: AtomicBool::new(false),
            garbles_messages: AtomicBool::new(false),
            connected_replicas: AtomicUsize::new(0),
            expected_replicas: AtomicUsize::new(0),
            #[cfg(any(feature = "cluster", feature = "sentinel"))]
            agreed: Mutex::default(),
            overdue: Arc::new(Semaphore::new(MAX_OVERDUE)),
            outage: Mutex::default(),
            dials: Mutex::new((0, Instant::now())),
        }
    }

    /// How many replicas must have a write, as far as is known.
    pub(super) fn acks(&self) -> usize {
        match self.context.acks {
            Acks::None => 0,
            Acks::Exactly(count) => count,
            Acks::Connected => {
                self.connected_replicas.load(SeqCst).max(self.expected_replicas.load(SeqCst))
            }
        }
    }

    /// Takes in a reply to `INFO`. It needs `health` locked, so that no dial that heard nothing overwrites a later count.
    pub(super) fn count_replicas(&self, health: &mut Health, info: &str, now: Instant) {
        self.connected_replicas.store(live_replicas(info), SeqCst);
        health.counted = Some(now);
    }

    pub(super) fn next_dial(&self) -> Instant {
        let (count, last) = &mut *locked(&self.dials);
        let pause = back_off(count.saturating_sub(FREE_DIALS), LONGEST_DIAL_PAUSE);
        let now = Instant::now();
        // Links that are opened while one waits dial with it.
        if *last <= now {
            (*count, *last) = (count.saturating_add(1), now.max(*last + pause));
        }
        *last
    }

    /// A new connection has worked.
    pub(super) fn answered(&self) {
        locked(&self.dials).0 = 0;
    }
}
