//! The client processes: workers that make random calls through the attribute.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{LocalBoxFuture, join};
use lockattr::{Client, ErrorKind, Guard, Lease, LockError, Protocol, distributed_lock};
use send_wrapper::SendWrapper;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::rings;
use crate::scenario::{LONGEST_TTL, Rush, Scenario, Topology, ms};
use crate::server::PORT;
use crate::witness::Witness;
use crate::world::{Phase, World, sentinel_host, server_host};

/// The key of a rush, and how long its body takes.
pub const SALE: &str = "sale";
pub const SALE_WORK: Duration = ms(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Write,
    /// A write that releases in the background.
    Hasty,
    /// A write in batched order.
    Batched,
    /// A write through a guard that is dropped.
    Guard,
    /// A write whose body outlives its caller.
    Finishing,
    /// A write whose work starts once its call has ended, under a `Retained`.
    Retained,
    /// A write that is detached, and that two then try to resume.
    Resumed,
    Read,
    Permits(u32),
    Segments(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Sleep,
    Fail,
    Fence,
    Extend,
    /// Two joined calls on its own first key.
    Nest,
    /// A task of its own that tries its first key.
    Spawn,
    /// A call on another of the keys that are taken in any order.
    Cross(usize),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub keys: Vec<String>,
    pub kind: Kind,
    pub ttl: Duration,
    pub wait: Duration,
    pub retry: Duration,
    pub renew: bool,
    pub min_hold: Duration,
    pub max_hold: Duration,
    pub cooldown: Duration,
    pub work: Duration,
    pub body: Body,
    /// It is dropped in place of this poll, or just after the one before.
    pub dropped_at: Option<(u32, bool)>,
    /// After its first poll it has none for this long.
    pub nap: Duration,
    /// The call whose hold it shares.
    pub inside: Option<u64>,
    /// The call whose body makes it, on another key.
    pub under: Option<u64>,
}

#[derive(Debug)]
pub enum Failure {
    Lock(LockError),
    Own,
}

impl From<LockError> for Failure {
    fn from(error: LockError) -> Self {
        Self::Lock(error)
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Call {
    fn random(scenario: &Scenario, random: &mut Rng) -> Self {
        let key = |random: &mut Rng| format!("k{}", random.usize(..scenario.keys));
        let (permits, segments) = (random.u32(2..4), pick(random, &[2, 7]));
        let kind = match (random.u8(..19), scenario.topology) {
            (_, topology)
                if scenario.is_read_mostly
                    && topology != Topology::Redisson
                    && random.u8(..100) > 0 =>
            {
                Kind::Read
            }
            _ if random.f64() < scenario.batched => Kind::Batched,
            (0, _) => Kind::Hasty,
            (1, _) => Kind::Guard,
            (2, _) => Kind::Segments(segments),
            (3..6, topology) if topology != Topology::Redisson => Kind::Read,
            (6..8, Topology::Single | Topology::Sentinel) => Kind::Permits(permits),
            (8, _) => Kind::Finishing,
            (9, _) => Kind::Retained,
            (10, _) => Kind::Resumed,
            _ => Kind::Write,
        };
        let mut call = Self {
            keys: vec![key(random)],
            kind,
            // Only callers with one `ttl` pass a key on.
            ttl: if kind == Kind::Batched && random.u8(..8) > 0 {
                ms(1000)
            } else {
                pick(random, &[ms(400), ms(1000), LONGEST_TTL])
            },
            wait: pick(random, &[Duration::ZERO, ms(150), ms(1000), ms(3000), Duration::MAX]),
            retry: pick(random, &[ms(20), ms(100), ms(100)]),
            renew: random.u8(..12) > 0,
            min_hold: if random.u8(..60) == 0 { ms(random.u64(1..150)) } else { Duration::ZERO },
            max_hold: if random.u8(..20) == 0 { ms(150) } else { Duration::MAX },
            cooldown: if random.u8(..60) == 0 { ms(random.u64(1..150)) } else { Duration::ZERO },
            work: if random.u16(..150) == 0 { ms(random.u64(..1500)) } else { ms(random.u64(..3)) },
            body: pick(
                random,
                &[
                    [Body::Sleep; 5],
                    [Body::Extend, Body::Fail, Body::Fence, Body::Nest, Body::Spawn],
                ]
                .concat(),
            ),
            dropped_at: (random.f64() < scenario.cancellations)
                .then(|| (random.u32(1..7), random.bool())),
            nap: Duration::ZERO,
            inside: None,
            under: None,
        };
        match (kind, random.u8(..10)) {
            (Kind::Segments(_), _) => {}
            (_, 0) => call.keys.extend((0..random.usize(1..5)).map(|_| key(random))),
            // A lease this long shows a release that was never made.
            (_, 1 | 2) => {
                (call.keys, call.ttl) = (vec![format!("own{}", random.u64(..))], ms(600_000))
            }
            _ => {}
        }
        if call.is_guarded() {
            (call.cooldown, call.body) = (Duration::ZERO, Body::Sleep);
        }
        // Its task is outside the host's own set.
        if kind == Kind::Finishing && call.body == Body::Spawn {
            call.body = Body::Sleep;
        }
        if kind == Kind::Resumed {
            (call.min_hold, call.max_hold) = (Duration::ZERO, Duration::MAX);
        }
        call.keys.sort();
        call.keys.dedup();
        call
    }

    /// It goes through the builder, and has no body that the library could stop.
    fn is_guarded(&self) -> bool {
        matches!(self.kind, Kind::Guard | Kind::Retained | Kind::Resumed)
    }

    /// A plain call on one key.
    fn on(&self, key: &str, kind: Kind, wait: Duration, inside: Option<u64>) -> Self {
        let (min_hold, max_hold) = (Duration::ZERO, Duration::MAX);
        Self {
            keys: vec![key.into()],
            kind,
            wait,
            min_hold,
            max_hold,
            cooldown: Duration::ZERO,
            work: ms(1),
            body: Body::Sleep,
            dropped_at: None,
            nap: Duration::ZERO,
            inside,
            under: None,
            ..*self
        }
    }
}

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
struct Worker {
    world: Rc<World>,
    client: Client,
    process: usize,
}

impl Worker {
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        tokio::task::spawn_local(simulated_system::within((self.process, false), task));
    }

    fn make(&self, call: Call) -> LocalBoxFuture<'_, ()> {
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

    /// Once the storm is over, it goes on at a rate that the key can serve.
    async fn rush(self, host: usize, rush: Rush) {
        let any = Call::random(&self.world.scenario, &mut Rng::with_seed(0));
        let wait = if rush.is_dropped { Duration::MAX } else { rush.patience };
        let kind = if self.world.scenario.batched > 0.0 { Kind::Batched } else { Kind::Write };
        let call = Call {
            ttl: LONGEST_TTL,
            retry: ms(100),
            renew: true,
            work: SALE_WORK,
            ..any.on(SALE, kind, wait, None)
        };
        let mut next = Instant::now();
        while self.world.phase() < Phase::Draining {
            let (worker, call) = (self.clone(), call.clone());
            self.world.state.borrow_mut().processes[host].1 += 1;
            self.spawn(async move {
                let is_calm = worker.world.phase() >= Phase::Calm;
                let limit = if rush.is_dropped { rush.patience } else { ms(60_000) };
                let has_ended = timeout(limit, worker.make(call)).await.is_ok();
                worker
                    .world
                    .check(has_ended || !is_calm, || "a sale timed out after the rush".into());
                worker.world.state.borrow_mut().processes[host].1 -= 1;
            });
            next = if self.world.phase() == Phase::Storm {
                next + rush.gap
            } else {
                Instant::now() + ms(300)
            };
            sleep_until(next).await;
        }
    }

    fn on_a_ring(&self, like: &Call, key: usize, number: u64) -> Call {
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

    async fn cross(self, host: usize, mut random: Rng) {
        while self.world.phase() < Phase::Draining {
            let (like, outer) = (
                Call::random(&self.world.scenario, &mut random),
                random.usize(..rings::KEYS.len()),
            );
            let inner = (outer + random.usize(1..rings::KEYS.len())) % rings::KEYS.len();
            self.make(Call {
                body: Body::Cross(inner),
                ..self.on_a_ring(&like, outer, random.u64(..))
            })
            .await;
            sleep(ms(random.u64(..30))).await;
        }
        self.world.state.borrow_mut().processes[host].1 -= 1;
    }

    async fn work(self, host: usize, mut random: Rng) {
        while self.world.phase() < Phase::Draining {
            let mut call = Call::random(&self.world.scenario, &mut random);
            let may_nap = self.world.scenario.has_naps && self.world.phase() == Phase::Storm;
            if may_nap && random.u8(..200) == 0 {
                call.nap = ms(random.u64(1..3000));
            }
            self.make(call).await;
            sleep(ms(random.u64(..3))).await;
        }
        self.world.state.borrow_mut().processes[host].1 -= 1;
    }
}

fn client(scenario: &Scenario) -> Result<Client, LockError> {
    let query = if scenario.is_resp2 { "?protocol=resp2" } else { "" };
    let url = |index| format!("redis://{}:{PORT}{query}", server_host(index));
    match scenario.topology {
        Topology::Single => Client::open(&url(0)),
        Topology::Redisson => Client::builder(url(0)).protocol(Protocol::Redisson).build(),
        Topology::Quorum => Client::quorum((0..3).map(url)),
        // It learns of the third.
        Topology::Sentinel => Client::open(&format!(
            "redis+sentinel://{}:{PORT},{}:{PORT}/main",
            sentinel_host(0),
            sentinel_host(1)
        )),
    }
}

pub async fn process(world: Rc<World>, host: usize) -> turmoil::Result {
    let process = simulated_system::new_process();
    world.state.borrow_mut().processes[host] =
        (process, world.scenario.workers + world.scenario.crossers);
    let main = async {
        // Until the servers listen.
        sleep(ms(5)).await;
        let worker = Worker { client: client(&world.scenario)?, world: world.clone(), process };
        for _ in 0..world.scenario.workers {
            worker.spawn(
                worker.clone().work(host, Rng::with_seed(simulated_system::random().into())),
            );
        }
        for _ in 0..world.scenario.crossers {
            worker.spawn(
                worker.clone().cross(host, Rng::with_seed(simulated_system::random().into())),
            );
        }
        if let Some(rush) = world.scenario.rush {
            worker.spawn(worker.clone().rush(host, rush));
        }
        while world.phase() < Phase::Ending {
            sleep(ms(100)).await;
        }
        drop(worker);
        std::future::pending().await
    };
    simulated_system::within((process, false), main).await
}
