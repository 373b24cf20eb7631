//! Contenders in other languages, as child processes that stay warm between turns.
//!
//! One prints `ready`. Then for each line `CLIENTS TASKS HOT MILLISECONDS` it runs the loop of
//! `contender::drive`, and prints `TURNS ELAPSED WORST_WAIT FEWEST MOST`, with times in nanoseconds.
//! Redisson also takes `offer RATE MILLISECONDS`, and prints how many calls it served.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use lockattr_tests::Process;

use crate::contender::{Sample, Work};

pub struct External(Process);

impl External {
    /// `None` if one of `tools` is not installed.
    pub fn start(peer: &str, arguments: &[&str], tools: &[&str]) -> Option<Self> {
        tools
            .iter()
            .try_for_each(|tool| Command::new(tool).arg("--version").output().map(drop))
            .ok()?;
        let script = format!("{}/../peers/{peer}/run", env!("CARGO_MANIFEST_DIR"));
        let process = Process::spawn(Command::new(script).args(arguments));
        assert_eq!(process.line_within(Duration::from_secs(600)), "ready");
        Some(Self(process))
    }

    /// How many calls succeeded in the second half of `length`, as `overload::serve` counts them.
    pub fn offer(&mut self, rate: f64, length: Duration) -> Result<usize> {
        self.0.say(&format!("offer {rate:.0} {}", length.as_millis()));
        Ok(self.0.line_within(Duration::from_secs(600)).parse()?)
    }

    pub fn drive(&mut self, work: Work, length: Duration) -> Result<Sample> {
        self.0.say(&format!("{} {} {} {}", work.clients, work.tasks, work.hot, length.as_millis()));
        let line = self.0.line_within(Duration::from_secs(600));
        let numbers = line.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let [turns, elapsed, worst, fewest, most] = numbers[..] else {
            anyhow::bail!("the peer printed {line:?}")
        };
        Ok(Sample {
            turns,
            elapsed: Duration::from_nanos(elapsed),
            worst_wait: Duration::from_nanos(worst),
            turns_each: (fewest, most),
        })
    }
}
