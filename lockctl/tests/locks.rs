use std::process::Command;

use lockattr::{Client, ErrorKind};
use lockattr_tests::{Cluster, Server, kind};
use serde_json::{Value, json};

fn lockctl(url: &str, arguments: &[&str]) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_lockctl"))
        .env("LOCKATTR_URL", url)
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn json_of(url: &str, arguments: &[&str]) -> Value {
    serde_json::from_str(&lockctl(url, &[arguments, &["--json"]].concat()).1).unwrap()
}

#[tokio::test]
async fn lists_shows_and_releases_across_a_cluster() {
    let cluster = Cluster::start(false);
    let url = cluster.url();
    let mut keys = [0, 1, 2].map(|node| cluster.key_on(node));
    keys.sort();
    let guard = Client::open(&url).unwrap().lock_all(&keys).acquire().await.unwrap();

    let listed = json_of(&url, &["list"]);
    assert_eq!(
        listed.as_array().unwrap().iter().map(|lock| &lock["key"]).collect::<Vec<_>>(),
        keys.each_ref()
    );
    assert_eq!(json_of(&url, &["show", &keys[1]])["holders"][0]["process"], std::process::id());
    assert_eq!(json_of(&url, &["release", &keys[1]]), json!({ "key": keys[1], "released": true }));
    assert_eq!(lockctl(&url, &["show", &keys[1]]).0, 1);
    assert_eq!(kind(guard.release().await), ErrorKind::Lost);
}

#[tokio::test]
async fn leaves_data_alone_and_escapes_keys() {
    let server = Server::start();
    let url = server.url();
    server.run(&["SET", "app:cache", "data", "EX", "600"]);
    let key = "evil\u{1b}[2J\u{9b}\r\n";
    let _guard = server.client().lock(format!("app:{key}")).acquire().await.unwrap();

    let (status, message) = lockctl(&url, &["release", "app:cache"]);
    assert!(status == 2 && message.contains("left alone"), "{message}");
    assert_eq!(server.get("app:cache").unwrap(), "data");
    assert_eq!(json_of(&url, &["list", "--prefix", "app:"])[0]["key"], key);
    assert_eq!(json_of(&url, &["list", "--prefix", "a*"]), json!([]));
    for arguments in
        [&["list"][..], &["list", "--json"], &["show", key, "--prefix", "app:"], &["release", key]]
    {
        let (_, text) = lockctl(&url, arguments);
        assert!(text.contains("evil") && !text.contains(['\u{1b}', '\u{9b}', '\r']), "{text:?}");
    }
    let (status, message) = lockctl(&url.replace("://", "://nobody:s3cret@"), &["list"]);
    assert!(status == 2 && !message.contains("s3cret"), "{message}");
    assert!(!lockctl("redis://:s3cret@h", &["--help"]).1.contains("s3cret"));
}
