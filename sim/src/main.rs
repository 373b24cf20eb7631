//! Runs the real client and the real Lua or SQL under faults, in virtual time. One seed is one run.
//!
//! A `scenario` is drawn from the seed. The `world` has simulated servers, and processes whose
//! `workload` makes random calls. `faults` strike for a while and then stop. A `witness` checks each
//! call against the guarantees and the servers' `truth`, and at the end nothing may be left.

mod call;
mod faults;
mod history;
mod process;
mod reach;
mod rings;
mod roles;
mod run;
mod scenario;
mod server;
mod truth;
mod waits;
mod witness;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use clap::Parser;

use history::Summary;
use server::postgres::Instance;

/// Runs a range of seeds, and stops at the first that fails.
#[derive(Parser)]
struct Args {
    first: u64,
    count: u64,
    /// Runs them on PostgreSQL, with a real server for each thread.
    #[arg(long)]
    postgres: bool,
    /// Prints how often each rare path was reached, and fails if one never was.
    #[arg(long)]
    reach: bool,
    /// Goes on after a seed has failed.
    #[arg(long)]
    keep_going: bool,
    /// Shows this many events of a seed that fails.
    #[arg(long)]
    trace: Option<usize>,
    /// Prints each request that Redis runs on this key, such as `lock:k3`.
    #[arg(long)]
    key: Option<String>,
    /// By default, one for each core.
    #[arg(long)]
    threads: Option<std::num::NonZero<usize>>,
}

thread_local! {
    /// A runtime swallows the panic of a task.
    static PANIC: std::cell::Cell<Option<String>> = const { std::cell::Cell::new(None) };
}

fn run(seed: u64, instance: &mut Option<Instance>, is_postgres: bool) -> Summary {
    let summary = std::panic::catch_unwind(AssertUnwindSafe(|| {
        run::run(seed, is_postgres.then(|| &*instance.get_or_insert_with(Instance::start)))
    }));
    let mut summary = summary.unwrap_or_default();
    if let Some(panic) = PANIC.take() {
        summary.failure = Some(format!(
            "{}\nSeed {seed} failed: it {panic}",
            summary.failure.unwrap_or_default()
        ));
    }
    summary
}

fn main() -> ExitCode {
    let Args { first, count, postgres, reach, keep_going, trace, key, threads } = Args::parse();
    trace.into_iter().for_each(|events| history::TRACE.store(events, SeqCst));
    key.into_iter().for_each(|key| _ = server::SHOWN_KEY.set(key));
    std::panic::set_hook(Box::new(|panic| PANIC.set(PANIC.take().or(Some(panic.to_string())))));
    let (next, end) = (AtomicU64::new(first), AtomicU64::new(first.saturating_add(count)));
    let summaries = Mutex::new(BTreeMap::new());
    std::thread::scope(|scope| {
        for _ in 0..threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from) {
            scope.spawn(|| {
                let mut instance = None;
                while let seed = next.fetch_add(1, SeqCst)
                    && seed < end.load(SeqCst)
                {
                    let summary = run(seed, &mut instance, postgres);
                    end.fetch_min(
                        if summary.failure.is_some() && !keep_going { seed + 1 } else { u64::MAX },
                        SeqCst,
                    );
                    summaries.lock().unwrap().insert(seed, summary);
                }
            });
        }
    });

    let (mut totals, mut digest, mut failed, end) =
        ([0; 6], DefaultHasher::new(), 0, end.into_inner());
    let mut reached = reach::Counts::new();
    for (_, summary) in summaries.into_inner().unwrap().range(..end) {
        totals = std::array::from_fn(|at| totals[at] + summary.counts[at]);
        for (path, count) in &summary.reached {
            *reached.entry(path).or_default() += count;
        }
        summary.digest.hash(&mut digest);
        if let Some(failure) = &summary.failure {
            println!("{failure}");
            failed += 1;
        }
    }
    let has_gaps = reach && !reach::report(&reached, postgres);
    let ([calls, acquisitions, losses, faults, passes, deadlocks], seeds, digest) =
        (totals, end - first, digest.finish());
    println!(
        "{seeds} seeds, {failed} failed, {calls} calls, {acquisitions} acquisitions, {passes} passed on, {losses} lost, {deadlocks} deadlocks, {faults} faults, digest {digest:016x}"
    );
    ExitCode::from(u8::from(failed > 0 || has_gaps))
}
