//! Finds cycles of calls that hold locks and wait for one another, and ends one wait in each.
//!
//! A wait that has lasted a while, in a call that holds something, becomes a `note`: what it wants,
//! and which holds cannot end before it does. The client posts its notes on a board of its own. A
//! `survey` follows them, from a key to its holders, to their boards, to further keys. In that
//! `graph` each client looks only for cycles whose first wait to end is one of its own, so the
//! clients agree on whom to choose with no vote. The `detector` ends a wait only once it has proof
//! that the whole cycle existed at one moment.

mod detector;
mod graph;
mod note;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::Core;
use super::frame::Frame;
use super::request::Request;
use crate::env;
use crate::lease::Lease;
use crate::types::error::{LockError, Result};
use crate::types::info::{LockInfo, Waiter};
use crate::types::key::Key;
use crate::types::options::Wait;
pub(super) use detector::Detector;
use graph::Graph;
use survey::Survey;
pub(super) use survey::Surveyor;

/// A shorter wait is not followed. Most end sooner, and so cost no request.
const BRIEF: Duration = Duration::from_millis(200);

/// A wait for any one of more segments than this is not followed, since it would use up much of a survey.
const MAX_WANTS: usize = 256;

/// `waiting` is for any one of `wants`. `own` has the keys that the call has taken so far.
pub(super) fn watched<'a, T: Send + 'a>(
    request: &'a Request,
    wants: &'a [Key],
    own: Option<&'a Lease>,
    waiting: BoxFuture<'a, Result<T>>,
) -> BoxFuture<'a, Result<T>> {
    let callers = Frame::current();
    if (callers.is_none() && own.is_none())
        || request.wait == Wait::Never
        || wants.len() > MAX_WANTS
    {
        return waiting;
    }
    let chosen = async move {
        sleep(BRIEF).await;
        let holds = callers.iter().flat_map(|callers| callers.leases()).chain(own).map(Lease::hold);
        let holds = holds.filter(|hold| Arc::ptr_eq(hold.watchdog(), &request.core.watchdog));
        let holds: Vec<_> = holds.flat_map(|hold| note::of_hold(hold.holdings())).collect();
        if holds.is_empty() {
            return None;
        }
        let (limit, deadline) = (request.policy.limit, request.wait.deadline());
        request.core.detector.until_chosen(request.token(), limit, deadline, wants, holds).await
    };
    Box::pin(async move {
        tokio::select! {
            biased;
            outcome = waiting => outcome,
            Some(error) = chosen => Err(broken(request, error)),
        }
    })
}

fn broken(request: &Request, error: LockError) -> LockError {
    let (site, told) = (request.policy.site, request.core.prefix().mark(error.clone()));
    env::report(move || site.warn("deadlock broken", &told));
    error
}

/// One call that holds locks and waits for another.
pub struct Blocked {
    /// The call.
    pub waiter: Waiter,
    /// It needs any one of these.
    pub wants: Vec<LockInfo>,
    /// The keys that it and its callers hold. Of a call with very many, only the last.
    pub holds: Vec<String>,
    /// It is on a cycle, as far as one look can tell.
    pub is_deadlocked: bool,
}

/// Every note that any client has posted.
pub(crate) async fn blocked_calls(core: &Core) -> Result<Vec<Blocked>> {
    let survey = Survey::of_all(&core.detector.surveyor).await?;
    let graph = Graph::new(&survey);
    let rings = graph.rings(|_| true);
    let short = |key: &Key| core.prefix().short(key).to_owned();
    let blocked = survey.notes.iter().enumerate().map(|(index, note)| Blocked {
        waiter: note.waiter(),
        wants: note
            .wants
            .iter()
            .map(|key| LockInfo {
                key: short(key),
                ..survey.locks.get(key).cloned().unwrap_or_else(LockInfo::free)
            })
            .collect(),
        holds: note.holds.chunk_by(|a, b| a.0 == b.0).map(|same| short(&same[0].0)).collect(),
        is_deadlocked: rings.iter().any(|ring| ring.members.contains(&index)),
    });
    Ok(blocked.collect())
}
