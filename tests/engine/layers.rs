//! Imports point down the table in docs/architecture.md, never up.

use std::path::{Path, PathBuf};

const ROOMS: [&str; 8] = ["cli", "server", "engine", "speculate", "model", "backend", "weights", "text"];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn imports_point_down() {
    for (level, room) in ROOMS.iter().enumerate() {
        let files = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(room));
        assert!(!files.is_empty());
        // The command line and the server use the public API alone.
        let forbidden = ROOMS.iter().enumerate().filter(|&(other, _)| other < level || (level < 2 && other >= 2));
        for file in files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "rs")) {
            let text = std::fs::read_to_string(file).unwrap();
            let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for (_, other) in forbidden.clone() {
                assert!(!code.contains(&format!("crate::{other}::")), "{} imports from {other}", file.display());
            }
        }
    }
}
