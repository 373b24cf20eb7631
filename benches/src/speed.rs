//! Throughput and fairness, in interleaved rounds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockattr_tests::{Deployment, Proxy, Server, Topology, ms};

use crate::chart::Panel;
use crate::contender::{
    LAST_RELEASE, LIMIT, Locker, Sample, Setting, WITH_PROOF, Work, connect, drive,
};
use crate::cost::{self, Cost};
use crate::external::External;

const HOT: Work = Work {
    title: "64 tasks in 4 clients on one key",
    clients: 4,
    tasks: 64,
    hot: true,
    is_shuffled: false,
    setting: Setting::Loopback,
};

pub const WORKS: [Work; 8] = [
    Work { title: "1 task, empty body", clients: 1, tasks: 1, hot: false, ..HOT },
    Work { title: "512 tasks, each on its own key", clients: 1, tasks: 512, hot: false, ..HOT },
    HOT,
    Work { title: "The same, with random pauses", is_shuffled: true, ..HOT },
    Work { title: "32 clients of one task on one key", clients: 32, tasks: 32, ..HOT },
    Work { title: "640 tasks in 4 clients on one key", tasks: 640, ..HOT },
    Work { title: "64 tasks on one key, over a 1 ms link", setting: Setting::Link, ..HOT },
    Work { title: "64 tasks on one key, on a quorum of 3", setting: Setting::Quorum, ..HOT },
];

#[derive(Clone, Copy)]
pub struct Plan {
    pub rounds: u32,
    pub turn: Duration,
}

enum Runner {
    Rust(Arc<Vec<Locker>>),
    External(External),
}

pub struct Contender {
    name: String,
    runner: Runner,
}

impl Contender {
    pub fn new(name: &str, lockers: Vec<Locker>) -> Self {
        Self { name: name.into(), runner: Runner::Rust(lockers.into()) }
    }
}

/// One contender's medians.
pub struct Row {
    name: String,
    rates: Vec<f64>,
    worst_wait: f64,
    turns_each: (f64, f64),
    /// For each lock.
    cost: Cost,
    is_in_process: bool,
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}

fn takes_part(name: &str, work: Work) -> bool {
    match name {
        "lockattr" | LAST_RELEASE | "rslock" => true,
        "lockattr, batched" | LIMIT => work.hot,
        // The programs in other languages have four clients, which never pause.
        _ if work.setting == Setting::Quorum || work.is_shuffled || work.clients > 4 => false,
        WITH_PROOF => !work.hot,
        // Uncontended, these are the same as their siblings or slower.
        "rslock, 2 ms retry" | "Redisson fair lock" => work.hot,
        // Its waiters poll in step, and leave at about ten a second when a turn ends.
        "async-redis-lock" => !work.hot || work.tasks <= 64,
        _ => true,
    }
}

/// `server` holds the counter, which bodies reach at `url`.
pub async fn measure(
    contenders: &mut [Contender],
    (server, url): (&Server, &str),
    cpu_seconds: &dyn Fn() -> f64,
    work: Work,
    plan: Plan,
) -> Result<Vec<Row>> {
    let store = connect(url).await?;
    let mut entrants: Vec<_> = contenders
        .iter_mut()
        .filter(|c| takes_part(&c.name, work))
        .map(|c| (c, Vec::new()))
        .collect();
    let count = entrants.len();
    // Round 0 warms up, and the JVM needs longer. Each round starts with another contender.
    for round in 0..=plan.rounds as usize {
        for index in (0..count).map(|index| (index + round) % count) {
            let (contender, samples) = &mut entrants[index];
            let length = if round > 0 {
                plan.turn
            } else if contender.name.starts_with("Redisson") {
                plan.turn * 5
            } else {
                plan.turn / 4
            };
            server.run(&["SET", "counter", "0"]);
            let before = cost::so_far(cpu_seconds());
            let sample = match &mut contender.runner {
                Runner::Rust(lockers) => drive(lockers, &store, work, length).await?,
                Runner::External(peer) => tokio::task::block_in_place(|| peer.drive(work, length))?,
            };
            let after = cost::so_far(cpu_seconds());
            let cost: Cost =
                std::array::from_fn(|at| (after[at] - before[at]) / sample.turns as f64);
            let counted: u64 = server.query(&["GET", "counter"]);
            ensure!(
                !work.hot || counted == sample.turns,
                "{} let holders overlap: {counted} of {}",
                contender.name,
                sample.turns
            );
            samples.extend((round > 0).then_some((sample, cost)));
        }
    }
    let row = |(contender, samples): (&mut Contender, Vec<(Sample, Cost)>)| {
        let middle = |value: fn(&Sample) -> f64| {
            median(&sorted(samples.iter().map(|(sample, _)| value(sample))))
        };
        Row {
            name: contender.name.clone(),
            rates: sorted(
                samples
                    .iter()
                    .map(|(sample, _)| sample.turns as f64 / sample.elapsed.as_secs_f64()),
            ),
            worst_wait: middle(|sample| sample.worst_wait.as_secs_f64() * 1e3),
            turns_each: (
                middle(|sample| sample.turns_each.0 as f64),
                middle(|sample| sample.turns_each.1 as f64),
            ),
            cost: std::array::from_fn(|at| {
                median(&sorted(samples.iter().map(|(_, cost)| cost[at])))
            }),
            is_in_process: matches!(contender.runner, Runner::Rust(_)),
        }
    };
    Ok(entrants.into_iter().map(row).collect())
}

/// Those that take part in any of `works`.
async fn contenders(urls: &[String], works: &[Work], only: &[String]) -> Result<Vec<Contender>> {
    let wanted = |name: &str| {
        (only.is_empty() || only.iter().any(|other| other == name))
            && works.iter().any(|work| takes_part(name, *work))
    };
    let (url, mut contenders) = (urls[0].as_str(), Vec::new());
    for (index, name) in Locker::NAMES.into_iter().enumerate().filter(|(_, name)| wanted(name)) {
        let mut lockers = Vec::new();
        for _ in 0..works.iter().map(|work| work.clients).max().unwrap_or(0) {
            lockers.push(Locker::open(index, urls).await?);
        }
        contenders.push(Contender::new(name, lockers));
    }
    for (name, peer, arguments, tools) in [
        ("Redisson RLock", "redisson", &["Bench.java", url, "plain"][..], &["java", "mvn"][..]),
        ("Redisson fair lock", "redisson", &["Bench.java", url, "fair"], &["java", "mvn"]),
        ("redsync", "redsync", &[url], &["go"]),
    ] {
        match wanted(name).then(|| External::start(peer, arguments, tools)) {
            Some(Some(peer)) => {
                contenders.push(Contender { name: name.into(), runner: Runner::External(peer) })
            }
            Some(None) => println!("{name}: not run; it needs {}", tools.join(" and ")),
            None => {}
        }
    }
    Ok(contenders)
}

pub async fn against_peers(works: &[Work], plan: Plan, only: &[String]) -> Result<Vec<Panel>> {
    let servers = [(); 3].map(|()| Server::start());
    let link = Proxy::to(servers[0].port);
    link.set_delay(ms(1));
    println!(
        "Redis {}, {} cores",
        servers[0].info::<String>("redis_version").unwrap_or_default(),
        std::thread::available_parallelism()?
    );
    let mut panels = Vec::new();
    for works in works.chunk_by(|a, b| a.setting == b.setting) {
        let urls = match works[0].setting {
            Setting::Loopback => vec![servers[0].url()],
            Setting::Link => vec![link.url()],
            Setting::Quorum => servers.iter().map(Server::url).collect(),
        };
        let mut contenders = contenders(&urls, works, only).await?;
        for &work in works {
            let rows = measure(
                &mut contenders,
                (&servers[0], &urls[0]),
                &|| servers[0].cpu_seconds(),
                work,
                plan,
            )
            .await?;
            print_table(work, &rows);
            let shown = rows.into_iter().filter(|row| row.name != LAST_RELEASE);
            let bars = shown.map(|row| (row.name, median(&row.rates))).collect();
            panels.push(Panel { title: work.title, bars });
        }
    }
    Ok(panels)
}

pub fn print_table(work: Work, rows: &[Row]) {
    let counts_allocations = cfg!(feature = "allocations");
    let mut heads =
        vec!["Lock", "Per second", "Range", "lockattr is", "Server µs", "Client µs", "Sleeps"];
    heads.extend(counts_allocations.then_some("Allocations"));
    heads.extend(if work.hot { &["Worst wait, ms", "Turns per task"][..] } else { &[] });
    println!(
        "\n### {}\n\n| {} |\n|---|{}",
        work.title,
        heads.join(" | "),
        "--:|".repeat(heads.len() - 1)
    );
    for Row { name, rates, worst_wait, turns_each: (fewest, most), cost, is_in_process } in rows {
        let (rate, low, high) = (median(rates), rates[0], rates[rates.len() - 1]);
        let ratio = median(&rows[0].rates) / rate;
        print!("| {name} | {rate:.0} | {low:.0}–{high:.0} | {ratio:.2}x | {:.1} |", cost[3]);
        for count in &cost[..2 + usize::from(counts_allocations)] {
            print!(" {} |", if *is_in_process { format!("{count:.1}") } else { String::new() });
        }
        println!(
            "{}",
            if work.hot {
                format!(" {worst_wait:.0} | {fewest}–{most} |")
            } else {
                String::new()
            }
        );
    }
}

pub async fn across_topologies(plan: Plan) -> Result<()> {
    use Topology::{Cluster, Quorum, Redisson, Replicated, Sentinel, Single};
    let store = Server::start();
    let deployments =
        [Single, Redisson, Replicated, Sentinel, Cluster, Quorum].map(Deployment::start);
    let mut contenders = Vec::new();
    for deployment in &deployments {
        let topology = deployment.topology();
        let builder = topology.builder(&deployment.urls());
        let unacknowledged = matches!(topology, Sentinel | Cluster)
            .then(|| (format!("{topology:?}, `replicas(0)`"), builder.clone().replicas(0)));
        for (name, builder) in
            [(format!("{topology:?}"), builder)].into_iter().chain(unacknowledged)
        {
            let lockers = (0..4)
                .map(|_| builder.clone().build().map(Locker::Lockattr))
                .collect::<Result<Vec<_>, _>>()?;
            contenders.push(Contender::new(&name, lockers));
        }
    }
    let mut columns = Vec::new();
    for work in &WORKS[..3] {
        columns.push(measure(&mut contenders, (&store, &store.url()), &|| 0.0, *work, plan).await?);
    }
    println!(
        "\n### Topologies\n\n| Per second | 1 task | 512 tasks, own keys | 64 tasks, one key |\n|---|--:|--:|--:|"
    );
    for (index, contender) in contenders.iter().enumerate() {
        let cell = |rows: &Vec<Row>| {
            format!(
                " {:.0} ({:.2}x) |",
                median(&rows[index].rates),
                median(&rows[index].rates) / median(&rows[0].rates)
            )
        };
        println!("| {} |{}", contender.name, columns.iter().map(cell).collect::<String>());
    }
    Ok(())
}
