//! Signals as events.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

/// These pass through to the command.
pub const PASSED: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let catch = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        signals.iter().copied().map(catch).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|cx| {
            let caught = self
                .0
                .iter_mut()
                .find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
