//! Reads the replies that `lock.lua` and `redisson.lua` have in common.

use std::time::Duration;

use futures_util::future::try_join_all;
use redis::Value;

use super::{Answer, Key, Limit};
use crate::backend::redis::transport::{Net, Reply, Request, parse};
use crate::types::error::{LockError, Result};
use crate::types::info::{Holder, LockInfo};

/// Token, milliseconds left, limit.
pub(super) type RawHolder = (String, i64, u32);

pub(super) fn holder((token, left, limit): RawHolder) -> Holder {
    Holder {
        token: (!token.is_empty()).then_some(token),
        time_left: u64::try_from(left).ok().map(Duration::from_millis),
        limit: Limit(limit),
    }
}

pub(super) fn answer(reply: Reply) -> Result<Answer> {
    if matches!(&reply.value, Value::Array(fields) if fields[..] == [Value::Int(1)]) {
        return reply.replicated.map(|()| Answer::Granted);
    }
    let (status, ahead): (u8, RawHolder) = parse(reply.value)?;
    Ok(if status == 2 { Answer::Queued(holder(ahead)) } else { Answer::Refused(holder(ahead)) })
}

/// A yes counts only once the replicas have it. A no stands as it is.
pub(super) fn confirmed(reply: Reply) -> Result<bool> {
    if parse(reply.value)? { reply.replicated.map(|()| true) } else { Ok(false) }
}

pub(super) fn fence(reply: Reply) -> Result<i64> {
    reply.replicated.and_then(|()| parse(reply.value))
}

pub(super) fn info(key: &str, reply: Reply) -> Result<Option<LockInfo>> {
    let (waiters, holders): (usize, Vec<Value>) = parse(reply.value)?;
    let holders =
        holders.into_iter().map(|raw| parse(raw).map(holder)).collect::<Result<Vec<_>>>()?;
    Ok((waiters > 0 || !holders.is_empty()).then(|| LockInfo { key: key.into(), holders, waiters }))
}

pub(super) fn forced(reply: Reply) -> Result<bool> {
    match parse(reply.value)? {
        -1 => Err(LockError::invalid(
            "the key holds data or another library's lock, so it was left alone",
        )),
        status => Ok(status == 1),
    }
}

/// The keys of one Redis type under `prefix` for which the `is_lock` request answers yes.
pub(super) async fn lock_keys(
    net: &Net,
    prefix: &str,
    redis_type: &'static str,
    is_lock: impl Fn(&Key) -> Request,
) -> Result<Vec<Key>> {
    let mut found = Vec::new();
    let mut scan = net.scan(prefix, redis_type).await?;
    while let Some(page) = scan.next_page().await? {
        let replies = try_join_all(page.iter().map(|key| net.send(is_lock(key)))).await?;
        let verdicts = page.into_iter().zip(replies);
        found
            .extend(verdicts.filter(|(_, reply)| reply.value == Value::Int(1)).map(|(key, _)| key));
    }
    Ok(found)
}
