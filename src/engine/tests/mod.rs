//! Tests that need to see inside the engine.

mod devices;
mod drafter;
mod faults;
mod mixed;
mod state;

use std::path::PathBuf;

use crate::backend::Side;
use crate::speculate::{Decoder, Sampling, Track};
use crate::{Backend, DraftLen, Engine, EngineBuilder, Rollback, SpeculativeConfig, diagnostics};

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

fn builder(backend: Backend, model: &str) -> EngineBuilder {
    diagnostics::validated(Engine::builder(fixture(model))).backend(backend).context(512).prefix_cache_bytes(0)
}

fn drafts(length: usize) -> SpeculativeConfig {
    SpeculativeConfig { draft_len: DraftLen::Fixed(length), rollback: Rollback::Replay }
}

/// A track in `slot` whose whole prompt goes in with the next round.
fn track(decoder: &Decoder, slot: usize, prompt: &[u32], limit: usize, config: SpeculativeConfig) -> Track {
    let mut track = Track::new(decoder.model.open(slot, true), prompt.to_vec(), limit, config, Sampling::default());
    track.prefill_rows = prompt.len();
    track
}

/// Runs one round, and returns the bits of the logits of the tokens taken.
fn round(decoder: &mut Decoder, tracks: &mut [&mut Track]) -> Vec<Vec<u32>> {
    let outcomes = decoder.verify(tracks).unwrap();
    assert!(outcomes.iter().all(|outcome| outcome.error.is_none()), "{outcomes:?}");
    let taken: Vec<Vec<u32>> =
        outcomes.iter().map(|outcome| outcome.tokens.iter().map(|token| token.id).collect()).collect();
    decoder.commit(tracks, &taken);
    let tokens = outcomes.into_iter().flat_map(|outcome| outcome.tokens);
    tokens.filter_map(|token| token.logits).map(bytemuck::cast_vec).collect()
}
