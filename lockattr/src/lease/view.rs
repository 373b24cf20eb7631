//! The handle through which a holder sees its lease.

use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all};

use super::hold::Hold;
use super::state::Check;
use crate::backend::retry;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;

/// A view of a held lock. A clone is a handle, and does not prolong the hold.
#[derive(Clone)]
pub struct Lease {
    key: Key,
    token: Arc<str>,
    segment: Option<u32>,
    hold: Arc<Hold>,
    /// In a nested call, further holds of the call tree that cover some of its keys.
    others: Box<[Arc<Hold>]>,
}

impl Lease {
    pub(crate) fn new(hold: &Arc<Hold>, key: Key, token: Arc<str>, segment: Option<u32>) -> Self {
        Self { key, token, segment, hold: hold.clone(), others: Box::default() }
    }

    /// The same hold, for a nested call that uses `key` of it.
    pub(crate) fn narrowed(&self, key: &Key, segment: Option<u32>) -> Self {
        Self::new(&self.hold, key.clone(), self.token.clone(), segment)
    }

    /// A lease over the holds of both. `other` must be over one hold.
    pub(crate) fn joined(mut self, other: Self) -> Self {
        if other.key < self.key {
            (self.key, self.token) = (other.key, other.token);
        }
        if !self.holds().any(|hold| Arc::ptr_eq(hold, &other.hold)) {
            self.others = self.holds().cloned().collect();
            self.hold = other.hold;
        }
        self
    }

    pub(crate) fn hold(&self) -> &Arc<Hold> {
        &self.hold
    }

    /// The key, without the client's prefix. Of several, the first in byte order.
    #[must_use]
    pub fn key(&self) -> &str {
        self.hold.watchdog().prefix().short(&self.key)
    }

    /// The owner token, which is the key's value in Redis while nobody waits or shares.
    #[must_use]
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Which of `segments` was taken.
    #[must_use]
    pub fn segment(&self) -> Option<u32> {
        self.segment
    }

    /// Whether the lease has time left, and no loss is known. Does no I/O.
    #[must_use]
    pub fn is_held(&self) -> bool {
        self.check(Check::Held).is_ok()
    }

    /// Completes when [`is_held`](Self::is_held) turns false: on a loss, at `max_hold`, or when
    /// the holder releases.
    pub async fn lost(&self) {
        self.until_fails(Check::Held).await;
    }

    /// A fencing token, above every earlier one for any of this lease's keys. A store that
    /// remembers the highest token it has seen can turn away a holder that has outlived its lease.
    ///
    /// The first call costs two round trips, and later calls give the same token. A nested call
    /// that adds keys has a higher token than its caller, which keeps its own.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong` once the lease has ended, `Unavailable` if Redis does not answer,
    /// and `Config` on a quorum.
    pub async fn fence(&self) -> Result<i64, LockError> {
        self.highest_fence().boxed().await
    }

    async fn highest_fence(&self) -> Result<i64> {
        self.check(Check::Held)?;
        let mut highest = 0;
        for hold in self.holds() {
            let fence = hold.fence().get_or_try_init(|| draw(std::slice::from_ref(hold))).await;
            highest = highest.max(*fence.map_err(|error| error.for_key(self.key()))?);
        }
        if !self.others.is_empty() {
            // Where each key has its own counter, the lower ones must be lifted past this token.
            draw(&self.holds().cloned().collect::<Vec<_>>())
                .await
                .map_err(|error| error.for_key(self.key()))?;
        }
        self.check(Check::Held).map(|()| highest)
    }

    fn holds(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.others.iter().chain([&self.hold])
    }

    pub(crate) fn check(&self, check: Check) -> Result<()> {
        self.holds().try_for_each(|hold| hold.check(check))
    }

    pub(crate) fn until_fails(&self, check: Check) -> BoxFuture<'_, ()> {
        if self.others.is_empty() {
            self.hold.until_fails(check).boxed()
        } else {
            select_all(self.holds().map(|hold| hold.until_fails(check).boxed())).map(drop).boxed()
        }
    }
}

/// Draws first and confirms the hold afterwards. The draw then lies within the hold, so every
/// later holder draws a higher number.
async fn draw(holds: &[Arc<Hold>]) -> Result<i64> {
    let keys: Vec<Key> = holds.iter().flat_map(|hold| hold.keys()).collect();
    let fence = retry::once(|| holds[0].watchdog().backend().draw_fence(&keys)).await?;
    for hold in holds {
        retry::once(|| hold.renew()).await?;
    }
    Ok(fence)
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("key", &self.key())
            .field("is_held", &self.is_held())
            .finish_non_exhaustive()
    }
}
