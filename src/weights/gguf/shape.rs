//! The shapes that GGUF metadata describes.

use super::header::Metadata;
use super::text::TOKENS;
use crate::error::{Result, ensure, error};
use crate::weights::assistant::{self, AssistantShape};
use crate::weights::config::{Config, WINDOW};
use crate::weights::drafter::{self, refuse_foreign_settings};
use crate::weights::family::{Family, gemma4};
use crate::weights::scope::{EMBEDDING, Format, HEAD};
use crate::weights::shape::{Dflash2Shape, Dialect, DrafterShape, DsparkSettings, TargetShape};
use crate::weights::tensors::Tensors;
use crate::weights::{DrafterScales, Mask, limits};

pub(in crate::weights) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Whether a file has the tensors of a target's first layer, which one with only a multi-token head has not.
pub(super) fn has_trunk(tensors: &Tensors) -> bool {
    tensors.contains("blk.0.attn_norm.weight")
}

/// Also takes the tensors that are really settings, and returns those of the multi-token blocks.
pub(super) fn target(
    metadata: &Metadata,
    family: &'static Family,
    tensors: &mut Tensors,
) -> Result<(TargetShape, Tensors)> {
    let divisors = rope_divisors(tensors)?;
    let config = Config { rope_divisors: divisors.as_deref(), ..config(metadata, family.name, tensors)? };
    let blocks = config.blocks;
    let layers = blocks - config.settings.integer("nextn_predict_layers", 0..=blocks - 1)?.unwrap_or(0);
    let block_of = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
    let mtp = tensors.split_off(|name| block_of(name).is_some_and(|block| (layers..blocks).contains(&block)));
    ensure!(
        layers == blocks || has_trunk(tensors) || mtp.len() > 0,
        Load,
        "it holds only a multi-token prediction block, not a whole model"
    );
    let config = Config { layers, ..config };
    let network = (family.describe)(&config)?;
    // A head by itself may leave the embedding to its target.
    let listed = metadata.len_of(TOKENS).filter(|_| !has_trunk(tensors));
    let vocabulary =
        tensors.rows(EMBEDDING[1]).or(listed).ok_or_else(|| error!(Load, "the tensor {} is missing", EMBEDDING[1]))?;
    let vocabulary = limits::vocabulary(vocabulary)?;
    let shape = TargetShape {
        family,
        hidden: config.hidden,
        vocabulary,
        max_context: config.settings.count("context_length", limits::CONTEXT)?,
        norm_eps: config.norm_eps()?,
        tied_head: !tensors.contains(HEAD[1]),
        network,
        rope_divisors: divisors.clone(),
    };
    Ok((shape, mtp))
}

pub(super) fn assistant(metadata: &Metadata, tensors: &mut Tensors) -> Result<AssistantShape> {
    let rope_divisors = rope_divisors(tensors)?;
    let config = config(metadata, assistant::ARCHITECTURE, tensors)?;
    AssistantShape::read(&Config { rope_divisors: rope_divisors.as_deref(), ..config })
}

fn config<'a>(metadata: &'a Metadata, architecture: &str, tensors: &Tensors) -> Result<Config<'a>> {
    let config = Config::new(Format::Gguf, metadata.settings(&format!("{architecture}.")))?;
    Ok(Config { attention_bias: tensors.contains("blk.0.attn_output.bias"), ..config })
}

fn rope_divisors(tensors: &mut Tensors) -> Result<Option<Vec<f32>>> {
    let Some(count) = tensors.cols(ROPE_DIVISORS) else { return Ok(None) };
    ensure!(count <= limits::WIDTH, Load, "the tensor {ROPE_DIVISORS} has {count} entries");
    let (is_known, divisors) = (tensors.is_at_hand(ROPE_DIVISORS), tensors.values(ROPE_DIVISORS, &[count])?);
    Ok(Some(if is_known { divisors } else { vec![1.0; count] }))
}

pub(super) fn drafter(
    metadata: &Metadata,
    architecture: &str,
    dialect: Dialect,
    tensors: &mut Tensors,
) -> Result<DrafterShape> {
    let global = metadata.settings("");
    let is_own = |key: &&str| key.starts_with(architecture) && !DrafterScales::reads(key, Format::Gguf);
    refuse_foreign_settings(metadata.keys().filter(is_own), &global)?;
    let (own, taps_key, first_layer, mask_key) = match dialect {
        Dialect::Beellama => ("dflash-draft.dflash.", "target_layer_ids", 0, "dflash-draft.dflash.mask_token_id"),
        // llama.cpp names the layer whose input is read.
        _ => ("dflash.", "target_layers", 1, "tokenizer.ggml.mask_token_id"),
    };
    let own = metadata.settings(own);
    let taps = own.integers(taps_key)?.ok_or_else(|| own.missing(taps_key))?;
    let taps = taps.iter().map(|tap| tap.checked_sub(first_layer)).collect::<Option<_>>();

    let divisors = rope_divisors(tensors)?;
    let config = Config { rope_divisors: divisors.as_deref(), ..config(metadata, architecture, tensors)? };
    let (window, settings) = (config.optional_count(WINDOW, limits::CONTEXT)?, &config.settings);
    Ok(DrafterShape {
        dialect,
        hidden: config.hidden,
        norm_eps: config.norm_eps()?,
        // The file does not name its kind of layer, but only Gemma's has a norm after the FFN.
        layer: match tensors.contains("blk.0.post_ffw_norm.weight") {
            true => gemma4::layer(&config, 0, Mask::CAUSAL, None)?,
            false => drafter::describe_layer(&config, dialect)?,
        },
        scales: DrafterScales::read(&config)?,
        block_size: own.integer("block_size", 2..=limits::DRAFT_BLOCK)?.unwrap_or(16),
        mask_token: global.integer(mask_key, 0..=limits::VOCABULARY)?.ok_or_else(|| global.missing(mask_key))?,
        vocabulary: settings.integer("vocab_size", 1..=limits::VOCABULARY)?.or(metadata.len_of(TOKENS)),
        target_layers: None,
        taps: taps
            .ok_or_else(|| error!(Unsupported, "a drafter that reads its target's embeddings is not supported"))?,
        sliding: config.sliding_layers()?.filter(|_| window.is_some()).unwrap_or(vec![window.is_some(); config.layers]),
        all_slide: false,
        window,
        // beellama writes false whatever the layers are.
        causal: settings.flag("attention.causal")?.filter(|_| dialect == Dialect::LlamaCpp),
        dflash2: Dflash2Shape::read(&own)?,
        dspark: DsparkSettings::read(&own)?,
    })
}
