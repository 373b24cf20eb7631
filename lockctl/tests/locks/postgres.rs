//! What an operator needs on PostgreSQL alone.

use lockattr::postgres::SCHEMA;
use lockattr_tests::{PgBouncer, Postgres, Session, until};
use serde_json::{Value, json};

use crate::{json_of, lockctl};

/// The topics on which `doctor` has something against the server.
fn complaints(url: &str) -> Value {
    let findings = json_of(url, &["doctor"]);
    let warnings = findings.as_array().unwrap().iter().filter(|finding| finding["level"] != "ok");
    warnings.map(|finding| finding["topic"].clone()).collect()
}

/// The level and text of `doctor`'s finding.
fn finding(url: &str, topic: &str) -> String {
    let (_, text) = lockctl(url, &["doctor"]);
    let line = text.lines().find(|line| line.split_whitespace().nth(1) == Some(topic));
    line.unwrap_or_else(|| panic!("{text}")).into()
}

/// A server with the schema, and the URL of a role that may use it and watch nobody else.
fn with_plain_role(config: &str) -> (Postgres, String) {
    let server = Postgres::with(&format!("fsync = off\n{config}"));
    server.query(SCHEMA);
    server.query(
        "CREATE ROLE app LOGIN PASSWORD 's3cret'; GRANT USAGE ON SCHEMA lockattr TO app;
         GRANT ALL ON ALL TABLES IN SCHEMA lockattr TO app",
    );
    let url = server.url().replace("postgres@", "app:s3cret@");
    (server, url)
}

/// A session that has begun to wait inside `sql`.
fn waiting(server: &Postgres, sql: &str) -> Session {
    let mut session = server.session();
    session.send(sql);
    let waits =
        format!("SELECT count(*) FROM pg_locks WHERE NOT granted AND pid = {}", session.pid);
    until("it waits", || server.query(&waits) == "1");
    session
}

/// The only blocker, once it is old enough to be shown.
fn blocker(url: &str) -> Value {
    until("a blocker shows", || json_of(url, &["blockers"]) != json!([]));
    let blockers = json_of(url, &["blockers"]);
    assert_eq!(blockers.as_array().unwrap().len(), 1, "{blockers}");
    blockers[0].clone()
}

/// Runs the statement that the text advises.
fn cure(server: &Postgres, text: &str) {
    server.query(text.split_once("end it: ").unwrap().1.lines().next().unwrap());
}

#[test]
fn it_names_the_dead_holder_that_a_successor_hangs_behind() {
    let (server, plain) = with_plain_role("");
    let verify = |fence| format!("SELECT lockattr.verify('v1:1[account:1={fence}]')");
    server.query(&verify(1));
    let (url, pooler) = (server.url(), PgBouncer::to(&server));
    assert_eq!(lockctl(&url, &["list"]), (0, "no locks under the prefix \"\"\n".into()));

    let (mut dead, mut reader) = (server.session(), server.session());
    reader.query("BEGIN; SELECT FROM lockattr.fences");
    dead.query(&format!("SET application_name = 'payments'; BEGIN; {}", verify(2)));
    let successors = [3, 3].map(|fence| waiting(&server, &verify(fence)));
    let mut pids = successors.each_ref().map(|successor| successor.pid);
    pids.sort_unstable();
    for url in [&url, &pooler.url(), &plain] {
        let found = blocker(url);
        assert_eq!(
            json!(["pid", "application", "keys", "waiting"].map(|field| &found[field])),
            json!([dead.pid, "payments", ["account:1"], pids])
        );
        assert_eq!(found["state"].as_str(), (*url != plain).then_some("idle in transaction"));
    }
    for command in [&["show", "account:1"][..], &["doctor"], &["list"]] {
        let (_, text) = lockctl(&url, command);
        assert!(text.contains(&format!("session {}", dead.pid)), "{text}");
    }
    assert_eq!(json_of(&url, &["list"]), json!([]));

    cure(&server, &lockctl(&url, &["list"]).1);
    successors.iter().for_each(|successor| drop(successor.answer()));
    assert_eq!(json_of(&url, &["blockers"]), json!([]));
}

#[tokio::test]
async fn it_names_whoever_has_locked_a_row_or_a_table_of_locks() {
    let server = Postgres::start();
    let (url, key, mut operator) = (server.url(), "evil\u{1b}[2J", server.session());
    let _guard = server.client().lock(key).acquire().await.unwrap();
    operator.query("BEGIN; SELECT FROM lockattr.locks FOR UPDATE");
    assert_eq!(blocker(&url)["keys"], json!([key]));
    let named = format!("session {}", operator.pid);
    let (status, text) = lockctl(&url, &["release", key]);
    assert!(status == 2 && text.contains(&named) && !text.contains('\u{1b}'), "{text:?}");
    let (status, text) = lockctl(&url, &["run", key, "--wait", "1s", "--", "true"]);
    assert!(status == 2 && text.contains("lockctl blockers"), "{text:?}");

    operator.query("ROLLBACK; BEGIN; LOCK lockattr.locks");
    assert_eq!(blocker(&url)["tables"], json!(["lockattr.locks"]));
    let (status, text) = lockctl(&url, &["list"]);
    assert!(status == 2 && text.contains(&named), "{text}");
}

#[test]
fn it_follows_a_wait_to_a_prepared_transaction_and_installs_nothing() {
    let server = Postgres::with("fsync = off\nmax_prepared_transactions = 2");
    server.query("CREATE TABLE account AS SELECT 1 AS balance");
    let update = "UPDATE account SET balance = 2";
    server.session().query("BEGIN; CREATE TABLE other (); PREPARE TRANSACTION 'harmless'");
    server.session().query(&format!("BEGIN; {update}; PREPARE TRANSACTION E'it''s\\033\\\\'"));
    let successor = waiting(&server, update);
    assert_eq!(blocker(&server.url())["waiting"], json!([successor.pid]));
    let (_, text) = lockctl(&server.url(), &["blockers"]);
    assert!(!text.contains('\u{1b}'), "{text:?}");
    cure(&server, &text);
    successor.answer();
    assert_eq!(server.query("SELECT to_regnamespace('lockattr')"), "");
}

#[test]
fn doctor_notices_unlogged_tables() {
    let (server, url) = with_plain_role("");
    assert!(finding(&url, "tables").starts_with("ok"));
    server.query("ALTER TABLE lockattr.fences SET UNLOGGED; CREATE UNLOGGED TABLE cache ()");
    let text = finding(&url, "tables");
    assert!(text.starts_with("warning") && text.contains(": lockattr.fences;"), "{text}");
}

#[test]
fn doctor_notices_what_would_make_verify_fail() {
    let (server, url) = with_plain_role("");
    assert!(finding(&url, "schema").starts_with("ok"));
    server.query("REVOKE UPDATE ON lockattr.fences FROM app");
    assert!(finding(&url, "schema").contains("UPDATE on lockattr.fences"));
    server.query("DROP SCHEMA lockattr CASCADE");
    server.query(include_str!("../../../tests/fixtures/schema_1.sql"));
    server.query(
        "GRANT USAGE ON SCHEMA lockattr TO app; GRANT ALL ON ALL TABLES IN SCHEMA lockattr TO app",
    );
    assert!(finding(&url, "ping").contains("lockctl schema"));
}

#[test]
fn it_prints_the_warnings_of_a_url() {
    let server = Postgres::start();
    server.query(SCHEMA);
    let url = format!("{}?sslrootcert=system&sslmode=disable", server.url());
    let (status, text) = lockctl(&url, &["list"]);
    assert!(status == 0 && text.contains("WARN") && text.contains("sslmode"), "{text}");
}

#[test]
fn blockers_gives_no_all_clear_on_redis() {
    let redis = lockattr_tests::Server::start();
    let (status, text) = lockctl(&redis.url(), &["blockers"]);
    assert!(status == 2 && text.contains("looks in PostgreSQL"), "{text}");
}

#[test]
fn doctor_does_not_take_a_logical_reader_for_a_standby() {
    let (server, plain) = with_plain_role("wal_level = logical");
    let says = |words: &str| {
        for url in [&server.url(), &plain] {
            let text = finding(url, "replicas");
            assert!(text.contains(words), "{text}");
        }
    };
    let _reader = server.logical_reader();
    says("none that it knows of");
    server.set("synchronous_standby_names", "*");
    until("commits wait for the reader", || {
        server.query("SELECT sync_state FROM pg_stat_replication") == "sync"
    });
    says("a logical reader can confirm commits");
}

#[test]
fn the_schema_that_it_prints_serves_a_role_that_cannot_create_one() {
    let server = Postgres::start();
    server.query("CREATE ROLE app LOGIN PASSWORD 's3cret'");
    let url = server.url().replace("postgres@", "app:s3cret@");
    let (status, text) = lockctl(&url, &["doctor"]);
    assert!(status == 2 && text.contains("lockctl schema") && !text.contains("s3cret"), "{text}");
    server.query(&lockctl("", &["schema"]).1);
    server.query(
        "GRANT USAGE ON SCHEMA lockattr TO app; GRANT ALL ON ALL TABLES IN SCHEMA lockattr TO app",
    );
    assert_eq!(complaints(&url), json!(["persistence"]));
    let _standby = server.synchronous_standby();
    server.set("fsync", "on");
    assert_eq!(complaints(&url), json!([]));
    server.set("synchronous_standby_names", "");
    assert_eq!(complaints(&url), json!(["replicas"]));
}

#[test]
fn a_command_that_looks_changes_nothing() {
    let server = Postgres::start();
    let commands = [&["list"][..], &["show", "k"], &["deadlocks"], &["blockers"], &["doctor"]];
    let statuses = || commands.map(|command| lockctl(&server.url(), command).0);
    assert_eq!(statuses(), [0, 1, 0, 0, 0]);
    assert_eq!(json_of(&server.url(), &["list"]), json!([]));
    assert!(finding(&server.url(), "schema").starts_with("warning"));
    assert_eq!(server.query("SELECT to_regnamespace('lockattr')"), "");

    server.query(include_str!("../../../tests/fixtures/schema_1.sql"));
    assert_eq!(statuses(), [2, 2, 2, 0, 2]);
    assert_eq!(server.query("SELECT lockattr.version()"), "1");
}

#[test]
fn doctor_fails_where_locks_cannot_work() {
    for (change, words) in [
        ("ALTER TABLE lockattr.locks DROP CONSTRAINT locks_pkey CASCADE", "restore"),
        ("ALTER TABLE lockattr.waiters ENABLE ROW LEVEL SECURITY", "row-level security"),
        ("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC", "CONNECT"),
        (
            "DROP SCHEMA lockattr CASCADE; ALTER ROLE app SUPERUSER; CREATE PUBLICATION p FOR ALL TABLES",
            "subscriber",
        ),
    ] {
        let (server, url) = with_plain_role("");
        server.query(change);
        let (status, text) = lockctl(&url, &["doctor"]);
        assert!(status == 2 && text.contains(words), "{change}: {text}");
    }
}
