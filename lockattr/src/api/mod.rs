pub(crate) mod builder;
pub(crate) mod client;
pub(crate) mod guard;
pub(crate) mod lease;
pub(crate) mod lock;
