//! The options that several commands share.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueHint};
use redraft::remote::Remote;
use redraft::{
    Backend, DraftLen, DraftSource, DrafterType, Engine, EngineBuilder, ErrorKind, Image, KvType, Message,
    Quantization, Request, Rollback, SpeculativeConfig, diagnostics,
};

use super::failure::{Failure, Outcome};
use super::meter::Meter;
use super::terminal::{inline, remark};
use super::{input, prompts};

/// The options that lower the memory that a model needs.
pub const MEMORY_REMEDIES: &str =
    "a shorter --context, fewer --slots, --kv q8_0 or --cache-mib 0; on a GPU, --gpu-layers or --cpu-experts";

const DRAFTER_TYPES: [(&str, DrafterType); 4] = [
    ("auto", DrafterType::Auto),
    ("q8_0", DrafterType::Q8_0),
    ("q5_0", DrafterType::Q5_0),
    ("file", DrafterType::File),
];

/// A parser for one of the named values.
pub fn one_of<T: Copy + Send + Sync + 'static>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| *name))
        .map(|given| choices.iter().find(|(name, _)| *name == given).expect("it was a possible value").1)
}

/// A device's name, and how it is reached.
pub fn place(backend: Backend, device: &str) -> String {
    if backend == Backend::Vulkan { format!("{device} through Vulkan") } else { device.into() }
}

pub fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

/// As much of `asked` as the engine can draft.
pub fn within_limits(asked: DraftLen, engine: &Engine) -> DraftLen {
    match asked {
        DraftLen::Fixed(drafts) => DraftLen::Fixed(drafts.min(engine.info().max_drafts)),
        DraftLen::Tree(drafts) => DraftLen::Tree(drafts.min(engine.info().max_tree_drafts)),
        other => other,
    }
}

pub fn rollback() -> impl TypedValueParser<Value = Rollback> {
    one_of(&[("replay", Rollback::Replay), ("redecode", Rollback::Redecode)])
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    /// `auto` takes a hardware GPU, or else the CPU; `vulkan` takes a software device too
    #[arg(long, default_value = "auto")]
    #[arg(value_parser = one_of(&[("auto", Backend::Auto), ("vulkan", Backend::Vulkan), ("cpu", Backend::Cpu)]))]
    pub backend: Backend,
    /// The Vulkan device with this number in `redraft devices`, or several to divide the layers over
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub device: Vec<usize>,
    /// The CPU backend's threads [default: one per physical core]
    #[arg(long, value_name = "N", value_parser = positive())]
    threads: Option<usize>,
    /// Run under Vulkan's validation layer, and fail on any message from it
    #[arg(long, hide = true)]
    validate: bool,
}

impl DeviceOptions {
    pub fn apply(&self, builder: EngineBuilder) -> Outcome<EngineBuilder> {
        if self.backend == Backend::Cpu && !self.device.is_empty() {
            return Err(Failure::Usage("--device names a Vulkan device, so it cannot go with --backend cpu".into()));
        }
        let builder = if self.validate { diagnostics::validated(builder) } else { builder };
        let builder = builder.backend(self.backend).devices(self.device.iter().copied());
        Ok(self.threads.into_iter().fold(builder, EngineBuilder::threads))
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A GGUF file, a Hugging Face folder or hf:OWNER/REPO[:QUANT|/FILE] [default: the built-in toy and its drafter]
    #[arg(short, long, value_hint = ValueHint::AnyPath)]
    pub model: Option<PathBuf>,
    /// Quantise an unquantised model as it loads; this does change the output
    #[arg(long, value_name = "TYPE")]
    #[arg(value_parser = one_of(&[("q8_0", Quantization::Q8_0), ("q4_k_m", Quantization::Q4_K_M)]))]
    quantize: Option<Quantization>,
    /// Do not keep the result of --quantize on disk for the next start, nor use one that was kept
    #[arg(long, requires = "quantize")]
    no_keep: bool,
    /// Merge this PEFT adapter into an unquantised model as it loads
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    lora: Option<PathBuf>,
    /// The tower for images, as llama.cpp's mmproj file or hf:OWNER/REPO/FILE [default: the one beside the model]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    mmproj: Option<PathBuf>,
    /// Scale each image down to at most N tokens of 32 x 32 pixels [default: 4096]
    #[arg(long, value_name = "N", value_parser = positive())]
    image_tokens: Option<usize>,
    /// A Jinja chat template or a tokenizer_config.json, in place of the model's own
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    chat_template_file: Option<PathBuf>,
    /// A trained drafter or a smaller model of any vocabulary, named in the same ways; `mtp` for the model's own head;
    /// `copy` for look-ups alone; `none`; or `auto` for the best that is on disk or can be downloaded [default: the
    /// best on disk]
    #[arg(short, long, value_hint = ValueHint::AnyPath)]
    pub drafter: Option<PathBuf>,
    /// The most bits that a drafter's weights keep (`auto`: 5 for a smaller model, else 8); it cannot change the output
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = one_of(&DRAFTER_TYPES))]
    drafter_type: DrafterType,
    /// Let the drafter see only the last N tokens
    #[arg(long, value_name = "N", value_parser = positive())]
    draft_window: Option<usize>,
    /// Under `--draft auto` and in trees, do not let drafts that are looked up compete with the drafter's
    #[arg(long)]
    no_copy: bool,
    /// Keep `--draft auto` to chains, and every round to 15 drafts, which saves a little memory
    #[arg(long)]
    no_trees: bool,
    /// The most tokens in one request [default: the model's limit, at most 32768]
    #[arg(long, value_name = "N", value_parser = positive())]
    context: Option<usize>,
    /// The most prompt rows in a pass [default: 256]
    #[arg(long, value_name = "N", value_parser = positive())]
    prefill_chunk: Option<usize>,
    /// How keys and values are cached
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    #[arg(value_parser = one_of(&[("f16", KvType::F16), ("q8_0", KvType::Q8_0)]))]
    kv: KvType,
    /// Run only this many layers on the GPU, and the others on the CPU
    #[arg(long, value_name = "N")]
    gpu_layers: Option<usize>,
    /// Run all experts on the CPU
    #[arg(long)]
    cpu_experts: bool,
    /// Each --device's share of the layers, such as 3,1 [default: by their memory]
    #[arg(long, value_name = "SHARES", value_delimiter = ',', action = clap::ArgAction::Set)]
    split: Vec<f32>,
    /// Run layers A to B, counted from 0, or only their FFNs, on a `redraft worker`; may be repeated. Both ends read
    /// their key from REDRAFT_WORKER_KEY
    #[arg(long, value_name = "layers|ffn:A-B@HOST:PORT")]
    remote: Vec<Remote>,
    /// Reach workers over TLS, and trust the certificates in this PEM file
    #[arg(long, value_name = "FILE", requires = "remote", value_hint = ValueHint::FilePath)]
    remote_ca: Option<PathBuf>,
    /// Lose the device in the Nth pass, to try the failure path
    #[cfg(feature = "fault-injection")]
    #[arg(long, value_name = "N", hide = true)]
    fail_at_pass: Option<u64>,
    #[command(flatten)]
    pub device: DeviceOptions,
}

impl ModelOptions {
    pub fn source(&self) -> EngineBuilder {
        self.model.as_ref().map_or_else(Engine::demo, |model| Engine::builder(model).draft_source(DraftSource::OnDisk))
    }

    /// Applies the options over a command's own defaults in `builder`.
    pub fn apply(&self, builder: EngineBuilder) -> Outcome<EngineBuilder> {
        let builder = builder.drafter_type(self.drafter_type).kv_type(self.kv).cpu_experts(self.cpu_experts);
        let builder = builder.copy_drafts(!self.no_copy).trees(!self.no_trees);
        let builder = self.quantize.into_iter().fold(builder, EngineBuilder::quantize).keep_quantized(!self.no_keep);
        let builder = self.lora.iter().fold(builder, EngineBuilder::lora);
        let builder = self.mmproj.iter().fold(builder, EngineBuilder::mmproj);
        let builder = self.image_tokens.into_iter().fold(builder, EngineBuilder::image_tokens);
        let builder = self.chat_template_file.iter().fold(builder, EngineBuilder::chat_template_file);
        let builder = self.drafter.iter().fold(builder, EngineBuilder::drafter);
        let builder = self.draft_window.into_iter().fold(builder, EngineBuilder::draft_window);
        let builder = self.context.into_iter().fold(builder, EngineBuilder::context);
        let builder = self.prefill_chunk.into_iter().fold(builder, EngineBuilder::prefill_chunk);
        let builder = self.gpu_layers.into_iter().fold(builder, EngineBuilder::gpu_layers);
        let remotes = self.remote.iter().map(|remote| self.remote_ca.iter().fold(remote.clone(), Remote::ca_file));
        let builder = remotes.fold(builder.split(self.split.iter().copied()), EngineBuilder::remote);
        #[cfg(feature = "fault-injection")]
        let builder = self.fail_at_pass.into_iter().fold(builder, EngineBuilder::fail_at_pass);
        self.device.apply(builder)
    }

    /// Loads with a progress bar, and says what runs where.
    pub fn load(&self, builder: EngineBuilder) -> Outcome<Engine> {
        let meter = Meter::new();
        let loading = meter.clone();
        let engine = self.apply(builder)?.on_progress(move |progress| loading.loading(progress)).build();
        meter.clear();
        let engine = engine.map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => Failure::Failed(format!("{error}\nas options: {MEMORY_REMEDIES}")),
            _ => error.into(),
        })?;
        let info = engine.info();
        info.notes.iter().for_each(|note| remark(note));
        let drafter = info.drafter.as_deref().map_or("no drafter".into(), |name| format!("the drafter {name}"));
        remark(&inline(&format!("{} with {drafter}, on {}", info.model, place(info.backend, &info.device))));
        Ok(engine)
    }

    /// Keeps anyone from taking the toy for a real model.
    pub fn introduce_demo(&self) {
        if self.model.is_none() {
            remark(&format!("{}\n", prompts::about_the_demo()));
        }
    }

    pub fn has_drafter(&self) -> bool {
        self.drafter.as_ref().map(DraftSource::named) != Some(DraftSource::None)
    }

    /// For a command whose requests may each ask for drafts. If they are plain by default, no drafter is looked for.
    pub fn source_for(&self, drafts: &DraftOptions) -> EngineBuilder {
        let is_unwanted = drafts.draft.is_plain() && self.model.is_some();
        if is_unwanted { self.source().draft_source(DraftSource::None) } else { self.source() }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Serving")]
pub struct CapacityOptions {
    /// How many requests run at once [default: 4 for serve, and otherwise 1]
    #[arg(long, value_name = "N", value_parser = positive())]
    slots: Option<usize>,
    /// The most MiB for the prefix cache; 0 turns it off [default: an eighth of the memory, at most 4096]
    #[arg(long, value_name = "MIB")]
    cache_mib: Option<u32>,
}

impl CapacityOptions {
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        let builder = self.slots.into_iter().fold(builder, EngineBuilder::slots);
        self.cache_mib.into_iter().fold(builder, |builder, mib| builder.prefix_cache_bytes(u64::from(mib) << 20))
    }
}

#[derive(Args)]
pub struct EscapeOption {
    /// Special tokens in messages are text, and cannot pose as a turn; =false reads them as tokens
    #[arg(long, value_name = "BOOL", default_value_t = true, default_missing_value = "true")]
    #[arg(num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set, hide_possible_values = true)]
    pub escape_special_tokens: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct ChatOptions {
    /// A system message
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// Ask a reasoning model to answer at once
    #[arg(long)]
    no_thinking: bool,
    #[command(flatten)]
    escape: EscapeOption,
}

impl ChatOptions {
    pub fn request(&self, turns: &[Message]) -> Request {
        let request = Request::chat(self.system.iter().map(Message::system).chain(turns.iter().cloned()));
        let request = request.escape_special_tokens(self.escape.escape_special_tokens);
        if self.no_thinking { request.template_arg("enable_thinking", false) } else { request }
    }
}

/// The pictures come first, as models are trained to see them.
pub fn question(images: impl IntoIterator<Item = Image>, text: &str) -> Message {
    images.into_iter().fold(Message::user(""), Message::with_image).with_text(text)
}

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct PromptOptions {
    /// A picture to put before the prompt: PNG, JPEG, WebP or GIF; may be repeated
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with_all = ["raw", "prompt_ids"])]
    image: Vec<PathBuf>,
    /// Continue the text as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "no_thinking"])]
    raw: bool,
    /// Token ids in place of a prompt
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', conflicts_with_all = ["prompt", "system", "no_thinking"])]
    prompt_ids: Vec<u32>,
    #[command(flatten)]
    chat: ChatOptions,
}

impl PromptOptions {
    pub fn token_request(&self) -> Option<Request> {
        (!self.prompt_ids.is_empty()).then(|| Request::tokens(&self.prompt_ids[..]))
    }

    pub fn images(&self) -> Outcome<Vec<Image>> {
        self.image.iter().map(|path| input::read_image(path)).collect()
    }

    /// The reply's text will be all that the model writes, its reasoning included.
    pub fn text_request(&self, images: &[Image], prompt: &str) -> Outcome<Request> {
        // A file's last newline is no part of a question, but it is part of a text to be continued.
        let prompt = if self.raw { prompt } else { prompt.trim_end_matches('\n') };
        let is_empty = prompt.is_empty() || (!self.raw && prompt.trim().is_empty());
        if is_empty && images.is_empty() {
            return Err(Failure::Usage("the prompt is empty".into()));
        }
        Ok(if self.raw {
            Request::text(prompt)
        } else {
            self.chat.request(&[question(images.iter().cloned(), prompt)]).parse_reasoning(false)
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Drafts")]
pub struct DraftOptions {
    /// Drafts per round: a chain of N, where 0 is plain decoding, or a tree of up to 63
    #[arg(long, value_name = "auto|N|tree:N", default_value = "auto")]
    draft: DraftLen,
    /// How rejected drafts leave the recurrent state; it cannot change the output
    #[arg(long, value_name = "METHOD", default_value = "replay", value_parser = rollback())]
    rollback: Rollback,
}

impl DraftOptions {
    pub fn speculation(&self) -> SpeculativeConfig {
        SpeculativeConfig { draft_len: self.draft, rollback: self.rollback }
    }

    /// Says so if the engine cannot draft as much as was asked.
    pub fn mention_limit(&self, engine: &Engine) {
        match within_limits(self.draft, engine) {
            possible if possible == self.draft => {}
            DraftLen::Fixed(most @ 1..) => remark(&format!("the drafter gives at most {most} drafts a round")),
            DraftLen::Tree(most @ 1..) => remark(&format!("a tree has at most {most} drafts here")),
            _ => remark("nothing will be drafted with -d none"),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reply")]
pub struct ReplyOptions {
    /// The most tokens to generate
    #[arg(short = 'n', long, value_name = "N", value_parser = positive())]
    pub max_tokens: Option<usize>,
    /// Generate end tokens like any other
    #[arg(long)]
    ignore_eos: bool,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Colour the tokens that were drafted, and those that replaced a wrong draft
    #[arg(long)]
    pub show_drafts: bool,
    #[command(flatten)]
    pub drafts: DraftOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
struct SamplingOptions {
    /// 0 is greedy [default: 0]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among the K most likely tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the fewest tokens that hold this share
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample among the tokens at least this share as likely as the best
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Makes sampling repeatable, whatever the drafter
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Above 1, discourages tokens that are in the prompt or the reply
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Is taken from the logit of each token that is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Is taken from a token's logit for each time that it is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Take the settings not given here from the model's own files
    #[arg(long)]
    model_sampling: bool,
}

impl ReplyOptions {
    pub fn apply(&self, request: Request) -> Request {
        let request = request.speculation(self.drafts.speculation());
        let request = self.max_tokens.into_iter().fold(request.ignore_eos(self.ignore_eos), Request::max_tokens);
        self.sampling.apply(self.stop.iter().fold(request, Request::stop))
    }
}

impl SamplingOptions {
    fn apply(&self, request: Request) -> Request {
        let request = self.temperature.into_iter().fold(request, Request::temperature);
        let request = self.top_k.into_iter().fold(request, Request::top_k);
        let request = self.top_p.into_iter().fold(request, Request::top_p);
        let request = self.min_p.into_iter().fold(request, Request::min_p);
        let request = self.seed.into_iter().fold(request, Request::seed);
        let request = self.repetition_penalty.into_iter().fold(request, Request::repetition_penalty);
        let request = self.presence_penalty.into_iter().fold(request, Request::presence_penalty);
        self.frequency_penalty.into_iter().fold(request, Request::frequency_penalty).model_sampling(self.model_sampling)
    }
}
