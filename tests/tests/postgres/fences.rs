use lockattr_tests::{Postgres, Server, eventually, soon};

use crate::session;

async fn check(session: &tokio_postgres::Client, key: &str, fence: i64) -> Result<(), String> {
    let outcome = session.execute("SELECT lockattr.check_fence($1, $2)", &[&key, &fence]).await;
    outcome.map(drop).map_err(|error| error.code().unwrap().code().into())
}

#[tokio::test]
async fn a_former_holder_is_refused_wherever_the_lock_lives() {
    let (server, redis) = (Postgres::start(), Server::start());
    server.query(lockattr::postgres::SCHEMA);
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
    server.query(lockattr::postgres::SCHEMA);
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
    assert!(server.try_query("SELECT lockattr.check_fence('k', NULL)").is_err());
    assert!(server.try_query("SELECT lockattr.check_fence(NULL, 9)").is_err());
}
