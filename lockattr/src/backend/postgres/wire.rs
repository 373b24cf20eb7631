//! The requests and answers of `lockattr.run_batch`. A reader gives `None` for an answer that cannot be.

use std::time::Duration;

use super::job::{Job, Kind};
use crate::backend::remote::store::Report;
use crate::env;
use crate::types::info::{Holder, LockInfo, Waiter};
use crate::types::key::Key;
use crate::types::options::Limit;
use crate::types::token::Token;

/// The answer to a request that was not run, since another transaction has locked a row that it needs.
pub(super) const LOCKED: &str = "locked";

/// What one statement asks.
pub(super) struct Requests {
    pub(super) keys: Vec<Key>,
    pub(super) texts: Vec<String>,
    /// How many of them, from the first, wait for a locked row.
    pub(super) patient: usize,
    /// The fences to draw, whose answers come last, and whether to wait for the counter's row.
    pub(super) fences: (Vec<Vec<(Key, Token)>>, bool),
    pub(super) checks_in: bool,
    /// It is one request, which a `Shortcut` may answer.
    pub(super) is_alone: bool,
}

impl Requests {
    /// The jobs that are stuck must follow the others, and fences must come last.
    pub(super) fn of(jobs: &[Job], is_stuck: impl Fn(&Job) -> bool) -> Self {
        let (keyed, fences) = jobs.split_at(jobs.partition_point(|job| job.kind != Kind::Fence));
        let (keys, texts) = keyed.iter().map(|job| (job.key.clone(), job.request.clone())).unzip();
        let patient = keyed.partition_point(|job| !is_stuck(job));
        Self {
            keys,
            texts,
            patient,
            fences: (
                fences.iter().map(|job| job.holdings.clone()).collect(),
                !fences.first().is_some_and(is_stuck),
            ),
            checks_in: keyed.iter().any(|job| job.kind == Kind::CheckIn),
            is_alone: patient == 1 && matches!(jobs, [job] if job.has_shortcut),
        }
    }
}

pub(super) fn text(answer: &str) -> Option<String> {
    Some(answer.into())
}

pub(super) fn status(answer: &str) -> Option<bool> {
    matches!(answer, "0" | "1").then_some(answer == "1")
}

pub(super) fn report(answer: &str, holdings: usize, asks: usize) -> Option<Report> {
    let [letters, queue, holder] = answer.split('\n').collect::<Vec<_>>()[..] else { return None };
    let [rival_age, ahead, rival_left] = queue.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(Report {
        rival_age: Duration::from_micros(rival_age.parse().ok()?),
        ahead: ahead.parse().ok()?,
        rival_time_left: span(rival_left),
        holder: party(holder),
        ..Report::of_letters(letters, holdings, asks)?
    })
}

/// From ms, or `-` for none. A span that has just run out may be negative.
fn span(word: &str) -> Option<Duration> {
    Some(Duration::from_millis(word.parse::<i64>().ok()?.max(0).unsigned_abs()))
}

/// Reads the time left, which a waiter lacks, then the limit, the time held and the token.
fn party(line: &str) -> Option<Holder> {
    let [left, limit, held, token] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let party = Holder::new(Some(token), span(left), Limit(limit.parse().ok()?));
    Some(if party.time_left.is_some() {
        party.timed(span(held), env::unix_millis())
    } else {
        party
    })
}

pub(super) fn info(answer: &str) -> Option<Option<LockInfo>> {
    let mut lines = answer.lines();
    let waiters = lines.next()?.parse().ok()?;
    let parties = lines.map(party).collect::<Option<Vec<_>>>()?;
    let (holders, queue): (Vec<_>, Vec<_>) =
        parties.into_iter().partition(|party| party.time_left.is_some());
    let queue = queue.into_iter().map(Waiter).collect();
    Some((waiters > 0 || !holders.is_empty()).then(|| LockInfo {
        key: String::new(),
        holders,
        waiters,
        queue,
    }))
}

/// Where to go on from, if anywhere, and the keys.
pub(super) fn page(answer: &str) -> Option<(String, Vec<Key>)> {
    let mut words = answer.split(' ');
    Some((words.next()?.into(), words.map(key).collect::<Option<_>>()?))
}

/// Reads a notification: a number that only an earlier release uses, and the key to ask for.
pub(super) fn wake_up(payload: &str) -> Option<Key> {
    key(payload.split_once(' ')?.1)
}

fn key(encoded: &str) -> Option<Key> {
    String::from_utf8(hex::decode(encoded).ok()?).ok().map(Key::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_report_reads_back(
            letters in "[gqr]{0,5}",
            (age, ahead, left, limit) in (any::<u64>(), any::<usize>(), 0..u64::MAX / 2, any::<u32>()),
            token in "[!-~]{1,20}",
        ) {
            let answer = format!("1{letters}\n{age} {ahead} -\n{left} {limit} - {token}");
            prop_assert!(report(&answer, 0, letters.len() + 1).is_none());
            let report = report(&answer, 1, letters.len()).unwrap();
            let holder = report.holder.unwrap();
            prop_assert_eq!((report.were_held, report.rival_age, report.ahead), (vec![true], Duration::from_micros(age), ahead));
            prop_assert_eq!((holder.token(), holder.limit.0), (Some(&*token), limit));
            prop_assert_eq!(holder.time_left, Some(Duration::from_millis(left)));
        }

        #[test]
        fn keys_read_back(serial: u64, text in "(?s).{1,20}") {
            let hex = hex::encode(&text);
            let key = Key::from(text);
            prop_assert_eq!(wake_up(&format!("{serial} {hex}")), Some(key.clone()));
            prop_assert_eq!(page(&format!("next {hex} {hex}")), Some(("next".into(), vec![key; 2])));
        }

        #[test]
        fn any_answer_is_refused_or_consistent(
            answer in "[gq]?(\n[0-9]{1,21} [0-9] -){0,2}(\n(-|[0-9]{1,21}) [0-9]{1,11} - \\PC{0,20}){0,2}|[0-9]{1,2}(\n[-0-9] 1 - \\PC{0,9}){0,3}|[0-9a-fé \n]{0,12}|\\PC{0,20}",
        ) {
            prop_assert!(report(&answer, 0, 1).is_none_or(|report| report.answers.len() == 1));
            prop_assert!(info(&answer).flatten().is_none_or(|info| info.waiters > 0 || !info.holders.is_empty()));
            prop_assert!(page(&answer).is_none_or(|(_, keys)| keys.len() == answer.matches(' ').count()));
            prop_assert!(wake_up(&answer).is_none_or(|key| key.len() * 2 < answer.len()));
            prop_assert_eq!(status(&answer) == Some(true), answer == "1");
        }
    }
}
