//! Qwen3.5's vision tower, from a Hugging Face folder or llama.cpp's `mmproj` file.
//!
//! `source.rs` finds the files, `read.rs` takes the tensors, `padding.rs` widens them for the kernels, and
//! `preprocessing.rs` turns pixels into the tower's input.

mod padding;
mod preprocessing;
mod read;
mod source;

use super::Projection;
pub(crate) use preprocessing::{Grid, IMAGE_TOKENS, PATCHES_PER_TOKEN, Preprocessing};
pub(crate) use source::TowerSource;
#[cfg(feature = "hub")]
pub(super) use source::is_mmproj;

/// Every row, and every head within one, has zeros after it up to a multiple of 32.
pub(crate) struct TowerWeights {
    /// A hash of the weights and the settings.
    pub fingerprint: u128,
    pub preprocessing: Preprocessing,
    /// The widths of the residual stream and of a head, without their padding.
    pub hidden: usize,
    pub head_dim: usize,
    pub heads: usize,
    pub norm_eps: f32,
    pub rope_base: f64,
    /// From a patch's pixels. The file has a matrix for each of two frames, and an image is both, so this is their sum.
    pub patch: Projection,
    pub positions: PositionTable,
    pub layers: Vec<TowerLayerWeights>,
    /// Its norm takes each patch, and its matrices those of a token side by side.
    pub merger: MlpWeights,
}

pub(crate) struct TowerLayerWeights {
    pub norm: LayerNormWeights,
    pub query_key_value: [Projection; 3],
    pub output: Projection,
    pub mlp: MlpWeights,
}

pub(crate) struct MlpWeights {
    pub norm: LayerNormWeights,
    pub up: Projection,
    pub down: Projection,
}

pub(crate) struct LayerNormWeights {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

/// Learnt embeddings for a square of places, which is stretched over each image.
pub(crate) struct PositionTable {
    side: usize,
    /// `[side, side, padded hidden]`.
    values: Vec<f32>,
}

impl PositionTable {
    /// The embedding of the patch at `place` among so many `patches`, both as row and column. It is bilinear, and the
    /// corners of the image lie on those of the square.
    pub fn embedding(&self, place: [usize; 2], patches: [usize; 2]) -> impl Iterator<Item = f32> {
        let (side, width) = (self.side, self.values.len() / self.side.pow(2));
        let [rows, cols] = [0, 1].map(|axis| {
            let at = (place[axis] * (side - 1)) as f32 / (patches[axis] - 1) as f32;
            [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
        });
        let corners = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(row, col)| {
            let ((row, of_row), (col, of_col)) = (rows[row], cols[col]);
            (&self.values[(row * side + col) * width..][..width], of_row * of_col)
        });
        (0..width).map(move |element| corners.iter().map(|(values, share)| values[element] * share).sum())
    }
}

impl TowerWeights {
    /// Radians per patch. The first half of a head's pairs turn with the row by these, and the others with the column.
    pub fn frequencies(&self) -> Vec<f32> {
        let pairs = self.head_dim / 4;
        (0..pairs).map(|pair| self.rope_base.powf(-(pair as f64) / pairs as f64) as f32).collect()
    }
}
