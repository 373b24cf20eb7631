//! Buyers race for stock with a read and then a write, without the lock and then with it.
//!
//! With `--burst`, far more buyers come than the lock can serve, and then the usual few.

mod store;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lockattr::{Client, distributed_lock};
use store::Store;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

const STOCK: u32 = 100;
const PROCESSES: u32 = 4;
const BUYERS_EACH: u32 = 50;

#[distributed_lock(key = "stock:<sku>", ttl = "10s", wait = "3s")]
async fn deduct(store: &mut Store, sku: &str) -> Result<bool> {
    deduct_unlocked(store, sku).await
}

async fn deduct_unlocked(store: &mut Store, sku: &str) -> Result<bool> {
    let left = store.get(sku).await?;
    if left > 0 {
        store.set(sku, left - 1).await?;
    }
    Ok(left > 0)
}

#[derive(Parser)]
struct Args {
    /// A server for both the lock and the stock, such as `redis://127.0.0.1:6379`. With the feature
    /// `postgres`, it may be a `postgres://` URL.
    #[arg(long, env = "LOCKATTR_URL", hide_env_values = true)]
    url: Option<String>,
    /// Show a burst of this many buyers a second, and the recovery from it.
    #[arg(long, num_args = 0..=1, default_missing_value = "3000", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    burst: Option<u32>,
    /// Be one of the buying processes, for this item.
    #[arg(long, hide = true)]
    buy: Option<String>,
    #[arg(long, hide = true)]
    locked: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { url, burst, buy, locked } = Args::parse();
    let client = Client::open(url.as_deref().unwrap_or("memory://"))?;
    client.ping().await?;
    lockattr::init(client)?;
    let mut store = Store::open(url.as_deref()).await?;
    if let Some(sku) = buy {
        println!("{}", buyers(&store, &sku, locked, BUYERS_EACH).await?);
        return Ok(());
    }

    match url {
        Some(_) if burst.is_some() => println!("Using {}.", store.name()),
        Some(_) => println!("Using {}, from {PROCESSES} processes.", store.name()),
        None => println!(
            "Using the in-memory backend. Pass --url redis://... for several processes on Redis."
        ),
    }
    let sku = format!("flash-sale-{}", std::process::id());
    if let Some(rate) = burst {
        return show_burst(&store, &sku, rate).await;
    }
    for locked in [false, true] {
        store.set(&sku, STOCK).await?;
        let sold = match &url {
            Some(url) => processes(url, &sku, locked).await?,
            None => buyers(&store, &sku, locked, PROCESSES * BUYERS_EACH).await?,
        };
        let how = if locked { "With the lock:   " } else { "Without the lock:" };
        println!("{how} sold {sold} of {STOCK}, oversold by {}", sold.saturating_sub(STOCK));
        ensure!(!locked || sold == STOCK, "the locked run should sell exactly the stock");
    }
    Ok(())
}

/// How many units these buyers got.
async fn buyers(store: &Store, sku: &str, locked: bool, count: u32) -> Result<u32> {
    let buyer = |_| {
        let (mut store, sku) = (store.clone(), sku.to_owned());
        async move {
            if locked {
                deduct(&mut store, &sku).await
            } else {
                deduct_unlocked(&mut store, &sku).await
            }
        }
    };
    let outcomes = (0..count).map(buyer).collect::<JoinSet<_>>().join_all().await;
    outcomes.into_iter().map(|bought| bought.map(u32::from)).sum()
}

/// One line for each second's buyers. They come whether or not the earlier ones have been served.
async fn show_burst(store: &Store, sku: &str, burst: u32) -> Result<()> {
    let (mut seconds, start) = (Vec::new(), Instant::now());
    store.clone().set(sku, u32::MAX).await?;
    println!(
        "Each sale takes 5 ms, and a buyer waits up to 3 s.\nSecond  Buyers  Served  Turned away"
    );
    for (second, rate) in (0..).zip([20, burst, burst, burst, burst, 20, 20, 20, 20]) {
        let mut buyers = JoinSet::new();
        for number in 0..rate {
            let (mut store, sku) = (store.clone(), sku.to_owned());
            let arrival =
                start + Duration::from_secs(second) + Duration::from_secs(1) * number / rate;
            buyers.spawn(async move {
                sleep_until(arrival).await;
                deduct_slowly(&mut store, &sku).await
            });
        }
        seconds.push(buyers);
    }
    let mut turned_away = 0;
    for (second, buyers) in seconds.into_iter().enumerate() {
        let outcomes = buyers.join_all().await;
        turned_away = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        println!(
            "{second:6} {:7} {:7} {turned_away:12}",
            outcomes.len(),
            outcomes.len() - turned_away
        );
    }
    ensure!(turned_away == 0, "buyers were still turned away after the burst");
    println!("After the burst, every buyer is served again.");
    Ok(())
}

#[distributed_lock(key = "stock:<sku>", ttl = "5s", wait = "3s")]
async fn deduct_slowly(store: &mut Store, sku: &str) -> Result<bool> {
    sleep(Duration::from_millis(5)).await;
    deduct_unlocked(store, sku).await
}

async fn processes(url: &str, sku: &str, locked: bool) -> Result<u32> {
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    command.args(["--url", url, "--buy", sku]).args(locked.then_some("--locked"));
    let outputs = (0..PROCESSES).map(|_| command.output()).collect::<JoinSet<_>>().join_all().await;
    let sold = |output: std::process::Output| {
        let count = String::from_utf8_lossy(&output.stdout).trim().parse::<u32>();
        count
            .with_context(|| format!("a buyer failed: {}", String::from_utf8_lossy(&output.stderr)))
    };
    outputs.into_iter().map(|output| sold(output?)).sum()
}
