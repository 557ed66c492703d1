//! The buffers that each operation uses, and how much of each. Both backends and a worker check their bounds by this.

use smallvec::SmallVec;

use super::{Activations, Buffer, DeltaState, HeadTransform, KvCache, Op, Pass, Routing, Span, Weights};
use crate::weights::CONV_TAPS;

/// The first `words` in each of the first `parts` of a buffer.
pub(crate) struct Extent<'a> {
    pub buffer: &'a mut Buffer,
    pub parts: usize,
    pub words: usize,
    #[cfg_attr(not(feature = "remote"), expect(dead_code))]
    pub is_written: bool,
}

#[derive(Default)]
struct Extents<'a>(SmallVec<[Extent<'a>; 13]>);

/// One past the largest of some indices.
pub(crate) fn end_of(indices: impl IntoIterator<Item = u32>) -> usize {
    indices.into_iter().max().map_or(0, |largest| largest as usize + 1)
}

impl Op {
    /// Every handle of a buffer that the operation has, once each. Its tables must lie within `pass`. Which pages of a
    /// KV cache it uses follows from its batch, so a cache's extents have no words.
    pub fn extents(&mut self, pass: &Pass) -> SmallVec<[Extent<'_>; 13]> {
        let mut all = Extents::default();
        let rows = self.batch_mut().map_or(0, |batch| pass.rows(*batch));
        let table = self.words_mut().map_or(&[][..], |words| pass.words(*words));
        let first_words = |entry_words: usize| table.iter().step_by(entry_words).copied();
        match self {
            Self::Write { buffer, part, offset, .. } => {
                all.add([buffer], part.saturating_add(1), offset.saturating_add(table.len()), true);
            }
            Self::Read { buffer, part, offset, len } => {
                all.add([buffer], part.saturating_add(1), offset.saturating_add(*len), false);
            }
            Self::Fill { buffer, .. } => all.writes([buffer], 0),
            Self::Copy { buffer, from, to, len } => all.writes([buffer], (*from).max(*to).saturating_add(*len)),
            Self::Mark => {}
            Self::Embed(op) => {
                all.reads([&mut op.ids], op.rows);
                all.writes([&mut op.output], op.rows * op.table.shape.cols);
            }
            Self::Norm(op) => {
                let sources = op.gather.map_or(op.rows, |_| end_of(first_words(1).take(op.rows)));
                all.reads([&mut op.input], sources * op.width);
                all.reads(&mut op.weight, op.width);
                all.output(&mut op.output, op.rows, op.width);
            }
            Self::LayerNorm(op) => {
                all.reads([&mut op.input], op.rows * op.width);
                all.reads([&mut op.weight, &mut op.bias], op.width);
                all.output(&mut op.output, op.rows, op.width);
            }
            Self::Scatter(op) => {
                let last = end_of(first_words(1).filter(|&target| target != u32::MAX)).checked_sub(1);
                all.reads([&mut op.input], table.len() * op.width);
                all.writes([&mut op.output], last.map_or(0, |last| last * op.stride + op.offset + op.width));
            }
            Self::MatMul(op) => {
                all.factor(&mut op.input, op.rows, op.weights);
                all.writes([&mut op.output], op.rows * op.weights.shape.rows);
            }
            Self::SwiGlu(op) => {
                all.writes([&mut op.gate, &mut op.up], op.rows * op.width);
                all.output(&mut op.output, op.rows, op.width);
            }
            Self::RowWise(op) => {
                all.writes([&mut op.values], op.rows * op.width);
                if let Some(operand) = &mut op.operand {
                    let last = operand.by_expert.map_or(op.rows, |routing| routing.experts).saturating_sub(1);
                    let start = last.saturating_mul(operand.stride).saturating_add(operand.offset);
                    all.reads([&mut operand.buffer], start.saturating_add(op.width));
                    operand.by_expert.iter_mut().for_each(|routing| all.routing(routing, false));
                }
            }
            Self::StoreKv(op) => {
                all.reads([&mut op.keys, &mut op.values], rows * op.cache.kv_heads * op.cache.head_dim);
                all.transform(&mut op.transform, rows, op.cache.head_dim);
                all.cache(&mut op.cache, true);
            }
            Self::MoveKv { cache, .. } => all.cache(cache, true),
            Self::Attention(op) => {
                let width = op.heads * op.cache.head_dim;
                all.reads([&mut op.queries], rows * width * (1 + usize::from(op.gated)));
                all.reads(&mut op.sinks, op.heads);
                all.transform(&mut op.transform, rows, op.cache.head_dim);
                all.cache(&mut op.cache, false);
                all.output(&mut op.output, rows, width);
            }
            Self::DeltaNet(op) => {
                let shape = op.state.shape;
                all.reads([&mut op.qkv], rows * shape.channels());
                all.reads([&mut op.gate], rows * shape.value_width());
                all.reads([&mut op.alpha, &mut op.beta], rows * shape.value_heads);
                all.reads([&mut op.conv], CONV_TAPS * shape.channels());
                all.reads([&mut op.decay, &mut op.dt_bias], shape.value_heads);
                all.reads([&mut op.norm], shape.head_dim);
                all.state(&mut op.state, pass, op.batch);
                all.output(&mut op.output, rows, shape.value_width());
            }
            Self::DeltaReplay { state, batch } => all.state(state, pass, *batch),
            Self::Route(op) => {
                all.reads([&mut op.logits], op.routing.rows * op.routing.experts);
                all.routing(&mut op.routing, true);
            }
            Self::ExpertMatMul(op) => {
                let Routing { rows, chosen, .. } = op.routing;
                all.factor(&mut op.input, if op.input_per_choice { rows * chosen } else { rows }, op.weights);
                all.routing(&mut op.routing, false);
                all.writes([&mut op.output], rows * chosen * op.weights.shape.rows);
            }
            Self::Combine(op) => {
                let Routing { rows, chosen, .. } = op.routing;
                all.reads([&mut op.routed], rows * chosen * op.width);
                all.routing(&mut op.routing, false);
                if let Some(shared) = &mut op.shared {
                    all.reads([&mut shared.values], rows * op.width);
                    all.reads([&mut shared.gate], rows);
                }
                all.writes([&mut op.output], rows * op.width);
            }
            Self::BlockConv(op) => {
                all.reads([&mut op.input], rows * op.width);
                all.reads([&mut op.base], 2 * op.taps * op.width);
                all.reads([&mut op.delta], rows * 2 * op.taps * op.width / op.group_size.max(1));
                all.output(&mut op.output, rows, op.width);
            }
            Self::Spread(op) => {
                all.reads([&mut op.base], end_of(first_words(1)) * op.width);
                all.reads(&mut op.bias, table.len() * op.width);
                all.reads(&mut op.places, op.vocabulary);
                all.writes([&mut op.output], table.len() * op.vocabulary);
            }
            Self::Score(op) => {
                let (entries, rows) = (op.first + op.count, op.first_row + op.rows);
                all.reads([&mut op.table], entries * op.width);
                all.reads([&mut op.ids], entries);
                all.reads([&mut op.input], rows * op.width);
                all.writes([&mut op.output], rows * op.vocabulary);
            }
            Self::Adjust(op) => all.writes([&mut op.logits], end_of(first_words(4))),
            Self::Forbid(op) => {
                let rows = end_of(first_words(op.mask_words()));
                all.writes([&mut op.logits], rows * op.vocabulary);
            }
            Self::Rank(op) => {
                all.reads([&mut op.logits], end_of(first_words(4)) * op.vocabulary);
                all.writes([&mut op.ids, &mut op.values], table.len() / 4 * op.keep);
                all.writes([&mut op.log_sums], table.len() / 4);
            }
            Self::Select(op) => {
                all.reads([&mut op.ids, &mut op.values], rows * op.candidates);
                all.reads([&mut op.gate], rows * op.rank);
                all.reads([&mut op.anchors], op.batch.len as usize * op.rank);
                all.reads([&mut op.predecessors, &mut op.successors], rows * op.candidates * op.rank);
                all.writes([&mut op.output], 2 * rows);
            }
        }
        all.0
    }
}

impl<'a> Extents<'a> {
    fn add(&mut self, buffers: impl IntoIterator<Item = &'a mut Buffer>, parts: usize, words: usize, is_written: bool) {
        self.0.extend(buffers.into_iter().map(|buffer| Extent { buffer, parts, words, is_written }));
    }

    fn reads(&mut self, buffers: impl IntoIterator<Item = &'a mut Buffer>, words: usize) {
        self.add(buffers, 1, words, false);
    }

    fn writes(&mut self, buffers: impl IntoIterator<Item = &'a mut Buffer>, words: usize) {
        self.add(buffers, 1, words, true);
    }

    fn output(&mut self, output: &'a mut Activations, rows: usize, width: usize) {
        self.writes([&mut output.values], rows * width);
        self.writes(&mut output.quantized, Activations::quantized_bytes(rows, width) / 4);
    }

    /// A product reads only the form of its input that its weights take.
    fn factor(&mut self, input: &'a mut Activations, rows: usize, weights: Weights) {
        let (cols, is_integer) = (weights.shape.cols, weights.shape.dtype.is_integer());
        self.reads([&mut input.values], if is_integer { 0 } else { rows * cols });
        self.reads(&mut input.quantized, if is_integer { Activations::quantized_bytes(rows, cols) / 4 } else { 0 });
    }

    fn routing(&mut self, Routing { buffer, rows, experts, chosen }: &'a mut Routing, is_written: bool) {
        self.add([buffer], 1, Routing::words(*rows, *experts, *chosen), is_written);
    }

    fn transform(&mut self, transform: &'a mut HeadTransform, rows: usize, head_dim: usize) {
        self.reads(&mut transform.norm, head_dim);
        self.reads([&mut transform.rotation], rows * transform.pairs * 2);
    }

    fn cache(&mut self, cache: &'a mut KvCache, is_written: bool) {
        self.add([&mut cache.keys, &mut cache.values], cache.kv_heads, 0, is_written);
    }

    fn state(&mut self, state: &'a mut DeltaState, pass: &Pass, batch: Span) {
        let (shape, segments) = (state.shape, pass.segments(batch));
        let entries = end_of(segments.iter().map(|segment| segment.state));
        let record_ends = segments.iter().filter_map(|segment| Some(segment.record? as usize + pass.reach(segment)));
        self.add([&mut state.matrices], shape.value_heads, entries * DeltaState::matrix_words(shape), true);
        self.writes([&mut state.windows], entries * DeltaState::window_words(shape));
        self.writes([&mut state.record], record_ends.max().unwrap_or(0) * DeltaState::record_words(shape));
    }
}
