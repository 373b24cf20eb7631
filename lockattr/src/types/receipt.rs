//! How far a request has got, for a sender that has stopped waiting for the reply.
//!
//! A request that never left needs no clean-up. One that was answered needs one release. Only one
//! that left and was never answered can still arrive after that release.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

const QUEUED: u8 = 0;
const WITHDRAWN: u8 = 1;
const SENT: u8 = 2;
const ANSWERED: u8 = 3;

#[derive(Clone, Default)]
pub(crate) struct Receipt(Arc<AtomicU8>);

impl Receipt {
    /// Keeps the request from leaving. False if it is too late.
    pub(crate) fn withdraw(&self) -> bool {
        matches!(self.0.compare_exchange(QUEUED, WITHDRAWN, SeqCst, SeqCst), Ok(_) | Err(WITHDRAWN))
    }

    pub(crate) fn may_still_arrive(&self) -> bool {
        matches!(self.0.load(SeqCst), QUEUED | SENT)
    }

    /// One that may still arrive for as long as either may.
    pub(crate) fn of_both(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(_)) if a.may_still_arrive() => Some(Self::default()),
            (a, b) => b.or(a),
        }
    }

    /// False if the request is withdrawn, and must not leave.
    pub(crate) fn depart(&self) -> bool {
        self.0.compare_exchange(QUEUED, SENT, SeqCst, SeqCst).is_ok()
    }

    /// The server turned the request away without running it.
    pub(crate) fn bounce(&self) {
        let _ = self.0.compare_exchange(SENT, QUEUED, SeqCst, SeqCst);
    }

    pub(crate) fn answer(&self) {
        self.0.store(ANSWERED, SeqCst);
    }
}
