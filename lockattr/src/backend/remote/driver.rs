//! The task that does one line's I/O, on the background thread.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, ready};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Remote;
use super::line::{Failure, Line};
use super::lines::Change;
use super::store::{Report, Sent};
use crate::backend::timing::SILENCE;
use crate::env;
use crate::types::error::Result;
use crate::types::key::Key;
use crate::types::locked;
use crate::types::receipt::Receipt;
use crate::types::time::{deadline_after, doubled, timeout_at};

impl Remote {
    /// Changes the key's line, which is started if there is none.
    pub(super) fn open_line<T>(self: &Arc<Self>, key: &Key, change: impl Change<T>) -> T {
        let new = || Line::new(self.store.abilities(key), self.mint.clone(), Instant::now());
        let (result, sooner) = self.lines.open(key, new, change);
        if let Some(sooner) = sooner {
            env::spawn_background(drive(self.clone(), key.clone(), sooner));
        }
        result
    }
}

async fn drive(remote: Arc<Remote>, key: Key, sooner: Arc<Notify>) {
    let mut in_flight = Fuse::<BoxFuture<_>>::terminated();
    let mut receipt = Receipt::default();
    let mut outcome = None;
    loop {
        let mut warning = None;
        let step =
            remote.lines.step(&key, remote.store.abilities(&key), |line, now| match outcome {
                Some(Ok(report)) => line.reported(&report, now),
                Some(Err(failure)) => warning = line.failed(failure, now),
                None => {}
            });
        warning.iter().for_each(|(site, error)| remote.warn_of_release(*site, &key, error));
        let Some(step) = step else { return };
        step.revoke.iter().filter_map(Weak::upgrade).for_each(|owner| owner.revoked(&key));
        if let Some(batch) = step.send {
            let sent = remote.store.exchange(&key, &batch);
            receipt = sent.receipt.clone();
            in_flight = await_report(&remote, sent, step.failures).boxed().fuse();
        } else if step.withdraw && receipt.withdraw() {
            in_flight = ready(Err(Failure { error: None, left: None })).boxed().fuse();
        }
        outcome = tokio::select! {
            biased;
            outcome = &mut in_flight => Some(outcome),
            _ = timeout_at(step.next, sooner.notified()) => None,
        };
    }
}

/// Gives up early on a connection that has gone silent. A server that is slow for other lines too gets
/// no second copy, and each of the `failures` before doubles the time allowed.
async fn await_report(
    remote: &Remote,
    request: Sent<Report>,
    failures: u32,
) -> Result<Report, Failure> {
    let (sent, Sent { mut reply, receipt }) = (Instant::now(), request);
    let allowed = || doubled(locked(&remote.round_trip).silence(SILENCE), failures, Duration::MAX);
    let error = loop {
        match timeout_at(deadline_after(sent, allowed()), &mut reply).await {
            Some(Ok(report)) => {
                locked(&remote.round_trip).record(sent.elapsed());
                return Ok(report);
            }
            Some(Err(error)) => break Some(error),
            None if sent.elapsed() >= allowed() => break None,
            None => {}
        }
    };
    let left = (!receipt.withdraw()).then_some(receipt);
    Err(Failure { error, left })
}
