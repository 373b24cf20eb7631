//! Checks a server's certificate.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};

/// What a server's certificate must prove.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::backend) enum Proof {
    Nothing,
    /// That a trusted root has signed it, for any name.
    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    Chain,
    ChainAndName,
}

/// The server must always prove that it has its certificate's key.
#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` if any certificate will do.
    pub(super) chains: Option<Arc<WebPkiServerVerifier>>,
    /// A certificate that is itself among the user's roots needs no chain.
    pub(super) pinned: Vec<CertificateDer<'static>>,
    pub(super) seed_names: Vec<ServerName<'static>>,
    pub(super) server_name: Option<ServerName<'static>>,
    pub(super) proof: Proof,
    pub(super) checks_pinned_name: bool,
    pub(super) provider: Arc<CryptoProvider>,
}

type Verdict<T> = Result<T, rustls::Error>;

pub(super) fn is_about_the_name(error: &rustls::Error) -> bool {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    matches!(
        error,
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })
    )
}

fn is_about_the_dates(error: &rustls::Error) -> bool {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    matches!(
        error,
        rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. }
        )
    )
}

/// libpq goes by the common name of a certificate that has no other, and PostgreSQL's manual makes such a one.
#[cfg(feature = "postgres")]
fn has_only_common_name(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    use x509_cert::der::Decode;
    use x509_cert::der::oid::db::{rfc4519::CN, rfc5280::ID_CE_SUBJECT_ALT_NAME};

    let Ok(certificate) = x509_cert::Certificate::from_der(certificate) else { return false };
    let body = certificate.tbs_certificate;
    let mut extensions = body.extensions.iter().flatten();
    let mut attributes = body.subject.0.iter().flat_map(|part| part.0.iter());
    let common_name =
        attributes.find(|attribute| attribute.oid == CN).map(|found| found.value.value());
    !extensions.any(|extension| extension.extn_id == ID_CE_SUBJECT_ALT_NAME)
        && common_name.is_some_and(|found| found.eq_ignore_ascii_case(name.to_str().as_bytes()))
}

#[cfg(not(feature = "postgres"))]
fn has_only_common_name(_: &CertificateDer<'_>, _: &ServerName<'_>) -> bool {
    false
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
        let Some(chains) = &self.chains else { return Ok(ServerCertVerified::assertion()) };
        let verify = |name| chains.verify_server_cert(certificate, intermediates, name, ocsp, now);
        let expected = self.server_name.as_ref().unwrap_or(name);
        if self.pinned.contains(certificate) {
            // The dates are checked before anything else that a pinned certificate could fail.
            verify(expected).err().filter(is_about_the_dates).map_or(Ok(()), Err)?;
            if self.checks_pinned_name && !has_only_common_name(certificate, expected) {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, expected)?;
            }
            return Ok(ServerCertVerified::assertion());
        }
        verify(expected).or_else(|error| match name {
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
