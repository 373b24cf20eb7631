//! What a backend enforces of a lease.

use std::time::Duration;

/// The most holders that a caller tolerates, itself included. It is all that tells a mutex, a
/// semaphore and a reader apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Limit(pub(crate) u32);

impl Limit {
    pub(crate) const EXCLUSIVE: Self = Self(1);
    pub(crate) const READ: Self = Self(u32::MAX);
}

/// The options that a backend enforces.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Terms {
    pub(crate) ttl: Duration,
    pub(crate) limit: Limit,
    /// The holder means to keep the lease alive.
    pub(crate) renewed: bool,
}
