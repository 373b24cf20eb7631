//! Which members are alive, judged by successive reads of the roster. It has no I/O.
//!
//! A member that has crashed seems to be there until its entry expires. So only an entry that is seen to be extended
//! proves that its member is alive.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::shares::Member;

/// An expiry that has moved by less may only show that two clocks differ in rate.
const DRIFT: Duration = Duration::from_millis(50);

/// What has been seen of one member's entry.
struct Sighting {
    /// The latest at which it ends, unless it is extended.
    ends_by: Instant,
    /// When it was last seen extended, if that was since the last member joined.
    extended: Option<Instant>,
}

/// Members are known by their numbers.
#[derive(Default)]
pub(super) struct Liveness {
    sightings: BTreeMap<u32, Sighting>,
    /// Each with the time that its entry must outlast, which takes an extension a whole `ttl` after it joined.
    newcomers: BTreeMap<u32, Instant>,
    pub(super) deaths: usize,
}

impl Liveness {
    /// Takes in the `members` that the server had at some time within `read`. Their entries last for one of `ttls`.
    pub(super) fn observe(
        &mut self,
        members: &[Member],
        read: Range<Instant>,
        ttls: Range<Duration>,
    ) {
        self.note_comings_and_goings(members, read.start, ttls);
        self.note_extensions(members, read);
    }

    pub(super) fn is_newcomer(&self, number: u32) -> bool {
        self.newcomers.contains_key(&number)
    }

    /// `None` unless that was since the last member joined.
    pub(super) fn last_seen_alive(&self, number: u32) -> Option<Instant> {
        self.sightings.get(&number)?.extended
    }

    fn note_comings_and_goings(&mut self, members: &[Member], now: Instant, ttls: Range<Duration>) {
        let present: BTreeMap<_, _> =
            members.iter().map(|it| (it.card.number, it.time_left)).collect();
        // The entry of a member that leaves is released with most of its time left.
        let has_expired = |last: &Sighting| last.ends_by < now + ttls.start / 4;
        let gone = self.sightings.iter().filter(|(number, _)| !present.contains_key(number));
        self.deaths += gone.filter(|(_, last)| has_expired(last)).count();
        if !self.sightings.is_empty() {
            let proven_at = now + ttls.end * 2;
            let joined = present.keys().filter(|number| !self.sightings.contains_key(number));
            self.newcomers.extend(joined.map(|number| (*number, proven_at)));
        }
        self.newcomers.retain(|number, proven_at| {
            present.get(number).is_some_and(|left| now + *left < *proven_at)
        });
    }

    fn note_extensions(&mut self, members: &[Member], read: Range<Instant>) {
        if members.iter().any(|member| !self.sightings.contains_key(&member.card.number)) {
            self.sightings.clear();
        }
        let sighting = |member: &Member| {
            let ends_by = read.end + member.time_left;
            let sighting = match self.sightings.get(&member.card.number) {
                None => Sighting { ends_by, extended: None },
                Some(last) if read.start + member.time_left > last.ends_by + DRIFT => {
                    Sighting { ends_by, extended: Some(read.end) }
                }
                Some(last) => Sighting { ends_by: ends_by.min(last.ends_by), ..*last },
            };
            (member.card.number, sighting)
        };
        self.sightings = members.iter().map(sighting).collect();
    }
}
