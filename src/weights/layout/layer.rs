//! A decoder layer, of a target or of a drafter.

use std::slice::from_ref;

use super::{AttentionWeights, FfnWeights};
use crate::weights::Matrix;

#[derive(Clone)]
pub(crate) struct LayerWeights {
    pub mixer_frame: FrameWeights,
    pub mixer: MixerWeights,
    pub ffn_frame: FrameWeights,
    pub ffn: FfnWeights,
    pub input_gate: Option<InputGateWeights>,
    /// What the residual stream is multiplied by at the layer's end.
    pub output_scale: f32,
}

/// What stands round a sublayer: `x += conv(scale * post_norm(sublayer(conv(norm(x)))))`.
#[derive(Clone)]
pub(crate) struct FrameWeights {
    pub norm: Vec<f32>,
    pub conv: Option<BlockConvWeights>,
    pub post_norm: Option<Vec<f32>>,
    pub scale: f32,
}

impl FrameWeights {
    #[cfg(any(test, feature = "demo"))]
    pub fn of_norm(norm: Vec<f32>) -> Self {
        Self { norm, conv: None, post_norm: None, scale: 1.0 }
    }
}

/// DFlash2's two convolutions along a block.
#[derive(Clone)]
pub(crate) struct BlockConvWeights {
    pub taps: usize,
    pub group_size: usize,
    /// `[2, taps, hidden]`.
    pub base: Vec<f32>,
    /// `[2 * taps * hidden / group_size, hidden]`.
    pub projection: Matrix,
}

/// Takes in the layer's [own input](super::LayerInputWeights) p: `x += post_norm(output * (gelu(gate * x) * p))`.
#[derive(Clone)]
pub(crate) struct InputGateWeights {
    pub gate: Matrix,
    pub output: Matrix,
    pub post_norm: Vec<f32>,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant)]
pub(crate) enum MixerWeights {
    Attention(AttentionWeights),
    Delta(DeltaWeights),
}

/// The taps of the delta net's convolution. Files with another count are refused.
pub(crate) const CONV_TAPS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    /// The size of key and value heads alike: 32, 64 or 128.
    pub head_dim: usize,
    /// Value head h pairs with key head `h % key_heads` (GGUF), and not `h / ratio` (safetensors).
    pub tiled_heads: bool,
}

impl DeltaShape {
    /// The width of all queries, keys and values together.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.head_dim
    }
}

#[derive(Clone)]
pub(crate) struct DeltaWeights {
    pub shape: DeltaShape,
    pub qkv: Matrix,
    pub gate: Matrix,
    pub alpha: Matrix,
    pub beta: Matrix,
    pub output: Matrix,
    /// `[channels, CONV_TAPS]`; the last tap is the current token's.
    pub conv: Vec<f32>,
    /// `-exp(A_log)` per value head.
    pub decay: Vec<f32>,
    pub dt_bias: Vec<f32>,
    pub norm: Vec<f32>,
}

impl LayerWeights {
    pub fn attention(&self) -> Option<&AttentionWeights> {
        match &self.mixer {
            MixerWeights::Attention(attention) => Some(attention),
            MixerWeights::Delta(_) => None,
        }
    }

    pub fn delta_net(&self) -> Option<&DeltaWeights> {
        match &self.mixer {
            MixerWeights::Attention(_) => None,
            MixerWeights::Delta(net) => Some(net),
        }
    }

    fn frames(&self) -> [&FrameWeights; 2] {
        [&self.mixer_frame, &self.ffn_frame]
    }

    /// The layer's matrices as a backend takes them: each alone, but the same matrix of all experts together.
    pub fn stacks(&self) -> Vec<&[Matrix]> {
        let mut all: Vec<_> = self.mixer.matrices().into_iter().map(from_ref).collect();
        all.extend(self.ffn.stacks());
        all.extend(self.frames().into_iter().flat_map(|frame| &frame.conv).map(|conv| from_ref(&conv.projection)));
        all.extend(self.input_gate.iter().flat_map(|it| [&it.gate, &it.output]).map(from_ref));
        all
    }

    pub(in crate::weights) fn matrices(&self) -> Vec<&Matrix> {
        self.stacks().into_iter().flatten().collect()
    }

    /// All of the layer's parameters that are no matrices.
    #[cfg_attr(not(feature = "remote"), allow(dead_code))]
    pub fn vectors(&self) -> Vec<&[f32]> {
        let mut all = match &self.mixer {
            MixerWeights::Attention(attention) => attention.vectors(),
            MixerWeights::Delta(net) => vec![&net.conv, &net.decay, &net.dt_bias, &net.norm],
        };
        all.extend(self.ffn.vectors());
        for FrameWeights { norm, conv, post_norm, .. } in self.frames() {
            all.extend([norm].into_iter().chain(conv.iter().map(|conv| &conv.base)).chain(post_norm));
        }
        all.extend(self.input_gate.iter().map(|gate| &gate.post_norm));
        let scalars = [&self.mixer_frame.scale, &self.ffn_frame.scale, &self.output_scale];
        all.into_iter().map(Vec::as_slice).chain(scalars.map(from_ref)).collect()
    }
}

impl MixerWeights {
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Attention(attention) => attention.matrices(),
            Self::Delta(net) => vec![&net.qkv, &net.gate, &net.alpha, &net.beta, &net.output],
        }
    }
}
