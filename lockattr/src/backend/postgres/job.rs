//! One request, from when it is made until it is answered.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::types::error::{LockError, Result};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::receipt::Receipt;
use crate::types::token::Token;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// It goes ahead of all others. With `until`, it may take until then, whatever the timeouts.
    Renewal {
        ttl: Duration,
        until: Option<Instant>,
    },
    Write,
    /// A write that also keeps the client's tickets alive.
    CheckIn,
    /// It draws a fence, and has no key.
    Fence,
    /// Reads go apart from writes: a long answer to a frozen client would hold up their commit.
    Read,
}

pub(super) struct Job {
    pub(super) kind: Kind,
    pub(super) key: Key,
    pub(super) request: String,
    /// If it is sent alone, a `Shortcut` will most likely answer it.
    pub(super) has_shortcut: bool,
    /// For a fence, the keys and tokens to confirm after the draw.
    pub(super) holdings: Vec<(Key, Token)>,
    pub(super) receipt: Receipt,
    /// When the server first found another transaction in its way.
    pub(super) blocked_since: Option<Instant>,
    pub(super) unsent: Option<Unsent>,
    reply: oneshot::Sender<Result<String>>,
}

impl Job {
    pub(super) fn new(
        kind: Kind,
        key: &Key,
        request: String,
    ) -> (Self, oneshot::Receiver<Result<String>>) {
        let ((reply, answer), key, receipt) = (oneshot::channel(), key.clone(), Receipt::default());
        let (has_shortcut, holdings, blocked_since, unsent) = Default::default();
        (
            Self {
                kind,
                key,
                request,
                has_shortcut,
                holdings,
                receipt,
                blocked_since,
                unsent,
                reply,
            },
            answer,
        )
    }

    pub(super) fn until(&self) -> Option<Instant> {
        if let Kind::Renewal { until, .. } = self.kind { until } else { None }
    }

    /// False if nobody wants it any longer, and it must not be sent.
    pub(super) fn depart(&mut self) -> bool {
        if self.reply.is_closed() {
            self.receipt.withdraw();
        }
        self.unsent.iter().for_each(|unsent| unsent.set(false));
        self.receipt.depart()
    }

    /// The server did not run it, so it counts as unsent again.
    pub(super) fn bounce(&self) {
        self.unsent.iter().for_each(|unsent| unsent.set(true));
        self.receipt.bounce();
    }

    pub(super) fn answer(self, answer: String) {
        self.receipt.answer();
        let _ = self.reply.send(Ok(answer));
    }

    pub(super) fn fail(self, error: LockError) {
        let _ = self.reply.send(Err(error));
    }
}

/// The serials of the tokens whose renewal is waiting to be sent.
#[derive(Clone, Default)]
pub(super) struct UnsentRenewals(Arc<Mutex<BTreeSet<u64>>>);

/// One renewal's entry in that set. Dropping it takes the entry out.
pub(super) struct Unsent(UnsentRenewals, u64);

impl UnsentRenewals {
    pub(super) fn add(&self, serial: u64) -> Unsent {
        let unsent = Unsent(self.clone(), serial);
        unsent.set(true);
        unsent
    }

    pub(super) fn contains(&self, serial: u64) -> bool {
        locked(&self.0).contains(&serial)
    }
}

impl Unsent {
    fn set(&self, is_unsent: bool) {
        let mut serials = locked(&self.0.0);
        let _ = if is_unsent { serials.insert(self.1) } else { serials.remove(&self.1) };
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.set(false);
    }
}
