//! A request and its reply.

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, FromRedisValue, Value};
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::types::error::{LockError, Result};
use crate::types::receipt::Receipt;

/// A shorter silence is as likely the scheduler's doing, and not worth a new connection.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);

pub(crate) struct Script {
    pub(super) source: String,
    pub(super) hash: String,
}

impl Script {
    pub(crate) fn new(source: impl Into<String>) -> Self {
        let source = source.into();
        Self { hash: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Command(&'static str),
    Script(&'static Script),
}

#[derive(PartialEq)]
pub(crate) enum Arg {
    Word(&'static str),
    Text(Arc<str>),
    Number(u64),
}

/// It decides whether the server's `Health` can stop a request.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Upkeep,
    Inspection,
    Grant,
}

pub(crate) struct Request {
    pub(super) purpose: Purpose,
    pub(super) operation: Operation,
    /// A script's one key, or a command's first argument. It is left out if empty.
    pub(super) key: Arc<str>,
    /// A script's further keys. They are left out wherever they could be on other shards.
    pub(super) other_keys: Vec<Arc<str>>,
    /// It has room for those of a plain grant or release.
    pub(super) args: SmallVec<[Arg; 5]>,
    /// How many leading arguments it shares with the requests that it can be merged with.
    pub(super) shared: Option<usize>,
    /// Its reply is a list with one value for each key.
    pub(super) is_listed: bool,
    /// Whether a reply, other than an error, is one that this request can have.
    pub(super) fits: fn(&Value) -> bool,
    /// It is left out where it could make a proxy hang up.
    pub(super) is_optional: bool,
    /// It was merged, and its key was not found.
    pub(super) was_missing: bool,
    pub(super) receipt: Option<Receipt>,
    pub(super) is_urgent: bool,
    /// It may take until then, whatever the timeouts.
    pub(super) until: Option<Instant>,
    pub(super) channel: Option<String>,
    pub(super) patience: Option<Duration>,
    pub(super) replicated: bool,
    pub(super) even_if_abandoned: bool,
    /// It follows an `ASK` redirect.
    pub(super) asking: bool,
    /// The server has said that it lacks the script.
    pub(super) needs_source: bool,
}

pub(crate) struct Reply {
    pub(crate) value: Value,
    /// Whether enough replicas have what the request wrote.
    pub(crate) replicated: Result<()>,
}

impl Request {
    pub(crate) fn command(name: &'static str, first: &Arc<str>) -> Self {
        Self::new(Operation::Command(name), first)
    }

    pub(crate) fn script(script: &'static Script, key: &Arc<str>) -> Self {
        Self::new(Operation::Script(script), key)
    }

    fn new(operation: Operation, key: &Arc<str>) -> Self {
        Self {
            purpose: Purpose::Upkeep,
            operation,
            key: key.clone(),
            other_keys: Vec::new(),
            args: SmallVec::new(),
            shared: None,
            is_listed: false,
            fits: |_| false,
            is_optional: false,
            was_missing: false,
            receipt: None,
            is_urgent: false,
            until: None,
            channel: None,
            patience: None,
            replicated: false,
            even_if_abandoned: false,
            asking: false,
            needs_source: false,
        }
    }

    pub(crate) fn arg(mut self, arg: impl Into<Arg>) -> Self {
        self.args.push(arg.into());
        self
    }

    pub(crate) fn purpose(mut self, purpose: Purpose) -> Self {
        self.purpose = purpose;
        self
    }

    /// The script must do without this key if it is left out, or is on a shard where it seems to be missing.
    pub(crate) fn also_key(mut self, key: &Arc<str>) -> Self {
        self.other_keys.push(key.clone());
        self
    }

    /// The script takes many keys, then the arguments so far, then each key's further arguments.
    /// It answers with one value for each key. The request may move ahead of others in its batch.
    pub(crate) fn mergeable(mut self) -> Self {
        self.shared = Some(self.args.len());
        self.listed()
    }

    /// It is answered as a mergeable request is, but goes alone.
    pub(crate) fn listed(mut self) -> Self {
        self.is_listed = true;
        self
    }

    /// Any other reply ends the connection.
    pub(crate) fn expecting(mut self, fits: fn(&Value) -> bool) -> Self {
        self.fits = fits;
        self
    }

    pub(crate) fn optional(mut self) -> Self {
        self.is_optional = true;
        self
    }

    pub(crate) fn with_source(mut self) -> Self {
        self.needs_source = true;
        self
    }

    pub(crate) fn tracked(mut self, receipt: &Receipt) -> Self {
        self.receipt = Some(receipt.clone());
        self
    }

    /// It goes ahead of all other requests, and does not wait for room on the connection.
    /// With `until`, it may take until then, whatever the timeouts.
    pub(crate) fn urgent(mut self, until: Option<Instant>) -> Self {
        (self.is_urgent, self.until) = (true, until);
        self
    }

    /// Subscribes to `channel` first, if the connection has not yet and the server allows it.
    pub(crate) fn listening(mut self, channel: String) -> Self {
        self.channel = Some(channel);
        self
    }

    /// Avoids a connection that has owed a reply for this long.
    pub(crate) fn patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience.max(LEAST_PATIENCE));
        self
    }

    /// Waits for the replicas, where the client is set to.
    pub(crate) fn replicated(mut self) -> Self {
        self.replicated = true;
        self
    }

    /// By default a request that has not left yet is dropped with its future.
    pub(crate) fn even_if_abandoned(mut self) -> Self {
        self.even_if_abandoned = true;
        self
    }

    pub(super) fn merges_with(&self, other: &Self) -> bool {
        let (Operation::Script(ours), Operation::Script(theirs)) =
            (self.operation, other.operation)
        else {
            return false;
        };
        let same_start = |shared| self.args[..shared] == other.args[..shared];
        std::ptr::eq(ours, theirs)
            && self.shared == other.shared
            && self.shared.is_some_and(same_start)
    }
}

impl Arg {
    pub(super) fn write(&self, command: &mut Cmd) {
        match self {
            Self::Word(word) => command.arg(word),
            Self::Text(text) => command.arg(&**text),
            Self::Number(number) => command.arg(number),
        };
    }
}

impl From<&'static str> for Arg {
    fn from(word: &'static str) -> Self {
        Self::Word(word)
    }
}

impl From<Arc<str>> for Arg {
    fn from(text: Arc<str>) -> Self {
        Self::Text(text)
    }
}

impl From<&Arc<str>> for Arg {
    fn from(text: &Arc<str>) -> Self {
        Self::Text(text.clone())
    }
}

impl From<String> for Arg {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<u64> for Arg {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

pub(crate) fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    T::from_redis_value(value).map_err(|_| odd_reply())
}

pub(crate) fn odd_reply() -> LockError {
    LockError::unavailable("Redis gave a reply of an unexpected shape").in_doubt()
}
