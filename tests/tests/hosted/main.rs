//! What rented servers and proxies do that a plain Redis does not.

mod addresses;
mod credentials;
mod dialects;
mod pasted;
mod ping;
mod timeouts;

use lockattr::Client;
use lockattr_tests::{Server, eventually, has_waiters, soon};

/// Takes a key, and hands it to a waiter.
async fn contend(client: &Client) {
    let guard = client.lock("k").acquire().await.unwrap();
    let both = async {
        tokio::try_join!(
            guard.run(has_waiters(client, "k", 1)),
            client.lock("k").wait_forever().run(async {})
        )
    };
    soon(both).await.unwrap();
}

async fn renews(server: &Server, times: u64) {
    let before = server.calls("pexpire");
    eventually!("it is renewed", server.calls("pexpire") >= before + times);
}
