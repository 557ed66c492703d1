//! The store in which the Python client keeps large files for all repositories of a cache.
//!
//! A repository's blob is then a link to `blobs/XX/HASH`, and `HASH.refs` lists such links, by their paths in the cache.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// The file that marks the store, and what it holds in the layout that is known here.
const MARKER: (&str, &str) = (".huggingface-shared-blobs", "1\n");

pub(super) struct SharedBlob {
    cache: PathBuf,
    path: PathBuf,
}

impl SharedBlob {
    /// The file of the `cache`'s store that a repository's `blob` links to, if it links to one.
    pub fn behind(blob: &Path, cache: &Path) -> Option<Self> {
        let (path, store) = (blob.canonicalize().ok()?, cache.canonicalize().ok()?.join("blobs"));
        let is_known = fs::read_to_string(store.join(MARKER.0)).ok()? == MARKER.1;
        (is_known && path.parent()?.parent()? == store).then(|| Self { cache: cache.into(), path })
    }

    /// Removes it, if it is certain that no link is left. Gives the bytes freed.
    pub fn remove_if_unused(&self) -> Option<u64> {
        // The client holds this lock while it adds a link.
        let lock = File::options().append(true).create(true).open(self.path.with_extension("lock")).ok()?;
        lock.try_lock().ok()?;
        let links = self.path.with_extension("refs");
        let may_lead_here = |link: &str| match self.cache.join(link).canonicalize() {
            Ok(target) => target == self.path,
            Err(cause) => cause.kind() != ErrorKind::NotFound,
        };
        if fs::read_to_string(&links).ok()?.lines().any(may_lead_here) {
            return None;
        }
        let bytes = self.path.metadata().ok()?.len();
        fs::remove_file(&self.path).and_then(|()| fs::remove_file(links)).ok().map(|()| bytes)
    }
}
