//! One locked call, from its options to its release.
//!
//! `request` checks the options. `reentry` takes out the keys that the call's own callers hold, and
//! `acquire` bids for the rest: through `single` for one, `several` for all of many, or `segments` for any one. `entry`
//! then polls the body for as long as the lease holds, drops it, and releases. `blocking` and
//! `finishing` are the two other ways to run a body, and `detach` moves a hold to another process.
//! `delay` keeps the keys of a body that ends abruptly, and `deadlock` ends a wait that is part of a cycle.

mod acquire;
mod blocking;
mod core;
pub(crate) mod deadlock;
mod delay;
mod detach;
mod entry;
mod finishing;
mod frame;
mod gate;
mod handle;
mod race;
mod reentry;
#[cfg(feature = "testing")]
mod rehearsal;
mod request;
#[cfg(test)]
mod requests_test;
#[cfg(test)]
mod scripted_test;
mod segments;
mod several;
mod shutdown;
mod single;

pub(crate) use self::core::{Core, Defaults};
pub(crate) use acquire::acquire_alone;
pub(crate) use blocking::block_on;
pub(crate) use detach::{detach, resume};
pub use entry::{Entry, Outcome};
pub(crate) use frame::in_call_tree;
#[cfg(feature = "testing")]
pub(crate) use rehearsal::Rehearsal;
pub(crate) use request::{MAX_KEYS, Options, Request, check_ttl};
