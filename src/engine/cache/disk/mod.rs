//! The level under the prefix cache: checkpoints and lessons in a folder. `docs/cache.md` describes the format.
//!
//! The engine's thread never touches a file once it runs. `saver.rs` writes and `fetch.rs` reads, each on a thread of
//! its own, and whatever goes wrong there costs only time.

mod fetch;
mod file;
mod folder;
mod inventory;
mod names;
mod saver;

use std::hash::Hash;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use xxhash_rust::xxh3::Xxh3;

use crate::Result;
use crate::draft::{Lesson, Scope, record_catch_up};
use crate::error::error;
use crate::model::BlockLayout;
use crate::speculate::Decoder;
use crate::text::Text;
pub(super) use fetch::{Fetch, Fetched};
use folder::{Folder, LESSON_BYTES};
pub use inventory::{CacheDir, CacheDirEntry};
use names::{Content, Partition};
pub(super) use saver::Offer;
use saver::{Order, Saver, Task};

pub(in crate::engine) struct Disk {
    folder: Folder,
    layout: BlockLayout,
    /// A hash of all that blocks depend on besides their tokens.
    setup: u128,
    /// A hash of what the token ids mean. `None` if nothing is learnt.
    vocabulary: Option<u128>,
    saver: Saver,
}

impl Disk {
    /// Refuses a path that can never be a cache folder. One on a full disk may become usable.
    pub fn check(path: &Path) -> Result<()> {
        match Folder::new(path)?.prepare() {
            Err(cause) if !matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                Err(error!(InvalidInput, "cannot keep a cache in {}: {cause}", path.display()))
            }
            _ => Ok(()),
        }
    }

    /// Opens a folder with this limit for the model of this name and hash of weights, and teaches its look-ups what is there.
    pub fn open(
        (path, limit): (&Path, u64),
        (name, weights): (&str, u128),
        text: &Text,
        decoder: &mut Decoder,
    ) -> Result<Self> {
        let (folder, layout) = (Folder::new(path)?, decoder.model.block_layout());
        let setup = hash_setup(weights, decoder)?;
        decoder.model.clear_blank_pages(&mut decoder.devices)?;
        let vocabulary = (!decoder.proposers.lookups.is_empty()).then(|| hash_vocabulary(text));
        vocabulary.into_iter().for_each(|vocabulary| study(&folder, vocabulary, decoder));
        let saver = Saver::start(folder.clone(), limit, name, layout)?;
        Ok(Self { folder, layout, setup, vocabulary, saver })
    }

    fn partition(&self, scope: Scope) -> Partition {
        Partition { scope: scope.digest, key: self.setup }
    }

    /// Starts to look for a checkpoint of `tokens` that is worth loading, for a sequence at `position`.
    pub fn fetch(&self, scope: Scope, tokens: &[u32], position: usize) -> Option<Fetch> {
        Fetch::start(self.folder.clone(), self.partition(scope), self.layout, tokens, position)
    }

    /// Has what the folder lacks of a checkpoint in memory written, by way of [`next_order`](Self::next_order).
    pub fn save_checkpoint(&self, scope: Scope, offer: Offer) {
        self.saver.send(Task::Checkpoint(self.partition(scope), offer));
    }

    pub fn keeps_lessons(&self) -> bool {
        self.vocabulary.is_some()
    }

    pub fn save_lesson(&self, scope: Scope, lesson: Lesson) {
        if let Some(key) = self.vocabulary {
            self.saver.send(Task::Lesson(Partition { scope: scope.digest, key }, lesson));
        }
    }

    /// Has every block of these tokens deleted.
    pub fn forget(&self, scope: Scope, tokens: &[u32]) {
        self.saver.send(Task::Forget(self.partition(scope), tokens.into()));
    }

    pub fn is_saving(&self) -> bool {
        self.saver.is_busy()
    }

    pub fn next_order(&self, patience: Duration) -> Option<Order> {
        self.saver.next_order(patience)
    }
}

fn hash_setup(weights: u128, Decoder { model, devices, proposers, .. }: &mut Decoder) -> Result<u128> {
    let mut hasher = Xxh3::new();
    (env!("CARGO_PKG_VERSION"), env!("REDRAFT_KERNELS"), weights).hash(&mut hasher);
    devices.sides().for_each(|side| devices.on(side).capabilities().arithmetic.hash(&mut hasher));
    let mut state = model.record_sample_rows()?;
    proposers.drafter.iter_mut().try_for_each(|drafter| record_catch_up(drafter.as_mut(), model, &mut state))?;
    model.hash_recorded(&mut hasher);
    Ok(hasher.digest128())
}

/// Lessons are found by this hash in every release, so it takes nothing but the tokens' bytes.
fn hash_vocabulary(text: &Text) -> u128 {
    let mut hasher = Xxh3::new();
    for bytes in (0..text.size() as u32).map(|id| text.token_bytes(id)) {
        hasher.update(&(bytes.len() as u32).to_le_bytes());
        hasher.update(bytes);
    }
    hasher.digest128()
}

/// Shows the look-ups the latest lessons of a vocabulary, oldest first.
fn study(folder: &Folder, vocabulary: u128, decoder: &mut Decoder) {
    let partitions = folder.partitions().unwrap_or_default().into_iter().filter(|it| it.key == vocabulary);
    let mut files: Vec<_> = partitions.flat_map(|partition| folder.files_of(partition)).collect();
    files.retain(|file| file.name.content == Content::Lesson);
    files.sort_by_key(|file| std::cmp::Reverse(file.used));
    let mut bytes = 0;
    files.retain(|file| {
        bytes += file.bytes;
        bytes <= LESSON_BYTES
    });
    for file in files.iter().rev() {
        let read = folder.read::<u8>(file.partition, file.name, 0..=LESSON_BYTES);
        let read = read.inspect_err(|cause| folder.warn_of_damage(file.partition, file.name, cause));
        let lesson = read.ok().and_then(|bytes| postcard::from_bytes::<Lesson>(&bytes).ok());
        if let Some(lesson) = lesson.filter(|lesson| lesson.fits(decoder.model.logits.vocabulary)) {
            let scope = Scope::with_digest(file.partition.scope);
            decoder.proposers.lookups.iter_mut().for_each(|lookup| lookup.study(scope, &lesson));
        }
    }
}
