//! What can be seen of a lock from outside.

use std::fmt;
use std::time::Duration;

use super::terms::Limit;
use super::token;

/// How many waiters a snapshot names: more than an operator reads, and few enough for a cheap request.
pub(crate) const QUEUE_SHOWN: usize = 100;

/// A snapshot of one lock, from [`Client::inspect`](crate::Client::inspect).
#[derive(Clone, Debug)]
pub struct LockInfo {
    pub(crate) key: String,
    pub(crate) holders: Vec<Holder>,
    pub(crate) waiters: usize,
    pub(crate) queue: Vec<Waiter>,
}

impl LockInfo {
    pub(crate) fn free() -> Self {
        Self { key: String::new(), holders: Vec::new(), waiters: 0, queue: Vec::new() }
    }

    /// The key, without the client's prefix.
    #[must_use]
    pub fn key(&self) -> &str {
        &self.key
    }

    /// One for an ordinary lock, and possibly several for readers and permits.
    #[must_use]
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// Until the last lease ends, if none is renewed. `None` for a key without an expiry.
    #[must_use]
    pub fn time_left(&self) -> Option<Duration> {
        self.holders.iter().filter_map(Holder::time_left).max()
    }

    /// How many calls wait for it, as their clients last reported. A quorum and Redisson's format count none.
    #[must_use]
    pub fn waiters(&self) -> usize {
        self.waiters
    }

    /// The first waiter of each client, in order, and at most 100. In memory it has the first 100 waiters.
    #[must_use]
    pub fn queue(&self) -> &[Waiter] {
        &self.queue
    }
}

/// One holder of a lock. Its `Display` says who it is, and for how long. `{:#}` leaves the time out.
#[derive(Clone, Debug)]
pub struct Holder {
    pub(crate) token: Option<String>,
    pub(crate) time_left: Option<Duration>,
    pub(crate) limit: Limit,
    pub(crate) held_for: Option<Duration>,
    pub(crate) has_ended: bool,
    label: Option<String>,
}

impl Holder {
    /// The owner token. `None` where the key holds something else, which may be data and is
    /// never shown.
    #[must_use]
    pub fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// The holder's host name, where it uses lockattr.
    #[must_use]
    pub fn host(&self) -> Option<&str> {
        self.origin().map(|origin| origin.host)
    }

    /// The holder's process id, where it uses lockattr.
    #[must_use]
    pub fn process(&self) -> Option<u32> {
        self.origin().map(|origin| origin.process)
    }

    /// The path of the annotated function, where the attribute took the lock.
    #[must_use]
    pub fn function(&self) -> Option<&str> {
        self.origin().map(|origin| origin.function).filter(|function| !function.is_empty())
    }

    /// The call's `label`, if it gave one.
    #[must_use]
    pub fn label(&self) -> Option<&str> {
        self.label.as_deref()
    }

    /// How long it has held the key. It can be off by as much as its host's clock is from this
    /// one's. `None` where it is unknown, as for another library.
    #[must_use]
    pub fn held_for(&self) -> Option<Duration> {
        self.held_for
    }

    /// Until this lease ends, if it is not renewed. `None` for a key without an expiry.
    #[must_use]
    pub fn time_left(&self) -> Option<Duration> {
        self.time_left
    }

    /// Whether its work is over, and the key is only kept: by `min_hold`, `cooldown`,
    /// [`release_after`](crate::Guard::release_after) or [`detach`](crate::Guard::detach). False where
    /// that is unknown, as for a holder that has crashed.
    #[must_use]
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// The most holders that this one allows: 1 for an ordinary lock, `None` for a reader.
    #[must_use]
    pub fn permits(&self) -> Option<u32> {
        (self.limit != Limit::READ).then_some(self.limit.0)
    }

    pub(crate) fn new(token: Option<&str>, time_left: Option<Duration>, limit: Limit) -> Self {
        let origin = token.and_then(token::origin);
        Self {
            token: token.map(str::to_owned),
            time_left,
            limit,
            held_for: None,
            has_ended: origin.as_ref().is_some_and(|origin| origin.is_kept),
            label: origin.and_then(|origin| origin.label()),
        }
    }

    /// Adds how long it has held its key. Unless the server has `counted` that, its token tells,
    /// beside the Unix time `now`.
    pub(crate) fn timed(self, counted: Option<Duration>, now: u64) -> Self {
        let since = self.origin().and_then(|origin| origin.since);
        let by_token = since.map(|since| Duration::from_millis(now.saturating_sub(since)));
        Self { held_for: counted.or(by_token), ..self }
    }

    /// As it would be reported `age` later, if nothing had changed.
    pub(crate) fn aged(&self, age: Duration) -> Self {
        let time_left = self.time_left.map(|left| left.saturating_sub(age));
        Self { time_left, held_for: self.held_for.map(|held| held + age), ..self.clone() }
    }

    /// It has no owner and no expiry, so it will never come free.
    pub(crate) fn is_data(&self) -> bool {
        self.token.is_none() && self.time_left.is_none()
    }

    /// What stays the same while its client hands the key from turn to turn.
    pub(crate) fn id(&self) -> Option<&str> {
        self.token().map(token::id)
    }

    pub(crate) fn origin(&self) -> Option<token::Origin<'_>> {
        token::origin(self.token()?)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(function) = self.function() {
            write!(f, "{} in ", function.escape_debug())?;
        }
        match (self.origin(), self.token(), self.time_left) {
            (Some(origin), ..) => {
                write!(f, "process {} on {}", origin.process, origin.host.escape_debug())?;
                self.label().map_or(Ok(()), |label| write!(f, " as {label:?}"))?;
                let held_for = self.held_for.filter(|_| !f.alternate());
                held_for.map_or(Ok(()), |held_for| write!(f, " for {held_for:.1?}"))
            }
            (None, _, None) => {
                f.write_str("a value with no expiry, which looks like data and not a lock")
            }
            (None, Some(owner), _) => write!(f, "Redisson owner {}", owner.escape_debug()),
            (None, None, _) => f.write_str("another library's lock, or data"),
        }
    }
}

/// One who waits for a lock. Its `Display` says who it is.
#[derive(Clone, Debug)]
pub struct Waiter(pub(crate) Holder);

impl Waiter {
    pub(crate) fn new(token: &str, limit: Limit) -> Self {
        Self(Holder::new(Some(token), None, limit))
    }

    /// The waiter's host name.
    #[must_use]
    pub fn host(&self) -> Option<&str> {
        self.0.host()
    }

    /// The waiter's process id.
    #[must_use]
    pub fn process(&self) -> Option<u32> {
        self.0.process()
    }

    /// The path of the annotated function, where the attribute asked for the lock.
    #[must_use]
    pub fn function(&self) -> Option<&str> {
        self.0.function()
    }

    /// The call's `label`, if it gave one.
    #[must_use]
    pub fn label(&self) -> Option<&str> {
        self.0.label()
    }
}

impl fmt::Display for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
