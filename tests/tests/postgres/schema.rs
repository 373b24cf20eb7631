use futures_util::future::try_join_all;
use lockattr::postgres::SCHEMA;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{PgBouncer, Postgres, Racy, eventually, in_full, is_free, kind, ms, soon};

use crate::{exercise, url_of};

#[tokio::test(flavor = "multi_thread")]
async fn many_clients_create_it_at_once() {
    let server = Postgres::start();
    let pooler = PgBouncer::to(&server);
    for url in [server.url(), pooler.url()] {
        let count = Racy::default();
        let call =
            |_| Client::open(&url).unwrap().lock("k").wait(ms(15_000)).run(count.increment());
        try_join_all((0..30).map(call)).await.unwrap();
        assert_eq!((count.get(), &*server.query("SELECT lockattr.version()")), (30, "4"));
        server.query("DROP SCHEMA lockattr CASCADE");
    }
}

#[tokio::test]
async fn running_it_again_keeps_locks() {
    let server = Postgres::start();
    let guard = server.client().lock("k").acquire().await.unwrap();
    server.query(SCHEMA);
    assert!(!is_free(&server.client(), "k").await);
    guard.release().await.unwrap();
}

#[tokio::test]
async fn the_documented_grants_suffice_and_a_missing_one_is_named() {
    let server = Postgres::start();
    server.query("CREATE ROLE app LOGIN PASSWORD 's3cret'");
    let client = || Client::open(&url_of(&server, "app:s3cret")).unwrap();
    let refused = async || {
        let error = soon(client().ping()).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && !in_full(&error).contains("s3cret"),
            "{error}"
        );
        in_full(&error)
    };
    let advice = refused().await;
    assert!(
        advice.contains("lockattr::postgres::SCHEMA") && advice.contains("lockctl schema"),
        "{advice}"
    );
    assert_eq!(kind(soon(client().lock("k").wait_forever().acquire()).await), ErrorKind::Config);

    server.query(SCHEMA);
    let grants =
        include_str!("../../../docs/postgres.md").lines().filter(|line| line.starts_with("GRANT "));
    server.query(&grants.collect::<String>());
    exercise(&client(), &client()).await;
    server.query("SET ROLE app; SELECT lockattr.sweep_expired()");
    server.query("SET ROLE app; SELECT lockattr.verify('v1:1[k=1]')");
    server.query("REVOKE DELETE ON lockattr.waiters FROM app");
    assert!(refused().await.contains("DELETE on lockattr.waiters"));
}

#[tokio::test]
async fn a_role_s_own_defaults_change_nothing() {
    let server = Postgres::start();
    for setting in [
        "default_transaction_isolation = serializable",
        "search_path = ''",
        "bytea_output = escape",
        "extra_float_digits = -10",
    ] {
        server.query(&format!("ALTER ROLE postgres SET {setting}"));
    }
    let pooler = PgBouncer::to(&server);
    for url in [server.url(), pooler.url()] {
        exercise(&Client::open(&url).unwrap(), &Client::open(&url).unwrap()).await;
    }
}

#[tokio::test]
async fn any_key_is_only_a_key() {
    let server = Postgres::start();
    let (a, b, mut random) = (server.client(), server.client(), fastrand::Rng::with_seed(1));
    let long: String = std::iter::repeat_with(|| random.alphanumeric()).take(4095).collect();
    let mut keys = [
        "'); DROP SCHEMA lockattr CASCADE; --",
        "a\0b",
        "a\0c",
        "\\x00\n\"{é},",
        &format!("{long}1"),
        &format!("{long}2"),
    ]
    .map(String::from);
    keys.sort();
    let guard = a.lock_all(&keys).acquire().await.unwrap();
    assert_eq!(
        b.list().await.unwrap().iter().map(lockattr::LockInfo::key).collect::<Vec<_>>(),
        keys
    );
    let waiters = try_join_all(keys.iter().map(|key| b.lock(key).wait_forever().run(async {})));
    let holding = guard.run(async {
        for key in &keys {
            lockattr_tests::has_waiters(&a, key, 1).await;
        }
    });
    soon(async { tokio::try_join!(waiters, holding) }).await.unwrap();
}

#[tokio::test]
async fn the_rows_of_the_dead_are_cleared_away() {
    let server = Postgres::start();
    let link = lockattr_tests::Proxy::to(server.port);
    let dead = Client::open(&Postgres::url_at(link.port)).unwrap();
    let lock = |key: usize| dead.lock(key.to_string()).ttl(ms(2000));
    let shared = |key| if key % 2 == 0 { lock(key) } else { lock(key).read() };
    let _held = try_join_all((0..500).map(|key| shared(key).acquire())).await.unwrap();
    let _waiter = tokio::spawn(lock(0).wait_forever().acquire());
    let living = server.client();
    lockattr_tests::has_waiters(&living, "0", 1).await;
    link.set_refusing(true);
    link.cut();
    living.lock("other").run(async {}).await.unwrap();
    eventually!(
        "no row is left",
        server.keys().is_empty() && server.query("SELECT count(*) FROM lockattr.clients") == "0"
    );
}
