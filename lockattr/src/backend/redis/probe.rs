//! `ping`: proves on every primary that this client's locks will work there.

use std::sync::LazyLock;

use futures_util::future::try_join_all;
use redis::Value;

use super::transport::{Net, Purpose, Request, Script, parse};
use crate::env;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::{Key, Prefix};

static PROBE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("scripts/probe.lua")));

/// `format` is `native` or `redisson`.
pub(super) async fn ping(net: Net, prefix: Prefix, format: &'static str) -> Result<()> {
    let names = net.survey(&format!("{}lockattr:ping:", prefix.as_str())).await?;
    let on_each = names.into_iter().map(async |name| {
        let outcome = probe(&net, &format!("{name}{}", env::random()).into(), format).await;
        match (outcome, prefix.as_str()) {
            // With no prefix, the user's rights may cover just the keys that it will lock.
            (Err(error), "") if is_about_the_key(&error) => {
                probe(&net, &Key::default(), format).await
            }
            (Err(error), prefix) if is_about_the_key(&error) => Err(error.reworded(
                ErrorKind::Config,
                format!("the user's ACL must allow the keys under the prefix {prefix:?}"),
            )),
            (outcome, _) => outcome,
        }
    });
    try_join_all(on_each).await.map(drop)
}

fn is_about_the_key(error: &LockError) -> bool {
    error.kind() == ErrorKind::Config && error.explanation().contains("to access")
}

async fn probe(net: &Net, key: &Key, format: &'static str) -> Result<()> {
    // The first is sent with its source, and the second by its hash.
    for request in [Request::script(&PROBE, key).with_source(), Request::script(&PROBE, key)] {
        let reply = net
            .send(
                request
                    .arg(format)
                    .purpose(Purpose::Grant)
                    .replicated()
                    .expecting(|reply| matches!(reply, Value::BulkString(_))),
            )
            .await?;
        let refused: String = parse(reply.value)?;
        if !refused.is_empty() {
            return Err(LockError::config(format!(
                "locks need {refused}, which the server or the user's ACL refuses"
            )));
        }
        reply.replicated?;
    }
    Ok(())
}
