//! One client's lines, by key. Wake-ups from the server arrive here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::line::{Line, Step};
use super::store::Abilities;
use super::timing::trusted_until;
use crate::types::key::Key;
use crate::types::locked;

#[derive(Default)]
pub(crate) struct Lines {
    table: Mutex<BTreeMap<Key, Box<Driven>>>,
    /// Spares uncontended calls the mutex.
    has_any: AtomicBool,
    beat: OnceLock<Instant>,
    pub(super) disruptions: Arc<Notify>,
}

/// An event for a line, which is told the time.
pub(super) trait Change<T>: FnOnce(&mut Line, Instant) -> T {}
impl<T, F: FnOnce(&mut Line, Instant) -> T> Change<T> for F {}

/// A line with its driver, which alone removes it.
struct Driven {
    line: Line,
    /// When the driver next steps the line by itself. It is `None` if it has been woken already.
    asleep_until: Option<Option<Instant>>,
    sooner: Arc<Notify>,
}

impl Driven {
    /// Wakes the driver only if the change gives it work before it would wake anyway.
    fn change<T>(&mut self, change: impl Change<T>) -> T {
        let (now, line) = (Instant::now(), &mut self.line);
        let result = change(line, now);
        let has_work_before = |planned: &mut Option<Instant>| {
            let is_sooner = |due| due <= now || planned.is_none_or(|planned| due < planned);
            line.is_asking_for_nobody() || line.next_step(now).is_some_and(is_sooner)
        };
        if self.asleep_until.take_if(has_work_before).is_some() {
            self.sooner.notify_one();
        }
        result
    }
}

/// A wake-up may have been missed.
pub(super) fn poll(line: &mut Line, now: Instant) {
    line.pace.next_poll = now;
}

impl Lines {
    /// The server has granted the key to the place with this serial, for `span` after `from`.
    pub(crate) fn hand_off(&self, key: &str, serial: u64, from: Instant, span: Duration) {
        self.change(key, |line, now| line.handed(serial, trusted_until(from, span), now));
    }

    /// The key was released on a server that keeps no queue.
    pub(crate) fn freed(&self, key: &str) {
        self.change(key, Line::freed);
    }

    /// A connection has ended, and its subscriptions with it. Each line's next request makes its own again.
    pub(crate) fn unsubscribed(&self) {
        locked(&self.table).values_mut().for_each(|driven| driven.change(poll));
    }

    /// The server has hung up or been replaced, so it may have lost keys.
    pub(crate) fn disrupted(&self) {
        self.disruptions.notify_one();
    }

    /// Also gives what wakes the driver, if the line is new and needs one.
    pub(super) fn open<T>(
        &self,
        key: &Key,
        new: impl FnOnce() -> Line,
        change: impl Change<T>,
    ) -> (T, Option<Arc<Notify>>) {
        let (mut lines, mut sooner) = (locked(&self.table), None::<Arc<Notify>>);
        self.has_any.store(true, SeqCst);
        let driven = lines.entry(key.clone()).or_insert_with(|| {
            Box::new(Driven {
                line: new(),
                asleep_until: None,
                sooner: sooner.insert(Arc::default()).clone(),
            })
        });
        (driven.change(change), sooner)
    }

    pub(super) fn change<T>(&self, key: &str, change: impl Change<T>) -> Option<T> {
        Some(locked(&self.table).get_mut(key)?.change(change))
    }

    pub(super) fn peek<T>(&self, key: &str, read: impl FnOnce(&Line) -> T) -> Option<T> {
        let lines = self.has_any.load(SeqCst).then(|| locked(&self.table))?;
        lines.get(key).map(|driven| read(&driven.line))
    }

    pub(super) fn have_releases(&self) -> bool {
        locked(&self.table).values().any(|driven| driven.line.has_releases())
    }

    /// Applies an event, and steps the line. A line that is finished is removed.
    pub(super) fn step(
        &self,
        key: &str,
        abilities: Abilities,
        event: impl Change<()>,
    ) -> Option<Step> {
        let mut lines = locked(&self.table);
        let (count, now, driven) = (lines.len(), Instant::now(), lines.get_mut(key)?);
        driven.line.pace.lines = (count, *self.beat.get_or_init(|| now));
        driven.line.abilities = abilities;
        event(&mut driven.line, now);
        let step = driven.line.step(now);
        match &step {
            Some(step) => driven.asleep_until = Some(step.next),
            None => drop(lines.remove(key)),
        }
        self.has_any.store(!lines.is_empty(), SeqCst);
        step
    }
}
