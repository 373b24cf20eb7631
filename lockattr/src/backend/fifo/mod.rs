//! One client's callers on one key, and who is next among them. It has no I/O, and reads no clock.
//!
//! They go in order of arrival. Only under `overload` are those skipped who are about to give up.

mod overload;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use overload::Overload;

/// So many waiting calls take about a gigabyte.
const MAX_CALLERS: usize = 250_000;

/// A caller's position. It stays the same if the caller has to join again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub(crate) arrived: Instant,
    /// It breaks ties.
    number: u64,
}

impl Position {
    pub(crate) fn new(arrived: Instant) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { arrived, number: NEXT.fetch_add(1, Relaxed) }
    }

    /// It comes before all who arrived then.
    fn first_at(arrived: Instant) -> Self {
        Self { arrived, number: 0 }
    }
}

pub(crate) struct Fifo<T> {
    callers: BTreeMap<Position, T>,
    /// Those who keep another key idle while they wait, and so are never skipped.
    holding: BTreeSet<Position>,
    overload: Overload,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { callers: BTreeMap::new(), holding: BTreeSet::new(), overload: Overload::default() }
    }
}

impl<T> Fifo<T> {
    pub(crate) fn join(&mut self, position: Position, caller: T, holds_a_key: bool) -> Result<()> {
        if self.callers.len() >= MAX_CALLERS {
            let cause =
                format!("{MAX_CALLERS} calls of this client wait for it, which is the limit");
            return Err(LockError::new(ErrorKind::Busy, cause));
        }
        self.callers.insert(position, caller);
        self.holding.extend(holds_a_key.then_some(position));
        self.overload.note_arrival();
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.callers.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.callers.is_empty()
    }

    pub(crate) fn get_mut(&mut self, position: Position) -> Option<&mut T> {
        self.callers.get_mut(&position)
    }

    pub(crate) fn by_arrival(&self) -> impl Iterator<Item = (Position, &T)> {
        self.callers.iter().map(|(position, caller)| (*position, caller))
    }

    /// In the order in which to serve them.
    pub(crate) fn by_turn(&self, now: Instant) -> impl Iterator<Item = (Position, &T)> {
        let doomed = self.overload.doomed(now).unwrap_or(now..now);
        env::reached!("an overloaded line passes callers over" if !doomed.is_empty());
        let (start, end) = (Position::first_at(doomed.start), Position::first_at(doomed.end));
        let patient = self.callers.range(..start);
        let holding = self.holding.range(start..end);
        let holding = holding.filter_map(|position| self.callers.get_key_value(position));
        let young = self.callers.range(end..);
        let skipped = self.callers.range(start..end).rev();
        let skipped = skipped.filter(|(position, _)| !self.holding.contains(position));
        let all = patient.chain(holding).chain(young).chain(skipped);
        all.map(|(position, caller)| (*position, caller))
    }

    pub(crate) fn next(&self, now: Instant) -> Option<(Position, &T)> {
        self.by_turn(now).next()
    }

    /// The arrival of the oldest caller that is skipped for this one.
    pub(crate) fn skipped_by(&self, position: Position, now: Instant) -> Option<Instant> {
        let doomed = self.overload.doomed(now)?;
        let (oldest, _) = self.callers.range(Position::first_at(doomed.start)..).next()?;
        (*oldest < position).then_some(oldest.arrived)
    }

    /// The key has come to this caller. `None` if it has left, which wastes the turn.
    pub(crate) fn serve(&mut self, position: Position) -> Option<T> {
        let caller = self.remove(position);
        self.overload.note_turn(caller.is_none());
        caller
    }

    /// The key has come to a caller of another client.
    pub(crate) fn note_rival_turn(&mut self) {
        self.overload.note_turn(false);
    }

    pub(crate) fn give_up(&mut self, position: Position, now: Instant) -> Option<T> {
        if self.callers.first_key_value().is_some_and(|(first, _)| *first == position) {
            self.overload.note_departure(position.arrived, now);
        }
        self.remove(position)
    }

    /// A caller that was served has left before its body could start.
    pub(crate) fn note_unused_turn(&mut self, position: Position, now: Instant) {
        self.overload.note_departure(position.arrived, now);
    }

    /// A caller's body was cancelled. If most of its time had gone in waiting, the wait is to blame.
    pub(crate) fn note_cancellation(&mut self, waited: std::ops::Range<Instant>, now: Instant) {
        if now - waited.end < waited.end - waited.start {
            self.overload.note_cancellation(waited.start, now);
        }
    }

    /// The age at which callers give up. `None` unless the key is overloaded.
    pub(crate) fn patience(&self, now: Instant) -> Option<Duration> {
        self.overload.patience(now)
    }

    pub(crate) fn take_all(&mut self) -> BTreeMap<Position, T> {
        self.holding.clear();
        std::mem::take(&mut self.callers)
    }

    fn remove(&mut self, position: Position) -> Option<T> {
        self.holding.remove(&position);
        self.callers.remove(&position)
    }
}
