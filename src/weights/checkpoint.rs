//! A target's settings and tensors as its files have them, from which it can be assembled again.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;

use super::bytes::MappedFile;
use super::gguf::header::Metadata;
use super::ledger::Ledger;
use super::scope::Format;
use super::shape::TargetShape;
use super::tensors::Tensors;
use super::{TargetWeights, target};
use crate::error::{Result, error};

#[derive(Clone)]
pub(super) struct Checkpoint {
    pub shape: TargetShape,
    pub stated: Stated,
    pub tensors: Tensors,
    pub mtp_tensors: Tensors,
    pub merged: Option<Merged>,
}

/// The settings, in their own format.
#[derive(Clone)]
pub(super) enum Stated {
    Folder { config: Value, named_tokens: NamedTokens },
    Gguf(Metadata),
}

/// Tokens that Redraft has no use for, and a GGUF file names.
#[derive(Clone)]
pub(super) struct NamedTokens {
    pub unknown: Option<String>,
    pub padding: Option<String>,
}

/// The trunk's tensors with an adapter merged into them.
#[derive(Clone)]
pub(super) struct Merged {
    pub tensors: Tensors,
    pub folder: PathBuf,
    /// A hash of the adapter's files.
    pub fingerprint: u128,
}

impl Checkpoint {
    pub fn format(&self) -> Format {
        match self.stated {
            Stated::Folder { .. } => Format::HuggingFace,
            Stated::Gguf(_) => Format::Gguf,
        }
    }

    /// The tensors that the target is assembled from, but for those of its multi-token head.
    pub fn trunk(&self) -> &Tensors {
        self.merged.as_ref().map_or(&self.tensors, |merged| &merged.tensors)
    }

    /// The GGUF or safetensors files, by path. A built-in model has none.
    pub fn files(&self) -> Vec<&MappedFile> {
        let tensors = self.tensors.iter().chain(self.mtp_tensors.iter()).map(|(_, tensor)| tensor.data());
        // The first part of a split file may hold nothing but the settings.
        let settings = if let Stated::Gguf(metadata) = &self.stated { metadata.values().next() } else { None };
        let mut files: Vec<&MappedFile> = Vec::new();
        for (file, _) in tensors.chain(settings).filter_map(|data| data.place()) {
            if !files.iter().rev().any(|known| std::ptr::eq(*known, file)) {
                files.push(file);
            }
        }
        files.sort_by_key(|file| &file.path);
        files
    }
}

impl TargetWeights {
    pub(super) fn checkpoint(&self) -> Result<&Arc<Checkpoint>> {
        self.checkpoint.as_ref().ok_or_else(|| error!(InvalidInput, "{} is not read from files", self.name))
    }

    /// The target that `checkpoint` gives, with this one's name, text and advice.
    pub(super) fn reassembled(&self, checkpoint: Arc<Checkpoint>, ledger: &Ledger) -> Result<Self> {
        target::assemble(self.name.clone(), checkpoint, self.text.clone(), (self.sampling, self.notes.clone()), ledger)
    }
}
