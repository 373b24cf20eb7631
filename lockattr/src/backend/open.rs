//! Chooses the backend that a URL names.

use std::sync::Arc;

use super::memory::Memory;
use super::{Backend, Settings, pasted, redis};
use crate::types::error::{LockError, Result};
use crate::types::token::Mint;

/// What the URL says about the client goes into `settings`.
pub(crate) fn open(settings: &mut Settings, mint: &Arc<Mint>) -> Result<Arc<dyn Backend>> {
    settings.urls.iter().try_for_each(|url| pasted::check(url)).map_err(LockError::config)?;
    if settings.credentials.as_ref().is_some_and(|given| given.password.contains(['\n', '\r'])) {
        return Err(LockError::config(
            "the password has a line break, as from the end of a file: trim it",
        ));
    }
    let url = settings.urls.first().filter(|_| !settings.is_quorum);
    let (scheme, rest) = url.and_then(|url| url.trim().split_once("://")).unwrap_or_default();
    match scheme.to_ascii_lowercase().as_str() {
        // Settings for a server are ignored, so that a test changes only the URL.
        "memory" if rest.is_empty() || rest == "/" => Ok(in_memory(settings)),
        "memory" => {
            Err(LockError::config("memory:// takes no name: share locks by cloning the client"))
        }
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => super::postgres::open(settings, mint),
        #[cfg(not(feature = "postgres"))]
        "postgres" | "postgresql" => Err(LockError::config(
            "postgres:// needs a cargo feature that is off: add `features = [\"postgres\"]` to lockattr",
        )),
        _ => redis::open(settings, mint),
    }
}

pub(crate) fn in_memory(settings: &Settings) -> Arc<dyn Backend> {
    Arc::new(Memory::new(settings.prefix()))
}
