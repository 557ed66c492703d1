//! Tensors under one prefix, by their names in either format.

use super::ledger::Ledger;
use super::tensors::Tensors;
use super::{Matrix, Projection};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    HuggingFace,
    Gguf,
}

/// A tensor's name or a setting's key: in a Hugging Face folder, and in GGUF.
pub(super) type Names<'a> = [&'a str; 2];

impl Format {
    pub fn pick<'a>(self, names: Names<'a>) -> &'a str {
        names[self as usize]
    }
}

pub(super) struct Scope<'a> {
    pub tensors: &'a mut Tensors,
    pub format: Format,
    pub prefix: String,
    pub hidden: usize,
    /// What the file leaves to be added to its norm weights.
    pub norm_offset: f32,
    /// Told of all that is taken through this scope. Whoever goes to `tensors` directly must tell it too.
    pub ledger: Ledger,
}

pub(super) const LAYERS: Names = ["layers", "blk"];

impl<'a> Scope<'a> {
    pub fn new(tensors: &'a mut Tensors, format: Format, prefix: &str, hidden: usize, norm_offset: f32) -> Self {
        Self { tensors, format, prefix: prefix.into(), hidden, norm_offset, ledger: Ledger::default() }
    }

    pub fn name(&self, names: Names) -> String {
        format!("{}{}", self.prefix, self.format.pick(names))
    }

    /// The name of a module's `weight` or `bias`.
    pub fn part(&self, module: Names, part: &str) -> String {
        format!("{}.{part}", self.name(module))
    }

    pub fn layer(&mut self, index: usize) -> Scope<'_> {
        let prefix = format!("{}.{index}.", self.name(LAYERS));
        let ledger = self.ledger.under(LAYERS.map(|layers| format!("{layers}.{index}.")));
        Scope { tensors: self.tensors, prefix, ledger, ..*self }
    }

    pub fn has(&self, names: Names) -> bool {
        self.tensors.contains(&self.name(names))
    }

    pub fn values(&mut self, names: Names, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.values(&self.name(names), shape).inspect(|values| self.ledger.values(names[1], shape, values))
    }

    pub fn matrix(&mut self, names: Names, rows: usize, cols: usize) -> Result<Matrix> {
        self.tensors.matrix(&self.name(names), rows, cols).inspect(|matrix| self.ledger.matrix(names, matrix))
    }

    pub fn norm(&mut self, names: Names, width: usize) -> Result<Vec<f32>> {
        let stored = self.tensors.values(&self.name(names), &[width])?;
        let weights: Vec<f32> = stored.iter().map(|weight| weight + self.norm_offset).collect();
        self.ledger.values(names[1], &[width], &weights);
        Ok(weights)
    }

    pub fn projection(&mut self, module: Names, rows: usize, cols: usize, has_bias: bool) -> Result<Projection> {
        let projection = Projection {
            matrix: self.tensors.matrix(&self.part(module, "weight"), rows, cols)?,
            bias: has_bias.then(|| self.tensors.values(&self.part(module, "bias"), &[rows])).transpose()?,
        };
        self.ledger.projection(module, &projection);
        Ok(projection)
    }
}

pub(super) const EMBEDDING: Names = ["embed_tokens.weight", "token_embd.weight"];
pub(super) const HEAD: Names = ["lm_head.weight", "output.weight"];
pub(super) const FINAL_NORM: Names = ["norm.weight", "output_norm.weight"];
