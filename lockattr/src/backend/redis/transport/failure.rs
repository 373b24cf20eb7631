//! Sorts Redis's errors into ours.

use redis::{ErrorKind as RedisKind, RedisError, ServerError};

use super::request::Request;
use crate::types::error::ErrorKind::{Config, Unavailable};
use crate::types::error::{LockError, Result};

pub(super) const CANNOT_CONNECT: &str = "cannot connect to the server";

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

/// States of one server, which the next connection to its address may not meet: it may have been
/// replaced. Errors from inside a script all have the code `ERR` on some versions, so the text decides.
const STATES: [&str; 7] =
    ["READONLY", "LOADING", "MASTERDOWN", "BUSY ", "NOREPLICAS", "MISCONF", "CLUSTERDOWN"];

/// Whether a server's error says only that it cannot serve just now.
pub(super) fn is_passing(text: &str) -> bool {
    STATES.iter().any(|state| text.contains(state))
}

const REFUSALS: [&str; 9] = [
    "NOPERM",
    "ACL failure",
    "user executing the script",
    "no permissions",
    "unknown command",
    "unsupported command",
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
    // An unknown command is quoted with its arguments, which can be a whole script.
    let text = format!("{code} {}", details.split(", with args").next().unwrap_or_default());
    let answered = |kind, cause: &str| {
        LockError::new(kind, cause).privately(format_args!("{address} answered: {text}"))
    };
    if REFUSALS.iter().any(|refusal| text.contains(refusal)) {
        Err(answered(Config, "the server refused a command, or the user's ACL did"))
    } else if text.contains("READONLY") {
        let cause = "the server is a replica, and locks need the primary";
        Ok(Detour::Reconnect(LockError::unavailable(cause).privately(address)))
    } else if is_passing(&text) {
        Ok(Detour::Reconnect(answered(Unavailable, "the server is not ready")))
    } else if matches!(code, "NOAUTH" | "WRONGPASS") {
        Ok(Detour::Reconnect(answered(Config, "the connection's log-in has expired")))
    } else {
        Err(answered(Unavailable, "the server answered with an error"))
    }
}

/// Servers and proxies each have their own words for keys that are not on one shard.
pub(super) fn is_about_slots(error: &ServerError) -> bool {
    let text = format!("{} {}", error.code(), error.details().unwrap_or_default()).to_lowercase();
    ["slot", "shard", "same node"].iter().any(|word| text.contains(word))
}

/// How a `HELLO` went wrong.
pub(super) enum Greeting {
    Unknown,
    HungUp,
    Failed,
}

fn says(error: &RedisError, words: &[&str]) -> bool {
    let text = error.to_string();
    words.iter().any(|word| text.contains(word))
}

fn is_about_tls(error: &RedisError) -> bool {
    says(error, &["ertificate", "fatal alert", "corrupt message"])
}

pub(super) fn of_hello(error: &RedisError) -> Greeting {
    if error.is_io_error() {
        return if is_about_tls(error) { Greeting::Failed } else { Greeting::HungUp };
    }
    let words =
        ["unknown command", "Unknown command", "unsupported command", "NOPROTO", "invalid request"];
    // Some ask for a password before they admit to lacking a command.
    let wants_auth = error.code() == Some("NOAUTH");
    if error.kind() == RedisKind::RESP3NotSupported || wants_auth || says(error, &words) {
        Greeting::Unknown
    } else {
        Greeting::Failed
    }
}

pub(super) fn from_connecting(address: &str, error: &RedisError) -> LockError {
    if !error.is_io_error() {
        return from_log_in(error).privately(address);
    }
    let failure = if is_about_tls(error) {
        LockError::config("the server failed the TLS handshake")
    } else {
        LockError::unavailable(CANNOT_CONNECT)
    };
    failure.caused_by(Box::new(error.clone())).privately(address)
}

/// A server can echo the log-in in its error, so none of its words are passed on.
fn from_log_in(error: &RedisError) -> LockError {
    let says = |words| says(error, words);
    let mut states = STATES.iter().map(|state| state.trim());
    let refusal = if let Some(state) = states.find(|state| error.code() == Some(state)) {
        return LockError::unavailable(format!("the server is not ready: it answered {state}"));
    } else if error.code() == Some("NOAUTH") {
        "needs a password".into()
    } else if error.kind() == RedisKind::AuthenticationFailed
        || says(&["WRONGPASS", "AUTH", "auth", "password"])
    {
        "refused the user name or password".into()
    } else if error.code() == Some("NOPERM") {
        "does not let this user SELECT a database".into()
    } else if says(&["DB index", "SELECT", "select"]) {
        "refused the database number".into()
    } else if error.kind() == RedisKind::InvalidClientConfig {
        format!("cannot be used: {error}")
    } else if error.code() == Some("DENIED") {
        "is in protected mode".into()
    } else {
        let cause =
            if says(&["max number of clients"]) { "too many clients" } else { error.category() };
        return LockError::unavailable(format!("the server refused the connection: {cause}"));
    };
    LockError::config(format!("the server {refusal}"))
}
