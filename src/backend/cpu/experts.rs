//! Choosing experts, and adding up their results.
//!
//! A routing buffer holds the [`Choice`]s of each row in turn.

use std::cell::Ref;

use bytemuck::{Pod, Zeroable};

use super::context::Context;
use super::rank::Best;
use super::rows::sigmoid;
use crate::Result;
use crate::backend::{Combine, MAX_RANKED, Route, Routing};
use crate::error::ensure;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Choice {
    pub expert: u32,
    weight: f32,
}

fn choice_count(Routing { rows, experts, chosen, .. }: Routing) -> Result<usize> {
    ensure!((1..=experts.min(MAX_RANKED)).contains(&chosen), Internal, "cannot choose {chosen} of {experts} experts");
    Ok(rows.saturating_mul(chosen))
}

pub(super) fn read_choices<'a>(cx: &'a Context, routing: Routing) -> Result<Ref<'a, [Choice]>> {
    let count = choice_count(routing)?;
    let choices = Ref::map(cx.read::<Choice>(routing.buffer)?, |all| &all[..count]);
    let are_routed = choices.iter().all(|choice| (choice.expert as usize) < routing.experts);
    ensure!(are_routed, Internal, "the rows have not been routed");
    Ok(choices)
}

pub(super) fn route(cx: &Context, op: &Route) -> Result<()> {
    let Routing { buffer, experts, chosen, .. } = op.routing;
    let choices = &mut cx.write::<Choice>(buffer)?[..choice_count(op.routing)?];
    let logits = &*cx.read::<f32>(op.logits)?;
    cx.pool.run_chunks(choices, chosen, 8 * logits.len(), &|row, choices, _| {
        let (logits, mut best) = (&logits[row * experts..][..experts], Best::new(chosen));
        logits.iter().zip(0..).for_each(|(&logit, expert)| best.offer(logit, expert));
        let largest = logits[best.ids()[0] as usize];
        for (choice, &expert) in choices.iter_mut().zip(best.ids()) {
            *choice = Choice { expert, weight: (logits[expert as usize] - largest).exp() };
        }
        let total: f32 = choices.iter().map(|choice| choice.weight).sum();
        choices.iter_mut().for_each(|choice| choice.weight /= total);
    })
}

pub(super) fn combine(cx: &Context, op: &Combine) -> Result<()> {
    let (chosen, width) = (op.routing.chosen, op.width);
    let choices = &*read_choices(cx, op.routing)?;
    let routed = &*cx.read::<f32>(op.routed)?;
    let shared = op.shared.map(|shared| cx.read::<f32>(shared.values)).transpose()?;
    let gates = op.shared.map(|shared| cx.read::<f32>(shared.gate)).transpose()?;
    let shared = shared.as_deref().zip(gates.as_deref());
    let output = &mut *cx.write::<f32>(op.output)?;
    cx.pool.run_chunks(output, width, routed.len() / 2, &|row, output, _| {
        if !op.accumulate {
            output.fill(0.0);
        }
        let mut add = |weight: f32, values: &[f32]| output.iter_mut().zip(values).for_each(|(y, x)| *y += weight * x);
        for choice in row * chosen..(row + 1) * chosen {
            add(choices[choice].weight, &routed[choice * width..]);
        }
        if let Some((values, gates)) = shared {
            add(sigmoid(gates[row]), &values[row * width..]);
        }
    })
}

/// A batch's choices sorted by expert, so that each chosen expert is read once.
pub(super) struct Groups<'a> {
    /// The experts that some row chose.
    experts: &'a [u32],
    /// For every expert, where its choices end.
    ends: &'a [u32],
    choices: &'a [u32],
}

impl<'a> Groups<'a> {
    pub fn words(routing: Routing) -> usize {
        2 * routing.experts + routing.rows * routing.chosen
    }

    pub fn new(cx: &Context, routing: Routing, workspace: &'a mut [u32]) -> Result<Self> {
        let choices = read_choices(cx, routing)?;
        let (experts, rest) = workspace.split_at_mut(routing.experts);
        let (ends, sorted) = rest.split_at_mut(routing.experts);
        ends.fill(0);
        for choice in &*choices {
            ends[choice.expert as usize] += 1;
        }
        let (mut used, mut start) = (0, 0);
        for (expert, end) in (0..).zip(&mut *ends) {
            let count = std::mem::replace(end, start);
            start += count;
            experts[used] = expert;
            used += usize::from(count > 0);
        }
        for (index, choice) in (0..).zip(&*choices) {
            let end = &mut ends[choice.expert as usize];
            sorted[*end as usize] = index;
            *end += 1;
        }
        Ok(Self { experts: &experts[..used], ends, choices: sorted })
    }

    pub fn len(&self) -> usize {
        self.experts.len()
    }

    /// An expert, and the `row * chosen + choice` of each choice of it.
    pub fn get(&self, group: usize) -> (usize, &[u32]) {
        let expert = self.experts[group] as usize;
        let start = expert.checked_sub(1).map_or(0, |before| self.ends[before]);
        (expert, &self.choices[start as usize..self.ends[expert] as usize])
    }
}
