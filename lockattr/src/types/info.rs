//! What can be seen of a lock from outside.

use std::fmt;
use std::time::Duration;

use super::options::{Limit, Terms};
use super::token::{self, Token};

/// A snapshot of one lock, from [`Client::inspect`](crate::Client::inspect).
#[derive(Clone, Debug)]
pub struct LockInfo {
    pub(crate) key: String,
    pub(crate) holders: Vec<Holder>,
    pub(crate) waiters: usize,
}

impl LockInfo {
    /// The key, without the client's prefix.
    #[must_use]
    pub fn key(&self) -> &str {
        &self.key
    }

    /// One for an ordinary lock, and possibly several for readers and permits.
    #[must_use]
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// Until the last lease ends, if none is renewed. `None` for a key without an expiry.
    #[must_use]
    pub fn time_left(&self) -> Option<Duration> {
        self.holders.iter().filter_map(Holder::time_left).max()
    }

    /// The length of the queue, with the callers that this client keeps behind it. A quorum and Redisson's format keep none.
    #[must_use]
    pub fn waiters(&self) -> usize {
        self.waiters
    }
}

/// One holder of a lock. Its `Display` says who it is.
#[derive(Clone, Debug)]
pub struct Holder {
    pub(crate) token: Option<String>,
    pub(crate) time_left: Option<Duration>,
    pub(crate) limit: Limit,
}

impl Holder {
    /// The owner token. `None` where the key holds something else, which may be data and is
    /// never shown.
    #[must_use]
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The holder's host name, where it uses lockattr.
    #[must_use]
    pub fn host(&self) -> Option<&str> {
        self.origin().map(|origin| origin.host)
    }

    /// The holder's process id, where it uses lockattr.
    #[must_use]
    pub fn process(&self) -> Option<u32> {
        self.origin().map(|origin| origin.process)
    }

    /// The path of the annotated function, where the attribute took the lock.
    #[must_use]
    pub fn function(&self) -> Option<&str> {
        self.origin().map(|origin| origin.function).filter(|function| !function.is_empty())
    }

    /// Until this lease ends, if it is not renewed. `None` for a key without an expiry.
    #[must_use]
    pub fn time_left(&self) -> Option<Duration> {
        self.time_left
    }

    /// The most holders that this one allows: 1 for an ordinary lock, `None` for a reader.
    #[must_use]
    pub fn permits(&self) -> Option<u32> {
        (self.limit != Limit::READ).then_some(self.limit.0)
    }

    /// One that has just been granted its key.
    pub(crate) fn of(token: &Token, terms: Terms) -> Self {
        Self { token: Some(token.text.to_string()), time_left: Some(terms.ttl), limit: terms.limit }
    }

    /// It has no owner and no expiry, so it will never come free.
    pub(crate) fn is_data(&self) -> bool {
        self.token.is_none() && self.time_left.is_none()
    }

    fn origin(&self) -> Option<token::Origin<'_>> {
        token::origin(self.token()?)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(function) = self.function() {
            write!(f, "{} in ", function.escape_debug())?;
        }
        match (self.origin(), self.token(), self.time_left) {
            (Some(origin), ..) => {
                write!(f, "process {} on {}", origin.process, origin.host.escape_debug())
            }
            (None, _, None) => {
                f.write_str("a value with no expiry, which looks like data and not a lock")
            }
            (None, Some(owner), _) => write!(f, "Redisson owner {}", owner.escape_debug()),
            (None, None, _) => f.write_str("another library's lock, or data"),
        }
    }
}
