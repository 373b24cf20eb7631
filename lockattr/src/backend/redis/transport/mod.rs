//! Gets a request to the server that owns its key. Knows nothing of locks.
//!
//! A `Topology` names the `Node` for a key. A node has a `Link` for each runtime that uses it: one
//! connection, and a task that sends whatever is in its `Mailbox` as one `Batch`.
//!
//! A request is sent again here only when it is certain not to have run, as after a redirect. Any
//! other failure goes to the caller, marked in doubt if the server may have carried it out.

mod batch;
#[cfg(feature = "cluster")]
mod cluster;
mod context;
mod dial;
mod failure;
mod feed;
mod health;
mod link;
mod mailbox;
mod net;
mod node;
mod plan;
#[cfg(any(feature = "cluster", feature = "sentinel"))]
mod replicas;
mod request;
#[cfg(feature = "sentinel")]
mod sentinel;
mod server;
mod session;
#[cfg(feature = "cluster")]
mod slot;
mod status;
mod topology;
mod url;

pub(crate) use context::{Listener, News};
pub(crate) use net::Net;
pub(crate) use plan::Plan;
pub(crate) use request::{Purpose, Reply, Request, Script, odd_reply, parse};
