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
//! A token's text starts with `lockattr1:CLIENT:SERIAL`, has no space or line break, and is under 400 bytes.
//!
//! # The queue
//!
//! A store with `has_queue` keeps places in order of arrival, and admits no newcomer while any waits.
//! After each change it grants the key to the places at the front, for as long as they fit. It tells
//! their client through `Report::granted` or `Lines::hand_off`. A wake-up may be lost, since the line
//! asks again when `Report::queued` falls short.
//!
//! A client's places last for `GRACE` after its latest `exchange`, and then all go together. A grant
//! to a client that may be dead ends then too, unless that client renews it or asks again.
//!
//! A store without a queue answers `Refused`, and calls `Lines::freed` when it hears of a release.
//!
//! `backend/model_test.rs` compares a store with the others, on random requests.

use std::time::Duration;

use tokio::time::Instant;

use crate::backend::{Pending, Queries};
use crate::types::error::{LockError, Result};
use crate::types::info::{Holder, LockInfo};
use crate::types::key::Key;
use crate::types::options::{Limit, Terms};
use crate::types::receipt::Receipt;
use crate::types::token::Token;

/// How long a silent client keeps its places, and so how long dead waiters delay the rest. It is part of
/// each stored format, so it cannot change.
pub(crate) const GRACE: Duration = Duration::from_millis(1500);

pub(crate) trait Store: Queries {
    /// They can change, as when a replica connects.
    fn abilities(&self, key: &Key) -> Abilities;

    /// Fails with `Config` for a limit that it cannot enforce.
    fn supports(&self, _limit: Limit) -> Result<()> {
        Ok(())
    }

    /// Takes a free key, as cheaply as it can and without joining a queue.
    fn try_lock(&self, key: &Key, token: &Token, terms: Terms) -> Sent<Attempt>;

    /// Releases, then asks, and keeps this client's places alive. With `batch.listens`, the key's
    /// wake-ups go to the client's `Lines` from then on.
    fn exchange(&self, key: &Key, batch: &Batch) -> Sent<Report>;

    /// Raises the time left to `ttl`. False if the token does not hold the key. A store that can keeps
    /// the `remark` with the holder, and reports it with the time that has passed added. With
    /// `until`, the store waits until then for a slow reply or connection, whatever its timeouts.
    fn renew(
        &self,
        holding: &Holding,
        ttl: Duration,
        remark: Option<&str>,
        until: Option<Instant>,
    ) -> Pending<bool>;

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

    /// Removes every holder, and serves the queue. It alone is never sent twice.
    fn force_release(&self, key: &Key) -> Pending<bool>;

    /// Tries every right that locks need, on a key of its own.
    fn ping(&self) -> Pending<()>;

    /// Why a request on this key has no answer yet, if the store knows: its server could not be
    /// dialled, or another transaction is in the way.
    fn outage(&self, _key: &Key) -> Option<LockError> {
        None
    }

    /// Whether wake-ups are known not to arrive.
    fn lacks_wake_ups(&self) -> bool;

    /// Whether any clean-up of its own is through.
    fn is_settled(&self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Abilities {
    pub(crate) has_queue: bool,
    /// A grant from `exchange` or a wake-up counts only once `renew` has confirmed it.
    pub(crate) confirms_grants: bool,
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
    pub(crate) is_alone: bool,
}

pub(crate) enum Attempt {
    Granted,
    Held(Option<Holder>),
}

#[derive(Clone, Default)]
pub(crate) struct Batch {
    pub(crate) releases: Vec<Release>,
    pub(crate) asks: Vec<Ask>,
    /// `asks` names every place that this client wants, and any other is to go.
    pub(crate) is_complete: bool,
    pub(crate) listens: bool,
}

impl Batch {
    pub(crate) fn one_try(token: &Token, terms: Terms) -> Self {
        Self { asks: vec![Ask { token: token.clone(), terms, waits: false }], ..Self::default() }
    }
}

/// Gives up a key or a place.
#[derive(Clone)]
pub(crate) struct Release {
    pub(crate) token: Token,
    pub(crate) keep: Duration,
}

#[derive(Clone)]
pub(crate) struct Ask {
    pub(crate) token: Token,
    pub(crate) terms: Terms,
    /// If it is not granted, it takes a place in the queue, or keeps the one that it has.
    pub(crate) waits: bool,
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
    /// One for each ask.
    pub(crate) answers: Vec<Answer>,
    /// The serials of this client's places that the request itself has granted the key.
    pub(crate) granted: Vec<u64>,
    /// How many places this client has.
    pub(crate) queued: usize,
    /// How many places all clients have. A store may leave it out unless it answers `Queued`, or has no waiter.
    pub(crate) length: Option<usize>,
    /// About how many clients wait for the key.
    pub(crate) crowd: usize,
    /// At most how many places are ahead of this client's first. A store that sends wake-ups need not say.
    pub(crate) ahead: Option<usize>,
    pub(crate) holder: Option<Holder>,
    /// Rivals got in each other's way, and the key may well be free.
    pub(crate) is_contested: bool,
    pub(crate) held: Held,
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
    pub(crate) fn of_one_try(self) -> Attempt {
        if self.answers == [Answer::Granted] {
            Attempt::Granted
        } else {
            Attempt::Held(self.holder)
        }
    }
}

impl Answer {
    /// From their first letters. `None` unless there is one for each ask.
    pub(crate) fn list(letters: &str, asks: usize) -> Option<Vec<Self>> {
        let answer =
            |letter| Some([Self::Granted, Self::Queued, Self::Refused]["gqr".find(letter)?]);
        let answers: Vec<_> = letters.chars().map(answer).collect::<Option<_>>()?;
        (answers.len() == asks).then_some(answers)
    }
}
