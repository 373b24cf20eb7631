pub(crate) mod acquire;
pub(crate) mod entry;
pub(crate) mod reentry;
pub(crate) mod request;
