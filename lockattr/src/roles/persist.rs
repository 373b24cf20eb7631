//! Keeps a role or a watch going through an outage.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::sleep;

use crate::api::{Guard, Lock};
use crate::backend::timing::{LONGEST_DIAL_PAUSE, back_off};
use crate::env;
use crate::types::error::{ErrorKind, Result};

#[derive(Default)]
pub(super) struct Persistence {
    /// From then on a refusal is the store's state, as while its users are made again, and not a mistake in the set-up.
    has_worked: AtomicBool,
    /// A warning has been given, and no request has succeeded since.
    is_failing: AtomicBool,
}

impl Persistence {
    pub(super) fn note_success(&self) {
        self.has_worked.store(true, Relaxed);
    }

    /// Repeats a request until it succeeds, or fails in a way that time cannot mend. It warns once for each outage.
    pub(super) async fn repeat<T, F: Future<Output = Result<T>>>(
        &self,
        request: impl Fn() -> F,
    ) -> Result<T> {
        let mut failures = 0_u32;
        loop {
            let error = match request().await {
                Ok(answer) => {
                    self.is_failing.store(false, Relaxed);
                    return Ok(answer);
                }
                Err(error) => error,
            };
            let is_set_up_wrongly =
                error.kind() == ErrorKind::Config && !self.has_worked.load(Relaxed);
            if is_set_up_wrongly || error.kind() == ErrorKind::InvalidInput {
                return Err(error);
            }
            if !self.is_failing.swap(true, Relaxed) {
                // That leaves out the key, which the client may hide from events.
                let error = error.retold();
                let message = "a role or a watch cannot reach the store, and keeps trying";
                env::report(
                    move || tracing::warn!(template = "(role)", error = %error.logged(), "{message}"),
                );
            }
            failures = failures.saturating_add(1);
            sleep(back_off(failures, LONGEST_DIAL_PAUSE)).await;
        }
    }

    pub(super) async fn acquire(&self, lock: Lock) -> Result<Guard> {
        let guard = self.repeat(|| lock.clone().acquire()).await?;
        self.note_success();
        Ok(guard)
    }

    /// `None` if another holds it for all of `wait`.
    pub(super) async fn acquire_within(&self, lock: Lock, wait: Duration) -> Result<Option<Guard>> {
        let attempt = || async {
            match lock.clone().wait(wait).acquire().await {
                Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        let guard = self.repeat(attempt).await?;
        self.note_success();
        Ok(guard)
    }

    /// For a role's first lock. A wait without an end is silent in an outage, so one attempt comes first. Otherwise a
    /// wrong address would look like a healthy follower.
    pub(super) async fn stand(&self, lock: Lock) -> Result<Guard> {
        if !self.has_worked.load(Relaxed)
            && let Some(guard) = self.acquire_within(lock.clone(), Duration::ZERO).await?
        {
            return Ok(guard);
        }
        self.acquire(lock).await
    }
}
