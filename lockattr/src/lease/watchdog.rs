//! One client's schedule of renewals, and the background task that runs it.
//!
//! A short hold costs that task nothing: it is woken only for a lease that is due before it would
//! wake anyway.
//!
//! After a *disruption*, when the server may have lost keys or this machine has been suspended, every hold is due at once. So one that is
//! not renewed is booked too, for its end.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::outliving::Outliving;
use crate::backend::Backend;
use crate::env::{self, Process};
use crate::types::key::Prefix;
use crate::types::locked;
use crate::types::time::{earliest, timeout_at};

/// How many renewals start before the connections get to run. It fills one statement on PostgreSQL.
const BURST: usize = 512;

/// Timers stand still while the machine is suspended, so the task looks for a suspension this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// A hold, as the schedule sees it.
pub(super) trait Renewable: Send + Sync {
    /// Renews it, if it is still booked for `due`.
    fn renew_if_due(self: Arc<Self>, due: Instant) -> BoxFuture<'static, ()>;

    fn book_again(self: Arc<Self>);
}

pub(crate) struct Watchdog {
    backend: Arc<dyn Backend>,
    prefix: Prefix,
    outliving: Arc<Outliving>,
    process: Process,
    origin: Instant,
    next_booking: AtomicU64,
    disruptions: AtomicU64,
    schedule: Mutex<Schedule>,
    sooner: Arc<Notify>,
}

#[derive(Default)]
struct Schedule {
    /// By time, then by the booking's number.
    due: BTreeMap<(Instant, u64), Arc<dyn Renewable>>,
    wakes_at: Option<Instant>,
    is_running: bool,
}

/// A hold's entry in the schedule.
pub(super) struct Booking {
    number: u64,
    due: Option<Instant>,
    /// The count of disruptions when the last request left that has confirmed the hold.
    pub(super) confirmed_after: u64,
}

impl Booking {
    pub(super) fn due(&self) -> Option<Instant> {
        self.due
    }

    pub(super) fn is_for(&self, due: Instant) -> bool {
        self.due == Some(due)
    }
}

impl Watchdog {
    pub(crate) fn new(backend: Arc<dyn Backend>, prefix: Prefix) -> Arc<Self> {
        let (schedule, sooner) = (Mutex::default(), Arc::default());
        Arc::new(Self {
            backend,
            prefix,
            outliving: Arc::default(),
            process: Process::current(),
            origin: Instant::now(),
            next_booking: AtomicU64::new(0),
            disruptions: AtomicU64::new(0),
            schedule,
            sooner,
        })
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    pub(crate) fn prefix(&self) -> &Prefix {
        &self.prefix
    }

    /// Its leases are renewed and released there, and nowhere else.
    pub(super) fn process(&self) -> &Process {
        &self.process
    }

    pub(crate) fn outliving(&self) -> &Arc<Outliving> {
        &self.outliving
    }

    pub(super) fn booking(&self) -> Booking {
        let number = self.next_booking.fetch_add(1, Ordering::Relaxed);
        Booking { number, due: None, confirmed_after: self.disruptions() }
    }

    pub(super) fn disruptions(&self) -> u64 {
        self.disruptions.load(Ordering::SeqCst)
    }

    /// A third of the way through the lease, rounded down so that neighbours share a request.
    pub(super) fn renewal_time(&self, until: Instant, ttl: Duration) -> Instant {
        let exact = until.checked_sub(ttl * 2 / 3).unwrap_or(self.origin);
        let step = (ttl / 32).min(Duration::from_millis(50));
        let excess = (exact - self.origin).as_nanos() % step.as_nanos().max(1);
        exact - Duration::from_nanos(excess.try_into().unwrap_or(0))
    }

    pub(super) fn book(
        self: &Arc<Self>,
        hold: &Arc<impl Renewable + 'static>,
        booking: &mut Booking,
        due: Option<Instant>,
    ) {
        if booking.due == due {
            return;
        }
        let mut schedule = locked(&self.schedule);
        if let Some(old) = std::mem::replace(&mut booking.due, due) {
            schedule.due.remove(&(old, booking.number));
        }
        let Some(due) = due else { return };
        schedule.due.insert((due, booking.number), hold.clone());
        if !std::mem::replace(&mut schedule.is_running, true) {
            let (sooner, disrupted) = (self.sooner.clone(), self.backend.disruptions());
            self.backend.spawn(Box::pin(watch(Arc::downgrade(self), sooner, disrupted)));
        }
        if schedule.wakes_at.is_none_or(|planned| due < planned) {
            schedule.wakes_at = Some(due);
            self.sooner.notify_one();
        }
    }

    /// Counts a disruption, and gives the holds to book again. Any that is booked later sees the new count.
    fn disrupt(&self) -> Vec<Arc<dyn Renewable>> {
        self.disruptions.fetch_add(1, Ordering::SeqCst);
        locked(&self.schedule).due.values().cloned().collect()
    }

    /// Starts the renewals that are due, and says when to look again.
    fn start_due(&self) -> Option<Instant> {
        let (now, mut ready) = (Instant::now(), Vec::new());
        let mut schedule = locked(&self.schedule);
        while let Some(first) =
            schedule.due.first_entry().filter(|first| first.key().0 <= now && ready.len() < BURST)
        {
            ready.push(first.remove_entry());
        }
        // A planned time stands even if its lease is gone, or each new lease would wake us.
        let first = schedule.due.first_key_value().map(|((due, _), _)| *due);
        let next = earliest(first, schedule.wakes_at.filter(|planned| *planned > now));
        schedule.wakes_at = next;
        drop(schedule);
        for ((due, _), hold) in ready {
            self.backend.spawn(hold.renew_if_due(due));
        }
        next
    }
}

/// If a renewal hangs for this long, the next goes beside it, on a new connection. They come closer
/// together near the deadline, so that a late recovery still saves the lease.
pub(super) fn pause_after_renewal(time_left: Duration, ttl: Duration) -> Duration {
    (time_left / 2).clamp(ttl / 24, ttl / 6)
}

/// Short enough for a dozen tries in the two thirds of `ttl` that a first failure leaves.
pub(super) fn pause_after_failure(ttl: Duration) -> Duration {
    (ttl / 20).min(Duration::from_millis(200))
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.sooner.notify_one();
    }
}

/// It ends with the client.
async fn watch(watchdog: Weak<Watchdog>, sooner: Arc<Notify>, disrupted: Arc<Notify>) {
    let mut suspended = env::time_suspended();
    while let Some(next) = watchdog.upgrade().map(|watchdog| watchdog.start_due()) {
        if std::mem::replace(&mut suspended, env::time_suspended()) < suspended {
            disrupted.notify_one();
        }
        let next = next.map(|next| next.min(Instant::now() + LONGEST_SLEEP));
        tokio::task::yield_now().await;
        let is_early = next.is_none_or(|next| Instant::now() < next);
        tokio::select! {
            biased;
            () = disrupted.notified() => {
                let holds = watchdog.upgrade().map(|watchdog| watchdog.disrupt());
                for burst in holds.unwrap_or_default().chunks(BURST) {
                    burst.iter().cloned().for_each(Renewable::book_again);
                    tokio::task::yield_now().await;
                }
            }
            _ = OptionFuture::from(is_early.then(|| timeout_at(next, sooner.notified()))) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use lockattr_tests::ms;

    use super::*;
    use crate::backend::{Settings, in_memory};
    use crate::lease::hold::Hold;
    use crate::lease::state_test::PLAIN;

    fn watchdog() -> Arc<Watchdog> {
        Watchdog::new(in_memory(&Settings::new(Vec::new(), false)), Prefix::default())
    }

    #[test]
    fn a_renewal_is_due_a_third_of_the_way_through_and_beside_its_neighbours() {
        let watchdog = watchdog();
        let due = |start, ttl| {
            watchdog.renewal_time(watchdog.origin + ms(start + ttl), ms(ttl)) - watchdog.origin
        };
        assert_eq!(
            [1000, 1049, 1050].map(|start| due(start, 30_000)),
            [11_000, 11_000, 11_050].map(ms)
        );
        assert_eq!([1000, 1029, 1030].map(|start| due(start, 960)), [1320, 1320, 1350].map(ms));
    }

    /// A task that never slept would keep the paused clock still.
    #[tokio::test(start_paused = true)]
    async fn it_sleeps_until_the_first_booking_even_if_that_was_made_last() {
        let watchdog = watchdog();
        for due in [9000, 3000] {
            let (hold, due) = (Hold::new(&watchdog, PLAIN, None, 1), watchdog.origin + ms(due));
            watchdog.book(&hold, &mut watchdog.booking(), Some(due));
            tokio::time::sleep(ms(10)).await;
        }
        for (time, booked) in [(2999, 2), (3001, 1), (8999, 1), (9001, 0)] {
            tokio::time::sleep_until(watchdog.origin + ms(time)).await;
            assert_eq!(locked(&watchdog.schedule).due.len(), booked, "after {time} ms");
        }
    }

    #[test]
    fn renewals_that_hang_or_fail_are_repeated_in_time() {
        let after = |left| pause_after_renewal(ms(left), ms(24_000));
        assert_eq!([16_000, 6000, 500].map(after), [4000, 3000, 1000].map(ms));
        assert_eq!([1000, 30_000].map(|ttl| pause_after_failure(ms(ttl))), [50, 200].map(ms));
    }
}
