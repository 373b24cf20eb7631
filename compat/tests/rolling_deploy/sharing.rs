//! Old and new processes share every kind of lock, one queue, handles and rising fences.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use lockattr_tests::{
    Deployment, Racy, Topology, eventually, has_waiters, is_free, kind, ms, soon,
};

/// 92a3b2f, and 80f2ea4, which added PostgreSQL and handles.
#[derive(Clone, Copy, Debug)]
enum Release {
    First,
    Second,
}

const QUEUES: [(Release, Topology); 3] = [
    (Release::First, Topology::Single),
    (Release::Second, Topology::Single),
    (Release::Second, Topology::Postgres),
];

#[derive(Clone, Copy, Debug)]
enum Kind {
    Write,
    Read,
    Permits(u32),
    /// The key `k:0`, as the only segment of `k`.
    Segment,
    /// `k:0` and another key.
    Several,
    MinHold,
}

/// A guard of either release.
struct Held {
    fence: Box<dyn Fn() -> BoxFuture<'static, i64> + Send + Sync>,
    release: BoxFuture<'static, ()>,
}

/// Takes `k:0`. `None` if it is busy.
type Side = Box<dyn Fn(Kind, Duration) -> BoxFuture<'static, Option<Held>> + Send + Sync>;

macro_rules! side {
    ($library:ident, $deployment:expr) => {{
        let urls = $deployment.urls();
        let builder = match $deployment.topology() {
            Topology::Quorum => $library::Client::quorum_builder(&urls),
            Topology::Redisson => {
                $library::Client::builder(&urls[0]).protocol($library::Protocol::Redisson)
            }
            _ => $library::Client::builder(&urls[0]),
        };
        let client = builder.build().unwrap();
        Box::new(move |kind, wait| {
            let lock = match kind {
                Kind::Write => client.lock("k:0"),
                Kind::Read => client.lock("k:0").read(),
                Kind::Permits(permits) => client.lock("k:0").permits(permits),
                Kind::Segment => client.lock("k").segments([0]),
                Kind::Several => client.lock_all(["j", "k:0"]),
                Kind::MinHold => client.lock("k:0").min_hold(ms(1500)),
            };
            Box::pin(async move {
                let guard = match lock.wait(wait).retry(ms(20)).acquire().await {
                    Err(error) if error.kind() == $library::ErrorKind::Busy => return None,
                    guard => guard.unwrap(),
                };
                let lease = guard.clone();
                let fence = Box::new(move || {
                    let lease = lease.clone();
                    Box::pin(async move { lease.fence().await.unwrap() }) as BoxFuture<_>
                });
                Some(Held { fence, release: Box::pin(async { guard.release().await.unwrap() }) })
            }) as BoxFuture<_>
        }) as Side
    }};
}

/// The released side, and today's. On PostgreSQL the one creates the schema, and the other upgrades it.
async fn deploy(release: Release, topology: Topology) -> (Deployment, [Side; 2]) {
    println!("{release:?} release, {topology:?}");
    let deployment = Deployment::start(topology);
    let old = match release {
        Release::First => side!(first, deployment),
        Release::Second => side!(second, deployment),
    };
    take(&old, Kind::Write).await.release.await;
    assert!(schema(&deployment).is_none_or(|version| version == 1));
    let new = side!(lockattr, deployment);
    take(&new, Kind::Write).await.release.await;
    is_upgraded(&deployment).await;
    (deployment, [old, new])
}

fn schema(deployment: &Deployment) -> Option<u32> {
    Some(deployment.postgres()?.query("SELECT lockattr.version()").parse().unwrap())
}

async fn is_upgraded(deployment: &Deployment) {
    eventually!("the schema is upgraded", schema(deployment).is_none_or(|version| version > 1));
}

async fn take(side: &Side, kind: Kind) -> Held {
    soon(side(kind, Duration::MAX)).await.unwrap()
}

async fn leaves_nothing(deployment: &Deployment) {
    let is_clean =
        || deployment.servers().iter().all(|server| !server.keys().contains(&"k:0".into()));
    let client = deployment.client("");
    eventually!("the key is gone", is_clean() && client.inspect("k:0").await.unwrap().is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_exclude_each_other_and_fences_rise() {
    use Topology::{Cluster, Postgres, Quorum, Redisson, Sentinel, Single};
    let on_redis = [Single, Redisson, Quorum, Sentinel, Cluster]
        .map(|topology| [(Release::First, topology), (Release::Second, topology)]);
    for (release, topology) in on_redis.into_iter().flatten().chain([(Release::Second, Postgres)]) {
        let ((deployment, sides), count, last) =
            (deploy(release, topology).await, Racy::default(), Mutex::new(0));
        let work = async |number: usize| {
            for _ in 0..15 {
                let held = take(
                    &sides[number % 2],
                    [Kind::Write, Kind::Segment, Kind::Several][number / 2],
                )
                .await;
                count.increment().await;
                if topology != Topology::Quorum {
                    let fence = (held.fence)().await;
                    assert!(std::mem::replace(&mut *last.lock().unwrap(), fence) < fence);
                }
                held.release.await;
            }
        };
        join_all((0..6).map(work)).await;
        assert_eq!(count.get(), 90, "{topology:?}");
        for (holder, rival) in [(0, 1), (1, 0)] {
            take(&sides[holder], Kind::MinHold).await.release.await;
            assert!(sides[rival](Kind::Write, Duration::ZERO).await.is_none());
        }
        leaves_nothing(&deployment).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn there_is_one_queue_whoever_leaves_it() {
    for (release, topology) in QUEUES {
        let (deployment, sides) = deploy(release, topology).await;
        let (client, order) = (deployment.client(""), Arc::new(Mutex::new(Vec::new())));
        let (first, mut tasks) = (take(&sides[0], Kind::Write).await, Vec::new());
        for number in 0..40 {
            let (taking, order) =
                (sides[number / 2 % 2](Kind::Write, Duration::MAX), order.clone());
            tasks.push(tokio::spawn(async move {
                let held = taking.await.unwrap();
                order.lock().unwrap().push(number);
                held.release.await;
            }));
            has_waiters(&client, "k:0", number + 1).await;
        }
        tasks.iter().step_by(5).for_each(|task| task.abort());
        has_waiters(&client, "k:0", 32).await;
        first.release.await;
        soon(join_all(tasks)).await;
        assert_eq!(*order.lock().unwrap(), Vec::from_iter((0..40).filter(|number| number % 5 > 0)));
        leaves_nothing(&deployment).await;
    }
}

/// With enough of them for today's script to spread the holders out, and the released one to gather them.
#[tokio::test(flavor = "multi_thread")]
async fn readers_and_permits_are_counted_together() {
    for (release, topology) in QUEUES {
        let (deployment, sides) = deploy(release, topology).await;
        for (kind, next) in [(Kind::Read, Kind::Write), (Kind::Permits(100), Kind::Permits(100))] {
            let mut holders = Vec::new();
            for number in 0..100 {
                holders.push(take(&sides[usize::from(number % 7 > 0)], kind).await);
            }
            for side in &sides {
                assert!(side(next, Duration::ZERO).await.is_none());
            }
            let (client, left) = (deployment.client(""), AtomicU32::new(100));
            let waiter = async |side| {
                let held = take(side, next).await;
                assert!(left.load(SeqCst) < if let Kind::Read = kind { 1 } else { 100 });
                held.release.await;
            };
            let releasing = async {
                has_waiters(&client, "k:0", 2).await;
                for held in holders {
                    left.fetch_sub(1, SeqCst);
                    held.release.await;
                }
            };
            tokio::join!(waiter(&sides[0]), waiter(&sides[1]), releasing);
            leaves_nothing(&deployment).await;
        }
    }
}

/// The first release knows neither labels nor remarks.
#[tokio::test(flavor = "multi_thread")]
async fn the_first_release_respects_a_holder_with_a_remark() {
    let (deployment, sides) = deploy(Release::First, Topology::Single).await;
    let (client, old) = (deployment.client(""), take(&sides[0], Kind::Write).await);
    let held_for = async || client.inspect("k:0").await.unwrap().unwrap().holders()[0].held_for();
    assert_eq!(held_for().await, None);
    let waiter =
        tokio::spawn(client.lock("k:0").label("a: |b").ttl(ms(1500)).wait_forever().acquire());
    has_waiters(&client, "k:0", 1).await;
    old.release.await;
    let guard = waiter.await.unwrap().unwrap();
    for _ in 0..2 {
        eventually!("it has a remark", deployment.servers()[0].get("k:0").unwrap().contains(" 1+"));
        assert!(sides[0](Kind::Write, ms(50)).await.is_none());
    }
    let seen =
        first::Client::open(&deployment.urls()[0]).unwrap().inspect("k:0").await.unwrap().unwrap();
    assert_eq!(
        (seen.holders()[0].token(), seen.holders()[0].process()),
        (Some(guard.token()), Some(std::process::id()))
    );
    guard.release().await.unwrap();
    leaves_nothing(&deployment).await;
}

/// On PostgreSQL, the first handle is older than the upgrade.
#[tokio::test(flavor = "multi_thread")]
async fn a_handle_passes_both_ways_and_is_spent_once() {
    for topology in [Topology::Single, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let (old, span) = (second::Client::open(&deployment.urls()[0]).unwrap(), ms(600_000));
        let guard = soon(old.lock_all(["j", "k:0"]).wait_forever().acquire()).await.unwrap();
        let mut fences = vec![guard.fence().await.unwrap()];
        let handle = guard.detach(span).await.unwrap();

        let new = deployment.client("");
        assert!(!is_free(&new, "j").await && !is_free(&new, "k:0").await);
        is_upgraded(&deployment).await;
        let guard = new.resume(&handle).await.unwrap();
        assert_eq!(old.resume(&handle).await.unwrap_err().kind(), second::ErrorKind::Lost);
        fences.push(guard.fence().await.unwrap());
        let handle = guard.detach(span).await.unwrap();

        let guard = old.resume(&handle).await.unwrap();
        assert_eq!(kind(new.resume(&handle).await), lockattr::ErrorKind::Lost);
        fences.push(guard.fence().await.unwrap());
        assert!(fences.is_sorted_by(|earlier, later| earlier < later), "{topology:?}: {fences:?}");
        guard.release().await.unwrap();
        leaves_nothing(&deployment).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn holders_waiters_and_checked_fences_outlast_the_upgrade() {
    let deployment = Deployment::start(Topology::Postgres);
    let (server, old) = (deployment.postgres().unwrap(), side!(second, deployment));
    let check =
        |fence: i64| server.try_query(&format!("SELECT lockattr.check_fence('k:0', {fence})"));
    let reader = take(&old, Kind::Read).await;
    let stale = (reader.fence)().await;
    check(stale).unwrap();
    let old_writer = tokio::spawn(old(Kind::Write, Duration::MAX));
    eventually!("it waits", server.query("SELECT count(*) FROM lockattr.waiters") == "1");
    assert_eq!(schema(&deployment), Some(1));

    let new = side!(lockattr, deployment);
    let new_reader = tokio::spawn(new(Kind::Read, Duration::MAX));
    has_waiters(&deployment.client(""), "k:0", 2).await;
    is_upgraded(&deployment).await;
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
