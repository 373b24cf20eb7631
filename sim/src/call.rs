//! What one call asks for, what its body does, and how it can fail.

use std::time::Duration;

use fastrand::Rng;
use lockattr::LockError;

use crate::scenario::{LONGEST_TTL, Scenario, Topology, ms};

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
    pub fn random(scenario: &Scenario, random: &mut Rng) -> Self {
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
    pub fn on(&self, key: &str, kind: Kind, wait: Duration, inside: Option<u64>) -> Self {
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
