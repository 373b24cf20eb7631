//! From each released schema to today's.

use futures_util::future::try_join_all;
use lockattr::postgres::SCHEMA;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{PgBouncer, Postgres, Racy, eventually, in_full, is_free, kind, ms};

use crate::{exercise, url_of};

/// Each builds on those before it.
pub const RELEASED: [&str; 3] = [
    include_str!("../../fixtures/schema_1.sql"),
    include_str!("../../fixtures/schema_2.sql"),
    include_str!("../../fixtures/schema_3.sql"),
];

/// A lock, a reader, a cooldown and a fence, stored by the released functions.
const STORED: &str = "SELECT lockattr.run('aa', NULL, '{held,read,cooled,cooled}', ARRAY[
      'seize lockattr1:aa:1:7:h:f 600000', E'exchange\\ntry lockattr1:aa:2:7:h:f 600000 4294967295',
      'seize lockattr1:aa:3:7:h:f 600000', 'release lockattr1:aa:3:7:h:f 600000']);
    SELECT lockattr.check_fence('held', 4000000000000000)";

/// Gives a client whose role may lock but not upgrade.
fn install(server: &Postgres, version: usize) -> Client {
    server.query("DROP SCHEMA IF EXISTS lockattr CASCADE; DROP ROLE IF EXISTS app");
    server.query(&RELEASED[..version].concat());
    server.query(
        "CREATE ROLE app LOGIN PASSWORD 's3cret'; GRANT USAGE ON SCHEMA lockattr TO app;
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA lockattr TO app",
    );
    Client::open(&url_of(server, "app:s3cret")).unwrap()
}

fn version(server: &Postgres) -> String {
    server.query("SELECT lockattr.version()")
}

#[tokio::test(flavor = "multi_thread")]
async fn many_starters_upgrade_each_version_and_all_that_is_stored_stays() {
    let server = Postgres::start();
    let pooler = PgBouncer::to(&server);
    for (released, url) in [(1, server.url()), (2, pooler.url()), (3, server.url())] {
        let app = install(&server, released);
        server.query(STORED);
        let count = Racy::default();
        let call =
            |_| Client::open(&url).unwrap().lock("k").wait(ms(60_000)).run(count.increment());
        try_join_all((0..10).map(call)).await.unwrap();
        assert_eq!((count.get(), &*version(&server)), (10, "4"));

        assert!(!is_free(&app, "held").await && !is_free(&app, "read").await);
        app.lock("read").read().run(async {}).await.unwrap();
        let cooling = app.lock("cooled").wait(ms(0)).acquire().await.unwrap_err();
        assert!(cooling.retry_after() > Some(ms(500_000)));
        let stale = server.try_query("SELECT lockattr.verify('v1:1[held=3999999999999999]')");
        assert!(stale.unwrap_err().contains("stale"));
    }
}

#[tokio::test]
async fn a_role_that_may_not_upgrade_is_given_the_command_and_works_once_that_has_run() {
    let server = Postgres::start();
    let app = install(&server, 3);
    let error = app.lock("k").acquire().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("lockctl schema"));
    assert_eq!(version(&server), "3");
    server.query("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC");
    server.query(SCHEMA);
    exercise(&app, &Client::open(&url_of(&server, "app:s3cret")).unwrap()).await;
}

#[tokio::test]
async fn an_upgrade_that_is_refused_says_why() {
    let server = Postgres::start();
    install(&server, 3);
    server.query(
        "CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$
           BEGIN RAISE 'changes are frozen'; END $$;
         CREATE EVENT TRIGGER frozen ON ddl_command_start EXECUTE FUNCTION refuse()",
    );
    let error = server.client().lock("k").acquire().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && in_full(&error).contains("changes are frozen"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_upgrade_mends_a_key_that_a_deleted_row_has_left_unsound() {
    let server = Postgres::start();
    let app = install(&server, 1);
    server.query(STORED);
    server.query(
        "DELETE FROM lockattr.locks WHERE key = 'read';
         INSERT INTO lockattr.waiters VALUES (sha256('read'), 1, 'gone', 'gone', 1000, 1, 0)",
    );
    server.query(SCHEMA);
    crate::rows::contend(&app, &server.client(), "read").await;
    eventually!("only the other two keys are left", server.keys().len() == 3);
}

#[tokio::test]
async fn an_upgrade_gives_up_on_an_open_transaction_before_leases_suffer() {
    let server = Postgres::start();
    install(&server, 1);
    let mut operator = server.session();
    operator.query("BEGIN; DELETE FROM lockattr.locks WHERE false");
    for limit in ["0", "1h"] {
        let upgrade =
            format!("SET lock_timeout = '{limit}'; SET statement_timeout = '10s'; {SCHEMA}");
        assert!(server.try_query(&upgrade).unwrap_err().contains("lock timeout"));
    }
    let client = server.client();
    assert_eq!(kind(client.lock("k").wait(ms(0)).acquire().await), ErrorKind::Unavailable);
    drop(operator);
    client.lock("k").wait_forever().run(async {}).await.unwrap();
}

#[tokio::test]
async fn the_script_keeps_the_owner_restores_what_was_dropped_and_never_downgrades() {
    let server = Postgres::start();
    server.query("CREATE ROLE keeper; GRANT CREATE ON DATABASE postgres TO keeper");
    server.query(&format!("SET ROLE keeper; {}", RELEASED[0]));
    assert_eq!(server.query(&format!("{SCHEMA} SELECT current_user")), "postgres");
    let owners = "SELECT DISTINCT proowner::regrole FROM pg_proc WHERE pronamespace = 'lockattr'::regnamespace";
    assert_eq!((&*server.query(owners), &*version(&server)), ("keeper", "4"));

    server.query(&format!(
        "DROP TABLE lockattr.fences; {SCHEMA} SELECT lockattr.verify('v1:1[k=1]')"
    ));

    server.query(
        "CREATE OR REPLACE FUNCTION lockattr.version() RETURNS integer LANGUAGE sql AS 'SELECT 99'",
    );
    server.query(SCHEMA);
    server.client().lock("k").acquire().await.unwrap().proof().await.unwrap();
    assert_eq!(version(&server), "99");
}
