//! The commonest lone requests without `lockattr.run_batch`, whose own cost they have nobody to share with.

use futures_util::future::try_join4;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, Statement};

/// They wait only briefly for a locked row, and then leave it to `lockattr.run_batch`. The session's own limit
/// must be longer, since it also holds for a commit's turn to send notifications.
const SEIZE: &str =
    "INSERT INTO lockattr.locks (id, key, sole, due) SELECT sha256($1), $1, $2, lockattr.now() + $3
    WHERE set_config('lock_timeout', '50ms', true) IS NOT NULL ON CONFLICT (id) DO NOTHING";

/// A release need not wait for the disk. The log is written in order, so the next grant's commit covers it.
const RELEASE: &str = "DELETE FROM lockattr.locks WHERE id = sha256($1) AND sole = $2 AND due > lockattr.now()
    AND set_config('lock_timeout', '50ms', true) || set_config('synchronous_commit', 'off', true) IS NOT NULL";

/// It leaves the key's row free for other readers and for those who join meanwhile, since only
/// its holder's row changes, and whatever would remove that row waits for this commit and looks again.
const RENEW: &str = "UPDATE lockattr.holders SET expiry = greatest(expiry, lockattr.now() + $3)
    WHERE id = sha256($1) AND token = $2 AND expiry > lockattr.now() AND set_config('lock_timeout', '50ms', true) IS NOT NULL";

/// For the session, what `lockattr.run_batch` sets for each transaction. The first also outlasts a change to the server's.
const SETTINGS: &str = "SELECT set_config('synchronous_commit', CASE WHEN was IN ('off', 'local') THEN 'on' ELSE was END, false)
    FROM current_setting('synchronous_commit') AS was;
    SET client_min_messages = warning; SET lock_timeout = '2s'; SET enable_seqscan = off; SET jit = off; SET row_security = off;
    SET default_transaction_isolation = 'read committed'";

/// It needs a session of its own, so no pooler.
pub(super) struct Shortcut {
    seize: Statement,
    release: Statement,
    renew: Statement,
}

impl Shortcut {
    pub(super) async fn prepare(client: &Client) -> Result<Self, Error> {
        let types = [Type::BYTEA, Type::TEXT, Type::INT8];
        let (seize, release) =
            (client.prepare_typed(SEIZE, &types), client.prepare_typed(RELEASE, &types[..2]));
        let renew = client.prepare_typed(RENEW, &types);
        let ((), seize, release, renew) =
            try_join4(client.batch_execute(SETTINGS), seize, release, renew).await?;
        Ok(Self { seize, release, renew })
    }

    /// What `lockattr.run_batch` would answer, or `None` if that must be asked after all.
    pub(super) async fn answer(
        &self,
        client: &Client,
        key: &[u8],
        request: &str,
    ) -> Result<Option<String>, Error> {
        let mut words = request.split(' ');
        let ms = |word: &str| word.parse::<i64>().ok();
        let answer = match (words.next(), words.next(), words.next().and_then(ms)) {
            (Some("seize"), Some(token), Some(ttl)) => {
                let made = client.execute(&self.seize, &[&key, &token, &ttl]).await;
                made.map(|rows| Some(rows.to_string()))
            }
            (Some("release"), Some(token), Some(0)) => {
                let deleted = client.execute(&self.release, &[&key, &token]).await;
                deleted.map(|rows| (rows == 1).then(|| "1".into()))
            }
            (Some("renew"), Some(token), Some(ttl)) => {
                let renewed = client.execute(&self.renew, &[&key, &token, &ttl]).await;
                renewed.map(|rows| (rows == 1).then(|| "1".into()))
            }
            _ => Ok(None),
        };
        match answer {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(None),
            answer => answer,
        }
    }
}
