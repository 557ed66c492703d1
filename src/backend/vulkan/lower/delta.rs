//! The gated delta net: convolution, then the recurrence beside the window's move, then the gated norm.

use super::{LANES, Lowering, extent, float, per_item, reads, writes};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::{Access, WORD_WORK};
use crate::backend::vulkan::workspace::Area;
use crate::backend::{DeltaNet, DeltaState, Span};
use crate::weights::{CONV_TAPS, DeltaShape};

/// One row after the convolution: its channels and gates.
pub fn mixed_words(shape: DeltaShape) -> usize {
    DeltaState::record_words(shape) - shape.channels()
}

/// Rows that the state advances over.
struct Source {
    buffer: Access,
    row_words: usize,
    offset: usize,
}

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) {
        let (shape, rows, scratch) = (op.state.shape, self.pass.rows(op.batch), &self.workspace[Area::Scratch]);
        let (DeltaShape { key_heads, value_heads, head_dim, .. }, channels) = (shape, shape.channels());
        self.fits("scratch", rows * mixed_words(shape), scratch.words);
        let qkv = self.input(op.qkv, rows * channels);
        let buffers = [
            writes(scratch),
            Access { writes: true, ..self.record(&op.state, op.batch) },
            qkv.clone(),
            self.input(op.state.windows, self.entries(op.batch) * DeltaState::window_words(shape)),
            self.input(op.conv, channels * CONV_TAPS),
            self.input(op.alpha, rows * value_heads),
            self.input(op.beta, rows * value_heads),
            self.input(op.decay, value_heads),
            self.input(op.dt_bias, value_heads),
        ];
        let row_map = self.batch(op.batch).row_map;
        let parameters =
            [row_map, head_dim, key_heads, value_heads, mixed_words(shape), DeltaState::record_words(shape)];
        self.dispatch(Kernel::DeltaConv, &buffers, &parameters, (rows * channels / head_dim, 8 * head_dim * WORD_WORK));

        let elements = rows * shape.value_width();
        let (values, quantized, quantize) = self.activations(op.output, elements);
        let raw = Source { buffer: qkv, row_words: channels, offset: 0 };
        let mixed = Source { buffer: reads(scratch), row_words: mixed_words(shape), offset: 0 };
        self.advance(&op.state, op.batch, raw, mixed, Some(values.clone()));

        let buffers = [values, quantized, self.input(op.gate, elements), self.input(op.norm, head_dim)];
        let parameters = [quantize, elements / 32, head_dim, float(op.eps)];
        self.dispatch(Kernel::DeltaNorm, &buffers, &parameters, per_item(elements / 32, 3 * 32));
    }

    pub(super) fn delta_replay(&mut self, state: &DeltaState, batch: Span) {
        let recorded = self.pass.segments(batch).iter().filter(|segment| segment.record.is_some()).count();
        self.fits("recorded segments", batch.len as usize, recorded);
        let (record, row_words) = (self.record(state, batch), DeltaState::record_words(state.shape));
        let source = |offset| Source { buffer: record.clone(), row_words, offset };
        self.advance(state, batch, source(0), source(state.shape.channels()), None);
    }

    /// Moves the windows and the matrices. Without an `output`, this is a replay.
    fn advance(&mut self, state: &DeltaState, batch: Span, raw: Source, mixed: Source, output: Option<Access>) {
        let (shape, replay) = (state.shape, usize::from(output.is_none()));
        let (DeltaShape { key_heads, value_heads, head_dim, tiled_heads }, channels) = (shape, shape.channels());
        let (segments, sequences, entries) = (self.batch(batch).segments, batch.len as usize, self.entries(batch));
        let windows = self.output(state.windows, entries * DeltaState::window_words(shape));
        self.dispatch(
            Kernel::DeltaWindow,
            &[windows, raw.buffer],
            &[segments, replay, raw.row_words, channels],
            (sequences * (channels / 4).div_ceil(LANES), 24 * LANES * WORD_WORK),
        );

        let longest = self.longest_segment(batch);
        self.loops("the delta net", longest);
        let matrices = self.parts(state.matrices, value_heads, entries * DeltaState::matrix_words(shape));
        // One row's work is small, but it waits for the row before.
        let group_work = 32 * head_dim * (2 * WORD_WORK + 16 * self.pass.rows(batch).div_ceil(sequences.max(1)));
        for (slab, heads) in matrices.slabs() {
            let count = heads.end.min(value_heads).saturating_sub(heads.start);
            let rows = [segments, replay, mixed.row_words, mixed.offset, key_heads];
            self.dispatch(
                self.tuning.recurrence(head_dim),
                &[writes(slab), mixed.buffer.clone(), output.clone().unwrap_or(writes(slab))],
                [rows, [value_heads, tiled_heads.into(), heads.start, count, matrices.unit_words]].as_flattened(),
                (sequences * count * head_dim / 32, group_work),
            );
        }
    }

    fn entries(&self, batch: Span) -> usize {
        extent(self.pass.segments(batch).iter().map(|segment| segment.state))
    }

    fn record(&mut self, state: &DeltaState, batch: Span) -> Access {
        let ends = self.pass.segments(batch).iter().filter_map(|segment| Some(segment.record? + segment.rows));
        self.input(state.record, ends.max().unwrap_or(0) as usize * DeltaState::record_words(state.shape))
    }
}
