//! Imports run one way between the library's folders.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the bottom up. A module may import only from the layers below its own, so those that share
/// a layer know nothing of each other. The longest name that covers a module decides its layer.
const LAYERS: &[&str] = &[
    "size sync unpack",
    "backing policy region",
    "config timeline",
    "stats",
    "error",
    "heap",
    "cache",
    "stream",
    "source",
    "graph inspect",
    "pool",
    "host",
    "backing::conformance pointer raw trace typed",
    "shared",
    "testing",
];

/// The same for parts of the library.
const INNER_LAYERS: &[&[&str]] = &[
    &["backing::cuda backing::sim"],
    &[
        "backing::cuda::driver",
        "backing::cuda::streams",
        "backing::cuda::memory",
        "backing::cuda::processes",
        "backing::cuda::watch",
    ],
    &["source::arena source::direct"],
    &["trace::recorded", "trace::read trace::replay", "trace::measure"],
];

/// Every path that the code names, with the module that names it. Paths start at the crate's root.
#[derive(Default)]
struct Imports {
    paths: Vec<(String, String)>,
    /// What each `use` brings into its module, so that a re-export cannot hide an import.
    aliases: BTreeMap<String, String>,
}

fn join(parent: &str, child: &str) -> String {
    format!("{parent}::{child}").trim_start_matches(':').into()
}

/// The paths that `tokens` start with: one, or one for each leaf of a tree in braces.
fn leaves(mut path: String, tokens: &[TokenTree]) -> Vec<String> {
    for pair in tokens.chunks(3) {
        match &pair[0] {
            TokenTree::Ident(name) if name == "crate" => path.clear(),
            TokenTree::Ident(name) if name == "self" => {}
            TokenTree::Ident(name) if name == "super" => {
                path.truncate(path.rfind("::").unwrap_or(0));
            }
            TokenTree::Ident(name) => path = join(&path, &name.to_string()),
            TokenTree::Group(tree) if tree.delimiter() == Delimiter::Brace => {
                let inner: Vec<_> = tree.stream().into_iter().collect();
                let branches = inner.split(|token| token.to_string() == ",");
                let branches = branches.filter(|branch| !branch.is_empty());
                return branches.flat_map(|branch| leaves(path.clone(), branch)).collect();
            }
            _ => break,
        }
        if pair.get(1).is_none_or(|next| next.to_string() != ":") {
            break;
        }
    }
    vec![path]
}

impl Imports {
    fn add_folder(&mut self, folder: &Path, module: &str) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            match path.file_stem().unwrap().to_str().unwrap() {
                "bin" => {}
                name if path.is_dir() => self.add_folder(&path, &join(module, name)),
                _ if path.extension().is_none_or(|extension| extension != "rs") => {}
                "lib" | "mod" => self.add_text(module, &fs::read_to_string(&path).unwrap()),
                name => self.add_text(&join(module, name), &fs::read_to_string(&path).unwrap()),
            }
        }
    }

    fn add_text(&mut self, module: &str, code: &str) {
        self.add_tokens(module, code.parse().unwrap());
    }

    fn add_tokens(&mut self, module: &str, code: TokenStream) {
        let tokens: Vec<_> = code.into_iter().collect();
        let word = |index: usize| match tokens.get(index) {
            Some(TokenTree::Group(_)) | None => String::new(),
            Some(token) => token.to_string(),
        };
        for (index, token) in tokens.iter().enumerate() {
            let [third, second] = [2, 1].map(|back| word(index.wrapping_sub(back)));
            let is_use = second == "use";
            let is_in_path = third == ":" && second == ":";
            match token {
                TokenTree::Group(_) if is_in_path => {}
                TokenTree::Group(body) if third == "mod" => {
                    self.add_tokens(&join(module, &second), body.stream());
                }
                TokenTree::Group(group) => self.add_tokens(module, group.stream()),
                _ if is_use || !is_in_path && matches!(&*word(index), "crate" | "super") => {
                    for path in leaves(module.into(), &tokens[index..]) {
                        let alias = join(module, path.rsplit("::").next().unwrap());
                        self.aliases.extend(is_use.then(|| (alias, path.clone())));
                        self.paths.push((module.into(), path));
                    }
                }
                _ => {}
            }
        }
    }

    /// Where `path` leads once every re-export in it has been followed.
    fn resolve(&self, path: &str) -> String {
        path.split("::").fold(String::new(), |parent, name| {
            let path = join(&parent, name);
            // An import from a crate of the same name, as in `use smallvec::smallvec`, ends here.
            let target = self.aliases.get(&path).filter(|target| !target.starts_with(&path));
            target.map_or(path.clone(), |target| self.resolve(target))
        })
    }

    fn breaches(&self, layers: &[&str]) -> Vec<String> {
        let breach = |(module, path): &(String, String)| {
            let path = self.resolve(path);
            let (from, to) = (layer_of(layers, module)?, layer_of(layers, &path)?);
            (from != to && from.0 <= to.0).then(|| format!("{module} imports {path}"))
        };
        self.paths.iter().filter_map(breach).collect()
    }
}

/// The height of the layer that `path` lies in, and the name there that covers it.
fn layer_of<'a>(layers: &[&'a str], path: &str) -> Option<(usize, &'a str)> {
    let names = |(height, layer): (usize, &&'a str)| layer.split(' ').map(move |n| (height, n));
    let covers = |name: &str| format!("{path}::").starts_with(&format!("{name}::"));
    let found = layers.iter().enumerate().flat_map(names).filter(|(_, name)| covers(name));
    found.max_by_key(|(_, name)| name.len())
}

fn library() -> Imports {
    let mut imports = Imports::default();
    imports.add_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "");
    imports
}

#[test]
fn imports_run_one_way() {
    let imports = library();
    let all = INNER_LAYERS.iter().chain([&LAYERS]);
    let breaches: Vec<_> = all.flat_map(|layers| imports.breaches(layers)).collect();
    assert!(breaches.is_empty(), "against the layers:\n{}", breaches.join("\n"));
}

#[test]
fn the_pool_knows_no_particular_backing() {
    let imports = library();
    let pool = layer_of(LAYERS, "config")..=layer_of(LAYERS, "host");
    let is_in_pool = |module| pool.contains(&layer_of(LAYERS, module));
    for (module, path) in imports.paths.iter().filter(|(module, _)| is_in_pool(module)) {
        let backing = layer_of(&["backing::cuda backing::sim"], &imports.resolve(path));
        assert_eq!(backing, None, "{module} imports {path}");
    }
}

#[test]
fn every_module_has_a_layer_and_every_layer_its_modules() {
    let imports = library();
    let modules = || imports.paths.iter().map(|(module, _)| module).filter(|m| !m.is_empty());
    for module in modules() {
        assert!(layer_of(LAYERS, module).is_some(), "{module} is in no layer");
    }
    let layers = INNER_LAYERS.iter().copied().flatten().chain(LAYERS);
    for name in layers.flat_map(|layer| layer.split(' ')) {
        assert!(modules().any(|module| layer_of(&[name], module).is_some()), "{name} is gone");
    }
}

#[test]
fn an_import_from_above_is_found_however_it_is_written() {
    let breaches = |code| {
        let mut imports = Imports::default();
        imports.add_text("", "pub use pool::{Buffer, Pool};");
        imports.add_text("cache::page", code);
        imports.breaches(LAYERS)
    };
    for code in [
        "use crate::pool::Pool;",
        "use crate::{heap::Heap, pool::{Pool}};",
        "use crate::Pool;",
        "use super::super::pool::Pool;",
        "fn f(pool: &crate::pool::Pool) {}",
        "fn f() { g!($crate::Pool); }",
    ] {
        assert_eq!(breaches(code), ["cache::page imports pool::Pool"], "{code}");
    }
    let allowed = "/// [`crate::Pool`]\nuse crate::heap::Heap; mod tests { use super::super::*; }";
    assert_eq!(breaches(allowed), [""; 0]);
}
