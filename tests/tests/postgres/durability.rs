use lockattr::{Client, ErrorKind};
use lockattr_tests::{
    PgBouncer, Postgres, Proxy, Trap, eventually, in_full, is_free, kind, ms, soon,
};

use crate::{AHEAD, patient};

/// Its WAL writer sleeps, so a commit that does not wait stays in memory.
#[tokio::test]
async fn a_grant_survives_a_crash_whatever_the_setting() {
    let mut server =
        Postgres::with("fsync = off\nsynchronous_commit = off\nwal_writer_delay = 10s");
    // Each is the last commit before its crash, since a later one would save it.
    for case in ["alone", "shared", "handed on", "fenced"] {
        let lock = server.client().lock(case).wait_forever();
        let guard = match case {
            "shared" => lock.read().acquire().await,
            "handed on" => {
                let (holder, first) =
                    (server.client(), server.client().lock(case).acquire().await.unwrap());
                let next = tokio::spawn(lock.acquire());
                lockattr_tests::has_waiters(&holder, case, 1).await;
                first.release().await.unwrap();
                soon(next).await.unwrap()
            }
            _ => lock.acquire().await,
        }
        .unwrap();
        let fence =
            if case == "fenced" { guard.fence().await.unwrap().to_string() } else { String::new() };
        server.restart();
        assert!(!is_free(&server.client(), case).await, "{case}");
        assert_eq!(server.query("SELECT fence FROM lockattr.counter"), fence);
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_standby_is_not_busy_and_takes_over_with_the_locks() {
    let mut primary = Postgres::start();
    let standby = primary.synchronous_standby();
    let both = format!(
        "postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres",
        standby.port, primary.port
    );
    let guard = Client::open(&both).unwrap().lock("k").acquire().await.unwrap();
    for key in ["k", "free"] {
        let error = standby.client().lock(key).wait(ms(200)).acquire().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("read-only"),
            "{error}"
        );
    }
    primary.crash();
    standby.promote();
    assert!(!is_free(&standby.client(), "k").await);
    guard.release().await.unwrap();
    assert!(is_free(&standby.client(), "k").await);
}

#[tokio::test]
async fn a_server_that_turns_read_only_is_not_busy() {
    let server = Postgres::start();
    let client = server.client();
    let _guard = client.lock("k").acquire().await.unwrap();
    server.set("default_transaction_read_only", "on");
    for key in ["k", "free"] {
        assert_eq!(kind(client.lock(key).wait(ms(200)).acquire().await), ErrorKind::Unavailable);
    }
}

/// A commit whose wait is cancelled reports success, though the standby does not have it.
#[tokio::test(flavor = "multi_thread")]
async fn no_body_starts_on_a_commit_that_the_standby_lacks() {
    let primary = Postgres::start();
    primary.query("ALTER ROLE postgres SET client_min_messages = error");
    let mut standby = primary.synchronous_standby();
    let client = primary.client();
    client.ping().await.unwrap();
    standby.crash();
    for lock in [client.lock("alone"), client.lock("shared").read()] {
        let (call, mut cancelled) = (tokio::spawn(lock.wait(ms(2000)).run(async {})), 0);
        eventually!("the call has ended", {
            let cancel =
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
            cancelled += primary.query(cancel).lines().count();
            call.is_finished()
        });
        assert!(kind(call.await.unwrap()) == ErrorKind::Unavailable && cancelled > 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_that_hang_do_not_use_up_the_server_s_connections() {
    let primary = Postgres::start();
    let mut standby = primary.synchronous_standby();
    let client = Client::builder(primary.url()).io_timeout(ms(200)).build().unwrap();
    client.lock("warm").wait_forever().run(async {}).await.unwrap();
    standby.crash();
    let outcomes = lockattr_tests::offer(100.0, ms(4000), |at| {
        client.lock(format!("{at:?}")).wait(ms(300)).run(async {})
    })
    .await;
    assert!(outcomes.into_iter().all(|outcome| kind(outcome) == ErrorKind::Unavailable));
    assert!(primary.connections() <= 8, "{}", primary.connections());
    standby.restart();
    soon(client.lock("k").wait_forever().run(async {})).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn another_programs_wait_for_a_standby_is_no_stall() {
    let primary = Postgres::start();
    let standby = primary.synchronous_standby();
    primary.client().ping().await.unwrap();
    standby.query("SELECT pg_wal_replay_pause()");
    // The second is like a request of ours, in another database.
    for (database, last) in
        [("postgres", "COMMIT"), ("template1", "COMMIT /* lockattr.run_batch */")]
    {
        let other = crate::session(&format!("{}?dbname={database}", primary.url())).await;
        let begin = "SET synchronous_commit = remote_apply; BEGIN; CREATE TABLE t ()";
        other.batch_execute(begin).await.unwrap();
        tokio::spawn(async move { other.batch_execute(last).await });
    }
    let waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query_start < now() - interval '2s'";
    eventually!("they have waited for longer than an I/O timeout", primary.query(waits) == "2");
    primary.client().lock("k").run(async {}).await.unwrap();
}

/// One row counts the fences of all keys. If it stayed locked through a slow commit, they would queue for it.
#[tokio::test(flavor = "multi_thread")]
async fn a_fence_waits_for_its_commit_and_keeps_no_other_waiting() {
    let primary = Postgres::start();
    let mut standby = primary.synchronous_standby();
    let client = Client::builder(primary.url()).io_timeout(ms(60_000)).build().unwrap();
    client.lock("first").acquire().await.unwrap().fence().await.unwrap();
    let guard = client.lock("k").acquire().await.unwrap();
    standby.crash();
    let fence = tokio::spawn(async move { guard.fence().await });
    let waits = "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    eventually!("its commit waits", primary.query(waits) == "t");
    let drawn =
        primary.query("BEGIN; SELECT fence FROM lockattr.counter FOR UPDATE NOWAIT; ROLLBACK");
    assert!(!fence.is_finished());
    standby.restart();
    assert_eq!(soon(fence).await.unwrap().unwrap().to_string(), drawn);
}

/// Under a stricter isolation, a request behind a pooler is a transaction of three statements.
#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_freezes_before_its_commit_keeps_no_row_locked() {
    let server = Postgres::start();
    server.query("ALTER ROLE postgres SET default_transaction_isolation = serializable");
    let pooler = PgBouncer::to(&server);
    let (proxy, url) = Proxy::before(&pooler.url());
    let frozen = Client::builder(url).io_timeout(ms(600_000)).build().unwrap();
    frozen.ping().await.unwrap();
    proxy.set_trap("COMMIT\0", Trap::Stall);
    tokio::spawn(frozen.lock("k").wait_forever().acquire());
    let open = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'";
    eventually!("its transaction is open", server.query(open) == "1");
    soon(server.client().lock("k").wait_forever().run(async {})).await.unwrap();
}

/// Behind a pooler no session sets `synchronous_commit`, so each way through `lockattr.run_batch` must.
#[tokio::test]
async fn every_batch_that_grants_waits_for_the_disk_and_the_standby() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query("INSERT INTO lockattr.boards VALUES (sha256('board'), 'board', '', 0)");
    let (mut operator, mut caller) = (server.session(), server.session());
    operator.query("BEGIN; SELECT FROM lockattr.boards FOR UPDATE");
    for (setting, expected) in [("off", "on"), ("local", "on"), ("remote_apply", "remote_apply")] {
        // Patient, impatient, and tried one by one.
        for (keys, requests, patient, answers) in [
            ("{k}", "{seize t 9000}", 1, "{1}"),
            ("{k}", "{seize t 9000}", 0, "{1}"),
            ("{k,board}", "{seize t 9000,post 9000}", 0, "{1,locked}"),
        ] {
            let seen = caller.query(&format!(
                "BEGIN; SET LOCAL synchronous_commit = {setting};
                 SELECT lockattr.run_batch('c', NULL, '{keys}', '{requests}', {patient}); SHOW synchronous_commit; ROLLBACK"
            ));
            assert_eq!(seen, format!("{answers}\n{expected}"), "{setting}: {requests}");
        }
    }
}

#[tokio::test]
async fn only_an_exchange_that_grants_or_keeps_a_key_waits_for_the_disk() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    let mut caller = server.session();
    let mut waits = |steps: &str| {
        let seen = caller.query(&format!(
            "BEGIN; SELECT FROM lockattr.run_batch('c', true, '{{k}}', ARRAY[E'exchange\\n{steps}'], 1);
             UPDATE lockattr.clients SET deadline = deadline + 600000; SHOW synchronous_commit; COMMIT"
        ));
        seen.trim() == "on"
    };
    let join = crate::queue::join;
    assert!(waits(&join("l:c:1")));
    assert!(!waits(&join("l:c:2")) && !waits("ask l:c:3 600000 1 0") && !waits("confirm l:c:1,5"));
    assert!(waits("ask l:c:1,5 600000 1 0"), "asking again restarts the lease");
    assert!(waits(&format!("release l:c:1 0\n{}", join("l:c:2"))));
    assert!(waits("release l:c:2 600000"));
    assert!(!waits("release l:c:2 0"));
}

#[tokio::test]
async fn a_release_waits_for_the_disk_only_if_its_batch_keeps_a_key() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(
        "SELECT lockattr.run_batch('c', NULL, '{a,b}', '{seize t 600000,seize t 600000}', 2)",
    );
    let mut caller = server.session();
    for (first, second, expected) in [(0, 0, "off"), (9000, 0, "on"), (0, 9000, "on")] {
        let seen = caller.query(&format!(
            "BEGIN; SELECT lockattr.run_batch('c', NULL, '{{a,b}}', '{{release t {first},release t {second}}}', 2);
             SHOW synchronous_commit; ROLLBACK"
        ));
        assert_eq!(seen, format!("{{1,1}}\n{expected}"), "kept for {first} and {second} ms");
    }
}

/// Under a stricter isolation behind a pooler, the answers arrive before the commit's outcome.
#[tokio::test]
async fn a_commit_that_fails_grants_nothing() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(
        "ALTER ROLE postgres SET default_transaction_isolation = serializable;
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no commit today'; END $$;
         CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON lockattr.locks INITIALLY DEFERRED
           FOR EACH ROW EXECUTE FUNCTION refuse()",
    );
    let pooler = PgBouncer::to(&server);
    let error = patient(&pooler.url()).lock("k").wait(ms(0)).acquire().await.unwrap_err();
    assert!(in_full(&error).contains("no commit today"), "{error}");
}

#[tokio::test]
async fn a_fence_that_may_not_be_on_disk_is_drawn_again() {
    let server = Postgres::start();
    let guard = patient(&server.url()).lock("k").wait_forever().acquire().await.unwrap();
    // The first draw is undone, as by a crash behind a pooler. The batch behind the second writes nothing.
    server.query(&format!(
        "INSERT INTO lockattr.counter (fence) VALUES ({AHEAD}); CREATE SEQUENCE draws;
         CREATE FUNCTION undo() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           IF nextval('draws') = 1 THEN UPDATE lockattr.counter SET fence = old.fence; END IF; RETURN NULL; END $$;
         CREATE TRIGGER undo AFTER UPDATE ON lockattr.counter FOR EACH ROW WHEN (new.fence > old.fence) EXECUTE FUNCTION undo();
         CREATE FUNCTION block() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           IF (SELECT last_value FROM draws) = 2 THEN RAISE lock_not_available; END IF; RETURN new; END $$;
         CREATE TRIGGER block BEFORE INSERT ON lockattr.locks FOR EACH ROW WHEN (new.key <> 'k') EXECUTE FUNCTION block()"
    ));
    assert_eq!(guard.fence().await.unwrap(), AHEAD + 2);
}
