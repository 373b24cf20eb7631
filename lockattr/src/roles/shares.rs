//! How many shards each member should have. It has no I/O.
//!
//! Members are ranked by a number that each draws for one role, and the spare shards go to the lowest. So the spare shards
//! of many roles spread over the processes. A join raises no share, and a leave lowers none.

use std::time::Duration;

use crate::types::info::Holder;

/// What a member says of itself, in the label of its read lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Card {
    pub(super) number: u32,
    pub(super) count: u32,
    /// How many shards' work has failed there lately.
    pub(super) failed: usize,
    /// It has queued for shards that other members have.
    pub(super) is_asking: bool,
}

impl Card {
    pub(super) fn label(self) -> String {
        let Self { number, count, failed, is_asking } = self;
        let asking = if is_asking { ", asking" } else { "" };
        format!("member {number}, {count} shards, {failed} failed{asking}")
    }

    fn parse(label: &str) -> Option<Self> {
        let mut parts = label.split(", ");
        Some(Self {
            number: parts.next()?.strip_prefix("member ")?.parse().ok()?,
            count: parts.next()?.strip_suffix(" shards")?.parse().ok()?,
            failed: parts.next()?.strip_suffix(" failed")?.parse().ok()?,
            is_asking: parts.next() == Some("asking"),
        })
    }
}

/// One entry of the roster.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) card: Card,
    pub(super) client: String,
    /// The order in which one client made its entries.
    pub(super) serial: u64,
    pub(super) time_left: Duration,
}

impl Member {
    pub(super) fn of(holder: &Holder) -> Option<Self> {
        let origin = holder.origin()?;
        Some(Self {
            card: Card::parse(holder.label()?)?,
            client: origin.client.into(),
            serial: origin.serial,
            time_left: holder.time_left()?,
        })
    }
}

/// Each one's quota, for cards in the order of their numbers.
///
/// The members with the fewest failures also stand in for the others' failed shards.
pub(super) fn quotas(cards: &[Card]) -> Vec<usize> {
    let fewest = cards.iter().map(|card| card.failed).min().unwrap_or(0);
    let stand_ins = cards.iter().filter(|card| card.failed == fewest).count();
    let spare: usize = cards.iter().map(|card| card.failed).filter(|failed| *failed > fewest).sum();
    let mut extras =
        (0..stand_ins).map(|index| spare.saturating_sub(index).div_ceil(stand_ins)).rev();
    let quota = |(rank, card): (usize, &Card)| {
        let count = card.count as usize;
        let share = count.saturating_sub(rank).div_ceil(cards.len());
        let extra = if card.failed == fewest { extras.next().unwrap_or(0) } else { 0 };
        (share + extra).min(count)
    };
    cards.iter().enumerate().map(quota).collect()
}

/// What one member makes of the roster.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Shares {
    pub(super) own: usize,
    pub(super) own_client: String,
    pub(super) others: Vec<Other>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Other {
    pub(super) client: String,
    /// How many shards it can be expected to keep.
    pub(super) keeps: usize,
    pub(super) has_failures: bool,
}

impl Shares {
    /// `members` are in the order of their numbers. `None` if `own` is not among them.
    pub(super) fn new(members: &[Member], own: u32) -> Option<Self> {
        let quotas = quotas(&members.iter().map(|member| member.card).collect::<Vec<_>>());
        let rank = members.iter().position(|member| member.card.number == own)?;
        let others = members.iter().zip(&quotas).filter(|(member, _)| member.card.number != own);
        let keeps = |(member, quota): (&Member, &usize)| Other {
            client: member.client.clone(),
            keeps: quota.saturating_sub(member.card.failed),
            has_failures: member.card.failed > 0,
        };
        Some(Self {
            own: quotas[rank],
            own_client: members[rank].client.clone(),
            others: others.map(keeps).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards(count: u32, failed: &[usize]) -> Vec<Card> {
        let card = |(number, failed): (u32, &usize)| Card {
            number,
            count,
            failed: *failed,
            is_asking: false,
        };
        (0..).zip(failed).map(card).collect()
    }

    #[test]
    fn shares_are_even_and_a_member_more_raises_none_of_the_others() {
        for (count, size) in (1..40).flat_map(|count| (2..12).map(move |size| (count, size))) {
            let with = quotas(&cards(count, &vec![0; size]));
            assert_eq!(with.iter().sum::<usize>(), count as usize);
            assert!(with[0] - with[size - 1] <= 1 && with.is_sorted_by(|a, b| a >= b));
            let without = quotas(&cards(count, &vec![0; size - 1]));
            for absent in 0..size {
                let mut others = with.clone();
                others.remove(absent);
                assert!(others.iter().zip(&without).all(|(with, without)| with <= without));
            }
        }
    }

    #[test]
    fn the_healthiest_stand_in_for_the_others() {
        assert_eq!(quotas(&cards(24, &[0, 8, 0])), [12, 8, 12]);
        assert_eq!(quotas(&cards(24, &[0, 7, 0])), [11, 8, 12]);
        assert_eq!(quotas(&cards(24, &[8, 8, 0])), [8, 8, 24]);
        assert_eq!(quotas(&cards(24, &[1, 1, 1])), [8, 8, 8], "one shard fails everywhere");
    }

    #[test]
    fn the_longest_card_is_not_cut_and_reads_back() {
        let card = Card { number: u32::MAX, count: 10_000, failed: 10_000, is_asking: true };
        assert_eq!(Card::parse(&crate::types::token::label(card.label()).unwrap()), Some(card));
    }
}
