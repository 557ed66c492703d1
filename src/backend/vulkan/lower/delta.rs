//! The gated delta net: the convolution and the recurrence, the gated norm, and the move of the windows.

use super::{Emitted, GROUP_ELEMENTS, Lowering, arguments, per_quad};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::{DeltaNet, DeltaState, Segment, Span};
use crate::weights::{CONV_TAPS, DeltaShape};

/// The columns of a head that a workgroup takes, as in `delta_recurrence.comp`.
const COLUMNS: usize = 32;

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) {
        let (shape, rows, eps) = (op.state.shape, self.pass.rows(op.batch), op.eps);
        let (head_dim, channels, width) = (shape.head_dim, shape.channels(), shape.value_width());
        let is_amiss = |segment: &&Segment| segment.path.len > 0 || segment.parents.len > 0 && segment.record.is_none();
        self.fits("paths, or trees without a record", self.pass.segments(op.batch).iter().filter(is_amiss).count(), 0);
        let Emitted { values, quantized, quantize } = self.activations(op.output);
        let recurrence = arguments::DeltaRecurrence {
            outputs: values,
            inputs: self.buffer(op.qkv),
            conv: self.buffer(op.conv),
            alpha: self.buffer(op.alpha),
            beta: self.buffer(op.beta),
            decay: self.buffer(op.decay),
            dt_bias: self.buffer(op.dt_bias),
            replay: false,
            ..self.replay_arguments(&op.state, op.batch)
        };
        self.advance(&op.state, op.batch, recurrence);

        let arguments::DeltaRecurrence { windows, inputs, segments, .. } = recurrence;
        let norm = arguments::DeltaNorm {
            values,
            quantized,
            gate: self.buffer(op.gate),
            weight: self.buffer(op.norm),
            windows,
            inputs,
            quantize,
            rows,
            width,
            head_dim,
            eps,
            segments,
            channels,
        };
        let (norm_groups, group_work) = per_quad(rows * width, CONV_TAPS);
        let moves_windows = self.pass.segments(op.batch).iter().any(|segment| segment.record.is_none());
        let window_groups = if moves_windows { op.batch.len as usize * channels.div_ceil(GROUP_ELEMENTS) } else { 0 };
        self.dispatch(Kernel::DeltaNorm, norm, (norm_groups + window_groups, group_work));
    }

    pub(super) fn delta_replay(&mut self, state: &DeltaState, batch: Span) {
        let recorded = self.pass.segments(batch).iter().filter(|segment| segment.record.is_some()).count();
        self.fits("recorded segments", batch.len as usize, recorded);
        let replay = self.replay_arguments(state, batch);
        self.advance(state, batch, replay);
    }

    /// All but the matrices. The record also stands for the buffers that a replay does not use.
    fn replay_arguments(&mut self, state: &DeltaState, batch: Span) -> arguments::DeltaRecurrence {
        let (DeltaShape { key_heads, value_heads, tiled_heads, .. }, record) = (state.shape, self.buffer(state.record));
        arguments::DeltaRecurrence {
            outputs: record,
            matrices: record,
            record,
            windows: self.buffer(state.windows),
            inputs: record,
            conv: record,
            alpha: record,
            beta: record,
            decay: record,
            dt_bias: record,
            segments: self.batch(batch).segments,
            replay: true,
            record_words: DeltaState::record_words(state.shape),
            key_heads,
            value_heads,
            tiled_heads,
            first_head: 0,
            head_count: 0,
            part_words: 0,
        }
    }

    fn advance(&mut self, state: &DeltaState, batch: Span, common: arguments::DeltaRecurrence) {
        let (DeltaShape { value_heads, head_dim, .. }, sequences) = (state.shape, batch.len as usize);
        self.loops("the delta net", 2 * self.longest_segment(batch));
        let variant = self.tuning.recurrence(head_dim);
        let matrices = self.store.buffer(state.matrices);
        // One row's work is small, but it waits for the row before.
        let group_work = COLUMNS * head_dim * (2 * WORD_WORK + 16 * self.pass.rows(batch).div_ceil(sequences.max(1)));
        for (slab, heads) in matrices.slabs() {
            let head_count = heads.end.min(value_heads).saturating_sub(heads.start);
            let (first_head, part_words) = (heads.start, matrices.unit_words);
            let arguments =
                arguments::DeltaRecurrence { matrices: slab.raw, first_head, head_count, part_words, ..common };
            let groups = sequences * head_count * head_dim / COLUMNS;
            self.dispatch(variant, arguments, (groups, group_work));
        }
    }
}
