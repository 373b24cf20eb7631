//! Sorts Redis's errors into ours.

use redis::{ErrorKind as RedisKind, RedisError, ServerError};

use super::Request;
use crate::types::error::{LockError, Result};

pub(super) enum Failure {
    Final(LockError),
    /// The request did not run, and may do better elsewhere.
    Detour(Box<Request>, Detour),
}

#[derive(Clone)]
pub(super) enum Detour {
    /// With the error to give if new connections do no better.
    Reconnect(LockError),
    Redirect {
        to: String,
        for_good: bool,
    },
}

impl Failure {
    pub(super) fn into_detour(self) -> Result<(Box<Request>, Detour)> {
        match self {
            Self::Final(error) => Err(error),
            Self::Detour(request, detour) => Ok((request, detour)),
        }
    }
}

/// Errors from inside a script all have the code `ERR` on some versions, so the text decides.
const REFUSALS: [&str; 9] = [
    "NOPERM",
    "NOAUTH",
    "ACL failure",
    "user executing the script",
    "no permissions",
    "unknown command",
    "cluster support disabled",
    "No such master",
    "CROSSSLOT",
];

/// An error reply to a request, which never holds a password.
pub(super) fn from_reply(address: &str, error: &ServerError) -> Result<Detour> {
    let (code, details) = (error.code(), error.details().unwrap_or_default());
    if let ("MOVED" | "ASK", Some((_slot, to))) = (code, details.split_once(' ')) {
        return Ok(Detour::Redirect { to: to.into(), for_good: code == "MOVED" });
    }
    let text = format!("{address} answered: {code} {details}");
    if text.contains("READONLY") {
        Ok(Detour::Reconnect(LockError::unavailable(format!(
            "{address} is a replica, and locks need the primary"
        ))))
    } else if REFUSALS.iter().any(|refusal| text.contains(refusal)) {
        Err(LockError::config(text))
    } else {
        Err(LockError::unavailable(text))
    }
}

/// A server can echo the log-in in its error, so none of its words are passed on.
pub(super) fn from_connecting(address: &str, error: &RedisError) -> LockError {
    let text = error.to_string();
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let refusal = if error.is_io_error() {
        if !says(&["ertificate", "fatal alert", "corrupt message"]) {
            return LockError::unavailable(format!("cannot connect to {address}: {text}"));
        }
        format!("failed the TLS handshake: {text}")
    } else if error.kind() == RedisKind::RESP3NotSupported || says(&["unknown command", "NOPROTO"])
    {
        "does not know HELLO 3: lockattr needs Redis 6.2 or later, or Valkey".into()
    } else if error.code() == Some("NOAUTH") {
        "needs a password".into()
    } else if error.kind() == RedisKind::AuthenticationFailed || says(&["WRONGPASS", "AUTH"]) {
        "refused the user name or password".into()
    } else if says(&["switch database"]) {
        "refused the database number".into()
    } else if error.kind() == RedisKind::InvalidClientConfig {
        format!("cannot be used: {text}")
    } else if error.code() == Some("DENIED") {
        "is in protected mode".into()
    } else {
        let cause =
            if says(&["max number of clients"]) { "too many clients" } else { error.category() };
        return LockError::unavailable(format!("{address} refused the connection: {cause}"));
    };
    LockError::config(format!("{address} {refusal}"))
}
