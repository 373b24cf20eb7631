//! Running a body under a lease: what the attribute and `run` have in common.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, try_join_all};

use super::acquire::acquire;
use super::delay::Delay;
use super::frame::Frame;
use super::request::Request;
use crate::lease::{Check, Keeper, Lease};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::options::{OnLoss, Policy};
use crate::types::time::millis;

/// The right to run one body. It must outlive that body, since dropping it releases.
pub struct Entry(pub(super) Option<Locked>);

/// A nested call shares its callers' holds, so the options that concern one body are here.
pub(super) struct Locked {
    pub(super) lease: Lease,
    pub(super) frame: Arc<Frame>,
    /// Of the keys that this call took itself.
    pub(super) keeper: Option<Keeper>,
    pub(super) delay: Delay,
    /// Small, since every locked function's future holds it.
    cooldown_ms: u32,
    on_loss: OnLoss,
}

/// How a locked call ended.
pub enum Outcome<T> {
    /// The body ran under the lock from start to end, or its result is to stand.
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
        let frame = Frame::new(Frame::current(), Some(lease.clone()), Vec::new(), None);
        let (on_loss, delay) = (keeper.hold().on_loss, Delay::new(keeper.hold().lock_delay));
        Self(Some(Locked { lease, frame, keeper: Some(keeper), delay, cooldown_ms: 0, on_loss }))
    }

    pub(crate) async fn enter(mut request: Request) -> Result<(Self, Lease)> {
        let entering = Locked::enter(&mut request).await;
        let locked = entering.map_err(|error| request.refused(error))?;
        let lease = locked.lease.clone();
        Ok((Self(Some(locked)), lease))
    }

    /// Polls the body while the lease holds, then drops it, then releases.
    pub async fn run<F: Future>(
        &mut self,
        mut body: Pin<&mut Option<F>>,
        is_error: impl FnOnce(&F::Output) -> bool,
    ) -> Outcome<F::Output> {
        let Some(held) = &mut self.0 else {
            let Some(mut body) = body.as_pin_mut() else {
                return Outcome::Failed(LockError::invalid("there is no body to run"));
            };
            let frame = Frame::unlocked();
            return Outcome::Done(poll_fn(move |cx| frame.scope(|| body.as_mut().poll(cx))).await);
        };
        held.keeper.iter_mut().for_each(Keeper::run);
        let result = held.watch(body.as_mut()).await;
        held.frame.scope(|| body.set(None));
        held.body_ended(&result, is_error);
        // `max_hold` stops a body. It does not void the work of one that finished under its lease.
        let mut verdict = held.lease.check(Check::Unbroken);
        if let Some(released) = OptionFuture::from(held.keeper.take().map(release)).await {
            verdict = verdict.and(released);
        }
        held.outcome(result, verdict)
    }
}

impl Locked {
    async fn enter(request: &mut Request) -> Result<Self> {
        let parent = Frame::current();
        let shares = match &parent {
            Some(parent) => Box::pin(parent.inherit(request)).await?,
            None => Vec::new(),
        };
        let (keeper, own) =
            if request.keys.is_empty() { None } else { Some(acquire(request).await?) }.unzip();
        let frame = Frame::new(parent, own.clone(), shares, Some(request.arrived));
        let leases = frame.inherited().map(|(_, lease)| lease.clone()).chain(own);
        let mut lease = leases
            .reduce(Lease::joined)
            .ok_or_else(|| LockError::invalid("the list of keys is empty"))?;
        if frame.inherited().next().is_some() {
            Box::pin(secure(&frame, request.policy.min_hold)).await?;
            lease = lease.inherited(Arc::<Frame>::downgrade(&frame), request.policy.max_hold);
            lease = lease.covering(frame.inherited(), keeper.as_ref());
        }
        let cooldown_ms = u32::try_from(millis(request.cooldown)).unwrap_or(u32::MAX);
        let Policy { lock_delay, on_loss, .. } = request.policy;
        Ok(Self { lease, frame, keeper, delay: Delay::new(lock_delay), cooldown_ms, on_loss })
    }

    fn watch<F: Future>(
        &mut self,
        mut body: Pin<&mut Option<F>>,
    ) -> impl Future<Output = Result<F::Output>> {
        let to_go_on = if self.on_loss == OnLoss::Cancel { Check::Held } else { Check::InTime };
        // Even a body that would outlive a loss starts only under a lease.
        let mut check = Check::Held;
        // Only a body that waits needs to be woken by a loss.
        let mut alarm = None;
        let Self { lease, frame, delay, .. } = self;
        let lease = &*lease;
        poll_fn(move |cx| {
            lease.check(std::mem::replace(&mut check, to_go_on))?;
            if let Some(body) = body.as_mut().as_pin_mut()
                && let Poll::Ready(value) = frame.scope(|| delay.poll(cx, |cx| body.poll(cx)))
            {
                return Poll::Ready(Ok(value));
            }
            ready!(alarm.get_or_insert_with(|| lease.until_fails(to_go_on)).as_mut().poll(cx));
            // What ends a lease is final, so the check at the top now fails.
            alarm = None;
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }

    /// Starts the cooldown after a success, or any lock delay that is due.
    pub(super) fn body_ended<T>(&mut self, result: &Result<T>, is_error: impl FnOnce(&T) -> bool) {
        let delay = match result.as_ref().map(is_error) {
            Ok(false) => {
                self.delay.succeeded();
                return self.keep_keys(Duration::from_millis(self.cooldown_ms.into()));
            }
            Ok(true) => self.delay.failed(),
            Err(_) => self.delay.stopped(),
        };
        self.start_delay(delay);
    }

    fn start_delay(&self, delay: Duration) {
        if !delay.is_zero() {
            self.keep_keys(delay);
            self.frame.delay_siblings(delay);
        }
    }

    /// Keeps others out of this call's keys for `span` from now, the inherited ones too.
    fn keep_keys(&self, span: Duration) {
        if !span.is_zero() {
            self.frame.inherited().for_each(|(key, lease)| lease.hold().keep(Some(key), span));
            self.keeper.iter().for_each(|keeper| keeper.hold().keep(None, span));
        }
    }

    pub(super) fn outcome<T>(&self, result: Result<T>, verdict: Result<()>) -> Outcome<T> {
        match (result, verdict) {
            (Ok(value), Err(error)) if self.on_loss != OnLoss::Keep => {
                Outcome::Unprotected(value, error)
            }
            (Ok(value), _) => Outcome::Done(value),
            (Err(error), _) => Outcome::Failed(error),
        }
    }
}

/// The body was cancelled, or has panicked.
impl Drop for Locked {
    fn drop(&mut self) {
        let delay = self.delay.stopped();
        self.start_delay(delay);
    }
}

/// Fails only if it finds a loss.
pub(super) fn release(keeper: Keeper) -> impl Future<Output = Result<()>> {
    let release = if keeper.hold().releases_in_background {
        keeper.release_in_background();
        None
    } else {
        Some(keeper.release())
    };
    OptionFuture::from(release).map(|outcome| match outcome {
        Some(Err(error)) if error.kind() == ErrorKind::Lost => Err(error),
        _ => Ok(()),
    })
}

/// A nested call's `min_hold`, on the keys that it inherits.
async fn secure(frame: &Frame, min_hold: Duration) -> Result<()> {
    let keys = frame.inherited().filter(|_| !min_hold.is_zero());
    try_join_all(keys.map(|(key, lease)| lease.hold().secure(key, min_hold))).await.map(drop)
}
