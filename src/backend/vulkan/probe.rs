//! The passes on which variants are compared.

use std::collections::BTreeSet;

use super::fusion::{Fusion, Products};
use super::kernel::Variant;
use super::repack::TILE;
use super::runtime::Runtime;
use super::store::Split;
use super::tuning::attention::AttentionSize;
use super::tuning::{BLOCK_ROWS, Product};
use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, ExpertMatMul, HeadTransform, KvCache, MatMul, Norm, Op, PAGE, Pass, Route, Routing,
    Segment, StoreKv, SwiGlu, WeightShape, Weights, mix,
};
use crate::weights::DType;

/// For teams, these are segments of two groups and a short last one.
pub const PROBED_COLS: usize = 19 * 256;
/// Each row's parent.
const TREE: [u32; 7] = [0, 0, 0, 1, 2, 3, 5];

/// A small pass on random data, which ends by reading its result.
pub struct Probe<'a> {
    pub runtime: &'a mut Runtime,
    pub pass: Pass,
    /// The length of a row of the floats that the pass reads first.
    pub width: usize,
    seed: u32,
}

impl<'a> Probe<'a> {
    pub fn new(runtime: &'a mut Runtime) -> Self {
        Self { runtime, pass: Pass::default(), width: 1, seed: 0 }
    }

    /// The buffer starts as NaN in every run, so that a variant cannot pass on what the one before it wrote.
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

    /// The matrices lie in one slab, if they fit one.
    pub fn weights(&mut self, shapes: &[WeightShape]) -> Result<Vec<Weights>> {
        let runtime = &mut *self.runtime;
        let splits = Split::for_weights(&runtime.memory, "the start-up check", shapes, runtime.slab_words())?;
        Ok(runtime.store.add_weights(splits, shapes))
    }

    fn random_weights(&mut self, dtype: DType, outputs: &[usize]) -> Result<Vec<Weights>> {
        let cols = if self.runtime.tuning.software { 3 * 256 } else { PROBED_COLS };
        let all =
            self.weights(&Vec::from_iter(outputs.iter().map(|&rows| WeightShape { dtype, rows, cols, experts: 1 })))?;
        for &weights in &all {
            let split = self.runtime.store.weights(weights);
            if split.first_word == 0 {
                self.randomise(Buffer(weights.id), split.locate(0).0.words, dtype);
            }
        }
        Ok(all)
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

    pub fn product(
        &mut self,
        Product { shape, routed, fusion, .. }: Product,
        variants: &BTreeSet<Variant>,
    ) -> Result<()> {
        // Neither size fills the last workgroup.
        let rows = variants.iter().map(|variant| variant.width).fold(1, usize::max) + 1;
        let most_outputs = variants.iter().map(Variant::outputs).fold(TILE, usize::max) - 4;
        let (rows, outputs): (_, &[_]) = match fusion {
            Fusion::None => (rows, &[most_outputs]),
            Fusion::Gated => (BLOCK_ROWS - 1, &[96, 96]),
            Fusion::Joined => (BLOCK_ROWS - 1, &[most_outputs, 2, 70, 32]),
        };
        let matrices = self.random_weights(shape.dtype, outputs)?;
        let input = self.random_activations(rows, matrices[0].shape.cols)?;
        let product = |weights: Weights| {
            Ok(MatMul { weights, input, rows, accumulate: false, output: self.buffer(rows * weights.shape.rows)? })
        };
        let mut products =
            Products { all: matrices.into_iter().map(product).collect::<Result<_>>()?, activation: None };
        let (MatMul { weights, output, .. }, width) = (products.all[0], outputs[0]);
        if fusion == Fusion::Gated {
            let (gate, up, output) = (output, products.all[1].output, self.activations(rows, width)?);
            products.activation = Some(SwiGlu { gate, up, rows, width, output });
        }
        if routed {
            let routing = Routing { buffer: self.buffer(Routing::words(rows, 1, 1))?, rows, experts: 1, chosen: 1 };
            self.pass.push(Op::Route(Route { logits: input.values, routing }));
            self.pass.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: false, routing, output }));
        } else {
            self.pass.ops.extend(products.ops());
        }
        self.width = width;
        match products.activation {
            Some(SwiGlu { output: Activations { values, quantized }, .. }) => {
                self.read(values, rows * width);
                self.read(quantized.unwrap_or(values), Activations::quantized_bytes(rows, width) / 4);
            }
            None => products.all.iter().for_each(|op| self.read(op.output, rows * op.weights.shape.rows)),
        }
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
        self.pass.push(Op::Attention(Attention::plain(source, heads, cache, batch, output)));
        self.width = heads * head_dim;
        self.read(output.values, len);
        Ok(())
    }
}
