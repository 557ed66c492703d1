//! Which kept file is a model's, and whether it still holds what quantising would give.

use std::hash::Hash;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::file::Label;
use crate::weights::bytes::MappedFile;
use crate::weights::checkpoint::{Checkpoint, Stated};
use crate::weights::files::{file_name, folder_of};
use crate::weights::stamp::Stamp;
use crate::weights::{DType, Matrix, Recipe};

/// Reading all weights would take as long as loading them, so their files are known by their stamps. These samples
/// are a second guard, for file systems whose times can be set back.
const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 1024;

/// Tells this release from any other, and from a build of it whose arithmetic may differ.
pub(super) fn quantizer() -> u64 {
    xxh3_64(concat!(env!("CARGO_PKG_VERSION"), "+", env!("REDRAFT_WEIGHTS")).as_bytes())
}

/// One spelling of a file's path. A link is not followed: in the hub's cache it leads to another blob after an update.
fn full_path(file: &MappedFile) -> Option<PathBuf> {
    Some(folder_of(&file.path).canonicalize().ok()?.join(file_name(&file.path)))
}

impl Label {
    /// `None` for a model that has no files.
    pub fn new(model: &str, checkpoint: &Checkpoint, recipe: Recipe, matrices: &[(Matrix, DType)]) -> Option<Self> {
        let (files, mut hash) = (checkpoint.files(), Xxh3::new());
        let source = |file: &&MappedFile| Some((full_path(file)?.to_str()?.into(), file.stamp));
        let sources: Vec<(String, Stamp)> =
            files.iter().map(source).collect::<Option<_>>().filter(|all: &Vec<_>| !all.is_empty())?;
        (quantizer(), &sources, checkpoint.merged.as_ref().map(|merged| merged.fingerprint)).hash(&mut hash);
        for MappedFile { map, .. } in &files {
            let starts = (0..map.len()).step_by(map.len().div_ceil(SAMPLES));
            starts.for_each(|start| hash.update(&map[start..map.len().min(start + SAMPLE_BYTES)]));
        }
        // The config and the index of shards decide which bytes make which matrix.
        if let Stated::Folder { config, .. } = &checkpoint.stated {
            config.to_string().hash(&mut hash);
        }
        for (name, tensor) in checkpoint.tensors.iter() {
            (name, tensor.data().place().map(|(file, offset)| (file.stamp, offset))).hash(&mut hash);
        }
        for (matrix, dtype) in matrices {
            (&matrix.name, matrix.rows, matrix.cols, dtype).hash(&mut hash);
        }
        Some(Self {
            key: format!("{:032x}", hash.digest128()),
            quantizer: quantizer(),
            model: model.into(),
            recipe: recipe.name().into(),
            adapter: checkpoint.merged.as_ref().map(|merged| merged.folder.to_string_lossy().into()),
            sources,
        })
    }

    /// The path of the model's first file.
    pub fn source(&self) -> &str {
        self.sources.first().map_or("", |(path, _)| path)
    }

    /// The same for each model, type and adapter's folder, so a new result replaces the one for earlier weights.
    pub fn name(&self) -> String {
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_.".contains(*c);
        let model = self.model.rsplit('/').next().unwrap_or_default().trim_end_matches(".gguf");
        let model: String = model.trim_start_matches('.').chars().filter(is_plain).take(64).collect();
        let place = xxh3_64(format!("{:?}", (self.source(), &self.adapter)).as_bytes()) as u32;
        format!("{model}-{}-{place:08x}", self.recipe)
    }

    /// Whether no start can use its file any more.
    pub fn is_stale(&self) -> bool {
        let is_unchanged = |(path, stamp): &(String, Stamp)| {
            std::fs::File::open(path).and_then(|file| Stamp::of(&file)).is_ok_and(|now| now == *stamp)
        };
        self.quantizer != quantizer()
            || !self.sources.iter().all(is_unchanged)
            || self.adapter.as_ref().is_some_and(|folder| !Path::new(folder).exists())
    }
}
