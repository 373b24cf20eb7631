//! Taking keys within one `wait`: one key, all of several, or any one of some segments.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::Instant;

use crate::api::lease::Lease;
use crate::backend::lines::{News, Place};
use crate::backend::{Answer, Key, Kind, Limit, Pending, Ticket};
use crate::call::request::{Request, Wait};
use crate::lease::hold::Hold;
use crate::lease::release::Tenure;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::token::Token;
use crate::types::util::{after, before};

/// How long a call that found the lock busy stays to see its own clean-up through.
const CLEAN_UP: Duration = Duration::from_millis(50);

/// How long a call for segments stays in one queue, whose holder may be slow, before it joins all.
const ONE_QUEUE: Duration = Duration::from_millis(50);

pub(crate) async fn acquire(request: &Request) -> Result<(Tenure, Lease)> {
    if request.core.kind == Kind::Memory {
        // Nothing else in an uncontended call would ever let other tasks run.
        tokio::task::coop::consume_budget().await;
    }
    loop {
        let (tenure, segment) = if request.segments.is_empty() {
            (all(request, &request.keys, request.wait).await?, None)
        } else {
            let (tenure, index) = Box::pin(any(request)).await?;
            (tenure, request.segments.get(index).copied())
        };
        let lease = Lease::of(&tenure.0, segment);
        let bound = request.wait.deadline().filter(|_| !tenure.0.starts_at_once());
        let error = match before(bound, tenure.0.start()).await {
            Some(Ok(now)) => {
                request.policy.site.acquired(lease.key(), now - request.began);
                return Ok((tenure, lease));
            }
            Some(Err(error)) if error.kind() == ErrorKind::Config => return Err(error),
            Some(Err(error)) => LockError::unavailable(format!(
                "the lease did not last until the call could start: {}",
                error.cause()
            )),
            None => LockError::unavailable("Redis did not answer"),
        };
        if request.wait.is_over() {
            return Err(error.for_key(lease.key()));
        }
        let _ = before(request.wait.deadline(), tenure.release()).await;
    }
}

/// The keys are sorted, so two callers never wait for each other's.
async fn all(request: &Request, keys: &[Key], wait: Wait) -> Result<Tenure> {
    let tenure = Tenure(Hold::new(request.core.clone(), request.policy, keys.len()));
    let token = request.core.mint.token(request.policy.site.function);
    let mut attempt = Attempt { request, hold: &tenure.0, wait, news: News::default() };
    for key in keys {
        if let Err(error) = attempt.take(key, token.clone()).await {
            if error.kind() == ErrorKind::Busy {
                before(after(Instant::now(), CLEAN_UP), tenure.release()).await;
            }
            return Err(error.for_key(request.core.short(key)));
        }
    }
    Ok(tenure)
}

/// Tries each segment from a rotating start. If all are busy, waits for any of them.
async fn any(request: &Request) -> Result<(Tenure, usize)> {
    let (core, keys) = (&request.core, &request.keys);
    let first = core.next_segment() % keys.len();
    let indices = (first..keys.len()).chain(0..first);
    let one = |index: usize, wait| {
        all(request, &keys[index..=index], wait).map_ok(move |tenure| (tenure, index))
    };
    let mut failure: Option<LockError> = None;
    // An outage is not to be reported as contention.
    let worse =
        |old: Option<LockError>, new| old.filter(|old| old.kind() != ErrorKind::Busy).or(Some(new));

    let deadline = request.deadline(request.wait);
    for index in indices.clone() {
        if request.wait != Wait::Never && core.lines.length(&keys[index]) > 0 {
            continue;
        }
        match before(deadline, one(index, Wait::Never)).await {
            Some(Ok(taken)) => return Ok(taken),
            Some(Err(error)) if error.kind() == ErrorKind::Config => return Err(error),
            Some(Err(error)) => failure = worse(failure, error),
            None => {
                return Err(LockError::unavailable("Redis did not answer")
                    .for_key(core.short(&keys[index])));
            }
        }
    }
    if !request.wait.is_over() {
        failure = None;
        // To join and leave every queue costs more than the sale. While other calls of this client
        // wait for a segment it will not stand idle, so this one starts in the shortest line only.
        let shortest = indices.clone().min_by_key(|index| core.lines.length(&keys[*index]));
        let left =
            request.wait.deadline().map_or(Duration::MAX, |deadline| deadline - Instant::now());
        let widen = after(Instant::now(), (left / 2).min(ONE_QUEUE));
        let enter = |index: usize| async move {
            if Some(index) != shortest {
                before(widen, core.lines.emptied(&keys[index])).await;
            }
            one(index, request.wait).await
        };
        let mut race: FuturesUnordered<_> = indices.map(enter).collect();
        while let Some(outcome) = race.next().await {
            match outcome {
                Ok(taken) => return Ok(taken),
                Err(error) if error.kind() == ErrorKind::Config => return Err(error),
                Err(error) => failure = worse(failure, error),
            }
        }
    }
    Err(failure.unwrap_or_else(|| {
        LockError::unavailable("Redis did not answer").for_key(core.short(&keys[first]))
    }))
}

struct Attempt<'a> {
    request: &'a Request,
    hold: &'a Arc<Hold>,
    wait: Wait,
    news: News,
}

impl Attempt<'_> {
    async fn take(&mut self, key: &Key, token: Token) -> Result<()> {
        let (core, policy) = (&self.request.core, &self.request.policy);
        let ticket = self.hold.ticket(key.clone(), token);
        let deadline = self.request.deadline(self.wait);
        if policy.limit == Limit::EXCLUSIVE
            && core.lines.length(key) == 0
            && let Some(seizing) = core.backend.seize(&ticket, policy.ttl)
        {
            let sent = Instant::now();
            if self.ask(&ticket, deadline, seizing, |seized| *seized).await? == Some(true)
                && self.hold.admit(sent, policy.ttl, true)
            {
                return Ok(());
            }
        }
        Box::pin(self.contend(ticket, deadline)).await
    }

    async fn contend(&mut self, mut ticket: Ticket, deadline: Option<Instant>) -> Result<()> {
        let (core, policy) = (&self.request.core, &self.request.policy);
        let key = ticket.key.clone();
        let terms = self.hold.terms(&self.hold.state());
        let place = (self.wait != Wait::Never)
            .then(|| Place::join(core, &key, ticket.token.serial, self.request.retry, policy.ttl));
        // A stale connection, or one slow reply, is worth a second try without a pause.
        let mut may_retry = true;

        if let Some(place) =
            place.as_ref().filter(|place| !core.kind.has_queue() && place.is_behind_others())
        {
            place.rest(false, None)?;
            self.rest(place, deadline, None).await?;
        }
        loop {
            place.iter().for_each(Place::asking);
            let sent = Instant::now();
            let acquiring = core.backend.acquire(&ticket, terms, place.is_some());
            let answer = self
                .ask(&ticket, deadline, acquiring, |answer| !matches!(answer, Answer::Refused(_)))
                .await?;
            let queued = matches!(answer, Some(Answer::Queued(_)));
            // Nothing polls in memory, so there a waiter watches the holder's expiry itself.
            let mut expiry = None;
            match answer {
                Some(Answer::Granted) if self.hold.admit(sent, policy.ttl, false) => return Ok(()),
                Some(Answer::Granted) => {
                    let cause = format!(
                        "the grant took {:?}, which leaves too little of the `ttl`",
                        sent.elapsed()
                    );
                    self.news.failure = Some(LockError::unavailable(cause));
                }
                Some(Answer::Queued(holder) | Answer::Refused(holder)) => {
                    expiry = holder
                        .time_left
                        .filter(|_| core.kind == Kind::Memory)
                        .and_then(|left| after(sent, left));
                    self.news = News { holder: Some(Arc::new(holder)), ..News::default() };
                    self.renew_token(&mut ticket);
                }
                None => self.renew_token(&mut ticket),
            }
            if self.news.failure.is_some() && std::mem::take(&mut may_retry) {
                continue;
            }
            let Some(place) = &place else { return Err(self.verdict()) };
            place.rest(queued, Some(self.news.clone()))?;
            if self.rest(place, deadline, expiry).await? {
                return Ok(());
            }
        }
    }

    /// A quorum has undone the failed attempt, and that release may still be on its way.
    fn renew_token(&self, ticket: &mut Ticket) {
        if self.request.core.kind == Kind::Quorum {
            ticket.token = self.request.core.mint.token(self.request.policy.site.function);
        }
    }

    /// Waits for a reason to ask again. True if the key was handed over instead.
    async fn rest(
        &mut self,
        place: &Place<'_>,
        deadline: Option<Instant>,
        expiry: Option<Instant>,
    ) -> Result<bool> {
        if let Some(holder) = &self.news.holder {
            tracing::debug!(key = self.request.core.short(place.key()), %holder, "waiting for lock");
        }
        let Some(prompt) = before(deadline, before(expiry, place.prompted())).await else {
            self.news = place.news();
            return Err(self.verdict());
        };
        // A grant shortened for want of a listener is claimed in full by asking again.
        let grant = prompt.flatten().filter(|grant| grant.span >= self.request.policy.ttl);
        if grant.is_some_and(|grant| self.hold.admit(grant.from, grant.span, false)) {
            return Ok(true);
        }
        self.news = place.news();
        Ok(false)
    }

    /// One request. `None` after a failure that another try may cure.
    async fn ask<T>(
        &mut self,
        ticket: &Ticket,
        deadline: Option<Instant>,
        request: Pending<'_, T>,
        took_effect: fn(&T) -> bool,
    ) -> Result<Option<T>> {
        self.hold.asking(ticket);
        let sent = Instant::now();
        let Some(reply) = before(deadline, request).await else {
            self.news.unanswered_since.get_or_insert(sent);
            return Err(self.verdict());
        };
        match reply {
            Ok(answer) => {
                self.hold.answered(took_effect(&answer));
                self.news.failure = None;
                Ok(Some(answer))
            }
            Err(error) => {
                if !error.is_in_doubt() {
                    self.hold.answered(false);
                }
                if error.kind() != ErrorKind::Unavailable {
                    return Err(error);
                }
                self.news.failure = Some(error);
                Ok(None)
            }
        }
    }

    /// `Busy` only if Redis said so, and has not been failing or silent since.
    fn verdict(&self) -> LockError {
        let waited = self.request.began.elapsed();
        let silence = self.news.unanswered_since.map(|since| since.elapsed()).unwrap_or_default();
        let tolerated =
            (waited / 2).max(Duration::from_millis(150)).min(self.request.core.io_timeout / 2);
        match (&self.news.failure, &self.news.holder) {
            (Some(failure), _) => LockError::new(failure.kind(), failure.cause()),
            (None, Some(holder)) if silence < tolerated => {
                if holder.token.is_none() && holder.time_left.is_none() {
                    // It will never come free, and `Busy` is often ignored.
                    tracing::warn!(
                        template = self.request.policy.site.template,
                        "a lock's key holds data"
                    );
                }
                let waited = if self.wait == Wait::Never {
                    String::new()
                } else {
                    format!(", after waiting {waited:.0?}")
                };
                LockError::new(ErrorKind::Busy, format!("held by {holder}{waited}"))
            }
            (None, _) => LockError::unavailable(format!("Redis did not answer for {silence:.0?}")),
        }
    }
}
