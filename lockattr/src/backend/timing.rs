//! The timing that every store shares: one estimate of the round trip, and one back-off.

use std::time::Duration;

use crate::env;
use crate::types::time::doubled;

/// No connection is used for longer. The strictest firewalls forget an idle one after 30 s.
pub(crate) const MAX_CONNECTION_AGE: Duration = Duration::from_secs(25);

/// The pause between dials that no request waits for. It gives several tries within a connection's age.
pub(crate) fn dial_again(age: Duration) -> Duration {
    env::jitter(age / 5)
}

/// The least silence after which a request is sent again on another connection. By then TCP has made
/// its own first retransmission, on Linux.
pub(crate) const SILENCE: Duration = Duration::from_millis(200);

/// The first pause after a failure. It spans a few ticks of tokio's timer, so that jitter has an effect.
const FIRST_PAUSE: Duration = Duration::from_millis(5);

/// With this pause between dials, a server that has come back is found within half an I/O timeout.
pub(crate) const LONGEST_DIAL_PAUSE: Duration = Duration::from_millis(500);

/// The pause after this many failures in a row. The first may only have met a stale connection, so it has none.
pub(crate) fn back_off(failures: u32, longest: Duration) -> Duration {
    let pause = |rounds| env::jitter(doubled(FIRST_PAUSE, rounds, longest));
    failures.checked_sub(2).map_or(Duration::ZERO, pause)
}

/// A moving average of the time from a request to its reply.
#[derive(Clone, Copy, Default)]
pub(crate) struct RoundTrip(Option<Duration>);

impl RoundTrip {
    /// One slow reply says little of the next, so it counts for a quarter.
    pub(crate) fn record(&mut self, took: Duration) {
        self.0 = Some(self.0.map_or(took, |old| (old * 3 + took) / 4));
    }

    pub(crate) fn is_known(self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn get(self) -> Duration {
        self.0.unwrap_or_default()
    }

    /// How long a reply may take before the server counts as silent: `least`, or more on a slow link.
    pub(crate) fn silence(self, least: Duration) -> Duration {
        least.max(self.get() * 3)
    }
}

#[cfg(test)]
mod tests {
    use lockattr_tests::ms;

    use super::*;

    #[test]
    fn the_back_off_spares_the_first_failure_and_then_doubles_up_to_its_bound() {
        for (failures, most) in [(0, 0), (1, 0), (2, 5), (3, 10), (8, 320), (9, 500), (99, 500)] {
            let pause = back_off(failures, LONGEST_DIAL_PAUSE);
            assert!((ms(most) * 3 / 4..=ms(most)).contains(&pause), "{failures}: {pause:?}");
        }
    }

    #[test]
    fn a_slow_link_may_be_silent_for_longer_and_one_slow_reply_is_soon_forgotten() {
        let mut round_trip = RoundTrip::default();
        assert_eq!(round_trip.silence(SILENCE), SILENCE);
        let silences = [400, 0, 0].map(|took| {
            round_trip.record(ms(took));
            round_trip.silence(SILENCE)
        });
        assert_eq!(silences, [1200, 900, 675].map(ms));
    }
}
