//! Where a token may be, so that it can be removed from exactly those servers.
//!
//! A vote ends before the slowest server has answered, and that server may grant the token much
//! later. Each server has a cleaner, which releases it there until nothing can still arrive.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::vote::Votes;
use crate::backend::Backend;
use crate::backend::remote::{PendingRelease, Remote};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::Terms;
use crate::types::receipt::Receipt;
use crate::types::token::Token;

pub(super) struct Tracker {
    cleaners: Vec<Arc<Remote>>,
    /// By key and serial, from the grant until the release.
    held: Mutex<HashMap<(Key, u64), Requests>>,
}

struct Requests {
    terms: Terms,
    /// The requests that asked with the token, each with its server.
    asks: Vec<(usize, Receipt)>,
    spreads: Spreads,
}

impl Requests {
    fn open_asks(&self) -> impl Iterator<Item = &(usize, Receipt)> {
        self.asks.iter().filter(|(_, receipt)| receipt.may_still_arrive())
    }
}

/// How often each server has been asked for the token since the grant.
type Spreads = BTreeMap<usize, u64>;

/// Judges a vote on whether a token is still held.
pub(super) struct Watch {
    tracker: Arc<Tracker>,
    id: (Key, u64),
    /// The counts when the vote began.
    spreads: Spreads,
    /// The asks that were on their way then, each with its server.
    open_asks: Vec<(usize, Receipt)>,
}

/// A token on its way in or out. Dropping it sends the cleaners wherever it may still be.
pub(super) struct Tracked {
    tracker: Arc<Tracker>,
    key: Key,
    token: Token,
    requests: Requests,
    keep_until: Option<Instant>,
    /// Servers with a request that a release could overtake.
    doubted: Vec<usize>,
}

impl Tracker {
    pub(super) fn new(cleaners: Vec<Arc<Remote>>) -> Arc<Self> {
        Arc::new(Self { cleaners, held: Mutex::default() })
    }

    pub(super) fn is_settled(&self) -> bool {
        self.cleaners.iter().all(|cleaner| cleaner.is_settled())
    }

    /// `receipts` has one for each server.
    pub(super) fn attempt(
        self: &Arc<Self>,
        key: &Key,
        token: &Token,
        terms: Terms,
        receipts: &[Receipt],
    ) -> Tracked {
        let asks = receipts.iter().cloned().enumerate().collect();
        let requests = Requests { terms, asks, spreads: Spreads::new() };
        Tracked {
            tracker: self.clone(),
            key: key.clone(),
            token: token.clone(),
            requests,
            keep_until: None,
            doubted: Vec::new(),
        }
    }

    /// Comes before the release is sent. `None` if an earlier try has seen to the token.
    pub(super) fn release(
        self: &Arc<Self>,
        key: &Key,
        token: &Token,
        keep: Duration,
    ) -> Option<Tracked> {
        let requests = locked(&self.held).remove(&(key.clone(), token.serial))?;
        let doubted = requests.open_asks().map(|(server, _)| *server).collect();
        let keep_until = (!keep.is_zero()).then(|| Instant::now() + keep);
        Some(Tracked {
            tracker: self.clone(),
            key: key.clone(),
            token: token.clone(),
            requests,
            keep_until,
            doubted,
        })
    }

    /// The token is about to be given this `ttl`, so a cleaner must outlast it.
    pub(super) fn extend(&self, key: &Key, token: &Token, ttl: Duration) {
        if let Some(requests) = locked(&self.held).get_mut(&(key.clone(), token.serial)) {
            requests.terms.ttl = requests.terms.ttl.max(ttl);
        }
    }

    /// Asks one more server for a token, unless its release has begun.
    pub(super) fn spread(
        &self,
        key: &Key,
        token: &Token,
        server: usize,
        ask: impl FnOnce(Terms) -> Receipt,
    ) {
        if let Some(requests) = locked(&self.held).get_mut(&(key.clone(), token.serial)) {
            // One request that has run is enough to know that the token may be there.
            let mut has_run = false;
            requests.asks.retain(|(at, receipt)| {
                *at != server
                    || (!receipt.withdraw()
                        && (receipt.may_still_arrive() || !std::mem::replace(&mut has_run, true)))
            });
            requests.asks.push((server, ask(requests.terms)));
            *requests.spreads.entry(server).or_default() += 1;
        }
    }

    /// Starts a watch. The vote's requests must be sent afterwards.
    pub(super) fn watch(self: &Arc<Self>, key: &Key, token: &Token) -> Watch {
        let id = (key.clone(), token.serial);
        let so_far = |it: &Requests| (it.spreads.clone(), it.open_asks().cloned().collect());
        let (spreads, open_asks) = locked(&self.held).get(&id).map(so_far).unwrap_or_default();
        Watch { tracker: self.clone(), id, spreads, open_asks }
    }

    fn spreads(&self, id: &(Key, u64)) -> Spreads {
        locked(&self.held).get(id).map(|requests| requests.spreads.clone()).unwrap_or_default()
    }
}

impl Watch {
    /// `None` while neither side has won. A server's no does not count if the server may have got the token since:
    /// from a spread during the vote, or from an earlier ask that it has answered during the vote. An ask that stays
    /// unanswered changes nothing, since one that was lost would otherwise hide that server's no for good.
    pub(super) fn outcome<T>(&self, votes: &Votes<T>, is_yes: impl Fn(&T) -> bool) -> Option<bool> {
        if votes.outcome(&is_yes)? {
            return Some(true);
        }
        let spreads = self.tracker.spreads(&self.id);
        let has_spread_to = |server| spreads.get(&server) > self.spreads.get(&server);
        let has_arrived_at = |server| {
            self.open_asks.iter().any(|(at, receipt)| *at == server && !receipt.may_still_arrive())
        };
        let noes =
            votes.noes(is_yes).filter(|server| !has_spread_to(*server) && !has_arrived_at(*server));
        votes.is_veto(noes.count()).then_some(false)
    }
}

impl Tracked {
    /// The server has refused the token or released it.
    pub(super) fn is_not_on(&mut self, server: usize) {
        if !self.doubted.contains(&server) {
            self.requests.asks.retain(|(at, _)| *at != server);
        }
    }

    pub(super) fn won(mut self) {
        let (terms, asks) = (self.requests.terms, std::mem::take(&mut self.requests.asks));
        let requests = Requests { terms, asks, spreads: Spreads::new() };
        locked(&self.tracker.held).insert((self.key.clone(), self.token.serial), requests);
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let Requests { terms, asks, .. } = &mut self.requests;
        asks.retain(|(_, receipt)| !receipt.withdraw());
        // For each server, one that may still arrive if there is any.
        asks.sort_by_cached_key(|(server, receipt)| (*server, !receipt.may_still_arrive()));
        asks.dedup_by_key(|(server, _)| *server);
        for (server, receipt) in asks.drain(..) {
            let release = PendingRelease::new(self.token.clone(), terms.ttl, Some(receipt));
            let release = PendingRelease { keep_until: self.keep_until, ..release };
            self.tracker.cleaners[server].give_back(&self.key, release);
        }
    }
}
