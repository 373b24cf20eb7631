//! A lock that has been taken, apart from any body.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;

use crate::call::{self, Entry};
use crate::lease::{Check, Keeper, Lease};
use crate::types::error::LockError;
use crate::types::options::check_span;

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
        keeper.hold().note_span();
        Self { lease, keeper }
    }

    /// Releases the lock, and waits for the server to confirm, for at most one I/O timeout. While
    /// there is a [`Retained`](crate::Retained), it leaves the release to that.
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

    /// As [`release`](Self::release), for code that is not async. It blocks the thread, and needs no runtime.
    ///
    /// # Errors
    ///
    /// As [`release`](Self::release).
    pub fn release_blocking(self) -> Result<(), LockError> {
        call::block_on(self.release())
    }

    /// Lets go now, and keeps others out for `span` more, as `cooldown` does. It does not wait for that.
    ///
    /// # Errors
    ///
    /// As [`release`](Self::release). `InvalidInput` for more than 30 days, and it then releases at once.
    pub async fn release_after(self, span: Duration) -> Result<(), LockError> {
        check_span("the time to hold it", span).map_err(|error| error.for_key(self.key()))?;
        self.keeper.hold().keep(None, span);
        self.release().await
    }

    /// Stops renewing, leaves the lock held for `span`, and gives a handle for
    /// [`Client::resume`](super::Client::resume). The handle is safe in a URL. It shows the keys,
    /// and whoever has it can take the lock.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lockattr::LockError> {
    /// # let client = lockattr::Client::in_memory();
    /// let guard = client.lock("payment:7").acquire().await?;
    /// let handle = guard.detach(std::time::Duration::from_secs(600)).await?;
    /// // Later, in the callback:
    /// client.resume(&handle).await?.run(async { /* settle it */ }).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Lease::extend`], and `InvalidInput` while the lease is retained. The lock is then released
    /// as by a drop.
    pub async fn detach(self, span: Duration) -> Result<String, LockError> {
        call::detach(self.keeper, self.lease, span).boxed().await
    }

    /// Runs `body` under this lock and then releases it, as [`Lock::run`](crate::Lock::run) does.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong`. If the lease has already ended, `body` is never polled.
    pub fn run<F: Future>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        self.run_fallible(body, |_| false)
    }

    /// As `run`, and a result that `is_error` can start the lock delay.
    pub(crate) fn run_fallible<F: Future>(
        self,
        body: F,
        is_error: fn(&F::Output) -> bool,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        // The body is dropped before the release: here by the tuple's order if this future is never
        // polled, and below by the order of the locals.
        let parts = (body, self);
        async move {
            let (body, guard) = { parts };
            let mut entry = Entry::holding(guard.keeper, guard.lease);
            let body = pin!(Some(body));
            entry.run(body, is_error).await.into_value()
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
