use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use lockattr::{Client, ErrorKind, Lock, LockError, distributed_lock};
use lockattr_tests::{has_waiters, in_full, ms};
use tokio::sync::Barrier;

use crate::Pair;

/// Longer than it takes to break a deadlock.
const LONG: Duration = ms(3000);

/// Takes `outer`, and once all who share `start` have theirs, `inner`.
async fn nest(outer: Lock, start: &Barrier, inner: Lock) -> Result<(), LockError> {
    let body = async {
        start.wait().await;
        inner.run(async {}).await
    };
    outer.run(body).await?
}

fn cycles(outcomes: Vec<Result<(), LockError>>) -> Vec<Vec<String>> {
    let cycle = |error: LockError| {
        assert_eq!(error.kind(), ErrorKind::Busy);
        error.cycle().unwrap_or_else(|| panic!("{error}")).to_vec()
    };
    outcomes.into_iter().filter_map(Result::err).map(cycle).collect()
}

pub async fn the_wait_that_would_end_first_is_chosen(Pair { a, b }: Pair) {
    #[distributed_lock(key = key, client = client)]
    async fn debit(
        client: &Client,
        key: &str,
        start: &Barrier,
        next: &str,
        wait: u64,
    ) -> Result<(), LockError> {
        start.wait().await;
        credit(client, next, wait).await
    }
    #[distributed_lock(key = key, client = client, wait = Duration::from_secs(wait))]
    async fn credit(client: &Client, key: &str, wait: u64) -> Result<(), LockError> {
        Ok(())
    }
    let start = Barrier::new(2);
    let (patient, hasty) =
        join(debit(&a, "x", &start, "y", 900), debit(&b, "y", &start, "x", 600)).await;
    let (error, ()) = (hasty.unwrap_err(), patient.unwrap());
    assert_eq!(
        (error.kind(), error.key(), error.cycle()),
        (ErrorKind::Busy, Some("x"), Some(&["x".into(), "y".into()][..]))
    );
    let message = in_full(&error);
    assert!(
        ["deadlock", "::debit", "::credit", "\"x\"", "\"y\""]
            .iter()
            .all(|part| message.contains(part)),
        "{message}"
    );
}

pub async fn a_long_ring_loses_one_wait_and_those_behind_it_none(Pair { a, b }: Pair) {
    let (start, key) = (Barrier::new(15), |number: usize| format!("k{number}"));
    let call = |number: usize| {
        let client = [&a, &b][number % 2];
        // The last three only wait for keys of the ring, and would be the first to end.
        let wait = if number < 12 { Duration::MAX } else { ms(60_000) };
        nest(client.lock(key(number)), &start, client.lock(key((number + 1) % 12)).wait(wait))
    };
    let mut outcomes = join_all((0..15).map(call)).await;
    outcomes.split_off(12).into_iter().for_each(Result::unwrap);
    assert_eq!(cycles(outcomes).iter().map(Vec::len).collect::<Vec<_>>(), [12]);
}

pub async fn the_earlier_of_several_keys_forms_an_edge(Pair { a, b }: Pair) {
    let guard = a.lock("y").acquire().await.unwrap();
    let several = tokio::spawn(b.lock_all(["x", "y"]).wait_forever().run(async {}));
    lockattr_tests::eventually!("it has the first", a.inspect("x").await.unwrap().is_some());
    let nested = guard.run(a.lock("x").wait_forever().run(async {})).await.unwrap();
    assert_eq!(cycles(vec![nested, several.await.unwrap()]).len(), 1);
}

pub async fn segments_deadlock_only_if_all_are_stuck(Pair { a, b }: Pair) {
    let (start, any) = (Barrier::new(2), |wait| a.lock("s").segments(0..2).wait(wait));
    let other = b.lock("s:1").acquire().await.unwrap();
    let calls = [
        nest(a.lock("x"), &start, any(LONG)),
        nest(b.lock("s:0"), &start, b.lock("x").wait_forever()),
    ];
    assert_eq!(join_all(calls).await.remove(0).unwrap_err().cycle(), None);
    other.release().await.unwrap();
    let calls = [
        nest(a.lock("x"), &start, any(ms(60_000))),
        nest(b.lock_all(["s:0", "s:1"]), &start, b.lock("x").wait_forever()),
    ];
    assert_eq!(cycles(join_all(calls).await).len(), 1);
}

pub async fn a_permit_that_will_come_free_is_no_deadlock(Pair { a, b }: Pair) {
    let (start, permit) = (Barrier::new(2), |client: &Client| client.lock("pool").permits(2));
    let other = permit(&b).acquire().await.unwrap();
    let calls = [
        nest(a.lock("x"), &start, permit(&a).wait(LONG)),
        nest(permit(&b), &start, b.lock("x").wait_forever()),
    ];
    assert_eq!(join_all(calls).await.remove(0).unwrap_err().cycle(), None);
    other.release().await.unwrap();

    let start = Barrier::new(3);
    let holder = || nest(permit(&b), &start, b.lock("x").wait_forever());
    let outcomes =
        join_all([nest(a.lock("x"), &start, permit(&a).wait(ms(60_000))), holder(), holder()])
            .await;
    assert_eq!(cycles(outcomes), [["pool", "x"]]);
}

pub async fn a_queued_writer_holds_up_a_reader(Pair { a, b }: Pair) {
    let start = Barrier::new(3);
    // A nested call counts as having arrived with its caller, so that must come after the writer.
    let second = async {
        has_waiters(&b, "doc", 1).await;
        nest(b.lock("x"), &start, b.lock("doc").read().wait(ms(60_000))).await
    };
    let calls = [
        nest(a.lock("doc").read(), &start, a.lock("x").wait_forever()).left_future(),
        second.right_future(),
    ];
    let writer = async {
        lockattr_tests::eventually!("it is being read", a.inspect("doc").await.unwrap().is_some());
        let writer = tokio::spawn(a.lock("doc").wait_forever().run(async {}));
        has_waiters(&b, "doc", 1).await;
        start.wait().await;
        writer.await.unwrap().unwrap();
    };
    assert_eq!(cycles(join(join_all(calls), writer).await.0), [["doc", "x"]]);
}

/// Each waits only while the other does not, though its note is still on its board.
pub async fn edges_that_never_meet_are_no_deadlock(Pair { a, b }: Pair) {
    let (turn, start) = (tokio::sync::Mutex::new(()), Barrier::new(2));
    let alternate = async |client: &Client, own, other| {
        // In a cluster the other key needs a connection of its own, which could use up a wait.
        client.inspect(other).await.unwrap();
        let body = async {
            start.wait().await;
            for _ in 0..4 {
                let _turn = turn.lock().await;
                let error = client.lock(other).wait(ms(450)).run(async {}).await.unwrap_err();
                assert_eq!((error.kind(), error.cycle()), (ErrorKind::Busy, None), "{error}");
            }
            start.wait().await;
        };
        client.lock(own).run(body).await.unwrap();
    };
    join(alternate(&a, "x", "y"), alternate(&b, "y", "x")).await;
}

pub async fn a_call_with_many_long_keys_is_seen(Pair { a, b }: Pair) {
    let (start, key) = (Barrier::new(2), |number| format!("{number:03}{}", "k".repeat(3000)));
    // More text than a board has room for. The rival is the one to find the cycle.
    let many = nest(a.lock_all((0..100).map(key)), &start, a.lock("y").wait_forever());
    let one = nest(b.lock("y"), &start, b.lock(key(40)).wait(ms(600_000)));
    let (many, one) = join(many, one).await;
    assert_eq!(cycles(vec![many, one]), [[key(40), "y".into()]]);
}

pub async fn a_longer_wait_that_began_sooner_can_be_the_first_to_end(Pair { a, b }: Pair) {
    let (start, long) = (Barrier::new(2), ms(600_000));
    let early = nest(a.lock("x"), &start, a.lock("y").wait(long + ms(500)));
    let late = b.lock("y").run(async {
        start.wait().await;
        tokio::time::sleep(LONG).await;
        b.lock("x").wait(long).run(async {}).await
    });
    let (early, late) = join(early, late).await;
    assert_eq!(cycles(vec![early, late.unwrap()]), [["y", "x"]]);
}
