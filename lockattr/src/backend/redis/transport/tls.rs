//! Certificates for `rediss://`.

use redis::{ClientTlsConfig, ConnectionInfo, IntoConnectionInfo, TlsCertificates};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::types::error::{LockError, Result};

/// All in PEM.
#[derive(Clone, Default)]
pub(crate) struct Certificates {
    pub(crate) roots: Option<Vec<u8>>,
    /// A certificate chain and its private key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Certificates {
    pub(super) fn check(&self, url_has_tls: bool) -> Result<()> {
        let chain = self.identity.as_ref().map(|(chain, _)| chain);
        if self.roots.is_none() && chain.is_none() {
            return Ok(());
        }
        if !url_has_tls {
            return Err(LockError::config(
                "TLS certificates are set, but the URL is not encrypted: use rediss://",
            ));
        }
        if self.roots.iter().chain(chain).any(|pem| CertificateDer::from_pem_slice(pem).is_err()) {
            return Err(LockError::config(
                "a TLS setting holds no certificate: give the contents of a PEM file, not its path",
            ));
        }
        // Parses the rest, and connects to nothing.
        let info = "rediss://localhost"
            .into_connection_info()
            .map_err(|error| LockError::config(error.to_string()))?;
        self.parse(info).map(drop)
    }

    pub(super) fn client(&self, info: ConnectionInfo) -> Result<redis::Client> {
        // The redis crate uses the process's provider. This fails, harmlessly, if there is one.
        // ring has no post-quantum key exchange, and a program that wants it installs its own first.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        self.parse(info)
    }

    fn parse(&self, info: ConnectionInfo) -> Result<redis::Client> {
        let client_tls = self
            .identity
            .clone()
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        // The parser's message can quote a line of the private key.
        redis::Client::build_with_tls(
            info,
            TlsCertificates { client_tls, root_cert: self.roots.clone() },
        )
        .map_err(|_| LockError::config("the TLS certificates or the private key are not valid PEM"))
    }
}
