//! What the servers really hold, read apart from the library and its scripts.

use std::time::Duration;

use fastrand::Rng;

use crate::scenario::{Fault, ms};
use crate::server::Shared;
use crate::server::data::{Data, Entry, Value};
use crate::server::postgres::Leases;
use crate::world::World;

/// Each holder's token, and its expiry on the server's clock.
fn holders(entry: &Entry) -> Vec<(&str, i64)> {
    let text = |bytes| std::str::from_utf8(bytes).unwrap_or_default();
    let whole = |token| (token, entry.expiry.unwrap_or(i64::MAX));
    match &entry.value {
        Value::Hash(fields) => fields.keys().map(|token| whole(text(token))).collect(),
        Value::Sorted(set) => {
            // The lowest band of scores has the expiries, in ticks of 10 µs.
            let holders = set.between(0, 999_999_999_999_999);
            holders.map(|(ticks, token)| (text(token), (ticks + 99) / 100)).collect()
        }
        Value::Text(value) => vec![whole(text(value))]
            .into_iter()
            .filter(|(token, _)| token.starts_with("lockattr2:"))
            .collect(),
    }
}

fn borrowed(leases: &Leases) -> Vec<(&str, i64)> {
    leases.iter().map(|(token, expiry)| (&**token, *expiry)).collect()
}

/// What one server has of a key.
struct Stored<'a> {
    key: &'a str,
    holders: Vec<(&'a str, i64)>,
    has_expiry: bool,
}

fn process_of(token: &str) -> usize {
    token
        .split(':')
        .nth(3)
        .and_then(|process| process.parse().ok())
        .expect("a token names its process")
}

impl World {
    fn stored_name(&self, key: &str) -> Vec<u8> {
        [self.scenario.prefix(), key].concat().into()
    }

    /// For how much longer `owner`, a client or a token of any turn, holds `key` on a majority of the servers.
    /// Of a single server and its replica, that is both.
    pub fn time_left(&self, key: &str, owner: &str) -> Option<Duration> {
        self.time_left_to(key, owner.split_inclusive(',').next().unwrap_or(owner))
    }

    /// Whether a majority of the servers has exactly this token.
    pub fn shows(&self, key: &str, token: &str) -> bool {
        self.time_left_to(key, token).is_some()
    }

    /// For a token that starts with `owner`.
    fn time_left_to(&self, key: &str, owner: &str) -> Option<Duration> {
        let name = self.stored_name(key);
        let on = |server: &Shared| {
            let server = &mut *server.borrow_mut();
            let now = server.now();
            let (holders, end) = if let Some(database) = &mut server.database {
                (borrowed(database.leases(key)), None)
            } else {
                let entry = server.data.get(&name, now)?;
                (holders(entry), entry.expiry)
            };
            let own = holders.into_iter().filter(|(token, _)| token.starts_with(owner));
            let expiry = own.map(|(_, expiry)| expiry).max()?.min(end.unwrap_or(i64::MAX));
            let left = u64::try_from(expiry - now).ok().filter(|left| *left > 0)?;
            Some(ms(left).div_f64(1.0 + server.drift))
        };
        let mut each: Vec<_> = self.deciding_servers().iter().map(on).collect();
        each.sort();
        each[(each.len() - 1) / 2]
    }

    fn each_lock(&self, mut visit: impl FnMut(Stored, i64)) {
        for mut server in self.deciding_servers().iter().map(|server| server.borrow_mut()) {
            let now = server.now();
            for (key, leases) in server.database.iter_mut().flat_map(|database| database.locks(now))
            {
                visit(Stored { key: &key, holders: borrowed(&leases), has_expiry: true }, now);
            }
            for key in server.data.entries.keys() {
                let name = String::from_utf8_lossy(key);
                let name = name.strip_prefix(self.scenario.prefix()).expect("a key has the prefix");
                if let Some(entry) = server.data.get(key, now).filter(|_| {
                    !["fence", "_token", ":waits:"].iter().any(|part| name.contains(part))
                }) {
                    let has_expiry = entry.expiry.is_some();
                    visit(Stored { key: name, holders: holders(entry), has_expiry }, now);
                }
            }
        }
    }

    /// A process that crashed leaves its long leases, a failover can lose a release, and a handle can go unused.
    pub fn leftovers(&self) -> Vec<String> {
        let (history, mut left) = (self.history.borrow(), Vec::new());
        self.each_lock(|Stored { key, holders, has_expiry }, _| {
            let is_excused = |(token, _): &(&str, i64)| {
                history.has_failed_over
                    || history.detached.contains(key)
                    || history.crash_of(process_of(token)).is_some()
            };
            if !(key.starts_with("own") && has_expiry && holders.iter().all(is_excused)) {
                left.push(format!("{key}: {holders:?}"));
            }
        });
        left
    }

    /// Guarantee 7: a waiter whose process has died holds others up for 2 s at most. That needs the
    /// server to see its connections close.
    pub fn check_dead_waiters(&self) {
        let hides_a_close = |fault: &Fault| {
            matches!(
                fault,
                Fault::Delay
                    | Fault::Partition
                    | Fault::PauseServer
                    | Fault::SlowCommits
                    | Fault::Failover
            )
        };
        if self.history.borrow().struck.iter().any(hides_a_close) {
            return;
        }
        self.each_lock(|Stored { key, holders, .. }, now| {
            for (token, expiry) in holders.into_iter().filter(|(_, expiry)| now < *expiry) {
                let Some(crash) = self.history.borrow().crash_of(process_of(token)) else {
                    continue;
                };
                let id = token.split(',').next().unwrap_or(token);
                let is_new =
                    self.history.borrow_mut().grants_to_the_dead.insert(format!("{key} {id}"));
                let is_in_time = self.now() + ms((expiry - now) as u64) <= crash + ms(2000);
                let is_late_grant = is_new && self.now() > crash + ms(100);
                self.check(!is_late_grant || is_in_time, || {
                    format!("{key} was granted to a dead waiter until {expiry}: {token}")
                });
            }
        });
    }

    /// One server of a quorum forgets each lock that both others have for at least as long. That
    /// breaks no promise, and leaves the holders with a bare majority.
    pub fn forget_spare_locks(&self, index: usize) {
        let time_left = |server: &Shared, key: &[u8]| {
            let server = server.borrow();
            let entry = server.data.get(key, server.now())?;
            let Value::Text(token) = &entry.value else { return None };
            token
                .starts_with(b"lockattr2:")
                .then_some((token.clone(), entry.expiry? - server.now()))
        };
        let keys: Vec<_> = self.servers[index].borrow().data.entries.keys().cloned().collect();
        for key in keys {
            let Some((token, left)) = time_left(&self.servers[index], &key) else { continue };
            let has_it = |server| {
                time_left(server, &key).is_some_and(|(other, time)| other == token && time >= left)
            };
            if self.servers.iter().all(has_it) {
                self.servers[index].borrow_mut().data.replace(&key, None);
            }
        }
    }

    fn any_lock(&self, random: &mut Rng) -> Option<String> {
        let mut keys = Vec::new();
        self.each_lock(|lock, _| keys.push(lock.key.to_owned()));
        random.choice(keys)
    }

    /// Of the calls that are running on several keys, the one with the most work.
    pub fn one_key_of_several(&self, random: &mut Rng) -> Option<String> {
        let history = self.history.borrow();
        let calls = history.running.values().map(|(_, call)| call);
        let call = calls.filter(|call| call.keys.len() > 1).max_by_key(|call| call.work)?;
        random.choice(&call.keys).cloned()
    }

    pub fn fail_key(&self, key: Option<String>) {
        if let Some(key) = &key {
            simulated_system::reached("one key of a running call fails");
            self.note(format!("{key} fails"));
        }
        for server in &self.servers {
            server.borrow_mut().faults.failing_key = key.as_ref().map(|key| self.stored_name(key));
        }
    }

    pub fn lock_rows(&self, random: &mut Rng) {
        let Some(key) = self.any_lock(random) else { return };
        let table = self.database().unwrap().lock_rows(&key, random);
        self.note(format!("the rows of {key} are locked in {table}"));
        // A client's own row bears on every key that it waits for.
        let blocked = if table == "clients" { String::new() } else { key };
        self.history.borrow_mut().blocked.extend((table != "counter").then_some(blocked));
    }

    pub fn remove_a_lock(&self, random: &mut Rng) {
        if let Some(key) = self.any_lock(random) {
            self.remove_lock(key, random);
        }
    }

    pub fn remove_lock(&self, key: String, random: &mut Rng) {
        if let Some(mut database) = self.database() {
            let table = database.delete_rows(&key, random);
            self.note(format!("the rows of {key} are deleted from {table}"));
            // Whoever still has a row is held to every guarantee.
            if !database.leases(&key).is_empty() {
                return;
            }
        }
        let name = self.stored_name(&key);
        self.servers.iter().for_each(|server| server.borrow_mut().data.replace(&name, None));
        self.note(format!("{key} is removed"));
        self.note_removal(key);
    }

    pub fn lose_every_key(&self) {
        let mut keys = Vec::new();
        self.each_lock(|lock, _| keys.push(lock.key.to_owned()));
        keys.into_iter().for_each(|key| self.note_removal(key));
        self.servers[0].borrow_mut().data = Data::default();
    }

    fn note_removal(&self, key: String) {
        let mut history = self.history.borrow_mut();
        history.room(&key).open();
        history.removals.push((key, self.now()));
    }
}
