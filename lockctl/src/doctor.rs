//! `doctor`: what the server is like, and what that means for a lock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use lockattr::{Client, LockError};
use serde_json::json;

use crate::answer::Answer;
use crate::blockers;
use crate::text::{escape_controls, in_full, table};

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Fine,
    Warning,
    Failure,
}

struct Finding {
    level: Level,
    topic: &'static str,
    text: String,
}

type Settings<'a> = HashMap<&'a str, &'a str>;

fn finding(level: Level, topic: &'static str, text: impl Into<String>) -> Finding {
    Finding { level, topic, text: text.into() }
}

/// It fails only if locks cannot be taken.
pub async fn examine(client: &Client) -> Answer {
    let mut findings = match (client.ping().await, round_trip(client).await) {
        (Ok(()), Ok(took)) => {
            let ping = "it connects, logs in, and may run all that locks need, on every primary";
            let round_trip = format!(
                "{took:.2?}: a free lock costs two of these, and a `ttl` should be a hundred or more"
            );
            vec![finding(Level::Fine, "ping", ping), finding(Level::Fine, "round trip", round_trip)]
        }
        // With no prefix, `ping` passes a user that may not touch its key.
        (Ok(()), Err(error)) => {
            let text = format!(
                "it logs in, but its rights are not checked: give the services' --prefix ({})",
                in_full(error)
            );
            vec![finding(Level::Warning, "ping", text)]
        }
        (Err(_), _) if awaits_first_lock(client).await => {
            let text = "there is none yet, and the first lock will install it";
            vec![finding(Level::Warning, "schema", text)]
        }
        (Err(error), _) => vec![finding(Level::Failure, "ping", in_full(error))],
    };
    match lockattr::__tool::describe(client).await {
        Ok(servers) => {
            servers.iter().for_each(|(name, settings)| findings.extend(server(name, settings)))
        }
        Err(error) => findings.push(finding(
            Level::Warning,
            "server",
            format!("{UNKNOWN}: {}", in_full(error)),
        )),
    }
    // A server that cannot be asked has been reported above.
    for blocker in lockattr::__tool::blockers(client).await.unwrap_or_default() {
        let text = format!("{}: see `lockctl blockers`", blockers::headline(&blocker));
        findings.push(finding(Level::Warning, "transaction", text));
    }
    let word = |finding: &Finding| ["ok", "warning", "failure"][finding.level as usize];
    let rows: Vec<_> = findings
        .iter()
        .map(|f| [word(f).into(), f.topic.into(), escape_controls(&f.text)])
        .collect();
    Answer {
        status: if findings.iter().any(|finding| finding.level == Level::Failure) { 2 } else { 0 },
        json: findings
            .iter()
            .map(|f| json!({ "level": word(f), "topic": f.topic, "text": f.text }))
            .collect(),
        text: table(&rows),
    }
}

async fn awaits_first_lock(client: &Client) -> bool {
    has_setting(client, "has_schema:false").await && has_setting(client, "may_install:true").await
}

/// Whether a server describes itself with this line.
pub async fn has_setting(client: &Client, line: &str) -> bool {
    let servers = lockattr::__tool::describe(client).await.unwrap_or_default();
    servers.iter().any(|(_, settings)| settings.lines().any(|setting| setting == line))
}

const UNKNOWN: &str = "eviction, persistence and replicas are unknown, so ask whoever runs it";

/// The median of nine.
async fn round_trip(client: &Client) -> Result<Duration, LockError> {
    let mut times = [Duration::ZERO; 9];
    for time in &mut times {
        let start = Instant::now();
        client.inspect("lockattr:ping:").await?;
        *time = start.elapsed();
    }
    times.sort_unstable();
    Ok(times[4])
}

fn server(name: &str, settings: &str) -> Vec<Finding> {
    let settings: Settings = settings.lines().filter_map(|line| line.split_once(':')).collect();
    let version = |name| settings.get(name);
    let (version, findings) =
        match (version("valkey_version").or(version("redis_version")), version("server_version")) {
            (Some(version), _) => (version, redis(&settings).into()),
            (_, Some(version)) => (version, postgres(&settings)),
            _ => return vec![finding(Level::Warning, "server", format!("{UNKNOWN}: {name}"))],
        };
    [finding(Level::Fine, "server", format!("{name}, version {version}"))]
        .into_iter()
        .chain(findings)
        .collect()
}

fn postgres(settings: &Settings) -> Vec<Finding> {
    use Level::{Fine, Warning};
    let get = |name| settings.get(name).copied().unwrap_or("unknown");
    let persistence = match get("fsync") {
        "on" => (Fine, "fsync is on: locks survive a crash and a power cut"),
        _ => (Warning, "fsync is off: a power cut can lose locks"),
    };
    let tables = match get("unlogged") {
        "" => (Fine, "none is unlogged: recovery and standbys have every lock and fence".into()),
        names => (
            Warning,
            format!(
                "unlogged, so a crash or a failover empties them: {names}; alter each with SET LOGGED, in that order"
            ),
        ),
    };
    let replicas = match (get("standbys"), get("synchronous_standby_names")) {
        ("0", "") => (
            Fine,
            "none that it knows of: a failover below PostgreSQL is as safe for locks as for other rows",
        ),
        (_, "") => (
            Warning,
            "commits wait for no standby: a failover can lose locks; set synchronous_standby_names",
        ),
        _ if get("awaited_logical_readers") != "0" => (
            Warning,
            "a logical reader can confirm commits in a standby's place: a failover can lose locks; \
             name only standbys in synchronous_standby_names",
        ),
        ("0", _) => (Warning, "commits wait for a standby, and none is connected: locks stall"),
        _ => {
            (Fine, "commits wait for a standby: a failover to one that is synchronous keeps locks")
        }
    };
    let vacuum = match get("autovacuum") {
        "on" => (Fine, "autovacuum is on: it clears the rows that released locks leave"),
        _ => (Warning, "autovacuum is off: every release leaves a dead row, and locks grow slower"),
    };
    let wake_ups = settings.get("wake_ups").map(|wake_ups| match *wake_ups {
        "1" => "waiters are woken by NOTIFY",
        _ => "a pooler passes on none, so waiters poll at their `retry`; give locks a pool of their own",
    });
    let mut findings = vec![
        finding(persistence.0, "persistence", persistence.1),
        finding(tables.0, "tables", tables.1),
        finding(replicas.0, "replicas", replicas.1),
        finding(vacuum.0, "vacuum", vacuum.1),
    ];
    let schema = settings.get("may_verify").map(|may_verify| match *may_verify {
        "true" => (Fine, "this role may call `verify`"),
        _ => (Warning, "`verify` fails: grant this role SELECT, INSERT, UPDATE on lockattr.fences, and turn off its row-level security"),
    });
    findings.extend(schema.map(|(level, text)| finding(level, "schema", text)));
    findings.extend(wake_ups.map(|text| finding(Fine, "wake-ups", text)));
    findings
}

fn redis(settings: &Settings) -> [Finding; 3] {
    use Level::{Failure, Fine, Warning};
    let get = |name| settings.get(name).copied().unwrap_or("unknown");
    let eviction = match (get("maxmemory_policy"), get("maxmemory"), get("allows_eviction")) {
        ("noeviction", ..) => (
            Fine,
            "noeviction: a full server refuses new locks, and keeps those that are held".to_owned(),
        ),
        (policy, "0", _) => (Fine, format!("{policy}, but there is no maxmemory to evict at")),
        (policy, _, allows) => (
            if allows == "1" { Warning } else { Failure },
            format!(
                "{policy}: a full server can evict a lock that is held; set maxmemory-policy noeviction"
            ),
        ),
    };
    let persistence = match get("aof_enabled") {
        "1" => "appendonly is on: a clean restart keeps locks, and a crash can lose the newest",
        _ => "appendonly is off: a restart ends every lock, cooldown and handle",
    };
    let replicas = match (get("connected_slaves"), get("waits_for_replicas")) {
        ("0", _) => (
            Fine,
            "none: no failover can lose a lock, and none can be taken while the server is down"
                .to_owned(),
        ),
        (count, "1") => (
            Fine,
            format!(
                "{count}, and grants wait for them: a failover to one that has answered keeps locks"
            ),
        ),
        (count, _) => (
            Warning,
            format!(
                "{count}, and grants do not wait for them: a failover can lose locks; remove replicas=0 from the URL"
            ),
        ),
    };
    [
        finding(eviction.0, "eviction", eviction.1),
        finding(Fine, "persistence", persistence),
        finding(replicas.0, "replicas", replicas.1),
    ]
}
