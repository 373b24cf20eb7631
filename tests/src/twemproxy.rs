//! twemproxy over three shards.

use std::fs::File;
use std::net::TcpStream;
use std::process::Command;

use crate::server::reserve_port;
use crate::{Process, Server, until};

pub struct Twemproxy {
    pub shards: Vec<Server>,
    port: u16,
    _process: Process,
    _reservations: [File; 2],
}

impl Twemproxy {
    pub fn start() -> Self {
        let shards: Vec<_> = (0..3).map(|_| Server::start()).collect();
        let [(port, first), (statistics, second)] = [(); 2].map(|()| reserve_port());
        let servers: String =
            shards.iter().map(|shard| format!("    - 127.0.0.1:{}:1\n", shard.port)).collect();
        let [config, log] = ["proxy.yml", "proxy.log"].map(|name| shards[0].directory().join(name));
        std::fs::write(&config, format!("locks:\n  listen: 127.0.0.1:{port}\n  redis: true\n  hash: murmur\n  servers:\n{servers}")).unwrap();
        // Debian puts it in /usr/sbin, which only root has on its path.
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default());
        let mut command = Command::new("nutcracker");
        command
            .env("PATH", path)
            .args(["-a", "127.0.0.1", "-s", &statistics.to_string(), "-c"])
            .arg(config)
            .arg("-o")
            .arg(log);
        let process = Process::spawn(&mut command);
        until("twemproxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { shards, port, _process: process, _reservations: [first, second] }
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}
