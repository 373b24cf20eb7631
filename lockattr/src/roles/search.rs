//! How a member that is short of its quota gets more shards.
//!
//! It inspects the other shards, and then queues for those that are free or soon will be. So it is already waiting
//! when one is released or expires, and the server's queue settles who gets it. While it stays short it looks again,
//! ever more rarely.
//!
//! A bid counts as having waited for as long as its member has been healthy. So it goes ahead of the tickets
//! that a member in a crash loop leaves behind, each of which would keep a free shard idle until it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::time::Duration;

use futures_util::future::{AbortHandle, Abortable, BoxFuture, Fuse, FusedFuture, abortable};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use tokio::time::Instant;

use super::Role;
use super::persist::Persistence;
use super::shares::Shares;
use crate::api::Guard;
use crate::env;
use crate::types::error::Result;
use crate::types::time::{doubled, timeout_at};

/// The pause between surveys doubles up to `LONGEST_PAUSE`, or to `PAUSE_FOR_EACH` times the count of shards if that is longer.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_FOR_EACH: Duration = Duration::from_millis(1);

/// So many inspections fit in one request.
const AT_ONCE: usize = 256;

/// A member may queue for this many shards, however small its quota.
const FEW_BIDS: usize = 64;

/// Each shard with the client that holds it, which is empty for another library's lock.
type Holders = Vec<(u32, Option<String>)>;

/// It gives its shard, with the lock.
type Bid<'a> = BoxFuture<'a, Result<(u32, Guard)>>;

pub(super) enum Event {
    Surveyed(Holders),
    Won(u32, Guard),
    /// It is time to `survey` again.
    Due,
}

/// How many more shards a member is looking for.
#[derive(Clone, Copy)]
pub(super) struct Need {
    /// The member would take this many.
    pub(super) room: usize,
    /// How many shards the member lacks, not counting those that failed here. It asks other members only if free and orphaned shards are fewer.
    pub(super) wants: usize,
    /// The time at which the member's bids count as having arrived.
    pub(super) healthy_since: Instant,
}

pub(super) struct Search<'a> {
    role: &'a Role,
    persistence: &'a Persistence,
    count: u32,
    survey: Fuse<BoxFuture<'a, Result<Holders>>>,
    bids: FuturesUnordered<Abortable<Bid<'a>>>,
    /// The shards that it has bids for.
    standing: BTreeMap<u32, AbortHandle>,
    /// The shards that the last survey found worth a bid.
    last_chosen: Vec<u32>,
    /// The last survey found shards that nobody works on.
    had_unworked: bool,
    next_survey: Option<Instant>,
    rounds: u32,
    /// Some of its bids are for shards of other members.
    pub(super) is_asking: bool,
}

impl<'a> Search<'a> {
    pub(super) fn new(role: &'a Role, persistence: &'a Persistence, count: u32) -> Self {
        Self {
            role,
            persistence,
            count,
            survey: Fuse::terminated(),
            bids: FuturesUnordered::new(),
            standing: BTreeMap::new(),
            last_chosen: Vec::new(),
            had_unworked: false,
            next_survey: None,
            rounds: 0,
            is_asking: false,
        }
    }

    pub(super) fn stop(&mut self) {
        *self = Self::new(self.role, self.persistence, self.count);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.survey.is_terminated() && self.next_survey.is_none()
    }

    /// What it has seen may be out of date. Its bids stand, and a survey that is under way goes on.
    pub(super) fn hurry(&mut self) {
        self.rounds = 0;
        self.next_survey = self.next_survey.map(|_| Instant::now());
    }

    pub(super) fn survey(&mut self, is_own: impl Fn(u32) -> bool) {
        let shards: Vec<_> = (0..self.count).filter(|shard| !is_own(*shard)).collect();
        let (role, persistence) = (self.role, self.persistence);
        let survey = async move { persistence.repeat(|| holders_of(role, shards.clone())).await };
        self.survey = survey.boxed().fuse();
        self.next_survey = None;
    }

    /// Updates its bids. True if this survey or the last has shown a free or orphaned shard.
    pub(super) fn bid(&mut self, holders: &Holders, shares: &Shares, need: Need) -> bool {
        let has_bid = |shard| self.standing.contains_key(&shard);
        let mut candidates = Candidates::among(holders, shares, has_bid);
        let has_unworked = candidates.unworked() > 0;
        if candidates.unworked() >= need.wants {
            candidates.surplus.clear();
        }
        self.is_asking = !candidates.surplus.is_empty();
        // So many bids cover all the shards of two members that leave together.
        let most = FEW_BIDS.max((shares.own + 1) * 2 + shares.others.len());
        // A bid for a shard that this member is giving up must not pass the member that asked for it.
        let leaving =
            holders.iter().filter(|(_, holder)| holder.as_ref() == Some(&shares.own_client));
        let leaving: BTreeSet<_> = leaving.map(|(shard, _)| *shard).collect();
        let arrival =
            |shard| if leaving.contains(&shard) { Instant::now() } else { need.healthy_since };
        self.queue_for(candidates.choose(most, need.room), arrival);
        let longest = LONGEST_PAUSE.max(PAUSE_FOR_EACH * self.count);
        self.next_survey = Some(Instant::now() + doubled(FIRST_PAUSE, self.rounds, longest));
        self.rounds = self.rounds.saturating_add(1);
        let had_unworked = std::mem::replace(&mut self.had_unworked, has_unworked);
        has_unworked || had_unworked
    }

    /// A bid ends only when two surveys in a row leave it out. A released shard is granted for a moment to queued members
    /// that have just reached their quota, and a survey can mistake one of those for its worker.
    fn queue_for(&mut self, chosen: Vec<u32>, arrival: impl Fn(u32) -> Instant) {
        let mut former = std::mem::take(&mut self.standing);
        for &shard in &chosen {
            let handle = former.remove(&shard).unwrap_or_else(|| {
                let lock = self.role.lock(shard).arrived_at(arrival(shard));
                let won = self.persistence.acquire(lock);
                let (bid, handle) = abortable(won.map_ok(move |guard| (shard, guard)).boxed());
                self.bids.push(bid);
                handle
            });
            self.standing.insert(shard, handle);
        }
        for shard in std::mem::replace(&mut self.last_chosen, chosen) {
            self.standing.extend(former.remove_entry(&shard));
        }
        former.values().for_each(AbortHandle::abort);
    }

    /// It is safe to cancel.
    pub(super) async fn next(&mut self) -> Result<Event> {
        loop {
            let bid = tokio::select! {
                biased;
                Some(bid) = self.bids.next() => bid,
                holders = &mut self.survey => return holders.map(Event::Surveyed),
                _ = timeout_at(self.next_survey, pending::<()>()) => return Ok(Event::Due),
            };
            if let Ok(won) = bid {
                let (shard, guard) = won?;
                self.standing.remove(&shard);
                return Ok(Event::Won(shard, guard));
            }
        }
    }
}

async fn holders_of(role: &Role, shards: Vec<u32>) -> Result<Holders> {
    let inspect = |shard| async move {
        let info = role.client.inspect(role.key_of(shard)).await?;
        let holder = info.and_then(|info| info.holders.into_iter().next());
        Ok((shard, holder.map(|holder| holder.origin().map_or("", |it| it.client).to_owned())))
    };
    stream::iter(shards).map(inspect).buffered(AT_ONCE).try_collect().await
}

/// The shards worth queueing for, likeliest first. Among equals, those that have a bid keep it, and the rest come in a random order.
struct Candidates {
    free: Vec<u32>,
    /// Their holder is a member that has died or is leaving, another program, or this member as it gives them up.
    orphaned: Vec<u32>,
    /// Those that a member has beyond what it will keep.
    surplus: Vec<u32>,
}

impl Candidates {
    fn among(holders: &Holders, shares: &Shares, has_bid: impl Fn(u32) -> bool) -> Self {
        let mut held = BTreeMap::<_, Vec<u32>>::new();
        for (shard, client) in holders {
            held.entry(client.as_deref()).or_default().push(*shard);
        }
        let (mut free, mut orphaned, mut surplus) = (Vec::new(), Vec::new(), Vec::new());
        for (client, shards) in held {
            let members = || shares.others.iter().filter(|other| Some(&*other.client) == client);
            let keeps: usize = members().map(|other| other.keeps).sum();
            let has_several =
                members().count() + usize::from(client == Some(&shares.own_client)) > 1;
            let may_be_any = has_several || members().any(|other| other.has_failures);
            for (index, &shard) in shards.iter().enumerate() {
                // A member gives up its highest shards. Where several share a client, or work fails, any may go.
                let is_likely_kept = index < keeps;
                let kind = match (client, members().next()) {
                    (None, _) => &mut free,
                    (_, None) => &mut orphaned,
                    _ if !is_likely_kept || (may_be_any && shards.len() > keeps) => &mut surplus,
                    _ => continue,
                };
                kind.push((is_likely_kept, !has_bid(shard), env::random(), shard));
            }
        }
        let in_order = |mut ranked: Vec<(bool, bool, u32, u32)>| {
            ranked.sort_unstable();
            ranked.into_iter().map(|(.., shard)| shard).collect()
        };
        Self { free: in_order(free), orphaned: in_order(orphaned), surplus: in_order(surplus) }
    }

    fn unworked(&self) -> usize {
        self.free.len() + self.orphaned.len()
    }

    /// Gives up to `most` shards to bid for.
    ///
    /// The candidates outnumber that when many members start at once. All those members bid, so each needs only twice its
    /// `room`, and more bids would swamp the server. Orphaned shards are exempt, since they can expire long before the next survey.
    fn choose(self, most: usize, room: usize) -> Vec<u32> {
        let is_too_many = self.unworked() + self.surplus.len() > most;
        let few = if is_too_many { room * 2 } else { most };
        let (free, surplus) = (self.free.into_iter().take(few), self.surplus.into_iter().take(few));
        free.chain(self.orphaned).chain(surplus).take(most).collect()
    }
}

#[cfg(test)]
mod tests {
    use lockattr_tests::ms;
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::api::Client;
    use crate::roles::shares::Other;

    #[test]
    fn free_shards_come_first_then_the_dead_s_and_a_fair_share_is_left_alone() {
        let clients = ["fair", "over", "fair", "over", "over", "dead", "", "fair"];
        let holders = (0..).zip(clients.map(|client| (!client.is_empty()).then(|| client.into())));
        let other =
            |client: &str, keeps| Other { client: client.into(), keeps, has_failures: false };
        let others = vec![other("fair", 3), other("over", 2)];
        let shares = Shares { own: 3, own_client: "own".into(), others };
        let candidates = Candidates::among(&holders.collect(), &shares, |_| false);
        assert_eq!(candidates.choose(FEW_BIDS, 1), [6, 5, 4]);
    }

    #[test]
    fn among_too_many_shards_it_keeps_a_few_bids_unless_their_holder_is_dead() {
        let other = Other { client: "member".into(), keeps: 0, has_failures: false };
        let shares = Shares { own: 2, own_client: "own".into(), others: vec![other] };
        let chosen = |holder: Option<&str>, count| {
            let holders = (0..count).map(|shard| (shard, holder.map(Into::into))).collect();
            let mut chosen = Candidates::among(&holders, &shares, |shard| shard < 4).choose(10, 2);
            chosen.sort_unstable();
            chosen
        };
        for holder in [None, Some("member")] {
            assert_eq!(chosen(holder, 10).len(), 10);
            assert_eq!(chosen(holder, 1000), [0, 1, 2, 3]);
        }
        assert_eq!(chosen(Some("dead"), 1000).len(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_bid_outlasts_one_survey_that_shows_its_shard_with_a_member() {
        let other = Other { client: "member".into(), keeps: 1, has_failures: false };
        let shares = Shares { own: 1, own_client: "own".into(), others: vec![other] };
        let (need, mut is_won) =
            (Need { room: 1, wants: 1, healthy_since: Instant::now() }, Vec::new());
        for surveys in [&["leaver", "member"][..], &["leaver", "member", "member"]] {
            let (client, persistence) = (Client::in_memory(), Persistence::default());
            let role = client.shards("k", 1);
            let held = client.lock("k:0").acquire().await.unwrap();
            let mut search = Search::new(&role, &persistence, 1);
            for holder in surveys {
                search.bid(&vec![(0, Some(holder.to_string()))], &shares, need);
                assert!(matches!(search.next().await, Ok(Event::Due)));
            }
            held.release().await.unwrap();
            is_won.push(matches!(search.next().await, Ok(Event::Won(0, _))));
        }
        assert_eq!(is_won, [true, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_bid_passes_later_comers_unless_its_member_is_giving_the_shard_up() {
        let shares = Shares { own: 1, own_client: "own".into(), others: Vec::new() };
        let mut is_won = Vec::new();
        for holder in ["dead", "own"] {
            let (client, persistence) = (Client::in_memory(), Persistence::default());
            let role = client.shards("k", 1);
            let held = client.lock("k:0").acquire().await.unwrap();
            let need = Need { room: 1, wants: 1, healthy_since: Instant::now() };
            sleep(ms(10)).await;
            let _rival = tokio::spawn(client.lock("k:0").acquire());
            sleep(ms(10)).await;
            let mut search = Search::new(&role, &persistence, 1);
            search.bid(&vec![(0, Some(holder.into()))], &shares, need);
            assert!(matches!(search.next().await, Ok(Event::Due)));
            held.release().await.unwrap();
            is_won.push(matches!(timeout(ms(50), search.next()).await, Ok(Ok(Event::Won(0, _)))));
        }
        assert_eq!(is_won, [true, false]);
    }

    #[tokio::test]
    async fn it_takes_two_surveys_to_show_that_a_dead_member_s_shard_has_a_worker() {
        let other = Other { client: "member".into(), keeps: 1, has_failures: false };
        let shares = Shares { own: 0, own_client: "own".into(), others: vec![other] };
        let (role, persistence) = (Client::in_memory().shards("k", 1), Persistence::default());
        let mut search = Search::new(&role, &persistence, 1);
        let need = Need { room: 1, wants: 0, healthy_since: Instant::now() };
        let survey = |holder: &str| search.bid(&vec![(0, Some(holder.into()))], &shares, need);
        assert_eq!(["dead", "member", "member"].map(survey), [true, true, false]);
    }
}
