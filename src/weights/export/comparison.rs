//! Whether a GGUF file describes the network that it was written from.
//! GGUF has no key for some of what a config can say.

use crate::error::{Result, ensure};
use crate::weights::{AttentionWeights, LayerWeights, Rope, TargetWeights};

/// Settings pass through 32-bit floats, and RoPE's frequencies are computed from those.
const TOLERANCE: f32 = 1e-4;

/// Names the first thing in which `written` is another network than `source`.
pub(super) fn ensure_same_network(source: &TargetWeights, written: &TargetWeights) -> Result<()> {
    let whole = [
        ("the scale of its embedding", are_close(&[source.embedding_scale], &[written.embedding_scale])),
        ("the scale of its logits", are_close(&source.final_norm, &written.final_norm)),
        ("the cap on its logits", source.logit_cap == written.logit_cap),
        ("its layers", source.layers.len() == written.layers.len()),
    ];
    for (what, is_same) in whole {
        ensure!(is_same, Unsupported, "GGUF has no setting for {what}");
    }
    for (index, (source, written)) in source.layers.iter().zip(&written.layers).enumerate() {
        for (what, is_same) in of_layers(source, written) {
            ensure!(is_same, Unsupported, "GGUF has no setting for the {what} of its layer {index}");
        }
    }
    Ok(())
}

fn of_layers(source: &LayerWeights, written: &LayerWeights) -> Vec<(&'static str, bool)> {
    let activation =
        |it: &LayerWeights| (it.ffn.dense().map(|it| it.activation), it.ffn.experts().map(|it| it.activation));
    let mut all = vec![
        ("kind", source.attention().is_some() == written.attention().is_some()),
        ("activation", activation(source) == activation(written)),
        ("residual scale", source.ffn_frame.scale == written.ffn_frame.scale),
    ];
    if let Some((source, written)) = source.attention().zip(written.attention()) {
        all.extend([
            ("attention scale", are_close(&[source.shape.scale], &[written.shape.scale])),
            ("sliding window", source.shape.mask == written.shape.mask),
            ("RoPE", have_the_same_rope(source, written)),
        ]);
    }
    all
}

fn have_the_same_rope(source: &AttentionWeights, written: &AttentionWeights) -> bool {
    let scalars = |Rope { gain, temperature, .. }: &Rope| {
        [*gain, temperature.map_or(0.0, |it| it.slope as f32), temperature.map_or(0.0, |it| it.interval as f32)]
    };
    // Where queries are normed, the gain is in that norm.
    let norms = source.query_norm.iter().zip(&written.query_norm);
    are_close(&source.shape.rope.frequencies, &written.shape.rope.frequencies)
        && are_close(&scalars(&source.shape.rope), &scalars(&written.shape.rope))
        && norms.into_iter().all(|(source, written)| are_close(source, written))
}

/// A pair that stands still has the frequency 0 in one format, and next to 0 in the other.
fn are_close(first: &[f32], second: &[f32]) -> bool {
    first.len() == second.len() && first.iter().zip(second).all(|(a, b)| (a - b).abs() <= TOLERANCE * a.abs() + 1e-25)
}
