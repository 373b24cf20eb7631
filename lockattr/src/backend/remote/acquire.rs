//! A call's side of taking one key: try it, and if it is held, wait in its line.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Remote;
use super::attempt::Bidder;
use super::claim::RemoteClaim;
use super::line::{Line, Offer};
use super::outcome::{Evidence, Heard};
use crate::backend::fifo::Position;
use crate::backend::timing::back_off;
use crate::backend::{Bid, Grant, Pending};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::Key;
use crate::types::options::{Limit, Wait};
use crate::types::time::{earliest, timeout_at};

/// How long a call that found the lock busy stays to see its ticket removed. It covers a round trip to a
/// healthy server, and adds little to a `wait`.
const CLEAN_UP: Duration = Duration::from_millis(50);

pub(super) fn acquire(remote: Arc<Remote>, bid: Bid) -> Pending<Grant> {
    let now = Instant::now();
    let one_attempt = (bid.wait == Wait::Never).then(|| now + remote.io_timeout);
    let deadline = earliest(bid.deadline, one_attempt);
    let mut bidder = Bidder::new(remote, bid, now);
    // An `async fn` would hold the bid twice, and outgrow the sizes that an allocator serves fastest.
    Box::pin(async move {
        match timeout_at(deadline, take(&mut bidder)).await {
            Some(outcome) => outcome,
            None => Err(Box::pin(give_up(&mut bidder)).await),
        }
    })
}

async fn take(bidder: &mut Bidder) -> Result<Grant> {
    if let Some(grant) = try_alone(bidder).await? {
        Ok(grant)
    } else if bidder.bid.wait != Wait::Never {
        Box::pin(wait(bidder)).await
    } else if bidder.evidence.holder().is_some() {
        Err(bidder.error())
    } else {
        Box::pin(bidder.try_once()).await
    }
}

/// `None`, with no request, if the client knows that others want the key.
async fn try_alone(bidder: &mut Bidder) -> Result<Option<Grant>> {
    if bidder.remote.lines.peek(&bidder.bid.key, Line::is_contended) == Some(true) {
        return Ok(None);
    }
    bidder.try_lock().await
}

async fn wait(bidder: &mut Bidder) -> Result<Grant> {
    let remote = bidder.remote.clone();
    let (site, prefix, key) = (bidder.bid.site, remote.prefix.clone(), bidder.bid.key.clone());
    let mut event = Some(move || site.waiting(prefix.shown(&key)));
    let position = Position::new(bidder.bid.arrived);
    let mut bad_grants = 0;
    loop {
        bidder.give_back();
        let waiter = Waiter::join(&remote, &bidder.bid, position, &mut bidder.evidence)?;
        event.take().into_iter().for_each(env::report);
        let waiting = remote.roll_call.attend(Box::pin(waiter.until_granted(bidder.bid.clone())));
        match in_line(bidder, waiting).await {
            Some(Ok(Collected::Granted(grant))) => return Ok(grant),
            Some(Ok(Collected::Useless { bad_grant })) => {
                bidder.evidence.bad_grant = bad_grant;
                bad_grants += 1;
                sleep(back_off(bad_grants, bidder.bid.retry)).await;
            }
            Some(Err(error)) => return Err(error),
            None => {
                // It was not polled, and has missed its turn. If its `wait` is over too, the server is not to blame.
                bidder.evidence.hear(Heard::Held);
                bidder.replace_token();
                if let Some(grant) = try_alone(bidder).await? {
                    return Ok(grant);
                }
            }
        }
    }
}

/// Awaits `waiting`. A call that is cancelled here copies its line's evidence before `waiting` is dropped, since a
/// line can end as soon as its last caller leaves.
async fn in_line<T>(bidder: &mut Bidder, waiting: impl Future<Output = T>) -> T {
    struct LastLook<'a>(Option<&'a mut Bidder>);
    impl Drop for LastLook<'_> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(Bidder::learn_from_line);
        }
    }
    // Locals are dropped in reverse, so `waiting` must come first.
    let waiting = pin!(waiting);
    let mut last_look = LastLook(Some(bidder));
    let outcome = waiting.await;
    last_look.0.take();
    outcome
}

async fn give_up(bidder: &mut Bidder) -> LockError {
    bidder.give_back();
    let mut ticket_gone = None;
    if bidder.bid.wait != Wait::Never && bidder.remote.process.is_current() {
        bidder.remote.lines.change(&bidder.bid.key, |line, _| {
            bidder.evidence.update_from(&line.evidence);
            ticket_gone = line.await_withdrawal();
        });
    }
    let error = bidder.error();
    if let (ErrorKind::Busy, Some(ticket_gone)) = (error.kind(), ticket_gone) {
        timeout_at(Some(Instant::now() + CLEAN_UP), env::shielded(ticket_gone)).await;
    }
    error
}

/// What a call makes of its offer.
enum Collected {
    Granted(Grant),
    /// The key was gone, or could not be renewed in time.
    Useless {
        /// The new value of the call's `Evidence::bad_grant`.
        bad_grant: Option<(LockError, Instant)>,
    },
}

/// A call in a line. Dropping it leaves the line, and gives back a grant that it has not collected.
struct Waiter {
    remote: Arc<Remote>,
    key: Key,
    /// `None` once its offer has been put to use, or has failed.
    position: Option<Position>,
}

impl Waiter {
    fn join(
        remote: &Arc<Remote>,
        bid: &Bid,
        position: Position,
        seen: &mut Evidence,
    ) -> Result<Self> {
        remote.open_line(&bid.key, |line, now| line.join(position, bid, seen, now))?;
        Ok(Self { remote: remote.clone(), key: bid.key.clone(), position: Some(position) })
    }

    async fn until_granted(mut self, bid: Bid) -> Result<Collected> {
        let Offer { token, until, skipped } = self.collect().await?;
        let (remote, now) = (&self.remote, Instant::now());
        let has_queue = remote.store.abilities(&bid.key).has_queue;
        let is_alone = !has_queue && bid.terms.limit == Limit::EXCLUSIVE;
        let mut claim = RemoteClaim::new(remote, &bid, token, is_alone);
        claim.waited = Some(Box::new(bid.arrived..now));
        let ready = claim.ready_for_body(until, bid.terms).await;
        self.position = None;
        let bad_grant = ready.clone().err().map(|error| (error, now + remote.io_timeout * 2));
        if until.is_none() || ready.is_err() {
            // The others in the line would take the time that this has cost for contention.
            remote.lines.change(&bid.key, |line, _| line.evidence.bad_grant = bad_grant.clone());
        }
        match ready {
            Ok(until @ Some(_)) => {
                Ok(Collected::Granted(Grant { claim, until, has_waited: true, skipped }))
            }
            Err(error) if error.kind() != ErrorKind::Unavailable => Err(error),
            _ => Ok(Collected::Useless { bad_grant }),
        }
    }

    async fn collect(&self) -> Result<Offer> {
        let (lines, key, position) = (&self.remote.lines, &self.key, self.position);
        poll_fn(|cx| {
            let offer = lines.change(key, |line, now| line.collect(position?, cx.waker(), now));
            offer.flatten().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(position) = self.position.filter(|_| self.remote.process.is_current()) {
            let watchers = || self.remote.watchers();
            self.remote.lines.change(&self.key, |line, now| line.leave(position, watchers, now));
        }
    }
}
