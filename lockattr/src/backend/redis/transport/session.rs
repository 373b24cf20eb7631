//! Turns queued requests into one pipeline, and its replies back into theirs.
//!
//! Requests for several keys are merged only where they can all be on one shard. One address can
//! hide several: that server then either refuses the request, or runs it on the first key's shard
//! and finds the other keys missing. Either way they are sent again alone, and never merged again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use redis::{Cmd, Pipeline, PushKind, ServerError, Value};
use tokio::time::Instant;

use super::batch::{Batch, Job, Part};
use super::context::Acks;
use super::dial::{Dialect, info, is_message};
use super::failure::{self, Detour};
use super::health::FRESH;
use super::mailbox::MAX_BATCH;
use super::request::{Operation, Script};
use super::server::Server;
use super::status::Status;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::locked;
use crate::types::receipt::Receipt;
use crate::types::time::millis;

/// A merged request's later key was not found, so it may be on another shard.
fn is_missing(index: usize, value: &Value) -> bool {
    index > 0 && *value == Value::Int(0)
}

/// What the server is believed to know of one connection.
pub(super) struct Session {
    server: Arc<Server>,
    status: Arc<Status>,
    dialect: Dialect,
    answers_info: bool,
    opened: Instant,
    scripts: Vec<&'static Script>,
    /// Channels stay within their shard, which takes a cluster of Redis 7 or later.
    sharded: bool,
}

impl Session {
    pub(super) fn new(
        server: Arc<Server>,
        status: Arc<Status>,
        dialect: Dialect,
        answers_info: bool,
    ) -> Self {
        let (sharded, opened) = (server.context.is_cluster, Instant::now());
        Self { server, status, dialect, answers_info, opened, scripts: Vec::new(), sharded }
    }

    pub(super) fn pack(&mut self, jobs: impl Iterator<Item = Job>) -> (Batch, Pipeline) {
        let (context, now) = (&self.server.context, Instant::now());
        // A cluster takes several keys only from one slot, and not while that slot moves.
        let merges = self.dialect == Dialect::Resp3
            && !context.is_cluster
            && !self.server.is_sharded.load(Relaxed);
        let listens = self.dialect == Dialect::Resp3 && !self.server.garbles_messages.load(Relaxed);
        let (mut subscriptions, mut groups) = (Vec::new(), Vec::<Vec<Job>>::new());
        let mut parts = Vec::with_capacity(jobs.size_hint().0);
        let mut is_replicated = false;
        for mut job in jobs.filter_map(|job| self.admit(job, now)) {
            is_replicated |= job.request.replicated;
            match job.request.channel.as_ref().filter(|_| !job.request.asking) {
                Some(_) if !listens => context.lacks_wake_ups.store(true, Relaxed),
                Some(channel) if locked(&self.status.channels).insert(channel.clone()) => {
                    subscriptions.push(Part::Subscription(channel.clone()));
                }
                _ => {}
            }
            if !merges || job.request.other_keys.len() > MAX_BATCH {
                job.request.other_keys.clear();
            }
            if merges && job.request.shared.is_some() {
                match groups.iter_mut().find(|group| group[0].request.merges_with(&job.request)) {
                    Some(group) => group.push(job),
                    None => groups.push(vec![job]),
                }
            } else {
                parts.extend(job.request.asking.then_some(Part::Asking));
                parts.push(if job.request.is_listed {
                    Part::Listed(vec![job])
                } else {
                    Part::One(job)
                });
            }
        }
        // Subscriptions first, so that no wake-up is missed. Then the groups, so that a release
        // still precedes its task's next acquisition.
        parts.splice(..0, subscriptions.into_iter().chain(groups.into_iter().map(Part::Listed)));

        let mut pipeline = Pipeline::with_capacity(parts.len() + 1);
        for part in &parts {
            match part {
                Part::One(job) => pipeline.add_command(self.command(std::slice::from_ref(job))),
                Part::Listed(jobs) => pipeline.add_command(self.command(jobs)),
                Part::Subscription(channel) => {
                    pipeline.cmd(if self.sharded { "SSUBSCRIBE" } else { "SUBSCRIBE" }).arg(channel)
                }
                Part::Asking => pipeline.cmd("ASKING"),
            };
        }
        let acks = is_replicated.then(|| self.server.acks());
        if let Some(acks @ 1..) = acks {
            // A batch that has queued behind another must still hear of too few replicas before it times out.
            pipeline.cmd("WAIT").arg(acks).arg(millis(self.server.context.io_timeout * 2 / 5));
        }
        let recounts = self.answers_info
            && self.server.context.acks == Acks::Connected
            && !parts.is_empty()
            && locked(&self.server.health).is_count_stale(now);
        if recounts {
            pipeline.cmd("INFO").arg("replication");
        }
        (Batch { sent: now, parts, acks, recounts }, pipeline)
    }

    /// Gives the job back if it is to be sent.
    fn admit(&self, job: Job, now: Instant) -> Option<Job> {
        let purpose = job.request.purpose;
        if let Some(error) = self.server.context.objection(purpose) {
            job.fail(error.privately(&self.server.name));
            return None;
        }
        let objection = locked(&self.server.health).objection(purpose, now);
        let Some(error) = objection.map(|error| error.privately(&self.server.name)) else {
            let is_left_out = job.request.is_optional && self.dialect == Dialect::Terse;
            return (!is_left_out && job.depart()).then_some(job);
        };
        if error.kind() == ErrorKind::Config && now > self.opened + FRESH {
            // An operator may have mended the server, and a new connection looks again.
            self.status.mailbox.close();
            job.detour(Detour::Reconnect(error));
        } else {
            job.fail(error);
        }
        None
    }

    fn command(&mut self, jobs: &[Job]) -> Cmd {
        let mut command = Cmd::with_capacity(10 + 3 * jobs.len(), 128 + 160 * jobs.len());
        let Some(Job { request: first, .. }) = jobs.first() else { return command };
        let keys = jobs.iter().map(|job| &*job.request.key).filter(|key| !key.is_empty());
        let keys = keys.chain(first.other_keys.iter().map(|key| &**key));
        match first.operation {
            Operation::Command(name) => command.arg(name),
            Operation::Script(script) => {
                let is_known = self.scripts.iter().any(|known| std::ptr::eq(*known, script));
                self.scripts.extend((!is_known).then_some(script));
                // `EVAL` caches the script too, and needs no right to `SCRIPT LOAD`.
                if is_known && !jobs.iter().any(|job| job.request.needs_source) {
                    command.arg("EVALSHA").arg(&script.hash).arg(keys.clone().count())
                } else {
                    command.arg("EVAL").arg(&script.source).arg(keys.clone().count())
                }
            }
        };
        for key in keys {
            command.arg(key);
        }
        let shared = first.shared.unwrap_or(0);
        let own = jobs.iter().flat_map(|job| &job.request.args[shared..]);
        first.args[..shared].iter().chain(own).for_each(|arg| arg.write(&mut command));
        command
    }

    /// Whether each reply is one that its request can have.
    pub(super) fn fits(&self, batch: &Batch, values: &[Value]) -> bool {
        if values.iter().any(is_message) {
            self.server.garbles_messages.store(true, Relaxed);
            return false;
        }
        let fits = |(part, value): (&Part, &Value)| match (part, value) {
            (_, Value::ServerError(_)) | (Part::Asking, Value::Okay) => true,
            (Part::One(job), value) => (job.request.fits)(value),
            (Part::Listed(jobs), Value::Array(values)) => {
                jobs.len() == values.len()
                    && jobs.iter().zip(values).enumerate().all(|(index, (job, value))| {
                        is_missing(index, value) || (job.request.fits)(value)
                    })
            }
            (
                Part::Subscription(_),
                Value::Push { kind: PushKind::Subscribe | PushKind::SSubscribe, .. },
            ) => true,
            (Part::Subscription(_), Value::Array(fields)) => {
                matches!(fields.first(), Some(Value::BulkString(kind)) if kind.ends_with(b"subscribe"))
            }
            _ => false,
        };
        let is_acknowledgement =
            |value| matches!(value, Some(&Value::Int(_) | &Value::ServerError(_)));
        batch.parts.iter().zip(values).all(fits)
            && (batch.acks.unwrap_or(0) == 0 || is_acknowledgement(values.get(batch.parts.len())))
            && (!batch.recounts || values.last().is_some_and(|reply| info(reply.clone()).is_ok()))
    }

    /// Answers each job, or moves it to `again`.
    pub(super) fn unpack(&mut self, batch: Batch, mut values: Vec<Value>, again: &mut Vec<Job>) {
        if batch.recounts
            && let Some(Ok(Some(text))) = values.pop().map(info)
        {
            self.server.count_replicas(&mut locked(&self.server.health), &text, Instant::now());
        }
        let replicated = match batch.acks {
            None => Ok(()),
            Some(0) => self.replicated(Value::Int(0)),
            Some(_) => self.replicated(values.pop().unwrap_or(Value::Nil)),
        };
        if replicated.is_err() {
            locked(&self.server.health).doubt_count();
        }
        for (part, value) in batch.parts.into_iter().zip(values) {
            match (part, value) {
                (Part::Subscription(channel), Value::ServerError(error)) => {
                    self.not_subscribed(&channel, &error)
                }
                (part, Value::ServerError(error)) => self.refused(part.into_jobs(), &error, again),
                (Part::One(job), value) => job.answer(value, &replicated),
                (Part::Listed(jobs), Value::Array(values)) => {
                    for (index, (mut job, value)) in jobs.into_iter().zip(values).enumerate() {
                        if is_missing(index, &value) {
                            (job.request.shared, job.request.was_missing) = (None, true);
                            job.request.receipt.iter().for_each(Receipt::bounce);
                            again.push(job);
                            continue;
                        }
                        let is_found = matches!(value, Value::Int(1..));
                        self.server
                            .is_sharded
                            .fetch_or(job.request.was_missing && is_found, Relaxed);
                        job.answer(value, &replicated);
                    }
                }
                _ => {}
            }
        }
    }

    /// Without the right to it, polling does the work. Anything else may pass.
    fn not_subscribed(&mut self, channel: &str, error: &ServerError) {
        let is_unknown = error.details().is_some_and(|text| text.contains("unknown command"));
        let is_too_old = self.sharded && is_unknown;
        self.sharded &= !is_too_old;
        if error.code() == "NOPERM" || (is_unknown && !is_too_old) {
            self.server.context.lacks_wake_ups.store(true, Relaxed);
        } else {
            locked(&self.status.channels).remove(channel);
        }
    }

    fn refused(&self, jobs: Vec<Job>, error: &ServerError, again: &mut Vec<Job>) {
        let has_many = jobs.len() > 1 || jobs.iter().any(|job| !job.request.other_keys.is_empty());
        let spans_shards = has_many && failure::is_about_slots(error);
        self.server.is_sharded.fetch_or(spans_shards, Relaxed);
        // One key that the user may not touch must not fail the others.
        let goes_alone = spans_shards || (has_many && error.code() == "NOPERM");
        if goes_alone || error.code() == "NOSCRIPT" {
            return again.extend(jobs.into_iter().map(|mut job| {
                job.request.shared = job.request.shared.filter(|_| !goes_alone);
                job.request.other_keys.retain(|_| !goes_alone);
                job.request.needs_source |= !goes_alone;
                job.request.receipt.iter().for_each(Receipt::bounce);
                job
            }));
        }
        let outcome = failure::from_reply(&self.server.name, error);
        if let Ok(Detour::Reconnect(_)) = outcome {
            self.status.mailbox.close();
        }
        for job in jobs {
            job.request.receipt.iter().for_each(if outcome.is_ok() {
                Receipt::bounce
            } else {
                Receipt::answer
            });
            match outcome.clone() {
                Ok(detour) => job.detour(detour),
                Err(error) => job.fail(error),
            }
        }
    }

    /// Judges a reply to `WAIT` by the latest count, so a replica that has just connected is not missed.
    fn replicated(&self, reply: Value) -> Result<()> {
        let (name, needed) = (&self.server.name, self.server.acks());
        let unavailable = |cause: &str| LockError::unavailable(cause).privately(name);
        let error = match reply {
            Value::Int(count) if usize::try_from(count).is_ok_and(|count| count >= needed) => {
                return Ok(());
            }
            Value::Int(count) => {
                unavailable(&format!("{count} of the {needed} required replicas acknowledged"))
            }
            Value::ServerError(error) => match failure::from_reply(name, &error) {
                Err(error) if error.kind() == ErrorKind::Config => error.reworded(
                    ErrorKind::Config,
                    "waiting for replicas needs WAIT, which is refused; `replicas=0` does without",
                ),
                Err(error) | Ok(Detour::Reconnect(error)) => error,
                Ok(Detour::Redirect { .. }) => unavailable("the server is no longer the primary"),
            },
            _ => unavailable("the server did not answer WAIT"),
        };
        Err(error.in_doubt())
    }
}
