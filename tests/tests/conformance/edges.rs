//! Where a lock meets the program around it: handles from outside, other tasks on the same thread,
//! and futures that are kept but not polled.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::{StreamExt, stream::FuturesUnordered};
use lockattr::{Client, ErrorKind, Guard};
use lockattr_tests::{eventually, is_free, kind, ms};
use tokio::sync::oneshot;
use tokio::task::LocalSet;

use crate::{Pair, comes_to_wait};

const HOUR: Duration = Duration::from_secs(3600);

/// A handle with these keys and tokens. The format and its checksum are public.
fn made_up_handle(words: &[&str]) -> String {
    let encode = |word: &&str| word.bytes().map(|byte| format!("~{byte:02X}")).collect::<String>();
    let words = words.iter().map(encode).collect::<Vec<_>>().join(".");
    let text = format!("lockattr1.30000.1.1..{words}");
    let step = |sum: u32, byte| (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    format!("{text}.{:08x}", text.bytes().fold(0x811c_9dc5, step))
}

pub async fn a_made_up_handle_is_only_text(Pair { a, b }: Pair) {
    let guard = a.lock("k").acquire().await.unwrap();
    let token = "lockattr1:ab:1,5:7:host:f";
    let release = format!("\nrelease {} 0", guard.token());
    for tail in ["\nforce", &release, " 5", "\r", "\0", "é", &"f".repeat(1300)] {
        let handle = made_up_handle(&["k", &format!("{token}{tail}")]);
        assert_eq!(kind(b.resume(handle).await), ErrorKind::InvalidInput, "{tail:?}");
    }
    for words in [&["k", token, "k", token][..], &["l", token, "k", token], &["k"], &[]] {
        assert_eq!(kind(b.resume(made_up_handle(words)).await), ErrorKind::InvalidInput);
    }
    assert_eq!(kind(b.resume(made_up_handle(&["k", token])).await), ErrorKind::Lost);
    assert!(!b.force_release_holder("k", format!("{token}\nforce")).await.unwrap());
    assert!(!is_free(&b, "k").await);
    guard.release().await.unwrap();
}

pub async fn a_local_task_inherits_nothing(Pair { a, .. }: Pair) {
    let on_one_thread = async move || {
        let (tasks, (entered, is_inside)) = (LocalSet::new(), oneshot::channel());
        let attempt = a.lock("k").wait(Duration::ZERO).run(async {});
        let earlier = tasks.spawn_local(is_inside.then(|_| attempt));
        let body = async {
            entered.send(()).unwrap();
            tasks.run_until(earlier).await.unwrap()
        };
        a.lock("k").run(body).await.unwrap()
    };
    let runtime = tokio::runtime::Handle::current();
    let outcome = tokio::task::spawn_blocking(move || runtime.block_on(on_one_thread())).await;
    assert_eq!(kind(outcome.unwrap()), ErrorKind::Busy);
}

pub async fn an_extended_lease_still_hears_of_a_loss(Pair { a, b }: Pair) {
    let guard = a.lock("k").ttl(ms(1500)).acquire().await.unwrap();
    guard.extend(HOUR).await.unwrap();
    assert!(b.force_release("k").await.unwrap());
    guard.lost().await;
}

pub async fn a_detach_that_fails_keeps_nothing(Pair { a, b }: Pair) {
    // Dropped at each of its awaits in turn, until it gets through.
    for polls in 1.. {
        let mut detaching = Box::pin(a.lock("k").acquire().await.unwrap().detach(HOUR));
        let mut left = polls;
        let handle = std::future::poll_fn(|cx| {
            left -= 1;
            match detaching.poll_unpin(cx) {
                std::task::Poll::Pending if left == 0 => std::task::Poll::Ready(None),
                poll => poll.map(Some),
            }
        });
        if let Some(handle) = handle.await {
            b.resume(handle.unwrap()).await.unwrap().release().await.unwrap();
            break;
        }
        drop(detaching);
        eventually!("the key is free", is_free(&b, "k").await);
    }
}

async fn hold_segments(client: &Client) -> Vec<Guard> {
    let mut guards = Vec::new();
    for segment in 0..3 {
        guards.push(client.lock(format!("k:{segment}")).acquire().await.unwrap());
    }
    guards
}

/// Polls a call until waits have begun for `count` of the segments. The first call bids on each. One
/// that joins its race bids only on its first choice.
async fn until_it_races<F: Future + Unpin>(call: &mut F, client: &Client, count: usize) {
    let waits: FuturesUnordered<_> =
        (0..3).map(|segment| comes_to_wait(client, &format!("k:{segment}"))).collect();
    let waits = waits.take(count).collect::<()>();
    tokio::select! {
        biased;
        _ = call => panic!("every segment is held"),
        () = waits => {}
    }
}

pub async fn an_unpolled_call_holds_up_no_segment(Pair { a, b }: Pair) {
    let mut guards = hold_segments(&b).await;
    let any = || a.lock("k").segments(0..3).wait_forever().acquire();
    let mut kept = Box::pin(any());
    until_it_races(&mut kept, &a, 3).await;
    guards.pop().unwrap().release().await.unwrap();
    // Their first choices rotate, so some can get the free segment only through the shared bids.
    for _ in 0..3 {
        any().await.unwrap().release().await.unwrap();
    }
    assert_eq!(kept.await.unwrap().segment(), Some(2));
}

pub async fn a_segment_shows_its_own_callers_label(Pair { a, b }: Pair) {
    // The second call's first choice is one segment, and the first call has bid on another.
    for free in 0..3 {
        let mut guards = hold_segments(&b).await;
        let any = |label| a.lock("k").segments(0..3).label(label).wait_forever().acquire();
        let (mut first, mut second) = (Box::pin(any("first")), Box::pin(any("second")));
        until_it_races(&mut first, &a, 3).await;
        until_it_races(&mut second, &a, 1).await;
        drop(first);
        let (guard, released) = tokio::join!(second, guards.remove(free).release());
        let (guard, ()) = (guard.unwrap(), released.unwrap());
        let label = async || {
            let info = b.inspect(guard.key()).await.unwrap().unwrap();
            info.holders()[0].label().map(str::to_owned)
        };
        eventually!("the holder has its own label", label().await.as_deref() == Some("second"));
    }
}

pub async fn an_unpolled_nested_call_holds_up_no_other(Pair { a, .. }: Pair) {
    let nested = || a.lock("k").wait_forever();
    let outer = a.lock("k").run(async {
        let mut inside = Box::pin(nested().run(std::future::pending::<()>()));
        let mut kept = [1, 2].map(|value| Box::pin(nested().run(async move { value })));
        assert!((&mut inside).now_or_never().is_none());
        assert!(kept.iter_mut().all(|call| call.now_or_never().is_none()));
        drop(inside);
        nested().run(async {}).await.unwrap();
        let [first, second] = kept;
        (second.await.unwrap(), first.await.unwrap())
    });
    assert_eq!(outer.await.unwrap(), (2, 1));
}

pub async fn an_unpolled_nested_writer_holds_up_no_reader(Pair { a, .. }: Pair) {
    let nested = || a.lock("k").wait_forever();
    let outer = a.lock("k").run(async {
        let mut reader = Box::pin(nested().read().run(std::future::pending::<()>()));
        let mut writer = Box::pin(nested().run(async {}));
        assert!((&mut reader).now_or_never().is_none() && (&mut writer).now_or_never().is_none());
        nested().read().run(async {}).await.unwrap();
    });
    outer.await.unwrap();
}
