//! Feed-forward sublayers.

use std::slice::from_ref;

use super::Projection;
use crate::weights::Matrix;

#[derive(Clone)]
#[allow(clippy::large_enum_variant)]
pub(crate) enum FfnWeights {
    Dense(DenseWeights),
    Experts(ExpertWeights),
}

/// What joins the gate's product g and the up matrix's product u.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    /// `silu(g) * u`.
    Silu,
    /// `gelu(g) * u`, with the tanh form of GELU.
    Gelu,
    /// `g * sigmoid(steepness * g) * (u + 1)`, where g is at most `limit`, and u within `limit` of 0.
    ClampedSilu { steepness: f32, limit: f32 },
}

#[derive(Clone)]
pub(crate) struct DenseWeights {
    pub gate: Matrix,
    pub up: Matrix,
    pub activation: Activation,
    pub down: Matrix,
}

/// Each list holds one matrix per expert, all of one type and shape. At most 512 experts, 16 chosen.
#[derive(Clone)]
pub(crate) struct ExpertWeights {
    pub router: Projection,
    pub chosen: usize,
    pub gate: Vec<Matrix>,
    pub up: Vec<Matrix>,
    pub activation: Activation,
    pub down: Vec<Matrix>,
    /// For gate, up and down: a row for each expert.
    pub biases: Option<[Vec<f32>; 3]>,
    /// What each expert's output is multiplied by.
    pub scales: Option<Vec<f32>>,
    pub shared: Option<SharedExpertWeights>,
}

/// The expert that serves every token.
#[derive(Clone)]
pub(crate) struct SharedExpertWeights {
    pub ffn: DenseWeights,
    pub join: Join<Matrix, Vec<f32>>,
}

/// How the shared expert joins the routed ones.
#[derive(Clone, Copy)]
pub(crate) enum Join<M, V> {
    /// Its output is multiplied by the sigmoid of this `[1, hidden]` matrix's product.
    Gated(M),
    /// The sublayer's norm is the shared expert's alone, and each branch's output is normed before their sum.
    Normed { router_input: V, routed_input: V, routed_output: V, shared_output: V },
}

impl DenseWeights {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl ExpertWeights {
    /// The matrices that weigh the experts: the router, and any gate of the shared one.
    pub(in crate::weights) fn routers(&self) -> impl Iterator<Item = &Matrix> {
        let gate = self.shared.iter().filter_map(|it| if let Join::Gated(gate) = &it.join { Some(gate) } else { None });
        [&self.router.matrix].into_iter().chain(gate)
    }
}

impl FfnWeights {
    pub fn experts(&self) -> Option<&ExpertWeights> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(experts),
        }
    }

    /// The network that serves every token.
    pub fn dense(&self) -> Option<&DenseWeights> {
        match self {
            Self::Dense(dense) => Some(dense),
            Self::Experts(experts) => experts.shared.as_ref().map(|shared| &shared.ffn),
        }
    }

    fn join(&self) -> Option<&Join<Matrix, Vec<f32>>> {
        Some(&self.experts()?.shared.as_ref()?.join)
    }

    pub(super) fn stacks(&self) -> Vec<&[Matrix]> {
        let mut all = Vec::new();
        all.extend(self.experts().into_iter().flat_map(|it| [from_ref(&it.router.matrix), &it.gate, &it.up, &it.down]));
        all.extend(self.dense().into_iter().flat_map(DenseWeights::matrices).map(from_ref));
        if let Some(Join::Gated(gate)) = self.join() {
            all.push(from_ref(gate));
        }
        all
    }

    pub(super) fn vectors(&self) -> Vec<&Vec<f32>> {
        let Some(experts) = self.experts() else { return Vec::new() };
        let mut all: Vec<_> =
            experts.router.bias.iter().chain(experts.biases.iter().flatten()).chain(&experts.scales).collect();
        if let Some(Join::Normed { router_input, routed_input, routed_output, shared_output }) = self.join() {
            all.extend([router_input, routed_input, routed_output, shared_output]);
        }
        all
    }
}
