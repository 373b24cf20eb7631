use lockattr::ErrorKind;
use lockattr_tests::{Proxy, Server, Trap, eventually, has_waiters, kind, ms, unprefixed};

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_granted_without_its_acknowledgement() {
    let primary = Server::start();
    let replica = primary.replica();
    let client = unprefixed(primary.url()).replicas(1).build().unwrap();
    let held = client.lock("held").acquire().await.unwrap();
    assert_eq!(replica.get("held").as_deref(), Some(held.token()));
    let brief = client.lock("brief").ttl(ms(1500)).acquire().await.unwrap();
    let waiter = tokio::spawn(client.lock("held").wait(ms(4000)).acquire());
    has_waiters(&client, "held", 1).await;

    replica.freeze();
    assert_eq!(kind(held.fence().await), ErrorKind::Unavailable);
    held.release().await.unwrap();
    let error = client.lock("new").wait(ms(1200)).acquire().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("0 of the 1"),
        "{error}"
    );
    assert_eq!(kind(waiter.await.unwrap()), ErrorKind::Unavailable);
    assert_eq!(kind(brief.run(std::future::pending::<()>()).await), ErrorKind::Lost);
    eventually!("the keys are cleaned up", primary.keys() == ["lockattr:fence"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blocked_wait_holds_up_no_release() {
    let primary = Server::start();
    let replica = primary.replica();
    let client = unprefixed(primary.url()).replicas(1).io_timeout(ms(600_000)).build().unwrap();
    let held = client.lock("held").acquire().await.unwrap();
    replica.freeze();
    let blocked = tokio::spawn(client.lock("blocked").wait_forever().run(async {}));
    eventually!("it is in WAIT", primary.info::<u32>("blocked_clients") == Some(1));
    lockattr_tests::soon(held.release()).await.unwrap();
    replica.thaw();
    blocked.await.unwrap().unwrap();
}

/// Its line hears nothing while a grant of its own waits for the replicas, but the key is held.
#[tokio::test(flavor = "multi_thread")]
async fn a_single_attempt_beside_an_unconfirmed_grant_is_busy() {
    let primary = Server::start();
    let (_replica, proxy) = (primary.replica(), Proxy::to(primary.port));
    let client = unprefixed(proxy.url()).replicas(1).io_timeout(ms(60_000)).build().unwrap();
    let guard = primary.client().lock("k").acquire().await.unwrap();
    let waiter = tokio::spawn(client.lock("k").wait_forever().run(async {}));
    has_waiters(&primary.client(), "k", 1).await;
    proxy.set_trap("\r\nrenew\r\n", Trap::DelayReply(ms(3000)));
    guard.release().await.unwrap();
    eventually!("the grant is being confirmed", proxy.is_trap_sprung());
    assert_eq!(kind(client.lock("k").wait(ms(0)).acquire().await), ErrorKind::Busy);
    waiter.await.unwrap().unwrap();
}

/// Only a proxy hangs up on `HELLO` as a rule, and nothing is known of the replicas behind one.
#[tokio::test(flavor = "multi_thread")]
async fn a_connection_that_breaks_in_its_greeting_hides_no_replica() {
    let primary = Server::start();
    let (replica, proxy) = (primary.replica(), Proxy::to(primary.port));
    proxy.set_trap("HELLO", Trap::DropReply);
    let guard = proxy.client().lock("k").acquire().await.unwrap();
    assert!(proxy.is_trap_sprung() && primary.calls("wait") > 0);
    assert_eq!(replica.get("k").as_deref(), Some(guard.token()));
}

/// A `WAIT` after a renewal that wrote nothing would not cover a grant that came on another connection.
#[tokio::test]
async fn a_renewal_writes_even_if_the_key_has_longer_left() {
    let server = Server::start();
    let _guard = server.client().lock("k").ttl(ms(3000)).acquire().await.unwrap();
    server.run(&["PEXPIRE", "k", "3600000"]);
    let writes = server.calls("pexpire");
    eventually!("a renewal has written", server.calls("pexpire") > writes);
    assert!(server.query::<u64>(&["PTTL", "k"]) > 3_000_000);
}
