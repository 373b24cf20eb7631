//! A request with the way back to its sender, and the requests that left together.

use redis::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::failure::{Detour, Failure};
use super::request::{Reply, Request};
use crate::types::error::{LockError, Result};
use crate::types::receipt::Receipt;

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) reply: oneshot::Sender<Result<Reply, Failure>>,
}

impl Job {
    pub(super) fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    /// Whether it may still take longer than the timeouts.
    pub(super) fn has_time(&self) -> bool {
        self.request.until.is_some_and(|until| Instant::now() < until) && !self.is_abandoned()
    }

    /// False if it is not to be sent after all.
    pub(super) fn depart(&self) -> bool {
        (self.request.even_if_abandoned || !self.is_abandoned())
            && self.request.receipt.as_ref().is_none_or(Receipt::depart)
    }

    pub(super) fn fail(self, error: LockError) {
        let _ = self.reply.send(Err(Failure::Final(error)));
    }

    pub(super) fn detour(mut self, detour: Detour) {
        self.request.asking = false;
        let _ = self.reply.send(Err(Failure::Detour(Box::new(self.request), detour)));
    }

    pub(super) fn answer(self, value: Value, replicated: &Result<()>) {
        self.request.receipt.iter().for_each(Receipt::answer);
        let replicated = if self.request.replicated { replicated.clone() } else { Ok(()) };
        let _ = self.reply.send(Ok(Reply { value, replicated }));
    }
}

/// What awaits each reply of a pipeline.
pub(super) struct Batch {
    pub(super) sent: Instant,
    pub(super) parts: Vec<Part>,
    /// How many replicas must have its writes, if any request needs that. Unless it is zero, a `WAIT` follows the parts.
    pub(super) acks: Option<usize>,
    /// The pipeline ends in an `INFO`, which counts the replicas again.
    pub(super) recounts: bool,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost each request an allocation")]
pub(super) enum Part {
    One(Job),
    /// One script call, whose reply has a value for each.
    Listed(Vec<Job>),
    Subscription(String),
    Asking,
}

impl Part {
    pub(super) fn into_jobs(self) -> Vec<Job> {
        match self {
            Self::One(job) => vec![job],
            Self::Listed(jobs) => jobs,
            Self::Subscription(_) | Self::Asking => Vec::new(),
        }
    }
}

impl Batch {
    /// Fails the jobs that have no more time. They keep their positions, so that replies still match.
    pub(super) fn time_out(&mut self, error: &LockError) {
        let jobs = self.parts.iter_mut().flat_map(|part| match part {
            Part::One(job) => std::slice::from_mut(job),
            Part::Listed(jobs) => jobs,
            Part::Subscription(_) | Part::Asking => &mut [],
        });
        for job in jobs.filter(|job| !job.has_time()) {
            // Its sender is told of the failure, so a late NOSCRIPT must not send it again.
            job.request.even_if_abandoned = false;
            let reply = std::mem::replace(&mut job.reply, oneshot::channel().0);
            let _ = reply.send(Err(Failure::Final(error.clone())));
        }
    }

    pub(super) fn fail(self, error: &LockError) {
        self.parts.into_iter().flat_map(Part::into_jobs).for_each(|job| job.fail(error.clone()));
    }
}
