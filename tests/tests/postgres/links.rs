//! Links that are slow, scarce, idle or repointed.

use std::time::{Duration, Instant};

use lockattr::{Client, Guard};
use lockattr_tests::{
    PATIENCE, PgBouncer, Postgres, Proxy, eventually, is_free, ms, short_lived, soon,
};
use tokio::sync::watch;

use crate::{exercise, renews, url_of};

#[tokio::test(flavor = "multi_thread")]
async fn a_log_in_may_take_longer_than_the_connect_timeout() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    let far = Proxy::to(server.port);
    far.set_delay(ms(100));
    let waking = format!("{}?options=-c%20post_auth_delay%3D3", server.url());
    let call = |url: String| async move {
        let client = Client::open(&url).unwrap();
        client.lock(url).wait(ms(15_000)).run(async {}).await.unwrap();
    };
    tokio::join!(
        call(format!("{}?connect_timeout=500ms", Postgres::url_at(far.port))),
        call(waking)
    );
    assert!(far.dials() <= 8, "{}", far.dials());
}

#[tokio::test(flavor = "multi_thread")]
async fn one_connection_is_enough() {
    let server = Postgres::start();
    server.query(
        "CREATE ROLE app LOGIN PASSWORD 's3cret' CONNECTION LIMIT 1; GRANT CREATE ON DATABASE postgres TO app",
    );
    let client = Client::open(&url_of(&server, "app:s3cret")).unwrap();
    let guard = client.lock("held").ttl(ms(4500)).wait_forever().acquire().await.unwrap();
    for _ in 0..3 {
        renews(&server, "held").await;
        client.lock("k").run(async {}).await.unwrap();
        server.close_connections();
        client.lock("k").wait_forever().run(async {}).await.unwrap();
    }
    guard.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repointed_address_is_followed() {
    let (old, new) = (Postgres::start(), Postgres::start());
    let proxy = Proxy::to(old.port);
    let client = short_lived(Postgres::url_at(proxy.port));
    let leader = client.lock("leader").ttl(ms(6000)).wait_forever().acquire().await.unwrap();
    for _ in 0..100 {
        is_free(&client, "k").await;
    }
    eventually!("it has both connections", is_free(&client, "k").await && old.connections() == 2);
    proxy.set_target(new.port);
    let (start, _rival) =
        (Instant::now(), new.client().lock("leader").wait_forever().acquire().await.unwrap());
    while leader.is_held() || old.connections() > 0 {
        assert!(start.elapsed() < PATIENCE, "a connection has no bound on its age");
        // The call that spans the move finds its key gone.
        drop(client.lock("k").run(tokio::time::sleep(ms(250))).await);
    }
    assert!(!is_free(&client, "leader").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_client_falls_silent() {
    let server = Postgres::start();
    let client = server.client();
    client.lock("k").wait_forever().run(async {}).await.unwrap();
    let start = Instant::now();
    let has_spoken = "SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'lockattr' AND state_change > now() - interval '8s'";
    while server.query(has_spoken) != "0" {
        assert!(start.elapsed() < ms(38_000), "it is still sending");
        tokio::time::sleep(ms(500)).await;
    }
    client.lock("k").run(async {}).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_connection_outlives_its_password() {
    let server = Postgres::start();
    server.query("CREATE ROLE app SUPERUSER LOGIN PASSWORD 'first'");
    let proxy = Proxy::to(server.port);
    let client = short_lived(Postgres::url_at(proxy.port).replace("postgres@", "app:first@"));
    let guard = client.lock("held").ttl(ms(6000)).wait_forever().acquire().await.unwrap();
    renews(&server, "held").await;
    server.query("ALTER ROLE app PASSWORD 'second'");
    let (start, dials) = (Instant::now(), proxy.dials());
    while proxy.dials() == dials {
        assert!(start.elapsed() < PATIENCE, "it never tried to replace its connection");
        tokio::time::sleep(ms(100)).await;
    }
    renews(&server, "held").await;
    client.lock("k").run(async {}).await.unwrap();
    guard.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pooler_that_sets_the_same_application_name_is_still_a_pooler() {
    let server = Postgres::start();
    let pooler = PgBouncer::with(&server, "application_name=shop");
    let url = format!("{}?application_name=shop", pooler.url());
    let clients = [(); 2].map(|()| Client::open(&url).unwrap());
    exercise(&clients[0], &clients[1]).await;

    // Each of the pool's four connections.
    let mut sessions = Vec::new();
    for _ in 0..4 {
        sessions.push(crate::session(&pooler.url()).await);
        let leaks = "BEGIN; DO $$ BEGIN
            ASSERT NOT EXISTS (SELECT FROM pg_settings WHERE source = 'session' AND name IN ('enable_seqscan', 'jit', 'lock_timeout'));
            ASSERT NOT EXISTS (SELECT FROM pg_prepared_statements) AND NOT EXISTS (SELECT pg_listening_channels());
            ASSERT current_setting('application_name') = 'shop';
        END $$";
        soon(sessions.last().unwrap().batch_execute(leaks)).await.unwrap();
    }
}

/// A lease of 9 s on `held`, whose renewal waits for a log-in until `true` is sent.
async fn renewal_behind_a_log_in(
    server: &Postgres,
    io_timeout: Duration,
) -> (Client, Guard, watch::Sender<bool>) {
    let gate = watch::Sender::new(true);
    let passage = gate.clone();
    let provider = move || {
        let mut is_open = passage.subscribe();
        async move {
            let opened = is_open.wait_for(|is_open| *is_open).await;
            opened.map(|_| ("postgres".to_owned(), "unused".to_owned()))
        }
    };
    let builder = Client::builder(server.url()).credentials_provider(provider);
    let client = builder.io_timeout(io_timeout).connect_timeout(PATIENCE).build().unwrap();
    let guard = client.lock("held").ttl(ms(9000)).wait_forever().acquire().await.unwrap();
    gate.send_replace(false);
    server.close_connections();
    eventually!("the renewal needs a connection", gate.receiver_count() > 0);
    (client, guard, gate)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_queues_one_renewal_at_a_time() {
    let server = Postgres::start();
    let (_client, _guard, gate) = renewal_behind_a_log_in(&server, PATIENCE).await;
    // Longer than the pause between a lease's attempts, which is a sixth of its `ttl`.
    let pause = tokio::time::sleep(ms(1800));
    server.query(
        "CREATE TABLE renewals (batch bigint);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN INSERT INTO renewals VALUES (txid_current()); RETURN NULL; END $$;
         CREATE TRIGGER note AFTER UPDATE ON lockattr.locks FOR EACH ROW EXECUTE FUNCTION note()",
    );
    pause.await;
    gate.send_replace(true);
    let first =
        || server.query("SELECT count(*) FROM renewals GROUP BY batch ORDER BY batch LIMIT 1");
    eventually!("it is renewed", !first().is_empty());
    assert_eq!(first(), "1");
}

/// The lane has given up on the statement's other requests, whose answers are still among those that come.
#[tokio::test(flavor = "multi_thread")]
async fn an_overdue_renewal_gets_its_own_answer() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(
        "INSERT INTO lockattr.locks (id, key, sole, due) VALUES (sha256('a'), 'a', 'rival', lockattr.now() + 600000);
         CREATE SEQUENCE renewals;
         CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN IF nextval('renewals') = 1 THEN PERFORM pg_sleep(0.7); END IF; RETURN NULL; END $$;
         CREATE TRIGGER slowly AFTER UPDATE ON lockattr.locks FOR EACH ROW WHEN (new.key = 'held') EXECUTE FUNCTION slowly()",
    );
    let (client, guard, gate) = renewal_behind_a_log_in(&server, ms(500)).await;
    // It sorts ahead of the renewal, and its answer is no.
    let refused = client.lock("a").wait(ms(0)).acquire();
    drop(tokio::join!(biased; refused, async { gate.send_replace(true) }));
    let is_repeated = || server.query("SELECT last_value > 1 FROM renewals") == "t";
    eventually!("it is lost or renewed again", !guard.is_held() || is_repeated());
    assert!(guard.is_held());
}
