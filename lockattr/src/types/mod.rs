pub(crate) mod error;
pub(crate) mod info;
pub(crate) mod telemetry;
pub(crate) mod token;
pub(crate) mod util;
