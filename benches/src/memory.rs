//! Resident memory under many leases, and after many keys. Linux only.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, Result};
use lockattr::{Client, Guard, LockError, distributed_lock};
use lockattr_tests::Server;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

const TTL: Duration = Duration::from_secs(6);
/// The default, for a million leases.
const LONG_TTL: Duration = Duration::from_secs(30);

static ENTERED: AtomicUsize = AtomicUsize::new(0);
static FINISH: Semaphore = Semaphore::const_new(0);

pub fn report() -> Result<()> {
    println!("\n### Memory\n\n| Work | Lost | Client memory | Keys left |\n|---|--:|--:|--:|");
    for (what, count) in [
        ("guards", 10_000),
        ("guards", 100_000),
        ("guards", 1_000_000),
        ("tasks", 10_000),
        ("tasks", 100_000),
        ("peer", 10_000),
        ("peer", 100_000),
        ("keys", 1_000_000),
    ] {
        let server = Server::start();
        let output = Command::new(std::env::current_exe()?)
            .args(["--probe", what, &count.to_string(), &server.url()])
            .output()?;
        anyhow::ensure!(
            output.status.success(),
            "{what}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        println!("{} {} |", String::from_utf8(output.stdout)?.trim(), server.keys().len());
    }
    Ok(())
}

pub fn resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? * 1024)
}

#[distributed_lock(key = "lease:<number>", client = client, ttl = TTL)]
async fn hold(client: Client, number: usize) -> Result<(), LockError> {
    ENTERED.fetch_add(1, SeqCst);
    let _closed = FINISH.acquire().await;
    Ok(())
}

#[distributed_lock(key = "once:<number>", client = client)]
async fn once(client: &Client, number: usize) -> Result<(), LockError> {
    Ok(())
}

/// Runs `each` for `0..count`, 100 at a time.
async fn for_all<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    count: usize,
    each: impl Fn(usize) -> F,
) -> Result<Vec<T>> {
    let mut all = Vec::with_capacity(count);
    for first in (0..count).step_by(100) {
        for outcome in (first..first + 100).map(&each).collect::<JoinSet<_>>().join_all().await {
            all.push(outcome?);
        }
    }
    Ok(all)
}

pub async fn probe(what: &str, count: usize, url: &str) -> Result<()> {
    let client = Client::open(url)?;
    let use_keys = |count| {
        for_all(count, |number| {
            let client = client.clone();
            async move { Ok(once(&client, number).await?) }
        })
    };
    use_keys(10_000).await?;
    let ttl = if count > 100_000 { LONG_TTL } else { TTL };
    let before = resident_bytes()?;
    let held = async || {
        tokio::time::sleep((TTL * 3).max(ttl * 4 / 3)).await;
        anyhow::Ok(format!("{} bytes each", (resident_bytes()? - before) / count))
    };
    let (title, memory, lost) = match what {
        "keys" => {
            use_keys(count).await?;
            (
                "distinct keys, each used once",
                format!("{} KiB before, {} KiB after", before / 1024, resident_bytes()? / 1024),
                0,
            )
        }
        "guards" => {
            let guards = for_all(count, |number| {
                let lock = client.lock(format!("lease:{number}")).ttl(ttl);
                async move { Ok(lock.acquire().await?) }
            });
            let (mut guards, memory, mut lost) = (guards.await?, held().await?, 0);
            while !guards.is_empty() {
                let some = guards.drain(guards.len().saturating_sub(100)..).map(Guard::release);
                let outcomes = some.collect::<JoinSet<_>>().join_all().await;
                lost += outcomes.iter().filter(|outcome| outcome.is_err()).count();
            }
            ("guards", memory, lost)
        }
        "tasks" => {
            let mut tasks = Vec::with_capacity(count);
            for number in 0..count {
                tasks.push(tokio::spawn(hold(client.clone(), number)));
                while number > ENTERED.load(SeqCst) + 100 {
                    tokio::task::yield_now().await;
                }
            }
            let (memory, mut lost) = (held().await?, 0);
            FINISH.close();
            for task in tasks {
                lost += usize::from(task.await?.is_err());
            }
            client.shutdown().await;
            ("tasks inside the attribute, with each task's own memory", memory, lost)
        }
        _ => {
            let locker = Arc::new(async_redis_lock::Locker::from_redis_url(url).await?);
            let locks = for_all(count, |number| {
                let (locker, options) =
                    (locker.clone(), async_redis_lock::Options::new().ttl(TTL).extend(TTL / 3));
                async move {
                    Ok(locker.acquire_with_options(&options, format!("lease:{number}")).await?)
                }
            });
            let (locks, memory, mut lost) = (locks.await?, held().await?, 0);
            for lock in locks {
                lost += usize::from(lock.is_lost() | lock.release().await.is_err());
            }
            ("async-redis-lock guards", memory, lost)
        }
    };
    println!("| {count} {title} | {lost} | {memory} |");
    Ok(())
}
