//! Takes a call's only key, or the first of several.

use std::slice;

use super::deadlock::watched;
use super::request::Request;
use crate::lease::{Keeper, Lease};
use crate::types::error::Result;
use crate::types::key::Key;

/// All of a call's keys, before its lease has started.
pub(super) struct Taken {
    pub(super) keeper: Keeper,
    pub(super) lease: Lease,
    pub(super) has_waited: bool,
}

pub(super) async fn first(request: &Request, key: &Key) -> Result<Taken> {
    let keeper = request.keeper(request.keys.len());
    let bid = request.bid(key, request.token(), keeper.hold().terms());
    let grant =
        watched(request, slice::from_ref(key), None, request.core.backend().clone().acquire(bid))
            .await;
    let grant = grant.map_err(|error| error.for_key(request.short(key)))?;
    let lease = Lease::new(keeper.hold(), key.clone(), grant.claim.token().text.clone(), None);
    let has_waited = grant.has_waited;
    keeper.add(key.clone(), grant);
    Ok(Taken { keeper, lease, has_waited })
}
