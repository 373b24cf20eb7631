//! Leaders, shards and watches. They use only what a program could: ordinary locks, and `inspect`.
//!
//! A leader waits for its key, and works for as long as it holds it. Each shard is such a key too, so
//! the locks alone keep two workers apart. All the rest only decides which shards a member asks for:
//!
//! 1. `roster`: each member holds a read lock on `KEY:members`, and reads from its holders how many
//!    shards it should have.
//! 2. `search`: a member with too few finds the shards that are free or about to be, and queues for them.
//! 3. `shards`: a member with too many asks some of its work to leave.
//!
//! While the members are steady, none of them looks at another's shard.

mod duty;
mod roster;
mod run;
mod search;
mod shards;
mod watch;

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use tokio::time::sleep;

use crate::api::{Client, Guard, Lock};
use crate::backend::timing::{LONGEST_DIAL_PAUSE, back_off};
use crate::env;
use crate::types::error::{ErrorKind, Result};
pub use duty::Duty;
pub use watch::Watch;

impl Client {
    /// A role that one process at a time has: the ordinary lock on `key`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lockattr::LockError> {
    /// # let (client, sigterm) = (lockattr::Client::in_memory(), async {});
    /// # async fn send_due_reminders() {}
    /// client.leader("reminders").run(sigterm, |duty| async move {
    ///     loop {
    ///         send_due_reminders().await;
    ///         tokio::select! {
    ///             () = duty.asked_to_leave() => return,
    ///             () = tokio::time::sleep(std::time::Duration::from_secs(60)) => {}
    ///         }
    ///     }
    /// }).await
    /// # }
    /// ```
    pub fn leader(&self, key: impl AsRef<str>) -> Role {
        let key = key.as_ref().into();
        Role { client: self.clone(), key, shards: None, ttl: None, label: String::new() }
    }

    /// `count` roles, spread evenly over the processes that run this: the ordinary locks `KEY:0` to
    /// `KEY:count-1`. Each process also holds a read lock on `KEY:members`.
    ///
    /// `count` is from 1 to 10,000. Redisson's format has no read lock, so `run` gives `Config` there.
    pub fn shards(&self, key: impl AsRef<str>, count: u32) -> Role {
        Role { shards: Some(count), ..self.leader(key) }
    }
}

/// A role that this process has not stood for yet, from [`Client::leader`] or [`Client::shards`].
#[derive(Clone)]
#[must_use = "nothing is locked until `run` is awaited"]
pub struct Role {
    client: Client,
    key: String,
    shards: Option<u32>,
    ttl: Option<Duration>,
    label: String,
}

impl Role {
    /// How long a dead process keeps its roles. The default is the client's: 30 s unless it was set.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Names this process to [`Client::watch`], [`Client::inspect`] and `lockctl`: its address, say.
    /// It is cut to 64 bytes.
    pub fn label(mut self, label: impl fmt::Display) -> Self {
        self.label = label.to_string();
        self
    }

    fn key_of(&self, shard: u32) -> String {
        self.shards.map_or_else(|| self.key.clone(), |_| format!("{}:{shard}", self.key))
    }

    fn lock(&self, key: &str) -> Lock {
        self.ttl.into_iter().fold(self.client.lock(key).wait_forever(), Lock::ttl)
    }

    async fn win(&self, shard: u32) -> Result<Guard> {
        let name = if self.shards.is_some() { "(shard)" } else { "(leader)" };
        let lock = self.lock(&self.key_of(shard)).name(name).label(&self.label);
        persist(|| lock.clone().acquire()).await
    }
}

impl fmt::Debug for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut role = f.debug_struct("Role");
        role.field("key", &self.key).field("shards", &self.shards).finish_non_exhaustive()
    }
}

type Stop<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send)>;

/// Repeats a request until it succeeds, or fails in a way that time cannot mend. It warns once.
async fn persist<T, F: Future<Output = Result<T>>>(request: impl Fn() -> F) -> Result<T> {
    let mut failures = 0_u32;
    loop {
        let error = match request().await {
            Err(error) if !matches!(error.kind(), ErrorKind::Config | ErrorKind::InvalidInput) => {
                // That leaves out the key, which the client may hide from events.
                error.retold()
            }
            outcome => return outcome,
        };
        if failures == 0 {
            let message = "a role or a watch cannot reach the store, and keeps trying";
            env::report(
                move || tracing::warn!(template = "(role)", error = %error.logged(), "{message}"),
            );
        }
        failures = failures.saturating_add(1);
        sleep(back_off(failures, LONGEST_DIAL_PAUSE)).await;
    }
}
