//! Certificates for the TLS tests.

use std::os::unix::fs::PermissionsExt;

use lockattr::Client;
use lockattr_tests::give_away;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey,
};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters
            .distinguished_name
            .push(DnType::CommonName, format!("root {}", fastrand::u64(..)));
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    fn sign(&self, common_name: &str, names: &[&str]) -> (rcgen::Certificate, String) {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let mut parameters = CertificateParams::new(names).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, common_name);
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        (parameters.signed_by(&key, &self.0).unwrap(), key.serialize_pem())
    }

    pub fn issue(&self, common_name: &str, names: &[&str]) -> Pki {
        let (certificate, key) = self.sign(common_name, names);
        Pki::of(self.0.pem(), certificate.pem(), key)
    }

    /// As `openssl x509 -req` made them before OpenSSL 3.2: with no version and no extensions.
    pub fn issue_version_1(&self, common_name: &str) -> Pki {
        let (certificate, key) = self.sign(common_name, &[]);
        let parts = children(certificate.der());
        let body = element(0x30, &children(parts[0])[1..7].concat());
        let signature = element(3, &[vec![0], self.0.key().sign(&body).unwrap()].concat());
        let certificate = element(0x30, &[&body, parts[1], &signature].concat());
        Pki::of(self.0.pem(), pem::encode(&pem::Pem::new("CERTIFICATE", certificate)), key)
    }
}

/// The lengths of a DER element's header and of its contents.
fn measure(der: &[u8]) -> (usize, usize) {
    match der[1] {
        0x81 => (3, der[2].into()),
        0x82 => (4, u16::from_be_bytes([der[2], der[3]]).into()),
        short => (2, short.into()),
    }
}

fn children(der: &[u8]) -> Vec<&[u8]> {
    let (mut rest, mut found) = (&der[measure(der).0..], Vec::new());
    while !rest.is_empty() {
        let (header, length) = measure(rest);
        found.push(rest.split_off(..header + length).unwrap());
    }
    found
}

fn element(tag: u8, contents: &[u8]) -> Vec<u8> {
    let header = match u16::try_from(contents.len()).unwrap().to_be_bytes() {
        [0, low @ ..0x80] => vec![tag, low],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, contents].concat()
}

/// A private root, and one certificate that servers and clients both present.
pub struct Pki {
    pub root: String,
    pub certificate: String,
    pub key: String,
    directory: tempfile::TempDir,
}

impl Pki {
    pub fn new() -> Self {
        Self::named("127.0.0.1")
    }

    pub fn named(name: &str) -> Self {
        Authority::new().issue("test", &[name])
    }

    /// As `openssl req -x509` makes one: it is its own authority, and has no name that we use.
    pub fn self_signed() -> Self {
        Self::self_signed_with(|_| ())
    }

    pub fn self_signed_with(change: impl FnOnce(&mut CertificateParams)) -> Self {
        let (mut parameters, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut parameters);
        let certificate = parameters.self_signed(&key).unwrap().pem();
        Self::of(certificate.clone(), certificate, key.serialize_pem())
    }

    /// A self-signed certificate for 127.0.0.1 from `openssl req`, for the kinds that rcgen cannot make.
    pub fn from_openssl(options: &str) -> Self {
        let mut openssl = std::process::Command::new("openssl");
        openssl.args(
            "req -x509 -nodes -keyout - -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
                .split(' '),
        );
        let output = openssl.args(options.split(' ')).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let (key, certificate) = text.split_at(text.find("-----BEGIN CERTIFICATE").unwrap());
        Self::of(certificate.into(), certificate.into(), key.into())
    }

    fn of(root: String, certificate: String, key: String) -> Self {
        let pki = Self { root, certificate, key, directory: tempfile::tempdir().unwrap() };
        for (name, text) in [("ca-cert", &pki.root), ("cert", &pki.certificate), ("key", &pki.key)]
        {
            std::fs::write(pki.file(name), text).unwrap();
        }
        std::fs::set_permissions(pki.file("key"), PermissionsExt::from_mode(0o600)).unwrap();
        give_away(pki.directory.path());
        give_away(pki.file("key").as_ref());
        pki
    }

    /// The path of `ca-cert`, `cert` or `key`.
    pub fn file(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    /// Makes a Redis server's one port a TLS port.
    pub fn config(&self) -> String {
        let file = |name| format!("tls-{name}-file {}\n", self.file(name));
        ["ca-cert", "cert", "key"].map(file).concat()
            + "port 0\ntls-port PORT\ntls-replication yes\n"
    }

    pub fn client(&self, url: &str) -> Client {
        let builder =
            Client::builder(url.replacen("redis", "rediss", 1)).tls_roots(self.root.as_str());
        builder.tls_identity(self.certificate.as_str(), self.key.as_str()).build().unwrap()
    }
}
