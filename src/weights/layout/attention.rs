//! An attention sublayer.

use super::Projection;
use crate::weights::{Matrix, Rope};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    /// A multiple of 32, at most [`MAX_HEAD_DIM`].
    pub head_dim: usize,
    /// Each head of the query matrix is `[query | gate]`.
    pub gated: bool,
    /// What the scores are multiplied by.
    pub scale: f32,
    pub rope: Rope,
    pub mask: Mask,
}

pub(crate) const MAX_HEAD_DIM: usize = 512;

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mask {
    pub causal: bool,
    /// The most keys behind a query, its own included.
    pub window: Option<usize>,
    /// All rows of a block have the window of the first.
    pub anchored: bool,
}

impl Mask {
    pub const CAUSAL: Self = Self { causal: true, window: None, anchored: false };
}

#[derive(Clone)]
pub(crate) struct AttentionWeights {
    pub shape: AttentionShape,
    pub query: Projection,
    /// The norm of each head's query.
    pub query_norm: Option<Vec<f32>>,
    pub kv: KvWeights,
    /// For each head, a score that joins the softmax's sum and has no value.
    pub sinks: Option<Vec<f32>>,
    pub output: Projection,
}

/// Where a layer's keys and values come from.
#[derive(Clone)]
#[allow(clippy::large_enum_variant)]
pub(crate) enum KvWeights {
    Own(OwnKvWeights),
    /// The cache of this earlier layer, which has keys of its own, and the same KV heads.
    Of(usize),
}

#[derive(Clone)]
pub(crate) struct OwnKvWeights {
    pub key: Projection,
    pub key_norm: Option<Vec<f32>>,
    /// Without this, the values are the keys as they were projected.
    pub value: Option<Projection>,
    pub value_norm: Option<Vec<f32>>,
}

impl AttentionWeights {
    pub fn own_kv(&self) -> Option<&OwnKvWeights> {
        match &self.kv {
            KvWeights::Own(own) => Some(own),
            KvWeights::Of(_) => None,
        }
    }

    fn projections(&self) -> impl Iterator<Item = &Projection> {
        let own = self.own_kv().into_iter().flat_map(|own| [&own.key].into_iter().chain(&own.value));
        [&self.query].into_iter().chain(own).chain([&self.output])
    }

    pub(super) fn matrices(&self) -> Vec<&Matrix> {
        self.projections().map(|projection| &projection.matrix).collect()
    }

    pub(super) fn vectors(&self) -> Vec<&Vec<f32>> {
        let own = self.own_kv().into_iter().flat_map(|own| [&own.key_norm, &own.value_norm]);
        let biases = self.projections().map(|projection| &projection.bias);
        [&self.query_norm, &self.sinks].into_iter().chain(own).chain(biases).flatten().collect()
    }
}
