//! One client's lines, by key. Wake-ups from the server arrive here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::line::Line;
use crate::types::key::Key;
use crate::types::locked;

/// A line, and the bell of its driver, which alone removes it.
type Driven = (Box<Line>, Arc<Notify>);

#[derive(Default)]
pub(crate) struct Lines {
    table: Mutex<BTreeMap<Key, Driven>>,
    /// Spares uncontended calls the mutex.
    has_any: AtomicBool,
}

impl Lines {
    /// The server has granted the key to the place with this serial, for `span` after `from`.
    pub(crate) fn hand_off(&self, key: &str, serial: u64, from: Instant, span: Duration) {
        let until = super::trusted_until(from, span);
        self.change(key, |line| line.handed(serial, until, Instant::now()));
    }

    /// The key was released on a server that keeps no queue.
    pub(crate) fn freed(&self, key: &str) {
        self.change(key, |line| line.freed(Instant::now()));
    }

    /// A connection has ended, and its subscriptions with it. Each line's next request makes its own again.
    pub(crate) fn unsubscribed(&self) {
        let now = Instant::now();
        for (line, bell) in locked(&self.table).values_mut() {
            line.poll(now);
            bell.notify_one();
        }
    }

    /// Also gives the bell of a line that is new, and needs a driver.
    pub(super) fn open<T>(
        &self,
        key: &Key,
        new: impl FnOnce() -> Line,
        change: impl FnOnce(&mut Line) -> T,
    ) -> (T, Option<Arc<Notify>>) {
        let mut lines = locked(&self.table);
        let is_new = !lines.contains_key(key);
        self.has_any.store(true, SeqCst);
        let (line, bell) =
            lines.entry(key.clone()).or_insert_with(|| (Box::new(new()), Arc::default()));
        let result = change(line);
        if line.take_stir() {
            bell.notify_one();
        }
        (result, is_new.then(|| bell.clone()))
    }

    pub(super) fn change<T>(&self, key: &str, change: impl FnOnce(&mut Line) -> T) -> Option<T> {
        let mut lines = locked(&self.table);
        let (line, bell) = lines.get_mut(key)?;
        let result = change(line);
        if line.take_stir() {
            bell.notify_one();
        }
        Some(result)
    }

    pub(super) fn peek<T>(&self, key: &str, read: impl FnOnce(&Line) -> T) -> Option<T> {
        let lines = self.has_any.load(SeqCst).then(|| locked(&self.table))?;
        lines.get(key).map(|(line, _)| read(line))
    }

    pub(super) fn any(&self, test: impl Fn(&Line) -> bool) -> bool {
        locked(&self.table).values().any(|(line, _)| test(line))
    }

    /// The driver's turn, with the number of lines. A line for which it gives `None` is removed.
    pub(super) fn drive<T>(
        &self,
        key: &str,
        turn: impl FnOnce(&mut Line, usize) -> Option<T>,
    ) -> Option<T> {
        let mut lines = locked(&self.table);
        let count = lines.len();
        let result = turn(&mut lines.get_mut(key)?.0, count);
        if result.is_none() {
            lines.remove(key);
            self.has_any.store(!lines.is_empty(), SeqCst);
        }
        result
    }
}
