//! Checks a client's pass against the contract in `backend/op.rs`, and gives it the backend's own handles.
//!
//! Backends trust the model that records for them, and a GPU may not survive a bad index. So nothing reaches one
//! unless it is an operation of a layer, has the shapes of the worker's own model, and stays inside its buffers.

use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, DeltaState, Extent, HeadTransform, KvCache, MAX_TREE_ROWS, Op, PAGE, Pass, Routing,
    Span, Weights,
};
use crate::error::{ensure, error};
use crate::model::{MAX_BLOCK, MAX_PASS_ROWS, MAX_SLOTS};
use crate::remote::protocol::{self, MAX_FRAME_BYTES};
use crate::weights::{AttentionShape, DeltaShape, TargetWeights, limits};

const MAX_WIDTH: usize = 1 << 20;
/// A norm may take each head as a row. That also covers each choice of an expert.
const MAX_ROWS: usize = MAX_PASS_ROWS * limits::HEADS;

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
    /// A routing is in the backend's own layout, so only one that this pass has made can be trusted. This one has
    /// the client's handle.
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
    let mut admission = Admission { tables: &pass, handles, shapes, routing: None };
    for (index, op) in ops.iter_mut().enumerate() {
        let admitted = admission.shapes(op).and_then(|()| admission.buffers(op));
        admitted.map_err(|error| error.context(format_args!("operation {index} is refused")))?;
    }
    Ok(Pass { ops, ..pass })
}

/// Rows of a size whose products cannot overflow.
fn check_rows(rows: usize, width: usize) -> Result<()> {
    let is_sound = (1..=MAX_ROWS).contains(&rows) && (1..=MAX_WIDTH).contains(&width);
    require!(is_sound, "there cannot be {rows} rows of {width}");
    Ok(())
}

/// The same, of a width that fused kernels take.
fn check_blocks(rows: usize, width: usize) -> Result<()> {
    require!(width.is_multiple_of(32), "there cannot be {rows} rows of {width}");
    check_rows(rows, width)
}

impl Admission<'_> {
    /// Checks all but the operation's buffers, and puts the backend's handles of weights in place.
    fn shapes(&mut self, op: &mut Op) -> Result<()> {
        match op {
            Op::Mark => {}
            Op::Write { data, .. } => {
                require!(data.len > 0 && data.range().end <= self.tables.words.len(), "its data is outside the pass");
            }
            Op::Read { len, .. } => {
                require!(*len > 0, "it reads nothing");
            }
            Op::Copy { from, to, len, .. } => {
                require!((1..=from.abs_diff(*to)).contains(len), "its ranges overlap");
            }
            Op::Norm(op) if op.gather.is_none() => {
                let of_heads = self.shapes.attention.iter().any(|shape| shape.head_dim == op.width);
                require!(
                    op.width == self.shapes.hidden || of_heads || op.weight.is_none(),
                    "it is not this model's norm"
                );
                check_blocks(op.rows, op.width)?;
            }
            Op::MatMul(op) => {
                require!(
                    op.weights.shape.experts == 1 && (1..=MAX_PASS_ROWS).contains(&op.rows),
                    "it is no plain product"
                );
                self.product(&mut op.weights, op.input)?;
            }
            Op::SwiGlu(op) => check_blocks(op.rows, op.width)?,
            Op::RowWise(op) => {
                check_rows(op.rows, op.width)?;
                if let Some(routing) = op.operand.and_then(|operand| operand.by_expert) {
                    require!(self.routed(routing)? == op.rows, "its rows are not its routing's choices");
                }
            }
            Op::StoreKv(op) => self.cache(op.cache, op.batch, false).and(self.transform(op.transform, op.cache))?,
            Op::MoveKv { cache, batch } => self.cache(*cache, *batch, true)?,
            Op::Attention(op) => self.attention(op)?,
            Op::DeltaNet(op) => self.delta_state(op.state, op.batch, false)?,
            Op::DeltaReplay { state, batch } => self.delta_state(*state, *batch, true)?,
            Op::Route(op) => {
                let Routing { rows, experts, chosen, .. } = op.routing;
                require!(self.shapes.routing == Some((experts, chosen)), "it is not this model's routing");
                require!((1..=MAX_PASS_ROWS).contains(&rows), "it cannot route {rows} rows");
            }
            Op::ExpertMatMul(op) => {
                self.routed(op.routing)?;
                require!(
                    op.weights.shape.experts == op.routing.experts,
                    "its weights have other experts than its routing"
                );
                self.product(&mut op.weights, op.input)?;
            }
            Op::Combine(op) => check_blocks(self.routed(op.routing)?, op.width)?,
            _ => return Err(error!(InvalidInput, "no layer has such an operation")),
        }
        Ok(())
    }

    /// Checks that the operation stays inside its buffers, and puts the backend's handles in place.
    fn buffers(&mut self, op: &mut Op) -> Result<()> {
        let (original, mut used) = (*op, Vec::<(Buffer, bool)>::new());
        for Extent { buffer, parts, words, is_written } in op.extents(self.tables) {
            let (number, (own, own_parts, own_words)) = (buffer.0, self.buffer(*buffer)?);
            let clashes =
                |&(other, is_other_written): &(Buffer, bool)| other == own && (is_written || is_other_written);
            require!(!used.iter().any(clashes), "it writes buffer {number} and also uses it for something else");
            let takes_any_parts = matches!(original, Op::Write { .. } | Op::Read { .. } | Op::Copy { .. });
            let fits = (parts == own_parts || takes_any_parts && parts < own_parts) && words <= own_words;
            require!(fits, "it needs {parts} x {words} words of buffer {number}, which has {own_parts} x {own_words}");
            self.routing.take_if(|routing| is_written && routing.buffer == *buffer);
            used.push((own, is_written));
            *buffer = own;
        }
        if let Op::Route(route) = original {
            self.routing = Some(route.routing);
        }
        Ok(())
    }

    /// The backend's handle, with the buffer's parts and words.
    fn buffer(&self, Buffer(number): Buffer) -> Result<(Buffer, usize, usize)> {
        let known = self.handles.buffers.get(number as usize).copied();
        known.ok_or_else(|| error!(InvalidInput, "there is no buffer {number}"))
    }

    fn product(&self, weights: &mut Weights, input: Activations) -> Result<()> {
        let own = self.handles.weights.get(weights.id as usize).filter(|own| own.shape == weights.shape);
        *weights = *own.ok_or_else(|| error!(InvalidInput, "there is no matrix {} of that shape", weights.id))?;
        require!(input.quantized.is_some() || !weights.shape.dtype.is_integer(), "its input has no 8-bit form");
        Ok(())
    }

    /// A batch that `keeps` rows of an earlier pass may have paths, and any other may have trees.
    fn batch(&self, batch: Span, keeps: bool) -> Result<()> {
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
        Ok(())
    }

    fn cache(&self, cache: KvCache, batch: Span, keeps: bool) -> Result<()> {
        self.batch(batch, keeps)?;
        let KvCache { format, head_dim, max_positions, .. } = cache;
        require!(self.shapes.with_cache(cache).next().is_some(), "its cache is not of this model's shape");
        let (_, _, words) = self.buffer(cache.keys)?;
        require!(self.buffer(cache.values)?.2 == words, "its keys and values differ in size");
        let pages = words / format.page_words(head_dim);
        // A sliding layer gives its pages back, so it has fewer than its positions would fill.
        let may_slide = self.shapes.with_cache(cache).any(|shape| shape.mask.window.is_some());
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
        Ok(())
    }

    fn transform(&self, transform: HeadTransform, cache: KvCache) -> Result<()> {
        let is_own = self.shapes.with_cache(cache).any(|shape| shape.rope.frequencies.len() == transform.pairs);
        require!(is_own, "its rotation is not this model's");
        Ok(())
    }

    fn attention(&self, op: &Attention) -> Result<()> {
        let is_own = |it: &AttentionShape| (op.heads, op.gated, op.window) == (it.heads, it.gated, it.mask.window);
        let is_own = op.causal && !op.anchored && self.shapes.with_cache(op.cache).any(is_own);
        require!(is_own, "it is not this model's attention");
        self.cache(op.cache, op.batch, false)?;
        self.transform(op.transform, op.cache)
    }

    fn delta_state(&self, state: DeltaState, batch: Span, replays: bool) -> Result<()> {
        self.batch(batch, replays)?;
        require!(Some(state.shape) == self.shapes.delta, "it is not this model's delta net");
        for segment in self.tables.segments(batch) {
            require!(segment.record.is_some() || !replays && segment.parents.len == 0, "it needs a record");
        }
        Ok(())
    }

    /// Returns the number of choices.
    fn routed(&self, routing: Routing) -> Result<usize> {
        require!(self.routing == Some(routing), "its routing was not made in this pass");
        Ok(routing.rows * routing.chosen)
    }
}
