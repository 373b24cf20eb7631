//! Redis over TLS.

use std::sync::Arc;

use lockattr::{Client, ErrorKind};
use lockattr_tests::{Cluster, PATIENCE, Sentinels, Server, in_full, kind, soon};
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection};

use crate::elsewhere;
use crate::pki::{Authority, Pki};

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
async fn a_pinned_certificate_that_has_expired_is_refused() {
    let pki =
        Pki::self_signed_with(|parameters| parameters.not_after = rcgen::date_time_ymd(2002, 1, 1));
    let server = Server::with(&(pki.config() + "tls-auth-clients no"));
    let error = pki.client(&server.url()).ping().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && in_full(&error).contains("expired"), "{error:?}");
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
async fn a_version_1_certificate_is_named_with_its_cure() {
    let pki = Authority::new().issue_version_1("127.0.0.1");
    let server = Server::with(&pki.config());
    let unchecked =
        Client::open(&(server.url().replace("redis", "rediss") + "?ssl_cert_reqs=none"));
    for client in [unchecked.unwrap(), pki.client(&server.url())] {
        let error = client.ping().await.unwrap_err();
        let text = in_full(&error);
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(text.contains("version 1") && text.contains("subjectAltName"), "{text}");
    }
}

#[tokio::test]
async fn a_pinned_certificate_is_refused_without_its_key() {
    let pki = Authority::new().issue("test", &["127.0.0.1"]);
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let key = PemObject::from_pem_slice(Pki::new().key.as_bytes()).unwrap();
    let chain = vec![PemObject::from_pem_slice(pki.certificate.as_bytes()).unwrap()];
    let mismatched = CertifiedKey::new(chain, provider.key_provider.load_private_key(key).unwrap());
    let mismatched = Arc::new(SingleCertAndKey::from(mismatched));
    for version in rustls::ALL_VERSIONS {
        let config = ServerConfig::builder_with_provider(provider.clone());
        let config = config.with_protocol_versions(&[version]).unwrap().with_no_client_auth();
        let config = Arc::new(config.with_cert_resolver(mismatched.clone()));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let builder = Client::builder(format!("rediss://{}", listener.local_addr().unwrap()));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let _ = ServerConnection::new(config.clone()).unwrap().complete_io(&mut stream);
            }
        });
        let builder = builder.connect_timeout(PATIENCE).io_timeout(PATIENCE);
        let client = builder.tls_roots(pki.certificate.as_str()).build().unwrap();
        let error = in_full(&client.ping().await.unwrap_err());
        assert!(error.contains("BadSignature"), "{version:?}: {error}");
    }
}

/// The nodes announce their IP addresses, and each has a certificate for its own name alone.
#[test]
fn each_node_may_have_a_certificate_of_its_own() {
    let authority = Authority::new();
    let pkis = ["n0.test", "n1.test", "n2.test"].map(|name| authority.issue(name, &[name]));
    let config = |at: usize| pkis[at].config() + "tls-auth-clients no\n";
    let ping = |scheme: &str, nodes: &[Server], tail: &str| {
        let host = |(at, node): (usize, &Server)| format!("n{at}.test:{}", node.port);
        let hosts: Vec<_> = nodes.iter().enumerate().map(host).collect();
        elsewhere::ping(
            &format!("{scheme}://{}{tail}", hosts.join(",")),
            "127.0.0.1 n0.test n1.test n2.test",
            &[("SSL_CERT_FILE", &pkis[0].file("ca-cert"))],
        )
    };

    let mut cluster = Cluster::start(false);
    for (at, node) in cluster.nodes.iter_mut().enumerate() {
        node.run(&["CLUSTER", "SAVECONFIG"]);
        node.restart_with(&(config(at) + "tls-cluster yes"));
    }
    let connects = |scheme, nodes, tail| {
        let mut seen = String::new();
        // The nodes take a moment to find each other again.
        lockattr_tests::until("the nodes are ready", || {
            seen = ping(scheme, nodes, tail);
            !seen.starts_with("Unavailable")
        });
        seen
    };
    assert_eq!(connects("rediss+cluster", &cluster.nodes, ""), "connected");
    let seen = connects("rediss+cluster", &cluster.nodes[..2], "");
    assert!(seen.starts_with("Config") && seen.contains("n2.test"), "{seen}");
    assert!(seen.contains("announce"), "{seen}");

    let mut set = Sentinels::start(0);
    set.servers[0].restart_with(&config(2));
    for (at, sentinel) in set.sentinels.iter_mut().enumerate() {
        sentinel.restart_with(&config(at));
    }
    assert_eq!(connects("rediss+sentinel", &set.sentinels, "/main"), "connected");
}
