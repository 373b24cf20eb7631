//! One worker process: the README's function and its callers. It prints how each call ends.

use std::future::pending;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use lockattr::{ErrorKind, LockError, distributed_lock};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};

use super::ledger::Ledger;
use super::load::{Fate, Load, READ, WRITE_TIMEOUT};

#[distributed_lock(key = "stock:<sku>", ttl = "10s", wait = "3s")]
async fn deduct(sku: &str, sale: &Sale<'_>) -> Result<u32> {
    sale.read_and_write().await
}

#[distributed_lock(key = "stock:<sku>", ttl = "10s", wait = "3s", lock_delay = "0s")]
async fn deduct_without_delay(sku: &str, sale: &Sale<'_>) -> Result<u32> {
    sale.read_and_write().await
}

struct Sale<'a> {
    ledger: &'a Mutex<Ledger>,
    commit: Duration,
    started: SetOnce<()>,
}

impl Sale<'_> {
    async fn read_and_write(&self) -> Result<u32> {
        self.started.set(())?;
        let left = self.ledger.lock().unwrap().stock() - 1;
        sleep(READ).await;
        self.ledger.lock().unwrap().send(left, self.commit);
        timeout(WRITE_TIMEOUT, sleep(self.commit)).await?;
        Ok(left)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Completed,
    /// The caller hung up or timed out once the body had started.
    Cancelled,
    /// The body's own timeout passed.
    Stalled,
    Lost,
    /// The body never started.
    Unserved,
}

struct Shop {
    load: Load,
    ledger: Mutex<Ledger>,
    has_delay: bool,
}

/// Runs until the process is killed, or a call ends in a way that the load cannot explain.
pub async fn run(load: Load, ledger: &Path, has_delay: bool, seed: u64) -> Result<()> {
    let shop = Arc::new(Shop { load, ledger: Mutex::new(Ledger::open(ledger)), has_delay });
    let mut random = Rng::with_seed(seed);
    let mut callers = JoinSet::new();
    for _ in 0..shop.load.callers {
        callers.spawn(shop.clone().keep_calling(random.fork()));
    }
    callers.join_next().await.expect("there should be a caller")?
}

impl Shop {
    async fn keep_calling(self: Arc<Self>, mut random: Rng) -> Result<()> {
        sleep(self.load.ramp().mul_f64(random.f64())).await;
        loop {
            let ending = self.call(self.load.draw(&mut random)).await?;
            println!("{ending:?}");
        }
    }

    async fn call(&self, fate: Fate) -> Result<Ending> {
        let sale = Sale { ledger: &self.ledger, commit: fate.commit, started: SetOnce::new() };
        let call = async {
            if self.has_delay {
                deduct("tea", &sale).await
            } else {
                deduct_without_delay("tea", &sale).await
            }
        };
        let hang_up = async {
            let Some(span) = fate.hang_up else { return pending().await };
            sale.started.wait().await;
            sleep(span).await;
        };
        let result = tokio::select! {
            biased;
            result = timeout(fate.timeout, call) => result.ok(),
            () = hang_up => None,
        };
        match result {
            Some(Ok(_)) => Ok(Ending::Completed),
            Some(Err(error)) => explain(error),
            None if sale.started.initialized() => Ok(Ending::Cancelled),
            None => Ok(Ending::Unserved),
        }
    }
}

fn explain(error: anyhow::Error) -> Result<Ending> {
    match error.downcast_ref::<LockError>() {
        Some(error) if error.is_retryable() => Ok(Ending::Unserved),
        Some(error) if error.kind() == ErrorKind::Lost => Ok(Ending::Lost),
        None if error.is::<Elapsed>() => Ok(Ending::Stalled),
        _ => Err(error),
    }
}
