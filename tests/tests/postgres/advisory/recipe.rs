use lockattr::Client;

/// The number that the old release gives to `pg_advisory_lock`.
const OLD_LOCK: i64 = 7;

#[lockattr::distributed_lock(key = "scheduler", ttl = "10s", wait = "forever", client = locks)]
pub async fn lead(locks: &Client, database: &str, work: impl Future) -> anyhow::Result<()> {
    // A session of its own, so that the advisory lock ends with this call.
    let (session, connection) = tokio_postgres::connect(database, tokio_postgres::NoTls).await?;
    let under_both = async {
        session.execute("SELECT pg_advisory_lock($1)", &[&OLD_LOCK]).await?;
        work.await;
        Ok(())
    };
    tokio::select! {
        biased;
        _ = connection => anyhow::bail!("the advisory lock has ended with its session"),
        outcome = under_both => outcome,
    }
}
