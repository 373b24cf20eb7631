//! Turns queued requests into one pipeline, and its replies back into theirs.

use std::sync::Arc;

use redis::{Cmd, Pipeline, Value};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::failure::{self, Detour, Failure};
use super::link::Status;
use super::node::Server;
use super::request::Operation;
use super::{Reply, Request, Script};
use crate::types::error::{LockError, Result};
use crate::types::locked;
use crate::types::receipt::Receipt;
use crate::types::time::millis;

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) reply: oneshot::Sender<Result<Reply, Failure>>,
}

impl Job {
    pub(super) fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    /// False if it is not to be sent after all.
    fn depart(&self) -> bool {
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

    fn answer(self, value: Value, replicated: &Result<()>) {
        self.request.receipt.iter().for_each(Receipt::answer);
        let _ = self.reply.send(Ok(Reply { value, replicated: replicated.clone() }));
    }
}

/// What awaits each reply of a pipeline.
pub(super) struct Batch {
    pub(super) sent: Instant,
    parts: Vec<Part>,
    /// If not zero, the pipeline ends in a `WAIT` for this many replicas.
    acks: usize,
}

enum Part {
    One(Job),
    Merged(Vec<Job>),
    Subscription(String),
    Asking,
}

impl Part {
    fn into_jobs(self) -> Vec<Job> {
        match self {
            Self::One(job) => vec![job],
            Self::Merged(jobs) => jobs,
            Self::Subscription(_) | Self::Asking => Vec::new(),
        }
    }
}

impl Batch {
    pub(super) fn fail(self, error: &LockError) {
        self.parts.into_iter().flat_map(Part::into_jobs).for_each(|job| job.fail(error.clone()));
    }
}

/// What the server is believed to know of one connection.
pub(super) struct Session {
    server: Arc<Server>,
    status: Arc<Status>,
    scripts: Vec<&'static Script>,
    /// Channels stay within their shard, which takes a cluster of Redis 7 or later.
    sharded: bool,
    pub(super) channels: usize,
}

impl Session {
    pub(super) fn new(server: Arc<Server>, status: Arc<Status>) -> Self {
        Self {
            sharded: server.context.is_cluster,
            server,
            status,
            scripts: Vec::new(),
            channels: 0,
        }
    }

    pub(super) fn pack(
        &mut self,
        jobs: impl Iterator<Item = Job>,
        acks: usize,
    ) -> (Batch, Pipeline) {
        let mut groups: Vec<Vec<Job>> = Vec::new();
        let mut subscriptions = Vec::new();
        let mut parts = Vec::with_capacity(jobs.size_hint().0);
        for job in jobs.filter(Job::depart) {
            if let Some(channel) = job.request.channel.as_ref().filter(|_| !job.request.asking) {
                let mut channels = locked(&self.status.channels);
                if !channels.contains(channel) {
                    channels.insert(channel.clone());
                    self.channels = channels.len();
                    subscriptions.push(Part::Subscription(channel.clone()));
                }
            }
            // A cluster takes several keys only from one slot, and not while that slot moves.
            if job.request.shared.is_some() && !self.server.context.is_cluster {
                match groups.iter_mut().find(|group| group[0].request.merges_with(&job.request)) {
                    Some(group) => group.push(job),
                    None => groups.push(vec![job]),
                }
            } else {
                parts.extend(job.request.asking.then_some(Part::Asking));
                parts.push(if job.request.is_listed {
                    Part::Merged(vec![job])
                } else {
                    Part::One(job)
                });
            }
        }
        // Subscriptions first, so that no wake-up is missed. Then the groups, so that a release
        // still precedes its task's next acquisition.
        parts.splice(..0, subscriptions.into_iter().chain(groups.into_iter().map(Part::Merged)));

        let mut pipeline = Pipeline::with_capacity(parts.len() + 1);
        for part in &parts {
            match part {
                Part::One(job) => pipeline.add_command(self.command(std::slice::from_ref(job))),
                Part::Merged(jobs) => pipeline.add_command(self.command(jobs)),
                Part::Subscription(channel) => {
                    pipeline.cmd(if self.sharded { "SSUBSCRIBE" } else { "SUBSCRIBE" }).arg(channel)
                }
                Part::Asking => pipeline.cmd("ASKING"),
            };
        }
        if acks > 0 && !parts.is_empty() {
            pipeline.cmd("WAIT").arg(acks).arg(millis(self.server.context.io_timeout / 2));
        }
        (Batch { sent: Instant::now(), parts, acks }, pipeline)
    }

    fn command(&mut self, jobs: &[Job]) -> Cmd {
        let mut command = Cmd::with_capacity(10 + 3 * jobs.len(), 128 + 160 * jobs.len());
        let Some(Job { request: first, .. }) = jobs.first() else { return command };
        match first.operation {
            Operation::Command(name) => command.arg(name),
            Operation::Script(script) => {
                let is_known = self.scripts.iter().any(|known| std::ptr::eq(*known, script));
                self.scripts.extend((!is_known).then_some(script));
                // `EVAL` caches the script too, and needs no right to `SCRIPT LOAD`.
                if is_known && !jobs.iter().any(|job| job.request.needs_source) {
                    command.arg("EVALSHA").arg(&script.hash).arg(jobs.len())
                } else {
                    command.arg("EVAL").arg(script.source).arg(jobs.len())
                }
            }
        };
        for job in jobs {
            command.arg(&*job.request.key);
        }
        let shared = first.shared.unwrap_or(0);
        let own = jobs.iter().flat_map(|job| &job.request.args[shared..]);
        first.args[..shared].iter().chain(own).for_each(|arg| arg.write(&mut command));
        command
    }

    /// Answers each job, or moves it to `again`. Calls `retire` if this is the wrong server.
    /// True if too few replicas acknowledged.
    pub(super) fn unpack(
        &mut self,
        batch: Batch,
        mut values: Vec<Value>,
        again: &mut Vec<Job>,
        mut retire: impl FnMut(),
    ) -> bool {
        let replicated =
            if batch.acks > 0 { self.replicated(batch.acks, values.pop()) } else { Ok(()) };
        for (part, value) in batch.parts.into_iter().zip(values) {
            match (part, value) {
                (Part::Subscription(channel), Value::ServerError(error)) => {
                    // Without the right to it, polling does the work. Anything else may pass.
                    let text = error.details().unwrap_or_default();
                    let is_too_old = self.sharded && text.contains("unknown command");
                    self.sharded &= !is_too_old;
                    if error.code() != "NOPERM" && (is_too_old || !text.contains("unknown command"))
                    {
                        locked(&self.status.channels).remove(&channel);
                    }
                }
                (part, Value::ServerError(error)) if error.code() == "NOSCRIPT" => {
                    again.extend(part.into_jobs().into_iter().map(|mut job| {
                        job.request.needs_source = true;
                        job.request.receipt.iter().for_each(Receipt::bounce);
                        job
                    }));
                }
                (part, Value::ServerError(error)) => {
                    let outcome = failure::from_reply(&self.server.name, &error);
                    if let Ok(Detour::Reconnect(_)) = outcome {
                        retire();
                    }
                    for job in part.into_jobs() {
                        let ending =
                            if outcome.is_ok() { Receipt::bounce } else { Receipt::answer };
                        job.request.receipt.iter().for_each(ending);
                        match outcome.clone() {
                            Ok(detour) => job.detour(detour),
                            Err(error) => job.fail(error),
                        }
                    }
                }
                (Part::One(job), value) => job.answer(value, &replicated),
                (Part::Merged(jobs), Value::Array(values)) => {
                    jobs.into_iter()
                        .zip(values)
                        .for_each(|(job, value)| job.answer(value, &replicated));
                }
                _ => {}
            }
        }
        replicated.is_err()
    }

    fn replicated(&self, needed: usize, reply: Option<Value>) -> Result<()> {
        let name = &self.server.name;
        let error = match reply {
            Some(Value::Int(count))
                if usize::try_from(count).is_ok_and(|count| count >= needed) =>
            {
                return Ok(());
            }
            Some(Value::Int(count)) => LockError::unavailable(format!(
                "{count} of the {needed} required replicas of {name} acknowledged"
            )),
            Some(Value::ServerError(error)) => match failure::from_reply(name, &error) {
                Err(error) | Ok(Detour::Reconnect(error)) => error,
                Ok(Detour::Redirect { .. }) => {
                    LockError::unavailable(format!("{name} is no longer the primary"))
                }
            },
            _ => LockError::unavailable(format!("{name} did not answer WAIT")),
        };
        Err(error.in_doubt())
    }
}
