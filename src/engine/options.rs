//! An engine's options as data.

use std::path::PathBuf;

use serde::Deserialize;

use super::{Backend, DraftSource, DrafterType, EngineBuilder, KvType, Quantization};
use crate::Result;

/// The settings of an [`EngineBuilder`], read with `serde`.
///
/// Each field has the name of the builder's method, and an unknown one is an error. Variants are in lower case, as in
/// `q4_k_m` and `on_disk`. `remote` is a list of places as `--remote` takes them, and `remote_ca` a file for them all.
///
/// ```
/// use redraft::{Engine, EngineOptions};
///
/// let options = EngineOptions::from_json(r#"{"backend": "cpu", "slots": 4, "kv_type": "q8_0"}"#)?;
/// assert_eq!(Engine::demo().options(options).build()?.info().slots, 4);
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an engine's options")]
pub struct EngineOptions {
    quantize: Option<Quantization>,
    keep_quantized: Option<bool>,
    lora: Option<PathBuf>,
    chat_template_file: Option<PathBuf>,
    mmproj: Option<PathBuf>,
    image_tokens: Option<usize>,
    draft_source: Option<DraftSource>,
    drafter: Option<PathBuf>,
    drafter_type: Option<DrafterType>,
    draft_window: Option<usize>,
    copy_drafts: Option<bool>,
    trees: Option<bool>,
    backend: Option<Backend>,
    device: Option<usize>,
    devices: Option<Vec<usize>>,
    split: Option<Vec<f32>>,
    #[cfg(feature = "remote")]
    remote: Option<Vec<Place>>,
    #[cfg(feature = "remote")]
    remote_ca: Option<PathBuf>,
    threads: Option<usize>,
    slots: Option<usize>,
    queue: Option<usize>,
    context: Option<usize>,
    prefill_chunk: Option<usize>,
    kv_type: Option<KvType>,
    prefix_cache_bytes: Option<u64>,
    cache_dir: Option<PathBuf>,
    cache_dir_bytes: Option<u64>,
    gpu_layers: Option<usize>,
    cpu_experts: Option<bool>,
}

#[cfg(feature = "remote")]
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Place(crate::remote::Remote);

#[cfg(feature = "remote")]
impl TryFrom<String> for Place {
    type Error = crate::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse().map(Self)
    }
}

impl EngineOptions {
    /// Reads them from JSON. An error names the field at fault.
    pub fn from_json(json: &str) -> Result<Self> {
        super::forms::from_json("the options", json)
    }
}

impl EngineBuilder {
    /// Applies the settings that `options` has, and leaves the others as they are.
    pub fn options(mut self, options: EngineOptions) -> Self {
        macro_rules! apply {
            ($($setting:ident),+) => { $(self = options.$setting.into_iter().fold(self, Self::$setting);)+ };
        }
        apply!(quantize, keep_quantized, lora, chat_template_file, mmproj, image_tokens);
        apply!(draft_source, drafter, drafter_type, draft_window, copy_drafts, trees);
        apply!(backend, device, devices, split, threads, gpu_layers, cpu_experts);
        apply!(slots, queue, context, prefill_chunk, kv_type, prefix_cache_bytes, cache_dir, cache_dir_bytes);
        #[cfg(feature = "remote")]
        for Place(remote) in options.remote.into_iter().flatten() {
            self = self.remote(options.remote_ca.iter().fold(remote, crate::remote::Remote::ca_file));
        }
        self
    }
}
