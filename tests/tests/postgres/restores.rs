//! What an operator does to the database around the schema: restores, publications and row-level security.

use lockattr::postgres::SCHEMA;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{Postgres, in_full, is_free, ms, soon};

use crate::{exercise, patient, session, url_of};

/// The text of the error that one attempt gives, which must be of this kind.
async fn refusal(client: &Client, kind: ErrorKind) -> String {
    let error = soon(client.lock("k").wait(ms(0)).acquire()).await.unwrap_err();
    assert_eq!(error.kind(), kind, "{error:?}");
    in_full(&error)
}

#[tokio::test(flavor = "multi_thread")]
async fn no_lock_is_granted_during_a_restore_and_the_restore_completes() {
    let server = Postgres::start();
    let client = patient(&server.url());
    let kept = client.lock("kept").min_hold(ms(600_000));
    kept.wait_forever().run(async {}).await.unwrap();
    server.tool("pg_dump", &["-Fc", "-f", "dump"]);
    server.query("DROP SCHEMA lockattr CASCADE");

    let restorer = session(&format!("{}?application_name=pg_restore", server.url())).await;
    let fresh = || patient(&server.url());
    assert!(refusal(&fresh(), ErrorKind::Unavailable).await.contains("pg_restore"));
    for section in ["pre-data", "data"] {
        server.tool("pg_restore", &["--section", section, "dump"]);
        refusal(&client, ErrorKind::Unavailable).await;
        assert!(refusal(&fresh(), ErrorKind::Unavailable).await.contains("restore"));
    }
    drop(restorer);
    let waiter = tokio::spawn(fresh().lock("k").wait_forever().run(async {}));
    server.tool("pg_restore", &["--section", "post-data", "dump"]);
    soon(waiter).await.unwrap().unwrap();
    assert!(!is_free(&client, "kept").await);
    client.force_release("kept").await.unwrap();
    exercise(&client, &fresh()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_constraint_stops_open_connections_too_and_its_cure_works() {
    let server = Postgres::start();
    for (table, constraint) in [("locks", "locks_pkey"), ("holders", "holders_id_fkey")] {
        let client = patient(&server.url());
        client.lock("k").wait_forever().run(async {}).await.unwrap();
        server.query(&format!("ALTER TABLE lockattr.{table} DROP CONSTRAINT {constraint} CASCADE"));
        if table == "locks" {
            refusal(&client, ErrorKind::Unavailable).await;
        }
        let text = refusal(&patient(&server.url()), ErrorKind::Unavailable).await;
        assert!(text.contains(&format!("lockattr.{table}")), "{text}");
        server.query(&format!("DROP TABLE lockattr.{table} CASCADE"));
        exercise(&patient(&server.url()), &patient(&server.url())).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_published_database_gets_its_schema_only_by_hand() {
    let server = Postgres::start();
    server.query("CREATE PUBLICATION everything FOR ALL TABLES");
    let client = patient(&server.url());
    let text = refusal(&client, ErrorKind::Config).await;
    assert!(text.contains("subscriber") && text.contains("lockctl schema"), "{text}");
    assert_eq!(server.query("SELECT to_regnamespace('lockattr')"), "");
    server.query(SCHEMA);
    exercise(&client, &patient(&server.url())).await;
}

fn with_role() -> (Postgres, String) {
    let server = Postgres::start();
    server.query(SCHEMA);
    server.query(
        "CREATE ROLE app LOGIN PASSWORD 'pw'; GRANT USAGE ON SCHEMA lockattr TO app;
         GRANT ALL ON ALL TABLES IN SCHEMA lockattr TO app",
    );
    let url = url_of(&server, "app:pw");
    (server, url)
}

#[tokio::test(flavor = "multi_thread")]
async fn row_level_security_hides_no_lock_and_is_named() {
    let (server, url) = with_role();
    let client = patient(&url);
    let _guard = server.client().lock("k").wait_forever().acquire().await.unwrap();
    let is_named = |error: lockattr::LockError| {
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::Config && text.contains("row-level"), "{error:?}");
    };
    for table in ["locks", "holders", "waiters", "clients", "boards", "counter"] {
        client.ping().await.unwrap();
        server.query(&format!("ALTER TABLE lockattr.{table} ENABLE ROW LEVEL SECURITY"));
        if table == "locks" {
            is_named(client.inspect("k").await.unwrap_err());
            is_named(client.lock("free").acquire().await.unwrap_err());
        }
        is_named(client.ping().await.unwrap_err());
        server.query(&format!("ALTER TABLE lockattr.{table} DISABLE ROW LEVEL SECURITY"));
    }
}

#[tokio::test]
async fn a_missing_connect_is_named() {
    let (server, url) = with_role();
    server.query("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC");
    let text = refusal(&patient(&url), ErrorKind::Config).await;
    assert!(text.contains("grant it CONNECT") && !text.contains("USAGE"), "{text}");
}

#[test]
fn the_documented_grants_let_a_limited_role_take_a_backup() {
    let server = Postgres::start();
    server.query(SCHEMA);
    server.query("CREATE ROLE backup");
    let manual = include_str!("../../../docs/postgres.md");
    let grants =
        manual.split('`').filter(|part| part.starts_with("GRANT ") && part.ends_with("TO backup"));
    grants.for_each(|grant| drop(server.query(grant)));
    server.tool("pg_dump", &["--role=backup", "-f", "dump"]);
}
