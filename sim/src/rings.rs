//! The true graph of waits among calls that take keys in any order, to hold deadlock detection to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::scenario::ms;

/// One has both readers and writers, one has two permits, and the rest have only writers.
pub const KEYS: [&str; 4] = ["ring-shared", "ring-pool", "ring-a", "ring-b"];

/// A deadlock is broken within this.
const BOUND: Duration = ms(2000);

#[derive(Default)]
pub struct Rings {
    calls: BTreeMap<u64, Party>,
    /// Waits that were, at some moment, stuck by the widest reckoning.
    may_be_chosen: BTreeSet<u64>,
    pub broken: u64,
}

pub struct Party {
    pub key: String,
    pub limit: usize,
    /// The call whose body made it.
    pub under: Option<u64>,
    pub began: Duration,
    pub arrived: Duration,
    pub has_entered: bool,
}

impl Rings {
    pub fn begin(&mut self, call: u64, party: Party) {
        self.calls.insert(call, party);
        // A writer that has gone may still have its place.
        let limit = |party: &Party| if party.key == KEYS[0] { 1 } else { party.limit };
        self.may_be_chosen.extend(self.stuck(Duration::MAX, limit));
    }

    pub fn enter(&mut self, call: u64) {
        self.calls.entry(call).and_modify(|party| party.has_entered = true);
    }

    pub fn end(&mut self, call: u64) {
        self.calls.remove(&call);
    }

    /// False for a false alarm.
    pub fn chosen(&mut self, call: u64) -> bool {
        self.broken += 1;
        self.may_be_chosen.contains(&call)
    }

    /// The waits of a deadlock that has lasted too long.
    pub fn overdue(&self, now: Duration, has_queue: bool) -> BTreeSet<u64> {
        let Some(before) = now.checked_sub(BOUND) else { return BTreeSet::new() };
        let limit = |party: &Party| {
            let is_ahead = |other: &&Party| {
                let is_earlier =
                    other.began + ms(100) < party.began && other.arrived + ms(100) < party.arrived;
                other.key == party.key && !other.has_entered && is_earlier
            };
            self.calls
                .values()
                .filter(|_| has_queue)
                .filter(is_ahead)
                .map(|other| other.limit)
                .fold(party.limit, usize::min)
        };
        self.stuck(before, limit)
    }

    /// The largest set of nested waits from `before` of which each needs a holder to leave that is behind another.
    fn stuck(&self, before: Duration, limit: impl Fn(&Party) -> usize) -> BTreeSet<u64> {
        let waits = self.calls.iter().filter(|(_, party)| {
            party.under.is_some() && !party.has_entered && party.began <= before
        });
        let mut stuck: BTreeSet<u64> = waits.map(|(call, _)| *call).collect();
        loop {
            let holders: Vec<&Party> =
                stuck.iter().filter_map(|wait| self.calls.get(&self.calls[wait].under?)).collect();
            let count = stuck.len();
            stuck.retain(|wait| {
                let limits: Vec<_> = holders
                    .iter()
                    .filter(|holder| holder.key == self.calls[wait].key)
                    .map(|holder| holder.limit)
                    .collect();
                limits.len() >= limits.iter().copied().fold(limit(&self.calls[wait]), usize::min)
            });
            if stuck.len() == count {
                return stuck;
            }
        }
    }
}
