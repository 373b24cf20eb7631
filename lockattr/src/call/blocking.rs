//! Calls from code that is not async. The background thread makes their requests, and the body runs
//! on the caller's.

use super::entry::{Entry, Outcome, release};
use super::frame::Frame;
use crate::env;
use crate::lease::{Check, Keeper};
use crate::types::error::Result;

/// Blocks until `step` is done, as a call inside whatever this thread holds.
pub(crate) fn block_on<T: Send + 'static>(
    step: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    env::block_on(Frame::carry(Frame::current(), step))
}

impl Entry {
    /// The body cannot be stopped, so `max_hold` releases under it, as under a guard.
    pub fn run_blocking<T>(self, body: impl FnOnce() -> T, is_error: fn(&T) -> bool) -> Outcome<T> {
        let Some(mut held) = self.0 else { return Outcome::Done(Frame::unlocked().scope(body)) };
        held.keeper.iter().for_each(|keeper| keeper.hold().note_span());
        let result = held.lease.check(Check::Held).map(|()| {
            held.delay.start();
            held.frame.scope(body)
        });
        held.body_ended(&result, is_error);
        let mut verdict = held.lease.check(Check::Held);
        if let Some(keeper) = held.keeper.take() {
            verdict = verdict.and(env::block_on(async { release(keeper).await }));
        }
        held.outcome(result, verdict)
    }

    /// Comes before `run_blocking`, on the clock that the lease counts by.
    pub(crate) fn enforce_max_hold(&self) {
        self.0.iter().flat_map(|held| &held.keeper).for_each(Keeper::enforce_max_hold);
    }
}
