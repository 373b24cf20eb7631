//! The service's callers. They hang up, time out and repeat themselves, as real ones do.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use std::thread::{JoinHandle, sleep};
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use lockattr_tests::payments::Transfer;
use lockattr_tests::{PATIENCE, ms, until};

use super::ACCOUNTS;

pub const INSTANCES: usize = 3;
const CALLERS: usize = 3 * INSTANCES;

/// Where each instance listens. An address is removed before its process ends, since anything may
/// take the port after that.
pub type Addresses = Arc<RwLock<[Option<SocketAddr>; INSTANCES]>>;

#[derive(Default)]
pub struct Tally {
    /// Each transfer, and whether it was paid.
    pub answers: Vec<(Transfer, bool)>,
    pub unanswered: usize,
    pub busy: usize,
    pub unavailable: usize,
    pub stale: usize,
}

#[derive(Default)]
struct Shared {
    addresses: Addresses,
    tally: Mutex<Tally>,
    /// When each instance last answered a transfer.
    served: Mutex<[Option<Instant>; INSTANCES]>,
    is_stopping: AtomicBool,
}

pub struct Callers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Callers {
    pub fn start(addresses: &Addresses, random: &mut Rng) -> Self {
        let shared = Arc::new(Shared { addresses: addresses.clone(), ..Shared::default() });
        let spawn = |number| {
            let caller = Caller { number, shared: shared.clone(), random: random.fork() };
            std::thread::spawn(move || caller.run().unwrap())
        };
        Self { threads: (0..CALLERS).map(spawn).collect(), shared }
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.shared.tally.lock().unwrap()
    }

    /// Waits until every instance has served again, and this many transfers are answered.
    pub fn await_progress(&self, transfers: usize) -> Result<()> {
        loop {
            let since = Some(Instant::now());
            let has_failed = || self.threads.iter().any(JoinHandle::is_finished);
            until("every instance serves", || {
                has_failed() || self.shared.served.lock().unwrap().iter().all(|last| *last > since)
            });
            ensure!(!has_failed(), "a caller failed");
            if self.tally().answers.len() >= transfers {
                return Ok(());
            }
        }
    }

    /// Lets each caller get the answer to its last transfer.
    pub fn stop(self) -> Result<Tally> {
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        ensure!(self.threads.into_iter().all(|thread| thread.join().is_ok()), "a caller failed");
        Ok(std::mem::take(&mut self.shared.tally.lock().unwrap()))
    }
}

struct Caller {
    number: usize,
    shared: Arc<Shared>,
    random: Rng,
}

impl Caller {
    fn run(mut self) -> Result<()> {
        let mut serial = 0;
        while !self.shared.is_stopping.load(Ordering::Relaxed) {
            serial += 1;
            let from = self.random.i64(1..=ACCOUNTS);
            let transfer = Transfer {
                key: format!("{}-{serial}", self.number),
                from,
                to: (from + self.random.i64(0..ACCOUNTS - 1)) % ACCOUNTS + 1,
                amount: self.random.i64(1..=200),
            };
            // A caller keeps to one instance, or a frozen one would soon hold up all of them.
            let paid = self.settle(&transfer, self.number)?;
            if self.random.u8(..20) == 0 {
                let again = self.settle(&transfer, self.number + 1)?;
                ensure!(again == paid, "a repeat of {transfer:?} got another answer");
            }
            self.shared.tally.lock().unwrap().answers.push((transfer, paid));
        }
        Ok(())
    }

    /// Sends it to one instance after another, until one says whether it is paid.
    fn settle(&mut self, transfer: &Transfer, first: usize) -> Result<bool> {
        let start = Instant::now();
        let turns = (first..).map(|turn| turn % INSTANCES);
        for instance in turns.take_while(|_| start.elapsed() < PATIENCE * 3) {
            // The lock is held through the dial, so the address is still that of the instance.
            let request = self.shared.addresses.read().unwrap()[instance]
                .and_then(|address| transfer.send(address).ok());
            let Some(request) = request else {
                sleep(ms(1));
                continue;
            };
            // One request in ten hangs up early. The others outwait the service's `wait`.
            let patience = if self.random.u8(..10) == 0 { self.random.u64(1..20) } else { 1500 };
            let answer = request.answer(ms(patience));
            let mut tally = self.shared.tally.lock().unwrap();
            match answer {
                Some((status @ (201 | 402), _)) => {
                    self.shared.served.lock().unwrap()[instance] = Some(Instant::now());
                    return Ok(status == 201);
                }
                None => tally.unanswered += 1,
                Some((409, text)) if text.ends_with("busy") => tally.busy += 1,
                // A body that lost its lock leaves its other account in the lock delay.
                Some((429, _)) => tally.busy += 1,
                Some((409, _)) => tally.stale += 1,
                Some((503, _)) => tally.unavailable += 1,
                Some((_, text)) => bail!("{transfer:?} got {text}"),
            }
            drop(tally);
            sleep(ms(self.random.u64(..20)));
        }
        bail!("{transfer:?} was never answered")
    }
}
