//! What `lockctl` asks of the server's catalogs: its settings, and the transactions that are in the way.
//!
//! Each question has a session of its own, which needs nothing of the schema. So it is answered
//! even while the tables are locked, or belong to another role.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join3};
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, Row};

use super::dial::{Dialed, ended};
use super::failure::failure;
use super::server::Server;
use crate::backend::Description;
use crate::types::blocker::Blocker;
use crate::types::error::{ErrorKind, LockError, Result};

/// A younger transaction is most likely at work, and nobody needs to hear of it.
const MIN_AGE: Duration = Duration::from_secs(1);

/// The time that a question gets on top of its round trips. It covers `MIN_AGE` and the limits in `BEGIN`.
const ALLOWANCE: Duration = Duration::from_secs(5);

/// A physical standby's sender is in no database, and a logical reader's is. A role that may not see
/// `sync_priority` goes by the names that commits wait for. `locks` comes first among unlogged tables,
/// since others refer to it.
const SETTINGS: &str = "
    WITH senders AS (
      SELECT datid IS NOT NULL AS is_logical, coalesce(sync_priority > 0,
        ARRAY['*', lower(nullif(r.application_name, ''))]
          && regexp_split_to_array(lower(current_setting('synchronous_standby_names')), '[ ,()\"]+')) AS is_awaited
      FROM pg_stat_replication AS r JOIN pg_stat_activity USING (pid) WHERE r.state IS DISTINCT FROM 'backup')
    SELECT name, current_setting(name) FROM unnest('{server_version,fsync,synchronous_standby_names,autovacuum}'::text[]) AS name
    UNION ALL SELECT 'standbys', count(*)::text FROM senders WHERE NOT is_logical
    UNION ALL SELECT 'awaited_logical_readers', count(*)::text FROM senders WHERE is_logical AND is_awaited
    UNION ALL SELECT 'unlogged', coalesce(string_agg('lockattr.' || quote_ident(relname), ', ' ORDER BY relname <> 'locks', relname), '')
      FROM pg_class WHERE relnamespace = to_regnamespace('lockattr') AND relkind IN ('r', 'S') AND relpersistence = 'u'
    UNION ALL SELECT 'has_schema', (to_regnamespace('lockattr') IS NOT NULL)::text
    UNION ALL SELECT 'may_install',
      (has_database_privilege(current_database(), 'CREATE') AND NOT EXISTS (SELECT FROM pg_publication WHERE puballtables))::text
    UNION ALL SELECT 'may_verify', bool_and(has_table_privilege(oid, verb) AND NOT row_security_active(oid))::text
      FROM pg_class, unnest('{SELECT,INSERT,UPDATE}'::text[]) AS verb
      WHERE relnamespace = to_regnamespace('lockattr') AND relname = 'fences' GROUP BY oid";

/// The transactions that wait for none, and either write in `lockattr` or have another behind them.
/// Any table counts for the second, since a successor can as well hang on a row of the application's.
const TRANSACTIONS: &str = "
    WITH RECURSIVE locks AS MATERIALIZED (SELECT * FROM pg_locks),
    open AS (
      SELECT pid, virtualtransaction AS id,
        array_agg(transactionid::text) FILTER (WHERE locktype = 'transactionid') AS xids,
        array_agg(DISTINCT 'lockattr.' || relname) FILTER (WHERE relname IS NOT NULL) AS tables
      FROM locks LEFT JOIN pg_class AS c ON c.oid = relation AND relnamespace = to_regnamespace('lockattr') AND relkind = 'r'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock', 'SIReadLock')
      WHERE granted GROUP BY 1, 2),
    waits AS MATERIALIZED (
      SELECT pid, transactionid::text AS xid, pg_blocking_pids(pid) AS ahead FROM locks JOIN pg_stat_activity USING (pid)
      WHERE NOT granted AND locktype IN ('relation', 'tuple', 'transactionid') AND datname = current_database()),
    roots AS (SELECT * FROM open WHERE NOT EXISTS (SELECT FROM waits WHERE waits.pid = open.pid)),
    behind AS (
      SELECT id, w.pid FROM roots JOIN waits AS w ON roots.pid = ANY (ahead) OR xid = ANY (xids)
      UNION SELECT id, w.pid FROM behind JOIN waits AS w ON behind.pid = ANY (ahead))
    SELECT id, coalesce(xids, '{}') AS xids, roots.pid, gid, coalesce(usename, owner)::text AS role,
      nullif(application_name, '') AS application, host(client_addr) AS address, state,
      date_part('epoch', clock_timestamp() - coalesce(xact_start, prepared)) AS age, coalesce(tables, '{}') AS tables,
      ARRAY(SELECT pid FROM behind WHERE behind.id = roots.id ORDER BY pid) AS waiting
    FROM roots LEFT JOIN pg_stat_activity USING (pid)
      LEFT JOIN pg_prepared_xacts ON roots.pid IS NULL AND transaction::text = ANY (xids)
    WHERE tables IS NOT NULL OR id IN (SELECT id FROM behind) ORDER BY age DESC, roots.pid";

/// The catalogs do not list row locks, but a locked row has its transaction in `xmax`.
const KEYS: &str = "
    SELECT xid, (array_agg(DISTINCT key))[:10] FROM (
      SELECT xmax::text AS xid, key FROM lockattr.locks WHERE xmax::text = ANY ($1)
      UNION ALL SELECT xmax::text, convert_to(key, 'UTF8') FROM lockattr.fences WHERE xmax::text = ANY ($1)) AS locked
    GROUP BY xid";

/// `KEYS` scans tables that may be large, or locked by the very transaction that it asks about.
const BEGIN: &str =
    "BEGIN READ ONLY; SET LOCAL lock_timeout = '200ms'; SET LOCAL statement_timeout = '2s'";

pub(super) async fn describe(server: Arc<Server>) -> Result<Vec<Description>> {
    let mut session = Session::open(&server).await?;
    let mut settings = session.ask(|client| Box::pin(settings(client))).await?;
    // Only the background thread's connection finds that out.
    if server.is_linked() {
        settings.push_str(if server.lacks_wake_ups() { "wake_ups:0" } else { "wake_ups:1" });
    }
    Ok(vec![(session.name, settings)])
}

/// The oldest comes first.
pub(super) async fn blockers(server: Arc<Server>) -> Result<Vec<Blocker>> {
    Session::open(&server).await?.ask(|client| Box::pin(lasting_blockers(client))).await
}

async fn settings(client: &Client) -> Result<String, Error> {
    let mut text = String::new();
    for row in client.query_typed(SETTINGS, &[]).await? {
        let _ = writeln!(text, "{}:{}", row.try_get::<_, &str>(0)?, row.try_get::<_, &str>(1)?);
    }
    Ok(text)
}

async fn lasting_blockers(client: &Client) -> Result<Vec<Blocker>, Error> {
    let mut open = transactions(client).await?;
    // A role that may not see a transaction's age finds out by looking twice.
    if open.iter().any(|transaction| transaction.blocker.open_for.is_none()) {
        sleep(MIN_AGE).await;
        let earlier = std::mem::replace(&mut open, transactions(client).await?);
        open.retain(|transaction| earlier.iter().any(|other| other.id == transaction.id));
    }
    open.retain(|transaction| transaction.blocker.open_for.is_none_or(|age| age >= MIN_AGE));
    let xids: Vec<_> = open.iter().flat_map(|transaction| &transaction.xids).collect();
    // The session is what an operator needs, so it is named even if its keys cannot be read.
    let keys = locked_keys(client, &xids).await.unwrap_or_default();
    let with_keys = |Transaction { xids, blocker, .. }| {
        let own = xids.iter().filter_map(|xid| keys.get(xid)).flatten();
        Blocker { keys: own.map(|key| String::from_utf8_lossy(key).into()).collect(), ..blocker }
    };
    Ok(open.into_iter().map(with_keys).collect())
}

struct Transaction {
    /// The server's virtual id, which every transaction has.
    id: String,
    /// The ids that it and its open savepoints write in rows.
    xids: Vec<String>,
    blocker: Blocker,
}

async fn transactions(client: &Client) -> Result<Vec<Transaction>, Error> {
    let read = |row: &Row| {
        let age: Option<f64> = row.try_get("age")?;
        let blocker = Blocker {
            pid: row.try_get("pid")?,
            prepared_as: row.try_get("gid")?,
            user: row.try_get("role")?,
            application: row.try_get("application")?,
            address: row.try_get("address")?,
            state: row.try_get("state")?,
            // A clock that has stepped back makes it negative, and then it is unknown.
            open_for: age.and_then(|age| Duration::try_from_secs_f64(age).ok()),
            tables: row.try_get("tables")?,
            keys: Vec::new(),
            waiting: row.try_get("waiting")?,
        };
        Ok(Transaction { id: row.try_get("id")?, xids: row.try_get("xids")?, blocker })
    };
    client.query_typed(TRANSACTIONS, &[]).await?.iter().map(read).collect()
}

/// Some keys for each of these transaction ids.
async fn locked_keys(
    client: &Client,
    xids: &[&String],
) -> Result<HashMap<String, Vec<Vec<u8>>>, Error> {
    if xids.is_empty() {
        return Ok(HashMap::new());
    }
    let values = [(&xids as _, Type::TEXT_ARRAY)];
    let (_, rows, _) = join3(
        client.batch_execute(BEGIN),
        client.query_typed(KEYS, &values),
        client.batch_execute("ROLLBACK"),
    )
    .await;
    rows?.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

/// A session on one host, with the time that each question may take.
struct Session {
    name: String,
    dialed: Dialed,
    limit: Duration,
}

impl Session {
    /// On the first host that is writable, since that is where locks are taken.
    async fn open(server: &Server) -> Result<Self> {
        let mut failures = Vec::new();
        for host in 0..server.dialer.hosts() {
            match Self::open_at(server, host).await {
                Ok(session) => return Ok(session),
                Err(error) => failures.push(error),
            }
        }
        Err(LockError::of_several(failures.iter()).unwrap_or_else(|| ErrorKind::Config.into()))
    }

    async fn open_at(server: &Server, host: usize) -> Result<Self> {
        // An operator would rather wait than be told nothing.
        let limit = server.connect_timeout.max(server.io_timeout).saturating_add(ALLOWANCE);
        let name = server.dialer.name(host);
        let dialed = timeout(limit, server.dialer.dial(host)).await;
        let dialed = dialed.map_err(|_| late(limit).privately(&name))??;
        let mut session = Self { name, dialed, limit };
        if session.ask(|client| Box::pin(is_read_only(client))).await? {
            return Err(LockError::unavailable("it is read-only").privately(session.name));
        }
        Ok(session)
    }

    async fn ask<T>(
        &mut self,
        question: impl FnOnce(&Client) -> BoxFuture<'_, Result<T, Error>>,
    ) -> Result<T> {
        let Dialed { client, socket, .. } = &mut self.dialed;
        tokio::select! {
            biased;
            answer = question(client) => answer.map_err(failure),
            error = ended(socket) => Err(error),
            () = sleep(self.limit) => Err(late(self.limit)),
        }
    }
}

async fn is_read_only(client: &Client) -> Result<bool, Error> {
    let query = "SELECT current_setting('transaction_read_only') = 'on'";
    client.query_typed_one(query, &[]).await?.try_get(0)
}

fn late(limit: Duration) -> LockError {
    LockError::unavailable(format!("no answer within {limit:?}"))
}
