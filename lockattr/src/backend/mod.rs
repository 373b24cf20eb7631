//! The interface between the locking logic and a store of locks.
//!
//! Every request is about one key and is safe to send twice. None waits for a rival or retries
//! after a failure in transit: the callers own the deadlines. Wake-ups go to the client's `Lines`.

pub(crate) mod lines;
mod memory;
pub(crate) mod redis;
pub(crate) mod retry;

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::types::error::Result;
use crate::types::info::{Holder, LockInfo};
use crate::types::token::Token;

pub(crate) use memory::Memory;
pub(crate) use redis::native::Native;
pub(crate) use redis::quorum::Quorum;
pub(crate) use redis::redisson::Redisson;

pub(crate) type Pending<'a, T> = BoxFuture<'a, Result<T>>;

/// A key with the client's prefix.
pub(crate) type Key = Arc<str>;

/// The most holders that a claimant tolerates, itself included. It is all that tells a mutex, a
/// semaphore and a reader apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Limit(pub(crate) u32);

impl Limit {
    pub(crate) const EXCLUSIVE: Self = Self(1);
    pub(crate) const READ: Self = Self(u32::MAX);
}

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) ttl: Duration,
    pub(crate) limit: Limit,
    /// The owner keeps the lease alive, so in memory it needs no expiry.
    pub(crate) renewed: bool,
}

/// One owner's claim on one key.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub(crate) key: Key,
    pub(crate) token: Token,
    /// Granted by `seize`, so the key most likely still holds the bare token.
    pub(crate) seized: bool,
    pub(crate) owner: Weak<dyn Owner>,
}

/// How a backend without renewals tells an owner of a forced release.
pub(crate) trait Owner: Send + Sync {
    fn revoked(&self, key: &Key);
}

#[derive(Clone)]
pub(crate) enum Answer {
    /// For the whole `ttl`, counted from the request.
    Granted,
    /// In the queue, behind this holder.
    Queued(Holder),
    Refused(Holder),
}

/// This client's standing on one key.
pub(crate) struct Standing {
    pub(crate) queued: usize,
    /// The serials of its tokens that hold the key.
    pub(crate) holding: Vec<u64>,
    pub(crate) holder: Holder,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Answers at once, on the caller's clock. Needs neither watchdog nor polling.
    Memory,
    Native,
    /// Undoes a failed attempt by releasing it, so each attempt needs a token of its own.
    Quorum,
    Redisson,
}

impl Kind {
    pub(crate) fn has_queue(self) -> bool {
        matches!(self, Self::Memory | Self::Native)
    }
}

pub(crate) trait Backend: Send + Sync {
    fn kind(&self) -> Kind;

    /// Fails with `Config` for a limit that this backend cannot enforce.
    fn supports(&self, _limit: Limit) -> Result<()> {
        Ok(())
    }

    /// A cheaper `acquire` for an exclusive lock on a free key, if the backend has one.
    fn seize<'a>(&'a self, _ticket: &'a Ticket, _ttl: Duration) -> Option<Pending<'a, bool>> {
        None
    }

    /// Grants the key, or restarts the lease of a token that holds it. With `wait`, joins or
    /// keeps a place in the queue, and listens for wake-ups.
    fn acquire<'a>(&'a self, ticket: &'a Ticket, terms: Terms, wait: bool) -> Pending<'a, Answer>;

    /// Keeps this client's places in the queue alive, if the backend expires them.
    fn check_in<'a>(&'a self, _key: &'a Key) -> Option<Pending<'a, Standing>> {
        None
    }

    /// Raises the time left to `terms.ttl`. False if the token does not hold the key.
    fn renew<'a>(&'a self, ticket: &'a Ticket, terms: Terms) -> Pending<'a, bool>;

    /// Gives up the key or the place in its queue. With a `delay`, the key stays for exactly that
    /// long instead. False if the token did not hold the key.
    fn release<'a>(&'a self, ticket: &'a Ticket, delay: Duration) -> Pending<'a, bool>;

    /// A number above every one drawn before for any of these keys.
    fn draw_fence<'a>(&'a self, keys: &'a [Key]) -> Pending<'a, i64>;

    fn inspect<'a>(&'a self, key: &'a Key) -> Pending<'a, Option<LockInfo>>;

    /// Removes the holders and serves the queue. Fails for a key that is not a lock.
    fn force_release<'a>(&'a self, key: &'a Key) -> Pending<'a, bool>;

    /// The keys under `prefix` that hold a lock in this backend's format, perhaps with repeats.
    fn keys<'a>(&'a self, prefix: &'a str) -> Pending<'a, Vec<Key>>;

    fn ping(&self) -> Pending<'_, ()>;
}
