//! What a server has said of itself, and whether it may then be given new locks.
//!
//! Each new connection asks. A server that cannot say, as behind a proxy or for a user who may not run
//! `INFO`, is taken to be sound and to have no replica. Renewals and releases always go through.

use std::time::Duration;

use redis::InfoDict;
use tokio::time::Instant;

use super::request::Purpose;
use crate::types::error::LockError;

/// For how long after a restart no lock is granted. Holders reconnect and find their keys gone within
/// the first half, and what their bodies had sent has the second half to land.
const RESTART_PAUSE: Duration = Duration::from_secs(2);

/// A server's uptime includes the time that it took to load its data, during which no holder could ask it.
/// Only a restart that is older than this is surely known to them all.
const LONGEST_LOAD: Duration = Duration::from_secs(600);

/// For how long a reading is used. A replica reports to its primary this often.
pub(super) const FRESH: Duration = Duration::from_secs(1);

/// For this long after an address has answered `INFO`, it is not taken for a proxy's. No connection lasts as long.
const SAME_SERVER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Health {
    /// It changes with each start of the server.
    run_id: Option<String>,
    /// When a new connection last read that.
    identified: Option<Instant>,
    paused_until: Option<Instant>,
    /// The policy by which it evicts keys, if it does and the user has not accepted that.
    eviction: Option<String>,
    /// When its replicas were last counted.
    pub(super) counted: Option<Instant>,
}

/// What one reply to `INFO` says of the server's start.
pub(super) struct Start {
    /// It has restarted since the last reply.
    pub(super) is_new: bool,
    pub(super) is_loading: bool,
}

impl Health {
    /// Takes in a new connection's reply to `INFO`, which is empty if there is none.
    pub(super) fn read(&mut self, info: &str, allows_eviction: bool, now: Instant) -> Start {
        let fields = InfoDict::new(info);
        let has_limit = fields.get::<u64>("maxmemory").is_some_and(|bytes| bytes > 0);
        let policy = fields.get::<String>("maxmemory_policy");
        self.eviction =
            policy.filter(|policy| has_limit && policy != "noeviction" && !allows_eviction);
        self.note_restart(&fields, now)
    }

    fn note_restart(&mut self, fields: &InfoDict, now: Instant) -> Start {
        let run_id = fields.get::<String>("run_id");
        self.identified = run_id.is_some().then_some(now);
        let is_new = self.run_id.is_some() && run_id.is_some() && run_id != self.run_id;
        // Holders cannot ask a server that is loading, so the restart ends only with the loading.
        let is_loading = fields.get::<u8>("loading") == Some(1);
        let uptime = Duration::from_secs(fields.get("uptime_in_seconds").unwrap_or(0));
        if is_new && (is_loading || uptime < LONGEST_LOAD) {
            self.paused_until = Some(now + RESTART_PAUSE);
        }
        if !is_loading {
            self.run_id = run_id.or(self.run_id.take());
        }
        Start { is_new, is_loading }
    }

    pub(super) fn has_answered_lately(&self, now: Instant) -> bool {
        self.identified.is_some_and(|identified| now < identified + SAME_SERVER)
    }

    pub(super) fn is_count_stale(&self, now: Instant) -> bool {
        self.counted.is_none_or(|counted| now > counted + FRESH)
    }

    /// Too few replicas have acknowledged a write, so one may have gone.
    pub(super) fn doubt_count(&mut self) {
        self.counted = None;
    }

    /// Why a request with this purpose must not be sent.
    pub(super) fn objection(&self, purpose: Purpose, now: Instant) -> Option<LockError> {
        match (purpose, &self.eviction) {
            (Purpose::Upkeep, _) => None,
            (Purpose::Inspection, _) => None,
            (Purpose::Grant, Some(policy)) => Some(LockError::config(format!(
                "the server evicts keys when it is full ({policy}), and a lock that is evicted has two holders: \
                 set its `maxmemory-policy` to `noeviction`, or accept that with `?eviction=allow`"
            ))),
            (Purpose::Grant, None) => self.paused_until.filter(|until| now < *until).map(|_| {
                LockError::unavailable(
                    "the server has restarted, and its former holders are being given time to stop",
                )
            }),
        }
    }
}

pub(super) fn live_replicas(info: &str) -> usize {
    info.lines().filter(|line| is_live_replica(line)).count()
}

/// Reads `slave0:ip=..,state=online,offset=..,lag=0`. A replica reports every second.
fn is_live_replica(line: &str) -> bool {
    let lag = line.split(',').find_map(|field| field.strip_prefix("lag=")?.parse::<u32>().ok());
    line.contains("state=online") && lag.is_some_and(|seconds| seconds <= 2)
}

#[cfg(test)]
mod tests {
    use lockattr_tests::ms;

    use super::*;

    /// For how many ms after the last of these readings, 500 ms apart, grants are refused.
    fn pause(readings: &[(&str, u64, u8)]) -> usize {
        let (mut health, mut now) = (Health::default(), Instant::now());
        for (run_id, uptime, loading) in readings {
            now += ms(500);
            let info = format!("run_id:{run_id}\nuptime_in_seconds:{uptime}\nloading:{loading}");
            health.read(&info, false, now);
        }
        assert!(health.objection(Purpose::Upkeep, now).is_none());
        (0..).take_while(|n| health.objection(Purpose::Grant, now + ms(*n)).is_some()).count()
    }

    #[test]
    fn the_pause_counts_from_when_a_restarted_server_could_first_answer() {
        assert_eq!(pause(&[("a", 0, 0), ("a", 1, 0)]), 0);
        assert_eq!(pause(&[("a", 9, 0), ("b", 1, 0)]), 2000);
        assert_eq!(pause(&[("a", 9, 0), ("b", 0, 0), ("b", 1, 0)]), 1500);
        assert_eq!(pause(&[("a", 9, 0), ("b", 30, 0)]), 2000);
        assert_eq!(pause(&[("a", 9, 0), ("b", 3600, 0)]), 0);
        assert_eq!(pause(&[("a", 9, 0), ("b", 29, 1), ("b", 30, 1), ("b", 30, 0)]), 2000);
    }
}
