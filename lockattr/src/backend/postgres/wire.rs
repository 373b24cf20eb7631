//! The requests and answers of `lockattr.run_batch`. A reader gives `None` for an answer that cannot be.

use std::time::Duration;

use super::job::{Job, Kind};
use crate::backend::remote::store::{Answer, Ask, Batch, Report};
use crate::env;
use crate::types::info::{Holder, LockInfo, Waiter};
use crate::types::key::Key;
use crate::types::options::Limit;
use crate::types::time::millis;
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

pub(super) fn exchange(batch: &Batch) -> String {
    let mut text = String::from("exchange");
    text.extend(
        batch
            .releases
            .iter()
            .map(|release| format!("\nrelease {} {}", release.token.text, millis(release.keep))),
    );
    if batch.is_complete {
        text.push_str("\nonly");
        text.extend(batch.asks.iter().flat_map(|ask| [" ", &ask.token.text]));
    }
    text.extend(batch.asks.iter().map(|Ask { token, terms, waits }| {
        format!(
            "\n{} {} {} {}",
            if *waits { "join" } else { "try" },
            token.text,
            millis(terms.ttl),
            terms.limit.0
        )
    }));
    text
}

pub(super) fn text(answer: &str) -> Option<String> {
    Some(answer.into())
}

pub(super) fn status(answer: &str) -> Option<bool> {
    matches!(answer, "0" | "1").then_some(answer == "1")
}

pub(super) fn report(answer: &str, asks: usize) -> Option<Report> {
    let [letters, granted, own, all, holder, ref rest @ ..] =
        answer.split('\n').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let ahead = match rest {
        [] => None,
        [ahead] => Some(ahead.parse().ok()?),
        _ => return None,
    };
    let (queued, all): (usize, usize) = (own.parse().ok()?, all.parse().ok()?);
    Some(Report {
        answers: Answer::list(letters, asks)?,
        granted: granted
            .split_whitespace()
            .map(|serial| serial.parse().ok())
            .collect::<Option<_>>()?,
        queued,
        length: Some(all),
        ahead,
        // As if each client had as many places as this one.
        crowd: all / queued.max(1),
        holder: party(holder),
        ..Report::default()
    })
}

/// Reads the time left, or `-` for a waiter, then the limit, the token and any remark.
fn party(line: &str) -> Option<Holder> {
    let mut words = line.splitn(3, ' ');
    let (left, limit) =
        (words.next()?.parse().ok().map(Duration::from_millis), Limit(words.next()?.parse().ok()?));
    let token = words.next()?;
    Some(match left {
        Some(_) => Holder::reported(token, left, limit, env::unix_millis()),
        None => Holder::new(Some(token), None, limit),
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

/// Reads a notification: the serial that was granted a key, and that key.
pub(super) fn hand_off(payload: &str) -> Option<(u64, Key)> {
    let (serial, hex) = payload.split_once(' ')?;
    Some((serial.parse().ok()?, key(hex)?))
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
            granted: Vec<u64>,
            (queued, left, limit) in any::<(usize, u64, u32)>(),
            token in "[!-~]{1,20}",
        ) {
            let serials: Vec<_> = granted.iter().map(u64::to_string).collect();
            let answer = format!("{letters}\n{}\n{queued}\n{queued}\n{left} {limit} {token}", serials.join(" "));
            prop_assert!(report(&answer, letters.len() + 1).is_none());
            let report = report(&answer, letters.len()).unwrap();
            let holder = report.holder.unwrap();
            prop_assert_eq!((report.granted, report.queued), (granted, queued));
            prop_assert_eq!((holder.token(), holder.limit.0), (Some(&*token), limit));
            prop_assert_eq!(holder.time_left, Some(Duration::from_millis(left)));
        }

        #[test]
        fn keys_read_back(serial: u64, text in "(?s).{1,20}") {
            let hex = hex::encode(&text);
            let key = Key::from(text);
            prop_assert_eq!(hand_off(&format!("{serial} {hex}")), Some((serial, key.clone())));
            prop_assert_eq!(page(&format!("next {hex} {hex}")), Some(("next".into(), vec![key; 2])));
        }

        #[test]
        fn any_answer_is_refused_or_consistent(
            answer in "[gq]?(\n[0-9]{1,21}){0,3}(\n(-|[0-9]{1,21}) [0-9]{1,11} \\PC{0,20}){0,2}|[0-9]{1,2}(\n[-0-9] 1 \\PC{0,9}){0,3}|[0-9a-fé \n]{0,12}|\\PC{0,20}",
        ) {
            prop_assert!(report(&answer, 1).is_none_or(|report| report.answers.len() == 1));
            prop_assert!(info(&answer).flatten().is_none_or(|info| info.waiters > 0 || !info.holders.is_empty()));
            prop_assert!(page(&answer).is_none_or(|(_, keys)| keys.len() == answer.matches(' ').count()));
            prop_assert!(hand_off(&answer).is_none_or(|(_, key)| key.len() * 2 < answer.len()));
            prop_assert_eq!(status(&answer) == Some(true), answer == "1");
        }
    }
}
