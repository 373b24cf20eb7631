//! Takes whichever one of several segments is free.
//!
//! A call tries a few, from a start that rotates. If it will wait, it then queues for one. All the
//! calls that wait for the same segments also share a `Race`, which has one bid on each segment, and
//! whose grants go to them in turn. So the cost is that of the calls plus the segments, and no
//! segment stands idle while a call waits behind another.
//!
//! A call that will not wait looks at the rest of the segments all at once, and tries the free ones.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use super::request::Request;
use crate::backend::{Bid, Grant, retry};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::{Terms, Wait};
use crate::types::time::timeout_at;

/// How many segments are tried one after another.
const FEW: usize = 4;

/// A race doubles its bids this often. To bid on all at once would take every free one for a moment.
const WIDEN: Duration = Duration::from_millis(5);

/// A segment's index, and its grant.
type Taken = (usize, Grant);

/// The first key, the segments, the function, and the terms.
type Name = (Key, Vec<u32>, &'static str, Terms);

pub(super) struct Races {
    next_start: AtomicUsize,
    open: Arc<Mutex<BTreeMap<Name, Weak<Race>>>>,
}

struct Race {
    name: Name,
    open: Arc<Mutex<BTreeMap<Name, Weak<Race>>>>,
    /// Calls take their turns in the order of this mutex.
    bids: tokio::sync::Mutex<Bids>,
    /// When the segments were last looked at, and which were free.
    survey: tokio::sync::Mutex<Option<(Instant, Vec<usize>)>>,
}

struct Bids {
    open: FuturesUnordered<BoxFuture<'static, (usize, Result<Grant>)>>,
    /// The segments without a bid.
    idle: Vec<usize>,
}

impl Races {
    pub(super) fn new() -> Self {
        Self { next_start: AtomicUsize::new(env::random() as usize % 65_536), open: Arc::default() }
    }

    fn find(&self, name: &Name) -> Option<Arc<Race>> {
        locked(&self.open).get(name)?.upgrade()
    }

    fn join(&self, name: Name, idle: impl Iterator<Item = usize>) -> Arc<Race> {
        let mut open = locked(&self.open);
        open.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let bids = Bids { open: FuturesUnordered::new(), idle: idle.collect() }.into();
            let race = Arc::new(Race {
                name: name.clone(),
                open: self.open.clone(),
                bids,
                survey: None.into(),
            });
            open.insert(name, Arc::downgrade(&race));
            race
        })
    }
}

impl Drop for Race {
    fn drop(&mut self) {
        let mut open = locked(&self.open);
        if open.get(&self.name).is_some_and(|race| race.strong_count() == 0) {
            open.remove(&self.name);
        }
    }
}

struct Search<'a> {
    request: &'a Request,
    terms: Terms,
    deadline: Option<Instant>,
    /// An outage is not to be reported as contention, so it displaces `Busy`.
    failure: Option<LockError>,
}

pub(super) async fn take_one(request: &Request, terms: Terms) -> Result<Taken> {
    let (races, count) = (&request.core.races, request.keys.len());
    let first = races.next_start.fetch_add(1, Ordering::Relaxed) % count;
    let order = (first..count).chain(0..first);
    let name =
        (request.keys[0].clone(), request.segments.clone(), request.policy.site.function, terms);
    let one_attempt = || Some(Instant::now() + request.core.backend().io_timeout()?);
    let deadline =
        if request.wait == Wait::Never { one_attempt() } else { request.wait.deadline() };
    let mut search = Search { request, terms, deadline, failure: None };

    let is_raced = races.find(&name).is_some_and(|race| race.bids.try_lock().is_err());
    if (request.wait == Wait::Never || !is_raced)
        && let Some(taken) = search.try_each(order.clone().take(FEW)).await?
    {
        return Ok(taken);
    }
    if !request.wait.is_over() {
        let (race, own) =
            (races.join(name, order.rev()), search.bid(first, request.wait, deadline));
        return tokio::select! {
            biased;
            taken = race.next(&search, first) => taken,
            grant = own => Ok((first, grant.map_err(|error| search.name(error, first))?)),
        };
    }
    if request.wait == Wait::Never && count > FEW {
        let free = timeout_at(deadline, races.join(name, 0..count).survey(request)).await;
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

    fn name(&self, error: LockError, index: usize) -> LockError {
        error.for_key(self.request.short(&self.request.keys[index]))
    }
}

impl Race {
    /// The call has a bid of its own on the segment `own`.
    async fn next(&self, search: &Search<'_>, own: usize) -> Result<Taken> {
        let mut bids = self.bids.lock().await;
        loop {
            for _ in 0..bids.open.len().max(FEW) {
                let Some(at) = bids.idle.iter().rposition(|index| *index != own) else { break };
                let index = bids.idle.remove(at);
                bids.open.push(
                    search.bid(index, Wait::Forever, None).map(move |grant| (index, grant)).boxed(),
                );
            }
            let widen = bids.idle.iter().any(|index| *index != own).then(|| Instant::now() + WIDEN);
            match timeout_at(widen, bids.open.next()).await {
                Some(Some((index, grant))) => {
                    bids.idle.push(index);
                    return grant
                        .map(|grant| (index, grant))
                        .map_err(|error| search.name(error, index));
                }
                // There is no other segment.
                Some(None) => std::future::pending().await,
                None => {}
            }
        }
    }

    /// Calls that arrive while one looks share the next look.
    async fn survey(&self, request: &Request) -> Result<Vec<usize>> {
        let arrived = Instant::now();
        let mut survey = self.survey.lock().await;
        if let Some((_, free)) = survey.as_ref().filter(|(at, _)| arrived < *at) {
            return Ok(free.clone());
        }
        let (backend, at) = (request.core.backend(), Instant::now());
        let looks =
            try_join_all(request.keys.iter().map(|key| retry::once(|| backend.inspect(key)))).await;
        let looks = looks?;
        let is_free =
            |index: &usize| looks[*index].as_ref().is_none_or(|info| info.holders().is_empty());
        Ok(survey.insert((at, (0..looks.len()).filter(is_free).collect())).1.clone())
    }
}
