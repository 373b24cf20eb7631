//! The shards whose work has failed in this member, and when it tries for more again. It has no I/O.
//!
//! A failed shard counts towards the member's quota, so it asks nobody for another. It tests its health by
//! forgetting one at a time, ever more rarely. Once new work has gone well, it forgets them all.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::types::time::doubled;

/// Each test leaves one shard without a worker for about a second, if it fails.
const FIRST_TEST: Duration = Duration::from_secs(5);
const RAREST_TEST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Failures {
    shards: BTreeSet<u32>,
    /// The one that the last test forgot.
    on_trial: Option<u32>,
    last_failure: Option<Instant>,
    tests: u32,
    next_test: Option<Instant>,
}

impl Failures {
    pub(super) fn shards(&self) -> &BTreeSet<u32> {
        &self.shards
    }

    pub(super) fn failed(&mut self, shard: u32, now: Instant) {
        // A test may be given another shard than it forgot, and must not lower the count if that fails.
        let on_trial = self.on_trial.take();
        if !self.shards.insert(shard) {
            self.shards.extend(on_trial);
        }
        self.last_failure = Some(now);
        self.next_test.get_or_insert(now + doubled(FIRST_TEST, self.tests, RAREST_TEST));
    }

    /// Work that `began` then has gone well.
    pub(super) fn succeeded(&mut self, shard: u32, began: Instant) {
        self.shards.remove(&shard);
        if self.last_failure.is_some_and(|last| last <= began) {
            *self = Self::default();
        }
    }

    /// Forgets one failure if a test is due. A shard that the member `still_has` is being tested anyway.
    pub(super) fn test(&mut self, still_has: impl Fn(u32) -> bool, now: Instant) {
        if self.next_test.take_if(|due| *due <= now).is_none() {
            return;
        }
        if let Some(gone) = self.shards.iter().copied().find(|shard| !still_has(*shard)) {
            self.shards.remove(&gone);
            self.on_trial = Some(gone);
            self.tests += 1;
        }
        let pause = doubled(FIRST_TEST, self.tests, RAREST_TEST);
        self.next_test = (!self.shards.is_empty()).then(|| now + pause);
    }
}

#[cfg(test)]
mod tests {
    use lockattr_tests::ms;

    use super::*;

    #[test]
    fn tests_grow_rarer_and_one_that_succeeds_clears_all() {
        let (mut failures, start) = (Failures::default(), Instant::now());
        let at = |seconds: u64| start + ms(seconds * 1000);
        (0..8).for_each(|shard| failures.failed(shard, start));
        let mut tested = Vec::new();
        for second in 1..200 {
            failures.test(|_| false, at(second));
            if failures.shards().len() < 8 {
                tested.push(second);
                failures.failed(7, at(second));
            }
        }
        assert_eq!(tested, [5, 15, 35, 75, 135, 195]);
        failures.succeeded(9, at(100));
        assert_eq!(failures.shards().len(), 8, "that work began before the last failure");
        failures.succeeded(9, at(196));
        assert!(failures.shards().is_empty());
    }
}
