//! Runs of operations that one kernel can take together.

use crate::backend::{MatMul, Op, SwiGlu};

/// The two products of a feed-forward layer, and the activation that takes them.
#[derive(Clone, Copy)]
pub struct Gated {
    pub gate: MatMul,
    pub up: MatMul,
    pub activation: SwiGlu,
}

impl Gated {
    pub const OPS: usize = 3;

    pub fn at_start_of(ops: &[Op]) -> Option<Self> {
        let &[Op::MatMul(first), Op::MatMul(second), Op::SwiGlu(activation), ..] = ops else { return None };
        let (gate, up) = if first.output == activation.gate { (first, second) } else { (second, first) };
        let SwiGlu { rows, width, output, .. } = activation;
        let alike = gate.weights.shape == up.weights.shape && gate.input == up.input;
        let whole = [gate, up].iter().all(|one| one.rows == rows && one.weights.shape.rows == width && !one.accumulate);
        let chained = activation.gate == gate.output && activation.up == up.output;
        let in_place = output.values == gate.input.values;
        (alike && whole && chained && !in_place).then_some(Self { gate, up, activation })
    }

    pub fn all_of(ops: &[Op]) -> impl Iterator<Item = Self> {
        ops.windows(Self::OPS).filter_map(Self::at_start_of)
    }

    pub fn ops(self) -> [Op; Self::OPS] {
        [Op::MatMul(self.gate), Op::MatMul(self.up), Op::SwiGlu(self.activation)]
    }
}
