//! One PostgreSQL on a free loopback port, and PgBouncer in front of one. Neither runs as root.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid, User};
use tempfile::TempDir;

use crate::server::reserve_port;
use crate::{Process, until};

pub struct Postgres {
    process: Process,
    pub port: u16,
    directory: TempDir,
    _reservation: File,
}

fn stand_in() -> Option<User> {
    Uid::effective().is_root().then(|| User::from_name("nobody").unwrap().unwrap())
}

/// So that the servers can read it.
pub fn give_away(path: &Path) {
    if let Some(user) = stand_in() {
        std::os::unix::fs::chown(path, Some(user.uid.into()), Some(user.gid.into())).unwrap();
    }
}

/// `LOCKATTR_TEST_POSTGRES` names the folder of another version's programs.
fn locate(name: &str) -> PathBuf {
    if let Some(folder) = std::env::var_os("LOCKATTR_TEST_POSTGRES").filter(|_| name != "pgbouncer")
    {
        return Path::new(&folder).join(name);
    }
    // Debian keeps these off the path.
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let mut places: Vec<PathBuf> =
        versions.map(|version| version.path().join("bin").join(name)).collect();
    places.sort();
    places.insert(0, Path::new("/usr/sbin").join(name));
    places.into_iter().rfind(|path| path.exists()).unwrap_or_else(|| name.into())
}

fn program(name: &str, directory: &Path) -> Command {
    let mut command = Command::new(locate(name));
    if let Some(user) = stand_in() {
        command.uid(user.uid.into()).gid(user.gid.into());
    }
    command.current_dir(directory).env("HOME", directory);
    command
}

fn private_directory() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    give_away(directory.path());
    directory
}

impl Postgres {
    /// It survives a crash of its own, though not of the machine.
    pub fn start() -> Self {
        Self::with("fsync = off")
    }

    /// `config` is lines of `postgresql.conf`. The user `postgres` needs no password, and others do.
    pub fn with(config: &str) -> Self {
        let directory = private_directory();
        let made = program("initdb", directory.path())
            .args(["-D", "data", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync"])
            .output();
        assert!(made.as_ref().is_ok_and(|made| made.status.success()), "initdb failed: {made:?}");
        let rules = "host all,replication postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
        fs::write(directory.path().join("data/pg_hba.conf"), rules).unwrap();
        let common = "listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\nmax_connections = 300\nshared_buffers = 64MB";
        fs::write(directory.path().join("data/postgresql.conf"), format!("{common}\n{config}\n"))
            .unwrap();
        Self::launch(directory)
    }

    fn launch(directory: TempDir) -> Self {
        let (port, reservation) = reserve_port();
        let server = Self {
            process: spawn(directory.path(), port),
            port,
            directory,
            _reservation: reservation,
        };
        server.await_start();
        server
    }

    fn await_start(&self) {
        until("PostgreSQL answers", || self.try_query("SELECT 1").is_ok());
    }

    /// Starts a standby that every commit then waits for.
    pub fn synchronous_standby(&self) -> Self {
        let directory = private_directory();
        let mut copy = program("pg_basebackup", directory.path());
        let copied = copy
            .args(["-D", "data", "-R", "-c", "fast", "--no-sync", "-d", &self.url()])
            .output()
            .unwrap();
        assert!(copied.status.success(), "{copied:?}");
        let standby = Self::launch(directory);
        self.set("synchronous_standby_names", "*");
        until("commits wait for it", || {
            self.query("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'") == "1"
        });
        standby
    }

    /// Starts a reader of changes, as Debezium is. The server needs `wal_level = logical`.
    pub fn logical_reader(&self) -> Process {
        self.query("SELECT pg_create_logical_replication_slot('reader', 'test_decoding')");
        let mut reader = program("pg_recvlogical", self.directory.path());
        reader.args(["--start", "-S", "reader", "-f", "changes", "-F", "1", "-s", "1"]);
        let reader = Process::spawn(reader.args(["-d", &self.url()]));
        until("it reads", || {
            let readers = "pg_stat_replication JOIN pg_replication_slots ON pid = active_pid";
            self.query(&format!("SELECT state FROM {readers}")) == "streaming"
        });
        reader
    }

    /// Runs `pg_dump`, `pg_restore` or the like on this server, in a directory of its own.
    #[track_caller]
    pub fn tool(&self, name: &str, arguments: &[&str]) {
        let mut tool = program(name, self.directory.path());
        let output = tool.args(["-d", &self.url()]).args(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    /// A psql that stays connected, so that it can keep a transaction open.
    pub fn session(&self) -> Session {
        let mut psql = program("psql", self.directory.path());
        let psql = psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-d", &self.url()]);
        let mut session = Session { psql: Process::spawn(psql), pid: 0 };
        session.pid = session.query("SELECT pg_backend_pid()").parse().unwrap();
        session
    }

    /// Makes each flush of the log take that long, as on a rented disk. `None` turns flushes off.
    pub fn set_flush(&self, flush: Option<std::time::Duration>) {
        self.set("commit_siblings", "0");
        self.set("commit_delay", &flush.unwrap_or_default().as_micros().to_string());
        self.set("fsync", if flush.is_some() { "on" } else { "off" });
    }

    pub fn promote(&self) {
        assert_eq!(self.query("SELECT pg_promote()"), "t");
    }

    pub fn set(&self, name: &str, value: &str) {
        self.query(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.query("SELECT pg_reload_conf()");
        until("the setting applies", || self.query(&format!("SHOW {name}")) == value);
    }

    pub fn url(&self) -> String {
        Self::url_at(self.port)
    }

    pub fn url_at(port: u16) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/postgres")
    }

    pub fn client(&self) -> lockattr::Client {
        lockattr::Client::open(&self.url()).unwrap()
    }

    /// # Errors
    ///
    /// With the server's message.
    pub fn try_query(&self, sql: &str) -> Result<String, String> {
        self.psql(&self.url(), sql)
    }

    /// Runs this server's psql on any URL.
    ///
    /// # Errors
    ///
    /// With psql's message.
    pub fn psql(&self, url: &str, sql: &str) -> Result<String, String> {
        let output = program("psql", self.directory.path())
            .args(["-XqAtw", "-d", url, &format!("--command={sql}")])
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.try_query(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// One line for each row of a lock, a holder or a waiter.
    pub fn keys(&self) -> Vec<String> {
        let all = "SELECT encode(key, 'escape') FROM lockattr.locks UNION ALL SELECT token FROM lockattr.holders UNION ALL SELECT token FROM lockattr.waiters";
        self.query(all).lines().map(String::from).collect()
    }

    pub fn connections(&self) -> usize {
        self.query(
            "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'",
        )
        .parse()
        .unwrap()
    }

    pub fn close_connections(&self) {
        self.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()");
    }

    /// The fields of `/proc/PID/stat` from the state on, for the server and each of its children.
    fn family(&self) -> Vec<(i32, Vec<String>)> {
        let own = self.process.id().to_string();
        let read = |entry: fs::DirEntry| {
            let (id, stat) = (
                entry.file_name().into_string().ok()?,
                fs::read_to_string(entry.path().join("stat")).ok()?,
            );
            let fields: Vec<String> =
                stat.rsplit_once(") ")?.1.split(' ').map(String::from).collect();
            (id == own || fields[1] == own).then_some((id.parse().ok()?, fields))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(read).collect()
    }

    pub fn cpu_seconds(&self) -> f64 {
        let ticks =
            self.family().into_iter().flat_map(|(_, fields)| fields.into_iter().skip(11).take(4));
        ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    }

    pub fn set_frozen(&self, is_frozen: bool) {
        // First, so that it starts no more children.
        if is_frozen {
            self.process.freeze()
        } else {
            self.process.thaw()
        }
        for (id, _) in self.family() {
            let _ =
                kill(Pid::from_raw(id), if is_frozen { Signal::SIGSTOP } else { Signal::SIGCONT });
        }
    }

    /// Stops it at once, with whatever is only in its memory lost.
    pub fn crash(&mut self) {
        if !self.process.has_ended() {
            self.set_frozen(false);
            self.process.signal(Signal::SIGQUIT);
            self.process.wait();
        }
    }

    pub fn restart(&mut self) {
        self.crash();
        self.process = spawn(self.directory.path(), self.port);
        self.await_start();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.directory.path().join("log")).unwrap_or_default();
            log.lines()
                .filter(|line| ["ERROR", "FATAL", "CONTEXT"].iter().any(|word| line.contains(word)))
                .take(12)
                .for_each(|line| eprintln!("{line}"));
        }
    }
}

fn spawn(directory: &Path, port: u16) -> Process {
    let log = File::options().create(true).append(true).open(directory.join("log")).unwrap();
    Process::spawn(
        program("postgres", directory).args(["-D", "data", "-p", &port.to_string()]).stderr(log),
    )
}

/// Dropping it hangs up, which rolls its transaction back. An error ends it too.
pub struct Session {
    psql: Process,
    /// Of its process on the server.
    pub pid: i32,
}

impl Session {
    /// Does not wait for the statements to end.
    pub fn send(&mut self, sql: &str) {
        self.psql.say(&format!("{sql};\n\\echo END"));
    }

    /// Waits for what was sent, and gives its rows.
    #[track_caller]
    pub fn answer(&self) -> String {
        let lines = std::iter::repeat_with(|| self.psql.line());
        lines.take_while(|line| line != "END").collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn query(&mut self, sql: &str) -> String {
        self.send(sql);
        self.answer()
    }
}

/// In transaction mode unless its settings differ, with a few connections to the server.
pub struct PgBouncer {
    _process: Process,
    pub port: u16,
    _directory: TempDir,
    _reservation: File,
}

impl PgBouncer {
    pub fn to(server: &Postgres) -> Self {
        Self::with(server, "")
    }

    /// `settings` go on the database's line.
    pub fn with(server: &Postgres, settings: &str) -> Self {
        let (directory, (port, reservation)) = (private_directory(), reserve_port());
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={0} user=postgres {settings}\n\
             locks = host=127.0.0.1 port={0} user=postgres dbname=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 4\nmax_client_conn = 3000\n",
            server.port
        );
        fs::write(directory.path().join("pgbouncer.ini"), config).unwrap();
        let process =
            Process::spawn(program("pgbouncer", directory.path()).args(["-q", "pgbouncer.ini"]));
        until("PgBouncer listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { _process: process, port, _directory: directory, _reservation: reservation }
    }

    pub fn url(&self) -> String {
        Postgres::url_at(self.port)
    }

    /// The same database, through a second pool.
    pub fn url_of_second_pool(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/locks", self.port)
    }
}
