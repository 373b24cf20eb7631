//! Running a body under a lease: what the attribute and `run` have in common.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use crate::api::lease::Lease;
use crate::call::acquire::acquire;
use crate::call::reentry::{Frame, Visit};
use crate::call::request::Request;
use crate::lease::hold::{Hold, Phase};
use crate::lease::release::Tenure;
use crate::types::error::{ErrorKind, LockError, Result};

/// The right to run one body. It must outlive that body, since dropping it releases.
pub struct Entry(Option<Held>);

struct Held {
    lease: Lease,
    frame: Arc<Frame>,
    /// The keys that this call took itself.
    tenure: Option<Tenure>,
    /// Its turn at the keys that its callers hold.
    _visit: Option<Box<Visit>>,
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

    pub(crate) fn holding(tenure: Tenure, lease: Lease) -> Self {
        let frame = Frame::inside_current();
        frame.own(&tenure.0);
        Self(Some(Held { lease, frame, tenure: Some(tenure), _visit: None }))
    }

    pub(crate) async fn enter(request: &mut Request) -> Result<(Self, Lease)> {
        let frame = Frame::inside_current();
        let (visit, shared) = match frame.inherit(request)? {
            Some((visit, shared)) => (Some(Box::new(visit)), Some(Box::new(shared))),
            None => (None, None),
        };
        if let Some(visit) = &visit {
            Box::pin(visit.wait_for_turn(request)).await?;
        }
        let (tenure, lease) = match shared {
            Some(shared) if request.keys.is_empty() => (None, *shared),
            shared => {
                let (tenure, mut lease) = acquire(request).await?;
                frame.own(&tenure.0);
                if let Some(shared) = shared {
                    lease.others = shared.others.iter().chain([&shared.hold]).cloned().collect();
                    if shared.key < lease.key {
                        (lease.key, lease.token) = (shared.key, shared.token);
                    }
                }
                (Some(tenure), lease)
            }
        };
        Ok((Self(Some(Held { lease: lease.clone(), frame, tenure, _visit: visit })), lease))
    }

    /// Polls the body while the lease holds, then drops it, then releases.
    pub async fn run<F: Future>(&mut self, mut body: Pin<&mut Option<F>>) -> Outcome<F::Output> {
        let Some(held) = &mut self.0 else {
            return match body.as_pin_mut() {
                Some(body) => Outcome::Done(body.await),
                None => Outcome::Failed(LockError::invalid("there is no body to run")),
            };
        };
        if let Some(tenure) = &held.tenure {
            let mut state = tenure.0.state();
            state.phase = state.phase.max(Phase::Running);
        }
        let result = held.watch(body.as_mut()).await;
        held.frame.scope(|| body.set(None));

        // `max_hold` stops a body. It does not void the work of one that finished under its lease.
        let is_loss = |error: &LockError| error.kind() == ErrorKind::Lost;
        let mut verdict = held.lease.check(Hold::check_unbroken);
        match held.tenure.take() {
            Some(tenure) if tenure.0.policy.release_in_background => tenure.release_in_background(),
            Some(tenure) => {
                verdict =
                    verdict.and(tenure.release().await.err().filter(is_loss).map_or(Ok(()), Err))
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

impl Held {
    fn watch<F: Future>(
        &self,
        mut body: Pin<&mut Option<F>>,
    ) -> impl Future<Output = Result<F::Output>> {
        // Even `on_lost = "finish"` starts only under a lease.
        let mut check: fn(&Hold) -> Result<()> = Hold::check;
        // Only a body that waits needs to be woken by a loss.
        let mut alarm = None;
        poll_fn(move |cx| {
            self.lease.check(std::mem::replace(&mut check, Hold::check_body))?;
            if let Some(body) = body.as_mut().as_pin_mut()
                && let Poll::Ready(value) = self.frame.scope(|| body.poll(cx))
            {
                return Poll::Ready(Ok(value));
            }
            ready!(
                alarm
                    .get_or_insert_with(|| self.lease.until_fails(Hold::check_body))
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
