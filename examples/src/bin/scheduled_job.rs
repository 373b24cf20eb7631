//! Every node has the same schedule, and `min_hold` makes one of them run each tick.

use std::time::Duration;

use anyhow::{Result, ensure};
use lockattr::{ErrorKind, distributed_lock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const TICKS: u32 = 4;
const PERIOD: Duration = Duration::from_secs(1);

/// `min_hold` is longer than the nodes' clocks differ. Without it, a late node would find the lock
/// free and run the same tick again. With the tick in the key, it cannot keep out the next tick.
#[distributed_lock(
    key = "job:cleanup:<tick>",
    min_hold = "3s",
    max_hold = "1m",
    on_error = |error| if error.kind() == ErrorKind::Busy { Ok(false) } else { Err(error.into()) },
)]
async fn cleanup(node: u32, tick: u32) -> Result<bool> {
    println!("tick {tick}: node {node} runs the job");
    Ok(true)
}

/// Gives the ticks that this node ran.
async fn node(node: u32, start: Instant) -> Result<Vec<u32>> {
    let mut ran = Vec::new();
    for tick in 0..TICKS {
        let clock_error = Duration::from_millis(30) * ((node + tick) % 3);
        sleep_until(start + PERIOD * tick + clock_error).await;
        ran.extend(cleanup(node, tick).await?.then_some(tick));
    }
    Ok(ran)
}

#[tokio::main]
async fn main() -> Result<()> {
    lockattr_examples::connect().await?;
    let start = Instant::now();
    let nodes = (0..3).map(|number| node(number, start)).collect::<JoinSet<_>>().join_all().await;
    let mut ran = nodes.into_iter().collect::<Result<Vec<_>>>()?.concat();
    ran.sort_unstable();
    ensure!(ran.iter().copied().eq(0..TICKS), "each tick should run once, but these ran: {ran:?}");
    println!("3 nodes, {TICKS} ticks, {} runs", ran.len());
    Ok(())
}
