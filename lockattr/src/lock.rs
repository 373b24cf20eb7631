//! The options of one call, and their validation.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::backend::{Key, Kind, Limit};
use crate::client::{Client, Core};
use crate::entry::Entry;
use crate::error::{LockError, Result};
use crate::guard::Guard;
use crate::lease::Lease;
use crate::telemetry::Site;
use crate::util::after;
use crate::{acquire, reentry, watchdog};

const MAX_KEY_BYTES: usize = 4096;
const MAX_KEYS: usize = 10_000;
const MIN_TTL: Duration = Duration::from_millis(10);
const MAX_TTL: Duration = Duration::from_secs(30 * 86_400);
const DEFAULT_RETRY: Duration = Duration::from_millis(100);

/// A lock that has not been taken yet, from [`Client::lock`] or [`Client::lock_all`].
///
/// Its methods are the options of [`#[distributed_lock]`](macro@crate::distributed_lock).
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), lockattr::LockError> {
/// use std::time::Duration;
///
/// let client = lockattr::Client::in_memory();
/// let lock = client.lock("stock:tea").ttl(Duration::from_secs(10));
/// assert_eq!(lock.run(async { 41 }).await?, 41);
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// The futures of [`acquire`](Self::acquire) and [`run`](Self::run) may be dropped at any point.
/// Whatever they took or queued for is given back.
#[derive(Clone)]
#[must_use = "nothing is locked until `acquire` or `run` is awaited"]
pub struct Lock {
    client: Result<Client>,
    keys: Vec<String>,
    ttl: Option<Duration>,
    wait: Option<Duration>,
    retry: Duration,
    read: bool,
    permits: Option<u32>,
    segments: Option<Vec<u32>>,
    /// Its `ttl` and `limit` are filled in last.
    policy: Policy,
}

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
    fn refused(&self, error: LockError) -> LockError {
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
    pub(crate) fn new(client: Result<Client>, site: &'static Site, keys: Vec<String>) -> Self {
        let policy = Policy {
            site,
            ttl: Duration::ZERO,
            limit: Limit::EXCLUSIVE,
            min_hold: Duration::ZERO,
            max_hold: None,
            renew: true,
            finish_on_loss: false,
            release_in_background: false,
        };
        Self {
            client,
            keys,
            ttl: None,
            wait: None,
            retry: DEFAULT_RETRY,
            read: false,
            permits: None,
            segments: None,
            policy,
        }
    }

    /// The lease: how long a dead holder blocks others. From 10 ms to 30 days; 30 s by default.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// The bound on the whole acquisition, I/O included; 3 s by default. Zero makes one attempt.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = Some(wait);
        self
    }

    /// Waits without a bound, through outages too.
    pub fn wait_forever(self) -> Self {
        self.wait(Duration::MAX)
    }

    /// The longest sleep between attempts when no wake-up arrives; 100 ms by default.
    pub fn retry(mut self, retry: Duration) -> Self {
        self.retry = retry;
        self
    }

    /// With `false` there is no watchdog, and the lease ends after `ttl`.
    pub fn renew(mut self, renew: bool) -> Self {
        self.policy.renew = renew;
        self
    }

    /// Stops a body that has held the lock this long, and releases.
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.policy.max_hold = Some(max_hold);
        self
    }

    /// Keeps others out this long after the start, even after a release or a crash. `wait` then
    /// defaults to zero.
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.policy.min_hold = min_hold;
        self
    }

    /// Shares the key with other readers, and excludes the ordinary lock on it.
    pub fn read(mut self) -> Self {
        self.read = true;
        self
    }

    /// Allows this many holders. Where callers disagree, the smallest limit holds.
    pub fn permits(mut self, permits: u32) -> Self {
        self.permits = Some(permits);
        self
    }

    /// Takes whichever one of `KEY:0`, `KEY:1` and so on is free. [`Lease::segment`] says which.
    pub fn segments(mut self, segments: impl IntoIterator<Item = u32>) -> Self {
        self.segments = Some(segments.into_iter().take(MAX_KEYS + 1).collect());
        self
    }

    /// Lets a body run to its end after a loss, as `on_lost = "finish"` does. The call still
    /// reports `Lost`.
    pub fn finish_on_loss(mut self) -> Self {
        self.policy.finish_on_loss = true;
        self
    }

    /// Makes `run` return without the release's reply, as `release = "background"` does.
    pub fn release_in_background(mut self) -> Self {
        self.policy.release_in_background = true;
        self
    }

    /// Takes the lock, and leaves the rest to the [`Guard`].
    ///
    /// # Errors
    ///
    /// `Busy`, `Unavailable`, `Config` or `InvalidInput`; `Deadlock` inside a body that holds one of
    /// the keys.
    pub async fn acquire(self) -> Result<Guard, LockError> {
        let request = self.request()?;
        let taking: BoxFuture<_> = Box::pin(async move {
            reentry::refuse_held(&request).map_err(|error| request.refused(error))?;
            let (tenure, lease) =
                acquire::acquire(&request).await.map_err(|error| request.refused(error))?;
            Ok(Guard::new(tenure, lease))
        });
        taking.await
    }

    /// Runs `body` under the lock, and releases. On a loss the body is dropped. Inside a body that
    /// holds the key, it enters at once.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`](crate::ErrorKind). `Lost` takes the place of the body's output, whatever
    /// that is; only the attribute can see that the output is itself an error, and keep it.
    pub async fn run<F: Future>(self, body: F) -> Result<F::Output, LockError> {
        // In this order, so that the body is dropped before the release.
        let (mut entry, _) = self.enter().await?;
        let body = pin!(Some(body));
        entry.run(body).await.into_value()
    }

    /// Boxed, so that the caller's future stays small and rustc need not prove ours `Send` again.
    pub(crate) fn enter(self) -> BoxFuture<'static, Result<(Entry, Lease)>> {
        match self.request() {
            Ok(mut request) => Box::pin(async move {
                Entry::enter(&mut request).await.map_err(|error| request.refused(error))
            }),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        }
    }

    fn request(self) -> Result<Request> {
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

pub(crate) fn require_runtime() -> Result<Handle> {
    Handle::try_current()
        .map_err(|_| LockError::config("lockattr must be called inside a tokio runtime"))
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("keys", &self.keys).finish_non_exhaustive()
    }
}
