//! What each deployment adds: failover, resharding, replicas, majorities and TLS.

mod cluster;
mod elsewhere;
mod pki;
mod postgres;
mod quorum;
mod replicas;
mod sentinel;
mod tls;

use lockattr::{Guard, LockError};
use lockattr_tests::{has_waiters, soon};
use tokio::task::JoinHandle;

/// A holder, and a waiter of another client behind it.
struct Contended {
    guard: Guard,
    /// Whether the holder's lease was still valid when the waiter entered.
    waiter: JoinHandle<Result<bool, LockError>>,
}

impl Contended {
    async fn on(url: &str, key: &str, ttl_ms: u64) -> Self {
        let [a, b] = [(); 2].map(|()| lockattr_tests::unprefixed(url).build().unwrap());
        let guard =
            a.lock(key).ttl(lockattr_tests::ms(ttl_ms)).wait_forever().acquire().await.unwrap();
        let lease = guard.clone();
        let waiter = tokio::spawn(b.lock(key).wait_forever().run(async move { lease.is_held() }));
        has_waiters(&a, key, 1).await;
        Self { guard, waiter }
    }

    async fn hand_over(self) {
        self.guard.release().await.unwrap();
        assert!(!soon(self.waiter).await.unwrap().unwrap());
    }
}
