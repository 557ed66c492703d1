//! The gated delta net: convolution, then the recurrence beside the window's move, then the gated norm.

use ash::vk;

use super::{Emitted, LANES, Lowering, arguments, extent, per_quad};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::vulkan::workspace::Area;
use crate::backend::{DeltaNet, DeltaState, Span};
use crate::weights::{CONV_TAPS, DeltaShape};

/// One row after the convolution: its channels and gates.
pub fn mixed_words(shape: DeltaShape) -> usize {
    DeltaState::record_words(shape) - shape.channels()
}

/// Rows that the state advances over.
struct Source {
    buffer: vk::Buffer,
    row_words: usize,
    offset: usize,
}

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) {
        let (shape, rows, scratch) = (op.state.shape, self.pass.rows(op.batch), &self.workspace[Area::Scratch]);
        let (DeltaShape { key_heads, value_heads, head_dim, .. }, channels) = (shape, shape.channels());
        self.fits("scratch", rows * mixed_words(shape), scratch.words);
        let convolution = arguments::DeltaConv {
            mixed: scratch.raw,
            record: self.record(&op.state, op.batch),
            inputs: self.buffer(op.qkv, rows * channels),
            windows: self.buffer(op.state.windows, self.entries(op.batch) * DeltaState::window_words(shape)),
            conv: self.buffer(op.conv, channels * CONV_TAPS),
            alpha: self.buffer(op.alpha, rows * value_heads),
            beta: self.buffer(op.beta, rows * value_heads),
            decay: self.buffer(op.decay, value_heads),
            dt_bias: self.buffer(op.dt_bias, value_heads),
            row_map: self.batch(op.batch).row_map,
            head_dim,
            key_heads,
            value_heads,
            mixed_words: mixed_words(shape),
            record_words: DeltaState::record_words(shape),
        };
        self.dispatch(Kernel::DeltaConv, convolution, (rows * channels / head_dim, 8 * head_dim * WORD_WORK));

        let (width, eps) = (shape.value_width(), op.eps);
        let Emitted { values, quantized, quantize } = self.activations(op.output, rows, width);
        let raw = Source { buffer: convolution.inputs, row_words: channels, offset: 0 };
        let mixed = Source { buffer: scratch.raw, row_words: mixed_words(shape), offset: 0 };
        self.advance(&op.state, op.batch, raw, mixed, Some(values));

        let (gate, weight) = (self.buffer(op.gate, rows * width), self.buffer(op.norm, head_dim));
        let norm = arguments::DeltaNorm { values, quantized, gate, weight, quantize, rows, width, head_dim, eps };
        self.dispatch(Kernel::DeltaNorm, norm, per_quad(rows * width, 2));
    }

    pub(super) fn delta_replay(&mut self, state: &DeltaState, batch: Span) {
        let recorded = self.pass.segments(batch).iter().filter(|segment| segment.record.is_some()).count();
        self.fits("recorded segments", batch.len as usize, recorded);
        let (record, row_words) = (self.record(state, batch), DeltaState::record_words(state.shape));
        let source = |offset| Source { buffer: record, row_words, offset };
        self.advance(state, batch, source(0), source(state.shape.channels()), None);
    }

    /// Moves the windows and the matrices. Without an `output`, this is a replay.
    fn advance(&mut self, state: &DeltaState, batch: Span, raw: Source, mixed: Source, output: Option<vk::Buffer>) {
        let (shape, replay) = (state.shape, output.is_none());
        let (DeltaShape { key_heads, value_heads, head_dim, tiled_heads }, channels) = (shape, shape.channels());
        let (segments, sequences, entries) = (self.batch(batch).segments, batch.len as usize, self.entries(batch));
        let windows = self.buffer(state.windows, entries * DeltaState::window_words(shape));
        self.dispatch(
            Kernel::DeltaWindow,
            arguments::DeltaWindow {
                windows,
                inputs: raw.buffer,
                segments,
                replay,
                row_words: raw.row_words,
                channels,
            },
            (sequences * (channels / 4).div_ceil(LANES), 24 * LANES * WORD_WORK),
        );

        let longest = self.longest_segment(batch);
        self.loops("the delta net", longest);
        let matrices = self.parts(state.matrices, value_heads, entries * DeltaState::matrix_words(shape));
        // One row's work is small, but it waits for the row before.
        let group_work = 32 * head_dim * (2 * WORD_WORK + 16 * self.pass.rows(batch).div_ceil(sequences.max(1)));
        for (slab, heads) in matrices.slabs() {
            let head_count = heads.end.min(value_heads).saturating_sub(heads.start);
            let arguments = arguments::DeltaRecurrence {
                matrices: slab.raw,
                mixed: mixed.buffer,
                outputs: output.unwrap_or(slab.raw),
                segments,
                replay,
                row_words: mixed.row_words,
                offset: mixed.offset,
                key_heads,
                value_heads,
                tiled_heads,
                first_head: heads.start,
                head_count,
                part_words: matrices.unit_words,
            };
            let groups = sequences * head_count * head_dim / 32;
            self.dispatch(self.tuning.recurrence(head_dim), arguments, (groups, group_work));
        }
    }

    fn entries(&self, batch: Span) -> usize {
        extent(self.pass.segments(batch).iter().map(|segment| segment.state))
    }

    fn record(&mut self, state: &DeltaState, batch: Span) -> vk::Buffer {
        let ends = self.pass.segments(batch).iter().filter_map(|segment| Some(segment.record? + segment.rows));
        self.buffer(state.record, ends.max().unwrap_or(0) as usize * DeltaState::record_words(state.shape))
    }
}
