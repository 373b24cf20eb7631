//! `run`: a command under a lock.
//!
//! The watchdog renews with two thirds of `ttl` to go. If only a third is left, the command gets
//! SIGTERM, and a quarter later SIGKILL. So it is gone before the lease can pass on.
//!
//! `--max-hold` stops the command in the same way. It is not the library's `max_hold`, which would
//! release the lock while the command is still stopping.

mod children;
mod group;
mod signals;
mod terminal;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockattr::__tool::{time_left, with_cooldown};
use lockattr::{Client, ErrorKind, Guard, Lock, LockError};
use nix::sys::signal::Signal;
use tokio::time::sleep;

use crate::text::{in_full, print_error};
pub use group::guard;
use group::{End, Group};
use signals::Signals;

const BUSY: u8 = 75;
const LOST: u8 = 76;
/// The status that `timeout` gives.
const TOO_LONG: u8 = 124;
const INTERRUPTED: End = End::Killed(Signal::SIGINT as i32);
const FENCE: &str = "LOCKATTR_FENCE";

/// The most that a command gets between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Job {
    key: String,
    /// How long the lock outlives a crash of this machine.
    #[arg(long, default_value = "30s", value_parser = lockattr_duration::parse)]
    ttl: Duration,
    /// How long to wait for the lock, or "forever". By default 3s, and none with --min-hold or --cooldown.
    #[arg(long, value_parser = wait)]
    wait: Option<Duration>,
    /// Keep others out this long from the start, even if the command ends sooner.
    #[arg(long, value_parser = lockattr_duration::parse)]
    min_hold: Option<Duration>,
    /// Stop the command once it has run this long.
    #[arg(long, value_parser = lockattr_duration::parse)]
    max_hold: Option<Duration>,
    /// Keep others out this long after the command exits with 0. A failure can be retried at once.
    #[arg(long, value_parser = lockattr_duration::parse)]
    cooldown: Option<Duration>,
    /// Name this holder to others, in at most 64 bytes. By default the program's name.
    #[arg(long)]
    label: Option<String>,
    /// Allow this many holders.
    #[arg(long)]
    permits: Option<u32>,
    /// Share the lock with other readers.
    #[arg(long)]
    read: bool,
    /// The program and its arguments, which no shell reads.
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn wait(text: &str) -> Result<Duration, String> {
    if text.trim().eq_ignore_ascii_case("forever") {
        Ok(Duration::MAX)
    } else {
        lockattr_duration::parse(text)
    }
}

impl Job {
    pub async fn run(&self, client: &Client) -> Result<u8> {
        if let Some(max_hold) = self.max_hold {
            ensure!(max_hold >= Duration::from_millis(1), "--max-hold must be at least 1 ms");
            ensure!(self.min_hold <= self.max_hold, "--min-hold is longer than --max-hold");
        }
        let mut signals = Signals::catch(&signals::PASSED)?;
        let taken = tokio::select! {
            taken = self.take(client) => Ok(taken),
            signal = signals.next() => Err(signal),
            never = children::keep_reaping(Signals::catch(&[Signal::SIGCHLD])?) => match never {},
        };
        let end = match taken {
            Ok(Ok((guard, fence))) => Ok(self.run_under(guard, fence, signals).await),
            Ok(Err(error)) if error.kind() == ErrorKind::Busy => Ok(complain(BUSY, in_full(error))),
            Ok(Err(error)) if error.kind() == ErrorKind::Lost => Ok(complain(LOST, in_full(error))),
            Ok(Err(error)) => Err(error),
            Err(signal) => Ok(End::Killed(signal as i32)),
        };
        // After a loss there is nothing that is worth the wait.
        if !matches!(end, Ok(End::Exited(LOST))) {
            client.shutdown().await;
        }
        let end = end?;
        if end == INTERRUPTED {
            signals::die_of_interrupt()?;
        }
        Ok(match end {
            End::Exited(status) => status,
            End::Killed(signal) => 128 | signal as u8,
        })
    }

    async fn take(&self, client: &Client) -> Result<(Guard, Option<i64>), LockError> {
        // Its arguments may hold secrets.
        let program = Path::new(&self.command[0]).file_name().unwrap_or_default();
        let lock = client.lock(&self.key).ttl(self.ttl).label(program.display());
        let lock = self.label.iter().fold(lock, Lock::label);
        let lock = self.wait.into_iter().fold(lock, Lock::wait);
        let lock = self.min_hold.into_iter().fold(lock, Lock::min_hold);
        let lock = self.cooldown.into_iter().fold(lock, with_cooldown);
        let lock = self.permits.into_iter().fold(lock, Lock::permits);
        let guard = if self.read { lock.read() } else { lock }.acquire().await?;
        match guard.fence().await {
            Err(error) if error.kind() == ErrorKind::Config => Ok((guard, None)),
            fence => Ok((guard, Some(fence?))),
        }
    }

    async fn run_under(&self, guard: Guard, fence: Option<i64>, signals: Signals) -> End {
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .env_remove(FENCE)
            .envs(fence.map(|fence| (FENCE, fence.to_string())));
        let mut group = match Group::start(command, signals) {
            Ok(group) => group,
            Err(error) => {
                let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                return complain(status, format_args!("cannot run {:?}: {error}", self.command[0]));
            }
        };
        let max_hold = self.max_hold.unwrap_or(Duration::MAX);
        let end = tokio::select! {
            biased;
            end = group.wait() => end,
            () = self.until_in_danger(&guard) => {
                let why = format!("lock {:?} was lost: it could not be renewed", self.key);
                return self.stop(group, guard, LOST, why).await;
            }
            () = sleep(max_hold) => {
                let why = format!("lock {:?} was held for its --max-hold of {max_hold:?}", self.key);
                return self.stop(group, guard, TOO_LONG, why).await;
            }
        };
        // The rest of our group has missed the key that was pressed.
        if group.take_terminal() && end == INTERRUPTED {
            signals::send_to_our_group(Signal::SIGINT);
        }
        drop(group);
        let cooldown = self.cooldown.filter(|_| end == End::Exited(0));
        let released = match cooldown {
            Some(cooldown) => guard.release_after(cooldown).await,
            None => guard.release().await,
        };
        match released {
            Err(error) if error.kind() == ErrorKind::Lost => complain(LOST, in_full(error)),
            Err(error) if cooldown.is_some() => {
                complain(0, format_args!("the cooldown is unconfirmed: {}", in_full(error)))
            }
            _ => end,
        }
    }

    /// Ends the command early, and then releases. A loss that shows by then replaces `status` and `why`.
    async fn stop(&self, mut group: Group, guard: Guard, status: u8, why: String) -> End {
        let spare = time_left(&guard).unwrap_or(self.ttl).saturating_sub(self.ttl / 12);
        group.stop(spare.min(self.ttl / 4).min(GRACE)).await;
        drop(group);
        let (status, why) = match guard.release().await {
            Err(error) if error.kind() == ErrorKind::Lost => (LOST, in_full(error)),
            _ => (status, why),
        };
        complain(status, format_args!("{why}; the command was stopped"))
    }

    async fn until_in_danger(&self, guard: &Guard) {
        while guard.is_held() {
            let spare = time_left(guard).map_or(self.ttl, |left| left.saturating_sub(self.ttl / 3));
            if spare.is_zero() {
                return;
            }
            tokio::select! {
                () = guard.lost() => {}
                // A timer stands still while the machine is suspended, and the lease does not.
                () = sleep(spare.min(Duration::from_millis(50))) => {}
            }
        }
    }
}

fn complain(status: u8, message: impl std::fmt::Display) -> End {
    print_error(message);
    End::Exited(status)
}
