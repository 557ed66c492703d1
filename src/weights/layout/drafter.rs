//! A drafter that proposes a block in one pass.

use super::LayerWeights;
use crate::weights::Matrix;

/// A DFlash, DFlash2 or DSpark drafter.
#[derive(Clone)]
pub(crate) struct DrafterWeights {
    pub name: String,
    /// `z-lab`, `speculators`, `llama.cpp` or `beellama`.
    pub dialect: &'static str,
    pub hidden: usize,
    pub norm_eps: f32,
    pub scales: DrafterScales,
    /// The anchor and the mask tokens.
    pub block_size: usize,
    /// Each row drafts the token after its own position, so the anchor's row drafts too.
    pub from_anchor: bool,
    pub mask_token: u32,
    /// The vocabulary and the depth of the target it was trained for, where the file says.
    pub vocabulary: Option<usize>,
    pub target_layers: Option<usize>,
    /// The target layers whose outputs are read, in the order that `fusion` takes them.
    pub taps: Vec<usize>,
    /// `[hidden, taps * hidden]`.
    pub fusion: Matrix,
    pub fusion_norm: Vec<f32>,
    pub layers: Vec<LayerWeights>,
    pub final_norm: Vec<f32>,
    /// A drafter's own embedding and head replace the target's.
    pub embedding: Option<Matrix>,
    pub head: Option<Matrix>,
    /// For a reduced vocabulary, the target's token at each row of the head.
    pub tokens: Option<Vec<u32>>,
    pub selector: Option<SelectorWeights>,
    pub markov: Option<MarkovWeights>,
    pub confidence: Option<ConfidenceWeights>,
}

/// The scalars at a drafter's two ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DrafterScales {
    /// What the embedding's rows are multiplied by.
    pub embedding: f32,
    /// They get the target's scale as well.
    pub with_targets_scale: bool,
    /// What the head's products are multiplied by, before any soft cap and any Markov bias.
    pub logits: f32,
    pub logit_cap: Option<f32>,
}

/// DSpark's bias of the logits by the token before: `projection * embedding[token]`.
#[derive(Clone)]
pub(crate) struct MarkovWeights {
    /// `[vocabulary, rank]`.
    pub embedding: Matrix,
    /// `[rows of the head, rank]`.
    pub projection: Matrix,
}

/// DSpark's logit of the chance that a draft is accepted.
#[derive(Clone)]
pub(crate) struct ConfidenceWeights {
    /// `[1, hidden]`.
    pub of_hidden: Matrix,
    /// For the Markov embedding of the token before. It may be empty.
    pub of_previous: Vec<f32>,
    pub bias: f32,
}

/// DFlash2's candidate selector.
#[derive(Clone)]
pub(crate) struct SelectorWeights {
    /// At most 64.
    pub candidates: usize,
    /// The two codebooks are `[vocabulary, rank]`.
    pub predecessor: Matrix,
    pub successor: Matrix,
    /// `[rank, hidden]`.
    pub gate: Matrix,
}

impl DrafterWeights {
    /// Every matrix, each once.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut all = vec![&self.fusion];
        all.extend(self.embedding.iter().chain(&self.head));
        all.extend(self.layers.iter().flat_map(LayerWeights::matrices));
        all.extend(self.selector.iter().flat_map(|it| [&it.predecessor, &it.successor, &it.gate]));
        all.extend(self.markov.iter().flat_map(|it| [&it.embedding, &it.projection]));
        all.extend(self.confidence.iter().map(|it| &it.of_hidden));
        all
    }

    pub fn is_dspark(&self) -> bool {
        self.markov.is_some() || self.confidence.is_some()
    }
}
