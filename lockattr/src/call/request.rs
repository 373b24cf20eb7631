//! A call's options once they are checked.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::api::client::Core;
use crate::api::lock::Lock;
use crate::backend::{Key, Kind, Limit};
use crate::lease::watchdog;
use crate::types::error::{LockError, Result};
use crate::types::telemetry::Site;
use crate::types::util::{after, require_runtime};

const MAX_KEY_BYTES: usize = 4096;
pub(crate) const MAX_KEYS: usize = 10_000;
const MIN_TTL: Duration = Duration::from_millis(10);
const MAX_TTL: Duration = Duration::from_secs(30 * 86_400);

/// The options that last as long as the lease.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) site: &'static Site,
    pub(crate) ttl: Duration,
    pub(crate) limit: Limit,
    pub(crate) min_hold: Duration,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) renew: bool,
    pub(crate) finish_on_loss: bool,
    pub(crate) release_in_background: bool,
}

/// A valid call.
pub(crate) struct Request {
    pub(crate) core: Arc<Core>,
    /// Distinct and, unless they are segments, sorted.
    pub(crate) keys: Vec<Key>,
    /// Empty, or the number of each key, of which one is wanted.
    pub(crate) segments: Vec<u32>,
    pub(crate) began: Instant,
    pub(crate) wait: Wait,
    pub(crate) retry: Duration,
    pub(crate) policy: Policy,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Never,
    Until(Instant),
    Forever,
}

impl Request {
    pub(crate) fn refused(&self, error: LockError) -> LockError {
        self.policy.site.refused(&error, self.began.elapsed());
        error
    }

    /// Without a wait, each key gets one I/O timeout from now.
    pub(crate) fn deadline(&self, wait: Wait) -> Option<Instant> {
        match wait {
            Wait::Never if self.core.kind != Kind::Memory => {
                after(Instant::now(), self.core.io_timeout)
            }
            wait => wait.deadline(),
        }
    }
}

impl Wait {
    pub(crate) fn deadline(self) -> Option<Instant> {
        if let Self::Until(deadline) = self { Some(deadline) } else { None }
    }

    pub(crate) fn is_over(self) -> bool {
        self == Self::Never || self.deadline().is_some_and(|deadline| deadline <= Instant::now())
    }
}

impl Lock {
    pub(crate) fn request(self) -> Result<Request> {
        self.validate(Instant::now()).map_err(|error| {
            let error = self.keys.iter().take(1).fold(error, |error, key| error.for_key(key));
            self.policy.site.refused(&error, Duration::ZERO);
            error
        })
    }

    fn validate(&self, began: Instant) -> Result<Request> {
        let core = self.client.as_ref().map_err(LockError::clone)?.core.clone();
        let policy = Policy {
            ttl: self.ttl.unwrap_or(core.default_ttl),
            limit: self.limit()?,
            ..self.policy
        };
        check_times(&policy, self.retry)?;
        let (keys, segments) = self.full_keys(&core)?;
        core.backend.supports(policy.limit)?;
        require_runtime()?;
        if core.kind != Kind::Memory {
            watchdog::runtime()?;
        }
        let default_wait =
            if policy.min_hold.is_zero() { core.default_wait } else { Duration::ZERO };
        let wait = match self.wait.unwrap_or(default_wait) {
            Duration::ZERO => Wait::Never,
            wait => after(began, wait).map_or(Wait::Forever, Wait::Until),
        };
        Ok(Request { core, keys, segments, began, wait, retry: self.retry, policy })
    }

    fn limit(&self) -> Result<Limit> {
        match (self.read, self.permits, &self.segments) {
            (true, Some(_), _) => Err(LockError::invalid(
                "`read` cannot be combined with `permits`: readers have no limit",
            )),
            (true, _, Some(_)) | (_, Some(_), Some(_)) => Err(LockError::invalid(
                "`segments` cannot be combined with `read` or `permits`: a segment has one holder",
            )),
            (_, Some(0), _) => Err(LockError::invalid("`permits` must be at least 1")),
            (_, Some(permits), _) => Ok(Limit(permits.min(Limit::READ.0 - 1))),
            (true, ..) => Ok(Limit::READ),
            _ => Ok(Limit::EXCLUSIVE),
        }
    }

    fn full_keys(&self, core: &Core) -> Result<(Vec<Key>, Vec<u32>)> {
        let mut keys = self.keys.iter().map(|key| core.full(key)).collect::<Result<Vec<_>>>()?;
        keys.sort_unstable();
        keys.dedup();
        if keys.is_empty() {
            return Err(LockError::invalid("the list of keys is empty"));
        }
        if keys.len() > MAX_KEYS
            || self.segments.as_ref().is_some_and(|segments| segments.len() > MAX_KEYS)
        {
            return Err(LockError::invalid(format!(
                "a call takes at most {MAX_KEYS} keys or segments"
            )));
        }
        let Some(mut segments) = self.segments.clone() else { return Ok((keys, Vec::new())) };
        let [key] = &keys[..] else {
            return Err(LockError::invalid("`segments` cannot be combined with several keys"));
        };
        if segments.is_empty() {
            return Err(LockError::invalid("`segments` is empty"));
        }
        segments.sort_unstable();
        segments.dedup();
        let keys =
            segments.iter().map(|number| core.full(&format!("{}:{number}", core.short(key))));
        Ok((keys.collect::<Result<_>>()?, segments))
    }
}

pub(crate) fn check_key(key: &str) -> Result<()> {
    match key.len() {
        0 => Err(LockError::invalid("the key is empty").for_key(key)),
        1..=MAX_KEY_BYTES => Ok(()),
        bytes => Err(LockError::invalid(format!(
            "the key has {bytes} bytes, and the limit is {MAX_KEY_BYTES}"
        ))
        .for_key(key)),
    }
}

pub(crate) fn check_ttl(ttl: Duration) -> Result<()> {
    if (MIN_TTL..=MAX_TTL).contains(&ttl) {
        return Ok(());
    }
    Err(LockError::invalid(format!("`ttl` is {ttl:?}, and must be from 10 ms to 30 days")))
}

fn check_times(policy: &Policy, retry: Duration) -> Result<()> {
    check_ttl(policy.ttl)?;
    let max_hold = policy.max_hold.unwrap_or(Duration::MAX);
    let tick = Duration::from_millis(1);
    let faults = [
        (retry < tick, "`retry` must be at least 1 ms"),
        (max_hold < tick, "`max_hold` must be at least 1 ms"),
        (policy.min_hold > MAX_TTL, "`min_hold` must be at most 30 days"),
        (policy.min_hold > max_hold, "`min_hold` is longer than `max_hold`"),
    ];
    faults
        .into_iter()
        .find(|(is_wrong, _)| *is_wrong)
        .map_or(Ok(()), |(_, cause)| Err(LockError::invalid(cause)))
}
