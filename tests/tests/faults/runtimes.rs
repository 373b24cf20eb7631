use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use lockattr::{Client, ErrorKind};
use lockattr_tests::{Racy, Server, kind, ms, until};
use tokio::runtime::{Builder, Runtime};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn one_client_serves_runtimes_in_turn_and_at_once() {
    let server = Server::start();
    for client in [server.client(), Client::in_memory()] {
        let count = Racy::default();
        std::thread::scope(|threads| {
            for _ in 0..4 {
                threads.spawn(|| {
                    (0..10).for_each(|_| {
                        runtime()
                            .block_on(client.lock("k").wait_forever().run(count.increment()))
                            .unwrap()
                    })
                });
            }
        });
        assert_eq!(count.get(), 40);
    }
    until("the ended runtimes' connections are gone", || {
        server.info::<u32>("connected_clients") <= Some(2)
    });
}

#[test]
fn a_guard_outlives_its_runtime_and_drops_outside_any() {
    let server = Server::start();
    let guard = runtime().block_on(server.client().lock("k").ttl(ms(1000)).acquire()).unwrap();
    until("it has outlived its ttl", || server.calls("pexpire") > 4);
    assert!(guard.is_held());
    drop(guard);
    assert_eq!(server.keys(), [""; 0]);
}

#[test]
fn dropping_a_runtime_releases_its_holders_and_waiters() {
    let server = Server::start();
    for runtime in [runtime(), Runtime::new().unwrap()] {
        let client = server.client();
        for _ in 0..5 {
            runtime.spawn(client.lock("k").wait_forever().lock_delay(ms(0)).run(pending::<()>()));
        }
        runtime.block_on(lockattr_tests::has_waiters(&client, "k", 4));
        drop(runtime);
        assert_eq!(server.keys(), [""; 0]);
    }
}

#[test]
fn a_background_release_does_not_need_its_runtime_to_run() {
    let (server, runtime) = (Server::start(), runtime());
    runtime
        .block_on(server.client().lock("k").ttl(ms(600_000)).release_in_background().run(async {}))
        .unwrap();
    until("the key goes", || server.keys().is_empty());
}

#[test]
fn a_blocked_thread_keeps_its_lock() {
    let server = Server::start();
    let rival = || runtime().block_on(server.client().lock("k").wait(ms(2700)).acquire());
    let body = async { std::thread::scope(|threads| threads.spawn(rival).join().unwrap()) };
    assert_eq!(
        kind(runtime().block_on(server.client().lock("k").ttl(ms(900)).run(body)).unwrap()),
        ErrorKind::Busy
    );
}

#[test]
fn no_runtime_is_an_error() {
    let server = Server::start();
    for client in [server.client(), Client::in_memory()] {
        assert_eq!(
            kind(client.lock("k").wait(Duration::ZERO).acquire().now_or_never().unwrap()),
            ErrorKind::Config
        );
        assert_eq!(kind(client.ping().now_or_never().unwrap()), ErrorKind::Config);
    }
}

#[test]
fn max_hold_releases_a_guard_whose_runtime_is_idle() {
    let (server, runtime) = (Server::start(), runtime());
    let _guard = runtime
        .block_on(server.client().lock("k").ttl(ms(600_000)).max_hold(ms(200)).acquire())
        .unwrap();
    until("the key goes", || server.keys().is_empty());
}
