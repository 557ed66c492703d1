//! DSpark's heads. After the block's one pass, a small step for each draft adds a bias by the token before it.

use std::cell::OnceCell;

use super::SIDE;
use super::spread::Spreader;
use crate::Result;
use crate::backend::{Activations, Buffer, Embed, Op, Results, Ticket, Weights};
use crate::draft::head::{Head, Shortlist};
use crate::draft::steps::{Step, Stepper};
use crate::draft::{Ask, Tree};
use crate::model::{Loader, MAX_SLOTS, Model, Recorder, Use, input_for};
use crate::text::BuiltText;
use crate::weights::{ConfidenceWeights, MarkovWeights, Matrix};

pub(super) struct DSpark {
    markov: Option<Markov>,
    confidence: Option<Confidence>,
}

struct Markov {
    embedding: Weights,
    /// It has the head's shortlists.
    projection: Head,
    bias: Buffer,
}

/// The device sums the part of the hidden state, and the host that of the token before.
struct Confidence {
    of_hidden: Weights,
    sums: Buffer,
    /// With the Markov embedding.
    of_previous: Option<(Vec<f32>, Matrix)>,
    bias: f32,
}

impl DSpark {
    pub fn load(
        loader: &mut Loader,
        markov: Option<MarkovWeights>,
        confidence: Option<ConfidenceWeights>,
        text: Option<BuiltText>,
    ) -> Result<Self> {
        let confidence = confidence.map(|ConfidenceWeights { of_hidden, of_previous, bias }| {
            Result::Ok(Confidence {
                of_hidden: loader.matrix(SIDE, of_hidden)?,
                sums: loader.buffer(SIDE, Use::Scratch, 1, loader.capacity.logit_rows)?,
                of_previous: markov.as_ref().map(|markov| (of_previous, markov.embedding.clone())),
                bias,
            })
        });
        let confidence = confidence.transpose()?;
        let markov = markov.map(|MarkovWeights { embedding, projection }| {
            loader.footprint.widths.fit([embedding.cols, 0, 0, 0], embedding.cols);
            let bias = loader.buffer(SIDE, Use::Scratch, 1, loader.capacity.slots * projection.rows)?;
            let (embedding, projection) = (loader.matrix(SIDE, embedding)?, loader.matrix(SIDE, projection)?);
            Result::Ok(Markov {
                bias,
                embedding,
                projection: Head::new(loader, projection, text, loader.capacity.slots)?,
            })
        });
        Ok(Self { markov: markov.transpose()?, confidence })
    }

    /// The matrix that takes the block's last hidden states, beside the head.
    pub fn reader(&self) -> Option<Weights> {
        self.confidence.as_ref().map(|confidence| confidence.of_hidden)
    }

    /// Records what the steps need of the block, whose rows are the drafts of `asks` in order.
    pub fn steps<'a>(
        &'a self,
        recorder: &mut Recorder,
        normed: Activations,
        (spreader, head): (&'a Spreader, &Shortlist),
        asks: &[Ask],
    ) -> Steps<'a> {
        let sums = self.confidence.as_ref().map(|confidence| {
            recorder.project(confidence.of_hidden, normed, confidence.sums);
            recorder.program.read(confidence.sums, 0, 0, recorder.rows)
        });
        let (mut first_rows, mut row) = ([0; MAX_SLOTS], 0);
        for ask in asks {
            first_rows[ask.state.slot()] = row;
            row += ask.depth;
        }
        let projection = self.markov.as_ref().map(|markov| markov.projection.like(recorder.program, head));
        Steps { heads: self, projection, spreader, first_rows, sums, read_sums: OnceCell::new() }
    }
}

pub(super) struct Steps<'a> {
    heads: &'a DSpark,
    projection: Option<Shortlist<'a>>,
    spreader: &'a Spreader,
    /// By slot.
    first_rows: [usize; MAX_SLOTS],
    /// The sums come with the first step's results.
    sums: Option<Ticket>,
    read_sums: OnceCell<Vec<u32>>,
}

impl Stepper for Steps<'_> {
    fn record_step(
        &self,
        model: &mut Model,
        asks: &mut [&mut Ask],
        Step { index, previous, head, .. }: Step,
    ) -> Result<()> {
        let (rows, Model { program, scratch: sides, logits, .. }) = (asks.len(), model);
        let markov = self.heads.markov.as_ref().zip(self.projection.as_ref());
        let bias = markov.map(|(&Markov { embedding: table, bias, .. }, projection)| {
            let mut recorder = Recorder { program, sides, rows, hidden: table.shape.cols, eps: 0.0 };
            let (ids, scratch) = (recorder.ids(previous), recorder.scratch());
            let (embedded, input) = (scratch.projected[0], input_for(scratch.inner, &[projection.whole()]));
            recorder.push(Op::Embed(Embed { table, ids, rows, output: embedded }));
            recorder.gather(embedded, (0..rows as u32).collect(), None, table.shape.cols, input);
            projection.project_each(&mut recorder, input, asks, bias);
            bias
        });
        let rows = asks.iter().map(|ask| (self.first_rows[ask.state.slot()] + index) as u32);
        self.spreader.record(program, head.whole(), rows.collect(), bias, *logits);
        Ok(())
    }

    fn vocabulary(&self, head: Weights) -> usize {
        self.spreader.vocabulary(head)
    }

    fn confidence(&self, results: &Results, ask: &Ask, chain: &Tree) -> Option<f32> {
        let (Confidence { of_previous, bias, .. }, ticket) = self.heads.confidence.as_ref().zip(self.sums)?;
        let sums = self.read_sums.get_or_init(|| results[ticket].to_vec());
        let mut logit = bias + f32::from_bits(sums[self.first_rows[ask.state.slot()] + chain.len()]);
        if let Some((weights, embedding)) = of_previous {
            let mut row = vec![0.0; embedding.cols];
            embedding.dequantize_row(chain.tokens().last().unwrap_or(ask.anchor()) as usize, &mut row);
            logit += weights.iter().zip(row).map(|(weight, value)| weight * value).sum::<f32>();
        }
        Some(1.0 / (1.0 + (-logit).exp()))
    }
}
