//! What the options make of a target's weights: merged with an adapter, quantised, or written as a GGUF file.

use std::path::Path;

use super::{EngineBuilder, Progress, Quantization};
use crate::Result;
use crate::weights::{self, Destination, DownloadScope, Export, Recipe, Store, TargetWeights};

impl EngineBuilder {
    /// Writes the model as one GGUF file that llama.cpp runs too, with its tokenizer, chat template and MTP head.
    ///
    /// [`quantize`](Self::quantize), [`lora`](Self::lora), [`chat_template_file`](Self::chat_template_file) and
    /// [`threads`](Self::threads) apply. Without `quantize`, the matrices stay floats. The file appears whole or not at
    /// all, and replaces nothing but another GGUF file than the model's own. Memory holds a few rows at a time.
    ///
    /// ```
    /// use redraft::{Engine, Quantization};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// let path = folder.path().join("demo-q4_k_m.gguf");
    /// Engine::demo().quantize(Quantization::Q4_K_M).write_gguf(&path)?;
    /// assert_eq!(Engine::builder(&path).describe()?["architecture"], "qwen35");
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn write_gguf(&self, path: impl AsRef<Path>) -> Result<()> {
        let destination = Destination::new(path.as_ref())?;
        let plan = |reach| {
            let target = self.open_as_asked(reach)?;
            destination.ensure_apart_from(&target)?;
            Export::new(&target, self.recipe()).map(|export| (target, export))
        };
        // Whatever can be refused is, before any weights are downloaded.
        let cached = Some(plan(DownloadScope::Headers)?).filter(|(target, _)| !target.is_outline());
        let (target, export) = cached.map_or_else(|| plan(DownloadScope::Weights), Ok)?;
        target.notes.iter().chain(&export.notes).for_each(|note| tracing::warn!("{note}"));
        drop(target);
        let quantizing = self.quantization.is_some();
        let report = |done, total| (self.progress)(Progress { download: None, quantizing, done, total });
        destination.write(export, self.threads, &report)
    }

    /// The target with the chat template and the adapter that the options name.
    pub(super) fn open_as_asked(&self, reach: DownloadScope) -> Result<TargetWeights> {
        let report = |file: &str, done, total| (self.progress)(Progress::of_download(file, done, total));
        let chat_template = self.chat_template_file.as_deref().map(weights::read_chat_template).transpose()?;
        let mut target = weights::open_target(&self.model.reaching(reach), &report)?;
        if let Some((file, path)) = chat_template.zip(self.chat_template_file.as_ref()) {
            let replaced = target.text.replace_templates(&file);
            replaced.map_err(|error| error.context(path.display()).context("the chat template"))?;
        }
        self.merged(target)
    }

    pub(super) fn merged(&self, target: TargetWeights) -> Result<TargetWeights> {
        self.lora.iter().try_fold(target, |target, folder| weights::merge_adapter(target, folder, self.threads))
    }

    /// The work is done by [`keep_matrices`](Self::keep_matrices), or else as each matrix is loaded.
    pub(super) fn quantized(&self, target: TargetWeights) -> Result<TargetWeights> {
        match (self.recipe(), Store::from_environment().filter(|_| self.keeps_quantized)) {
            (Some(recipe), Some(store)) => weights::quantize_and_keep(target, recipe, self.threads, store),
            (Some(recipe), None) => weights::quantize_target(target, recipe, self.threads),
            (None, _) => Ok(target),
        }
    }

    /// Returns whether the target's quantised matrices lie ready on disk.
    pub(super) fn keep_matrices(&self, target: &TargetWeights) -> bool {
        let report = |done, total| (self.progress)(Progress { download: None, quantizing: true, done, total });
        target.keeper.as_ref().is_some_and(|keeper| keeper.keep(&report))
    }

    fn recipe(&self) -> Option<Recipe> {
        self.quantization.map(|quantization| match quantization {
            Quantization::Q8_0 => Recipe::Q8_0,
            Quantization::Q4_K_M => Recipe::Q4_K_M,
        })
    }
}
