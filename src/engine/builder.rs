//! The options of an engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::drafter::{DraftSource, DrafterChoice};
use crate::backend::vulkan;
use crate::draft::Drafter;
use crate::weights::Source;

/// Where the model runs. See [`EngineBuilder`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// A hardware GPU if one starts, and otherwise the CPU. [`Info::notes`](crate::Info::notes) says which and why.
    #[default]
    Auto,
    /// A Vulkan device, even a software one. It fails rather than use the CPU backend.
    Vulkan,
    /// The CPU.
    Cpu,
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Vulkan => "vulkan",
            Self::Cpu => "cpu",
        })
    }
}

/// How a drafter's matrices are held. It cannot change the output. See [`EngineBuilder`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DrafterType {
    /// Quantised to 8 bits at load, which halves the drafter's cost. A trained drafter also leaves out the rarer
    /// tokens of a large vocabulary, while the text does without them.
    Q8_0,
    /// As in the file.
    File,
    /// Like `Q8_0`, but with 5 bits, also for a file that has more. It is quicker still, and nearly as often right.
    Q5_0,
    /// `Q5_0` for a smaller model, whose every draft reads all its weights, and `Q8_0` for a trained drafter.
    #[default]
    Auto,
}

/// What a target in floats or FP8 is quantised to at load. It does change the output. See [`EngineBuilder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum Quantization {
    /// 8 bits with a scale per 32.
    Q8_0,
    /// llama.cpp's mix of this name: 4 bits, and 6 for the matrices that matter most.
    Q4_K_M,
}

/// How keys and values are cached. The two types give slightly different logits. See [`EngineBuilder`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvType {
    /// 16-bit floats.
    #[default]
    F16,
    /// 8 bits with a scale per 32, about half the memory.
    Q8_0,
}

/// How far a download or the loading has come. See [`EngineBuilder`].
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file being downloaded or checked against its hash, or `None` while the weights are being loaded.
    pub download: Option<&'a str>,
    /// Whether the weights are being quantised as they load.
    pub quantizing: bool,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

impl<'a> Progress<'a> {
    pub(crate) fn of_download(file: &'a str, done: u64, total: u64) -> Self {
        Self { download: Some(file), quantizing: false, done, total }
    }
}

/// Sets up an [`Engine`](crate::Engine).
///
/// ```
/// use redraft::{Backend, DrafterType, Engine, KvType};
///
/// let engine = Engine::demo()
///     .backend(Backend::Cpu)
///     .slots(4)
///     .context(1024)
///     .kv_type(KvType::Q8_0)
///     .drafter_type(DrafterType::File)
///     .on_progress(|progress| assert!(progress.done <= progress.total))
///     .build()?;
/// assert_eq!(engine.info().slots, 4);
/// # Ok::<(), redraft::Error>(())
/// ```
#[must_use]
pub struct EngineBuilder {
    pub(super) model: Source,
    pub(super) quantization: Option<Quantization>,
    pub(super) keeps_quantized: bool,
    pub(super) lora: Option<PathBuf>,
    pub(super) chat_template_file: Option<PathBuf>,
    pub(super) mmproj: Option<PathBuf>,
    pub(super) image_tokens: usize,
    pub(super) drafter: DrafterChoice,
    pub(super) drafter_type: DrafterType,
    pub(super) draft_window: Option<usize>,
    pub(super) copy_drafts: bool,
    /// Whether a request may draft from earlier ones of its scope.
    pub(super) recalls: bool,
    pub(super) trees: bool,
    pub(super) backend: Backend,
    /// The options of the main GPU, which is the last of several.
    pub(super) vulkan: vulkan::Options,
    pub(super) earlier_gpus: Vec<usize>,
    pub(super) split: Vec<f32>,
    #[cfg(feature = "remote")]
    pub(super) remotes: Vec<crate::remote::Remote>,
    pub(super) threads: Option<usize>,
    pub(super) slots: usize,
    pub(super) queue: usize,
    pub(super) context: Option<usize>,
    pub(super) prefill_chunk: usize,
    pub(super) kv_type: KvType,
    pub(super) cache_bytes: Option<u64>,
    pub(super) cache_dir: Option<PathBuf>,
    pub(super) cache_dir_bytes: u64,
    pub(super) gpu_layers: Option<usize>,
    pub(super) cpu_experts: bool,
    #[cfg(feature = "fault-injection")]
    pub(super) fail_at_pass: Option<u64>,
    pub(super) progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

impl EngineBuilder {
    pub(super) fn new(model: Source, drafter: Option<Source>) -> Self {
        Self {
            model,
            quantization: None,
            keeps_quantized: false,
            lora: None,
            chat_template_file: None,
            mmproj: None,
            image_tokens: 4096,
            drafter: drafter.map_or(DrafterChoice::Builtin, DrafterChoice::Files),
            drafter_type: DrafterType::default(),
            draft_window: None,
            copy_drafts: true,
            recalls: true,
            trees: true,
            backend: Backend::default(),
            vulkan: vulkan::Options::default(),
            earlier_gpus: Vec::new(),
            split: Vec::new(),
            #[cfg(feature = "remote")]
            remotes: Vec::new(),
            threads: None,
            slots: 1,
            queue: 64,
            context: None,
            prefill_chunk: 256,
            kv_type: KvType::default(),
            cache_bytes: None,
            cache_dir: None,
            cache_dir_bytes: 10 << 30,
            gpu_layers: None,
            cpu_experts: false,
            #[cfg(feature = "fault-injection")]
            fail_at_pass: None,
            progress: Arc::new(|_| {}),
        }
    }

    /// Quantises the target as it loads. One that is quantised already is refused.
    pub fn quantize(self, quantization: Quantization) -> Self {
        Self { quantization: Some(quantization), ..self }
    }

    /// Keeps what [`quantize`](Self::quantize) makes [on disk](crate::quantized), so that later starts need only load
    /// it. It cannot change the output. The command line does this by default, and a builder does not.
    pub fn keep_quantized(self, keeps_quantized: bool) -> Self {
        Self { keeps_quantized, ..self }
    }

    /// Merges the PEFT adapter in this folder into the target's weights, which must be unquantised, before any
    /// [`quantize`](Self::quantize).
    pub fn lora(self, folder: impl AsRef<Path>) -> Self {
        Self { lora: Some(folder.as_ref().into()), ..self }
    }

    /// Takes the tower for images from this `mmproj` file of llama.cpp's, `hf:OWNER/REPO/FILE` or Hugging Face folder.
    /// Without it, the tower is looked for with the model when the first image comes.
    pub fn mmproj(self, path: impl AsRef<Path>) -> Self {
        Self { mmproj: Some(path.as_ref().into()), ..self }
    }

    /// Scales each image down to at most so many tokens of 32 x 32 pixels, from 16 to 16,384. The default is 4,096, or
    /// the model's own limit if that is lower.
    pub fn image_tokens(self, most: usize) -> Self {
        Self { image_tokens: most, ..self }
    }

    /// Takes the Jinja chat template from this file, in place of the model's own. It may be a `tokenizer_config.json`.
    pub fn chat_template_file(self, path: impl AsRef<Path>) -> Self {
        Self { chat_template_file: Some(path.as_ref().into()), ..self }
    }

    /// The drafter, in place of [the default](DraftSource::Builtin). It cannot change the output.
    ///
    /// | Name | Drafts come from |
    /// |---|---|
    /// | As a model is named | A DFlash drafter, an assistant, a smaller model of any vocabulary, or a separate MTP head |
    /// | `mtp` | The target's own multi-token prediction head |
    /// | `copy` | Look-ups alone |
    /// | `auto` | [The best](DraftSource::Auto) that is on disk or can be downloaded. A [note](crate::Info::notes) says which |
    /// | `none` | Nowhere: every request decodes plain |
    ///
    /// A file with one of these names needs a folder before it, as in `./mtp`.
    pub fn drafter(self, drafter: impl AsRef<Path>) -> Self {
        self.draft_source(DraftSource::named(drafter))
    }

    /// Like [`drafter`](Self::drafter), with a type in place of the words.
    pub fn draft_source(self, source: DraftSource) -> Self {
        Self { drafter: source.into(), ..self }
    }

    /// A drafter of your own, in place of any other.
    pub fn custom_drafter(self, drafter: impl Drafter) -> Self {
        let name = std::any::type_name_of_val(&drafter);
        Self { drafter: DrafterChoice::Custom(Box::new(drafter), name), ..self }
    }

    /// How a drafter's matrices are held.
    pub fn drafter_type(self, drafter_type: DrafterType) -> Self {
        Self { drafter_type, ..self }
    }

    /// Lets the drafter see only the last `tokens` tokens. That helps one that was trained on short texts.
    pub fn draft_window(self, tokens: usize) -> Self {
        Self { draft_window: Some(tokens), ..self }
    }

    /// Under [`DraftLen::Auto`](crate::DraftLen::Auto) and in trees, drafts that are looked up (copies and successors)
    /// compete with the drafter's. `false` stops that.
    pub fn copy_drafts(self, copy_drafts: bool) -> Self {
        Self { copy_drafts, ..self }
    }

    /// `false` keeps [`DraftLen::Auto`](crate::DraftLen::Auto) to chains, and every round to 15 drafts. That saves the
    /// memory for wider passes.
    pub fn trees(self, trees: bool) -> Self {
        Self { trees, ..self }
    }

    /// Where the model runs.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// The Vulkan device with this index in [`devices`](crate::devices).
    pub fn device(self, index: usize) -> Self {
        self.devices([index])
    }

    /// Divides the layers over these Vulkan devices, in this order and by their total memory. The last also holds the
    /// head and the drafter. An index may repeat.
    pub fn devices(mut self, indices: impl IntoIterator<Item = usize>) -> Self {
        self.earlier_gpus = indices.into_iter().collect();
        self.vulkan.device = self.earlier_gpus.pop();
        self
    }

    /// Gives each of the [`devices`](Self::devices) this share of the layers, whatever its memory.
    pub fn split(self, shares: impl IntoIterator<Item = f32>) -> Self {
        Self { split: shares.into_iter().collect(), ..self }
    }

    /// Runs some layers, or their FFNs, on a worker. It may be called again for other layers.
    #[cfg(feature = "remote")]
    pub fn remote(mut self, remote: crate::remote::Remote) -> Self {
        self.remotes.push(remote);
        self
    }

    /// The CPU backend's threads. The default is one per physical core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How many requests run at once, from 1 (the default) to 64.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// How many more may wait (64 by default); a batch counts as one. Beyond that a request is refused as [`Busy`](crate::ErrorKind::Busy).
    pub fn queue(self, queue: usize) -> Self {
        Self { queue, ..self }
    }

    /// The most tokens in one request. The default is the model's own limit, at most 32,768, halved until it fits.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// The most prompt rows in a pass: 256 by default, and never more than 512.
    pub fn prefill_chunk(self, rows: usize) -> Self {
        Self { prefill_chunk: rows, ..self }
    }

    /// How keys and values are cached.
    pub fn kv_type(self, kv_type: KvType) -> Self {
        Self { kv_type, ..self }
    }

    /// The most memory for the prefix cache; 0 turns it off. The default is an eighth of the device's memory, at most
    /// 4 GiB, halved until it fits.
    pub fn prefix_cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// Keeps the prefix cache and the learnt drafts in this folder too, for later processes. It needs the cache in
    /// memory. See [`CacheDir`](crate::CacheDir).
    pub fn cache_dir(self, path: impl AsRef<Path>) -> Self {
        Self { cache_dir: Some(path.as_ref().into()), ..self }
    }

    /// The most that the [`cache_dir`](Self::cache_dir) holds, of all models together: 10 GiB by default.
    pub fn cache_dir_bytes(self, bytes: u64) -> Self {
        Self { cache_dir_bytes: bytes, ..self }
    }

    /// Runs only the last `layers` layers on the GPU, and the others on the CPU.
    pub fn gpu_layers(self, layers: usize) -> Self {
        Self { gpu_layers: Some(layers), ..self }
    }

    /// Runs all experts on the CPU. Without this, only those that the GPU has no room for do.
    pub fn cpu_experts(self, cpu_experts: bool) -> Self {
        Self { cpu_experts, ..self }
    }

    /// Calls `report` during downloads and loading.
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(report), ..self }
    }

    /// For testing failure paths: the device is lost in the `nth` pass of the target or the drafter, counted from 1.
    #[cfg(feature = "fault-injection")]
    #[doc(hidden)]
    pub fn fail_at_pass(self, nth: u64) -> Self {
        Self { fail_at_pass: Some(nth), ..self }
    }
}

impl std::fmt::Debug for EngineBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EngineBuilder")
            .field("model", &self.model)
            .field("backend", &self.backend)
            .finish_non_exhaustive()
    }
}
