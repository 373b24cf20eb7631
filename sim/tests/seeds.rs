//! One seed on each topology, in the tests' own build. `scripts/simulate` runs ranges in an optimised one.

use std::process::Command;

#[test]
fn one_seed_on_each_topology_passes() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_simulate")).args(["0", "5", "--threads", "1"]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}
