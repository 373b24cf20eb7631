//! The library's imports only go down.

use std::fs;
use std::path::Path;

/// Each may name only those after it.
const LAYERS: [&str; 8] = ["expansion", "roles", "api", "call", "lease", "backend", "env", "types"];

/// Each part of a layer, and the parts beside it that it must not know of.
const APART: [(&str, &[&str]); 4] = [
    ("backend/remote", &["memory", "postgres", "redis"]),
    ("backend/memory", &["redis", "remote"]),
    ("backend/postgres", &["memory", "redis"]),
    ("backend/redis/transport", &["remote", "native", "quorum", "redisson", "wire"]),
];

/// Each file's path from the source's root, and its code.
fn sources(folder: &Path, root: &Path, found: &mut Vec<(String, String)>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            sources(&path, root, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            found.push((path.strip_prefix(root).unwrap().display().to_string(), code));
        }
    }
}

#[test]
fn imports_only_go_down() {
    let (root, mut files) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../lockattr/src"), Vec::new());
    sources(&root, &root, &mut files);
    assert!(files.len() > LAYERS.len());
    for (path, code) in files.iter().filter(|(path, _)| path != "lib.rs") {
        let rank = |text: &str| LAYERS.iter().position(|layer| text.starts_with(layer));
        let own = rank(path).unwrap_or_else(|| panic!("{path} is in no layer"));
        for import in code.split("crate::").skip(1) {
            // The crate's root exports every layer, so only the top one may go through it.
            assert!(
                own == 0 || rank(import).is_some_and(|rank| rank >= own),
                "{path} names crate::{import:.30}"
            );
        }
        let depth = path.matches('/').count() - usize::from(path.ends_with("/mod.rs"));
        assert!(
            !code.contains(&"super::".repeat(depth + 1)),
            "{path} leaves its layer through `super`"
        );
        for strangers in
            APART.iter().filter(|(part, _)| path.starts_with(part)).map(|(_, strangers)| *strangers)
        {
            assert!(
                !strangers.iter().any(|name| code.contains(&format!("::{name}::"))),
                "{path} names one of {strangers:?}"
            );
        }
    }
}
