//! Imports point down the table in docs/architecture.md, never up.

use std::path::{Path, PathBuf};

const ROOMS: [&str; 14] = [
    "cli",
    "server",
    "worker",
    "engine",
    "remote",
    "speculate",
    "draft",
    "constraint",
    "sampling",
    "model",
    "backend",
    "weights",
    "text",
    "images",
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|file| file.extension().is_some_and(|extension| extension == "rs")).collect()
}

fn code(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// The first name of each path that continues `prefix`, those in a group included.
fn names_after<'a>(prefix: &str, code: &'a str) -> Vec<&'a str> {
    let name = |text: &'a str| text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    let mut names = Vec::new();
    for rest in code.split(prefix).skip(1) {
        names.push(name(rest));
        let mut depth = 0;
        for (at, character) in rest.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match character {
                _ if depth == 0 => break,
                '{' | ',' if depth == 1 => names.push(name(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn grouped_imports_are_seen() {
    let code = "use crate::{Error, engine::{a, b}, model};\nlet x = crate::text::f(1, y);";
    assert_eq!(names_after("crate::", code), ["Error", "engine", "model", "text"]);
}

#[test]
fn imports_point_down() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library = code(&root.join("lib.rs"));
    for (level, room) in ROOMS.iter().enumerate() {
        // The rooms above, and what the library exports from them.
        let exports = ROOMS[..level].iter().flat_map(|above| names_after(&format!("pub use {above}::"), &library));
        let mut forbidden: Vec<&str> = exports.chain(ROOMS[..level].iter().copied()).collect();
        if matches!(*room, "cli" | "server") {
            // The command line and the server use only what the library exports.
            forbidden.extend(&ROOMS[2..]);
        }
        if *room == "cli" {
            forbidden.retain(|name| !names_after("pub mod ", &library).contains(name));
        }
        let files = sources(&root.join(room));
        assert!(!files.is_empty());
        // A room's tests may drive the whole engine.
        let is_test =
            |file: &PathBuf| file.strip_prefix(&root).unwrap().with_extension("").iter().any(|part| part == "tests");
        for file in files.into_iter().filter(|file| !is_test(file)) {
            // The command line knows the crate by its name.
            let code = code(&file).replace("redraft::", "crate::");
            let upward = names_after("crate::", &code).into_iter().find(|name| forbidden.contains(name));
            assert_eq!(upward, None, "{} imports from a room that it must not", file.display());
        }
    }
}

#[test]
fn the_model_names_no_kind_of_drafter() {
    for file in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/model")) {
        let text = std::fs::read_to_string(&file).unwrap().to_lowercase();
        assert_eq!(
            ["dflash", "dspark", "mtp"].into_iter().find(|name| text.contains(name)),
            None,
            "{}",
            file.display()
        );
    }
}
