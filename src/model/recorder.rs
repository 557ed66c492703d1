//! The small steps that all layers are made of.

use super::Inputs;
use super::scratch::Scratch;
use crate::backend::{
    Activations, Buffer, Carry, Embed, Formula, MatMul, Norm, Op, Operand, Program, RowWise, Scatter, Side, Span,
    Weights,
};

/// Leaves out the 8-bit copy unless one of `readers` needs it.
pub(crate) fn input_for(activations: Activations, readers: &[Weights]) -> Activations {
    let needed = readers.iter().any(|weights| weights.shape.dtype.is_integer());
    Activations { quantized: activations.quantized.filter(|_| needed), ..activations }
}

/// Rows that no matrix reads.
pub(crate) fn floats(values: Buffer) -> Activations {
    Activations { values, quantized: None }
}

/// A table of embeddings, where it lies, and what its rows are multiplied by.
#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    pub table: Weights,
    pub side: Side,
    pub scale: f32,
}

/// Where a result goes.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Set(Buffer),
    Add(Buffer),
}

impl Destination {
    pub fn buffer(self) -> Buffer {
        let (Self::Set(buffer) | Self::Add(buffer)) = self;
        buffer
    }

    pub fn accumulates(self) -> bool {
        matches!(self, Self::Add(_))
    }
}

/// The token of each row of a batch.
#[derive(Clone)]
pub(crate) enum Tokens {
    Listed(Vec<u32>),
    /// Tokens, among which there may be rows of images.
    WithImages(Inputs),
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

    /// Starts the residual stream from the tokens' embeddings.
    pub fn embed(&mut self, Embedding { table, side, scale }: Embedding, mut tokens: Tokens) {
        self.program.switch(side, None);
        let image_rows = match &mut tokens {
            Tokens::WithImages(inputs) => std::mem::take(&mut inputs.image_rows),
            _ => Vec::new(),
        };
        let ids = self.ids(tokens);
        self.push(Op::Embed(Embed { table, ids, rows: self.rows, output: self.scratch().residual }));
        self.scale(self.scratch().residual, table.shape.cols, scale);
        for rows in image_rows {
            let (buffer, offset) = (self.scratch().residual, rows.first_row * table.shape.cols);
            let data = self.program.add_words(rows.values().iter().map(|value| value.to_bits()));
            self.push(Op::Write { buffer, part: 0, offset, data });
        }
    }

    /// The buffer that holds these tokens.
    pub fn ids(&mut self, tokens: Tokens) -> Buffer {
        let ids = self.scratch().ids;
        match tokens {
            Tokens::Listed(tokens) | Tokens::WithImages(Inputs { ids: tokens, .. }) => self.program.write(ids, tokens),
            Tokens::Chosen(chosen) => return chosen,
        }
        ids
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

    /// Norms rows that no matrix reads, and returns where they are.
    pub(super) fn norm_floats(&mut self, input: Buffer, weight: Buffer) -> Buffer {
        let Self { eps, rows, hidden: width, .. } = *self;
        let output = floats(self.scratch().normed.values);
        self.push(Op::Norm(Norm { input, gather: None, weight: Some(weight), eps, rows, width, output }));
        output.values
    }

    /// Copies rows to `output`, and returns that.
    pub(super) fn copy(&mut self, input: Buffer, rows: usize, width: usize, output: Activations) -> Activations {
        self.push(Op::Norm(Norm { input, gather: None, weight: None, eps: 0.0, rows, width, output }));
        output
    }

    /// Copies the listed rows of `input` to `output`, and norms them if there is a `weight`.
    pub fn gather(&mut self, input: Buffer, rows: Vec<u32>, weight: Option<Buffer>, width: usize, output: Activations) {
        let (rows, gather) = (rows.len(), Some(self.program.add_words(rows)));
        self.push(Op::Norm(Norm { input, gather, weight, eps: self.eps, rows, width, output }));
    }

    /// Copies the rows of `input` to the listed rows of `output`. `u32::MAX` skips a row.
    pub fn scatter(&mut self, input: Buffer, width: usize, targets: Vec<u32>, output: Buffer) {
        let targets = self.program.add_words(targets);
        self.push(Op::Scatter(Scatter { input, width, targets, stride: width, offset: 0, output }));
    }

    pub fn project(&mut self, weights: Weights, input: Activations, output: Buffer) {
        self.project_into(weights, input, Destination::Set(output));
    }

    pub(super) fn project_into(&mut self, weights: Weights, input: Activations, destination: Destination) {
        let (output, accumulate) = (destination.buffer(), destination.accumulates());
        self.push(Op::MatMul(MatMul { weights, input, rows: self.rows, accumulate, output }));
    }

    /// Projects `input` by each matrix, into the first of `outputs`.
    pub(super) fn project_each(
        &mut self,
        matrices: impl DoubleEndedIterator<Item = Weights> + ExactSizeIterator,
        input: Activations,
        outputs: &[Buffer],
    ) {
        // The small ones are last. Started first, their few workgroups run beside the large ones and not after them.
        matrices.zip(outputs).rev().for_each(|(weights, &output)| self.project(weights, input, output));
    }

    /// Applies a formula to the batch's rows in `values`, in place.
    pub fn apply(&mut self, values: Buffer, width: usize, formula: Formula, operand: Option<Operand>) {
        self.push(Op::RowWise(RowWise { values, rows: self.rows, width, formula, operand }));
    }

    /// Multiplies rows of `width` in place.
    pub fn scale(&mut self, values: Buffer, width: usize, factor: f32) {
        if factor != 1.0 {
            self.apply(values, width, Formula::Sum { of_x: factor, of_y: 0.0 }, None);
        }
    }

    /// Gives rows of logits a soft cap, if there is one.
    pub fn cap(&mut self, logits: Buffer, width: usize, cap: Option<f32>) {
        if let Some(cap) = cap {
            self.apply(logits, width, Formula::SoftCap { cap }, None);
        }
    }

    /// `sum += factor * term`.
    pub(super) fn add(&mut self, sum: Buffer, factor: f32, term: Buffer) {
        let formula = Formula::Sum { of_x: 1.0, of_y: factor };
        self.apply(sum, self.hidden, formula, Some(Operand::rows(term, self.hidden)));
    }

    /// Takes finished rows to `destination`.
    pub(super) fn deliver(&mut self, values: Buffer, destination: Destination) {
        match destination {
            Destination::Set(output) => _ = self.copy(values, self.rows, self.hidden, floats(output)),
            Destination::Add(sum) => self.add(sum, 1.0, values),
        }
    }
}
