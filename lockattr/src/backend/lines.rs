//! One client's waiters, by key: where wake-ups arrive, and where polling is shared.
//!
//! A waiter is either queued in the backend or outside it: behind another library's lock, on a
//! backend without a queue, or after a failed request. One poller for each key checks in for all
//! the queued, and prompts the first of those outside. So idle load does not grow with waiters.
//!
//! The poller never acquires or queues for anyone. Each token's requests come from its own waiter,
//! one at a time, so none can arrive after that waiter has cleaned up.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::api::client::Core;
use crate::backend::{Key, Kind, Standing};
use crate::types::error::{LockError, Result};
use crate::types::info::Holder;
use crate::types::util::{after, before, earliest, jitter, locked};

/// A third of the time for which `lock.lua` keeps a silent client's places.
pub(crate) const CHECK_IN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Lines(Mutex<HashMap<Key, Line>>);

/// A lease that was handed over, valid for `span` after `from`.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) from: Instant,
    pub(crate) span: Duration,
}

/// The last that was heard of a key, which decides between `Busy` and `Unavailable`.
#[derive(Clone, Default)]
pub(crate) struct News {
    pub(crate) holder: Option<Arc<Holder>>,
    pub(crate) failure: Option<LockError>,
    pub(crate) unanswered_since: Option<Instant>,
}

#[derive(Default)]
struct Line {
    /// By serial, which is arrival order.
    waiters: BTreeMap<u64, Waiter>,
    outside: usize,
    news: News,
    poller: Option<Poller>,
    emptied: Option<Arc<Notify>>,
}

struct Waiter {
    position: Position,
    retry: Duration,
    ttl: Duration,
    /// It should ask again.
    prompted: bool,
    grant: Option<Grant>,
    asking_since: Option<Instant>,
    wake: Arc<Notify>,
}

#[derive(Clone, Copy, PartialEq)]
enum Position {
    /// Its first request is under way.
    Arriving,
    /// As confirmed at this time.
    Queued(Instant),
    Outside,
}

struct Poller {
    next: Option<Instant>,
    sooner: Arc<Notify>,
    task: AbortHandle,
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Waiter {
    fn prompt(&mut self) {
        self.prompted = true;
        self.wake.notify_one();
    }

    fn interval(&self) -> Duration {
        match self.position {
            Position::Outside => self.retry,
            // Often enough to claim a grant whose wake-up was lost.
            _ => self.retry.min(self.ttl / 3).min(CHECK_IN),
        }
    }
}

impl Line {
    fn set_position(&mut self, serial: u64, position: Position) {
        if let Some(waiter) = self.waiters.get_mut(&serial) {
            waiter.asking_since = None;
            let was_outside =
                std::mem::replace(&mut waiter.position, position) == Position::Outside;
            self.outside = self.outside + usize::from(position == Position::Outside)
                - usize::from(was_outside);
        }
    }

    /// With `past_prompted`, passes over those whose futures may have stopped being polled.
    fn prompt_first_outside(&mut self, past_prompted: bool) {
        let wanted = |waiter: &&mut Waiter| {
            waiter.position == Position::Outside && !(past_prompted && waiter.prompted)
        };
        if self.outside > 0
            && let Some(first) = self.waiters.values_mut().find(wanted)
        {
            first.prompt();
        }
    }

    fn next_poll(&self, interval: Duration) -> Option<Instant> {
        let expiry = self
            .news
            .holder
            .as_ref()
            .filter(|_| self.news.failure.is_none())
            .and_then(|h| h.time_left);
        let expiry = expiry.map_or(Duration::MAX, |left| left + Duration::from_millis(2));
        after(Instant::now(), jitter(interval.min(Duration::from_secs(86_400))).min(expiry))
    }

    /// `None` for a check-in that is taking too long.
    fn take_in(&mut self, standing: Option<Result<Standing>>, asked: Instant) {
        let standing = match standing {
            Some(Ok(standing)) => standing,
            failure => {
                if let Some(Err(error)) = failure {
                    (self.news.failure, self.news.unanswered_since) = (Some(error), None);
                }
                // A waiter's request checks in too, on another connection, and can report a refusal.
                let is_idle = |waiter: &&mut Waiter| {
                    matches!(waiter.position, Position::Queued(_)) && !waiter.prompted
                };
                return self
                    .waiters
                    .values_mut()
                    .find(is_idle)
                    .into_iter()
                    .for_each(Waiter::prompt);
            }
        };
        // A key that has just come free has no holder to blame.
        let holder =
            Some(standing.holder).filter(|holder| holder.time_left != Some(Duration::ZERO));
        self.news =
            News { holder: holder.map(Arc::new).or(self.news.holder.take()), ..News::default() };
        for serial in standing.holding {
            if let Some(waiter) = self.waiters.get_mut(&serial) {
                waiter.prompt();
            }
        }
        let expected = |waiter: &Waiter| {
            matches!(waiter.position, Position::Queued(at) if at < asked)
                && !waiter.prompted
                && waiter.grant.is_none()
        };
        if self.waiters.values().filter(|waiter| expected(waiter)).count() > standing.queued {
            // Places were lost, as in a failover. All ask again, one after another, in order.
            for waiter in self.waiters.values_mut().filter(|waiter| expected(waiter)) {
                waiter.position = Position::Outside;
                self.outside += 1;
            }
            self.prompt_first_outside(false);
        }
    }
}

impl Lines {
    pub(crate) fn length(&self, key: &str) -> usize {
        self.with(key, |line| line.waiters.len()).unwrap_or(0)
    }

    pub(crate) async fn emptied(&self, key: &str) {
        if let Some(emptied) =
            self.with(key, |line| line.emptied.get_or_insert_default().clone().notified_owned())
        {
            emptied.await;
        }
    }

    /// Tells a waiter that it holds the key, or without a grant, to ask again. If it has left, its
    /// own release passes the lock on.
    pub(crate) fn hand_off(&self, key: &str, serial: u64, grant: Option<Grant>) {
        self.with(key, |line| {
            let waiter = line.waiters.get_mut(&serial)?;
            waiter.grant = grant.or(waiter.grant);
            waiter.prompt();
            Some(())
        });
    }

    /// The key was released on a backend without a queue.
    pub(crate) fn freed(&self, key: &str) {
        self.with(key, |line| line.waiters.values_mut().next().map(Waiter::prompt));
    }

    fn with<T>(&self, key: &str, change: impl FnOnce(&mut Line) -> T) -> Option<T> {
        locked(&self.0).get_mut(key).map(change)
    }
}

/// A waiter's place in its key's line, given up on drop.
pub(crate) struct Place<'a> {
    core: &'a Arc<Core>,
    key: &'a Key,
    serial: u64,
    wake: Arc<Notify>,
}

impl<'a> Place<'a> {
    pub(crate) fn join(
        core: &'a Arc<Core>,
        key: &'a Key,
        serial: u64,
        retry: Duration,
        ttl: Duration,
    ) -> Self {
        let wake = Arc::new(Notify::new());
        let waiter = Waiter {
            position: Position::Arriving,
            retry,
            ttl,
            prompted: false,
            grant: None,
            asking_since: None,
            wake: wake.clone(),
        };
        locked(&core.lines.0).entry(key.clone()).or_default().waiters.insert(serial, waiter);
        Self { core, key, serial, wake }
    }

    pub(crate) fn key(&self) -> &Key {
        self.key
    }

    /// Whether this client already has waiters on the key that were turned away.
    pub(crate) fn is_behind_others(&self) -> bool {
        self.core.lines.with(self.key, |line| line.outside > 0 && line.news.failure.is_none())
            == Some(true)
    }

    /// A request is about to go, which makes earlier wake-ups stale.
    pub(crate) fn asking(&self) {
        self.core.lines.with(self.key, |line| {
            let waiter = line.waiters.get_mut(&self.serial)?;
            (waiter.prompted, waiter.grant, waiter.asking_since) =
                (false, None, Some(Instant::now()));
            Some(())
        });
    }

    /// Records the outcome of a request, if there was one, and makes sure that polling runs.
    pub(crate) fn rest(&self, queued: bool, news: Option<News>) -> Result<()> {
        let position = if queued { Position::Queued(Instant::now()) } else { Position::Outside };
        let rest = |line: &mut Line| {
            line.set_position(self.serial, position);
            if let Some(news) = news {
                line.news = news;
            }
            if queued {
                line.prompt_first_outside(false);
            }
            if self.core.kind == Kind::Memory {
                return Ok(());
            }
            let next =
                line.waiters.get(&self.serial).and_then(|waiter| line.next_poll(waiter.interval()));
            match &mut line.poller {
                // Half the interval is within the jitter, and spares the poller most wake-ups.
                Some(poller)
                    if next.is_some_and(|next| {
                        poller.next.is_some_and(|planned| is_much_sooner(next, planned))
                    }) =>
                {
                    poller.next = next;
                    poller.sooner.notify_one();
                }
                Some(_) => {}
                None => {
                    let sooner = Arc::new(Notify::new());
                    let polling = poll(self.core.clone(), self.key.clone(), sooner.clone());
                    let task = crate::lease::watchdog::runtime()?.spawn(polling).abort_handle();
                    line.poller = Some(Poller { next, sooner, task });
                }
            }
            Ok(())
        };
        self.core.lines.with(self.key, rest).unwrap_or(Ok(()))
    }

    /// Waits to be prompted, and gives the grant if the prompt came with one.
    pub(crate) async fn prompted(&self) -> Option<Grant> {
        loop {
            let state = self.core.lines.with(self.key, |line| {
                line.waiters
                    .get(&self.serial)
                    .filter(|waiter| waiter.prompted)
                    .map(|waiter| waiter.grant)
            });
            match state.flatten() {
                Some(grant) => return grant,
                None => self.wake.notified().await,
            }
        }
    }

    pub(crate) fn news(&self) -> News {
        let news = |line: &mut Line| {
            let first = line.waiters.values().next().and_then(|waiter| waiter.asking_since);
            News {
                unanswered_since: earliest(line.news.unanswered_since, first),
                ..line.news.clone()
            }
        };
        self.core.lines.with(self.key, news).unwrap_or_default()
    }
}

fn is_much_sooner(wanted: Instant, planned: Instant) -> bool {
    wanted + (wanted - Instant::now()) < planned
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = locked(&self.core.lines.0);
        let Some(line) = lines.get_mut(self.key) else { return };
        let Some(left) = line.waiters.remove(&self.serial) else { return };
        line.outside -= usize::from(left.position == Position::Outside);
        if line.waiters.is_empty() {
            let line = lines.remove(self.key);
            if lines.capacity() > 4 * lines.len() + 64 {
                lines.shrink_to_fit();
            }
            drop(lines);
            line.iter().flat_map(|line| &line.emptied).for_each(|emptied| emptied.notify_waiters());
        } else if left.prompted || left.asking_since.is_some() {
            // It has used up or left unused a prompt, and there may be room for the next.
            line.prompt_first_outside(false);
        }
    }
}

/// Runs on the watchdog's thread until the line is empty, so a blocked caller keeps its place.
async fn poll(core: Arc<Core>, key: Key, sooner: Arc<Notify>) {
    let lines = &core.lines;
    while let Some(next) =
        lines.with(&key, |line| line.poller.as_ref().and_then(|poller| poller.next))
    {
        if before(next, sooner.notified()).await.is_some() {
            continue;
        }
        let asked = Instant::now();
        let any_queued = lines.with(&key, |line| {
            line.prompt_first_outside(true);
            line.waiters.values().any(|waiter| matches!(waiter.position, Position::Queued(_)))
        });
        if any_queued == Some(true)
            && let Some(check_in) = core.backend.check_in(&key)
        {
            lines.with(&key, |line| *line.news.unanswered_since.get_or_insert(asked));
            let standing = before(after(asked, CHECK_IN), check_in).await;
            lines.with(&key, |line| line.take_in(standing, asked));
        }
        lines.with(&key, |line| {
            let next = line
                .waiters
                .values()
                .map(Waiter::interval)
                .min()
                .and_then(|interval| line.next_poll(interval));
            line.poller.as_mut().map(|poller| poller.next = next)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Client;
    use lockattr_tests::{Server, eventually};

    #[tokio::test]
    async fn nothing_is_kept_for_keys_that_are_no_longer_used() {
        let server = Server::start();
        for client in [Client::open(&server.url()).unwrap(), Client::in_memory()] {
            let call = |number: u32| {
                client.lock((number / 2).to_string()).wait_forever().run(tokio::task::yield_now())
            };
            futures_util::future::try_join_all((0..2000).map(call)).await.unwrap();
            // Every hold and every poller refers to the client.
            eventually!("only this handle is left", Arc::strong_count(&client.core) == 1);
            assert!(locked(&client.core.lines.0).capacity() <= 64);
            assert!(client.core.backend.keys("").await.unwrap().is_empty());
        }
    }
}
