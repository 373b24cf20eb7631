//! What is particular to PostgreSQL. The conformance suite covers the locks themselves.

mod advisory;
mod connections;
mod durability;
mod fences;
mod links;
mod operating;
mod poolers;
mod pruning;
mod queue;
mod restores;
mod rows;
mod schema;
mod upgrades;
mod urls;

use lockattr::Client;
use lockattr_tests::{PATIENCE, Postgres, Racy, eventually, has_waiters, ms, soon};

/// A fence that is far ahead of the clock, as after a step back.
const AHEAD: i64 = 1 << 60;

/// A client that a busy machine does not time out.
fn patient(url: &str) -> Client {
    Client::builder(url).io_timeout(PATIENCE).connect_timeout(PATIENCE).build().unwrap()
}

fn url_of(server: &Postgres, login: &str) -> String {
    server.url().replace("postgres@", &format!("{login}@"))
}

async fn session(url: &str) -> tokio_postgres::Client {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

async fn renews(server: &Postgres, key: &str) {
    let due = || server.query(&format!("SELECT due FROM lockattr.locks WHERE key = '{key}'"));
    let before = due();
    eventually!("it is renewed", due() != before);
}

/// Uses every request that a lock has, with a rival on the same keys.
async fn exercise(a: &Client, b: &Client) {
    a.ping().await.unwrap();
    let (count, guard) = (Racy::default(), a.lock("k").ttl(ms(3000)).acquire().await.unwrap());
    assert!(guard.fence().await.unwrap() > 0);
    let turns = [a, b]
        .repeat(10)
        .into_iter()
        .map(|client| client.lock("k").wait_forever().run(count.increment()));
    let holding = async {
        has_waiters(b, "k", 20).await;
        assert_eq!(b.list().await.unwrap().len(), 1);
        guard.extend(ms(4000)).await.unwrap();
        guard.release().await
    };
    soon(async { tokio::try_join!(futures_util::future::try_join_all(turns), holding) })
        .await
        .unwrap();
    assert_eq!(count.get(), 20);
    let _reader = a.lock("r").read().acquire().await.unwrap();
    assert!(b.force_release("r").await.unwrap());
}
