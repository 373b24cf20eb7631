//! Locks in Redis, as three stores over one transport.
//!
//! `native` is our own format, with a queue. `redisson` is that library's, and `quorum` votes among
//! independent native servers. Each request is one command or one call of a script in `scripts/`,
//! whose arguments and replies `wire` writes and reads.

mod boards;
#[cfg(test)]
pub(super) mod model_test;
mod native;
mod probe;
mod quorum;
mod redisson;
mod transport;
mod wire;

use std::sync::Arc;

use super::remote::{Lines, Remote};
use super::{Backend, Protocol, Settings};
use crate::types::error::{LockError, Result};
use crate::types::token::Mint;
use native::Native;
use quorum::Quorum;
use redisson::Redisson;
use transport::Plan;

pub(super) fn open(settings: &mut Settings, mint: &Arc<Mint>) -> Result<Arc<dyn Backend>> {
    let (lines, mut plans) = (Arc::<Lines>::default(), Plan::all(settings)?);
    if settings.is_quorum {
        return Ok(Remote::new(Quorum::new(plans, settings, mint, &lines)?, lines, settings, mint));
    }
    let plan = plans.pop().ok_or_else(|| LockError::config("there is no URL"))?;
    Ok(match settings.protocol {
        Protocol::Native => {
            Remote::new(Native::new(plan, settings, mint, lines.clone()), lines, settings, mint)
        }
        Protocol::Redisson => {
            Remote::new(Redisson::new(plan, settings, lines.clone()), lines, settings, mint)
        }
    })
}
