//! Holds the source to the layers of docs/architecture.md. Test code may import what it likes.

use std::{
    fs,
    iter::Peekable,
    path::{Path, PathBuf},
    vec,
};

use proc_macro2::{Delimiter, Spacing, TokenStream, TokenTree};

/// These may import each other, and nothing else of this crate.
const CORE: &str = "manifest observed remembered plan rollout analysis routing render status model layout";

/// From the bottom up. Each may import the core, and the modules before it.
const AROUND_THE_CORE: [&str; 5] = [
    "causes clock machine missing secret_file serve statuses",
    "source store docker envoy probe webhook",
    "acme fleet discovery backend_api",
    "controller",
    "doctor web cli",
];

/// The dependencies that the core may use.
const PURE_CRATES: &str = "anstyle base64 hex humantime ipnet minijinja parking_lot regex_syntax saphyr_parser schemars \
                           serde serde_json serde_yaml sha2 shlex strsim thiserror unicode_width url";
const IMPURE_STD: &str = "env fs io os process thread";
/// The impure parts of `std::time`, `std::net`, `std::path`, `std::hash` and the prelude.
const IMPURE_WORDS: &str = "Instant SystemTime UNIX_EPOCH TcpListener TcpStream UdpSocket ToSocketAddrs \
                            to_socket_addrs canonicalize exists try_exists is_dir is_file is_symlink metadata \
                            symlink_metadata read_dir read_link RandomState async await print println eprint \
                            eprintln dbg";

fn has(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// 0 for the core.
fn height(module: &str) -> usize {
    if has(CORE, module) {
        return 0;
    }
    let mut outer = AROUND_THE_CORE.iter().flat_map(|layer| layer.split(' '));
    1 + outer.position(|listed| listed == module).unwrap_or_else(|| panic!("give `{module}` a layer"))
}

/// The paths in `source` that the module at `place`, such as `["plan", "service"]`, may not use.
fn trespasses(place: &[String], source: &str) -> Vec<String> {
    let own_height = height(&place[0]);
    let is_dependency = |name: &str| {
        let lines =
            include_str!("../Cargo.toml").lines().skip_while(|line| *line != "[dependencies]").skip(1);
        let mut entries =
            lines.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once(" = "));
        entries.any(|(key, _)| key.replace('-', "_") == name)
    };
    let is_impure = |path: &[&str]| match path {
        ["std", module, ..] if has(IMPURE_STD, module) => true,
        ["std", "path", "absolute"] => true,
        [root, _, ..] if is_dependency(root) && !has(PURE_CRATES, root) => true,
        _ => path.iter().any(|word| has(IMPURE_WORDS, word)),
    };
    let points_up = |path: &[&str]| {
        let reaches_root = path.iter().take_while(|word| **word == "super").count() == place.len();
        let module =
            if path[0] == "crate" { path.get(1) } else { path.get(place.len()).filter(|_| reaches_root) };
        module.is_some_and(|module| height(module) > own_height)
    };
    paths(without_tests(&tokens(source)))
        .into_iter()
        .filter(|path| points_up(path) || (own_height == 0 && is_impure(path)))
        .map(|path| path.join("::"))
        .collect()
}

/// Words, literals, `::` and single signs, without the comments.
fn tokens(source: &str) -> Vec<String> {
    fn flatten(stream: TokenStream, tokens: &mut Vec<String>) {
        let mut trees = stream.into_iter();
        while let Some(tree) = trees.next() {
            match tree {
                TokenTree::Group(group) => {
                    let [open, close] = match group.delimiter() {
                        Delimiter::Brace => ["{", "}"],
                        Delimiter::Bracket => ["[", "]"],
                        Delimiter::Parenthesis | Delimiter::None => ["(", ")"],
                    };
                    tokens.push(open.to_owned());
                    flatten(group.stream(), tokens);
                    tokens.push(close.to_owned());
                }
                TokenTree::Punct(sign) if sign.as_char() == ':' && sign.spacing() == Spacing::Joint => {
                    tokens.push(format!(":{}", trees.next().unwrap()));
                }
                other => tokens.push(other.to_string()),
            }
        }
    }
    let mut tokens = Vec::new();
    flatten(source.parse().unwrap(), &mut tokens);
    tokens
}

fn without_tests(tokens: &[String]) -> Vec<&str> {
    let tokens: Vec<_> = tokens.iter().map(String::as_str).collect();
    const MARKS: [&[&str]; 2] = [&["#", "[", "cfg", "(", "test", ")", "]"], &["#", "[", "test", "]"]];
    let (mut kept, mut depth_in_test) = (Vec::new(), None);
    for (index, token) in tokens.iter().copied().enumerate() {
        depth_in_test = match (depth_in_test, token) {
            (None, _) if MARKS.iter().any(|mark| tokens[index..].starts_with(mark)) => Some(0),
            (None, _) => {
                kept.push(token);
                None
            }
            (Some(0), ";") | (Some(0 | 1), "}") => None,
            (Some(depth), "{" | "(" | "[") => Some(depth + 1),
            (Some(depth), "}" | ")" | "]") => Some(depth - 1),
            (depth, _) => depth,
        };
    }
    kept
}

/// Every path, with `a::{b, c}` spelt out. A token on its own is a path too.
fn paths(tokens: Vec<&str>) -> Vec<Vec<&str>> {
    fn follow<'a>(
        tokens: &mut Peekable<vec::IntoIter<&'a str>>,
        mut path: Vec<&'a str>,
    ) -> Vec<Vec<&'a str>> {
        if !path.is_empty() && tokens.next_if_eq(&"{").is_some() {
            let mut branches = Vec::new();
            while tokens.next_if_eq(&"}").is_none() {
                branches.extend(follow(tokens, path.clone()));
                while tokens.next_if(|token| ![",", "}"].contains(token)).is_some() {}
                tokens.next_if_eq(&",");
            }
            return branches;
        }
        path.extend(tokens.next());
        if tokens.next_if_eq(&"::").is_some() { follow(tokens, path) } else { vec![path] }
    }
    let (mut tokens, mut paths) = (tokens.into_iter().peekable(), Vec::new());
    while tokens.peek().is_some() {
        paths.extend(follow(&mut tokens, Vec::new()));
    }
    paths
}

/// The place and the file of each module under `file`.
fn modules(place: &[String], file: &Path) -> Vec<(Vec<String>, PathBuf)> {
    let (source, mut found) = (fs::read_to_string(file).unwrap(), Vec::new());
    for declaration in without_tests(&tokens(&source)).windows(3) {
        let ["mod", name, ";"] = declaration else { continue };
        let place = [place, &[(*name).to_owned()]].concat();
        let stem = Path::new("src").join(place.join("/"));
        let file =
            Some(stem.with_extension("rs")).filter(|file| file.exists()).unwrap_or(stem.join("mod.rs"));
        found.extend(modules(&place, &file));
        found.push((place, file));
    }
    found
}

#[test]
fn the_core_is_pure_and_imports_point_down() {
    let modules = modules(&[], Path::new("src/lib.rs"));
    assert!(modules.iter().any(|(_, file)| file.ends_with("plan/service/lanes.rs")), "modules were missed");
    let mut faults = Vec::new();
    for (place, file) in modules {
        let paths = trespasses(&place, &fs::read_to_string(&file).unwrap());
        faults.extend(paths.iter().map(|path| format!("{} uses {path}", file.display())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_kind_of_trespass_is_found() {
    for (module, source, expected) in [
        ("plan", "use std::{fmt, fs::{self, File}};", "std::fs::self std::fs::File"),
        ("plan", "use std::time::{Duration, Instant as Tick};", "std::time::Instant"),
        ("plan", "use std::net::{SocketAddr, TcpStream};", "std::net::TcpStream"),
        ("plan", "async fn f(path: &Path) { path.exists() }", "async exists"),
        ("plan", "fn f<'a>(_: &'a str) { ('\"', '\\'', \"\\\\\", fastrand::u8(..)) }", "fastrand::u8"),
        ("plan", "use crate::{clock, routing::File};", "crate::clock"),
        ("plan service", "use super::{pass::Pass, super::docker};", "super::super::docker"),
        ("plan", "#[cfg(test)] mod tests { use std::fs; } use tokio::sync;", "tokio::sync"),
        ("plan", "// std::fs\nconst A: [&str; 2] = [\"std::fs\", r#\"\" std::fs \"\"#];", ""),
        ("docker", "use {std::fs, crate::{clock, controller::Survey}};", "crate::controller::Survey"),
        ("controller", "fn f() { crate::cli::main() }", "crate::cli::main"),
    ] {
        let place: Vec<_> = module.split(' ').map(str::to_owned).collect();
        assert_eq!(trespasses(&place, source).join(" "), expected, "{source}");
    }
}

#[test]
fn the_library_exports_only_the_entry_point() {
    let exports: Vec<_> = include_str!("lib.rs").lines().filter(|line| line.starts_with("pub ")).collect();
    assert_eq!(exports, ["pub use cli::main;"]);
}
