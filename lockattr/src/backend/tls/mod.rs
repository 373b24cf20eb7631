//! TLS for every backend. It leaves the drivers' features and the process's crypto provider alone.

mod verifier;

use std::io;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore, SupportedProtocolVersion};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::settings::Certificates;
use crate::types::error::{LockError, Result};
pub(super) use verifier::Proof;
use verifier::{Verifier, is_about_the_name};

/// What the client offers in its first message.
pub(super) struct Hello {
    pub(super) versions: Vec<&'static SupportedProtocolVersion>,
    /// For ALPN.
    pub(super) protocols: Vec<Vec<u8>>,
    /// Whether it uses SNI.
    pub(super) names_server: bool,
}

pub(super) struct Tls {
    pub(super) hello: Hello,
    /// Whether a server that presents one of the roots itself must be named in it.
    pub(super) checks_pinned_name: bool,
    /// `None` for the system's.
    roots: Option<Vec<CertificateDer<'static>>>,
    identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
    server_name: Option<ServerName<'static>>,
    /// The URL's host names, for a node that announces an address which its certificate lacks.
    seed_names: Vec<ServerName<'static>>,
    proof: Proof,
    /// Made at the first connection, by when the program has chosen its provider.
    config: OnceCell<Arc<ClientConfig>>,
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let cause = "a TLS setting holds no certificate: give the contents of a PEM file, not its path";
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| LockError::config(cause))
}

/// The parser's message can quote a line of the key, so it is left out.
fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>> {
    if String::from_utf8_lossy(pem).contains("ENCRYPTED") {
        return Err(LockError::config(
            "the TLS private key is encrypted, which is not supported: decrypt it with `openssl pkey`",
        ));
    }
    PrivateKeyDer::from_pem_slice(pem)
        .map_err(|_| LockError::config("the TLS private key is not valid PEM"))
}

/// The process's, or else that of a cargo feature.
fn provider() -> Option<Arc<CryptoProvider>> {
    let of_features: &[fn() -> CryptoProvider] = &[
        #[cfg(feature = "tls-aws-lc-rs")]
        rustls::crypto::aws_lc_rs::default_provider,
        // It is deprecated for its lack of a post-quantum key exchange, and needs no more than a C compiler.
        #[cfg(feature = "tls")]
        #[allow(deprecated)]
        rustls::crypto::ring::default_provider,
    ];
    CryptoProvider::get_default().cloned().or_else(|| Some(Arc::new(of_features.first()?())))
}

const NO_PROVIDER: &str = "the server uses TLS, and there is no crypto provider: add lockattr's feature `tls` or \
    `tls-aws-lc-rs`, or install one with rustls's `install_default`";

fn unusable(cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("the certificates cannot be used: {cause}"))
}

/// Why TLS itself failed, if it was not the socket under it.
pub(super) fn refusal(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

const ANNOUNCE: &str = "; the node announces an IP address: add its name to the URL's hosts, or have it announce that name, \
    with `cluster-preferred-endpoint-type hostname` or `sentinel announce-hostnames yes`";

/// Words to add to the error's own, if any would help.
pub(super) fn cure(error: &rustls::Error) -> &'static str {
    match error {
        _ if is_about_the_name(error) => {
            "; only the names in its subjectAltName count: add the host there, or set `tls_server_name` to one of them"
        }
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            "; give the root that signed it to `tls_roots`, or on PostgreSQL as `sslrootcert`"
        }
        _ if error.to_string().contains("UnsupportedCertVersion") => {
            "; X.509 version 1 is not supported: issue the certificate again with a subjectAltName"
        }
        _ if is_about_an_algorithm(error) => {
            "; a key or a signature may be of a kind that the crypto provider lacks, as ring lacks P-521: use the feature `tls-aws-lc-rs`"
        }
        _ => "",
    }
}

fn is_about_an_algorithm(error: &rustls::Error) -> bool {
    let signs =
        ["UnsupportedSignatureAlgorithm", "HandshakeFailure", "failed to parse private key"];
    signs.iter().any(|sign| error.to_string().contains(sign))
}

impl Tls {
    pub(super) fn new(given: &Certificates, proof: Proof, seeds: &[&str]) -> Result<Self> {
        let name = |name: &String| ServerName::try_from(name.clone());
        Ok(Self {
            hello: Hello {
                versions: rustls::DEFAULT_VERSIONS.into(),
                protocols: Vec::new(),
                names_server: true,
            },
            checks_pinned_name: false,
            roots: given.roots.as_deref().map(certificates).transpose()?,
            identity: given
                .identity
                .as_ref()
                .map(|(chain, pem)| Ok::<_, LockError>((certificates(chain)?, private_key(pem)?)))
                .transpose()?,
            server_name: given
                .server_name
                .as_ref()
                .map(name)
                .transpose()
                .map_err(|_| LockError::config("`tls_server_name` is not a host name"))?,
            seed_names: seeds
                .iter()
                .filter_map(|host| ServerName::try_from(host.to_string()).ok())
                .filter(|name| matches!(name, ServerName::DnsName(_)))
                .collect(),
            proof,
            config: OnceCell::new(),
        })
    }

    pub(super) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let name =
            self.server_name.clone().map_or_else(|| ServerName::try_from(host.to_owned()), Ok);
        let name = name.map_err(unusable)?;
        let is_announced = matches!(name, ServerName::IpAddress(_)) && !self.seed_names.is_empty();
        let connector = TlsConnector::from(self.config()?.clone());
        connector.connect(name, stream).await.map_err(|error| {
            let cure = match refusal(&error) {
                Some(refusal) if is_announced && is_about_the_name(refusal) => ANNOUNCE,
                refusal => refusal.map_or("", cure),
            };
            if cure.is_empty() {
                error
            } else {
                io::Error::new(error.kind(), format!("{error}{cure}"))
            }
        })
    }

    pub(super) fn config(&self) -> io::Result<&Arc<ClientConfig>> {
        self.config.get_or_try_init(|| {
            let provider = provider().ok_or_else(|| io::Error::other(NO_PROVIDER))?;
            let config = self.configure(provider).map(Arc::new);
            config.map_err(|error| unusable(format_args!("{error}{}", cure(&error))))
        })
    }

    fn configure(&self, provider: Arc<CryptoProvider>) -> Result<ClientConfig, rustls::Error> {
        let chains = (self.proof != Proof::Nothing).then(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                self.roots
                    .clone()
                    .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
            );
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()
        });
        let verifier = Verifier {
            chains: chains
                .transpose()
                .map_err(|error| rustls::Error::General(error.to_string()))?,
            pinned: self.roots.clone().unwrap_or_default(),
            seed_names: if self.server_name.is_none() {
                self.seed_names.clone()
            } else {
                Vec::new()
            },
            server_name: self.server_name.clone(),
            proof: self.proof,
            checks_pinned_name: self.checks_pinned_name,
            provider: provider.clone(),
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.hello.versions)?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain.clone(), key.clone_key())?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols.clone_from(&self.hello.protocols);
        config.enable_sni = self.hello.names_server;
        Ok(config)
    }
}
