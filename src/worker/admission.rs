//! Checks a client's pass against the contract in `backend/op.rs`, and gives it the backend's own handles.
//!
//! Backends trust the model that records for them, and a GPU may not survive a bad index. So nothing reaches one
//! unless it is an operation of a layer, has the shapes of the worker's own model, and stays inside its buffers.

use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, Combine, DeltaNet, DeltaState, ExpertMatMul, HeadTransform, KvCache, MAX_TREE_ROWS,
    MatMul, Norm, Op, PAGE, Pass, Route, Routing, RowWise, Span, StoreKv, SwiGlu, Weights,
};
use crate::error::{ensure, error};
use crate::model::{MAX_BLOCK, MAX_PASS_ROWS, MAX_SLOTS};
use crate::remote::protocol::{self, MAX_FRAME_BYTES};
use crate::weights::{AttentionShape, CONV_TAPS, DeltaShape, TargetWeights};

const MAX_WIDTH: usize = 1 << 20;
const MAX_CHOSEN: usize = 16;

/// A session's, by the numbers that its client has for them.
#[derive(Default)]
pub(super) struct Handles {
    /// With its parts, and the words in each.
    pub buffers: Vec<(Buffer, usize, usize)>,
    pub weights: Vec<Weights>,
}

/// The shapes of the worker's model.
pub(super) struct Shapes {
    hidden: usize,
    max_context: usize,
    attention: Vec<AttentionShape>,
    delta: Option<DeltaShape>,
    /// The experts, and how many are chosen.
    routing: Option<(usize, usize)>,
}

impl Shapes {
    pub fn of(target: &TargetWeights) -> Self {
        let layers = || target.layers.iter();
        Self {
            hidden: target.hidden,
            max_context: target.max_context,
            attention: layers().filter_map(|layer| Some(layer.attention()?.shape.clone())).collect(),
            delta: layers().find_map(|layer| Some(layer.delta_net()?.shape)),
            routing: layers().find_map(|layer| layer.ffn.experts()).map(|it| (it.router.matrix.rows, it.chosen)),
        }
    }

    /// The attention layers that may have this cache.
    fn with_cache(&self, cache: KvCache) -> impl Iterator<Item = &AttentionShape> {
        self.attention.iter().filter(move |shape| (shape.kv_heads, shape.head_dim) == (cache.kv_heads, cache.head_dim))
    }
}

struct Admission<'a> {
    tables: &'a Pass,
    handles: &'a Handles,
    shapes: &'a Shapes,
    /// The buffers of the operation at hand, each with whether it is written.
    used: Vec<(Buffer, bool)>,
    /// A routing is in the backend's own layout, so only one that this pass has made can be trusted.
    routing: Option<Routing>,
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        ensure!($condition, InvalidInput, $($message)+)
    };
}

pub(super) fn admit(mut pass: Pass, handles: &Handles, shapes: &Shapes) -> Result<Pass> {
    require!(
        protocol::answer_words(&pass) < MAX_FRAME_BYTES / 4 - 16,
        "a pass reads more than {MAX_FRAME_BYTES} bytes"
    );
    let written = pass.ops.iter().map(|op| if let Op::Write { data, .. } = op { u64::from(data.len) } else { 0 });
    require!(written.sum::<u64>() <= pass.words.len() as u64, "a pass writes more words than it holds");
    let mut ops = std::mem::take(&mut pass.ops);
    let mut admission = Admission { tables: &pass, handles, shapes, used: Vec::new(), routing: None };
    for (index, op) in ops.iter_mut().enumerate() {
        admission.used.clear();
        admission.op(op).map_err(|error| error.context(format_args!("operation {index} is refused")))?;
    }
    Ok(Pass { ops, ..pass })
}

/// Rows of a width that kernels take. Products of such sizes cannot overflow.
fn elements(rows: usize, width: usize) -> Result<usize> {
    let is_sound = (1..=MAX_PASS_ROWS * MAX_CHOSEN).contains(&rows) && (1..=MAX_WIDTH).contains(&width);
    require!(is_sound && width.is_multiple_of(32), "there cannot be {rows} rows of {width}");
    Ok(rows * width)
}

impl Admission<'_> {
    fn op(&mut self, op: &mut Op) -> Result<()> {
        match op {
            Op::Mark => Ok(()),
            Op::Write { buffer, data } => {
                require!(data.len > 0 && data.range().end <= self.tables.words.len(), "its data is outside the pass");
                self.write(buffer, data.len as usize)
            }
            Op::Read { buffer, part, offset, len } => {
                let (parts, words) = self.take(buffer, false)?;
                require!(*part < parts && *len > 0 && offset.saturating_add(*len) <= words, "it reads past its buffer");
                Ok(())
            }
            Op::Copy { buffer, from, to, len } => {
                let (_, words) = self.take(buffer, true)?;
                require!((*from).max(*to).saturating_add(*len) <= words, "it copies past its buffer");
                require!((1..=from.abs_diff(*to)).contains(len), "its ranges overlap");
                Ok(())
            }
            Op::Norm(Norm { input, gather: None, weight, rows, width, output, .. }) => {
                let of_heads = self.shapes.attention.iter().any(|shape| shape.head_dim == *width);
                require!(*width == self.shapes.hidden || of_heads || weight.is_none(), "it is not this model's norm");
                self.read(input, elements(*rows, *width)?)?;
                weight.iter_mut().try_for_each(|weight| self.read(weight, *width))?;
                self.activations(output, *rows, *width, true)
            }
            Op::MatMul(MatMul { weights, input, rows, output, .. }) => {
                require!(weights.shape.experts == 1 && *rows <= MAX_PASS_ROWS, "it is no plain product");
                self.product(weights, input, *rows)?;
                self.write(output, *rows * weights.shape.rows)
            }
            Op::SwiGlu(SwiGlu { gate, up, rows, width, output }) => {
                [gate, up].into_iter().try_for_each(|input| self.write(input, elements(*rows, *width)?))?;
                self.activations(output, *rows, *width, true)
            }
            Op::RowWise(op) => self.row_wise(op),
            Op::StoreKv(op) => self.store_kv(op),
            Op::MoveKv { cache, batch } => self.cache(cache, *batch, true, true).map(drop),
            Op::Attention(op) => self.attention(op),
            Op::DeltaNet(op) => self.delta_net(op),
            Op::DeltaReplay { state, batch } => self.delta_state(state, *batch, true).map(drop),
            Op::Route(op) => self.route(op),
            Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice, routing, output }) => {
                let choices = self.routed(routing)?;
                require!(weights.shape.experts == routing.experts, "its weights have other experts than its routing");
                self.product(weights, input, if *input_per_choice { choices } else { routing.rows })?;
                self.write(output, choices * weights.shape.rows)
            }
            Op::Combine(op) => self.combine(op),
            _ => Err(error!(InvalidInput, "no layer has such an operation")),
        }
    }

    /// Puts the backend's handle in place, and returns the buffer's parts and words.
    fn take(&mut self, buffer: &mut Buffer, is_written: bool) -> Result<(usize, usize)> {
        let number = buffer.0;
        let known = self.handles.buffers.get(number as usize);
        let &(own, parts, words) = known.ok_or_else(|| error!(InvalidInput, "there is no buffer {number}"))?;
        let clashes = |&(other, is_other_written): &(Buffer, bool)| other == own && (is_written || is_other_written);
        require!(!self.used.iter().any(clashes), "it writes buffer {number} and also uses it for something else");
        self.used.push((own, is_written));
        self.routing.take_if(|routing| is_written && routing.buffer == own);
        *buffer = own;
        Ok((parts, words))
    }

    fn sized(&mut self, buffer: &mut Buffer, parts: usize, words: usize, is_written: bool) -> Result<usize> {
        let (number, (own_parts, own_words)) = (buffer.0, self.take(buffer, is_written)?);
        let fits = parts == own_parts && words <= own_words;
        require!(fits, "it needs {parts} x {words} words of buffer {number}, which has {own_parts} x {own_words}");
        Ok(own_words)
    }

    fn read(&mut self, buffer: &mut Buffer, words: usize) -> Result<()> {
        self.sized(buffer, 1, words, false).map(drop)
    }

    fn write(&mut self, buffer: &mut Buffer, words: usize) -> Result<()> {
        self.sized(buffer, 1, words, true).map(drop)
    }

    fn activations(
        &mut self,
        activations: &mut Activations,
        rows: usize,
        width: usize,
        is_written: bool,
    ) -> Result<()> {
        self.sized(&mut activations.values, 1, elements(rows, width)?, is_written)?;
        let words = Activations::quantized_bytes(rows, width) / 4;
        activations.quantized.iter_mut().try_for_each(|buffer| self.sized(buffer, 1, words, is_written).map(drop))
    }

    fn product(&mut self, weights: &mut Weights, input: &mut Activations, rows: usize) -> Result<()> {
        let own = self.handles.weights.get(weights.id as usize).filter(|own| own.shape == weights.shape);
        *weights = *own.ok_or_else(|| error!(InvalidInput, "there is no matrix {} of that shape", weights.id))?;
        require!(input.quantized.is_some() || !weights.shape.dtype.is_integer(), "its input has no 8-bit form");
        self.activations(input, rows, weights.shape.cols, false)
    }

    fn row_wise(&mut self, RowWise { values, rows, width, operand, .. }: &mut RowWise) -> Result<()> {
        elements(*rows, (*width).min(MAX_WIDTH + 1).next_multiple_of(32))?;
        self.write(values, *rows * *width)?;
        let Some(operand) = operand else { return Ok(()) };
        if let Some(routing) = &mut operand.by_expert {
            require!(self.routed(routing)? == *rows, "its rows are not its routing's choices");
        }
        let words = operand.words(*rows, *width);
        self.read(&mut operand.buffer, words)
    }

    /// Returns its rows. A batch that `keeps` rows of an earlier pass may have paths, and any other may have trees.
    fn batch(&self, batch: Span, keeps: bool) -> Result<usize> {
        let segments = self.tables.segments.get(batch.range()).filter(|all| (1..=MAX_SLOTS).contains(&all.len()));
        let mut rows = 0;
        for segment in
            segments.ok_or_else(|| error!(InvalidInput, "its batch is not 1 to {MAX_SLOTS} of the pass's segments"))?
        {
            require!(segment.first_row as usize == rows && segment.rows > 0, "its rows are not in order");
            rows += segment.rows as usize;
            require!(rows <= MAX_PASS_ROWS, "it has more than {MAX_PASS_ROWS} rows");
            require!(segment.pages.range().end <= self.tables.words.len(), "its pages are outside the pass");
            let foreign = if keeps { segment.parents } else { segment.path };
            require!(foreign.len == 0 && self.tables.has_sound_lineage(segment), "a tree is malformed");
            require!(!keeps || segment.rows as usize <= MAX_TREE_ROWS, "it keeps more than {MAX_TREE_ROWS} rows");
        }
        Ok(rows)
    }

    fn cache(&mut self, cache: &mut KvCache, batch: Span, keeps: bool, is_written: bool) -> Result<usize> {
        let rows = self.batch(batch, keeps)?;
        let KvCache { format, kv_heads, head_dim, max_positions, .. } = *cache;
        require!(self.shapes.with_cache(*cache).next().is_some(), "its cache is not of this model's shape");
        let words = self.sized(&mut cache.keys, kv_heads, 0, is_written)?;
        require!(
            self.sized(&mut cache.values, kv_heads, 0, is_written)? == words,
            "its keys and values differ in size"
        );
        let pages = words / format.page_words(head_dim);
        // A sliding layer gives its pages back, so it has fewer than its positions would fill.
        let may_slide = self.shapes.with_cache(*cache).any(|shape| shape.mask.window.is_some());
        let most_positions = if may_slide { self.shapes.max_context + MAX_BLOCK } else { pages * PAGE };
        let holds = max_positions <= most_positions.min(i32::MAX as usize);
        require!(holds, "its cache cannot hold {max_positions} positions");
        for segment in self.tables.segments(batch) {
            let (end, listed) =
                (segment.position as usize + self.tables.reach(segment), self.tables.words(segment.pages));
            require!(end <= max_positions && listed.len() == end.div_ceil(PAGE), "its pages do not hold its rows");
            require!(
                listed.iter().all(|&page| (page as usize) < pages),
                "it names a page past the {pages} of its cache"
            );
        }
        Ok(rows)
    }

    fn transform(&mut self, transform: &mut HeadTransform, cache: KvCache, rows: usize) -> Result<()> {
        let is_own = self.shapes.with_cache(cache).any(|shape| shape.rope.frequencies.len() == transform.pairs);
        require!(is_own, "its rotation is not this model's");
        transform.norm.iter_mut().try_for_each(|norm| self.read(norm, cache.head_dim))?;
        self.read(&mut transform.rotation, rows * transform.pairs * 2)
    }

    fn store_kv(&mut self, StoreKv { keys, values, transform, cache, batch }: &mut StoreKv) -> Result<()> {
        let rows = self.cache(cache, *batch, false, true)?;
        [keys, values].into_iter().try_for_each(|input| self.read(input, rows * cache.kv_heads * cache.head_dim))?;
        self.transform(transform, *cache, rows)
    }

    fn attention(&mut self, op: &mut Attention) -> Result<()> {
        let is_own = |shape: &AttentionShape| {
            (op.heads, op.gated, op.window) == (shape.heads, shape.gated, shape.mask.window)
                && op.causal
                && !op.anchored
        };
        require!(self.shapes.with_cache(op.cache).any(is_own), "it is not this model's attention");
        let (rows, width) = (self.cache(&mut op.cache, op.batch, false, false)?, op.heads * op.cache.head_dim);
        op.sinks.iter_mut().try_for_each(|sinks| self.read(sinks, op.heads))?;
        self.read(&mut op.queries, rows * width * (1 + usize::from(op.gated)))?;
        self.transform(&mut op.transform, op.cache, rows)?;
        self.activations(&mut op.output, rows, width, true)
    }

    fn delta_state(&mut self, state: &mut DeltaState, batch: Span, replays: bool) -> Result<usize> {
        let (shape, rows) = (state.shape, self.batch(batch, replays)?);
        require!(Some(shape) == self.shapes.delta, "it is not this model's delta net");
        let (mut entries, mut record_rows) = (0, 0);
        for segment in self.tables.segments(batch) {
            require!(segment.record.is_some() || !replays && segment.parents.len == 0, "it needs a record");
            entries = entries.max(segment.state as usize + 1);
            record_rows =
                record_rows.max(segment.record.map_or(0, |first| first as usize + self.tables.reach(segment)));
        }
        self.sized(&mut state.matrices, shape.value_heads, entries * DeltaState::matrix_words(shape), true)?;
        self.write(&mut state.windows, entries * DeltaState::window_words(shape))?;
        self.write(&mut state.record, record_rows * DeltaState::record_words(shape))?;
        Ok(rows)
    }

    fn delta_net(&mut self, op: &mut DeltaNet) -> Result<()> {
        let (rows, shape) = (self.delta_state(&mut op.state, op.batch, false)?, op.state.shape);
        let inputs = [
            (&mut op.qkv, rows * shape.channels()),
            (&mut op.gate, rows * shape.value_width()),
            (&mut op.alpha, rows * shape.value_heads),
            (&mut op.beta, rows * shape.value_heads),
            (&mut op.conv, CONV_TAPS * shape.channels()),
            (&mut op.decay, shape.value_heads),
            (&mut op.dt_bias, shape.value_heads),
            (&mut op.norm, shape.head_dim),
        ];
        inputs.into_iter().try_for_each(|(buffer, words)| self.read(buffer, words))?;
        self.activations(&mut op.output, rows, shape.value_width(), true)
    }

    fn route(&mut self, Route { logits, routing }: &mut Route) -> Result<()> {
        let Routing { rows, experts, chosen, .. } = *routing;
        require!(self.shapes.routing == Some((experts, chosen)), "it is not this model's routing");
        require!((1..=MAX_PASS_ROWS).contains(&rows), "it cannot route {rows} rows");
        self.read(logits, rows * experts)?;
        self.write(&mut routing.buffer, Routing::words(rows, experts, chosen))?;
        self.routing = Some(*routing);
        Ok(())
    }

    /// Returns the number of choices.
    fn routed(&mut self, routing: &mut Routing) -> Result<usize> {
        self.take(&mut routing.buffer, false)?;
        require!(self.routing == Some(*routing), "its routing was not made in this pass");
        Ok(routing.rows * routing.chosen)
    }

    fn combine(&mut self, Combine { routed, routing, shared, width, output, .. }: &mut Combine) -> Result<()> {
        let choices = self.routed(routing)?;
        self.read(routed, elements(choices, *width)?)?;
        if let Some(shared) = shared {
            self.read(&mut shared.values, routing.rows * *width)?;
            self.read(&mut shared.gate, routing.rows)?;
        }
        self.write(output, routing.rows * *width)
    }
}
