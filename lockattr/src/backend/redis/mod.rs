#[cfg(test)]
mod model_test;
pub(crate) mod native;
pub(crate) mod quorum;
pub(crate) mod redisson;
mod reply;
pub(crate) mod transport;

#[cfg(test)]
use super::Memory;
use super::{Answer, Backend, Key, Kind, Limit, Native, Pending, Standing, Terms, Ticket};
