//! lockattr beside other locks. Each part prints a Markdown table.

mod build_cost;
mod chart;
mod contender;
mod cost;
mod external;
mod fleet;
mod limits;
mod memory;
mod overload;
mod postgres;
mod roles;
mod speed;
mod stress;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Lone,
    Spread,
    Hot,
    Shuffled,
    Singles,
    Crowd,
    Link,
    Quorum,
    Topologies,
    Postgres,
    Limits,
    Overload,
    Fleet,
    Roles,
    Stress,
    Memory,
    Build,
}

#[derive(Parser)]
struct Args {
    /// By default, all.
    parts: Vec<Part>,
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of one contender's turn in a round.
    #[arg(long, default_value_t = 1000)]
    millis: u64,
    /// Run only the locks, or the stress cases, with these names. Ratios are to the first lock.
    #[arg(long, num_args = 1..)]
    only: Vec<String>,
    /// Write performance.svg to this folder.
    #[arg(long)]
    charts: Option<PathBuf>,
    /// One memory measurement, which needs a fresh process.
    #[arg(long, hide = true, num_args = 3)]
    probe: Vec<String>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if let [what, count, url] = &args.probe[..] {
        return memory::probe(what, count.parse()?, url).await;
    }
    let wanted = |part| args.parts.is_empty() || args.parts.contains(&part);
    let plan = speed::Plan { rounds: args.rounds, turn: Duration::from_millis(args.millis) };
    // The first parts are the works, in order.
    let parts = Part::value_variants().iter().copied().zip(speed::WORKS);
    let works: Vec<_> = parts.filter(|(part, _)| wanted(*part)).map(|(_, work)| work).collect();
    if !works.is_empty() {
        let panels = speed::against_peers(&works, plan, &args.only).await?;
        if let Some(folder) = &args.charts {
            std::fs::write(folder.join("performance.svg"), chart::bars(&panels))?;
        }
    }
    if wanted(Part::Topologies) {
        speed::across_topologies(plan).await?;
    }
    if wanted(Part::Postgres) {
        postgres::report(plan, &args.only).await?;
    }
    if wanted(Part::Limits) {
        limits::report(&args.only).await?;
    }
    if wanted(Part::Overload) {
        overload::against_peers().await?;
    }
    if wanted(Part::Fleet) {
        fleet::report(&args.only).await?;
    }
    if wanted(Part::Roles) {
        roles::report().await?;
    }
    if wanted(Part::Stress) {
        stress::report(&args.only).await?;
    }
    if wanted(Part::Memory) {
        memory::report()?;
    }
    if wanted(Part::Build) {
        build_cost::report()?;
    }
    Ok(())
}
