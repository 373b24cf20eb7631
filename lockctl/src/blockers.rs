//! `blockers`: the open transactions in PostgreSQL that hold up others, and how to end each.

use anyhow::{Result, anyhow};
use lockattr::__tool::{Blocker, blockers};
use lockattr::{Client, ErrorKind, LockError};
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::text::{escape_controls, span};

pub async fn report(client: &Client) -> Result<Answer> {
    let found = blockers(client).await?;
    let text = if found.is_empty() {
        "no open transaction is in the way\n".into()
    } else {
        found.iter().map(describe).collect()
    };
    Ok(Answer { status: 0, json: found.iter().map(blocker_json).collect(), text })
}

/// Adds any blockers to another command's text, or to an error that they may be the cause of.
/// That command's JSON keeps its shape.
pub async fn append(outcome: Result<Answer>, client: &Client, is_json: bool) -> Result<Answer> {
    // The command's own outcome stands, whether or not this question is answered.
    let section = async || {
        let found = blockers(client).await.unwrap_or_default();
        found.iter().flat_map(|blocker| ["\n".into(), describe(blocker)]).collect::<String>()
    };
    match outcome {
        Ok(answer) if !is_json => Ok(Answer { text: answer.text + &section().await, ..answer }),
        Err(error) if error.downcast_ref().map(LockError::kind) == Some(ErrorKind::Unavailable) => {
            Err(anyhow!("{error:#}{}", section().await.trim_end()))
        }
        other => other,
    }
}

/// One line on who it is.
pub fn headline(blocker: &Blocker) -> String {
    let mut text = match blocker.pid {
        Some(pid) => format!("the transaction of session {pid}"),
        None => "a prepared transaction".into(),
    };
    text += &match blocker.open_for {
        Some(age) => format!(" has been open for {}", span(Some(age))),
        None => " is still open".into(),
    };
    let details = [
        blocker.user.as_ref().map(|user| format!("role {user:?}")),
        blocker.application.as_ref().map(|name| format!("application {name:?}")),
        blocker.address.as_ref().map(|address| format!("from {address}")),
        blocker.state.clone(),
    ];
    let details: Vec<_> = details.into_iter().flatten().collect();
    if details.is_empty() { text } else { format!("{text} ({})", details.join(", ")) }
}

fn describe(blocker: &Blocker) -> String {
    let list = |title: &str, items: Vec<String>| {
        (!items.is_empty()).then(|| format!("  {title} {}", items.join(", ")))
    };
    let cure = match (blocker.pid, &blocker.prepared_as) {
        (Some(pid), _) => Some(format!("SELECT pg_terminate_backend({pid});")),
        (None, name) => name.as_ref().map(|name| format!("ROLLBACK PREPARED {};", literal(name))),
    };
    let lines = [
        Some(headline(blocker)),
        list("it has locks in", blocker.tables.clone()),
        list("on the keys", blocker.keys.iter().map(|key| format!("{key:?}")).collect()),
        list("sessions that wait for it:", blocker.waiting.iter().map(i32::to_string).collect()),
        cure.map(|cure| format!("  if its owner is dead or stuck, end it: {cure}")),
    ];
    lines.iter().flatten().map(|line| escape_controls(line) + "\n").collect()
}

/// An SQL string of the form that also reads the escapes of `escape_controls`.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

fn blocker_json(blocker: &Blocker) -> Value {
    json!({
        "pid": blocker.pid,
        "prepared_as": blocker.prepared_as,
        "user": blocker.user,
        "application": blocker.application,
        "address": blocker.address,
        "state": blocker.state,
        "open_for_ms": blocker.open_for.map(|age| age.as_millis()),
        "tables": blocker.tables,
        "keys": blocker.keys,
        "waiting": blocker.waiting,
    })
}
