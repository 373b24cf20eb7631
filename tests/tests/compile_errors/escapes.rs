use std::pin::Pin;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, Stream, empty};
use lockattr::distributed_lock;
use sqlx::{PgPool, PgTransaction, Postgres};
use tokio_postgres::Transaction;

struct DatabaseTransaction;
type Tx<'a> = PgTransaction<'a>;

#[distributed_lock(key = "k")]
async fn shared(tx: &Transaction<'_>) -> Result<()> {
    Ok(())
}

#[distributed_lock(key = "k", guard = lock)]
async fn exclusive(tx: &mut sqlx::Transaction<'_, Postgres>) -> Result<()> {
    Ok(())
}

#[distributed_lock(key = "k")]
async fn optional(tx: Option<&mut Tx<'_>>) -> Result<()> {
    Ok(())
}

#[distributed_lock(key = "k")]
async fn sea_orm(tx: &DatabaseTransaction) -> Result<()> {
    Ok(())
}

#[distributed_lock(key = "k")]
async fn counted(tx: Arc<DatabaseTransaction>) -> Result<()> {
    Ok(())
}

#[distributed_lock(key = "k", blocking = true)]
fn elided(tx: &tokio_postgres::Transaction) -> Result<()> {
    Ok(())
}

#[distributed_lock(key = "k", guard = lock)]
async fn begun(pool: &PgPool) -> Result<(u8, PgTransaction<'static>)> {
    Ok((1, pool.begin().await?))
}

#[distributed_lock(key = "k")]
async fn future() -> Result<impl Future<Output = ()>> {
    Ok(async {})
}

#[distributed_lock(key = "k")]
async fn boxed() -> Result<Option<BoxFuture<'static, ()>>> {
    Ok(None)
}

#[distributed_lock(key = "k")]
async fn generic<F>(work: F) -> Result<F>
where
    F: Future,
{
    Ok(work)
}

#[distributed_lock(key = "k")]
async fn stream() -> Result<Pin<Box<dyn Send + Stream<Item = u8>>>> {
    Ok(Box::pin(empty()))
}

#[distributed_lock(key = "k")]
fn boxed_by_hand() -> BoxFuture<'static, Result<Option<BoxStream<'static, u8>>>> {
    Box::pin(async move { Ok(None) })
}

#[async_trait::async_trait]
trait Shop {
    type RowStream: Default + Send;

    #[distributed_lock(key = "k")]
    async fn borrows(&self, tx: &mut PgTransaction<'_>) -> Result<()> {
        Ok(())
    }

    #[distributed_lock(key = "k")]
    async fn streams(&self) -> Result<Self::RowStream> {
        Ok(Default::default())
    }
}

fn main() {}
