//! PostgreSQL over TLS, beside psql, and behind a name with several addresses.

use lockattr::{Client, ErrorKind};
use lockattr_tests::{PATIENCE, Postgres, in_full, soon};
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::elsewhere;
use crate::pki::{Authority, Pki};

/// The role `plain` may not use TLS, `secure` must, and `scram` has the password `pw`.
fn serve(pki: &Pki, config: &str) -> Postgres {
    let rules = "hostnossl all plain 127.0.0.1/32 trust\nhostssl all secure 127.0.0.1/32 trust\n\
        host all scram 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n";
    std::fs::write(pki.file("hba"), rules).unwrap();
    let [certificate, key, root, rules] =
        ["cert", "key", "ca-cert", "hba"].map(|name| pki.file(name));
    let server = Postgres::with(&format!(
        "fsync = off\nssl = on\nssl_cert_file = '{certificate}'\nssl_key_file = '{key}'\nssl_ca_file = '{root}'\n\
        hba_file = '{rules}'\npassword_encryption = 'scram-sha-256'\n{config}"
    ));
    for role in ["plain", "secure", "scram"] {
        server.query(&format!("CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'pw'"));
    }
    server
}

const SESSIONS: &str = "SELECT DISTINCT concat_ws(' ', coalesce(version, 'plain'), CASE WHEN client_dn <> '' THEN 'identified' END)
    FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = ";

#[derive(PartialEq)]
enum Psql {
    Agrees,
    /// It lacks an option, or lockattr is the stricter.
    Differs,
}
use Psql::{Agrees, Differs};

/// A log-in and host, the options, and how the session is encrypted or some words of the refusal.
type Row = (&'static str, &'static str, Result<&'static str, &'static str>, Psql);

async fn check(server: &Postgres, pki: &Pki, rows: &[Row]) {
    let (stranger, mut wrong) = (Pki::new(), Vec::new());
    for (number, (host, options, expected, psql)) in rows.iter().enumerate() {
        let files = options
            .replace("$ROOT", &pki.file("ca-cert"))
            .replace("$CERT", &pki.file("cert"))
            .replace("$KEY", &pki.file("key"))
            .replace("$OTHER", &stranger.file("ca-cert"));
        let url = format!("postgres://{host}:{}/postgres?{files}&application_name=", server.port);
        let by_lockattr = async {
            let builder = Client::builder(format!("{url}row{number}")).connect_timeout(PATIENCE);
            let _guard =
                builder.build()?.lock(format!("{number}")).wait(PATIENCE).acquire().await?;
            Ok::<_, lockattr::LockError>(server.query(&format!("{SESSIONS} 'row{number}'")))
        };
        match (by_lockattr.await, expected) {
            (Ok(seen), Ok(expected)) if seen == *expected => {}
            (Err(error), Err(words))
                if error.kind() == ErrorKind::Config && in_full(&error).contains(words) => {}
            (seen, _) => wrong.push(format!("{host} {options}: lockattr gave {seen:?}")),
        }
        if *psql == Agrees {
            let seen =
                server.psql(&format!("{url}psql{number}"), &format!("{SESSIONS} 'psql{number}'"));
            if seen.as_deref().ok() != expected.ok() {
                wrong.push(format!("{host} {options}: psql gave {seen:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

const IP: &str = "postgres@127.0.0.1";
const NAME: &str = "postgres@localhost";
const TLS: Result<&str, &str> = Ok("TLSv1.3");

#[tokio::test(flavor = "multi_thread")]
async fn sslmode_means_what_it_does_to_psql() {
    let pki = Authority::new().issue("test", &["127.0.0.1"]);
    #[rustfmt::skip]
    let rows = [
        (IP, "sslmode=disable", Ok("plain"), Agrees),
        (IP, "sslmode=prefer", TLS, Agrees),
        (IP, "sslmode=allow", TLS, Differs),
        (IP, "sslmode=require", TLS, Agrees),
        ("postgres@", "hostaddr=127.0.0.1&sslmode=require", TLS, Agrees),
        (IP, "sslmode=verify-full&sslrootcert=$ROOT&sslcert=$CERT&sslkey=$KEY", Ok("TLSv1.3 identified"), Agrees),
        (IP, "ssl-mode=verify-full&ssl-ca=$ROOT&ssl-cert=$CERT&ssl-key=$KEY", Ok("TLSv1.3 identified"), Differs),
        (NAME, "sslmode=verify-ca&sslrootcert=$ROOT", TLS, Agrees),
        (NAME, "sslmode=verify-full&sslrootcert=$ROOT", Err("not valid for name"), Agrees),
        (IP, "sslmode=require&sslrootcert=$OTHER", Err("UnknownIssuer"), Agrees),
        (IP, "sslmode=prefer&sslrootcert=$OTHER", Err("UnknownIssuer"), Differs),
        (IP, "sslmode=verify-full", Err("certificate"), Agrees),
        (IP, "sslaccept=strict&sslcert=$ROOT", TLS, Differs),
        (IP, "sslaccept=strict&sslcert=$OTHER", Err("UnknownIssuer"), Differs),
        (IP, "ssl_max_protocol_version=TLSv1.2", Ok("TLSv1.2"), Agrees),
        ("plain@127.0.0.1", "sslmode=prefer", Ok("plain"), Agrees),
        ("plain@127.0.0.1", "sslmode=allow", Ok("plain"), Agrees),
        ("plain@127.0.0.1", "sslmode=require", Err("pg_hba.conf"), Agrees),
        ("plain@127.0.0.1", "sslrootcert=$ROOT", Err("pg_hba.conf"), Differs),
        ("plain@127.0.0.1", "ssl=true", Err("pg_hba.conf"), Agrees),
        ("secure@127.0.0.1", "sslmode=allow", TLS, Agrees),
        ("secure@127.0.0.1", "sslmode=disable", Err("pg_hba.conf"), Agrees),
        ("scram:pw@127.0.0.1", "sslmode=require&channel_binding=require", TLS, Agrees),
        ("scram:pw@127.0.0.1", "sslmode=disable&channel_binding=require", Err("channel binding"), Agrees),
        (IP, "channel_binding=require", Err("channel binding"), Agrees),
    ];
    check(&serve(&pki, ""), &pki, &rows).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_version_1_certificate_is_named_with_its_cure() {
    let pki = Authority::new().issue_version_1("localhost");
    #[rustfmt::skip]
    let rows = [
        (NAME, "sslmode=prefer", Err("version 1"), Differs),
        (NAME, "sslmode=require&ssl_max_protocol_version=TLSv1.2", Err("version 1"), Differs),
        (NAME, "sslmode=require&sslcert=$CERT&sslkey=$KEY", Err("version 1"), Differs),
        (NAME, "sslmode=verify-full&sslrootcert=$ROOT", Err("version 1"), Differs),
        (NAME, "sslmode=verify-ca&sslrootcert=$OTHER", Err("subjectAltName"), Agrees),
    ];
    check(&serve(&pki, ""), &pki, &rows).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_with_only_a_common_name_is_named_with_its_cure() {
    let pki = Authority::new().issue("localhost", &[]);
    let rows = [
        (NAME, "sslmode=verify-ca&sslrootcert=$ROOT", TLS, Agrees),
        (NAME, "sslmode=verify-full&sslrootcert=$ROOT", Err("add the host there"), Differs),
    ];
    check(&serve(&pki, ""), &pki, &rows).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_prefer_falls_back_when_the_handshake_fails() {
    let pki = Pki::new();
    let server = serve(&pki, "ssl_max_protocol_version = 'TLSv1.2'");
    #[rustfmt::skip]
    let rows = [
        (IP, "sslmode=require", Ok("TLSv1.2"), Agrees),
        (IP, "sslmode=require&ssl_min_protocol_version=TLSv1.3", Err("handshake"), Agrees),
        (IP, "sslmode=prefer&ssl_min_protocol_version=TLSv1.3", Ok("plain"), Agrees),
    ];
    check(&server, &pki, &rows).await;
    let seen = elsewhere::ping(&(server.url() + "?ssl_min_protocol_version=TLSv1.3"), "", &[]);
    assert!(seen.contains("not encrypted") && seen.ends_with("connected"), "{seen}");
}

#[test]
fn the_system_s_roots_vouch_only_for_a_name() {
    let pki = Pki::new();
    let (server, plain) = (serve(&pki, ""), Postgres::start());
    let ping = |url: String| elsewhere::ping(&url, "", &[("SSL_CERT_FILE", &pki.file("ca-cert"))]);
    let mut wrong = Vec::new();
    for options in [
        "?sslmode=verify-ca",
        "?sslmode=verify-ca&sslrootcert=system",
        "?sslmode=prefer&sslrootcert=system",
        "?sslrootcert=system",
    ] {
        for (url, words) in [
            (server.url(), "connected"),
            (server.url().replace("127.0.0.1", "localhost"), "not valid for name"),
            (plain.url(), "does not support TLS"),
        ] {
            let seen = ping(url + options);
            wrong
                .extend((!seen.contains(words)).then(|| format!("{options}: {seen}, not {words}")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_that_is_its_own_root_is_checked_as_psql_checks_it() {
    const FULL: &str = "sslmode=verify-full&sslrootcert=$ROOT";
    const CHAIN: &str = "sslmode=verify-ca&sslrootcert=$ROOT";
    let named = |parameters: &mut rcgen::CertificateParams| {
        parameters.distinguished_name.push(rcgen::DnType::CommonName, "localhost");
    };
    let pki = Pki::self_signed_with(named);
    let rows = [
        (NAME, FULL, TLS, Agrees),
        (IP, FULL, Err("not valid for name"), Agrees),
        (IP, CHAIN, TLS, Agrees),
    ];
    check(&serve(&pki, ""), &pki, &rows).await;

    let pki = Pki::self_signed_with(|parameters| {
        named(parameters);
        parameters.subject_alt_names = vec![rcgen::SanType::DnsName("other".try_into().unwrap())];
    });
    check(&serve(&pki, ""), &pki, &[(NAME, FULL, Err("not valid for name"), Agrees)]).await;

    for (from, to, words) in [(2001, 2002, "expired"), (2901, 2902, "not valid yet")] {
        let pki = Pki::self_signed_with(|parameters| {
            named(parameters);
            parameters.not_before = rcgen::date_time_ymd(from, 1, 1);
            parameters.not_after = rcgen::date_time_ymd(to, 1, 1);
        });
        let rows = [(NAME, FULL, Err(words), Agrees), (NAME, CHAIN, Err(words), Agrees)];
        check(&serve(&pki, ""), &pki, &rows).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_only_psql_can_use_is_named() {
    const SCRAM: &str = "scram:pw@127.0.0.1";
    const BOUND: &str = "sslmode=require&channel_binding=require";
    #[rustfmt::skip]
    let kinds = [
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-521", (IP, "sslmode=require", Err("P-521"), Differs)),
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-521", (IP, "sslcert=$CERT&sslkey=$KEY", Err("P-521"), Differs)),
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-256 -sha512", (SCRAM, BOUND, Err("SHA-512"), Differs)),
        ("-newkey rsa:2048 -sigopt rsa_padding_mode:pss", (SCRAM, BOUND, Err("RSA-PSS"), Differs)),
        ("-newkey rsa:2048 -sigopt rsa_padding_mode:pss", (SCRAM, "sslmode=require", TLS, Differs)),
        ("-newkey rsa:2048 -sha512", (SCRAM, BOUND, TLS, Agrees)),
    ];
    for (options, row) in kinds {
        let pki = Pki::from_openssl(options);
        check(&serve(&pki, ""), &pki, &[row]).await;
    }
    let pki = Pki::new();
    let encrypted = pki.key.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
    let builder = Client::builder("postgres://h").tls_identity(pki.certificate.as_str(), encrypted);
    assert!(builder.build().unwrap_err().to_string().contains("encrypted"));
}

#[test]
fn the_variables_of_libpq_apply_where_the_url_is_silent() {
    let pki = Pki::new();
    let (server, plain) = (serve(&pki, ""), Postgres::start());
    let (port, root) = (server.port.to_string(), pki.file("ca-cert"));
    let all = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &*port),
        ("PGUSER", "scram"),
        ("PGPASSWORD", "pw"),
        ("PGDATABASE", "postgres"),
    ];
    let full = ("PGSSLMODE", "verify-full");
    for (url, variables, words) in [
        (plain.url(), &[full][..], "does not support TLS"),
        (plain.url(), &[("PGREQUIRESSL", "1")], "does not support TLS"),
        (plain.url() + "?sslmode=disable", &[full], "connected"),
        (server.url(), &[full, ("PGSSLROOTCERT", &root)], "connected"),
        (server.url(), &[full, ("PGSSLROOTCERT", &pki.root)], "connected"),
        (server.url(), &[full, ("PGSSLROOTCERT", &Pki::new().root)], "UnknownIssuer"),
        (server.url(), &[("PGSSLMODE", "on")], "PGSSLMODE"),
        (server.url(), &[("PGSSLCRL", "list")], "PGSSLCRL"),
        (server.url(), &[("PGOPTIONS", "-c colour=red")], "colour"),
        ("postgres://".into(), &all, "connected"),
        ("postgres:///other".into(), &all, "\"other\" does not exist"),
    ] {
        let seen = elsewhere::ping(&url, "", variables);
        assert!(seen.contains(words), "{url} {variables:?}: {seen}");
    }
}

#[test]
fn a_setting_that_has_no_effect_is_warned_of() {
    let pki = Pki::new();
    let server = serve(&pki, "");
    let ping = |tail: &str, variables| elsewhere::ping(&(server.url() + tail), "", variables);
    std::fs::create_dir(pki.file(".postgresql")).unwrap();
    std::fs::write(pki.file(".postgresql/root.crt"), &pki.root).unwrap();
    for (seen, words) in [
        (ping(&format!("?sslcert={}", pki.file("cert")), &[]), "`sslkey`"),
        (ping(&format!("?sslkey={}", pki.file("cert")), &[]), "`sslcert`"),
        (ping("?sslmode=disable&sslrootcert=system", &[]), "not encrypted"),
        (ping("", &[("HOME", &pki.file(""))]), "root.crt"),
    ] {
        assert!(seen.contains("WARN") && seen.contains(words), "{words}: {seen}");
        assert!(seen.ends_with("connected"), "{seen}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn direct_tls_names_its_protocol() {
    const DIRECT: &str = "?sslmode=require&sslnegotiation=direct";
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = Postgres::url_at(listener.local_addr().unwrap().port()) + DIRECT;
    let _pinging = tokio::spawn(async move { Client::open(&url)?.ping().await });
    let (mut stream, _) = soon(listener.accept()).await.unwrap();
    let mut acceptor = rustls::server::Acceptor::default();
    let hello = loop {
        acceptor.read_tls(&mut &[soon(stream.read_u8()).await.unwrap()][..]).unwrap();
        if let Some(hello) = acceptor.accept().map_err(|(error, _)| error).unwrap() {
            break hello;
        }
    };
    let protocols: Vec<_> = hello.client_hello().alpn().into_iter().flatten().collect();
    assert_eq!(protocols, [b"postgresql"]);

    let pki = Pki::new();
    let server = serve(&pki, "");
    let client = Client::builder(server.url() + DIRECT).connect_timeout(PATIENCE);
    let outcome = client.io_timeout(PATIENCE).build().unwrap().ping().await;
    if server.query("SELECT current_setting('server_version_num')::int >= 170000") == "t" {
        outcome.unwrap();
    } else {
        let error = in_full(&outcome.unwrap_err());
        assert!(error.contains("PostgreSQL 17"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_address_of_a_name_is_tried() {
    let (first, second) = (Postgres::start(), Postgres::start());
    second.query("CREATE DATABASE shop");
    first.set("default_transaction_read_only", "on");
    let (listener, port) =
        (TcpListener::bind(("127.0.0.2", first.port)).await.unwrap(), second.port);
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut near, &mut far).await });
        }
    });
    for tail in ["postgres?target_session_attrs=read-write", "shop"] {
        let url = format!("postgres://postgres@db.test:{}/{tail}", first.port);
        let hosts = "127.0.0.1 db.test\n127.0.0.2 db.test";
        let seen = elsewhere::ping(&url, hosts, &[("RESOLV_MULTI", "on")]);
        assert_eq!(seen, "connected", "{tail}");
    }
}
