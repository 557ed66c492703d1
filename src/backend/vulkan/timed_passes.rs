//! The passes on which variants are timed. Each repeats one task between two marks.

use super::fusion::Gated;
use super::probe::Probe;
use super::runtime::Runtime;
use super::tuning::attention::{AttentionSize, CHUNK};
use super::tuning::{Product, Recurrence, Task};
use crate::Result;
use crate::backend::{Activations, Attention, DeltaNet, MatMul, Op, PAGE, Pass, Segment, SwiGlu, WeightShape, Weights};

/// The multiply-adds of a timed run, at no fewer than eight rows: enough to overflow any cache with weights.
const RUN_WORK: usize = 1 << 32;
const MOST_MATRICES: usize = 24;
/// The layers in a run of attention or of the delta net.
const LAYERS: usize = 8;
/// Twice the largest cache of a GPU.
const EVICTING_BYTES: usize = 256 << 20;

/// The layers of `pass` that reach this size with one sequence, and the keys that it then sees.
pub fn attention_layers(pass: &Pass, size: AttentionSize) -> impl Iterator<Item = (Attention, usize)> {
    pass.ops.iter().filter_map(move |op| {
        let &Op::Attention(op) = op else { return None };
        let chunks = size.head_chunks.div_ceil(op.cache.kv_heads);
        let most_keys = op.cache.max_positions.min(op.window.unwrap_or(usize::MAX));
        let reaches = chunks * CHUNK <= most_keys && AttentionSize::of(&op, size.block_rows, chunks) == size;
        let has_rows = size.block_rows <= pass.rows(op.batch).next_power_of_two();
        (reaches && has_rows).then_some((op, chunks * CHUNK))
    })
}

impl Runtime {
    /// For a task of `pass`. It writes to none of that pass's buffers.
    pub fn timed_pass(&mut self, pass: &Pass, task: Task) -> Result<Pass> {
        match task {
            Task::Product(product) => self.timed_products(pass, product),
            Task::Attention(size) => self.timed_attention(pass, size),
            Task::Delta(recurrence) => self.timed_delta_nets(pass, recurrence),
        }
    }

    /// Products with the model's own weights. As in a real pass, they push keys and states out of the device's caches.
    fn evicting_ops(&mut self, pass: &Pass) -> Result<Vec<Op>> {
        let (mut matrices, mut bytes) = (Vec::new(), 0);
        for op in &pass.ops {
            if let Op::MatMul(MatMul { weights, .. }) = op
                && bytes < EVICTING_BYTES
            {
                bytes += weights.shape.rows * weights.shape.dtype.row_bytes(weights.shape.cols);
                matrices.push(*weights);
            }
        }
        let words = |WeightShape { rows, cols, .. }| rows.max(cols).max(Activations::quantized_bytes(1, cols) / 4);
        let words = matrices.iter().map(|weights| words(weights.shape)).fold(1, usize::max);
        let (values, output) = (self.alloc("timing", 1, words)?, self.alloc("timing", 1, words)?);
        let input = Activations { values, quantized: Some(values) };
        let product = |weights| Op::MatMul(MatMul { weights, input, rows: 1, accumulate: false, output });
        Ok([Op::Fill { buffer: values, word: 0 }].into_iter().chain(matrices.into_iter().map(product)).collect())
    }

    /// Reads the model's own caches, whatever they hold.
    fn timed_attention(&mut self, pass: &Pass, size: AttentionSize) -> Result<Pass> {
        let layers = Vec::from_iter(attention_layers(pass, size).take(LAYERS));
        let rows = layers.iter().map(|(op, _)| pass.rows(op.batch)).fold(size.block_rows, usize::min);
        let words = rows * size.head_dim * layers.iter().map(|(op, _)| op.heads).fold(1, usize::max);
        let (queries, values) = (self.alloc("timing", 1, 2 * words)?, self.alloc("timing", 1, words)?);
        let mut timed = Pass::default();
        timed.push(Op::Fill { buffer: queries, word: 0.01f32.to_bits() });
        timed.ops.extend(self.evicting_ops(pass)?);
        timed.push(Op::Mark);
        for (op, keys) in layers {
            let pool = self.store.buffer(op.cache.keys).unit_words / size.format.page_words(size.head_dim);
            let pages = timed.add_words((0..keys / PAGE).map(|page| (page % pool.max(1)) as u32));
            let segment = Segment { rows: rows as u32, position: (keys - rows) as u32, pages, ..Segment::default() };
            let (batch, output) = (timed.add_segments([segment]), Activations { values, quantized: None });
            timed.push(Op::Attention(Attention { queries, batch, output, ..op }));
        }
        timed.push(Op::Mark);
        Ok(timed)
    }

    /// One row is a plain step, which writes its state back. The layers share an output, so each waits for the last.
    fn timed_delta_nets(&mut self, pass: &Pass, Recurrence { shape, rows }: Recurrence) -> Result<Pass> {
        let evicting = self.evicting_ops(pass)?;
        let mut probe = Probe::new(self);
        let segment = Segment { rows: rows as u32, position: 1, record: (rows > 1).then_some(0), ..Segment::default() };
        let layers = (0..LAYERS).map(|_| probe.delta_net(shape, &[segment])).collect::<Result<Vec<_>>>()?;
        let timed = layers.iter().map(|&layer| Op::DeltaNet(DeltaNet { output: layers[0].output, ..layer }));
        probe.pass.ops.extend(evicting.into_iter().chain([Op::Mark]).chain(timed).chain([Op::Mark]));
        Ok(probe.pass)
    }

    /// The model's own matrices of this shape, one after another as in a real pass.
    fn timed_products(&mut self, pass: &Pass, Product { shape, rows, gated, .. }: Product) -> Result<Pass> {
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
