//! A command and its children, as a process group that can be stopped as one.
//!
//! The command has ended only when its group is empty. Its status is that of the group's leader.

use std::io::{self, Write, stdin};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgid};
use tokio::time::timeout;

use super::children;
use super::signals::{Signals, send_to_our_group};
use super::terminal::Terminal;

/// No signal tells us that a shell has brought us to the foreground, or that a process has left the
/// group. This is short enough for a person at a terminal, and costs next to nothing.
const POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Exited(u8),
    /// The signal is a number, since `Signal` has no real-time ones.
    Killed(i32),
}

pub struct Group {
    id: Pid,
    leader_end: Option<End>,
    /// A copy of this program, which kills the group if this one is killed.
    guard: Child,
    terminal: Option<Terminal>,
    wants_terminal: bool,
    /// Our children's changes, and the signals that would suspend us, and so the lease, while it runs on.
    events: Signals,
    /// The signals that we pass on to the group.
    passed: Signals,
}

impl Group {
    pub fn start(mut command: Command, passed: Signals) -> io::Result<Self> {
        let events =
            Signals::catch(&[Signal::SIGCHLD, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU])?;
        children::adopt_orphans();
        let unguarded = |error| io::Error::other(format!("its guard did not start: {error}"));
        let mut guard = start_guard().map_err(unguarded)?;
        let id = Pid::from_raw(command.process_group(0).spawn()?.id().cast_signed());
        if let Err(error) = tell(&mut guard, &id.to_string()) {
            let _ = killpg(id, Signal::SIGKILL);
            return Err(unguarded(error));
        }
        Ok(Self {
            id,
            leader_end: None,
            guard,
            terminal: Terminal::open(id),
            wants_terminal: false,
            events,
            passed,
        })
    }

    fn send(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
        // A process that is stopped would not act on it.
        let _ = killpg(self.id, Signal::SIGCONT);
    }

    /// Passes on signals and the terminal until the group is empty. It is safe to cancel.
    pub async fn wait(&mut self) -> End {
        loop {
            self.reap();
            if let Some(end) = self.leader_end.filter(|_| children::is_empty(self.id)) {
                return end;
            }
            // Only its parent hears that a process has stopped, and `timeout` ignores the signal that would stop it too.
            let can_lend = self.terminal.as_ref().is_some_and(Terminal::is_ours);
            self.wants_terminal |= can_lend && children::has_stopped_member(self.id);
            if self.wants_terminal && self.terminal.as_ref().is_some_and(Terminal::lend) {
                self.wants_terminal = false;
            }
            tokio::select! {
                signal = self.passed.next() => self.send(signal),
                event = timeout(POLL, self.events.next()) => match event {
                    Ok(Signal::SIGTSTP) => send_to_our_group(Signal::SIGCONT),
                    Ok(Signal::SIGTTIN | Signal::SIGTTOU) => drop(self.take_terminal()),
                    _ => {}
                },
            }
        }
    }

    fn reap(&mut self) {
        for (child, status) in children::reap() {
            match status.stopped_signal().map(Signal::try_from) {
                None if child == self.id => {
                    let exited = status.code().map(|code| End::Exited(code as u8));
                    self.leader_end = exited.or(status.signal().map(End::Killed));
                }
                Some(_) if getpgid(Some(child)) != Ok(self.id) => {}
                Some(Ok(Signal::SIGTTIN | Signal::SIGTTOU)) => self.wants_terminal = true,
                // Suspended, it would keep both the lock and the terminal.
                Some(Ok(Signal::SIGTSTP)) => self.send(Signal::SIGCONT),
                _ => {}
            }
        }
    }

    /// True if the command had it.
    pub fn take_terminal(&self) -> bool {
        self.terminal.as_ref().is_some_and(Terminal::take_back)
    }

    /// Sends SIGTERM, and SIGKILL after `grace`. Returns when the group is empty.
    pub async fn stop(&mut self, grace: Duration) {
        self.send(Signal::SIGTERM);
        if timeout(grace, self.wait()).await.is_err() {
            self.send(Signal::SIGKILL);
            self.wait().await;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = tell(&mut self.guard, ".");
        // This closes its input first.
        let _ = self.guard.wait();
        self.take_terminal();
    }
}

fn start_guard() -> io::Result<Child> {
    // That link leads to the running program even after its file has been replaced.
    let lockctl =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut guard = Command::new(lockctl);
    guard.arg0("lockctl").arg("guard").process_group(0);
    guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

fn tell(guard: &mut Child, text: &str) -> io::Result<()> {
    guard.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(text.as_bytes())
}

/// The guard's whole life. It reads the group's id, and a full stop after it unless `lockctl` has died.
pub fn guard() -> u8 {
    if let Ok(Ok(group @ 2..)) = io::read_to_string(stdin()).map(|text| text.parse()) {
        let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
    }
    0
}
