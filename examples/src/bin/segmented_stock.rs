//! One hot item sells in parallel when its stock is split over segments, each with its own lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockattr::distributed_lock;
use tokio::task::JoinSet;

const STOCK: u32 = 1000;
const BUYERS: u32 = 20;

/// Units in each segment. It stands in for one database row each.
struct Stock(Vec<AtomicU32>);

impl Stock {
    /// Sells one unit, moving on from empty segments. False once all are empty.
    async fn buy(&self, open: &mut Vec<u32>) -> Result<bool> {
        while !open.is_empty() {
            match self.deduct(open).await? {
                Deduction::Sold => return Ok(true),
                Deduction::Empty(segment) => open.retain(|other| *other != segment),
            }
        }
        Ok(false)
    }

    #[distributed_lock(key = "stock:tea", segments = open.iter().copied(), guard = lock)]
    async fn deduct(&self, open: &[u32]) -> Result<Deduction> {
        let segment = lock.segment().unwrap_or_default();
        let units = &self.0[segment as usize];
        let Some(left) = units.load(SeqCst).checked_sub(1) else {
            return Ok(Deduction::Empty(segment));
        };
        // A 1 ms query. tokio's timer would round it up to 2 ms.
        tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_millis(1))).await?;
        units.store(left, SeqCst);
        Ok(Deduction::Sold)
    }
}

enum Deduction {
    Sold,
    Empty(u32),
}

/// Sells out, and gives the sales per second.
async fn sale(segments: u32) -> Result<f64> {
    let stock = Arc::new(Stock((0..segments).map(|_| AtomicU32::new(STOCK / segments)).collect()));
    let buyer = |_| {
        let stock = stock.clone();
        async move {
            let (mut open, mut bought) = ((0..segments).collect(), 0);
            while stock.buy(&mut open).await? {
                bought += 1;
            }
            Ok(bought)
        }
    };
    let start = Instant::now();
    let sold: u32 = (0..BUYERS)
        .map(buyer)
        .collect::<JoinSet<_>>()
        .join_all()
        .await
        .into_iter()
        .sum::<Result<_>>()?;
    let rate = f64::from(sold) / start.elapsed().as_secs_f64();
    println!("{segments} segment(s): sold {sold} of {STOCK}, {rate:.0} a second");
    ensure!(sold == STOCK, "every unit should sell exactly once");
    Ok(rate)
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = lockattr_examples::connect().await?;
    let (one, five) = (sale(1).await?, sale(5).await?);
    println!("5 segments are {:.1}x as fast", five / one);
    client.shutdown().await;
    Ok(())
}
