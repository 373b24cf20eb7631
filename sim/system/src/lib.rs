//! Stands in for `lockattr/src/env/system.rs`.
//!
//! A simulated process is a set of tasks on one turmoil host. It can be paused, and its background
//! thread is a mark on some of those tasks, so that they still get connections of their own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::runtime::Handle;
use turmoil::net::TcpStream;

/// A process, and whether this is its background thread.
pub type RuntimeId = (usize, bool);

pub const HAS_THREADS: bool = false;

#[derive(Default)]
struct Process {
    /// How many there are of each type of future.
    tasks: BTreeMap<&'static str, usize>,
    /// While it is paused, the tasks that were woken.
    paused: Option<Vec<Waker>>,
}

thread_local! {
    static CURRENT: Cell<RuntimeId> = const { Cell::new((0, false)) };
    static PROCESSES: RefCell<Vec<Process>> = const { RefCell::new(Vec::new()) };
    static REACHED: RefCell<BTreeMap<&'static str, u64>> = const { RefCell::new(BTreeMap::new()) };
    static SUSPENDED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static RANDOM: RefCell<fastrand::Rng> = const { RefCell::new(fastrand::Rng::with_seed(0)) };
}

/// Starts a simulation on this thread.
pub fn reset(seed: u64) {
    PROCESSES.take();
    REACHED.take();
    SUSPENDED.take();
    RANDOM.set(fastrand::Rng::with_seed(seed));
}

/// Counts a visit to one of the paths in `sim/src/reach.rs`.
pub fn reached(path: &'static str) {
    REACHED.with_borrow_mut(|counts| *counts.entry(path).or_default() += 1);
}

pub fn times_reached(path: &str) -> u64 {
    REACHED.with_borrow(|counts| counts.get(path).copied().unwrap_or(0))
}

pub fn take_reached() -> BTreeMap<&'static str, u64> {
    REACHED.take()
}

pub fn new_process() -> usize {
    PROCESSES.with_borrow_mut(|processes| {
        processes.push(Process::default());
        processes.len() - 1
    })
}

pub fn set_paused(process: usize, is_paused: bool) {
    let woken = PROCESSES.with_borrow_mut(|all| {
        std::mem::replace(&mut all[process].paused, is_paused.then(Vec::new))
    });
    woken.into_iter().flatten().for_each(Waker::wake);
}

/// The name of each task's type.
pub fn tasks_of(process: usize) -> Vec<&'static str> {
    let each = |(name, count): (&&'static str, &usize)| std::iter::repeat_n(*name, *count);
    PROCESSES.with_borrow(|processes| processes[process].tasks.iter().flat_map(each).collect())
}

/// Makes `task` one of a process's.
pub fn within<F: Future>(runtime: RuntimeId, task: F) -> impl Future<Output = F::Output> {
    struct Counted(usize, &'static str);
    impl Drop for Counted {
        fn drop(&mut self) {
            PROCESSES.with_borrow_mut(|all| *all[self.0].tasks.entry(self.1).or_default() -= 1);
        }
    }
    let name = std::any::type_name::<F>();
    PROCESSES.with_borrow_mut(|all| *all[runtime.0].tasks.entry(name).or_default() += 1);
    let (counted, mut task) = (Counted(runtime.0, name), Box::pin(task));
    poll_fn(move |cx| {
        let Counted(process, _) = &counted;
        let hold_back = |all: &mut Vec<Process>| {
            all[*process].paused.as_mut().map(|woken| woken.push(cx.waker().clone()))
        };
        if PROCESSES.with_borrow_mut(hold_back).is_some() {
            return Poll::Pending;
        }
        CURRENT.set(runtime);
        task.as_mut().poll(cx)
    })
}

pub fn start_background() -> io::Result<()> {
    Ok(())
}

pub fn spawn_background(task: impl Future<Output = ()> + Send + 'static) {
    start((CURRENT.get().0, true), task);
}

/// Tasks go to the host's `LocalSet`, which a crash drops in the order of their start. A runtime drops
/// its own in an order that depends on their ids, which all the threads of the simulator share.
fn start(runtime: RuntimeId, task: impl Future<Output = ()> + 'static) {
    if Handle::try_current().is_ok() {
        tokio::task::spawn_local(within(runtime, task));
    }
}

pub fn task_waker() -> Option<&'static Waker> {
    None
}

pub fn is_background() -> bool {
    CURRENT.get().1
}

pub fn spawn(_runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) {
    start(CURRENT.get(), task);
}

pub fn runtime_id(_runtime: &Handle) -> RuntimeId {
    CURRENT.get()
}

pub async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    TcpStream::connect((host, port)).await
}

/// A simulated name has one address, so none is left once that has been tried.
pub async fn connect_except(
    host: &str,
    port: u16,
    tried: &[std::net::SocketAddr],
) -> io::Result<TcpStream> {
    if tried.is_empty() { connect(host, port).await } else { Err(io::ErrorKind::NotFound.into()) }
}

pub fn identity() -> (u128, u32, String) {
    (RANDOM.with_borrow_mut(|random| random.u128(..)), CURRENT.get().0 as u32, "sim".into())
}

pub fn random() -> u32 {
    RANDOM.with_borrow_mut(|random| random.u32(..))
}

pub fn unix_millis() -> u64 {
    let elapsed = turmoil::sim_elapsed().unwrap_or_default() + time_suspended();
    1_800_000_000_000 + elapsed.as_millis() as u64
}

/// Every process has been suspended for this long, and its monotonic clock has not moved.
pub fn suspend(length: Duration) {
    SUSPENDED.set(SUSPENDED.get() + length);
}

pub fn time_suspended() -> Duration {
    SUSPENDED.get()
}
