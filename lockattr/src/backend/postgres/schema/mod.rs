//! The schema's numbered steps, and how a client brings a database up to date.
//!
//! One statement runs every step in order, under an advisory lock, so an upgrade is all or nothing.
//! That puts three rules on a step:
//!
//! - It is safe to run again. An earlier release's text may have been run since, which sets
//!   `lockattr.version()` back along with the functions that it defines.
//! - It keeps what earlier releases store and call, since they go on running beside it.
//! - Once released, it never changes.
//!
//! Locks work on every version. So a client tries to upgrade once, as it first connects, and goes on
//! whatever the outcome. It tries again only for a call that needs what is missing.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join3;
use tokio::time::Instant;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{Client, Error};

use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::locked;
use crate::types::time::millis;

/// The number of the last step. It is a macro so that `concat!` can use it.
macro_rules! latest {
    () => {
        3
    };
}

/// The tables without which a client cannot work, as SQL for an array of names.
macro_rules! tables {
    () => {
        "'{lockattr.locks,lockattr.holders,lockattr.waiters,lockattr.clients,lockattr.boards,lockattr.counter}'::text[]"
    };
}

/// The statement that runs the steps. It leaves a later version alone, and this one if `$is_whole`.
macro_rules! script {
    ($($is_whole:expr),+) => {
        concat!(
            "-- Creates lockattr's schema, or upgrades it to version ",
            latest!(),
            ". It is one statement, and is safe to run again.
DO $upgrade$
DECLARE installed integer := 0; caller text := current_setting('role'); keeper text;
BEGIN
PERFORM pg_advisory_xact_lock(hashtext('lockattr schema'));
-- New objects go to the owner of the old ones, who can then apply later steps. Reading a catalog
-- also makes this session see what was committed while it waited.
SELECT pg_get_userbyid(proowner) INTO keeper FROM pg_proc WHERE oid = to_regprocedure('lockattr.version()')
  AND pg_has_role(proowner, 'USAGE') AND has_schema_privilege(proowner, pronamespace, 'CREATE');
IF to_regprocedure('lockattr.version()') IS NOT NULL THEN installed := lockattr.version(); END IF;
IF installed > ",
            latest!(),
            " OR installed = ",
            latest!(),
            " AND ",
            $($is_whole,)+
            " THEN RETURN; END IF;
IF keeper <> current_user THEN PERFORM set_config('role', keeper, true); END IF;

EXECUTE $step$\n",
            include_str!("1.sql"),
            "$step$;\n\nEXECUTE $step$\n",
            include_str!("2.sql"),
            "$step$;\n\nEXECUTE $step$\n",
            include_str!("3.sql"),
            "$step$;

IF keeper IS NOT NULL THEN PERFORM set_config('role', caller, true); END IF;
END $upgrade$;
"
        )
    };
}

/// The SQL that creates the schema `lockattr`, with `lockattr.verify`, or upgrades an earlier version of it.
///
/// It is one statement. It is safe to run again and beside running clients, and it leaves a later version alone.
/// A client runs it on first use if its role may. Otherwise put it in a migration; `lockctl schema` prints it.
pub const SCHEMA: &str = script!("false");

/// Unlike `SCHEMA`, which always restores what was dropped, it does nothing if another client was first.
const UPGRADE: &str = script!(
    "(SELECT bool_and(to_regclass(name) IS NOT NULL) FROM unnest(",
    tables!(),
    ") AS name)"
);

/// It fails if a table is missing. A role that may not upgrade never tries, so it leaves no errors in the server's log.
const PROBE: &str = concat!(
    "SELECT lockattr.version(), to_regprocedure('lockattr.verify(text)') IS NOT NULL,
    pg_has_role(proowner, 'USAGE') AND has_schema_privilege(pronamespace, 'CREATE'), ",
    tables!(),
    "::regclass[]::text FROM pg_proc WHERE oid = to_regprocedure('lockattr.version()')"
);

/// The request that makes its connection look at the schema again. Every version of `lockattr.run`
/// takes it as a harmless read.
pub(super) const RECHECK: &str = "read schema";

/// The time between upgrades that calls ask for. An attempt can hold up a connection for half an
/// I/O timeout, so they must be rare.
const PAUSE: Duration = Duration::from_secs(5);

/// Why a connection looks at the schema.
#[derive(Clone, Copy)]
pub(super) enum Occasion {
    Connecting,
    /// A call needs something that was missing.
    Needed,
}

/// What one client knows of its database's schema.
#[derive(Default)]
pub(super) struct Schema(Mutex<State>);

#[derive(Default)]
struct State {
    has_verify: bool,
    may_upgrade: bool,
    /// An upgrade has been started, and the schema has not been seen up to date since.
    has_tried: bool,
    paused_until: Option<Instant>,
    /// Why the last upgrade failed.
    failure: Option<LockError>,
}

impl Schema {
    /// Creates the schema or the tables that are missing, and upgrades if that is due. An upgrade that the
    /// server refuses is no error. The caller will wait for at most `patience`.
    pub(super) async fn prepare(
        &self,
        client: &Client,
        occasion: Occasion,
        patience: Duration,
    ) -> Result<(), Error> {
        let is_current = match self.probe(client).await {
            Err(error) if is_missing(&error) => {
                let create = format!("SET LOCAL lock_timeout = {}; {UPGRADE}", limit(patience));
                let created = client.batch_execute(&create).await;
                // Another process may have made it, even if this one could not.
                self.probe(client).await.map_err(|error| created.err().unwrap_or(error))?
            }
            found => found?,
        };
        if is_current || !locked(&self.0).start_upgrade(occasion, Instant::now()) {
            return Ok(());
        }
        let failure = match upgrade(client, patience).await {
            Ok(()) => None,
            Err(error) => match error.as_db_error() {
                Some(refusal) => Some(failed(refusal)),
                None => return Err(error),
            },
        };
        locked(&self.0).failure = failure;
        self.probe(client).await.map(drop)
    }

    /// True if the schema is up to date.
    async fn probe(&self, client: &Client) -> Result<bool, Error> {
        let row = client.query_typed_one(PROBE, &[]).await?;
        let is_current = row.try_get::<_, i32>(0)? >= latest!();
        let mut state = locked(&self.0);
        if is_current {
            *state = State::default();
        }
        (state.has_verify, state.may_upgrade) = (row.try_get(1)?, row.try_get(2)?);
        Ok(is_current)
    }

    /// Fails if the database had no `lockattr.verify` when a connection last looked.
    pub(super) fn require_verify(&self) -> Result<()> {
        let state = locked(&self.0);
        let (kind, why) = match &state.failure {
            _ if state.has_verify => return Ok(()),
            _ if !state.may_upgrade => (ErrorKind::Config, "this role may not upgrade the schema"),
            Some(failure) => (failure.kind(), failure.cause()),
            None if state.has_tried => (ErrorKind::Unavailable, "an upgrade has yet to finish"),
            None => (ErrorKind::Config, "it has been dropped"),
        };
        let cause = format!(
            "a proof needs `lockattr.verify`, which came with version 2 of the schema, and {why}: \
             as the schema's owner, run `lockctl schema | psql -v ON_ERROR_STOP=1 URL`, or `lockattr::postgres::SCHEMA`"
        );
        let failure = state.failure.clone().unwrap_or_else(|| kind.into());
        Err(failure.reworded(kind, cause))
    }
}

impl State {
    /// True if an upgrade is due. It is recorded before it is sent, so one that costs the connection
    /// is not repeated by the next.
    fn start_upgrade(&mut self, occasion: Occasion, now: Instant) -> bool {
        let is_due = self.may_upgrade
            && match occasion {
                Occasion::Connecting => !self.has_tried,
                Occasion::Needed => self.paused_until.is_none_or(|until| until <= now),
            };
        self.has_tried |= is_due;
        if is_due && matches!(occasion, Occasion::Needed) {
            self.paused_until = Some(now + PAUSE);
        }
        is_due
    }
}

/// The server gives up before the caller would, so the connection stays fit for locks. The limits
/// go in a message of their own, since PostgreSQL 12 starts one timer for a whole message.
async fn upgrade(client: &Client, patience: Duration) -> Result<(), Error> {
    let begin = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {}; SET LOCAL statement_timeout = {}; \
         SET LOCAL idle_in_transaction_session_timeout = '2s'",
        limit(patience / 4),
        limit(patience / 2),
    );
    let run = |sql| client.batch_execute(sql);
    let (begun, upgraded, committed) = join3(run(&begin), run(UPGRADE), run("COMMIT")).await;
    begun.and(upgraded).and(committed)
}

/// A timeout in the range that the server takes, where zero would mean none.
fn limit(span: Duration) -> u64 {
    millis(span).clamp(1, i32::MAX as u64)
}

fn failed(refusal: &DbError) -> LockError {
    let passes =
        [SqlState::LOCK_NOT_AVAILABLE, SqlState::QUERY_CANCELED, SqlState::T_R_DEADLOCK_DETECTED];
    let kind =
        if passes.contains(refusal.code()) { ErrorKind::Unavailable } else { ErrorKind::Config };
    LockError::new(kind, "the upgrade failed").privately(refusal.message())
}

pub(super) fn is_missing(error: &Error) -> bool {
    [SqlState::INVALID_SCHEMA_NAME, SqlState::UNDEFINED_FUNCTION, SqlState::UNDEFINED_TABLE]
        .iter()
        .any(|code| error.code() == Some(code))
}

/// For a part that is still missing after `prepare`, as in a later version than this release knows.
pub(super) fn damaged(error: &Error) -> LockError {
    let missing = error.as_db_error().map_or("a part is missing", DbError::message);
    LockError::config(format!(
        "{missing}: as the schema's owner, run `lockctl schema | psql -v ON_ERROR_STOP=1 URL` from the latest release in use"
    ))
}

#[cfg(test)]
mod tests {
    use crate::backend::remote::store::GRACE;

    /// A step is plain SQL that never changes, so it cannot take the number from the library.
    #[test]
    fn every_deadline_of_a_client_is_the_contract_s_grace() {
        let spans = super::SCHEMA.split("now + ").skip(1);
        let numbers: Vec<u128> =
            spans.filter_map(|rest| rest.split([',', ')']).next()?.parse().ok()).collect();
        assert_eq!(numbers, [GRACE.as_millis(); 3]);
    }
}
