use lockattr::{Client, ErrorKind, Holder, LockError, distributed_lock};
use lockattr_tests::{Racy, eventually, has_waiters, in_full, kind, ms};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::{Pair, comes_to_wait, hand_over_often};

#[distributed_lock(key = "k", client = client)]
async fn annotated<T>(client: &Client, body: impl Future<Output = T>) -> Result<T, LockError> {
    Ok(body.await)
}

/// A wait that ends before the server's second answer has not heard who holds the key.
async fn busy_message(client: &Client) -> String {
    loop {
        let error =
            tokio::spawn(client.lock("k").wait(ms(100)).acquire()).await.unwrap().unwrap_err();
        if error.kind() == ErrorKind::Busy && in_full(&error).contains(" in process ") {
            return in_full(&error);
        }
    }
}

pub async fn busy_names_the_holder(Pair { a, b }: Pair) {
    let body = async { (busy_message(&b).await, b.inspect("k").await) };
    let (busy, info) = annotated(&a, body).await.unwrap();
    let (message, info) = (busy, info.unwrap().unwrap());
    let [holder] = info.holders() else { panic!("{info:?}") };
    assert_eq!(holder.function(), Some("conformance::operating::annotated"));
    assert_eq!((holder.process(), holder.permits()), (Some(std::process::id()), Some(1)));
    let who = format!("annotated in process {} on {}", std::process::id(), holder.host().unwrap());
    assert!(message.contains(&who) && message.contains("\"k\""), "{message}");
}

pub async fn force_release_wakes(Pair { a, b }: Pair) {
    assert!(!b.force_release("k").await.unwrap());
    hand_over_often(&a, &b, |old| async {
        assert!(b.force_release("k").await.unwrap());
        assert_eq!(kind(old.release().await), ErrorKind::Lost);
    })
    .await;
}

pub async fn lists_locks(Pair { a, b }: Pair) {
    let _guard = a.lock_all(["c", "a", "b"]).acquire().await.unwrap();
    let listed = b.list().await.unwrap();
    assert_eq!(listed.iter().map(lockattr::LockInfo::key).collect::<Vec<_>>(), ["a", "b", "c"]);
    assert!(b.inspect("d").await.unwrap().is_none());
}

pub async fn background_release(Pair { a, b }: Pair) {
    let count = Racy::default();
    for client in [&a, &a, &b].repeat(5) {
        client.lock("k").release_in_background().run(count.increment()).await.unwrap();
    }
    b.shutdown().await;
    assert_eq!(count.get(), 15);
    a.lock("k").run(async {}).await.unwrap();
}

async fn holder(client: &Client, key: &str) -> Holder {
    client.inspect(key).await.unwrap().unwrap().holders()[0].clone()
}

pub async fn any_label_is_shown_with_its_holder(Pair { a, b }: Pair) {
    #[distributed_lock(key = "k", client = client, label = id)]
    async fn labelled<T>(
        client: &Client,
        id: String,
        body: impl AsyncFnOnce(String) -> T,
    ) -> Result<T, LockError> {
        Ok(body(id).await)
    }
    let label = " a:b,c|d @e .\n%41\0'\"lockattr1:é";
    let look = async |_| (holder(&b, "k").await, busy_message(&b).await);
    let (seen, busy) = labelled(&a, label.into(), look).await.unwrap();
    assert_eq!(seen.label(), Some(label));
    assert!(busy.contains(&format!("{label:?}")), "{busy}");
    let (seen, _) = labelled(&a, "€".repeat(99), look).await.unwrap();
    assert_eq!(seen.label(), Some(&*"€".repeat(21)));
}

pub async fn held_for_counts_from_the_grant(Pair { a, b }: Pair) {
    let first = a.lock("k").acquire().await.unwrap();
    let waiter = tokio::spawn(b.lock("k").ttl(ms(900)).wait_forever().acquire());
    eventually!("it has waited long", holder(&b, "k").await.held_for() > Some(ms(1200)));
    let released = Instant::now();
    first.release().await.unwrap();
    let _second = waiter.await.unwrap().unwrap();
    // Past several renewals.
    eventually!("it has held it long", {
        let held_for = holder(&a, "k").await.held_for().unwrap();
        assert!(held_for <= released.elapsed() + ms(50), "{held_for:?}");
        held_for > ms(1500)
    });
}

pub async fn the_queue_names_each_clients_first_waiter(Pair { a, b }: Pair) {
    let (guard, mut waiters) = (a.lock("k").acquire().await.unwrap(), JoinSet::new());
    for number in 0..6 {
        waiters.spawn([&a, &b][number % 2].lock("k").label(number).wait_forever().run(async {}));
        has_waiters(&a, "k", number + 1).await;
    }
    let info = b.inspect("k").await.unwrap().unwrap();
    let labels: Vec<_> = info.queue().iter().map(|waiter| waiter.label().unwrap()).collect();
    // In memory both are one client, whose line is the whole queue.
    assert!(labels == ["0", "1"] || labels == ["0", "1", "2", "3", "4", "5"], "{labels:?}");
    assert_eq!(info.queue()[0].process(), Some(std::process::id()));
    waiters.shutdown().await;
    drop(guard);
}

pub async fn a_turn_that_lasts_shows_its_own_label(Pair { a, b }: Pair) {
    let first = a.lock("k").batched().label("first").acquire().await.unwrap();
    let (second, _) = tokio::join!(biased; a.lock("k").batched().label("second").acquire(), async {
        comes_to_wait(&a, "k").await;
        first.release().await
    });
    eventually!("it is named", holder(&b, "k").await.label() == Some("second"));
    second.unwrap().release().await.unwrap();
}

pub async fn only_the_named_holder_is_removed(Pair { a, b }: Pair) {
    let first = a.lock("k").acquire().await.unwrap();
    assert!(!b.force_release_holder("k", "another token").await.unwrap());
    assert!(b.force_release_holder("k", first.token()).await.unwrap());
    let second = b.lock("k").acquire().await.unwrap();
    assert!(!b.force_release_holder("k", first.token()).await.unwrap());
    assert_eq!(kind(first.release().await), ErrorKind::Lost);
    second.release().await.unwrap();
}
