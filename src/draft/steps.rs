//! Drafting one token at a time, for all sequences together.
//!
//! Where the device can choose each draft, the id goes straight into the next step's embedding, and all steps are one
//! submission. Otherwise the host chooses, and waits once a step. A step's other candidates become leaves of the tree.

use std::cmp::Reverse;

use super::head::Shortlist;
use super::{Ask, Tree, choice};
use crate::Result;
use crate::backend::{Devices, Results, Weights};
use crate::model::{Candidates, Model, Tokens, TopKTicket};

/// One pass of a [`Stepper`].
pub(super) struct Step<'a> {
    /// Of the draft that it makes, within its chain.
    pub index: usize,
    /// Each sequence's token before that draft: the anchor, or the draft before.
    pub previous: Tokens,
    pub head: &'a Shortlist<'a>,
}

/// A network that predicts one token a pass.
pub(super) trait Stepper {
    /// Records the pass that gives these sequences a row of logits each.
    fn record_step(&self, model: &mut Model, asks: &mut [&mut Ask], step: Step) -> Result<()>;

    /// The length of those rows.
    fn vocabulary(&self, head: Weights) -> usize {
        head.shape.rows
    }

    /// A better confidence in the draft after `chain` than its probability. `results` are those of its step.
    fn confidence(&self, _results: &Results, _ask: &Ask, _chain: &Tree) -> Option<f32> {
        None
    }
}

/// A chain in the making, with the candidates of each step.
#[derive(Clone, Default)]
struct Steps {
    chain: Tree,
    candidates: Vec<Candidates>,
}

impl Steps {
    fn into_tree(self, ask: &Ask) -> Tree {
        let Self { chain: mut tree, candidates } = self;
        let trunk: Vec<u32> = tree.tokens().collect();
        tree.branch_out(ask.branches, |path| match candidates.get(path.len()) {
            Some(candidates) if trunk.starts_with(path) => choice::options(ask, path, candidates),
            _ => Vec::new(),
        });
        tree
    }
}

pub(super) fn draft(
    stepper: &impl Stepper,
    model: &mut Model,
    devices: &mut Devices,
    asks: &mut [Ask],
    head: &Shortlist,
) -> Result<Vec<Tree>> {
    let mut all = vec![Steps::default(); asks.len()];
    let (mut open, mut open_asks): (Vec<&mut Steps>, Vec<&mut Ask>) = {
        // Deepest first, so that the sequences still drafting are always the first rows of the step before.
        let mut pairs: Vec<_> = all.iter_mut().zip(&mut *asks).collect();
        pairs.sort_by_key(|(_, ask)| Reverse(ask.depth));
        pairs.into_iter().unzip()
    };
    let on_device = open_asks.iter().all(|ask| choice::device_can_choose(ask) && ask.wants_more.is_none());
    while !open_asks.is_empty() {
        let tickets = if on_device {
            record_all(stepper, model, &mut open_asks, head)?
        } else {
            let last = |(steps, ask): (&&mut Steps, &&mut Ask)| steps.chain.tokens().last().unwrap_or(ask.anchor());
            let previous = Tokens::Listed(open.iter().zip(&open_asks).map(last).collect());
            let step = Step { index: open[0].chain.len(), previous, head };
            vec![record_one(stepper, model, &mut open_asks, step, false)?]
        };
        let results = model.run(devices)?;
        for ticket in tickets {
            for ((steps, ask), candidates) in open.iter_mut().zip(&open_asks).zip(ticket.candidates(results)) {
                let confidence = stepper.confidence(results, ask, &steps.chain);
                let (token, probability) =
                    choice::choose(&steps.chain, ask, &candidates, stepper.vocabulary(head.whole()));
                steps.chain.push(token, confidence.unwrap_or(probability));
                steps.candidates.push(candidates);
            }
        }
        let goes_on = |(steps, ask): &(&mut Steps, &mut Ask)| {
            steps.chain.len() < ask.depth && ask.wants_more.as_ref().is_none_or(|wants_more| wants_more(&steps.chain))
        };
        (open, open_asks) = open.into_iter().zip(open_asks).filter(goes_on).unzip();
    }
    Ok(all.into_iter().zip(asks).map(|(steps, ask)| steps.into_tree(ask)).collect())
}

/// For a stepper that carries a hidden state: the entry in which each sequence has it before step `index`, and the spare
/// entry that takes it afterwards.
pub(super) fn state_entries(model: &Model, asks: &[&mut Ask], index: usize) -> (Vec<u32>, Vec<u32>) {
    let entries = |ask: &&mut Ask| {
        let spare = model.capacity.spare_state(ask.state.slot());
        (if index == 0 { ask.state.slot() as u32 } else { spare }, spare)
    };
    asks.iter().map(entries).unzip()
}

/// Records every step of these sequences, which must come deepest first.
pub(super) fn record_all(
    stepper: &impl Stepper,
    model: &mut Model,
    asks: &mut [&mut Ask],
    head: &Shortlist,
) -> Result<Vec<TopKTicket>> {
    let steps = asks.first().map_or(0, |ask| ask.depth);
    let step = |index| {
        let previous = match index {
            0 => Tokens::Listed(asks.iter().map(|ask| ask.anchor()).collect()),
            _ => Tokens::Chosen(model.logits.best.ids),
        };
        let drafting = asks.partition_point(|ask| ask.depth > index);
        record_one(stepper, model, &mut asks[..drafting], Step { index, previous, head }, index + 1 < steps)
    };
    (0..steps).map(step).collect()
}

fn record_one(
    stepper: &impl Stepper,
    model: &mut Model,
    asks: &mut [&mut Ask],
    step: Step,
    feeds_next: bool,
) -> Result<TopKTicket> {
    let Step { index, head, .. } = step;
    stepper.record_step(model, asks, step)?;
    let rows: Vec<_> = asks.iter().map(|ask| (&**ask, index)).collect();
    let logits = model.logits.narrowed(stepper.vocabulary(head.whole()));
    choice::penalize(&mut model.program, logits, &rows);
    Ok(choice::rank(&mut model.program, logits, &rows, feeds_next))
}
