//! The watchdog keeps a lock past its `ttl`, and a job whose lock is taken away is stopped.

use std::time::Duration;

use anyhow::ensure;
use lockattr::{ErrorKind, LockError, distributed_lock};
use tokio::time::sleep;

#[distributed_lock(key = "report", ttl = "1s")]
async fn report(pages: u32) -> Result<u32, LockError> {
    for page in 1..=pages {
        sleep(Duration::from_millis(500)).await;
        println!("  page {page} of {pages}");
    }
    Ok(pages)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = lockattr_examples::connect().await?;

    println!("A 2.5 s job under a 1 s ttl:");
    println!("finished {} pages", report(5).await?);

    println!("A job whose lock is taken away:");
    let operator = async {
        sleep(Duration::from_millis(1200)).await;
        client.force_release("report").await
    };
    let (outcome, forced) = tokio::join!(report(20), operator);
    ensure!(forced?, "the job should have held the lock");
    let Err(error) = outcome else { anyhow::bail!("the job should have been stopped") };
    println!("stopped: {error}");
    ensure!(error.kind() == ErrorKind::Lost);
    Ok(())
}
