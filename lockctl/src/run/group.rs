//! A command and its children, as a process group that can be stopped as one.

use std::io::{self, Read, Write, stdin};
use std::os::unix::process::CommandExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

pub struct Group {
    leader: Child,
    id: Pid,
    /// A copy of this program, which kills the group if this one is killed.
    guard: Option<std::process::Child>,
    /// It has been given the terminal, without which it could not read from it.
    has_terminal: bool,
}

impl Group {
    pub fn start(mut command: Command) -> io::Result<Self> {
        let leader = command.process_group(0).spawn()?;
        let id = leader.id().and_then(|id| id.try_into().ok()).ok_or(io::ErrorKind::Other)?;
        let guard = std::env::current_exe().and_then(|lockctl| {
            let mut guard = std::process::Command::new(lockctl);
            guard.args(["guard", &format!("{id}")]).process_group(0);
            guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        });
        let guard = guard.inspect_err(|error| {
            eprintln!("lockctl: the command would outlive a kill of lockctl: {error}")
        });
        let id = Pid::from_raw(id);
        let has_terminal = tcgetpgrp(stdin()) == Ok(getpgrp()) && tcsetpgrp(stdin(), id).is_ok();
        Ok(Self { leader, id, guard: guard.ok(), has_terminal })
    }

    pub fn send(&self, signal: Signal) {
        let _ = killpg(self.id, signal);
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        while self.has_terminal {
            // Suspended, it would keep both the lock and the terminal.
            self.send(Signal::SIGCONT);
            if let Ok(status) = timeout(Duration::from_millis(200), self.leader.wait()).await {
                return status;
            }
        }
        self.leader.wait().await
    }

    pub async fn stop(&mut self, grace: Duration) {
        let deadline = Instant::now() + grace;
        self.send(Signal::SIGTERM);
        while Instant::now() < deadline
            && (matches!(self.leader.try_wait(), Ok(None)) || killpg(self.id, None).is_ok())
        {
            sleep(Duration::from_millis(2)).await;
        }
        self.send(Signal::SIGKILL);
        let _ = self.leader.wait().await;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(mut guard) = self.guard.take() {
            let _ = guard.stdin.take().map(|mut pipe| pipe.write_all(b"."));
            let _ = guard.wait();
        }
        // From the background, this would otherwise stop us.
        if self.has_terminal && SigSet::from(Signal::SIGTTOU).thread_block().is_ok() {
            let _ = tcsetpgrp(stdin(), getpgrp());
        }
    }
}

/// The guard's whole life. Its input ends without a byte only if `lockctl` has died.
pub fn guard(group: i32) -> u8 {
    if group > 1 && matches!(stdin().read(&mut [0]), Ok(0)) {
        let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
    }
    0
}
