//! The tensors of a gated delta net.

use crate::error::{Result, ensure};
use crate::weights::ledger::{Ledger, Order};
use crate::weights::scope::{Format, Names, Scope};
use crate::weights::{CONV_TAPS, DeltaShape, DeltaWeights, Matrix};

const OUTPUT: Names = ["linear_attn.out_proj.weight", "ssm_out.weight"];
const CONV: Names = ["linear_attn.conv1d.weight", "ssm_conv1d.weight"];
const DECAY: Names = ["linear_attn.A_log", "ssm_a"];
const DT_BIAS: Names = ["linear_attn.dt_bias", "ssm_dt.bias"];

#[derive(Clone, Copy, Debug)]
pub(in crate::weights) struct DeltaSpec {
    pub shape: DeltaShape,
    /// What [`DeltaShape::tiled_heads`] is in a GGUF file of this model.
    pub tiled_in_gguf: bool,
    /// Takes a layer's input projections from its tensors.
    pub projections: fn(&mut Scope, DeltaShape) -> Result<Projections>,
}

pub(in crate::weights) struct Projections {
    pub qkv: Matrix,
    pub gate: Matrix,
    pub beta: Matrix,
    pub alpha: Matrix,
}

impl Projections {
    pub const QKV: Names<'static> = ["linear_attn.in_proj_qkv.weight", "attn_qkv.weight"];
    pub const GATE: Names<'static> = ["linear_attn.in_proj_z.weight", "attn_gate.weight"];
    pub const BETA: Names<'static> = ["linear_attn.in_proj_b.weight", "ssm_beta.weight"];
    pub const ALPHA: Names<'static> = ["linear_attn.in_proj_a.weight", "ssm_alpha.weight"];
}

impl DeltaSpec {
    pub(super) fn read(&self, scope: &mut Scope) -> Result<DeltaWeights> {
        let shape = self.shape;
        let (hidden, heads, channels, width) = (scope.hidden, shape.value_heads, shape.channels(), shape.value_width());
        let mut decay = scope.tensors.values(&scope.name(DECAY), &[heads])?;
        if scope.format == Format::HuggingFace {
            decay.iter_mut().for_each(|log| *log = -log.exp());
        }
        let decays = decay.iter().all(|rate| rate.is_finite() && *rate <= 0.0);
        ensure!(decays, Load, "the tensor {} does not hold decay rates", scope.name(DECAY));
        // Ollama leaves the suffix off.
        let bare_bias = [DT_BIAS[0], "ssm_dt"];
        let bias = scope.name(if scope.has(bare_bias) { bare_bias } else { DT_BIAS });
        let Projections { qkv, gate, beta, alpha } = (self.projections)(scope, shape)?;
        let weights = DeltaWeights {
            shape,
            qkv,
            gate,
            alpha,
            beta,
            output: scope.matrix(OUTPUT, hidden, width)?,
            conv: scope.values(CONV, &[channels, CONV_TAPS])?,
            decay,
            dt_bias: scope.tensors.values(&bias, &[heads])?,
            // Unlike the other norms, this one is always stored as it multiplies.
            norm: scope.values(["linear_attn.norm.weight", "ssm_norm.weight"], &[shape.head_dim])?,
        };
        scope.ledger.values(DECAY[1], &[heads], &weights.decay);
        scope.ledger.values(DT_BIAS[1], &[heads], &weights.dt_bias);
        if self.tiled_in_gguf {
            note_tiling(&scope.ledger, shape);
        }
        Ok(weights)
    }
}

/// A checkpoint has the value heads of each key head together. GGUF has the first of each key head, then the second.
fn note_tiling(ledger: &Ledger, shape: DeltaShape) {
    let DeltaShape { key_heads, value_heads, head_dim, .. } = shape;
    let tiled = |before: usize, size: usize| -> Vec<usize> {
        let heads = (0..value_heads).map(|head| head % key_heads * (value_heads / key_heads) + head / key_heads);
        (0..before).chain(heads.flat_map(|head| before + head * size..before + (head + 1) * size)).collect()
    };
    for names in [Projections::QKV, CONV] {
        ledger.reorder(names[1], || Order::Rows(tiled(2 * key_heads * head_dim, head_dim)));
    }
    for names in [Projections::BETA, Projections::ALPHA, DECAY, DT_BIAS] {
        ledger.reorder(names[1], || Order::Rows(tiled(0, 1)));
    }
    ledger.reorder(Projections::GATE[1], || Order::Rows(tiled(0, head_dim)));
    ledger.reorder(OUTPUT[1], || Order::Columns(tiled(0, head_dim)));
}
