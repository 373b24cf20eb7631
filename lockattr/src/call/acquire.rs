//! Takes a call's keys within its `wait`, and starts the lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::request::Request;
use super::{reentry, segments};
use crate::backend::Bid;
use crate::env;
use crate::lease::{Keeper, Lease};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::time::timeout_at;

/// How long a call that found a later key busy stays to see the earlier ones released.
const CLEAN_UP: Duration = Duration::from_millis(50);

/// For a guard, which shares nothing with the call tree.
pub(crate) async fn acquire_alone(request: Request) -> Result<(Keeper, Lease)> {
    let taking = async {
        reentry::refuse_held(&request)?;
        acquire(&request).await
    };
    taking.await.map_err(|error| request.refused(error))
}

/// All of a call's keys, before its lease has started.
struct Taken {
    keeper: Keeper,
    lease: Lease,
    has_waited: bool,
}

pub(super) async fn acquire(request: &Request) -> Result<(Keeper, Lease)> {
    loop {
        let Taken { keeper, lease, has_waited } = if request.segments.is_empty() {
            all(request).await?
        } else {
            Box::pin(any(request)).await?
        };
        let granted = Instant::now();
        let error = match timeout_at(request.wait.deadline(), keeper.start()).await {
            Some(Ok(now)) => {
                let (site, view, waited) =
                    (request.policy.site, lease.clone(), now - request.began);
                env::report(move || site.acquired(view.key(), waited));
                return Ok((keeper, lease));
            }
            Some(Err(error)) if error.kind() == ErrorKind::Config => return Err(error),
            Some(Err(error)) => LockError::unavailable(format!(
                "the lease did not last until the call could start: {}",
                error.cause()
            )),
            None if has_waited && granted.elapsed() < granted - request.began => {
                LockError::delayed(request.began.elapsed())
            }
            None => LockError::unavailable("Redis did not answer"),
        };
        if request.wait.is_over() {
            return Err(error.for_key(lease.key()));
        }
        timeout_at(request.wait.deadline(), keeper.release()).await;
    }
}

/// The keys are sorted, so two callers never wait for each other's.
async fn all(request: &Request) -> Result<Taken> {
    let keeper = Keeper::new(&request.core.watchdog, request.policy, request.keys.len());
    let (terms, mut token) = (keeper.hold().terms(), request.token());
    let (mut lease, mut delayed_by) = (None, None);
    for key in &request.keys {
        let is_one_of_several = request.keys.len() > 1;
        let bid = Bid {
            is_one_of_several,
            delayed_by: delayed_by.clone(),
            ..request.bid(key, token, terms)
        };
        let grant = match Arc::clone(request.core.backend()).acquire(bid).await {
            Ok(grant) => grant,
            Err(error) => {
                if error.kind() == ErrorKind::Busy && lease.is_some() {
                    timeout_at(Some(Instant::now() + CLEAN_UP), keeper.release()).await;
                }
                return Err(error.for_key(request.short(key)));
            }
        };
        token = grant.token.clone();
        if grant.has_waited {
            delayed_by = Some(key.clone());
        }
        lease.get_or_insert_with(|| {
            Lease::new(keeper.hold(), key.clone(), token.text.clone(), None)
        });
        keeper.add(key.clone(), grant);
    }
    let lease = lease.ok_or_else(|| LockError::invalid("the list of keys is empty"))?;
    Ok(Taken { keeper, lease, has_waited: delayed_by.is_some() })
}

async fn any(request: &Request) -> Result<Taken> {
    let keeper = Keeper::new(&request.core.watchdog, request.policy, 1);
    let (index, grant) = segments::take_one(request, keeper.hold().terms()).await?;
    let (key, segment) = (request.keys[index].clone(), request.segments.get(index).copied());
    let lease = Lease::new(keeper.hold(), key.clone(), grant.token.text.clone(), segment);
    let has_waited = grant.has_waited;
    keeper.add(key, grant);
    Ok(Taken { keeper, lease, has_waited })
}
