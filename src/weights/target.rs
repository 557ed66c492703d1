//! From a target's shape and tensors to its canonical weights.

use std::sync::Arc;

use super::checkpoint::Checkpoint;
use super::ledger::Ledger;
use super::scope::{EMBEDDING, FINAL_NORM, HEAD, Scope};
use super::settings::Advice;
use super::shape::TargetShape;
use super::tensors::Tensors;
use super::{LayerInputWeights, TargetWeights, mtp};
use crate::error::{Result, ensure};
use crate::text::TextSpec;

/// The towers for images and sound, with or without `model.` in front, and a multi-token head in a GGUF file that has no
/// block for it.
const UNUSED: [&str; 11] = [
    "visual.",
    "vision_tower.",
    "vision_embedder.",
    "audio_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "embed_audio.",
    "v.",
    "a.",
    "mm.",
    "mtp.",
];
const MULTIMODAL_PREFIX: &str = "model.language_model.";

pub(super) fn is_unused(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    UNUSED.iter().any(|prefix| name.starts_with(prefix)) || name.ends_with(".rotary_emb.inv_freq")
}

/// The usual name of a tensor of a multimodal model. transformers 4 saved a whole text model under `language_model.`.
/// transformers 5.5 repeated that word, and put the vision tower under it.
pub(super) fn unnested_name(name: &str) -> Option<String> {
    if let Some(inner) = name.strip_prefix("language_model.") {
        return Some(inner.into());
    }
    let inner = name.strip_prefix(MULTIMODAL_PREFIX)?;
    match inner.trim_start_matches("language_model.") {
        rest if rest == HEAD[0] || is_unused(rest) => Some(rest.into()),
        rest => (rest != inner).then(|| format!("{MULTIMODAL_PREFIX}{rest}")),
    }
}

/// What stands before the names of the embedding, the layers and the last norm in a Hugging Face folder.
pub(super) fn trunk_prefix(tensors: &Tensors) -> &'static str {
    if tensors.contains(&format!("{MULTIMODAL_PREFIX}{}", EMBEDDING[0])) { MULTIMODAL_PREFIX } else { "model." }
}

/// A tensor's usual name, without any such prefix.
pub(super) fn name_in_trunk(name: &str) -> &str {
    name.strip_prefix(MULTIMODAL_PREFIX).or(name.strip_prefix("model.")).unwrap_or(name)
}

pub(super) fn assemble(
    name: String,
    checkpoint: Arc<Checkpoint>,
    text: TextSpec,
    (sampling, notes): Advice,
    ledger: &Ledger,
) -> Result<TargetWeights> {
    let (shape, format, mut tensors) = (&checkpoint.shape, checkpoint.format(), checkpoint.trunk().clone());
    let TargetShape { family, hidden, vocabulary, ref network, .. } = *shape;
    let yarn_context = network.layers.iter().filter_map(|layer| Some(layer.attention()?.shape.rope.yarn_context)).max();
    ensure!(yarn_context.is_some(), Unsupported, "a model without any attention layer is not supported");
    let head_name = format.pick(HEAD);
    tensors.skip(is_unused);
    let prefix = format.pick([trunk_prefix(&tensors), ""]);
    let scope = Scope::new(&mut tensors, format, prefix, hidden, family.norm_offset(format));
    let mut scope = Scope { ledger: ledger.clone(), ..scope };

    let embedding = scope.matrix(EMBEDDING, vocabulary, hidden)?;
    // The head is linear, so what divides the logits may divide its input.
    let final_norm = scope.norm(FINAL_NORM, hidden)?.iter().map(|weight| weight / network.logit_divisor).collect();
    let layers = network.layers.iter().enumerate().map(|(index, layer)| layer.read(&mut scope.layer(index)));
    let layers = layers.collect::<Result<_>>()?;
    let layer_inputs = network.layers[0].input_width.map(|width| layer_inputs(&mut scope, shape, width)).transpose()?;
    ensure!(
        shape.tied_head || tensors.contains(head_name),
        Load,
        "the tensor {head_name} is missing, and tie_word_embeddings is not set"
    );
    let head = tensors.contains(head_name).then(|| tensors.matrix(head_name, vocabulary, hidden)).transpose()?;
    // A fine-tune may have trained its head and kept the setting. transformers then uses the head too.
    let head = head.filter(|head| !(shape.tied_head && head.may_equal(&embedding)));
    head.iter().for_each(|head| ledger.matrix(HEAD, head));
    tensors.finish()?;
    let mtp_tensors = Some(checkpoint.mtp_tensors.clone()).filter(|tensors| tensors.len() > 0);
    let mtp = mtp_tensors.map(|tensors| mtp::assemble("mtp".into(), shape, format, tensors, ledger));
    Ok(TargetWeights {
        name,
        architecture: family.name,
        hidden,
        max_context: shape.max_context.max(yarn_context.unwrap_or(0)),
        norm_eps: shape.norm_eps,
        embedding,
        embedding_scale: network.embedding_scale,
        layer_inputs,
        head,
        logit_cap: network.logit_cap,
        final_norm,
        layers,
        mtp,
        text,
        sampling,
        notes,
        checkpoint: Some(checkpoint.clone()),
        keeper: None,
    })
}

fn layer_inputs(scope: &mut Scope, shape: &TargetShape, width: usize) -> Result<LayerInputWeights> {
    let all = shape.network.layers.len() * width;
    Ok(LayerInputWeights {
        table: scope.matrix(["embed_tokens_per_layer.weight", "per_layer_token_embd.weight"], shape.vocabulary, all)?,
        projection: scope.matrix(
            ["per_layer_model_projection.weight", "per_layer_model_proj.weight"],
            all,
            shape.hidden,
        )?,
        norm: scope.norm(["per_layer_projection_norm.weight", "per_layer_proj_norm.weight"], width)?,
    })
}
