//! Faults on one server: broken connections, dead and frozen processes, runtimes that end.

mod connection;
mod defaults;
mod extensions;
mod forks;
mod format;
mod processes;
mod restarts;
mod roles;
mod runtimes;
mod server;
mod slow;
mod waiters;
