//! The arguments and replies that `lock.lua` and `redisson.lua` have in common.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use redis::{FromRedisValue, Value};

use super::transport::{Listener, Net, News, Reply, Request, odd_reply, parse};
use crate::backend::remote::Lines;
use crate::backend::remote::store::{Attempt, Batch, Report, Sent};
use crate::backend::{Fence, Pending};
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::info::{Holder, LockInfo, Waiter};
use crate::types::key::Key;
use crate::types::options::Limit;
use crate::types::receipt::Receipt;

/// A line's request avoids a connection that has been silent for this long. It is below the silence after
/// which the line sends again, so that the repeat takes another connection.
const STALLED: Duration = Duration::from_millis(150);

/// Token, ms left, limit, and ms held. A span that is unknown is negative.
type RawHolder = (String, i64, u32, i64);

/// The replies that a request can have, and what they mean.
pub(super) struct Reader<T> {
    fits: fn(&Value) -> bool,
    read: fn(Reply) -> Result<T>,
}

pub(super) const SET: Reader<Attempt> =
    Reader { fits: |reply| matches!(reply, Value::Okay | Value::Nil), read: set_if_free };
pub(super) const ATTEMPT: Reader<Attempt> = Reader { fits: is_report, read: attempt };
pub(super) const STATUS: Reader<bool> =
    Reader { fits: |reply| matches!(reply, Value::Int(0 | 1)), read: confirmed };
pub(super) const MOVED: Reader<bool> =
    Reader { fits: |reply| matches!(reply, Value::Int(-1..=1)), read: moved };
pub(super) const FORCED: Reader<bool> =
    Reader { fits: |reply| matches!(reply, Value::Int(-1..=1)), read: forced };
const IS_LOCK: Reader<bool> =
    Reader { fits: |reply| matches!(reply, Value::Int(0..=2)), read: confirmed };
pub(super) const FENCE: Reader<i64> =
    Reader { fits: |reply| matches!(reply, Value::Int(1..)), read: fence };
pub(super) const CONFIRMED_FENCE: Reader<Fence> = Reader {
    fits: |reply| matches!(fields(reply), [Value::Int(1..), Value::Int(0 | 1)]),
    read: |reply| fence(reply).map(|(number, is_confirmed)| Fence { number, is_confirmed }),
};
pub(super) const INFO: Reader<Option<LockInfo>> =
    Reader { fits: is_info, read: |reply| info(reply.value) };

/// Passes a connection's news on to `lines`. `on_message` gets each channel and text that is published.
pub(super) fn listener(
    lines: Arc<Lines>,
    on_message: impl Fn(&Lines, &str, &str) + Send + Sync + 'static,
) -> impl Listener {
    move |news: News<'_>| match news {
        News::Message { channel, text } => on_message(&lines, channel, text),
        News::Unsubscribed => lines.unsubscribed(),
        News::Disrupted => lines.disrupted(),
    }
}

pub(super) fn send<T: 'static>(net: &Net, request: Request, reader: Reader<T>) -> Pending<T> {
    Box::pin(net.send(request.expecting(reader.fits)).map(move |reply| (reader.read)(reply?)))
}

pub(super) fn send_tracked<T: 'static>(net: &Net, request: Request, reader: Reader<T>) -> Sent<T> {
    let receipt = Receipt::default();
    Sent { reply: send(net, request.tracked(&receipt), reader), receipt }
}

pub(super) fn exchange(net: &Net, request: Request, batch: &Batch) -> Sent<Report> {
    let (receipt, holdings, asks) = (Receipt::default(), batch.holdings(), batch.asks.len());
    let reply = net.send(request.patience(STALLED).tracked(&receipt).expecting(is_report));
    Sent { reply: Box::pin(reply.map(move |reply| report(reply?.value, holdings, asks))), receipt }
}

fn fields(reply: &Value) -> &[Value] {
    if let Value::Array(fields) = reply { fields } else { &[] }
}

fn is_holder(reply: &Value) -> bool {
    matches!(fields(reply), [Value::BulkString(_), Value::Int(_), Value::Int(_), Value::Int(_)])
}

fn is_report(reply: &Value) -> bool {
    matches!(fields(reply), [Value::BulkString(_), Value::Int(_), Value::Int(_), Value::Int(_), holder] if is_holder(holder))
}

fn is_info(reply: &Value) -> bool {
    matches!(fields(reply), [Value::Int(_), Value::Array(holders), Value::Array(queue)] if holders.iter().chain(queue).all(is_holder))
}

fn span(millis: i64) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}

fn holder((token, left, limit, held): RawHolder) -> Holder {
    let token = Some(&*token).filter(|token| !token.is_empty());
    Holder::new(token, span(left), Limit(limit)).timed(span(held), env::unix_millis())
}

pub(super) fn report(value: Value, holdings: usize, asks: usize) -> Result<Report> {
    let (letters, rival_age, ahead, rival_left, raw): (String, u64, usize, i64, RawHolder) =
        parse(value)?;
    Ok(Report {
        rival_age: Duration::from_micros(rival_age),
        ahead,
        rival_time_left: span(rival_left),
        holder: (!raw.0.is_empty() || raw.1 != 0).then(|| holder(raw)),
        ..Report::of_letters(&letters, holdings, asks).ok_or_else(odd_reply)?
    })
}

/// The reply to `one_try`. A yes counts only once the replicas have it.
fn attempt(reply: Reply) -> Result<Attempt> {
    match report(reply.value, 0, 1)?.of_one_try() {
        Attempt::Granted => reply.replicated.map(|()| Attempt::Granted),
        held => Ok(held),
    }
}

fn set_if_free(reply: Reply) -> Result<Attempt> {
    if reply.value == Value::Okay {
        reply.replicated.map(|()| Attempt::Granted)
    } else {
        Ok(Attempt::Held(None))
    }
}

/// A yes counts only once the replicas have it. A no stands as it is.
fn confirmed(reply: Reply) -> Result<bool> {
    if reply.value == Value::Int(1) { reply.replicated.map(|()| true) } else { Ok(false) }
}

fn fence<T: FromRedisValue>(reply: Reply) -> Result<T> {
    reply.replicated.and_then(|()| parse(reply.value))
}

pub(super) fn info(value: Value) -> Result<Option<LockInfo>> {
    let (waiters, holders, queue): (usize, Vec<Value>, Vec<Value>) = parse(value)?;
    let waiter = |(token, _, limit, _): RawHolder| Waiter::new(&token, Limit(limit));
    let queue = queue.into_iter().map(|raw| parse(raw).map(waiter)).collect::<Result<_>>()?;
    let holders =
        holders.into_iter().map(|raw| parse(raw).map(holder)).collect::<Result<Vec<_>>>()?;
    Ok((waiters > 0 || !holders.is_empty()).then(|| LockInfo {
        key: String::new(),
        holders,
        waiters,
        queue,
    }))
}

fn moved(reply: Reply) -> Result<bool> {
    if reply.value == Value::Int(-1) {
        return Err(LockError::unavailable(
            "processes of an earlier release share the key: the handle can be resumed once they have left it",
        ));
    }
    confirmed(reply)
}

fn forced(reply: Reply) -> Result<bool> {
    if reply.value == Value::Int(-1) {
        return Err(LockError::invalid(
            "the key holds data or another library's lock, so it was left alone",
        ));
    }
    confirmed(reply)
}

/// The keys under `prefix`, of one Redis type or any, for which the `is_lock` request answers yes.
pub(super) async fn lock_keys(
    net: &Net,
    prefix: &str,
    redis_type: Option<&'static str>,
    is_lock: impl Fn(&Key) -> Request,
) -> Result<Vec<Key>> {
    let mut found = Vec::new();
    let mut scan = net.scan(prefix, redis_type).await?;
    while let Some(page) = scan.next_page().await? {
        let verdicts =
            try_join_all(page.iter().map(|key| send(net, is_lock(key), IS_LOCK))).await?;
        found.extend(
            page.into_iter().zip(verdicts).filter(|(_, is_lock)| *is_lock).map(|(key, _)| key),
        );
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::{any_reply, bulk, damaged, seeded};
    use proptest::prelude::*;

    fn read<T>(reader: &Reader<T>, value: Value) -> Option<T> {
        (reader.fits)(&value).then(|| (reader.read)(Reply { value, replicated: Ok(()) }).ok())?
    }

    fn raw_holder(token: &str, left: i64, limit: u32) -> Value {
        Value::Array(vec![bulk(token), Value::Int(left), Value::Int(limit.into()), Value::Int(-1)])
    }

    fn report_of(letters: &str, holder: Value) -> Value {
        Value::Array(vec![bulk(letters), Value::Int(7), Value::Int(2), Value::Int(3), holder])
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_report_reads_back(letters in "[gqr]{0,5}", token in "[!-~]{1,20}", left in 0..i64::MAX, limit: u32) {
            let value = report_of(&letters, raw_holder(&token, left, limit));
            prop_assert!(is_report(&value) && report(value.clone(), 1, letters.len()).is_err());
            let report = report(value, 0, letters.len()).unwrap();
            let holder = report.holder.unwrap();
            prop_assert_eq!((report.rival_age.as_micros(), report.ahead, report.rival_time_left), (7, 2, span(3)));
            prop_assert_eq!((holder.token(), holder.limit.0), (Some(&*token), limit));
            prop_assert_eq!(holder.time_left, Some(Duration::from_millis(left.unsigned_abs())));
        }

        #[test]
        fn no_damage_turns_a_refusal_into_a_grant(path in prop::collection::vec(0..5_usize, 0..3), part in any_reply()) {
            prop_assume!(part != bulk("g"));
            let value = damaged(report_of("r", raw_holder("t", 5, 1)), &path, part);
            prop_assert!(!matches!(read(&ATTEMPT, value), Some(Attempt::Granted)));
        }

        #[test]
        fn a_damaged_inspection_is_refused_or_consistent(path in prop::collection::vec(0..3_usize, 0..4), part in any_reply()) {
            let list = || Value::Array(vec![raw_holder("t", 5, 1)]);
            let value = damaged(Value::Array(vec![Value::Int(1), list(), list()]), &path, part);
            prop_assert!(read(&INFO, value).flatten().is_none_or(|info| info.waiters > 0 || !info.holders.is_empty()));
        }

        #[test]
        fn only_one_reply_means_yes(value in any_reply()) {
            for reader in [&STATUS, &MOVED, &FORCED, &IS_LOCK] {
                prop_assert_eq!(read(reader, value.clone()) == Some(true), value == Value::Int(1));
            }
            prop_assert_eq!(matches!(read(&SET, value.clone()), Some(Attempt::Granted)), value == Value::Okay);
            prop_assert!(read(&FENCE, value).is_none_or(|fence| fence > 0));
        }
    }
}
