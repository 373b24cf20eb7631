//! Lists, shows and releases locks.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use lockattr::{Client, Holder, LockInfo, Protocol};
use serde_json::{Value, json};

/// Lists, shows and releases locks. Exits with 1 if the key is not held, and 2 on an error.
#[derive(Parser)]
#[command(name = "lockctl")]
struct Args {
    /// The Redis to look in. Give it once for each server of a quorum.
    #[arg(long, global = true, env = "LOCKATTR_URL", hide_env_values = true)]
    url: Vec<String>,
    /// The prefix that the services' clients use, if the URL has none. Keys are given and shown without it.
    #[arg(long, global = true)]
    prefix: Option<String>,
    /// Look at locks in Redisson's format.
    #[arg(long, global = true)]
    redisson: bool,
    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List every lock, by scanning each shard.
    List,
    /// Show who holds a lock.
    Show { key: String },
    /// Take a lock from its holders, and give it to the next waiter. Refuses any other key.
    Release { key: String },
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Args::parse()).await {
        Ok(found) => ExitCode::from(u8::from(!found)),
        Err(error) => {
            eprintln!("lockctl: {error}");
            ExitCode::from(2)
        }
    }
}

async fn run(args: Args) -> Result<bool> {
    let builder = match &args.url[..] {
        [] => anyhow::bail!("name the Redis with --url or LOCKATTR_URL"),
        [url] => Client::builder(url),
        urls => Client::quorum_builder(urls),
    };
    let protocol = if args.redisson { Protocol::Redisson } else { Protocol::Native };
    let client = args
        .prefix
        .iter()
        .fold(builder, lockattr::ClientBuilder::prefix)
        .protocol(protocol)
        .build()?;

    let not_held = |key: &str| {
        format!(
            "{:?} is not held\n",
            format!("{}{key}", args.prefix.as_deref().unwrap_or_default())
        )
    };
    let (found, value, text) = match args.command {
        Command::List => {
            let locks = client.list().await?;
            let text = if locks.is_empty() {
                "no locks\n".into()
            } else {
                locks.iter().map(describe).collect()
            };
            (true, locks.iter().map(to_json).collect(), text)
        }
        Command::Show { key } => match client.inspect(&key).await? {
            Some(lock) => (true, to_json(&lock), describe(&lock)),
            None => (false, Value::Null, not_held(&key)),
        },
        Command::Release { key } => {
            let released = client.force_release(&key).await?;
            let text = if released { format!("{key:?} is released\n") } else { not_held(&key) };
            (released, json!({ "key": key, "released": released }), text)
        }
    };
    let output = if args.json { escape_controls(&value.to_string()) + "\n" } else { text };
    std::io::stdout().write_all(output.as_bytes())?;
    Ok(found)
}

/// Keys are quoted as Rust strings, so that none can drive the terminal.
fn describe(lock: &LockInfo) -> String {
    let holder = |holder: &Holder| {
        let kind = match holder.permits() {
            None => "read by".into(),
            Some(1) => "held by".into(),
            Some(permits) => format!("1 of {permits} permits held by"),
        };
        let left = holder.time_left().map(|left| format!(", {left:.1?} left")).unwrap_or_default();
        format!("  {kind} {holder}{left}\n")
    };
    format!("{:?}, {} waiting\n", lock.key(), lock.waiters())
        + &lock.holders().iter().map(holder).collect::<String>()
}

fn to_json(lock: &LockInfo) -> Value {
    let holder = |holder: &Holder| {
        json!({
            "token": holder.token(),
            "host": holder.host(),
            "process": holder.process(),
            "function": holder.function(),
            "permits": holder.permits(),
            "time_left_ms": holder.time_left().map(|left| left.as_millis()),
        })
    };
    json!({ "key": lock.key(), "waiters": lock.waiters(), "holders": lock.holders().iter().map(holder).collect::<Value>() })
}

/// JSON leaves DEL and the C1 controls as they are.
fn escape_controls(json: &str) -> String {
    json.chars()
        .map(|c| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() })
        .collect()
}
