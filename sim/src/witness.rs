//! Watches one call, and holds it to the numbered guarantees in docs/guarantees.md.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use lockattr::{ErrorKind, Lease, LockError};

use crate::call::{Body, Call, Failure, Kind};
use crate::process::SALE;
use crate::rings::{self, Party};
use crate::scenario::{Fault, LONGEST_TTL, ms};
use crate::world::{Phase, World};

pub struct Witness {
    world: Rc<World>,
    id: u64,
    process: usize,
    call: Call,
    began: Duration,
    /// It began after the faults and their effects had ended.
    is_calm: bool,
    /// When its body started, and as which acquisition of the run.
    entered: Cell<Option<(Duration, u64)>>,
    has_finished: Cell<bool>,
    /// The keys that it took.
    keys: RefCell<Vec<String>>,
}

/// The body's time in its rooms.
struct Stay<'a>(&'a Witness, &'a Lease);

impl Witness {
    pub fn begin(world: &Rc<World>, process: usize, call: &Call) -> Self {
        let mut history = world.history.borrow_mut();
        history.calls += 1;
        let (id, began, is_calm) = (
            history.calls,
            world.now(),
            world.phase() >= Phase::Calm || world.scenario.faults.is_empty(),
        );
        history.open.insert(id);
        let Call { keys, kind, ttl, wait, .. } = call;
        let wait = (*wait < Duration::MAX).then_some(wait);
        history.note(began, format!("#{id} of process {process} asks for {keys:?} as {kind:?}, ttl {ttl:?}, wait {wait:?}"));
        let witness = Self {
            world: world.clone(),
            id,
            process,
            call: call.clone(),
            began,
            is_calm,
            entered: Cell::new(None),
            has_finished: Cell::new(false),
            keys: RefCell::new(keys.clone()),
        };
        if rings::KEYS.contains(&&*keys[0]) {
            let (key, limit) = (keys[0].clone(), witness.limit());
            history
                .rings
                .begin(id, Party { key, limit, under: call.under, began, has_entered: false });
        }
        if witness.is_in_order() {
            let waiter = (began..began.saturating_add(call.wait), witness.limit());
            history.room(&keys[0]).waiting.insert(id, waiter);
        }
        witness
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    fn check(&self, holds: bool, complaint: impl FnOnce() -> String) {
        self.world.check(holds, || format!("#{} {}: {:?}", self.id, complaint(), self.call));
    }

    /// Whether guarantee 7 gives it a turn among the calls on its key.
    fn is_in_order(&self) -> bool {
        let Call { keys, kind, inside, wait, nap, .. } = &self.call;
        let is_plain = keys.len() == 1
            && keys[0] != SALE
            && inside.is_none()
            && nap.is_zero()
            && !matches!(kind, Kind::Segments(_) | Kind::Batched);
        is_plain && self.is_calm && !wait.is_zero() && self.world.scenario.has_queue()
    }

    fn limit(&self) -> usize {
        match self.call.kind {
            Kind::Read => usize::MAX,
            Kind::Permits(permits) if self.call.inside.is_none() => permits as usize,
            _ => 1,
        }
    }

    fn rooms(&self) -> Vec<String> {
        let room = |key: &String| {
            self.call.inside.map_or_else(|| key.clone(), |outer| format!("{key} in #{outer}"))
        };
        self.keys.borrow().iter().map(room).collect()
    }

    /// Whether an operator removed one of its keys lately. It may then run on, for one `ttl`.
    fn was_robbed(&self) -> bool {
        let (history, keys) = (self.world.history.borrow(), self.keys.borrow());
        let since = self.world.now().saturating_sub(self.call.ttl.max(LONGEST_TTL) + ms(50));
        history.removals.iter().any(|(key, at)| keys.contains(key) && *at >= since)
    }

    /// Runs `work` as the call's body.
    pub async fn watch(&self, lease: &Lease, work: impl Future<Output = ()>) {
        self.enter(lease);
        let _stay = Stay(self, lease);
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.polled(lease);
            work.as_mut().poll(cx)
        })
        .await;
        self.has_finished.set(true);
        self.cool_down(lease);
        let storm = self.world.scenario.storm;
        self.world.history.borrow_mut().sales +=
            u32::from(lease.key() == SALE && (storm / 2..storm).contains(&self.world.now()));
    }

    fn cool_down(&self, lease: &Lease) {
        let Call { kind, body, cooldown, renew, .. } = self.call;
        let is_alone = !matches!(kind, Kind::Read | Kind::Permits(_));
        if self.is_calm && is_alone && renew && body != Body::Fail && lease.is_held() {
            let until = (self.world.now() + cooldown.mul_f64(0.99)).saturating_sub(ms(2));
            for key in self.keys.borrow().iter() {
                let mut history = self.world.history.borrow_mut();
                history.room(key).kept_until = until.max(history.room(key).kept_until);
            }
        }
    }

    /// Of two who tried one handle.
    pub fn resumed(&self, winners: usize, has_loser: bool) {
        let is_right = if self.is_calm { winners == 1 && has_loser } else { winners <= 1 };
        self.check(is_right, || format!("was resumed by {winners}"));
    }

    fn enter(&self, lease: &Lease) {
        let (world, now) = (&self.world, self.world.now());
        world.note(format!(
            "#{} enters {} as {}",
            self.id,
            lease.key(),
            lease.token().split(':').nth(2).unwrap_or_default()
        ));
        if let Kind::Segments(_) = self.call.kind {
            *self.keys.borrow_mut() = vec![lease.key().into()];
        }
        let number = {
            let mut history = world.history.borrow_mut();
            history.rings.enter(self.id);
            history.acquisitions += u64::from(self.call.inside.is_none());
            history.acquisitions
        };
        self.entered.set(Some((now, number)));
        // Guarantee 8. The second of two joined calls has a `wait`, and waits for the first.
        let is_first_inside = self.call.inside.is_some() && self.call.wait == Duration::MAX;
        self.check(!is_first_inside || now == self.began, || "did not re-enter at once".into());
        if self.call.kind == Kind::Batched && self.call.keys.len() == 1 {
            self.take_turn(lease);
        }
        for name in self.rooms() {
            let kept_until = {
                let mut history = world.history.borrow_mut();
                let room = history.room(&name);
                room.enter(self.id, self.limit());
                room.waiting.remove(&self.id);
                let kept_until = room.kept_until;
                if self.is_calm && self.limit() == 1 {
                    room.kept_until =
                        (now + self.call.min_hold.mul_f64(0.99)).saturating_sub(ms(2));
                }
                kept_until
            };
            self.check(kept_until <= now, || {
                format!("entered {name} within another's `min_hold` or `cooldown`")
            });
            let passed = self.is_in_order().then(|| self.passed(&name)).flatten();
            self.check(passed.is_none(), || format!("entered {name} ahead of {passed:?}"));
        }
    }

    /// Guarantee 7: an earlier call that still waits. Two who may share the key can be granted it
    /// together, and hear of it in either order.
    fn passed(&self, room: &str) -> Option<u64> {
        // An earlier call is in the queue once its first two requests are through.
        let (head_start, now) = (self.world.scenario.latency * 8 + ms(15), self.world.now());
        let mut history = self.world.history.borrow_mut();
        history.room(room).waiting.iter().find_map(|(id, (wait, limit))| {
            let is_earlier = wait.start + head_start < self.began && now < wait.end;
            (is_earlier && self.limit().min(*limit) == 1).then_some(*id)
        })
    }

    /// The bounds of a run, whose turns share a token.
    fn take_turn(&self, lease: &Lease) {
        let (now, mut history) = (self.world.now(), self.world.history.borrow_mut());
        let run = &mut history.room(lease.key()).run;
        if run.0 != lease.token() {
            *run = (lease.token().into(), now, 0);
        }
        run.2 += 1;
        let (length, turns) = (now - run.1, run.2);
        history.passes += u64::from(turns > 1);
        drop(history);
        // With `min_hold` a request comes between the turn and its body.
        let is_in_time = length <= ms(100) || !self.call.min_hold.is_zero();
        self.check(turns <= 16 && is_in_time, || {
            format!("has turn {turns} of a run, after {length:?}")
        });
    }

    /// Guarantees 1, 2 and 6: whenever the body runs, its keys are its own.
    fn polled(&self, lease: &Lease) {
        let held_for = self.entered.get().map_or(Duration::ZERO, |(at, _)| self.world.now() - at);
        self.check(held_for <= self.call.max_hold, || "was polled after `max_hold`".into());
        if self.was_robbed() {
            return self.check_notices_removal();
        }
        self.check_keys(lease, "is polled");
        for name in self.rooms() {
            let other = self.world.history.borrow_mut().room(&name).poll(self.id);
            self.check(other.is_none(), || {
                format!("is polled in {name} after {other:?} has entered")
            });
        }
    }

    /// The next renewal finds that a key is gone, if no fault is in its way.
    fn check_notices_removal(&self) {
        let Call { ttl, renew, body, inside, .. } = self.call;
        let (history, keys) = (self.world.history.borrow(), self.keys.borrow());
        let is_harmless =
            |fault: &Fault| matches!(fault, Fault::Force | Fault::LostWakeUps | Fault::CrashClient);
        let renews_in_time = renew
            && body != Body::Extend
            && inside.is_none()
            && history.struck.iter().all(is_harmless);
        let Some((entered, _)) = self.entered.get().filter(|_| renews_in_time) else { return };
        let is_overlooked = history.removals.iter().any(|(key, at)| {
            keys.contains(key) && entered < *at && *at + ttl / 3 + ms(100) < self.world.now()
        });
        drop(history);
        self.check(!is_overlooked, || {
            "is polled after a renewal should have missed its key".into()
        });
    }

    fn check_keys(&self, lease: &Lease, when: &str) {
        // Only the first key is sure to have the lease's token. The others have one of its client's.
        let client = &lease.token()[..42];
        for key in self.keys.borrow().iter() {
            let owner = if key == lease.key() && self.call.inside.is_none() {
                lease.token()
            } else {
                client
            };
            self.check(self.world.is_held_by(key, owner), || {
                format!("{when} while it does not hold {key}")
            });
        }
    }

    pub fn fenced(&self, lease: &Lease, fence: Result<i64, LockError>) {
        let (Ok(fence), Some((_, number))) = (fence, self.entered.get()) else { return };
        self.world.note(format!("#{} draws {fence} for {}", self.id, lease.key()));
        for name in self.rooms().iter().filter(|_| self.limit() == 1 && !self.was_robbed()) {
            let (last, by) = std::mem::replace(
                &mut self.world.history.borrow_mut().room(name).fence,
                (fence, number),
            );
            self.check((last < fence) == (by < number), || {
                format!("drew {fence} for {name}, after {last}")
            });
        }
    }

    /// `None` for a call that is being dropped.
    pub fn end(&self, outcome: Option<Result<(), Failure>>) {
        self.world.note(format!("#{} of process {} ends: {outcome:?}", self.id, self.process));
        let (now, has_entered) = (self.world.now(), self.entered.get().is_some());
        // Guarantee 5.
        let has_own_error = self.has_finished.get() && self.call.body == Body::Fail;
        let Some(outcome) = outcome else { return };
        self.check(has_own_error == matches!(outcome, Err(Failure::Own)), || {
            "had its body's error replaced".into()
        });
        let Err(Failure::Lock(error)) = outcome else { return };
        let held_for = self.entered.get().map_or(Duration::ZERO, |(at, _)| now - at);
        let is_right = match error.kind() {
            ErrorKind::Busy if error.cycle().is_some() => {
                self.world.history.borrow_mut().rings.chosen(self.id)
            }
            ErrorKind::Busy
                if self.call.keys[0] == SALE && self.began > self.world.calm_since() =>
            {
                false
            }
            ErrorKind::Busy => !has_entered && now + ms(1) >= self.began + self.call.wait,
            ErrorKind::Unavailable => {
                // A reply that nobody looked at cannot be told from a slow one.
                let overslept =
                    !self.call.nap.is_zero() && error.to_string().contains("grant took");
                !has_entered && (!self.is_calm || overslept)
            }
            ErrorKind::HeldTooLong => {
                self.call.inside.is_some() || held_for + ms(1) >= self.call.max_hold
            }
            ErrorKind::Lost => {
                self.world.history.borrow_mut().losses += 1;
                let may_have_expired =
                    (!self.is_calm || !self.call.renew) && held_for + ms(1) >= self.call.ttl / 3;
                may_have_expired || self.call.inside.is_some() || self.was_robbed()
            }
            _ => false,
        };
        self.check(is_right, || format!("should not have failed with {error:?}"));
    }
}

/// Guarantee 4: the body is dropped before the release.
impl Drop for Stay<'_> {
    fn drop(&mut self) {
        let Self(witness, lease) = self;
        let is_alive = witness.world.history.borrow().crash_of(witness.process).is_none();
        if is_alive
            && witness.world.phase() < Phase::Ending
            && lease.is_held()
            && !witness.was_robbed()
        {
            witness.check_keys(lease, "is dropped");
            let may_stop = witness.has_finished.get() || witness.call.kind != Kind::Finishing;
            witness.check(may_stop, || "was stopped with its caller".into());
        }
        let mut history = witness.world.history.borrow_mut();
        for name in witness.rooms() {
            history.room(&name).leave(witness.id);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let mut history = self.world.history.borrow_mut();
        history.open.remove(&self.id);
        history.rings.end(self.id);
        if let Some(room) = history.rooms.get_mut(&self.call.keys[0]) {
            room.waiting.remove(&self.id);
        }
    }
}
