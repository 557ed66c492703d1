//! From a drafter's shape and tensors to its canonical weights, and whether it fits a target.

use serde_json::Value;

use super::config::Config;
use super::draft_heads::{self, MARKOV_EMBEDDING, TOKEN_MAP};
use super::layer::{AttentionSpec, LayerSpec, Norms};
use super::rope::Share;
use super::scope::{EMBEDDING, FINAL_NORM, Format, HEAD, Names, Scope};
use super::settings::{Settings, unsupported};
use super::shape::{Dflash2Shape, Dialect, DrafterShape};
use super::tensors::Tensors;
use super::{
    BlockConvWeights, DrafterScales, DrafterWeights, LayerWeights, Mask, SelectorWeights, TargetWeights, limits,
};
use crate::error::{Result, ensure, error};

const PREDECESSOR: Names = ["candidate_selector.predecessor_codebook", "selector_predecessor.weight"];

/// Parts of the keys with which related networks announce what is not implemented here.
const FOREIGN_SETTINGS: [&str; 8] =
    ["code_bridge", "domino", "sink", "softcap", "embedding_scale", "output_multiplier", "logit_scale", "value_scale"];

/// Whether a setting switches nothing on: it is off, or a factor of 1.
pub(super) fn is_neutral(key: &str, value: &Value) -> bool {
    let neutral = if key.ends_with("scale") || key.ends_with("multiplier") { 1.0 } else { 0.0 };
    matches!(value, Value::Null | Value::Bool(false)) || value.as_f64() == Some(neutral)
}

pub(super) fn refuse_foreign_settings<'a>(keys: impl Iterator<Item = &'a str>, settings: &Settings) -> Result<()> {
    for key in keys.filter(|key| FOREIGN_SETTINGS.iter().any(|part| key.contains(part))) {
        if let Some(value) = settings.get(key).filter(|value| !is_neutral(key, value)) {
            return Err(unsupported(key, &value));
        }
    }
    Ok(())
}

impl DrafterScales {
    pub(super) const NONE: Self = Self { embedding: 1.0, with_targets_scale: false, logits: 1.0, logit_cap: None };
    const KEYS: [Names<'static>; 3] = [
        ["input_embedding_scale", "embedding_scale"],
        ["output_multiplier", "logit_scale"],
        ["final_logit_softcapping"; 2],
    ];

    /// Whether this is one of its settings. In GGUF the key begins with the architecture.
    pub(super) fn reads(key: &str, format: Format) -> bool {
        let own = if format == Format::Gguf { key.split_once('.').map_or("", |(_, own)| own) } else { key };
        Self::KEYS.into_iter().any(|keys| format.pick(keys) == own)
    }

    pub(super) fn read(config: &Config) -> Result<Self> {
        let [embedding, logits, logit_cap] = Self::KEYS.map(|keys| config.factor(keys));
        let embedding = embedding?;
        // llama.cpp's converter has put the target's scale into the one that it writes.
        let with_targets_scale = config.format == Format::HuggingFace || embedding.is_none();
        let (embedding, logits) = (embedding.unwrap_or(1.0), logits?.unwrap_or(1.0));
        Ok(Self { embedding, with_targets_scale, logits, logit_cap: logit_cap? })
    }
}

impl Dflash2Shape {
    /// DFlash2's settings have the same names in every dialect. One of them calls for all.
    pub(super) const KEYS: [&str; 4] = ["conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"];

    pub(super) fn read(settings: &Settings) -> Result<Option<Self>> {
        if Self::KEYS.iter().all(|key| settings.get(key).is_none_or(|value| is_neutral(key, &value))) {
            return Ok(None);
        }
        let [conv_taps, group_size, rank, candidates] = Self::KEYS;
        Ok(Some(Self {
            conv_taps: settings.count(conv_taps, limits::DRAFT_CONV_TAPS)?,
            group_size: settings.count(group_size, limits::WIDTH)?,
            rank: settings.count(rank, limits::SELECTOR_RANK)?,
            candidates: settings.count(candidates, limits::SELECTOR_CANDIDATES)?,
        }))
    }
}

/// The layer of all drafters but DeepSpec's for Gemma is Qwen3's, whatever the target is.
pub(super) fn describe_layer(config: &Config, dialect: Dialect) -> Result<LayerSpec> {
    let mut attention = AttentionSpec { head_norms: true, ..config.attention(Share::WholeHeads)? };
    attention.shape.rope.adjacent_pairs = config.settings.flag("rope_is_neox_style")? == Some(false);
    let norms = if dialect == Dialect::Beellama { Norms::BeforeAndPostAttention } else { Norms::Before };
    Ok(LayerSpec { norms, ..LayerSpec::new(attention, config.dense_ffn()?) })
}

pub(super) fn assemble(name: String, shape: DrafterShape, mut tensors: Tensors) -> Result<DrafterWeights> {
    let (hidden, taps) = (shape.hidden, &shape.taps);
    ensure!((1..=limits::DRAFT_TAPS).contains(&taps.len()), Load, "it reads {} layers of its target", taps.len());
    let distinct = (1..taps.len()).all(|index| !taps[..index].contains(&taps[index]));
    ensure!(distinct, Load, "it reads a layer of its target twice: {taps:?}");
    // The reverse of `d2t`, and copies of the target's that served in training.
    tensors.skip(|name| ["t2d", "verifier_lm_head.weight", "verifier_norm.weight"].contains(&name));

    let (dialect, format, fusion, fusion_norm) = match shape.dialect {
        Dialect::ZLab => ("z-lab", Format::HuggingFace, "fc.weight", "hidden_norm.weight"),
        Dialect::Speculators => ("speculators", Format::HuggingFace, "fc.weight", "hidden_norm.weight"),
        Dialect::LlamaCpp => ("llama.cpp", Format::Gguf, "fc.weight", "enc.output_norm.weight"),
        Dialect::Beellama => ("beellama", Format::Gguf, "dflash_fc.weight", "dflash_hidden_norm.weight"),
    };
    let rows_of = |names: Names| tensors.rows(format.pick(names));
    let (reduced, whole) =
        (rows_of(TOKEN_MAP), [EMBEDDING, PREDECESSOR, MARKOV_EMBEDDING].into_iter().find_map(rows_of));
    // Some writers give the size of a reduced vocabulary in place of the target's.
    let vocabulary = [shape.vocabulary, whole, rows_of(HEAD).filter(|_| reduced.is_none())];
    let vocabulary = vocabulary.into_iter().flatten().find(|&size| Some(size) != reduced).or(whole);
    let rows = vocabulary.unwrap_or(1);
    ensure!((1..=limits::VOCABULARY).contains(&rows), Unsupported, "a vocabulary of {rows} tokens is not supported");

    let mut scope = Scope::new(&mut tensors, format, "", hidden, 0.0);
    let (tokens, head_rows) = (draft_heads::tokens(&mut scope)?, reduced.unwrap_or(rows));
    let mut own = |names, rows| scope.has(names).then(|| scope.matrix(names, rows, hidden)).transpose();
    let (embedding, head) = (own(EMBEDDING, rows)?, own(HEAD, head_rows)?);
    let (markov, confidence) = draft_heads::dspark(&mut scope, shape.dspark, rows, head_rows)?;
    let is_dspark = markov.is_some() || confidence.is_some();
    ensure!(
        !is_dspark || shape.dflash2.is_none(),
        Unsupported,
        "DSpark's heads beside DFlash2's selector are not supported"
    );
    let weights = DrafterWeights {
        name,
        dialect,
        hidden,
        norm_eps: shape.norm_eps,
        scales: shape.scales,
        block_size: shape.block_size,
        from_anchor: shape.dspark.from_anchor.unwrap_or(is_dspark),
        mask_token: shape.mask_token as u32,
        vocabulary,
        target_layers: shape.target_layers,
        fusion: scope.tensors.matrix(fusion, hidden, taps.len() * hidden)?,
        fusion_norm: scope.tensors.values(fusion_norm, &[hidden])?,
        layers: (shape.sliding.iter().enumerate())
            .map(|(index, &sliding)| layer(&mut scope.layer(index), &shape, sliding))
            .collect::<Result<_>>()?,
        final_norm: scope.norm(FINAL_NORM, hidden)?,
        embedding,
        head,
        tokens,
        markov,
        confidence,
        selector: shape.dflash2.map(|dflash2| selector(&mut scope, dflash2, rows)).transpose()?,
        taps: shape.taps,
    };
    tensors.finish()?;
    Ok(weights)
}

fn layer(scope: &mut Scope, shape: &DrafterShape, sliding: bool) -> Result<LayerWeights> {
    let mask = Mask {
        causal: shape.causal.unwrap_or(sliding),
        window: shape.window.filter(|_| sliding || shape.all_slide),
        anchored: shape.dialect == Dialect::Speculators,
    };
    let mut layer = shape.layer.with_mask(mask).read(scope)?;
    if let Some(dflash2) = shape.dflash2 {
        layer.mixer_frame.conv = Some(conv(scope, ["attention", "attn"], dflash2)?);
        layer.ffn_frame.conv = Some(conv(scope, ["mlp", "ffn"], dflash2)?);
    }
    Ok(layer)
}

fn conv(scope: &mut Scope, [module, block]: Names, shape: Dflash2Shape) -> Result<BlockConvWeights> {
    let (hidden, taps, group_size) = (scope.hidden, shape.conv_taps, shape.group_size);
    ensure!(hidden.is_multiple_of(group_size), Load, "groups of {group_size} do not divide the hidden size {hidden}");
    let base = [&*format!("{module}_conv.base_kernel"), &*format!("{block}_conv_base")];
    let projection = [&*format!("{module}_conv.kernel_projection.weight"), &*format!("{block}_conv_proj.weight")];
    Ok(BlockConvWeights {
        taps,
        group_size,
        base: scope.values(base, &[2, taps, hidden])?,
        projection: scope.matrix(projection, 2 * taps * hidden / group_size, hidden)?,
    })
}

fn selector(scope: &mut Scope, shape: Dflash2Shape, vocabulary: usize) -> Result<SelectorWeights> {
    let Dflash2Shape { rank, candidates, .. } = shape;
    let successor = ["candidate_selector.successor_codebook", "selector_successor.weight"];
    let gate = ["candidate_selector.hidden_projection.weight", "selector_hidden.weight"];
    Ok(SelectorWeights {
        candidates: candidates.min(vocabulary),
        predecessor: scope.matrix(PREDECESSOR, vocabulary, rank)?,
        successor: scope.matrix(successor, vocabulary, rank)?,
        gate: scope.matrix(gate, rank, scope.hidden)?,
    })
}

/// Refuses a pair that cannot work together, with the shapes of both.
pub(super) fn check_pair(drafter: &DrafterWeights, target: &TargetWeights) -> Result<()> {
    let (layers, vocabulary) = (target.layers.len(), target.embedding.rows);
    let cause = if drafter.hidden != target.hidden {
        "the hidden sizes differ"
    } else if drafter.vocabulary.is_some_and(|own| own != vocabulary) {
        "the vocabularies differ"
    } else if drafter.taps.iter().any(|&tap| tap >= layers) {
        "it reads a layer that the target does not have"
    } else if drafter.target_layers.is_some_and(|own| own != layers) {
        "it was trained for another number of layers"
    } else if drafter.tokens.iter().flatten().any(|&token| token as usize >= vocabulary) {
        "its reduced vocabulary has a token outside the target's"
    } else if drafter.mask_token as usize >= vocabulary {
        "its mask token is outside the vocabulary"
    } else {
        return Ok(());
    };
    let own_vocabulary = drafter.vocabulary.map(|size| format!(", a vocabulary of {size}")).unwrap_or_default();
    let own_layers = drafter.target_layers.map(|count| format!(" of {count}")).unwrap_or_default();
    Err(error!(
        Load,
        "the drafter does not fit {}: {cause}. The drafter has hidden size {}{own_vocabulary} and mask token {}, and \
         reads layers {:?}{own_layers}; the target has hidden size {}, a vocabulary of {vocabulary} and {layers} \
         layers",
        target.name,
        drafter.hidden,
        drafter.mask_token,
        drafter.taps,
        target.hidden
    ))
}
