//! What a URL asks of TLS. Where this departs from libpq it checks more, or it warns.

use rustls::version::{TLS12, TLS13};
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};

use super::options::Options;
use crate::backend::settings::Certificates;
use crate::backend::tls::{Proof, Tls};
use crate::env;
use crate::types::error::{LockError, Result};

/// Sets the mode in `config`. The builder's certificates win over the URL's.
pub(super) fn configure(
    config: &mut Config,
    options: &Options,
    mut given: Certificates,
) -> Result<Tls> {
    config.channel_binding(match options.get("channel_binding").as_deref() {
        Some("disable") => ChannelBinding::Disable,
        Some("require") => ChannelBinding::Require,
        _ => ChannelBinding::Prefer,
    });
    given.server_name = given.server_name.or(options.get("tls_server_name"));
    let is_direct = options.is("sslnegotiation", "direct");
    // `sslaccept` is Prisma's word for it.
    let wants_name = options.get("sslrootcert").as_deref() == Some("system")
        || options.is("sslaccept", "strict");
    let mode = options.get("sslmode");
    if mode.as_deref() == Some("disable") {
        if wants_name || is_direct || given.is_any() {
            warn(
                "`sslmode=disable` overrides the other TLS settings: the connection is not encrypted",
            );
        }
        config.ssl_mode(SslMode::Disable);
        return Tls::new(&Certificates::default(), Proof::Nothing, &[]);
    }

    read_files(options, &mut given)?;
    let proof = match (mode.as_deref(), &given.roots) {
        // Anyone can get a certificate from the system's roots, so those vouch only for a name.
        (Some("verify-full"), _) | (Some("verify-ca"), None) => Proof::ChainAndName,
        (Some("verify-ca"), Some(_)) => Proof::Chain,
        _ if wants_name || given.server_name.is_some() => Proof::ChainAndName,
        (_, Some(_)) => Proof::Chain,
        (_, None) => Proof::Nothing,
    };
    let is_optional = match mode.as_deref() {
        _ if wants_name || is_direct => false,
        // Whoever gives certificates means them to be used.
        None => !given.is_any(),
        Some(mode) => matches!(mode, "allow" | "prefer"),
    };
    config.ssl_mode(if is_optional { SslMode::Prefer } else { SslMode::Require });
    if proof == Proof::Nothing
        && std::env::home_dir().is_some_and(|home| home.join(".postgresql/root.crt").exists())
    {
        warn(
            "~/.postgresql/root.crt is not read, so no certificate is checked: name it as `sslrootcert`",
        );
    }

    let mut tls = Tls::new(&given, proof, &[])?;
    tls.checks_pinned_name = proof == Proof::ChainAndName;
    if is_direct {
        config.ssl_negotiation(SslNegotiation::Direct);
        tls.hello.protocols = vec![b"postgresql".into()];
    }
    tls.hello.names_server = !options.is("sslsni", "0");
    tls.hello.versions.retain(|version| {
        !(**version == TLS12 && options.is("ssl_min_protocol_version", "TLSv1.3")
            || **version == TLS13 && options.is("ssl_max_protocol_version", "TLSv1.2"))
    });
    Ok(tls)
}

fn read_files(options: &Options, given: &mut Certificates) -> Result<()> {
    let file = |name| {
        let read = |path: String| {
            // sqlx also takes the file's contents.
            if path.trim_start().starts_with("-----BEGIN") {
                return Ok(path.into_bytes());
            }
            std::fs::read(path)
                .map_err(|error| LockError::config(format!("`{name}` cannot be read: {error}")))
        };
        options.get(name).filter(|path| path != "system").map(read).transpose()
    };
    if given.roots.is_none() {
        given.roots = file("sslrootcert")?;
    }
    if given.identity.is_some() {
        return Ok(());
    }
    match (file("sslcert")?, file("sslkey")?) {
        (Some(chain), Some(key)) => given.identity = Some((chain, key)),
        // To Prisma, `sslcert` is the root.
        (Some(root), None) if options.is("sslaccept", "strict") && given.roots.is_none() => {
            given.roots = Some(root);
        }
        (Some(_), None) => warn(
            "`sslcert` has no effect without `sslkey`; the server's root certificate is `sslrootcert`",
        ),
        (None, Some(_)) => warn("`sslkey` has no effect without `sslcert`"),
        (None, None) => {}
    }
    Ok(())
}

fn warn(message: &'static str) {
    env::report(move || tracing::warn!("{message}"));
}
