//! Where several variants can run a product, times them once on this device, and keeps the choice for later starts.

use std::collections::BTreeMap;
use std::time::Duration;

use super::fusion::Gated;
use super::kernel::Variant;
use super::runtime::Runtime;
use super::tuning::{Candidates, Product, Task};
use crate::backend::{Activations, MatMul, Op, Pass, Results, SwiGlu, Weights};
use crate::{ErrorKind, Result};

/// The candidates take turns, so that a GPU that is still speeding up favours none. Each one's best time counts.
const TURNS: usize = 3;
/// The multiply-adds of a timed run, at no fewer than eight rows: enough to overflow any cache with weights.
const RUN_WORK: usize = 1 << 32;
const MOST_MATRICES: usize = 24;

/// The fastest variant's constants for each product, as saved.
type Choices = BTreeMap<String, String>;

fn key(Product { shape, rows, gated, .. }: Product) -> String {
    format!("{:?} {}x{} at {rows} rows{}", shape.dtype, shape.rows, shape.cols, if gated { ", gated" } else { "" })
}

fn name(variant: &Variant) -> String {
    format!("{} {:?}", variant.kernel.name(), variant.constants)
}

impl Runtime {
    /// Returns a warning for each candidate that gave wrong bits, and so did not take part.
    pub fn time_products(&mut self, pass: &Pass) -> Result<Vec<String>> {
        let saved = self.cache.read_choices().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let (mut choices, mut due): (Choices, _) = (saved.unwrap_or_default(), Vec::new());
        for task in Task::all_of(pass).into_iter().flatten() {
            // The time of a product of experts depends on the routing, which only real tokens have.
            let Task::Product(product @ Product { routed: false, .. }) = task else { continue };
            let candidates = self.tuning.candidates(task);
            let saved = candidates.iter().find(|&variant| choices.get(&key(product)) == Some(&name(variant)));
            if let Some(&variant) = saved {
                self.tuning.fastest.insert(task, variant);
            } else if candidates.len() > 1 && due.iter().all(|(other, _)| *other != product) {
                due.push((product, candidates));
            }
        }
        let mut warnings = Vec::new();
        if due.is_empty() {
            return Ok(warnings);
        }
        tracing::info!("timing the kernels for this model on {}, once", self.context.adapter.device.name);
        self.queue.pipelines.make_all(due.iter().flat_map(|(_, candidates)| candidates.iter().copied()))?;
        for (product, mut candidates) in due {
            warnings.extend(self.turn_off_differing(Task::Product(product), candidates.iter().copied().collect())?);
            candidates.retain(|variant| self.tuning.is_usable(variant));
            let fastest = match self.with_temporaries(|runtime| runtime.fastest(pass, product, &candidates)) {
                Ok(Some(fastest)) => fastest,
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                // The first candidate serves, and the next start tries again.
                _ => continue,
            };
            self.tuning.fastest.insert(Task::Product(product), fastest);
            choices.insert(key(product), name(&fastest));
        }
        self.cache.write_choices(&serde_json::to_vec_pretty(&choices).unwrap_or_default());
        Ok(warnings)
    }

    /// `None` if the device told no time.
    fn fastest(&mut self, pass: &Pass, product: Product, candidates: &Candidates) -> Result<Option<Variant>> {
        let (timed, mut results) = (self.timed_pass(pass, product)?, Results::default());
        let mut times = vec![Duration::MAX; candidates.len()];
        for _ in 0..TURNS {
            for (&variant, best) in candidates.iter().zip(&mut times) {
                self.run_forced(&timed, variant, &mut results)?;
                let [_, time] = results.marks[..] else { return Ok(None) };
                *best = time.min(*best);
            }
        }
        let matrices = timed.ops.iter().filter(|op| matches!(op, Op::MatMul(_))).count() as u32;
        for (variant, time) in candidates.iter().zip(&times) {
            tracing::debug!("{}: {:?} with {}", key(product), *time / matrices, name(variant));
        }
        Ok(candidates.iter().zip(times).min_by_key(|&(_, time)| time).map(|(&variant, _)| variant))
    }

    /// The model's own matrices of this shape, one after another as in a real pass.
    fn timed_pass(&mut self, pass: &Pass, Product { shape, rows, gated, .. }: Product) -> Result<Pass> {
        let mut matrices: Vec<Weights> = Vec::new();
        for op in &pass.ops {
            if let Op::MatMul(op) = op
                && op.weights.shape == shape
                && !matrices.contains(&op.weights)
            {
                matrices.push(op.weights);
            }
        }
        let count = (RUN_WORK / (shape.rows * shape.cols * rows.max(8))).clamp(2, MOST_MATRICES);
        let input_words = match shape.dtype.is_integer() {
            true => Activations::quantized_bytes(rows, shape.cols) / 4,
            false => rows * shape.cols,
        };
        let (values, output) = (self.alloc("timing", 1, input_words)?, self.alloc("timing", 1, rows * shape.rows)?);
        let input = Activations { values, quantized: Some(values) };

        let mut timed = Pass::default();
        timed.push(Op::Fill { buffer: values, word: 0.01f32.to_bits() });
        timed.push(Op::Mark);
        let product = |index: usize, output| MatMul {
            weights: matrices[index % matrices.len()],
            input,
            rows,
            accumulate: false,
            output,
        };
        if gated {
            let [up, values] = [(); 2].map(|()| self.alloc("timing", 1, rows * shape.rows));
            let quantized = Some(self.alloc("timing", 1, Activations::quantized_bytes(rows, shape.rows) / 4)?);
            let (gate, up, output) = (output, up?, Activations { values: values?, quantized });
            let activation = SwiGlu { gate, up, rows, width: shape.rows, output };
            for index in (0..count).step_by(2) {
                timed.ops.extend(Gated { gate: product(index, gate), up: product(index + 1, up), activation }.ops());
            }
        } else {
            timed.ops.extend((0..count).map(|index| Op::MatMul(product(index, output))));
        }
        timed.push(Op::Mark);
        Ok(timed)
    }
}
