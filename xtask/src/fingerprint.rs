//! A hash of the shaders' sources. A test compares it with the one that was saved beside the SPIR-V.

use std::path::{Path, PathBuf};
use std::{fs, io};

pub const FILE: &str = "spirv/sources.hash";

/// The files of `folder` with this extension, by name.
pub fn sources(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|own| own == extension));
    paths.sort();
    Ok(paths)
}

/// FNV-1a, without carriage returns: a checkout may have changed the line ends.
pub fn of(shaders: &Path) -> io::Result<String> {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for path in [sources(shaders, "comp")?, sources(&shaders.join("include"), "glsl")?].concat() {
        for byte in fs::read(path)?.into_iter().filter(|&byte| byte != b'\r') {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    Ok(format!("{hash:016x}"))
}
