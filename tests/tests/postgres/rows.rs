//! Operators who delete rows, lock them, and drop tables.

use futures_util::future::try_join_all;
use lockattr::postgres::SCHEMA;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{PgBouncer, Postgres, Racy, eventually, has_waiters, is_free, kind, ms, soon};

use crate::{exercise, renews, session, url_of};

/// Takes turns on `key` from both clients, and fails if two overlap.
pub async fn contend(a: &Client, b: &Client, key: &str) {
    let count = Racy::default();
    let turn = |client: &Client| client.lock(key).wait_forever().run(count.increment());
    soon(try_join_all([a, b].repeat(10).into_iter().map(turn))).await.unwrap();
    assert_eq!(count.get(), 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_removal_of_rows_leaves_a_key_unsound() {
    let server = Postgres::start();
    let (a, b) = (server.client(), server.client());
    for (removal, ends_the_hold) in [
        ("DELETE FROM lockattr.locks", true),
        ("TRUNCATE lockattr.locks CASCADE", true),
        ("DELETE FROM lockattr.holders", true),
        ("DELETE FROM lockattr.waiters", false),
        ("DELETE FROM lockattr.clients", false),
    ] {
        let old = a.lock("k").ttl(ms(3000)).wait_forever().acquire().await.unwrap();
        let waiter = tokio::spawn(b.lock("k").wait_forever().acquire());
        has_waiters(&a, "k", 1).await;
        // It can lose a deadlock to a client's statement.
        eventually!(removal, server.try_query(removal).is_ok());
        let new = if ends_the_hold {
            let new = soon(waiter).await.unwrap().unwrap();
            eventually!(format!("the holder learns of {removal}"), !old.is_held());
            new
        } else {
            assert!(!is_free(&b, "k").await, "{removal}");
            old.release().await.unwrap();
            soon(waiter).await.unwrap().unwrap()
        };
        assert!(!is_free(&a, "k").await, "{removal}");
        new.release().await.unwrap();
        contend(&a, &b, "k").await;
        eventually!(format!("no row is left after {removal}"), server.keys().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_locked_row_stops_only_its_own_key() {
    let server = Postgres::start();
    let pooler = PgBouncer::to(&server);
    let (rival, operator) = (server.client(), session(&server.url()).await);
    for (url, table) in [(server.url(), "locks"), (pooler.url(), "holders")] {
        let client = Client::open(&url).unwrap();
        let lease = |key: String| client.lock(key).ttl(ms(3000)).wait_forever().acquire();
        let stuck = lease("stuck".into()).await.unwrap();
        let others = try_join_all((0..100).map(|key| lease(key.to_string()))).await.unwrap();
        let waiter = tokio::spawn(client.lock("stuck").wait_forever().run(async {}));
        has_waiters(&rival, "stuck", 1).await;
        let lock =
            format!("BEGIN; SELECT FROM lockattr.{table} WHERE id = sha256('stuck') FOR UPDATE");
        operator.batch_execute(&lock).await.unwrap();

        while stuck.is_held() {
            contend(&client, &rival, "hot").await;
        }
        renews(&server, "99").await;
        let error = client.force_release("stuck").await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("transaction"),
            "{error}"
        );
        assert!(others.iter().all(|guard| guard.is_held()) && !waiter.is_finished(), "{table}");

        operator.batch_execute("COMMIT").await.unwrap();
        soon(waiter).await.unwrap().unwrap();
        try_join_all(others.into_iter().map(lockattr::Guard::release)).await.unwrap();
    }
}

/// More than 64 subtransactions in one transaction would slow the snapshots of the whole server.
#[tokio::test]
async fn a_batch_with_many_locked_rows_takes_few_transaction_ids() {
    let server = Postgres::start();
    server.query(SCHEMA);
    let run = |verb| {
        format!(
            "SELECT lockattr.run_batch('c', NULL, array_agg(int4send(n)), array_agg('{verb} t 600000'::text), 512)
             FROM generate_series(1, 512) AS n"
        )
    };
    server.query(&run("seize"));
    let mut operator = server.session();
    operator.query("BEGIN; SELECT FROM lockattr.locks WHERE get_byte(key, 3) % 2 = 0 FOR UPDATE");
    let next_id = || server.query("SELECT txid_current()").parse::<u64>().unwrap();
    let before = next_id();
    assert_eq!(server.query(&run("renew")), format!("{{{}}}", ["1,locked"; 256].join(",")));
    assert!(next_id() - before < 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_outwaits_a_row_that_is_locked_for_less_than_its_timeout() {
    let server = Postgres::start();
    let client = Client::builder(server.url()).io_timeout(ms(15_000)).build().unwrap();
    let operator = session(&server.url()).await;
    let guard = client.lock("k").acquire().await.unwrap();
    guard.fence().await.unwrap();
    let other = client.lock("other").acquire().await.unwrap();
    let lock = "BEGIN; SELECT FROM lockattr.locks, lockattr.counter WHERE key = 'k' FOR UPDATE";
    operator.batch_execute(lock).await.unwrap();
    let ending = async {
        for _ in 0..3 {
            soon(client.lock("free").run(async {})).await.unwrap();
        }
        operator.batch_execute("COMMIT").await.unwrap();
    };
    let (released, fence, ()) = tokio::join!(biased; guard.release(), other.fence(), ending);
    released.unwrap();
    fence.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn dropped_tables_are_restored_or_the_cure_is_named() {
    let server = Postgres::start();
    server.query(SCHEMA);
    server.query("CREATE ROLE app LOGIN PASSWORD 's3cret'; GRANT USAGE ON SCHEMA lockattr TO app");
    let (owner, app) = (server.client(), Client::open(&url_of(&server, "app:s3cret")).unwrap());
    for tables in ["locks holders waiters clients boards counter fences", "locks", "waiters"] {
        owner.ping().await.unwrap();
        let tables = tables.replace(' ', ", lockattr.");
        server.query(&format!("DROP TABLE lockattr.{tables} CASCADE"));
        let error = soon(app.lock("k").wait_forever().acquire()).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains("lockctl schema"),
            "{error}"
        );
        contend(&owner, &owner, "k").await;
        exercise(&owner, &server.client()).await;
    }

    // Only a later release knows how to restore its own version.
    server.query(
        "CREATE OR REPLACE FUNCTION lockattr.version() RETURNS integer LANGUAGE sql AS 'SELECT 99';
         DROP TABLE lockattr.waiters",
    );
    assert_eq!(
        kind(soon(server.client().lock("k").wait_forever().acquire()).await),
        ErrorKind::Config
    );
}
