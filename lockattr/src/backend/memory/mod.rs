//! Locks within one process: the state machine of `lock.lua`, on the caller's clock.
//!
//! A renewed lease never expires, since its owner cannot die alone. Nothing runs in the background:
//! when a lease can expire, the first waiter is told when to ask again.

use std::collections::{HashMap, VecDeque};
use std::future::ready;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::{Answer, Backend, Key, Kind, Limit, Pending, Terms, Ticket};
use crate::backend::lines::{Grant, Lines};
use crate::types::info::{Holder, LockInfo};
use crate::types::util::locked;

pub(crate) struct Memory {
    table: Mutex<Table>,
    lines: Arc<Lines>,
    fence: AtomicI64,
}

#[derive(Default)]
struct Table {
    locks: HashMap<Key, State>,
    /// The size at which to clear out locks that expired with nobody coming back to them.
    sweep_at: usize,
}

#[derive(Default)]
struct State {
    holders: Vec<Claim>,
    queue: VecDeque<Claim>,
}

struct Claim {
    ticket: Ticket,
    terms: Terms,
    /// When it was last granted or renewed.
    since: Instant,
}

impl Claim {
    fn is(&self, ticket: &Ticket) -> bool {
        self.ticket.token.serial == ticket.token.serial
            && self.ticket.token.text == ticket.token.text
    }

    fn expiry(&self) -> Option<Instant> {
        (!self.terms.renewed).then(|| self.since + self.terms.ttl)
    }

    /// Never shortens a lease that has an expiry.
    fn extend(&mut self, terms: Terms, now: Instant) {
        if terms.renewed || self.expiry().is_none_or(|expiry| expiry < now + terms.ttl) {
            (self.terms, self.since) = (terms, now);
        }
    }

    fn is_live(&self, now: Instant) -> bool {
        self.expiry().is_none_or(|expiry| expiry > now)
    }

    fn describe(&self, now: Instant) -> Holder {
        Holder {
            token: Some(self.ticket.token.text.to_string()),
            time_left: self.expiry().map(|expiry| expiry - now),
            limit: self.terms.limit,
        }
    }
}

impl State {
    fn fits(&self, limit: Limit) -> bool {
        let limit = self.holders.iter().map(|holder| holder.terms.limit).fold(limit, Limit::min);
        self.holders.len() < limit.0 as usize
    }

    fn advance(&mut self, lines: &Lines, now: Instant) {
        while self.queue.front().is_some_and(|first| self.fits(first.terms.limit))
            && let Some(first) = self.queue.pop_front()
        {
            let grant = Grant { from: now, span: first.terms.ttl };
            lines.hand_off(&first.ticket.key, first.ticket.token.serial, Some(grant));
            self.holders.push(Claim { since: now, ..first });
        }
    }

    fn first_to_expire(&self) -> Option<&Claim> {
        self.holders.iter().min_by_key(|holder| (holder.terms.renewed, holder.expiry()))
    }

    /// The first waiter, and when it must look again.
    fn alarm(&self) -> Option<(u64, Instant)> {
        Some((self.queue.front()?.ticket.token.serial, self.first_to_expire()?.expiry()?))
    }
}

impl Memory {
    pub(crate) fn new(lines: Arc<Lines>) -> Self {
        Self { table: Mutex::default(), lines, fence: AtomicI64::new(0) }
    }

    fn change<T: Send + 'static>(
        &self,
        key: &Key,
        step: impl FnOnce(&mut State, Instant) -> T,
    ) -> Pending<'static, T> {
        let mut table = locked(&self.table);
        let now = Instant::now();
        let state = table.locks.entry(key.clone()).or_default();
        let alarm = state.alarm();
        state.holders.retain(|holder| holder.is_live(now));
        let result = step(state, now);
        state.advance(&self.lines, now);
        if let Some((serial, _)) = state.alarm().filter(|new| Some(*new) != alarm) {
            self.lines.hand_off(key, serial, None);
        }
        if state.holders.is_empty() {
            table.locks.remove(key);
        }
        if table.locks.len() > table.sweep_at {
            table.locks.retain(|_, state| {
                !state.queue.is_empty() || state.holders.iter().any(|h| h.is_live(now))
            });
            table.sweep_at = 2 * table.locks.len() + 64;
        }
        Box::pin(ready(Ok(result)))
    }
}

impl Backend for Memory {
    fn kind(&self) -> Kind {
        Kind::Memory
    }

    fn acquire<'a>(&'a self, ticket: &'a Ticket, terms: Terms, wait: bool) -> Pending<'a, Answer> {
        self.change(&ticket.key, |state, now| {
            state.advance(&self.lines, now);
            let claim = Claim { ticket: ticket.clone(), terms, since: now };
            if let Some(held) = state.holders.iter_mut().find(|holder| holder.is(ticket)) {
                held.extend(terms, now);
                return Answer::Granted;
            }
            let has_room = state.queue.is_empty() && state.fits(terms.limit);
            let Some(ahead) =
                state.first_to_expire().filter(|_| !has_room).map(|h| h.describe(now))
            else {
                state.holders.push(claim);
                return Answer::Granted;
            };
            if !wait {
                return Answer::Refused(ahead);
            }
            if !state.queue.iter().any(|waiter| waiter.is(ticket)) {
                state.queue.push_back(claim);
            }
            Answer::Queued(ahead)
        })
    }

    fn renew<'a>(&'a self, ticket: &'a Ticket, terms: Terms) -> Pending<'a, bool> {
        self.change(&ticket.key, |state, now| {
            let held = state.holders.iter_mut().find(|holder| holder.is(ticket));
            held.map(|held| held.extend(terms, now)).is_some()
        })
    }

    fn release<'a>(&'a self, ticket: &'a Ticket, delay: Duration) -> Pending<'a, bool> {
        self.change(&ticket.key, |state, now| {
            let held = state.holders.iter().position(|holder| holder.is(ticket));
            match held {
                Some(at) if delay.is_zero() => drop(state.holders.remove(at)),
                Some(at) => {
                    let held = &mut state.holders[at];
                    (held.terms.ttl, held.terms.renewed, held.since) = (delay, false, now);
                }
                None if !delay.is_zero() => {}
                None => state.queue.retain(|waiter| !waiter.is(ticket)),
            }
            held.is_some()
        })
    }

    fn draw_fence<'a>(&'a self, _keys: &'a [Key]) -> Pending<'a, i64> {
        // As on Redis, so that a store that outlives the process accepts its next run.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        self.fence.fetch_max(i64::try_from(now).unwrap_or(0), Ordering::SeqCst);
        Box::pin(ready(Ok(self.fence.fetch_add(1, Ordering::SeqCst))))
    }

    fn inspect<'a>(&'a self, key: &'a Key) -> Pending<'a, Option<LockInfo>> {
        self.change(key, |state, now| {
            state.advance(&self.lines, now);
            let describe = |claim: &Claim| {
                let holder = claim.describe(now);
                Holder { time_left: holder.time_left.or(Some(claim.terms.ttl)), ..holder }
            };
            let holders: Vec<_> = state.holders.iter().map(describe).collect();
            (!holders.is_empty()).then(|| LockInfo {
                key: key.to_string(),
                holders,
                waiters: state.queue.len(),
            })
        })
    }

    fn force_release<'a>(&'a self, key: &'a Key) -> Pending<'a, bool> {
        self.change(key, |state, _| {
            let holders = std::mem::take(&mut state.holders);
            for owner in holders.iter().filter_map(|holder| holder.ticket.owner.upgrade()) {
                owner.revoked(key);
            }
            !holders.is_empty()
        })
    }

    fn keys<'a>(&'a self, _prefix: &'a str) -> Pending<'a, Vec<Key>> {
        Box::pin(ready(Ok(locked(&self.table).locks.keys().cloned().collect())))
    }

    fn ping(&self) -> Pending<'_, ()> {
        Box::pin(ready(Ok(())))
    }
}
