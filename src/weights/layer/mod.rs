//! The description of a layer, which a family gives, and the reading of the tensors that it calls for.

mod attention;
mod delta;
mod ffn;

pub(super) use self::attention::{AttentionSpec, KvSpec};
pub(super) use self::delta::{DeltaSpec, Projections};
pub(super) use self::ffn::{ExpertsShape, FfnSpec, dense, experts, note_experts, shared_expert};
use super::scope::{Names, Scope};
use super::{FrameWeights, InputGateWeights, LayerWeights, Mask, MixerWeights};
use crate::error::Result;

const MIXER_NORM: Names = ["input_layernorm.weight", "attn_norm.weight"];
const POST_ATTENTION_NORM: Names = ["post_attention_layernorm.weight", "post_attention_norm.weight"];

#[derive(Clone, Debug)]
pub(super) struct LayerSpec {
    pub mixer: MixerSpec,
    pub ffn: FfnSpec,
    pub norms: Norms,
    /// What each sublayer's output is multiplied by, before it joins the residual stream.
    pub branch_scale: f32,
    /// A learnt number multiplies the layer's output.
    pub has_output_scale: bool,
    /// The width of the layer's own input, if it has one.
    pub input_width: Option<usize>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)]
pub(super) enum MixerSpec {
    Attention(AttentionSpec),
    Delta(DeltaSpec),
}

/// Which norms a layer has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Norms {
    /// One before each sublayer.
    Before,
    /// The same, but GGUF calls the FFN's `post_attention_norm`, and not `ffn_norm`.
    BeforeAndPostAttention,
    /// One before each sublayer, and one after.
    Around,
}

impl LayerSpec {
    /// A layer with a norm before each sublayer, and nothing else.
    pub fn new(attention: AttentionSpec, ffn: FfnSpec) -> Self {
        let mixer = MixerSpec::Attention(attention);
        Self { mixer, ffn, norms: Norms::Before, branch_scale: 1.0, has_output_scale: false, input_width: None }
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            MixerSpec::Delta(_) => None,
        }
    }

    pub fn with_mask(&self, mask: Mask) -> Self {
        let mut layer = self.clone();
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.shape.mask = mask;
        }
        layer
    }

    /// `scope` is the layer's own.
    pub fn read(&self, scope: &mut Scope) -> Result<LayerWeights> {
        let (mixer_post_norm, ffn_norm, ffn_post_norm) = match self.norms {
            Norms::Before => (None, [POST_ATTENTION_NORM[0], "ffn_norm.weight"], None),
            Norms::BeforeAndPostAttention => (None, POST_ATTENTION_NORM, None),
            Norms::Around => (
                Some(POST_ATTENTION_NORM),
                ["pre_feedforward_layernorm.weight", "ffn_norm.weight"],
                Some(["post_feedforward_layernorm.weight", "post_ffw_norm.weight"]),
            ),
        };
        Ok(LayerWeights {
            mixer_frame: self.frame(scope, MIXER_NORM, mixer_post_norm)?,
            mixer: match &self.mixer {
                MixerSpec::Attention(attention) => MixerWeights::Attention(attention.read(scope)?),
                MixerSpec::Delta(net) => MixerWeights::Delta(net.read(scope)?),
            },
            ffn_frame: self.frame(scope, ffn_norm, ffn_post_norm)?,
            ffn: (self.ffn.read)(scope, &self.ffn)?,
            input_gate: self.input_width.map(|width| input_gate(scope, width)).transpose()?,
            output_scale: match self.has_output_scale {
                true => scope.values(["layer_scalar", "layer_output_scale.weight"], &[1])?[0],
                false => 1.0,
            },
        })
    }

    fn frame(&self, scope: &mut Scope, norm: Names, post_norm: Option<Names>) -> Result<FrameWeights> {
        Ok(FrameWeights {
            norm: scope.norm(norm, scope.hidden)?,
            conv: None,
            post_norm: post_norm.map(|names| scope.norm(names, scope.hidden)).transpose()?,
            scale: self.branch_scale,
        })
    }
}

fn input_gate(scope: &mut Scope, width: usize) -> Result<InputGateWeights> {
    Ok(InputGateWeights {
        gate: scope.matrix(["per_layer_input_gate.weight", "inp_gate.weight"], width, scope.hidden)?,
        output: scope.matrix(["per_layer_projection.weight", "proj.weight"], scope.hidden, width)?,
        post_norm: scope.norm(["post_per_layer_input_norm.weight", "post_norm.weight"], scope.hidden)?,
    })
}
