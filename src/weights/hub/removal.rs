//! Taking one model out of the cache, and nothing that another model or another commit needs.

use std::fs::{self, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::Hub;
use super::cache::{Repository, Snapshot};
use super::inventory::held;
use super::name::{self, MAIN, Name, Pick, Selection, is_weights};
use super::shared_blobs::SharedBlob;
use crate::error::{Error, Result, ensure, error};
use crate::weights::files::Folder;
use crate::weights::huggingface::SMALL_FILES;
use crate::weights::huggingface::shards::Shards;

/// What [`remove`](crate::hub::remove) has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Removed {
    /// The bytes that were freed.
    pub bytes: u64,
    /// Whether the name stood for unfinished downloads. A whole model of that name then stays.
    pub was_unfinished: bool,
    /// The names of the models that stay, and have some of the same weights, which therefore stay too.
    pub shared_with: Vec<String>,
}

impl Hub {
    /// Removes the model that `list` shows under `name`, or else the one that `pull` would fetch for it.
    pub(in crate::weights) fn remove(&self, name: &str) -> Result<Removed> {
        let name = Name::typed(name)?;
        let repository = self.repository(&name.repository);
        let listed = held(&name.repository, &repository);
        // `list` shows unfinished downloads under the repository's bare name, which then stands for no other model.
        let names_downloads = name.pick == Pick::Only && name.revision == MAIN && repository.unfinished_bytes() > 0;
        let mut removed = Removed::default();
        if names_downloads {
            removed.bytes += remove_downloads(&repository)?;
            removed.was_unfinished = true;
        } else {
            let exact = listed.iter().find(|(stored, ..)| stored.name == name.to_string()).map(|it| it.2.clone());
            let Some((snapshot, selection)) = cached(&repository, &name, exact) else {
                let names: Vec<&str> = listed.iter().map(|(stored, ..)| &*stored.name).collect();
                ensure!(!names.is_empty(), Load, "it is not in the cache");
                return Err(error!(Load, "it names no one model in the cache, which has {}", names.join(", ")));
            };
            let weights = weights(&snapshot, &selection);
            let blobs: Vec<_> =
                weights.iter().filter_map(|file| snapshot.folder.join(file).canonicalize().ok()).collect();
            removed.bytes += remove_files(&snapshot, &weights)?;
            removed.bytes += remove_files(&snapshot, &orphans(&snapshot, &selection))?;
            for (stored, other, selection) in held(&name.repository, &repository) {
                let mut files =
                    other.weights(&selection).into_iter().filter_map(|it| other.folder.join(it).canonicalize().ok());
                removed.shared_with.extend(files.any(|file| blobs.contains(&file)).then_some(stored.name));
            }
            snapshot.forget_if_empty();
        }
        repository.forget_if_empty();
        Ok(removed)
    }
}

/// The model of this name, if any of its weights are cached. The hub's list of files, where it was noted, keeps a name
/// from meaning another model just because only that one is here.
fn cached(repository: &Repository, name: &Name, exact: Option<Selection>) -> Option<(Snapshot, Selection)> {
    let snapshot = repository.snapshot(&name.revision)?;
    let selection = exact.or_else(|| name.pick.select(&snapshot.listing().unwrap_or_else(|| snapshot.files())).ok())?;
    (!weights(&snapshot, &selection).is_empty()).then_some((snapshot, selection))
}

/// The cached files with the model's tensors. Other safetensors beside them, such as an adapter, are not the model's.
fn weights(snapshot: &Snapshot, selection: &Selection) -> Vec<String> {
    let is_cached = |file: &String| snapshot.folder.join(file).symlink_metadata().is_ok();
    let Selection::Safetensors { prefix, given } = selection else {
        return name::parts(&selection.path()).into_iter().filter(is_cached).collect();
    };
    let given = given.as_deref().filter(|given| is_weights(given));
    let shards = Shards::find(&Folder::Disk(snapshot.folder.join(prefix)), given).map(|shards| shards.files);
    let shards = shards.unwrap_or_else(|_| given.map(String::from).into_iter().collect());
    let own: Vec<String> = shards.iter().map(|shard| format!("{prefix}{shard}")).filter(is_cached).collect();
    // A folder that holds no model of ours is listed with all its safetensors.
    if own.is_empty() && given.is_none() { snapshot.weights(selection) } else { own }
}

/// The config and the tokenizer's files, unless anything is left near them that might be other weights that need them.
fn orphans(snapshot: &Snapshot, selection: &Selection) -> Vec<String> {
    let Selection::Safetensors { prefix, .. } = selection else { return Vec::new() };
    let left = snapshot.files().into_iter().filter(|file| file.starts_with(prefix));
    let (own, others): (Vec<_>, Vec<_>) = left.partition(|file| SMALL_FILES.contains(&&file[prefix.len()..]));
    let needs_none = |file: &String| [".gguf", ".md", ".txt", ".gitattributes"].iter().any(|end| file.ends_with(end));
    if others.iter().all(needs_none) { own } else { Vec::new() }
}

/// Removes files of a snapshot, and the blobs that only they lead to. Gives the bytes freed.
fn remove_files(snapshot: &Snapshot, files: &[String]) -> Result<u64> {
    let repository = &snapshot.repository;
    let is_inside = |path: &Path| {
        let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
        folder.zip(repository.folder.canonicalize().ok()).is_some_and(|(folder, own)| folder.starts_with(own))
    };
    if let Some(file) = files.iter().find(|file| !is_inside(&snapshot.folder.join(file))) {
        return Err(error!(Load, "{file} lies in a folder that is a link out of the cache, so it is not removed"));
    }
    let mut blobs: Vec<PathBuf> = Vec::new();
    let mut bytes = 0;
    for file in files {
        let pointer = snapshot.folder.join(file);
        let blob = snapshot.blob_of(file).filter(|blob| is_inside(blob) && blob.is_file());
        // A hard link's bytes are counted with its blob.
        let size = remove(&pointer)?;
        bytes += if blob.is_none() { size } else { 0 };
        blobs.extend(blob.filter(|blob| !blobs.contains(blob)));
        snapshot.forget(file);
    }
    let in_use = |other: &Snapshot| other.files().iter().filter_map(|file| other.blob_of(file)).collect::<Vec<_>>();
    let in_use: Vec<PathBuf> = repository.snapshots().iter().flat_map(in_use).collect();
    for blob in blobs.iter().filter(|blob| !in_use.contains(blob)) {
        let shared = repository.folder.parent().and_then(|cache| SharedBlob::behind(blob, cache));
        bytes += remove(blob)? + shared.and_then(|shared| shared.remove_if_unused()).unwrap_or(0);
    }
    Ok(bytes)
}

fn remove_downloads(repository: &Repository) -> Result<u64> {
    let remove_one = |hash: &String| {
        let lock = repository.lock_file(hash)?;
        ensure!(!matches!(lock.try_lock(), Err(TryLockError::WouldBlock)), Load, "another program is downloading it");
        remove(&repository.partial_blob(hash))
    };
    repository.unfinished().iter().map(remove_one).sum()
}

/// Gives the size of a file, and 0 for a link.
fn remove(path: &Path) -> Result<u64> {
    let size = path.symlink_metadata().map_or(0, |metadata| if metadata.is_file() { metadata.len() } else { 0 });
    fs::remove_file(path).map(|()| size).map_err(|cause| unremovable(path, cause))
}

fn unremovable(path: &Path, cause: io::Error) -> Error {
    error!(Load, "{} cannot be removed: {cause}", path.display()).caused_by(cause)
}
