//! The words that every layer shares. Nothing here does I/O or starts a task.

pub(crate) mod blocker;
pub(crate) mod error;
pub(crate) mod info;
pub(crate) mod key;
pub(crate) mod options;
pub(crate) mod receipt;
pub(crate) mod telemetry;
mod terms;
pub(crate) mod time;
pub(crate) mod token;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No code of a user runs under our mutexes, so a poisoned one holds nothing half-written.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A list that needs no allocation for one element, as most calls have one key.
pub(crate) type Few<T> = smallvec::SmallVec<[T; 1]>;

/// A text on the stack, so that to share it takes one allocation. Most keys and tokens fit.
#[derive(Default)]
pub(crate) struct Draft(smallvec::SmallVec<[u8; 256]>);

impl Draft {
    pub(crate) fn finish(&self) -> std::sync::Arc<str> {
        std::str::from_utf8(&self.0).unwrap_or_default().into()
    }
}

impl std::fmt::Write for Draft {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.extend_from_slice(text.as_bytes());
        Ok(())
    }
}
