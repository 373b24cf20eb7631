//! The signals that pass through to the command.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{self, SignalKind};

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let catch = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
            .into_iter()
            .map(catch)
            .collect::<io::Result<_>>()
            .map(Self)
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
