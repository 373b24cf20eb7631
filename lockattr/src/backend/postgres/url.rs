//! Reads a URL as libpq does: what comes before the query only gives `host`, `port` and the like their
//! first values. No message quotes anything that may be part of a password.

use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;

use super::options::{self, Options};
use super::ssl;
use crate::backend::Settings;
use crate::backend::settings::Timeouts;
use crate::backend::tls::Tls;
use crate::env;
use crate::types::error::{LockError, Result};

pub(super) struct Url {
    /// Never empty.
    pub(super) hosts: Vec<Host>,
    /// The log-in, which is the same for each host.
    pub(super) config: Config,
    pub(super) tls: Tls,
    /// Whether to pass over those of a name's addresses that are read-only.
    pub(super) seeks_primary: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Host {
    /// What its certificate must name.
    pub(super) name: String,
    /// A host name, an IP address, or the directory of a socket.
    pub(super) address: String,
    pub(super) port: u16,
}

/// What the URL says about the client goes into `settings`.
pub(super) fn parse(settings: &mut Settings) -> Result<Url> {
    let mut options = read(settings.urls.concat().trim())?;
    options.read_variables()?;
    settings.prefix = settings.prefix.take().or(options.get("prefix"));
    settings.timeouts.fill(timeouts(&options).map_err(LockError::config)?);
    let hosts = hosts(&options)?;

    let mut config = Config::new();
    if let Some(user) = options.get("user") {
        config.user(user);
    }
    if let Some(password) = options.all("password").last() {
        config.password(percent_decode_str(password).collect::<Vec<u8>>());
    }
    if let Some(database) = options.get("dbname") {
        config.dbname(database);
    }
    // They add up, as in sqlx. The server lets a later setting replace an earlier one.
    let switches: Vec<_> = options.all("options").map(options::decode).collect();
    if switches.iter().any(|switch| !switch.is_empty()) {
        config.options(switches.join(" "));
    }
    let application = options.get("application_name").or(options.get("fallback_application_name"));
    config.application_name(application.as_deref().unwrap_or("lockattr"));
    let tls = ssl::configure(&mut config, &options, settings.tls.clone())?;

    let seeks_primary = options.get("target_session_attrs").is_some_and(|wanted| wanted != "any");
    Ok(Url { hosts, config, tls, seeks_primary })
}

fn read(url: &str) -> Result<Options> {
    let (_, rest) = url.split_once("://").unwrap_or_default();
    let (login, rest) = split_login(rest);
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (names, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split_port).unzip();

    let mut options = Options::default();
    options.set("user", login.split(':').next().unwrap_or_default());
    if let Some((_, password)) = login.split_once(':') {
        options.set("password", password);
    }
    options.set("host", &names.join(","));
    options.set("port", &ports.join(","));
    options.set("dbname", database);
    options.read(query)?;
    // The first is the one before the query.
    if options.all("host").count() > 2 {
        let advice = "only the URL's last `host` counts: write a list as `host=a,b`";
        env::report(move || tracing::warn!("{advice}"));
    }
    Ok(options)
}

/// The last `@` before the options ends the log-in, so a password may hold `@`, `/` and `?` as they are.
fn split_login(rest: &str) -> (&str, &str) {
    let starts_options = |at: &usize| {
        let name = rest[at + 1..].split_once('=').map_or("", |(name, _)| name);
        options::is_known(name)
            || name.len() > 3 && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    let options =
        rest.match_indices('?').map(|(at, _)| at).find(starts_options).unwrap_or(rest.len());
    rest[..options].rfind('@').map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]))
}

fn split_port(host: &str) -> (&str, &str) {
    match host.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, port)) => (address, port.strip_prefix(':').unwrap_or(port)),
        None => host.split_once(':').unwrap_or((host, "")),
    }
}

fn hosts(options: &Options) -> Result<Vec<Host>> {
    let list = |name| {
        let text = options.get(name);
        text.iter().flat_map(|text| text.split(',')).map(String::from).collect::<Vec<_>>()
    };
    let [names, addresses, ports] = ["host", "hostaddr", "port"].map(list);
    let count = names.len().max(addresses.len()).max(1);
    let fits = |list: &[String]| list.is_empty() || list.len() == count;
    if !(fits(&names) && fits(&addresses) && (fits(&ports) || ports.len() == 1)) {
        return Err(LockError::config(
            "the URL's lists of `host`, `hostaddr` and `port` differ in length",
        ));
    }
    let host = |at: usize| {
        let [name, address, port] =
            [names.get(at), addresses.get(at), ports.get(at).or(ports.first())]
                .map(|item| item.filter(|item| !item.is_empty()));
        let invalid = |name| {
            LockError::config(format!(
                "the URL has an invalid `{name}`, or a password whose special characters need percent-encoding"
            ))
        };
        let port = port.map_or(Ok(5432), |port| port.parse()).map_err(|_| invalid("port"))?;
        if address.is_some_and(|address| address.parse::<IpAddr>().is_err()) {
            return Err(invalid("hostaddr"));
        }
        let address = address.or(name).ok_or_else(|| {
            LockError::config(
                "the URL names no host; for a socket, write postgres:///DATABASE?host=/DIRECTORY",
            )
        })?;
        let name = name.filter(|name| !name.starts_with('/')).unwrap_or(address);
        Ok(Host { name: name.clone(), address: address.clone(), port })
    };
    (0..count).map(host).collect()
}

fn timeouts(options: &Options) -> Result<Timeouts, String> {
    let read =
        |name, text: Option<String>| text.map(|text| Timeouts::parse(name, &text)).transpose();
    // To libpq, a number of zero or less means that none is set.
    let connect =
        options.get("connect_timeout").filter(|text| !matches!(text.parse::<i64>(), Ok(..=0)));
    Ok(Timeouts {
        io: read("io_timeout", options.get("io_timeout"))?,
        connect: read("connect_timeout", connect)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::{SECRET, encoded, pasted_password, seeded};
    use proptest::prelude::*;

    fn parsed(url: &str) -> Result<(Vec<Host>, Config)> {
        parse(&mut Settings::new(vec![url.into()], false)).map(|url| (url.hosts, url.config))
    }

    /// In the forms that providers print.
    #[test]
    fn a_provider_s_url_names_its_server() {
        #[rustfmt::skip]
        let table = [
            ("postgresql://al:pw@ep-a-pooler.neon.test/db?sslmode=require&channel_binding=require", "al ep-a-pooler.neon.test:5432 Require"),
            ("postgres://al:pw@ep-a.neon.test/db?options=endpoint%3Dep-a&sslmode=require", "al ep-a.neon.test:5432 Require"),
            ("postgres://postgres.ref:pw@pooler.supabase.test:6543/db?sslmode=require&supa=base-pooler.x", "postgres.ref pooler.supabase.test:6543 Require"),
            ("postgres://postgres.ref:pw@pooler.supabase.test:6543/db?pgbouncer=true&connection_limit=1", "postgres.ref pooler.supabase.test:6543 Prefer"),
            ("postgresql://al:pw@localhost/db?host=/cloudsql/project:region:one&schema=public", "al /cloudsql/project:region:one:5432 Prefer"),
            ("postgres://al%40one:pw@one.azure.test:5432/db?ssl=true", "al@one one.azure.test:5432 Require"),
            ("postgresql://al.br:pw@a.psdb.test:6432/db?sslmode=verify-full&sslrootcert=system&sslnegotiation=direct", "al.br a.psdb.test:6432 Require"),
            ("postgres://al:pw@[::1]:6/db?ssl-mode=disable&application_name=a@b", "al ::1:6 Disable"),
        ];
        for (url, expected) in table {
            let (hosts, config) = parsed(url).unwrap();
            let [Host { address, port, .. }] = &hosts[..] else { panic!("{url}") };
            let (user, mode) = (config.get_user().unwrap(), config.get_ssl_mode());
            assert_eq!(format!("{user} {address}:{port} {mode:?}"), expected);
            assert_eq!(config.get_dbname(), Some("db"));
        }
    }

    #[test]
    fn passwords_work_as_people_paste_them() {
        for (url, user, password) in [
            ("postgres://al:p@ss/w?rd#@h:6/db?sslmode=require", "al", "p@ss/w?rd#"),
            ("postgresql://al%40azure:a%20b@h:6/db?application_name=a@b", "al@azure", "a b"),
            ("postgres:///db?host=h&port=6&user=al@azure&password=p", "al@azure", "p"),
        ] {
            let (hosts, config) = parsed(url).unwrap();
            assert_eq!(
                (config.get_user(), config.get_password()),
                (Some(user), Some(password.as_bytes()))
            );
            assert_eq!((config.get_dbname(), hosts[0].port), (Some("db"), 6));
        }
        assert_eq!(parsed("postgres://al@h1:1,[::1]:2/db").unwrap().0.len(), 2);
    }

    #[test]
    fn a_mistake_is_named_and_no_password() {
        for (url, cause) in [
            ("postgres://al:s3cret@h/db?colour=red", "unknown option `colour`"),
            ("postgres://al:s3cret@h:port/db", "`port`"),
            ("postgres://al:s3?secret=x@h/db", "percent-encode"),
            ("postgres://al@h/db?password=s3&secret", "percent-encode"),
            ("postgres://al:s3cret@/db", "no host"),
            ("postgres://al:s3cret@a:1,b:2/db?host=c", "differ in length"),
            ("postgres://al:s3cret@h/db?hostaddr=h", "`hostaddr`"),
            ("postgres://al:s3cret@h/db?sslmdoe=require", "unknown option `sslmdoe`"),
            ("postgres://al:s3cret@h/db?sslmode=", "verify-full"),
            ("postgres://al:s3cret@h/db?sslrootcert", "no value"),
            ("postgres://al:s3cret@h/db?gssencmode=require", "`gssencmode`"),
            ("postgres://al:s3cret@h/db?sslcertmode=require", "`sslcertmode`"),
            ("postgres://al:s3cret@h/db?sslcrl=/list", "revocation"),
            ("postgres://al:s3cret@h/db?require_auth=scram-sha-256", "channel_binding"),
            ("postgres://al:s3cret@h/db?target_session_attrs=standby", "primary"),
            ("postgres://al:s3cret@h/db?sslmode=on", "verify-full"),
            ("postgres://al:s3cret@h/db?sslrootcert=/no/such/file", "`sslrootcert` cannot be read"),
        ] {
            let message = parsed(url).unwrap_err().to_string();
            assert!(
                message.contains(cause) && !message.contains("s3") && !message.contains("secret"),
                "{message}"
            );
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_encoded_url_reads_back(
            (user, password, database) in ("\\PC{1,8}", "\\PC{1,12}", "\\PC{1,8}"),
            host in "[a-z][a-z0-9.-]{0,12}",
            port in 1..=u16::MAX,
        ) {
            let [u, p, d] = [&user, &password, &database].map(|text| encoded(text));
            for url in [
                format!("postgres://{u}:{p}@{host}:{port}/{d}"),
                format!("postgres://{host}:{port}/{d}?password={p}&user={u}"),
            ] {
                let (hosts, config) = parsed(&url).unwrap();
                prop_assert_eq!((config.get_user(), config.get_password()), (Some(&*user), Some(password.as_bytes())));
                prop_assert_eq!(config.get_dbname(), Some(&*database));
                prop_assert_eq!(hosts, [Host { name: host.clone(), address: host.clone(), port }]);
            }
        }

        #[test]
        fn a_pasted_password_shows_in_no_message(
            password in pasted_password(),
            host in "h|h:1|h:x|a,b|",
            option in "(sslmode=on|io_timeout=x|colour=red|port=x)?",
        ) {
            for url in [
                format!("postgres://user:{password}@{host}/db?{option}"),
                format!("postgres://user@{host}/db?password={password}&{option}"),
            ] {
                if let Err(error) = parsed(&url) {
                    prop_assert!(!format!("{error} {error:?}").contains(SECRET), "{}", error);
                }
            }
        }

        #[test]
        fn any_text_is_refused_or_names_a_server(
            rest in "([@:/?#&=%,\\[\\] é0-9a-c]|host=|port=|user=){0,16}|\\PC{0,24}",
        ) {
            match parsed(&format!("postgres://{rest}")) {
                Ok((hosts, _)) => prop_assert!(!hosts.is_empty()),
                Err(error) => prop_assert_eq!(error.kind(), crate::types::error::ErrorKind::Config),
            }
        }
    }
}
