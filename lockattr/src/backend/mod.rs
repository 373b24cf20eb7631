//! The contract between a call and a place where locks live.
//!
//! A call hands the backend a `Bid` for one key. The backend waits, polls and retries as it sees
//! fit, and answers with a `Claim` or an error. Dropping the bid's future or the claim gives back
//! whatever it had taken or queued for, however long that takes.
//!
//! `memory` keeps locks in the process. `remote` does the waiting and the clean-up for any server,
//! and asks of it only the requests of a `Store`; `redis` has three of those, and
//! `postgres` one. `open` picks by URL. Both keep a key's callers in a `fifo`, and leave those
//! that are no longer polled to the `roll_call`.

mod fifo;
mod memory;
#[cfg(test)]
mod model_test;
mod open;
mod pasted;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(test)]
mod properties_test;
mod provider;
mod redis;
mod remote;
pub(crate) mod retry;
mod roll_call;
mod settings;
pub(crate) mod timing;
#[cfg(feature = "__rustls")]
mod tls;

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::types::blocker::Blocker;
use crate::types::error::Result;
use crate::types::info::LockInfo;
use crate::types::key::Key;
use crate::types::options::{Limit, Terms, Wait};
use crate::types::telemetry::Site;
use crate::types::token::{Label, Token};
pub(crate) use open::{in_memory, open};
pub(crate) use provider::{Credentials, Provider};
pub(crate) use roll_call::RollCall;
pub use settings::Protocol;
pub(crate) use settings::{DEFAULT_TIMEOUT, Settings};

pub(crate) type Pending<T> = BoxFuture<'static, Result<T>>;

/// A call's request for one key.
#[derive(Clone)]
pub(crate) struct Bid {
    pub(crate) key: Key,
    /// The token to try first. The grant may come with another.
    pub(crate) token: Token,
    pub(crate) label: Label,
    /// It may pass callers of other clients that arrived a moment before it.
    pub(crate) is_batched: bool,
    pub(crate) terms: Terms,
    pub(crate) site: Site,
    /// When the call began, which for a later key is before the bid.
    pub(crate) began: Instant,
    /// Its position among the key's callers. A nested call may have that of its caller.
    pub(crate) arrived: Instant,
    /// Its call, or one above it, keeps another key idle while it waits.
    pub(crate) holds_a_key: bool,
    pub(crate) wait: Wait,
    /// The end of the call's `wait`, which also bounds a bid that makes one attempt.
    pub(crate) deadline: Option<Instant>,
    pub(crate) retry: Duration,
    /// The key that the call last found held. A bid that runs out of time before
    /// there could be an answer blames that one.
    pub(crate) delayed_by: Option<Key>,
}

pub(crate) struct Grant {
    pub(crate) claim: Box<dyn Claim>,
    /// Until when no rival can enter, with at least a third of `ttl` to go. `None` for as long as
    /// the claim lasts.
    pub(crate) until: Option<Instant>,
    pub(crate) has_waited: bool,
    /// The arrival of the oldest caller that it skipped under overload.
    pub(crate) skipped: Option<Instant>,
}

impl Grant {
    /// For a key that was not waited for.
    fn at_once(claim: Box<dyn Claim>, until: Instant) -> Self {
        Self { claim, until: Some(until), has_waited: false, skipped: None }
    }
}

/// How a holder gives back its key.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReleaseOptions {
    /// Keeps others out until exactly then.
    pub(crate) keep_until: Option<Instant>,
    /// The lease's deadline, if another call may inherit it: it lasted to the end, and no handle names its token.
    pub(crate) passable_until: Option<Instant>,
}

/// A key that was granted. Dropping it releases in the background.
pub(crate) trait Claim: Send + Sync {
    fn token(&self) -> &Token;

    /// Raises the time left to `terms.ttl`. False if the key is no longer held.
    /// With `until`, it may take until then, whatever the client's timeouts.
    fn extend(&self, terms: Terms, until: Option<Instant>) -> Pending<bool>;

    /// Whether an extension with `until` has yet to leave this process. Another would only queue behind it.
    fn is_renewal_unsent(&self) -> bool {
        false
    }

    /// Takes at most one I/O timeout. False if the key was no longer held. After an error, or if
    /// the future is dropped, the release goes on in the background.
    fn release(self: Box<Self>, options: ReleaseOptions) -> Pending<bool>;

    fn abandon(self: Box<Self>, options: ReleaseOptions, reason: Abandoned);

    /// Asks to be told of a loss that the backend finds by itself. False if it knows of one already.
    fn watch(&self, _owner: Weak<dyn Owner>) -> bool {
        true
    }
}

/// Why nobody awaits a release.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Abandoned {
    /// The call goes on, and its next request should follow this one.
    InBackground,
    /// Its guard was dropped.
    Dropped,
    /// The call was dropped before its body had ended.
    Cancelled,
}

pub(crate) trait Owner: Send + Sync {
    fn revoked(&self, key: &Key);
}

/// Texts that clients leave for one another, and that expire.
pub(crate) trait Boards: Send + Sync {
    fn post(&self, name: &Key, text: &Arc<str>, ttl: Duration) -> Pending<()>;

    /// Of versions that its servers disagree on, the last in byte order.
    fn read(&self, name: &Key) -> Pending<Option<String>>;

    /// The names that start with `start`, perhaps with repeats.
    fn names(&self, start: &str) -> Pending<Vec<Key>>;
}

/// A server's name, and its settings as lines of `name:value`.
pub(crate) type Description = (String, String);

pub(crate) trait Backend: Send + Sync {
    /// Checks that a call with this limit can be served, from the current runtime.
    fn admit(&self, limit: Limit) -> Result<()>;

    fn acquire(self: Arc<Self>, bid: Bid) -> Pending<Grant>;

    /// Gives the bid the hold that `from` had and left with a time to keep. `None` if that is over,
    /// or another bid has it. Bids for one hold that overlap may all fail.
    fn take_over(self: Arc<Self>, bid: Bid, from: Token) -> Pending<Option<Grant>>;

    /// Releases, in the background, a token that was left with `span` to keep its key. The key still
    /// stays until `keep_until`.
    fn revoke_kept(
        self: Arc<Self>,
        key: &Key,
        token: Token,
        span: Duration,
        keep_until: Option<Instant>,
    );

    /// Until when a grant or an extension that was asked for at `from` can be trusted.
    fn deadline(&self, from: Instant, terms: Terms) -> Option<Instant>;

    /// How long one request may take, if it takes any time.
    fn io_timeout(&self) -> Option<Duration>;

    /// Runs a task on the clock that leases count by.
    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// It is notified when the server may have lost keys, as in a restart.
    fn disruptions(&self) -> Arc<Notify> {
        Arc::default()
    }

    fn roll_call(&self) -> &Arc<RollCall>;

    fn queries(&self) -> &dyn Queries;

    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>>;

    /// Removes the holders, or only one, and serves the queue. Fails for a key that is not a lock.
    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool>;

    fn ping(self: Arc<Self>) -> Pending<()>;

    /// Whether every release is through, repeats included.
    fn is_settled(&self) -> bool;
}

pub(crate) struct Fence {
    pub(crate) number: i64,
    /// The server has seen every token hold its key, at the draw or after it. False proves nothing.
    pub(crate) is_confirmed: bool,
}

/// The requests that involve no waiting and no clean-up, and so go straight to where the locks are.
pub(crate) trait Queries: Send + Sync {
    /// Draws a number above every one drawn before for any of these keys. Each comes with the token that holds it.
    fn draw_fence(&self, holdings: &[(Key, Token)]) -> Pending<Fence>;

    /// The keys that start with `start` and hold a lock, perhaps with repeats.
    fn keys(&self, start: &str) -> Pending<Vec<Key>>;

    /// `None` if no other client shares its locks.
    fn boards(&self) -> Option<&dyn Boards>;

    fn describe(&self) -> Pending<Vec<Description>>;

    /// The server's open transactions that are in the way of others, if it has transactions.
    fn blockers(&self) -> Pending<Vec<Blocker>> {
        Box::pin(std::future::ready(Ok(Vec::new())))
    }
}
