//! The real process. `sim/system` has the same items.

use std::cell::Cell;
use std::io;
use std::task::{Poll, Waker};
use std::time::Duration;

use once_cell::sync::OnceCell;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};

pub(crate) use tokio::runtime::Id as RuntimeId;

/// Whether there are other threads to hand work to, and to wait for.
pub(crate) const HAS_THREADS: bool = true;

/// Stops a firewall from silently dropping an idle connection.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

/// With the waker of one of its tasks.
static BACKGROUND: OnceCell<(Handle, Waker)> = OnceCell::new();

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
                        Poll::Ready(drop(send.send(Ok((Handle::current(), cx.waker().clone())))))
                    }));
                    runtime.block_on(std::future::pending::<()>());
                }
                Err(error) => drop(send.send(Err(error))),
            }
        })?;
        receive.recv().map_err(io::Error::other)?
    };
    BACKGROUND.get_or_try_init(start).map(drop)
}

pub(crate) fn spawn_background(task: impl Future<Output = ()> + Send + 'static) {
    if let Some((runtime, _)) = BACKGROUND.get() {
        runtime.spawn(task);
    }
}

/// The wakers of all tokio tasks share this one's table of functions.
pub(crate) fn task_waker() -> Option<&'static Waker> {
    BACKGROUND.get().map(|(_, waker)| waker)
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
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    Ok(stream)
}

/// A new client's id, the process's id and the host's name.
pub(crate) fn identity() -> (u128, u32, String) {
    let host = hostname::get().unwrap_or_default().to_string_lossy().into_owned();
    (uuid::Uuid::new_v4().as_u128(), std::process::id(), host)
}

pub(crate) fn random() -> u32 {
    fastrand::u32(..)
}
