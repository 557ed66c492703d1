//! What a model's settings say about its shape, in the same terms for every file format.

use super::family::{Description, Family};
use super::layer::LayerSpec;
use super::{AttentionShape, CONV_TAPS, DeltaShape, DrafterScales, MAX_HEAD_DIM, Mask, Rope};
use crate::error::{Result, ensure};

#[derive(Clone, Debug)]
pub(super) struct TargetShape {
    pub family: &'static Family,
    pub hidden: usize,
    pub vocabulary: usize,
    pub max_context: usize,
    pub norm_eps: f32,
    pub tied_head: bool,
    pub network: Description,
    /// What a GGUF file divides the rotary frequencies by.
    pub rope_divisors: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    ZLab,
    Speculators,
    LlamaCpp,
    Beellama,
}

#[derive(Clone, Debug)]
pub(super) struct DrafterShape {
    pub dialect: Dialect,
    pub hidden: usize,
    pub norm_eps: f32,
    /// Every layer, but for its mask.
    pub layer: LayerSpec,
    pub scales: DrafterScales,
    pub block_size: usize,
    pub mask_token: usize,
    pub vocabulary: Option<usize>,
    pub target_layers: Option<usize>,
    /// The target layers whose outputs are read.
    pub taps: Vec<usize>,
    /// For each layer: whether it is listed as a sliding one.
    pub sliding: Vec<bool>,
    /// The other layers have the window too, which does not make them causal.
    pub all_slide: bool,
    pub window: Option<usize>,
    /// When this is not given, sliding layers are causal and full ones are not.
    pub causal: Option<bool>,
    pub dflash2: Option<Dflash2Shape>,
    pub dspark: DsparkSettings,
}

/// What a file leaves unsaid follows from its tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct DsparkSettings {
    pub from_anchor: Option<bool>,
    /// 0 means that there is no Markov head.
    pub markov_rank: Option<usize>,
    pub has_confidence_head: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Dflash2Shape {
    pub conv_taps: usize,
    pub group_size: usize,
    pub rank: usize,
    pub candidates: usize,
}

impl AttentionShape {
    /// Causal attention with the usual scale, and no RoPE yet.
    pub(super) fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Result<Self> {
        ensure!(heads.is_multiple_of(kv_heads), Load, "{heads} attention heads cannot share {kv_heads} KV heads");
        ensure!(
            (32..=MAX_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(32),
            Unsupported,
            "attention heads of size {head_dim} are not supported, only multiples of 32 up to {MAX_HEAD_DIM}"
        );
        let scale = (head_dim as f32).sqrt().recip();
        Ok(Self { heads, kv_heads, head_dim, gated: false, scale, rope: Rope::NONE, mask: Mask::CAUSAL })
    }
}

impl DeltaShape {
    /// Checks the shape against the kernels, given the size of the value heads and of the convolution.
    pub(super) fn checked(self, value_dim: usize, conv_taps: usize) -> Result<Self> {
        let Self { key_heads, value_heads, head_dim, .. } = self;
        ensure!(
            matches!(head_dim, 32 | 64 | 128) && value_dim == head_dim,
            Unsupported,
            "delta-net keys of size {head_dim} with values of size {value_dim} are not supported: \
             both must be 32, 64 or 128"
        );
        ensure!(
            value_heads.is_multiple_of(key_heads),
            Load,
            "{value_heads} delta-net value heads cannot share {key_heads} key heads"
        );
        ensure!(
            conv_taps == CONV_TAPS,
            Unsupported,
            "a convolution of {conv_taps} taps is not supported, only {CONV_TAPS}"
        );
        Ok(self)
    }
}
