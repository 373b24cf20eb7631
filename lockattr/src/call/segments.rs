//! Takes whichever one of several segments is free.
//!
//! A call tries a few, from a start that rotates. If it will wait, it then queues for one. All the
//! calls that wait for the same segments also share a `Race`, which has one bid on each segment, and
//! whose grants go to them in turn. So the cost is that of the calls plus the segments, and no
//! segment stands idle while a call waits behind another.
//!
//! A call that will not wait looks at the rest of the segments all at once, and tries the free ones.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::race::Race;
use super::request::Request;
use crate::backend::{Bid, Grant, Pending};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::options::{Terms, Wait};
use crate::types::time::timeout_at;
use crate::types::token;

/// How many segments are tried one after another. Beyond that, a survey of all takes fewer round trips.
const FEW: usize = 4;

/// A segment's index, and its grant.
type Taken = (usize, Grant);

struct Search<'a> {
    request: &'a Request,
    terms: Terms,
    deadline: Option<Instant>,
    /// An outage is not to be reported as contention, so it displaces `Busy`.
    failure: Option<LockError>,
}

pub(super) async fn take_one(request: &Request, terms: Terms) -> Result<Taken> {
    let (races, count) = (&request.core.races, request.keys.len());
    let first = races.next_start(count);
    let order = (first..count).chain(0..first);
    let name =
        (request.keys[0].clone(), request.segments.clone(), request.policy.site.function, terms);
    let one_attempt = || Some(Instant::now() + request.core.backend().io_timeout()?);
    let deadline =
        if request.wait == Wait::Never { one_attempt() } else { request.wait.deadline() };
    let mut search = Search { request, terms, deadline, failure: None };

    if (request.wait == Wait::Never || !races.has_waiters(&name))
        && let Some(taken) = search.try_each(order.clone().take(FEW)).await?
    {
        return Ok(taken);
    }
    if !request.wait.is_over() {
        return search.wait(&races.join(name, order.rev()), first).await;
    }
    if request.wait == Wait::Never && count > FEW {
        let race = races.join(name, 0..count);
        let free = timeout_at(deadline, race.survey(request.core.backend(), &request.keys)).await;
        let free =
            free.unwrap_or_else(|| Err(silence())).map_err(|error| search.name(error, first))?;
        let (before, after) = free.split_at(free.partition_point(|index| *index < first));
        if let Some(taken) = search.try_each(after.iter().chain(before).copied()).await? {
            return Ok(taken);
        }
    }
    Err(search.failure.take().unwrap_or_else(|| search.name(silence(), first)))
}

fn silence() -> LockError {
    LockError::unavailable("the server did not answer")
}

impl Search<'_> {
    fn bid(
        &self,
        index: usize,
        wait: Wait,
        deadline: Option<Instant>,
    ) -> BoxFuture<'static, Result<Grant>> {
        let request = self.request;
        let bid = request.bid(&request.keys[index], request.token(), self.terms);
        let was_busy = self.failure.as_ref().is_some_and(|error| error.kind() == ErrorKind::Busy);
        let delayed_by = was_busy.then(|| bid.key.clone());
        request.core.backend().clone().acquire(Bid { wait, deadline, delayed_by, ..bid })
    }

    /// Places the race's bids, which outlast this call.
    fn bidder(&self) -> impl Fn(usize) -> Pending<Grant> + use<> {
        let (core, keys) = (self.request.core.clone(), self.request.keys.clone());
        let model = self.request.bid(&keys[0], self.request.token(), self.terms);
        move |index| {
            let token = core.mint.token(model.site.function, &model.label);
            let key = keys[index].clone();
            let bid = Bid { key, token, wait: Wait::Forever, deadline: None, ..model.clone() };
            core.backend().clone().acquire(bid)
        }
    }

    async fn try_each(&mut self, indices: impl Iterator<Item = usize>) -> Result<Option<Taken>> {
        for index in indices {
            let error = match self.bid(index, Wait::Never, self.deadline).await {
                Ok(grant) => return Ok(Some((index, grant))),
                Err(error) => self.name(error, index),
            };
            if error.kind() == ErrorKind::Config {
                return Err(error);
            }
            self.failure =
                self.failure.take().filter(|old| old.kind() != ErrorKind::Busy).or(Some(error));
            if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break;
            }
        }
        Ok(None)
    }

    /// Waits in the race, and for the segment `own` with a bid that ends with the call's `wait`.
    async fn wait(&self, race: &Arc<Race>, own: usize) -> Result<Taken> {
        let (number, roll_call) = (race.arrive(), self.request.core.backend().roll_call());
        let next_of_race = || async move {
            loop {
                let next = race.clone().next(number, own, self.bidder());
                if let Some(ended) = roll_call.attend(Box::pin(next)).await {
                    return ended;
                }
            }
        };
        loop {
            let (index, grant) = tokio::select! {
                biased;
                ended = next_of_race() => ended,
                grant = self.bid(own, self.request.wait, self.deadline) => (own, grant),
            };
            let grant = grant.map_err(|error| self.name(error, index))?;
            if let Some(Some(grant)) = timeout_at(self.deadline, self.relabel(index, grant)).await {
                return Ok((index, grant));
            }
            if self.request.wait.is_over() {
                return Err(self.name(LockError::delayed(self.request.began.elapsed()), index));
            }
        }
    }

    /// A bid of the race carries the label of the call that placed it. If that is another call's, the
    /// key moves to a new token. `None` if that fails, and the key is then given back.
    async fn relabel(&self, index: usize, grant: Grant) -> Option<Grant> {
        let (request, from) = (self.request, grant.claim.token());
        let label = token::origin(&from.text).and_then(|origin| origin.label());
        if label.as_deref() == request.label.as_deref() {
            return Some(grant);
        }
        let bid = request.bid(&request.keys[index], request.token(), self.terms);
        let moved = request.core.backend().clone().take_over(bid, from.clone()).await.ok()??;
        Some(Grant { claim: moved.claim, until: moved.until, ..grant })
    }

    fn name(&self, error: LockError, index: usize) -> LockError {
        error.for_key(self.request.short(&self.request.keys[index]))
    }
}
