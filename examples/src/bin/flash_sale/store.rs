//! Stands in for a database. The stock is kept apart from the lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use redis::AsyncCommands;
use tokio::time::sleep;
#[cfg(feature = "postgres")]
use tokio_postgres::types::Type;

#[derive(Clone)]
pub enum Store {
    Memory(Arc<AtomicU32>),
    Redis(redis::aio::MultiplexedConnection),
    #[cfg(feature = "postgres")]
    Postgres(Arc<tokio_postgres::Client>),
}

impl Store {
    pub async fn open(url: Option<&str>) -> Result<Self> {
        let Some(url) = url else { return Ok(Self::Memory(Arc::default())) };
        #[cfg(feature = "postgres")]
        if url.starts_with("postgres") {
            let database = lockattr_examples::database(url).await?;
            let table = "CREATE TABLE IF NOT EXISTS lockattr_example_stock (sku text PRIMARY KEY, units bigint)";
            database.batch_execute(table).await?;
            return Ok(Self::Postgres(Arc::new(database)));
        }
        let client =
            redis::Client::open(url).context("the stock needs the URL of one Redis server")?;
        Ok(Self::Redis(client.get_multiplexed_async_connection().await?))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Memory(_) => "memory",
            Self::Redis(_) => "Redis",
            #[cfg(feature = "postgres")]
            Self::Postgres(_) => "PostgreSQL",
        }
    }

    pub async fn get(&mut self, sku: &str) -> Result<u32> {
        match self {
            Self::Redis(redis) => Ok(redis.get(format!("units:{sku}")).await?),
            Self::Memory(units) => {
                let left = units.load(Ordering::SeqCst);
                sleep(Duration::from_millis(1)).await;
                Ok(left)
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(database) => {
                let read = "SELECT units FROM lockattr_example_stock WHERE sku = $1";
                let row = database.query_typed_one(read, &[(&sku, Type::TEXT)]).await?;
                Ok(row.get::<_, i64>(0).try_into()?)
            }
        }
    }

    pub async fn set(&mut self, sku: &str, left: u32) -> Result<()> {
        match self {
            Self::Redis(redis) => redis.set_ex(format!("units:{sku}"), left, 60).await?,
            Self::Memory(units) => units.store(left, Ordering::SeqCst),
            #[cfg(feature = "postgres")]
            Self::Postgres(database) => {
                let write = "INSERT INTO lockattr_example_stock VALUES ($1, $2) ON CONFLICT (sku) DO UPDATE SET units = $2";
                database
                    .query_typed(write, &[(&sku, Type::TEXT), (&i64::from(left), Type::INT8)])
                    .await?;
            }
        }
        Ok(())
    }
}
