//! The multi-token prediction head of Qwen3.5 and Qwen3-Next: one more attention layer, which drafts from the target's
//! hidden state.

use super::ledger::Ledger;
use super::scope::{Format, Names, Scope};
use super::shape::TargetShape;
use super::tensors::Tensors;
use super::{LayerWeights, Matrix};
use crate::error::{Result, error};

/// What the head's tensors are called in a Hugging Face folder.
pub(super) const PREFIXES: [&str; 2] = ["mtp.", "model.mtp."];

const FUSION: Names = ["fc.weight", "eh_proj.weight"];
const FINAL_NORM: Names = ["norm.weight", "shared_head_norm.weight"];

#[derive(Clone)]
pub(crate) struct MtpWeights {
    /// `mtp`, or the name of a separate file.
    pub name: String,
    /// The sizes of the target that it was made for.
    pub vocabulary: usize,
    pub target_layers: usize,
    pub norm_eps: f32,
    pub embedding_norm: Vec<f32>,
    pub hidden_norm: Vec<f32>,
    /// `[hidden, 2 * hidden]`: it takes the embedding, then the hidden state.
    pub fusion: Matrix,
    pub layer: LayerWeights,
    /// The head's own norm and matrices, where it has them, replace the target's.
    pub final_norm: Option<Vec<f32>>,
    pub embedding: Option<Matrix>,
    pub head: Option<Matrix>,
}

/// `tensors` are the head's alone. Of several layers, only the first is used.
pub(super) fn assemble(
    name: String,
    shape: &TargetShape,
    format: Format,
    mut tensors: Tensors,
    ledger: &Ledger,
) -> Result<MtpWeights> {
    let TargetShape { family, hidden, vocabulary, .. } = *shape;
    let unsupported = || error!(Unsupported, "the MTP head of a {} model is not supported", family.name);
    let (layer, target_layers) =
        (shape.network.mtp_layer.as_ref().ok_or_else(unsupported)?, shape.network.layers.len());
    let (block, in_block) = (format!("blk.{target_layers}."), format!("blk.{target_layers}.nextn."));
    let (prefix, layer_prefix) = match format {
        Format::Gguf => {
            tensors.skip(|name| !name.starts_with(&block));
            (in_block.clone(), block.clone())
        }
        Format::HuggingFace => {
            let prefix = PREFIXES[usize::from(tensors.contains(&format!("{}{}", PREFIXES[1], FUSION[0])))];
            let layer = format!("{prefix}layers.0.");
            tensors.skip(|name| name.contains("mtp.layers.") && !name.starts_with(&layer));
            (prefix.into(), layer)
        }
    };
    let mut scope = Scope::new(&mut tensors, format, &layer_prefix, hidden, family.norm_offset(format));
    scope.ledger = ledger.under([format!("{}layers.0.", PREFIXES[0]), block]);
    let layer = layer.read(&mut scope)?;
    (scope.prefix, scope.ledger) = (prefix, ledger.under([PREFIXES[0].into(), in_block]));
    let mut own = |names| scope.has(names).then(|| scope.matrix(names, vocabulary, hidden)).transpose();
    let (embedding, head) = (own(["embed_tokens.weight"; 2])?, own(["lm_head.weight", "shared_head_head.weight"])?);
    let weights = MtpWeights {
        name,
        vocabulary,
        target_layers,
        norm_eps: shape.norm_eps,
        embedding_norm: scope.norm(["pre_fc_norm_embedding.weight", "enorm.weight"], hidden)?,
        hidden_norm: scope.norm(["pre_fc_norm_hidden.weight", "hnorm.weight"], hidden)?,
        fusion: scope.matrix(FUSION, hidden, 2 * hidden)?,
        layer,
        final_norm: scope.has(FINAL_NORM).then(|| scope.norm(FINAL_NORM, hidden)).transpose()?,
        embedding,
        head,
    };
    tensors.finish()?;
    Ok(weights)
}

impl MtpWeights {
    /// Every matrix, each once.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let own = [&self.fusion].into_iter().chain(&self.embedding).chain(&self.head);
        own.chain(self.layer.matrices()).collect()
    }
}
