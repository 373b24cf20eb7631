//! The call tree. While a locked body is being polled, its frame is the current one.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::task;
use tokio::time::Instant;

use super::gate::{Gate, Visit};
use crate::lease::{Lease, Retained};
use crate::types::error::LockError;
use crate::types::key::Key;

tokio::task_local! {
    /// With the task that runs its body. A body can drive other tasks on its own thread, through a
    /// `LocalSet` or a runtime, and those are outside the call.
    static CURRENT: (Arc<Frame>, Option<task::Id>);
}

/// A call that a body makes this soon after its start counts as arriving with that body's call. It then goes
/// first at its own key, and does not keep its caller's idle. A body that runs for long gets no such lead.
const SOON: Duration = Duration::from_secs(1);

/// One locked call.
pub(super) struct Frame {
    parent: Option<Arc<Frame>>,
    /// Over the keys that it took itself.
    pub(super) own: Option<Lease>,
    /// When its call arrived, and when its body started. A guard's frame has none.
    times: Option<Range<Instant>>,
    pub(super) gates: OnceLock<Box<Gates>>,
    /// At the keys that it inherits, in key order.
    pub(super) shares: Box<[Arc<Share>]>,
}

type Gates = Mutex<HashMap<Key, Arc<Gate>>>;

/// A nested call's right to one key. It lasts until the calls inside that one have ended too.
pub(super) struct Share {
    pub(super) key: Key,
    pub(super) lease: Lease,
    pub(super) reads: bool,
    /// The share of the caller that it inherits the key from, unless that one took the key itself.
    pub(super) outer: Option<Arc<Share>>,
    /// At the nearest gate, and for a write inside reads, at each of theirs too.
    pub(super) visits: Vec<Visit>,
    pub(super) inner: Arc<Gate>,
}

/// Marks an error that is raised inside a locked body, whose work a retry would repeat.
pub(crate) fn in_call_tree(error: LockError) -> LockError {
    if Frame::current().is_some() { error.after_start() } else { error }
}

impl Frame {
    pub(super) fn current() -> Option<Arc<Self>> {
        let reached =
            |(frame, task): &(Arc<Self>, _)| (*task == task::try_id()).then(|| frame.clone());
        CURRENT.try_with(reached).ok()?
    }

    pub(super) fn new(
        parent: Option<Arc<Self>>,
        own: Option<Lease>,
        shares: Vec<Arc<Share>>,
        arrived: Option<Instant>,
    ) -> Arc<Self> {
        let times = arrived.map(|arrived| arrived..Instant::now());
        Arc::new(Self { parent, own, times, gates: OnceLock::new(), shares: shares.into() })
    }

    /// For a call with `when = false`. It has no key, but the calls in its body are nested.
    pub(super) fn unlocked() -> Arc<Self> {
        Self::new(Self::current(), None, Vec::new(), None)
    }

    /// When a call that its body makes `now` counts as having arrived.
    pub(super) fn arrival_of_nested(&self, now: Instant) -> Instant {
        let times = self.chain().find_map(|frame| frame.times.as_ref());
        times.filter(|times| now < times.end + SOON).map_or(now, |times| times.start)
    }

    pub(super) fn scope<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope((self.clone(), task::try_id()), poll)
    }

    /// The keys that it inherits, and the lease of each.
    pub(super) fn inherited(&self) -> impl Iterator<Item = (&Key, &Lease)> {
        self.shares.iter().map(|share| (&share.key, &share.lease))
    }

    /// Keeps the calls beside it out of the keys that it inherits, for `span` from now.
    pub(super) fn delay_siblings(&self, span: Duration) {
        for visit in self.shares.iter().flat_map(|share| &share.visits) {
            visit.gate().close_until(Instant::now() + span);
        }
    }

    /// Makes `future`, which is to be a task of its own, a call inside `frame`.
    pub(super) async fn carry<F: Future>(frame: Option<Arc<Self>>, future: F) -> F::Output {
        match frame {
            Some(frame) => CURRENT.scope((frame, task::try_id()), future).await,
            None => future.await,
        }
    }

    /// Keeps its locks held, and those of the calls above it.
    pub(super) fn retain_all(&self) -> Vec<Retained> {
        self.leases().map(Lease::retain).collect()
    }

    /// One for each hold that it or a call above it has taken.
    pub(super) fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.chain().filter_map(|frame| frame.own.as_ref())
    }

    pub(super) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |frame| frame.parent.as_deref())
    }
}
