//! No two files of a crate need each other, however many lie between them.
//!
//! A file needs the files that define what it names. A re-export is followed to the definition, and is no need itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::iter::Peekable;

use proc_macro2::{TokenStream, TokenTree, token_stream};

type Path = Vec<String>;
type Tokens = Peekable<token_stream::IntoIter>;

#[derive(Default)]
struct Module {
    /// The paths in its code and in its private imports.
    named: Vec<Path>,
    /// The paths of all its imports, by their last word.
    imports: BTreeMap<String, Path>,
}

impl Module {
    fn parse(source: &str) -> Self {
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut module = Self::default();
        module.read(code.parse().unwrap());
        module
    }

    fn read(&mut self, stream: TokenStream) {
        let mut tokens = stream.into_iter().peekable();
        let mut is_public = false;
        while let Some(token) = tokens.peek() {
            match token {
                TokenTree::Ident(word) if word == "use" => {
                    tokens.next();
                    for path in paths(&mut tokens, Path::new()) {
                        self.imports.insert(path.last().cloned().unwrap_or_default(), path.clone());
                        self.named.extend((!is_public).then_some(path));
                    }
                }
                TokenTree::Ident(word) => {
                    is_public = word == "pub";
                    let found = paths(&mut tokens, Path::new());
                    self.named.extend(found.into_iter().filter(|path| path.len() > 1));
                }
                TokenTree::Group(group) => {
                    self.read(group.stream());
                    tokens.next();
                }
                _ => drop(tokens.next()),
            }
        }
    }
}

/// Reads `a::b` or `a::{b, c::d}`.
fn paths(tokens: &mut Tokens, mut start: Path) -> Vec<Path> {
    let is_colon = |token: &TokenTree| token.to_string() == ":";
    loop {
        match tokens.next() {
            Some(TokenTree::Ident(word)) if word == "self" && !start.is_empty() => {}
            Some(TokenTree::Ident(word)) => start.push(word.to_string()),
            Some(TokenTree::Group(list)) => {
                let mut items = list.stream().into_iter().peekable();
                let mut found = Vec::new();
                while items.peek().is_some() {
                    found.extend(paths(&mut items, start.clone()));
                    items.find(|token| token.to_string() == ",");
                }
                return found;
            }
            _ => return vec![start],
        }
        if tokens.next_if(is_colon).is_none() || tokens.next_if(is_colon).is_none() {
            return vec![start];
        }
    }
}

struct Crate(BTreeMap<Path, Module>);

impl Crate {
    fn load(&mut self, folder: &std::path::Path, parent: &[String]) {
        for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = file.file_stem().unwrap().to_str().unwrap().to_owned();
            let is_test = name == "tests" || name.ends_with("_test");
            let is_root = ["mod", "lib", "main"].contains(&&*name);
            let path = if is_root { parent.to_vec() } else { [parent, &[name]].concat() };
            if !is_test && file.is_dir() {
                self.load(&file, &path);
            } else if !is_test && file.extension().is_some_and(|extension| extension == "rs") {
                self.0.insert(path, Module::parse(&fs::read_to_string(file).unwrap()));
            }
        }
    }

    /// The module that defines the item at `path`. `None` for a module, or another crate's item.
    fn definition(&self, from: &Path, path: &[String]) -> Option<Path> {
        let mut module = from.clone();
        for (index, word) in path.iter().enumerate() {
            let child = [&module[..], std::slice::from_ref(word)].concat();
            let import = self.0.get(&module)?.imports.get(word);
            match (&**word, import) {
                ("crate", _) => module.clear(),
                ("super", _) => drop(module.pop()),
                ("self", _) => {}
                _ if self.0.contains_key(&child) && index + 1 < path.len() => module = child,
                (_, Some(import)) if import[0] != *word => {
                    return self.definition(&module, &[import, &path[index + 1..]].concat());
                }
                (_, Some(import)) if self.0.contains_key(&child) => {
                    return self.definition(&module, import).filter(|_| import.len() > 1);
                }
                _ => return (index > 0 && !self.0.contains_key(&child)).then_some(module),
            }
        }
        None
    }

    /// The modules that are on a circle, or between two.
    fn tangled(&self) -> Vec<String> {
        let mut needs = BTreeMap::<&Path, BTreeSet<Path>>::new();
        for (path, module) in &self.0 {
            let definitions = module.named.iter().filter_map(|named| self.definition(path, named));
            needs.insert(path, definitions.filter(|other| other != path).collect());
        }
        while let Some(loose) = needs.keys().copied().find(|path| {
            let needs_another = needs[path].iter().any(|other| needs.contains_key(other));
            let is_needed = needs.values().any(|others| others.contains(*path));
            !(needs_another && is_needed)
        }) {
            needs.remove(loose);
        }
        needs.keys().map(|path| path.join("::")).collect()
    }
}

#[test]
fn no_crate_has_a_circle() {
    for folder in ["lockattr", "lockattr-macros", "lockctl", "sim"] {
        let mut modules = Crate(BTreeMap::new());
        modules.load(format!("{}/../{folder}/src", env!("CARGO_MANIFEST_DIR")).as_ref(), &[]);
        assert!(modules.0.len() > 5);
        assert_eq!(modules.tangled(), [""; 0], "in {folder}");
    }
}

#[test]
fn a_circle_is_seen_through_a_parent_and_through_a_re_export() {
    let tangled = |parent: &str, a: &str, b: &str| {
        let sources = [(vec![], parent), (vec!["a".into()], a), (vec!["b".into()], b)];
        Crate(sources.map(|(path, source)| (path, Module::parse(source))).into()).tangled()
    };
    assert_eq!(tangled("fn f() { a::g() }", "use super::f;", ""), ["", "a"]);
    assert_eq!(tangled("pub use b::B;", "use super::{B};", "fn f(_: crate::a::A) {}"), ["a", "b"]);
    assert_eq!(tangled("pub use {a::A, b::B};", "use super::B;", ""), [""; 0]);
}
