//! Signatures that resemble work which escapes the lock, and are sound. The others are in `compile_errors`.

use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, stream};
use lockattr::{Client, Retained, distributed_lock};
use sqlx::{PgPool, PgTransaction};

use crate::{LOCKS, Result, held};

#[tokio::test]
async fn a_payment_may_be_named_transaction() {
    #[derive(Clone, Debug, PartialEq)]
    struct Transaction(u32);

    #[distributed_lock(key = "payment", client = LOCKS)]
    async fn pay(owned: Transaction, borrowed: &mut Transaction) -> Result<Vec<Transaction>> {
        Ok(vec![owned, borrowed.clone()])
    }
    let paid = pay(Transaction(1), &mut Transaction(2)).await.unwrap();
    assert_eq!(paid, [Transaction(1), Transaction(2)]);
}

#[tokio::test]
async fn a_stream_that_retains_the_lock_holds_it_until_it_is_dropped() {
    #[distributed_lock(key = "rows", client = client, guard = lock)]
    async fn rows(client: &Client) -> Result<impl Stream<Item = bool> + use<>> {
        let retained = lock.retain();
        Ok(stream::iter(0..2).map(move |_| retained.is_held()))
    }
    let client = Client::in_memory();
    let rows = rows(&client).await.unwrap();
    assert_eq!(held(&client).await, ["rows"]);
    assert_eq!(rows.collect::<Vec<_>>().await, [true, true]);
    client.lock("rows").run(async {}).await.unwrap();
}

#[expect(dead_code, reason = "these only have to compile")]
mod compiles {
    use super::{BoxFuture, PgPool, PgTransaction, Result, Retained, distributed_lock};

    #[distributed_lock(key = "k")]
    async fn commits(transaction: PgTransaction<'_>) -> anyhow::Result<()> {
        Ok(transaction.commit().await?)
    }

    #[distributed_lock(key = "k", guard = lock)]
    async fn begins(pool: &PgPool) -> anyhow::Result<(PgTransaction<'static>, Retained)> {
        Ok((pool.begin().await?, lock.retain()))
    }

    #[distributed_lock(key = "k")]
    async fn lends(
        pool: &PgPool,
        work: &impl for<'a> Fn(&'a mut PgTransaction<'_>) -> BoxFuture<'a, ()>,
    ) -> anyhow::Result<()> {
        let mut transaction = pool.begin().await?;
        work(&mut transaction).await;
        Ok(transaction.commit().await?)
    }

    #[distributed_lock(key = "k")]
    async fn awaits<F: Future>(work: F) -> Result<F::Output> {
        Ok(work.await)
    }

    #[distributed_lock(key = "k")]
    async fn connects() -> std::io::Result<tokio::net::TcpStream> {
        tokio::net::TcpStream::connect("").await
    }

    #[distributed_lock(key = "k")]
    fn boxed_by_hand(text: &str) -> BoxFuture<'_, anyhow::Result<u8>> {
        Box::pin(async move { Ok(text.parse()?) })
    }

    #[distributed_lock(key = "k")]
    fn opaque_by_hand(text: &str) -> impl Future<Output = anyhow::Result<u8>> {
        Box::pin(async move { Ok(text.parse()?) })
    }
}
