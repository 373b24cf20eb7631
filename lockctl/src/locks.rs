//! `list`, `show` and `release`. Keys are quoted as Rust strings.

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::Result;
use lockattr::{Client, Holder, LockInfo, Waiter};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use crate::answer::Answer;
use crate::text::{escape_controls, span, table};

pub async fn list(client: &Client, pattern: &str) -> Result<Answer> {
    let (start, pattern) =
        (pattern.split(['*', '?']).next().unwrap_or_default(), WildMatch::new(pattern));
    let mut locks = lockattr::__tool::list(client, start, |key| pattern.matches(key)).await?;
    // Scripts rely on the order of the keys.
    let json = locks.iter().map(lock_json).collect();
    locks.sort_by_cached_key(|lock| Reverse(longest(lock).map(age)));
    let row = |lock: &LockInfo| {
        let (holder, others) = (longest(lock), lock.holders().len().saturating_sub(1));
        let who = match holder {
            Some(holder) if holder.has_ended() => format!("kept, after the end of {holder:#}"),
            holder => holder.map(|holder| format!("{holder:#}")).unwrap_or_default(),
        };
        [
            format!("{:?}", lock.key()),
            span(holder.filter(|holder| !holder.has_ended()).and_then(Holder::held_for)),
            span(lock.time_left()),
            lock.waiters().to_string(),
            if others > 0 { format!("{who}, and {others} more") } else { who },
        ]
    };
    let heading = ["KEY", "HELD", "LEFT", "WAITING", "HOLDER"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(locks.iter().map(row)).collect();
    Ok(Answer {
        status: 0,
        json,
        text: if locks.is_empty() { format!("no locks{}\n", under(client)) } else { table(&rows) },
    })
}

fn longest(lock: &LockInfo) -> Option<&Holder> {
    lock.holders().iter().max_by_key(|holder| age(holder))
}

/// One who is still at work outranks any whose key is only kept.
fn age(holder: &Holder) -> (bool, Option<Duration>) {
    (!holder.has_ended(), holder.held_for())
}

pub async fn show(client: &Client, key: &str) -> Result<Answer> {
    let Some(lock) = client.inspect(key).await? else {
        return Ok(Answer { status: 1, json: Value::Null, text: not_held(client, key) });
    };
    let mut text = format!("{key:?}, {} waiting\n", lock.waiters());
    for holder in lock.holders() {
        let kind = match holder.permits() {
            _ if holder.has_ended() => "kept, after the end of".into(),
            None => "read by".into(),
            Some(1) => "held by".into(),
            Some(permits) => format!("1 of {permits} permits held by"),
        };
        let held = holder.held_for().filter(|_| !holder.has_ended());
        let held = held.map(|held| format!(" for {}", span(Some(held)))).unwrap_or_default();
        let left = holder
            .time_left()
            .map(|left| format!(", {} left", span(Some(left))))
            .unwrap_or_default();
        text += &format!("  {kind} {holder:#}{held}{left}\n");
        text.extend(holder.token().map(|token| format!("    token {}\n", escape_controls(token))));
    }
    text.extend(
        lock.queue().iter().zip(1..).map(|(waiter, place)| format!("  {place}. {waiter}\n")),
    );
    if let unnamed @ 1.. = lock.waiters().saturating_sub(lock.queue().len()) {
        text += &format!("  and {unnamed} more\n");
    }
    Ok(Answer { status: 0, json: lock_json(&lock), text })
}

pub async fn release(client: &Client, key: &str, token: Option<&str>) -> Result<Answer> {
    let released = match token {
        Some(token) => client.force_release_holder(key, token).await?,
        None => client.force_release(key).await?,
    };
    let text = match (released, token) {
        (true, _) => format!("{key:?} is released\n"),
        (false, Some(_)) => format!("{key:?} has no holder with that token{}\n", under(client)),
        (false, None) => not_held(client, key),
    };
    Ok(Answer {
        status: u8::from(!released),
        json: json!({ "key": key, "released": released }),
        text,
    })
}

fn not_held(client: &Client, key: &str) -> String {
    format!("{key:?} is not held{}\n", under(client))
}

/// A wrong prefix is the likeliest reason to find nothing.
fn under(client: &Client) -> String {
    format!(" under the prefix {:?}", lockattr::__tool::prefix(client))
}

pub fn lock_json(lock: &LockInfo) -> Value {
    let millis = |span: Option<Duration>| span.map(|span| span.as_millis());
    let holder = |holder: &Holder| {
        json!({
            "token": holder.token(),
            "host": holder.host(),
            "process": holder.process(),
            "function": holder.function(),
            "label": holder.label(),
            "permits": holder.permits(),
            "has_ended": holder.has_ended(),
            "held_for_ms": millis(holder.held_for()),
            "time_left_ms": millis(holder.time_left()),
        })
    };
    json!({
        "key": lock.key(),
        "waiters": lock.waiters(),
        "holders": lock.holders().iter().map(holder).collect::<Value>(),
        "queue": lock.queue().iter().map(waiter_json).collect::<Value>(),
    })
}

pub fn waiter_json(waiter: &Waiter) -> Value {
    json!({ "host": waiter.host(), "process": waiter.process(), "function": waiter.function(), "label": waiter.label() })
}
