//! Many callers miss a cache at once. One fills it, and the rest wait and then read it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use lockattr::distributed_lock;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

/// Stands in for a shared cache, and the slow source behind it.
#[derive(Default)]
struct Prices {
    cache: Mutex<HashMap<String, u32>>,
    queries: AtomicU32,
}

impl Prices {
    /// A hit takes no lock.
    async fn get(&self, sku: &str) -> Result<u32> {
        match self.cached(sku).await {
            Some(price) => Ok(price),
            None => self.fill(sku).await,
        }
    }

    /// Looks again under the lock, since the caller before may have filled it.
    #[distributed_lock(key = "fill:price:<sku>", wait = "10s", order = "batched")]
    async fn fill(&self, sku: &str) -> Result<u32> {
        if let Some(price) = self.cached(sku).await {
            return Ok(price);
        }
        self.queries.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(200)).await;
        self.cache.lock().await.insert(sku.into(), 350);
        Ok(350)
    }

    async fn cached(&self, sku: &str) -> Option<u32> {
        self.cache.lock().await.get(sku).copied()
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    lockattr_examples::connect().await?;
    let prices = Arc::new(Prices::default());
    let caller = |prices: Arc<Prices>| async move { prices.get("tea").await };
    let answers = (0..50).map(|_| caller(prices.clone())).collect::<JoinSet<_>>().join_all().await;
    let answers = answers.into_iter().collect::<Result<Vec<_>>>()?;
    let queries = prices.queries.load(Ordering::Relaxed);
    println!("{} callers, {queries} query", answers.len());
    ensure!(queries == 1, "one caller should fill the cache");
    Ok(())
}
