//! A lock user in a process of its own, for tests to kill, stop and continue.
//!
//! It finds Redis through `LOCKATTR_URL`, and reports each step as a line of output.

use std::time::{Duration, SystemTime};

use clap::Parser;
use futures_util::future::join_all;
use lockattr::{Client, LockError, distributed_lock};
use lockattr_tests::ms;
use redis::AsyncCommands;

#[derive(Parser)]
enum Job {
    /// Holds the key for ever, or until the lease is lost.
    Hold {
        ttl_ms: u64,
        #[arg(long)]
        read: bool,
        #[arg(long)]
        permits: Option<u32>,
        #[arg(long, default_value_t = 0)]
        min_hold_ms: u64,
        #[arg(long, default_value_t = 1)]
        tasks: usize,
    },
    /// Adds to the key `count` by a read and then a write.
    Count { times: u32 },
    /// Makes a client in memory the default one.
    InMemory,
    /// Makes one call and returns from `main`.
    Once,
    /// Returns from `main` with a guard alive.
    LeaveGuard,
    /// Returns from `main` while a task is inside its body.
    LeaveBody,
    /// Returns from `main` after a background release.
    LeaveRelease,
}

#[distributed_lock(key = "job", wait = "forever")]
async fn locked(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    work.await
}

#[distributed_lock(key = "job", release = "background")]
async fn hasty() -> Result<(), LockError> {
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("LOCKATTR_URL").unwrap_or_default();
    match Job::parse() {
        Job::Hold { ttl_ms, read, permits, min_hold_ms, tasks } => {
            let mut lock = Client::open(&url)?
                .lock("job")
                .ttl(ms(ttl_ms))
                .min_hold(ms(min_hold_ms))
                .wait_forever();
            lock = if read {
                lock.read()
            } else {
                permits.into_iter().fold(lock, lockattr::Lock::permits)
            };
            let body = async || {
                println!("held");
                let mut last = SystemTime::now();
                loop {
                    tokio::time::sleep(ms(5)).await;
                    if std::mem::replace(&mut last, SystemTime::now()).elapsed().unwrap_or_default()
                        > ms(ttl_ms) + Duration::from_millis(5)
                    {
                        println!("polled after its lease");
                    }
                }
            };
            for outcome in join_all((0..tasks).map(|_| lock.clone().run(body()))).await {
                println!("{:?}", outcome.map_err(|error| error.kind()).err());
            }
        }
        Job::Count { times } => {
            let mut store = redis::Client::open(url)?.get_multiplexed_async_connection().await?;
            for _ in 0..times {
                locked(async {
                    let count: Option<u32> = store.get("count").await?;
                    Ok(store.set("count", count.unwrap_or(0) + 1).await?)
                })
                .await?;
            }
        }
        Job::InMemory => {
            println!("{:?}", lockattr::init(Client::in_memory()).err().map(|error| error.kind()))
        }
        Job::Once => locked(async { Ok(()) }).await?,
        Job::LeaveGuard => {
            let _guard = Client::open(&url)?.lock("job").acquire().await?;
        }
        Job::LeaveBody => {
            let (entered, inside) = tokio::sync::oneshot::channel();
            tokio::spawn(locked(async {
                let _ = entered.send(());
                std::future::pending().await
            }));
            inside.await?;
        }
        Job::LeaveRelease => hasty().await?,
    }
    Ok(())
}
