//! Keeping a target's quantised matrices on disk, so that the next start need not make them again.
//!
//! Only the matrices are kept. All else is read from the model's own files at every start, so a target is the same with
//! and without its kept file, and any that can be quantised can be kept. Each matrix is checked as it is loaded, and
//! quantised afresh if it fails, so no fault of the file or its folder is an error.

mod file;
mod identity;
mod store;

use std::fs::{self, File};
use std::io;
use std::sync::{Arc, Once, OnceLock};
use std::time::SystemTime;

use self::file::{Contents, Label, Stored};
pub(crate) use self::store::Store;
use super::files::file_name;
use super::parallel::threads_or_all;
use super::quantize::{choose_types, quantized};
use super::unfinished::Unfinished;
use super::{Bytes, Matrix, Recipe, TargetWeights, quantize_target};
use crate::error::Result;
pub use store::Kept;

pub(crate) struct Keeper {
    store: Store,
    contents: Contents,
    stored: OnceLock<Stored>,
    damage: Once,
}

/// Like [`quantize_target`], but the matrices come from `store` if it has them. Nothing is written until the target's
/// keeper is told to [`keep`](Keeper::keep) them.
pub(crate) fn quantize_and_keep(
    mut target: TargetWeights,
    recipe: Recipe,
    threads: Option<usize>,
    store: Store,
) -> Result<TargetWeights> {
    let (name, checkpoint) = (target.name.clone(), target.checkpoint.clone().filter(|_| !target.is_outline()));
    let chosen = choose_types(&mut target, recipe)?;
    let matrices: Vec<_> = chosen.iter().map(|(matrix, dtype)| (Matrix::clone(matrix), *dtype)).collect();
    let Some(label) = checkpoint.and_then(|checkpoint| Label::new(&name, &checkpoint, recipe, &matrices)) else {
        return quantize_target(target, recipe, threads);
    };
    let contents = Contents { path: store.path_of(&label), label, matrices, threads: threads_or_all(threads) };
    let keeper = Arc::new(Keeper { store, contents, stored: OnceLock::new(), damage: Once::new() });
    keeper.open();
    for (index, (matrix, dtype)) in chosen.into_iter().enumerate() {
        let (keeper, afresh) = (keeper.clone(), quantized(matrix, dtype, keeper.contents.threads));
        let (len, made) = (afresh.data.len(), afresh.data.clone());
        *matrix = Matrix { data: Bytes::lazy(len, move || keeper.checked(index).unwrap_or(made)), ..afresh };
    }
    Ok(TargetWeights { keeper: Some(keeper), ..target })
}

impl Keeper {
    /// Writes the file unless it is there, and tidies the store. Returns whether the matrices will come from the file.
    /// `progress` gets the bytes done and the bytes in all.
    pub fn keep(&self, progress: &dyn Fn(u64, u64)) -> bool {
        let Contents { path, label, .. } = &self.contents;
        let busy = self.store.sweep_unfinished();
        self.store.sweep(label);
        if self.open() {
            tracing::debug!("the quantised matrices come from {}", path.display());
            let _ = File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
        } else if busy.contains(&file_name(path)) {
            // Waiting for the other process would be no quicker, and it may never finish.
            tracing::debug!("another process is writing {}", path.display());
        } else if let Err(cause) = self.write(progress) {
            let folder = self.store.folder.display();
            tracing::warn!("the quantised model is not kept in {folder}, so the next start quantises again: {cause}");
        }
        self.stored.get().is_some()
    }

    fn open(&self) -> bool {
        let path = &self.contents.path;
        if self.stored.get().is_none() && path.is_file() {
            File::open(path).iter().for_each(|file| self.take(file));
        }
        self.stored.get().is_some()
    }

    fn take(&self, file: &File) {
        let _ = self.contents.open(file).map(|stored| self.stored.set(stored));
    }

    fn write(&self, progress: &dyn Fn(u64, u64)) -> io::Result<()> {
        let (Contents { path, label, .. }, bytes) = (&self.contents, self.contents.file_bytes() as u64);
        fs::create_dir_all(&self.store.folder)?;
        // The file for earlier weights makes room first.
        let _ = fs::remove_file(path);
        if self.store.free_bytes().is_some_and(|free| bytes > free / 2) {
            return Err(io::Error::other(format!("its {bytes} bytes are more than half of the free space")));
        }
        label.sources.iter().for_each(|(_, stamp)| stamp.settle());
        let file = Unfinished::begin(path, true)?;
        self.contents.write(file.file(), progress)?;
        if label.is_stale() {
            return Err(io::Error::other("the model's files have changed meanwhile"));
        }
        self.take(&file.finish()?);
        Ok(())
    }

    /// The kept bytes of a matrix, unless there are none or they are damaged.
    fn checked(&self, index: usize) -> Option<Bytes> {
        let (bytes, checksum) = &self.stored.get()?[index];
        if self.contents.checksum(index, bytes) == *checksum {
            return Some(bytes.clone());
        }
        self.damage.call_once(|| {
            tracing::warn!("{} is damaged; the next start makes it again", self.contents.path.display());
            let _ = fs::remove_file(&self.contents.path);
        });
        None
    }
}
