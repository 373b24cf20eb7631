//! Requests of `lockattr.run_batch` in orders that a client cannot be made to choose.

use lockattr_tests::{Postgres, soon, until};

use crate::session;

fn run(client: &str, requests: &[(&str, &str)]) -> String {
    let (keys, requests): (Vec<_>, Vec<_>) = requests.iter().copied().unzip();
    let list = |texts: Vec<&str>| format!("ARRAY['{}']", texts.join("', '"));
    format!(
        "SELECT (lockattr.run_batch('{client}', false, {}::bytea[], {}, 1))[1]",
        list(keys),
        list(requests)
    )
}

fn holder(server: &Postgres, key: &str) -> String {
    let info = server.query(&run("x", &[(key, "inspect")]));
    info.lines().nth(1).and_then(|line| line.split(' ').nth(2)).unwrap_or_default().into()
}

#[test]
fn places_that_have_lapsed_stay_so_when_their_client_returns() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(&run("a", &[("k", "seize t:a:1 60000")]));
    server.query(&run("b", &[("k", "exchange\njoin t:b:1 60000 1\njoin t:b:2 60000 1")]));
    until("they have lapsed", || server.query(&run("x", &[("k", "inspect")])).starts_with("0\n"));
    // It wants only the second still.
    let report = server.query(&run("b", &[("k", "exchange\njoin t:b:2 60000 1")]));
    assert!(report.starts_with("q\n\n1\n"), "{report}");
    server.query(&run("b", &[("k", "exchange\nrelease t:a:1 0")]));
    assert_eq!(holder(&server, "k"), "t:b:2");
}

#[tokio::test]
async fn a_grant_counts_from_when_its_row_was_had() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(&run("a", &[("k", "seize t:a:1 60000")]));
    let (operator, client) = (session(&server.url()).await, session(&server.url()).await);
    operator.batch_execute("BEGIN; SELECT FROM lockattr.locks FOR UPDATE").await.unwrap();
    let request = run("b", &[("k", "exchange\nrelease t:a:1 0\njoin t:b:1 60000 1")]);
    let ending = async {
        // The request waits only 150 ms for the row, which is too short to start `psql` in.
        let waiting = "SELECT lockattr.now() FROM pg_locks WHERE NOT granted";
        let now: i64 = loop {
            if let Some(row) = operator.query_opt(waiting, &[]).await.unwrap() {
                break row.get(0);
            }
        };
        operator.batch_execute("COMMIT").await.unwrap();
        now
    };
    let (outcome, freed) = tokio::join!(client.batch_execute(&request), soon(ending));
    outcome.unwrap();
    assert_eq!(
        server.query(&format!("SELECT expiry >= {freed} + 60000 FROM lockattr.holders")),
        "t"
    );
}

#[tokio::test]
async fn a_client_without_wake_ups_is_told_how_many_are_ahead() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    let lines = |client: &str, listens| {
        let answer = server.query(&format!(
            "SELECT (lockattr.run_batch('{client}', {listens}, '{{k}}', ARRAY[E'exchange\\njoin l:{client}:1 600000 1'], 1))[1] || '.'"
        ));
        answer.lines().skip(5).collect::<String>()
    };
    lines("holder", false);
    assert_eq!(lines("first", false), "0.");
    // A client that listens does not get that line.
    assert_eq!(lines("direct", true), "");
    assert_eq!(lines("last", false), "2.");
}

#[tokio::test]
async fn a_client_whose_join_finds_the_row_locked_stays_alive() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    let join = |serial| {
        server.query(&format!(
            "SELECT lockattr.run_batch('c', true, '{{k}}', ARRAY[E'exchange\\njoin l:c:{serial} 600000 1'], 0)"
        ))
    };
    join(1);
    server.query("UPDATE lockattr.clients SET deadline = 0");
    let mut operator = server.session();
    operator.query("BEGIN; SELECT FROM lockattr.locks FOR UPDATE");
    assert_eq!(join(2), "{locked}");
    assert_ne!(server.query("SELECT deadline FROM lockattr.clients"), "0");
}
