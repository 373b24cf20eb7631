//! Distributed locks on Redis through one attribute.
//!
//! ```
//! use lockattr::{Client, distributed_lock};
//!
//! #[distributed_lock(key = "stock:<sku>", ttl = "10s", wait = "3s")]
//! async fn deduct(sku: &str) -> anyhow::Result<u32> {
//!     // Runs only while this call holds `stock:<sku>`.
//!     Ok(41)
//! }
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! lockattr::init(Client::open("memory://")?)?; // or "redis://127.0.0.1:6379"
//! assert_eq!(deduct("tea").await?, 41);
//! # Ok(()) }
//! ```
//!
//! [`macro@distributed_lock`] lists the options, [`Client`] the URLs, and [`ErrorKind`] the ways a
//! call fails. [`Client::lock`] does the same without the attribute.
//!
//! Calls need a tokio runtime with its I/O and time drivers on, as `#[tokio::main]` gives. The
//! features `cluster`, `sentinel`, `tls` and `metrics` are off by default.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs)]
#![cfg_attr(not(test), warn(clippy::expect_used, clippy::panic, clippy::unwrap_used))]

mod acquire;
mod backend;
mod builder;
mod client;
mod entry;
mod error;
mod guard;
mod hold;
mod info;
mod lease;
mod lines;
mod lock;
mod net;
mod reentry;
mod release;
mod request;
mod retry;
mod telemetry;
mod token;
mod util;
mod watchdog;

#[doc(hidden)]
#[path = "expansion.rs"]
pub mod __private;

pub use builder::{ClientBuilder, Protocol};
pub use client::{Client, init};
pub use error::{ErrorKind, LockError};
pub use guard::Guard;
pub use info::{Holder, LockInfo};
pub use lease::Lease;
pub use lock::Lock;
#[doc = include_str!("attribute.md")]
pub use lockattr_macros::distributed_lock;
