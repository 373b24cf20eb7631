//! A lock that has been taken, apart from any body.

use std::fmt;
use std::ops::Deref;
use std::pin::pin;

use crate::api::lease::Lease;
use crate::backend::Kind;
use crate::call::entry::Entry;
use crate::lease::hold::{Hold, Phase};
use crate::lease::release::{self, Tenure};
use crate::lease::watchdog;
use crate::types::error::{ErrorKind, LockError};
use crate::types::util::require_runtime;

/// A held lock, renewed until it is released or dropped. It derefs to its [`Lease`].
///
/// A guard cannot stop your code when the lock is lost. Use [`run`](Self::run) for that, or watch
/// [`Lease::lost`].
///
/// Dropping it releases in the background. Outside a runtime, or in one that is shutting down, the
/// drop waits for that release, for at most one I/O timeout.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    lease: Lease,
    tenure: Tenure,
}

impl Guard {
    pub(crate) fn new(tenure: Tenure, lease: Lease) -> Self {
        // The caller's runtime may go idle, but in memory only its clock counts.
        let runtime = || {
            if tenure.0.core.kind == Kind::Memory {
                require_runtime()
            } else {
                watchdog::runtime().cloned()
            }
        };
        if tenure.0.policy.max_hold.is_some()
            && let Ok(runtime) = runtime()
        {
            let hold = tenure.0.clone();
            runtime.spawn(async move {
                hold.until_fails(Hold::check).await;
                let overran =
                    hold.check().is_err_and(|error| error.kind() == ErrorKind::HeldTooLong);
                // A running body must be dropped first, and then `run` releases.
                if overran && hold.state().phase == Phase::Open {
                    release::abandon(&hold);
                }
            });
        }
        Self { lease, tenure }
    }

    /// Releases the lock, and waits for Redis to confirm, for at most one I/O timeout.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong` if the lease had already ended. `Unavailable` if the release is
    /// unconfirmed; it is then retried in the background.
    pub async fn release(self) -> Result<(), LockError> {
        let status = self.lease.check(Hold::check);
        let released = self.tenure.release().await;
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
            let mut entry = Entry::holding(guard.tenure, guard.lease);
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
