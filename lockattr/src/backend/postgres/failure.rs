//! Which of the driver's errors a retry can cure.

use std::error::Error;

use tokio_postgres::Config;
use tokio_postgres::config::SslNegotiation;
use tokio_postgres::error::SqlState;

use crate::backend::tls;
use crate::types::error::{ErrorKind, LockError};

const ADVICE: &str = "have the database's owner run `lockattr::postgres::SCHEMA`, which `lockctl schema` prints, \
    if that is yet to be done, and grant this role USAGE on the schema and SELECT, INSERT, UPDATE, DELETE on its tables";

const CHANNEL_BINDING: &str = "channel binding needs TLS, a log-in by SCRAM, and a server whose certificate is signed \
    with RSA or with ECDSA and SHA-256 or SHA-384: RSA-PSS, Ed25519 and ECDSA with SHA-512 are not supported";

const ROW_SECURITY: &str = "row-level security is on for a table of the schema `lockattr`, and could hide a lock: \
    ALTER that table with DISABLE ROW LEVEL SECURITY, or give this role BYPASSRLS";

/// No socket could be opened.
pub(super) fn unreachable(error: std::io::Error) -> LockError {
    LockError::unavailable("cannot connect to the server").caused_by(error.into())
}

/// Why TLS itself failed, if it did.
pub(super) fn of_tls(error: &tokio_postgres::Error) -> Option<&rustls::Error> {
    tls::refusal(error.source()?.downcast_ref()?)
}

/// The log-in with this `config` failed.
pub(super) fn refused(error: tokio_postgres::Error, config: &Config) -> LockError {
    if let Some(cause) = of_tls(&error) {
        let text = format!("the TLS handshake failed{}", tls::cure(cause));
        return error.into_source().into_iter().fold(LockError::config(text), LockError::caused_by);
    }
    let Some(refusal) = error.as_db_error() else {
        let failure = failure(error);
        let is_direct = config.get_ssl_negotiation() == SslNegotiation::Direct;
        if !(is_direct && failure.explanation().contains("TLS handshake")) {
            return failure;
        }
        // An older server hangs up, but so does one that is going down.
        let hint = "`sslnegotiation=direct` needs PostgreSQL 17 or later";
        return failure.reworded(failure.kind(), format!("{}; {hint}", failure.cause()));
    };
    let (code, message) = (refusal.code(), refusal.message());
    let is_about_a_setting = [
        SqlState::UNDEFINED_OBJECT,
        SqlState::INVALID_PARAMETER_VALUE,
        SqlState::SYNTAX_ERROR,
        SqlState::CANT_CHANGE_RUNTIME_PARAM,
        SqlState::FEATURE_NOT_SUPPORTED,
    ]
    .contains(code)
        || message.contains("to set parameter");
    // PgBouncer has one code for everything.
    if message.contains("unsupported startup parameter") || message.contains("unsupported options")
    {
        let cause = "the pooler refused a setting: take it out of the URL's `options`, or list it in the pooler's `ignore_startup_parameters`";
        LockError::config(cause).privately(message)
    } else if is_about_a_setting && config.get_options().is_some() {
        LockError::config("the server refused a setting: take it out of the URL's `options`")
            .privately(message)
    } else {
        failure(error)
    }
}

pub(super) fn failure(error: tokio_postgres::Error) -> LockError {
    let Some(refusal) = error.as_db_error() else {
        let cause =
            error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
        // The driver has no kinds of error to match on.
        if cause.contains("channel binding") {
            return LockError::config(CHANNEL_BINDING).privately(cause);
        }
        if cause.contains("password missing") {
            return LockError::config(
                "password missing: put it in the URL or in PGPASSWORD, since .pgpass is not read",
            );
        }
        let kind =
            if cause.contains("certificate") { ErrorKind::Config } else { ErrorKind::Unavailable };
        // The driver's own words are fixed texts, and the rest is in its source.
        let failure = LockError::new(kind, error.to_string());
        return error.into_source().into_iter().fold(failure, LockError::caused_by);
    };
    let (code, message) = (refusal.code(), refusal.message());
    // PgBouncer has one code for everything.
    let is_log_in = code.code().starts_with("28")
        || message.contains("authentication failed")
        || message.starts_with("no such ");
    let failure = if *code == SqlState::INSUFFICIENT_PRIVILEGE {
        // The server's messages may be translated, and the names of its functions are not.
        match refusal.routine() {
            Some("check_enable_rls" | "ExecWithCheckOptions") => LockError::config(ROW_SECURITY),
            Some("CheckMyDatabase") => {
                LockError::config("the role may not connect: grant it CONNECT on the database")
            }
            _ => LockError::config(format!("the role lacks a privilege: {ADVICE}")),
        }
    } else if is_log_in || *code == SqlState::INVALID_CATALOG_NAME {
        LockError::config("the server refused the user, the password or the database")
    } else {
        LockError::unavailable("the server answered with an error")
    };
    failure.privately(message)
}
