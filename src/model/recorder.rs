//! The small steps that all layers are made of.

use super::scratch::Scratch;
use crate::backend::{Activations, Buffer, Carry, Embed, MatMul, Norm, Op, Program, Scatter, Side, Span, Weights};

/// Leaves out the 8-bit copy unless one of `readers` needs it.
pub(crate) fn input_for(activations: Activations, readers: &[Weights]) -> Activations {
    let needed = readers.iter().any(|weights| weights.shape.dtype.is_integer());
    Activations { quantized: activations.quantized.filter(|_| needed), ..activations }
}

/// The token of each row of a batch.
pub(crate) enum Tokens {
    Listed(Vec<u32>),
    /// Ids that an earlier operation has left on the device.
    Chosen(Buffer),
}

/// Records the way of a batch of rows through a network.
pub(crate) struct Recorder<'a> {
    pub program: &'a mut Program,
    pub sides: &'a [Scratch],
    pub rows: usize,
    pub hidden: usize,
    pub eps: f32,
}

impl<'a> Recorder<'a> {
    pub fn new(program: &'a mut Program, sides: &'a [Scratch], batch: Span, hidden: usize, eps: f32) -> Self {
        Self { rows: program.rows(batch), program, sides, hidden, eps }
    }

    /// The scratch of the side that holds the residual stream.
    pub fn scratch(&self) -> &'a Scratch {
        &self.sides[self.program.side().0]
    }

    pub fn push(&mut self, op: Op) {
        self.program.push(op);
    }

    /// Takes the residual stream to `side`.
    pub fn move_to(&mut self, side: Side) {
        let (from, to) = (self.scratch().residual, self.sides[side.0].residual);
        self.program.switch(side, Some(Carry { from, to, len: self.rows * self.hidden }));
    }

    /// Starts the residual stream from the rows of `table`.
    pub fn embed(&mut self, (table, side): (Weights, Side), tokens: Tokens) {
        self.program.switch(side, None);
        let ids = self.ids(tokens);
        self.push(Op::Embed(Embed { table, ids, rows: self.rows, output: self.scratch().residual }));
    }

    /// The buffer that holds these tokens.
    pub fn ids(&mut self, tokens: Tokens) -> Buffer {
        let ids = self.scratch().ids;
        match tokens {
            Tokens::Listed(tokens) => self.program.write(ids, tokens),
            Tokens::Chosen(chosen) => return chosen,
        }
        ids
    }

    /// Writes the rotary angles of the batch's positions to the current side.
    pub fn rotate(&mut self, batch: Span, frequencies: &[f32]) {
        let positions = self.program.positions(batch).into_iter();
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

    /// Copies the listed rows of `input` to `output`, and norms them if there is a `weight`.
    pub fn gather(&mut self, input: Buffer, rows: Vec<u32>, weight: Option<Buffer>, width: usize, output: Activations) {
        let (rows, gather) = (rows.len(), Some(self.program.add_words(rows)));
        self.push(Op::Norm(Norm { input, gather, weight, eps: self.eps, rows, width, output }));
    }

    /// Copies the rows of `input` to the listed rows of `output`. `u32::MAX` skips a row.
    pub fn scatter(&mut self, input: Buffer, targets: Vec<u32>, output: Buffer) {
        let (width, targets) = (self.hidden, self.program.add_words(targets));
        self.push(Op::Scatter(Scatter { input, width, targets, stride: width, offset: 0, output }));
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
pub(crate) struct Update {
    pub weights: Weights,
    pub input: Activations,
}
