//! Runs a client in a process with its own host names and environment.

use std::process::Command;

const URL: &str = "LOCKATTR_TEST_PING";

/// Gives the warnings, and then `connected` or the error. `hosts` stands in for `/etc/hosts`.
pub fn ping(url: &str, hosts: &str, variables: &[(&str, &str)]) -> String {
    let (file, home) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(&file, format!("127.0.0.1 localhost\n{hosts}\n")).unwrap();
    let output = Command::new("unshare")
        .args(["--user", "--map-root-user", "--mount", "sh", "-c"])
        .arg(r#"mount --bind "$0" /etc/hosts && exec "$@""#)
        .args([file.path(), &std::env::current_exe().unwrap()])
        .args(["--exact", "elsewhere::child", "--ignored", "--nocapture"])
        .env(URL, url)
        .env("HOME", home.path())
        .env_remove("SSL_CERT_DIR")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap().trim().into()
}

#[tokio::test]
#[ignore = "`ping` runs this as its child process"]
async fn child() {
    let Ok(url) = std::env::var(URL) else { return };
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(std::io::stderr)
        .init();
    let patience = lockattr_tests::PATIENCE;
    let builder = lockattr::Client::builder(url).io_timeout(patience).connect_timeout(patience);
    match async { builder.build()?.ping().await }.await {
        Ok(()) => eprintln!("connected"),
        Err(error) => eprintln!("{:?}: {}", error.kind(), lockattr_tests::in_full(&error)),
    }
}
