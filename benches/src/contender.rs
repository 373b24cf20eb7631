//! The Rust locks, each through its public API, and the loop that drives them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use lockattr::{Client, distributed_lock};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;

use crate::postgres::Pool;

/// No distributed lock can beat it.
pub const LIMIT: &str = "the limit: a local mutex";
static MUTEX: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub const LAST_RELEASE: &str = "the last release";
pub const WITH_PROOF: &str = "lockattr, with `proof()`";

const TTL: Duration = Duration::from_secs(30);
/// About half of a round of all tasks, so that the key stays wanted.
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
pub const EAGER_RETRY: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Work {
    pub title: &'static str,
    pub clients: usize,
    pub tasks: usize,
    /// All tasks share one key, and the body reads and writes a counter. Otherwise it is empty.
    pub hot: bool,
    /// Tasks pause at random between calls, so that those of one client do not arrive together.
    pub is_shuffled: bool,
    pub setting: Setting,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Loopback,
    /// Every request, the body's too, takes 1 ms each way.
    Link,
    Quorum,
}

pub struct Sample {
    pub turns: u64,
    pub elapsed: Duration,
    pub worst_wait: Duration,
    /// The fewest and the most turns of one task.
    pub turns_each: (u64, u64),
}

pub enum Locker {
    Lockattr(Client),
    LockattrBatched(Client),
    LockattrBackground(Client),
    LockattrProved(Client),
    Released(released::Client),
    Mutex,
    Bare(MultiplexedConnection, redis::Script),
    Rslock(rslock::LockManager),
    AsyncRedisLock(async_redis_lock::Locker),
    Row(Pool),
    Advisory(Pool),
}

#[distributed_lock(key = "<key>", client = client, wait = "forever")]
async fn awaited(
    client: &Client,
    key: &str,
    body: impl Future<Output = Result<Instant>>,
) -> Result<Instant> {
    body.await
}

#[distributed_lock(key = "<key>", client = client, wait = "forever", release = "background")]
async fn background(
    client: &Client,
    key: &str,
    body: impl Future<Output = Result<Instant>>,
) -> Result<Instant> {
    body.await
}

#[distributed_lock(key = "<key>", client = client, wait = "forever", order = "batched")]
async fn batched(
    client: &Client,
    key: &str,
    body: impl Future<Output = Result<Instant>>,
) -> Result<Instant> {
    body.await
}

#[distributed_lock(key = "<key>", client = client, wait = "forever", guard = lock)]
async fn proved(
    client: &Client,
    key: &str,
    body: impl Future<Output = Result<Instant>>,
) -> Result<Instant> {
    lock.proof().await?;
    body.await
}

#[released::distributed_lock(key = "<key>", client = client, wait = "forever", crate = released)]
async fn as_released(
    client: &released::Client,
    key: &str,
    body: impl Future<Output = Result<Instant>>,
) -> Result<Instant> {
    body.await
}

pub async fn connect(url: &str) -> Result<MultiplexedConnection> {
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    Ok(redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await?)
}

impl Locker {
    pub const NAMES: [&str; 10] = [
        "lockattr",
        "lockattr, batched",
        "lockattr, background release",
        WITH_PROOF,
        LAST_RELEASE,
        "bare SET NX, 2 ms retry",
        "rslock",
        "rslock, 2 ms retry",
        "async-redis-lock",
        LIMIT,
    ];

    /// By its index in `NAMES`. Several URLs are a quorum.
    pub async fn open(index: usize, urls: &[String]) -> Result<Self> {
        let release = "if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end return 0";
        let (url, mut rslock) = (&urls[0], rslock::LockManager::new(urls.to_vec()));
        let builder =
            if urls.len() > 1 { Client::quorum_builder(urls) } else { Client::builder(url) };
        // The last release has no prefix, and shares the server.
        let client = builder.prefix("").build()?;
        Ok(match index {
            0 => Self::Lockattr(client),
            1 => Self::LockattrBatched(client),
            2 => Self::LockattrBackground(client),
            3 => Self::LockattrProved(client),
            4 if urls.len() > 1 => Self::Released(released::Client::quorum(urls)?),
            4 => Self::Released(released::Client::open(url)?),
            5 => Self::Bare(connect(url).await?, redis::Script::new(release)),
            6 => Self::Rslock(rslock),
            7 => {
                rslock.set_retry(u32::MAX, EAGER_RETRY);
                Self::Rslock(rslock)
            }
            8 => Self::AsyncRedisLock(async_redis_lock::Locker::from_redis_url(url).await?),
            _ => Self::Mutex,
        })
    }

    async fn locked(
        &self,
        key: &str,
        task: usize,
        body: impl Future<Output = Result<Instant>>,
    ) -> Result<Instant> {
        match self {
            Self::Lockattr(client) => awaited(client, key, body).await,
            Self::LockattrBatched(client) => batched(client, key, body).await,
            Self::LockattrProved(client) => proved(client, key, body).await,
            Self::Released(client) => as_released(client, key, body).await,
            Self::Mutex => {
                let _guard = MUTEX.lock().await;
                body.await
            }
            Self::LockattrBackground(client) => background(client, key, body).await,
            Self::Row(pool) => pool.leased_row(key, task.try_into()?, body).await,
            Self::Advisory(pool) => pool.advisory(key, body).await,
            Self::Bare(connection, release) => {
                let (mut connection, mut set) = (connection.clone(), redis::cmd("SET"));
                set.arg(key).arg(task).arg("NX").arg("PX").arg(TTL.as_millis());
                while !set.query_async::<bool>(&mut connection).await? {
                    tokio::time::sleep(EAGER_RETRY).await;
                }
                let entered = body.await;
                release.key(key).arg(task).invoke_async::<()>(&mut connection).await?;
                entered
            }
            Self::Rslock(manager) => {
                let lock = manager.acquire_no_guard(key.as_bytes(), TTL).await?;
                let entered = body.await;
                manager.unlock(&lock).await;
                entered
            }
            Self::AsyncRedisLock(locker) => {
                let options = async_redis_lock::Options::new().ttl(TTL).timeout(None);
                let lock = locker.acquire_with_options(&options, key).await?;
                let entered = body.await;
                lock.release().await?;
                entered
            }
        }
    }
}

/// Each task takes its lock again and again until `length` has passed.
pub async fn drive(
    lockers: &Arc<Vec<Locker>>,
    store: &MultiplexedConnection,
    work: Work,
    length: Duration,
) -> Result<Sample> {
    let start = Instant::now();
    let task = |task: usize| {
        let (lockers, mut store) = (lockers.clone(), store.clone());
        let key = if work.hot { "hot".into() } else { format!("own:{task}") };
        async move {
            let (mut turns, mut worst) = (0, Duration::ZERO);
            while let asked = Instant::now()
                && asked < start + length
            {
                let body = async {
                    let entered = Instant::now();
                    if work.hot {
                        let count: u64 = store.get("counter").await?;
                        store.set::<_, _, ()>("counter", count + 1).await?;
                    }
                    Ok(entered)
                };
                worst =
                    worst.max(lockers[task % work.clients].locked(&key, task, body).await? - asked);
                turns += 1;
                if work.is_shuffled {
                    tokio::time::sleep(LONGEST_PAUSE.mul_f64(fastrand::f64())).await;
                }
            }
            anyhow::Ok((turns, worst))
        }
    };
    let results = (0..work.tasks).map(task).collect::<JoinSet<_>>().join_all().await;
    let (turns, waits): (Vec<u64>, Vec<Duration>) = results.into_iter().collect::<Result<_>>()?;
    for locker in lockers.iter() {
        if let Locker::LockattrBackground(client) = locker {
            client.shutdown().await;
        }
    }
    Ok(Sample {
        turns: turns.iter().sum(),
        elapsed: start.elapsed(),
        worst_wait: waits.into_iter().max().unwrap_or_default(),
        turns_each: (
            turns.iter().copied().min().unwrap_or(0),
            turns.iter().copied().max().unwrap_or(0),
        ),
    })
}
