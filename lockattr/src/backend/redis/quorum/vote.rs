//! Collects the servers' answers to one request, for no longer than they matter.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use crate::backend::Pending;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::locked;
use crate::types::time::timeout_at;

/// How long the other servers get once a majority has answered. It covers a hop to another zone, and is the
/// most that a frozen server costs one request.
const STRAGGLERS: Duration = Duration::from_millis(30);

/// For this long, a server that has wasted that time gets no more. So a frozen one costs a caller about 6%.
const LAGGING: Duration = Duration::from_millis(500);

/// Each server's answer, if it gave one.
pub(super) struct Votes<T>(Vec<Option<Result<T>>>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Enough {
    No,
    /// The rest are worth a moment.
    Soon,
    Yes,
}

pub(super) struct VoteCounter {
    /// For each server, until when it counts as lagging.
    lagging: Mutex<Vec<Option<Instant>>>,
}

impl VoteCounter {
    pub(super) fn new(servers: usize) -> Self {
        Self { lagging: Mutex::new(vec![None; servers]) }
    }

    /// It also stops once too many have failed.
    pub(super) async fn collect<T>(
        &self,
        replies: Vec<Pending<T>>,
        enough: impl Fn(&Votes<T>) -> Enough,
    ) -> Votes<T> {
        let mut votes = Votes(replies.iter().map(|_| None).collect());
        let numbered = |(server, reply): (usize, Pending<T>)| reply.map(move |vote| (server, vote));
        let mut open: FuturesUnordered<_> = replies.into_iter().enumerate().map(numbered).collect();
        let mut deadline = None;
        while let Some(Some((server, vote))) = timeout_at(deadline, open.next()).await {
            votes.0[server] = Some(vote);
            let now = Instant::now();
            let mut lagging = locked(&self.lagging);
            lagging[server] = None;
            let mut absent = votes.0.iter().zip(&*lagging).filter(|(vote, _)| vote.is_none());
            match enough(&votes) {
                _ if votes.is_veto(votes.failures().count()) => return votes,
                Enough::Yes => return votes,
                Enough::Soon if absent.all(|(_, until)| until.is_some_and(|until| now < until)) => {
                    return votes;
                }
                Enough::Soon => deadline = deadline.or(Some(now + STRAGGLERS)),
                Enough::No => {}
            }
        }
        for (vote, until) in votes.0.iter().zip(locked(&self.lagging).iter_mut()) {
            *until = vote.is_none().then(|| Instant::now() + LAGGING);
        }
        votes
    }
}

impl<T> Votes<T> {
    pub(super) fn majority(&self) -> usize {
        self.0.len() / 2 + 1
    }

    /// Whether so many servers leave too few for a majority.
    pub(super) fn is_veto(&self, count: usize) -> bool {
        self.0.len() - count < self.majority()
    }

    pub(super) fn of(&self, server: usize) -> Option<&T> {
        self.0.get(server)?.as_ref()?.as_ref().ok()
    }

    pub(super) fn answers(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().flatten()
    }

    /// The servers that have said no.
    pub(super) fn noes(&self, is_yes: impl Fn(&T) -> bool) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(move |server| self.of(*server).is_some_and(|vote| !is_yes(vote)))
    }

    pub(super) fn into_answers(self) -> impl Iterator<Item = T> {
        self.0.into_iter().flatten().flatten()
    }

    /// How many servers have failed or not answered yet.
    pub(super) fn missing(&self) -> usize {
        self.0.len() - self.answers().count()
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &LockError> {
        self.0.iter().flatten().filter_map(|vote| vote.as_ref().err())
    }

    /// `None` while neither side has won.
    pub(super) fn outcome(&self, is_yes: impl Fn(&T) -> bool) -> Option<bool> {
        let yes = self.answers().filter(|answer| is_yes(answer)).count();
        (yes >= self.majority() || self.is_veto(self.answers().count() - yes))
            .then(|| yes >= self.majority())
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.answers().count() >= self.majority()
    }

    /// `enough`, once a majority has answered, whatever they said.
    pub(super) fn on_quorum(&self, enough: Enough) -> Enough {
        if self.has_quorum() { enough } else { Enough::No }
    }

    pub(super) fn too_few(&self) -> LockError {
        let refusals = self.failures().filter(|error| error.kind() == ErrorKind::Config).count();
        let kind = if self.is_veto(refusals) { ErrorKind::Config } else { ErrorKind::Unavailable };
        let (needed, all) = (self.majority(), self.0.len());
        let cause = format!("{needed} of {all} servers must agree, and too few did");
        match LockError::of_several(self.failures()) {
            Some(failures) => failures.reworded(kind, format!("{cause}: {}", failures.cause())),
            None => LockError::new(kind, cause),
        }
    }
}
