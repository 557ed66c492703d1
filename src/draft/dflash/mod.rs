//! The DFlash drafter: a small stack that reads the target's hidden states and proposes a block in one pass.

mod context;
mod conv;
mod selector;

use self::conv::BlockConv;
use self::selector::{Selection, Selector};
use super::head::Head;
use super::{Ask, Proposer, Tree, choice, rehearsal};
use crate::Result;
use crate::backend::{Activations, Buffer, Devices, Side, Span, Weights};
use crate::model::{
    Attention, Candidates, Dense, GuestBatch, Loader, MAX_BLOCK, Mask, Model, Recorder, Ring, Tokens, TopKTicket,
    Update,
};
use crate::weights::{AttentionShape, DrafterLayerWeights, DrafterWeights};

const SIDE: Side = Side::MAIN;

pub(super) struct DFlash {
    block_size: usize,
    mask_token: u32,
    /// The tapped hidden states, until they are in the drafter's KV cache.
    ring: Ring,
    fusion: Weights,
    fusion_norm: Buffer,
    layers: Vec<Layer>,
    final_norm: Buffer,
    embedding: (Weights, Side),
    head: Head,
    selector: Option<Selector>,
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

/// Where a pass leaves its drafts.
enum Drafts {
    Ranked(TopKTicket),
    Selected(Selection),
}

impl Layer {
    fn load(
        loader: &mut Loader,
        weights: DrafterLayerWeights,
        shape: &AttentionShape,
        window: Option<usize>,
    ) -> Result<Self> {
        let mask = Mask { causal: weights.causal, window: weights.window.into_iter().chain(window).min() };
        let [attention_conv, ffn_conv] = match weights.convs {
            Some([first, second]) => [Some(BlockConv::load(loader, first)?), Some(BlockConv::load(loader, second)?)],
            None => [None, None],
        };
        Ok(Self {
            attention: Attention::load(loader, SIDE, weights.attention, shape, mask)?,
            attention_norm: loader.constant(SIDE, &weights.attention_norm)?,
            attention_conv,
            ffn: Dense::load(loader, SIDE, weights.ffn)?,
            ffn_norm: loader.constant(SIDE, &weights.ffn_norm)?,
            ffn_conv,
        })
    }

    fn forward(&self, recorder: &mut Recorder, batch: Span) {
        let attention = |recorder: &mut Recorder, input| self.attention.forward(recorder, input, batch);
        sublayer(recorder, self.attention_norm, &self.attention.inputs, self.attention_conv.as_ref(), batch, attention);
        let ffn = |recorder: &mut Recorder, input| self.ffn.forward(recorder, input);
        sublayer(recorder, self.ffn_norm, &self.ffn.inputs, self.ffn_conv.as_ref(), batch, ffn);
    }
}

fn sublayer(
    recorder: &mut Recorder,
    norm: Buffer,
    inputs: &[Weights],
    conv: Option<&BlockConv>,
    batch: Span,
    inner: impl FnOnce(&mut Recorder, Activations) -> Update,
) {
    match conv {
        Some(conv) => conv.around(recorder, norm, inputs, batch, inner),
        None => {
            let normed = recorder.norm(norm, inputs);
            let update = inner(recorder, normed);
            recorder.add(update);
        }
    }
}

impl DFlash {
    /// With a `window`, every layer slides.
    pub fn load(
        loader: &mut Loader,
        model: &mut Model,
        weights: DrafterWeights,
        head: Head,
        window: Option<usize>,
    ) -> Result<Self> {
        let layers = weights.layers.into_iter().map(|layer| Layer::load(loader, layer, &weights.attention, window));
        let layers = layers.collect::<Result<_>>()?;
        loader.footprint.widths.fit([0; 4], weights.fusion.cols);
        Ok(Self {
            block_size: weights.block_size.min(MAX_BLOCK),
            mask_token: weights.mask_token,
            ring: model.tap(loader, weights.taps)?,
            fusion: loader.matrix(SIDE, weights.fusion)?,
            fusion_norm: loader.constant(SIDE, &weights.fusion_norm)?,
            layers,
            final_norm: loader.constant(SIDE, &weights.final_norm)?,
            embedding: match weights.embedding {
                Some(table) => (loader.matrix(SIDE, table)?, SIDE),
                None => model.target.embedding,
            },
            head,
            selector: weights.selector.map(|selector| Selector::load(loader, selector)).transpose()?,
            rope_frequencies: weights.attention.rope_frequencies,
            hidden: weights.hidden,
            eps: weights.norm_eps,
        })
    }

    /// Records one pass over a block for each sequence: its anchor, and a mask token for each draft.
    fn record_blocks(&self, model: &mut Model, asks: &mut [Ask], head: Weights) -> Result<Drafts> {
        let (mut batch, mut tokens, mut draft_rows) = (GuestBatch::default(), Vec::new(), Vec::new());
        for ask in asks.iter_mut() {
            // The block's own keys go into the cache past the context, where later rows overwrite them.
            let position = ask.state.position();
            batch.add(model, ask.state, position..position + 1 + ask.depth, 0)?;
            tokens.push(ask.anchor());
            // Row i predicts its own position, so the anchor's row gives no draft.
            draft_rows.extend(tokens.len() as u32..batch.rows() as u32);
            tokens.resize(batch.rows(), self.mask_token);
        }
        let (batch, draft_rows) = (batch.finish(&mut model.program), model.program.add_words(draft_rows));
        let (all_rows, logits) = (batch.with_window(None), model.logits.narrowed(head.shape.rows));
        let mut recorder = Recorder::new(&mut model.program, &model.scratch, all_rows, self.hidden, self.eps);

        recorder.embed(self.embedding, Tokens::Listed(tokens));
        recorder.move_to(SIDE);
        recorder.rotate(all_rows, &self.rope_frequencies);
        for layer in &self.layers {
            layer.forward(&mut recorder, batch.of(&layer.attention));
        }
        let gate = self.selector.as_ref().map_or(head, |selector| selector.gate);
        let normed = recorder.norm_rows(self.final_norm, Some(draft_rows), &[head, gate]);
        recorder.project(head, normed, logits.buffer);

        let rows: Vec<_> = asks.iter().flat_map(|ask| (0..ask.depth).map(move |index| (ask, index))).collect();
        choice::penalize(recorder.program, logits, &rows);
        Ok(match &self.selector {
            Some(selector) => Drafts::Selected(selector.walk(&mut recorder, normed, logits, asks)),
            None => Drafts::Ranked(choice::rank(recorder.program, logits, &rows, false)),
        })
    }
}

/// No row knows the drafts before it, so each serves every path of its depth.
fn independent_rows(ask: &Ask, rows: &[Candidates], head: Weights) -> Tree {
    let mut tree = Tree::default();
    rows.iter().for_each(|row| choice::extend(&mut tree, ask, row, head.shape.rows));
    tree.branch_out(ask.branches, |path| {
        rows.get(path.len()).map_or(Vec::new(), |row| choice::options(ask, path, row))
    });
    tree
}

impl Proposer for DFlash {
    fn kind(&self) -> &'static str {
        "dflash"
    }

    fn max_drafts(&self) -> usize {
        self.block_size - 1
    }

    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        self.catch_up(model, asks)?;
        let head = self.head.for_asks(asks);
        let drafts = self.record_blocks(model, asks, head)?;
        let results = model.run(devices)?;
        Ok(match drafts {
            Drafts::Ranked(ticket) => {
                let mut rows = ticket.candidates(results);
                let tree = |ask: &Ask| independent_rows(ask, &rows.by_ref().take(ask.depth).collect::<Vec<_>>(), head);
                asks.iter().map(tree).collect()
            }
            Drafts::Selected(selection) => selection.trees(results, asks),
        })
    }

    fn catch_up(&mut self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        let batches = super::backlog_batches(asks, model.capacity.rows);
        batches.into_iter().try_for_each(|asks| self.record_context(model, asks))
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        rehearsal::with_backlog(model, model.capacity.ring_rows, |model, asks| {
            self.catch_up(model, asks)?;
            let blocks = asks.len().min(model.capacity.logit_rows / self.block_size);
            asks.iter_mut().for_each(|ask| ask.depth = self.max_drafts());
            let mut heads = self.head.all().into_iter();
            heads.try_for_each(|head| self.record_blocks(model, &mut asks[..blocks], head).map(drop))
        })
    }
}
