//! The client that the attribute uses unless it is given one.

use once_cell::sync::OnceCell;

use super::Client;
use crate::types::error::{LockError, Result};

static DEFAULT: OnceCell<Client> = OnceCell::new();

/// Sets the client that the attribute uses when it has no `client` option. Without this call, that
/// is the one that the environment variable `LOCKATTR_URL` names.
///
/// # Errors
///
/// `Config` if there already is a default client: two would not exclude each other. So too for a
/// client in memory while `LOCKATTR_URL` names a server.
pub fn init(client: Client) -> Result<(), LockError> {
    let names_server = |url: String| !url.trim().to_ascii_lowercase().starts_with("memory:");
    if client.is_in_memory() && url().is_some_and(names_server) {
        return Err(LockError::config(
            "`init` was given a client in memory, which excludes no other process, while LOCKATTR_URL names a server: \
             remove the call, or unset the variable",
        ));
    }
    DEFAULT.set(client).map_err(|_| {
        LockError::config("the default client is already set, by an earlier `init` or by a call that read LOCKATTR_URL")
    })
}

/// The client that the attribute uses when it has no `client` option, as for [`Client::shutdown`].
///
/// # Errors
///
/// `Config` if there was no [`init`], and `LOCKATTR_URL` is missing or bad.
pub fn default_client() -> Result<Client, LockError> {
    #[cfg(feature = "testing")]
    if let Some(client) = super::testing::isolated_client() {
        return Ok(client);
    }
    DEFAULT
        .get_or_try_init(|| match url() {
            Some(url) => Client::open(&url).map_err(|error| {
                error.reworded(error.kind(), format!("LOCKATTR_URL: {}", error.cause()))
            }),
            None => Err(LockError::config(
                "there is no client: call `lockattr::init`, or set LOCKATTR_URL",
            )),
        })
        .cloned()
}

fn url() -> Option<String> {
    let url = std::env::var_os("LOCKATTR_URL").filter(|url| !url.is_empty())?;
    Some(url.to_string_lossy().into_owned())
}
