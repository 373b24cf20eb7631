//! A measure of time that slows down with the clients that it is compared with.

use lockattr::{Client, Guard};
use tokio::task::JoinHandle;

use crate::{Server, eventually, has_waiters, ms};

/// One waiter on a server of its own, which gets no wake-ups and so polls at a `retry` of 100 ms.
pub struct Metronome {
    waiter: JoinHandle<()>,
    _guard: Guard,
    server: Server,
}

impl Metronome {
    pub async fn start() -> Self {
        let server = Server::start();
        let client = Client::open(&format!("{}&protocol=resp2", server.unprefixed_url())).unwrap();
        let guard = client.lock("k").acquire().await.unwrap();
        let call = client.lock("k").retry(ms(100)).wait_forever().run(async {});
        let waiter = tokio::spawn(async { call.await.unwrap() });
        has_waiters(&client, "k", 1).await;
        Self { waiter, _guard: guard, server }
    }

    /// By how much `counter` grows while the waiter polls ten times.
    pub async fn growth_in_ten_polls(&self, counter: impl Fn() -> u64) -> u64 {
        let (before, polls) = (counter(), self.server.scripts_run());
        eventually!("it has polled ten times", self.server.scripts_run() >= polls + 10);
        counter() - before
    }
}

impl Drop for Metronome {
    fn drop(&mut self) {
        self.waiter.abort();
    }
}
