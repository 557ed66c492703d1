//! The first step of a round: how much to draft, the drafts, and how many of them to verify.

use std::time::Instant;

use super::policy::{Load, Plan, Prospects, spread, sum};
use super::{Decoder, DraftLen, Sequence};
use crate::Result;
use crate::draft::{Ask, Chain};
use crate::model::MAX_BLOCK;

/// A pair whose first drafts are right less often than one in this many is reported, once that many have been judged.
const LEAST_HIT_RATIO: u32 = 12;

/// Where drafts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// It takes time, so the policy decides when it runs.
    Drafter,
    /// The context. That is free, so under `auto` it is tried in every round.
    Copy,
}

/// One for each [`Source`].
#[derive(Clone, Debug, Default)]
pub(crate) struct BySource<T> {
    pub drafter: T,
    pub copy: T,
}

impl<T> BySource<T> {
    fn get(&self, source: Source) -> &T {
        if source == Source::Drafter { &self.drafter } else { &self.copy }
    }

    fn get_mut(&mut self, source: Source) -> &mut T {
        if source == Source::Drafter { &mut self.drafter } else { &mut self.copy }
    }
}

/// A chain that could be verified.
#[derive(Clone, Default)]
struct Offer {
    tokens: Vec<u32>,
    /// That each draft is accepted.
    chances: Vec<f32>,
}

impl Decoder {
    /// The most drafts in a round of a fixed length; 0 without a drafter.
    pub fn max_drafts(&self) -> usize {
        self.most_from(self.fixed_source())
    }

    fn fixed_source(&self) -> Source {
        if self.drafters.drafter.is_some() { Source::Drafter } else { Source::Copy }
    }

    fn most_from(&self, source: Source) -> usize {
        self.drafters.get(source).as_ref().map_or(0, |drafter| drafter.max_drafts())
    }

    pub(super) fn kind_of(&self, source: Source) -> Option<&'static str> {
        self.drafters.get(source).as_ref().map(|drafter| drafter.kind())
    }

    /// Appends drafts to the rows of these decoding sequences, at most `room` in all.
    pub(super) fn add_drafts(&mut self, sequences: &mut [&mut Sequence], room: usize) -> Result<()> {
        // A fixed length is drafted in full to the end, since a shorter block would give other drafts.
        let fixed_depth = |sequence: &&mut Sequence| match sequence.config.draft_len {
            DraftLen::Fixed(length) if sequence.room() > 0 => {
                let with_pages = self.model.capacity.positions - sequence.tokens.len();
                length.min(self.max_drafts()).min(sequence.penalties.most_drafts()).min(with_pages)
            }
            _ => 0,
        };
        let fixed = spread(sequences.iter().map(fixed_depth), room);
        let fixed_drafts = fixed.iter().sum();
        let load = Load { anchors: sequences.len(), fixed_drafts, room: room - fixed_drafts };
        let most = BySource { drafter: self.most_from(Source::Drafter), copy: self.most_from(Source::Copy) };
        let auto_depth = |sequence: &Sequence, most: usize| match sequence.config.draft_len {
            DraftLen::Auto => most.min(sequence.room()),
            DraftLen::Fixed(_) => 0,
        };
        let fixed_source = self.fixed_source();
        let fixed_from = |source, index: usize| if source == fixed_source { fixed[index] } else { 0 };

        let depth = |index: usize| auto_depth(sequences[index], most.copy) + fixed_from(Source::Copy, index);
        let depths: Vec<usize> = (0..sequences.len()).map(depth).collect();
        let (copied, _) = self.propose(Source::Copy, sequences, &depths, None)?;

        let prospects = sequences.iter().zip(&copied).map(|(sequence, copied)| Prospects {
            expected: sequence.acceptance.drafter.expected(auto_depth(sequence, most.drafter)),
            at_best: sequence.acceptance.drafter.at_best(auto_depth(sequence, most.drafter)),
            copied: copied.chances[..copied.chances.len().min(auto_depth(sequence, most.copy))].to_vec(),
        });
        let plan = self.policy.plan(load, &prospects.collect::<Vec<_>>());
        let depth = |index: usize| plan.depths[index] + fixed_from(Source::Drafter, index);
        let depths: Vec<usize> = (0..sequences.len()).map(depth).collect();
        let (drafted, seconds) = self.propose(Source::Drafter, sequences, &depths, Some(&plan))?;
        self.unsettled = sequences.iter().all(|it| it.config.draft_len == DraftLen::Auto).then_some((load, seconds));

        let better = drafted.into_iter().zip(copied).map(|(drafted, copied)| {
            let is_better = drafted.tokens.is_empty() || sum(&copied.chances) > sum(&drafted.chances);
            if is_better { (Source::Copy, copied) } else { (Source::Drafter, drafted) }
        });
        self.append_what_pays(sequences, better.collect(), load, &plan);
        Ok(())
    }

    /// Appends the whole offer at a fixed length, and under `auto` as much of it as pays for its rows.
    fn append_what_pays(&self, sequences: &mut [&mut Sequence], offers: Vec<(Source, Offer)>, load: Load, plan: &Plan) {
        let is_auto = |sequence: &Sequence| sequence.config.draft_len == DraftLen::Auto;
        let each = sequences.iter().zip(&offers);
        let chances = each.map(|(sequence, (_, offer))| if is_auto(sequence) { &offer.chances[..] } else { &[] });
        let lengths = self.policy.lengths(load, plan, &chances.collect::<Vec<_>>());
        for ((sequence, (source, offer)), length) in sequences.iter_mut().zip(offers).zip(lengths) {
            let length = if is_auto(sequence) { length } else { sequence.room() };
            sequence.rows.extend(offer.tokens.into_iter().take(length));
            sequence.source = Some(source).filter(|_| !sequence.drafts().is_empty());
        }
    }

    /// Asks one source for drafts, and returns each sequence's offer and the seconds that it took.
    fn propose(
        &mut self,
        source: Source,
        sequences: &mut [&mut Sequence],
        depths: &[usize],
        plan: Option<&Plan>,
    ) -> Result<(Vec<Offer>, f32)> {
        let mut offers = vec![Offer::default(); sequences.len()];
        let asked: Vec<usize> = (0..depths.len()).filter(|&index| depths[index] > 0).collect();
        let Some(drafter) = self.drafters.get_mut(source).as_mut().filter(|_| !asked.is_empty()) else {
            return Ok((offers, 0.0));
        };
        let may_stop = plan.filter(|plan| !plan.is_trial && drafter.is_stepwise() && self.waits_are_free);
        let has_backlog = asked.iter().any(|&index| sequences[index].state.guest_backlog().len() > MAX_BLOCK);
        let asks = sequences.iter_mut().zip(depths).filter(|(_, depth)| **depth > 0);
        let asks = asks.map(|(sequence, &depth)| match may_stop {
            Some(plan) if sequence.config.draft_len == DraftLen::Auto => {
                ask_while_it_pays(sequence, drafter.max_drafts(), plan.least_chance)
            }
            _ => sequence.ask(depth),
        });
        let mut asks: Vec<Ask> = asks.collect();
        let began = Instant::now();
        let chains = drafter.propose(&mut self.model, &mut self.devices, &mut asks)?;
        drop(asks);
        let time = began.elapsed().saturating_sub(self.take_rollback_time(sequences.iter_mut().map(|it| &mut **it)));

        let made: Vec<usize> = chains.iter().map(|chain| chain.tokens.len()).collect();
        let (depths, mut seconds) = (if may_stop.is_some() { &made } else { depths }, time.as_secs_f32());
        match source {
            Source::Drafter if has_backlog => seconds = self.policy.drafted_after_backlog(depths, seconds),
            Source::Drafter => self.policy.drafted(depths, seconds),
            Source::Copy => {}
        }
        for (index, chain) in asked.into_iter().zip(chains) {
            sequences[index].stats.draft_time += time;
            let acceptance = sequences[index].acceptance.get_mut(source);
            acceptance.proposed(&chain);
            offers[index] = Offer { chances: acceptance.chances(&chain), tokens: chain.tokens };
        }
        Ok((offers, seconds))
    }

    /// Tells the policy what the drafter has earned in the round that ends with these tokens.
    pub(super) fn settle(&mut self, sequences: &[Sequence], taken: &[Vec<u32>]) {
        let Some((load, seconds)) = self.unsettled.take().filter(|(load, _)| load.anchors > 0) else { return };
        let drafted = sequences.iter().zip(taken).filter(|(sequence, _)| sequence.source == Some(Source::Drafter));
        let verified = drafted.clone().map(|(sequence, _)| sequence.proposed).sum();
        let accepted = drafted.map(|(sequence, taken)| sequence.proposed_among(taken)).sum();
        self.policy.settle(load, seconds, verified, accepted);
    }

    /// Warns, once, of a network that loads but is almost never right.
    pub(super) fn watch_acceptance(&mut self, sequence: &mut Sequence) {
        let (judged, right) = std::mem::take(&mut sequence.acceptance.drafter.first_drafts);
        let Some(total) = self.first_drafts.as_mut().filter(|_| sequence.sampling.is_greedy()) else { return };
        *total = (total.0 + judged, total.1 + right);
        if total.1 >= LEAST_HIT_RATIO && total.1 * LEAST_HIT_RATIO >= total.0 {
            self.first_drafts = None;
        } else if total.0 >= LEAST_HIT_RATIO && total.1 * LEAST_HIT_RATIO < total.0 {
            tracing::warn!(
                "the drafter's first guess was right in {} of {} rounds, so it is not speeding anything up. The output is \
                 unaffected. Likely causes: the drafter was trained for another target or revision, the target is a \
                 fine-tune or quantised too far, the drafter's file has wrong tap layers, mask token or RoPE base, or the \
                 text is unlike any that the drafter was trained on",
                total.1,
                total.0
            );
            self.first_drafts = None;
        }
    }
}

/// Lets a stepwise drafter go on for as long as its confidence says that another draft pays.
fn ask_while_it_pays(sequence: &mut Sequence, most_drafts: usize, least_chance: f32) -> Ask<'_> {
    let (depth, acceptance) = (most_drafts.min(sequence.room()), sequence.acceptance.drafter.clone());
    let wants_more = move |chain: &Chain| acceptance.chance_after(chain) >= least_chance;
    Ask { wants_more: Some(Box::new(wants_more)), ..sequence.ask(depth) }
}
