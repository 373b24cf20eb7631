//! Credentials that a user's function supplies, and that expire.
//!
//! The function runs on a thread of its own: it may block, and the caller's runtime may be gone by
//! the time that a renewal needs a connection. A dial that times out does not cancel it, so the
//! answer of a slow one serves the next dial.

use std::error::Error;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use once_cell::sync::OnceCell;

use crate::env::{Apart, PerProcess};
use crate::types::error::{LockError, Result};
use crate::types::locked;

/// After this long a call of the function is dropped, and another may be made. A cloud's token service has
/// done its own retries by then.
const GIVE_UP: Duration = Duration::from_secs(30);

type Supplied = Result<(String, String), Box<dyn Error + Send + Sync>>;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Credentials {
    pub(crate) user: String,
    pub(crate) password: String,
}

pub(crate) struct Provider {
    supply: std::sync::Arc<dyn Fn() -> BoxFuture<'static, Supplied> + Send + Sync>,
    asking: PerProcess<Asking>,
}

#[derive(Default)]
struct Asking {
    thread: OnceCell<Apart>,
    /// The last answer, or the one that is on its way.
    answer: Mutex<Option<Shared<BoxFuture<'static, Result<Credentials>>>>>,
}

const FAILED: &str = "the credentials provider failed";

fn failure(cause: impl std::fmt::Display) -> LockError {
    LockError::unavailable(format!("{FAILED}: {cause}"))
}

impl Provider {
    pub(crate) fn new(
        supply: impl Fn() -> BoxFuture<'static, Supplied> + Send + Sync + 'static,
    ) -> Self {
        Self { supply: std::sync::Arc::new(supply), asking: PerProcess::new() }
    }

    pub(super) async fn credentials(&self) -> Result<Credentials> {
        let thread = self
            .asking
            .get()
            .thread
            .get_or_try_init(|| Apart::start("lockattr-login"))
            .map_err(failure)?;
        let answer = {
            let mut answer = locked(&self.asking.get().answer);
            answer.take_if(|answer| answer.peek().is_some_and(Result::is_err));
            answer.get_or_insert_with(|| self.ask(thread).boxed().shared()).clone()
        };
        answer.await
    }

    fn ask(&self, thread: &Apart) -> impl Future<Output = Result<Credentials>> + use<> {
        let supply = self.supply.clone();
        thread.run(async move { tokio::time::timeout(GIVE_UP, supply()).await }).map(|outcome| {
            match outcome {
                Some(Ok(Ok((user, password)))) => Ok(Credentials { user, password }),
                Some(Ok(Err(error))) => Err(LockError::unavailable(FAILED).caused_by(error)),
                Some(Err(_)) => Err(failure("it did not answer")),
                None => Err(failure("it panicked")),
            }
        })
    }

    /// The server has refused these, or closed a connection that used them.
    pub(super) fn forget(&self, stale: &Credentials) {
        locked(&self.asking.get().answer).take_if(|answer| {
            answer.peek().is_some_and(|known| known.as_ref().ok() == Some(stale))
        });
    }
}
