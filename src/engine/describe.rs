//! A model's shapes and tensor types.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::weights::{self, DType, DownloadScope, FfnWeights, LayerWeights, Matrix, Opened};
use crate::{EngineBuilder, Progress, Result};

impl EngineBuilder {
    /// The shapes and tensor types in the model's files, as a JSON object whose `kind` is `target` or `drafter`: a
    /// drafter's files may be named as the model here. No weights are loaded or downloaded. Later releases may add fields.
    ///
    /// ```
    /// let description = redraft::Engine::demo().describe()?;
    /// assert!(description["kind"] == "target" && description["vocabulary"] == 768);
    /// # Ok::<(), redraft::Error>(())
    /// ```
    pub fn describe(&self) -> Result<Value> {
        let report = |file: &str, done, total| (self.progress)(Progress::of_download(file, done, total));
        weights::open_any(&self.model.reaching(DownloadScope::Headers), &report).map(description)
    }
}

fn description(opened: Opened) -> Value {
    match opened {
        Opened::Target(target) => {
            let recurrent = target.layers.iter().filter(|layer| layer.delta_net().is_some()).count();
            let ffn = target.layers.first().map(|layer| match &layer.ffn {
                FfnWeights::Dense(ffn) => json!({ "width": ffn.gate.rows }),
                FfnWeights::Experts(ffn) => json!({
                    "experts": ffn.gate.len(), "chosen": ffn.chosen,
                    "width": ffn.gate[0].rows, "shared_width": ffn.shared.as_ref().map_or(0, |shared| shared.ffn.gate.rows),
                }),
            });
            let delta = target.layers.iter().find_map(|layer| Some(layer.delta_net()?.shape)).map(|shape| {
                json!({
                    "layers": recurrent, "key_heads": shape.key_heads,
                    "value_heads": shape.value_heads, "head_dim": shape.head_dim,
                })
            });
            let mut description = json!({
                "kind": "target", "name": target.name, "architecture": target.architecture,
                "layers": target.layers.len(), "hidden": target.hidden, "vocabulary": target.embedding.rows,
                "max_context": target.max_context, "tied_head": target.head.is_none(),
                "attention": attention(&target.layers),
                "delta_net": delta, "ffn": ffn, "tensor_types": tensor_types(&target.matrices()),
            });
            if let Some(window) = windows(&target.layers).next() {
                description["sliding_layers"] = windows(&target.layers).count().into();
                description["window"] = window.into();
                let is_full =
                    |layer: &&LayerWeights| layer.attention().is_some_and(|it| it.shape.mask.window.is_none());
                description["full_attention"] = attention(target.layers.iter().filter(is_full)).into();
            }
            if let Some(head) = target.mtp {
                description["mtp_head"] = head.map_or_else(|error| error.to_string().into(), |_| true.into());
            }
            description
        }
        Opened::Mtp(head) => json!({
            "kind": "drafter", "name": head.name, "architecture": "mtp", "layers": 1, "hidden": head.fusion.rows,
            "attention": attention([&head.layer]), "tensor_types": tensor_types(&head.matrices()),
        }),
        Opened::Assistant(assistant) => json!({
            "kind": "drafter", "name": assistant.name, "architecture": "assistant", "layers": assistant.layers.len(),
            "hidden": assistant.fusion.rows, "attention": attention(&assistant.layers),
            "tensor_types": tensor_types(&assistant.matrices()),
        }),
        Opened::Drafter(drafter) => json!({
            "kind": "drafter", "name": drafter.name, "dialect": drafter.dialect,
            "architecture": if drafter.is_dspark() { "dspark" } else if drafter.selector.is_some() { "dflash2" } else { "dflash" },
            "reduced_vocabulary": drafter.tokens.as_ref().map(Vec::len),
            "layers": drafter.layers.len(), "hidden": drafter.hidden, "block_size": drafter.block_size,
            "taps": drafter.taps, "mask_token": drafter.mask_token,
            "sliding_layers": windows(&drafter.layers).count(),
            "window": windows(&drafter.layers).next(),
            "attention": attention(&drafter.layers),
            "ffn": drafter.layers.first().and_then(|layer| layer.ffn.dense()).map(|ffn| json!({ "width": ffn.gate.rows })),
            "tensor_types": tensor_types(&drafter.matrices()),
        }),
    }
}

/// The number of attention layers, and the shape of the first.
fn attention<'a>(layers: impl IntoIterator<Item = &'a LayerWeights>) -> Option<Value> {
    let mut shapes = layers.into_iter().filter_map(|layer| Some(&layer.attention()?.shape));
    let shape = shapes.next()?;
    Some(json!({
        "layers": 1 + shapes.count(), "heads": shape.heads, "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim, "rotated": 2 * shape.rope.frequencies.len(),
    }))
}

fn windows(layers: &[LayerWeights]) -> impl Iterator<Item = usize> {
    layers.iter().filter_map(|layer| layer.attention()?.shape.mask.window)
}

fn tensor_types(matrices: &[&Matrix]) -> Value {
    let mut types = BTreeMap::<DType, [usize; 3]>::new();
    for matrix in matrices {
        let [count, weights, bytes] = types.entry(matrix.dtype).or_default();
        *count += 1;
        *weights += matrix.rows * matrix.cols;
        *bytes += matrix.rows * matrix.dtype.row_bytes(matrix.cols);
    }
    let entry = |(dtype, [count, weights, bytes]): (DType, [usize; 3])| {
        (dtype.to_string(), json!({ "matrices": count, "weights": weights, "bytes": bytes }))
    };
    Value::Object(types.into_iter().map(entry).collect())
}
