//! The real process. `sim/system` has the same items.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker};
use std::time::{Duration, SystemTime};

use futures_util::stream::{FuturesUnordered, StreamExt};
use once_cell::sync::OnceCell;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, lookup_host};
use tokio::runtime::{Builder, Handle};
use tokio::time::Instant;

use super::PerProcess;
pub(crate) use super::suspension::time_suspended;
use crate::types::time::{millis, timeout_at};
pub(crate) use tokio::runtime::Id as RuntimeId;

/// Whether there are other threads to hand work to, and to wait for.
pub(crate) const HAS_THREADS: bool = true;

/// Stops a firewall from silently dropping an idle connection.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

/// How long one address has before the next is dialled too. It is the least that RFC 8305 recommends.
const HEAD_START: Duration = Duration::from_millis(100);

/// With the waker of one of its tasks.
static BACKGROUND: PerProcess<OnceCell<(Handle, Waker)>> = PerProcess::new();

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn start_background() -> io::Result<()> {
    let start = || {
        let (send, receive) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("lockattr".into()).spawn(move || {
            IS_BACKGROUND.set(true);
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    runtime.spawn(std::future::poll_fn(move |cx| {
                        let _ = send.send(Ok((Handle::current(), cx.waker().clone())));
                        Poll::Ready(())
                    }));
                    runtime.block_on(std::future::pending::<()>());
                }
                Err(error) => drop(send.send(Err(error))),
            }
        })?;
        receive.recv().map_err(io::Error::other)?
    };
    BACKGROUND.get().get_or_try_init(start).map(drop)
}

pub(crate) fn spawn_background(task: impl Future<Output = ()> + Send + 'static) {
    if let Some((runtime, _)) = BACKGROUND.get().get() {
        runtime.spawn(task);
    }
}

/// The wakers of all tokio tasks share this one's table of functions.
pub(crate) fn task_waker() -> Option<&'static Waker> {
    BACKGROUND.get().get().map(|(_, waker)| waker)
}

pub(crate) fn is_background() -> bool {
    IS_BACKGROUND.get()
}

pub(crate) fn spawn(runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
    runtime.spawn(task);
}

pub(crate) fn runtime_id(runtime: &Handle) -> RuntimeId {
    runtime.id()
}

pub(crate) async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    connect_except(host, port, &[]).await
}

/// Leaves out those of the name's addresses that have been `tried`.
pub(crate) async fn connect_except(
    host: &str,
    port: u16,
    tried: &[SocketAddr],
) -> io::Result<TcpStream> {
    let addresses = lookup_host((host, port)).await?.filter(|address| !tried.contains(address));
    let stream = first_to_answer(addresses).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(stream)
}

/// Starts on the next address as soon as one fails, or has had its head start. Addresses that drop
/// packets must not use up the time of one that works.
async fn first_to_answer(addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let (mut addresses, mut attempts) = (addresses.peekable(), FuturesUnordered::new());
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        let next_start = addresses.peek().map(|_| Instant::now() + HEAD_START);
        match timeout_at(next_start, attempts.next()).await {
            Some(Some(Ok(stream))) => return Ok(stream),
            Some(Some(Err(error))) => failure = error,
            Some(None) => return Err(failure),
            None => {}
        }
    }
}

/// A new client's id, the process's id and the host's name.
pub(crate) fn identity() -> (u128, u32, String) {
    let host = hostname::get().unwrap_or_default().to_string_lossy().into_owned();
    // Another crate can switch `uuid` to a generator whose state forked children share.
    let process = std::process::id();
    (uuid::Uuid::new_v4().as_u128() ^ u128::from(process), process, host)
}

pub(crate) fn unix_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, millis)
}

pub(crate) fn random() -> u32 {
    fastrand::u32(..)
}

#[cfg(test)]
mod tests {
    use super::*;
    use socket2::{Domain, Socket, Type};

    /// A listener whose backlog is full drops further packets, as a dead address does.
    #[tokio::test]
    async fn an_address_that_drops_packets_holds_up_no_other() {
        let full = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        full.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        full.listen(0).unwrap();
        let dead = full.local_addr().unwrap().as_socket().unwrap();
        let connect =
            || std::net::TcpStream::connect_timeout(&dead, Duration::from_millis(200)).ok();
        let _backlog: Vec<_> = std::iter::from_fn(connect).take(8).collect();
        let live = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let addresses = [dead, dead, live.local_addr().unwrap()];
        let stream = lockattr_tests::soon(first_to_answer(addresses.into_iter())).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), addresses[2]);
    }
}
