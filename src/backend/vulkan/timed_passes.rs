//! The passes on which variants are timed. Each repeats one task between two marks.

use std::collections::HashSet;

use super::fusion::{Fusion, Products};
use super::probe::Probe;
use super::runtime::Runtime;
use super::tuning::attention::{AttentionSize, CHUNK};
use super::tuning::{BLOCK_ROWS, BUSY_WORKGROUPS, Product, Task};
use crate::Result;
use crate::backend::{
    Activations, Attention, ExpertMatMul, MatMul, Op, PAGE, Pass, Route, Routing, Segment, SwiGlu, WeightShape,
};

/// The multiply-adds of a timed run, at no fewer than eight rows: enough to overflow any cache with weights.
const RUN_WORK: usize = 1 << 32;
const MOST_MATRICES: usize = 24;
/// The layers in a run of attention.
const LAYERS: usize = 8;
/// Twice the largest cache of a GPU.
const EVICTING_BYTES: usize = 256 << 20;

/// The depth at which attention is timed: that from which the widest tile keeps a GPU busy.
fn timed_keys(op: &Attention) -> usize {
    BUSY_WORKGROUPS.div_ceil(op.cache.kv_heads) * CHUNK
}

/// The layers of `pass` that reach that depth with blocks of this size, and the rows that each has in such a block.
fn attention_layers(pass: &Pass, size: AttentionSize) -> impl Iterator<Item = (Attention, usize)> {
    let layer = move |op: &Op| {
        let &Op::Attention(op) = op else { return None };
        let rows = size.block_rows.min(pass.rows(op.batch));
        let most_keys = op.cache.max_positions.min(op.window.unwrap_or(usize::MAX));
        (timed_keys(&op) <= most_keys && AttentionSize::of(&op, rows) == size).then_some((op, rows))
    };
    pass.ops.iter().filter_map(layer).take(LAYERS)
}

pub fn can_be_timed(pass: &Pass, task: Task) -> bool {
    if let Task::Attention(size) = task { attention_layers(pass, size).next().is_some() } else { true }
}

/// The products in a run, each of which has this many weights in use.
fn product_count(weights: usize, rows: usize) -> usize {
    (RUN_WORK / (weights * rows.max(8))).clamp(2, MOST_MATRICES)
}

/// Rows in the form that weights of this shape take. They are filled on the device, so the staging area need not grow.
fn timed_input(probe: &mut Probe, shape: WeightShape, rows: usize) -> Result<Activations> {
    let quantized_words = Activations::quantized_bytes(rows, shape.cols) / 4;
    let values = probe.buffer(if shape.dtype.is_integer() { quantized_words } else { rows * shape.cols })?;
    probe.pass.push(Op::Fill { buffer: values, word: 0.01f32.to_bits() });
    Ok(Activations { values, quantized: Some(values) })
}

impl Runtime {
    /// For a task of `pass`. It writes to none of that pass's buffers.
    pub fn timed_pass(&mut self, pass: &Pass, task: Task) -> Result<Pass> {
        match task {
            Task::Product(product) if product.routed => self.timed_experts(pass, product),
            Task::Product(product) => self.timed_products(pass, product),
            Task::Attention(size) => self.timed_attention(pass, size),
        }
    }

    /// Products with the model's own weights. As in a real pass, they push keys and experts out of the device's caches.
    fn evicting_ops(&mut self, pass: &Pass) -> Result<Vec<Op>> {
        let (mut matrices, mut bytes) = (Vec::new(), 0);
        // Only matrices that run alone have a checked variant for one row.
        for products in Products::all_of(&pass.ops, &self.store) {
            if let [MatMul { weights, .. }] = products.all[..]
                && bytes < EVICTING_BYTES
            {
                bytes += weights.shape.rows * weights.shape.dtype.row_bytes(weights.shape.cols);
                matrices.push(weights);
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
        let words = size.head_dim * attention_layers(pass, size).map(|(op, rows)| rows * op.heads).fold(1, usize::max);
        let (queries, values) = (self.alloc("timing", 1, 2 * words)?, self.alloc("timing", 1, words)?);
        let mut timed = Pass::default();
        timed.push(Op::Fill { buffer: queries, word: 0.01f32.to_bits() });
        timed.ops.extend(self.evicting_ops(pass)?);
        timed.push(Op::Mark);
        for (op, rows) in attention_layers(pass, size) {
            let keys = timed_keys(&op);
            let pool = self.store.buffer(op.cache.keys).unit_words / size.format.page_words(size.head_dim);
            let pages = timed.add_words((0..keys.div_ceil(PAGE)).map(|page| (page % pool.max(1)) as u32));
            let segment = Segment { rows: rows as u32, position: (keys - rows) as u32, pages, ..Segment::default() };
            let (batch, output) = (timed.add_segments([segment]), Activations { values, quantized: None });
            timed.push(Op::Attention(Attention { queries, batch, output, ..op }));
        }
        timed.push(Op::Mark);
        Ok(timed)
    }

    /// The model's own matrices of this shape, one after another as in a real pass.
    fn timed_products(&mut self, pass: &Pass, Product { shape, rows, fusion, .. }: Product) -> Result<Pass> {
        let mut own = Products::all_of(&pass.ops, &self.store);
        if fusion == Fusion::None {
            own = own.into_iter().flat_map(|products| products.all).map(Products::single).collect();
        }
        let mut seen = HashSet::new();
        own.retain(|products| {
            (products.shape(), products.fusion()) == (shape, fusion) && seen.insert(products.all[0].weights)
        });
        let mut probe = Probe::new(self);
        let (input, activated) = (
            timed_input(&mut probe, shape, rows)?,
            probe.activations(rows.min(BLOCK_ROWS), shape.rows.next_multiple_of(32))?,
        );
        let count = own.iter().map(|products| products.all.len()).fold(1, usize::max);
        let outputs = (0..count).map(|_| probe.buffer(rows * shape.rows)).collect::<Result<Vec<_>>>()?;
        probe.pass.push(Op::Mark);
        for mut products in own.into_iter().cycle().take(product_count(shape.rows * shape.cols, rows)) {
            for (op, &output) in products.all.iter_mut().zip(&outputs) {
                *op = MatMul { input, rows, accumulate: false, output, ..*op };
            }
            products.activation = products.activation.map(|op| SwiGlu {
                gate: outputs[0],
                up: outputs[1],
                rows,
                output: activated,
                ..op
            });
            probe.pass.ops.extend(products.ops());
        }
        probe.pass.push(Op::Mark);
        Ok(probe.pass)
    }

    /// The model's own experts of this shape. Each row chooses among them at random, as a balanced router does.
    fn timed_experts(&mut self, pass: &Pass, Product { shape, rows, .. }: Product) -> Result<Pass> {
        let (mut layers, mut most_rows, mut chosen) = (Vec::<ExpertMatMul>::new(), 1, 1);
        for op in &pass.ops {
            if let &Op::ExpertMatMul(op) = op
                && op.weights.shape == shape
            {
                (most_rows, chosen) = (most_rows.max(op.routing.rows), chosen.max(op.routing.chosen));
                layers.extend(layers.iter().all(|other| other.weights != op.weights).then_some(op));
            }
        }
        let (mut probe, rows, experts) = (Probe::new(self), rows.min(most_rows), shape.experts);
        layers.truncate(product_count(chosen * shape.rows * shape.cols, rows));
        let input_rows = if layers.iter().any(|op| op.input_per_choice) { rows * chosen } else { rows };
        let (logits, input) = (probe.random(rows * experts)?, timed_input(&mut probe, shape, input_rows)?);
        let mut timed = probe.pass;
        let output = self.alloc("timing", 1, rows * chosen * shape.rows)?;
        let buffer = self.alloc("timing", 1, Routing::words(rows, experts, chosen))?;
        let routing = Routing { buffer, rows, experts, chosen };
        timed.push(Op::Route(Route { logits, routing }));
        // A few rows use too few experts to overflow a cache on their own.
        timed.ops.extend(self.evicting_ops(pass)?);
        timed.push(Op::Mark);
        timed.ops.extend(layers.into_iter().map(|op| Op::ExpertMatMul(ExpertMatMul { input, routing, output, ..op })));
        timed.push(Op::Mark);
        Ok(timed)
    }
}
