//! A body that outlives its caller, in a task of its own.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::entry::{Entry, Outcome};
use super::frame::Frame;
use crate::env;
use crate::lease::Work;
use crate::types::error::{ErrorKind, LockError};

impl Entry {
    /// The body's panic is its caller's, if that is still there.
    pub(crate) async fn run_to_completion<F>(
        self,
        body: F,
        is_error: fn(&F::Output) -> bool,
    ) -> Outcome<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let runtime = match env::runtime() {
            Ok(runtime) => runtime,
            Err(error) => return Outcome::Failed(error),
        };
        let caller = Frame::current();
        let listed = self.0.as_ref().map(|locked| locked.lease.list_as(Work::Finishing));
        // Dropped in this order, even if the task is never polled.
        let parts = (body, self, caller.as_deref().map(Frame::retain_all), listed);
        // A call that takes no lock makes its frame only as it runs, inside its caller's.
        let running = Frame::carry(caller, async move {
            let (body, entry, callers, _listed) = { parts };
            let _callers = callers;
            let mut entry = entry;
            let body = pin!(Some(body));
            entry.run(body, is_error).await
        });
        let (send, outcome) = oneshot::channel();
        let task = AssertUnwindSafe(running).catch_unwind().map(|outcome| drop(send.send(outcome)));
        env::spawn(&runtime, task.in_current_span());
        match outcome.await {
            Ok(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => {
                Outcome::Failed(LockError::new(ErrorKind::Lost, "the body's runtime shut down"))
            }
        }
    }
}
