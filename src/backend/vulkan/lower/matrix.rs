//! The operations that read weights, and the routing of experts.

use std::ops::Range;

use ash::vk;

use super::{Lowering, arguments, per_item};
use crate::backend::vulkan::fusion::{Fusion, MOST_JOINED, Products};
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::memory::Slab;
use crate::backend::vulkan::repack::{self, Layout, TILE};
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::vulkan::tuning::{BLOCK_ROWS, Task};
use crate::backend::{Activations, Combine, Embed, ExpertMatMul, MatMul, Route, Routing, WeightShape};
use crate::weights::DType;

/// Below this many rows, a product takes the time of reading its weights.
const MEMORY_BOUND_ROWS: usize = 8;
/// The size of the shared arrays in `route_jobs.comp`.
const MAX_EXPERTS: usize = 512;

fn group_work(shape: WeightShape, variant: Variant) -> usize {
    variant.outputs() * shape.cols * variant.width.max(MEMORY_BOUND_ROWS) * if shape.dtype.is_integer() { 1 } else { 4 }
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, op: &Embed) {
        let (WeightShape { dtype, rows: vocabulary, cols, .. }, rows) = (op.table.shape, op.rows);
        let (layout, codebook) = (Layout::new(dtype, cols), self.codebook(dtype));
        let (ids, embedded) = (self.buffer(op.ids), self.buffer(op.output));
        self.fits("words before an embedding", self.store.weights(op.table).first_word, 0);
        let (last_id, tile_words, step_cols) = (vocabulary - 1, layout.tile_words(), layout.step_cols());
        for (slab, tiles) in self.store.weights(op.table).slabs() {
            let (weights, first_tile, end_tile) = (slab.raw, tiles.start, tiles.end);
            self.dispatch(
                Variant::new(Kernel::Embed, &layout.constants(), 1),
                arguments::Embed {
                    weights,
                    ids,
                    embedded,
                    cols,
                    rows,
                    last_id,
                    tile_words,
                    first_tile,
                    end_tile,
                    codebook,
                },
                per_item(rows * cols / step_cols, step_cols),
            );
        }
    }

    pub(super) fn products(&mut self, products: &Products) {
        let together = Task::fused(products).map(|task| self.tuning.choose(task));
        if let Some(variant) = together.filter(|variant| variant.fusion() != Fusion::None) {
            return self.multiply(products, variant);
        }
        for &op in &products.all {
            let variant =
                together.unwrap_or_else(|| self.tuning.choose(Task::product(op.weights.shape, op.rows, false)));
            self.multiply(&Products::single(op), variant);
        }
        products.activation.iter().for_each(|activation| self.swiglu(activation));
    }

    /// One dispatch, or for a single matrix one for each slab.
    fn multiply(&mut self, Products { all, activation }: &Products, variant: Variant) {
        let &MatMul { weights, input, rows, accumulate, .. } =
            all.iter().max_by_key(|op| op.weights.shape.rows).expect("there is one");
        let (shape, row_blocks) = (weights.shape, rows.div_ceil(variant.width));
        let inputs = self.factor(shape, input);
        let emitted = activation.map(|activation| self.activations(activation.output));
        let mut outputs = [vk::Buffer::null(); MOST_JOINED];
        let (mut first_words, mut joined_outputs) = ([0; MOST_JOINED], [0; MOST_JOINED]);
        for (index, op) in all.iter().enumerate() {
            (first_words[index], joined_outputs[index]) =
                (self.store.weights(op.weights).first_word, op.weights.shape.rows);
            // A binding that is not used still needs a buffer.
            outputs[index..].fill(emitted.as_ref().map_or_else(|| self.buffer(op.output), |to| to.values));
        }
        let [products, second, third, fourth] = outputs;
        let (quantized, quantize) = emitted.map_or((products, false), |to| (to.quantized, to.quantize));
        // The weights may be only the first rows of what was loaded.
        let slabs = self.store.weights(weights).slabs();
        let slabs = slabs.map(|(slab, tiles)| (slab, tiles.start..tiles.end.min(repack::tiles(shape))));
        for slab in slabs.filter(|(_, tiles)| !tiles.is_empty()) {
            let mut arguments =
                arguments::Product { second, third, fourth, quantized, ..self.product(shape, &slab, inputs, products) };
            arguments =
                arguments::Product { accumulate, rows, row_blocks, quantize, first_words, joined_outputs, ..arguments };
            #[cfg(test)]
            if self.tuning.miscompiled_width == Some(variant.width) {
                (arguments.segment_steps, arguments.segments) = (arguments.segment_steps * arguments.segments, 1);
            }
            let slices = match variant.fusion() {
                Fusion::None => (slab.1.len() * TILE).div_ceil(variant.outputs()),
                Fusion::Gated => 2 * shape.rows / variant.outputs(),
                Fusion::Joined => joined_outputs.iter().map(|outputs| outputs.div_ceil(variant.outputs())).sum(),
            };
            self.dispatch(variant, arguments, (slices * row_blocks, group_work(shape, variant)));
        }
    }

    pub(super) fn expert_matmul(&mut self, op: &ExpertMatMul) {
        let (shape, Routing { rows, experts, chosen, .. }) = (op.weights.shape, op.routing);
        let variant = self.tuning.choose(Task::product(shape, rows, true));
        let (choices, choices_per_input) = (rows * chosen, if op.input_per_choice { 1 } else { chosen });
        let inputs = self.factor(shape, op.input);
        let (products, routing) = (self.buffer(op.output), self.buffer(op.routing.buffer));
        // Only the device knows how many jobs there are. The groups of those that it does not have leave at once.
        let jobs = choices.min(experts + choices / BLOCK_ROWS);
        let row_blocks = rows.min(BLOCK_ROWS).div_ceil(variant.width);
        let slices = shape.rows.next_multiple_of(TILE) / variant.outputs();
        for slab in self.store.weights(op.weights).slabs() {
            let common = self.product(shape, &slab, inputs, products);
            let arguments = arguments::Product { routing, row_blocks, choices, choices_per_input, ..common };
            self.dispatch(variant, arguments, (jobs * slices * row_blocks, group_work(shape, variant)));
        }
    }

    /// The form of `input` that these weights take.
    fn factor(&mut self, shape: WeightShape, input: Activations) -> vk::Buffer {
        self.loops("a matrix product", shape.cols / 8);
        let integer = shape.dtype.is_integer();
        self.fits("8-bit inputs", integer.into(), input.quantized.is_some().into());
        self.buffer(input.quantized.filter(|_| integer).unwrap_or(input.values))
    }

    pub(super) fn route(&mut self, op: &Route) {
        let Routing { rows, experts, chosen, .. } = op.routing;
        self.fits("experts", experts, MAX_EXPERTS);
        self.fits("chosen experts", chosen, experts.min(super::LANES));
        self.loops("routing", rows * chosen / 8 + experts);
        let (routing, logits, choices) = (self.buffer(op.routing.buffer), self.buffer(op.logits), rows * chosen);
        let choosing = arguments::Route { routing, logits, choices, experts, chosen };
        self.dispatch(Kernel::Route, choosing, (rows, chosen * experts * WORD_WORK));
        self.dispatch(Kernel::RouteJobs, arguments::RouteJobs { routing, choices, experts }, (1, choices * WORD_WORK));
    }

    pub(super) fn combine(&mut self, op: &Combine) {
        let (Routing { rows, chosen, .. }, width) = (op.routing, op.width);
        // With no shared expert the kernel reads neither, but every binding needs a buffer.
        let (shared, shared_gate) = op.shared.map_or((op.routed, op.routed), |shared| (shared.values, shared.gate));
        let arguments = arguments::Combine {
            outputs: self.buffer(op.output),
            routing: self.buffer(op.routing.buffer),
            routed: self.buffer(op.routed),
            shared_expert: self.buffer(shared),
            shared_gate: self.buffer(shared_gate),
            has_shared: op.shared.is_some(),
            accumulate: op.accumulate,
            rows,
            width,
            chosen,
        };
        self.dispatch(Kernel::Combine, arguments, per_item(rows * width, chosen + 3));
    }

    /// A product of no rows with the tiles of one slab.
    fn product(
        &mut self,
        shape: WeightShape,
        (slab, tiles): &(&Slab, Range<usize>),
        inputs: vk::Buffer,
        products: vk::Buffer,
    ) -> arguments::Product {
        let layout = Layout::new(shape.dtype, shape.cols);
        arguments::Product {
            weights: slab.raw,
            inputs,
            products,
            // A binding that is not used still needs a buffer.
            routing: inputs,
            second: products,
            third: products,
            fourth: products,
            quantized: products,
            cols: shape.cols,
            segment_steps: layout.segment_steps(),
            segments: layout.segments(),
            outputs: shape.rows,
            tile_words: layout.tile_words(),
            first_tile: tiles.start,
            end_tile: tiles.end,
            codebook: self.codebook(shape.dtype),
            ..Default::default()
        }
    }

    /// The place of a type's codebook in the table. There a lane reads it as it does weights, whereas a constant array
    /// that each lane indexes differently is slow on NVIDIA's GPUs.
    fn codebook(&mut self, dtype: DType) -> usize {
        let place = self.out.codebooks[dtype as usize].unwrap_or_else(|| self.tabulate(repack::codebook(dtype)));
        *self.out.codebooks[dtype as usize].insert(place)
    }
}
