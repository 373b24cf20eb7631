use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use lockattr::{Client, ErrorKind};
use lockattr_tests::{Deployment, Server, Topology, eventually, kind, ms};

use crate::{contend, renews};

#[tokio::test(flavor = "multi_thread")]
async fn the_watchdog_is_connected_before_a_password_changes() {
    for replicas in [0, 1] {
        let server = Server::with("user locks on >old ~* +@all");
        let _replica = server.replica();
        let client = Client::builder(server.url())
            .credentials("locks", "old")
            .replicas(replicas)
            .build()
            .unwrap();
        let guard = client.lock("k").ttl(ms(3000)).acquire().await.unwrap();
        eventually!(
            "it has two connections",
            server.query::<String>(&["CLIENT", "LIST"]).matches("user=locks").count() == 2
        );
        assert_eq!(server.calls("pexpire"), 0);
        server.run(&["ACL", "SETUSER", "locks", "resetpass", ">new"]);
        renews(&server, 4).await;
        assert!(guard.is_held());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rotation_costs_no_lease_and_no_call() {
    let server = Server::with("user locks on >0 ~* &* +@all");
    let (token, asked) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (current, count) = (token.clone(), asked.clone());
    let provider = move || {
        count.fetch_add(1, SeqCst);
        let password = current.load(SeqCst).to_string();
        async move {
            tokio::time::sleep(ms(20)).await;
            Ok::<_, std::io::Error>(("locks".to_owned(), password))
        }
    };
    let client = Client::builder(server.url()).credentials_provider(provider).build().unwrap();
    let guard = client.lock("held").ttl(ms(1500)).acquire().await.unwrap();
    contend(&client).await;
    assert_eq!(asked.load(SeqCst), 1);
    for next in 1..=4 {
        token.store(next, SeqCst);
        server.run(&["ACL", "SETUSER", "locks", "resetpass", &format!(">{next}")]);
        // Without that, the first news of it is the refusal of a new runtime's connection.
        if next % 2 == 0 {
            server.run(&["CLIENT", "KILL", "USER", "locks"]);
        }
        let call = client.lock("k").wait(ms(0)).run(async {});
        std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(call))
            .join()
            .unwrap()
            .unwrap();
        renews(&server, 2).await;
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_provider_that_fails_is_unavailable_and_is_asked_again() {
    let server = Server::with("requirepass s3cret");
    let answer = Arc::new(Mutex::new(None::<Result<&str, &str>>));
    let given = answer.clone();
    let provider = move || {
        let answer = *given.lock().unwrap();
        async move {
            // It may be slower than a dial, and may block.
            std::thread::sleep(if answer == Some(Ok("s3cret")) { ms(700) } else { ms(0) });
            answer
                .unwrap_or_else(|| std::panic::resume_unwind(Box::new(())))
                .map(|password| (String::new(), password.to_owned()))
        }
    };
    let builder =
        Client::builder(server.url()).credentials_provider(provider).connect_timeout(ms(400));
    let client = builder.clone().build().unwrap();
    assert_eq!(kind(client.ping().await), ErrorKind::Unavailable);
    // A dial with the previous answer may still be under way.
    for (given, expected, cause) in [
        (Err("no token"), ErrorKind::Unavailable, "no token"),
        (Ok("wr0ng"), ErrorKind::Config, "password"),
    ] {
        *answer.lock().unwrap() = Some(given);
        eventually!(cause, {
            let error = client.ping().await.unwrap_err();
            let text = format!("{error:?} {builder:?}");
            assert!(!text.contains("wr0ng"), "{text}");
            error.kind() == expected && text.contains(cause)
        });
    }
    *answer.lock().unwrap() = Some(Ok("s3cret"));
    eventually!("it is let in", client.lock("k").run(async {}).await.is_ok());
}

#[tokio::test]
async fn the_providers_error_is_the_source() {
    for topology in [Topology::Single, Topology::Quorum, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let expired = || async { Err(std::io::Error::from(std::io::ErrorKind::PermissionDenied)) };
        let builder = topology.builder(&deployment.urls()).credentials_provider(expired);
        let error = builder.build().unwrap().lock("k").wait(ms(0)).acquire().await.unwrap_err();
        let source = std::error::Error::source(&error).and_then(|source| source.downcast_ref());
        let source = source.map(std::io::Error::kind);
        assert_eq!(source, Some(std::io::ErrorKind::PermissionDenied), "{topology:?}: {error}");
    }
}
