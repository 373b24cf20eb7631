//! What `Remote` asks of a server.
//!
//! # Requests
//!
//! Each is about one key, is atomic, is on its way once the method returns, and is safe to send
//! twice. None waits for a rival or retries after a failure in transit. A failure that a retry can
//! cure is `Unavailable`, and is marked `in_doubt` if the request may have run.
//!
//! # Holders
//!
//! A key has holders, each with a token, an expiry on the server's clock, and a `Limit`. A token is
//! admitted only if the holders, with it, are within every one's limit. A reply that grants or
//! renews must be as durable as the store claims to be, and the lease must last its whole `ttl` from
//! when the request was made. A release with `keep` renames the holder to `Token::kept`, so that a
//! late renewal or release misses it.
//!
//! A token's text is one word. An exclusive holder is known by its token's id, so any turn's token matches it.
//!
//! # The queue
//!
//! A store with `has_queue` keeps at most one ticket for each client and key, in order of arrival. A ticket
//! lasts for `GRACE` after its client's latest `exchange`.
//!
//! An ask is granted if it fits beside the holders, and passes no earlier ticket. It may pass those of
//! its own limit that leave room for it, up to their barrier. The last of several asks becomes the ticket
//! even if it fits, if the client has further callers.
//!
//! When the first ticket fits, the store calls `Lines::wake` in its client, and keeps the key for it until it
//! asks or expires. It may instead grant an exclusive ticket at once, through `Lines::grant`. A wake-up can be lost.
//!
//! A store without a queue answers `Refused`, and calls `Lines::freed` when it hears of a release.
//!
//! `backend/model_test.rs` holds each store to these rules, on random requests.

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

use crate::backend::{Pending, Queries};
use crate::types::error::{LockError, Result};
use crate::types::info::{Holder, LockInfo};
use crate::types::key::Key;
use crate::types::options::{Limit, Terms};
use crate::types::receipt::Receipt;
use crate::types::time::millis;
use crate::types::token::Token;

/// How long a silent client keeps its tickets, and so how long dead waiters delay the rest. It is part of
/// each stored format, so it cannot change.
pub(crate) const GRACE: Duration = Duration::from_millis(1500);

/// The longest that a ticket lasts once its client no longer names it, while that client waits for other keys.
pub(crate) const TICKET_LIFE: Duration = Duration::from_secs(20);

pub(crate) trait Store: Queries {
    /// They can change, as when a replica connects.
    fn abilities(&self, key: &Key) -> Abilities;

    /// Fails with `Config` for a limit that it cannot enforce.
    fn supports(&self, _limit: Limit) -> Result<()> {
        Ok(())
    }

    /// Takes a free key, as cheaply as it can and without joining a queue.
    fn try_lock(&self, key: &Key, token: &Token, terms: Terms) -> Sent<Attempt>;

    /// Does a batch's steps in the order of its fields. With `batch.listens`, the key's wake-ups go to
    /// the client's `Lines` from then on.
    fn exchange(&self, key: &Key, batch: &Batch) -> Sent<Report>;

    /// Raises the time left to `ttl`. False if the token does not hold the key. With `until`, the store
    /// waits until then for a slow reply or connection, whatever its timeouts.
    fn renew(&self, holding: &Holding, ttl: Duration, until: Option<Instant>) -> Pending<bool>;

    /// Whether a renewal with `until` is still queued in this client. A store that never queues them says no.
    fn is_renewal_unsent(&self, _token: &Token) -> bool {
        false
    }

    /// Gives up the key, at once or after exactly `keep`. False if the token did not hold it.
    fn release(&self, holding: &Holding, keep: Duration) -> Pending<bool>;

    /// Puts `to` in the place of the holder `from`, kept or not, for `ttl`. False if neither holds the key.
    fn transfer(&self, from: &Token, to: &Holding, terms: Terms) -> Sent<bool>;

    /// `None` if the key has neither a holder nor a waiter. It changes nothing.
    fn inspect(&self, key: &Key) -> Pending<Option<LockInfo>>;

    /// Removes every holder, or `only` the one with exactly that token. It alone is never sent twice.
    fn force_release(&self, key: &Key, only: Option<&str>) -> Pending<bool>;

    /// Tries every right that locks need, on a key of its own.
    fn ping(&self) -> Pending<()>;

    /// Why a request on this key has no answer yet, if the store knows: its server could not be
    /// dialled, or another transaction is in the way.
    fn outage(&self, _key: &Key) -> Option<LockError> {
        None
    }

    /// Whether any clean-up of its own is through.
    fn is_settled(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    pub(crate) has_queue: bool,
    /// False once wake-ups are known not to arrive.
    pub(crate) has_wake_ups: bool,
    /// A grant from `exchange` or a wake-up counts only once `renew` has confirmed it.
    pub(crate) grants_need_renewal: bool,
}

/// A request that may take a key. A store that undoes its own failures gives a blank receipt.
pub(crate) struct Sent<T> {
    pub(crate) reply: Pending<T>,
    pub(crate) receipt: Receipt,
}

/// A token that was granted a key.
#[derive(Clone)]
pub(crate) struct Holding {
    pub(crate) key: Key,
    pub(crate) token: Token,
    /// It took the key alone and free, so most likely nothing else is stored there.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(crate) is_alone: bool,
}

pub(crate) enum Attempt {
    Granted,
    Held(Option<Holder>),
}

#[derive(Clone, Default)]
pub(crate) struct Batch {
    pub(crate) releases: Vec<Release>,
    /// The token of a turn that had its key by a hand-over. It takes the place of the holder with its id.
    pub(crate) confirm: Option<Token>,
    /// With this, the client's ticket is dropped, and the first ask that is not granted becomes the
    /// new one. The asks after that are refused. Without it, each ask is one attempt.
    pub(crate) queue: Option<Queueing>,
    pub(crate) asks: Vec<Ask>,
    pub(crate) listens: bool,
}

/// Gives up a key or a ticket.
#[derive(Clone)]
pub(crate) struct Release {
    pub(crate) token: Token,
    pub(crate) keep: Duration,
}

#[derive(Clone)]
pub(crate) struct Queueing {
    /// The request's number, which a grant to its ticket repeats.
    pub(crate) stamp: u64,
    /// How many wait in the client, those who ask included.
    pub(crate) callers: usize,
    /// The age of the first caller whose limit may differ from that of the first ask. Later rivals must not pass it.
    pub(crate) barrier: Option<Duration>,
    /// The first ask may enter as if it were this much older. Its ticket is not.
    pub(crate) head_start: Duration,
}

#[derive(Clone)]
pub(crate) struct Ask {
    pub(crate) token: Token,
    pub(crate) terms: Terms,
    /// How long ago its caller arrived. The server counts back from its own time, so no two clocks are compared.
    pub(crate) age: Duration,
}

impl Batch {
    pub(crate) fn one_try(token: &Token, terms: Terms) -> Self {
        let ask = Ask { token: token.clone(), terms, age: Duration::ZERO };
        Self { asks: vec![ask], ..Self::default() }
    }

    /// How many steps it has before its asks.
    pub(crate) fn holdings(&self) -> usize {
        self.releases.len() + usize::from(self.confirm.is_some())
    }
}

/// The steps as every store reads them, each after a line break. Ages are in µs, and other spans in ms.
impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Release { token, keep } in &self.releases {
            write!(f, "\nrelease {} {}", token.text, millis(*keep))?;
        }
        if let Some(token) = &self.confirm {
            write!(f, "\nconfirm {}", token.text)?;
        }
        if let Some(Queueing { stamp, callers, barrier, head_start }) = &self.queue {
            write!(f, "\nqueue {stamp} {callers} {} ", head_start.as_micros())?;
            match barrier {
                Some(age) => write!(f, "{}", age.as_micros())?,
                None => f.write_str("none")?,
            }
        }
        for Ask { token, terms, age } in &self.asks {
            let (ttl, limit) = (millis(terms.ttl), terms.limit.0);
            write!(f, "\nask {} {ttl} {limit} {}", token.text, age.as_micros())?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Answer {
    /// For the whole `ttl`, counted from the request.
    Granted,
    Queued,
    /// The token is spent, and must not be asked with again.
    Refused,
}

#[derive(Clone, Default)]
pub(crate) struct Report {
    /// For each release, and then the confirmation, whether its token held the key.
    pub(crate) were_held: Vec<bool>,
    /// One for each ask.
    pub(crate) answers: Vec<Answer>,
    /// The age of the oldest ticket of another client, or zero if there is none.
    pub(crate) rival_age: Duration,
    /// About how many clients may get the key before this one.
    pub(crate) ahead: usize,
    /// The time left to the first ticket, unless that is this client's.
    pub(crate) rival_time_left: Option<Duration>,
    /// The first to expire.
    pub(crate) holder: Option<Holder>,
    /// Rivals got in each other's way, and the key may well be free.
    pub(crate) is_contested: bool,
    pub(crate) held: Held,
}

/// A wake-up that grants a ticket the key, for its whole `ttl`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Award {
    pub(crate) serial: u64,
    /// Of the last request that named the ticket, and how long after that request the key was granted.
    pub(crate) stamp: u64,
    pub(crate) after: Duration,
    /// As in a `Report`, at the time of the grant.
    pub(crate) rival_age: Duration,
}

/// Whether a refusal proves that someone holds the key. On a quorum, it may only have met other
/// attempts that fail too.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Held {
    #[default]
    Surely,
    /// A rival has a majority if the servers that did not answer are on its side.
    Possibly,
    /// No rival has a majority.
    ByNobody,
}

impl Report {
    /// From a letter for each step: `1` or `0` for each of the batch's `holdings`, and then the first letter of
    /// each of its `asks`' answers. `None` if they do not match.
    pub(crate) fn of_letters(letters: &str, holdings: usize, asks: usize) -> Option<Self> {
        let (were_held, answers) = letters.split_at_checked(holdings)?;
        let was_held = |letter| Some("01".find(letter)? == 1);
        let answer =
            |letter| Some([Answer::Granted, Answer::Queued, Answer::Refused]["gqr".find(letter)?]);
        let report = Self {
            were_held: were_held.chars().map(was_held).collect::<Option<_>>()?,
            answers: answers.chars().map(answer).collect::<Option<_>>()?,
            ..Self::default()
        };
        (report.answers.len() == asks).then_some(report)
    }

    pub(crate) fn of_one_try(self) -> Attempt {
        if self.answers == [Answer::Granted] {
            Attempt::Granted
        } else {
            Attempt::Held(self.holder)
        }
    }
}
