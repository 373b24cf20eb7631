//! Re-entry along the call tree.
//!
//! A call that a locked body awaits
//! finds the holds above it in the current `Frame`, and a spawned task finds none. Calls that share a hold still exclude each
//! other at each key. Each takes its `Share` at the `Gate` of the nearest caller that has the key, and has a
//! gate of its own for the calls inside it, so the work of entering does not grow with the depth.

use std::sync::Arc;

use tokio::time::Instant;

use super::frame::{Frame, Share};
use super::request::Request;
use crate::lease::Lease;
use crate::types::error::{ErrorKind, LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::{Limit, Wait};
use crate::types::time::timeout_at;

/// Where a call finds a key that its callers hold.
enum Source<'a> {
    Owner(&'a Frame, &'a Lease),
    Share(&'a Arc<Share>),
}

impl Frame {
    fn source(&self, request: &Request, key: &str) -> Option<Source<'_>> {
        let is_ours = |lease: &Lease| Arc::ptr_eq(lease.hold().watchdog(), &request.core.watchdog);
        self.chain().find_map(|frame| {
            let share = frame
                .shares
                .binary_search_by(|share| (*share.key).cmp(key))
                .ok()
                .map(|at| &frame.shares[at]);
            let own = || frame.own.as_ref().filter(|own| is_ours(own) && own.hold().has_key(key));
            share
                .filter(|share| is_ours(&share.lease))
                .map(Source::Share)
                .or_else(|| Some(Source::Owner(frame, own()?)))
        })
    }

    /// Takes the keys that the call tree holds out of `request`, and waits for a share of each.
    pub(super) async fn inherit(&self, request: &mut Request) -> Result<Vec<Arc<Share>>> {
        let (mut found, mut rest) = (Vec::new(), Vec::new());
        for (index, key) in request.keys.iter().enumerate() {
            let Some(source) = self.source(request, key) else {
                rest.push(key.clone());
                continue;
            };
            let segment = request.segments.get(index).copied();
            let lease = source.lease().narrowed(key, segment);
            refuse_sharing(request, &lease)?;
            found.push((key.clone(), lease, source));
            if segment.is_some() {
                rest.clear();
                break;
            }
        }
        request.keys = rest.into();
        let mut shares = Vec::new();
        for (key, lease, source) in found {
            let share = Share::take(request, key, lease, source).await?;
            if share.visits.iter().any(|visit| visit.has_waited) {
                request.delayed_by = Some(share.key.clone());
            }
            shares.push(share);
        }
        Ok(shares)
    }
}

impl Source<'_> {
    fn lease(&self) -> &Lease {
        match self {
            Self::Owner(_, lease) => lease,
            Self::Share(share) => &share.lease,
        }
    }
}

fn refuse_sharing(request: &Request, lease: &Lease) -> Result<()> {
    let (wanted, held) = (request.policy.limit, lease.hold().policy().limit);
    let cause = if !request.is_reentrant {
        "a caller holds it, and `reentrant` is off, as it is by default on a `blocking` call: \
         set `reentrant = true` if this call is always nested, and never a job that its thread has stolen"
    } else if wanted < held && held == Limit::READ {
        "a caller holds it for reading, which this call would have to exclude"
    } else if wanted < held && wanted == Limit::EXCLUSIVE {
        "a caller holds it with a permit, which this call would have to exclude"
    } else {
        return Ok(());
    };
    Err(LockError::new(ErrorKind::Deadlock, cause).for_key(lease.key()))
}

/// A guard can leave the call tree, so it cannot share the tree's hold, and would wait for ever.
pub(super) fn refuse_held(request: &Request) -> Result<()> {
    let Some(frame) = Frame::current() else { return Ok(()) };
    let held: Vec<_> =
        request.keys.iter().filter(|key| frame.source(request, key).is_some()).collect();
    match held.first() {
        Some(key) if request.segments.is_empty() || held.len() == request.keys.len() => {
            let cause =
                "a caller holds it, and `acquire()` cannot re-enter: use `run` or the attribute";
            Err(LockError::new(ErrorKind::Deadlock, cause).for_key(request.short(key)))
        }
        _ => Ok(()),
    }
}

impl Share {
    async fn take(
        request: &Request,
        key: Key,
        lease: Lease,
        source: Source<'_>,
    ) -> Result<Arc<Self>> {
        let reads = request.policy.limit == Limit::READ;
        let deadline = if request.wait == Wait::Never {
            Some(Instant::now())
        } else {
            request.wait.deadline()
        };
        let (gate, outer) = match source {
            Source::Share(share) => (share.inner.clone(), Some(share.clone())),
            Source::Owner(frame, _) => (
                locked(frame.gates.get_or_init(Box::default))
                    .entry(key.clone())
                    .or_default()
                    .clone(),
                None,
            ),
        };
        // A write inside a read must also keep out those who read beside that one.
        let readers = std::iter::successors(outer.as_deref(), |share| share.outer.as_deref());
        let readers = readers
            .take_while(|share| !reads && share.reads)
            .filter_map(|share| share.visits.first());
        let gates: Vec<_> = [(gate, None)]
            .into_iter()
            .chain(readers.map(|visit| (visit.gate().clone(), Some(visit.number()))))
            .collect();
        let mut visits = Vec::new();
        for (gate, caller) in gates {
            let entering = gate.enter(reads, caller, request.core.backend().roll_call());
            let Some(visit) = timeout_at(deadline, entering).await else {
                let cause = "held by another call inside the same holder";
                return Err(LockError::new(ErrorKind::Busy, cause).for_key(lease.key()));
            };
            visits.push(visit);
        }
        Ok(Arc::new(Self { key, lease, reads, outer, visits, inner: Arc::default() }))
    }
}
