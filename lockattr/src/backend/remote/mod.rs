//! Waiting and clean-up for any backend that is a server.
//!
//! A call that finds its key free talks to the server itself: one request to take it, and one to
//! release it. A call that finds it held waits like this:
//!
//! 1. **Callers wait in their client**, in one `Line` for each key. The server sees only the first, and their number.
//! 2. **A line has one ticket** in the server's queue. It bears the token of the line's first caller,
//!    and that caller's age. The server keeps tickets in order of arrival, which merges the clients' lines.
//! 3. **One request carries all of a line's work**, with one in flight at a time: it releases, confirms, asks for the
//!    key, and replaces the ticket. When the first ticket's turn comes, the server wakes its client.
//! 4. **A grant says how far the way is clear**: up to the arrival of the oldest rival ticket.
//! 5. **A holder hands the key over** to its line's next caller with no request, if that caller arrived
//!    within the clear time. So nobody is passed, but in batched order and under overload.
//! 6. **A hand-over hides no loss.** The call that has ended awaits the next reply, which confirms that the
//!    key is still held. The next body starts at once, if the server saw the key held a moment ago.
//!
//! Where the server keeps no queue, the line has no ticket. It polls, and hands over for a short run.
//!
//! To follow one contended turn, read in this order:
//!
//! | File | The turn |
//! |---|---|
//! | `acquire`, `attempt` | The call finds the key held, and joins the line. |
//! | `line/mod` | The line's state. The call enters it by `join`, and waits in `collect`. |
//! | `driver` | `open_line` starts a task for a new line, which sends its requests. |
//! | `line/request` | The line asks for the key, and gets a ticket. |
//! | `line/reply` | A reply (`reported`) or an award (`awarded`) grants the key. Any other wake-up makes the line ask again. |
//! | `acquire` | `until_granted` makes a claim of the offer, and renews it if need be. |
//! | `claim` | The body has ended, and gives the key back to the line. Its lease says whether that may pass it on. |
//! | `line/mod`, `line/tenure` | The line hands the key over, or releases it. |
//! | `line/reply` | The next request confirms or releases, and `give_verdicts` answers the call that has ended. |
//!
//! Nothing in `line/` does I/O, and it is told the time. Beside that path, `lines` takes in wake-ups, `line/pace` says when
//! to ask again, `trust` how much of a lease counts, and `outcome` which error a call gets. `releaser` repeats releases.
//! `store` is the server's contract, and `backend` is this folder's own. One folder up, `fifo` chooses the next caller,
//! and `roll_call` drops those that are no longer polled.

mod acquire;
mod attempt;
mod backend;
mod claim;
mod driver;
mod line;
mod lines;
mod outcome;
mod releaser;
pub(super) mod store;
mod trust;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::timing::RoundTrip;
use super::{RollCall, Settings};
use crate::env::{self, ExitDelay, Process, Unawaited};
use crate::types::error::LockError;
use crate::types::key::{Key, Prefix};
use crate::types::telemetry::Site;
use crate::types::token::Mint;
pub(super) use lines::Lines;
pub(super) use releaser::PendingRelease;
use releaser::Watchers;
use store::Store;

pub(super) struct Remote {
    store: Box<dyn Store>,
    lines: Arc<Lines>,
    roll_call: Arc<RollCall>,
    mint: Arc<Mint>,
    prefix: Prefix,
    io_timeout: Duration,
    process: Process,
    round_trip: Mutex<RoundTrip>,
    /// How many releases are on callers' connections.
    releasing: AtomicUsize,
    unawaited: Unawaited,
}

impl Remote {
    /// `lines` is where the store sends its wake-ups.
    pub(super) fn new(
        store: impl Store + 'static,
        lines: Arc<Lines>,
        settings: &Settings,
        mint: &Arc<Mint>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: Box::new(store),
            lines,
            roll_call: RollCall::in_background(),
            mint: mint.clone(),
            prefix: settings.prefix(),
            io_timeout: settings.timeouts.io(),
            process: Process::current(),
            round_trip: Mutex::default(),
            releasing: AtomicUsize::new(0),
            unawaited: Unawaited::default(),
        })
    }

    /// Releases a token in the background. The end of the current runtime waits for that.
    pub(super) fn give_back(self: &Arc<Self>, key: &Key, release: PendingRelease) {
        self.release_later(key, PendingRelease { watchers: self.watchers(), ..release });
    }

    fn release_later(self: &Arc<Self>, key: &Key, release: PendingRelease) {
        // A forked child that drops its copy of a call must not release its parent's key.
        if self.process.is_current() {
            self.open_line(key, |line, now| line.releaser.add(release, now));
        }
    }

    fn watchers(&self) -> Watchers {
        Watchers { exit_delay: ExitDelay::new(self.io_timeout), ..Watchers::default() }
    }

    fn warn_of_release(&self, site: Site, key: &Key, error: &LockError) {
        let error = self.prefix.mark(error.retold().for_key(self.prefix.short(key)));
        env::report(move || site.warn("lock release failed; retrying in the background", &error));
    }
}
