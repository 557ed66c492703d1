//! The sequences that a drafter records work on that is not meant to run.

use super::head::Head;
use super::steps::{self, Stepper};
use super::{Ask, MAX_DRAFTS, Proposer};
use crate::Result;
use crate::model::{Model, SequenceState};
use crate::sampling::{Penalties, Sampling};

/// Calls `record` with a full sequence in every slot, each with this `backlog`: once for drafts that the device
/// chooses, and once for those that the host does, with branches.
pub(super) fn with_backlog(
    model: &mut Model,
    backlog: usize,
    mut record: impl FnMut(&mut Model, &mut [Ask]) -> Result<()>,
) -> Result<()> {
    let tokens = &vec![0; model.capacity.context];
    for sampling in &[Sampling::default(), Sampling { temperature: 1.0, top_k: 2, ..Sampling::default() }] {
        let penalties = &Penalties::new(sampling, &[]);
        let mut states = model.full_sequences(|_| 1, backlog);
        let asks = states.iter_mut().map(|state| Ask {
            state,
            tokens,
            sampling,
            penalties,
            depth: MAX_DRAFTS,
            branches: sampling.top_k,
            wants_more: None,
        });
        record(model, &mut asks.collect::<Vec<_>>())?;
    }
    Ok(())
}

/// Records all steps of a round with each of the head's shortlists.
pub(super) fn in_steps(drafter: &impl Stepper, model: &mut Model, head: &Head, backlog: usize) -> Result<()> {
    with_backlog(model, backlog, |model, asks| {
        let (shortlists, mut asks) = (head.all(&mut model.program, asks.len()), asks.iter_mut().collect::<Vec<_>>());
        shortlists.iter().try_for_each(|head| steps::record_all(drafter, model, &mut asks, head).map(drop))
    })
}

/// Records how a drafter takes in the backlog of `state`, whose tokens are all 0.
pub(crate) fn record_catch_up(drafter: &mut dyn Proposer, model: &mut Model, state: &mut SequenceState) -> Result<()> {
    let (tokens, sampling) = (&vec![0; state.position() + 1], &Sampling::default());
    let penalties = &Penalties::new(sampling, &[]);
    drafter.catch_up(model, &mut [Ask { state, tokens, sampling, penalties, depth: 0, branches: 0, wants_more: None }])
}
