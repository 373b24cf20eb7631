//! A real PostgreSQL behind a simulated host.
//!
//! The `relay` passes each request of a client to the server, and waits for the whole answer while
//! simulated time stands still. Each thread has an `instance` of its own, which runs one statement
//! at a time and takes the time from the simulation. So a seed repeats.

mod instance;
mod relay;
mod session;

use std::collections::BTreeMap;
use std::path::PathBuf;

use fastrand::Rng;
use tokio::sync::mpsc::UnboundedSender;

pub use instance::{DATABASE, Instance};
pub use relay::{PORT, listen};
use session::{Message, Session};

/// A lease is in `locks` until it has had a rival, and then in `holders`. A ticket has no token here.
const ROWS: &str = "CREATE VIEW simulation.rows AS
    SELECT id, key, sole AS token, due AS until FROM lockattr.locks WHERE sole IS NOT NULL
    UNION ALL SELECT id, key, token, expiry FROM lockattr.locks JOIN lockattr.holders USING (id)
    UNION ALL SELECT id, key, '', deadline
      FROM lockattr.locks JOIN lockattr.waiters USING (id) JOIN lockattr.clients USING (client, life);
    SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    PREPARE leases (bytea) AS SELECT token, until FROM simulation.rows WHERE id = sha256($1) AND token <> '';
    PREPARE locks (bigint) AS SELECT convert_from(key, 'UTF8'), token, until FROM simulation.rows WHERE until > $1 ORDER BY 1, 2";

/// Each holder's token, and its expiry on the server's clock.
pub type Leases = Vec<(String, i64)>;

struct Connection {
    session: Session,
    outbox: UnboundedSender<Message>,
    listens: bool,
}

/// One run's database.
pub struct Database {
    socket: PathBuf,
    /// Clients are made to think that they have reached a pooler.
    is_pooled: bool,
    /// It reads the tables apart from the library, and deletes rows.
    observer: Session,
    /// An operator's open transaction.
    blocker: Option<Session>,
    /// What it has read since the last statement of anyone else.
    known: BTreeMap<String, Leases>,
    connections: BTreeMap<u64, Connection>,
}

/// The simulator's keys have no quotes or backslashes.
impl Database {
    pub fn new(instance: &Instance, is_pooled: bool) -> Self {
        let mut observer = instance.fresh_database();
        observer.query(ROWS);
        let (known, connections) = Default::default();
        Self { socket: instance.socket(), is_pooled, observer, blocker: None, known, connections }
    }

    pub fn leases(&mut self, key: &str) -> &Leases {
        self.known.entry(key.into()).or_insert_with(|| {
            let rows = self.observer.query(&format!("EXECUTE leases ('{key}')"));
            rows.iter().map(|row| (row[0].clone(), row[1].parse().unwrap())).collect()
        })
    }

    /// Every key that has a live holder or waiter.
    pub fn locks(&mut self, now: i64) -> BTreeMap<String, Leases> {
        let mut locks = BTreeMap::<_, Leases>::new();
        for row in self.observer.query(&format!("EXECUTE locks ({now})")) {
            let leases = locks.entry(row[0].clone()).or_default();
            leases.extend((!row[1].is_empty()).then(|| (row[1].clone(), row[2].parse().unwrap())));
        }
        locks
    }

    /// Deletes the key's rows from one table, and gives its name. No row may be locked.
    pub fn delete_rows(&mut self, key: &str, random: &mut Rng) -> &'static str {
        let table = *random.choice(&["locks", "locks", "holders", "waiters", "clients"]).unwrap();
        self.known.clear();
        self.observer.query(&format!("DELETE FROM {}", rows_of(key, table)));
        table
    }

    /// Locks the key's rows in one table until `unlock_rows`, and gives its name.
    pub fn lock_rows(&mut self, key: &str, random: &mut Rng) -> &'static str {
        let tables = ["locks", "locks", "locks", "holders", "waiters", "clients", "counter"];
        let table = *random.choice(&tables).unwrap();
        let blocker = self.blocker.insert(Session::log_in(&self.socket, DATABASE).unwrap());
        blocker.query(&format!("BEGIN; SELECT FROM {} FOR UPDATE", rows_of(key, table)));
        table
    }

    pub fn unlock_rows(&mut self) {
        self.blocker = None;
    }
}

/// A table and a condition, for the rows that bear on `key`.
fn rows_of(key: &str, table: &str) -> String {
    let of_key = format!("id = sha256('{key}')");
    let condition = match table {
        "clients" => &format!("client IN (SELECT client FROM lockattr.waiters WHERE {of_key})"),
        "counter" => "true",
        _ => &of_key,
    };
    format!("lockattr.{table} WHERE {condition}")
}
