//! The checks must be able to fail: each is run on a sound backend whose passes are tampered with.

use super::{CHECKS, Depth};
use crate::backend::cpu::{CpuBackend, Options};
use crate::backend::{Backend, Buffer, Capabilities, Counters, KernelTime, Op, Pass, Results, WeightShape, Weights};
use crate::weights::Matrix;
use crate::{ErrorKind, Result};

/// Changes an operation, which is part of the pass.
type Fault = fn(&mut Op, &Pass);

struct Tampered(CpuBackend, Fault);

impl Backend for Tampered {
    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        let mut changed = pass.clone();
        changed.ops.iter_mut().for_each(|op| self.1(op, pass));
        self.0.execute(&changed, results)
    }

    fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        self.0.weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        self.0.workspace_bytes(pass)
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        self.0.load(stack)
    }

    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        self.0.alloc(label, parts, part_bytes)
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.0.prepare(pass)
    }

    fn counters(&self) -> Counters {
        self.0.counters()
    }

    fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        self.0.profile(on)
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        self.0.measure_bandwidth()
    }
}

/// `caught!(check, message, |pass| pattern => change)`: the check fails with that in its message.
macro_rules! caught {
    ($check:literal, $message:literal, |$pass:pat_param| $pattern:pat $(if $guard:expr)? => $change:expr) => {
        assert_caught($check, $message, |op, $pass| match op {
            $pattern $(if $guard)? => $change,
            _ => {}
        })
    };
}

#[track_caller]
fn assert_caught(name: &str, message: &str, fault: Fault) {
    let backend = CpuBackend::new(&Options { threads: Some(1), ..Options::default() }).unwrap();
    let check = CHECKS.iter().find(|check| check.name == name).unwrap();
    let error = (check.run)(&mut Tampered(backend, fault), Depth::Quick).expect_err("the fault went unnoticed");
    assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(message), "{error}");
}

#[test]
fn wrong_maths_is_caught() {
    caught!("norm", "row 3, column", |_| Op::Norm(norm) => norm.eps *= 1.01);
    caught!("layer_norm", "141 in 160", |_| Op::LayerNorm(norm) => norm.counted = norm.width);
    caught!("formulas", "ExactGelu", |_| Op::RowWise(op) if op.formula == crate::backend::Formula::ExactGelu => op.formula = crate::backend::Formula::Gelu);
    caught!("swiglu", "SwiGlu of width", |_| Op::SwiGlu(op) => std::mem::swap(&mut op.gate, &mut op.up));
    caught!("formulas", "SoftCap", |_| Op::RowWise(op) if op.formula == crate::backend::Formula::SoftCap { cap: 4.0 } => op.formula = crate::backend::Formula::SoftCap { cap: 4.01 });
    caught!("attention_f16", "has_sinks: true", |_| Op::Attention(op) => op.sinks = None);
    caught!("weights_q4_k", "accumulating", |_| Op::MatMul(product) => product.accumulate = false);
    caught!("attention_f16", "8 rows at 2101", |_| Op::Attention(op) => op.causal = false);
    caught!("attention_q8_0", "Some(100)", |_| Op::Attention(op) => op.window = op.window.map(|keys| keys - 1));
    caught!("delta_net", "2 rows at 0", |_| Op::DeltaNet(op) => op.state.shape.tiled_heads = false);
    caught!("experts_small_blocks", "per choice", |_| Op::ExpertMatMul(op) => op.input_per_choice = false);
    caught!("block_conv", "side 1", |_| Op::BlockConv(op) => op.side = 0);
    caught!("spread", "Spread of 37", |_| Op::Spread(op) => op.bias = None);
    caught!("score", "Score of", |_| Op::Score(op) => op.first -= 1);
    caught!("select", "Select among", |_| Op::Select(op) => op.predecessors = op.successors);
    caught!("delta_replay", "DeltaReplay of 2 rows", |_| op @ Op::DeltaReplay { .. } => *op = Op::Mark);
    caught!("attention_trees_f16", "after MoveKv", |_| op @ Op::MoveKv { .. } => *op = Op::Mark);
    caught!("delta_trees", "DeltaReplay against", |_| op @ Op::DeltaReplay { .. } => *op = Op::Mark);
}

#[test]
fn stray_and_missing_writes_are_caught() {
    caught!("weights_f16", "got NaN", |_| Op::MatMul(product) => product.rows -= 1);
    caught!("weights_f16", "the words after the output", |_| Op::MatMul(product) => product.rows += 1);
    caught!("norm", "its 8-bit rows", |_| Op::Norm(norm) => norm.output.quantized = None);
}

#[test]
fn bits_that_depend_on_the_batch_are_caught() {
    caught!("norm", "65 rows against each alone", |_| Op::Norm(norm) if norm.rows > 16 => norm.eps *= 1.000_001);
    caught!("attention_bits_f16", "the bits of", |pass| Op::Attention(op) if pass.rows(op.batch) > 16
        => op.transform.eps *= 2.0);
    caught!("delta_net_bits", "the bits of", |pass| Op::DeltaNet(op) if pass.rows(op.batch) > 16 => op.eps *= 1.001);
    caught!("attention_trees_q8_0", "] against a chain", |pass| Op::Attention(op) if pass.rows(op.batch) == 15
        => op.transform.eps *= 2.0);
    caught!("delta_trees", "] against a chain", |pass| Op::DeltaNet(op) if pass.rows(op.batch) == 15 => op.eps *= 1.001);
}
