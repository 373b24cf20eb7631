//! Takes a call's keys within its `wait`, and starts the lease.

use tokio::time::Instant;

use super::deadlock::watched;
use super::request::Request;
use super::single::{Taken, first};
use super::{reentry, segments, several};
use crate::lease::{Keeper, Lease};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::time::timeout_at;

/// For a guard, which shares nothing with the call tree.
pub(crate) async fn acquire_alone(mut request: Request) -> Result<(Keeper, Lease)> {
    let taking = async {
        reentry::refuse_held(&request)?;
        acquire(&mut request).await
    };
    taking.await.map_err(|error| request.refused(error))
}

pub(super) async fn acquire(request: &mut Request) -> Result<(Keeper, Lease)> {
    loop {
        let Taken { keeper, lease, has_waited, arrived } = match &request.keys[..] {
            _ if !request.segments.is_empty() => Box::pin(any(request)).await?,
            [key] => first(request, key).await?,
            _ => Box::pin(several::take_all(request)).await?,
        };
        request.arrived = arrived;
        let granted = Instant::now();
        let error = match timeout_at(request.wait.deadline(), keeper.start()).await {
            Some(Ok(now)) => {
                request.acquired(&lease, now);
                return Ok((keeper, lease));
            }
            Some(Err(error)) if error.kind() == ErrorKind::Config => return Err(error),
            Some(Err(error)) => error.reworded(
                ErrorKind::Unavailable,
                format!("the lease did not last until the call could start: {}", error.cause()),
            ),
            None if has_waited && granted.elapsed() < granted - request.began => {
                LockError::delayed(request.began.elapsed())
            }
            None => LockError::unavailable("the server did not answer"),
        };
        if request.wait.is_over() {
            return Err(error.for_key(lease.key()));
        }
        timeout_at(request.wait.deadline(), keeper.release()).await;
    }
}

async fn any(request: &Request) -> Result<Taken> {
    let keeper = request.keeper(1);
    let (index, grant) = watched(
        request,
        &request.keys,
        None,
        Box::pin(segments::take_one(request, keeper.hold().terms())),
    )
    .await?;
    let segment = request.segments.get(index).copied();
    Ok(Taken::new(request, keeper, &request.keys[index], segment, grant))
}
