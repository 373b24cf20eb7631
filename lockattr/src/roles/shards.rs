//! One member's life: it keeps as many shards as its quota, until it stops.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::{BoxFuture, join};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::duty::{self, End, Leave, PROVEN, Work};
use super::failures::Failures;
use super::persist::Persistence;
use super::roster::{Roster, View};
use super::search::{Event, Need, Search};
use super::shares::Card;
use super::{Role, Stop};
use crate::api::Guard;
use crate::call::MAX_KEYS;
use crate::env;
use crate::types::error::{LockError, Result};

/// For how long a member queues for a shard whose work has ended, before it gives that up. It outlasts the work's lock delay.
const TAKE_BACK: Duration = Duration::from_millis(1200);

pub(super) async fn run(role: &Role, count: u32, stop: Stop<'_>, work: &Work) -> Result<()> {
    if !(1..=MAX_KEYS).contains(&(count as usize)) {
        let cause = format!("the count of shards is {count}, and must be from 1 to {MAX_KEYS}");
        return Err(LockError::invalid(cause).for_key(&role.key));
    }
    let persistence = Persistence::default();
    let card =
        watch::Sender::new(Card { number: env::random(), count, failed: 0, is_asking: false });
    let views = watch::Sender::new(View::default());
    let mut roster = Roster::new(role, &persistence);
    let mut member = Member::new(role, &persistence, count, work);
    let outcome = tokio::select! {
        biased;
        () = stop => Ok(()),
        Err(error) = roster.follow(card.subscribe(), &views) => Err(error),
        Err(error) = member.serve(views.subscribe(), &card) => Err(error),
    };
    let notice = roster.time_to_be_missed();
    join(roster.leave(), member.hand_over(notice)).await;
    outcome
}

struct Member<'a> {
    role: &'a Role,
    persistence: &'a Persistence,
    work: &'a Work,
    started: Instant,
    view: View,
    /// A member has died, and some of its shards may still lack a worker.
    is_covering: bool,
    /// The shards that count towards its quota. One whose work has ended has `None` while it is being taken back.
    own: BTreeMap<u32, Option<Running>>,
    /// All work, whether or not it has been asked to leave.
    running: FuturesUnordered<BoxFuture<'static, (u32, Option<End>)>>,
    taking_back: FuturesUnordered<BoxFuture<'a, (u32, Result<Option<Guard>>)>>,
    search: Search<'a>,
    failures: Failures,
}

struct Running {
    leave: Leave,
    began: Instant,
}

impl<'a> Member<'a> {
    fn new(role: &'a Role, persistence: &'a Persistence, count: u32, work: &'a Work) -> Self {
        Self {
            role,
            persistence,
            work,
            started: Instant::now(),
            view: View::default(),
            is_covering: false,
            own: BTreeMap::new(),
            running: FuturesUnordered::new(),
            taking_back: FuturesUnordered::new(),
            search: Search::new(role, persistence, count),
            failures: Failures::default(),
        }
    }

    async fn serve(
        &mut self,
        mut views: watch::Receiver<View>,
        card: &watch::Sender<Card>,
    ) -> Result<Infallible> {
        loop {
            if self.room() == 0 {
                self.is_covering = false;
                self.search.stop();
            } else if self.search.is_idle() {
                self.search.survey(|shard| self.own.contains_key(&shard));
            }
            let (failed, is_asking) = (self.failures.shards().len(), self.search.is_asking);
            card.send_if_modified(|card| {
                std::mem::replace(card, Card { failed, is_asking, ..*card }) != *card
            });
            tokio::select! {
                biased;
                Ok(()) = views.changed() => {
                    let view = views.borrow().clone();
                    self.follow(view);
                }
                Some((shard, end)) = self.running.next() => end.into_iter().for_each(|end| self.ended(shard, end)),
                Some((shard, guard)) = self.taking_back.next() => {
                    // It may have been given up meanwhile, or won again by a search.
                    let is_wanted = matches!(self.own.get(&shard), Some(None));
                    match guard?.filter(|_| is_wanted) {
                        Some(guard) => self.start(shard, guard)?,
                        None if is_wanted => drop(self.own.remove(&shard)),
                        None => {}
                    }
                }
                event = self.search.next() => match event? {
                    Event::Won(shard, guard) => self.start(shard, guard)?,
                    Event::Due => self.search.survey(|shard| self.own.contains_key(&shard)),
                    Event::Surveyed(mut holders) => {
                        holders.retain(|(shard, _)| !self.own.contains_key(shard));
                        self.is_covering &= self.search.bid(&holders, &self.view.shares, self.need());
                    }
                },
            }
        }
    }

    fn room(&self) -> usize {
        let quota = if self.is_covering { self.view.cover } else { self.view.shares.own };
        quota.saturating_sub(self.own.len())
    }

    fn need(&self) -> Need {
        let passed_on = self.failures.shards().iter().filter(|shard| !self.own.contains_key(shard));
        let wants = self.view.shares.own.saturating_sub(self.own.len() + passed_on.count());
        Need { room: self.room(), wants, healthy_since: self.healthy_since() }
    }

    /// Once some work has failed here, only work that still runs shows that this member is healthy.
    fn healthy_since(&self) -> Instant {
        if self.failures.shards().is_empty() {
            return self.started;
        }
        self.own.values().flatten().map(|running| running.began).min().unwrap_or_else(Instant::now)
    }

    fn follow(&mut self, view: View) {
        let (now, failed) = (Instant::now(), self.failures.shards().len());
        if failed > 0 {
            let running =
                self.own.iter().filter_map(|(shard, it)| Some((*shard, it.as_ref()?.began)));
            let proven = running.filter(|(_, began)| *began + PROVEN <= now);
            proven.for_each(|(shard, began)| self.failures.succeeded(shard, began));
            self.failures.test(|shard| self.own.contains_key(&shard), now);
        }
        if view.deaths > self.view.deaths {
            self.is_covering = true;
        }
        if view.shares != self.view.shares || self.failures.shards().len() < failed {
            self.search.hurry();
        }
        self.view = view;
        while self.view.keep.is_some_and(|keep| self.own.len() > keep)
            && let Some((_, running)) = self.own.pop_last()
        {
            env::reached!("a shard is wanted elsewhere");
            running.into_iter().for_each(|running| running.leave.ask());
        }
    }

    fn start(&mut self, shard: u32, guard: Guard) -> Result<()> {
        let (leave, ended) = duty::start(guard, shard, self.work)?;
        self.own.insert(shard, Some(Running { leave, began: Instant::now() }));
        self.running.push(ended.map(move |end| (shard, end)).boxed());
        Ok(())
    }

    /// Work has ended by itself, and its back-off is over. To take its shard back needs no survey.
    fn ended(&mut self, shard: u32, end: End) {
        let Some(running) = self.own.get_mut(&shard).and_then(Option::take) else { return };
        match end {
            End::Finished => self.failures.succeeded(shard, running.began),
            End::Failed => self.failures.failed(shard, Instant::now()),
            End::Lost => {}
        }
        let won = self.persistence.acquire_within(self.role.lock(shard), TAKE_BACK);
        self.taking_back.push(won.map(move |guard| (shard, guard)).boxed());
    }

    /// The work goes on for `notice`, so that the others have time to see this member go and to queue for its shards.
    async fn hand_over(self, notice: Duration) {
        let Self { view, own, running, taking_back, search, .. } = self;
        drop((taking_back, search));
        if !own.is_empty() && !view.shares.others.is_empty() {
            sleep(notice).await;
        }
        own.into_values().flatten().for_each(|running| running.leave.ask());
        running.count().await;
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::Arc;

    use lockattr_tests::ms;

    use super::*;
    use crate::api::Client;

    #[tokio::test(start_paused = true)]
    async fn after_a_failure_a_member_is_healthy_for_as_long_as_its_oldest_work_has_run() {
        let (role, persistence) = (Client::in_memory().shards("k", 3), Persistence::default());
        let work = Work { start: Arc::new(|_| pending().boxed()), name: "", leave_within: None };
        let mut member = Member::new(&role, &persistence, 3, &work);
        let healthy_for = |member: &Member| member.need().healthy_since.elapsed();
        sleep(ms(100)).await;
        assert_eq!(healthy_for(&member), ms(100));
        member.failures.failed(2, Instant::now());
        assert_eq!(healthy_for(&member), ms(0));
        for shard in [1, 0] {
            member.start(shard, role.lock(shard).acquire().await.unwrap()).unwrap();
            sleep(ms(10)).await;
        }
        assert_eq!(healthy_for(&member), ms(20));
    }
}
