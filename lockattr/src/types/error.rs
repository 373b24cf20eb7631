//! The error type.

use std::error::Error;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::info::Holder;
use super::terms::Limit;

const CYCLE: &str = "this wait was ended to break a deadlock";

/// Why a call failed. "The body" is that of the call that raised the error, not of its callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Someone else held the lock for all of `wait`, or would have: see [`LockError::cycle`]. The body
    /// did not start.
    Busy,
    /// The server did not answer, or too few replicas or servers did. The body did not start.
    Unavailable,
    /// No client, a bad URL, refused credentials or ACL, or an option that the backend lacks. The
    /// body did not start.
    Config,
    /// A key or an option is out of range. The body did not start.
    InvalidInput,
    /// What the call tree already holds makes the request impossible. The body did not start.
    Deadlock,
    /// The lease ended under the body, whose effects may have happened. A body that is handed a
    /// lease that has already ended does not start.
    Lost,
    /// `max_hold` passed under the body, whose effects may have happened.
    HeldTooLong,
}

/// A failed call.
///
/// Its `Display` says what happened to which key, and is safe to show to a caller. Who holds the lock,
/// a server's address and the server's own words are in [`source`](Error::source), and in `Debug`. No
/// part of it has a password.
///
/// ```
/// use lockattr::{ErrorKind, LockError};
///
/// let error = LockError::from(ErrorKind::Busy); // for your own tests
/// assert_eq!(error.kind(), ErrorKind::Busy);
/// ```
#[derive(Clone)]
pub struct LockError(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    key: Option<String>,
    /// It is safe to show to anyone.
    cause: String,
    cycle: Option<Box<[String]>>,
    holder: Option<Holder>,
    retry_after: Option<Duration>,
    source: Option<Source>,
    in_doubt: bool,
    is_key_hidden: bool,
    /// Work that a retry would repeat has begun.
    is_after_start: bool,
}

/// It is never changed, so a panic cannot leave it half-written.
type Source = Arc<AssertUnwindSafe<Box<dyn Error + Send + Sync>>>;

/// A part of an error that is only for logs.
#[derive(Debug)]
struct Private {
    text: String,
    source: Option<Source>,
}

pub(crate) type Result<T, E = LockError> = std::result::Result<T, E>;

impl LockError {
    /// What went wrong, for matching.
    #[must_use]
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the whole call can be made again with no work done twice: this is `Busy` or `Unavailable`,
    /// and no locked body had started in the call tree.
    ///
    /// It is false for a nested call's error, since the body around it may have charged a card. So it is
    /// for an error from a [`Lease`](crate::Lease), a [`Guard`](crate::Guard) or a forced release.
    #[must_use]
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind(), ErrorKind::Busy | ErrorKind::Unavailable) && !self.0.is_after_start
    }

    /// The key concerned, without the client's prefix.
    #[must_use]
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// For a `Busy` that came early, to end a deadlock between calls: the keys of that cycle. The
    /// first is the one that this call waited for, and each one's holder waited for the next.
    #[must_use]
    pub fn cycle(&self) -> Option<&[String]> {
        self.0.cycle.as_deref()
    }

    /// For `Busy`: who held the key when the server was last asked, if it named anyone.
    #[must_use]
    pub fn holder(&self) -> Option<&Holder> {
        self.0.holder.as_ref()
    }

    /// For `Busy`: how long after this error the holder is gone, as for an HTTP `Retry-After`. That is
    /// known only if it [has ended](Holder::has_ended), and just keeps the key.
    #[must_use]
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    pub(crate) fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self(Arc::new(Details {
            kind,
            key: None,
            cause,
            cycle: None,
            holder: None,
            retry_after: None,
            source: None,
            in_doubt: false,
            is_key_hidden: false,
            is_after_start: false,
        }))
    }

    pub(crate) fn config(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, cause)
    }

    pub(crate) fn invalid(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, cause)
    }

    pub(crate) fn unavailable(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }

    /// Marks a failed request that the server may have carried out, or may yet.
    pub(crate) fn in_doubt(mut self) -> Self {
        Arc::make_mut(&mut self.0).in_doubt = true;
        self
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.0.in_doubt
    }

    /// Marks an error that a caller must not answer by starting again.
    pub(crate) fn after_start(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_after_start = true;
        self
    }

    pub(super) fn hidden_from_events(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_key_hidden = true;
        self
    }

    /// The error as an event may show it.
    pub(super) fn shown(&self) -> Self {
        match (self.0.is_key_hidden, self.cycle()) {
            (false, _) => self.clone(),
            (true, None) => self.retold(),
            (true, Some(_)) => Self::new(self.kind(), CYCLE),
        }
    }

    pub(crate) fn caused_by(mut self, source: Box<dyn Error + Send + Sync>) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(AssertUnwindSafe(source)));
        self
    }

    /// Adds what must not reach a service's callers, such as an address, ahead of the source so far.
    pub(crate) fn privately(self, text: impl fmt::Display) -> Self {
        let private = Private { text: text.to_string(), source: self.0.source.clone() };
        self.caused_by(Box::new(private))
    }

    /// One error for the failures of several servers. `None` if there are none.
    pub(crate) fn of_several<'a>(failures: impl Iterator<Item = &'a Self>) -> Option<Self> {
        let failures: Vec<_> = failures.collect();
        let gravest = failures.iter().max_by_key(|error| error.kind() == ErrorKind::Config)?;
        let mut all: Vec<_> = failures.iter().map(|error| error.explanation()).collect();
        all.dedup();
        if all.len() == 1 {
            return Some(gravest.retold());
        }
        Some(Self::new(gravest.kind(), &gravest.0.cause).privately(all.join("; ")))
    }

    /// The same failure, for a caller whose own request it was not.
    pub(crate) fn retold(&self) -> Self {
        self.reworded(self.kind(), self.cause())
    }

    /// A new error that keeps this one's source.
    pub(crate) fn reworded(&self, kind: ErrorKind, cause: impl Into<String>) -> Self {
        let mut error = Self::new(kind, cause);
        Arc::make_mut(&mut error.0).source = self.0.source.clone();
        error
    }

    pub(crate) fn busy(holder: impl fmt::Display, waited: Option<Duration>) -> Self {
        Self::refused(format_args!("held by {holder}"), waited)
    }

    fn refused(reason: fmt::Arguments<'_>, waited: Option<Duration>) -> Self {
        let waited = waited.map(|waited| format!(", after waiting {waited:.0?}"));
        Self::new(ErrorKind::Busy, format!("{reason}{}", waited.unwrap_or_default()))
    }

    /// `Busy` for a call that tolerates `wanted` holders.
    pub(crate) fn held_by(holder: Holder, wanted: Limit, waited: Option<Duration>) -> Self {
        let mut error = match holder.time_left().filter(|_| holder.has_ended()) {
            Some(left) => Self::refused(format_args!("kept for {left:.1?} more"), waited)
                .privately(format_args!("by {holder:#}, whose work has ended")),
            None => Self::busy("another caller", waited).privately(&holder),
        };
        let details = Arc::make_mut(&mut error.0);
        // One reader that leaves makes no room, nor does one permit for a stricter call.
        let makes_room = holder.limit != Limit::READ && holder.limit <= wanted;
        details.retry_after = holder.time_left().filter(|_| makes_room && holder.has_ended());
        details.holder = Some(holder);
        error
    }

    /// The key came free too late in the `wait` for the requests that had to follow.
    pub(crate) fn delayed(waited: Duration) -> Self {
        Self::busy("others for most of the wait", Some(waited))
    }

    pub(crate) fn in_cycle(keys: Vec<String>, holder: Option<Holder>, story: &str) -> Self {
        let mut error = Self::new(ErrorKind::Busy, CYCLE).privately(story);
        let details = Arc::make_mut(&mut error.0);
        (details.key, details.cycle) = (keys.first().cloned(), Some(keys.into()));
        details.holder = holder;
        error
    }

    pub(crate) fn unanswered(span: Duration) -> Self {
        Self::unavailable(format!("the server did not answer for {span:.0?}"))
    }

    pub(crate) fn too_late(took: Duration) -> Self {
        Self::unavailable(format!("the grant took {took:?}, which leaves too little of the `ttl`"))
    }

    pub(crate) fn too_long(max_hold: Duration) -> Self {
        Self::new(ErrorKind::HeldTooLong, format!("`max_hold` is {max_hold:?}"))
    }

    pub(crate) fn for_key(mut self, key: &str) -> Self {
        if self.0.key.is_none() {
            Arc::make_mut(&mut self.0).key = Some(key.into());
        }
        self
    }

    pub(crate) fn cause(&self) -> &str {
        &self.0.cause
    }

    /// The cause with its sources, for a log.
    pub(crate) fn explanation(&self) -> String {
        self.with_sources(self.cause().to_owned())
    }

    /// The whole message with its sources, for a log.
    pub(crate) fn logged(&self) -> String {
        self.with_sources(self.to_string())
    }

    fn with_sources(&self, start: String) -> String {
        let sources = std::iter::successors(self.source(), |source| (*source).source());
        sources.fold(start, |text, source| format!("{text}: {source}"))
    }
}

impl fmt::Display for Private {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Error for Private {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| &*source.0 as _)
    }
}

impl fmt::Display for LockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lock")?;
        // Keys come from users' input: escaped and cut short, one cannot forge or flood a log.
        match self.key().map(|key| (key, key.char_indices().nth(256))) {
            Some((key, Some((end, _)))) => write!(f, " {:?}...", &key[..end])?,
            Some((key, None)) => write!(f, " {key:?}")?,
            None => {}
        }
        f.write_str(match self.kind() {
            ErrorKind::Busy => " is busy",
            ErrorKind::Unavailable => " is unavailable",
            ErrorKind::Config => " is misconfigured",
            ErrorKind::InvalidInput => " has invalid input",
            ErrorKind::Deadlock => " would deadlock",
            ErrorKind::Lost => " was lost",
            ErrorKind::HeldTooLong => " was held too long",
        })?;
        if self.cause().is_empty() { Ok(()) } else { write!(f, ": {}", self.cause()) }
    }
}

impl fmt::Debug for LockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({})", self.kind(), self.logged())
    }
}

impl Error for LockError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source.as_deref().map(|source| &*source.0 as _)
    }
}

impl From<ErrorKind> for LockError {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, "")
    }
}

impl From<LockError> for io::Error {
    fn from(error: LockError) -> Self {
        let kind = match error.kind() {
            ErrorKind::Busy => io::ErrorKind::ResourceBusy,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Deadlock => io::ErrorKind::Deadlock,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
