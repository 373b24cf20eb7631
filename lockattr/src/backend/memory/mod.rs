//! Locks within one process, on the caller's clock.
//!
//! Each key has a `State`. Nothing runs in the background: every step first brings its lock up to
//! the present, and a waiter sleeps until it is woken or a holder expires. With one client and
//! no requests to save, batched order is arrival order.

mod state;

use std::collections::HashMap;
use std::future::ready;
use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::fifo::Position;
use super::{
    Abandoned, Backend, Bid, Boards, Claim, Description, Fence, Grant, Owner, Pending, Queries,
    ReleaseOptions, RollCall,
};
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::info::{LockInfo, QUEUE_SHOWN};
use crate::types::key::{Key, Prefix};
use crate::types::locked;
use crate::types::options::{Limit, Terms, Wait};
use crate::types::time::{deadline_after, timeout_at};
use crate::types::token::Token;
use state::{Seat, Standing, State};

pub(super) struct Memory {
    prefix: Prefix,
    table: Mutex<Table>,
    roll_call: Arc<RollCall>,
    fence: AtomicI64,
}

#[derive(Default)]
struct Table {
    locks: HashMap<Key, State>,
    /// The size at which to clear out locks that expired with nobody coming back to them.
    sweep_at: usize,
}

/// A seat in one lock, given up on drop.
struct MemoryClaim {
    memory: Arc<Memory>,
    key: Key,
    token: Token,
    seat: Option<Position>,
    /// Its call's time in the queue.
    waited: Option<Range<Instant>>,
}

impl Memory {
    pub(super) fn new(prefix: Prefix) -> Self {
        let roll_call = RollCall::on_callers_clock();
        Self { prefix, table: Mutex::default(), roll_call, fence: AtomicI64::new(0) }
    }

    fn change<T>(&self, key: &Key, step: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut table = locked(&self.table);
        let now = Instant::now();
        let state = table.locks.entry(key.clone()).or_default();
        let alarm = state.alarm();
        state.advance(now);
        let result = step(state, now);
        state.advance(now);
        let wake_ups = state.wake_ups(alarm);
        if state.is_free(now) {
            table.locks.remove(key);
        }
        if table.locks.len() > table.sweep_at {
            table.locks.retain(|_, state| !state.is_free(now));
            table.sweep_at = 2 * table.locks.len() + 64;
        }
        drop(table);
        wake_ups.iter().for_each(|wake_up| wake_up.notify_one());
        result
    }

    async fn take(self: Arc<Self>, bid: Bid) -> Result<Grant> {
        // Nothing else in an uncontended call would ever let other tasks run.
        tokio::task::coop::consume_budget().await;
        let id = Position::new(bid.arrived);
        let seated = self
            .change(&bid.key, |state, now| state.try_seat(id, seat_for(&bid), now).then_some(now));
        if let Some(now) = seated {
            return Ok(MemoryClaim::new(&self, &bid, id).grant(bid.terms, now));
        }
        if !bid.wait.is_over() {
            let (site, prefix, key) = (bid.site, self.prefix.clone(), bid.key.clone());
            env::report(move || site.waiting(prefix.shown(&key)));
            if let Some(outcome) = timeout_at(bid.wait.deadline(), self.wait(&bid, id)).await {
                return outcome;
            }
        }
        let waited = (bid.wait != Wait::Never).then(|| bid.began.elapsed());
        Err(match self.change(&bid.key, |state, now| state.first_to_expire(now)) {
            Some(holder) => LockError::held_by(holder, bid.terms.limit, waited),
            None => LockError::busy("another caller", waited),
        })
    }

    async fn wait(self: &Arc<Self>, bid: &Bid, id: Position) -> Result<Grant> {
        loop {
            let waiting = Box::pin(self.clone().queue(bid.clone(), id));
            if let Some(Some(outcome)) = self.roll_call.attend(waiting).await {
                return outcome;
            }
        }
    }

    /// `None` if its grant was removed by force before it could start.
    async fn queue(self: Arc<Self>, bid: Bid, id: Position) -> Option<Result<Grant>> {
        let wake_up = Arc::<Notify>::default();
        let mut claim = MemoryClaim::new(&self, &bid, id);
        let join =
            |state: &mut State, _| state.join(id, seat_for(&bid), bid.holds_a_key, wake_up.clone());
        if let Err(error) = self.change(&bid.key, join) {
            return Some(Err(error));
        }
        loop {
            match self.change(&bid.key, |state, now| (state.look(id, bid.terms, now), now)) {
                (Standing::Holds { skipped }, now) => {
                    claim.waited = Some(bid.arrived..now);
                    return Some(Ok(Grant { skipped, ..claim.grant(bid.terms, now) }));
                }
                (Standing::Waits(expiry), _) => _ = timeout_at(expiry, wake_up.notified()).await,
                (Standing::Absent, _) => return None,
            }
        }
    }
}

fn seat_for(bid: &Bid) -> Seat {
    Seat::new(bid.token.text.clone(), bid.terms)
}

impl MemoryClaim {
    fn new(memory: &Arc<Memory>, bid: &Bid, id: Position) -> Self {
        let (key, token) = (bid.key.clone(), bid.token.clone());
        Self { memory: memory.clone(), key, token, seat: Some(id), waited: None }
    }

    fn grant(self, terms: Terms, now: Instant) -> Grant {
        let until = self.memory.deadline(now, terms);
        Grant { until, has_waited: self.waited.is_some(), skipped: None, claim: Box::new(self) }
    }

    fn leave(&mut self, keep_until: Option<Instant>) -> bool {
        let leave =
            |id| self.memory.change(&self.key, |state, now| state.leave(id, keep_until, now));
        self.seat.take().is_some_and(leave)
    }
}

impl Claim for MemoryClaim {
    fn token(&self) -> &Token {
        &self.token
    }

    fn extend(&self, terms: Terms, _until: Option<Instant>) -> Pending<bool> {
        let (memory, key, seat) = (self.memory.clone(), self.key.clone(), self.seat);
        Box::pin(async move {
            Ok(seat
                .is_some_and(|id| memory.change(&key, |state, now| state.extend(id, terms, now))))
        })
    }

    fn release(mut self: Box<Self>, options: ReleaseOptions) -> Pending<bool> {
        Box::pin(ready(Ok(self.leave(options.keep_until))))
    }

    fn abandon(mut self: Box<Self>, options: ReleaseOptions, reason: Abandoned) {
        if let (Abandoned::Cancelled, Some(waited)) = (reason, self.waited.take()) {
            self.memory.change(&self.key, |state, now| state.note_cancellation(waited, now));
        }
        self.leave(options.keep_until);
    }

    fn watch(&self, owner: Weak<dyn Owner>) -> bool {
        self.seat
            .is_some_and(|id| self.memory.change(&self.key, |state, _| state.set_owner(id, owner)))
    }
}

impl Drop for MemoryClaim {
    fn drop(&mut self) {
        self.leave(None);
    }
}

impl Backend for Memory {
    fn admit(&self, _limit: Limit) -> Result<()> {
        env::runtime().map(drop)
    }

    fn acquire(self: Arc<Self>, bid: Bid) -> Pending<Grant> {
        Box::pin(self.take(bid))
    }

    fn take_over(self: Arc<Self>, bid: Bid, from: Token) -> Pending<Option<Grant>> {
        let id = Position::new(bid.arrived);
        let granted = self.change(&bid.key, |state, now| {
            state.transfer(&from.text, id, seat_for(&bid), now).then_some(now)
        });
        let grant = |now| MemoryClaim::new(&self, &bid, id).grant(bid.terms, now);
        Box::pin(ready(Ok(granted.map(grant))))
    }

    fn revoke_kept(
        self: Arc<Self>,
        key: &Key,
        token: Token,
        _span: Duration,
        keep_until: Option<Instant>,
    ) {
        self.change(key, |state, now| {
            Some(state.leave(state.seat_of(&token.text)?, keep_until, now))
        });
    }

    fn deadline(&self, from: Instant, terms: Terms) -> Option<Instant> {
        deadline_after(from, terms.ttl).filter(|_| !terms.renewed)
    }

    fn io_timeout(&self) -> Option<Duration> {
        None
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        if let Ok(runtime) = env::runtime() {
            env::spawn(&runtime, task);
        } else if env::start_background().is_ok() {
            env::spawn_background(task);
        }
    }

    fn roll_call(&self) -> &Arc<RollCall> {
        &self.roll_call
    }

    fn queries(&self) -> &dyn Queries {
        self
    }

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>> {
        let info = self.change(key, |state, now| LockInfo {
            key: key.to_string(),
            holders: state.holders(now).collect(),
            waiters: state.waiters(),
            queue: state.queue().take(QUEUE_SHOWN).collect(),
        });
        Box::pin(ready(Ok(Some(info).filter(|info| !info.holders.is_empty()))))
    }

    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool> {
        let owners = self.change(key, |state, _| state.force(only));
        owners.iter().flatten().filter_map(Weak::upgrade).for_each(|owner| owner.revoked(key));
        Box::pin(ready(Ok(!owners.is_empty())))
    }

    fn ping(self: Arc<Self>) -> Pending<()> {
        Box::pin(ready(Ok(())))
    }

    fn is_settled(&self) -> bool {
        true
    }
}

impl Queries for Memory {
    fn draw_fence(&self, _holdings: &[(Key, Token)]) -> Pending<Fence> {
        // As on Redis, so that a store that outlives the process accepts its next run.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        self.fence.fetch_max(i64::try_from(now).unwrap_or(0), Ordering::SeqCst);
        let number = self.fence.fetch_add(1, Ordering::SeqCst);
        Box::pin(ready(Ok(Fence { number, is_confirmed: false })))
    }

    fn keys(&self, start: &str) -> Pending<Vec<Key>> {
        let table = locked(&self.table);
        Box::pin(ready(Ok(table
            .locks
            .keys()
            .filter(|key| key.starts_with(start))
            .cloned()
            .collect())))
    }

    fn boards(&self) -> Option<&dyn Boards> {
        None
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        Box::pin(ready(Ok(Vec::new())))
    }
}
