//! Parses URLs. A standard parser cannot: these list several hosts, and people paste passwords
//! into them unescaped. No message quotes the URL, since any part of a bad one may be a password.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::backend::Credentials;
use crate::backend::settings::Timeouts;

/// A build without a feature has no use for some of it.
#[allow(dead_code)]
#[derive(Default)]
pub(super) struct Url {
    pub(super) shape: Shape,
    /// Never empty.
    pub(super) addresses: Vec<Address>,
    pub(super) credentials: Option<Credentials>,
    pub(super) sentinel_credentials: Option<Credentials>,
    pub(super) database: i64,
    pub(super) prefix: Option<String>,
    pub(super) replicas: Option<usize>,
    pub(super) allows_eviction: bool,
    pub(super) timeouts: Timeouts,
    pub(super) is_resp2: bool,
    pub(super) tls: bool,
    pub(super) tls_server_name: Option<String>,
    pub(super) is_insecure: bool,
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Shape {
    #[default]
    Single,
    #[cfg(feature = "cluster")]
    Cluster,
    /// With the primary's name.
    #[cfg(feature = "sentinel")]
    Sentinel(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Address {
    Tcp(String, u16),
    Unix(String),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => f.write_str(path),
        }
    }
}

/// The options whose value could hold an `@`.
const TEXT_OPTIONS: [&str; 7] =
    ["user", "username", "pass", "password", "sentinel_user", "sentinel_pass", "prefix"];

const SCHEMES: &str = "the URL must start with redis://, rediss://, valkey://, unix://, memory://, postgres://, redis+cluster:// or redis+sentinel://";

const AMBIGUOUS: &str =
    "the URL's `@` is ambiguous: percent-encode the special characters in the password";

pub(super) fn parse(text: &str) -> Result<Url, String> {
    let (scheme, rest) = text.trim().split_once(':').ok_or(SCHEMES)?;
    let (has_host, rest) = rest.strip_prefix("//").map_or((false, rest), |rest| (true, rest));
    let scheme = scheme.to_ascii_lowercase();
    let (transport, topology) = match scheme.split_once('+').unwrap_or((&scheme, "")) {
        ("memory" | "postgres" | "postgresql", "") => {
            return Err("each URL of a quorum must be one Redis server".into());
        }
        ("unix", "") | ("redis" | "valkey", "unix") => return unix(rest),
        parts @ ("redis" | "rediss" | "valkey" | "valkeys", "" | "cluster" | "sentinel")
            if has_host =>
        {
            parts
        }
        _ => return Err(SCHEMES.into()),
    };
    let tls = matches!(transport, "rediss" | "valkeys");
    let features = [
        ("tls", tls && !cfg!(feature = "__rustls")),
        ("cluster", topology == "cluster" && !cfg!(feature = "cluster")),
        ("sentinel", topology == "sentinel" && !cfg!(feature = "sentinel")),
    ];
    let missing: Vec<_> =
        features.iter().filter(|(_, is_missing)| *is_missing).map(|(name, _)| *name).collect();
    if !missing.is_empty() {
        return Err(format!(
            "{scheme}:// needs a cargo feature that is off: add `features = {missing:?}` to lockattr"
        ));
    }

    // The last `@` ends the log-in, so a password may hold `@`, `/`, `?` and `#` as they are.
    let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let is_option =
        |pair: &str| pair.split_once('=').is_some_and(|(name, _)| TEXT_OPTIONS.contains(&name));
    if login.split_once('?').is_some_and(|(_, query)| query.split('&').any(is_option)) {
        return Err(AMBIGUOUS.into());
    }
    let (rest, is_insecure) =
        rest.strip_suffix("#insecure").map_or((rest, false), |rest| (rest, true));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    if rest.contains(",password=") || rest.contains(",ssl=") {
        return Err(
            "this is a .NET connection string: write it as rediss://:password@host:port".into()
        );
    }
    let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
    let default_port = if topology == "sentinel" { 26379 } else { 6379 };
    let addresses = hosts
        .split(',')
        .map(|host| address(host.trim(), default_port))
        .collect::<Result<Vec<_>, _>>()?;
    let mut path = path.split('/').filter(|part| !part.is_empty());
    let shape = match topology {
        #[cfg(feature = "cluster")]
        "cluster" => Shape::Cluster,
        #[cfg(feature = "sentinel")]
        "sentinel" => Shape::Sentinel(decode(
            path.next().ok_or("name the primary, as in redis+sentinel://host:26379/mymaster")?,
        )?),
        _ if addresses.len() > 1 => {
            return Err(
                "several hosts need redis+cluster://, redis+sentinel:// or `Client::quorum`".into(),
            );
        }
        _ => Shape::Single,
    };
    let mut url = Url {
        shape,
        tls,
        addresses,
        credentials: credentials(login)?,
        database: path.next().map_or(Ok(0), database)?,
        is_insecure,
        ..Url::default()
    };
    if path.next().is_some() {
        return Err("the URL's path goes on after the database number".into());
    }
    apply_query(&mut url, query)?;
    if topology != "sentinel" && url.sentinel_credentials.is_some() {
        return Err("`sentinel_user` and `sentinel_pass` need a redis+sentinel:// URL".into());
    }
    if !tls && url.tls_server_name.is_some() {
        return Err("`tls_server_name` needs an encrypted URL: use rediss://".into());
    }
    Ok(url)
}

fn unix(rest: &str) -> Result<Url, String> {
    let (login, rest) = rest
        .split_once("@/")
        .filter(|_| !rest.starts_with('/'))
        .map_or(("", rest), |(login, _)| (login, &rest[login.len() + 1..]));
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    if !path.starts_with('/') {
        return Err("a socket's path must be absolute, as in unix:///run/redis.sock".into());
    }
    // Errors name the path, so it must not be the rest of a password.
    if !login.is_empty() && path.contains("@/") {
        return Err(AMBIGUOUS.into());
    }
    let addresses = vec![Address::Unix(decode(path)?)];
    let mut url = Url { addresses, credentials: credentials(login)?, ..Url::default() };
    apply_query(&mut url, query)?;
    Ok(url)
}

fn credentials(login: &str) -> Result<Option<Credentials>, String> {
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let credentials = Credentials { user: decode(user)?, password: decode(password)? };
    Ok(Some(credentials).filter(|credentials| *credentials != Credentials::default()))
}

/// An option that is ignored could put two services in different databases, so none is.
fn apply_query(url: &mut Url, query: &str) -> Result<(), String> {
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let (text, word) = (decode(value)?, value.to_ascii_lowercase());
        match (name, word.as_str()) {
            ("db", _) if url.database == 0 || database(value) == Ok(url.database) => url.database = database(value)?,
            ("db", _) => return Err("the URL names two different databases".into()),
            ("user" | "username", _) => url.credentials.get_or_insert_default().user = text,
            ("pass" | "password", _) => url.credentials.get_or_insert_default().password = text,
            ("sentinel_user", _) => url.sentinel_credentials.get_or_insert_default().user = text,
            ("sentinel_pass", _) => url.sentinel_credentials.get_or_insert_default().password = text,
            ("prefix", _) => url.prefix = Some(text),
            ("replicas", _) => url.replicas = Some(value.parse().map_err(|_| "the URL's `replicas` must be a number")?),
            ("eviction", "allow") => url.allows_eviction = true,
            ("eviction", _) => return Err("the URL's `eviction` can only be `allow`".into()),
            ("io_timeout", _) => url.timeouts.io = Some(Timeouts::parse(name, &text)?),
            ("connect_timeout", _) => url.timeouts.connect = Some(Timeouts::parse(name, &text)?),
            ("tls_server_name", _) => url.tls_server_name = Some(text),
            ("ssl_cert_reqs", "none" | "cert_none") => url.is_insecure = true,
            ("ssl_cert_reqs", "required" | "cert_required" | "optional" | "cert_optional") => {}
            ("ssl_cert_reqs", _) => return Err("the URL's `ssl_cert_reqs` must be `required` or `none`".into()),
            ("ssl" | "tls", "true") if url.tls => {}
            ("ssl" | "tls", _) => return Err("the scheme chooses encryption: write rediss:// for TLS, and redis:// for none".into()),
            ("protocol", "resp2" | "2") => url.is_resp2 = true,
            ("protocol", "resp3" | "3") => url.is_resp2 = false,
            ("protocol", _) => return Err("the URL's `protocol` must be `resp2` or `resp3`; for Redisson's format, call `protocol` on `Client::builder`".into()),
            // It picks IPv4 or IPv6 for other clients. Every address of a name is tried here.
            ("family", _) => {}
            _ => return Err("the URL's query may hold only db, user, pass, prefix, replicas, eviction, io_timeout, connect_timeout, protocol, family, sentinel_user, sentinel_pass, tls_server_name and ssl_cert_reqs: set the rest on `Client::builder`".into()),
        }
    }
    Ok(())
}

fn address(text: &str, default_port: u16) -> Result<Address, String> {
    let (host, port) = match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, rest)) if rest.is_empty() || rest.starts_with(':') => {
            (host, rest.strip_prefix(':'))
        }
        _ => text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port))),
    };
    if host.is_empty() || !host.chars().all(|c| c.is_alphanumeric() || ".-_:%".contains(c)) {
        return Err(
            "the URL has a missing or invalid host; an IPv6 address goes in brackets".into()
        );
    }
    match port.map_or(Ok(default_port), str::parse) {
        Ok(port @ 1..) => Ok(Address::Tcp(host.to_lowercase(), port)),
        _ => Err("the URL's port must be a number from 1 to 65535".into()),
    }
}

fn database(text: &str) -> Result<i64, String> {
    text.parse::<u32>().map(i64::from).map_err(|_| "the URL's database must be a number".into())
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded
        .map(String::from)
        .map_err(|_| "a `%` escape in the URL is not UTF-8: write a literal `%` as `%25`".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::properties_test::{SECRET, encoded, pasted_password, seeded};
    use proptest::prelude::*;

    fn read(text: &str) -> (String, Option<(String, String)>, i64) {
        let url = parse(text).unwrap();
        let hosts: Vec<_> = url.addresses.iter().map(Address::to_string).collect();
        (hosts.join(","), url.credentials.map(|login| (login.user, login.password)), url.database)
    }

    #[test]
    fn reads_what_people_type() {
        for (text, hosts, login, database) in [
            (" REDIS://Cache/ \n", "cache:6379", None, 0),
            ("valkey://[::1]:7/2", "[::1]:7", None, 2),
            ("redis://:p@s/s#w?d@h:1/3", "h:1", Some(("", "p@s/s#w?d")), 3),
            ("redis://u:a%40b:c@h?db=4&protocol=resp3", "h:6379", Some(("u", "a@b:c")), 4),
            ("unix:///run/r.sock?db=1&pass=a@/b", "/run/r.sock", Some(("", "a@/b")), 1),
            ("redis://u@h?family=0", "h:6379", Some(("u", "")), 0),
            ("redis://:a?bypass@h/1#insecure", "h:6379", Some(("", "a?bypass")), 1),
            ("unix:/run/r.sock", "/run/r.sock", None, 0),
            ("unix://u:p@/run/r.sock", "/run/r.sock", Some(("u", "p")), 0),
        ] {
            let login = login.map(|(user, password)| (user.to_owned(), password.to_owned()));
            assert_eq!(read(text), (hosts.to_owned(), login, database), "{text}");
        }
    }

    #[test]
    fn names_the_fault_and_never_the_password() {
        for (text, cause) in [
            ("localhost:6379", "must start with"),
            ("hunter2://h", "must start with"),
            ("redis://", "host"),
            ("redis://h?ssl=true", "rediss://"),
            ("redis://h?protocol=redisson", "Client::builder"),
            ("redis://h:1,password=hunter2,ssl=True", "connection string"),
            ("redis://h?replicas=hunter2", "number"),
            ("redis://h?sentinel_pass=hunter2", "sentinel://"),
            ("redis:hunter2", "must start with"),
            ("redis://u:hunter2", "port"),
            ("redis://:hunter2@h:70000", "port"),
            ("redis://h/hunter2", "database"),
            ("redis://h/1?db=2", "two different"),
            ("redis://h?timeout=hunter2", "query"),
            ("redis://h:1/0?password=x@hunter2", "ambiguous"),
            ("redis://h:1?password=x@hunter2", "ambiguous"),
            ("redis://a,b", "several hosts"),
            ("unix://hunter2", "absolute"),
        ] {
            let message = parse(text).err().unwrap_or_else(|| panic!("{text} was accepted"));
            assert!(message.contains(cause) && !message.contains("hunter2"), "{text}: {message}");
        }
    }

    #[cfg(all(feature = "cluster", feature = "sentinel", feature = "__rustls"))]
    #[test]
    fn reads_topologies() {
        assert_eq!(read("rediss+cluster://a:1, b"), ("a:1,b:6379".into(), None, 0));
        assert_eq!(read("redis+sentinel://a,b:2/main/5"), ("a:26379,b:2".into(), None, 5));
        assert_eq!(parse("redis+sentinel://a/main").unwrap().shape, Shape::Sentinel("main".into()));
        assert!(parse("redis+sentinel://a").is_err());
        assert_eq!(read("redis+cluster://a/1").2, 1);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_encoded_url_reads_back(
            (user, password, prefix) in ("\\PC{0,8}", "\\PC{1,12}", "\\PC{0,8}"),
            host in "[a-z][a-z0-9.-]{0,12}|[0-9a-f]{0,4}::[0-9a-f]{1,4}",
            port in 1..=u16::MAX,
            database: u32,
        ) {
            let address = Address::Tcp(host, port);
            let [u, p, x] = [&user, &password, &prefix].map(|text| encoded(text));
            for text in [
                format!("redis://{u}:{p}@{address}/{database}?prefix={x}"),
                format!("redis://{address}?pass={p}&db={database}&user={u}&prefix={x}"),
            ] {
                let url = parse(&text).unwrap();
                let login = url.credentials.unwrap();
                prop_assert_eq!((&login.user, &login.password), (&user, &password));
                prop_assert_eq!((&url.addresses[..], url.database), (std::slice::from_ref(&address), database.into()));
                prop_assert_eq!(url.prefix.as_ref(), Some(&prefix));
            }
        }

        #[test]
        fn a_pasted_password_shows_in_no_message_and_no_address(
            scheme in "(rediss?(\\+cluster|\\+sentinel)?|unix|http)://",
            password in pasted_password(),
            rest in "(h|h:1|h:x|a,b|/s|)(/1|/x/1|)(\\?(db=2|replicas=x|io_timeout=x|colour=red))?",
        ) {
            let root = if scheme == "unix://" { "/" } else { "" };
            match parse(&format!("{scheme}user:{password}@{root}{rest}")) {
                Ok(url) => prop_assert!(url.addresses.iter().all(|at| !at.to_string().contains(SECRET))),
                Err(message) => prop_assert!(!message.contains(SECRET), "{}", message),
            }
        }

        #[test]
        fn any_text_is_refused_or_names_a_server(
            text in "(redis|unix|redis\\+sentinel|rediss\\+cluster):(//)?([@:/?#&=%,\\[\\] é0-9a-c]|db=|pass=){0,16}|\\PC{0,24}",
        ) {
            if let Ok(url) = parse(&text) {
                prop_assert!(!url.addresses.is_empty());
            }
        }
    }
}
