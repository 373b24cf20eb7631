//! What a plain URL does on a server that is shared, full or replicated.

use std::process::Command;

use lockattr::{Client, ErrorKind, LockError, Protocol, distributed_lock};
use lockattr_tests::{Process, Proxy, Server, eventually, has_waiters, in_full, is_free, kind, ms};

#[tokio::test]
async fn data_may_live_under_the_lock_s_own_name() {
    let server = Server::start();
    server.run(&["SET", "stock:tea", "5"]);
    let body = async {
        assert_eq!(server.get("stock:tea").as_deref(), Some("5"));
        server.run(&["DEL", "stock:tea"]);
        assert_eq!(server.keys(), ["lock:stock:tea"]);
    };
    Client::open(&server.url()).unwrap().lock("stock:tea").run(body).await.unwrap();

    let bare = Client::builder(server.unprefixed_url());
    for builder in [bare, Client::builder(server.url()).protocol(Protocol::Redisson)] {
        let keys = builder.build().unwrap().lock("k").run(async { server.keys() }).await;
        assert_eq!(keys.unwrap(), ["k"]);
    }
    // Today's scripts have run there, and are not taken for an earlier release's.
    assert!(is_free(&Client::open(&server.url()).unwrap(), "k").await);
}

#[tokio::test]
async fn a_server_that_evicts_is_refused_until_that_is_mended_or_accepted() {
    let server = Server::with("maxmemory-policy volatile-lru");
    assert!(is_free(&server.client(), "k").await, "without a limit it evicts nothing");
    server.run(&["CONFIG", "SET", "maxmemory", "100mb"]);
    let redisson = Client::builder(server.url()).protocol(Protocol::Redisson).build().unwrap();
    let (client, quorum) = (server.client(), Client::quorum([server.url()]).unwrap());
    for client in [&client, &redisson, &quorum] {
        let error = client.lock("k").wait_forever().acquire().await.unwrap_err();
        let names_cures =
            ["noeviction", "eviction=allow"].map(|cure| in_full(&error).contains(cure));
        assert_eq!((error.kind(), names_cures), (ErrorKind::Config, [true; 2]), "{error:?}");
        assert_eq!(kind(client.ping().await), ErrorKind::Config);
    }
    assert_eq!(kind(client.lock("k").read().acquire().await), ErrorKind::Config);

    let by_url = Client::builder(format!("{}?eviction=allow", server.url()));
    for builder in [by_url, Client::builder(server.url()).allow_eviction()] {
        assert!(is_free(&builder.build().unwrap(), "k").await);
    }
    server.run(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]);
    eventually!("the same client works", client.lock("k").run(async {}).await.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_is_on_a_slow_replica_before_its_body_starts() {
    let primary = Server::start();
    let (early, link) = (primary.client(), Proxy::to(primary.port));
    assert!(is_free(&early, "k").await);
    assert_eq!(primary.calls("wait"), 0);
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}", link.port));
    primary.await_acknowledgements(1);
    link.set_delay(ms(100));
    eventually!("the early client has seen the replica", {
        let waits = primary.calls("wait");
        early.lock("other").run(async {}).await.unwrap();
        primary.calls("wait") > waits
    });

    for client in [early, primary.client()] {
        let first = client.lock("k").acquire().await.unwrap();
        assert_eq!(replica.get("k").as_deref(), Some(first.token()));
        let next = tokio::spawn(client.lock("k").wait_forever().acquire());
        has_waiters(&client, "k", 1).await;
        first.release().await.unwrap();
        let next = next.await.unwrap().unwrap();
        let in_set = replica.try_query::<f64>(&["ZSCORE", "k", next.token()]).is_ok();
        assert!(in_set || replica.get("k").as_deref() == Some(next.token()));
        next.release().await.unwrap();
    }
    let hasty = Client::open(&format!("{}?replicas=0", primary.url())).unwrap();
    replica.freeze();
    assert!(is_free(&hasty, "k").await);
}

/// A new connection counts the replicas too, so this client keeps its first.
#[tokio::test]
async fn an_open_connection_notices_a_new_replica() {
    let primary = Server::start();
    let builder = Client::builder(primary.url());
    let client = lockattr::__tool::with_connection_age(builder, ms(3_600_000)).build().unwrap();
    assert!(is_free(&client, "k").await);
    let _replica = primary.replica();
    let waits = primary.calls("wait");
    eventually!("a grant waits for the replica", {
        client.lock("k").run(async {}).await.unwrap();
        primary.calls("wait") > waits
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn locks_go_on_once_the_replica_has_died() {
    let primary = Server::start();
    let (mut replica, client) = (primary.replica(), primary.client());
    assert!(is_free(&client, "k").await);
    replica.kill();
    client.lock("k").wait(ms(10_000)).run(async {}).await.unwrap();
}

#[test]
fn memory_is_refused_where_the_environment_names_a_server() {
    for (url, outcome) in
        [("redis://127.0.0.1:1", "Some(Config)"), ("memory://", "None"), ("", "None")]
    {
        let mut worker = Command::new(env!("CARGO_BIN_EXE_worker"));
        assert_eq!(
            Process::spawn(worker.env("LOCKATTR_URL", url).arg("in-memory")).line(),
            outcome
        );
    }
}

#[tokio::test]
async fn an_error_shows_hosts_and_labels_only_in_its_sources() {
    #[distributed_lock(key = "k", client = client, label = "order-7", wait = "0s")]
    async fn secret_function(client: &Client, rival: &Client) -> Result<LockError, LockError> {
        Ok(rival.lock("k").wait(ms(0)).acquire().await.unwrap_err())
    }
    let is_private = |error: &LockError, part: &str| {
        assert!(!error.to_string().contains(part), "{error}");
        assert_eq!(in_full(error).matches(part).count(), 1, "{part} in {}", in_full(error));
        assert!(format!("{error:?}").contains(part));
    };
    let server = Server::with("user app on >right ~other:* +@all");
    let busy = secret_function(&server.client(), &server.client()).await.unwrap();
    assert_eq!(busy.to_string(), r#"lock "k" is busy: held by another caller"#);
    let (process, host) =
        (format!("process {}", std::process::id()), busy.holder().unwrap().host());
    for part in ["order-7", "secret_function", &process, &format!(" on {}", host.unwrap())] {
        is_private(&busy, part);
    }

    let (postgres, closed) = (lockattr_tests::Postgres::start(), Proxy::to(server.port));
    closed.set_refusing(true);
    let (open, closed) = (server.port, closed.port);
    for url in [
        format!("redis://127.0.0.1:{closed}"),
        format!("redis://app:wrong@127.0.0.1:{open}"),
        format!("redis://app:right@127.0.0.1:{open}"),
        format!("redis+cluster://127.0.0.1:{open}"),
        format!("redis+sentinel://127.0.0.1:{closed}/main"),
        format!("postgres://app@127.0.0.1:{closed}/db"),
        format!("postgres://nobody@127.0.0.1:{}/db", postgres.port),
    ] {
        let error = Client::open(&url).unwrap().lock("k").wait(ms(0)).acquire().await.unwrap_err();
        is_private(&error, "127.0.0.1");
    }
    let quorum = Client::quorum([format!("redis://127.0.0.1:{closed}")]).unwrap();
    is_private(&quorum.ping().await.unwrap_err(), "127.0.0.1");
}

#[tokio::test]
async fn only_a_failure_before_any_body_is_retryable() {
    #[distributed_lock(key = "order", client = client, when = is_locked)]
    async fn charge_then_reserve(client: &Client, is_locked: bool) -> Result<(), LockError> {
        client.lock("stock").wait(ms(0)).run(async {}).await
    }
    let (server, proxy) = lockattr_tests::proxied();
    let client = proxy.client();
    let _stock = server.client().lock("stock").acquire().await.unwrap();
    let verdict = |error: LockError| (error.kind(), error.is_retryable());
    let both = client.lock_all(["order", "stock"]).wait(ms(0)).run(async {}).await;
    assert_eq!(verdict(both.unwrap_err()), (ErrorKind::Busy, true));
    for is_locked in [true, false] {
        let nested = charge_then_reserve(&client, is_locked).await;
        assert_eq!(verdict(nested.unwrap_err()), (ErrorKind::Busy, false));
    }
    assert_eq!(
        verdict(client.lock("").acquire().await.unwrap_err()),
        (ErrorKind::InvalidInput, false)
    );

    let guard = client.lock("k").acquire().await.unwrap();
    proxy.set_refusing(true);
    let first = client.lock("j").wait(ms(0)).acquire().await;
    assert_eq!(verdict(first.unwrap_err()), (ErrorKind::Unavailable, true));
    let later = [
        guard.fence().await.unwrap_err(),
        guard.proof().await.unwrap_err(),
        guard.extend(ms(60_000)).await.unwrap_err(),
        client.force_release("k").await.unwrap_err(),
        guard.release().await.unwrap_err(),
    ];
    assert_eq!(later.map(verdict), [(ErrorKind::Unavailable, false); 5]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_busy_at_the_dial_is_still_found_to_evict() {
    let server = Server::with("maxmemory 100mb\nmaxmemory-policy volatile-lru\nlua-time-limit 1");
    let mut connection = server.connect().unwrap();
    let spin = std::thread::spawn(move || {
        redis::cmd("EVAL").arg("while true do end").arg(0).exec(&mut connection).unwrap_err()
    });
    lockattr_tests::until("it is busy", || server.try_query::<String>(&["INFO"]).is_err());
    let client = server.client();
    assert_eq!(kind(client.lock("k").wait(ms(0)).acquire().await), ErrorKind::Unavailable);
    server.run(&["SCRIPT", "KILL"]);
    spin.join().unwrap();
    assert_eq!(kind(client.lock("k").acquire().await), ErrorKind::Config);
}
