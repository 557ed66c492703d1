//! Tests that need to see inside the engine.

mod choice;
mod devices;
mod drafter;
mod faults;
#[cfg(feature = "images")]
mod images;
mod mixed;
mod shortlists;
mod state;
mod trees;

use crate::backend::Side;
use crate::draft::{Brief, Scope};
use crate::fixtures::fixture;
use crate::sampling::Sampling;
use crate::speculate::{Decoder, Sequence, accept};
use crate::{Backend, DraftLen, Engine, EngineBuilder, Rollback, SpeculativeConfig, diagnostics};

fn builder(backend: Backend, model: &str) -> EngineBuilder {
    diagnostics::validated(Engine::builder(fixture(model))).backend(backend).context(512).prefix_cache_bytes(0)
}

fn drafts(length: usize) -> SpeculativeConfig {
    SpeculativeConfig { draft_len: DraftLen::Fixed(length), rollback: Rollback::Replay }
}

fn cached() -> Brief {
    Brief { scope: Some(Scope::of(None)), ..Brief::default() }
}

/// A sequence in `slot` whose whole prompt goes in with the next round.
fn sequence(decoder: &mut Decoder, slot: usize, prompt: &[u32], limit: usize, config: SpeculativeConfig) -> Sequence {
    let mut sequence =
        decoder.open(slot, (prompt.to_vec(), Default::default()), limit, (config, Sampling::default()), &cached());
    sequence.prefill_rows = prompt.len();
    sequence
}

/// Runs one round, and returns the bits of the logits of the tokens taken.
fn round(decoder: &mut Decoder, sequences: &mut [Sequence]) -> Vec<Vec<u32>> {
    decoder.draft(sequences).unwrap();
    let verdicts = decoder.verify(sequences).unwrap();
    let outcomes: Vec<_> = sequences.iter().zip(verdicts).map(|(sequence, own)| accept(sequence, own)).collect();
    assert!(outcomes.iter().all(|outcome| outcome.error.is_none()), "{outcomes:?}");
    let taken: Vec<Vec<u32>> =
        outcomes.iter().map(|outcome| outcome.tokens.iter().map(|token| token.id).collect()).collect();
    decoder.commit(sequences, &taken);
    let tokens = outcomes.into_iter().flat_map(|outcome| outcome.tokens);
    tokens.filter_map(|token| token.logits).map(bytemuck::cast_vec).collect()
}
