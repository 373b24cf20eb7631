use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use lockattr::ErrorKind;
use lockattr_tests::{Racy, is_free, kind};
use tokio::sync::Barrier;

use crate::Pair;

pub async fn nested_call_enters(Pair { a, b }: Pair) {
    let at_once = || a.clone().lock("k").wait(Duration::ZERO);
    let outer = a.lock("k").run(async {
        at_once().run(at_once().run(async {})).await.unwrap().unwrap();
        // The inner calls have released nothing.
        tokio::spawn(async move { is_free(&b, "k").await }).await.unwrap()
    });
    assert!(!outer.await.unwrap());
}

pub async fn joined_calls_exclude(Pair { a, .. }: Pair) {
    let count = Racy::default();
    let side_by_side =
        || try_join_all((0..5).map(|_| a.lock("k").wait_forever().run(count.increment())));
    side_by_side().await.unwrap();
    let nested = || a.lock("k").wait_forever().run(side_by_side());
    let inside = a.lock("k").run(async { tokio::try_join!(nested(), nested()) });
    let (first, second) = inside.await.unwrap().unwrap();
    first.and(second).unwrap();
    assert_eq!(count.get(), 15);
}

pub async fn spawned_task_inherits_nothing(Pair { a, .. }: Pair) {
    let spawn =
        async { tokio::spawn(a.lock("k").wait(Duration::ZERO).run(async {})).await.unwrap() };
    assert_eq!(kind(a.lock("k").run(spawn).await.unwrap()), ErrorKind::Busy);
}

pub async fn acquire_is_deadlock(Pair { a, .. }: Pair) {
    let inner = a.lock_all(["j", "k"]).wait_forever().acquire();
    let error = a.lock("k").run(inner).await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.key()), (ErrorKind::Deadlock, Some("k")));
}

pub async fn takes_only_new_keys(Pair { a, b }: Pair) {
    let held = async |key| b.inspect(key).await.unwrap().is_some();
    let outer = a.lock("k").run(async {
        assert!(
            a.lock_all(["j", "k", "l"])
                .run(async { held("j").await && held("l").await })
                .await
                .unwrap()
        );
        assert!(held("k").await);
        a.lock_all(["j", "l"]).acquire().await.unwrap().release().await.unwrap();
    });
    outer.await.unwrap();
}

pub async fn reuses_a_segment(Pair { a, .. }: Pair) {
    let inner = a.lock("k").segments(0..5).run(async { a.list().await.unwrap().len() });
    assert_eq!(a.lock("k").segments([3]).run(inner).await.unwrap().unwrap(), 1);
}

/// A nested call that is carried out of its caller has no lease left to share.
pub async fn escaped_call_stops(Pair { a, .. }: Pair) {
    let mut inner = Box::pin(a.lock("k").finish_on_loss().run(pending::<()>()));
    assert!(
        a.lock("k")
            .finish_on_loss()
            .run(async { (&mut inner).now_or_never().is_none() })
            .await
            .unwrap()
    );
    assert_eq!(kind(inner.await), ErrorKind::Lost);
}

pub async fn upgrade_is_deadlock(Pair { a, .. }: Pair) {
    let write = a.lock("k").wait_forever().run(async {});
    assert_eq!(kind(a.lock("k").read().run(write).await.unwrap()), ErrorKind::Deadlock);
}

pub async fn reads_inside_a_writer(Pair { a, .. }: Pair) {
    let both = Barrier::new(2);
    let read = || a.lock("k").read().run(both.wait());
    a.lock("k").run(async { tokio::try_join!(read(), read()) }).await.unwrap().unwrap();
    let write_in_read = a.lock("k").read().run(a.lock("k").run(async {}));
    a.lock("k").run(write_in_read).await.unwrap().unwrap().unwrap();
}

pub async fn reuses_a_permit(Pair { a, .. }: Pair) {
    let holders = async { a.inspect("k").await.unwrap().unwrap().holders().len() };
    assert_eq!(
        a.lock("k").permits(3).run(a.lock("k").permits(2).run(holders)).await.unwrap().unwrap(),
        1
    );
    let exclusive = a.lock("k").wait_forever().run(async {});
    assert_eq!(kind(a.lock("k").permits(3).run(exclusive).await.unwrap()), ErrorKind::Deadlock);
}
