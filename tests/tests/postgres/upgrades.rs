//! From the released schema, version 1, to today's.

use futures_util::future::try_join_all;
use lockattr::postgres::SCHEMA;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{
    PgBouncer, Postgres, Racy, eventually, has_waiters, in_full, is_free, ms, soon,
};

use crate::{exercise, session, url_of};

const RELEASED: &str = include_str!("../../../lockattr/src/backend/postgres/schema/1.sql");

/// A database at version 1, and a client whose role may lock but not upgrade.
fn released() -> (Postgres, Client) {
    let server = Postgres::start();
    server.query(RELEASED);
    server.query(
        "CREATE ROLE app LOGIN PASSWORD 's3cret'; GRANT USAGE ON SCHEMA lockattr TO app;
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA lockattr TO app",
    );
    let app = Client::open(&url_of(&server, "app:s3cret")).unwrap();
    (server, app)
}

fn version(server: &Postgres) -> String {
    server.query("SELECT lockattr.version()")
}

#[tokio::test(flavor = "multi_thread")]
async fn many_starters_upgrade_it_and_all_that_is_stored_stays() {
    let (server, app) = released();
    let pooler = PgBouncer::to(&server);
    for url in [server.url(), pooler.url()] {
        let guard = app.lock("held").acquire().await.unwrap();
        let fence = guard.fence().await.unwrap();
        server.query(&format!("SELECT lockattr.check_fence('held', {fence})"));
        let detached = app.lock("detached").acquire().await.unwrap();
        let handle = detached.detach(ms(600_000)).await.unwrap();
        let waiter = tokio::spawn(app.lock("held").wait_forever().acquire());
        has_waiters(&app, "held", 1).await;
        assert_eq!(version(&server), "1");

        let count = Racy::default();
        let call = |client: Client| client.lock("k").wait(ms(60_000)).run(count.increment());
        let clients = (0..50).flat_map(|_| [Client::open(&url).unwrap(), app.clone()]);
        try_join_all(clients.map(call)).await.unwrap();
        assert_eq!((count.get(), &*version(&server)), (100, "3"));

        assert!(!is_free(&app, "held").await && !waiter.is_finished());
        let stale = guard.proof().await.unwrap();
        assert!(
            server
                .try_query(&format!("SELECT lockattr.verify('v1:1[held={}]')", fence - 1))
                .is_err()
        );
        guard.release().await.unwrap();
        let successor = soon(waiter).await.unwrap().unwrap();
        server.query(&format!("SELECT lockattr.verify('{}')", successor.proof().await.unwrap()));
        assert!(
            server
                .try_query(&format!("SELECT lockattr.verify('{stale}')"))
                .unwrap_err()
                .contains("stale")
        );
        successor.release().await.unwrap();
        app.resume(&handle).await.unwrap().release().await.unwrap();
        // The starters are gone before the schema is set back, or one would upgrade it again.
        let others = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'postgres' AND backend_type = 'client backend'";
        if url == server.url() {
            eventually!("the starters have hung up", server.query(others) == "1");
            server.query(&format!("DROP FUNCTION lockattr.verify; {RELEASED}"));
        }
    }
}

#[tokio::test]
async fn a_role_that_may_not_upgrade_lacks_only_the_proof() {
    let (server, app) = released();
    exercise(&app, &Client::open(&url_of(&server, "app:s3cret")).unwrap()).await;
    let guard = app.lock("k").acquire().await.unwrap();
    let error = guard.proof().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().contains("lockctl schema"),
        "{error}"
    );
    assert_eq!(version(&server), "1");

    server.query(SCHEMA);
    let proof = guard.proof().await.unwrap();
    // An application's old migration may run again, and takes nothing away.
    server.query(RELEASED);
    server.query(&format!("SET ROLE app; SELECT lockattr.verify('{proof}')"));
    let later = Client::open(&url_of(&server, "app:s3cret")).unwrap();
    later.lock("other").acquire().await.unwrap().proof().await.unwrap();
    server.client().lock("third").acquire().await.unwrap().proof().await.unwrap();
    eventually!(
        "it is upgraded again",
        server.client().ping().await.is_ok() && version(&server) == "3"
    );
}

#[tokio::test]
async fn an_upgrade_that_fails_is_not_repeated_by_each_connection() {
    let (server, _) = released();
    // A sequence keeps its count through the rollback.
    server.query(
        "CREATE SEQUENCE attempts;
         CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$
           BEGIN PERFORM nextval('attempts'); RAISE 'changes are frozen'; END $$;
         CREATE EVENT TRIGGER frozen ON ddl_command_start EXECUTE FUNCTION refuse()",
    );
    let client = server.client();
    for _ in 0..4 {
        client.lock("k").wait(ms(15_000)).run(async {}).await.unwrap();
        server.close_connections();
    }
    let guard = client.lock("k").wait(ms(15_000)).acquire().await.unwrap();
    assert_eq!(server.query("SELECT last_value FROM attempts WHERE is_called"), "1");
    let error = guard.proof().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Config && in_full(&error).contains("changes are frozen"),
        "{error}"
    );
    assert_eq!(version(&server), "1");
}

#[tokio::test]
async fn locks_work_while_a_migration_stays_open() {
    let (server, _) = released();
    // Version 3's constraints stop all locks until they are committed. The other steps must not.
    server.query(&format!("{SCHEMA} DROP FUNCTION lockattr.verify; {RELEASED}"));
    let migration = session(&server.url()).await;
    migration.batch_execute(&format!("BEGIN; {SCHEMA}")).await.unwrap();
    let client = server.client();
    exercise(&client, &server.client()).await;
    let guard = client.lock("k").acquire().await.unwrap();
    assert_eq!(guard.proof().await.unwrap_err().kind(), ErrorKind::Unavailable);
    migration.batch_execute("ROLLBACK").await.unwrap();
    eventually!("the client upgrades it", guard.proof().await.is_ok());
    assert_eq!(version(&server), "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_upgrade_mends_a_key_that_a_deleted_row_has_left_unsound() {
    let (server, app) = released();
    let rival = Client::open(&url_of(&server, "app:s3cret")).unwrap();
    let orphan = app.lock("k").ttl(ms(3000)).acquire().await.unwrap();
    let waiter = tokio::spawn(rival.lock("k").wait_forever().acquire());
    has_waiters(&app, "k", 1).await;
    waiter.abort();
    has_waiters(&app, "k", 0).await;
    // The holder's row in `holders` outlives this, and a stray waiter is added to it.
    eventually!("the row is deleted", server.try_query("DELETE FROM lockattr.locks").is_ok());
    server
        .query("INSERT INTO lockattr.waiters VALUES (sha256('k'), 1, 'gone', 'gone', 1000, 1, 0)");
    let successor = rival.lock("k").wait_forever().acquire().await.unwrap();
    assert!(orphan.is_held());

    eventually!("it is upgraded", server.try_query(SCHEMA).is_ok());
    eventually!("one of the two holders is told", !(orphan.is_held() && successor.is_held()));
    drop((orphan, successor));
    crate::rows::contend(&app, &rival, "k").await;
    eventually!("no row is left", server.keys().is_empty());
}

#[tokio::test]
async fn an_upgrade_gives_up_on_an_open_transaction_before_leases_suffer() {
    let (server, app) = released();
    let guard = app.lock("k").ttl(ms(4500)).acquire().await.unwrap();
    let operator = session(&server.url()).await;
    operator.batch_execute("BEGIN; DELETE FROM lockattr.locks WHERE false").await.unwrap();
    for limit in ["0", "1h"] {
        let upgrade =
            format!("SET lock_timeout = '{limit}'; SET statement_timeout = '10s'; {SCHEMA}");
        assert!(server.try_query(&upgrade).unwrap_err().contains("lock timeout"));
    }
    server.client().lock("other").wait_forever().run(async {}).await.unwrap();
    guard.release().await.unwrap();
    assert_eq!(version(&server), "1");
}

#[tokio::test]
async fn a_role_that_was_granted_each_function_keeps_locking() {
    let (server, app) = released();
    server.query(
        "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
         REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA lockattr FROM PUBLIC;
         GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA lockattr TO app",
    );
    server.query(SCHEMA);
    exercise(&app, &Client::open(&url_of(&server, "app:s3cret")).unwrap()).await;
}

#[tokio::test]
async fn the_script_keeps_the_owner_restores_what_was_dropped_and_never_downgrades() {
    let server = Postgres::start();
    server.query("CREATE ROLE keeper; GRANT CREATE ON DATABASE postgres TO keeper");
    server.query(&format!("SET ROLE keeper; {RELEASED}"));
    assert_eq!(server.query(&format!("{SCHEMA} SELECT current_user")), "postgres");
    let owners = "SELECT DISTINCT proowner::regrole FROM pg_proc WHERE pronamespace = 'lockattr'::regnamespace";
    assert_eq!((&*server.query(owners), &*version(&server)), ("keeper", "3"));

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
