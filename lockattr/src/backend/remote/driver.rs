//! The task that does one line's I/O, on the background thread.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse, ready};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Remote;
use super::line::{Failure, Line};
use super::lines::Change;
use super::store::{Holding, Report, Sent};
use crate::backend::timing::SILENCE;
use crate::env;
use crate::types::error::{LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::receipt::Receipt;
use crate::types::time::{deadline_after, doubled, timeout_at};

enum Event {
    Exchanged(Result<Report, Failure>),
    /// With the place's serial, and when the request was sent.
    Confirmed((u64, Instant, Result<bool>)),
    Woken,
}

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

pub(super) async fn drive(remote: Arc<Remote>, key: Key, sooner: Arc<Notify>) {
    let (mut exchange, mut confirmations) =
        (Fuse::<BoxFuture<_>>::terminated(), FuturesUnordered::new());
    let (mut event, mut receipt) = (Event::Woken, Receipt::default());
    loop {
        let mut failed_release = None;
        let abilities = remote.store.abilities(&key);
        let stepped = remote.lines.step(&key, abilities, |line, now| match event {
            Event::Exchanged(Ok(report)) => line.reported(report, now),
            Event::Exchanged(Err(failure)) => failed_release = line.failed(failure, now),
            Event::Confirmed((serial, sent, held)) => line.confirmed(serial, sent, held, now),
            Event::Woken => {}
        });
        failed_release.iter().for_each(|(site, error)| remote.warn_of_release(*site, &key, error));
        let Some(step) = stepped else { return };
        for (token, ttl) in step.confirm {
            let (serial, sent) = (token.serial, Instant::now());
            let held = remote.store.renew(
                &Holding { key: key.clone(), token, is_alone: false },
                ttl,
                None,
                None,
            );
            confirmations.push(held.map(move |held| (serial, sent, held)));
        }
        if let Some((batch, failures)) = step.send {
            let sent = remote.store.exchange(&key, &batch);
            receipt = sent.receipt.clone();
            exchange = await_report(&remote, sent, failures).boxed().fuse();
        } else if step.withdraw && receipt.withdraw() {
            exchange = ready(Err((None, None))).boxed().fuse();
        }
        event = tokio::select! {
            biased;
            outcome = &mut exchange => Event::Exchanged(outcome),
            Some(outcome) = confirmations.next() => Event::Confirmed(outcome),
            _ = timeout_at(step.next, sooner.notified()) => Event::Woken,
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
    let may_have_run = !receipt.withdraw() && error.as_ref().is_none_or(LockError::is_in_doubt);
    Err((error, may_have_run.then_some(receipt)))
}
