//! The stock, as a file that all processes share. Reading and writing are separate steps.
//!
//! Each line is a write that was sent, with the time at which it lands by the machine's one clock.
//! So nothing can recall a write, and a busy machine cannot make it land later than the load says.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::time::Duration;

use crate::history::now;

/// No run sells it out, so overselling shows as more sales than the stock has fallen by.
const OPENING_STOCK: u32 = 1_000_000_000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Update {
    lands: Duration,
    stock: u32,
}

pub struct Ledger {
    writer: File,
    reader: BufReader<File>,
    /// A line that has been read only in part.
    line: String,
    updates: BTreeSet<Update>,
    sales: u32,
}

fn clock() -> Duration {
    Duration::from_micros(now())
}

impl Ledger {
    pub fn open(path: &Path) -> Self {
        Self {
            writer: File::options().append(true).open(path).unwrap(),
            reader: BufReader::new(File::open(path).unwrap()),
            line: String::new(),
            updates: BTreeSet::new(),
            sales: 0,
        }
    }

    /// The value of the last write to have landed.
    pub fn stock(&mut self) -> u32 {
        self.catch_up();
        let now = clock();
        let landed = self.updates.iter().rfind(|update| update.lands <= now);
        landed.map_or(OPENING_STOCK, |update| update.stock)
    }

    /// Records one sale, which sets the stock once `commit` has passed.
    pub fn send(&mut self, stock: u32, commit: Duration) {
        let lands = (clock() + commit).as_micros();
        self.writer.write_all(format!("{lands} {stock}\n").as_bytes()).unwrap();
    }

    pub fn sales(&mut self) -> u32 {
        self.catch_up();
        self.sales
    }

    /// How long it is until every write has landed.
    pub fn in_flight_for(&mut self) -> Duration {
        self.catch_up();
        self.updates.last().map_or(Duration::ZERO, |last| last.lands.saturating_sub(clock()))
    }

    /// The sales that the stock will not account for once every write has landed.
    pub fn oversold(&mut self) -> u32 {
        self.catch_up();
        let left = self.updates.last().map_or(OPENING_STOCK, |last| last.stock);
        self.sales - (OPENING_STOCK - left)
    }

    fn catch_up(&mut self) {
        while self.reader.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            let (lands, stock) = self.line.trim_end().split_once(' ').unwrap();
            let lands = Duration::from_micros(lands.parse().unwrap());
            self.updates.insert(Update { lands, stock: stock.parse().unwrap() });
            self.sales += 1;
            self.line.clear();
        }
    }
}
