//! Work that outlives its caller, its call or its process.

use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use lockattr::{Client, ErrorKind, LockError, distributed_lock};
use lockattr_tests::{Racy, eventually, is_free, kind, ms};
use tokio::sync::oneshot;

use crate::{Pair, comes_to_wait, outlast};

const LONG: Duration = Duration::from_secs(600);

#[distributed_lock(key = key, client = client, wait = "forever", on_cancel = "finish")]
async fn pay(
    client: Client,
    key: &'static str,
    started: oneshot::Sender<()>,
    go_on: oneshot::Receiver<()>,
    count: Racy,
) -> Result<(), LockError> {
    started.send(()).unwrap();
    go_on.await.unwrap();
    count.increment().await;
    Ok(())
}

/// Drops `call` once the body inside it has started.
async fn abandon(call: impl Future, started: oneshot::Receiver<()>) {
    tokio::select! {
        _ = call => panic!("it ended early"),
        started = started => started.unwrap(),
    }
}

pub async fn a_body_outlives_its_caller(Pair { a, b }: Pair) {
    let ((started, has_started), (go_on, goes_on), count) =
        (oneshot::channel(), oneshot::channel(), Racy::default());
    abandon(pay(a.clone(), "k", started, goes_on, count.clone()), has_started).await;
    assert!(!is_free(&b, "k").await);

    let never =
        a.lock("k").wait_forever().run_to_completion(async { panic!("its caller had left") });
    tokio::select! {
        _ = never => panic!("it entered beside the holder"),
        () = comes_to_wait(&a, "k") => {}
    }
    go_on.send(()).unwrap();
    b.lock("k").run(count.increment()).await.unwrap();
    assert_eq!(count.get(), 2);

    let panics = tokio::spawn(a.lock("k").run_to_completion(async { panic!("in the body") }));
    assert_eq!(panics.await.unwrap_err().into_panic().downcast_ref(), Some(&"in the body"));
}

pub async fn a_finishing_call_keeps_its_callers_lock(Pair { a, b }: Pair) {
    for key in ["outer", "inner"] {
        let ((started, has_started), (go_on, goes_on)) = (oneshot::channel(), oneshot::channel());
        let nested = a.lock("outer").run(pay(a.clone(), key, started, goes_on, Racy::default()));
        abandon(nested, has_started).await;
        outlast(&b, ms(50)).await;
        assert!(!is_free(&b, "outer").await);
        go_on.send(()).unwrap();
        b.lock_all(["outer", key]).run(async {}).await.unwrap();
    }
}

pub async fn a_thread_retains_the_lock(Pair { a, b }: Pair) {
    #[distributed_lock(key = "k", client = client, ttl = "1s", guard = lock)]
    async fn export(
        client: &Client,
        started: oneshot::Sender<()>,
        go_on: oneshot::Receiver<()>,
        done: oneshot::Sender<()>,
    ) -> Result<(), LockError> {
        let retained = lock.retain();
        started.send(()).unwrap();
        std::thread::spawn(move || {
            go_on.blocking_recv().unwrap();
            drop(retained);
            done.send(()).unwrap();
        });
        pending().await
    }
    let ((started, has_started), (go_on, goes_on)) = (oneshot::channel(), oneshot::channel());
    let (done, is_done) = oneshot::channel();
    abandon(export(&a, started, goes_on, done), has_started).await;
    outlast(&b, ms(1200)).await;
    assert!(!is_free(&b, "k").await);
    go_on.send(()).unwrap();
    // A blocking task keeps a paused clock from running ahead of the thread.
    tokio::task::spawn_blocking(|| is_done.blocking_recv()).await.unwrap().unwrap();
    b.lock("k").run(async {}).await.unwrap();
}

#[distributed_lock(key = "k", client = client, max_hold = max_hold, guard = lock)]
async fn retaining(client: &Client, max_hold: Duration) -> Result<lockattr::Retained, LockError> {
    Ok(lock.retain())
}

pub async fn the_last_retained_releases(Pair { a, b }: Pair) {
    let first = retaining(&a, LONG).await.unwrap();
    let (second, view) = (first.retain(), first.clone());
    drop(first);
    assert!(second.is_held() && !is_free(&b, "k").await);
    drop(second);
    let late = view.retain();
    assert!(!late.is_held());
    b.lock("k").run(async {}).await.unwrap();
}

pub async fn max_hold_ends_what_is_retained(Pair { a, b }: Pair) {
    let own = retaining(&a, ms(300)).await.unwrap();
    let nested = a.lock("k").run(retaining(&a, ms(300))).await.unwrap().unwrap();
    b.lock("k").run(async { assert!(!own.is_held() && !nested.is_held()) }).await.unwrap();
}

pub async fn a_retained_turn_keeps_out_the_next(Pair { a, .. }: Pair) {
    let body = async {
        let retained = retaining(&a, LONG).await.unwrap();
        assert!(!is_free(&a, "k").await);
        drop(retained);
        a.lock("k").run(async {}).await.unwrap();
    };
    a.lock("k").run(body).await.unwrap();
}

pub async fn extend_outlasts_ttl(Pair { a, b }: Pair) {
    let guard = a.lock_all(["k", "l"]).ttl(ms(800)).renew(false).acquire().await.unwrap();
    guard.extend(LONG).await.unwrap();
    guard.extend(ms(1)).await.unwrap();
    outlast(&b, ms(900)).await;
    assert!(guard.is_held() && b.inspect("l").await.unwrap().unwrap().time_left() > Some(LONG / 2));
    assert_eq!(kind(guard.extend(Duration::MAX).await), ErrorKind::InvalidInput);
    b.force_release("l").await.unwrap();
    assert_eq!(kind(guard.extend(LONG).await), ErrorKind::Lost);
}

pub async fn one_resumes_a_handle(Pair { a, b }: Pair) {
    let keys = ["k. ~%41\0é", "l"];
    let guard = a.lock_all(keys).ttl(ms(1000)).acquire().await.unwrap();
    let (view, handle) = (guard.clone(), guard.detach(LONG).await.unwrap());
    assert!(
        !view.is_held() && handle.bytes().all(|c| c.is_ascii_alphanumeric() || b".~".contains(&c))
    );
    outlast(&b, ms(1100)).await;
    assert!(!is_free(&b, "l").await);

    let racers =
        join_all([&a, &b].repeat(3).into_iter().map(|client| client.resume(&handle))).await;
    let (mut won, lost): (Vec<_>, Vec<_>) = racers.into_iter().partition(Result::is_ok);
    assert_eq!(lost.into_iter().map(kind).collect::<Vec<_>>(), [ErrorKind::Lost; 5]);
    let guard = won.remove(0).unwrap();
    outlast(&b, ms(1100)).await;
    assert!(guard.is_held() && guard.key() == keys[0] && !is_free(&b, "l").await);

    let next = guard.detach(LONG).await.unwrap();
    assert_eq!(kind(a.resume(&handle).await), ErrorKind::Lost);
    a.resume(format!(" {next}\n")).await.unwrap().release().await.unwrap();
}

pub async fn a_handle_ends_with_its_time(Pair { a, b }: Pair) {
    let handle = a.lock("k").acquire().await.unwrap().detach(ms(200)).await.unwrap();
    let rival = b.lock("k").acquire().await.unwrap();
    assert_eq!(kind(a.resume(&handle).await), ErrorKind::Lost);
    for cut in (0..handle.len()).step_by(7) {
        for broken in
            [handle[..cut].to_owned(), format!("{}é{}", &handle[..cut], &handle[cut + 1..])]
        {
            assert_eq!(kind(a.resume(broken).await), ErrorKind::InvalidInput);
        }
    }
    let retained = rival.retain();
    assert_eq!(kind(rival.detach(LONG).await), ErrorKind::InvalidInput);
    assert!(retained.is_held());
}

pub async fn a_resumed_permit_keeps_its_kind_and_fences_higher(Pair { a, b }: Pair) {
    let permit = || a.lock("k").permits(2).wait(Duration::ZERO).acquire().boxed();
    let (first, _second) = (permit().await.unwrap(), permit().await.unwrap());
    let fence = first.fence().await.unwrap();
    let resumed = b.resume(first.detach(LONG).await.unwrap()).await.unwrap();
    assert!(resumed.fence().await.unwrap() > fence);
    assert_eq!(kind(permit().await), ErrorKind::Busy);
    let alone = resumed.run(b.lock("k").run(async {})).await.unwrap();
    assert_eq!(kind(alone), ErrorKind::Deadlock);
    eventually!("its permit is free", permit().await.is_ok());
}

pub async fn an_extension_is_trusted_for_its_whole_span(Pair { a, .. }: Pair) {
    let (guard, hour) = (a.lock("k").renew(false).acquire().await.unwrap(), ms(3_600_000));
    let asked = tokio::time::Instant::now();
    guard.extend(hour).await.unwrap();
    let trusted = lockattr::__tool::time_left(&guard).unwrap() + asked.elapsed();
    assert!(hour <= trusted && trusted < hour.mul_f64(1.05), "{trusted:?}");
}
