//! The option `lock_delay`, and the test for an `Err` that the delay depends on.

use std::future::pending;
use std::time::Duration;

use lockattr::{Client, distributed_lock};
use lockattr_tests::ms;
use tokio::time::{Instant, sleep, timeout};

use crate::{Result, held};

async fn time_until_free(client: &Client) -> Duration {
    let start = Instant::now();
    client.lock("k").wait_forever().run(async {}).await.unwrap();
    start.elapsed()
}

#[tokio::test(start_paused = true)]
async fn the_option_sets_the_delay_after_a_cancellation() {
    #[distributed_lock(key = "k", client = client, lock_delay = "2s")]
    async fn long(client: &Client) -> Result<()> {
        pending().await
    }
    #[distributed_lock(key = "k", client = client, lock_delay = "0s")]
    async fn none(client: &Client) -> Result<()> {
        pending().await
    }
    let client = Client::in_memory();
    timeout(ms(10), long(&client)).await.unwrap_err();
    assert_eq!(time_until_free(&client).await, ms(2000));
    timeout(ms(10), none(&client)).await.unwrap_err();
    assert_eq!(time_until_free(&client).await, ms(0));
}

#[tokio::test(start_paused = true)]
async fn only_an_error_after_a_long_wait_starts_it() {
    #[distributed_lock(key = "k", client = client)]
    async fn plain(client: &Client, work: Duration) -> anyhow::Result<()> {
        Ok(timeout(ms(200), sleep(work)).await?)
    }
    #[distributed_lock(key = "k", client = client, on_cancel = "finish")]
    async fn finishing(client: Client) -> anyhow::Result<()> {
        Ok(timeout(ms(200), pending()).await?)
    }
    let client = Client::in_memory();
    plain(&client, ms(150)).await.unwrap();
    assert_eq!(time_until_free(&client).await, ms(0));
    plain(&client, ms(999)).await.unwrap_err();
    assert_eq!(time_until_free(&client).await, ms(650));
    finishing(client.clone()).await.unwrap_err();
    assert_eq!(time_until_free(&client).await, ms(650));
}

#[tokio::test]
async fn a_blocking_body_counts_as_one_wait() {
    #[distributed_lock(key = "k", client = client, blocking = true, lock_delay = "1m")]
    fn call(client: &Client) -> anyhow::Result<()> {
        std::thread::sleep(ms(100));
        anyhow::bail!("timed out")
    }
    let client = Client::in_memory();
    call(&client).unwrap_err();
    assert_eq!(held(&client).await, ["k"]);
}

#[tokio::test]
async fn the_test_for_an_error_takes_any_return_type() {
    #[distributed_lock(key = "k", client = client, on_error = |_| 0)]
    async fn opaque(client: &Client) -> impl Into<i32> {
        1
    }
    #[distributed_lock(key = "k", client = client, on_cancel = "finish", on_error = |_| T::default())]
    async fn generic<T: Default + Send + 'static>(client: Client, value: T) -> T {
        value
    }
    #[distributed_lock(key = "k", client = client, blocking = true, on_error = |_| "")]
    fn borrowed<'a>(client: &Client, text: &'a str) -> &'a str {
        text
    }
    let client = Client::in_memory();
    assert_eq!(opaque(&client).await.into(), 1);
    assert_eq!(generic(client.clone(), 2).await, 2);
    assert_eq!(borrowed(&client, "a"), "a");
}
