//! What passes between a line and those around it: its driver, and its calls. The test plays the driver too.

use futures_util::FutureExt;
use tokio::sync::Notify;

use super::*;
use crate::backend::remote::Remote;
use crate::backend::remote::lines::Lines;
use crate::backend::remote::store::{Attempt, Holding, Sent, Store};
use crate::backend::{Backend, Boards, Description, Fence, Pending, Queries, Settings};
use crate::types::info::LockInfo;
use crate::types::key::Key;

/// Puts the line into a client's table, and brings the paused clock up to the line's time.
async fn install(rig: Rig) -> (Arc<Lines>, Arc<Notify>) {
    tokio::time::advance(rig.now - Instant::now()).await;
    let lines = Arc::<Lines>::default();
    let ((), driver) = lines.open(&"k".into(), || rig.line, |_, _| ());
    (lines, driver.unwrap())
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_subscription_wakes_the_driver_to_ask_again() {
    let mut rig = Rig::new(QUEUE);
    rig.join(plain);
    rig.exchange("q");
    let (lines, driver) = install(rig).await;
    let request = || lines.step("k", QUEUE, |_, _| ()).unwrap().send;
    assert!(request().is_none() && driver.notified().now_or_never().is_none());

    lines.unsubscribed();
    assert!(driver.notified().now_or_never().is_some(), "it sleeps until the next check-in");
    assert!(request().unwrap().listens);
}

#[tokio::test(start_paused = true)]
async fn a_grant_names_the_oldest_caller_that_was_skipped_for_it() {
    let mut rig = Rig::new(QUEUE);
    rig.give_up_behind_rivals(20);
    let old = rig.join(plain);
    rig.now += ms(80);
    let (bid, mint) = (rig.bid(), rig.line.mint.clone());
    let (lines, _) = install(rig).await;
    let remote = Remote::new(Unused, lines.clone(), &Settings::new(Vec::new(), false), &mint);

    let mut young = remote.acquire(bid);
    assert!((&mut young).now_or_never().is_none());
    lines.step("k", QUEUE, |_, _| ()).unwrap().send.unwrap();
    lines.change("k", |line, now| line.reported(&Report::of_letters("gq", 0, 2).unwrap(), now));
    assert_eq!(young.now_or_never().unwrap().unwrap().skipped, Some(old.arrived));
}

/// A store that gets no request.
struct Unused;

impl Store for Unused {
    fn abilities(&self, _: &Key) -> Abilities {
        QUEUE
    }

    fn try_lock(&self, _: &Key, _: &Token, _: Terms) -> Sent<Attempt> {
        unreachable!()
    }

    fn exchange(&self, _: &Key, _: &Batch) -> Sent<Report> {
        unreachable!()
    }

    fn renew(&self, _: &Holding, _: Duration, _: Option<Instant>) -> Pending<bool> {
        unreachable!()
    }

    fn release(&self, _: &Holding, _: Duration) -> Pending<bool> {
        unreachable!()
    }

    fn transfer(&self, _: &Token, _: &Holding, _: Terms) -> Sent<bool> {
        unreachable!()
    }

    fn inspect(&self, _: &Key) -> Pending<Option<LockInfo>> {
        unreachable!()
    }

    fn force_release(&self, _: &Key, _: Option<&str>) -> Pending<bool> {
        unreachable!()
    }

    fn ping(&self) -> Pending<()> {
        unreachable!()
    }
}

impl Queries for Unused {
    fn draw_fence(&self, _: &[(Key, Token)]) -> Pending<Fence> {
        unreachable!()
    }

    fn keys(&self, _: &str) -> Pending<Vec<Key>> {
        unreachable!()
    }

    fn boards(&self) -> Option<&dyn Boards> {
        None
    }

    fn describe(&self) -> Pending<Vec<Description>> {
        unreachable!()
    }
}
