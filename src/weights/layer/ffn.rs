//! The tensors of a feed-forward sublayer.

use crate::error::{Result, ensure};
use crate::weights::scope::{Format, Names, Scope};
use crate::weights::{
    Activation, DenseWeights, ExpertWeights, FfnWeights, Join, Matrix, Projection, SharedExpertWeights,
};

#[derive(Clone, Copy, Debug)]
pub(in crate::weights) struct FfnSpec {
    /// The width of the network that serves every token, or 0 if there is none.
    pub width: usize,
    pub experts: ExpertsShape,
    pub activation: Activation,
    /// Takes the sublayer from its tensors, as the family stores them.
    pub read: fn(&mut Scope, &FfnSpec) -> Result<FfnWeights>,
}

/// All zeros in a dense layer.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::weights) struct ExpertsShape {
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
}

impl FfnSpec {
    pub fn dense(width: usize, activation: Activation) -> Self {
        let read = |scope: &mut Scope, spec: &Self| dense(scope, ["mlp", ""], spec).map(FfnWeights::Dense);
        Self { width, experts: ExpertsShape::default(), activation, read }
    }

    /// Routed experts with no biases, no scales and no shared expert.
    pub fn routed(&self, router: Projection, [gate, up, down]: [Vec<Matrix>; 3]) -> Result<ExpertWeights> {
        let (ExpertsShape { count, chosen, .. }, activation) = (self.experts, self.activation);
        ensure!(chosen <= count, Load, "{chosen} experts cannot be chosen from {count}");
        Ok(ExpertWeights { router, chosen, gate, up, activation, down, biases: None, scales: None, shared: None })
    }
}

/// The network that serves every token. It is told apart by a module in Hugging Face names, and by a suffix in GGUF's.
pub(in crate::weights) fn dense(scope: &mut Scope, [module, suffix]: Names, spec: &FfnSpec) -> Result<DenseWeights> {
    let (hidden, FfnSpec { width, activation, .. }) = (scope.hidden, *spec);
    let mut matrix = |part: &str, rows, cols| {
        scope.matrix([&format!("{module}.{part}_proj.weight"), &format!("ffn_{part}{suffix}.weight")], rows, cols)
    };
    Ok(DenseWeights {
        gate: matrix("gate", width, hidden)?,
        up: matrix("up", width, hidden)?,
        activation,
        down: matrix("down", hidden, width)?,
    })
}

pub(in crate::weights) fn shared_expert(scope: &mut Scope, spec: &FfnSpec) -> Result<SharedExpertWeights> {
    let ffn = dense(scope, ["mlp.shared_expert", "_shexp"], spec)?;
    let gate = scope.matrix(["mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"], 1, scope.hidden)?;
    Ok(SharedExpertWeights { ffn, join: Join::Gated(gate) })
}

/// The gate, up and down matrices of every expert. In Hugging Face names they lie under `module`.
pub(in crate::weights) fn experts(scope: &mut Scope, module: &str, shape: ExpertsShape) -> Result<[Vec<Matrix>; 3]> {
    let (hidden, ExpertsShape { count, width, .. }) = (scope.hidden, shape);
    let fused = scope.name([&format!("{module}.gate_up_proj"), "ffn_gate_up_exps.weight"]);
    let part = |scope: &mut Scope, part, rows, cols| expert_part(scope, [module, part], count, rows, cols);
    let [gate, up] = if scope.tensors.contains(&fused) {
        scope.tensors.stacked(&fused, count, [width, width], hidden)?
    } else {
        [part(scope, "gate", width, hidden)?, part(scope, "up", width, hidden)?]
    };
    let matrices = [gate, up, part(scope, "down", hidden, width)?];
    note_experts(scope, &matrices);
    Ok(matrices)
}

/// Tells the ledger of the gate, up and down matrices of every expert.
pub(in crate::weights) fn note_experts(scope: &Scope, matrices: &[Vec<Matrix>; 3]) {
    for (part, stack) in ["gate", "up", "down"].into_iter().zip(matrices) {
        scope.ledger.stack(&stacked_name(part), stack);
    }
}

fn stacked_name(part: &str) -> String {
    format!("ffn_{part}_exps.weight")
}

/// One matrix of every expert, from one stacked tensor or from a tensor each.
fn expert_part(
    scope: &mut Scope,
    [module, part]: [&str; 2],
    count: usize,
    rows: usize,
    cols: usize,
) -> Result<Vec<Matrix>> {
    let stacked = scope.name([&format!("{module}.{part}_proj"), &stacked_name(part)]);
    if scope.format == Format::Gguf || scope.tensors.contains(&stacked) {
        return scope.tensors.stacked(&stacked, count, [rows], cols).map(|[list]| list);
    }
    let mut list: Vec<Matrix> = Vec::new();
    for expert in 0..count {
        let name = format!("{}{module}.{expert}.{part}_proj.weight", scope.prefix);
        let matrix = scope.tensors.matrix(&name, rows, cols)?;
        let (own, first) = (matrix.dtype, list.first().unwrap_or(&matrix).dtype);
        ensure!(own == first, Load, "the tensor {name} has the type {own}, but the experts before it have {first}");
        list.push(matrix);
    }
    Ok(list)
}
