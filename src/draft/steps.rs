//! Drafting one token at a time, for all sequences together.
//!
//! Where the device can choose each draft, the id goes straight into the next step's embedding, and all steps are one
//! submission. Otherwise the host chooses, and waits once a step.

use std::cmp::Reverse;

use super::{Ask, Chain, choice};
use crate::Result;
use crate::backend::{Devices, Weights};
use crate::model::{Model, Tokens, TopKTicket};

/// A network that predicts one token a pass.
pub(super) trait Stepper {
    /// Records the pass that gives these sequences a row of logits each, for their draft number `index`. `previous`
    /// holds the token before that draft: the anchor, or the draft before.
    fn record_step(
        &self,
        model: &mut Model,
        asks: &mut [&mut Ask],
        index: usize,
        previous: Tokens,
        head: Weights,
    ) -> Result<()>;
}

pub(super) fn draft(
    stepper: &impl Stepper,
    model: &mut Model,
    devices: &mut Devices,
    asks: &mut [Ask],
    head: Weights,
) -> Result<Vec<Chain>> {
    let mut chains = vec![Chain::default(); asks.len()];
    let (mut open_chains, mut open_asks): (Vec<&mut Chain>, Vec<&mut Ask>) = {
        // Deepest first, so that the sequences still drafting are always the first rows of the step before.
        let mut pairs: Vec<_> = chains.iter_mut().zip(asks).collect();
        pairs.sort_by_key(|(_, ask)| Reverse(ask.depth));
        pairs.into_iter().unzip()
    };
    let on_device = open_asks.iter().all(|ask| choice::device_can_choose(ask) && ask.wants_more.is_none());
    while !open_asks.is_empty() {
        let tickets = if on_device {
            record_all(stepper, model, &mut open_asks, head)?
        } else {
            let last = |(chain, ask): (&&mut Chain, &&mut Ask)| chain.tokens.last().copied().unwrap_or(ask.anchor());
            let previous = Tokens::Listed(open_chains.iter().zip(&open_asks).map(last).collect());
            vec![record_one(stepper, model, &mut open_asks, open_chains[0].tokens.len(), previous, head)?]
        };
        let results = model.run(devices)?;
        for ticket in tickets {
            for ((chain, ask), candidates) in open_chains.iter_mut().zip(&open_asks).zip(ticket.candidates(results)) {
                choice::extend(chain, ask, candidates, head.shape.rows);
            }
        }
        let goes_on = |(chain, ask): &(&mut Chain, &mut Ask)| {
            chain.tokens.len() < ask.depth && ask.wants_more.as_ref().is_none_or(|wants_more| wants_more(chain))
        };
        (open_chains, open_asks) = open_chains.into_iter().zip(open_asks).filter(goes_on).unzip();
    }
    Ok(chains)
}

/// Records every step of these sequences, which must come deepest first.
pub(super) fn record_all(
    stepper: &impl Stepper,
    model: &mut Model,
    asks: &mut [&mut Ask],
    head: Weights,
) -> Result<Vec<TopKTicket>> {
    let steps = asks.first().map_or(0, |ask| ask.depth);
    let step = |index| {
        let previous = match index {
            0 => Tokens::Listed(asks.iter().map(|ask| ask.anchor()).collect()),
            _ => Tokens::Chosen(model.logits.best.ids),
        };
        let drafting = asks.partition_point(|ask| ask.depth > index);
        record_one(stepper, model, &mut asks[..drafting], index, previous, head)
    };
    (0..steps).map(step).collect()
}

fn record_one(
    stepper: &impl Stepper,
    model: &mut Model,
    asks: &mut [&mut Ask],
    index: usize,
    previous: Tokens,
    head: Weights,
) -> Result<TopKTicket> {
    stepper.record_step(model, asks, index, previous, head)?;
    let rows: Vec<_> = asks.iter().map(|ask| (&**ask, index)).collect();
    let logits = model.logits.narrowed(head.shape.rows);
    choice::penalize(&mut model.program, logits, &rows);
    Ok(choice::rank(&mut model.program, logits, &rows))
}
