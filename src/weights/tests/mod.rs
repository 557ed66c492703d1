//! Tests edit copies of the fixtures, and compare what loads with what the plain file gives.

mod arbitrary;
mod blocks;
mod copies;
mod drafters;
mod edit;
mod export;
mod families;
mod fp8;
mod grown;
#[cfg(feature = "hub")]
mod hub;
mod kept;
mod layouts;
mod lora;
mod merged;
mod mtp;
mod pairing;
mod paths;
mod published;
mod quantize;
mod refusals;
mod speculators;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::*;
use crate::error::{ErrorKind, Result};
use crate::fixtures::fixture;

fn source(path: impl AsRef<Path>) -> Source {
    Source::Path(path.as_ref().into())
}

fn quiet(_: &str, _: u64, _: u64) {}

fn target(path: impl AsRef<Path>) -> TargetWeights {
    open_target(&source(&path), &quiet).unwrap()
}

fn drafter(path: impl AsRef<Path>) -> DrafterWeights {
    open_any(&source(&path), &quiet).and_then(Opened::drafter).unwrap()
}

/// The message of a load error about `path`, without the path.
fn cause<T>(path: impl AsRef<Path>, result: Result<T>) -> String {
    let error = result.err().expect("it should be refused");
    let is_unsupported = error.kind() == ErrorKind::Unsupported;
    assert!(is_unsupported || error.kind() == ErrorKind::Load && !error.to_string().contains("supported"), "{error:?}");
    error.to_string().strip_prefix(&format!("{}: ", path.as_ref().display())).expect("it should name the path").into()
}

fn refusal(path: impl AsRef<Path>) -> String {
    cause(&path, open_any(&source(&path), &quiet))
}

/// Lines for a snapshot: each case, and its message.
#[derive(Default)]
struct Report(String);

impl Report {
    fn add(&mut self, case: impl std::fmt::Display, message: String) {
        self.0 += &format!("{case}\n    {message}\n");
    }
}

fn values(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows * matrix.cols];
    values.chunks_mut(matrix.cols).enumerate().for_each(|(row, out)| matrix.dequantize_row(row, out));
    values
}

fn hash(values: &[f32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytemuck::cast_slice::<f32, u8>(values).hash(&mut hasher);
    hasher.finish()
}

fn matrix_lines(matrices: Vec<&Matrix>) -> impl Iterator<Item = String> {
    matrices.into_iter().map(|it| format!("{} {}x{} {}", it.dtype, it.rows, it.cols, hash(&values(it))))
}

/// The shape of the first attention layer.
fn attention_of(layers: &[LayerWeights]) -> AttentionShape {
    layers.iter().find_map(LayerWeights::attention).unwrap().shape.clone()
}

fn masks(layers: &[LayerWeights]) -> Vec<(Option<usize>, bool)> {
    layers.iter().map(|layer| layer.attention().unwrap().shape.mask).map(|mask| (mask.window, mask.causal)).collect()
}

fn layer_line(layer: &LayerWeights) -> String {
    // Only the dialect of `speculators` anchors its windows.
    let unanchored = |it: &AttentionShape| AttentionShape { mask: Mask { anchored: false, ..it.mask }, ..it.clone() };
    let mixer = (layer.attention().map(|it| unanchored(&it.shape)), layer.delta_net().map(|it| it.shape));
    let convs = [&layer.mixer_frame, &layer.ffn_frame].map(|it| it.conv.as_ref().map(|it| (it.taps, it.group_size)));
    let vectors: Vec<u64> = layer.vectors().into_iter().map(hash).collect();
    format!("{:?}", (mixer, layer.ffn.experts().map(|it| it.chosen), convs, vectors))
}

/// Everything that decides what a target computes, a line for each part.
fn digest(it: &TargetWeights) -> Vec<String> {
    let shape =
        (it.architecture, it.hidden, it.max_context, it.norm_eps, it.embedding_scale, it.logit_cap, &it.final_norm);
    let layers = it.layers.iter().map(layer_line);
    [format!("{shape:?}")].into_iter().chain(layers).chain(matrix_lines(it.matrices())).collect()
}

/// Everything that decides what a drafter computes.
fn drafter_digest(it: &DrafterWeights) -> Vec<String> {
    let shape = (it.hidden, it.norm_eps, it.scales, it.block_size, it.mask_token, &it.taps);
    let shape = (shape, it.from_anchor, &it.tokens, it.confidence.as_ref().map(|it| (hash(&it.of_previous), it.bias)));
    let rest = (hash(&it.fusion_norm), hash(&it.final_norm), it.selector.as_ref().map(|it| it.candidates));
    let layers = it.layers.iter().map(layer_line);
    [format!("{shape:?} {rest:?}")].into_iter().chain(layers).chain(matrix_lines(it.matrices())).collect()
}
