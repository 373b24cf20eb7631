//! The schema, and how a client brings a database up to date.
//!
//! One statement runs the tables' numbered migrations and then `functions.sql`, under an advisory lock, so
//! an upgrade is all or nothing. A migration is safe to run again, and keeps all that is stored.

mod survey;

use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::try_join;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Error};

use super::failure::failure;
use super::transaction;
use crate::types::error::{LockError, Result};
use crate::types::time::millis;
use survey::Survey;

/// The schema's version. It is a macro so that `concat!` can use it.
macro_rules! latest {
    () => {
        4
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
            include_str!("1_tables.sql"),
            "$step$;\n\nEXECUTE $step$\n",
            include_str!("3_foreign_keys.sql"),
            "$step$;\n\nEXECUTE $step$\n",
            include_str!("4_fences_expire.sql"),
            "$step$;\n\nEXECUTE $step$\n",
            include_str!("4_tickets.sql"),
            "$step$;\n\nEXECUTE $step$\n",
            include_str!("functions.sql"),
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

const COMMAND: &str = "as the database's owner, run `lockctl schema | psql -v ON_ERROR_STOP=1 URL`, or `lockattr::postgres::SCHEMA`";

/// Makes sure of a schema that locks can rest on, and installs it if `may_install`. The caller
/// will wait for at most `patience`.
pub(super) async fn prepare(client: &Client, may_install: bool, patience: Duration) -> Result<()> {
    let survey = take_survey(client).await?;
    if is_current(&survey) {
        return Ok(());
    }
    if survey.is_being_restored {
        return Err(LockError::unavailable("pg_restore is at work in the database"));
    }
    if survey.is_published {
        return Err(LockError::config(format!(
            "the schema is missing or old, and a publication would send its tables to subscribers that lack them, \
             which stops their replication: first on each subscriber and then here, {COMMAND}"
        )));
    }
    if !may_install {
        return Err(LockError::config(format!(
            "the schema is missing or old, and this command changes nothing: {COMMAND}"
        )));
    }
    let upgraded = upgrade(client, patience).await?;
    // Another process may have done it, even if this one could not.
    if is_current(&take_survey(client).await?) {
        return Ok(());
    }
    Err(match upgraded {
        Ok(()) => LockError::config(format!(
            "a part of the schema is missing: {COMMAND}, from the latest release in use"
        )),
        Err(error) => refused(error),
    })
}

/// Fails if a table lacks a constraint. To add that here would make a restore fail when it adds its own.
async fn take_survey(client: &Client) -> Result<Survey> {
    let survey = Survey::take(client, tables!()).await.map_err(failure)?;
    match &survey.unconstrained {
        None => Ok(survey),
        Some(tables) => Err(LockError::unavailable(format!(
            "a primary or foreign key is missing on {tables}, as during a restore: \
             if none is running, drop those tables with CASCADE, and they are made again"
        ))),
    }
}

fn is_current(survey: &Survey) -> bool {
    survey.version >= latest!() && survey.has_all_tables
}

/// Renewals can queue behind its locks, so it waits for those only briefly. The limits
/// go in a message of their own, since PostgreSQL 12 starts one timer for a whole message.
async fn upgrade(client: &Client, patience: Duration) -> Result<Result<(), Error>> {
    let limits = format!(
        "SET LOCAL lock_timeout = {}; SET LOCAL statement_timeout = {}",
        limit(patience / 2),
        limit(patience * 10),
    );
    let steps = try_join(client.batch_execute(&limits), client.batch_execute(UPGRADE));
    transaction::run(client, steps.map_ok(drop)).await.map_err(failure)
}

/// A timeout in the range that the server takes, where zero would mean none.
fn limit(span: Duration) -> u64 {
    millis(span).clamp(1, i32::MAX as u64)
}

fn refused(error: Error) -> LockError {
    let Some(refusal) = error.as_db_error() else { return failure(error) };
    let passing =
        [SqlState::LOCK_NOT_AVAILABLE, SqlState::QUERY_CANCELED, SqlState::T_R_DEADLOCK_DETECTED];
    let explained = if passing.contains(refusal.code()) {
        LockError::unavailable("another transaction holds up the upgrade of the schema")
    } else {
        LockError::config(format!(
            "the schema is missing or old, and this role could not install it: {COMMAND}"
        ))
    };
    explained.privately(refusal.message())
}

#[cfg(test)]
mod tests {
    use crate::backend::remote::store::{GRACE, TICKET_LIFE};

    /// The schema is plain SQL, so it cannot take the numbers from the library.
    #[test]
    fn the_deadlines_of_a_client_and_of_a_ticket_are_the_contract_s() {
        let (grace, life) = (GRACE.as_millis(), TICKET_LIFE.as_millis());
        for text in [
            format!("asker, now + {grace},"),
            format!("now + {life})"),
            format!("now + {}", life / 2),
        ] {
            assert!(super::SCHEMA.contains(&text), "{text}");
        }
    }
}
