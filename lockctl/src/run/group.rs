//! A command and its children, as a process group that can be stopped as one.

use std::io::{self, Write, stdin};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgrp};
use tokio::time::{Instant, sleep, timeout};

use super::signals::Signals;
use super::terminal::Terminal;

#[derive(Clone, Copy)]
pub enum End {
    Exited(u8),
    Killed(Signal),
}

pub struct Group {
    id: Pid,
    end: Option<End>,
    /// A copy of this program, which kills the group if this one is killed.
    guard: Option<Child>,
    terminal: Option<Terminal>,
    wants_terminal: bool,
    /// The leader's changes, and the signals that would suspend us, and so the lease, while it runs on.
    events: Signals,
}

impl Group {
    pub fn start(mut command: Command) -> io::Result<Self> {
        let events =
            Signals::catch(&[Signal::SIGCHLD, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU])?;
        let guard = std::env::current_exe().and_then(|lockctl| {
            let mut guard = Command::new(lockctl);
            guard.arg("guard").process_group(0);
            guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        });
        let guard = guard.inspect_err(|error| {
            eprintln!("lockctl: the command would outlive a kill of lockctl: {error}")
        });
        let id = Pid::from_raw(command.process_group(0).spawn()?.id().cast_signed());
        let _ = guard.as_ref().map(|guard| {
            guard.stdin.as_ref().map(|mut pipe| pipe.write_all(id.to_string().as_bytes()))
        });
        Ok(Self {
            id,
            end: None,
            guard: guard.ok(),
            terminal: Terminal::open(id),
            wants_terminal: false,
            events,
        })
    }

    pub fn send(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
        // A process that is stopped would not act on it.
        let _ = killpg(self.id, Signal::SIGCONT);
    }

    pub async fn wait(&mut self) -> io::Result<End> {
        loop {
            if let Some(end) = self.check()? {
                return Ok(end);
            }
            // Nothing tells us when a shell brings us to the foreground.
            match timeout(Duration::from_millis(200), self.events.next()).await {
                Ok(Signal::SIGTSTP) => drop(killpg(getpgrp(), Signal::SIGCONT)),
                Ok(Signal::SIGTTIN | Signal::SIGTTOU) => drop(self.take_terminal()),
                _ => {}
            }
            if self.wants_terminal && self.terminal.as_ref().is_some_and(Terminal::lend) {
                self.wants_terminal = false;
            }
        }
    }

    fn check(&mut self) -> io::Result<Option<End>> {
        if self.end.is_none() {
            match waitpid(self.id, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED))? {
                WaitStatus::Exited(_, code) => self.end = Some(End::Exited(code as u8)),
                WaitStatus::Signaled(_, signal, _) => self.end = Some(End::Killed(signal)),
                WaitStatus::Stopped(_, Signal::SIGTTIN | Signal::SIGTTOU) => {
                    self.wants_terminal = !self.terminal.as_ref().is_some_and(Terminal::lend)
                }
                // Suspended, it would keep both the lock and the terminal.
                WaitStatus::Stopped(_, Signal::SIGTSTP) => self.send(Signal::SIGCONT),
                _ => {}
            }
        }
        Ok(self.end)
    }

    /// True if the command had it.
    pub fn take_terminal(&self) -> bool {
        self.terminal.as_ref().is_some_and(Terminal::take_back)
    }

    pub async fn stop(&mut self, grace: Duration) {
        let deadline = Instant::now() + grace;
        self.send(Signal::SIGTERM);
        while Instant::now() < deadline
            && (matches!(self.check(), Ok(None)) || killpg(self.id, None).is_ok())
        {
            sleep(Duration::from_millis(2)).await;
        }
        self.send(Signal::SIGKILL);
        let _ = self.wait().await;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(mut guard) = self.guard.take() {
            let _ = guard.stdin.take().map(|mut pipe| pipe.write_all(b"."));
            let _ = guard.wait();
        }
        self.take_terminal();
    }
}

/// The guard's whole life. It reads the group's id, and a full stop after it unless `lockctl` has died.
pub fn guard() -> u8 {
    if let Ok(Ok(group @ 2..)) = io::read_to_string(stdin()).map(|text| text.parse()) {
        let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
    }
    0
}
