//! A child process that can be frozen, and is killed on drop.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{PATIENCE, until};

pub struct Process {
    child: Child,
    lines: Mutex<Receiver<String>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| {
            panic!("cannot start {}: {error}", command.get_program().display())
        });
        let output = BufReader::new(child.stdout.take().unwrap());
        let (send, lines) = channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| send.send(line))
        });
        Self { child, lines: Mutex::new(lines) }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next line of its output.
    #[track_caller]
    pub fn line(&self) -> String {
        self.line_within(PATIENCE * 3)
    }

    #[track_caller]
    pub fn line_within(&self, limit: std::time::Duration) -> String {
        self.lines.lock().unwrap().recv_timeout(limit).expect("the process should print a line")
    }

    /// The rest of its output, once it has ended.
    pub fn rest(&self) -> Vec<String> {
        self.lines.lock().unwrap().iter().collect()
    }

    pub fn say(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn terminate(&self) {
        self.signal(Signal::SIGTERM);
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().try_into().unwrap()), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> ExitStatus {
        until("the process ends", || self.has_ended());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
