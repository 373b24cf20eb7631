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

/// The steps that ask for the key with this token, and queue for it.
pub fn join(token: &str) -> String {
    format!("queue 1 1 0 none\nask {token} 600000 1 0")
}

fn holder(server: &Postgres, key: &str) -> String {
    let info = server.query(&run("x", &[(key, "inspect")]));
    info.lines().nth(1).and_then(|line| line.split(' ').nth(3)).unwrap_or_default().into()
}

#[test]
fn a_ticket_that_has_lapsed_stays_so_when_its_client_returns() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(&run("a", &[("k", "seize t:a:1 60000")]));
    server.query(&run("b", &[("k", &format!("exchange\n{}", join("t:b:1")))]));
    until("it has lapsed", || server.query(&run("x", &[("k", "inspect")])).starts_with("0\n"));
    server.query(&run("b", &[("other", &format!("exchange\n{}", join("t:b:2")))]));
    server.query(&run("c", &[("k", &format!("exchange\nrelease t:a:1 0\n{}", join("t:c:1")))]));
    assert_eq!(holder(&server, "k"), "t:c:1");
}

/// Its release was lost for good, and its client still waits for other keys.
#[test]
fn a_ticket_that_its_client_has_forgotten_ends() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(&run("a", &[("k", "seize t:a:1 60000")]));
    server.query(&run("b", &[("k", &format!("exchange\n{}", join("t:b:1")))]));
    server.query("UPDATE lockattr.clients SET deadline = deadline + 600000");
    let attempt =
        || server.query(&run("c", &[("k", "exchange\nrelease t:a:1 0\nask t:c:1 9000 1 0")]));
    server.query("UPDATE lockattr.waiters SET expiry = expiry + 600000");
    assert!(attempt().starts_with("1r"));
    server.query("UPDATE lockattr.waiters SET expiry = expiry - 620000");
    assert!(attempt().starts_with("0g"));
}

#[tokio::test]
async fn a_grant_counts_from_when_its_row_was_had() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    server.query(&run("a", &[("k", "seize t:a:1 60000")]));
    let (operator, client) = (session(&server.url()).await, session(&server.url()).await);
    operator.batch_execute("BEGIN; SELECT FROM lockattr.locks FOR UPDATE").await.unwrap();
    let request = run("b", &[("k", "exchange\nrelease t:a:1 0\nask t:b:1 60000 1 0")]);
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
async fn a_client_is_told_how_many_are_ahead_and_its_check_in_writes_nothing() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    let mut session = server.session();
    let mut ahead = |client: &str| {
        let answer = session.query(&run(client, &[("k", &format!("exchange\n{}", join(client)))]));
        session.query("UPDATE lockattr.clients SET deadline = deadline + 600000");
        answer.lines().nth(1).unwrap().split(' ').nth(1).unwrap().to_owned()
    };
    assert_eq!(["holder", "first", "second", "last"].map(&mut ahead), ["0", "0", "1", "2"]);
    let versions = || {
        server.query("SELECT xmin FROM lockattr.locks UNION ALL SELECT xmin FROM lockattr.waiters")
    };
    let before = versions();
    assert_eq!((ahead("second"), versions()), ("1".into(), before));
}

#[tokio::test]
async fn a_client_whose_join_finds_the_row_locked_stays_alive() {
    let server = Postgres::start();
    server.query(lockattr::postgres::SCHEMA);
    let join = |serial| {
        let steps = join(&format!("l:c:{serial}"));
        server.query(&format!(
            "SELECT lockattr.run_batch('c', true, '{{k}}', ARRAY['exchange\n{steps}'], 0)"
        ))
    };
    join(1);
    server.query("UPDATE lockattr.clients SET deadline = 0");
    let mut operator = server.session();
    operator.query("BEGIN; SELECT FROM lockattr.locks FOR UPDATE");
    assert_eq!(join(2), "{locked}");
    assert_ne!(server.query("SELECT deadline FROM lockattr.clients"), "0");
}
