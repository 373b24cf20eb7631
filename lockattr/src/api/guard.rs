//! A lock that has been taken, apart from any body.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;

use crate::call::Entry;
use crate::lease::{Check, Keeper, Lease};
use crate::types::error::LockError;

/// A held lock, renewed until it is released or dropped. It derefs to its [`Lease`].
///
/// A guard cannot stop your code when the lock is lost. Use [`run`](Self::run) for that, or watch
/// [`Lease::lost`].
///
/// Dropping it releases in the background. Outside a runtime the drop waits for that release, and a
/// runtime that shuts down waits for all of its own, for at most one I/O timeout.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    lease: Lease,
    keeper: Keeper,
}

impl Guard {
    pub(super) fn new(keeper: Keeper, lease: Lease) -> Self {
        keeper.enforce_max_hold();
        Self { lease, keeper }
    }

    /// Releases the lock, and waits for Redis to confirm, for at most one I/O timeout.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong` if the lease had already ended. `Unavailable` if the release is
    /// unconfirmed; it is then retried in the background.
    pub async fn release(self) -> Result<(), LockError> {
        let status = self.lease.check(Check::Held);
        let released = self.keeper.release().await;
        status.and(released)
    }

    /// Runs `body` under this lock and then releases it, as [`Lock::run`](crate::Lock::run) does.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong`. If the lease has already ended, `body` is never polled.
    pub fn run<F: Future>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        // The body is dropped before the release: here by the tuple's order if this future is never
        // polled, and below by the order of the locals.
        let parts = (body, self);
        async move {
            let (body, guard) = { parts };
            let mut entry = Entry::holding(guard.keeper, guard.lease);
            let body = pin!(Some(body));
            entry.run(body).await.into_value()
        }
    }
}

impl Deref for Guard {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.lease).finish()
    }
}
