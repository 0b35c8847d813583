//! No folder of `src/` imports from one above it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::common;

/// Lowest first. A folder may import from its own level and those before it.
const LEVELS: &[&[&str]] = &[
    &["difference"],
    &["acl"],
    &["checkpoint"],
    &["error"],
    &["group", "tuner"],
    &["weights"],
    &["layers"],
    &["model"],
    &["executor"],
    &["reply"],
    &["engine"],
    &["serve", "validate", "plan", "bench", "doctor"],
];

/// Imports that point down and are still wrong: reading files needs no device, and a group knows no model.
const APART: &[(&str, &str)] = &[("checkpoint", "acl"), ("group", "checkpoint")];

fn level(folder: &str) -> usize {
    let level = LEVELS.iter().position(|level| level.contains(&folder));
    level.unwrap_or_else(|| panic!("give `{folder}` its place in LEVELS"))
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| rust_files(&entry.unwrap().path())).collect();
    }
    Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then(|| path.into()))
}

/// The source without its comments, whose links may point anywhere.
fn code(path: &Path) -> String {
    let source = fs::read_to_string(path).unwrap();
    source.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The first name of each path in the tree that `text` starts with: `a` and `d` of `{a::{b, c}, d}`.
fn first_names(text: &str) -> Vec<&str> {
    let (mut names, mut depth) = (vec![first_word(text)], 0);
    for (at, c) in text.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => names.push(first_word(&text[at + 1..])),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn no_folder_imports_from_one_above_it() {
    let src = common::repository_path("src");
    let lib = code(&src.join("lib.rs"));
    let mut folder_of = BTreeMap::new();
    for (folder, names) in lib.split("pub use ").skip(1).map(|rest| rest.split_once("::").unwrap()) {
        folder_of.extend(first_names(names).into_iter().map(|name| (name, folder)));
    }

    let (mut imports, mut breaches) = (0, Vec::new());
    for path in rust_files(&src) {
        let module = path.strip_prefix(&src).unwrap().with_extension("");
        let module: Vec<_> = module.iter().map(|part| part.to_str().unwrap()).filter(|&part| part != "mod").collect();
        // The command is a crate of its own, so the compiler keeps it on top.
        let (from, code) = (module[0], code(&path));
        if from == "lib" || from == "bin" {
            continue;
        }
        let climb_to_root = format!("\nuse {}", "super::".repeat(module.len()));
        let from_root = code.split("crate::").skip(1).chain(code.split(&climb_to_root).skip(1));
        for name in from_root.flat_map(first_names) {
            let to = folder_of.get(name).copied().unwrap_or(name);
            imports += 1;
            if level(to) > level(from) || APART.contains(&(from, to)) {
                breaches.push(format!("{} imports crate::{name}", path.display()));
            }
        }
    }
    assert!(imports > 100, "only {imports} imports were found");
    assert!(breaches.is_empty(), "\n{}", breaches.join("\n"));
}
