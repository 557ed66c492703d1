//! The passes on which variants are compared.

use std::collections::BTreeSet;

use super::fusion::Gated;
use super::kernel::Variant;
use super::repack::TILE;
use super::runtime::Runtime;
use super::store::Split;
use super::tuning::attention::AttentionSize;
use super::tuning::{BLOCK_ROWS, Product};
use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, DeltaNet, DeltaState, ExpertMatMul, HeadTransform, KvCache, MatMul, Norm, Op, PAGE,
    Pass, Route, Routing, Segment, Span, StoreKv, SwiGlu, WeightShape, Weights, mix,
};
use crate::weights::{CONV_TAPS, DType, DeltaShape};

/// Each row's parent.
const TREE: [u32; 7] = [0, 0, 0, 1, 2, 3, 5];

/// A small pass on random data, which ends by reading its result.
pub struct Probe<'a> {
    pub runtime: &'a mut Runtime,
    pub pass: Pass,
    seed: u32,
}

impl<'a> Probe<'a> {
    pub fn new(runtime: &'a mut Runtime) -> Self {
        Self { runtime, pass: Pass::default(), seed: 0 }
    }

    /// It starts as NaN in every run, so that a variant cannot pass on what the one before it wrote.
    pub fn buffer(&mut self, words: usize) -> Result<Buffer> {
        let buffer = self.runtime.alloc("the start-up check", 1, words)?;
        self.pass.push(Op::Fill { buffer, word: u32::MAX });
        Ok(buffer)
    }

    /// Words that are valid weights of this type wherever they lie.
    fn randomise(&mut self, buffer: Buffer, words: usize, dtype: DType) {
        let (random_bits, set_bits) = match dtype {
            // Each byte is a modest exponent.
            DType::MXFP4 => (0x1f1f_1f1f, 0x6060_6060),
            // A modest number as an f32, and in both halves as an f16 or bf16.
            _ => (0x83ff_83ff, 0x3c00_3c00),
        };
        self.seed += 1 << 24;
        let seed = self.seed;
        self.pass.write(buffer, (0..words as u32).map(|index| mix(seed + index) & random_bits | set_bits));
    }

    pub fn random(&mut self, words: usize) -> Result<Buffer> {
        let buffer = self.runtime.alloc("the start-up check", 1, words)?;
        self.randomise(buffer, words, DType::F32);
        Ok(buffer)
    }

    pub fn weights(&mut self, shape: WeightShape) -> Result<Weights> {
        let runtime = &mut *self.runtime;
        let split = Split::for_weights(&runtime.memory, "the start-up check", shape, runtime.slab_words())?;
        Ok(Weights { id: runtime.store.add(split), shape })
    }

    fn random_weights(&mut self, dtype: DType, outputs: usize) -> Result<Weights> {
        // For teams, there are segments of two groups and a short last one.
        let cols = 256 * if self.runtime.tuning.software { 3 } else { 19 };
        let weights = self.weights(WeightShape { dtype, rows: outputs, cols, experts: 1 })?;
        let split = self.runtime.store.weights(weights);
        self.randomise(Buffer(weights.id), split.units * split.unit_words, dtype);
        Ok(weights)
    }

    pub fn activations(&mut self, rows: usize, width: usize) -> Result<Activations> {
        let quantized = Some(self.buffer(Activations::quantized_bytes(rows, width) / 4)?);
        Ok(Activations { values: self.buffer(rows * width)?, quantized })
    }

    pub fn random_activations(&mut self, rows: usize, width: usize) -> Result<Activations> {
        let (input, output) = (self.random(rows * width)?, self.activations(rows, width)?);
        self.pass.push(Op::Norm(Norm { input, gather: None, weight: None, eps: 0.0, rows, width, output }));
        Ok(output)
    }

    pub fn read(&mut self, buffer: Buffer, len: usize) {
        self.pass.push(Op::Read { buffer, part: 0, offset: 0, len });
    }

    fn read_activations(&mut self, output: Activations, rows: usize, width: usize) {
        self.read(output.values, rows * width);
        self.read(output.quantized.unwrap_or(output.values), Activations::quantized_bytes(rows, width) / 4);
    }

    pub fn gated(&mut self, like: WeightShape) -> Result<()> {
        let (rows, width) = (BLOCK_ROWS - 1, 96);
        let mut products = Vec::new();
        let weights = [self.random_weights(like.dtype, width)?, self.random_weights(like.dtype, width)?];
        let input = self.random_activations(rows, weights[0].shape.cols)?;
        for weights in weights {
            products.push(MatMul { weights, input, rows, accumulate: false, output: self.buffer(rows * width)? });
        }
        let (gate, up, output) = (products[0], products[1], self.activations(rows, width)?);
        let activation = SwiGlu { gate: gate.output, up: up.output, rows, width, output };
        self.pass.ops.extend(Gated { gate, up, activation }.ops());
        self.read_activations(output, rows, width);
        Ok(())
    }

    pub fn product(
        &mut self,
        Product { shape: like, routed, .. }: Product,
        variants: &BTreeSet<Variant>,
    ) -> Result<()> {
        // Neither size fills the last workgroup.
        let rows = variants.iter().map(|variant| variant.width).fold(1, usize::max) + 1;
        let outputs = variants.iter().map(Variant::outputs).fold(TILE, usize::max) - 4;
        let weights = self.random_weights(like.dtype, outputs)?;
        let (input, output) = (self.random_activations(rows, weights.shape.cols)?, self.buffer(rows * outputs)?);
        if routed {
            let routing = Routing { buffer: self.buffer(Routing::words(rows, 1, 1))?, rows, experts: 1, chosen: 1 };
            self.pass.push(Op::Route(Route { logits: input.values, routing }));
            self.pass.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: false, routing, output }));
        } else {
            self.pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate: false, output }));
        }
        self.read(output, rows * outputs);
        Ok(())
    }

    /// A chain and a tree across the border between two chunks, of which the second has empty pages.
    pub fn attention(&mut self, size: AttentionSize, variants: &BTreeSet<Variant>) -> Result<()> {
        let (AttentionSize { format, head_dim, .. }, rows, positions) = (size, TREE.len(), 4 * PAGE + 3);
        // The queries spill into a second workgroup.
        let heads = variants.iter().map(|variant| variant.width).fold(16, usize::max) / rows + 1;
        let page_count = positions.div_ceil(PAGE);
        let cache_words = page_count * format.page_words(head_dim);
        let (keys, values) = (self.buffer(cache_words)?, self.buffer(cache_words)?);
        let cache = KvCache { keys, values, format, kv_heads: 1, head_dim, max_positions: positions };
        let source = self.random(positions * head_dim)?;
        let transform = HeadTransform { norm: None, eps: 0.0, rotation: source, pairs: 0, adjacent_pairs: false };
        let pages = self.pass.add_words(0..page_count as u32);
        let stored = self.pass.add_segments([Segment { rows: positions as u32, pages, ..Segment::default() }]);
        let chain = Segment { rows: rows as u32, position: (positions - rows) as u32, pages, ..Segment::default() };
        let tree = Segment { first_row: chain.rows, parents: self.pass.add_words(TREE), ..chain };
        let batch = self.pass.add_segments([chain, tree]);
        self.pass.push(Op::StoreKv(StoreKv { keys: source, values: source, transform, cache, batch: stored }));

        let len = 2 * rows * heads * head_dim;
        let output = Activations { values: self.buffer(len)?, quantized: None };
        let (queries, gated, causal, window) = (source, false, true, None);
        self.pass.push(Op::Attention(Attention {
            queries,
            heads,
            gated,
            transform,
            cache,
            causal,
            window,
            anchored: false,
            batch,
            output,
        }));
        self.read(output.values, len);
        Ok(())
    }

    /// A chain that moves its state, and a tree that is recorded and replayed.
    pub fn delta(&mut self, like: DeltaShape) -> Result<()> {
        let (shape, rows) = (DeltaShape { key_heads: 1, value_heads: 2, ..like }, TREE.len() as u32);
        let chain = Segment { rows, position: 1, ..Segment::default() };
        let tree = Segment { first_row: rows, state: 1, record: Some(0), parents: self.pass.add_words(TREE), ..chain };
        let op = self.delta_net(shape, &[chain, tree])?;
        self.pass.push(Op::DeltaNet(op));
        let batch = self.pass.add_segments([Segment { rows: 2, parents: Span::default(), ..tree }]);
        self.pass.push(Op::DeltaReplay { state: op.state, batch });
        self.read_activations(op.output, 2 * TREE.len(), shape.value_width());
        let (buffer, len) = (op.state.matrices, 2 * DeltaState::matrix_words(shape));
        self.pass.ops.extend((0..shape.value_heads).map(|part| Op::Read { buffer, part, offset: 0, len }));
        self.read(op.state.windows, 2 * DeltaState::window_words(shape));
        Ok(())
    }

    /// With buffers for these segments, each of which has a state of its own.
    pub fn delta_net(&mut self, shape: DeltaShape, segments: &[Segment]) -> Result<DeltaNet> {
        let batch = self.pass.add_segments(segments.iter().copied());
        let (rows, entries) = (self.pass.rows(batch), segments.len());
        let matrices =
            self.runtime.alloc("the start-up check", shape.value_heads, entries * DeltaState::matrix_words(shape))?;
        self.pass.push(Op::Fill { buffer: matrices, word: 0.01f32.to_bits() });
        let windows = self.random(entries * DeltaState::window_words(shape))?;
        let state =
            DeltaState { shape, matrices, windows, record: self.buffer(rows * DeltaState::record_words(shape))? };
        let decay = self.buffer(shape.value_heads)?;
        self.pass.push(Op::Fill { buffer: decay, word: (-0.5f32).to_bits() });
        // It stands for every other input too.
        let qkv = self.random(rows.max(CONV_TAPS) * shape.channels())?;
        let [gate, alpha, beta, conv, dt_bias, norm] = [qkv; 6];
        let output = self.activations(rows, shape.value_width())?;
        Ok(DeltaNet { qkv, gate, alpha, beta, conv, decay, dt_bias, norm, eps: 1e-6, state, batch, output })
    }
}
