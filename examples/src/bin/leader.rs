//! One node leads. When it loses the lock it steps down at once, and stands again.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockattr::{ErrorKind, LockError, distributed_lock};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;

/// The body lasts as long as the leadership: a loss drops it.
#[distributed_lock(key = "leader", ttl = "1s", wait = "forever")]
async fn lead(node: u32, elected: &UnboundedSender<u32>) -> Result<(), LockError> {
    println!("node {node} leads");
    while elected.send(node).is_ok() {
        sleep(Duration::from_secs(3600)).await; // the leader's work
    }
    Ok(())
}

async fn stand(node: u32, elected: UnboundedSender<u32>) -> Result<(), LockError> {
    loop {
        match lead(node, &elected).await {
            Err(error) if error.kind() == ErrorKind::Lost => println!("node {node} steps down"),
            outcome => return outcome,
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = lockattr_examples::connect().await?;
    let (elected, mut leaders) = unbounded_channel();
    let _nodes: tokio::task::JoinSet<_> =
        (1..=2).map(|node| stand(node, elected.clone())).collect();
    drop(elected);
    // Two nodes can serve three terms only if one has stood again.
    for _ in 0..2 {
        leaders.recv().await.context("no node stands")?;
        ensure!(client.force_release("leader").await?, "there should be a leader");
    }
    println!("node {} has the third term", leaders.recv().await.context("no node stands")?);
    Ok(())
}
