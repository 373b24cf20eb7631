//! Makes one call through the attribute or the builder, before its witness.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join, join_all};
use lockattr::{__private, Client, ErrorKind, Guard, Lease, Lock, LockError, distributed_lock};
use send_wrapper::SendWrapper;
use simulated_system::reached;
use tokio::time::sleep;

use crate::call::{Body, Call, Failure, Form, Kind, OnLost};
use crate::rings;
use crate::scenario::{Topology, ms};
use crate::witness::Witness;
use crate::world::{Phase, World};

#[distributed_lock(
    key = "<call.keys[]>", client = worker.client, ttl = call.ttl, wait = call.wait, retry = call.retry,
    renew = call.renew, min_hold = call.min_hold, max_hold = call.max_hold, guard = lease,
    cooldown = call.cooldown, label = witness.id()
)]
async fn by_attribute(worker: &Worker, call: &Call, witness: &Witness) -> Result<(), Failure> {
    worker.body(call, witness, lease).await
}

#[distributed_lock(
    key = "<call.keys[]>", client = worker.client, ttl = call.ttl, wait = call.wait, retry = call.retry,
    renew = call.renew, min_hold = call.min_hold, max_hold = call.max_hold, guard = lease,
    cooldown = call.cooldown, label = witness.id(), lock_delay = delay
)]
async fn by_attribute_with_delay(
    worker: &Worker,
    call: &Call,
    witness: &Witness,
    delay: Duration,
) -> Result<(), Failure> {
    worker.body(call, witness, lease).await
}

#[derive(Clone)]
pub struct Worker {
    pub world: Rc<World>,
    pub client: Client,
    pub process: usize,
}

impl Worker {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        tokio::task::spawn_local(simulated_system::within((self.process, false), task));
    }

    pub fn make(&self, call: Call) -> LocalBoxFuture<'_, ()> {
        Box::pin(async move {
            let call = Rc::new(call);
            let witness = Rc::new(Witness::begin(&self.world, self.process, &call));
            let mut locked = pin!(self.lock(&call, &witness));
            let mut polls = 0;
            let mut nap = pin!(sleep(call.nap));
            let outcome = poll_fn(|cx| {
                if polls == 1 && !call.nap.is_zero() {
                    ready!(nap.as_mut().poll(cx));
                }
                polls += 1;
                if call.dropped_at == Some((polls, false)) {
                    return Poll::Ready(None);
                }
                match locked.as_mut().poll(cx) {
                    Poll::Pending if call.dropped_at == Some((polls, true)) => Poll::Ready(None),
                    Poll::Pending if polls == 1 && !call.nap.is_zero() => {
                        cx.waker().wake_by_ref();
                        Poll::Pending
                    }
                    poll => poll.map(Some),
                }
            });
            witness.end(outcome.await);
        })
    }

    fn options(&self, call: &Call, label: u64) -> Lock {
        let lock = self.client.lock_all(&call.keys).label(label).reentrant(call.is_reentrant);
        let lock = lock.ttl(call.ttl).retry(call.retry).renew(call.renew);
        let lock = lock.min_hold(call.min_hold).max_hold(call.max_hold);
        let lock =
            if call.wait == Duration::MAX { lock.wait_forever() } else { lock.wait(call.wait) };
        let lock = if call.is_batched { lock.batched() } else { lock };
        let lock = if call.releases_in_background { lock.release_in_background() } else { lock };
        let lock = if let Some(delay) = call.lock_delay { lock.lock_delay(delay) } else { lock };
        let lock = match call.on_lost {
            OnLost::Cancel => lock,
            OnLost::Finish => lock.finish_on_loss(),
            OnLost::Keep => lock.keep_on_loss(),
        };
        match call.kind {
            Kind::Write => lock,
            Kind::Read => lock.read(),
            Kind::Permits(permits) => lock.permits(permits),
            Kind::Segments(count) => lock.segments(0..count),
        }
    }

    /// The attribute takes some options only as literals. For those, this makes the calls that it
    /// expands to, so that they can be combined at run time.
    async fn lock(&self, call: &Rc<Call>, witness: &Rc<Witness>) -> Result<(), Failure> {
        let literals = (call.kind, call.form, call.on_lost, call.is_reentrant);
        if literals == (Kind::Write, Form::Body, OnLost::Cancel, true)
            && !(call.is_batched || call.releases_in_background)
        {
            return match call.lock_delay {
                Some(delay) => by_attribute_with_delay(self, call, witness, delay).await,
                None => by_attribute(self, call, witness).await,
            };
        }
        let lock = self.options(call, witness.id());
        if call.is_guarded() {
            return self.with_a_guard(lock.acquire().await?, call, witness).await;
        }
        let lock = __private::with_cooldown(lock, call.cooldown);
        let (mut entry, lease) = __private::enter_with_lease(Some(lock)).await?;
        let owned = (self.clone(), call.clone(), witness.clone());
        let body = async move { owned.0.body(&owned.1, &owned.2, &lease).await };
        __private::into_result(if call.form == Form::Finishing {
            let body = SendWrapper::new(body);
            __private::on_cancel_finish_needs_send_and_static_parameters(
                entry,
                body,
                Result::is_err,
            )
            .await
        } else {
            let body = pin!(Some(body));
            entry.run(body, Result::is_err).await
        })
    }

    async fn with_a_guard(
        &self,
        guard: Guard,
        call: &Call,
        witness: &Witness,
    ) -> Result<(), Failure> {
        witness.granted(&guard);
        // Whether the work ran to its end.
        let work = async |lease: &Lease| {
            tokio::select! {
                biased;
                () = lease.lost() => false,
                _ = self.body(call, witness, lease) => true,
            }
        };
        let guard = match call.form {
            Form::Retained => {
                let lease = guard.clone();
                if let Ok(retained) = guard.run(async { lease.retain() }).await {
                    work(&retained).await;
                }
                None
            }
            Form::Resumed(span) => self.hand_over(guard, span, witness).await,
            _ => Some(guard),
        };
        if let Some(guard) = guard
            && work(&guard).await
            && !call.cooldown.is_zero()
        {
            let _ = guard.release_after(call.cooldown).await;
        }
        Ok(())
    }

    async fn hand_over(&self, guard: Guard, span: Duration, witness: &Witness) -> Option<Guard> {
        let (lease, began) = (guard.clone(), self.world.now());
        witness.detaching(span);
        let handle = guard.detach(span).await.inspect_err(|_| reached("a detach fails")).ok()?;
        witness.detached(&lease, began, span);
        let (first, second) = join(self.client.resume(&handle), self.client.resume(&handle)).await;
        let kinds = [&first, &second].map(|outcome| outcome.as_ref().err().map(LockError::kind));
        witness.resumed(
            kinds.iter().filter(|kind| kind.is_none()).count(),
            kinds.contains(&Some(ErrorKind::Lost)),
        );
        first.or(second).ok()
    }

    async fn body(&self, call: &Call, witness: &Witness, lease: &Lease) -> Result<(), Failure> {
        let work = async {
            let has_fences = self.world.scenario.topology != Topology::Quorum;
            match call.body {
                Body::Fence if has_fences => witness.fenced(lease, lease.fence().await),
                Body::Prove if has_fences => witness.proved(lease.proof().await),
                Body::Extend(span) => {
                    let began = self.world.now();
                    match lease.extend(span).await {
                        Ok(()) => witness.check_kept(lease, began, span, "was extended"),
                        Err(error) => witness.lease_failed(&error),
                    }
                }
                Body::Cross(key) => {
                    sleep(ms(5)).await;
                    let under = Some(witness.id());
                    self.make(Call { under, ..self.on_a_ring(key, witness.id()) }).await;
                }
                Body::Spawn => {
                    let (worker, rival) = (self.clone(), Call::plain(lease.key(), Duration::ZERO));
                    self.spawn(async move { worker.make(rival).await });
                }
                _ => {}
            }
            join_all(call.nested.iter().enumerate().map(|(index, nested)| {
                self.make(Call {
                    keys: [&[lease.key().into()], &nested.keys[..]].concat(),
                    inside: [&call.inside[..], &[(witness.id(), call.kind)]].concat(),
                    is_eldest: index == 0,
                    ..nested.clone()
                })
            }))
            .await;
            // In steps, so that it is polled after each renewal and near the end of a lease. A quorum
            // mends a bare majority within a round trip, so a false renewal shows only for that long.
            let is_at_risk = self.world.scenario.topology == Topology::Quorum
                && self.world.phase() == Phase::Storm;
            let pause = if is_at_risk { 1 } else { 7 };
            for step in (0..call.work.as_millis() as u64).step_by(pause as usize) {
                sleep((call.work - ms(step)).min(ms(pause))).await;
            }
            if let Body::TimeOut(span) = call.body {
                sleep(span).await;
            }
        };
        witness.watch(lease, work).await;
        if call.fails() { Err(Failure::Own) } else { Ok(()) }
    }

    pub fn on_a_ring(&self, key: usize, number: u64) -> Call {
        let scenario = &self.world.scenario;
        let kind = match key {
            0 if scenario.topology != Topology::Redisson && !number.is_multiple_of(3) => Kind::Read,
            1 if scenario.has_queue() => Kind::Permits(2),
            _ => Kind::Write,
        };
        let wait = [Duration::MAX, Duration::MAX, ms(4000), ms(450)][(number / 3 % 4) as usize];
        Call { kind, ..Call::plain(rings::KEYS[key], wait) }
    }
}

#[cfg(test)]
mod tests {
    /// The code above, so that the names in these tests do not count.
    fn workload() -> &'static str {
        include_str!("workload.rs").split("#[cfg(test)]").next().unwrap()
    }

    #[test]
    fn every_option_of_the_builder_is_in_the_workload() {
        let lines = include_str!("../../lockattr/src/api/lock.rs").lines();
        let options: Vec<_> = lines
            .filter(|line| line.ends_with("-> Self {"))
            .filter_map(|line| Some(line.trim().strip_prefix("pub fn ")?.split_once('(')?.0))
            .collect();
        assert!(options.contains(&"ttl"), "the builder's options were not found");
        // A name shows only in events and metrics.
        for option in options.into_iter().filter(|option| *option != "name") {
            assert!(workload().contains(&format!(".{option}(")), "no call uses `{option}`");
        }
    }

    #[test]
    fn every_option_of_the_attribute_is_in_the_workload() {
        let source = include_str!("../../lockattr-macros/src/options.rs");
        let list = source.split_once("const NAMES").unwrap().1.split_once("];").unwrap().0;
        for option in list.split('"').skip(1).step_by(2) {
            let spelling = match option {
                // These need a real thread, or change only the expansion.
                "blocking" | "crate" | "keys" | "on_error" | "when" => continue,
                "mode" => ".read(".into(),
                "order" => ".batched(".into(),
                "release" => ".release_in_background(".into(),
                "on_lost" => ".keep_on_loss(".into(),
                "on_cancel" => "on_cancel_finish".into(),
                "permits" | "segments" | "reentrant" => format!(".{option}("),
                _ => format!(" {option} = "),
            };
            assert!(workload().contains(&spelling), "no call uses `{option}`");
        }
    }
}
