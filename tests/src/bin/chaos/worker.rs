//! A process whose tasks take locks of every kind, and record when they trusted them.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use lockattr::{Client, ErrorKind, Lock};
use lockattr_tests::{Server, Topology, ms};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep, timeout};

use crate::history::{Lease, now};
use crate::scenario::Scenario;

pub const TTL_MS: u64 = 1000;
const TASKS: u64 = 12;
const MUTEXES: usize = 24;

/// A counter that takes a read or a write only with the highest fencing token so far.
const STORE: &str = "
    if tonumber(ARGV[1]) < tonumber(redis.call('hget', KEYS[1], 'fence') or 0) then redis.call('incr', 'refused') return false end
    redis.call('hset', KEYS[1], 'fence', ARGV[1])
    if ARGV[2] then redis.call('hset', KEYS[1], 'count', ARGV[2]) redis.call('hincrby', KEYS[1], 'writes', 1) end
    return redis.call('hget', KEYS[1], 'count') or 0";

pub fn all_keys() -> Vec<String> {
    let others =
        ["slow", "shared", "permits", "segment:0", "segment:1", "segment:2"].map(String::from);
    (0..MUTEXES).map(|number| format!("mutex{number}")).chain(others).collect()
}

/// Checks that the store lost no update, and gives how often it refused a stale holder.
pub fn audit(store: &Server) -> Result<u64> {
    for key in all_keys() {
        let (count, writes): (Option<u64>, Option<u64>) =
            store.query(&["HMGET", &key, "count", "writes"]);
        ensure!(
            count == writes,
            "the fenced store lost an update of {key}: {count:?} after {writes:?} writes"
        );
    }
    Ok(store.query::<Option<u64>>(&["GET", "refused"]).unwrap_or(0))
}

struct Worker {
    topology: Topology,
    client: Client,
    store: MultiplexedConnection,
    script: redis::Script,
    history: File,
    serial: AtomicU64,
}

static STOP: AtomicBool = AtomicBool::new(false);

pub async fn run(
    scenario: Scenario,
    seed: u64,
    broken: bool,
    history: &str,
    store: &str,
    urls: &[String],
) -> Result<()> {
    std::thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        STOP.store(true, SeqCst);
    });
    let config =
        redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let worker = Worker {
        topology: scenario.topology(),
        client: scenario.client(urls),
        store: redis::Client::open(store)?
            .get_multiplexed_async_connection_with_config(&config)
            .await?,
        script: redis::Script::new(STORE),
        history: File::options().append(true).open(history)?,
        serial: AtomicU64::new(0),
    };
    let task = async |number: u64| {
        let mut random = fastrand::Rng::with_seed(seed.wrapping_mul(TASKS).wrapping_add(number));
        while !STOP.load(SeqCst) {
            if broken {
                worker.broken_turn(&mut random).await?
            } else {
                worker.turn(&mut random, number == 0).await?
            }
        }
        anyhow::Ok(())
    };
    try_join_all((0..TASKS).map(task)).await?;
    worker.client.shutdown().await;
    Ok(())
}

impl Worker {
    fn choose(&self, random: &mut fastrand::Rng) -> (Lock, Vec<String>, usize) {
        let mut mutex = || format!("mutex{}", random.usize(..MUTEXES));
        let (first, second) = (mutex(), mutex());
        let (keys, limit) = match (random.u8(..20), self.topology) {
            (0..2, _) if first != second => (vec![first, second], 1),
            (2, _) => return (self.client.lock("segment").segments(0..3), Vec::new(), 1),
            (3, _) => (vec!["shared".into()], 1),
            (4..7, topology) if topology != Topology::Redisson => {
                return (self.client.lock("shared").read(), vec!["shared".into()], usize::MAX);
            }
            (7..9, topology) if !matches!(topology, Topology::Redisson | Topology::Quorum) => {
                return (self.client.lock("permits").permits(2), vec!["permits".into()], 2);
            }
            _ => (vec![first], 1),
        };
        (self.client.lock_all(&keys), keys, limit)
    }

    fn lease(&self, keys: Vec<String>, limit: usize) -> Lease {
        Lease {
            process: std::process::id(),
            serial: self.serial.fetch_add(1, SeqCst),
            keys,
            limit,
            from: now(),
            ..Lease::default()
        }
    }

    fn record(&self, lease: &Lease) {
        if lease.to != 0 {
            (&self.history).write_all(format!("{lease}\n").as_bytes()).unwrap();
        }
    }

    /// A slow turn is fenced, and long enough that one is under way whenever a fault strikes.
    async fn turn(&self, random: &mut fastrand::Rng, is_slow: bool) -> Result<()> {
        let (lock, keys, limit) = if is_slow {
            (self.client.lock("slow"), vec!["slow".into()], 1)
        } else {
            self.choose(random)
        };
        let lock = lock.ttl(ms(TTL_MS)).renew(random.u8(..20) > 0).retry(ms(30));
        let lock = if random.u8(..8) == 0 { lock.release_in_background() } else { lock };
        // Some calls are cancelled, at whatever point they have reached.
        let patience = if random.u8(..25) == 0 { ms(random.u64(..4)) } else { ms(60_000) };
        let began = Instant::now();
        let guard = match timeout(
            patience,
            lock.wait(ms(random.choice([0, 20, 300, 300]).unwrap())).acquire(),
        )
        .await
        {
            Ok(Ok(guard)) => guard,
            Ok(Err(error)) if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable) => {
                return Err(error.into());
            }
            _ => {
                sleep(ms(1)).await;
                return Ok(());
            }
        };
        let view = guard.clone();
        let mut lease =
            self.lease(if keys.is_empty() { vec![view.key().into()] } else { keys }, limit);
        let is_fenced =
            limit == 1 && self.topology != Topology::Quorum && (is_slow || random.u8(..6) == 0);
        let length = ms(if is_slow {
            TTL_MS / 4
        } else if random.u16(..4000) == 0 {
            random.u64(..2 * TTL_MS)
        } else {
            u64::from(random.u8(..4) == 0)
        });

        let body = async {
            // The time is read first, so the lease was valid then if it still is.
            let observe = |lease: &mut Lease, fence| {
                let time = now();
                if view.is_held() {
                    (lease.to, lease.fence) = (time, fence);
                }
            };
            observe(&mut lease, 0);
            let fence = if is_fenced { view.fence().await.unwrap_or(0) } else { 0 };
            let store = |count| {
                let (mut store, mut call) = (self.store.clone(), self.script.key(view.key()));
                call.arg(fence).arg::<Option<u64>>(count);
                async move { call.invoke_async::<Option<u64>>(&mut store).await.unwrap() }
            };
            let count = if fence == 0 { None } else { store(None).await };
            let end = Instant::now() + length;
            while Instant::now() < end {
                sleep(length.min(ms(20))).await;
                observe(&mut lease, fence);
                self.record(&lease);
            }
            if let Some(count) = count {
                store(Some(count + 1)).await;
            }
            observe(&mut lease, fence);
        };
        let outcome = timeout(patience.saturating_sub(began.elapsed()), guard.run(body)).await;
        lease.lost = matches!(outcome, Ok(Err(_)));
        self.record(&lease);
        Ok(())
    }

    /// `SET NX PX` with no watchdog and no check, kept in the store.
    async fn broken_turn(&self, random: &mut fastrand::Rng) -> Result<()> {
        let (mut store, key) = (self.store.clone(), format!("broken{}", random.u8(..8)));
        let taken: bool = redis::cmd("SET")
            .arg(&key)
            .arg("")
            .arg("NX")
            .arg("PX")
            .arg(TTL_MS)
            .query_async(&mut store)
            .await?;
        let mut lease = self.lease(vec![key.clone()], 1);
        sleep(ms(if taken && random.u8(..50) == 0 { 2 * TTL_MS } else { 1 })).await;
        if taken {
            lease.to = now();
            self.record(&lease);
            store.del::<_, ()>(key).await?;
        }
        Ok(())
    }
}
