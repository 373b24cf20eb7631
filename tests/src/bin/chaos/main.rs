//! Runs worker processes on mixed kinds of lock under random faults, and checks their history.
//!
//! The seed fixes the faults and each worker's choices. The timing is the machine's.

mod check;
mod deploy;
mod history;
mod payments;
mod scenario;
mod stage;
mod stock;
mod worker;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand, ValueEnum};

use scenario::Scenario;
use stage::Stage;

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    #[command(subcommand)]
    service: Option<Service>,
    /// By default, all.
    scenarios: Vec<Scenario>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The least number of faults in each scenario. Every kind of fault happens at least once.
    #[arg(long, default_value_t = 0)]
    faults: usize,
    /// The least number of acquisitions in each scenario.
    #[arg(long, default_value_t = 1000)]
    acquisitions: usize,
    /// Use a lock that never renews and never checks, to see the checker catch it.
    #[arg(long)]
    broken: bool,
    /// Be a worker: the history file, the store's URL, and the locks' URLs.
    #[arg(long, hide = true, num_args = 3..)]
    worker: Vec<String>,
}

#[derive(Subcommand)]
enum Service {
    /// Runs three processes of the `payments` example, and audits their accounts.
    Payments(payments::Args),
    /// Replaces each process of a fleet that shares roles, and then kills one.
    Deploy(deploy::Args),
    /// Sells from one stock through the README's function, and checks that nothing is oversold.
    Stock(stock::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut args = Args::parse();
    match args.service.take() {
        Some(Service::Payments(args)) => return payments::run(&args).await,
        Some(Service::Deploy(args)) => return deploy::run(&args).await,
        Some(Service::Stock(args)) => return stock::run(args).await,
        None => {}
    }
    if let [history, store, urls @ ..] = &args.worker[..] {
        return worker::run(args.scenarios[0], args.seed, args.broken, history, store, urls).await;
    }
    println!(
        "| Scenario | Acquisitions | Faults | Of which can lose a lock | Lost | Overlaps | Of which reported `Lost` | Stale writes refused |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    for &scenario in
        if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios }
    {
        run(scenario, &args).await.map_err(|error| {
            error.context(format!("{} failed with seed {}", scenario.name(), args.seed))
        })?;
    }
    Ok(())
}

async fn run(scenario: Scenario, args: &Args) -> Result<()> {
    let mut stage = Stage::start(scenario, args.seed, args.broken);
    let mut kinds = scenario.faults();
    let (faults, mut lossy) = (args.faults.max(kinds.len()), Vec::new());
    for done in 0..faults {
        if done % kinds.len() == 0 {
            stage.random.shuffle(&mut kinds);
        }
        let fault = kinds[done % kinds.len()];
        // Spreads the acquisitions evenly over the faults.
        stage.await_progress(args.acquisitions * done / faults);
        let began = history::now();
        stage.inject(fault);
        lossy.extend(scenario.can_lose_locks(fault).then(|| began..history::now()));
    }
    stage.await_progress(args.acquisitions);
    stage.take_every_key().await?;
    let left = stage.stop();

    let leases: Vec<_> = stage.history.leases.values().collect();
    let overlaps = check::check(&leases, &lossy).map_err(anyhow::Error::msg)?;
    ensure!(left.is_empty(), "keys were left behind: {left:?}");
    let refused = worker::audit(&stage.store)?;
    let lost = leases.iter().filter(|lease| lease.lost).count();
    let (name, reported) = (scenario.name(), overlaps.iter().filter(|lease| lease.lost).count());
    println!(
        "| {name} | {} | {faults} | {} | {lost} | {} | {reported} | {refused} |",
        leases.len(),
        lossy.len(),
        overlaps.len()
    );
    Ok(())
}
