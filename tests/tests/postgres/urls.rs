//! The application's URL reaches the same server, database and role as it does in psql and sqlx.

use lockattr::{Client, ErrorKind};
use lockattr_tests::{PgBouncer, Postgres, give_away, in_full, soon};
use sqlx::{Connection, PgConnection};

const WHERE_AM_I: &str =
    "SELECT concat_ws(' ', current_setting('cluster_name'), current_database(), session_user)";

/// A URL, where it leads, and which other clients understand it. Servers `a` and `b` listen on the ports
/// `$A` and `$B`. `$DIR` has a socket of `a` under each of those ports' names.
#[rustfmt::skip]
const TABLE: &[(&str, &str, &str)] = &[
    ("postgres://app:pw@127.0.0.1:$A/shop", "a shop app", "psql sqlx"),
    ("postgresql://app:p%77@localhost:$B/sh%6Fp", "b shop app", "psql sqlx"),
    ("postgres://postgres@127.0.0.1:$A", "a postgres postgres", "psql sqlx"),
    // The query replaces what comes before it.
    ("postgres://app:pw@localhost:$B/shop?host=$DIR", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$B/shop?port=$A", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$B/shop?host=127.0.0.1&port=$A", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?port=$A&port=$B", "b shop app", "psql sqlx"),
    ("postgres://postgres:no@127.0.0.1:$A/postgres?user=app&password=pw&dbname=shop", "a shop app", "psql sqlx"),
    ("postgres://app:pw@$ENCODED:$B/shop?hostaddr=127.0.0.1", "b shop app", "psql"),
    ("postgres:///shop?host=$DIR&host=127.0.0.1&port=$B&user=app&password=pw", "b shop app", "psql"),
    // Sockets, and lists of hosts.
    ("postgres://app:pw@$ENCODED:$A/shop", "a shop app", "psql sqlx"),
    ("postgres:///shop?host=$DIR&port=$A&user=app&password=pw", "a shop app", "psql sqlx"),
    ("postgres://app:pw@/shop?host=$DIR&port=$A&sslmode=require", "a shop app", "psql"),
    ("postgres:///shop?hostaddr=127.0.0.1&port=$B&user=app&password=pw", "b shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$B,127.0.0.1:$A/shop", "b shop app", "psql"),
    ("postgres://app:pw@/shop?host=$DIR/none,127.0.0.1&port=$B", "b shop app", "psql"),
    ("postgres://app:pw@/shop?host=$DIR/none,127.0.0.1&port=$B,$A", "a shop app", "psql"),
    // Options of libpq.
    ("postgres://app:pw@127.0.0.1:$A/shop?gssencmode=disable&target_session_attrs=primary", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?target_session_attrs=prefer-standby&sslcompression=0", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?client_encoding=UTF8&keepalives_count=3&connect_timeout=10", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?sslmode=disable&sslrootcert=$DIR/none&sslcert=", "a shop app", "psql sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?options=-c%20search_path%3Dapp", "a shop app", "psql sqlx"),
    // Options of sqlx, Prisma and Supabase.
    ("postgres://app:pw@127.0.0.1:$A/shop?ssl-mode=DISABLE&statement-cache-capacity=0", "a shop app", "sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?options[search_path]=app&options=-c+geqo%3Doff", "a shop app", "sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?schema=public&pgbouncer=true&connection_limit=1", "a shop app", "sqlx"),
    ("postgres://app:pw@127.0.0.1:$A/shop?supa=base-pooler.x", "a shop app", "sqlx"),
];

async fn by_sqlx(url: &str) -> Result<String, String> {
    let ask = async {
        sqlx::query_scalar(WHERE_AM_I).fetch_one(&mut PgConnection::connect(url).await?).await
    };
    soon(ask).await.map_err(|error: sqlx::Error| error.to_string())
}

/// Takes a lock, and asks the servers whose sessions those are.
async fn by_lockattr(url: &str, name: &str, servers: &[Postgres]) -> Result<String, String> {
    let joint = if url.contains('?') { '&' } else { '?' };
    let client = Client::open(&format!("{url}{joint}application_name={name}"))
        .map_err(|error| in_full(&error))?;
    let guard = client.lock(name).wait(lockattr_tests::PATIENCE).acquire().await;
    let _guard = guard.map_err(|error| in_full(&error))?;
    let sessions = format!(
        "SELECT DISTINCT concat_ws(' ', current_setting('cluster_name'), datname, usename)
        FROM pg_stat_activity WHERE application_name = '{name}'"
    );
    Ok(servers.iter().map(|server| server.query(&sessions)).collect())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_url_leads_where_it_does_in_psql_and_sqlx() {
    let directory = tempfile::tempdir().unwrap();
    give_away(directory.path());
    let path = directory.path().to_str().unwrap();
    let rules =
        "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\nlocal all all md5\n";
    std::fs::write(format!("{path}/hba"), rules).unwrap();
    let servers = [("a", path), ("b", "")].map(|(name, sockets)| {
        let server = Postgres::with(&format!(
            "fsync = off\ncluster_name = {name}\nunix_socket_directories = '{sockets}'\nhba_file = '{path}/hba'"
        ));
        server.query("CREATE ROLE app LOGIN PASSWORD 'pw'");
        server.query("CREATE DATABASE shop OWNER app");
        server
    });
    let [a, b] = [0, 1].map(|at| servers[at].port.to_string());
    std::os::unix::fs::symlink(format!(".s.PGSQL.{a}"), format!("{path}/.s.PGSQL.{b}")).unwrap();

    let mut wrong = Vec::new();
    for (number, (row, place, others)) in TABLE.iter().enumerate() {
        let url = row.replace("$A", &a).replace("$B", &b).replace("$DIR", path);
        let url = url.replace("$ENCODED", &path.replace('/', "%2F"));
        let mut seen =
            vec![("lockattr", by_lockattr(&url, &format!("row{number}"), &servers).await)];
        if others.contains("psql") {
            seen.push(("psql", servers[0].psql(&url, WHERE_AM_I)));
        }
        if others.contains("sqlx") {
            seen.push(("sqlx", by_sqlx(&url).await));
        }
        seen.retain(|(_, seen)| seen.as_deref() != Ok(place));
        wrong.extend(seen.iter().map(|(client, seen)| format!("{row}: {client} gave {seen:?}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn a_start_up_parameter_that_is_refused_is_named_with_its_cure() {
    let server = Postgres::start();
    server.query("CREATE ROLE app LOGIN PASSWORD 'pw'");
    let pooler = PgBouncer::to(&server);
    for (url, cause) in [
        (pooler.url() + "?options=-c%20geqo%3Doff", "ignore_startup_parameters"),
        (pooler.url() + "?options[geqo]=off", "ignore_startup_parameters"),
        (server.url() + "?options=-c%20colour%3Dred", "colour"),
        (server.url() + "?options[geqo]=red", "geqo"),
        (server.url() + "?options=geqo", "geqo"),
        (server.url() + "?options[port]=1", "port"),
        (crate::url_of(&server, "app:pw") + "?options[log_statement]=all", "log_statement"),
    ] {
        let error = soon(Client::open(&url).unwrap().ping()).await.unwrap_err();
        let text = in_full(&error);
        assert_eq!(error.kind(), ErrorKind::Config, "{url}: {text}");
        assert!(text.contains(cause) && text.contains("`options`"), "{url}: {text}");
    }
}
