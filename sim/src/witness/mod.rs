//! Watches one call, and holds it to the numbered guarantees in docs/guarantees.md.

mod causes;
mod delay;
mod order;
mod outcome;
mod restart;
mod turns;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use lockattr::{Lease, LockError};
use simulated_system::reached;

use crate::call::{Call, Form, Kind, OnLost};
use crate::history::{Waiter, overloads};
use crate::rings::{self, Party};
use crate::scenario::{LONGEST_TTL, SALE, ms};
use crate::waits::Waits;
use crate::world::{Phase, World};

pub struct Witness {
    world: Rc<World>,
    id: u64,
    process: usize,
    call: Rc<Call>,
    began: Duration,
    /// Its position in a queue, which for a call in a body is that of its caller.
    arrived: Duration,
    /// It began after the faults and their effects had ended.
    is_calm: bool,
    /// When its body started, and as which acquisition of the run.
    entered: Cell<Option<(Duration, u64)>>,
    has_finished: Cell<bool>,
    /// Its body ended under a lease that it trusted, although the servers no longer had its key.
    ended_without_key: Cell<bool>,
    /// The keys that it took, or the one that it inherits.
    keys: RefCell<Vec<String>>,
}

/// The body's time in its rooms.
struct Stay<'a> {
    witness: &'a Witness,
    lease: &'a Lease,
    waits: Waits,
}

impl Witness {
    pub fn begin(world: &Rc<World>, process: usize, call: &Rc<Call>) -> Self {
        let mut history = world.history.borrow_mut();
        history.calls += 1;
        let (id, began, is_calm) = (
            history.calls,
            world.now(),
            world.phase() >= Phase::Calm || world.scenario.faults.is_empty(),
        );
        history.open.insert(id);
        history.asked.push(call.clone());
        let Call { keys, kind, ttl, wait, form, .. } = &**call;
        let wait = (*wait < Duration::MAX).then_some(wait);
        history.note(began, format!("#{id} of process {process} asks for {keys:?} as {kind:?} in a {form:?}, ttl {ttl:?}, wait {wait:?}"));
        let arrived = call.under.map_or(began, |caller| history.beginnings[caller as usize - 1]);
        history.beginnings.push(began);
        let witness = Self {
            world: world.clone(),
            id,
            process,
            call: call.clone(),
            began,
            arrived,
            is_calm,
            entered: Cell::new(None),
            has_finished: Cell::new(false),
            ended_without_key: Cell::new(false),
            keys: RefCell::new(keys[..if call.is_nested() { 1 } else { keys.len() }].to_vec()),
        };
        if rings::KEYS.contains(&&*keys[0]) {
            let (key, limit) = (keys[0].clone(), witness.limit());
            history.rings.begin(
                id,
                Party { key, limit, under: call.under, began, arrived, has_entered: false },
            );
        }
        if witness.is_in_order() {
            let wait = began..began.saturating_add(call.wait);
            let waiter = Waiter { wait, arrived, limit: witness.limit(), overloads: overloads() };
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

    fn limit(&self) -> usize {
        self.call.kind.limit()
    }

    fn held_for(&self) -> Duration {
        self.entered.get().map_or(Duration::ZERO, |(at, _)| self.world.now() - at)
    }

    /// The longest for which its options keep a key after its end, apart from the lock delay.
    fn asks_to_keep(&self) -> Duration {
        let detached = if let Form::Resumed(span) = self.call.form { span } else { Duration::ZERO };
        // A longer handle is on a private key, which is accounted for by its name.
        self.call.min_hold.max(self.call.cooldown).max(detached.min(LONGEST_TTL))
    }

    /// A nested call has none: its caller is in them.
    fn rooms(&self) -> Vec<String> {
        if self.call.is_nested() { Vec::new() } else { self.keys.borrow().clone() }
    }

    /// Whether an operator or a restart removed one of its keys lately. It may then run on, for one `ttl`.
    fn was_robbed(&self) -> bool {
        let (history, keys) = (self.world.history.borrow(), self.keys.borrow());
        let since = self.world.now().saturating_sub(self.longest_lease() + ms(50));
        history.removals_since(since).iter().any(|(key, _)| keys.contains(key))
    }

    fn longest_lease(&self) -> Duration {
        let history = self.world.history.borrow();
        let root = self.call.inside.first().map_or(&self.call, |(id, _)| history.call(*id));
        let detached = if let Form::Resumed(span) = root.form { span } else { Duration::ZERO };
        root.ttl.max(detached).max(LONGEST_TTL.mul_f64(1.03))
    }

    /// Runs `work` as the call's body.
    pub async fn watch(&self, lease: &Lease, work: impl Future<Output = ()>) {
        self.enter(lease);
        let stay = Stay { witness: self, lease, waits: Waits::start() };
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.polled(lease);
            stay.waits.poll(work.as_mut(), cx)
        })
        .await;
        self.has_finished.set(true);
        if self.call.work > self.call.ttl && lease.is_held() {
            reached("a body outlasts its ttl");
        }
        self.cool_down(lease);
        let storm = self.world.scenario.storm;
        self.world.history.borrow_mut().sales +=
            u32::from(lease.key() == SALE && (storm / 2..storm).contains(&self.world.now()));
    }

    /// Only now does a call on segments know its key.
    pub fn granted(&self, lease: &Lease) {
        if let Kind::Segments(_) = self.call.kind {
            *self.keys.borrow_mut() = vec![lease.key().into()];
        }
        let label = lease.token().split(':').nth(2).and_then(|part| part.split(',').nth(2));
        let is_own = self.call.is_nested() || label == Some(&self.id.to_string());
        self.check(is_own, || format!("has the label {label:?}"));
    }

    /// Guarantee 8: in one call tree, only readers run side by side.
    fn enter_nested(&self) {
        let Call { inside, kind, is_eldest, min_hold, .. } = &*self.call;
        self.check(!self.call.cannot_enter(), || "entered its caller's lock".into());
        let is_in_a_read =
            matches!(inside[1..].last(), Some((_, Kind::Read))) && *kind != Kind::Read;
        let may_wait =
            !is_eldest || is_in_a_read || !min_hold.is_zero() || self.call.keys.len() > 1;
        let is_at_once = self.world.now() == self.began || self.call.form == Form::Finishing;
        self.check(may_wait || is_at_once, || "did not re-enter at once".into());
        let beside = self.world.history.borrow().running.iter().find_map(|(id, (_, other))| {
            let is_beside = other.inside.first() == inside.first()
                && inside.iter().all(|(caller, _)| caller != id);
            (is_beside && (*kind, other.kind) != (Kind::Read, Kind::Read)).then_some(*id)
        });
        self.check(beside.is_none(), || format!("entered beside {beside:?} of its own tree"));
        if is_in_a_read {
            reached("a write enters inside a read");
        }
        if inside.len() >= 3 {
            reached("a call enters three deep");
        }
    }

    fn enter(&self, lease: &Lease) {
        let (world, now) = (&self.world, self.world.now());
        if world.scenario.has_replica() {
            reached("a grant waits for a single server's replica");
        }
        world.note(format!(
            "#{} enters {} as {}",
            self.id,
            lease.key(),
            lease.token().split(':').nth(2).unwrap_or_default()
        ));
        self.granted(lease);
        self.check_waited_for_restart(lease);
        if self.call.is_nested() {
            self.enter_nested();
        }
        let number = {
            let mut history = world.history.borrow_mut();
            history.rings.enter(self.id);
            history.acquisitions += u64::from(!self.call.is_nested());
            history.running.insert(self.id, (self.process, self.call.clone()));
            history.acquisitions
        };
        self.entered.set(Some((now, number)));
        if !self.call.is_nested() {
            self.take_turn(lease);
        }
        for name in self.rooms() {
            // A grant that was removed on its way says nothing of those who have the key since.
            let has_key = !self.was_robbed() || (name == lease.key() && self.has_key(lease));
            let kept_until = {
                let mut history = world.history.borrow_mut();
                let room = history.room(&name);
                if has_key {
                    room.enter(self.id, self.limit());
                }
                room.waiting.remove(&self.id);
                room.kept_until
            };
            self.check(kept_until <= now, || {
                format!("entered {name} within another's `min_hold` or `cooldown`")
            });
            let is_delayed = world.history.borrow_mut().room(&name).is_delayed(self.limit(), now);
            self.check(!is_delayed, || format!("entered {name} within another's lock delay"));
            self.check_order(&name);
        }
        self.start_min_hold(lease);
    }

    /// Guarantees 1, 2 and 6: whenever the body runs, its keys are its own.
    fn polled(&self, lease: &Lease) {
        self.check(self.held_for() <= self.call.max_hold, || "was polled after `max_hold`".into());
        if self.call.on_lost != OnLost::Cancel && !self.call.is_guarded() && !lease.is_held() {
            return reached("a body runs on after a loss");
        }
        if self.was_robbed() {
            self.check_notices_restart(lease);
            return self.check_notices_removal();
        }
        self.check_keys(lease, "is polled");
        self.check_shown(lease);
        for name in self.rooms() {
            let other = self.world.history.borrow_mut().room(&name).poll(self.id);
            self.check(other.is_none(), || {
                format!("is polled in {name} after {other:?} has entered")
            });
        }
    }

    /// The next renewal finds that a key is gone, if no fault is in its way.
    fn check_notices_removal(&self) {
        let Call { ttl, renew, .. } = *self.call;
        let (history, keys) = (self.world.history.borrow(), self.keys.borrow());
        let renews_in_time = renew && !self.call.is_nested() && history.links_were_healthy();
        let Some((entered, _)) = self.entered.get().filter(|_| renews_in_time) else { return };
        let is_overlooked = history.removals.iter().any(|(key, at)| {
            keys.contains(key) && entered < *at && *at + ttl / 3 + ms(100) < self.world.now()
        });
        drop(history);
        self.check(!is_overlooked, || {
            "is polled after a renewal should have missed its key".into()
        });
    }

    pub fn fenced(&self, lease: &Lease, fence: Result<i64, LockError>) {
        let fence = fence.inspect_err(|error| self.lease_failed(error));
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
}

/// Guarantee 4: the body is dropped before the release.
impl Drop for Stay<'_> {
    fn drop(&mut self) {
        let Self { witness, lease, waits } = self;
        let is_alive = witness.world.history.borrow().crash_of(witness.process).is_none();
        if is_alive
            && witness.world.phase() < Phase::Ending
            && lease.is_held()
            && !witness.was_robbed()
        {
            witness.check_keys(lease, "is dropped");
            let may_stop = witness.has_finished.get() || witness.call.form != Form::Finishing;
            witness.check(may_stop, || "was stopped with its caller".into());
        }
        if is_alive && witness.world.phase() < Phase::Ending {
            witness.note_end(lease);
            let delay = witness.lock_delay(waits);
            witness.start_delay(lease, delay);
            witness.may_keep_keys(delay.max(witness.asks_to_keep()));
        }
        let mut history = witness.world.history.borrow_mut();
        history.running.remove(&witness.id);
        for name in witness.rooms() {
            history.room(&name).leave(witness.id);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.may_keep_keys(self.asks_to_keep());
        let (now, mut history) = (self.world.now(), self.world.history.borrow_mut());
        history.open.remove(&self.id);
        history.rings.end(self.id);
        if let Some(room) = history.rooms.get_mut(&self.call.keys[0]) {
            room.waiting.remove(&self.id);
            if self.call.is_nested() {
                room.last_nested_end = now;
            } else if !self.has_finished.get() && !self.call.wait.is_zero() {
                room.last_departure = Some(now);
            }
        }
    }
}
