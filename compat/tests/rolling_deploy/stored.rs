//! What the release stored before today's library first connected stays whole.

use std::time::Duration;

use lockattr_tests::{Deployment, Topology, eventually, has_waiters, is_free, kind, soon};

use crate::sides::{Kind, leaves_nothing, new_client, new_side, old_client, old_side, take};

/// It outlasts any test.
const LONG: Duration = Duration::from_secs(600);

#[tokio::test(flavor = "multi_thread")]
async fn a_held_lock_keeps_its_holder_and_the_next_fence_is_higher() {
    for topology in [Topology::Single, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let old = old_client(&deployment);
        let first = soon(old.lock("k:0").label("order-7").wait_forever().acquire()).await.unwrap();
        let fence = first.fence().await.unwrap();

        let new = new_client(&deployment);
        let next = tokio::spawn(new.lock("k:0").wait_forever().acquire());
        if topology == Topology::Postgres {
            has_waiters(&new, "k:0", 1).await;
        }
        let seen = new.inspect("k:0").await.unwrap().unwrap();
        assert_eq!(seen.holders()[0].token(), Some(first.token()));
        assert_eq!(seen.holders()[0].label(), Some("order-7"));

        first.extend(LONG).await.unwrap();
        first.release().await.unwrap();
        let next = soon(next).await.unwrap().unwrap();
        assert!(next.fence().await.unwrap() > fence, "{topology:?}");
        next.release().await.unwrap();
        leaves_nothing(&deployment).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cooldown_goes_on() {
    #[released::distributed_lock(crate = released, key = "k:0", client = client, cooldown = "10m")]
    async fn send_report(client: &released::Client) -> Result<(), released::LockError> {
        Ok(())
    }
    for topology in [Topology::Single, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        send_report(&old_client(&deployment)).await.unwrap();
        assert!(!is_free(&new_client(&deployment), "k:0").await, "{topology:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handle_is_resumed_and_is_spent_once() {
    for topology in [Topology::Single, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let old = old_client(&deployment);
        let guard = soon(old.lock_all(["j", "k:0"]).wait_forever().acquire()).await.unwrap();
        let mut fences = vec![guard.fence().await.unwrap()];
        let handle = guard.detach(LONG).await.unwrap();

        let new = new_client(&deployment);
        assert!(!is_free(&new, "j").await && !is_free(&new, "k:0").await);
        let guard = new.resume(&handle).await.unwrap();
        assert_eq!(old.resume(&handle).await.unwrap_err().kind(), released::ErrorKind::Lost);
        fences.push(guard.fence().await.unwrap());
        assert_eq!(kind(new.resume(&handle).await), lockattr::ErrorKind::Lost);
        assert!(fences.is_sorted_by(|earlier, later| earlier < later), "{topology:?}: {fences:?}");
        guard.release().await.unwrap();
        leaves_nothing(&deployment).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_waiters_and_checked_fences_outlast_the_upgrade() {
    let deployment = Deployment::start(Topology::Postgres);
    let server = deployment.postgres().unwrap();
    let old = old_side(&deployment);
    let check =
        |fence: i64| server.try_query(&format!("SELECT lockattr.check_fence('k:0', {fence})"));
    let reader = take(&old, Kind::Read).await;
    let stale = (reader.fence)().await;
    check(stale).unwrap();
    let old_writer = tokio::spawn(old(Kind::Write, Duration::MAX));
    eventually!("it waits", server.query("SELECT count(*) FROM lockattr.waiters") == "1");

    let new = new_side(&deployment);
    let new_reader = tokio::spawn(new(Kind::Read, Duration::MAX));
    has_waiters(&new_client(&deployment), "k:0", 2).await;
    assert!(check(stale - 1).is_err());

    let (mut holder, mut last) = (reader, stale);
    for next in [old_writer, new_reader] {
        assert!(!next.is_finished());
        holder.release.await;
        holder = soon(next).await.unwrap().unwrap();
        let fence = (holder.fence)().await;
        check(fence).unwrap();
        assert!(check(last).is_err());
        last = fence;
    }
    holder.release.await;
    leaves_nothing(&deployment).await;
}
