//! The operations that read weights, and the routing of experts.

use std::ops::Range;

use ash::vk;

use super::{Emitted, Lowering, arguments, per_item, quantized_words};
use crate::backend::vulkan::fusion::Gated;
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::memory::Slab;
use crate::backend::vulkan::repack::{self, Layout, TILE};
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::vulkan::tuning::{BLOCK_ROWS, Task};
use crate::backend::{Activations, Combine, Embed, ExpertMatMul, MatMul, Route, Routing, WeightShape, Weights};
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
        let (ids, embedded) = (self.buffer(op.ids, rows), self.buffer(op.output, rows * cols));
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

    pub(super) fn matmul(&mut self, op: &MatMul) {
        let &MatMul { weights: Weights { shape, .. }, rows, accumulate, .. } = op;
        let variant = self.tuning.choose(Task::product(shape, rows, false));
        let (inputs, products) = (self.factor(shape, op.input, rows), self.buffer(op.output, rows * shape.rows));
        let row_blocks = rows.div_ceil(variant.width);
        // The weights may be only the first rows of what was loaded.
        let slabs = self.store.weights(op.weights).slabs();
        let slabs = slabs.map(|(slab, tiles)| (slab, tiles.start..tiles.end.min(repack::tiles(shape))));
        for slab in slabs.filter(|(_, tiles)| !tiles.is_empty()) {
            let arguments =
                arguments::Product { accumulate, rows, row_blocks, ..self.product(shape, &slab, inputs, products) };
            #[cfg(test)]
            let arguments = match self.tuning.miscompiled_width == Some(variant.width) {
                true => arguments::Product {
                    segment_steps: arguments.segment_steps * arguments.segments,
                    segments: 1,
                    ..arguments
                },
                false => arguments,
            };
            let slices = (slab.1.len() * TILE).div_ceil(variant.outputs());
            self.dispatch(variant, arguments, (slices * row_blocks, group_work(shape, variant)));
        }
    }

    pub(super) fn gated(&mut self, Gated { gate, up, activation }: Gated) {
        let (shape, rows) = (gate.weights.shape, gate.rows);
        let variant = (rows <= BLOCK_ROWS).then(|| self.tuning.choose(Task::gated(shape, rows)));
        let Some(variant) = variant.filter(Variant::is_gated) else {
            self.matmul(&gate);
            self.matmul(&up);
            return self.swiglu(&activation);
        };
        let inputs = self.factor(shape, gate.input, rows);
        let Emitted { values, quantized, quantize } = self.activations(activation.output, rows, shape.rows);
        let row_blocks = rows.div_ceil(variant.width);
        let [gate_slabs, up_slabs] = [gate, up].map(|op| self.store.weights(op.weights).slabs());
        for (slab, (up_slab, _)) in gate_slabs.zip(up_slabs) {
            let (common, up_weights) = (self.product(shape, &slab, inputs, values), up_slab.raw);
            let arguments = arguments::Product { up_weights, quantized, quantize, rows, row_blocks, ..common };
            let slices = slab.1.len() * TILE / variant.outputs();
            self.dispatch(variant, arguments, (slices * row_blocks, 2 * group_work(shape, variant)));
        }
    }

    pub(super) fn expert_matmul(&mut self, op: &ExpertMatMul) {
        let (shape, Routing { rows, experts, chosen, .. }) = (op.weights.shape, op.routing);
        let variant = self.tuning.choose(Task::product(shape, rows, true));
        let (choices, choices_per_input) = (rows * chosen, if op.input_per_choice { 1 } else { chosen });
        let inputs = self.factor(shape, op.input, choices / choices_per_input);
        let (products, routing) = (self.buffer(op.output, choices * shape.rows), self.routing(op.routing));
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
    fn factor(&mut self, shape: WeightShape, input: Activations, rows: usize) -> vk::Buffer {
        self.loops("a matrix product", shape.cols / 8);
        let integer = shape.dtype.is_integer();
        self.fits("8-bit inputs", integer.into(), input.quantized.is_some().into());
        match input.quantized {
            Some(quantized) if integer => self.buffer(quantized, quantized_words(rows, shape.cols)),
            _ => self.buffer(input.values, rows * shape.cols),
        }
    }

    fn routing(&mut self, Routing { buffer, rows, experts, chosen }: Routing) -> vk::Buffer {
        self.buffer(buffer, Routing::words(rows, experts, chosen))
    }

    pub(super) fn route(&mut self, op: &Route) {
        let Routing { rows, experts, chosen, .. } = op.routing;
        self.fits("experts", experts, MAX_EXPERTS);
        self.fits("chosen experts", chosen, experts.min(super::LANES));
        self.loops("routing", rows * chosen / 8 + experts);
        let (routing, logits, choices) =
            (self.routing(op.routing), self.buffer(op.logits, rows * experts), rows * chosen);
        let choosing = arguments::Route { routing, logits, choices, experts, chosen };
        self.dispatch(Kernel::Route, choosing, (rows, chosen * experts * WORD_WORK));
        self.dispatch(Kernel::RouteJobs, arguments::RouteJobs { routing, choices, experts }, (1, choices * WORD_WORK));
    }

    pub(super) fn combine(&mut self, op: &Combine) {
        let (Routing { rows, chosen, .. }, width) = (op.routing, op.width);
        // With no shared expert the kernel reads neither, but every binding needs a buffer.
        let (shared, shared_gate) = op.shared.map_or((op.routed, op.routed), |shared| (shared.values, shared.gate));
        let arguments = arguments::Combine {
            outputs: self.buffer(op.output, rows * width),
            routing: self.routing(op.routing),
            routed: self.buffer(op.routed, rows * chosen * width),
            shared_expert: self.buffer(shared, rows * width),
            shared_gate: self.buffer(shared_gate, rows),
            has_shared: op.shared.is_some(),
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
            up_weights: slab.raw,
            quantized: products,
            cols: shape.cols,
            segment_steps: layout.segment_steps(),
            segments: layout.segments(),
            outputs: shape.rows,
            accumulate: false,
            rows: 0,
            row_blocks: 0,
            tile_words: layout.tile_words(),
            first_tile: tiles.start,
            end_tile: tiles.end,
            choices: 0,
            choices_per_input: 1,
            quantize: false,
            codebook: self.codebook(shape.dtype),
        }
    }

    /// The place of a type's codebook in the table. There a lane reads it as it does weights, whereas a constant array
    /// that each lane indexes differently is slow on NVIDIA's GPUs.
    fn codebook(&mut self, dtype: DType) -> usize {
        let place = self.codebooks[dtype as usize].unwrap_or_else(|| self.tabulate(repack::codebook(dtype)));
        *self.codebooks[dtype as usize].insert(place)
    }
}
