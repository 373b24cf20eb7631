//! Which waits in a survey can never end, and which of them to choose. It has no I/O.
//!
//! A wait is *stuck* if it could not enter even once every holder had left that is not itself behind
//! a stuck wait. So a semaphore with one permit that will come free holds nobody up for good. A wait
//! also cannot pass the head of the queue, which is how a queued writer holds up a reader.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::note::Note;
use super::survey::Survey;
use crate::types::info::{Holder, Waiter};
use crate::types::key::Key;
use crate::types::options::Limit;

/// Waits, by their index in the survey.
type Waits = BTreeSet<usize>;

pub(super) struct Graph<'a> {
    survey: &'a Survey,
    /// Each key's holders, with the waits that each is behind.
    held: BTreeMap<&'a Key, Vec<(&'a Holder, Vec<usize>)>>,
    /// For each wait, the keys that have a holder behind it.
    behind: Vec<BTreeSet<&'a Key>>,
    wanted_by: BTreeMap<&'a Key, Vec<usize>>,
}

/// A deadlock.
pub(super) struct Ring<'a> {
    /// The waits that hold each other up. The first is chosen.
    pub(super) members: Waits,
    /// A cycle from the chosen one: each wait, a key that it wants, and a holder that is behind the next.
    pub(super) steps: Vec<(&'a Note, &'a Key, &'a Holder)>,
    /// The tokens of every wait, holder and head of a queue that it rests on.
    pub(super) evidence: BTreeSet<String>,
}

impl<'a> Graph<'a> {
    pub(super) fn new(survey: &'a Survey) -> Self {
        let (mut waits_of, mut wanted_by) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<usize>>::new());
        for (index, note) in survey.notes.iter().enumerate() {
            let client = note.client();
            note.holds.iter().for_each(|(last, serial)| {
                waits_of.entry((client, *serial)).or_default().push((last, index))
            });
            note.wants.iter().for_each(|key| wanted_by.entry(key).or_default().push(index));
        }
        let (mut held, mut behind) =
            (BTreeMap::<_, Vec<_>>::new(), vec![BTreeSet::new(); survey.notes.len()]);
        for (key, lock) in &survey.locks {
            for holder in lock.holders() {
                let named = holder.origin().and_then(|of| waits_of.get(&(of.client, of.serial)));
                let named = named.into_iter().flatten().filter(|(last, _)| key <= *last);
                let mut waits: Vec<usize> = named.map(|(_, wait)| *wait).collect();
                waits.dedup();
                for wait in &waits {
                    behind[*wait].insert(key);
                }
                held.entry(key).or_default().push((holder, waits));
            }
        }
        Self { survey, held, behind, wanted_by }
    }

    /// Goes through the stuck waits in their order. Each is then taken to have ended, by its `wait` or
    /// by its own client's choice, so no later one is chosen for a cycle that it is on.
    pub(super) fn rings(&self, is_own: impl Fn(&Note) -> bool) -> Vec<Ring<'a>> {
        let (mut stuck, mut rings): (Waits, _) =
            ((0..self.survey.notes.len()).collect(), Vec::new());
        self.settle(&mut stuck, (0..self.survey.notes.len()).collect());
        while let Some(&first) = stuck.first() {
            if is_own(&self.survey.notes[first]) {
                rings.extend(self.ring(first, &stuck));
            }
            stuck.remove(&first);
            self.settle(&mut stuck, self.held_up_by(first).collect());
        }
        rings
    }

    /// `None` if the wait is only stuck behind a deadlock of others.
    fn ring(&self, chosen: usize, stuck: &Waits) -> Option<Ring<'a>> {
        let ahead = reach(chosen, stuck, |wait| self.edges(wait).map(|(next, ..)| next).collect());
        let ahead = ahead.contains_key(&chosen).then(|| ahead.into_keys().collect())?;
        let mut members: Waits =
            reach(chosen, &ahead, |wait| self.held_up_by(wait).collect()).into_keys().collect();
        let all = members.clone();
        self.settle(&mut members, all);

        // Searched backwards, each wait is found from the next on the way round.
        let next_of = reach(chosen, &members, |wait| self.held_up_by(wait).collect());
        let (mut steps, mut wait) = (Vec::new(), chosen);
        while steps.is_empty() || wait != chosen {
            let next = *next_of.get(&wait)?;
            let (_, key, holder) = self.edges(wait).find(|(to, ..)| *to == next)?;
            steps.push((&*self.survey.notes[wait], key, holder));
            wait = next;
        }
        let mut evidence = BTreeSet::new();
        for note in members.iter().map(|wait| &self.survey.notes[*wait]) {
            evidence.insert(note.token.to_string());
            for key in &note.wants {
                let rests_on_head = !self.leaves_no_room(key, note.limit, &members);
                let head = self.stricter_head(note, key).filter(|_| rests_on_head);
                let parties = self.holders(key, &members).chain(head.map(|head| &head.0));
                evidence.extend(parties.filter_map(|party| party.token.clone()));
            }
        }
        Some(Ring { members, steps, evidence })
    }

    /// Takes out of `stuck` those of `doubted` that are not, and then those whom they held up.
    fn settle(&self, stuck: &mut Waits, mut doubted: Waits) {
        while !doubted.is_empty() {
            for wait in std::mem::take(&mut doubted) {
                if stuck.contains(&wait) && !self.is_held_up(&self.survey.notes[wait], stuck) {
                    stuck.remove(&wait);
                    doubted.extend(self.held_up_by(wait));
                }
            }
        }
    }

    fn is_held_up(&self, note: &Note, stuck: &Waits) -> bool {
        note.wants.iter().all(|key| {
            let limit = self.stricter_head(note, key).map_or(note.limit, |head| head.0.limit);
            self.leaves_no_room(key, limit, stuck)
        })
    }

    /// Whether the holders that are behind `stuck` waits keep out an ask with this `limit`.
    fn leaves_no_room(&self, key: &Key, mut limit: Limit, stuck: &Waits) -> bool {
        self.holders(key, stuck).zip(1..).any(|(holder, count)| {
            limit = limit.min(holder.limit);
            count >= limit.0
        })
    }

    fn stricter_head(&self, note: &Note, key: &Key) -> Option<&'a Waiter> {
        self.survey.locks.get(key)?.queue().first().filter(|head| head.0.limit < note.limit)
    }

    /// The key's holders that are behind one of `waits`.
    fn holders(&self, key: &Key, waits: &Waits) -> impl Iterator<Item = &'a Holder> {
        let holders = self.held.get(key).into_iter().flatten();
        holders
            .filter(|(_, before)| before.iter().any(|wait| waits.contains(wait)))
            .map(|(holder, _)| *holder)
    }

    /// The waits that this one waits for, each with the key and the holder between.
    fn edges(&self, wait: usize) -> impl Iterator<Item = (usize, &'a Key, &'a Holder)> {
        self.survey.notes[wait].wants.iter().flat_map(|key| {
            let holders = self.held.get(key).into_iter().flatten();
            holders.flat_map(move |(holder, before)| {
                before.iter().map(move |next| (*next, key, *holder))
            })
        })
    }

    fn held_up_by(&self, wait: usize) -> impl Iterator<Item = usize> {
        self.behind[wait].iter().filter_map(|key| self.wanted_by.get(key)).flatten().copied()
    }
}

/// The waits among `within` that steps from `start` lead to, each with the one that it was first found from.
fn reach(
    start: usize,
    within: &Waits,
    steps: impl Fn(usize) -> Vec<usize>,
) -> BTreeMap<usize, usize> {
    let (mut found, mut open) = (BTreeMap::new(), VecDeque::from([start]));
    while let Some(from) = open.pop_front() {
        for wait in steps(from).into_iter().filter(|wait| within.contains(wait)) {
            found.entry(wait).or_insert_with(|| {
                open.push_back(wait);
                from
            });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::types::info::LockInfo;

    /// Client `aa` holds `x` and waits to read `y`, where a writer is queued. Client `bb` holds `y` and waits for `x`.
    fn evidence(y_is_held_with: Limit, writer: &str) -> BTreeSet<String> {
        let token = |client, serial| format!("lockattr2:{client}:{serial},5:7:h:f");
        let note = |client, holds: &str, wants: &str, limit| {
            let (holds, wants) = (vec![(holds.into(), 1)], vec![wants.into()]);
            Arc::new(Note { ends: 0, token: token(client, 2).into(), limit, holds, wants })
        };
        let lock = |client, limit, queue| {
            let holders = vec![Holder::new(Some(&token(client, 1)), None, limit)];
            LockInfo { holders, queue, ..LockInfo::free() }
        };
        let queue = vec![Waiter::new(&token(writer, 1), Limit::EXCLUSIVE)];
        let (x, y) = (lock("aa", Limit::EXCLUSIVE, Vec::new()), lock("bb", y_is_held_with, queue));
        let survey = Survey {
            notes: vec![note("aa", "x", "y", Limit::READ), note("bb", "y", "x", Limit::EXCLUSIVE)],
            locks: [("x".into(), x), ("y".into(), y)].into(),
            ..Survey::default()
        };
        Graph::new(&survey).rings(|_| true).remove(0).evidence
    }

    /// A ring is broken only once two surveys give the same evidence, and the head of a queue can keep changing.
    #[test]
    fn the_head_of_a_queue_is_evidence_only_if_the_ring_rests_on_it() {
        assert_eq!(evidence(Limit::EXCLUSIVE, "cc"), evidence(Limit::EXCLUSIVE, "dd"));
        assert_ne!(evidence(Limit::READ, "cc"), evidence(Limit::READ, "dd"));
    }
}
