//! The folder of kept files.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::file::Label;
use crate::error::{Result, error};
use crate::weights::files::file_name;
use crate::weights::opened::one_line;
use crate::weights::unfinished;

const VARIABLE: &str = "REDRAFT_QUANTIZED_DIR";
const NAME_PREFIX: &str = "quantized:";
/// Only files with this ending are ever touched, so the folder may hold others.
const ENDING: &str = ".redraft-quantized";
const LONGEST_UNUSED: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// Each adapter that is tried leaves a copy of the whole model.
const MOST_OF_A_MODEL: usize = 3;

/// The quantised matrices of one model. See [`quantized`](crate::quantized).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kept {
    /// What [`remove`](crate::quantized::remove) takes. It starts with `quantized:`.
    pub name: String,
    /// The file.
    pub path: PathBuf,
    /// The file's size.
    pub bytes: u64,
    /// The first file of the weights that it was made from, unless it is damaged.
    pub source: Option<PathBuf>,
    /// The folder of the adapter that was merged into them, if any.
    pub lora: Option<PathBuf>,
    /// When a start last used it.
    pub used: SystemTime,
    /// It is of no more use: its source has changed or gone, another release made it, or its header is damaged.
    pub is_stale: bool,
}

#[derive(Clone)]
pub(crate) struct Store {
    pub(super) folder: PathBuf,
}

impl Store {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// `None` for a user who has no home folder.
    pub fn from_environment() -> Option<Self> {
        let named = std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from);
        named.or_else(|| Some(dirs::cache_dir()?.join("redraft").join("quantized"))).map(Self::at)
    }

    pub(super) fn path_of(&self, label: &Label) -> PathBuf {
        self.folder.join(format!("{}{ENDING}", label.name()))
    }

    /// By name.
    pub fn list(&self) -> Vec<Kept> {
        let kept = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok().filter(fs::Metadata::is_file)?);
            let name = format!("{NAME_PREFIX}{}", one_line(file_name(&path).strip_suffix(ENDING)?));
            let label = Label::read(&path);
            Some(Kept {
                name,
                path,
                bytes: metadata.len(),
                source: label.as_ref().map(|label| label.source().into()),
                lora: label.as_ref().and_then(|label| Some(label.adapter.as_ref()?.into())),
                used: metadata.modified().unwrap_or(UNIX_EPOCH),
                is_stale: label.is_none_or(|label| label.is_stale()),
            })
        };
        let mut all: Vec<Kept> = self.folder.read_dir().into_iter().flatten().flatten().filter_map(kept).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub fn remove(&self, name: &str) -> Result<Kept> {
        self.sweep_unfinished();
        let kept = self.list().into_iter().find(|kept| kept.name == name);
        let kept = kept.ok_or_else(|| error!(Load, "{}: nothing is kept under that name", one_line(name)))?;
        fs::remove_file(&kept.path)
            .map_err(|cause| error!(Load, "{} cannot be removed: {cause}", kept.path.display()).caused_by(cause))?;
        Ok(kept)
    }

    /// Removes what killed writers have left. Gives the names of the files that are being written.
    pub fn sweep_unfinished(&self) -> Vec<String> {
        unfinished::sweep(&self.folder, |name| name.ends_with(ENDING))
    }

    /// Removes the files that are stale or long unused, and the least recently used of a model that has too many.
    /// `own` is the file of this start, which is or will be there.
    pub(super) fn sweep(&self, own: &Label) {
        let mut others = self.list();
        others.retain(|kept| kept.path != self.path_of(own));
        others.sort_by_key(|kept| Reverse(kept.used));
        let mut counts = HashMap::from([(Some(PathBuf::from(own.source())), 1)]);
        for Kept { path, source, used, is_stale, .. } in others {
            let count = counts.entry(source).or_insert(0);
            if is_stale || used.elapsed().is_ok_and(|unused| unused > LONGEST_UNUSED) || *count == MOST_OF_A_MODEL {
                let _ = fs::remove_file(path);
            } else {
                *count += 1;
            }
        }
    }

    /// The bytes that this user may still write there, where the system tells.
    pub(super) fn free_bytes(&self) -> Option<u64> {
        free_bytes(&self.folder)
    }
}

#[cfg(unix)]
fn free_bytes(folder: &Path) -> Option<u64> {
    use std::os::unix::ffi::OsStrExt;
    let path = std::ffi::CString::new(folder.as_os_str().as_bytes()).ok()?;
    let mut volume = std::mem::MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the path ends with a zero, and `volume` is read only after the call has filled it.
    let volume = unsafe { (libc::statvfs(path.as_ptr(), volume.as_mut_ptr()) == 0).then(|| volume.assume_init()) }?;
    // The fields' types differ from system to system.
    #[allow(clippy::unnecessary_cast)]
    Some((volume.f_bavail as u64).saturating_mul(volume.f_frsize as u64)).filter(|_| volume.f_blocks > 0)
}

#[cfg(not(unix))]
fn free_bytes(_: &Path) -> Option<u64> {
    None
}
