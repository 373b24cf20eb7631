use std::process::Command;
use std::time::Instant;

use lockattr::ErrorKind;
use lockattr_tests::{Process, Server, has_waiters, is_free, kind, ms, soon, until};

fn command(server: &Server, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_worker"));
    command.env("LOCKATTR_URL", server.unprefixed_url()).args(arguments.split(' '));
    command
}

fn worker(server: &Server, arguments: &str) -> Process {
    Process::spawn(&mut command(server, arguments))
}

fn holder(server: &Server, arguments: &str) -> Process {
    let process = worker(server, &format!("hold {arguments}"));
    assert_eq!(process.line(), "held");
    process
}

#[test]
fn processes_exclude_each_other() {
    let server = Server::start();
    for mut process in [(); 4].map(|()| worker(&server, "count 200")) {
        assert!(process.wait().success());
    }
    assert_eq!((server.get("count").unwrap(), server.keys()), ("800".into(), vec!["count".into()]));
}

#[test]
fn no_way_of_leaving_main_strands_the_key() {
    let server = Server::start();
    for job in ["once", "leave-guard", "leave-body", "leave-release"].repeat(5) {
        let sets = server.calls("set");
        assert!(worker(&server, job).wait().success());
        assert!(server.calls("set") > sets, "{job}");
        // A body that is dropped keeps its key for the lock delay.
        let longest = if job == "leave-body" { 1000 } else { -2 };
        assert!(server.query::<i64>(&["PTTL", "job"]) <= longest, "{job}");
        until("the key is gone", || server.keys().is_empty());
    }
}

#[tokio::test]
async fn a_dead_holder_of_any_kind_blocks_only_for_its_ttl() {
    for kind_of_lock in ["", " --read", " --permits 2"] {
        let server = Server::start();
        let client = server.client();
        let mut process = holder(&server, &format!("1000{kind_of_lock}"));
        assert!(!is_free(&client, "job").await);
        process.kill();
        soon(client.lock("job").wait_forever().run(async {})).await.unwrap();
    }
}

#[tokio::test]
async fn a_dead_holders_permit_comes_back_beside_a_live_one() {
    let server = Server::start();
    let permit = || server.client().lock("job").permits(2).wait_forever().acquire();
    let live = permit().await.unwrap();
    holder(&server, "1000 --permits 2").kill();
    let _next = soon(permit()).await.unwrap();
    live.release().await.unwrap();
}

#[tokio::test]
async fn min_hold_survives_a_crash() {
    let server = Server::start();
    holder(&server, "300 --min-hold-ms 60000").kill();
    assert_eq!(kind(server.client().lock("job").wait(ms(1000)).acquire().await), ErrorKind::Busy);
}

#[tokio::test]
async fn a_frozen_holder_is_never_polled_again() {
    let server = Server::start();
    let process = holder(&server, "500");
    process.freeze();
    let guard = soon(server.client().lock("job").wait_forever().acquire()).await.unwrap();
    process.thaw();
    assert_eq!(process.rest(), ["Some(Lost)"]);
    guard.release().await.unwrap();
}

/// Their leases are a minute each. The bound is the guarantee's, with room for a busy machine.
#[tokio::test]
async fn dead_waiters_leave_together() {
    let server = Server::start();
    let client = server.client();
    let guard = client.lock("job").acquire().await.unwrap();
    let doomed = [(); 4].map(|()| worker(&server, "hold 60000 --tasks 10"));
    has_waiters(&client, "job", 40).await;
    let next = tokio::spawn(client.lock("job").wait_forever().run(async { Instant::now() }));
    has_waiters(&client, "job", 41).await;
    drop(doomed);
    lockattr_tests::eventually!(
        "Redis has seen them go",
        server.query::<Vec<String>>(&["PUBSUB", "CHANNELS"]).len() == 1
    );
    let released = Instant::now();
    guard.release().await.unwrap();
    assert!(soon(next).await.unwrap().unwrap() - released < ms(3000));
    assert_eq!(server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_frozen_waiter_is_passed_and_then_queues_again() {
    let server = Server::start();
    let client = server.client();
    let guard = client.lock("job").acquire().await.unwrap();
    let frozen = worker(&server, "hold 1000");
    has_waiters(&client, "job", 1).await;
    frozen.freeze();
    guard.release().await.unwrap();
    let guard = soon(client.lock("job").wait_forever().acquire()).await.unwrap();
    frozen.thaw();
    // It reads its stale grant, and must not use it.
    has_waiters(&client, "job", 1).await;
    guard.release().await.unwrap();
    assert_eq!(frozen.line(), "held");
}

#[tokio::test]
async fn many_dead_holders_expire_while_waiters_come_and_go() {
    let server = Server::start();
    let client = server.client();
    let mut process = holder(&server, "1000 --permits 40 --tasks 40");
    (1..40).for_each(|_| assert_eq!(process.line(), "held"));
    process.kill();
    let come_and_go = async {
        has_waiters(&client, "job", 1).await;
        loop {
            drop(client.lock("job").wait(ms(30)).acquire().await);
        }
    };
    tokio::select! {
        entered = soon(client.lock("job").wait_forever().run(async {})) => entered.unwrap(),
        never = come_and_go => never,
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_suspended_holder_is_never_polled_again() {
    let server = Server::start();
    let library = server.directory().join("suspend.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/suspend.c");
    let compiled =
        Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).status();
    assert!(compiled.unwrap().success());
    let process = Process::spawn(command(&server, "hold 3000").env("LD_PRELOAD", library));
    assert_eq!(process.line(), "held");
    process.freeze();
    let _next = soon(server.client().lock("job").wait_forever().acquire()).await.unwrap();
    process.thaw();
    assert_eq!(process.line(), "Some(Lost)");
}
