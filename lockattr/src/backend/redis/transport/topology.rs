//! Which server owns a key.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::node::Node;
use crate::types::error::{LockError, Result};

pub(super) trait Topology: Send + Sync {
    /// `None` until `discover` has succeeded.
    fn route(&self, key: &str) -> Option<Arc<Node>>;

    fn primaries(&self) -> Vec<Arc<Node>>;

    fn discover(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// A request failed, so the routes may be stale.
    fn suspect(&self) {}

    /// The node that a redirect names. `for_good` makes it the owner of the key's slot.
    fn follow(&self, from: &Node, _key: &str, _to: &str, _for_good: bool) -> Result<Arc<Node>> {
        let cause = "the server is part of a cluster: use a redis+cluster:// URL";
        Err(LockError::config(cause).privately(from.address()))
    }

    /// For each primary, a name that starts with `base` and lives there whatever is appended to it.
    fn one_on_each(&self, base: &str) -> Vec<String> {
        vec![base.into()]
    }

    /// A name that starts with `base`, and lives with `key` whatever is appended to it.
    fn beside(&self, _key: &str, base: &Arc<str>) -> Arc<str> {
        base.clone()
    }
}

impl Topology for Arc<Node> {
    fn route(&self, _key: &str) -> Option<Arc<Node>> {
        Some(self.clone())
    }

    fn primaries(&self) -> Vec<Arc<Node>> {
        vec![self.clone()]
    }
}
