//! Makes one call through the attribute or the builder, before its witness.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join};
use lockattr::{Client, ErrorKind, Guard, Lease, LockError, distributed_lock};
use send_wrapper::SendWrapper;
use tokio::time::sleep;

use crate::call::{Body, Call, Failure, Kind};
use crate::rings;
use crate::scenario::{LONGEST_TTL, Topology, ms};
use crate::witness::Witness;
use crate::world::World;

macro_rules! locked {
    ($($name:ident($($parameter:tt)*) [$($option:tt)*];)+) => {$(
        #[distributed_lock(
            client = worker.client, ttl = call.ttl, wait = call.wait, retry = call.retry,
            renew = call.renew, min_hold = call.min_hold, max_hold = call.max_hold, guard = lease,
            cooldown = call.cooldown, label = witness.id(),
            $($option)*
        )]
        async fn $name(
            worker: &Worker, call: &Call, witness: &Witness, $($parameter)*
        ) -> Result<(), Failure> {
            worker.body(call, witness, lease).await
        }
    )+};
}

locked! {
    write() [key = "<call.keys[]>"];
    hasty() [key = "<call.keys[]>", release = "background"];
    batched() [key = "<call.keys[]>", order = "batched"];
    read() [key = "<call.keys[]>", mode = "read"];
    permit(count: u32) [key = "<call.keys[]>", permits = count];
    segment(key: &str, count: u32) [key = "<key>", segments = 0..count];
}

#[distributed_lock(
    key = "<call.keys[]>", client = worker.client, ttl = call.ttl, wait = call.wait, retry = call.retry,
    renew = call.renew, min_hold = call.min_hold, max_hold = call.max_hold, guard = lease,
    cooldown = call.cooldown, on_cancel = "finish"
)]
async fn finishing(
    worker: SendWrapper<Worker>,
    call: Call,
    witness: SendWrapper<Rc<Witness>>,
) -> Result<(), Failure> {
    SendWrapper::new(worker.body(&call, &witness, lease)).await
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

    async fn lock(&self, call: &Call, witness: &Rc<Witness>) -> Result<(), Failure> {
        match call.kind {
            Kind::Write => write(self, call, witness).await,
            Kind::Hasty => hasty(self, call, witness).await,
            Kind::Batched => batched(self, call, witness).await,
            Kind::Read => read(self, call, witness).await,
            Kind::Permits(permits) => permit(self, call, witness, permits).await,
            Kind::Segments(count) => segment(self, call, witness, &call.keys[0], count).await,
            Kind::Finishing => {
                finishing(
                    SendWrapper::new(self.clone()),
                    call.clone(),
                    SendWrapper::new(witness.clone()),
                )
                .await
            }
            Kind::Guard | Kind::Retained | Kind::Resumed => self.with_a_guard(call, witness).await,
        }
    }

    async fn with_a_guard(&self, call: &Call, witness: &Witness) -> Result<(), Failure> {
        let lock = self.client.lock_all(&call.keys).ttl(call.ttl).wait(call.wait).retry(call.retry);
        let guard = lock
            .renew(call.renew)
            .min_hold(call.min_hold)
            .max_hold(call.max_hold)
            .acquire()
            .await?;
        let work = async |lease: &Lease| {
            tokio::select! {
                biased;
                () = lease.lost() => {}
                () = witness.watch(lease, sleep(call.work)) => {}
            }
        };
        match call.kind {
            Kind::Retained => {
                let lease = guard.clone();
                if let Ok(retained) = guard.run(async { lease.retain() }).await {
                    work(&retained).await;
                }
            }
            Kind::Resumed => {
                if let Some(guard) = self.hand_over(guard, witness).await {
                    work(&guard).await;
                }
            }
            _ => work(&guard).await,
        }
        Ok(())
    }

    async fn hand_over(&self, guard: Guard, witness: &Witness) -> Option<Guard> {
        let handle = guard.detach(ms(300)).await.ok()?;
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
            let kind =
                if let Kind::Read | Kind::Permits(_) = call.kind { call.kind } else { Kind::Write };
            match call.body {
                Body::Fence if self.world.scenario.topology != Topology::Quorum => {
                    witness.fenced(lease, lease.fence().await)
                }
                Body::Extend => drop(lease.extend(LONGEST_TTL).await),
                Body::Nest => {
                    let inner = call.on(lease.key(), kind, Duration::MAX, Some(witness.id()));
                    let inner = match witness.id() % 16 {
                        0 => Call { cooldown: ms(40), ..inner },
                        1 => Call { max_hold: ms(10), work: ms(30), ..inner },
                        _ => inner,
                    };
                    join(self.make(inner.clone()), self.make(Call { wait: ms(60_000), ..inner }))
                        .await;
                }
                Body::Cross(key) => {
                    sleep(ms(5)).await;
                    self.make(Call {
                        under: Some(witness.id()),
                        ..self.on_a_ring(call, key, witness.id())
                    })
                    .await;
                }
                Body::Spawn => {
                    let (worker, rival) =
                        (self.clone(), call.on(lease.key(), Kind::Write, Duration::ZERO, None));
                    self.spawn(async move { worker.make(rival).await });
                }
                _ => {}
            }
            // In steps, so that it is polled near the end of a lease.
            for step in (0..call.work.as_millis() as u64).step_by(7) {
                sleep((call.work - ms(step)).min(ms(7))).await;
            }
        };
        witness.watch(lease, work).await;
        if call.body == Body::Fail { Err(Failure::Own) } else { Ok(()) }
    }

    pub fn on_a_ring(&self, like: &Call, key: usize, number: u64) -> Call {
        let scenario = &self.world.scenario;
        let kind = match key {
            0 if scenario.topology != Topology::Redisson && !number.is_multiple_of(3) => Kind::Read,
            1 if scenario.has_queue() => Kind::Permits(2),
            _ => Kind::Write,
        };
        let wait = [Duration::MAX, Duration::MAX, ms(4000), ms(450)][(number / 3 % 4) as usize];
        Call {
            ttl: ms(1000),
            retry: ms(100),
            renew: true,
            ..like.on(rings::KEYS[key], kind, wait, None)
        }
    }
}
