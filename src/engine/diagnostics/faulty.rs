//! A backend that is lost on cue, to try the paths that real hardware takes rarely.

use crate::Result;
use crate::backend::{Backend, Buffer, Capabilities, Counters, KernelTime, Op, Pass, Results, WeightShape, Weights};
use crate::error::ensure;
use crate::weights::Matrix;

pub(in crate::engine) struct Faulty {
    inner: Box<dyn Backend>,
    /// Passes that compute something and will still succeed.
    passes_left: u64,
}

impl Faulty {
    /// The `nth` pass after loading, counted from 1, fails, and so does every later one.
    pub fn new(inner: Box<dyn Backend>, nth: u64) -> Self {
        Self { inner, passes_left: nth.saturating_sub(1) }
    }
}

impl Backend for Faulty {
    fn capabilities(&self) -> &Capabilities {
        self.inner.capabilities()
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        self.inner.weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        self.inner.workspace_bytes(pass)
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        self.inner.load(stack)
    }

    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        self.inner.alloc(label, parts, part_bytes)
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.inner.prepare(pass)
    }

    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        if pass.ops.iter().any(|op| matches!(op, Op::MatMul(_))) {
            ensure!(self.passes_left > 0, DeviceLost, "the device was lost (an injected fault)");
            self.passes_left -= 1;
        }
        self.inner.execute(pass, results)
    }

    fn counters(&self) -> Counters {
        self.inner.counters()
    }

    fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        self.inner.profile(on)
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        self.inner.measure_bandwidth()
    }
}
