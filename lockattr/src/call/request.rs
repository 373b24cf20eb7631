//! A call's options as they were given, and once they are checked.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Core;
use super::frame::{Frame, in_call_tree};
use crate::backend::Bid;
use crate::env;
use crate::lease::{Keeper, Lease};
use crate::types::Few;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;
use crate::types::options::{Limit, MAX_TTL, OnLoss, Policy, Terms, Wait, check_span};
use crate::types::telemetry::Site;
use crate::types::time::deadline_after;
use crate::types::token::{Label, Token};

/// A call with this many takes about ten round trips, which fits in the default `wait`.
pub(crate) const MAX_KEYS: usize = 10_000;

/// The margin for drift takes a fifth of such a lease already.
const MIN_TTL: Duration = Duration::from_millis(10);

/// Only a client that gets no wake-ups polls. At this rate that costs little, and a user hardly notices the delay.
const DEFAULT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) keys: Few<Key>,
    pub(crate) label: Label,
    pub(crate) ttl: Option<Duration>,
    pub(crate) wait: Option<Duration>,
    pub(crate) retry: Duration,
    pub(crate) cooldown: Duration,
    pub(crate) read: bool,
    pub(crate) batched: bool,
    /// By default it is on, unless the call blocks its thread.
    pub(crate) reentrant: Option<bool>,
    pub(crate) permits: Option<u32>,
    pub(crate) segments: Option<Vec<u32>>,
    /// When the call counts as having arrived, if that is before it is made.
    pub(crate) arrived: Option<Instant>,
    /// Its `ttl` and `limit` are filled in last.
    pub(crate) policy: Policy,
}

/// A valid call.
pub(crate) struct Request {
    pub(super) core: Arc<Core>,
    /// Distinct and, unless they are segments, sorted.
    pub(super) keys: Few<Key>,
    /// Empty, or the number of each key, of which one is wanted.
    pub(super) segments: Vec<u32>,
    pub(super) label: Label,
    pub(super) began: Instant,
    /// Its position among the callers of each of its keys.
    pub(super) arrived: Instant,
    /// A call above it holds a key.
    is_nested: bool,
    pub(super) wait: Wait,
    pub(super) retry: Duration,
    pub(super) cooldown: Duration,
    is_batched: bool,
    pub(super) is_reentrant: bool,
    /// An inherited key at which it has spent some of its `wait`.
    pub(super) delayed_by: Option<Key>,
    pub(super) policy: Policy,
}

impl Request {
    pub(super) fn refused(&self, error: LockError) -> LockError {
        refused(self.policy.site, self.core.prefix().mark(error), self.began.elapsed())
    }

    /// The lease started at `now`.
    pub(super) fn acquired(&self, lease: &Lease, now: Instant) {
        #[cfg(feature = "testing")]
        self.core.rehearsal.iter().for_each(|rehearsal| rehearsal.granted(lease));
        let (site, lease, waited) = (self.policy.site, lease.clone(), now - self.began);
        env::report(move || site.acquired(lease.shown_key(), waited));
    }

    pub(super) fn keeper(&self, keys: usize) -> Keeper {
        Keeper::new(&self.core.watchdog, self.policy, self.label.clone(), keys)
    }

    pub(super) fn token(&self) -> Token {
        self.core.mint.token(self.policy.site.function, &self.label)
    }

    pub(super) fn short<'a>(&self, key: &'a str) -> &'a str {
        self.core.prefix().short(key)
    }

    pub(super) fn bid(&self, key: &Key, token: Token, terms: Terms) -> Bid {
        let Self { began, wait, retry, policy: Policy { site, .. }, .. } = *self;
        Bid {
            key: key.clone(),
            token,
            label: self.label.clone(),
            is_batched: self.is_batched,
            terms,
            site,
            began,
            arrived: self.arrived,
            holds_a_key: self.is_nested,
            wait,
            deadline: wait.deadline(),
            retry,
            delayed_by: self.delayed_by.clone(),
        }
    }
}

fn refused(site: Site, error: LockError, waited: Duration) -> LockError {
    let told = error.clone();
    env::report(move || site.refused(&told, waited));
    in_call_tree(error)
}

impl Options {
    pub(crate) fn new(site: Site, keys: Few<Key>) -> Self {
        let policy = Policy {
            site,
            ttl: Duration::ZERO,
            limit: Limit::EXCLUSIVE,
            min_hold: Duration::ZERO,
            max_hold: None,
            lock_delay: None,
            renew: true,
            on_loss: OnLoss::Cancel,
            release_in_background: false,
        };
        Self {
            keys,
            label: None,
            ttl: None,
            wait: None,
            retry: DEFAULT_RETRY,
            cooldown: Duration::ZERO,
            read: false,
            batched: false,
            reentrant: None,
            permits: None,
            segments: None,
            arrived: None,
            policy,
        }
    }

    pub(crate) fn check(self, core: Result<Arc<Core>>) -> Result<Request> {
        let refuse = |error: LockError| {
            let error = self.keys.iter().take(1).fold(error, |error, key| error.for_key(key));
            refused(self.policy.site, error, Duration::ZERO)
        };
        let core = core.map_err(refuse)?;
        match self.validate(&core) {
            Ok(request) => Ok(request(core)),
            Err(error) => Err(refuse(core.prefix().mark(error))),
        }
    }

    fn validate(&self, core: &Core) -> Result<impl FnOnce(Arc<Core>) -> Request + use<>> {
        let began = Instant::now();
        let mut policy = Policy {
            ttl: self.ttl.unwrap_or(core.defaults.ttl),
            limit: self.limit()?,
            ..self.policy
        };
        check_times(&policy, self.retry)?;
        check_span("`cooldown`", self.cooldown)?;
        check_span("`lock_delay`", policy.lock_delay.unwrap_or_default())?;
        if policy.limit == Limit::READ {
            // A reader has no write on its way.
            policy.lock_delay = Some(Duration::ZERO);
        }
        let (keys, segments) = self.full_keys(core)?;
        core.backend().admit(policy.limit)?;
        #[cfg(feature = "testing")]
        core.rehearsal.iter().try_for_each(|rehearsal| rehearsal.begin(&self.keys))?;
        let default_wait = if policy.min_hold.max(self.cooldown).is_zero() {
            core.defaults.wait
        } else {
            Duration::ZERO
        };
        let wait = match self.wait.unwrap_or(default_wait) {
            Duration::ZERO => Wait::Never,
            wait => deadline_after(began, wait).map_or(Wait::Forever, Wait::Until),
        };
        // Holders who share a key would only be held up by taking turns.
        let is_batched = self.batched
            && policy.limit == Limit::EXCLUSIVE
            && keys.len() == 1
            && segments.is_empty();
        let (label, retry, cooldown) = (self.label.clone(), self.retry, self.cooldown);
        let is_reentrant = self.reentrant.unwrap_or(true);
        let caller = Frame::current();
        let arrival_of_nested = || Some(caller.as_ref()?.arrival_of_nested(began));
        let arrived = self.arrived.or_else(arrival_of_nested).unwrap_or(began);
        let is_nested = caller.is_some_and(|caller| caller.leases().next().is_some());
        Ok(move |core| Request {
            core,
            keys,
            segments,
            label,
            began,
            arrived,
            is_nested,
            wait,
            retry,
            cooldown,
            is_batched,
            is_reentrant,
            delayed_by: None,
            policy,
        })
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

    fn full_keys(&self, core: &Core) -> Result<(Few<Key>, Vec<u32>)> {
        let mut keys = self
            .keys
            .iter()
            .map(|key| core.prefix().full(key.clone()))
            .collect::<Result<Few<_>>>()?;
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
        let keys = segments
            .iter()
            .map(|number| core.prefix().full(format!("{}:{number}", core.prefix().short(key))));
        Ok((keys.collect::<Result<_>>()?, segments))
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
