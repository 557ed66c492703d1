//! The sequences that a drafter rehearses its largest work on.

use super::Ask;
use crate::Result;
use crate::model::Model;
use crate::sampling::{Penalties, Sampling};

/// Calls `record` with a full sequence in every slot, each with the longest backlog: once for drafts that the device
/// chooses, and once for those that the host does.
pub(super) fn with_asks(
    model: &mut Model,
    depth: usize,
    mut record: impl FnMut(&mut Model, &mut [Ask]) -> Result<()>,
) -> Result<()> {
    let tokens = &vec![0; model.capacity.context];
    for sampling in &[Sampling::default(), Sampling { temperature: 1.0, top_k: 2, ..Sampling::default() }] {
        let penalties = &Penalties::new(sampling, &[]);
        let mut states = model.full_sequences(|_| 1, model.capacity.ring_rows);
        let asks = states.iter_mut().map(|state| Ask { state, tokens, sampling, penalties, depth });
        record(model, &mut asks.collect::<Vec<_>>())?;
    }
    Ok(())
}
