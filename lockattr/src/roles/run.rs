//! Standing for a role, from the first request until `stop`.

use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;

use super::duty::{self, Duty, Work};
use super::{Role, Stop, persist, shards};
use crate::types::error::{LockError, Result};

impl Role {
    /// Stands for the role until `stop`, and runs `work` in a task of its own for each lock that it wins.
    ///
    /// After `stop` it asks each piece of work to [leave](Duty::asked_to_leave), waits for it under
    /// its lock, and releases. With shards it first gives the other members time to queue, at most 0.9 s.
    ///
    /// A loss drops the work, as it does a body. After a loss, an outage, or work that returned or
    /// panicked by itself, it tries again, about once a second at most. Dropping this future stops
    /// the work and releases.
    ///
    /// # Errors
    ///
    /// Only `Config` and `InvalidInput`. Any running work is first asked to leave, as after `stop`.
    pub async fn run<S, W, F>(self, stop: S, work: W) -> Result<(), LockError>
    where
        S: Future<Output = ()> + Send + 'static,
        W: Fn(Duty) -> F + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        let (stop, work): (_, Work) = (pin!(stop), Arc::new(move |duty| work(duty).boxed()));
        match self.shards {
            None => self.lead(stop, &work).boxed().await,
            Some(count) => shards::run(&self, count, stop, &work).boxed().await,
        }
    }

    async fn lead(&self, mut stop: Stop<'_>, work: &Work) -> Result<()> {
        // A wait without an end is silent in an outage, so a wrong address would look like a healthy follower.
        tokio::select! {
            biased;
            () = &mut stop => return Ok(()),
            reply = persist(|| self.client.inspect(&self.key)) => reply?,
        };
        loop {
            let guard = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                guard = self.win(0) => guard?,
            };
            let (leave, ended) = duty::start(guard, 0, work)?;
            let mut ended = pin!(ended);
            tokio::select! {
                biased;
                () = &mut stop => {
                    leave.ask();
                    ended.await;
                    return Ok(());
                }
                _ = &mut ended => {}
            }
        }
    }
}
