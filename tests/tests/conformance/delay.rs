//! The lock delay: a key is kept after a body that may have left a write on its way.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use lockattr::{Client, ErrorKind, Lock, LockError, distributed_lock};
use lockattr_tests::{eventually, is_free, kind, ms};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::Pair;

const HOUR: Duration = Duration::from_secs(3600);

/// Drops the call once its body has waited for `span`.
async fn cancel(lock: Lock, span: Duration) {
    let (started, has_started) = oneshot::channel::<()>();
    let body = async {
        drop(started);
        pending::<()>().await
    };
    tokio::select! {
        biased;
        _ = lock.run(body) => unreachable!(),
        () = has_started.then(|_| sleep(span)) => {}
    }
}

/// Waits until `key` is only kept, and frees it.
async fn is_kept(client: &Client, key: &str) {
    let kept = async || client.inspect(key).await.unwrap().expect("the key was released");
    eventually!("it is kept", kept().await.holders()[0].has_ended());
    client.force_release(key).await.unwrap();
}

async fn is_released(client: &Client, key: &str) {
    eventually!("it is released", is_free(client, key).await);
}

#[distributed_lock(key = "k", client = client, lock_delay = HOUR)]
async fn end_after(client: &Client, waits: &[u64], is_ok: bool) -> Result<(), LockError> {
    for wait in waits {
        sleep(ms(*wait)).await;
    }
    if is_ok { Ok(()) } else { Err(ErrorKind::Config.into()) }
}

pub async fn a_late_write_lands_before_the_next_read(Pair { a, b }: Pair) {
    #[distributed_lock(key = "k", client = client)]
    async fn add(client: &Client, count: &Arc<AtomicU32>, commit: Duration) -> anyhow::Result<()> {
        let (read, count) = (count.load(SeqCst), count.clone());
        let write = tokio::spawn(sleep(commit).map(move |()| count.store(read + 1, SeqCst)));
        Ok(timeout(ms(300), write).await??)
    }
    let count = Arc::default();
    add(&a, &count, ms(700)).await.unwrap_err();
    add(&b, &count, ms(0)).await.unwrap();
    assert_eq!(count.load(SeqCst), 2);
}

pub async fn a_body_that_is_stopped_keeps_its_keys(Pair { a, b }: Pair) {
    let lock = || a.lock_all(["j", "k"]).lock_delay(HOUR);
    let both_are_kept = async || tokio::join!(is_kept(&b, "j"), is_kept(&b, "k"));
    cancel(lock(), ms(0)).await;
    both_are_kept().await;
    assert_eq!(kind(lock().max_hold(ms(200)).run(pending::<()>()).await), ErrorKind::HeldTooLong);
    both_are_kept().await;
    let panics = lock().run(async { std::panic::resume_unwind(Box::new(())) });
    AssertUnwindSafe(panics).catch_unwind().await.map(|_: Result<(), _>| ()).unwrap_err();
    both_are_kept().await;
    let guard = lock().acquire().await.unwrap();
    assert!(guard.run(pending::<()>()).now_or_never().is_none());
    both_are_kept().await;
}

pub async fn only_an_error_after_a_long_wait_keeps_the_key(Pair { a, b }: Pair) {
    end_after(&a, &[100], false).await.unwrap_err();
    is_kept(&b, "k").await;
    end_after(&a, &[100], true).await.unwrap();
    end_after(&a, &[], false).await.unwrap_err();
    assert!(is_free(&b, "k").await);
    drop(a.lock("k").lock_delay(HOUR).acquire().await.unwrap());
    is_released(&b, "k").await;
}

pub async fn an_inner_body_keeps_the_key_that_it_inherits(Pair { a, b }: Pair) {
    let inner = cancel(a.lock("k").lock_delay(HOUR), ms(0));
    a.lock_all(["j", "k"]).run(inner).await.unwrap();
    assert!(is_free(&b, "j").await);
    is_kept(&b, "k").await;
}

pub async fn a_reader_has_none(Pair { a, b }: Pair) {
    cancel(a.lock("k").read().lock_delay(HOUR), ms(0)).await;
    is_released(&b, "k").await;
}

async fn kept_for(client: &Client) -> Option<Duration> {
    let left = client.inspect("k").await.unwrap()?.time_left();
    client.force_release("k").await.unwrap();
    left
}

#[tokio::test(start_paused = true)]
async fn it_is_50_ms_and_three_times_the_last_wait_up_to_a_second() {
    let client = Client::in_memory();
    for (wait, delay) in [(0, 50), (100, 350), (5000, 1000)] {
        cancel(client.lock("k"), ms(wait)).await;
        assert_eq!(kept_for(&client).await, Some(ms(delay)));
    }
    cancel(client.lock("k").lock_delay(Duration::ZERO), ms(100)).await;
    assert_eq!(kept_for(&client).await, None);
    for (waits, is_kept) in [(&[99][..], false), (&[500, 1], false), (&[1, 100], true)] {
        end_after(&client, waits, false).await.unwrap_err();
        assert_eq!(kept_for(&client).await.is_some(), is_kept, "{waits:?}");
    }
    let too_long = client.lock("k").lock_delay(Duration::MAX).acquire().await;
    assert_eq!(kind(too_long), ErrorKind::InvalidInput);
}

#[tokio::test(start_paused = true)]
async fn only_the_body_s_own_wake_ups_end_a_wait() {
    let client = Client::in_memory();
    let body = async {
        sleep(ms(700)).await;
        pending::<()>().await
    };
    let ticks = async {
        for _ in 0..80 {
            sleep(ms(10)).await;
        }
    };
    tokio::select! {
        biased;
        _ = client.lock("k").run(body) => unreachable!(),
        () = ticks => {}
    }
    assert_eq!(kept_for(&client).await, Some(ms(350)));
}

#[test]
fn a_blocking_body_is_one_wait() {
    #[distributed_lock(key = "k", client = client, lock_delay = HOUR, blocking = true)]
    fn time_out(client: &Client) -> Result<(), LockError> {
        std::thread::sleep(ms(100));
        Err(ErrorKind::Config.into())
    }
    let client = Client::in_memory();
    time_out(&client).unwrap_err();
    assert_eq!(kind(client.lock("k").wait(ms(0)).acquire_blocking()), ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_waits_out_the_delay_of_the_one_before() {
    let client = Client::in_memory();
    let body = async {
        cancel(client.lock("k"), ms(100)).await;
        let cancelled = tokio::time::Instant::now();
        client.lock("k").run(async { cancelled.elapsed() }).await.unwrap()
    };
    assert_eq!(client.lock("k").run(body).await.unwrap(), ms(350));
}
