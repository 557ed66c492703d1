//! The cache that the Python client shares: `blobs` by hash, `snapshots` of links by commit, and `refs` by branch.
//!
//! A folder `redraft` beside those keeps each commit's list of files, and which of them have been checked.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::checksum::Checksum;
use super::name::{self, Pick, Selection, is_id, is_inside};
use crate::error::{Error, Result, ensure, error};
use crate::weights::huggingface::CONFIG;
use crate::weights::opened::{Progress, one_line};
use crate::weights::{Opened, locate};

const FOLDER_PREFIX: &str = "models--";
/// Links to folders are followed, and may form a loop.
const DEEPEST_FOLDER: usize = 8;

#[derive(Clone)]
pub(super) struct Repository {
    pub folder: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        Self { folder: cache.join(format!("{FOLDER_PREFIX}{}", name.replace('/', "--"))) }
    }

    /// The names of a cache's repositories.
    pub fn names(cache: &Path) -> impl Iterator<Item = String> {
        entries(cache).into_iter().filter_map(|it| Some(it.strip_prefix(FOLDER_PREFIX)?.replacen("--", "/", 1)))
    }

    pub fn at(&self, commit: &str) -> Snapshot {
        Snapshot { folder: self.folder.join("snapshots").join(commit), commit: commit.into(), repository: self.clone() }
    }

    /// The snapshot that a branch or a tag last led to, or that of a commit.
    pub fn snapshot(&self, revision: &str) -> Option<Snapshot> {
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).unwrap_or(revision.into());
        is_id(commit.trim()).then(|| self.at(commit.trim())).filter(|snapshot| snapshot.folder.is_dir())
    }

    /// The newest first.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let mut all: Vec<_> = entries(&self.folder.join("snapshots")).iter().map(|commit| self.at(commit)).collect();
        all.sort_by_cached_key(|it| std::cmp::Reverse(it.folder.metadata().and_then(|it| it.modified()).ok()));
        all
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn partial_blob(&self, hash: &str) -> PathBuf {
        self.blob(&format!("{hash}.partial"))
    }

    /// The hashes of downloads that were begun and can be resumed.
    pub fn unfinished(&self) -> Vec<String> {
        entries(&self.blob("")).iter().filter_map(|name| Some(name.strip_suffix(".partial")?.into())).collect()
    }

    pub fn unfinished_bytes(&self) -> u64 {
        self.unfinished().iter().filter_map(|hash| Some(self.partial_blob(hash).metadata().ok()?.len())).sum()
    }

    /// Removes the folder, if it has only notes and names of branches left.
    pub fn forget_if_empty(&self) {
        let is_empty = |name: &String| self.folder.join(name).read_dir().is_ok_and(|mut all| all.next().is_none());
        let is_note = |name: &String| ["refs", "redraft", "trees", ".no_exist"].contains(&name.as_str());
        if !self.folder.is_symlink() && entries(&self.folder).iter().all(|name| is_note(name) || is_empty(name)) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    /// The file that the Python client, too, locks while it fetches a blob.
    pub fn lock_file(&self, hash: &str) -> Result<File> {
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        open_for_writing(&locks.join(format!("{hash}.lock")))
    }

    fn own(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("redraft").join(commit).join(name)
    }

    /// Other processes see the old text or the new.
    fn write(&self, path: &Path, text: &str) -> io::Result<()> {
        let temporary = self.own("", &format!("{}-{:?}", std::process::id(), std::thread::current().id()));
        [path, &temporary].into_iter().try_for_each(create_parent)?;
        let written = fs::write(&temporary, text).and_then(|()| fs::rename(&temporary, path));
        written.inspect_err(|_| drop(fs::remove_file(&temporary)))
    }
}

pub(super) struct Snapshot {
    pub repository: Repository,
    pub commit: String,
    pub folder: PathBuf,
}

/// A model that loads from the cache.
pub(super) struct Found {
    pub opened: Opened,
    pub selection: Selection,
    /// Whether the name would pick the same model from all of the repository's files, cached or not.
    pub is_certain: bool,
}

impl Snapshot {
    pub fn set_ref(&self, revision: &str) -> Result<()> {
        let path = self.repository.folder.join("refs").join(revision);
        let is_set = revision == self.commit || fs::read_to_string(&path).is_ok_and(|commit| commit == self.commit);
        if is_set { Ok(()) } else { self.repository.write(&path, &self.commit).map_err(unwritable) }
    }

    /// The files that are here.
    pub fn files(&self) -> Vec<String> {
        walk(&self.folder, "", DEEPEST_FOLDER)
    }

    /// The files that the hub has at this commit, if they were noted.
    pub fn listing(&self) -> Option<Vec<String>> {
        let bytes = fs::read(self.repository.own(&self.commit, "files.json")).ok()?;
        serde_json::from_slice(&bytes).ok().filter(|files: &Vec<String>| files.iter().all(|file| is_inside(file)))
    }

    pub fn note_listing(&self, files: &[String]) {
        // A cache that cannot be written only costs a request.
        let _ = self
            .repository
            .write(&self.repository.own(&self.commit, "files.json"), &serde_json::json!(files).to_string());
    }

    /// The cached files that hold a model's tensors.
    pub fn weights(&self, selection: &Selection) -> Vec<String> {
        match selection {
            Selection::Gguf(file) => name::parts(file),
            Selection::Safetensors { prefix, .. } => {
                let own = entries(&self.folder.join(prefix)).into_iter().filter(|name| name.ends_with(".safetensors"));
                own.map(|name| format!("{prefix}{name}")).collect()
            }
        }
    }

    /// Only weights are checked: people edit a cached `config.json` on purpose.
    pub fn open(&self, pick: &Pick, progress: Progress) -> Result<Found> {
        let listing = self.listing();
        let selection = pick.select(&listing.clone().unwrap_or_else(|| self.files()))?;
        let is_certain = match &selection {
            Selection::Gguf(file) => listing.is_some() || *pick == Pick::Path(file.clone()),
            Selection::Safetensors { .. } => true,
        };
        let weights = self.weights(&selection);
        for file in &weights {
            ensure!(self.folder.join(file).exists(), Load, "{file} has not been downloaded");
        }
        // Hashing takes long, so a model that cannot run is refused first.
        let opened = self.load(&selection)?;
        let unchecked: Vec<_> = weights.iter().filter_map(|file| Some((file, self.hash_to_check(file)?))).collect();
        if !unchecked.is_empty() {
            opened.check_tokenizer()?;
        }
        for (file, hash) in unchecked {
            let is_whole = self.check(file, &hash, &|done, total| progress(&one_line(file), done, total));
            ensure!(is_whole, Load, "{file} is damaged: its SHA-256 is not the one that the hub gave");
        }
        Ok(Found { opened, selection, is_certain })
    }

    /// A folder is opened by its config, since it may also hold a GGUF file.
    pub fn load(&self, selection: &Selection) -> Result<Opened> {
        locate::open(&self.folder.join(match selection {
            Selection::Safetensors { prefix, given: None } => format!("{prefix}{CONFIG}"),
            other => other.path(),
        }))
    }

    /// The name of the blob that a file links to, or that was noted for it.
    fn hash_of(&self, file: &str) -> Option<String> {
        let linked = || fs::read_link(self.folder.join(file)).ok()?.file_name()?.to_str().map(String::from);
        linked().or_else(|| Some(fs::read_to_string(self.stamp_file(file)).ok()?.split_once(' ')?.0.into()))
    }

    pub fn blob_of(&self, file: &str) -> Option<PathBuf> {
        self.hash_of(file).filter(|hash| is_id(hash)).map(|hash| self.repository.blob(&hash))
    }

    /// Removes the note on a file that is gone, and the folders that it has left empty.
    pub fn forget(&self, file: &str) {
        let _ = fs::remove_file(self.stamp_file(file));
        let mut folders = Path::new(file).ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
        let _ = folders.try_for_each(|folder| fs::remove_dir(self.folder.join(folder)));
    }

    /// Removes a snapshot that has no files, with its notes. The Python client takes a branch that leads to no snapshot
    /// for damage, so those go too.
    pub fn forget_if_empty(&self) {
        if fs::remove_dir(&self.folder).is_ok() {
            let _ = fs::remove_dir_all(self.repository.own(&self.commit, ""));
            let refs = self.repository.folder.join("refs");
            let is_own = |path: &PathBuf| fs::read_to_string(path).is_ok_and(|commit| commit.trim() == self.commit);
            let own = walk(&refs, "", DEEPEST_FOLDER).into_iter().map(|name| refs.join(name)).filter(is_own);
            own.for_each(|path| drop(fs::remove_file(path)));
        }
    }

    /// The hash that a file should have, if the file has changed since it was last checked, or never was.
    fn hash_to_check(&self, file: &str) -> Option<String> {
        let hash = self.hash_of(file).filter(|hash| Checksum::is_sha256(hash))?;
        // In a cache that cannot be written, it would be read at every start, and could not be mended.
        (!self.is_checked(file, &hash) && open_for_writing(&self.stamp_file(file)).is_ok()).then_some(hash)
    }

    /// Reads a file, and says whether it has this hash.
    pub fn check(&self, file: &str, hash: &str, progress: &dyn Fn(u64, u64)) -> bool {
        let is_whole = Checksum::holds_for(&self.folder.join(file), hash, progress);
        if is_whole {
            self.note_checked(file, hash);
        } else {
            // Damage on the disk leaves the time and the size as they were.
            let _ = self.repository.write(&self.stamp_file(file), &format!("{hash} damaged"));
        }
        is_whole
    }

    pub fn is_checked(&self, file: &str, hash: &str) -> bool {
        self.stamp(file, hash)
            .is_some_and(|now| fs::read_to_string(self.stamp_file(file)).is_ok_and(|then| then == now))
    }

    pub fn note_checked(&self, file: &str, hash: &str) {
        // Without the note, the file is only read once more.
        let _ = self.stamp(file, hash).map(|stamp| self.repository.write(&self.stamp_file(file), &stamp));
    }

    fn stamp(&self, file: &str, hash: &str) -> Option<String> {
        let metadata = self.folder.join(file).metadata().ok()?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(format!("{hash} {} {}", metadata.len(), modified.as_nanos()))
    }

    fn stamp_file(&self, file: &str) -> PathBuf {
        self.repository.own(&self.commit, &format!("{file}.checked"))
    }

    /// Makes `file` lead to a blob, in the first of these `ways` that the system allows.
    pub fn link(&self, file: &str, hash: &str, ways: &[Link]) -> Result<()> {
        let (pointer, blob) = (self.folder.join(file), self.repository.blob(hash));
        let relative: PathBuf = file.split('/').map(|_| "..").chain(["..", "blobs", hash]).collect();
        create_parent(&pointer).map_err(unwritable)?;
        let is_linked = ways.iter().any(|way| {
            // A damaged copy, or a link that leads nowhere, may be in the way.
            let _ = fs::remove_file(&pointer);
            match way {
                // Wine reports links that it has not made, and Windows makes some on a share that it will not follow.
                Link::Symbolic => symlink(&relative, &pointer).is_ok() && pointer.exists(),
                Link::Hard => fs::hard_link(&blob, &pointer).is_ok(),
            }
        });
        if is_linked { Ok(()) } else { fs::rename(blob, pointer).map_err(unwritable) }
    }
}

/// Windows allows symbolic links only in its developer mode, and FAT has no links at all.
#[derive(Clone, Copy)]
pub(in crate::weights) enum Link {
    Symbolic,
    Hard,
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

/// The names in a folder, in order. A folder that is not there has none.
fn entries(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// The files in a folder and in those within it, each with `prefix` in front.
fn walk(folder: &Path, prefix: &str, depth: usize) -> Vec<String> {
    let inner = |name: String| match folder.join(&name) {
        path if path.is_dir() && depth > 0 => walk(&path, &format!("{prefix}{name}/"), depth - 1),
        _ => vec![format!("{prefix}{name}")],
    };
    entries(folder).into_iter().flat_map(inner).collect()
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Creates the file if it is not there, and keeps what it holds.
pub(super) fn open_for_writing(path: &Path) -> Result<File> {
    let open = |()| File::options().create(true).truncate(false).read(true).write(true).open(path);
    create_parent(path).and_then(open).map_err(unwritable)
}

pub(super) fn unwritable(cause: io::Error) -> Error {
    let remedy = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "make room and the download will resume",
        _ => "close any program that has the model open",
    };
    error!(Load, "the cache cannot be written: {cause}; {remedy}, or set HF_HOME to another place").caused_by(cause)
}
