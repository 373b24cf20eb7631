//! A server that comes back empty. Its former holders stop within 1 s, and the clients that knew it take
//! no lock for 2 s. So no body from before the restart is polled once such a client's body has started.

use std::time::Duration;

use lockattr::Lease;
use simulated_system::reached;

use super::Witness;
use crate::scenario::{at_least, ms};

const NOTICED_WITHIN: Duration = ms(1000);
const PAUSE: Duration = ms(2000);

/// A connection that a fault has silenced is replaced within this.
const RECONNECTING: Duration = ms(1500);

impl Witness {
    /// Whether the servers have the key that the body believes it holds.
    pub(super) fn has_key(&self, lease: &Lease) -> bool {
        self.world.time_left(lease.key(), lease.token()).is_some()
    }

    /// For a body that starts. The pause holds under any fault.
    pub(super) fn check_waited_for_restart(&self, lease: &Lease) {
        let (now, mut history) = (self.world.now(), self.world.history.borrow_mut());
        let first_entry = *history.first_entries.entry(self.process).or_insert(now);
        let Some(outage) = history.outage.clone() else { return };
        drop(history);
        let knew_the_server = first_entry < outage.start && self.world.scenario.reads_info();
        if knew_the_server && self.has_key(lease) {
            reached("a client takes a lock after a restart");
            self.check(now >= outage.end + at_least(PAUSE), || {
                format!("took a lock too soon after the restart at {:?}", outage.end)
            });
        }
    }

    /// For a body that is polled after one of its keys was removed or lost.
    pub(super) fn check_notices_restart(&self, lease: &Lease) {
        let history = self.world.history.borrow();
        let Some(outage) = history.outage.clone() else { return };
        let has_good_links =
            history.links_heal_at.is_zero() || history.links_heal_at + RECONNECTING < outage.start;
        let was_lost = |(key, at): &(String, Duration)| key == lease.key() && *at == outage.start;
        let is_from_before = self.began < outage.start
            && history.removals_since(outage.start).iter().any(was_lost)
            && !self.has_key(lease);
        drop(history);
        if has_good_links && is_from_before && self.world.now() < outage.end + PAUSE {
            reached("a body is polled after a restart has lost its key");
            self.check(self.world.now() <= outage.end + NOTICED_WITHIN, || {
                format!("is still polled after the restart at {:?}", outage.end)
            });
        }
    }
}
