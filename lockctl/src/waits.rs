//! `deadlocks`: who waits for whom.

use anyhow::Result;
use lockattr::__tool::{Blocked, blocked_calls};
use lockattr::Client;
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::locks::{lock_json, waiter_json};

pub async fn report(client: &Client) -> Result<Answer> {
    let mut calls = blocked_calls(client).await?;
    calls.sort_by_key(|call| !call.is_deadlocked);
    let json = |call: &Blocked| {
        json!({
            "waiter": waiter_json(&call.waiter),
            "holds": call.holds,
            "wants": call.wants.iter().map(lock_json).collect::<Value>(),
            "deadlocked": call.is_deadlocked,
        })
    };
    let text = if calls.is_empty() {
        "no call holds one lock and waits for another\n".into()
    } else {
        calls.iter().map(describe).collect()
    };
    Ok(Answer { status: 0, json: calls.iter().map(json).collect(), text })
}

fn describe(call: &Blocked) -> String {
    let mut text =
        format!("{}{}\n", if call.is_deadlocked { "DEADLOCK: " } else { "" }, call.waiter);
    text.extend(call.holds.iter().map(|key| format!("  holds {key:?}\n")));
    for lock in &call.wants {
        text += &format!("  waits for {:?}\n", lock.key());
        text.extend(lock.holders().iter().map(|holder| format!("    held by {holder}\n")));
    }
    text
}
