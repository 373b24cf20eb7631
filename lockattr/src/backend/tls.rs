//! TLS for every backend. It leaves the drivers' features and the process's crypto provider alone.

use std::io;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::settings::Certificates;
use crate::types::error::{LockError, Result};

/// What a server's certificate must prove.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Proof {
    Nothing,
    /// That a trusted root has signed it, for any name.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    Chain,
    ChainAndName,
}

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
        _ => "",
    }
}

impl Tls {
    pub(super) fn new(given: &Certificates, proof: Proof, seeds: &[&str]) -> Result<Self> {
        // The parser's message can quote a line of the private key.
        let key = |pem| {
            PrivateKeyDer::from_pem_slice(pem)
                .map_err(|_| LockError::config("the TLS private key is not valid PEM"))
        };
        let name = |name: &String| ServerName::try_from(name.clone());
        Ok(Self {
            hello: Hello {
                versions: rustls::DEFAULT_VERSIONS.into(),
                protocols: Vec::new(),
                names_server: true,
            },
            roots: given.roots.as_deref().map(certificates).transpose()?,
            identity: given
                .identity
                .as_ref()
                .map(|(chain, pem)| Ok::<_, LockError>((certificates(chain)?, key(pem)?)))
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
        let config = self.config.get_or_try_init(|| self.configure().map(Arc::new));
        config.map_err(|error| unusable(format_args!("{error}{}", cure(&error))))
    }

    fn configure(&self) -> Result<ClientConfig, rustls::Error> {
        // ring has no post-quantum key exchange, and a program that wants it installs its own provider.
        #[allow(deprecated)]
        let provider = CryptoProvider::get_default()
            .cloned()
            .unwrap_or_else(|| rustls::crypto::ring::default_provider().into());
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

/// The server must always prove that it has its certificate's key.
#[derive(Debug)]
struct Verifier {
    /// `None` if any certificate will do.
    chains: Option<Arc<WebPkiServerVerifier>>,
    /// A certificate that is itself among the user's roots is trusted as it is.
    pinned: Vec<CertificateDer<'static>>,
    seed_names: Vec<ServerName<'static>>,
    server_name: Option<ServerName<'static>>,
    proof: Proof,
    provider: Arc<CryptoProvider>,
}

type Verdict<T> = Result<T, rustls::Error>;

fn is_about_the_name(error: &rustls::Error) -> bool {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    matches!(
        error,
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })
    )
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        let Some(chains) = self.chains.as_ref().filter(|_| !self.pinned.contains(certificate))
        else {
            return Ok(ServerCertVerified::assertion());
        };
        let verify = |name| chains.verify_server_cert(certificate, intermediates, name, ocsp, now);
        verify(self.server_name.as_ref().unwrap_or(name)).or_else(|error| match name {
            // The name is checked last.
            _ if self.proof == Proof::Chain && is_about_the_name(&error) => {
                Ok(ServerCertVerified::assertion())
            }
            ServerName::IpAddress(_) => {
                self.seed_names.iter().find_map(|seed| verify(seed).ok()).ok_or(error)
            }
            _ => Err(error),
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        let known = &self.provider.signature_verification_algorithms;
        verify_tls12_signature(message, certificate, signed, known)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        let known = &self.provider.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signed, known)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
