//! Checks that each module imports only the modules that come before it, in both crates and among
//! the adapters. Test code may import what it likes. The source must be formatted by rustfmt.

use std::{iter::Peekable, path::Path, str::SplitWhitespace};

#[expect(clippy::disallowed_methods, reason = "this test reads the source")]
fn read(file: &Path) -> Option<String> {
    std::fs::read_to_string(file).ok()
}

/// The name in a line such as `pub mod name;`.
fn declared_module(line: &str) -> Option<&str> {
    line.strip_suffix(';')?.split("mod ").nth(1)
}

/// `source` without its comment lines, and without the items that are compiled only for tests.
fn production_code(source: &str) -> String {
    let mut code = String::new();
    let mut lines = source.lines().filter(|line| !line.trim().starts_with("//"));
    while let Some(line) = lines.next() {
        if let Some((indent, "test)]")) = line.split_once("#[cfg(") {
            // The item ends on the first line at its own indentation that closes something.
            let is_nested = |line: &str| line.starts_with(&format!("{indent} "));
            lines.find(|line| !is_nested(line) && line.ends_with([';', '}', ',']));
        } else {
            code.extend([line, "\n"]);
        }
    }
    code
}

/// Reads one path and appends it to `path`. `a::{b, c}` gives both `a::b` and `a::c`.
fn expand<'a>(
    tokens: &mut Peekable<SplitWhitespace<'a>>,
    mut path: Vec<&'a str>,
) -> Vec<Vec<&'a str>> {
    while tokens.next_if_eq(&"::").is_some() {
        match tokens.next() {
            Some("super") => path.truncate(path.len().saturating_sub(1)),
            Some("{") => {
                let mut paths = Vec::new();
                while let Some(token) = tokens.next().filter(|token| *token != "}") {
                    paths.extend(expand(tokens, [&path[..], &[token]].concat()));
                }
                return paths;
            }
            name => path.extend(name),
        }
    }
    vec![path]
}

/// The modules that `code`, in `module`, imports against `order`. The order is that of the children
/// of the first `depth` segments of `module`.
fn upward_imports(code: &str, module: &[&str], depth: usize, order: &[&str]) -> Vec<String> {
    let own = order.iter().position(|name| *name == module[depth]);
    let later = &order[own.expect("each module has a place in the order") + 1..];
    let is_separator = |c: char| !c.is_alphanumeric() && !"_:{}".contains(c);
    let spaced = code.replace(is_separator, " ").replace("::", " :: ");
    let spaced = spaced.replace('{', " { ").replace('}', " } ");
    let mut tokens = spaced.split_whitespace().peekable();
    let mut paths = Vec::new();
    while let Some(token) = tokens.next() {
        match token {
            "crate" => paths.extend(expand(&mut tokens, Vec::new())),
            "super" => paths.extend(expand(&mut tokens, module[..module.len() - 1].to_vec())),
            _ => {}
        }
    }
    paths.retain(|path| path.starts_with(&module[..depth]));
    paths.retain(|path| path.get(depth).is_some_and(|name| later.contains(name)));
    paths.iter().map(|path| path.join("::")).collect()
}

/// Checks `module`, of the crate in the folder `root`, and all the modules inside it.
fn check(root: &Path, module: &[&str], depth: usize, order: &[&str]) {
    let stem = root.join(module.join("/"));
    let source = read(&stem.with_extension("rs")).or_else(|| read(&stem.join("mod.rs")));
    let code = production_code(&source.expect("each module has a file"));
    let upward = upward_imports(&code, module, depth, order);
    assert!(upward.is_empty(), "{module:?} may not import {upward:?}");
    for child in code.lines().filter_map(declared_module) {
        check(root, &[module, &[child]].concat(), depth, order);
    }
}

#[test]
fn modules_import_only_those_before_them() {
    let core = Path::new(env!("CARGO_MANIFEST_DIR"));
    let src = core.parent().unwrap();
    for (root, file, parent) in [
        (core, "lib.rs", &[][..]),
        (src, "lib.rs", &[]),
        (src, "adapters/mod.rs", &["adapters"]),
    ] {
        let code = production_code(&read(&root.join(file)).unwrap());
        let order: Vec<_> = code.lines().filter_map(declared_module).collect();
        assert!(order.len() > 1, "{file} declares its modules");
        for name in &order {
            check(root, &[parent, &[name]].concat(), parent.len(), &order);
        }
    }
}

#[test]
fn an_upward_import_is_found_in_any_spelling() {
    let sample = "\
use crate::{low::{high, A}, high::{B, c::D}};
// crate::high::InComment
#[cfg(test)]
fn fixture() {
    crate::high::in_test();
}
fn f() { crate::high::inline(super::high::Sibling, super::super::high::E) }";
    let found = upward_imports(
        &production_code(sample),
        &["mid", "file"],
        0,
        &["low", "mid", "high"],
    );
    assert_eq!(found, ["high::B", "high::c::D", "high::inline", "high::E"]);
}
