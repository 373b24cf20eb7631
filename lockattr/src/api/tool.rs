//! What `lockctl` and the tests need beyond the API. Not part of it: they pin this one's exact version.

use std::time::Duration;

use super::{Client, ClientBuilder, Lock};
use crate::call::deadlock;
pub use crate::call::deadlock::Blocked;
use crate::lease::Lease;
pub use crate::types::blocker::Blocker;
use crate::types::error::LockError;
use crate::types::info::LockInfo;

/// As [`Client::list`], for the wanted keys among those that start with `start`.
pub async fn list(
    client: &Client,
    start: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<LockInfo>, LockError> {
    client.list_some(start, is_wanted).await
}

/// The calls, in any process, that hold a lock and have waited a while for another.
pub async fn blocked_calls(client: &Client) -> Result<Vec<Blocked>, LockError> {
    deadlock::blocked_calls(client.ready_core()?).await
}

/// Each server's name, and its settings as lines of `name:value`.
pub async fn describe(client: &Client) -> Result<Vec<(String, String)>, LockError> {
    client.ready_core()?.backend().queries().describe().await
}

/// The transactions that are in the way in PostgreSQL, oldest first. Other stores have none.
pub async fn blockers(client: &Client) -> Result<Vec<Blocker>, LockError> {
    client.ready_core()?.backend().queries().blockers().await
}

/// Checks `cooldown` and makes `wait` default to zero, as the attribute does. The caller starts the
/// cooldown, with [`Guard::release_after`](super::Guard::release_after).
pub fn with_cooldown(lock: Lock, cooldown: Duration) -> Lock {
    lock.cooldown(cooldown)
}

/// For how long no rival can enter, if no renewal is confirmed.
pub fn time_left(lease: &Lease) -> Option<Duration> {
    lease.hold().time_left()
}

/// Whether its locks exclude no other process.
pub fn is_in_memory(client: &Client) -> bool {
    client.is_in_memory()
}

/// What its keys start with, by the URL, the builder or default.
pub fn prefix(client: &Client) -> &str {
    client.core().map_or("", |core| core.prefix().as_str())
}

/// Replaces connections at this age, for a test that cannot wait for the usual one.
pub fn with_connection_age(mut builder: ClientBuilder, age: Duration) -> ClientBuilder {
    builder.settings.connection_age = age;
    builder
}

/// For a command that only looks, and so must not create or upgrade PostgreSQL's schema.
pub fn without_installing(mut builder: ClientBuilder) -> ClientBuilder {
    builder.settings.installs_schema = false;
    builder
}
