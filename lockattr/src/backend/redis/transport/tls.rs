//! Certificates for `rediss://`.

use redis::{ClientTlsConfig, ConnectionInfo, IntoConnectionInfo, TlsCertificates};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::backend::settings::Certificates;
use crate::types::error::{LockError, Result};

pub(super) fn check(certificates: &Certificates, url_has_tls: bool) -> Result<()> {
    let chain = certificates.identity.as_ref().map(|(chain, _)| chain);
    if certificates.roots.is_none() && chain.is_none() {
        return Ok(());
    }
    if !url_has_tls {
        return Err(LockError::config(
            "TLS certificates are set, but the URL is not encrypted: use rediss://",
        ));
    }
    if certificates
        .roots
        .iter()
        .chain(chain)
        .any(|pem| CertificateDer::from_pem_slice(pem).is_err())
    {
        return Err(LockError::config(
            "a TLS setting holds no certificate: give the contents of a PEM file, not its path",
        ));
    }
    // Parses the rest, and connects to nothing.
    let info = "rediss://localhost"
        .into_connection_info()
        .map_err(|error| LockError::config(error.to_string()))?;
    parse(certificates, info).map(drop)
}

pub(super) fn client(certificates: &Certificates, info: ConnectionInfo) -> Result<redis::Client> {
    // The redis crate uses the process's provider. This fails, harmlessly, if there is one.
    // ring has no post-quantum key exchange, and a program that wants it installs its own first.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    parse(certificates, info)
}

fn parse(certificates: &Certificates, info: ConnectionInfo) -> Result<redis::Client> {
    let client_tls = certificates
        .identity
        .clone()
        .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
    // The parser's message can quote a line of the private key.
    redis::Client::build_with_tls(
        info,
        TlsCertificates { client_tls, root_cert: certificates.roots.clone() },
    )
    .map_err(|_| LockError::config("the TLS certificates or the private key are not valid PEM"))
}
