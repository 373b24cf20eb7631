//! The keys of one server, and the commands on them that the scripts use.

use std::collections::{BTreeMap, BTreeSet};

use super::resp::{Bytes, Reply, number};
use super::sorted::SortedSet;

#[derive(Clone, PartialEq)]
pub enum Value {
    Text(Bytes),
    Hash(BTreeMap<Bytes, Bytes>),
    Sorted(SortedSet),
}

#[derive(Clone)]
pub struct Entry {
    pub value: Value,
    pub expiry: Option<i64>,
}

#[derive(Clone, Default)]
pub struct Data {
    pub entries: BTreeMap<Bytes, Entry>,
    /// Keys that were written since the replicas were last told.
    pub written: BTreeSet<Bytes>,
}

const WRITES: [&str; 8] = ["set", "del", "zadd", "zrem", "pexpire", "hset", "hdel", "incr"];

type Outcome<T> = Result<T, &'static str>;

fn integer(bytes: &[u8]) -> Outcome<i64> {
    number(bytes).ok_or("ERR value is not an integer or out of range")
}

const WRONG_TYPE: &str = "WRONGTYPE Operation against a key holding the wrong kind of value";

impl Data {
    pub fn is_write(name: &str) -> bool {
        WRITES.contains(&name)
    }

    /// `now` is in milliseconds.
    pub fn get(&self, key: &[u8], now: i64) -> Option<&Entry> {
        self.entries.get(key).filter(|entry| entry.expiry.is_none_or(|expiry| now <= expiry))
    }

    fn text(&self, key: &[u8], now: i64) -> Outcome<Option<&Bytes>> {
        match self.get(key, now).map(|entry| &entry.value) {
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(_) => Err(WRONG_TYPE),
            None => Ok(None),
        }
    }

    fn hash(&self, key: &[u8], now: i64) -> Outcome<BTreeMap<Bytes, Bytes>> {
        match self.get(key, now).map(|entry| &entry.value) {
            Some(Value::Hash(hash)) => Ok(hash.clone()),
            Some(_) => Err(WRONG_TYPE),
            None => Ok(BTreeMap::new()),
        }
    }

    fn on_sorted_set(
        &mut self,
        name: &str,
        key: &[u8],
        rest: &[Bytes],
        now: i64,
    ) -> Outcome<Reply> {
        if self.get(key, now).is_none() {
            let empty = Entry { value: Value::Sorted(SortedSet::default()), expiry: None };
            self.entries.insert(key.to_vec(), empty);
        }
        let Some(Entry { value: Value::Sorted(set), .. }) = self.entries.get_mut(key) else {
            return Err(WRONG_TYPE);
        };
        let reply = set.run(name, rest);
        if set.is_empty() {
            self.entries.remove(key);
        }
        self.written.extend(Self::is_write(name).then(|| key.to_vec()));
        reply.ok_or("ERR syntax error")
    }

    /// Keeps the key's expiry.
    fn put(&mut self, key: &[u8], value: Value, now: i64) {
        let expiry = self.get(key, now).and_then(|entry| entry.expiry);
        let is_empty = value == Value::Hash(BTreeMap::new());
        self.replace(key, (!is_empty).then_some(Entry { value, expiry }));
    }

    pub fn replace(&mut self, key: &[u8], entry: Option<Entry>) {
        self.written.insert(key.to_vec());
        match entry {
            Some(entry) => self.entries.insert(key.to_vec(), entry),
            None => self.entries.remove(key),
        };
    }

    /// `name` is in lower case.
    pub fn run(&mut self, name: &str, arguments: &[Bytes], now: i64) -> Reply {
        self.try_run(name, arguments, now).unwrap_or_else(|error| Reply::Error(error.into()))
    }

    fn try_run(&mut self, name: &str, arguments: &[Bytes], now: i64) -> Outcome<Reply> {
        let bulk = |text: Option<&Bytes>| text.cloned().map_or(Reply::Nil, Reply::Bulk);
        Ok(match (name, arguments) {
            ("get", [key]) => bulk(self.text(key, now)?),
            ("mget", keys) => Reply::Array(
                keys.iter().map(|key| bulk(self.text(key, now).unwrap_or(None))).collect(),
            ),
            ("set", [key, value, options @ ..]) => {
                let position = |word: &[u8]| {
                    options.iter().position(|option| option.eq_ignore_ascii_case(word))
                };
                let span = position(b"px").map(|at| integer(&options[at + 1])).transpose()?;
                if span.is_some_and(|span| span <= 0) {
                    return Err("ERR invalid expire time in 'set' command");
                }
                if position(b"nx").is_some() && self.get(key, now).is_some() {
                    return Ok(Reply::Nil);
                }
                self.replace(
                    key,
                    Some(Entry {
                        value: Value::Text(value.clone()),
                        expiry: span.map(|span| now + span),
                    }),
                );
                Reply::Status("OK")
            }
            ("del", keys) => Reply::Int(
                keys.iter()
                    .map(|key| {
                        let was_there = self.get(key, now).is_some();
                        self.replace(key, None);
                        i64::from(was_there)
                    })
                    .sum(),
            ),
            ("zadd" | "zrem" | "zscore" | "zcount" | "zrange", [key, rest @ ..]) => {
                self.on_sorted_set(name, key, rest, now)?
            }
            ("pexpire", [key, span]) => {
                let span = integer(span)?;
                if self.get(key, now).is_none() {
                    return Ok(Reply::Int(0));
                }
                let entry = self.entries.remove(key).filter(|_| span > 0);
                self.replace(key, entry.map(|entry| Entry { expiry: Some(now + span), ..entry }));
                Reply::Int(1)
            }
            ("pttl", [key]) => Reply::Int(
                self.get(key, now)
                    .map_or(-2, |entry| entry.expiry.map_or(-1, |expiry| expiry - now)),
            ),
            ("incr", [key]) => {
                let count = self.text(key, now)?.map_or(Ok(0), |text| integer(text))? + 1;
                self.put(key, Value::Text(count.to_string().into()), now);
                Reply::Int(count)
            }
            ("hset", [key, field, _]) | ("hdel", [key, field]) => {
                let mut hash = self.hash(key, now)?;
                let is_changed = match arguments.get(2) {
                    Some(value) => hash.insert(field.clone(), value.clone()).is_none(),
                    None => hash.remove(field).is_some(),
                };
                self.put(key, Value::Hash(hash), now);
                Reply::Int(is_changed.into())
            }
            ("hlen", [key]) => Reply::Int(self.hash(key, now)?.len() as i64),
            ("hgetall", [key]) => Reply::Array(
                self.hash(key, now)?
                    .into_iter()
                    .flat_map(<[_; 2]>::from)
                    .map(Reply::Bulk)
                    .collect(),
            ),
            _ => return Err("ERR unknown command"),
        })
    }
}
