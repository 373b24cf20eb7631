//! Running a body under a lease: what the attribute and `run` have in common.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::acquire::acquire;
use super::reentry::Frame;
use super::request::Request;
use crate::lease::{Check, Keeper, Lease};
use crate::types::error::{ErrorKind, LockError, Result};

/// The right to run one body. It must outlive that body, since dropping it releases.
pub struct Entry(Option<Locked>);

struct Locked {
    lease: Lease,
    frame: Arc<Frame>,
    /// Of the keys that this call took itself.
    keeper: Option<Keeper>,
}

/// How a locked call ended.
pub enum Outcome<T> {
    /// The body ran under the lock from start to end.
    Done(T),
    /// The body reached its end, but the lock was lost on the way.
    Unprotected(T, LockError),
    /// The body never started, or was stopped.
    Failed(LockError),
}

impl<T> Outcome<T> {
    pub(crate) fn into_value(self) -> Result<T> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Unprotected(_, error) | Self::Failed(error) => Err(error),
        }
    }
}

impl Entry {
    /// For `when = false`.
    pub(crate) fn unlocked() -> Self {
        Self(None)
    }

    pub(crate) fn holding(keeper: Keeper, lease: Lease) -> Self {
        let frame = Frame::new(Frame::current(), Some(lease.clone()), Vec::new());
        Self(Some(Locked { lease, frame, keeper: Some(keeper) }))
    }

    pub(crate) async fn enter(mut request: Request) -> Result<(Self, Lease)> {
        let entering = Locked::enter(&mut request).await;
        let locked = entering.map_err(|error| request.refused(error))?;
        let lease = locked.lease.clone();
        Ok((Self(Some(locked)), lease))
    }

    /// Polls the body while the lease holds, then drops it, then releases.
    pub async fn run<F: Future>(&mut self, mut body: Pin<&mut Option<F>>) -> Outcome<F::Output> {
        let Some(held) = &mut self.0 else {
            return match body.as_pin_mut() {
                Some(body) => Outcome::Done(body.await),
                None => Outcome::Failed(LockError::invalid("there is no body to run")),
            };
        };
        held.keeper.iter().for_each(Keeper::run);
        let result = held.watch(body.as_mut()).await;
        held.frame.scope(|| body.set(None));

        // `max_hold` stops a body. It does not void the work of one that finished under its lease.
        let is_loss = |error: &LockError| error.kind() == ErrorKind::Lost;
        let mut verdict = held.lease.check(Check::Unbroken);
        match held.keeper.take() {
            Some(keeper) if keeper.hold().policy().release_in_background => {
                keeper.release_in_background()
            }
            Some(keeper) => {
                verdict =
                    verdict.and(keeper.release().await.err().filter(is_loss).map_or(Ok(()), Err))
            }
            None => {}
        }
        match (result, verdict) {
            (Ok(value), Ok(())) => Outcome::Done(value),
            (Ok(value), Err(error)) => Outcome::Unprotected(value, error),
            (Err(error), _) => Outcome::Failed(error),
        }
    }
}

impl Locked {
    async fn enter(request: &mut Request) -> Result<Self> {
        let parent = Frame::current();
        let turns = match &parent {
            Some(parent) => Box::pin(parent.inherit(request)).await?,
            None => Vec::new(),
        };
        let (keeper, own) =
            if request.keys.is_empty() { None } else { Some(acquire(request).await?) }.unzip();
        let leases = turns.iter().map(|turn| turn.lease().clone()).chain(own.clone());
        let lease = leases
            .reduce(Lease::joined)
            .ok_or_else(|| LockError::invalid("the list of keys is empty"))?;
        Ok(Self { lease, frame: Frame::new(parent, own, turns), keeper })
    }

    fn watch<F: Future>(
        &self,
        mut body: Pin<&mut Option<F>>,
    ) -> impl Future<Output = Result<F::Output>> {
        // Even `on_lost = "finish"` starts only under a lease.
        let mut check = Check::Held;
        // Only a body that waits needs to be woken by a loss.
        let mut alarm = None;
        poll_fn(move |cx| {
            self.lease.check(std::mem::replace(&mut check, Check::MayGoOn))?;
            if let Some(body) = body.as_mut().as_pin_mut()
                && let Poll::Ready(value) = self.frame.scope(|| body.poll(cx))
            {
                return Poll::Ready(Ok(value));
            }
            ready!(
                alarm
                    .get_or_insert_with(|| self.lease.until_fails(Check::MayGoOn))
                    .as_mut()
                    .poll(cx)
            );
            // What ends a lease is final, so the check at the top now fails.
            alarm = None;
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }
}
