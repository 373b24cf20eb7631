use lockattr::{Client, ErrorKind, LockError, distributed_lock};
use lockattr_tests::{Racy, kind, ms};

use crate::{Pair, hand_over_often};

#[distributed_lock(key = "k", client = client)]
async fn annotated<T>(client: &Client, body: impl Future<Output = T>) -> Result<T, LockError> {
    Ok(body.await)
}

pub async fn busy_names_the_holder(Pair { a, b }: Pair) {
    let body = async {
        (tokio::spawn(b.lock("k").wait(ms(400)).acquire()).await.unwrap(), b.inspect("k").await)
    };
    let (busy, info) = annotated(&a, body).await.unwrap();
    let (message, info) = (busy.unwrap_err().to_string(), info.unwrap().unwrap());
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
