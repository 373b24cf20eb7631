pub(crate) mod hold;
pub(crate) mod release;
pub(crate) mod watchdog;
