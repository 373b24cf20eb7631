//! A lease over several holds, inherited and new, once the calls that took them have ended.

use std::time::Duration;

use lockattr::{Client, ErrorKind, LockError, Retained, distributed_lock};
use lockattr_tests::{eventually, is_free, kind, ms};

use crate::{Pair, outlast};

const KEYS: [&str; 3] = ["a", "b", "c"];
const HOUR: Duration = Duration::from_secs(3600);

/// Each of three nested calls adds one key.
async fn retained(client: &Client) -> Retained {
    #[distributed_lock(keys = KEYS, client = client, ttl = "2s", guard = lock)]
    async fn innermost(client: &Client) -> Result<Retained, LockError> {
        Ok(lock.retain())
    }
    let middle = client.lock_all(["a", "c"]).ttl(ms(2000)).run(innermost(client));
    client.lock("a").ttl(ms(2000)).run(middle).await.unwrap().unwrap().unwrap()
}

pub async fn every_hold_is_kept_extended_and_released(Pair { a, b }: Pair) {
    let lease = retained(&a).await;
    outlast(&a, ms(2100)).await;
    assert!(lease.is_held() && lease.keys().eq(KEYS));
    lease.extend(HOUR).await.unwrap();
    let second = lease.retain();
    drop(lease);
    for key in KEYS {
        assert!(!is_free(&b, key).await, "{key}");
        let left = b.inspect(key).await.unwrap().unwrap().time_left();
        // In memory, a lease that is renewed has no expiry.
        assert!(left > Some(HOUR / 2) || lockattr::__tool::is_in_memory(&b), "{key}: {left:?}");
    }
    let view = (*second).clone();
    drop(second);
    view.lost().await;
    for key in KEYS {
        eventually!("it is released", is_free(&b, key).await);
    }
}

pub async fn the_loss_of_any_hold_shows_in_every_method(Pair { a, b }: Pair) {
    for key in KEYS {
        let lease = retained(&a).await;
        assert!(b.force_release(key).await.unwrap());
        lease.lost().await;
        assert!(!lease.is_held() && !lease.retain().is_held(), "{key}");
        assert_eq!(kind(lease.extend(HOUR).await), ErrorKind::Lost);
        assert_eq!(kind(lease.fence().await), ErrorKind::Lost);
        assert_eq!(kind(lease.proof().await), ErrorKind::Lost);
    }
}

pub async fn a_fence_and_a_proof_confirm_every_hold(Pair { a, b }: Pair) {
    for (key, proves) in KEYS.into_iter().flat_map(|key| [(key, false), (key, true)]) {
        let lease = retained(&a).await;
        assert!(b.force_release(key).await.unwrap());
        let outcome =
            if proves { lease.proof().await.map(drop) } else { lease.fence().await.map(drop) };
        assert_eq!(kind(outcome), ErrorKind::Lost, "{key}");
    }
    let lease = retained(&a).await;
    assert_eq!(lease.proof().await.unwrap().matches('=').count(), KEYS.len());
    let fence = lease.fence().await.unwrap();
    drop(lease);
    for key in KEYS {
        assert!(b.lock(key).acquire().await.unwrap().fence().await.unwrap() > fence, "{key}");
    }
}
