use futures_util::future::{join_all, try_join_all};
use lockattr::postgres::SCHEMA;
use lockattr::{Client, ErrorKind, Lease, LockError, distributed_lock};
use lockattr_tests::{Deployment, Postgres, Server, Topology, eventually, kind, soon};

use crate::{AHEAD, patient, session};

async fn check(session: &tokio_postgres::Client, key: &str, fence: i64) -> Result<(), String> {
    verify(session, &format!("v1:1[{key}={fence}]")).await
}

#[tokio::test]
async fn a_former_holder_is_refused_wherever_the_lock_lives() {
    let (server, redis) = (Postgres::start(), Server::start());
    server.query(SCHEMA);
    let database = session(&server.url()).await;
    // Redis first, so this is also a move from there.
    for client in [redis.client(), server.client()] {
        let former = client.lock("k").acquire().await.unwrap();
        let stale = former.fence().await.unwrap();
        check(&database, "k", stale).await.unwrap();
        client.force_release("k").await.unwrap();
        let fresh = client.lock("k").acquire().await.unwrap().fence().await.unwrap();
        check(&database, "k", fresh).await.unwrap();
        assert_eq!(check(&database, "k", stale).await.unwrap_err(), "LK001");
        check(&database, "k", fresh).await.unwrap();
        check(&database, "another", stale).await.unwrap();
    }
}

#[tokio::test]
async fn a_check_holds_its_key_until_the_commit() {
    let server = Postgres::start();
    server.query(SCHEMA);
    let (first, second) = (session(&server.url()).await, session(&server.url()).await);
    // The first of them makes the row, and the others find it.
    for (held, asked, end, expected) in [
        (2, 1, "COMMIT", Err("LK001".into())),
        (2, 3, "COMMIT", Ok(())),
        (9, 4, "ROLLBACK", Ok(())),
    ] {
        first.batch_execute("BEGIN").await.unwrap();
        check(&first, "k", held).await.unwrap();
        let ending = async {
            eventually!(
                "the second waits",
                server.query("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1"
            );
            first.batch_execute(end).await.unwrap();
        };
        assert_eq!(
            soon(async { tokio::join!(check(&second, "k", asked), ending) }).await.0,
            expected
        );
    }
}

/// The error is the SQLSTATE.
async fn verify(session: &tokio_postgres::Client, proof: &str) -> Result<(), String> {
    let outcome = session.execute("SELECT lockattr.verify($1)", &[&proof]).await;
    outcome.map(drop).map_err(|error| error.code().unwrap().code().into())
}

async fn database() -> (Postgres, tokio_postgres::Client) {
    let server = Postgres::start();
    server.query(SCHEMA);
    let session = session(&server.url()).await;
    (server, session)
}

async fn proof_of(client: &Client, keys: &[impl AsRef<str>]) -> String {
    let guard = client.lock_all(keys.iter().map(AsRef::as_ref)).acquire().await.unwrap();
    let proof = guard.proof().await.unwrap();
    guard.release().await.unwrap();
    proof
}

#[distributed_lock(key = "<keys[]>", client = client, guard = lock)]
async fn with<T>(
    client: &Client,
    keys: &[&str],
    body: impl AsyncFnOnce(&Lease) -> T,
) -> Result<T, LockError> {
    Ok(body(lock).await)
}

#[tokio::test]
async fn a_proof_covers_every_key_and_a_nested_call_never_outranks_its_caller() {
    let (_server, database) = database().await;
    for topology in [Topology::Memory, Topology::Single, Topology::Redisson, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let client = deployment.client(&format!("{topology:?}:"));
        let passes = async |lease: &Lease| {
            verify(&database, &lease.proof().await.unwrap()).await.unwrap();
        };
        let calls = with(&client, &["a"], async |outer| {
            with(&client, &["a", "b"], passes).await.unwrap();
            passes(outer).await;
            with(&client, &["a", "b"], passes).await.unwrap();
            passes(outer).await;
        });
        calls.await.unwrap();

        let former = client.lock_all(["a", "b"]).acquire().await.unwrap();
        let stale = former.proof().await.unwrap();
        verify(&database, &stale).await.unwrap();
        client.force_release("b").await.unwrap();
        verify(&database, &proof_of(&client, &["b"]).await).await.unwrap();
        assert_eq!(verify(&database, &stale).await.unwrap_err(), "LK001", "{topology:?}");
    }
}

#[tokio::test]
async fn a_quorum_has_no_proof() {
    let quorum = Deployment::start(Topology::Quorum);
    let guard = quorum.client("").lock("k").acquire().await.unwrap();
    assert_eq!(kind(guard.proof().await), ErrorKind::Config);
}

#[tokio::test]
async fn prefixes_are_apart() {
    let ((_server, database), redis) = (database().await, Server::start());
    let client = |prefix| Client::builder(redis.url()).prefix(prefix).build().unwrap();
    let (first, second) =
        (proof_of(&client("1:"), &["k"]).await, proof_of(&client("2:"), &["k"]).await);
    verify(&database, &second).await.unwrap();
    verify(&database, &first).await.unwrap();
}

fn random_keys(random: &mut fastrand::Rng) -> Vec<String> {
    let pieces = [
        "a", "7", ",", "=", "[", "]", "~", "~101", "\\", "'", "\"", " ", "\n", "\0", "é", "漢",
        "🔒", "v1:1[",
    ];
    let mut keys: Vec<String> = (0..random.usize(1..5))
        .map(|_| {
            let piece = |_| match random.choice(pieces).filter(|_| random.u8(..4) > 0) {
                Some(piece) => piece.to_owned(),
                None => random.char(..).to_string(),
            };
            (0..6).map(piece).collect()
        })
        .collect();
    keys.sort();
    keys.dedup();
    keys
}

#[tokio::test]
async fn any_key_reaches_its_own_row_in_any_encoding() {
    let (server, client) = (Postgres::start(), Client::in_memory());
    let mut random = fastrand::Rng::with_seed(1);
    for encoding in ["UTF8", "LATIN1", "SQL_ASCII", "EUC_JP"] {
        server.query(&format!(
            "CREATE DATABASE \"{encoding}\" ENCODING '{encoding}' TEMPLATE template0"
        ));
        let database = session(&format!("{}?dbname={encoding}", server.url())).await;
        database.batch_execute("SET standard_conforming_strings = off").await.unwrap();
        database.batch_execute(SCHEMA).await.unwrap();
        let lists = (0..40).map(|_| random_keys(&mut random)).chain([vec!["é".repeat(2048)]]);
        for keys in lists {
            let proof = proof_of(&client, &keys).await;
            assert!(proof.bytes().all(|byte| byte.is_ascii_graphic() && !b"'\"\\".contains(&byte)));
            verify(&database, &proof).await.unwrap();
            let bytes: Vec<_> = keys.iter().map(String::as_bytes).collect();
            let rows =
                "SELECT FROM lockattr.fences, unnest($1::bytea[]) AS name WHERE id = sha256(name)";
            assert_eq!(
                database.query(rows, &[&bytes]).await.unwrap().len(),
                keys.len(),
                "{keys:?}"
            );
            let taken = &keys[keys.len() / 2..][..1];
            verify(&database, &proof_of(&client, taken).await).await.unwrap();
            assert_eq!(verify(&database, &proof).await.unwrap_err(), "LK001", "{keys:?}");
        }
        check(&database, "~303~251", i64::MAX).await.unwrap();
        assert_eq!(verify(&database, &proof_of(&client, &["é"]).await).await.unwrap_err(), "LK001");
    }
}

#[tokio::test]
async fn a_damaged_proof_is_refused_and_not_as_a_stale_one() {
    let ((server, database), client) = (database().await, Client::in_memory());
    let mut random = fastrand::Rng::with_seed(2);
    let mut damaged = [
        "v1:0[]",
        "v1:1[]",
        "v1:1[=1]",
        "v1:1[a=]",
        "v1:1[a=-1]",
        "v1:1[a=1=2]",
        "v1:1[a~4=1]",
        "v1:1[~400=1]",
        "v1:2[a=2,a=1]",
        "v1:1[a=1,]",
        "v2:1[a=1]",
        "v1:1[é=1]",
        "12345",
    ]
    .map(String::from)
    .to_vec();
    for _ in 0..8 {
        let keys = random_keys(&mut random);
        // Its keys have a later holder, so any part of it that got through would be stale.
        let proof = proof_of(&client, &keys).await;
        verify(&database, &proof_of(&client, &keys).await).await.unwrap();
        for cut in 0..proof.len() {
            damaged.extend([proof[..cut].into(), proof[cut + 1..].into()]);
        }
        damaged.extend(proof.match_indices(',').map(|(at, _)| format!("{}]", &proof[..at])));
        damaged.extend([proof.repeat(2), format!("{proof}\n"), format!(" {proof}")]);
    }
    for proof in damaged {
        assert_eq!(verify(&database, &proof).await, Err("22023".into()), "{proof}");
    }
    assert!(server.try_query("SELECT lockattr.verify(NULL)").unwrap_err().contains("malformed"));
}

#[tokio::test]
async fn a_proof_may_have_ten_thousand_keys() {
    let ((server, database), client) = (database().await, Client::in_memory());
    let keys: Vec<_> = (0..10_000).map(|key| format!("account {key}")).collect();
    let proof = proof_of(&client, &keys).await;
    verify(&database, &proof).await.unwrap();
    let rows = "SELECT count(*) FROM lockattr.fences WHERE key LIKE 'account %'";
    assert_eq!(server.query(rows), "10000");
    verify(&database, &proof_of(&client, &keys[9_999..]).await).await.unwrap();
    assert_eq!(verify(&database, &proof).await.unwrap_err(), "LK001");
}

#[tokio::test]
async fn rows_are_locked_in_one_order_and_held_until_the_commit() {
    let (server, first) = database().await;
    let others = [session(&server.url()).await, session(&server.url()).await];
    first.batch_execute("BEGIN").await.unwrap();
    verify(&first, "v1:1[b=1]").await.unwrap();
    // Taken as written, each would hold the key that the other needs last.
    let proofs = ["v1:3[a=1,b=1,c=1]", "v1:3[c=1,b=1,a=1]"];
    let both = try_join_all(others.iter().zip(proofs).map(|(other, proof)| verify(other, proof)));
    let ending = async {
        eventually!(
            "both wait",
            server.query("SELECT count(*) FROM pg_locks WHERE NOT granted") == "2"
        );
        first.batch_execute("COMMIT").await.unwrap();
    };
    soon(async { tokio::join!(both, ending) }).await.0.unwrap();
}

/// The middle release calls both functions, and so fences and is fenced by either neighbour.
#[tokio::test]
async fn the_documented_move_with_a_prefix_leaves_no_gap() {
    let ((_server, database), redis) = (database().await, Server::start());
    let client = Client::builder(redis.url()).prefix("shop:").build().unwrap();
    let turn = async || {
        let calls = with(&client, &["k"], async |lease| {
            (lease.proof().await.unwrap(), lease.fence().await.unwrap())
        });
        calls.await.unwrap()
    };
    let both = async |(proof, fence): &(String, i64)| {
        verify(&database, proof).await?;
        check(&database, "k", *fence).await
    };
    let (old, middle) = (turn().await, turn().await);
    both(&middle).await.unwrap();
    assert_eq!(check(&database, "k", old.1).await.unwrap_err(), "LK001");
    assert_eq!(verify(&database, &old.0).await.unwrap_err(), "LK001");
    check(&database, "k", turn().await.1).await.unwrap();
    assert_eq!(both(&middle).await.unwrap_err(), "LK001");
    let middle = turn().await;
    verify(&database, &turn().await.0).await.unwrap();
    assert_eq!(both(&middle).await.unwrap_err(), "LK001");
}

#[tokio::test]
async fn fences_that_are_drawn_together_rise_though_the_clock_is_behind() {
    let server = Postgres::start();
    let client = patient(&server.url());
    let lease = |key: usize| client.lock(key.to_string()).wait_forever().acquire();
    let guards = try_join_all((0..40).map(lease)).await.unwrap();
    server.query(&format!("INSERT INTO lockattr.counter (fence) VALUES ({AHEAD})"));
    let mut highest = AHEAD;
    for guards in guards.chunks(20) {
        let mut fences = try_join_all(guards.iter().map(|guard| guard.fence())).await.unwrap();
        fences.sort_unstable();
        assert!(highest < fences[0] && fences.is_sorted_by(|a, b| a < b), "{highest}: {fences:?}");
        highest = fences[19];
    }
}

#[tokio::test]
async fn a_proof_needs_no_renewal_and_sees_any_key_that_is_gone() {
    let server = Postgres::start();
    let lock = server.client().lock_all(["a", "b"]).ttl(lockattr_tests::ms(600_000));
    let expiries = || server.query("SELECT sum(due) FROM lockattr.locks");
    for gone in ["a", "b"] {
        let (guard, before) = (lock.clone().acquire().await.unwrap(), expiries());
        guard.proof().await.unwrap();
        assert_eq!(expiries(), before);
        guard.release().await.unwrap();
        let guard = lock.clone().acquire().await.unwrap();
        server.query(&format!("DELETE FROM lockattr.locks WHERE key = '{gone}'"));
        assert_eq!(kind(guard.proof().await), ErrorKind::Lost);
    }
}

#[tokio::test]
async fn a_row_that_has_expired_but_is_still_there_gives_no_fence() {
    let server = Postgres::start();
    let lock = |key| patient(&server.url()).lock(key).ttl(lockattr_tests::ms(600_000));
    for lock in [lock("alone"), lock("shared").read()] {
        let guard = lock.wait_forever().acquire().await.unwrap();
        server.query("UPDATE lockattr.locks SET due = 1; UPDATE lockattr.holders SET expiry = 1");
        assert_eq!(kind(guard.fence().await), ErrorKind::Lost, "{}", guard.key());
    }
}

#[tokio::test]
async fn fences_that_are_drawn_together_are_each_confirmed_by_their_own_keys() {
    let server = Postgres::start();
    let client = patient(&server.url());
    let lock = |n| client.lock_all([format!("a{n}"), format!("b{n}")]).wait_forever();
    let guards = (0..20).map(|n| lock(n).ttl(lockattr_tests::ms(600_000)).acquire());
    let guards = try_join_all(guards).await.unwrap();
    server.query("DELETE FROM lockattr.locks WHERE key IN ('a5', 'b12', 'b19')");
    let fences = join_all(guards.iter().map(|guard| guard.fence())).await;
    let refused = (0..).zip(fences).filter_map(|(n, fence)| Some((n, fence.err()?.kind())));
    assert_eq!(refused.collect::<Vec<_>>(), [5, 12, 19].map(|n| (n, ErrorKind::Lost)));
}
