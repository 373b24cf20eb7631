//! Standing for a role, from the first request until `stop`.

use std::convert::Infallible;
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;

use super::duty::{self, Duty, Work};
use super::persist::Persistence;
use super::{Role, Stop, shards};
use crate::types::error::{LockError, Result};

impl Role {
    /// Stands for the role until `stop`, and runs `work` in a task of its own for each lock that it wins.
    ///
    /// After `stop` it asks each piece of work to [leave](Duty::asked_to_leave), waits for it under
    /// its lock, and releases. With shards it first gives the other members time to queue, about a second.
    ///
    /// A loss drops the work, as it does a body. After a loss, an outage, or work that returned or
    /// panicked by itself, it tries again, about once a second at most. Dropping this future stops
    /// the work and releases.
    ///
    /// # Errors
    ///
    /// `InvalidInput`, and `Config` until the store has first accepted a request for a lock. Any running work is first asked to leave, as after `stop`.
    pub async fn run<S, W, F>(self, stop: S, work: W) -> Result<(), LockError>
    where
        S: Future<Output = ()> + Send + 'static,
        W: Fn(Duty) -> F + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        self.try_run(stop, move |duty| work(duty).map(Ok::<(), Infallible>)).await
    }

    /// As [`run`](Self::run), for work that can fail. An error is logged, and the work is started again.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub async fn try_run<S, W, F, E>(self, stop: S, work: W) -> Result<(), LockError>
    where
        S: Future<Output = ()> + Send + 'static,
        W: Fn(Duty) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Display,
    {
        self.check()?;
        let explain = |outcome: Result<(), E>| outcome.map_err(|error| format!("{error:#}"));
        let start = Arc::new(move |duty| {
            let working = work(duty);
            async move { explain(working.await) }.boxed()
        });
        let work = Work { start, name: self.name, leave_within: self.leave_within };
        let stop = pin!(stop);
        match self.shards {
            None => self.lead(stop, &work).boxed().await,
            Some(count) => shards::run(&self, count, stop, &work).boxed().await,
        }
    }

    async fn lead(&self, mut stop: Stop<'_>, work: &Work) -> Result<()> {
        let persistence = Persistence::default();
        loop {
            let guard = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                guard = persistence.stand(self.lock(0)) => guard?,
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
