//! Decides the error of a call that did not get its key.
//!
//! It is `Busy` only if the server said so, and has not been failing or silent since.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::store::{Held, Report};
use crate::backend::Bid;
use crate::types::error::LockError;
use crate::types::info::Holder;
use crate::types::options::Wait;

/// What is known of a key.
#[derive(Clone, Default)]
pub(super) struct Evidence {
    pub(super) last: Heard,
    /// The last holder that was reported, and when. A key that has just come free is still blamed on it.
    holder: Option<Arc<(Holder, Instant)>>,
    /// When the first request left that has no answer yet.
    pub(super) unanswered_since: Option<Instant>,
    /// Why the last grant was of no use to its caller, and until when that explains others' waits.
    pub(super) bad_grant: Option<(LockError, Instant)>,
}

/// The server's last word on the key.
#[derive(Clone, Default)]
pub(super) enum Heard {
    #[default]
    Nothing,
    Held,
    /// Since then a quorum has refused the key, although no rival has a majority.
    Split(Instant),
    Failed(LockError),
}

impl Evidence {
    pub(super) fn hear(&mut self, heard: Heard) {
        if !matches!((&self.last, &heard), (Heard::Split(_), Heard::Split(_))) {
            self.last = heard;
        }
        self.unanswered_since = None;
    }

    /// The report is on asks that were `sent` then.
    pub(super) fn hear_report(&mut self, report: &Report, sent: Instant, now: Instant) {
        self.hear(if report.held == Held::ByNobody { Heard::Split(sent) } else { Heard::Held });
        self.saw(report.holder.clone(), now);
    }

    pub(super) fn saw(&mut self, holder: Option<Holder>, now: Instant) {
        self.holder = holder.map(|holder| Arc::new((holder, now))).or(self.holder.take());
    }

    /// What was heard for earlier callers is out of date. A grant that was of no use still explains the next wait.
    pub(super) fn forget(&mut self) {
        *self = Self { bad_grant: self.bad_grant.take(), ..Self::default() };
    }

    /// Adds what a call learnt from its own attempt.
    pub(super) fn merge(&mut self, other: &Self) {
        if matches!((&self.last, &other.last), (Heard::Nothing, _) | (_, Heard::Failed(_))) {
            self.last = other.last.clone();
        }
        self.holder = self.holder.take().or_else(|| other.holder.clone());
        self.bad_grant = self.bad_grant.take().or_else(|| other.bad_grant.clone());
    }

    /// Takes over what a call's line has learnt. A line that has heard nothing can only add a silence.
    pub(super) fn update_from(&mut self, line: &Self) {
        match line.last {
            Heard::Nothing => {
                self.unanswered_since = line.unanswered_since.or(self.unanswered_since)
            }
            _ => self.clone_from(line),
        }
    }

    pub(super) fn holder(&self) -> Option<&Holder> {
        self.holder.as_deref().map(|(holder, _)| holder)
    }

    /// A silence counts as an outage once it is longer than `tolerated`, and `cause` explains it if it
    /// can. `None` if nothing has been heard, and it is too soon to say why.
    pub(super) fn error(
        &self,
        bid: &Bid,
        tolerated: Duration,
        cause: Option<LockError>,
        now: Instant,
    ) -> Option<LockError> {
        let silence = self.unanswered_since.map_or(Duration::ZERO, |since| now - since);
        let waited = (bid.wait != Wait::Never).then(|| now - bid.began);
        if let Some((error, _)) = self.bad_grant.as_ref().filter(|(_, until)| now < *until) {
            return Some(error.retold());
        }
        let holder = self.holder.as_deref().map(|(holder, at)| holder.aged(now - *at));
        // Once a key is no longer kept, what is in the way is a rival that has not been reported.
        let is_over =
            |holder: &Holder| holder.has_ended() && holder.time_left() == Some(Duration::ZERO);
        Some(match (&self.last, holder.filter(|holder| !is_over(holder))) {
            (Heard::Failed(failure), _) => failure.retold(),
            _ if silence >= tolerated => cause.unwrap_or_else(|| LockError::unanswered(silence)),
            (Heard::Nothing, _) => return cause,
            (Heard::Split(since), _) if waited.is_none() && now - *since >= tolerated => {
                LockError::unavailable(
                    "nobody holds the key, but failed attempts keep the quorum's servers divided",
                )
            }
            (_, Some(holder)) => LockError::held_by(holder, bid.terms.limit, waited),
            (_, None) => LockError::busy("another caller", waited),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A call's line can end while the call renews its grant. Giving that grant back then opens a new one.
    #[test]
    fn a_line_that_has_heard_nothing_erases_nothing_that_a_call_has_heard() {
        let sent = Some(Instant::now());
        let new_line = Evidence { unanswered_since: sent, ..Evidence::default() };
        for heard in [Heard::Held, Heard::Failed(LockError::unavailable("no replica"))] {
            let mut call = Evidence { last: heard.clone(), ..Evidence::default() };
            call.update_from(&new_line);
            assert_eq!(std::mem::discriminant(&call.last), std::mem::discriminant(&heard));
            assert_eq!(call.unanswered_since, sent);
        }
    }
}
