//! Loads that keep the background thread busy. All clients of a process share that thread, so these
//! have a process to themselves, and run one at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::try_join_all;
use lockattr_tests::{
    Deployment, Postgres, Topology, eventually, has_waiters, ms, soon, unprefixed,
};

static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_renewed_is_lost_and_the_rest_go_on() {
    let _alone = ALONE.lock().await;
    let server = Postgres::start();
    let client = unprefixed(server.url()).io_timeout(ms(10_000)).build().unwrap();
    let lease = |key: usize| client.lock(key.to_string()).ttl(ms(6000)).wait_forever().acquire();
    let guards = try_join_all((0..12_000).map(lease)).await.unwrap();
    // At most 2,000 renewals a second, where the leases need 4,000 at the very least.
    server.query(
        "CREATE SEQUENCE renewals;
         CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN IF nextval('renewals') % 100 = 0 THEN PERFORM pg_sleep(0.05); END IF; RETURN NULL; END $$;
         CREATE TRIGGER slowly AFTER UPDATE ON lockattr.locks FOR EACH ROW WHEN (new.sole IS NOT NULL) EXECUTE FUNCTION slowly()",
    );
    let held = || guards.iter().filter(|guard| guard.is_held()).count();
    eventually!("some are lost", held() < 9000);
    // A lease that outlasts this has been renewed under the overload.
    let mark = client.lock("mark").ttl(ms(7000)).renew(false).wait_forever().acquire();
    soon(soon(mark).await.unwrap().lost()).await;
    assert!(held() >= 500, "{} are left", held());

    drop(guards);
    eventually!("their rows are gone", server.query("SELECT count(*) FROM lockattr.locks") == "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_thousand_callers_in_one_client_are_all_served() {
    const CALLERS: usize = 100_000;
    let _alone = ALONE.lock().await;
    for topology in [Topology::Memory, Topology::Single, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let (client, count) = (deployment.client(""), Arc::new(AtomicUsize::new(0)));
        let guard = deployment.client("").lock("k").wait_forever().acquire().await.unwrap();
        let call = |_| {
            let count = count.clone();
            tokio::spawn(client.lock("k").wait_forever().run(async move {
                let read = count.load(Relaxed);
                tokio::task::yield_now().await;
                count.store(read + 1, Relaxed);
            }))
        };
        let calls: Vec<_> = (0..CALLERS).map(call).collect();
        has_waiters(&client, "k", CALLERS).await;
        drop(guard);
        for call in calls {
            soon(call).await.unwrap().unwrap();
        }
        assert_eq!(count.load(Relaxed), CALLERS, "{topology:?}");
    }
}
