//! A double click submits one order: the second call fails at once, with the service's own error.

use std::time::Duration;

use anyhow::ensure;
use lockattr::{Client, ErrorKind, LockError, distributed_lock};
use tokio::time::sleep;

#[derive(Debug)]
enum OrderError {
    AlreadySubmitting,
    /// The lock was lost on the way, so the order may exist.
    Uncertain,
    TryLater,
}

impl From<LockError> for OrderError {
    fn from(error: LockError) -> Self {
        match error.kind() {
            ErrorKind::Busy => Self::AlreadySubmitting,
            ErrorKind::Lost | ErrorKind::HeldTooLong => Self::Uncertain,
            _ => Self::TryLater,
        }
    }
}

#[distributed_lock(key = "order:<user>", wait = "0s")]
async fn submit(user: u64) -> Result<u64, OrderError> {
    save(user).await
}

/// The same lock around a block. The outer error is the lock's, and the inner one the block's.
async fn submit_with_a_block(client: &Client, user: u64) -> Result<u64, OrderError> {
    client.lock(format!("order:{user}")).wait(Duration::ZERO).run(save(user)).await?
}

/// A real one begins its transaction and commits it here, inside the lock.
async fn save(user: u64) -> Result<u64, OrderError> {
    sleep(Duration::from_millis(500)).await;
    Ok(1000 + user)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = lockattr_examples::connect().await?;
    let (first, second, other) =
        tokio::join!(submit(7), submit_with_a_block(&client, 7), submit(8));
    println!(
        "user 7, attribute: {first:?}\nuser 7, block:     {second:?}\nuser 8:            {other:?}"
    );
    let refused = |outcome: &Result<_, _>| matches!(outcome, Err(OrderError::AlreadySubmitting));
    ensure!(
        first.is_ok() && refused(&second) || refused(&first) && second.is_ok(),
        "one click should win"
    );
    ensure!(other.is_ok(), "another user should not be affected");
    Ok(())
}
