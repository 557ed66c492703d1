//! The DFlash drafter: a small stack that reads the target's hidden states and proposes a block in one pass.

mod context;
mod dspark;
mod selector;
mod spread;

use self::dspark::DSpark;
use self::selector::{Selection, Selector};
use self::spread::Spreader;
use super::head::{Head, Shortlist};
use super::load::own_or_targets;
use super::{Ask, MAX_DRAFTS, Proposer, Tree, choice, rehearsal, steps};
use crate::Result;
use crate::backend::{Buffer, Devices, Side, Weights};
use crate::model::{Batch, Candidates, Embedding, Loader, Model, Ring, Stack, Tapped, Tokens, TopKTicket};
use crate::text::BuiltText;
use crate::weights::{DrafterScales, DrafterWeights};

const SIDE: Side = Side::MAIN;

pub(super) struct DFlash {
    name: String,
    max_drafts: usize,
    /// The row of a block that gives the first draft.
    first_draft: usize,
    mask_token: u32,
    /// The tapped hidden states, until they are in the drafter's KV cache.
    ring: Ring,
    fusion: Weights,
    fusion_norm: Buffer,
    stack: Stack,
    final_norm: Buffer,
    embedding: Embedding,
    head: Head,
    scales: DrafterScales,
    spreader: Option<Spreader>,
    selector: Option<Selector>,
    dspark: Option<DSpark>,
}

/// Where a pass leaves its drafts.
#[allow(clippy::large_enum_variant)]
enum Drafts<'a> {
    /// With the length of its rows.
    Ranked(TopKTicket, usize),
    /// The drafts have yet to be chosen, one after another.
    InSteps(dspark::Steps<'a>),
    Selected(Selection),
}

impl DFlash {
    pub fn load(
        loader: &mut Loader,
        model: &mut Model,
        weights: DrafterWeights,
        (head, text): (Head, Option<BuiltText>),
    ) -> Result<Self> {
        let (is_dspark, first_draft) = (weights.is_dspark(), usize::from(!weights.from_anchor));
        let stack = Stack::on_main(loader, weights.layers, weights.hidden, weights.norm_eps)?;
        let (embedding, scales) = (own_or_targets(loader, weights.embedding, model)?, weights.scales);
        let scale = scales.embedding * if scales.with_targets_scale { embedding.scale } else { 1.0 };
        loader.footprint.widths.fit([0; 4], weights.fusion.cols);
        Ok(Self {
            name: weights.name,
            max_drafts: (weights.block_size - first_draft).min(MAX_DRAFTS),
            first_draft,
            mask_token: weights.mask_token,
            ring: model.tap(loader, weights.taps, Tapped::EveryRow)?,
            fusion: loader.matrix(SIDE, weights.fusion)?,
            fusion_norm: loader.constant(SIDE, &weights.fusion_norm)?,
            stack,
            final_norm: loader.constant(SIDE, &weights.final_norm)?,
            embedding: Embedding { scale, ..embedding },
            scales,
            spreader: (is_dspark || weights.tokens.is_some())
                .then(|| Spreader::load(loader, head.whole, weights.tokens.as_deref(), model.logits.vocabulary))
                .transpose()?,
            dspark: is_dspark.then(|| DSpark::load(loader, weights.markov, weights.confidence, text)).transpose()?,
            head,
            selector: weights.selector.map(|selector| Selector::load(loader, selector)).transpose()?,
        })
    }

    /// Records one pass over a block for each sequence: its anchor, and then mask tokens.
    fn record_blocks(&self, model: &mut Model, asks: &mut [Ask], shortlist: &Shortlist) -> Result<Drafts<'_>> {
        let head = shortlist.whole();
        let (mut batch, mut tokens, mut draft_rows) = (Batch::default(), Vec::new(), Vec::new());
        for ask in asks.iter_mut() {
            // The block's own keys go into the cache past the context, where later rows overwrite them.
            let position = ask.state.position();
            batch.add(model, ask.state, position..position + self.first_draft + ask.depth, 0)?;
            tokens.push(ask.anchor());
            draft_rows.extend((batch.rows() - ask.depth) as u32..batch.rows() as u32);
            tokens.resize(batch.rows(), self.mask_token);
        }
        let (batch, draft_rows) = (batch.finish(&mut model.program), model.program.add_words(draft_rows));
        let vocabulary = self.spreader.as_ref().map_or(head.shape.rows, |spreader| spreader.vocabulary(head));
        let logits = model.logits.narrowed(vocabulary);
        let mut recorder = self.stack.begin(&mut model.program, &model.scratch, batch);

        recorder.embed(self.embedding, Tokens::Listed(tokens));
        self.stack.forward(&mut recorder, batch);
        let other = self.selector.as_ref().map(|selector| selector.gate).or_else(|| self.dspark.as_ref()?.reader());
        let normed = recorder.norm_rows(self.final_norm, Some(draft_rows), &[head, other.unwrap_or(head)]);
        let products = self.spreader.as_ref().map_or(logits.buffer, |spreader| spreader.base);
        shortlist.project(&mut recorder, normed, asks.iter().map(|ask| (ask.state.slot(), ask.depth)), products);
        recorder.scale(products, head.shape.rows, self.scales.logits);
        recorder.cap(products, head.shape.rows, self.scales.logit_cap);
        if let Some(spreader) = &self.spreader {
            if let Some(dspark) = &self.dspark {
                return Ok(Drafts::InSteps(dspark.steps(&mut recorder, normed, (spreader, shortlist), asks)));
            }
            spreader.record(recorder.program, head, (0..draft_rows.len).collect(), None, logits);
        }

        let rows: Vec<_> = asks.iter().flat_map(|ask| (0..ask.depth).map(move |index| (ask, index))).collect();
        choice::penalize(recorder.program, logits, &rows);
        Ok(match &self.selector {
            Some(selector) => Drafts::Selected(selector.walk(&mut recorder, normed, logits, asks)),
            None => Drafts::Ranked(choice::rank(recorder.program, logits, &rows, false), vocabulary),
        })
    }
}

/// No row knows the drafts before it, so each serves every path of its depth.
fn independent_rows(ask: &Ask, rows: &[Candidates], vocabulary: usize) -> Tree {
    let mut tree = Tree::default();
    for row in rows {
        let (token, probability) = choice::choose(&tree, ask, row, vocabulary);
        tree.push(token, probability);
    }
    tree.branch_out(ask.branches, |path| {
        rows.get(path.len()).map_or(Vec::new(), |row| choice::options(ask, path, row))
    });
    tree
}

impl Proposer for DFlash {
    fn kind(&self) -> &'static str {
        if self.dspark.is_some() { "dspark" } else { "dflash" }
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn max_drafts(&self) -> usize {
        self.max_drafts
    }

    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        self.catch_up(model, asks)?;
        let head = &self.head.shortlist(&mut model.program, asks);
        Ok(match self.record_blocks(model, asks, head)? {
            Drafts::Ranked(ticket, vocabulary) => {
                let mut rows = ticket.candidates(model.run(devices)?);
                let tree =
                    |ask: &Ask| independent_rows(ask, &rows.by_ref().take(ask.depth).collect::<Vec<_>>(), vocabulary);
                asks.iter().map(tree).collect()
            }
            Drafts::Selected(selection) => selection.trees(model.run(devices)?, asks),
            Drafts::InSteps(stepper) => steps::draft(&stepper, model, devices, asks, head)?,
        })
    }

    fn catch_up(&mut self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        let batches = super::backlog_batches(asks, model.capacity.rows);
        batches.into_iter().try_for_each(|asks| self.record_context(model, asks))
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        rehearsal::with_backlog(model, model.capacity.ring_rows, |model, asks| {
            self.catch_up(model, asks)?;
            let blocks = asks.len().min(model.capacity.logit_rows / (self.max_drafts + 1));
            let asks = &mut asks[..blocks];
            asks.iter_mut().for_each(|ask| ask.depth = self.max_drafts);
            for head in &self.head.all(&mut model.program, blocks) {
                if let Drafts::InSteps(stepper) = self.record_blocks(model, asks, head)? {
                    steps::record_all(&stepper, model, &mut asks.iter_mut().collect::<Vec<_>>(), head)?;
                }
            }
            Ok(())
        })
    }
}
