//! What the short examples share.

use clap::Parser;
use lockattr::{Client, LockError};

#[derive(Parser)]
struct Args {
    /// Where the locks live, such as `redis://127.0.0.1:6379`. By default, in memory.
    #[arg(long, env = "LOCKATTR_URL", hide_env_values = true)]
    url: Option<String>,
}

/// The client that `--url` names, which also becomes the default client.
///
/// # Errors
///
/// If the URL is bad, or the server cannot be reached.
pub async fn connect() -> Result<Client, LockError> {
    let url = Args::parse().url.unwrap_or_else(|| {
        println!("Using the in-memory backend. Pass --url redis://... for Redis.");
        "memory://".into()
    });
    let client = Client::builder(url).prefix("lockattr-example:").build()?;
    client.ping().await?;
    lockattr::init(client.clone())?;
    Ok(client)
}

/// A connection for an example's own tables, without TLS.
///
/// # Errors
///
/// If the URL is bad, or the server cannot be reached.
#[cfg(feature = "postgres")]
pub async fn database(url: &str) -> Result<tokio_postgres::Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}
