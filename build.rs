//! Fingerprints the kernels and the reading of weights, so that one build neither pairs with a worker of another, nor
//! uses what that has computed and saved.

use std::io;
use std::path::{Path, PathBuf};

/// What the operations mean, and how each backend computes them.
const KERNELS: [&str; 4] =
    ["src/backend/op.rs", "src/backend/cpu", "src/backend/vulkan/lower", "shaders/spirv/sources.hash"];

fn read_all(path: &Path) -> io::Result<Vec<u8>> {
    if path.is_file() {
        return std::fs::read(path);
    }
    let mut paths: Vec<PathBuf> = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    paths.retain(|path| path.is_dir() || path.extension().is_some_and(|extension| extension == "rs"));
    paths.sort();
    Ok(paths.iter().map(|path| read_all(path)).collect::<io::Result<Vec<_>>>()?.concat())
}

fn fingerprint(variable: &str, paths: &[&str]) -> io::Result<()> {
    // FNV-1a, since the standard hasher may differ between compilers. Line ends differ between checkouts.
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for path in paths {
        println!("cargo::rerun-if-changed={path}");
        for byte in read_all(Path::new(path))?.into_iter().filter(|&byte| byte != b'\r') {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    println!("cargo::rustc-env={variable}={hash:016x}");
    Ok(())
}

fn main() -> io::Result<()> {
    fingerprint("REDRAFT_KERNELS", &KERNELS)?;
    fingerprint("REDRAFT_WEIGHTS", &["src/weights"])
}
