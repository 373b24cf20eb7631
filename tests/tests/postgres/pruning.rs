//! Old rows of `lockattr.fences` go, and no stale proof passes for it.

use std::time::{Duration, SystemTime};

use lockattr::Client;
use lockattr::postgres::SCHEMA;
use lockattr_tests::Postgres;

const DAY: Duration = Duration::from_secs(86_400);

fn fence_of(days_ago: u32) -> u128 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap() - DAY * days_ago).as_micros()
}

fn verify(server: &Postgres, proof: &str) -> Result<String, String> {
    server.try_query(&format!("SELECT lockattr.verify('{proof}')"))
}

/// Adds a row that was last used `days_ago`.
fn add(server: &Postgres, key: &str, fence: u128, days_ago: u32) {
    server.query(&format!(
        "INSERT INTO lockattr.fences SELECT sha256(key::bytea), key, {fence}, now() - interval '{days_ago} days' FROM {key} AS keys (key)"
    ));
}

fn verify_new_keys(server: &Postgres) {
    server.query(&format!(
        "SELECT lockattr.verify('v1:1[new' || n || '={}]') FROM generate_series(1, 20000) AS n",
        fence_of(0)
    ));
}

#[test]
fn old_rows_go_by_themselves_and_a_proof_from_before_then_is_refused() {
    let server = Postgres::start();
    server.query(SCHEMA);
    let (stale, leader) = (fence_of(31), fence_of(30));
    add(&server, "(SELECT 'invoice' || generate_series(1, 200))", fence_of(30), 30);
    add(&server, "(VALUES ('leader'))", leader, 30);
    add(&server, "(VALUES ('recent'))", fence_of(30), 13);
    add(&server, "(VALUES ('counted'))", 7, 30);
    add(&server, "(VALUES ('ahead'))", 1 << 60, 30);
    verify(&server, &format!("v1:1[leader={leader}]")).unwrap();
    verify_new_keys(&server);

    let kept = "SELECT string_agg(key, ' ' ORDER BY key) FROM lockattr.fences WHERE key !~ '^(new|invoice)'";
    assert_eq!(server.query(kept), "ahead counted leader recent");
    let gone = "SELECT 'invoice' || generate_series(1, 200) EXCEPT SELECT key FROM lockattr.fences";
    let gone = server.query(gone);
    assert!(gone.lines().count() > 150, "{gone}");
    let key = gone.lines().next().unwrap();
    assert!(verify(&server, &format!("v1:1[{key}={stale}]")).unwrap_err().contains("stale"));
    assert_eq!(
        server.query(&format!("SELECT count(*) FROM lockattr.fences WHERE key = '{key}'")),
        "0"
    );
    verify(&server, &format!("v1:1[leader={leader}]")).unwrap();
}

#[test]
fn a_role_that_may_not_delete_still_verifies() {
    let server = Postgres::start();
    server.query(SCHEMA);
    server.query(
        "CREATE ROLE app; GRANT USAGE ON SCHEMA lockattr TO app; GRANT SELECT, INSERT, UPDATE ON lockattr.fences TO app",
    );
    let verified =
        "SELECT count(lockattr.verify('v1:1[k' || n || '=1]')) FROM generate_series(1, 500) AS n";
    assert_eq!(server.query(&format!("SET ROLE app; {verified}")), "500");
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_lasts_for_weeks_still_passes() {
    let guard = Client::in_memory().lock("k").acquire().await.unwrap();
    let (first, fence) = (guard.proof().await.unwrap(), guard.fence().await.unwrap());
    tokio::time::sleep(DAY / 2).await;
    assert_eq!(guard.proof().await.unwrap(), first);
    tokio::time::sleep(DAY * 30).await;
    let later = guard.proof().await.unwrap();
    assert_eq!(
        (guard.proof().await.unwrap(), guard.fence().await.unwrap()),
        (later.clone(), fence)
    );

    // Only this runtime's clock has moved, so the fence is made as old as it would be.
    let aged = |proof: &str| {
        proof.replace(&format!("k={fence}"), &format!("k={}", fence - 30 * DAY.as_micros() as i64))
    };
    let server = Postgres::start();
    server.query(SCHEMA);
    assert!(verify(&server, &aged(&first)).unwrap_err().contains("a week old"));
    verify(&server, &aged(&later)).unwrap();
    verify(&server, &aged(&first)).unwrap();
    verify(&server, &format!("v1:1[k={}]", fence_of(0))).unwrap();
    assert!(verify(&server, &aged(&later)).unwrap_err().contains("stale"));

    server.query("DROP SCHEMA lockattr CASCADE");
    server.query(&crate::upgrades::RELEASED.concat());
    verify(&server, &later).unwrap();
}
