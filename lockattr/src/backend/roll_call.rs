//! The one answer to a waiting future that is kept, but no longer polled.
//!
//! Such a future would never take its turn, nor give it up. So each wait runs inside `attend`, which notes
//! when it is woken. If no poll follows within a second, the wait is dropped, which frees its turn as any
//! cancellation does. Its call starts a new one if it is ever polled again.
//!
//! One wake-up that goes unanswered also wakes the client's other waits. All who are absent are then
//! found together, and cost one delay in all.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::env::{self, Process, RuntimeId};
use crate::types::locked;

/// A wait is dropped this long after a wake-up. A runtime that is only busy polls it sooner.
const ABSENT_AFTER: Duration = Duration::from_secs(1);

/// A roll call starts this long after a wake-up. With the other spans here and a check-in, it stays
/// within the 2 s that the guarantees allow.
const LATE_AFTER: Duration = Duration::from_millis(150);

/// How often the monitor looks, while any wake-up is open.
const TICK: Duration = Duration::from_millis(50);

/// Each wait adds this to the pause between roll calls, so that answering them takes a small part of a runtime's time.
const PAUSE_FOR_EACH: Duration = Duration::from_micros(200);

/// One client's waits.
pub(crate) struct RollCall {
    /// Its monitors run on the callers' runtimes, whose clocks may be paused, and not on the background thread.
    is_on_callers_clock: bool,
    process: Process,
    roll: Mutex<Roll>,
}

#[derive(Default)]
struct Roll {
    waits: BTreeMap<u64, Arc<Wait>>,
    joined: u64,
    /// The waits that have been woken since the monitor last looked, or have not answered since.
    woken: Vec<Arc<Wait>>,
    last_call: Option<Instant>,
    /// Each with its runtime, unless that is the background thread's. It is notified of the first wake-up.
    monitors: Vec<(Option<RuntimeId>, Weak<Notify>)>,
}

/// The waker of one wait.
struct Wait {
    roll_call: Weak<RollCall>,
    future: Weak<dyn Cancel>,
    caller: Mutex<Caller>,
}

#[derive(Default)]
struct Caller {
    waker: Option<Waker>,
    /// When it was first woken since its last poll.
    woken_at: Option<Instant>,
}

trait Cancel: Send + Sync {
    fn cancel(&self);
}

impl<T> Cancel for Mutex<Option<BoxFuture<'static, T>>> {
    fn cancel(&self) {
        // If it is locked, it is being polled after all. It is dropped under the lock, so that its
        // caller cannot join again before it has left.
        if let Ok(mut future) = self.try_lock() {
            *future = None;
        }
    }
}

/// A wait's entry on the roll, removed on drop.
struct Entry<'a> {
    roll_call: &'a RollCall,
    number: u64,
}

impl RollCall {
    pub(super) fn in_background() -> Arc<Self> {
        Self::new(false)
    }

    pub(super) fn on_callers_clock() -> Arc<Self> {
        Self::new(true)
    }

    fn new(is_on_callers_clock: bool) -> Arc<Self> {
        Arc::new(Self { is_on_callers_clock, process: Process::current(), roll: Mutex::default() })
    }

    /// `None` if `waiting` was dropped because this future was not polled in time.
    ///
    /// The waker that `waiting` gets is safe to wake on any thread.
    pub(crate) async fn attend<T: 'static>(
        self: &Arc<Self>,
        waiting: BoxFuture<'static, T>,
    ) -> Option<T> {
        let future = Arc::new(Mutex::new(Some(waiting)));
        let wait = Arc::new(Wait {
            roll_call: Arc::downgrade(self),
            future: Arc::<Mutex<_>>::downgrade(&future),
            caller: Mutex::default(),
        });
        let waker = Waker::from(wait.clone());
        let mut entry = None;
        poll_fn(|cx| {
            let present = Caller { waker: Some(cx.waker().clone()), woken_at: None };
            let _former = std::mem::replace(&mut *locked(&wait.caller), present);
            let poll = match &mut *locked(&future) {
                Some(waiting) => waiting.as_mut().poll(&mut Context::from_waker(&waker)).map(Some),
                None => Poll::Ready(None),
            };
            if poll.is_pending() {
                entry.get_or_insert_with(|| self.enter(&wait));
            }
            poll
        })
        .await
    }

    fn enter(self: &Arc<Self>, wait: &Arc<Wait>) -> Entry<'_> {
        let runtime = env::runtime().ok().filter(|_| self.is_on_callers_clock);
        let id = runtime.as_ref().map(env::runtime_id);
        let mut roll = locked(&self.roll);
        roll.joined += 1;
        let entry = Entry { roll_call: self, number: roll.joined };
        roll.waits.insert(entry.number, wait.clone());
        roll.monitors.retain(|(_, monitor)| monitor.strong_count() > 0);
        if roll.monitors.iter().all(|(of, _)| *of != id) {
            let alarm = Arc::new(Notify::new());
            roll.monitors.push((id, Arc::downgrade(&alarm)));
            drop(roll);
            let task = monitor(Arc::downgrade(self), alarm);
            match runtime {
                Some(runtime) => env::spawn(&runtime, task),
                None => env::spawn_background(task),
            }
        }
        entry
    }

    /// Drops the waits that are absent, and calls the roll if one is late. False once every wake-up is answered.
    fn look(&self) -> bool {
        let now = Instant::now();
        let mut roll = locked(&self.roll);
        let last_call = roll.last_call;
        let (mut absent, mut is_any_late) = (Vec::new(), false);
        roll.woken.retain(|wait| {
            let Some(woken_at) = wait.unanswered_since() else { return false };
            // Those that the last roll call woke are no reason for another.
            is_any_late |= woken_at + LATE_AFTER <= now && Some(woken_at) > last_call;
            let is_absent = woken_at + ABSENT_AFTER <= now;
            absent.extend(is_absent.then(|| wait.clone()));
            !is_absent
        });
        let pause = PAUSE_FOR_EACH.saturating_mul(roll.waits.len().try_into().unwrap_or(u32::MAX));
        let mut called = Vec::new();
        if is_any_late && last_call.is_none_or(|last| last + pause <= now) {
            roll.last_call = Some(now);
            called.extend(roll.waits.values().cloned());
        }
        let is_any_open = !roll.woken.is_empty();
        drop(roll);

        called.iter().for_each(|wait| wait.wake_at(now));
        // The last goes first, so that no turn passes from one of them to the next.
        for wait in absent.iter().rev() {
            env::reached!("a wait that is not polled is dropped");
            wait.future.upgrade().inspect(|future| future.cancel());
            wait.wake_caller();
        }
        is_any_open
    }
}

/// It ends with the client.
async fn monitor(roll_call: Weak<RollCall>, alarm: Arc<Notify>) {
    while roll_call.strong_count() > 0 {
        sleep(TICK).await;
        if roll_call.upgrade().is_some_and(|roll_call| !roll_call.look()) {
            alarm.notified().await;
        }
    }
}

impl Roll {
    fn alert_monitors(&self) {
        let alarms = self.monitors.iter().filter_map(|(_, alarm)| alarm.upgrade());
        alarms.for_each(|alarm| alarm.notify_one());
    }
}

impl Wait {
    fn unanswered_since(&self) -> Option<Instant> {
        locked(&self.caller).woken_at.filter(|_| self.future.strong_count() > 0)
    }

    fn wake_at(self: &Arc<Self>, now: Instant) {
        let is_first = {
            let mut caller = locked(&self.caller);
            let is_first = caller.woken_at.is_none();
            caller.woken_at.get_or_insert(now);
            is_first
        };
        if is_first && let Some(roll_call) = self.roll_call.upgrade() {
            let mut roll = locked(&roll_call.roll);
            if roll.woken.is_empty() {
                roll.alert_monitors();
            }
            roll.woken.push(self.clone());
        }
        self.wake_caller();
    }

    fn wake_caller(&self) {
        let waker = locked(&self.caller).waker.take();
        waker.into_iter().for_each(env::wake);
    }
}

impl Wake for Wait {
    fn wake(self: Arc<Self>) {
        self.wake_at(Instant::now());
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        // In a forked child, the mutex may belong to a thread that is gone.
        if self.roll_call.process.is_current() {
            let wait = locked(&self.roll_call.roll).waits.remove(&self.number);
            // The user's waker is dropped here, and not by whoever has the last copy of the wait.
            let _waker = wait.and_then(|wait| locked(&wait.caller).waker.take());
        }
    }
}

impl Drop for RollCall {
    fn drop(&mut self) {
        if self.process.is_current() {
            locked(&self.roll).alert_monitors();
        }
    }
}
