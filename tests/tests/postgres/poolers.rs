//! Poolers and postmasters that do not behave as a plain session does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use lockattr::ErrorKind;
use lockattr_tests::{PATIENCE, PgBouncer, Postgres, eventually, has_waiters, ms, soon};

use crate::{exercise, patient, session};

/// Runs `serve` on a thread for each connection to the port that it gives.
fn stand_in(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for (stream, serve) in listener.incoming().flatten().zip(std::iter::repeat(serve)) {
            std::thread::spawn(move || serve(stream));
        }
    });
    port
}

/// The next message, with a tag of `tag_length` bytes.
fn message(stream: &mut TcpStream, tag_length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; tag_length + 4];
    stream.read_exact(&mut bytes).ok()?;
    let length = u32::from_be_bytes(bytes[tag_length..].try_into().unwrap());
    bytes.resize(tag_length + length as usize, 0);
    stream.read_exact(&mut bytes[tag_length + 4..]).ok()?;
    Some(bytes)
}

/// As Supavisor: once the backend is idle, the replies to all that was sent behind are dropped.
/// It pauses after each reply for as long as `lag` says.
fn drop_later_replies(mut client: TcpStream, port: u16, lag: fn(&[u8]) -> Duration) -> Option<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).ok()?;
    server.write_all(&message(&mut client, 0)?).ok()?;
    let unanswered = Arc::new(AtomicUsize::new(1));
    let (mut from, mut to, asked) =
        (client.try_clone().ok()?, server.try_clone().ok()?, unanswered.clone());
    std::thread::spawn(move || {
        while let Some(request) = message(&mut from, 1) {
            asked.fetch_add(usize::from(b"QS".contains(&request[0])), SeqCst);
            let _ = to.write_all(&request);
        }
        to.shutdown(Shutdown::Both)
    });
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let mut to_drop = 0;
    loop {
        let reply = message(&mut server, 1)?;
        let is_dropped = to_drop > 0;
        if reply[0] == b'Z' {
            let behind = unanswered.fetch_sub(1, SeqCst) - 1;
            to_drop = if is_dropped {
                to_drop - 1
            } else if reply[5] == b'I' {
                behind
            } else {
                0
            };
        }
        if !is_dropped {
            client.write_all(&reply).ok()?;
        }
        std::thread::sleep(lag(&reply));
    }
}

/// The URL of such a pooler in front of `pooler`.
fn dropping_url(pooler: &PgBouncer, lag: fn(&[u8]) -> Duration) -> String {
    let behind = pooler.port;
    let port = stand_in(move |client| _ = drop_later_replies(client, behind, lag));
    format!("{}?sslmode=disable", Postgres::url_at(port))
}

/// A server sends an error at once, and only then ends the statement.
fn lag_after_an_error(reply: &[u8]) -> Duration {
    ms(if reply[0] == b'E' { 100 } else { 0 })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pooler_that_drops_the_replies_behind_the_first_serves_locks_and_proofs() {
    let server = Postgres::start();
    for isolation in ["read committed", "serializable"] {
        server.set("default_transaction_isolation", isolation);
        let pooler = PgBouncer::to(&server);
        let url = dropping_url(&pooler, lag_after_an_error);
        let client = || patient(&url);
        exercise(&client(), &client()).await;
        let guard = client().lock("p").acquire().await.unwrap();
        assert!(soon(guard.proof()).await.unwrap().starts_with("v1:1[p="));
        guard.release().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn such_a_pooler_serves_a_fence_whose_first_draw_timed_out() {
    let server = Postgres::start();
    let pooler = PgBouncer::to(&server);
    let client = patient(&dropping_url(&pooler, lag_after_an_error));
    client.ping().await.unwrap();
    let first = client.lock("first").acquire().await.unwrap();
    let earlier = first.fence().await.unwrap();
    first.release().await.unwrap();
    let second = client.lock("second").acquire().await.unwrap();
    let operator = session(&server.url()).await;
    operator.batch_execute("BEGIN; SELECT FROM lockattr.counter FOR UPDATE").await.unwrap();
    let ending = async {
        for _ in 0..3 {
            soon(client.lock("free").run(async {})).await.unwrap();
        }
        operator.batch_execute("COMMIT").await.unwrap();
    };
    let (fence, ()) = tokio::join!(biased; second.fence(), ending);
    assert!(fence.unwrap() > earlier);
    second.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn such_a_pooler_serves_a_client_whose_trial_of_wake_ups_ran_out_of_time() {
    let server = Postgres::start();
    let pooler = PgBouncer::to(&server);
    let outlast_the_trial = |reply: &[u8]| {
        let is_trial = String::from_utf8_lossy(reply).contains("pg_backend_pid");
        if is_trial { PATIENCE / 4 + ms(100) } else { Duration::ZERO }
    };
    soon(patient(&dropping_url(&pooler, outlast_the_trial)).ping()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn such_a_pooler_serves_a_client_whose_trial_of_wake_ups_fails() {
    let server = Postgres::start();
    server.query("ALTER FUNCTION pg_backend_pid() RENAME TO withheld");
    let pooler = PgBouncer::to(&server);
    soon(patient(&dropping_url(&pooler, lag_after_an_error)).ping()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_pooler_in_session_mode_is_trusted_with_wake_ups() {
    let server = Postgres::start();
    for (mode, listens) in [("session", "t"), ("transaction", "f")] {
        let pooler = PgBouncer::with(&server, &format!("pool_mode={mode}"));
        let guard = server.client().lock("k").wait_forever().acquire().await.unwrap();
        let waiter = tokio::spawn(patient(&pooler.url()).lock("k").wait_forever().run(async {}));
        has_waiters(&server.client(), "k", 1).await;
        let listening = "SELECT listens FROM lockattr.clients JOIN lockattr.waiters USING (client)";
        eventually!("the server knows whether it listens", server.query(listening) == listens);
        guard.release().await.unwrap();
        soon(waiter).await.unwrap().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_cannot_fork_is_unavailable_and_is_tried_again() {
    let dials = Arc::new(AtomicUsize::new(0));
    let counted = dials.clone();
    let port = stand_in(move |mut client| {
        counted.fetch_add(1, SeqCst);
        let _ = client.write_all(b"Ecould not fork new process for connection\n\0");
        let _ = client.read_to_end(&mut Vec::new());
    });
    for mode in ["require", "prefer"] {
        let (client, before) =
            (patient(&format!("{}?sslmode={mode}", Postgres::url_at(port))), dials.load(SeqCst));
        let error = client.lock("k").wait(ms(1500)).acquire().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error:?}");
        assert!(
            dials.load(SeqCst) > before + 1 && error.to_string().contains("session"),
            "{error:?}"
        );
    }
}
