//! What one call asks for, what its body does, and how it can fail.
//!
//! Each option is drawn by itself. `make_valid` then removes only what the API refuses or cannot express.

use std::time::Duration;

use fastrand::Rng;
use lockattr::LockError;

use crate::scenario::{Fault, LONGEST_TTL, Scenario, Topology, ms};

/// A lease or a handle this long shows a release that was never made.
const FOR_GOOD: Duration = ms(600_000);

/// How many calls deep a tree goes below its root.
const DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Write,
    Read,
    Permits(u32),
    Segments(u32),
}

impl Kind {
    /// How many holders it tolerates, itself included.
    pub fn limit(self) -> usize {
        match self {
            Self::Read => usize::MAX,
            Self::Permits(permits) => permits as usize,
            _ => 1,
        }
    }
}

/// The part of the API through which a call holds its lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Body,
    /// A body that outlives its caller.
    Finishing,
    /// A guard that is dropped, or with a cooldown released.
    Guard,
    /// Work that starts once its call has ended, under a `Retained`.
    Retained,
    /// A guard that is detached for this long, and that two then try to resume.
    Resumed(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnLost {
    Cancel,
    Finish,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Sleep,
    Fail,
    /// It fails straight after one wait of this length, as on a timeout of its own.
    TimeOut(Duration),
    Fence,
    Prove,
    Extend(Duration),
    /// A task of its own that tries its first key.
    Spawn,
    /// A call on another of the keys that are taken in any order.
    Cross(usize),
}

#[derive(Clone, Debug)]
pub struct Call {
    pub keys: Vec<String>,
    pub kind: Kind,
    pub form: Form,
    pub ttl: Duration,
    pub wait: Duration,
    pub retry: Duration,
    pub renew: bool,
    pub min_hold: Duration,
    pub max_hold: Duration,
    pub cooldown: Duration,
    pub lock_delay: Option<Duration>,
    pub on_lost: OnLost,
    pub is_batched: bool,
    pub is_reentrant: bool,
    pub releases_in_background: bool,
    pub work: Duration,
    pub body: Body,
    /// Calls that its body joins, on its own first key and any keys that they name.
    pub nested: Vec<Call>,
    /// It is dropped in place of this poll, or just after the one before.
    pub dropped_at: Option<(u32, bool)>,
    /// After its first poll it has none for this long.
    pub nap: Duration,
    /// The calls whose hold it shares, outermost first.
    pub inside: Vec<(u64, Kind)>,
    /// It is the first call of its caller's body.
    pub is_eldest: bool,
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

fn one_in(random: &mut Rng, odds: u32) -> bool {
    random.u32(..odds) == 0
}

/// Zero, or once in `odds` a span that is mostly short, and sometimes above the shorter `ttl`s.
fn rare_span(random: &mut Rng, odds: u32) -> Duration {
    let longest = if one_in(random, 10) { LONGEST_TTL } else { ms(150) };
    if one_in(random, odds) { longest.mul_f64(random.f64()) } else { Duration::ZERO }
}

impl Call {
    /// A write with no options.
    pub fn plain(key: &str, wait: Duration) -> Self {
        Self {
            keys: vec![key.into()],
            kind: Kind::Write,
            form: Form::Body,
            ttl: ms(1000),
            wait,
            retry: ms(100),
            renew: true,
            min_hold: Duration::ZERO,
            max_hold: Duration::MAX,
            cooldown: Duration::ZERO,
            lock_delay: None,
            on_lost: OnLost::Cancel,
            is_batched: false,
            is_reentrant: true,
            releases_in_background: false,
            work: ms(1),
            body: Body::Sleep,
            nested: Vec::new(),
            dropped_at: None,
            nap: Duration::ZERO,
            inside: Vec::new(),
            is_eldest: false,
            under: None,
        }
    }

    pub fn random(scenario: &Scenario, may_nap: bool, random: &mut Rng) -> Self {
        Self::at_depth(0, scenario, may_nap, random)
    }

    fn at_depth(depth: usize, scenario: &Scenario, may_nap: bool, random: &mut Rng) -> Self {
        let shared = |random: &mut Rng| format!("k{}", random.usize(..scenario.keys));
        let is_private = depth == 0 && one_in(random, 5);
        let keys = match (depth, one_in(random, 10)) {
            _ if is_private => {
                (0..pick(random, &[1, 1, 2])).map(|_| format!("own{}", random.u64(..))).collect()
            }
            (0, false) => vec![shared(random)],
            (0, true) => (0..random.usize(2..6)).map(|_| shared(random)).collect(),
            (_, false) => Vec::new(),
            // It sorts after every key of a caller.
            (_, true) => vec![format!("own~{depth}{}", random.u64(..))],
        };
        // Nobody waits behind a private key, so there long spans cost the run nothing.
        let rarity = if is_private { 1 } else { 10 };
        let (permits, segments) = (random.u32(2..4), pick(random, &[2, 7]));
        let kind = match random.u8(..19) {
            _ if scenario.is_read_mostly && !one_in(random, 100) => Kind::Read,
            _ if depth > 0 && random.bool() => Kind::Read,
            0 => Kind::Segments(segments),
            1..4 => Kind::Read,
            4..6 => Kind::Permits(permits),
            _ => Kind::Write,
        };
        let is_batched = random.f64() < scenario.batched;
        let form = match random.u8(..19) {
            0 => Form::Finishing,
            1 => Form::Guard,
            2 => Form::Retained,
            3 if is_private && random.bool() => Form::Resumed(FOR_GOOD),
            3 => Form::Resumed(pick(random, &[ms(300), ms(300), ms(1500)])),
            _ => Form::Body,
        };
        let body = match random.u8(..12) {
            // One is just too short to be taken for a timeout.
            0 if one_in(random, rarity) => Body::TimeOut(pick(random, &[ms(90), ms(100), ms(130)])),
            0 => Body::Fail,
            1 => Body::Fence,
            2 => Body::Prove,
            3 => Body::Extend(pick(random, &[ms(100), LONGEST_TTL])),
            4 => Body::Spawn,
            _ => Body::Sleep,
        };
        let has_nested = depth < DEPTH && one_in(random, if depth == 0 { 16 } else { 3 });
        let mut call = Self {
            keys,
            kind,
            form,
            ttl: match () {
                () if is_private && random.bool() => FOR_GOOD,
                // Only callers with one `ttl` pass a key on.
                () if (is_batched || scenario.has_one_ttl) && !one_in(random, 8) => ms(1000),
                () => pick(random, &[ms(400), ms(1000), LONGEST_TTL]),
            },
            // Two writes inside two reads wait for each other until one gives up.
            wait: if depth > 0 {
                pick(random, &[Duration::ZERO, ms(10), ms(40), ms(40)])
            } else {
                pick(random, &[Duration::ZERO, ms(150), ms(1000), ms(3000), Duration::MAX])
            },
            retry: pick(random, &[ms(20), ms(100), ms(100)]),
            renew: !one_in(random, 12),
            min_hold: rare_span(random, 8 * rarity),
            max_hold: if one_in(random, 20) {
                pick(random, &[ms(10), ms(150), ms(1200)])
            } else {
                Duration::MAX
            },
            cooldown: rare_span(random, 8 * rarity),
            lock_delay: one_in(random, 3).then(|| rare_span(random, 2)),
            on_lost: match random.u8(..12) {
                0 => OnLost::Finish,
                1 => OnLost::Keep,
                _ => OnLost::Cancel,
            },
            is_batched,
            is_reentrant: !one_in(random, 12),
            releases_in_background: one_in(random, 16),
            work: if one_in(random, 25 * rarity) {
                ms(random.u64(..3000))
            } else if scenario.is_robbed && one_in(random, 6) {
                ms(random.u64(25..70))
            } else {
                ms(random.u64(..3))
            },
            body,
            nested: (0..if has_nested { random.usize(1..4) } else { 0 })
                .map(|_| Self::at_depth(depth + 1, scenario, may_nap, random))
                .collect(),
            dropped_at: (random.f64() < scenario.cancellations)
                .then(|| (random.u32(1..7), random.bool())),
            nap: if may_nap && one_in(random, 200) {
                ms(random.u64(1..3000))
            } else {
                Duration::ZERO
            },
            inside: Vec::new(),
            is_eldest: false,
            under: None,
        };
        call.make_valid(depth > 0, scenario);
        call
    }

    fn make_valid(&mut self, is_nested: bool, scenario: &Scenario) {
        self.keys.sort();
        self.keys.dedup();
        if self.ttl == FOR_GOOD && scenario.faults.contains(&Fault::Failover) {
            // A failover can undo the release of a call's failed attempt, and the call then waits behind that.
            self.wait = self.wait.min(ms(3000));
        }
        let is_supported = match self.kind {
            Kind::Write => true,
            Kind::Read => scenario.topology != Topology::Redisson,
            Kind::Permits(_) => scenario.has_queue(),
            Kind::Segments(_) => self.keys.len() == 1 && !is_nested,
        };
        if !is_supported {
            self.kind = Kind::Write;
        }
        // A guard cannot re-enter.
        if is_nested && self.is_guarded() {
            self.form = Form::Body;
        }
        // Work beside a guard is in no call tree, and has no result.
        if self.is_guarded() {
            self.nested.clear();
            self.body = if self.fails() { Body::Sleep } else { self.body };
        }
        match self.form {
            Form::Retained => self.cooldown = Duration::ZERO,
            // A handle does not carry them.
            Form::Resumed(_) => (self.min_hold, self.max_hold) = (Duration::ZERO, Duration::MAX),
            _ => {}
        }
        self.min_hold = self.min_hold.min(self.max_hold);
    }

    /// It has no body that the library could stop.
    pub fn is_guarded(&self) -> bool {
        !matches!(self.form, Form::Body | Form::Finishing)
    }

    /// Its body ends with an `Err`.
    pub fn fails(&self) -> bool {
        matches!(self.body, Body::Fail | Body::TimeOut(_))
    }

    pub fn is_nested(&self) -> bool {
        !self.inside.is_empty()
    }

    /// Whether the library must refuse it a share of its caller's hold.
    pub fn cannot_enter(&self) -> bool {
        match (self.inside.first(), self.kind) {
            (None, _) => false,
            _ if !self.is_reentrant => true,
            (Some((_, Kind::Read)), kind) => kind != Kind::Read,
            (Some((_, Kind::Permits(_))), kind) => kind == Kind::Write,
            _ => false,
        }
    }
}
