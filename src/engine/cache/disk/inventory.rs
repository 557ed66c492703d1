//! A cache folder as its owner sees it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::folder::{Folder, StoredFile};
use super::names::{Content, Partition};
use crate::draft::Scope;
use crate::error::error;
use crate::{Error, Result};

/// Lists and clears a folder that was given to [`EngineBuilder::cache_dir`](crate::EngineBuilder::cache_dir). Engines may
/// be using it meanwhile.
///
/// ```
/// use redraft::{CacheDir, Engine, Message, Request};
///
/// let folder = tempfile::tempdir()?;
/// let ask = || {
///     let engine = Engine::demo().cache_dir(&folder).build()?;
///     engine.generate(Request::chat([Message::user("Tell a story about Ada the fox in the forest.")]))
/// };
/// assert_eq!(ask()?.stats.cached_tokens, 0);
/// assert!(ask()?.stats.cached_tokens > 0);
///
/// let cache = CacheDir::new(&folder);
/// assert!(cache.list()?.iter().any(|entry| entry.longest_prefix > 0));
/// cache.clear()?;
/// assert!(cache.list()?.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct CacheDir(PathBuf);

/// What a [`CacheDir`] holds for one scope: the checkpoints of one model on one device, or the lessons of one vocabulary.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheDirEntry {
    /// The name of the model that used it last.
    pub model: String,
    /// A hash of the requests' [`cache_salt`](crate::Request::cache_salt), or `None` for those without one.
    pub scope: Option<String>,
    /// The tokens of the longest prefix; 0 if it has lessons.
    pub longest_prefix: usize,
    /// The replies that later ones may draft from.
    pub lessons: usize,
    /// Its size on disk.
    pub bytes: u64,
    /// When it was last read or written.
    pub last_used: SystemTime,
}

impl CacheDir {
    /// It creates nothing.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().into())
    }

    /// What the folder holds, the last used first.
    pub fn list(&self) -> Result<Vec<CacheDirEntry>> {
        let (folder, partitions) = self.partitions()?;
        let mut entries: Vec<_> = partitions.into_iter().filter_map(|partition| describe(&folder, partition)).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        Ok(entries)
    }

    /// Deletes all that engines have saved there, and nothing else. Returns the bytes that it took.
    pub fn clear(&self) -> Result<u64> {
        let (folder, partitions) = self.partitions()?;
        let files = partitions.into_iter().flat_map(|partition| folder.files_of(partition));
        let removed = files.map(|file| folder.remove(file.partition, file.name).map(|()| file.bytes));
        removed.sum::<io::Result<u64>>().map_err(|cause| self.failure("clear", cause))
    }

    fn partitions(&self) -> Result<(Folder, Vec<Partition>)> {
        let folder = Folder::new(&self.0)?;
        match folder.partitions() {
            Ok(partitions) => Ok((folder, partitions)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && self.0.is_dir() => Ok((folder, Vec::new())),
            Err(cause) => Err(self.failure("read", cause)),
        }
    }

    fn failure(&self, verb: &str, cause: io::Error) -> Error {
        error!(InvalidInput, "cannot {verb} the cache in {}: {cause}", self.0.display())
    }
}

fn describe(folder: &Folder, partition: Partition) -> Option<CacheDirEntry> {
    let files = folder.files_of(partition);
    let latest = files.iter().max_by_key(|file| (file.name.content != Content::Unfinished, file.used))?;
    let is_block = |file: &&StoredFile| matches!(file.name.content, Content::Block(_));
    Some(CacheDirEntry {
        model: folder.label(partition, latest.name).unwrap_or_default(),
        scope: (partition.scope != Scope::of(None).digest).then(|| format!("{:032x}", partition.scope)),
        longest_prefix: files.iter().filter(is_block).map(|file| file.name.tokens).max().unwrap_or(0),
        lessons: files.iter().filter(|file| file.name.content == Content::Lesson).count(),
        bytes: files.iter().map(|file| file.bytes).sum(),
        last_used: latest.used,
    })
}
