//! Takes all of several keys.
//!
//! A call waits for one key at a time, in byte order, and then holds only keys before that one. So
//! two calls never wait for each other's. Between waits it tries a *wave* of keys at once, keeps
//! those before the first that is held, and gives the others back.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesOrdered, StreamExt};
use tokio::time::Instant;

use super::deadlock::watched;
use super::request::Request;
use super::single::{Taken, first};
use crate::backend::{Bid, Grant, Pending, ReleaseOptions};
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::Key;
use crate::types::options::Wait;
use crate::types::time::{earliest, timeout_at};
use crate::types::token::Token;

/// The first wave's size. Each later one is twice what the last kept, so that little is taken in vain.
const WAVE: usize = 1024;

/// How long a call stays to see keys released that it cannot use. It covers a round trip to a healthy server,
/// and adds little to a `wait`.
const CLEAN_UP: Duration = Duration::from_millis(50);

struct Progress<'a> {
    request: &'a Request,
    taken: Taken,
    rest: &'a [Key],
    /// The keys share it until one has to wait, since it tells since when they are held.
    token: Token,
    delayed_by: Option<Key>,
}

pub(super) async fn take_all(request: &Request) -> Result<Taken> {
    let (key, rest) = request
        .keys
        .split_first()
        .ok_or_else(|| LockError::invalid("the list of keys is empty"))?;
    let taken = first(request, key).await?;
    let token =
        if taken.has_waited { request.token() } else { Token::from_text(taken.lease.token()) };
    let delayed_by = taken.has_waited.then(|| key.clone()).or_else(|| request.delayed_by.clone());
    let mut progress = Progress { request, taken, rest, token, delayed_by };
    match progress.take_rest().await {
        Ok(()) => Ok(progress.taken),
        Err(error) => {
            if error.kind() == ErrorKind::Busy {
                timeout_at(Some(Instant::now() + CLEAN_UP), progress.taken.keeper.release()).await;
            }
            Err(error)
        }
    }
}

impl Progress<'_> {
    async fn take_rest(&mut self) -> Result<()> {
        let mut size = WAVE;
        while !self.rest.is_empty() {
            let before = self.rest.len();
            let must_wait = match size.min(before) {
                1 => true,
                size => match self.try_wave(size).await {
                    Err(error) if self.request.wait.is_over() => return Err(error),
                    Err(error) => {
                        // Too little of the wait may be left to hear that again.
                        if error.kind() == ErrorKind::Busy {
                            self.delayed_by = Some(self.rest[0].clone());
                        }
                        true
                    }
                    Ok(()) => false,
                },
            };
            if must_wait {
                let bid = self.bid(&self.rest[0], self.request.wait);
                let grant =
                    watched(self.request, &self.rest[..1], Some(&self.taken.lease), bid).await;
                self.keep(grant)?;
            }
            size = (2 * (before - self.rest.len())).min(WAVE);
        }
        Ok(())
    }

    async fn try_wave(&mut self, size: usize) -> Result<()> {
        let mut wave: FuturesOrdered<_> =
            self.rest[..size].iter().map(|key| self.bid(key, Wait::Never)).collect();
        while let Some(grant) = wave.next().await {
            // One attempt is no wait, even through a line.
            let Err(error) = self.keep(grant.map(|grant| Grant { has_waited: false, ..grant }))
            else {
                continue;
            };
            crate::env::reached!("a wave of keys is given back" if !wave.is_empty());
            let give_back = async {
                let grants = wave.collect::<Vec<_>>().await.into_iter().flatten();
                join_all(grants.map(|grant| grant.claim.release(ReleaseOptions::default()))).await
            };
            let deadline = earliest(self.request.wait.deadline(), Some(Instant::now() + CLEAN_UP));
            timeout_at(deadline, give_back).await;
            // A release that is still on its way must not undo the next attempt.
            self.token = self.request.token();
            return Err(error);
        }
        Ok(())
    }

    fn bid(&self, key: &Key, wait: Wait) -> Pending<Grant> {
        let bid = self.request.bid(key, self.token.clone(), self.taken.keeper.hold().terms());
        let arrived = self.taken.arrived;
        let bid =
            Bid { wait, arrived, holds_a_key: true, delayed_by: self.delayed_by.clone(), ..bid };
        self.request.core.backend().clone().acquire(bid)
    }

    /// The outcome of a bid for the next key.
    fn keep(&mut self, grant: Result<Grant>) -> Result<()> {
        let key = &self.rest[0];
        let grant = grant.map_err(|error| error.for_key(self.request.short(key)))?;
        if grant.has_waited {
            self.delayed_by = Some(key.clone());
            self.token = self.request.token();
        }
        self.taken.add(key, grant);
        self.rest = &self.rest[1..];
        Ok(())
    }
}
