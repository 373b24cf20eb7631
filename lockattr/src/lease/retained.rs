//! A share in a hold, for work that outlives its call.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Keeper, Lease, Work};
use crate::types::time::timeout_at;

/// Keeps a lock held and renewed until it is dropped, from [`Lease::retain`]. It derefs to its [`Lease`].
#[must_use = "move it into the work that needs the lock"]
pub struct Retained {
    lease: Lease,
    _keeps: Box<dyn Send + Sync>,
}

impl Lease {
    /// Keeps the lock held and renewed until the call has ended and every [`Retained`] is dropped.
    /// The call does not wait for them, and `max_hold` still ends the hold.
    ///
    /// A thread runs on when the call that started it is cancelled, so give it one:
    ///
    /// ```
    /// # fn write_the_file() {}
    /// #[lockattr::distributed_lock(key = "export", guard = lock)]
    /// async fn export() -> anyhow::Result<()> {
    ///     let retained = lock.retain();
    ///     let work = move || {
    ///         let _retained = retained;
    ///         write_the_file();
    ///     };
    ///     Ok(tokio::task::spawn_blocking(work).await?)
    /// }
    /// ```
    pub fn retain(&self) -> Retained {
        let shares = self.shares();
        let keepers = self.holds().filter_map(Keeper::share).collect();
        Retained::new(self.clone(), shares, keepers, self.max_hold().map(|(_, end)| end))
    }
}

impl Retained {
    /// `shares` are those of a nested call, and `until` is its `max_hold`.
    fn new(
        lease: Lease,
        shares: Option<Arc<dyn Send + Sync>>,
        keepers: Vec<Keeper>,
        until: Option<Instant>,
    ) -> Self {
        if !lease.hold().watchdog().process().is_current() {
            return Self { lease, _keeps: Box::new(()) };
        }
        // It leaves the list only once its releases have begun.
        let kept = (shares, keepers, lease.list_as(Work::Retained));
        if until.is_none() {
            return Self { lease, _keeps: Box::new(kept) };
        }
        let (sender, dropped) = oneshot::channel::<()>();
        lease.hold().watchdog().backend().spawn(Box::pin(async move {
            timeout_at(until, dropped).await;
            drop(kept);
        }));
        Self { lease, _keeps: Box::new(sender) }
    }
}

impl Deref for Retained {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl fmt::Debug for Retained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Retained").field(&self.lease).finish()
    }
}
