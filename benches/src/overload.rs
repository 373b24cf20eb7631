//! Calls served against calls offered, on one key, from arrivals that do not wait for answers.

use std::time::{Duration, Instant};

use anyhow::Result;
use lockattr::Client;
use lockattr_tests::{Server, ms, offer};
use tokio::time::sleep;

use crate::external::External;

const LOADS: [f64; 6] = [0.5, 1.0, 2.0, 5.0, 10.0, 20.0];
const TTL: Duration = ms(5000);
const WAIT: Duration = ms(1000);
pub const BODY: Duration = ms(5);

/// Only its second half counts, when the queue has filled.
const LENGTH: Duration = ms(5000);

/// Calls a second with 16 callers that wait for ever.
pub async fn capacity(client: &Client) -> f64 {
    let start = Instant::now();
    let caller = |_| {
        let lock = client.lock("sale").wait_forever();
        async move {
            for _ in 0..16 {
                lock.clone().run(async { sleep(BODY).await }).await.expect("the lock should work");
            }
        }
    };
    (0..16).map(caller).collect::<tokio::task::JoinSet<_>>().join_all().await;
    256.0 / start.elapsed().as_secs_f64()
}

/// `call` gives the time at which its body ended.
async fn serve<F>(rate: f64, call: impl Fn() -> F) -> usize
where
    F: Future<Output = Option<Instant>> + Send + 'static,
{
    let start = Instant::now();
    let ends = offer(rate, LENGTH, |_| call()).await;
    ends.into_iter().flatten().filter(|end| (LENGTH / 2..LENGTH).contains(&(*end - start))).count()
}

async fn body() -> Instant {
    sleep(BODY).await;
    Instant::now()
}

pub async fn against_peers() -> Result<()> {
    let server = Server::start();
    // From now on it counts what it would send a replica.
    drop(server.replica());
    let replicated = || server.info::<f64>("master_repl_offset").unwrap_or_default();
    let (client, mut rslock) = (server.client(), rslock::LockManager::new(vec![server.url()]));
    // It sleeps up to 200 ms between tries, so ten of them take about the same wait.
    rslock.set_retry(10, ms(200));
    let mut redisson =
        External::start("redisson", &["Bench.java", &server.url(), "plain"], &["java", "mvn"]);
    if let Some(peer) = &mut redisson {
        peer.offer(500.0, LENGTH)?;
    }
    let capacity = capacity(&client).await;
    println!("\n### Overload\n\nCapacity is {capacity:.0} calls a second.\n");
    println!(
        "| Offered | Lock | Served a second | Redis CPU | Replicated KB a second |\n|--:|---|--:|--:|--:|"
    );
    let names =
        ["lockattr", "rslock"].into_iter().chain(redisson.is_some().then_some("Redisson RLock"));
    for load in LOADS {
        for name in names.clone() {
            server.run(&["DEL", "sale"]);
            let (start, cpu, bytes, rate) =
                (Instant::now(), server.cpu_seconds(), replicated(), load * capacity);
            let served = match (name, &mut redisson) {
                ("lockattr", _) => {
                    let call = || {
                        let lock = client.lock("sale").ttl(TTL).wait(WAIT);
                        async { lock.run(body()).await.ok() }
                    };
                    serve(rate, call).await
                }
                ("Redisson RLock", Some(peer)) => {
                    tokio::task::block_in_place(|| peer.offer(rate, LENGTH))?
                }
                _ => {
                    let call = || {
                        let manager = rslock.clone();
                        async move {
                            let lock = manager.lock("sale", TTL).await.ok()?;
                            let end = body().await;
                            manager.unlock(&lock).await;
                            Some(end)
                        }
                    };
                    serve(rate, call).await
                }
            };
            let (seconds, served) =
                (start.elapsed().as_secs_f64(), served as f64 / (LENGTH / 2).as_secs_f64());
            let (cpu, kilobytes) = (
                (server.cpu_seconds() - cpu) / seconds * 100.0,
                (replicated() - bytes) / seconds / 1e3,
            );
            println!("| {load}x | {name} | {served:.0} | {cpu:.0}% | {kilobytes:.0} |");
        }
    }
    Ok(())
}
