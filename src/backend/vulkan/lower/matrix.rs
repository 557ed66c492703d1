//! The operations that read weights, and the routing of experts.

use super::{Lowering, per_item, quantized_words, reads};
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::repack::{Layout, TILE};
use crate::backend::vulkan::schedule::{Access, WORD_WORK};
use crate::backend::vulkan::tuning::BLOCK_ROWS;
use crate::backend::{Activations, Combine, Embed, ExpertMatMul, MatMul, Route, Routing, WeightShape};

/// Below this many rows, a product takes the time of reading its weights.
const MEMORY_BOUND_ROWS: usize = 8;
/// The size of the shared arrays in `route_jobs.comp`.
const MAX_EXPERTS: usize = 512;

fn tile_work(shape: WeightShape, variant: Variant) -> usize {
    TILE * shape.cols * variant.width.max(MEMORY_BOUND_ROWS) * if shape.dtype.is_integer() { 1 } else { 4 }
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, op: &Embed) {
        let WeightShape { dtype, rows: vocabulary, cols, .. } = op.table.shape;
        let layout = Layout::new(dtype, cols);
        let (ids, output) = (self.input(op.ids, op.rows), self.output(op.output, op.rows * cols));
        let step_cols = if dtype.is_integer() { 32 } else { 16 };
        for (slab, tiles) in self.store.weights(op.table).slabs() {
            self.dispatch(
                Variant::new(Kernel::Embed, &layout.constants(), 1),
                &[reads(slab), ids.clone(), output.clone()],
                &[cols, op.rows, vocabulary - 1, layout.tile_words(), tiles.start, tiles.end],
                per_item(op.rows * cols / step_cols, step_cols),
            );
        }
    }

    pub(super) fn matmul(&mut self, op: &MatMul) {
        let (shape, rows) = (op.weights.shape, op.rows);
        let layout = Layout::new(shape.dtype, shape.cols);
        let variant = self.tuning.choose(&self.tuning.matrix_family(shape, false), rows);
        let (input, output) = (self.factor(shape, op.input, rows), self.output(op.output, rows * shape.rows));
        let row_blocks = rows.div_ceil(variant.width);
        let segments = layout.segments();
        #[cfg(test)]
        let segments = if self.tuning.miscompiled_width == Some(variant.width) { 1 } else { segments };
        let common = [shape.cols, segments, shape.rows, op.accumulate.into(), rows, row_blocks];
        for (slab, tiles) in self.store.weights(op.weights).slabs() {
            self.dispatch(
                variant,
                &[reads(slab), input.clone(), output.clone(), input.clone()],
                [common, [layout.tile_words(), tiles.start, tiles.end, 0, 1, 0]].as_flattened(),
                (tiles.len() * row_blocks, tile_work(shape, variant)),
            );
        }
    }

    pub(super) fn expert_matmul(&mut self, op: &ExpertMatMul) {
        let (shape, Routing { rows, experts, chosen, .. }) = (op.weights.shape, op.routing);
        let (layout, choices) = (Layout::new(shape.dtype, shape.cols), rows * chosen);
        let variant = self.tuning.choose(&self.tuning.matrix_family(shape, true), rows);
        let per_input = if op.input_per_choice { 1 } else { chosen };
        let input = self.factor(shape, op.input, choices / per_input);
        let (output, routing) = (self.output(op.output, choices * shape.rows), self.routing(op.routing));
        // Only the device knows how many jobs there are. The groups of those that it does not have leave at once.
        let jobs = choices.min(experts + choices / BLOCK_ROWS);
        let row_blocks = rows.min(BLOCK_ROWS).div_ceil(variant.width);
        let common = [shape.cols, layout.segments(), shape.rows, false.into(), 0, row_blocks];
        for (slab, tiles) in self.store.weights(op.weights).slabs() {
            self.dispatch(
                variant,
                &[reads(slab), input.clone(), output.clone(), routing.clone()],
                [common, [layout.tile_words(), tiles.start, tiles.end, choices, per_input, 0]].as_flattened(),
                (jobs * shape.rows.div_ceil(TILE) * row_blocks, tile_work(shape, variant)),
            );
        }
    }

    /// The form of `input` that these weights take.
    fn factor(&mut self, shape: WeightShape, input: Activations, rows: usize) -> Access {
        self.loops("a matrix product", shape.cols / 8);
        let (elements, integer) = (rows * shape.cols, shape.dtype.is_integer());
        self.fits("8-bit inputs", integer.into(), input.quantized.is_some().into());
        match input.quantized {
            Some(quantized) if integer => self.input(quantized, quantized_words(elements)),
            _ => self.input(input.values, elements),
        }
    }

    fn routing(&mut self, Routing { buffer, rows, experts, chosen }: Routing) -> Access {
        self.input(buffer, Routing::words(rows, experts, chosen))
    }

    pub(super) fn route(&mut self, op: &Route) {
        let Routing { rows, experts, chosen, .. } = op.routing;
        self.fits("experts", experts, MAX_EXPERTS);
        self.fits("chosen experts", chosen, experts.min(super::LANES));
        self.loops("routing", rows * chosen / 8 + experts);
        let routing = Access { writes: true, ..self.routing(op.routing) };
        let buffers = [routing, self.input(op.logits, rows * experts)];
        let parameters = [rows * chosen, experts, chosen];
        self.dispatch(Kernel::Route, &buffers, &parameters, (rows, chosen * experts * WORD_WORK));
        self.dispatch(Kernel::RouteJobs, &buffers[..1], &parameters, (1, rows * chosen * WORD_WORK));
    }

    pub(super) fn combine(&mut self, op: &Combine) {
        let (Routing { rows, chosen, .. }, width) = (op.routing, op.width);
        let buffers = [
            self.output(op.output, rows * width),
            self.routing(op.routing),
            self.input(op.routed, rows * chosen * width),
            self.input(op.shared, rows * width),
            self.input(op.shared_gate, rows),
        ];
        self.dispatch(Kernel::Combine, &buffers, &[rows, width, chosen], per_item(rows * width, chosen + 3));
    }
}
