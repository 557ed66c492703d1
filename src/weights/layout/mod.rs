//! The canonical layout: what every file format is turned into, with all shapes checked.
//!
//! Norm weights multiply directly (any "+1" is already added). Matrices stay as the file has them.

mod attention;
mod drafter;
mod ffn;
mod layer;

use std::sync::Arc;

pub(crate) use self::attention::*;
pub(crate) use self::drafter::*;
pub(crate) use self::ffn::*;
pub(crate) use self::layer::*;
use super::checkpoint::Checkpoint;
use super::kept::Keeper;
use super::{Matrix, MtpWeights};
use crate::error::Result;
use crate::text::TextSpec;

/// A target model.
#[derive(Clone)]
pub(crate) struct TargetWeights {
    /// For people: the file's or folder's name.
    pub name: String,
    /// The family's name in GGUF.
    pub architecture: &'static str,
    pub hidden: usize,
    pub max_context: usize,
    pub norm_eps: f32,
    pub embedding: Matrix,
    /// What the embedding's rows are multiplied by. A tied head does not get it.
    pub embedding_scale: f32,
    pub layer_inputs: Option<LayerInputWeights>,
    /// `None` when the head is the embedding.
    pub head: Option<Matrix>,
    /// With a soft cap c, a logit x becomes `c * tanh(x / c)`.
    pub logit_cap: Option<f32>,
    pub final_norm: Vec<f32>,
    pub layers: Vec<LayerWeights>,
    /// The multi-token prediction head. A fault in it matters only to those who draft with it.
    pub mtp: Option<Result<MtpWeights>>,
    pub text: TextSpec,
    pub sampling: SamplingDefaults,
    /// What a user should know about its files.
    pub notes: Vec<String>,
    /// What it was assembled from. A grown model has none.
    pub(super) checkpoint: Option<Arc<Checkpoint>>,
    /// Keeps its quantised matrices on disk.
    pub keeper: Option<Arc<Keeper>>,
}

/// Gives each layer's [`InputGateWeights`] an input of its own, from the token alone:
/// `(norm(projection * embedding / sqrt(hidden)) + sqrt(width) * table[token]) / sqrt(2)`.
#[derive(Clone)]
pub(crate) struct LayerInputWeights {
    /// `[vocabulary, layers * width]`.
    pub table: Matrix,
    /// `[layers * width, hidden]`.
    pub projection: Matrix,
    /// `[width]`.
    pub norm: Vec<f32>,
}

/// What `generation_config.json` or `general.sampling.*` recommends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

/// A matrix, and what is added to its product.
#[derive(Clone)]
pub(crate) struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Vec<f32>>,
}

impl From<Matrix> for Projection {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

impl TargetWeights {
    /// Every matrix, each once.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut all = vec![&self.embedding];
        all.extend(&self.head);
        all.extend(self.layer_inputs.iter().flat_map(|inputs| [&inputs.table, &inputs.projection]));
        all.extend(self.layers.iter().flat_map(LayerWeights::matrices));
        all
    }
}
