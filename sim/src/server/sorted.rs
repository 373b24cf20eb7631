//! A sorted set with whole scores, and the commands on it that the scripts use.

use std::collections::{BTreeMap, BTreeSet};

use super::resp::{Bytes, Reply};

#[derive(Clone, Default, PartialEq)]
pub struct SortedSet {
    scores: BTreeMap<Bytes, i64>,
    order: BTreeSet<(i64, Bytes)>,
}

/// Redis reads a score as a float.
fn score(word: &[u8]) -> Option<i64> {
    Some(std::str::from_utf8(word).ok()?.parse::<f64>().ok()? as i64)
}

impl SortedSet {
    pub fn is_empty(&self) -> bool {
        self.scores.is_empty()
    }

    pub fn between(&self, low: i64, high: i64) -> impl DoubleEndedIterator<Item = &(i64, Bytes)> {
        self.order.range((low, Vec::new())..(high.max(low - 1) + 1, Vec::new()))
    }

    fn remove(&mut self, member: &Bytes) -> bool {
        self.scores.remove(member).is_some_and(|old| self.order.remove(&(old, member.clone())))
    }

    /// `None` for arguments that no script sends.
    pub fn run(&mut self, name: &str, arguments: &[Bytes]) -> Option<Reply> {
        Some(match (name, arguments) {
            ("zadd", pairs) => {
                let mut added = 0;
                for pair in pairs.chunks_exact(2) {
                    let (score, member) = (score(&pair[0])?, &pair[1]);
                    added += i64::from(!self.remove(member));
                    self.scores.insert(member.clone(), score);
                    self.order.insert((score, member.clone()));
                }
                Reply::Int(added)
            }
            ("zrem", members) => {
                Reply::Int(members.iter().map(|it| i64::from(self.remove(it))).sum())
            }
            ("zscore", [member]) => {
                self.scores.get(member).map_or(Reply::Nil, |score| Reply::text(*score))
            }
            ("zcount", [low, high]) => {
                Reply::Int(self.between(score(low)?, score(high)?).count() as i64)
            }
            ("zrange", [from, to, options @ ..]) => {
                self.range(score(from)?, score(to)?, options)?
            }
            _ => return None,
        })
    }

    fn range(&self, from: i64, to: i64, options: &[Bytes]) -> Option<Reply> {
        let position = |word: &[u8]| options.iter().position(|option| option == word);
        let count = position(b"limit").map_or(Some(-1), |at| score(&options[at + 2]))?;
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        let entries: Vec<_> = match (position(b"byscore"), position(b"rev")) {
            (Some(_), None) => self.between(from, to).take(count).collect(),
            (Some(_), Some(_)) => self.between(to, from).rev().take(count).collect(),
            (None, _) if (from, to) == (-1, -1) => self.order.last().into_iter().collect(),
            (None, _) => self.order.iter().take(to as usize + 1).skip(from as usize).collect(),
        };
        let fields = 1 + usize::from(position(b"withscores").is_some());
        let words = |(score, member): &(i64, Bytes)| {
            [Reply::Bulk(member.clone()), Reply::text(*score)].into_iter().take(fields)
        };
        Some(Reply::Array(entries.into_iter().flat_map(words).collect()))
    }
}
