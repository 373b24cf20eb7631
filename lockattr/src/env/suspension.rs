//! The time that the monotonic clock has missed.

use std::time::Duration;

/// For how long the machine has been suspended in all, which `Instant` does not count. It never falls.
#[cfg(unix)]
pub(crate) fn time_suspended() -> Duration {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use once_cell::race::OnceBox;
    use rustix::time::{ClockId, clock_gettime};

    #[cfg(any(target_os = "android", target_os = "linux"))]
    const CLOCK: ClockId = ClockId::Boottime;
    #[cfg(not(any(target_os = "android", target_os = "linux")))]
    const CLOCK: ClockId = ClockId::Monotonic;
    static ORIGIN: OnceBox<(std::time::Instant, Duration)> = OnceBox::new();
    static NANOS: AtomicU64 = AtomicU64::new(0);

    let uptime = || Duration::try_from(clock_gettime(CLOCK)).unwrap_or_default();
    // In this order, a delay between two readings can only make the result too low, and the next mends that.
    let (awake, booted) = *ORIGIN.get_or_init(|| Box::new((std::time::Instant::now(), uptime())));
    let suspended = uptime().saturating_sub(booted).saturating_sub(awake.elapsed());
    let nanos = u64::try_from(suspended.as_nanos()).unwrap_or(u64::MAX);
    if nanos > NANOS.load(Relaxed) {
        NANOS.fetch_max(nanos, Relaxed);
    }
    Duration::from_nanos(NANOS.load(Relaxed))
}

/// On Windows, `Instant` runs through a suspension.
#[cfg(not(unix))]
pub(crate) fn time_suspended() -> Duration {
    Duration::ZERO
}
