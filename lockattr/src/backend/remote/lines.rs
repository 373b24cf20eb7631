//! One client's lines, by key. Wake-ups from the server arrive here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::line::{Line, Step};
use super::store::{Abilities, Award};
use crate::types::key::Key;
use crate::types::locked;

#[derive(Default)]
pub(crate) struct Lines {
    table: Mutex<BTreeMap<Key, Box<Driven>>>,
    /// Spares uncontended calls the mutex.
    has_any: AtomicBool,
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

/// The tasks to wake once the table's mutex is free. A thread that is woken sooner only blocks on it.
#[must_use]
struct WakeUps {
    callers: Vec<Waker>,
    driver: Option<Arc<Notify>>,
}

impl WakeUps {
    fn send(self) {
        self.callers.into_iter().for_each(Waker::wake);
        self.driver.iter().for_each(|driver| driver.notify_one());
    }
}

impl Driven {
    /// The driver is woken only if the change gives it work before it would wake anyway.
    fn change<T>(&mut self, change: impl Change<T>) -> (T, WakeUps) {
        let (now, line) = (Instant::now(), &mut self.line);
        let result = change(line, now);
        let has_work_before = |planned: &mut Option<Instant>| {
            let is_sooner = |due| due <= now || planned.is_none_or(|planned| due < planned);
            line.is_asking_for_nobody() || line.next_step(now).is_some_and(is_sooner)
        };
        let driver = self.asleep_until.take_if(has_work_before).map(|_| self.sooner.clone());
        (result, WakeUps { callers: line.take_wakers(), driver })
    }
}

impl Lines {
    /// The server has granted the key to this client's ticket.
    pub(crate) fn grant(&self, key: &str, award: Award) {
        self.change(key, |line, now| line.awarded(award, now));
    }

    /// The server wants this client to ask for the key again.
    pub(crate) fn wake(&self, key: &str) {
        self.change(key, Line::ask_again);
    }

    /// The key was released on a server that keeps no queue.
    pub(crate) fn freed(&self, key: &str) {
        self.change(key, Line::freed);
    }

    /// A connection has ended, and its subscriptions with it. Each line's next request makes its own again.
    pub(crate) fn unsubscribed(&self) {
        let ask_again = |driven: &mut Box<Driven>| driven.change(Line::ask_again).1;
        let wake_ups: Vec<_> = locked(&self.table).values_mut().map(ask_again).collect();
        wake_ups.into_iter().for_each(WakeUps::send);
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
        let (result, wake_ups) = driven.change(change);
        drop(lines);
        wake_ups.send();
        (result, sooner)
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_any.load(SeqCst)
    }

    /// `None` if the key has no line.
    pub(super) fn change<T>(&self, key: &str, change: impl Change<T>) -> Option<T> {
        let mut lines = self.has_any.load(SeqCst).then(|| locked(&self.table))?;
        let (result, wake_ups) = lines.get_mut(key)?.change(change);
        drop(lines);
        wake_ups.send();
        Some(result)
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
        driven.line.set_context(abilities, count);
        event(&mut driven.line, now);
        let step = driven.line.step(now);
        let wakers = driven.line.take_wakers();
        match &step {
            Some(step) => driven.asleep_until = Some(step.next),
            None => drop(lines.remove(key)),
        }
        self.has_any.store(!lines.is_empty(), SeqCst);
        drop(lines);
        wakers.into_iter().for_each(Waker::wake);
        step
    }
}
