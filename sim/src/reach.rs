//! The rare paths that a range of seeds must reach, for its passing to mean something.

use std::collections::BTreeMap;

/// Each is marked with `env::reached!` in the library, or with `reached` in the simulator.
const PATHS: &[&str] = &[
    "a wave of keys is given back",
    "a grant has aged before its body starts",
    "a detach is undone",
    "a quorum's renewal is undecided",
    "a grant comes too late",
    "an overloaded line passes callers over",
    "a call takes over the arrival of a skipped one",
    "a key is handed over",
    "a batched turn passes a rival",
    "a confirmation finds the key gone",
    "a turn ends after its key was removed",
    "a wait that is not polled is dropped",
    "a detach fails",
    "a handle is resumed",
    "a body outlasts its ttl",
    "a body runs on after a loss",
    "a key is kept for longer than its ttl",
    "a write enters inside a read",
    "a call enters three deep",
    "a nested call is refused",
    "a nested call gives up",
    "a waiter goes unpolled",
    "a refusal says when to retry",
    "a deadlock is broken",
    "a lease is lost",
    "a load is carried again after a stall",
    "a lease is proved",
    "a drain waits for a body",
    "a shard is wanted elsewhere",
    "roles are filled and even",
    "a member crashes in a loop",
    "a role's work fails at once",
    "a grant waits for a single server's replica",
    "a body that is dropped keeps its key",
    "a body that times out keeps its key",
    "a body is polled after a restart has lost its key",
    "a client takes a lock after a restart",
    "a suspension ends a lease",
    "one key of a running call fails",
];

const ON_POSTGRES: &[&str] = &[
    "a turn is notified",
    "a statement's reply is lost",
    "a request finds its row locked",
    "an overdue statement renews a lease",
    "a connection is replaced while it works",
];

pub type Counts = BTreeMap<&'static str, u64>;

/// Prints each path's count. False if one was never reached, or is missing from the lists.
/// Seeds on PostgreSQL are slower, so they answer only for its own paths.
pub fn report(counts: &Counts, is_postgres: bool) -> bool {
    let mut is_complete = true;
    for path in if is_postgres { ON_POSTGRES } else { PATHS } {
        let count = counts.get(path).copied().unwrap_or(0);
        println!("{count:>9}  {path}{}", if count == 0 { ": NEVER REACHED" } else { "" });
        is_complete &= count > 0;
    }
    for path in counts.keys().filter(|path| !PATHS.contains(path) && !ON_POSTGRES.contains(path)) {
        println!("`{path}` is marked, and is missing from sim/src/reach.rs");
        is_complete = false;
    }
    is_complete
}
