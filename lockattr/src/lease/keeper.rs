//! The right to keep a hold. The last keeper to let go ends it, and dropping one lets go.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::time::Instant;

use super::hold::Hold;
use super::state::{Check, Ending, Fault};
use super::watchdog::Watchdog;
use crate::backend::{Abandoned, Grant};
use crate::env;
use crate::types::Few;
use crate::types::error::Result;
use crate::types::key::Key;
use crate::types::options::Policy;
use crate::types::telemetry::Interruption;
use crate::types::token::Label;

pub(crate) struct Keeper {
    hold: Arc<Hold>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Keeping,
    /// Its call's body is running.
    Running,
    Left,
    /// It was the last.
    Ended,
}

impl Keeper {
    pub(crate) fn new(watchdog: &Arc<Watchdog>, policy: Policy, label: Label, keys: usize) -> Self {
        Self { hold: Hold::new(watchdog, policy, label, keys), stage: Stage::Keeping }
    }

    /// One more keeper, unless the hold has ended.
    pub(super) fn share(hold: &Arc<Hold>) -> Option<Self> {
        (hold.watchdog().process().is_current() && hold.step(|state, _, _| state.share()))
            .then(|| Self { hold: hold.clone(), stage: Stage::Keeping })
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.hold.step(|state, _, _| state.is_shared())
    }

    pub(crate) fn hold(&self) -> &Arc<Hold> {
        &self.hold
    }

    /// Keys come in byte order.
    pub(crate) fn add(&self, key: Key, grant: Grant) {
        self.hold.add(key, grant);
    }

    /// Gives the time at which the lease started.
    pub(crate) fn start(&self) -> impl Future<Output = Result<Instant>> {
        self.hold.start()
    }

    pub(crate) fn run(&mut self) {
        self.stage = Stage::Running;
        if self.hold.watchdog().process().is_current() {
            self.hold.run();
        }
        self.hold.note_span();
    }

    /// For a holder with no body to stop: releases once `max_hold` has passed.
    pub(crate) fn enforce_max_hold(&self) {
        if self.hold.watchdog().process().is_current() && self.hold.policy().max_hold.is_some() {
            let hold = self.hold.clone();
            self.hold.watchdog().backend().spawn(Box::pin(async move {
                hold.until_fails(Check::Held).await;
                hold.end(|state, now| state.is_overdue(now))
                    .into_iter()
                    .for_each(|ending| abandon(ending, Abandoned::Dropped));
            }));
        }
    }

    fn end(&mut self) -> Option<Ending> {
        let was_running = self.stage == Stage::Running;
        let ending = self.hold.end(|state, now| {
            self.stage = if state.leave(was_running) { Stage::Ended } else { Stage::Left };
            self.stage == Stage::Ended || state.is_overdue(now)
        });
        if ending.is_none() && was_running {
            self.enforce_max_hold();
        }
        ending
    }

    /// Fails with `Lost` if the lease had ended early, or with why the release is unconfirmed.
    pub(crate) fn release(mut self) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let Some(ending) = self.end() else { return Ok(()) };
            self.see_through(ending).await
        })
    }

    /// As `release`, and the keys stay for `span`. `None` if there is another keeper.
    pub(crate) fn release_keeping(
        mut self,
        span: Duration,
    ) -> Option<impl Future<Output = Result<()>>> {
        let ending = self.hold.end(|state, now| {
            let is_alone = !state.is_shared();
            if is_alone {
                state.keep(None, now + span);
                state.leave(false);
            }
            is_alone
        })?;
        self.stage = Stage::Ended;
        Some(async move { self.see_through(ending).await })
    }

    async fn see_through(&self, Ending { claims, .. }: Ending) -> Result<()> {
        let mut releases = claims.into_iter().map(|(claim, options)| claim.release(options));
        let answers = match (releases.next(), releases.len()) {
            (Some(only), 0) => Few::from([only.await]),
            (first, _) => Box::pin(join_all(first.into_iter().chain(releases))).await.into(),
        };
        let fault = self.hold.step(|state, _, now| {
            if let Some(slot) = answers.iter().position(|held| matches!(held, Ok(false))) {
                state.found_gone(slot, now);
            }
            let failure =
                answers.into_iter().enumerate().find_map(|(slot, held)| Some((slot, held.err()?)));
            state.loss().or_else(|| failure.map(|(slot, error)| Fault(state.key(slot), error)))
        });
        fault.map_or(Ok(()), |fault| Err(self.hold.error(fault)))
    }

    /// Starts the release at once, so that it precedes the caller's next request.
    pub(crate) fn release_in_background(mut self) {
        self.end().into_iter().for_each(|ending| abandon(ending, Abandoned::InBackground));
    }
}

fn abandon(ending: Ending, reason: Abandoned) {
    ending.claims.into_iter().for_each(|(claim, options)| claim.abandon(options, reason));
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if !self.hold.watchdog().process().is_current() {
            return std::mem::forget(self.hold.clone());
        }
        if matches!(self.stage, Stage::Keeping | Stage::Running) {
            let interruption = match (std::thread::panicking(), self.stage) {
                (true, _) => Some(Interruption::Panicked),
                (_, stage) => (stage == Stage::Running).then_some(Interruption::Cancelled),
            };
            self.hold.step(|state, _, _| state.interruption = state.interruption.or(interruption));
            if let Some(ending) = self.end() {
                let was_running = ending.was_running;
                abandon(
                    ending,
                    if was_running { Abandoned::Cancelled } else { Abandoned::Dropped },
                );
            }
        }
        if self.stage == Stage::Ended {
            self.hold.report_release();
        }
        env::await_loose_releases();
    }
}
