//! Following a key's holder. It polls, since a place in the key's queue would one day be granted the key.

use std::fmt;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::persist::Persistence;
use crate::api::Client;
use crate::env;
use crate::types::error::LockError;
use crate::types::info::Holder;

/// A change is to be seen within a second, also if one poll is slow.
const INTERVAL: Duration = Duration::from_millis(400);

/// Polls fall on a common beat of this many ms, so that those of many watches share requests.
const BEAT: u64 = 50;

impl Client {
    /// Follows who holds `key`, as a follower does to find its leader. It takes no lock.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), lockattr::LockError> {
    /// # let client = lockattr::Client::in_memory();
    /// let mut watch = client.watch("reminders");
    /// loop {
    ///     match watch.changed().await? {
    ///         Some(leader) => println!("{:?} leads", leader.label()),
    ///         None => println!("nobody leads"),
    ///     }
    /// #   return Ok(());
    /// }
    /// # }
    /// ```
    pub fn watch(&self, key: impl AsRef<str>) -> Watch {
        Watch {
            client: self.clone(),
            key: key.as_ref().into(),
            last: None,
            persistence: Persistence::default(),
        }
    }
}

/// The holders of one key, one after another, from [`Client::watch`].
#[must_use = "nothing is watched until `changed` is awaited"]
pub struct Watch {
    client: Client,
    key: String,
    /// What it last gave, and when to look again.
    last: Option<(Option<Holder>, Instant)>,
    persistence: Persistence,
}

impl Watch {
    /// First the present holder, and then each change of holder, within a second. `None` is a free key.
    ///
    /// Quick changes may merge. Of several readers or permits it follows one, until that has left. It waits
    /// through an outage, and is safe to cancel.
    ///
    /// # Errors
    ///
    /// `Config` before its first answer, or `InvalidInput` for a bad key.
    pub async fn changed(&mut self) -> Result<Option<Holder>, LockError> {
        loop {
            if let Some((_, next)) = self.last {
                sleep_until(next).await;
            }
            let info = self.persistence.repeat(|| self.client.inspect(&self.key)).await?;
            self.persistence.note_success();
            let mut holders = info.map(|info| info.holders).unwrap_or_default();
            // One whose key is only being kept, as for its lock delay, leads no more.
            holders.retain(|holder| !holder.has_ended);
            let next = Instant::now() + INTERVAL - Duration::from_millis(env::unix_millis() % BEAT);
            match &mut self.last {
                Some((None, due)) if holders.is_empty() => *due = next,
                Some((Some(last), due)) if holders.iter().any(|new| new.token == last.token) => {
                    *due = next;
                }
                last => return Ok(last.insert((holders.into_iter().next(), next)).0.clone()),
            }
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("key", &self.key).finish_non_exhaustive()
    }
}
