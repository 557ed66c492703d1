//! Feed-forward sublayers: dense, and mixture of experts.

use super::flow::{Flow, Update, input_for};
use super::loader::Loader;
use super::scratch::Scratch;
use crate::Result;
use crate::backend::{Activations, Combine, ExpertMatMul, Op, Route, Routing, Side, SwiGlu, Weights};
use crate::weights::{DenseWeights, ExpertWeights};

pub(super) struct Dense {
    /// Gate and up.
    pub inputs: [Weights; 2],
    down: Weights,
}

impl Dense {
    pub fn load(loader: &mut Loader, side: Side, weights: DenseWeights) -> Result<Self> {
        let inputs = [loader.matrix(side, weights.gate)?, loader.matrix(side, weights.up)?];
        Ok(Self { inputs, down: loader.matrix(side, weights.down)? })
    }

    pub fn forward(&self, flow: &mut Flow, input: Activations) -> Update {
        let [gate, up] = flow.project_all(self.inputs, input);
        let output = input_for(flow.scratch().inner, &[self.down]);
        flow.push(Op::SwiGlu(SwiGlu { gate, up, rows: flow.rows, width: self.down.shape.cols, output }));
        Update { weights: self.down, input: output }
    }
}

pub(super) struct Experts {
    router: Weights,
    chosen: usize,
    routed: Dense,
    shared: Dense,
    shared_gate: Weights,
}

impl Experts {
    pub fn load(loader: &mut Loader, side: Side, weights: ExpertWeights) -> Result<Self> {
        let inputs = [loader.stack(side, weights.gate)?, loader.stack(side, weights.up)?];
        Ok(Self {
            router: loader.matrix(side, weights.router)?,
            chosen: weights.chosen,
            routed: Dense { inputs, down: loader.stack(side, weights.down)? },
            shared: Dense::load(loader, side, weights.shared)?,
            shared_gate: loader.matrix(side, weights.shared_gate)?,
        })
    }

    pub fn inputs(&self) -> [Weights; 6] {
        let ([a, b], [c, d]) = (self.routed.inputs, self.shared.inputs);
        [a, b, c, d, self.router, self.shared_gate]
    }

    /// Adds the chosen experts and the shared one to the residual stream.
    pub fn add(&self, flow: &mut Flow, input: Activations) {
        let Scratch { projected: [gate, up, routed, scores], inner, update: shared, residual, .. } = *flow.scratch();
        let experts = self.router.shape.rows;
        let routing = Routing { buffer: flow.scratch().routing, rows: flow.rows, experts, chosen: self.chosen };

        flow.project(self.router, input, scores);
        let update = self.shared.forward(flow, input);
        flow.push(Op::Route(Route { logits: scores, routing }));
        flow.project(update.weights, update.input, shared);
        flow.project(self.shared_gate, input, scores);

        for (weights, output) in self.routed.inputs.into_iter().zip([gate, up]) {
            flow.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: false, routing, output }));
        }
        let weights = self.routed.down;
        let input = input_for(inner, &[weights]);
        flow.push(Op::SwiGlu(SwiGlu {
            gate,
            up,
            rows: flow.rows * self.chosen,
            width: weights.shape.cols,
            output: input,
        }));
        flow.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: true, routing, output: routed }));
        let width = flow.hidden;
        flow.push(Op::Combine(Combine { routed, routing, shared, shared_gate: scores, width, output: residual }));
    }
}
