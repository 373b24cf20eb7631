//! Keys, with and without a client's prefix.

use std::sync::Arc;

use super::error::{LockError, Result};

const MAX_KEY_BYTES: usize = 4096;

/// A key with the client's prefix.
pub(crate) type Key = Arc<str>;

#[derive(Clone, Default)]
pub(crate) struct Prefix(Arc<str>);

impl Prefix {
    pub(crate) fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Checks a user's key, and puts the prefix before it.
    pub(crate) fn full(&self, key: &str) -> Result<Key> {
        let cause = match key.len() {
            0 => "the key is empty".into(),
            1..=MAX_KEY_BYTES if self.0.is_empty() => return Ok(key.into()),
            1..=MAX_KEY_BYTES => return Ok([&self.0, key].concat().into()),
            bytes => format!("the key has {bytes} bytes, and the limit is {MAX_KEY_BYTES}"),
        };
        Err(LockError::invalid(cause).for_key(key))
    }

    /// The key as its user wrote it.
    pub(crate) fn short<'a>(&self, key: &'a str) -> &'a str {
        key.get(self.0.len()..).unwrap_or(key)
    }
}
