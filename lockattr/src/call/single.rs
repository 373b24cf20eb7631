//! Takes a call's only key, or the first of several.

use std::slice;

use tokio::time::Instant;

use super::deadlock::watched;
use super::request::Request;
use crate::backend::Grant;
use crate::env;
use crate::lease::{Keeper, Lease};
use crate::types::error::Result;
use crate::types::key::Key;

/// All of a call's keys, before its lease has started.
pub(super) struct Taken {
    pub(super) keeper: Keeper,
    pub(super) lease: Lease,
    pub(super) has_waited: bool,
    /// The arrival that the call bears at its further keys.
    pub(super) arrived: Instant,
}

impl Taken {
    pub(super) fn new(
        request: &Request,
        keeper: Keeper,
        key: &Key,
        segment: Option<u32>,
        grant: Grant,
    ) -> Self {
        let lease =
            Lease::new(keeper.hold(), key.clone(), grant.claim.token().text.clone(), segment);
        let mut taken = Self { keeper, lease, has_waited: false, arrived: request.arrived };
        taken.add(key, grant);
        taken
    }

    /// A call that has skipped others takes over the arrival of the oldest. It would otherwise wait behind
    /// callers of that age at its next key, and keep this one idle.
    pub(super) fn add(&mut self, key: &Key, grant: Grant) {
        env::reached!("a call takes over the arrival of a skipped one" if grant.skipped.is_some());
        self.arrived = grant.skipped.map_or(self.arrived, |skipped| skipped.min(self.arrived));
        self.has_waited |= grant.has_waited;
        self.keeper.add(key.clone(), grant);
    }
}

pub(super) async fn first(request: &Request, key: &Key) -> Result<Taken> {
    let keeper = request.keeper(request.keys.len());
    let bid = request.bid(key, request.token(), keeper.hold().terms());
    let grant =
        watched(request, slice::from_ref(key), None, request.core.backend().clone().acquire(bid))
            .await;
    let grant = grant.map_err(|error| error.for_key(request.short(key)))?;
    Ok(Taken::new(request, keeper, key, None, grant))
}
