//! A double click submits one order: the second call fails at once, with the service's own error,
//! also just after the first has ended.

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
            ErrorKind::Busy if error.is_retryable() => Self::AlreadySubmitting,
            ErrorKind::Lost | ErrorKind::HeldTooLong => Self::Uncertain,
            _ => Self::TryLater,
        }
    }
}

/// After a failure there is no cooldown, so the user can try again.
#[distributed_lock(key = "order:<user>", cooldown = "2s")]
async fn submit(user: u64) -> Result<u64, OrderError> {
    save(user).await
}

/// The same with a guard, which `?` drops and so releases.
async fn submit_with_a_guard(client: &Client, user: u64) -> Result<u64, OrderError> {
    let guard = client.lock(format!("order:{user}")).wait(Duration::ZERO).acquire().await?;
    let order = save(user).await?;
    guard.release_after(Duration::from_secs(2)).await?;
    Ok(order)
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
        tokio::join!(submit(7), submit_with_a_guard(&client, 7), submit(8));
    println!(
        "user 7, attribute: {first:?}\nuser 7, guard:     {second:?}\nuser 8:            {other:?}"
    );
    let refused = |outcome: &Result<_, _>| matches!(outcome, Err(OrderError::AlreadySubmitting));
    ensure!(
        first.is_ok() && refused(&second) || refused(&first) && second.is_ok(),
        "one click should win"
    );
    ensure!(refused(&submit(7).await), "a late click should be refused too");
    ensure!(other.is_ok(), "another user should not be affected");
    Ok(())
}
