// The simulator builds this source too, and has none of what its tests need. This comes first, to cover the example below.
#![cfg(not(all(lockattr_simulated, any(test, doctest))))]

//! Distributed locks on Redis or PostgreSQL through one attribute.
//!
//! ```
//! use lockattr::distributed_lock;
//!
//! #[distributed_lock(key = "stock:<sku>", ttl = "10s", wait = "3s")]
//! async fn deduct(sku: &str) -> anyhow::Result<u32> {
//!     // Runs only while this call holds `stock:<sku>`.
//!     Ok(41)
//! }
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! # let _ = lockattr::init(lockattr::Client::in_memory());
//! assert_eq!(deduct("tea").await?, 41);
//! # Ok(()) }
//! ```
//!
//! The store is the one that `LOCKATTR_URL` names, such as `redis://127.0.0.1:6379`, or the one given to [`init`].
//!
//! Start with [the guide](manual::guide), and read [the guarantees](manual::guarantees) before you trust it with money.
//!
//! [`macro@distributed_lock`] lists the options, [`Client`] the URLs, and [`ErrorKind`] the ways a
//! call fails. [`Client::lock`] does the same without the attribute, and [`Client::leader`] and
//! [`Client::shards`] keep a role.
//!
//! Async calls need a tokio runtime with its I/O and time drivers on, as `#[tokio::main]` gives. The
//! features `cluster`, `sentinel`, `tls`, `tls-aws-lc-rs`, `postgres`, `testing`, `metrics` (for that crate's 0.25) and
//! `metrics-0-24` are off by default.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::expect_used, clippy::panic, clippy::unwrap_used))]

mod api;
mod backend;
mod call;
mod env;
mod lease;
mod roles;
mod types;

#[doc(hidden)]
#[path = "expansion.rs"]
pub mod __private;

#[cfg(feature = "testing")]
pub use api::testing;
#[doc(hidden)]
pub use api::tool as __tool;
pub use api::{Client, ClientBuilder, Guard, Lock, default_client, init};
pub use backend::Protocol;
pub use lease::{Lease, Retained};
#[doc = include_str!("api/attribute.md")]
pub use lockattr_macros::distributed_lock;
pub use roles::{Campaign, Duty, Role, Watch};
pub use types::error::{ErrorKind, LockError};
pub use types::info::{Holder, LockInfo, Waiter};

/// Two pages of the manual.
///
/// # The other pages
///
/// They are in the folder `docs` of lockattr's repository, and the example programs are in `examples`.
#[cfg(all(doc, not(doctest)))]
pub mod manual {
    #[doc = concat!(include_str!("../docs/links.md"), "\n", include_str!("../docs/guarantees.md"))]
    pub mod guarantees {}
    #[doc = concat!(include_str!("../docs/links.md"), "\n", include_str!("../docs/guide.md"))]
    pub mod guide {}
}

/// Locks in PostgreSQL, for a `postgres://` URL.
#[cfg(feature = "postgres")]
pub mod postgres {
    pub use crate::backend::postgres::SCHEMA;
}
