//! What the attribute's expansion calls. Not part of the API: the macro crate is pinned to this
//! exact version.

#![allow(missing_docs, clippy::new_without_default)]

#[path = "expansion/constant.rs"]
mod constant;
#[path = "expansion/peek.rs"]
mod peek;

use std::fmt::{Display, Write};
use std::marker::PhantomData;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub use self::constant::checker;
pub use self::peek::{Fallback, Peek};
pub use crate::call::{Entry, Outcome};
use crate::types::key::Key;
pub use crate::types::telemetry::Site;
use crate::types::{Draft, Few};
use crate::{Client, ErrorKind, Lease, Lock, LockError};

pub struct Keys {
    written: Few<Key>,
    /// The key that is being written.
    draft: Draft,
    /// Why the call is `InvalidInput`, if it is.
    refusal: Option<&'static str>,
}

impl Keys {
    pub fn new() -> Self {
        Self { written: Few::new(), draft: Draft::default(), refusal: None }
    }

    pub fn write(&mut self, piece: &dyn Display) {
        if write!(self.draft, "{piece}").is_err() {
            self.refusal = Some("a value in the key failed to display itself");
        }
    }

    pub fn end_key(&mut self) {
        let draft = std::mem::take(&mut self.draft);
        self.written.push(draft.finish());
    }

    pub fn refuse_template(&mut self, constant: Option<&str>) {
        if constant.is_some_and(constant::has_placeholder) {
            self.refusal = Some(constant::TEMPLATE_IN_CONSTANT);
        }
    }

    pub fn push_each(&mut self, keys: impl IntoIterator<Item: Display>) {
        for key in keys {
            self.write(&key);
            self.end_key();
        }
    }
}

pub fn clone_client(client: &Client) -> Client {
    client.clone()
}

pub fn lock(site: &'static Site, client: Option<Client>, keys: Keys) -> Lock {
    let client = match keys.refusal {
        Some(cause) => Err(LockError::invalid(cause)),
        None => client.map_or_else(crate::api::default_client, Ok),
    };
    Lock::new(client, *site, keys.written)
}

pub fn with_cooldown(lock: Lock, cooldown: Duration) -> Lock {
    lock.cooldown(cooldown)
}

pub fn enter(lock: Option<Lock>) -> impl Future<Output = Result<Entry, LockError>> {
    let entering = lock.map(Lock::enter);
    async move {
        match entering {
            Some(entering) => Ok(entering.await?.0),
            None => Ok(Entry::unlocked()),
        }
    }
}

/// `guard` excludes `when`, so the expansion always gives a lock.
pub fn enter_with_lease(
    lock: Option<Lock>,
) -> BoxFuture<'static, Result<(Entry, Lease), LockError>> {
    lock.map_or_else(
        || Box::pin(async { Err(LockError::invalid("there is no lock")) }) as _,
        Lock::enter,
    )
}

pub fn enter_blocking(lock: Option<Lock>) -> Result<Entry, LockError> {
    lock.map_or_else(|| Ok(Entry::unlocked()), |lock| Ok(lock.enter_blocking()?.0))
}

pub fn enter_blocking_with_lease(lock: Option<Lock>) -> Result<(Entry, Lease), LockError> {
    lock.ok_or_else(|| LockError::invalid("there is no lock"))?.enter_blocking()
}

/// rustc quotes this name when a bound fails.
pub fn on_cancel_finish_needs_send_and_static_parameters<F>(
    entry: Entry,
    body: F,
    is_error: fn(&F::Output) -> bool,
) -> impl Future<Output = Outcome<F::Output>>
where
    F: Future<Output: Send> + Send + 'static,
{
    entry.run_to_completion(body, is_error)
}

/// Makes a block that borrows some parameters move this one.
pub fn consume<T>(_: T) {}

/// Carries the function's return type into its body, without spelling it.
pub struct Returns<R>(PhantomData<fn() -> R>);

impl<R> Returns<R> {
    pub fn new() -> Self {
        Self(PhantomData)
    }

    pub fn never(self) -> Option<R> {
        None
    }
}

impl<R> Clone for Returns<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Returns<R> {}

#[diagnostic::on_unimplemented(
    message = "`#[distributed_lock]` cannot report a lock failure as `{Self}`",
    label = "needs an error type that implements `From<LockError>`, or `on_error`",
    note = "either return a `Result<T, E>` where `E: From<lockattr::LockError>`",
    note = "or add `on_error = |error| ...` to turn the failure into a value"
)]
pub trait LockResult {
    fn from_lock_error(error: LockError) -> Self;
    fn is_error(&self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T, E: From<LockError>> LockResult for Result<T, E> {
    fn from_lock_error(error: LockError) -> Self {
        Err(error.into())
    }

    fn is_error(&self) -> bool {
        self.is_err()
    }
}

pub fn into_result<R: LockResult>(outcome: Outcome<R>) -> R {
    keep_own_error(outcome, R::is_error).unwrap_or_else(R::from_lock_error)
}

/// Gives a closure its signature, so that `on_error` can have a statement of its own.
pub fn handler<R, F: FnOnce(LockError) -> R>(_: &Outcome<R>, on_error: F) -> F {
    on_error
}

pub fn handle<R>(
    site: &'static Site,
    outcome: Outcome<R>,
    is_error: impl FnOnce(&R) -> bool,
    on_error: impl FnOnce(LockError) -> R,
) -> R {
    keep_own_error(outcome, is_error).unwrap_or_else(|error| {
        if error.kind() != ErrorKind::Busy {
            let error = error.clone();
            crate::env::report(move || site.warn("lock failure passed to `on_error`", &error));
        }
        on_error(error)
    })
}

fn keep_own_error<R>(
    outcome: Outcome<R>,
    is_error: impl FnOnce(&R) -> bool,
) -> Result<R, LockError> {
    match outcome {
        Outcome::Unprotected(value, error) => {
            if is_error(&value) {
                Ok(value)
            } else {
                Err(error)
            }
        }
        outcome => outcome.into_value(),
    }
}
