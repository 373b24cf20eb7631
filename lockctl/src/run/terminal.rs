//! Shares the terminal between the command's process group and ours, which may have a pager in it.
//!
//! Only one group has it at a time, and the other is stopped when it tries to use it. So it goes to
//! whichever was stopped last.

use std::fs::File;

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

use super::signals::send_to_our_group;

pub struct Terminal {
    file: File,
    command: Pid,
}

impl Terminal {
    /// After the command has started, since it would inherit the blocked signal.
    pub fn open(command: Pid) -> Option<Self> {
        let file = File::open("/dev/tty").ok()?;
        // Only then can a group in the background take it.
        SigSet::from(Signal::SIGTTOU).thread_block().ok()?;
        Some(Self { file, command })
    }

    pub fn is_ours(&self) -> bool {
        tcgetpgrp(&self.file) == Ok(getpgrp())
    }

    /// False while a third group has it.
    pub fn lend(&self) -> bool {
        self.pass(getpgrp(), self.command) && killpg(self.command, Signal::SIGCONT).is_ok()
    }

    /// False if the command did not have it.
    pub fn take_back(&self) -> bool {
        let had_it = self.pass(self.command, getpgrp());
        if had_it {
            send_to_our_group(Signal::SIGCONT);
        }
        had_it
    }

    fn pass(&self, from: Pid, to: Pid) -> bool {
        tcgetpgrp(&self.file) == Ok(from) && tcsetpgrp(&self.file, to).is_ok()
    }
}
