//! Real servers, child processes and a fault proxy for the tests and benchmarks.

mod cluster;
mod crew;
mod deployment;
mod metronome;
pub mod payments;
mod postgres;
mod process;
mod proxy;
mod sentinel;
mod server;
pub mod texts;
mod twemproxy;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use crew::{Crew, Member};
pub use deployment::{Deployment, Topology};
use lockattr::{Client, ClientBuilder, ErrorKind, LockError};
pub use metronome::Metronome;
pub use postgres::{PgBouncer, Postgres, Session, give_away};
pub use process::Process;
pub use proxy::{Proxy, Trap};
pub use sentinel::Sentinels;
pub use server::Server;
pub use twemproxy::Twemproxy;

/// How long a condition may take on a busy machine. It is below the default `ttl`, so a lock that
/// is merely left to expire does not pass for released.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Waits for a condition, which may await, and panics if it does not come.
#[macro_export]
macro_rules! eventually {
    ($what:expr, $condition:expr) => {{
        let start = ::std::time::Instant::now();
        while !$condition {
            assert!(start.elapsed() < $crate::PATIENCE, "gave up waiting until {}", $what);
            ::tokio::time::sleep($crate::ms(5)).await;
        }
    }};
}

/// As [`eventually`], outside async code. Starting a topology can take longer than a lock may.
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE * 3, "gave up waiting until {what}");
        std::thread::sleep(ms(5));
    }
}

/// For a client with no prefix, so that a test finds a lock under the name that it gave.
pub fn unprefixed(url: impl AsRef<str>) -> ClientBuilder {
    Client::builder(url).prefix("")
}

/// A client with no prefix, whose connections are replaced within [`SHORT_AGE`].
pub fn short_lived(url: impl AsRef<str>) -> Client {
    lockattr::__tool::with_connection_age(unprefixed(url), SHORT_AGE).build().unwrap()
}

pub const SHORT_AGE: Duration = Duration::from_secs(3);

/// A server, and a proxy in front of it.
pub fn proxied() -> (Server, Proxy) {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    (server, proxy)
}

/// The future's output, unless it hangs.
pub async fn soon<F: IntoFuture>(future: F) -> F::Output {
    tokio::time::timeout(PATIENCE, future).await.expect("the future hung")
}

/// The kind of a result that must be an error.
#[track_caller]
pub fn kind<T>(result: Result<T, LockError>) -> ErrorKind {
    result.err().expect("the call should have failed").kind()
}

/// The error's text with its sources, as a log has it.
pub fn in_full(error: &LockError) -> String {
    format!("{:#}", anyhow::Error::new(error.clone()))
}

/// Whether a rival could take `key` at this moment.
pub async fn is_free(client: &Client, key: &str) -> bool {
    match client.lock(key).wait(Duration::ZERO).run(async {}).await {
        Ok(()) => true,
        Err(error) if error.kind() == ErrorKind::Busy => false,
        Err(error) => panic!("{error}"),
    }
}

pub async fn has_waiters(client: &Client, key: &str, count: usize) {
    let waiters = |info: Option<lockattr::LockInfo>| info.map_or(0, |info| info.waiters());
    eventually!(
        format!("{key} has {count} waiters"),
        client.inspect(key).await.map(waiters).ok() == Some(count)
    );
}

/// Starts `rate` calls a second for `length`, whether or not the earlier ones have ended, and gives
/// their outcomes. Each is told when in that time it starts.
pub async fn offer<F: Future<Output: Send> + Send + 'static>(
    rate: f64,
    length: Duration,
    mut call: impl FnMut(Duration) -> F,
) -> Vec<F::Output> {
    let (start, mut running, mut outcomes) =
        (tokio::time::Instant::now(), tokio::task::JoinSet::new(), Vec::new());
    for due in (0..)
        .map(|number| Duration::from_secs_f64(f64::from(number) / rate))
        .take_while(|due| *due < length)
    {
        if due > start.elapsed() {
            tokio::time::sleep_until(start + due).await;
        }
        running.spawn(call(due));
        outcomes.extend(std::iter::from_fn(|| running.try_join_next()).map(Result::unwrap));
    }
    outcomes.extend(running.join_all().await);
    outcomes
}

/// A counter that loses updates unless its users exclude each other.
#[derive(Clone, Default)]
pub struct Racy(Arc<AtomicU64>);

impl Racy {
    pub async fn increment(&self) {
        let read = self.get();
        tokio::time::sleep(ms(1)).await;
        self.0.store(read + 1, Ordering::SeqCst);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }
}

/// The Rust in the manual runs as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../../docs/kinds.md")]
    struct Kinds;
    #[doc = include_str!("../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../docs/deployment.md")]
    struct Deployment;
    #[doc = include_str!("../../docs/spring.md")]
    struct Spring;
    #[doc = include_str!("../../docs/postgres.md")]
    struct Postgres;
    #[doc = include_str!("../../docs/roles.md")]
    struct Roles;
    #[doc = include_str!("../../docs/moving.md")]
    struct Moving;
}
