//! A stock Redis that is killed, and comes back empty.

use std::future::pending;
use std::time::Duration;

use lockattr::{Client, ErrorKind, Protocol};
use lockattr_tests::{Server, eventually, is_free, kind, ms, proxied, soon};

/// No renewal falls due within a test.
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(flavor = "multi_thread")]
async fn holders_stop_before_a_client_that_saw_the_restart_takes_their_keys() {
    for protocol in [Protocol::Native, Protocol::Redisson] {
        let mut server = Server::start();
        let client = || Client::builder(server.url()).protocol(protocol).build().unwrap();
        let (holder, rival) = (client(), client());
        let renewed = holder.lock("a").ttl(HOUR).acquire().await.unwrap();
        let unrenewed = holder.lock("b").ttl(HOUR).renew(false).acquire().await.unwrap();
        assert!(!is_free(&rival, "a").await);

        server.restart();
        let refusal = rival.lock("a").wait(ms(0)).acquire().await.unwrap_err();
        assert!(refusal.is_retryable() && refusal.to_string().contains("restarted"), "{refusal}");
        let are_held = async { [renewed.is_held(), unrenewed.is_held()] };
        let are_held = soon(rival.lock_all(["a", "b"]).wait_forever().run(are_held)).await;
        assert_eq!(are_held.unwrap(), [false; 2]);
        assert_eq!(kind(renewed.run(pending::<()>()).await), ErrorKind::Lost);
    }
}

#[tokio::test]
async fn a_fresh_client_does_not_wait_for_a_fresh_server() {
    let mut server = Server::start();
    server.restart();
    assert!(is_free(&server.client(), "k").await);
}

#[tokio::test]
async fn a_broken_connection_costs_a_check_and_no_pause() {
    let (server, proxy) = proxied();
    let client = proxy.client();
    let kept = client.lock("kept").ttl(HOUR).acquire().await.unwrap();
    let gone = client.lock("gone").ttl(HOUR).acquire().await.unwrap();
    proxy.set_refusing(true);
    server.run(&["DEL", "gone"]);
    let dials = proxy.dials();
    eventually!("it tries to reconnect", proxy.dials() > dials + 2);
    proxy.set_refusing(false);
    soon(gone.lost()).await;
    assert!(kept.is_held() && is_free(&client, "other").await);
    kept.release().await.unwrap();
}
