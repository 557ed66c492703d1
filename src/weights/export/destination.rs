//! The place of a new GGUF file, which gets it whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use super::Export;
use crate::error::{Error, Result, ensure, error};
use crate::weights::TargetWeights;
use crate::weights::files::{file_name, folder_of};
use crate::weights::unfinished::{self, Unfinished};

pub(crate) struct Destination {
    path: PathBuf,
    file: Unfinished,
}

impl Destination {
    /// Refuses a place that cannot be written, before any work is done. Only a GGUF file or an empty one is replaced,
    /// so a slip cannot cost a checkpoint, a config or an adapter.
    pub fn new(path: &Path) -> Result<Self> {
        let (shown, name) = (path.display(), file_name(path));
        let is_folder = path.is_dir() || name.is_empty() || !path.to_string_lossy().ends_with(&name);
        ensure!(!is_folder, InvalidInput, "{shown} is a folder; name the file to write");
        // A rename would replace the link, and following it could overwrite a blob in the hub's cache.
        ensure!(!path.is_symlink(), InvalidInput, "{shown} is a link; name a file to write");
        let is_protected = path.metadata().is_ok_and(|file| file.permissions().readonly());
        ensure!(!is_protected, InvalidInput, "{shown} is read-only, so it is not replaced");
        ensure!(
            !path.exists() || is_replaceable(path),
            InvalidInput,
            "{shown} exists and is no GGUF file, so it is not replaced"
        );
        unfinished::sweep(folder_of(path), |_| true);
        let file = Unfinished::begin(path, false).map_err(|cause| unwritable(path, cause))?;
        Ok(Self { path: path.into(), file })
    }

    /// Refuses to replace one of the files that `target` is read from, by whatever name.
    pub fn ensure_apart_from(&self, target: &TargetWeights) -> Result<()> {
        let Ok(own) = fs::canonicalize(&self.path) else { return Ok(()) };
        let files = target.checkpoint()?.files();
        let is_source = files.iter().any(|file| fs::canonicalize(&file.path).is_ok_and(|source| source == own));
        ensure!(!is_source, InvalidInput, "{} is the model's own file; name another to write", self.path.display());
        Ok(())
    }

    /// `progress` gets the bytes done and the bytes in all.
    pub fn write(self, export: Export, threads: Option<usize>, progress: &dyn Fn(u64, u64)) -> Result<()> {
        let mut out = BufWriter::new(self.file.file());
        let written = export.write(&mut out, threads, progress).and_then(|()| out.flush());
        drop(out);
        let written = written.and_then(|()| self.file.file().sync_all()).and_then(|()| self.file.finish());
        written.map(drop).map_err(|cause| unwritable(&self.path, cause))
    }
}

fn is_replaceable(path: &Path) -> bool {
    let mut start = Vec::new();
    // Opening a pipe would wait for ever.
    path.is_file()
        && File::open(path).and_then(|file| file.take(4).read_to_end(&mut start)).is_ok()
        && matches!(&start[..], b"" | b"GGUF")
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    // The cause may go on to name the unfinished file, which the user never sees.
    let reason = cause.to_string();
    let reason = reason.split(" at path ").next().unwrap_or_default();
    error!(Load, "{} cannot be written: {reason}", path.display()).caused_by(cause)
}
