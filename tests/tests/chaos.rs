//! The fault harness on one server of each kind. `scripts/chaos` runs it on every topology.

use std::process::{Command, Output};

fn chaos(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_chaos")).args(arguments).output().unwrap()
}

#[test]
fn one_of_every_fault_breaks_nothing() {
    let output = chaos(&["single", "postgres"]);
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn the_checker_catches_a_broken_lock() {
    let output = chaos(&["single", "--broken"]);
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("valid leases overlap"),
        "{output:?}"
    );
}
