//! What a client's builder says about its backend.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::timing::MAX_CONNECTION_AGE;
use super::{Credentials, Provider};
use crate::types::key::Prefix;

/// The format of locks in Redis. All users of one key must agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Every kind of lock, in arrival order. It also excludes plain `SET NX PX` token locks.
    #[default]
    Native,
    /// Redisson's `RLock`, to share locks with JVM services. It has no `read`, no `permits` and no
    /// order among waiters.
    Redisson,
}

#[cfg(feature = "__rustls")]
#[derive(Clone, Default)]
pub(crate) struct Certificates {
    /// In PEM, as is `identity`.
    pub(crate) roots: Option<Vec<u8>>,
    /// A certificate chain and its private key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
    pub(crate) server_name: Option<String>,
}

#[cfg(feature = "__rustls")]
impl Certificates {
    pub(super) fn is_any(&self) -> bool {
        self.roots.is_some() || self.identity.is_some() || self.server_name.is_some()
    }
}

/// Far above any healthy round trip, and a third of the default `wait`.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(86_400);

/// The timeouts that a builder or a URL has set.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timeouts {
    pub(crate) io: Option<Duration>,
    pub(crate) connect: Option<Duration>,
}

impl Timeouts {
    pub(crate) fn io(self) -> Duration {
        self.io.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(crate) fn connect(self) -> Duration {
        self.connect.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(crate) fn are_in_range(self) -> bool {
        TIMEOUTS.contains(&self.io()) && TIMEOUTS.contains(&self.connect())
    }

    /// Takes those that are not set yet from `other`.
    pub(super) fn fill(&mut self, other: Self) {
        *self = Self { io: self.io.or(other.io), connect: self.connect.or(other.connect) };
    }

    /// Reads the value of the URL's option `name`. The message leaves it out, since any part of a
    /// bad URL may be a password.
    pub(super) fn parse(name: &str, text: &str) -> Result<Duration, String> {
        // A bare number is seconds, as in libpq.
        let has_unit = text.trim_end().ends_with(char::is_alphabetic);
        let text = if has_unit { text.to_owned() } else { format!("{text}s") };
        lockattr_duration::parse(&text)
            .ok()
            .filter(|timeout| TIMEOUTS.contains(timeout))
            .ok_or_else(|| {
                format!("the URL's `{name}` must be like `5s` or `500ms`, from 1 ms to a day")
            })
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) urls: Vec<String>,
    pub(crate) is_quorum: bool,
    pub(crate) prefix: Option<String>,
    pub(crate) hides_keys: bool,
    pub(crate) protocol: Protocol,
    pub(crate) timeouts: Timeouts,
    pub(crate) connection_age: Duration,
    pub(crate) replicas: Option<usize>,
    pub(crate) allows_eviction: bool,
    pub(crate) installs_schema: bool,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) provider: Option<Arc<Provider>>,
    #[cfg(feature = "sentinel")]
    pub(crate) sentinel_credentials: Option<Credentials>,
    #[cfg(feature = "__rustls")]
    pub(crate) tls: Certificates,
}

impl Settings {
    pub(crate) fn prefix(&self) -> Prefix {
        Prefix::new(self.prefix.as_deref().unwrap_or_default(), self.hides_keys)
    }

    pub(crate) fn new(urls: Vec<String>, is_quorum: bool) -> Self {
        Self {
            urls,
            is_quorum,
            prefix: None,
            hides_keys: false,
            protocol: Protocol::Native,
            timeouts: Timeouts::default(),
            connection_age: MAX_CONNECTION_AGE,
            replicas: None,
            allows_eviction: false,
            installs_schema: true,
            credentials: None,
            provider: None,
            #[cfg(feature = "sentinel")]
            sentinel_credentials: None,
            #[cfg(feature = "__rustls")]
            tls: Certificates::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_timeout_reads_back_in_either_unit(ms in 1..=86_400_000_u64) {
            let seconds = format!("{}.{:03}", ms / 1000, ms % 1000);
            for text in [format!("{ms}ms"), format!("{seconds}s"), seconds] {
                prop_assert_eq!(Timeouts::parse("t", &text), Ok(Duration::from_millis(ms)));
            }
        }

        #[test]
        fn any_text_is_refused_or_in_range(text in "[0-9.]{0,30}(m?s)?|[-+0-9.eEinfms]{0,8}|\\PC{0,8}") {
            if let Ok(timeout) = Timeouts::parse("t", &text) {
                prop_assert!(TIMEOUTS.contains(&timeout) && !text.contains(['-', '+']));
            }
        }
    }
}
