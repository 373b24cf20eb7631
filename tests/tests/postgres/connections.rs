use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::try_join_all;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{
    Postgres, Proxy, eventually, has_waiters, in_full, is_free, kind, ms, offer, soon,
};

use crate::{renews, url_of};

#[tokio::test(flavor = "multi_thread")]
async fn two_connections_serve_any_number_of_locks_and_waiters() {
    let server = Postgres::start();
    // The release wakes a thousand waiters, which takes a busy machine over a second.
    let client = Client::builder(server.url()).io_timeout(ms(10_000)).build().unwrap();
    let keys = || (0..1000).map(|key| key.to_string());
    let held = client.lock_all(keys()).wait_forever().acquire().await.unwrap();
    let waiters =
        try_join_all(keys().map(|key| tokio::spawn(client.lock(key).wait_forever().run(async {}))));
    eventually!("all wait", server.query("SELECT count(*) FROM lockattr.waiters") == "1000");
    eventually!("it has two connections", server.connections() == 2);
    held.release().await.unwrap();
    assert!(soon(waiters).await.unwrap().iter().all(Result::is_ok));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_and_a_place_outlive_their_connections() {
    let server = Postgres::start();
    let guard = server.client().lock("held").ttl(ms(3000)).acquire().await.unwrap();
    let (client, first) = (server.client(), server.client().lock("k").acquire().await.unwrap());
    let waiter = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    has_waiters(&client, "k", 1).await;
    for _ in 0..4 {
        server.close_connections();
        renews(&server, "held").await;
    }
    assert!(guard.is_held() && !is_free(&client, "held").await && !waiter.is_finished());
    first.release().await.unwrap();
    soon(waiter).await.unwrap().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_password_s_rotation_costs_no_lease_and_no_call() {
    let server = Postgres::start();
    server.query("CREATE ROLE app SUPERUSER LOGIN PASSWORD 'token0'");
    let token = Arc::new(AtomicUsize::new(0));
    let current = token.clone();
    let provider = move || {
        let password = format!("token{}", current.load(SeqCst));
        async move { Ok::<_, std::io::Error>(("app".to_owned(), password)) }
    };
    let client =
        Client::builder(url_of(&server, "nobody")).credentials_provider(provider).build().unwrap();
    let guard = client.lock("held").ttl(ms(6000)).wait_forever().acquire().await.unwrap();
    for next in 1..=2 {
        server.query(&format!("ALTER ROLE app PASSWORD 'token{next}'"));
        token.store(next, SeqCst);
        server.close_connections();
        client.lock("k").run(async {}).await.unwrap();
        renews(&server, "held").await;
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_mistake_in_the_url_fails_at_once() {
    let server = Postgres::start();
    server.query("CREATE ROLE app LOGIN PASSWORD 'right'");
    for (url, cause) in [
        (url_of(&server, "app:s3cret"), "password authentication failed"),
        (url_of(&server, "app"), "password missing"),
        (server.url() + "x", "does not exist"),
        (server.url() + "?sslmode=require", "does not support TLS"),
    ] {
        let error =
            soon(Client::open(&url).unwrap().lock("k").wait_forever().acquire()).await.unwrap_err();
        let text = in_full(&error);
        assert!(
            error.kind() == ErrorKind::Config && text.contains(cause) && !text.contains("s3cret"),
            "{text}"
        );
    }
    assert_eq!(kind(Client::builder(server.url()).replicas(1).build()), ErrorKind::Config);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_leaves_few_dials_and_no_rows() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port);
    let client = Client::open(&Postgres::url_at(proxy.port)).unwrap();
    proxy.set_refusing(true);
    let outcomes =
        offer(1000.0, ms(3000), |at| client.lock(format!("{at:?}")).wait(ms(700)).run(async {}))
            .await;
    assert!(outcomes.into_iter().all(|outcome| kind(outcome) == ErrorKind::Unavailable));
    assert!(proxy.dials() < 75, "3,000 calls dialled {} times", proxy.dials());
    proxy.set_refusing(false);
    client.lock("k").run(async {}).await.unwrap();
    client.shutdown().await;
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_lease_outlives_a_silent_connection() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port);
    let client =
        Client::builder(Postgres::url_at(proxy.port)).io_timeout(ms(10_000)).build().unwrap();
    let guard = client.lock("held").ttl(ms(3000)).acquire().await.unwrap();
    for _ in 0..2 {
        renews(&server, "held").await;
        proxy.strand();
    }
    renews(&server, "held").await;
    assert!(guard.is_held());
}
