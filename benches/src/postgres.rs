//! On PostgreSQL: beside the two locks that people write by hand there, with `fsync` on.

use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;
use lockattr_tests::{Postgres, Server, ms};
use tokio::sync::Semaphore;
use tokio_postgres::{Client, NoTls, Statement};

use crate::contender::{EAGER_RETRY, LAST_RELEASE, Locker, WITH_PROOF, Work};
use crate::speed::{Contender, Plan, WORKS, measure, print_table};

/// For each client of a lock that is written by hand.
const CONNECTIONS: usize = 32;

const TABLE: &str =
    "CREATE TABLE leases (key text PRIMARY KEY, owner bigint NOT NULL, due timestamptz NOT NULL)";
const ROW: [&str; 2] = [
    "INSERT INTO leases VALUES ($1, $2, now() + '30s') ON CONFLICT (key)
     DO UPDATE SET owner = excluded.owner, due = excluded.due WHERE leases.due < now()",
    "DELETE FROM leases WHERE key = $1 AND owner = $2",
];
const ADVISORY: [&str; 2] =
    ["SELECT pg_advisory_lock(hashtext($1))", "SELECT pg_advisory_unlock(hashtext($1))"];

/// Connections, each with its prepared statements to take and to release.
pub struct Pool {
    idle: Mutex<Vec<(Client, [Statement; 2])>>,
    free: Semaphore,
}

pub async fn session(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

impl Pool {
    async fn open(url: &str, [take, release]: [&str; 2]) -> Result<Self> {
        let mut idle = Vec::new();
        for _ in 0..CONNECTIONS {
            let client = session(url).await?;
            let statements = [client.prepare(take).await?, client.prepare(release).await?];
            idle.push((client, statements));
        }
        Ok(Self { idle: idle.into(), free: Semaphore::new(CONNECTIONS) })
    }

    async fn lend<T>(
        &self,
        work: impl AsyncFnOnce(&Client, &[Statement; 2]) -> Result<T>,
    ) -> Result<T> {
        let _permit = self.free.acquire().await?;
        let (client, statements) =
            self.idle.lock().unwrap().pop().expect("a permit stands for a connection");
        let outcome = work(&client, &statements).await;
        self.idle.lock().unwrap().push((client, statements));
        outcome
    }

    pub async fn leased_row(
        &self,
        key: &str,
        owner: i64,
        body: impl Future<Output = Result<Instant>>,
    ) -> Result<Instant> {
        while self
            .lend(async |client, [take, _]| Ok(client.execute(take, &[&key, &owner]).await?))
            .await?
            == 0
        {
            tokio::time::sleep(EAGER_RETRY).await;
        }
        let entered = body.await;
        self.lend(async |client, [_, release]| {
            Ok(client.execute(release, &[&key, &owner]).await?)
        })
        .await?;
        entered
    }

    pub async fn advisory(
        &self,
        key: &str,
        body: impl Future<Output = Result<Instant>>,
    ) -> Result<Instant> {
        self.lend(async |client, [take, release]| {
            client.execute(take, &[&key]).await?;
            let entered = body.await;
            client.execute(release, &[&key]).await?;
            entered
        })
        .await
    }
}

/// `only` may name `lone`, `spread`, `hot` and `flush`.
pub async fn report(plan: Plan, only: &[String]) -> Result<()> {
    let (server, store) = (Postgres::with("max_connections = 400"), Server::start());
    server.query(TABLE);
    println!(
        "\nPostgreSQL {}, fsync {}",
        server.query("SHOW server_version"),
        server.query("SHOW fsync")
    );
    let (url, mut contenders) = (server.url(), Vec::new());
    // As in an upgrade, the last release installs its own functions first.
    released::Client::open(&url)?.ping().await?;
    server.client().ping().await?;
    let names = [
        "lockattr",
        "lockattr, batched",
        WITH_PROOF,
        LAST_RELEASE,
        "leased row, 2 ms retry",
        "`pg_advisory_lock`",
    ];
    for (index, name) in names.into_iter().enumerate() {
        let mut lockers = Vec::new();
        for _ in 0..4 {
            lockers.push(match index {
                0 => Locker::Lockattr(server.client()),
                1 => Locker::LockattrBatched(server.client()),
                2 => Locker::LockattrProved(server.client()),
                3 => Locker::Released(released::Client::open(&url)?),
                4 => Locker::Row(Pool::open(&url, ROW).await?),
                _ => Locker::Advisory(Pool::open(&url, ADVISORY).await?),
            });
        }
        contenders.push(Contender::new(name, lockers));
    }
    let cpu = || server.cpu_seconds();
    let slow = Work { title: "1 task, with a flush of 2 ms", ..WORKS[0] };
    for (name, work) in
        [("lone", WORKS[0]), ("spread", WORKS[1]), ("hot", WORKS[2]), ("flush", slow)]
    {
        if only.is_empty() || only.iter().any(|other| other == name) {
            server.set_flush((name == "flush").then(|| ms(2)));
            print_table(
                work,
                &measure(&mut contenders, (&store, &store.url()), &cpu, work, plan).await?,
            );
        }
    }
    Ok(())
}
