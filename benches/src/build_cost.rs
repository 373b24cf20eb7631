//! The cold build of an empty program that depends on one lock crate.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

pub fn report() -> Result<()> {
    println!("\n### Build\n\n| Dependency | Crates | Cold debug build, s |\n|---|--:|--:|");
    let ours = format!(
        "lockattr = {{ path = {:?} }}",
        concat!(env!("CARGO_MANIFEST_DIR"), "/../lockattr")
    );
    for (name, dependency) in [
        ("lockattr", &*ours),
        ("rslock, `tokio-comp`", "rslock = { version = '0.10', features = ['tokio-comp'] }"),
    ] {
        let project = tempfile::tempdir()?;
        let manifest = format!(
            "package = {{ name = 'empty', edition = '2024' }}\nbin = [{{ name = 'empty', path = 'main.rs' }}]\n[dependencies]\n{dependency}"
        );
        std::fs::write(project.path().join("Cargo.toml"), manifest)?;
        std::fs::write(project.path().join("main.rs"), "fn main() {}")?;
        let cargo = |arguments: &str| {
            let output = Command::new("cargo")
                .args(arguments.split(' '))
                .current_dir(&project)
                .env_remove("CARGO_TARGET_DIR")
                .output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Ok(String::from_utf8(output.stdout)?)
        };
        cargo("fetch")?;
        let tree = cargo("tree --edges normal,build --prefix none")?;
        let crates: BTreeSet<_> =
            tree.lines().skip(1).map(|line| line.trim_end_matches(" (*)")).collect();
        let start = Instant::now();
        cargo("build")?;
        println!("| {name} | {} | {:.1} |", crates.len(), start.elapsed().as_secs_f64());
    }
    Ok(())
}
