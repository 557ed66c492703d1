//! The way from a head whose rows are not yet the logits of the target's tokens.

use super::SIDE;
use crate::Result;
use crate::backend::{Buffer, Op, Program, Spread, Weights};
use crate::model::{Loader, Logits, Use};

pub(super) struct Spreader {
    /// Where the head's product goes.
    pub base: Buffer,
    /// For a reduced vocabulary: each of the target's tokens' row in the head, and the number of those tokens.
    places: Option<(Buffer, usize)>,
}

impl Spreader {
    pub fn load(loader: &mut Loader, head: Weights, tokens: Option<&[u32]>, vocabulary: usize) -> Result<Self> {
        let places = tokens.map(|tokens| {
            let mut places = vec![u32::MAX; vocabulary];
            (0..).zip(tokens).for_each(|(row, &token)| places[token as usize] = row);
            loader.constant(SIDE, bytemuck::cast_slice(&places)).map(|places| (places, vocabulary))
        });
        let places = places.transpose()?;
        Ok(Self { base: loader.buffer(SIDE, Use::Scratch, 1, loader.capacity.logit_rows * head.shape.rows)?, places })
    }

    pub fn vocabulary(&self, head: Weights) -> usize {
        self.places.map_or(head.shape.rows, |(_, vocabulary)| vocabulary)
    }

    /// Makes logits of these rows of `base`.
    pub fn record(&self, program: &mut Program, head: Weights, rows: Vec<u32>, bias: Option<Buffer>, logits: Logits) {
        let rows = program.add_words(rows);
        program.push(Op::Spread(Spread {
            base: self.base,
            bias,
            rows,
            width: head.shape.rows,
            places: self.places.map(|(places, _)| places),
            vocabulary: self.vocabulary(head),
            output: logits.buffer,
        }));
    }
}
