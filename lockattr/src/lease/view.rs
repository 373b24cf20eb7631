//! The handle through which a holder sees its lease.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select_all, try_join_all};
use tokio::time::Instant;

use super::Keeper;
use super::hold::Hold;
use super::outliving::{Description, Listed, Work};
use super::proof::{DRAW_AGAIN, Draw, Proof};
use super::state::{Check, Fault};
use crate::backend::retry;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::check_span;
use crate::types::time::{deadline_after, timeout_at};

/// A view of a held lock. A clone is a handle, and does not prolong the hold.
#[derive(Clone)]
pub struct Lease {
    key: Key,
    token: Arc<str>,
    segment: Option<u32>,
    hold: Arc<Hold>,
    nested: Option<Arc<Nested>>,
}

/// What the lease of a call has beyond one hold, if that call inherits keys.
#[derive(Clone, Default)]
struct Nested {
    /// Further holds of the call tree that cover some of its keys.
    others: Vec<Arc<Hold>>,
    /// The keys that the call named, in byte order, each with the hold that took it. A caller's hold
    /// may have more.
    keys: Vec<(Key, Arc<Hold>)>,
    /// The call's own `max_hold`, and when that ends.
    max_hold: Option<(Duration, Instant)>,
    /// What keeps out the calls beside it.
    shares: Option<Weak<dyn Send + Sync>>,
}

impl Lease {
    pub(crate) fn new(hold: &Arc<Hold>, key: Key, token: Arc<str>, segment: Option<u32>) -> Self {
        Self { key, token, segment, hold: hold.clone(), nested: None }
    }

    /// The same hold, for a nested call that uses `key` of it.
    pub(crate) fn narrowed(&self, key: &Key, segment: Option<u32>) -> Self {
        Self::new(&self.hold, key.clone(), self.token.clone(), segment)
    }

    /// A lease over the holds of both. `other` must be over one hold.
    pub(crate) fn joined(mut self, other: Self) -> Self {
        if other.key < self.key {
            (self.key, self.token) = (other.key, other.token);
        }
        if !self.holds().any(|hold| Arc::ptr_eq(hold, &other.hold)) {
            let former = std::mem::replace(&mut self.hold, other.hold);
            self.nested_mut().others.push(former);
        }
        self
    }

    /// For a nested call that starts now.
    pub(crate) fn inherited(
        mut self,
        shares: Weak<dyn Send + Sync>,
        max_hold: Option<Duration>,
    ) -> Self {
        let nested = self.nested_mut();
        nested.shares = Some(shares);
        nested.max_hold =
            max_hold.and_then(|span| Some((span, deadline_after(Instant::now(), span)?)));
        self
    }

    /// Records a nested call's keys: those that it inherits, and those that it took itself.
    pub(crate) fn covering<'a>(
        mut self,
        inherited: impl Iterator<Item = (&'a Key, &'a Self)>,
        own: Option<&Keeper>,
    ) -> Self {
        let keys = &mut self.nested_mut().keys;
        keys.extend(inherited.map(|(key, lease)| (key.clone(), lease.hold.clone())));
        if let Some(hold) = own.map(Keeper::hold) {
            keys.extend(hold.keys().into_iter().map(|key| (key, hold.clone())));
        }
        keys.sort_by(|(a, _), (b, _)| a.cmp(b));
        self
    }

    fn nested_mut(&mut self) -> &mut Nested {
        Arc::make_mut(self.nested.get_or_insert_default())
    }

    pub(crate) fn hold(&self) -> &Arc<Hold> {
        &self.hold
    }

    /// The key, without the client's prefix. Of several, the first in byte order.
    #[must_use]
    pub fn key(&self) -> &str {
        self.hold.watchdog().prefix().short(&self.key)
    }

    /// Every key, without the client's prefix, in byte order. A nested call has those that it
    /// named, whether it took them or shares them with a caller.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.keys_and_holds().map(|(key, hold)| hold.watchdog().prefix().short(key))
    }

    pub(crate) fn shown_key(&self) -> Option<&str> {
        self.hold.watchdog().prefix().shown(&self.key)
    }

    /// The owner token, which is the key's value in Redis while nobody waits or shares.
    #[must_use]
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Which of `segments` was taken.
    #[must_use]
    pub fn segment(&self) -> Option<u32> {
        self.segment
    }

    /// Whether the lease has time left, and no loss is known. Does no I/O.
    #[must_use]
    pub fn is_held(&self) -> bool {
        self.check(Check::Held).is_ok()
    }

    /// Completes when [`is_held`](Self::is_held) turns false: on a loss, at `max_hold`, or when
    /// the holder releases.
    pub async fn lost(&self) {
        self.until_fails(Check::Held).await;
    }

    /// A fencing token, above every earlier one for any of this lease's keys. A store that
    /// remembers the highest token it has seen can turn away a holder that has outlived its lease.
    ///
    /// The first call costs one round trip, or two on a cluster, behind a proxy or in Redisson's format.
    /// Later calls give the same token. A nested call
    /// that adds keys has a higher token than its caller, which keeps its own. For data in
    /// PostgreSQL, use [`proof`](Self::proof) instead.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong` once the lease has ended, `Unavailable` if the server does not answer,
    /// and `Config` on a quorum.
    pub async fn fence(&self) -> Result<i64, LockError> {
        self.highest_fence().boxed().await
    }

    /// As [`fence`](Self::fence), for code that is not async. It blocks the thread.
    ///
    /// # Errors
    ///
    /// As [`fence`](Self::fence).
    pub fn fence_blocking(&self) -> Result<i64, LockError> {
        let lease = self.clone();
        env::block_on(async move { lease.highest_fence().await })
    }

    /// A text with every key of the lease and its fencing token, for data in PostgreSQL. Pass it to
    /// `SELECT lockattr.verify($1)` first in each transaction. That raises SQLSTATE `LK001` if a later
    /// holder of any of the keys has committed, and otherwise keeps later holders out until this
    /// transaction ends. It is for exclusive locks: readers and permits would refuse each other.
    ///
    /// Each key has the token of the call that took it, so a nested call's proof never outranks its
    /// caller's. It costs what `fence` does, and later calls cost nothing for a day. Call it for each
    /// transaction, since a text that is a week old can be refused.
    ///
    /// # Errors
    ///
    /// As [`fence`](Self::fence).
    pub async fn proof(&self) -> Result<String, LockError> {
        self.prove().boxed().await
    }

    /// As [`proof`](Self::proof), for code that is not async. It blocks the thread.
    ///
    /// # Errors
    ///
    /// As [`proof`](Self::proof).
    pub fn proof_blocking(&self) -> Result<String, LockError> {
        let lease = self.clone();
        env::block_on(async move { lease.prove().await })
    }

    /// Makes the lease last for at least `span` from now, for `renew = false`. It never shortens a
    /// lease, and `max_hold` still ends it.
    ///
    /// # Errors
    ///
    /// `Lost` or `HeldTooLong` once the lease has ended, `Unavailable` if the server does not
    /// answer, and `InvalidInput` for more than 30 days.
    pub async fn extend(&self, span: Duration) -> Result<(), LockError> {
        check_span("the time to hold it", span).map_err(|error| error.for_key(self.key()))?;
        self.check(Check::Held)?;
        for hold in self.holds() {
            hold.prolong(span).boxed().await?;
        }
        Ok(())
    }

    async fn highest_fence(&self) -> Result<i64> {
        self.check(Check::Held)?;
        let mut highest = 0;
        for hold in self.holds() {
            highest = highest.max(self.fence_of(hold).await?.number);
        }
        if self.holds().count() > 1 {
            // Where each key has its own counter, the lower ones must be lifted past this token.
            draw(&self.holds().cloned().collect::<Vec<_>>())
                .await
                .map_err(|error| self.failed(error))?;
        }
        self.check(Check::Held).map(|()| highest)
    }

    async fn prove(&self) -> Result<String> {
        self.check(Check::Held)?;
        let recent = try_join_all(self.holds().map(|hold| self.recent_draw(hold))).await?;
        let fence = |hold: &Hold| hold.draws().fence.get().map_or(0, |fence| fence.number);
        let fences = self.keys_and_holds().map(|(key, hold)| (&**key, fence(hold))).collect();
        let oldest = self.holds().map(|hold| fence(hold)).min();
        let held_at = recent.into_iter().min().filter(|number| Some(*number) > oldest);
        self.check(Check::Held).map(|()| Proof { fences, held_at }.to_string())
    }

    /// A hold draws one token, for all its keys and all the calls that share it.
    async fn fence_of(&self, hold: &Arc<Hold>) -> Result<Draw> {
        let fence = hold.draws().fence.get_or_try_init(|| draw(std::slice::from_ref(hold))).await;
        fence.copied().map_err(|error| self.failed(error))
    }

    /// The hold's fence, or a later number once that is old.
    async fn recent_draw(&self, hold: &Arc<Hold>) -> Result<i64> {
        let fence = self.fence_of(hold).await?;
        let latest = locked(&hold.draws().latest).unwrap_or(fence);
        if latest.at.elapsed() < DRAW_AGAIN {
            return Ok(latest.number);
        }
        let drawn = draw(std::slice::from_ref(hold)).await.map_err(|error| self.failed(error))?;
        *locked(&hold.draws().latest) = Some(drawn);
        Ok(drawn.number)
    }

    fn failed(&self, error: LockError) -> LockError {
        error.for_key(self.key()).after_start()
    }

    fn keys_and_holds(&self) -> impl Iterator<Item = (&Key, &Arc<Hold>)> {
        let (nested, own) = match &self.nested {
            Some(nested) => (&nested.keys[..], &[][..]),
            None => (&[][..], self.hold.final_keys()),
        };
        nested.iter().map(|(key, hold)| (key, hold)).chain(own.iter().map(|key| (key, &self.hold)))
    }

    /// Tells the end of the process of work that goes on under this lease.
    pub(crate) fn list_as(&self, work: Work) -> Listed {
        let key = self.shown_key().map(str::to_owned);
        let description = Description { site: self.hold.policy().site, key };
        self.hold.watchdog().outliving().add(work, description)
    }

    pub(super) fn shares(&self) -> Option<Arc<dyn Send + Sync>> {
        self.nested.as_ref()?.shares.as_ref()?.upgrade()
    }

    pub(super) fn holds(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.nested.iter().flat_map(|nested| &nested.others).chain([&self.hold])
    }

    pub(super) fn max_hold(&self) -> Option<(Duration, Instant)> {
        self.nested.as_ref()?.max_hold
    }

    pub(crate) fn check(&self, check: Check) -> Result<()> {
        self.holds().try_for_each(|hold| hold.check(check))?;
        match self.max_hold() {
            Some((span, end)) if end <= Instant::now() && !matches!(check, Check::Unbroken) => {
                Err(self.hold.error(Fault(self.key.clone(), LockError::too_long(span))))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn until_fails(&self, check: Check) -> BoxFuture<'_, ()> {
        if self.nested.is_none() {
            self.hold.until_fails(check).boxed()
        } else {
            let any = select_all(self.holds().map(|hold| hold.until_fails(check).boxed()));
            async { drop(timeout_at(self.max_hold().map(|(_, end)| end), any).await) }.boxed()
        }
    }
}

/// The hold is confirmed at the draw or after it. The draw then lies within the hold, so every later
/// holder draws a higher number.
async fn draw(holds: &[Arc<Hold>]) -> Result<Draw> {
    let holdings: Vec<_> = holds.iter().flat_map(|hold| hold.holdings()).collect();
    let queries = holds[0].watchdog().backend().queries();
    let fence = retry::once(|| queries.draw_fence(&holdings)).await?;
    for hold in holds.iter().filter(|_| !fence.is_confirmed) {
        retry::once(|| hold.renew(None)).await?;
    }
    Ok(Draw { number: fence.number, at: Instant::now() })
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("key", &self.key())
            .field("is_held", &self.is_held())
            .finish_non_exhaustive()
    }
}
