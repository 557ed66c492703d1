//! The tensors of a gated delta net.

use crate::error::{Result, ensure};
use crate::weights::scope::{Format, Scope};
use crate::weights::{CONV_TAPS, DeltaShape, DeltaWeights, Matrix};

#[derive(Clone, Copy, Debug)]
pub(in crate::weights) struct DeltaSpec {
    pub shape: DeltaShape,
    /// Takes a layer's input projections from its tensors.
    pub projections: fn(&mut Scope, DeltaShape) -> Result<Projections>,
}

pub(in crate::weights) struct Projections {
    pub qkv: Matrix,
    pub gate: Matrix,
    pub beta: Matrix,
    pub alpha: Matrix,
}

impl DeltaSpec {
    pub(super) fn read(&self, scope: &mut Scope) -> Result<DeltaWeights> {
        let shape = self.shape;
        let (hidden, heads, channels, width) = (scope.hidden, shape.value_heads, shape.channels(), shape.value_width());
        let decay_names = ["linear_attn.A_log", "ssm_a"];
        let mut decay = scope.values(decay_names, &[heads])?;
        if scope.format == Format::HuggingFace {
            decay.iter_mut().for_each(|log| *log = -log.exp());
        }
        let decays = decay.iter().all(|rate| rate.is_finite() && *rate <= 0.0);
        ensure!(decays, Load, "the tensor {} does not hold decay rates", scope.name(decay_names));
        // Ollama leaves the suffix off.
        let bare_bias = ["linear_attn.dt_bias", "ssm_dt"];
        let bias = if scope.has(bare_bias) { bare_bias } else { [bare_bias[0], "ssm_dt.bias"] };
        let Projections { qkv, gate, beta, alpha } = (self.projections)(scope, shape)?;
        Ok(DeltaWeights {
            shape,
            qkv,
            gate,
            alpha,
            beta,
            output: scope.matrix(["linear_attn.out_proj.weight", "ssm_out.weight"], hidden, width)?,
            conv: scope.values(["linear_attn.conv1d.weight", "ssm_conv1d.weight"], &[channels, CONV_TAPS])?,
            decay,
            dt_bias: scope.values(bias, &[heads])?,
            // Unlike the other norms, this one is always stored as it multiplies.
            norm: scope.values(["linear_attn.norm.weight", "ssm_norm.weight"], &[shape.head_dim])?,
        })
    }
}
