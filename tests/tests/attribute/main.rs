//! The attribute, as a user writes it. These files also show that its output passes pedantic clippy.

#![warn(clippy::pedantic)]

mod constants;
mod escapes;
mod expressions;
mod hygiene;
mod isolation;
mod keys;
mod lock_delay;
mod options;
mod shapes;
mod temporaries;

use std::sync::LazyLock;

use lockattr::Client;

/// Each test uses keys of its own.
static LOCKS: LazyLock<Client> = LazyLock::new(Client::in_memory);

type Result<T> = std::result::Result<T, lockattr::LockError>;

async fn held(client: &Client) -> Vec<String> {
    client.list().await.unwrap().iter().map(|info| info.key().to_owned()).collect()
}
