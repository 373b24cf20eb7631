//! Leaders, shards and watches. They are built on ordinary locks and `inspect`.
//!
//! A leader waits for its key, and works for as long as it holds it. Each shard is such a key too, so
//! the locks alone keep two workers apart. All the rest only decides which shards a member asks for,
//! by one rule: **no shard goes without a worker while a healthy member could take it.** Balance comes second.
//!
//! 1. `roster`: each member holds a read lock on `KEY:roster`, for as long as its own task keeps extending it.
//!    Its label says how many shards have failed there, and whether it is asking others for any. `liveness` tells
//!    the living from the entries that the dead have left.
//! 2. `shares`: from the roster each works out its quota. The quotas add up to all shards at least, so for
//!    any shard without a worker, some member is short.
//! 3. `search`: a member that is short finds the shards that are free or about to be, and queues for them.
//!    After a death it counts on no newcomer for that, since those may be dead already.
//! 4. `shards`: a member over its quota asks some work to leave, but only while another is alive and asking.
//! 5. `failures`: healthier members add a member's failed shards to their quotas. That member still takes free
//!    shards, but asks for no other until its next test.
//!
//! While the members are steady and no work fails, none of them looks at another's shard.

mod campaign;
mod duty;
mod failures;
mod liveness;
mod persist;
mod roster;
mod run;
mod search;
mod shards;
mod shares;
mod watch;

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use crate::api::{Client, Lock};
use crate::types::error::{LockError, Result};
use crate::types::token::MAX_WHOLE_LABEL_BYTES;
pub use campaign::Campaign;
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
        Role {
            client: self.clone(),
            key: key.as_ref().into(),
            shards: None,
            ttl: None,
            label: String::new(),
            name: "(leader)",
            leave_within: None,
        }
    }

    /// `count` roles, spread evenly over the processes that run this: the ordinary locks `KEY:0` to
    /// `KEY:count-1`. Each process also holds a read lock on `KEY:roster`.
    ///
    /// `count` is from 1 to 10,000. Redisson's format has no read lock, so `run` gives `Config` there.
    pub fn shards(&self, key: impl AsRef<str>, count: u32) -> Role {
        Role { shards: Some(count), name: "(shard)", ..self.leader(key) }
    }
}

/// A role that this process has not stood for yet, from [`Client::leader`] or [`Client::shards`].
#[derive(Clone)]
#[must_use = "nothing is locked until `run` is awaited, or `campaign` is called"]
pub struct Role {
    client: Client,
    key: String,
    shards: Option<u32>,
    ttl: Option<Duration>,
    label: String,
    name: &'static str,
    leave_within: Option<Duration>,
}

impl Role {
    /// How long a dead process keeps its roles. The default is the client's: 30 s unless it was set.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Names this process to [`Client::watch`], [`Client::inspect`] and `lockctl`: its address, say.
    /// It arrives whole. With more than 300 bytes, the role gives `InvalidInput`.
    pub fn label(mut self, label: impl fmt::Display) -> Self {
        self.label = label.to_string();
        self
    }

    /// Stands for `(leader)` or `(shard)` in events and metrics.
    pub fn name(mut self, name: &'static str) -> Self {
        self.name = name;
        self
    }

    /// Work that is [asked to leave](Duty::asked_to_leave) is dropped after this long. By default it may take any time.
    pub fn leave_within(mut self, limit: Duration) -> Self {
        self.leave_within = Some(limit);
        self
    }

    /// The locks check the rest.
    fn check(&self) -> Result<()> {
        let cause = match self.label.len() {
            _ if self.key.is_empty() => return Err(LockError::invalid("the key is empty")),
            ..=MAX_WHOLE_LABEL_BYTES => return Ok(()),
            bytes => {
                format!("the label has {bytes} bytes, and the limit is {MAX_WHOLE_LABEL_BYTES}")
            }
        };
        Err(LockError::invalid(cause).for_key(&self.key))
    }

    fn key_of(&self, shard: u32) -> String {
        self.shards.map_or_else(|| self.key.clone(), |_| format!("{}:{shard}", self.key))
    }

    fn lock(&self, shard: u32) -> Lock {
        let lock = self.client.lock(self.key_of(shard)).name(self.name).whole_label(&self.label);
        self.ttl.into_iter().fold(lock.wait_forever(), Lock::ttl)
    }
}

impl fmt::Debug for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut role = f.debug_struct("Role");
        role.field("key", &self.key).field("shards", &self.shards).finish_non_exhaustive()
    }
}

type Stop<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send)>;
