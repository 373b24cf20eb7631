//! What the catalogs say of the schema, and of the database around it.

use tokio_postgres::{Client, Error};

pub(super) struct Survey {
    /// Zero if there is no schema.
    pub(super) version: i32,
    pub(super) has_all_tables: bool,
    /// The tables that lack a primary key, or the foreign key that they have had since version 3.
    pub(super) unconstrained: Option<String>,
    pub(super) is_being_restored: bool,
    /// Logical replication carries the tables' rows, and would not carry a change to the tables.
    pub(super) is_published: bool,
}

impl Survey {
    /// `tables` is SQL for an array of their names.
    pub(super) async fn take(client: &Client, tables: &str) -> Result<Self, Error> {
        let row = client.query_typed_one(&query(tables), &[]).await?;
        Ok(Self {
            version: row.try_get("version")?,
            has_all_tables: row.try_get("has_all_tables")?,
            unconstrained: row.try_get("unconstrained")?,
            is_being_restored: row.try_get("is_being_restored")?,
            is_published: row.try_get("is_published")?,
        })
    }
}

/// The version is read from its function's source, since to call a function that is missing is an error.
/// `to_regclass` also finds tables that are newer than the statement's snapshot, and whose constraints the statement
/// cannot see. The join with `pg_class` hides those.
/// Holders and waiters refer to `locks`, and lose their foreign keys when that table is dropped.
fn query(tables: &str) -> String {
    format!(
        "WITH installed AS (SELECT coalesce(max(substring(prosrc FROM '[0-9]+')::integer), 0) AS version
          FROM pg_proc WHERE oid = to_regprocedure('lockattr.version()'))
        SELECT max(version) AS version, bool_and(relation IS NOT NULL) AS has_all_tables,
          string_agg(name, ', ') FILTER (WHERE relation IS NOT NULL AND NOT needed <@ present) AS unconstrained,
          EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pg_restore')
            AS is_being_restored,
          EXISTS (SELECT FROM pg_publication WHERE puballtables)
            OR EXISTS (SELECT FROM pg_publication_rel JOIN pg_class AS c ON c.oid = prrelid WHERE relnamespace = to_regnamespace('lockattr'))
            AS is_published
        FROM installed, unnest({tables}) AS name LEFT JOIN (SELECT oid AS relation FROM pg_class) AS tables ON relation = to_regclass(name),
        LATERAL (SELECT
          ARRAY(SELECT contype::text FROM pg_constraint WHERE conrelid = relation) AS present,
          CASE WHEN name IN ('lockattr.holders', 'lockattr.waiters') AND version >= 3 AND to_regclass('lockattr.locks') IS NOT NULL
            THEN ARRAY['p', 'f'] ELSE ARRAY['p'] END AS needed) AS constraints"
    )
}
