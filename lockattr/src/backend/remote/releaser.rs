//! The only place that repeats a release. A line sends what is due here with its next request.
//!
//! A release is sent until the server confirms it, or the token would have expired anyway. A request
//! that was never answered can arrive after the release, and take the key again. So while such a
//! request is in doubt, the release is repeated a few times.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::store::Release;
use crate::env::ExitDelay;
use crate::types::receipt::Receipt;
use crate::types::telemetry::Site;
use crate::types::token::{self, Token};

/// The pauses between those repeats, in ms. Together they cover TCP's first four retransmissions.
const REPEATS: [u64; 6] = [25, 75, 200, 400, 800, 1600];

/// A stalled server runs a request in doubt when it wakes, and only then does its `ttl` start. A stall
/// that is longer than this has ended in a failover.
const LONGEST_STALL: Duration = Duration::from_secs(60);

/// So many releases block the server for a few ms.
const MAX_BATCH: usize = 1024;

pub(crate) struct PendingRelease {
    pub(crate) token: Token,
    /// For how long the token may last on the server.
    pub(crate) ttl: Duration,
    pub(crate) keep_until: Option<Instant>,
    /// A request with this token that was never answered.
    pub(crate) doubt: Option<Receipt>,
    pub(crate) watchers: Watchers,
}

/// Who is affected by how a release ends.
#[derive(Default)]
pub(crate) struct Watchers {
    pub(super) exit_delay: Option<ExitDelay>,
    /// It is named in a warning of the first failure.
    pub(super) site: Option<Site>,
}

impl PendingRelease {
    pub(crate) fn new(token: Token, ttl: Duration, doubt: Option<Receipt>) -> Self {
        Self { token, ttl, keep_until: None, doubt, watchers: Watchers::default() }
    }
}

struct Scheduled {
    release: PendingRelease,
    expiry: Instant,
    repeats: usize,
    /// An earlier sending may have arrived.
    may_have_run: bool,
}

#[derive(Default)]
pub(super) struct Releaser {
    /// By when they are due, then in the order in which they were added.
    unsent: BTreeMap<(Instant, u64), Scheduled>,
    added: u64,
    in_flight: Vec<Scheduled>,
}

impl Releaser {
    pub(super) fn add(&mut self, release: PendingRelease, now: Instant) {
        let is_in_doubt = release.doubt.as_ref().is_some_and(Receipt::may_still_arrive);
        let expiry = now + if is_in_doubt { release.ttl.max(LONGEST_STALL) } else { release.ttl };
        self.schedule(now, Scheduled { release, expiry, repeats: 0, may_have_run: false });
    }

    fn schedule(&mut self, due: Instant, scheduled: Scheduled) {
        self.added += 1;
        self.unsent.insert((due, self.added), scheduled);
    }

    /// A request in doubt has taken the key for the token with this `id`, so its release is repeated at once.
    /// False if no release of it is left.
    pub(super) fn hasten(&mut self, id: &str, now: Instant) -> bool {
        let is_it = |it: &Scheduled| it.repeats > 0 && token::id(&it.release.token.text) == id;
        let slot = self.unsent.iter().find(|(_, it)| is_it(it)).map(|(slot, _)| *slot);
        slot.and_then(|slot| self.unsent.remove(&slot)).map(|it| self.schedule(now, it)).is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.in_flight.is_empty()
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.unsent.first_key_value().map(|((due, _), _)| *due)
    }

    pub(super) fn send(&mut self, now: Instant) -> Vec<Release> {
        while self.in_flight.len() < MAX_BATCH
            && let Some(first) = self.unsent.first_entry().filter(|first| first.key().0 <= now)
        {
            let mut next = first.remove();
            // A request that has been answered by now cannot follow this release.
            next.release.doubt.take_if(|doubt| !doubt.may_still_arrive());
            self.in_flight.push(next);
        }
        let release = |Scheduled { release, .. }: &Scheduled| Release {
            token: release.token.clone(),
            keep: release.keep_until.map_or(Duration::ZERO, |until| until - now),
        };
        self.in_flight.iter().map(release).collect()
    }

    /// Gives each token's serial, and whether it may have held the key until its release.
    pub(super) fn confirmed(&mut self, were_held: &[bool], now: Instant) -> Vec<(u64, bool)> {
        let mut verdicts = Vec::new();
        for (sent, was_held) in std::mem::take(&mut self.in_flight).into_iter().zip(were_held) {
            let Scheduled { release, expiry, repeats, may_have_run } = sent;
            // A second sending finds no key if the first arrived, so it proves no loss.
            verdicts.push((release.token.serial, *was_held || may_have_run));
            if let Some(pause) = REPEATS.get(repeats).filter(|_| release.doubt.is_some()) {
                // A key that is being kept has another token by now, so a plain release spares it.
                let release = PendingRelease::new(release.token, release.ttl, release.doubt);
                let due = now + Duration::from_millis(*pause);
                self.schedule(
                    due,
                    Scheduled { release, expiry, repeats: repeats + 1, may_have_run },
                );
            }
        }
        verdicts
    }

    /// The request has failed, and may have run all the same if it `has_left`.
    pub(super) fn retry(&mut self, has_left: bool, now: Instant) {
        for mut failed in std::mem::take(&mut self.in_flight) {
            failed.may_have_run |= has_left;
            if now < failed.expiry {
                // It goes to the back, so that a long list is worked through.
                self.schedule(now, failed);
            }
        }
    }

    /// The server has refused the releases in flight for good.
    pub(super) fn give_up(&mut self) {
        self.in_flight.clear();
    }

    /// The site to warn of, if this is the first failure of a release in flight.
    pub(super) fn take_site(&mut self) -> Option<Site> {
        self.in_flight.iter_mut().filter_map(|sent| sent.release.watchers.site.take()).last()
    }

    /// The server is out of reach, so no runtime is to wait for these.
    pub(super) fn stop_watching(&mut self) {
        for Scheduled { release, .. } in self.unsent.values_mut() {
            release.watchers.exit_delay = None;
        }
    }
}
