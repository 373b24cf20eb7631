//! Sells from one stock through the README's function, with no fence and no further option.
//!
//! Three processes share a Redis that is killed and restarted, and nothing may be oversold. A second
//! run adds `lock_delay = "0s"` and must oversell, which shows that the load can do harm.

mod ledger;
mod load;
mod shop;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use lockattr_tests::{Process, Server, until};

use ledger::Ledger;
use load::{Load, STALLED_COMMIT, WRITE_TIMEOUT};
use shop::Ending;

const WORKERS: u64 = 3;
const SALES_PER_RESTART: u32 = 1000;

/// Redis's own defaults, which the other tests' servers turn off.
const SNAPSHOTS: &str = "save 3600 1\nsave 300 100\nsave 60 10000";

#[derive(clap::Args)]
pub struct Args {
    /// The least number of sales. A sale is a write that was sent, whatever became of its caller.
    #[arg(long, default_value_t = 500)]
    sales: u32,
    /// The same for the second run, which has no lock delay.
    #[arg(long, default_value_t = 400)]
    sales_without_delay: u32,
    /// Leave Redis running. Otherwise it is killed once for each 1,000 sales, or part of that.
    #[arg(long)]
    no_restarts: bool,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    load: Load,
    /// Be the worker with this number.
    #[arg(long, hide = true, requires = "ledger")]
    worker: Option<u64>,
    #[arg(long, hide = true)]
    ledger: Option<PathBuf>,
    #[arg(long, hide = true)]
    without_delay: bool,
}

pub async fn run(args: Args) -> Result<()> {
    if let (Some(worker), Some(ledger)) = (args.worker, &args.ledger) {
        let seed = args.seed.wrapping_mul(WORKERS).wrapping_add(worker);
        return shop::run(args.load, ledger, !args.without_delay, seed).await;
    }
    println!(
        "| Lock delay | Sales | Oversold | Restarts | Cancelled after entry | The body's own timeout | `Lost` | Not served | Completed | Completed a second | Seconds |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    let oversold = sell(&args, true)?;
    ensure!(oversold == 0, "{oversold} items were oversold with seed {}", args.seed);
    let oversold = sell(&args, false)?;
    ensure!(oversold > 0, "nothing was oversold without the delay, so the load proves nothing");
    Ok(())
}

/// Prints a row of the table, and gives the number of items oversold.
fn sell(args: &Args, has_delay: bool) -> Result<u32> {
    let mut redis = Server::with(SNAPSHOTS);
    let file = tempfile::NamedTempFile::new()?;
    let mut ledger = Ledger::open(file.path());
    let start = |number| start_worker(number, &redis, file.path(), has_delay);
    let mut workers: Vec<_> = (0..WORKERS).map(start).collect();
    let began = Instant::now();

    let sales = if has_delay { args.sales } else { args.sales_without_delay };
    let restarts = if args.no_restarts { 0 } else { sales.div_ceil(SALES_PER_RESTART) };
    for restart in 1..=restarts {
        await_sales(&mut ledger, sales / (restarts + 1) * restart);
        if args.load.stalls > 0 {
            // Any other write would land before Redis is back, so losing its lock could do no harm.
            until("a write stalls", || ledger.in_flight_for() > STALLED_COMMIT - WRITE_TIMEOUT);
        }
        redis.restart();
        // The harm would show only in the sales that follow.
        let goal = ledger.sales() + 10;
        await_sales(&mut ledger, goal);
    }
    await_sales(&mut ledger, sales);

    ensure!(!workers.iter_mut().any(Process::has_ended), "a worker has failed");
    workers.iter_mut().for_each(Process::kill);
    let seconds = began.elapsed().as_secs_f64();
    let endings: Vec<_> = workers.iter().flat_map(Process::rest).collect();
    let count = |ending: Ending| {
        let name = format!("{ending:?}");
        endings.iter().filter(|line| **line == name).count()
    };
    println!(
        "| {} | {} | {} | {restarts} | {} | {} | {} | {} | {} | {:.1} | {seconds:.0} |",
        if has_delay { "The default" } else { "`\"0s\"`" },
        ledger.sales(),
        ledger.oversold(),
        count(Ending::Cancelled),
        count(Ending::Stalled),
        count(Ending::Lost),
        count(Ending::Unserved),
        count(Ending::Completed),
        count(Ending::Completed) as f64 / seconds,
    );
    Ok(ledger.oversold())
}

/// The worker gets this process's arguments too, and so the same load.
fn start_worker(number: u64, redis: &Server, ledger: &Path, has_delay: bool) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env("LOCKATTR_URL", redis.url());
    command.args(std::env::args_os().skip(1));
    command.args(["--worker", &number.to_string(), "--ledger"]).arg(ledger);
    if !has_delay {
        command.arg("--without-delay");
    }
    Process::spawn(&mut command)
}

/// It gives up only if the sales stop, however far away the goal is.
fn await_sales(ledger: &mut Ledger, goal: u32) {
    while ledger.sales() < goal {
        let before = ledger.sales();
        until("another item is sold", || ledger.sales() > before);
    }
}
