//! Faults on one server: broken connections, dead and frozen processes, runtimes that end.

mod connection;
mod format;
mod processes;
mod runtimes;
mod server;
mod waiters;

use lockattr_tests::{Proxy, Server};

fn proxied() -> (Server, Proxy) {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    (server, proxy)
}
