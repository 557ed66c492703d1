//! The buffers that every layer reuses, and the small steps that all layers are made of.

use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{
    Activations, Buffer, Carry, Embed, MAX_RANKED, MatMul, Norm, Op, Pass, Program, Rank, Routing, Side, Span, Weights,
};
use crate::weights::{AttentionWeights, DenseWeights, DrafterWeights, FfnWeights, MixerWeights, TargetWeights};

/// The widest row that each scratch buffer must hold.
#[derive(Default)]
pub(super) struct Widths {
    hidden: usize,
    projected: [usize; 4],
    inner: usize,
    rotation: usize,
    /// The most experts, and the most chosen.
    routing: (usize, usize),
}

impl Widths {
    pub fn of(target: &TargetWeights, drafter: Option<&DrafterWeights>) -> Self {
        let rotation = 2 * target.attention.rope_frequencies.len();
        let mut widths = Self { hidden: target.hidden, rotation, ..Self::default() };
        for layer in &target.layers {
            match &layer.mixer {
                MixerWeights::Attention(mixer) => widths.fit_attention(mixer),
                MixerWeights::Delta(mixer) => {
                    widths.fit([mixer.qkv.rows, mixer.gate.rows, mixer.alpha.rows, mixer.beta.rows], mixer.output.cols);
                }
            }
            match &layer.ffn {
                FfnWeights::Dense(ffn) => widths.fit_dense(ffn),
                FfnWeights::Experts(ffn) => {
                    let inner = ffn.chosen * ffn.gate[0].rows;
                    widths.fit([inner, inner, ffn.chosen * target.hidden, ffn.router.rows], inner);
                    widths.fit_dense(&ffn.shared);
                    widths.routing = (widths.routing.0.max(ffn.router.rows), widths.routing.1.max(ffn.chosen));
                }
            }
        }
        if let Some(drafter) = drafter {
            widths.rotation = rotation.max(2 * drafter.attention.rope_frequencies.len());
            widths.fit([0; 4], drafter.fusion.cols);
            for layer in &drafter.layers {
                widths.fit_attention(&layer.attention);
                widths.fit_dense(&layer.ffn);
                for conv in layer.convs.iter().flatten() {
                    widths.fit([0, 0, 0, conv.projection.rows], drafter.hidden);
                }
            }
        }
        widths
    }

    fn fit(&mut self, projected: [usize; 4], inner: usize) {
        self.projected = std::array::from_fn(|index| self.projected[index].max(projected[index]));
        self.inner = self.inner.max(inner);
    }

    fn fit_attention(&mut self, mixer: &AttentionWeights) {
        self.fit([mixer.query.rows, mixer.key.rows, mixer.value.rows, 0], mixer.output.cols);
    }

    fn fit_dense(&mut self, ffn: &DenseWeights) {
        self.fit([ffn.gate.rows, ffn.up.rows, 0, 0], ffn.down.cols);
    }

    pub fn widest(&self) -> usize {
        self.projected.into_iter().fold(self.hidden.max(self.inner), usize::max)
    }
}

/// One side's scratch.
pub(super) struct Scratch {
    pub ids: Buffer,
    pub residual: Buffer,
    /// A sublayer's input.
    pub normed: Activations,
    /// The outputs of its input projections.
    pub projected: [Buffer; 4],
    /// The input of its output projection.
    pub inner: Activations,
    /// Its output, where that is not added to the residual stream at once.
    pub update: Buffer,
    pub rotation: Buffer,
    pub routing: Buffer,
}

impl Scratch {
    pub fn new(loader: &mut Loader, side: Side, widths: &Widths, rows: usize) -> Result<Self> {
        let mut words = |words: usize| loader.buffer(side, Use::Scratch, 1, words);
        let [a, b, c, d] = widths.projected.map(|width| words(rows * width));
        Ok(Self {
            ids: words(rows)?,
            residual: words(rows * widths.hidden)?,
            projected: [a?, b?, c?, d?],
            update: words(rows * widths.hidden)?,
            rotation: words(rows * widths.rotation)?,
            routing: words(Routing::words(rows, widths.routing.0, widths.routing.1))?,
            normed: activations(loader, side, rows, widths.hidden)?,
            inner: activations(loader, side, rows, widths.inner)?,
        })
    }
}

pub(super) fn activations(loader: &mut Loader, side: Side, rows: usize, width: usize) -> Result<Activations> {
    let quantized = loader.buffer(side, Use::Scratch, 1, Activations::quantized_bytes(rows, width) / 4)?;
    Ok(Activations { values: loader.buffer(side, Use::Scratch, 1, rows * width)?, quantized: Some(quantized) })
}

/// Leaves out the 8-bit copy unless one of `readers` needs it.
pub(super) fn input_for(activations: Activations, readers: &[Weights]) -> Activations {
    let needed = readers.iter().any(|weights| weights.shape.dtype.is_integer());
    Activations { quantized: activations.quantized.filter(|_| needed), ..activations }
}

/// A batch of rows on its way through a network.
pub(super) struct Flow<'a> {
    pub program: &'a mut Program,
    pub sides: &'a [Scratch],
    pub rows: usize,
    pub hidden: usize,
    pub eps: f32,
}

impl<'a> Flow<'a> {
    /// The scratch of the side that holds the residual stream.
    pub fn scratch(&self) -> &'a Scratch {
        &self.sides[self.program.side() as usize]
    }

    pub fn push(&mut self, op: Op) {
        self.program.push(op);
    }

    /// Takes the residual stream to `side`.
    pub fn move_to(&mut self, side: Side) {
        let (from, to) = (self.scratch().residual, self.sides[side as usize].residual);
        self.program.switch(side, Some(Carry { from, to, len: self.rows * self.hidden }));
    }

    /// Starts the residual stream from the rows of `table`.
    pub fn embed(&mut self, (table, side): (Weights, Side), tokens: impl IntoIterator<Item = u32>) {
        self.program.switch(side, None);
        let Scratch { ids, residual, .. } = *self.scratch();
        self.program.write(ids, tokens);
        self.push(Op::Embed(Embed { table, ids, rows: self.rows, output: residual }));
    }

    /// Writes the rotary angles of the rows' positions to the current side.
    pub fn rotate(&mut self, positions: impl Iterator<Item = usize>, frequencies: &[f32]) {
        let angles =
            positions.flat_map(|position| frequencies.iter().map(move |frequency| position as f32 * frequency));
        let pairs = angles.map(|angle| f64::from(angle).sin_cos());
        let rotation = self.scratch().rotation;
        self.program.write(rotation, pairs.flat_map(|(sin, cos)| [(cos as f32).to_bits(), (sin as f32).to_bits()]));
    }

    /// Norms the residual stream for `readers`.
    pub fn norm(&mut self, weight: Buffer, readers: &[Weights]) -> Activations {
        self.norm_rows(weight, None, readers)
    }

    /// Norms the listed rows, and goes on with those alone.
    pub fn norm_rows(&mut self, weight: Buffer, gather: Option<Span>, readers: &[Weights]) -> Activations {
        let Scratch { residual: input, normed, .. } = *self.scratch();
        let output = input_for(normed, readers);
        self.rows = gather.map_or(self.rows, |rows| rows.len as usize);
        let Self { eps, rows, hidden: width, .. } = *self;
        self.push(Op::Norm(Norm { input, gather, weight: Some(weight), eps, rows, width, output }));
        output
    }

    pub fn project(&mut self, weights: Weights, input: Activations, output: Buffer) {
        let accumulate = false;
        self.push(Op::MatMul(MatMul { weights, input, rows: self.rows, accumulate, output }));
    }

    /// Projects `input` by each matrix, into the first projection buffers.
    pub fn project_all<const N: usize>(&mut self, matrices: [Weights; N], input: Activations) -> [Buffer; N] {
        let outputs = std::array::from_fn(|index| self.scratch().projected[index]);
        // The small ones are last. Started first, their few workgroups run beside the large ones and not after them.
        matrices.into_iter().zip(outputs).rev().for_each(|(weights, output)| self.project(weights, input, output));
        outputs
    }

    /// Finishes a sublayer: adds its output projection to the residual stream.
    pub fn add(&mut self, Update { weights, input }: Update) {
        let output = self.scratch().residual;
        self.push(Op::MatMul(MatMul { weights, input, rows: self.rows, accumulate: true, output }));
    }
}

/// A sublayer's result, short of its output projection.
#[must_use]
pub(super) struct Update {
    pub weights: Weights,
    pub input: Activations,
}

/// One question to a row of logits. See [`Rank`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query {
    pub row: usize,
    pub scale: f32,
    pub noise: Option<u32>,
}

/// The buffers that take the answers to a list of queries.
#[derive(Clone, Copy)]
pub(crate) struct Ranking {
    pub keep: usize,
    pub(super) ids: Buffer,
    pub(super) values: Buffer,
    log_sums: Buffer,
}

impl Ranking {
    pub(super) fn new(loader: &mut Loader, queries: usize, keep: usize) -> Result<Self> {
        let mut words = |words: usize| loader.buffer(Side::Device, Use::Scratch, 1, words);
        Ok(Self { keep, ids: words(queries * keep)?, values: words(queries * keep)?, log_sums: words(queries)? })
    }

    /// Reads back all ids, then all logits, then all log-sums.
    pub fn read(&self, pass: &mut Pass, queries: usize) {
        for (buffer, len) in
            [(self.ids, queries * self.keep), (self.values, queries * self.keep), (self.log_sums, queries)]
        {
            pass.push(Op::Read { buffer, part: 0, offset: 0, len });
        }
    }
}

/// The logits of the last pass, the target's or the drafter's.
pub(crate) struct Logits {
    pub buffer: Buffer,
    pub vocabulary: usize,
    /// For the best token of each row.
    pub best: Ranking,
    /// For the leading tokens, under up to two queries a row.
    pub leading: Ranking,
}

impl Logits {
    pub(super) fn new(loader: &mut Loader, vocabulary: usize, rows: usize) -> Result<Self> {
        Ok(Self {
            buffer: loader.buffer(Side::Device, Use::Scratch, 1, rows * vocabulary)?,
            vocabulary,
            best: Ranking::new(loader, rows, 1)?,
            leading: Ranking::new(loader, 2 * rows, MAX_RANKED.min(vocabulary))?,
        })
    }

    pub fn rank(&self, pass: &mut Pass, into: Ranking, queries: &[Query]) {
        let words = |query: &Query| {
            [query.row as u32, query.scale.to_bits(), query.noise.is_some().into(), query.noise.unwrap_or(0)]
        };
        let queries = pass.add_words(queries.iter().flat_map(words));
        let Ranking { keep, ids, values, log_sums } = into;
        pass.push(Op::Rank(Rank {
            logits: self.buffer,
            vocabulary: self.vocabulary,
            queries,
            keep,
            ids,
            values,
            log_sums,
        }));
    }

    /// Reads back whole rows.
    pub fn read(&self, pass: &mut Pass, first_row: usize, rows: usize) {
        let (offset, len) = (first_row * self.vocabulary, rows * self.vocabulary);
        pass.push(Op::Read { buffer: self.buffer, part: 0, offset, len });
    }
}
