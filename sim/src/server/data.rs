//! The keys of one server, and the commands on them that the scripts use.

use std::collections::{BTreeMap, BTreeSet};

use super::resp::{Bytes, Reply, number};

#[derive(Clone, PartialEq)]
pub enum Value {
    Text(Bytes),
    Hash(BTreeMap<Bytes, Bytes>),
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

const WRITES: [&str; 8] = ["set", "del", "setrange", "append", "pexpire", "hset", "hdel", "incr"];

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
            Some(Value::Hash(_)) => Err(WRONG_TYPE),
            Some(Value::Text(text)) => Ok(Some(text)),
            None => Ok(None),
        }
    }

    fn hash(&self, key: &[u8], now: i64) -> Outcome<BTreeMap<Bytes, Bytes>> {
        match self.get(key, now).map(|entry| &entry.value) {
            Some(Value::Text(_)) => Err(WRONG_TYPE),
            Some(Value::Hash(hash)) => Ok(hash.clone()),
            None => Ok(BTreeMap::new()),
        }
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
            ("getrange", [key, from, to]) => {
                let (from, to) = (integer(from)?, integer(to)?);
                let text = self.text(key, now)?.map_or(&[][..], Vec::as_slice);
                let index =
                    |at: i64| if at < 0 { (text.len() as i64 + at).max(0) } else { at } as usize;
                let is_reversed = to < 0 && from < 0 && from > to;
                let part =
                    text.get(index(from)..(index(to) + 1).min(text.len())).filter(|_| !is_reversed);
                Reply::Bulk(part.unwrap_or_default().to_vec())
            }
            ("setrange", [key, _, part]) | ("append", [key, part]) => {
                let mut text = self.text(key, now)?.cloned().unwrap_or_default();
                let at =
                    if name == "append" { text.len() } else { integer(&arguments[1])? as usize };
                text.resize(text.len().max(at + part.len()), 0);
                text[at..at + part.len()].copy_from_slice(part);
                let length = text.len();
                self.put(key, Value::Text(text), now);
                Reply::Int(length as i64)
            }
            ("pexpire", [key, span]) => {
                let (span, Some(entry)) = (integer(span)?, self.get(key, now).cloned()) else {
                    return Ok(Reply::Int(0));
                };
                self.replace(
                    key,
                    (span > 0).then_some(Entry { expiry: Some(now + span), ..entry }),
                );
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
            ("hexists", [key, field]) => {
                Reply::Int(self.hash(key, now)?.contains_key(field).into())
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
