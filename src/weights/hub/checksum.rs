//! The hashes by which the hub names files: SHA-256 for large ones, and Git's for small ones.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// Reading this much takes long enough to need a word.
const LARGE_BYTES: u64 = 1 << 30;

/// Takes a file's bytes in order.
pub(super) struct Checksum<'a> {
    expected: &'a str,
    size: u64,
    /// Some mirrors name files in other ways, and then only the size can be checked.
    context: Option<Context>,
    pub done: u64,
}

impl<'a> Checksum<'a> {
    pub fn is_sha256(hash: &str) -> bool {
        is_hex(hash, 64)
    }

    pub fn new(expected: &'a str, size: u64) -> Self {
        let git = || {
            let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            context.update(format!("blob {size}\0").as_bytes());
            context
        };
        let context = Self::is_sha256(expected).then(|| Context::new(&SHA256));
        Self { expected, size, context: context.or_else(|| is_hex(expected, 40).then(git)), done: 0 }
    }

    pub fn restart(&mut self) {
        *self = Self::new(self.expected, self.size);
    }

    /// Takes all that `file` has left.
    pub fn read(&mut self, file: impl Read) -> io::Result<()> {
        io::copy(&mut BufReader::with_capacity(1 << 20, file), self).map(drop)
    }

    pub fn holds(&self) -> bool {
        let hex =
            |context: Context| context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        self.done == self.size && self.context.clone().is_none_or(|it| hex(it).eq_ignore_ascii_case(self.expected))
    }

    pub fn holds_for(path: &Path, expected: &str) -> bool {
        let check = |file: File| {
            let mut checksum = Checksum::new(expected, file.metadata()?.len());
            if checksum.size >= LARGE_BYTES {
                tracing::warn!("reading {} to check its hash", path.display());
            }
            checksum.read(file).map(|()| checksum.holds())
        };
        File::open(path).and_then(check).unwrap_or(false)
    }
}

impl Write for Checksum<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.context.iter_mut().for_each(|context| context.update(bytes));
        self.done += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
