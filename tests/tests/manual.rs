//! Follows the guide and the recipes in a new project, as a reader would, and checks the manual's links.

use std::fs::{create_dir, read_dir, read_to_string, write};
use std::path::{Path, PathBuf};
use std::process::Command;

use lockattr_tests::{Postgres, Process, Server};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = read_to_string(root().join("docs").join(page)).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(&format!("{language}\n")).map(str::to_owned))
        .collect()
}

fn shell(folder: &Path, script: &str, database: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).env("DATABASE_URL", database);
    command.env("LOCKATTR", root()).env("CARGO_TARGET_DIR", root().join("target/manual"));
    let output = command.env("RUSTFLAGS", "-D warnings").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{script}\n{text}\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    text
}

#[test]
fn the_guide_builds_a_service_that_works_and_each_recipe_passes() {
    let (work, database, redis) =
        (tempfile::tempdir().unwrap(), Postgres::start(), Server::start());
    let (shop, url) = (work.path().join("shop"), database.url());
    shell(work.path(), &blocks("guide.md", "sh").concat(), &url);
    write(shop.join("src/main.rs"), blocks("guide.md", "rust").join("\n")).unwrap();
    shell(&shop, &blocks("recipes.md", "sh").concat(), &url);
    create_dir(shop.join("tests")).unwrap();
    let recipes = blocks("recipes.md", "rust");
    for (number, recipe) in recipes.iter().enumerate() {
        write(shop.join(format!("tests/recipe_{number}.rs")), recipe).unwrap();
    }
    // A package with integration tests has its program built too.
    let passed = shell(&shop, "cargo test --no-fail-fast", &url).matches("... ok").count();
    assert_eq!(passed, 3 + recipes.len());

    for locks in [None, Some(redis.url())] {
        let mut command = Command::new(root().join("target/manual/debug/shop"));
        command.env("DATABASE_URL", &url).env("LISTEN", "127.0.0.1:0").env_remove("LOCKATTR_URL");
        let mut service = Process::spawn(command.envs(locks.map(|url| ("LOCKATTR_URL", url))));
        let is_address = |line: String| line.strip_prefix("listening on ").map(str::to_owned);
        let address = std::iter::repeat_with(|| service.line()).find_map(is_address).unwrap();
        let buy = format!("curl --silent --noproxy '*' -X POST {address}/buy/tea\n");
        assert_eq!(shell(&shop, &buy.repeat(4), &url), "2 left\n1 left\n0 left\nsold out\n");
        service.terminate();
        assert!(service.wait().success());
        database.query("UPDATE stock SET count = 3");
    }
    assert!(redis.calls("set") > 0);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|page| page.extension().unwrap() == "md");
    let (mut links, mut broken) = (0, Vec::new());
    for page in pages.chain(["README.md", "CHANGELOG.md"].map(|page| root().join(page))) {
        let text = read_to_string(&page).unwrap();
        let prose: String = text.split("```").step_by(2).collect();
        let targets = prose.split("](").skip(1).chain(prose.split("]: ").skip(1));
        for target in targets.map(|rest| rest.split([')', '\n']).next().unwrap()) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_heading = |line: &str| {
                let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                let is_kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
                line.starts_with('#') && words.chars().filter(is_kept).eq(anchor.chars())
            };
            let has_heading = || read_to_string(&file).unwrap().lines().any(is_heading);
            links += 1;
            if !(file.exists() && (anchor.is_empty() || has_heading())) {
                broken.push(format!("{}: {target}", page.display()));
            }
        }
    }
    // The first definition of a link wins, so these stand in for the files in rustdoc.
    let in_rustdoc = read_to_string(root().join("lockattr/docs/links.md")).unwrap();
    for page in ["guide.md", "guarantees.md"] {
        let text = read_to_string(root().join("docs").join(page)).unwrap();
        let labels = text.lines().filter_map(|line| line.split_once("]: ")).map(|(label, _)| label);
        broken.extend(
            labels.filter(|label| !in_rustdoc.contains(&format!("{label}]: "))).map(Into::into),
        );
    }
    assert!(links > 100 && broken.is_empty(), "of {links}: {broken:#?}");
}
