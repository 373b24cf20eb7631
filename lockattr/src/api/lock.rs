//! The builder for one call.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::{Client, Guard};
use crate::call::{self, Entry, MAX_KEYS, Options, Request};
use crate::lease::Lease;
use crate::types::Few;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;
use crate::types::options::OnLoss;
use crate::types::telemetry::Site;
use crate::types::token;

/// A lock that has not been taken yet, from [`Client::lock`] or [`Client::lock_all`].
///
/// Its methods are the options of [`#[distributed_lock]`](macro@crate::distributed_lock). For `cooldown`,
/// use [`Guard::release_after`].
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
    options: Options,
}

impl Client {
    /// A lock on one key.
    pub fn lock(&self, key: impl AsRef<str>) -> Lock {
        self.lock_all([key])
    }

    /// A lock on all of these keys or none. Their order and any repeats do not matter.
    pub fn lock_all(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> Lock {
        let keys = keys.into_iter().map(|key| key.as_ref().into()).collect();
        Lock::new(Ok(self.clone()), Site::BUILDER, keys)
    }
}

impl Lock {
    pub(crate) fn new(client: Result<Client>, site: Site, keys: Few<Key>) -> Self {
        Self { client, options: Options::new(site, keys) }
    }

    fn request(self) -> Result<Request> {
        self.options.check(self.client.and_then(|client| client.core().cloned()))
    }

    /// Checks the options, and takes nothing.
    pub(crate) fn check(self) -> Result<()> {
        self.request().map(drop)
    }

    /// The lease: how long a dead holder blocks others. From 10 ms to 30 days; 30 s by default.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.options.ttl = Some(ttl);
        self
    }

    /// The bound on the whole acquisition, I/O included; 3 s by default. Zero makes one attempt.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = Some(wait);
        self
    }

    /// Waits without a bound, through outages too.
    pub fn wait_forever(self) -> Self {
        self.wait(Duration::MAX)
    }

    /// The pause between polls where the server gives no wake-ups; 100 ms by default.
    pub fn retry(mut self, retry: Duration) -> Self {
        self.options.retry = retry;
        self
    }

    /// With `false` there is no watchdog, and the lease ends after `ttl`.
    pub fn renew(mut self, renew: bool) -> Self {
        self.options.policy.renew = renew;
        self
    }

    /// Stops a body that has held the lock this long, and releases.
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.options.policy.max_hold = Some(max_hold);
        self
    }

    /// Keeps others out this long after the start, even after a release or a crash. `wait` then
    /// defaults to zero.
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.options.policy.min_hold = min_hold;
        self
    }

    /// Keeps others out this long after a body that is stopped half-way, so that a request which it has
    /// sent lands before the next holder reads. Zero releases at once.
    ///
    /// By default it is 50 ms plus three times the body's last wait, and at most 1 s. Readers have
    /// none, nor does a [`Guard`] that is dropped. The attribute also applies it after the body's own
    /// timeout, which [`run`](Self::run) cannot see.
    pub fn lock_delay(mut self, delay: Duration) -> Self {
        self.options.policy.lock_delay = Some(delay);
        self
    }

    /// Shares the key with other readers, and excludes the ordinary lock on it.
    pub fn read(mut self) -> Self {
        self.options.read = true;
        self
    }

    /// Allows this many holders. Where holders disagree, the smallest limit holds. A nested call
    /// shares its caller's permit, and sets no limit of its own.
    pub fn permits(mut self, permits: u32) -> Self {
        self.options.permits = Some(permits);
        self
    }

    /// Takes whichever one of `KEY:0`, `KEY:1` and so on is free. [`Lease::segment`] says which.
    pub fn segments(mut self, segments: impl IntoIterator<Item = u32>) -> Self {
        self.options.segments = Some(segments.into_iter().take(MAX_KEYS + 1).collect());
        self
    }

    /// Lets this call pass those of other clients who came up to 20 ms before it, as
    /// `order = "batched"` does.
    pub fn batched(mut self) -> Self {
        self.options.batched = true;
        self
    }

    /// With `false`, a call that would have shared a caller's lease gives `Deadlock` at once.
    /// That is the default for [`run_blocking`](Self::run_blocking).
    pub fn reentrant(mut self, reentrant: bool) -> Self {
        self.options.reentrant = Some(reentrant);
        self
    }

    /// Names this call to others, in `Busy`, [`Client::inspect`] and `lockctl`: a request's id, say.
    /// Any text is safe. It is cut to 64 bytes.
    pub fn label(mut self, label: impl fmt::Display) -> Self {
        self.options.label = token::label(label);
        self
    }

    /// Its caller has checked the length.
    pub(crate) fn whole_label(self, label: &str) -> Lock {
        let label = (!label.is_empty()).then(|| label.into());
        Self { options: Options { label, ..self.options }, ..self }
    }

    /// The call goes ahead of callers who came after `arrived`.
    pub(crate) fn arrived_at(mut self, arrived: tokio::time::Instant) -> Self {
        self.options.arrived = Some(arrived);
        self
    }

    /// Stands for `(builder)` in events and metrics, where the attribute has its key template.
    pub fn name(mut self, name: &'static str) -> Self {
        self.options.policy.site.template = name;
        self
    }

    /// Lets a body run to its end after a loss, as `on_lost = "finish"` does. The call still
    /// reports `Lost`.
    pub fn finish_on_loss(mut self) -> Self {
        self.options.policy.on_loss = OnLoss::Finish;
        self
    }

    /// Lets a body run to its end after a loss, and its result stand, as `on_lost = "keep"` does.
    pub fn keep_on_loss(mut self) -> Self {
        self.options.policy.on_loss = OnLoss::Keep;
        self
    }

    /// Only the attribute can tell whether a body has succeeded.
    pub(crate) fn cooldown(mut self, cooldown: Duration) -> Self {
        self.options.cooldown = cooldown;
        self
    }

    /// Makes `run` return without the release's reply, as `release = "background"` does.
    pub fn release_in_background(mut self) -> Self {
        self.options.policy.release_in_background = true;
        self
    }

    /// Takes the lock, and leaves the rest to the [`Guard`].
    ///
    /// # Errors
    ///
    /// `Busy`, `Unavailable`, `Config` or `InvalidInput`; `Deadlock` inside a body that holds one of
    /// the keys.
    pub async fn acquire(self) -> Result<Guard, LockError> {
        let taking: BoxFuture<_> = Box::pin(call::acquire_alone(self.request()?));
        taking.await.map(|(keeper, lease)| Guard::new(keeper, lease))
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
        entry.run(body, |_| false).await.into_value()
    }

    /// As [`run`](Self::run), but once `body` has started it runs to its end under the lock, even if
    /// this future is dropped, as with `on_cancel = "finish"`. It is a task of the current runtime.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub async fn run_to_completion<F>(self, body: F) -> Result<F::Output, LockError>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.enter().await?.0.run_to_completion(body, |_| false).await.into_value()
    }

    /// As [`acquire`](Self::acquire), for code that is not async. It blocks the thread, and needs no runtime.
    ///
    /// # Errors
    ///
    /// As [`acquire`](Self::acquire).
    pub fn acquire_blocking(self) -> Result<Guard, LockError> {
        call::block_on(self.acquire()).inspect(|guard| guard.hold().note_span())
    }

    /// As [`run`](Self::run), for code that is not async. It blocks the thread, and needs no runtime.
    /// Nothing can stop `body`: a loss or `max_hold` shows in the result.
    ///
    /// On a key that a caller holds it gives `Deadlock`, unless it has [`reentrant(true)`](Self::reentrant).
    /// A job that the thread steals, as in rayon's `par_iter`, cannot be told from a nested call.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run).
    pub fn run_blocking<T>(self, body: impl FnOnce() -> T) -> Result<T, LockError> {
        self.enter_blocking()?.0.run_blocking(body, |_| false).into_value()
    }

    pub(crate) fn enter_blocking(mut self) -> Result<(Entry, Lease)> {
        self.options.reentrant.get_or_insert(false);
        call::block_on(async { self.enter().await.inspect(|(entry, _)| entry.enforce_max_hold()) })
    }

    /// Boxed, so that the caller's future stays small and rustc need not prove ours `Send` again.
    pub(crate) fn enter(self) -> BoxFuture<'static, Result<(Entry, Lease)>> {
        match self.request() {
            Ok(request) => Box::pin(Entry::enter(request)),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        }
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("keys", &self.options.keys).finish_non_exhaustive()
    }
}
