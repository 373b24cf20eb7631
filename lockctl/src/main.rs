//! Shows, releases and takes locks from the shell.

mod answer;
mod blockers;
mod doctor;
mod locks;
#[cfg(unix)]
mod run;
mod text;
mod waits;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use lockattr::postgres::SCHEMA;
use lockattr::{Client, ClientBuilder, Protocol};
use serde_json::json;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use answer::Answer;

const NO_SCHEMA: &str = "no locks: this database has no schema `lockattr`\n";

/// Shows, releases and takes locks. Exits with 1 if the key or token is not held, and 2 on an error.
#[derive(Parser)]
#[command(name = "lockctl", version)]
struct Args {
    /// Where the locks live. Give it once for each server of a quorum.
    #[arg(long, global = true, env = "LOCKATTR_URL", hide_env_values = true)]
    url: Vec<String>,
    /// The prefix that the services' clients use, if the URL has none. Keys are given and shown without it.
    #[arg(long, global = true)]
    prefix: Option<String>,
    /// Use locks in Redisson's format.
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
    /// List the locks, longest held first. It scans each shard.
    List {
        /// Only keys that match, where `*` is any text and `?` any character.
        #[arg(default_value = "*")]
        pattern: String,
    },
    /// Show who holds a lock, and who waits for it.
    Show { key: String },
    /// Take a lock from its holders, and give it to the next waiter. Refuses any other key.
    Release {
        key: String,
        /// Remove only the holder with this token, which `show` prints.
        #[arg(long)]
        token: Option<String>,
    },
    /// Show the calls that hold one lock and wait for another, and any cycle among them.
    Deadlocks,
    /// Show the open transactions in PostgreSQL that hold up others, and how to end each.
    ///
    /// If the locks are in Redis, give it the URL of the database that calls `lockattr.verify`.
    Blockers,
    /// Check the server, and say what its settings mean for safety.
    Doctor,
    /// Print the SQL that creates or upgrades the schema `lockattr` in PostgreSQL.
    Schema,
    /// Run a command under a lock.
    ///
    /// Exits with the command's status, 75 if the lock is busy, 76 if it was lost, 124 at --max-hold,
    /// 126 if the command cannot be run, and 127 if it is not found.
    #[cfg(unix)]
    Run(run::Job),
    #[cfg(unix)]
    #[command(hide = true)]
    Guard,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    print_warnings();
    ExitCode::from(obey(Args::parse()).await.unwrap_or_else(|error| {
        text::print_error(error);
        2
    }))
}

/// Prints the library's warnings about a URL's options and about unconfirmed releases.
/// The commands report other trouble in their own words.
fn print_warnings() {
    let sources = ["lockattr::backend::postgres", "lockattr::call::shutdown"];
    let printer =
        tracing_subscriber::fmt().without_time().with_target(false).log_internal_errors(false);
    let filter = Targets::new().with_targets(sources.map(|source| (source, Level::WARN)));
    printer.with_writer(std::io::stderr).finish().with(filter).init();
}

async fn obey(args: Args) -> Result<u8> {
    let answer = match &args.command {
        Command::List { .. } | Command::Deadlocks if args.lacks_schema().await? => {
            Answer { status: 0, json: json!([]), text: NO_SCHEMA.into() }
        }
        Command::Show { .. } if args.lacks_schema().await? => {
            Answer { status: 1, json: json!(null), text: NO_SCHEMA.into() }
        }
        Command::List { pattern } => {
            let client = args.client()?;
            blockers::append(locks::list(&client, pattern).await, &client, args.json).await?
        }
        Command::Show { key } => {
            let client = args.client()?;
            blockers::append(locks::show(&client, key).await, &client, args.json).await?
        }
        Command::Release { key, token } => {
            let client = args.client()?;
            let released = locks::release(&client, key, token.as_deref()).await;
            blockers::append(released, &client, args.json).await?
        }
        Command::Deadlocks => waits::report(&args.client()?).await?,
        Command::Blockers if !args.is_postgres() => {
            anyhow::bail!(
                "`blockers` looks in PostgreSQL: give --url the database that has the data"
            )
        }
        Command::Blockers => blockers::report(&args.client()?).await?,
        Command::Doctor => doctor::examine(&args.client()?).await,
        Command::Schema => Answer { status: 0, json: SCHEMA.into(), text: SCHEMA.into() },
        #[cfg(unix)]
        Command::Run(job) => return job.run(&args.client()?).await,
        #[cfg(unix)]
        Command::Guard => return Ok(run::guard()),
    };
    let output = if args.json {
        text::escape_controls(&answer.json.to_string()) + "\n"
    } else {
        answer.text
    };
    match std::io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(answer.status),
    }
}

impl Args {
    fn is_postgres(&self) -> bool {
        self.url.iter().all(|url| url.trim().starts_with("postgres"))
    }

    async fn lacks_schema(&self) -> Result<bool> {
        Ok(self.is_postgres() && doctor::has_setting(&self.client()?, "has_schema:false").await)
    }

    fn client(&self) -> Result<Client> {
        let builder = match &self.url[..] {
            [] => anyhow::bail!("name the server with --url or LOCKATTR_URL"),
            [url] => Client::builder(url),
            urls => Client::quorum_builder(urls),
        };
        let builder = match self.command {
            #[cfg(unix)]
            Command::Run(_) => builder,
            Command::Release { .. } => builder,
            _ => lockattr::__tool::without_installing(builder),
        };
        let protocol = if self.redisson { Protocol::Redisson } else { Protocol::Native };
        let client =
            self.prefix.iter().fold(builder, ClientBuilder::prefix).protocol(protocol).build()?;
        anyhow::ensure!(
            !lockattr::__tool::is_in_memory(&client),
            "memory:// lives inside one process, so it would exclude nobody: name a server"
        );
        Ok(client)
    }
}
