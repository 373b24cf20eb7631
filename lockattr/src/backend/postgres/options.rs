//! The options in a URL's query, under the names that libpq, sqlx, Prisma and providers give them.
//!
//! A message never quotes a value, since any part of a bad URL may be a password.

use percent_encoding::percent_decode_str;

use crate::types::error::{LockError, Result};

/// What becomes of an option.
enum Rule {
    /// Any value passes.
    Any,
    OneOf(&'static [&'static str]),
    Alias(&'static str),
    /// With what to do instead.
    Refused(&'static str),
}

const TLS_VERSIONS: [&str; 4] = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

/// libpq takes each of these options from its variable, if the URL lacks it.
const VARIABLES: [(&str, &str); 27] = [
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGPASSWORD", "password"),
    ("PGSERVICE", "service"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLCERTMODE", "sslcertmode"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGSSLSNI", "sslsni"),
    ("PGSSLMINPROTOCOLVERSION", "ssl_min_protocol_version"),
    ("PGSSLMAXPROTOCOLVERSION", "ssl_max_protocol_version"),
    ("PGREQUIRESSL", "requiressl"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
    ("PGGSSENCMODE", "gssencmode"),
];

#[rustfmt::skip]
fn rule(name: &str) -> Option<Rule> {
    use Rule::{Alias, Any, OneOf, Refused};
    Some(match name {
        "host" | "hostaddr" | "port" | "dbname" | "user" | "password" | "options"
        | "application_name" | "fallback_application_name" | "sslrootcert" | "sslcert" | "sslkey"
        | "prefix" | "io_timeout" | "connect_timeout" | "tls_server_name" => Any,
        "sslmode" => OneOf(&["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]),
        "sslnegotiation" => OneOf(&["postgres", "direct"]),
        "sslaccept" => OneOf(&["strict", "accept_invalid_certs"]),
        "sslsni" | "requiressl" => OneOf(&["0", "1"]),
        "ssl_min_protocol_version" => OneOf(&TLS_VERSIONS),
        "ssl_max_protocol_version" => OneOf(&["TLSv1.2", "TLSv1.3"]),
        "channel_binding" => OneOf(&["disable", "prefer", "require"]),
        // Each of these lets libpq end at the primary, and only that can hold locks.
        "target_session_attrs" => OneOf(&["any", "read-write", "primary", "prefer-standby"]),

        "ssl-mode" => Alias("sslmode"),
        "ssl-root-cert" | "ssl-ca" => Alias("sslrootcert"),
        "ssl-cert" => Alias("sslcert"),
        "ssl-key" => Alias("sslkey"),

        // Ignored: these tune libpq's sockets and log-in, or another driver's pool and queries.
        "client_encoding" | "keepalives" | "keepalives_idle" | "keepalives_interval" | "keepalives_count"
        | "keepalives_retries" | "tcp_user_timeout" | "load_balance_hosts" | "passfile" | "sslpassword"
        | "sslcompression" | "sslkeylogfile" | "krbsrvname" | "gsslib" | "gssdelegation"
        | "min_protocol_version" | "max_protocol_version" | "statement-cache-capacity"
        | "schema" | "pgbouncer" | "connection_limit" | "pool_timeout" | "socket_timeout"
        | "statement_cache_size" | "max_connection_lifetime" | "max_idle_connection_lifetime"
        | "supa" | "workaround" | "uselibpqcompat" => Any,
        // Ignored with these values. The others ask for what we cannot give.
        "gssencmode" => OneOf(&["disable", "prefer"]),
        "sslcertmode" => OneOf(&["allow"]),

        "sslcrl" | "sslcrldir" => Refused("revocation lists are not checked"),
        "requirepeer" => Refused("the owner of a socket is not checked"),
        "require_auth" => Refused("`channel_binding=require` insists on SCRAM"),
        "sslidentity" => Refused("give PEM files as `sslcert` and `sslkey`"),
        "service" => Refused("put the service's settings in the URL"),
        _ => return None,
    })
}

pub(super) fn is_known(name: &str) -> bool {
    rule(name).is_some() || name == "ssl" || name.starts_with("options[")
}

pub(super) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Names as libpq has them, and values that are still percent-encoded. A later one replaces an earlier.
#[derive(Default)]
pub(super) struct Options(Vec<(String, String)>);

impl Options {
    pub(super) fn set(&mut self, name: &str, encoded: &str) {
        self.0.push((name.into(), encoded.into()));
    }

    pub(super) fn read(&mut self, query: &str) -> Result<()> {
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = decode(name);
            if !pair.contains('=') || !self.admit(&name, value)? {
                // An unknown name may be the rest of a password.
                let may_quote = !query.contains('@') && !query.contains("password=");
                return Err(LockError::config(if may_quote && is_known(&name) {
                    format!("the URL's option `{name}` has no value that it can take")
                } else if may_quote {
                    format!("the URL has an unknown option `{name}`")
                } else {
                    "the URL is malformed, or has an unknown option: percent-encode the special characters in the password".into()
                }));
            }
        }
        Ok(())
    }

    /// Takes from the environment what the URL has left out.
    pub(super) fn read_variables(&mut self) -> Result<()> {
        for (variable, name) in VARIABLES {
            let value = std::env::var(variable).unwrap_or_default();
            if self.get(name).is_none() && !value.is_empty() {
                self.admit(name, &value.replace('%', "%25")).map_err(|error| {
                    LockError::config(format!("{variable} is set, and {}", error.cause()))
                })?;
            }
        }
        Ok(())
    }

    /// False if the name is unknown.
    fn admit(&mut self, name: &str, value: &str) -> Result<bool> {
        let setting = name.strip_prefix("options[").and_then(|rest| rest.strip_suffix(']'));
        match (rule(name), setting) {
            // sqlx reads `+` as a space. To libpq it is itself, but then `-c+` would be an error.
            _ if name == "options" && value.contains("-c+") => {
                self.set(name, &value.replace('+', " "));
            }
            (_, Some(setting)) => self.set("options", &format!("-c {setting}={value}")),
            _ if (name, value) == ("ssl", "true") => self.set("sslmode", "require"),
            _ if (name, value) == ("requiressl", "1") && self.get("sslmode").is_none() => {
                self.set("sslmode", "require");
            }
            (Some(Rule::Any), _) => self.set(name, value),
            (Some(Rule::Alias(name)), _) => return self.admit(name, value),
            (Some(Rule::OneOf(values)), _) => {
                let value = decode(value);
                let Some(value) = values.iter().find(|known| known.eq_ignore_ascii_case(&value))
                else {
                    let values = values.join(", ");
                    return Err(LockError::config(format!(
                        "`{name}` is supported only as: {values}"
                    )));
                };
                self.set(name, value);
            }
            (Some(Rule::Refused(advice)), _) if !value.is_empty() => {
                return Err(LockError::config(format!("`{name}` is not supported: {advice}")));
            }
            (Some(Rule::Refused(_)), _) => {}
            (None, None) => return Ok(false),
        }
        Ok(true)
    }

    /// Each value that was given, still encoded.
    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(known, _)| known == name).map(|(_, value)| &**value)
    }

    /// As to libpq, an empty value is none.
    pub(super) fn get(&self, name: &str) -> Option<String> {
        self.all(name).last().filter(|value| !value.is_empty()).map(decode)
    }

    pub(super) fn is(&self, name: &str, value: &str) -> bool {
        self.all(name).last() == Some(value)
    }
}
