//! The manual's move from `pg_advisory_lock`.

mod recipe;

use std::future::pending;

use lockattr_tests::{Postgres, Racy, eventually, soon};
use recipe::lead;

use crate::{patient, session};

#[test]
fn the_manual_has_this_recipe() {
    assert!(include_str!("../../../../docs/moving.md").contains(include_str!("recipe.rs")));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_middle_release_excludes_the_old_one_and_the_new_one() {
    let server = Postgres::start();
    let (url, locks, old) = (server.url(), patient(&server.url()), session(&server.url()).await);
    let middle = async |count: &Racy| {
        for _ in 0..30 {
            lead(&locks, &url, count.increment()).await.unwrap();
        }
    };
    let count = Racy::default();
    let olds = async {
        for _ in 0..300 {
            old.batch_execute("SELECT pg_advisory_lock(7)").await.unwrap();
            count.increment().await;
            old.batch_execute("SELECT pg_advisory_unlock(7)").await.unwrap();
        }
    };
    tokio::join!(olds, middle(&count));
    assert_eq!(count.get(), 330);

    let new = patient(&url);
    let news = async {
        for _ in 0..30 {
            new.lock("scheduler").wait_forever().run(count.increment()).await.unwrap();
        }
    };
    tokio::join!(news, middle(&count));
    assert_eq!(count.get(), 390);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_work_stops_when_the_advisory_lock_s_session_ends() {
    let server = Postgres::start();
    let (url, locks) = (server.url(), patient(&server.url()));
    let ending = async {
        let holder = "FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 AND granted";
        let end = format!("SELECT count(pg_terminate_backend(pid)) {holder}");
        eventually!("it has led", server.query(&end) == "1");
    };
    let (outcome, ()) =
        soon(async { tokio::join!(lead(&locks, &url, pending::<()>()), ending) }).await;
    assert!(outcome.is_err());
}
