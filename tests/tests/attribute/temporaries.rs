//! An option's temporaries end with that option.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use lockattr::{Client, LockError, distributed_lock};

use crate::Result;

struct Settings {
    client: Client,
    name: String,
    span: Duration,
    is_on: bool,
    count: u32,
    fallback: fn(LockError) -> u32,
}

struct Service(Mutex<Settings>);

impl Service {
    fn new() -> Self {
        Self(Mutex::new(Settings {
            client: Client::in_memory(),
            name: "a".into(),
            span: Duration::from_secs(10),
            is_on: true,
            count: 2,
            fallback: |_| 0,
        }))
    }

    /// Panics where `lock` would hang. The guard is not `Send`, so a future that keeps one cannot be spawned.
    fn settings(&self) -> MutexGuard<'_, Settings> {
        self.0.try_lock().expect("an earlier option still holds the guard")
    }

    #[distributed_lock(
        when = self.settings().is_on,
        client = self.settings().client,
        key = [self.settings().name, self.settings().count, "<self.settings().name>:<self.settings().count>"],
        ttl = self.settings().span,
        wait = self.settings().span,
        retry = self.settings().span,
        max_hold = self.settings().span,
        min_hold = self.settings().span,
        cooldown = self.settings().span,
        lock_delay = self.settings().span,
        label = self.settings().name,
        renew = self.settings().is_on,
        permits = self.settings().count,
        on_error = self.settings().fallback,
    )]
    async fn every_option(&self) -> u32 {
        self.settings().count
    }

    #[distributed_lock(
        client = self.settings().client,
        key = self.settings().name,
        label = self.settings().name,
        segments = 0..self.settings().count,
        cooldown = self.settings().span,
        blocking = true,
    )]
    fn blocking(&self) -> Result<u32> {
        Ok(self.settings().count)
    }

    fn fallback(&self, _: &Settings) -> impl FnOnce(LockError) -> u32 + use<'_> {
        |_| self.settings().count
    }

    #[distributed_lock(key = String::new(), client = self.settings().client, on_error = self.fallback(&self.settings()))]
    async fn handled(&self) -> u32 {
        0
    }
}

#[async_trait::async_trait]
trait Boxed {
    async fn listed(&self, pair: (u8, u8)) -> Result<u32>;
}

#[async_trait::async_trait]
impl Boxed for Service {
    #[distributed_lock(client = self.settings().client, keys = self.settings().name.chars(), ttl = self.settings().span)]
    async fn listed(&self, _: (u8, u8)) -> Result<u32> {
        Ok(self.settings().count)
    }
}

#[tokio::test]
async fn every_option_may_lock_the_same_mutex() {
    let call = tokio::spawn(async { Service::new().every_option().await });
    assert_eq!(call.await.unwrap(), 2);
    assert_eq!(Service::new().blocking().unwrap(), 2);
    assert_eq!(Service::new().listed((0, 0)).await.unwrap(), 2);
}

#[tokio::test]
async fn a_handler_runs_after_the_expression_that_made_it_has_ended() {
    assert_eq!(Service::new().handled().await, 2);
}

#[tokio::test]
async fn options_that_read_a_pattern_end_one_by_one() {
    #[distributed_lock(key = "k", client = service.settings().client, ttl = service.settings().span)]
    async fn call((service, _): (&Service, u8)) -> Result<u32> {
        Ok(service.settings().count)
    }
    assert_eq!(call((&Service::new(), 0)).await.unwrap(), 2);
}
