//! The DFlash drafter: a small stack that reads the target's hidden states and proposes a block in one pass.

mod context;
mod conv;
mod selector;

use self::conv::BlockConv;
use self::selector::Selector;
use super::attention::{Attention, Mask};
use super::ffn::Dense;
use super::flow::{Flow, Update};
use super::loader::{Loader, Use};
use super::sequence::Batch;
use super::target::Target;
use super::{Capacity, MAX_BLOCK, Model, Query, Sequence};
use crate::Result;
use crate::backend::{Activations, Buffer, Pass, Segment, Side, Span, Weights};
use crate::error::error;
use crate::weights::{DrafterLayerWeights, DrafterWeights};

const SIDE: Side = Side::Device;

pub(super) struct DFlash {
    pub block_size: usize,
    mask_token: u32,
    taps: Vec<usize>,
    /// The tapped hidden states, by slot and position, until they are in the drafter's KV cache.
    ring: Buffer,
    fusion: Weights,
    fusion_norm: Buffer,
    layers: Vec<Layer>,
    final_norm: Buffer,
    embedding: (Weights, Side),
    head: Weights,
    selector: Option<Selector>,
    window: Option<usize>,
    rope_frequencies: Vec<f32>,
    hidden: usize,
    eps: f32,
}

struct Layer {
    attention: Attention,
    attention_norm: Buffer,
    attention_conv: Option<BlockConv>,
    ffn: Dense,
    ffn_norm: Buffer,
    ffn_conv: Option<BlockConv>,
}

/// One sequence's request for drafts.
pub(crate) struct Block<'a> {
    pub sequence: &'a mut Sequence,
    pub anchor: u32,
    /// How to choose each draft, in order. Their rows are filled in here.
    pub queries: Vec<Query>,
}

/// The same rows over the two kinds of page.
#[derive(Default)]
struct Batches<T> {
    full: T,
    sliding: T,
}

impl Batches<Batch> {
    fn add(&mut self, pass: &mut Pass, sequence: &Sequence, position: usize, rows: usize) {
        let segment = Segment { position: position as u32, rows: rows as u32, ..Segment::default() };
        self.full.add(pass, &sequence.pages, segment);
        self.sliding.add(pass, &sequence.window_pages, segment);
    }

    fn finish(self, pass: &mut Pass) -> Batches<Span> {
        Batches { full: self.full.finish(pass), sliding: self.sliding.finish(pass) }
    }
}

impl Batches<Span> {
    fn of(&self, layer: &Attention) -> Span {
        if layer.mask.window.is_some() { self.sliding } else { self.full }
    }
}

impl Layer {
    fn forward(&self, flow: &mut Flow, batch: Span) {
        let attention = |flow: &mut Flow, input| self.attention.forward(flow, input, batch);
        sublayer(flow, self.attention_norm, &self.attention.inputs, self.attention_conv.as_ref(), batch, attention);
        let ffn = |flow: &mut Flow, input| self.ffn.forward(flow, input);
        sublayer(flow, self.ffn_norm, &self.ffn.inputs, self.ffn_conv.as_ref(), batch, ffn);
    }
}

fn sublayer(
    flow: &mut Flow,
    norm: Buffer,
    inputs: &[Weights],
    conv: Option<&BlockConv>,
    batch: Span,
    inner: impl FnOnce(&mut Flow, Activations) -> Update,
) {
    match conv {
        Some(conv) => conv.around(flow, norm, inputs, batch, inner),
        None => {
            let normed = flow.norm(norm, inputs);
            let update = inner(flow, normed);
            flow.add(update);
        }
    }
}

impl DFlash {
    pub fn load(
        loader: &mut Loader,
        weights: DrafterWeights,
        target: &Target,
        quantize: bool,
        capacity: &Capacity,
    ) -> Result<Self> {
        (loader.owner, loader.quantize) = (Use::DrafterWeights, quantize);
        let window = weights.layers.iter().find_map(|layer| layer.window);
        let mut load_layer = |layer: DrafterLayerWeights| {
            let mask = Mask { causal: layer.causal, window: layer.window };
            let [attention_conv, ffn_conv] = match layer.convs {
                Some([first, second]) => {
                    [Some(BlockConv::load(loader, first)?), Some(BlockConv::load(loader, second)?)]
                }
                None => [None, None],
            };
            Ok(Layer {
                attention: Attention::load(loader, SIDE, layer.attention, &weights.attention, mask, capacity)?,
                attention_norm: loader.constant(SIDE, &layer.attention_norm)?,
                attention_conv,
                ffn: Dense::load(loader, SIDE, layer.ffn)?,
                ffn_norm: loader.constant(SIDE, &layer.ffn_norm)?,
                ffn_conv,
            })
        };
        let layers = weights.layers.into_iter().map(&mut load_layer).collect::<Result<_>>()?;
        Ok(Self {
            block_size: weights.block_size.min(MAX_BLOCK),
            mask_token: weights.mask_token,
            taps: weights.taps,
            ring: loader.buffer(SIDE, Use::Ring, 1, capacity.slots * capacity.ring_rows * weights.fusion.cols)?,
            fusion: loader.matrix(SIDE, weights.fusion)?,
            fusion_norm: loader.constant(SIDE, &weights.fusion_norm)?,
            layers,
            final_norm: loader.constant(SIDE, &weights.final_norm)?,
            embedding: match weights.embedding {
                Some(table) => (loader.matrix(SIDE, table)?, SIDE),
                None => target.embedding,
            },
            head: weights.head.map_or(Ok(target.head), |head| loader.matrix(SIDE, head))?,
            selector: weights.selector.map(|selector| Selector::load(loader, selector, capacity)).transpose()?,
            window,
            rope_frequencies: weights.attention.rope_frequencies,
            hidden: weights.hidden,
            eps: weights.norm_eps,
        })
    }

    pub fn attention_layers(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().map(|layer| &layer.attention)
    }
}

impl Model {
    /// Records one drafter pass for all blocks, and the reads that [`Model::drafts`] makes sense of.
    pub fn draft(&mut self, blocks: &mut [Block]) -> Result<()> {
        self.ingest(blocks.iter_mut().map(|block| &mut *block.sequence))?;
        let drafter = self.drafter.as_ref().ok_or_else(|| error!(Internal, "there is no DFlash drafter"))?;

        // The block's own keys go into the cache past the context, where later rows overwrite them.
        let (mut batches, mut draft_rows, mut queries) = (Batches::<Batch>::default(), Vec::new(), Vec::new());
        for Block { sequence, queries: own, .. } in blocks.iter_mut() {
            let (first_row, rows) = (batches.full.rows, 1 + own.len());
            self.pages.reserve(&mut sequence.pages, sequence.position + rows)?;
            if drafter.window.is_some() {
                self.window_pages.reserve(&mut sequence.window_pages, sequence.position + rows)?;
            }
            batches.add(&mut self.program, sequence, sequence.position, rows);
            // Row i predicts its own position, so the anchor's row gives no draft.
            draft_rows.extend(first_row as u32 + 1..(first_row + rows) as u32);
            for query in own {
                queries.push(Query { row: queries.len(), ..*query });
            }
        }
        let batches = batches.finish(&mut self.program);
        let draft_rows = self.program.add_words(draft_rows);
        let positions = self.program.positions(batches.full);
        let (program, sides) = (&mut self.program, &self.scratch[..]);
        let mut flow = Flow { program, sides, rows: positions.len(), hidden: drafter.hidden, eps: drafter.eps };

        let masks = |block: &Block| std::iter::repeat_n(drafter.mask_token, block.queries.len());
        flow.embed(drafter.embedding, blocks.iter().flat_map(|block| [block.anchor].into_iter().chain(masks(block))));
        flow.move_to(SIDE);
        flow.rotate(positions.into_iter(), &drafter.rope_frequencies);
        for layer in &drafter.layers {
            layer.forward(&mut flow, batches.of(&layer.attention));
        }
        let gate = drafter.selector.as_ref().map_or(drafter.head, |selector| selector.gate);
        let normed = flow.norm_rows(drafter.final_norm, Some(draft_rows), &[drafter.head, gate]);
        flow.project(drafter.head, normed, self.logits.buffer);
        match &drafter.selector {
            Some(selector) => selector.walk(&mut flow, normed, &self.logits, blocks),
            None => {
                self.logits.rank(flow.program, self.logits.best, &queries);
                self.logits.best.read(flow.program, queries.len());
            }
        }
        Ok(())
    }

    /// The drafts of all blocks in order, each with the drafter's probability for it, from the words read back.
    pub fn drafts(&self, blocks: &[Block], words: &[u32]) -> Vec<(u32, f32)> {
        if self.drafter.as_ref().is_some_and(|drafter| drafter.selector.is_some()) {
            return words.chunks_exact(2).map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
        }
        let count = words.len() / 3;
        let draft = |(index, query): (usize, &Query)| {
            let [logit, log_sum] = [count, 2 * count].map(|start| f32::from_bits(words[start + index]));
            (words[index], (logit * query.scale - log_sum).exp())
        };
        blocks.iter().flat_map(|block| &block.queries).enumerate().map(draft).collect()
    }
}
