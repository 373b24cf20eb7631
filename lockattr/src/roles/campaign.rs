//! Standing for a leader's role in the background, for a service whose own loop asks whether it leads.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::Instrument;

use super::Role;
use super::duty::{SHORTEST_REST, Term};
use super::persist::Persistence;
use crate::api::Guard;
use crate::env;
use crate::lease::Lease;
use crate::types::error::{LockError, Result};

/// A process that stands for leader, from [`Role::campaign`]. Dropping it releases the role, and stops standing.
#[must_use = "the campaign ends when this is dropped"]
pub struct Campaign {
    state: Arc<watch::Sender<State>>,
}

enum State {
    Standing,
    Leading(Guard, Term),
    Ended(LockError),
}

impl Role {
    /// Stands for the role in a task of the current runtime, and again after each loss, until the result is dropped.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lockattr::LockError> {
    /// # let client = lockattr::Client::in_memory();
    /// # fn send_due_reminders() {}
    /// let campaign = client.leader("reminders").campaign()?;
    /// # campaign.elected().await?;
    /// // In the service's own loop:
    /// if campaign.is_leader() {
    ///     send_due_reminders();
    /// }
    /// campaign.resign().await;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` for shards, or for an option out of range. `Config` outside a runtime.
    pub fn campaign(self) -> Result<Campaign, LockError> {
        if self.shards.is_some() {
            let cause = "a campaign is for one leader: shards need `run` or `try_run`";
            return Err(LockError::invalid(cause).for_key(&self.key));
        }
        self.check()?;
        self.lock(0).check()?;
        let state = Arc::new(watch::Sender::new(State::Standing));
        let (shared, mut changes) = (state.clone(), state.subscribe());
        let task = async move {
            let error = tokio::select! {
                biased;
                _ = changes.wait_for(|state| matches!(state, State::Ended(_))) => return,
                Err(error) = self.keep_standing(&shared) => error,
            };
            let told = error.retold();
            let message = "a campaign has ended, and this process will not lead";
            env::report(
                move || tracing::error!(template = self.name, error = %told.logged(), "{message}"),
            );
            advance(&shared, State::Ended(error));
        };
        env::spawn(&env::runtime()?, task.in_current_span());
        Ok(Campaign { state })
    }

    async fn keep_standing(&self, state: &watch::Sender<State>) -> Result<Infallible> {
        let persistence = Persistence::default();
        loop {
            let guard = persistence.stand(self.lock(0)).await?;
            let (lease, term) = (guard.clone(), Term::begin(&guard, self.name));
            advance(state, State::Leading(guard, term));
            lease.lost().await;
            advance(state, State::Standing);
            sleep(SHORTEST_REST).await;
        }
    }
}

/// Changes the state unless it has ended. Gives the one that is left over, to be dropped with no lock held.
fn advance(state: &watch::Sender<State>, mut next: State) -> State {
    state.send_modify(|state| {
        if !matches!(state, State::Ended(_)) {
            std::mem::swap(state, &mut next);
        }
    });
    next
}

impl Campaign {
    /// Whether this process leads now. It asks the lease, so it is false before a rival can lead,
    /// unless the key is removed.
    #[must_use]
    pub fn is_leader(&self) -> bool {
        self.lease().is_some()
    }

    /// Waits until this process leads, and gives its lease, as for a [`proof`](Lease::proof) or to await [its
    /// loss](Lease::lost). It is safe to cancel.
    ///
    /// # Errors
    ///
    /// `Config` if the store refused the first request. `InvalidInput` after [`resign`](Self::resign).
    pub async fn elected(&self) -> Result<Lease, LockError> {
        let mut changes = self.state.subscribe();
        loop {
            if let State::Ended(error) = &*changes.borrow_and_update() {
                return Err(error.clone());
            }
            if let Some(lease) = self.lease() {
                return Ok(lease);
            }
            let _ = changes.changed().await;
        }
    }

    /// Stops standing, and waits for the role's release if this process has it.
    pub async fn resign(&self) {
        if let State::Leading(guard, _term) = self.end() {
            // A release that fails is repeated in the background.
            let _ = guard.release().await;
        }
    }

    fn lease(&self) -> Option<Lease> {
        let lease = match &*self.state.borrow() {
            State::Leading(guard, _) => Lease::clone(guard),
            _ => return None,
        };
        lease.is_held().then_some(lease)
    }

    fn end(&self) -> State {
        advance(&self.state, State::Ended(LockError::invalid("the campaign has resigned")))
    }
}

impl Drop for Campaign {
    fn drop(&mut self) {
        self.end();
    }
}

impl fmt::Debug for Campaign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Campaign").field("lease", &self.lease()).finish_non_exhaustive()
    }
}
