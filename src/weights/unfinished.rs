//! Large files that appear whole or not at all.
//!
//! Each is written under a name of its own beside its place, and locked meanwhile. The lock ends with the process, so
//! an unfinished file that can be locked is one whose writer was killed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::files::{file_name, folder_of};

const SUFFIX: &str = ".redraft-partial";

/// Dropping it removes the file.
pub(super) struct Unfinished {
    file: NamedTempFile,
    path: PathBuf,
}

impl Unfinished {
    /// Only its owner may read a private file. Any other gets the usual permissions.
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub fn begin(path: &Path, is_private: bool) -> io::Result<Self> {
        let (prefix, mut builder) = (format!("{}.", file_name(path)), tempfile::Builder::new());
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(if is_private { 0o600 } else { 0o666 }));
        let file = builder.prefix(&prefix).suffix(SUFFIX).tempfile_in(folder_of(path))?;
        // Where a file system has no locks, `sweep` cannot lock the file either, and leaves it.
        let _ = file.as_file().lock();
        Ok(Self { file, path: path.into() })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Puts the file in its place. Whoever has the one that was there open goes on reading that.
    pub fn finish(self) -> io::Result<File> {
        let file = self.file.persist(self.path)?;
        let _ = file.unlock();
        Ok(file)
    }
}

/// Removes what killed writers have left of the files that are `wanted` by name. Gives the names of those among them
/// that are being written.
pub(super) fn sweep(folder: &Path, wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let mut busy = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let (path, own_name) = (entry.path(), file_name(&entry.path()));
        let name = own_name.strip_suffix(SUFFIX).and_then(|rest| rest.rsplit_once('.')).map(|(name, _)| name);
        let Some(name) = name.filter(|name| wanted(name) && path.is_file()) else { continue };
        match File::options().write(true).open(&path).map(|file| file.try_lock()) {
            Ok(Ok(())) => drop(fs::remove_file(&path)),
            Ok(Err(TryLockError::WouldBlock)) => busy.push(name.into()),
            _ => {}
        }
    }
    busy
}
