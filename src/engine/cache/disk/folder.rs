//! A cache folder: who may read it, what is in it, and what gives way when it is full.
//!
//! The files are the only record, and each stands alone. So processes share a folder without a lock.

use std::cmp::Reverse;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::names::{Content, FileName, Partition};
use crate::Result;
use crate::error::error;

/// The subfolder of this version of the format.
const VERSION: &str = "redraft-v1";
/// The most that lessons take, which is more than the look-ups' tables hold.
pub(super) const LESSON_BYTES: u64 = 16 << 20;
/// An unfinished file of this age has lost its writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub(super) struct Folder(PathBuf);

pub(super) struct StoredFile {
    pub partition: Partition,
    pub name: FileName,
    pub bytes: u64,
    pub used: SystemTime,
}

/// What a file of this length takes of a usual file system.
pub(super) fn room_for(length: u64) -> u64 {
    length.next_multiple_of(4096)
}

fn create_private(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Another user must neither read the prompts nor plant blocks.
#[cfg(unix)]
fn keep_private(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    // SAFETY: the call takes no arguments and cannot fail.
    let user = unsafe { libc::geteuid() };
    let metadata = fs::metadata(path)?;
    if metadata.uid() != user || fs::symlink_metadata(path)?.uid() != user {
        return Err(io::Error::other(format!("its {VERSION} belongs to another user")));
    }
    if metadata.mode() & 0o077 == 0 { Ok(()) } else { fs::set_permissions(path, fs::Permissions::from_mode(0o700)) }
}

/// The names in a folder that `parse` knows, of files or else of folders. Links are neither.
fn names_in<T>(path: &Path, of_files: bool, parse: impl Fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
    let is_wanted = |kind: fs::FileType| if of_files { kind.is_file() } else { kind.is_dir() };
    let entries = fs::read_dir(path)?.flatten().filter(|entry| entry.file_type().is_ok_and(is_wanted));
    Ok(entries.filter_map(|entry| parse(entry.file_name().to_str()?)).collect())
}

impl Folder {
    /// The path is made absolute, since the process may change its working directory.
    pub fn new(path: &Path) -> Result<Self> {
        let absolute = std::path::absolute(path).map_err(|cause| error!(InvalidInput, "the cache folder: {cause}"))?;
        Ok(Self(absolute.join(VERSION)))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the folder if it is missing, and sees that it is this user's alone.
    pub fn prepare(&self) -> io::Result<()> {
        create_private(&self.0)?;
        #[cfg(unix)]
        keep_private(&self.0)?;
        Ok(())
    }

    pub fn prepare_partition(&self, partition: Partition) -> io::Result<PathBuf> {
        let path = self.0.join(partition.to_string());
        self.prepare().and_then(|()| create_private(&path)).map(|()| path)
    }

    pub fn path_of(&self, partition: Partition, name: FileName) -> PathBuf {
        self.0.join(partition.to_string()).join(name.to_string())
    }

    pub fn partitions(&self) -> io::Result<Vec<Partition>> {
        names_in(&self.0, false, Partition::parse)
    }

    pub fn names_of(&self, partition: Partition) -> Vec<FileName> {
        names_in(&self.0.join(partition.to_string()), true, FileName::parse).unwrap_or_default()
    }

    pub fn files_of(&self, partition: Partition) -> Vec<StoredFile> {
        let describe = |name| {
            let metadata = fs::metadata(self.path_of(partition, name)).ok()?;
            Some(StoredFile { partition, name, bytes: room_for(metadata.len()), used: metadata.modified().ok()? })
        };
        self.names_of(partition).into_iter().filter_map(describe).collect()
    }

    /// Deletes a file, and its partition with the last. Another process may have been quicker.
    pub fn remove(&self, partition: Partition, name: FileName) -> io::Result<()> {
        let removed = fs::remove_file(self.path_of(partition, name));
        let _ = fs::remove_dir(self.0.join(partition.to_string()));
        removed.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
    }

    /// Deletes the files that were used longest ago, until the rest take at most `most_bytes`. Lessons, which cannot be
    /// computed again, give way only to each other, beyond `most_lesson_bytes`.
    pub fn shrink(&self, most_bytes: u64, most_lesson_bytes: u64) -> io::Result<()> {
        let mut files: Vec<_> = self.partitions()?.into_iter().flat_map(|partition| self.files_of(partition)).collect();
        // The blocks of a checkpoint are used at one time, and each is useless without those before it.
        files.sort_by_key(|file| (file.name.content != Content::Lesson, Reverse(file.used), file.name.tokens));
        let (mut kept, mut is_full) = (0, false);
        for StoredFile { partition, name, bytes, used } in files {
            let stays = match name.content {
                Content::Lesson => kept + bytes <= most_lesson_bytes.min(most_bytes),
                Content::Unfinished if used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) => false,
                Content::Unfinished | Content::Block(_) => {
                    is_full |= kept + bytes > most_bytes;
                    !is_full
                }
            };
            if stays { kept += bytes } else { self.remove(partition, name)? }
        }
        Ok(())
    }
}
