//! One `redis-server` on a free loopback port. `LOCKATTR_TEST_SERVER` names another binary.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use lockattr::Client;
use redis::{FromRedisValue, InfoDict, RedisResult};
use tempfile::TempDir;

use crate::{Process, ms, unprefixed, until};

pub struct Server {
    process: Process,
    pub port: u16,
    directory: TempDir,
    arguments: Vec<String>,
    _reservation: File,
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is lines of `redis.conf`, in which `PORT` stands for the port.
    pub fn with(config: &str) -> Self {
        Self::launch(config, &[])
    }

    /// One node that has every slot, as some services put behind a plain address.
    pub fn one_node_cluster(config: &str) -> Self {
        let server = Self::with(&format!("cluster-enabled yes\n{config}"));
        let slots: Vec<String> = (0..16384).map(|slot| slot.to_string()).collect();
        server.run(
            &["CLUSTER", "ADDSLOTS"]
                .into_iter()
                .chain(slots.iter().map(String::as_str))
                .collect::<Vec<_>>(),
        );
        until("it serves them", || {
            server.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
        });
        server
    }

    pub(crate) fn launch(config: &str, arguments: &[&str]) -> Self {
        let (port, reservation) = reserve_port();
        let directory = tempfile::tempdir().unwrap();
        let data = if arguments.is_empty() {
            "save \"\"\nrepl-diskless-sync yes\nrepl-diskless-sync-delay 0\nrepl-diskless-load swapdb\n"
        } else {
            ""
        };
        let config = format!("bind 127.0.0.1\nport PORT\nlogfile log\n{data}{config}\n")
            .replace("PORT", &port.to_string());
        std::fs::write(directory.path().join("redis.conf"), config).unwrap();
        let arguments: Vec<String> = arguments.iter().map(ToString::to_string).collect();
        let process = spawn(directory.path(), &arguments, port);
        Self { process, port, directory, arguments, _reservation: reservation }
    }

    /// Starts a replica, and waits until it acknowledges writes.
    pub fn replica(&self) -> Self {
        let before = self.replicas();
        let replica = Self::with(&format!("replicaof 127.0.0.1 {}", self.port));
        until("the replica is online", || self.replicas() > before);
        self.await_acknowledgements(before + 1);
        replica
    }

    pub fn replicas(&self) -> usize {
        self.query::<String>(&["INFO", "replication"]).matches("state=online").count()
    }

    pub fn await_acknowledgements(&self, replicas: usize) {
        until("the replicas acknowledge", || {
            let mut pipeline = redis::pipe();
            pipeline.publish("probe", "").ignore().cmd("WAIT").arg(replicas).arg(100);
            self.connect()
                .and_then(|mut connection| pipeline.query::<(usize,)>(&mut connection))
                .is_ok_and(|(count,)| count >= replicas)
        });
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> Client {
        unprefixed(self.url()).build().unwrap()
    }

    /// The URL of [`client`](Self::client), for another process.
    pub fn unprefixed_url(&self) -> String {
        format!("{}?prefix=", self.url())
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// # Errors
    ///
    /// If the server is down or frozen.
    pub fn connect(&self) -> RedisResult<redis::Connection> {
        let connection = redis::Client::open(self.url())?.get_connection_with_timeout(ms(5000))?;
        connection.set_read_timeout(Some(ms(10_000)))?;
        Ok(connection)
    }

    /// # Errors
    ///
    /// If the server is down, or refuses the command.
    pub fn try_query<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connect()?)
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_query(words).unwrap_or_else(|error| panic!("{words:?}: {error}"))
    }

    #[track_caller]
    pub fn run(&self, words: &[&str]) {
        self.query::<redis::Value>(words);
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.query(&["GET", key])
    }

    pub fn keys(&self) -> Vec<String> {
        self.query(&["KEYS", "*"])
    }

    pub fn info<T: FromRedisValue>(&self, field: &str) -> Option<T> {
        self.try_query::<InfoDict>(&["INFO", "all"]).ok()?.get(field)
    }

    /// How often a command has run, inside scripts too.
    pub fn calls(&self, command: &str) -> u64 {
        let line = self.info::<String>(&format!("cmdstat_{command}")).unwrap_or_default();
        line.split(['=', ',']).nth(1).map_or(0, |count| count.parse().unwrap())
    }

    pub fn scripts_run(&self) -> u64 {
        self.calls("eval") + self.calls("evalsha")
    }

    pub fn cpu_seconds(&self) -> f64 {
        ["used_cpu_sys", "used_cpu_user"].iter().filter_map(|field| self.info::<f64>(field)).sum()
    }

    pub fn is_primary(&self) -> bool {
        self.info::<String>("role").as_deref() == Some("master")
    }

    pub fn major_version(&self) -> u32 {
        self.info::<String>("redis_version").unwrap().split('.').next().unwrap().parse().unwrap()
    }

    pub fn freeze(&self) {
        self.process.freeze();
    }

    pub fn thaw(&self) {
        self.process.thaw();
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Adds lines to its configuration, and restarts it.
    pub fn restart_with(&mut self, config: &str) {
        self.kill();
        let file = self.directory().join("redis.conf");
        let old = std::fs::read_to_string(&file).unwrap();
        std::fs::write(
            file,
            format!("{old}\n{}\n", config.replace("PORT", &self.port.to_string())),
        )
        .unwrap();
        self.restart();
    }

    /// Kills it if need be, and starts it on the same port with whatever it had saved.
    pub fn restart(&mut self) {
        self.kill();
        self.process = spawn(self.directory.path(), &self.arguments, self.port);
    }
}

fn spawn(directory: &Path, arguments: &[String], port: u16) -> Process {
    let binary = std::env::var("LOCKATTR_TEST_SERVER").unwrap_or_else(|_| "redis-server".into());
    let mut process = Process::spawn(
        Command::new(binary)
            .arg(directory.join("redis.conf"))
            .args(arguments)
            .current_dir(directory),
    );
    until("the server listens", || {
        assert!(
            !process.has_ended(),
            "the server ended: {:?}",
            std::fs::read_to_string(directory.join("log"))
        );
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    process
}

/// A port below the range of outgoing connections, so that a restart finds it free. The file lock
/// keeps other tests off it. A cluster node also listens 10,000 above.
pub(crate) fn reserve_port() -> (u16, File) {
    let directory = std::env::temp_dir()
        .join(format!("lockattr-ports-{}", std::env::var("USER").unwrap_or_default()));
    std::fs::create_dir_all(&directory).unwrap();
    loop {
        let port = fastrand::u16(12_000..14_000);
        let file = File::create(directory.join(port.to_string())).unwrap();
        let is_unused = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
        if file.try_lock().is_ok() && is_unused(port) && is_unused(port + 10_000) {
            return (port, file);
        }
    }
}
