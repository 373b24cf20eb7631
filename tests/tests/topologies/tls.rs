use lockattr::{Client, ErrorKind};
use lockattr_tests::{Cluster, Sentinels, Server, kind, soon};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// A private root, and one certificate that servers and clients both present.
struct Pki {
    root: String,
    certificate: String,
    key: String,
    directory: tempfile::TempDir,
}

impl Pki {
    fn new() -> Self {
        Self::named("127.0.0.1")
    }

    fn named(name: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test root");
        let root = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &root).unwrap();
        Self::of(root.pem(), certificate.pem(), key.serialize_pem())
    }

    /// As `openssl req -x509` makes one: it is its own authority, and has no name that we use.
    fn self_signed() -> Self {
        let (mut parameters, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let certificate = parameters.self_signed(&key).unwrap().pem();
        Self::of(certificate.clone(), certificate, key.serialize_pem())
    }

    fn of(root: String, certificate: String, key: String) -> Self {
        let pki = Self { root, certificate, key, directory: tempfile::tempdir().unwrap() };
        for (name, text) in [("ca-cert", &pki.root), ("cert", &pki.certificate), ("key", &pki.key)]
        {
            std::fs::write(pki.directory.path().join(name), text).unwrap();
        }
        pki
    }

    /// Makes a server's one port a TLS port.
    fn config(&self) -> String {
        let file =
            |name| format!("tls-{name}-file {}\n", self.directory.path().join(name).display());
        ["ca-cert", "cert", "key"].map(file).concat()
            + "port 0\ntls-port PORT\ntls-replication yes\n"
    }

    fn client(&self, url: &str) -> Client {
        let builder =
            Client::builder(url.replacen("redis", "rediss", 1)).tls_roots(self.root.as_str());
        builder.tls_identity(self.certificate.as_str(), self.key.as_str()).build().unwrap()
    }
}

async fn contend(client: &Client) {
    let guard = soon(client.lock_all(["a", "b", "c"]).wait_forever().acquire()).await.unwrap();
    let both = async {
        tokio::try_join!(
            guard.run(lockattr_tests::has_waiters(client, "b", 1)),
            client.lock("b").wait_forever().run(async {})
        )
    };
    soon(both).await.unwrap();
}

#[tokio::test]
async fn private_roots_and_client_certificates() {
    let pki = Pki::new();
    let server = Server::with(&pki.config());
    contend(&pki.client(&server.url())).await;

    let builder = Client::builder(server.url().replace("redis", "rediss"));
    for wrong in [
        builder.clone(),
        builder.clone().tls_roots(pki.root.as_str()),
        builder.clone().tls_roots(Pki::new().root),
    ] {
        assert_eq!(
            kind(soon(wrong.build().unwrap().lock("k").wait_forever().acquire()).await),
            ErrorKind::Config
        );
    }
    assert_eq!(kind(builder.clone().tls_roots("ca.pem").build()), ErrorKind::Config);
    assert_eq!(
        kind(builder.tls_identity(pki.certificate.as_str(), "key.pem").build()),
        ErrorKind::Config
    );
    assert_eq!(
        kind(Client::builder(server.url()).tls_roots(pki.root.as_str()).build()),
        ErrorKind::Config
    );
}

#[tokio::test]
async fn sentinel_and_cluster_over_tls() {
    let pki = Pki::new();
    let mut set = Sentinels::start(0);
    for server in set.servers.iter_mut().chain(&mut set.sentinels) {
        server.restart_with(&pki.config());
    }
    contend(&pki.client(&set.url())).await;

    let mut cluster = Cluster::start(false);
    for node in &mut cluster.nodes {
        node.run(&["CLUSTER", "SAVECONFIG"]);
        node.restart_with(&(pki.config() + "tls-cluster yes"));
    }
    contend(&pki.client(&cluster.url())).await;
}

#[tokio::test]
async fn a_self_signed_certificate_is_pinned_or_not_checked() {
    let pki = Pki::self_signed();
    let server = Server::with(&(pki.config() + "tls-auth-clients no"));
    let builder = |tail| Client::builder(server.url().replace("redis", "rediss") + tail);
    for trusting in [
        builder("").tls_roots(pki.root.as_str()),
        builder("?ssl_cert_reqs=none"),
        builder("/#insecure"),
    ] {
        contend(&trusting.build().unwrap()).await;
    }
    for wary in [builder("?ssl_cert_reqs=required"), builder("").tls_roots(Pki::self_signed().root)]
    {
        assert_eq!(kind(wary.build().unwrap().ping().await), ErrorKind::Config);
    }
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[tokio::test]
async fn nodes_that_announce_addresses_are_checked_against_a_name() {
    let (pki, mut cluster) = (Pki::named("localhost"), Cluster::start(false));
    for node in &mut cluster.nodes {
        node.run(&["CLUSTER", "SAVECONFIG"]);
        node.restart_with(&(pki.config() + "tls-cluster yes"));
    }
    contend(&pki.client(&cluster.url().replace("127.0.0.1", "localhost"))).await;
    contend(&pki.client(&(cluster.url() + "?tls_server_name=localhost"))).await;
    for tail in ["", "?tls_server_name=other"] {
        assert_eq!(kind(pki.client(&(cluster.url() + tail)).ping().await), ErrorKind::Config);
    }
}

#[tokio::test]
async fn postgres_follows_sslmode() {
    let (pki, stranger) = (Pki::new(), Pki::new());
    let file = |name| pki.directory.path().join(name);
    std::fs::set_permissions(file("key"), std::os::unix::fs::PermissionsExt::from_mode(0o600))
        .unwrap();
    ["", "key"].iter().for_each(|name| lockattr_tests::give_away(&file(name)));
    let server = lockattr_tests::Postgres::with(
        &format!(
            "fsync = off\nssl = on\nssl_cert_file = {:?}\nssl_key_file = {:?}\nssl_ca_file = {:?}",
            file("cert"),
            file("key"),
            file("ca-cert")
        )
        .replace('"', "'"),
    );
    let (root, other) = (file("ca-cert"), stranger.directory.path().join("ca-cert"));
    let (root, other) = (root.display(), other.display());
    let identity = format!("sslcert={}&sslkey={}", file("cert").display(), file("key").display());
    for (number, (host, options, seen)) in [
        ("127.0.0.1", "sslmode=disable".to_owned(), Some("f|f")),
        ("127.0.0.1", "sslmode=prefer".into(), Some("t|f")),
        ("127.0.0.1", "sslmode=require".into(), Some("t|f")),
        ("127.0.0.1", format!("sslmode=verify-full&sslrootcert={root}&{identity}"), Some("t|t")),
        ("localhost", format!("sslmode=verify-ca&sslrootcert={root}"), Some("t|f")),
        ("localhost", format!("sslmode=verify-full&sslrootcert={root}"), None),
        ("127.0.0.1", format!("sslmode=require&sslrootcert={other}"), None),
        ("127.0.0.1", "sslmode=verify-full".into(), None),
    ]
    .into_iter()
    .enumerate()
    {
        let url = format!(
            "{}?application_name=case{number}&{options}",
            server.url().replace("127.0.0.1", host)
        );
        let client = Client::open(&url).unwrap();
        let Some(seen) = seen else {
            assert_eq!(kind(client.ping().await), ErrorKind::Config, "{url}");
            continue;
        };
        contend(&client).await;
        let sessions = format!(
            "SELECT DISTINCT ssl, client_dn IS NOT NULL FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'case{number}'"
        );
        assert_eq!(server.query(&sessions), seen, "{url}");
    }
}
