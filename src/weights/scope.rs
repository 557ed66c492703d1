//! Tensors under one prefix, by their names in either format.

use super::tensors::Tensors;
use super::{Matrix, Projection};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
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
}

impl Scope<'_> {
    pub fn name(&self, names: Names) -> String {
        format!("{}{}", self.prefix, self.format.pick(names))
    }

    /// The name of a module's `weight` or `bias`.
    pub fn part(&self, module: Names, part: &str) -> String {
        format!("{}.{part}", self.name(module))
    }

    pub fn layer(&mut self, index: usize) -> Scope<'_> {
        let prefix = format!("{}.{index}.", self.name(["layers", "blk"]));
        Scope { tensors: self.tensors, prefix, ..*self }
    }

    pub fn has(&self, names: Names) -> bool {
        self.tensors.contains(&self.name(names))
    }

    pub fn values(&mut self, names: Names, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.values(&self.name(names), shape)
    }

    pub fn matrix(&mut self, names: Names, rows: usize, cols: usize) -> Result<Matrix> {
        self.tensors.matrix(&self.name(names), rows, cols)
    }

    pub fn norm(&mut self, names: Names, width: usize) -> Result<Vec<f32>> {
        Ok(self.values(names, &[width])?.iter().map(|weight| weight + self.norm_offset).collect())
    }

    pub fn projection(&mut self, module: Names, rows: usize, cols: usize, has_bias: bool) -> Result<Projection> {
        Ok(Projection {
            matrix: self.tensors.matrix(&self.part(module, "weight"), rows, cols)?,
            bias: has_bias.then(|| self.tensors.values(&self.part(module, "bias"), &[rows])).transpose()?,
        })
    }
}

pub(super) const EMBEDDING: Names = ["embed_tokens.weight", "token_embd.weight"];
pub(super) const HEAD: Names = ["lm_head.weight", "output.weight"];
pub(super) const FINAL_NORM: Names = ["norm.weight", "output_norm.weight"];
