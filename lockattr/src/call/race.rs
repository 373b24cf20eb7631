//! What the calls that want the same segments share: one bid on each segment, and one survey.
//!
//! The first call in line polls the bids, and takes the next grant.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, WeakShared, try_join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, sleep_until};

use crate::backend::{Backend, Grant, Pending, retry};
use crate::env;
use crate::types::error::Result;
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::Terms;

/// How many bids a race starts with. That covers a small set of segments at once, and takes few in vain.
const FIRST_BIDS: usize = 4;

/// A race doubles its bids this often. To bid on all at once would take every free one for a moment.
const WIDEN: Duration = Duration::from_millis(5);

/// The first key, the segments, the function, and the terms.
pub(super) type Name = (Key, Vec<u32>, &'static str, Terms);

type Table = Mutex<BTreeMap<Name, Weak<Race>>>;

/// A segment's index, and how the bid on it ended.
type Ended = (usize, Result<Grant>);

/// The indices of the free segments.
type Survey = Pending<Arc<[usize]>>;

pub(super) struct Races {
    next_start: AtomicUsize,
    open: Arc<Table>,
}

pub(super) struct Race {
    name: Name,
    open: Arc<Table>,
    /// By arrival.
    line: Mutex<BTreeMap<usize, Waker>>,
    arrivals: AtomicUsize,
    /// `None` while a call polls them, which runs subscribers and so must hold no mutex.
    bids: Mutex<Option<Bids>>,
    /// The latest, and whether it has started.
    survey: Mutex<Option<(WeakShared<Survey>, Arc<AtomicBool>)>>,
}

struct Bids {
    open: FuturesUnordered<BoxFuture<'static, Ended>>,
    /// The segments without a bid. The next to get one is last.
    idle: Vec<usize>,
}

/// A call's entry in the line, removed on drop.
struct Entrant {
    race: Arc<Race>,
    number: usize,
}

impl Races {
    pub(super) fn new() -> Self {
        Self { next_start: AtomicUsize::new(env::random() as usize % 65_536), open: Arc::default() }
    }

    /// The segment to try first. It rotates, so that calls spread.
    pub(super) fn next_start(&self, count: usize) -> usize {
        self.next_start.fetch_add(1, SeqCst) % count
    }

    pub(super) fn has_waiters(&self, name: &Name) -> bool {
        let race = locked(&self.open).get(name).and_then(Weak::upgrade);
        race.is_some_and(|race| !locked(&race.line).is_empty())
    }

    pub(super) fn join(&self, name: Name, idle: impl Iterator<Item = usize>) -> Arc<Race> {
        let mut open = locked(&self.open);
        open.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let race = Arc::new(Race {
                name: name.clone(),
                open: self.open.clone(),
                line: Mutex::default(),
                arrivals: AtomicUsize::new(0),
                bids: Mutex::new(Some(Bids {
                    open: FuturesUnordered::new(),
                    idle: idle.collect(),
                })),
                survey: Mutex::default(),
            });
            open.insert(name, Arc::downgrade(&race));
            race
        })
    }
}

impl Race {
    /// A call's number in the line.
    pub(super) fn arrive(&self) -> usize {
        self.arrivals.fetch_add(1, SeqCst)
    }

    /// The next bid to end, once it is this call's turn. The call has a bid of its own on `own`.
    pub(super) async fn next(
        self: Arc<Self>,
        number: usize,
        own: usize,
        bid: impl Fn(usize) -> Pending<Grant>,
    ) -> Ended {
        let _entrant = Entrant { race: self.clone(), number };
        let mut widens = Box::pin(sleep_until(Instant::now()));
        poll_fn(|cx| {
            if !self.is_first(number, cx.waker()) {
                return Poll::Pending;
            }
            let Some(mut bids) = locked(&self.bids).take() else {
                // A call that was first until a moment ago is polling them.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            };
            let now = Instant::now();
            if widens.deadline() <= now {
                bids.widen(own, &bid);
                widens.as_mut().reset(now + WIDEN);
            }
            let has_more = bids.idle.iter().any(|index| *index != own);
            if has_more && widens.poll_unpin(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
            let ended = bids.poll(cx);
            *locked(&self.bids) = Some(bids);
            ended
        })
        .await
    }

    /// Joins the line, or stays in it.
    fn is_first(&self, number: usize, waker: &Waker) -> bool {
        let mut line = locked(&self.line);
        line.insert(number, waker.clone());
        line.keys().next() == Some(&number)
    }

    /// Calls that arrive while one survey is under way share the next.
    pub(super) fn survey(
        &self,
        backend: &Arc<dyn Backend>,
        keys: &[Key],
    ) -> impl Future<Output = Result<Arc<[usize]>>> {
        let mut latest = locked(&self.survey);
        let earlier = latest.as_ref().and_then(|(survey, _)| survey.upgrade());
        let has_started = latest.as_ref().is_some_and(|(_, started)| started.load(SeqCst));
        if let Some(survey) = earlier.clone().filter(|_| !has_started) {
            return survey;
        }
        let (backend, keys) = (backend.clone(), keys.to_vec());
        let started = Arc::<AtomicBool>::default();
        let starts = started.clone();
        let survey = async move {
            OptionFuture::from(earlier).await;
            starts.store(true, SeqCst);
            let looks = keys.iter().map(|key| retry::once(|| backend.inspect(key)));
            let locks = try_join_all(looks).await?;
            let is_free =
                |at: &usize| locks[*at].as_ref().is_none_or(|info| info.holders().is_empty());
            Ok((0..locks.len()).filter(is_free).collect())
        };
        let survey = survey.boxed().shared();
        *latest = survey.downgrade().map(|survey| (survey, started));
        survey
    }
}

impl Bids {
    fn widen(&mut self, own: usize, bid: impl Fn(usize) -> Pending<Grant>) {
        for _ in 0..self.open.len().max(FIRST_BIDS) {
            let Some(at) = self.idle.iter().rposition(|index| *index != own) else { break };
            let index = self.idle.remove(at);
            self.open.push(bid(index).map(move |grant| (index, grant)).boxed());
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Ended> {
        let Poll::Ready(Some(ended)) = self.open.poll_next_unpin(cx) else { return Poll::Pending };
        self.idle.push(ended.0);
        Poll::Ready(ended)
    }
}

impl Drop for Entrant {
    fn drop(&mut self) {
        let mut line = locked(&self.race.line);
        line.remove(&self.number);
        let next = line.first_key_value().filter(|(next, _)| **next > self.number);
        let next = next.map(|(_, waker)| waker.clone());
        drop(line);
        next.into_iter().for_each(Waker::wake);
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
