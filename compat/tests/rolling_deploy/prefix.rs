//! The default prefix has changed, so a client that was given none refuses a server that the
//! release has used. Otherwise old and new processes would lock different keys in silence.

use lockattr::{Client, ErrorKind, LockError};
use lockattr_tests::{Deployment, Proxy, Topology, eventually, in_full, is_free, proxied};

use crate::sides::old_client;

const SHARDED: [Topology; 2] = [Topology::Cluster, Topology::Twemproxy];

#[track_caller]
fn names_both_choices<T>(result: Result<T, LockError>) {
    let error = result.err().expect("the call should have been refused");
    assert_eq!(error.kind(), ErrorKind::Config, "{error:?}");
    let text = in_full(&error);
    assert!(text.contains("`?prefix=`") && text.contains("`?prefix=lock:`"), "{text}");
}

/// Each call has a client of its own, so that each is the first on its connection.
async fn is_refused(deployment: &Deployment, key: &str) {
    let client = || Client::open(&deployment.urls()[0]).unwrap();
    names_both_choices(client().lock(key).run(async {}).await);
    names_both_choices(client().ping().await);
    names_both_choices(client().inspect(key).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_prefix_is_refused_once_the_release_has_used_the_server() {
    let deployment = Deployment::start(Topology::Single);
    assert!(is_free(&Client::open(&deployment.urls()[0]).unwrap(), "k").await);
    old_client(&deployment).lock("k").run(async {}).await.unwrap();
    is_refused(&deployment, "k").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_prefix_is_refused_once_the_release_has_used_every_shard() {
    for topology in SHARDED {
        println!("{topology:?}");
        let deployment = Deployment::start(topology);
        assert!(is_free(&Client::open(&deployment.urls()[0]).unwrap(), "k").await);
        let old = old_client(&deployment);
        for number in 0..100 {
            old.lock(format!("k:{number}")).run(async {}).await.unwrap();
        }
        is_refused(&deployment, "k:0").await;
    }
}

/// A fleet may have a single key, as for a leader or a nightly job. Its prefix can move it to another shard.
#[tokio::test(flavor = "multi_thread")]
async fn no_prefix_is_refused_once_the_release_has_used_the_key_s_shard() {
    for topology in SHARDED {
        let deployment = Deployment::start(topology);
        for key in (0..10).map(|number| format!("k:{number}")) {
            println!("{topology:?}, {key}");
            deployment.servers().iter().for_each(|server| server.run(&["SCRIPT", "FLUSH"]));
            old_client(&deployment).lock(&key).run(async {}).await.unwrap();
            let new = Client::open(&deployment.urls()[0]).unwrap();
            names_both_choices(new.lock(&key).run(async {}).await);
            names_both_choices(new.inspect(&key).await);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_client_refuses_once_its_connection_is_replaced() {
    for topology in [Topology::Single, Topology::Twemproxy] {
        let deployment = Deployment::start(topology);
        let (proxy, url) = Proxy::before(&deployment.urls()[0]);
        for key in (0..6).map(|number| format!("k:{number}")) {
            println!("{topology:?}, {key}");
            deployment.servers().iter().for_each(|server| server.run(&["SCRIPT", "FLUSH"]));
            let new = Client::open(&url).unwrap();
            assert!(is_free(&new, &key).await);
            old_client(&deployment).lock(&key).run(async {}).await.unwrap();

            proxy.cut();
            let call = async || new.lock(&key).run(async {}).await;
            eventually!("it refuses", call().await.is_err_and(|it| it.kind() == ErrorKind::Config));
            names_both_choices(call().await);
        }
    }
}

/// The release's processes may still run, and send their script again with their next request.
#[tokio::test(flavor = "multi_thread")]
async fn a_client_goes_on_refusing_when_the_server_forgets_its_scripts() {
    let (server, proxy) = proxied();
    released::Client::open(&server.url()).unwrap().lock("k").run(async {}).await.unwrap();
    let new = Client::open(&proxy.url()).unwrap();
    names_both_choices(new.lock("k").run(async {}).await);

    server.run(&["SCRIPT", "FLUSH"]);
    let dials = proxy.dials();
    proxy.cut();
    let call = async || new.lock("k").run(async {}).await;
    eventually!("it has dialled again", call().await.is_ok() || proxy.dials() > dials);
    names_both_choices(call().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_new_prefix_works_there_if_it_is_named() {
    for topology in [Topology::Single, Topology::Cluster, Topology::Twemproxy] {
        let deployment = Deployment::start(topology);
        let old = old_client(&deployment);
        for number in 0..100 {
            old.lock(format!("k:{number}")).run(async {}).await.unwrap();
        }
        let new = Client::open(&format!("{}?prefix=lock:", deployment.urls()[0])).unwrap();
        new.ping().await.unwrap();
        let guard = new.lock("k:0").acquire().await.unwrap();
        assert!(deployment.keys().contains(&"lock:k:0".into()), "{topology:?}");
        assert!(new.inspect("k:0").await.unwrap().is_some());
        guard.release().await.unwrap();
    }
}
