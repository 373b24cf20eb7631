//! Shows this member on the roster, and reads who else is there.
//!
//! A member's entry is a read lock that its own task extends, so one that has crashed or hangs drops out within
//! seconds. A member that decides how many shards to give up counts only those that `liveness` has seen alive.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Role;
use super::liveness::Liveness;
use super::persist::Persistence;
use super::shares::{Card, Member, Shares, quotas};
use crate::api::Guard;
use crate::env;
use crate::types::error::Result;

/// An entry outlasts its member by this much, or by the role's `ttl` if that is less.
const ENTRY_TTL: Duration = Duration::from_secs(5);

/// Shards that were given up to a member that then died wait this long at most.
const ASKING_TTL: Duration = Duration::from_secs(2);

/// While nothing changes. A dead member's shards are to be taken within 1 s of its lease's end, the search included.
const READ_EVERY: Duration = Duration::from_millis(700);

/// While a member asks, all together read the roster about this often, and none more often than `QUICKEST`.
const BETWEEN_READS: Duration = Duration::from_millis(12);
const QUICKEST: Duration = Duration::from_millis(100);

/// Reads are quick for this long after a change. An asker that gets nothing then costs little.
const QUICK_FOR: Duration = Duration::from_secs(3);

/// What the roster tells the rest of a member.
#[derive(Clone, Default)]
pub(super) struct View {
    pub(super) shares: Shares,
    /// Its quota without the newcomers, who may be entries left by a member that keeps crashing.
    pub(super) cover: usize,
    /// How many members it has seen die.
    pub(super) deaths: usize,
    /// How many shards it may keep, if a member that is alive asks for some now.
    pub(super) keep: Option<usize>,
}

pub(super) struct Roster<'a> {
    role: &'a Role,
    persistence: &'a Persistence,
    key: String,
    /// Its own, with the card that it shows and when it was last extended.
    entry: Option<(Guard, Card, Instant)>,
    liveness: Liveness,
    /// The cards of the last read, and when they last differed from those before.
    cards: Vec<Card>,
    changed: Instant,
    /// The other count that was last warned of.
    disputed: Option<u32>,
}

impl<'a> Roster<'a> {
    pub(super) fn new(role: &'a Role, persistence: &'a Persistence) -> Self {
        Self {
            role,
            persistence,
            key: format!("{}:roster", role.key),
            entry: None,
            liveness: Liveness::default(),
            cards: Vec::new(),
            changed: Instant::now(),
            disputed: None,
        }
    }

    /// Shows the member's `card`, and publishes a view after each read. In an outage the last view stands.
    pub(super) async fn follow(
        &mut self,
        mut card: watch::Receiver<Card>,
        views: &watch::Sender<View>,
    ) -> Result<Infallible> {
        loop {
            let own = *card.borrow_and_update();
            self.show(own).await?;
            let (members, read) = self.read(own.count).await?;
            self.observe(&members, read);
            match Shares::new(&members, own.number) {
                Some(shares) => drop(views.send_replace(self.view(shares, own.number))),
                None => self.entry = None,
            }
            let pause = env::jitter(self.interval());
            // A new card is shown soon, but a card that keeps changing costs no more than quick reads do.
            sleep(pause.min(QUICKEST)).await;
            tokio::select! {
                biased;
                Ok(()) = card.changed() => {}
                () = sleep(pause.saturating_sub(QUICKEST)) => {}
            }
        }
    }

    /// By then the others have seen that this member has left, and have queued for its shards.
    pub(super) fn time_to_be_missed(&self) -> Duration {
        self.slowest_interval() * 3 / 2
    }

    pub(super) async fn leave(self) {
        if let Some((entry, ..)) = self.entry {
            // A release that fails is repeated in the background.
            let _ = entry.release().await;
        }
    }

    fn ttl(&self, is_asking: bool) -> Duration {
        let longest = if is_asking { ASKING_TTL } else { ENTRY_TTL };
        let ttl = self.role.ttl.or_else(|| self.role.client.default_ttl().ok());
        ttl.map_or(longest, |ttl| ttl.min(longest))
    }

    fn slowest_interval(&self) -> Duration {
        READ_EVERY.min(self.ttl(false) / 3)
    }

    fn is_anyone_asking(&self) -> bool {
        self.cards.iter().any(|card| card.is_asking)
    }

    fn interval(&self) -> Duration {
        if !self.is_anyone_asking() || self.changed.elapsed() > QUICK_FOR {
            return self.slowest_interval();
        }
        let members = u32::try_from(self.cards.len()).unwrap_or(u32::MAX);
        BETWEEN_READS.saturating_mul(members).max(QUICKEST).min(self.slowest_interval())
    }

    /// Extends the entry, or makes a new one. The old one stays until then, so that the member is never missed.
    async fn show(&mut self, card: Card) -> Result<()> {
        let (ttl, now) = (self.ttl(card.is_asking), Instant::now());
        let extends_every = if self.is_anyone_asking() { Duration::ZERO } else { ttl / 3 };
        if let Some((entry, shown, extended)) = &mut self.entry
            && *shown == card
        {
            if now >= *extended + extends_every && entry.extend(ttl).await.is_ok() {
                *extended = now;
            }
            if entry.is_held() {
                return Ok(());
            }
        }
        let lock = self.role.client.lock(&self.key).read().ttl(ttl).renew(false).wait_forever();
        let entry = self.persistence.stand(lock.name("(member)").label(card.label())).await?;
        self.entry = Some((entry, card, now));
        Ok(())
    }

    /// The members with this `count`, by number, and the span within which the server was asked.
    async fn read(&mut self, count: u32) -> Result<(Vec<Member>, Range<Instant>)> {
        let began = Instant::now();
        let info = self.persistence.repeat(|| self.role.client.inspect(&self.key)).await?;
        let all = info.iter().flat_map(|info| &info.holders).filter_map(Member::of);
        // Members with another count share out their shards among themselves, so none stays idle.
        let (mut members, strangers): (Vec<_>, Vec<_>) = all.partition(|it| it.card.count == count);
        self.dispute(count, strangers.iter().map(|member| member.card.count).max());
        // A member that is changing its card has two entries, and the later one counts.
        members.sort_unstable_by_key(|member| (member.card.number, u64::MAX - member.serial));
        members.dedup_by_key(|member| member.card.number);
        Ok((members, began..Instant::now()))
    }

    fn observe(&mut self, members: &[Member], read: Range<Instant>) {
        self.liveness.observe(members, read.clone(), self.ttl(true)..self.ttl(false));
        let cards: Vec<_> = members.iter().map(|member| member.card).collect();
        if cards != self.cards {
            self.changed = read.end;
        }
        self.cards = cards;
    }

    fn view(&self, shares: Shares, own: u32) -> View {
        let cover = self.quota_among(own, |card| !self.liveness.is_newcomer(card.number));
        View {
            cover: cover.max(shares.own),
            deaths: self.liveness.deaths,
            keep: self.keep(own),
            shares,
        }
    }

    /// Its quota among those who are known to be alive, if one of them has only just shown that it is asking.
    fn keep(&self, own: u32) -> Option<usize> {
        let seen_alive = |card: &Card| self.liveness.last_seen_alive(card.number);
        let is_asking_now = |card: &Card| {
            card.is_asking
                && card.number != own
                && seen_alive(card).is_some_and(|at| at.elapsed() < QUICKEST)
        };
        let is_wanted = self.cards.iter().any(is_asking_now);
        is_wanted.then(|| self.quota_among(own, |card| seen_alive(card).is_some()))
    }

    /// Its quota if it and the members that `counts` were alone.
    fn quota_among(&self, own: u32, counts: impl Fn(&Card) -> bool) -> usize {
        let cards = self.cards.iter().filter(|card| card.number == own || counts(card));
        let cards: Vec<_> = cards.copied().collect();
        cards
            .iter()
            .zip(quotas(&cards))
            .find(|(card, _)| card.number == own)
            .map_or(0, |(_, quota)| quota)
    }

    fn dispute(&mut self, ours: u32, theirs: Option<u32>) {
        let is_new = std::mem::replace(&mut self.disputed, theirs) != theirs;
        if let (true, Some(theirs), Some((entry, ..))) = (is_new, theirs, &self.entry) {
            let lease = (**entry).clone();
            env::report(move || {
                tracing::warn!(
                    key = lease.shown_key(),
                    template = "(member)",
                    "members disagree on the count of shards: this one has {ours}, and another {theirs}; \
                     each shard still has one worker, but the shares are uneven"
                );
            });
        }
    }
}
