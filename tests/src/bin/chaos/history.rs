//! What the workers saw, as lines appended to one file.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};

use nix::time::{ClockId, clock_gettime};

/// Microseconds on a clock that all processes share.
pub fn now() -> u64 {
    std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap())
        .as_micros()
        .try_into()
        .unwrap()
}

/// A span in which a holder had every reason to trust its lease.
#[derive(Clone, Debug, Default)]
pub struct Lease {
    pub process: u32,
    pub serial: u64,
    pub keys: Vec<String>,
    /// The most holders that it tolerates.
    pub limit: usize,
    pub from: u64,
    pub to: u64,
    /// Zero if it asked for none.
    pub fence: i64,
    /// The call reported `Lost`.
    pub lost: bool,
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { process, serial, keys, limit, from, to, fence, lost } = self;
        write!(f, "{process} {serial} {} {limit} {from} {to} {fence} {lost}", keys.join(","))
    }
}

fn parse(line: &str) -> Option<Lease> {
    let mut fields = line.split_whitespace();
    Some(Lease {
        process: fields.next()?.parse().ok()?,
        serial: fields.next()?.parse().ok()?,
        keys: fields.next()?.split(',').map(String::from).collect(),
        limit: fields.next()?.parse().ok()?,
        from: fields.next()?.parse().ok()?,
        to: fields.next()?.parse().ok()?,
        fence: fields.next()?.parse().ok()?,
        lost: fields.next()?.parse().ok()?,
    })
}

pub struct History {
    file: BufReader<File>,
    line: String,
    /// A long hold is written again and again, in case its process is killed. The last line counts.
    pub leases: HashMap<(u32, u64), Lease>,
    /// When each process last entered.
    pub latest: HashMap<u32, u64>,
}

impl History {
    pub fn new(file: File) -> Self {
        Self {
            file: BufReader::new(file),
            line: String::new(),
            leases: HashMap::new(),
            latest: HashMap::new(),
        }
    }

    pub fn catch_up(&mut self) {
        while self.file.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            // A kill can cut a line short, and the next line then spoils with it.
            if let Some(lease) = parse(&self.line).filter(|_| self.line.split(' ').count() == 8) {
                self.latest.insert(lease.process, lease.from);
                self.leases.insert((lease.process, lease.serial), lease);
            }
            self.line.clear();
        }
    }
}
