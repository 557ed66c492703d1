//! The first step of a round: how much to draft, the drafts, and how many of them to verify.

use std::time::Instant;

use super::offer::Offer;
use super::policy::{Load, Plan, Prospects, spread};
use super::{Decoder, DraftLen, Sequence};
use crate::Result;
use crate::draft::{Ask, Tree, WIDTH};
use crate::model::MAX_BLOCK;

/// The least likely node of a tree of n has a chance of about this, divided by n.
const LEAST_SHARE: f32 = 0.5;

/// Where drafts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Guesser {
    /// The drafter takes time, so the policy decides when it runs.
    Drafter,
    /// Copying from the context is free, so under `auto` it is tried in every round.
    Copy,
}

/// One for each [`Guesser`].
#[derive(Clone, Debug, Default)]
pub(crate) struct ByGuesser<T> {
    pub drafter: T,
    pub copy: T,
}

impl<T> ByGuesser<T> {
    fn get(&self, guesser: Guesser) -> &T {
        if guesser == Guesser::Drafter { &self.drafter } else { &self.copy }
    }

    fn get_mut(&mut self, guesser: Guesser) -> &mut T {
        if guesser == Guesser::Drafter { &mut self.drafter } else { &mut self.copy }
    }
}

/// What one sequence asks of a guesser.
#[derive(Clone, Copy, Default)]
struct Wish {
    depth: usize,
    branches: usize,
}

impl Decoder {
    /// The most drafts in a chain of a fixed length; 0 without a drafter.
    pub fn max_drafts(&self) -> usize {
        self.most_from(self.fixed_guesser())
    }

    pub fn max_tree_drafts(&self) -> usize {
        if self.max_drafts() > 0 { self.model.capacity.tree_rows - 1 } else { 0 }
    }

    fn deepest_from(&self, guesser: Guesser) -> usize {
        self.drafters.get(guesser).as_ref().map_or(0, |drafter| drafter.max_depth())
    }

    fn fixed_guesser(&self) -> Guesser {
        if self.drafters.drafter.is_some() { Guesser::Drafter } else { Guesser::Copy }
    }

    fn most_from(&self, guesser: Guesser) -> usize {
        self.drafters.get(guesser).as_ref().map_or(0, |drafter| drafter.max_drafts())
    }

    pub(super) fn kind_of(&self, guesser: Guesser) -> Option<&'static str> {
        self.drafters.get(guesser).as_ref().map(|drafter| drafter.kind())
    }

    /// Appends drafts to the rows of these decoding sequences, at most `room` in all.
    pub(super) fn add_drafts(&mut self, sequences: &mut [&mut Sequence], room: usize) -> Result<()> {
        let capacity = self.model.capacity;
        let fixed = self.fixed_sizes(sequences, room);
        let fixed_drafts = fixed.iter().sum();
        let load = Load { anchors: sequences.len(), fixed_drafts, room: room - fixed_drafts };
        let auto_depth = |sequence: &Sequence, most: usize| match sequence.is_auto() {
            true => most.min(sequence.room()).min(sequence.most_drafts(&capacity)),
            false => 0,
        };

        let to_copy = |(sequence, &fixed): (&&mut Sequence, &usize)| match sequence.config.draft_len {
            DraftLen::Auto => auto_depth(sequence, load.room),
            DraftLen::Fixed(_) if self.fixed_guesser() != Guesser::Copy => 0,
            _ => fixed,
        };
        let wishes: Vec<_> =
            sequences.iter().zip(&fixed).map(to_copy).map(|depth| Wish { depth, branches: 0 }).collect();
        let (copied, _) = self.propose(Guesser::Copy, sequences, &wishes, None)?;

        let most = self.most_from(Guesser::Drafter);
        let prospects = sequences.iter().zip(&copied).map(|(sequence, copied)| Prospects {
            expected: sequence.acceptance.drafter.expected(auto_depth(sequence, most)),
            at_best: sequence.acceptance.drafter.at_best(auto_depth(sequence, most)),
            copied: if sequence.is_auto() { copied.chances() } else { Vec::new() },
            needs_evidence: self.probation.needs_evidence() && is_fair_test(sequence),
        });
        let plan = self.policy.plan(load, &prospects.collect::<Vec<_>>());
        if plan.is_probe {
            self.probation.count_probe();
        }
        let wish = |index: usize| match (sequences[index].config.draft_len, fixed[index]) {
            (DraftLen::Auto, _) => {
                let branches = if self.auto_trees && !plan.is_trial { load.room } else { 0 };
                Wish { depth: plan.depths[index], branches: branches.min(sequences[index].most_drafts(&capacity)) }
            }
            (DraftLen::Fixed(_), depth) => Wish { depth, branches: 0 },
            (DraftLen::Tree(_), size) => Wish { depth: size.min(self.deepest_from(Guesser::Drafter)), branches: size },
        };
        let wishes: Vec<_> = (0..sequences.len()).map(wish).collect();
        let (drafted, seconds) = self.propose(Guesser::Drafter, sequences, &wishes, Some(&plan))?;
        self.unsettled = sequences.iter().all(|sequence| sequence.is_auto()).then_some((load, seconds));

        let combine = |((mut drafted, copied), wish): ((Offer, Offer), &Wish)| {
            if wish.branches > 0 {
                drafted.graft(&copied);
            } else if drafted.is_empty() || copied.worth() > drafted.worth() {
                return copied;
            }
            drafted
        };
        let offers: Vec<_> = drafted.into_iter().zip(copied).zip(&wishes).map(combine).collect();
        self.append_what_pays(sequences, &offers, &fixed, (load, &plan));
        Ok(())
    }

    /// The drafts that each sequence gets whatever they cost. Chains come first. Trees leave `auto` a block each.
    fn fixed_sizes(&self, sequences: &[&mut Sequence], room: usize) -> Vec<usize> {
        let shares = |wish: &dyn Fn(DraftLen) -> usize, room| {
            spread(sequences.iter().map(|it| wish(it.config.draft_len).min(it.most_drafts(&self.model.capacity))), room)
        };
        // A fixed length is drafted in full to the end, since a shorter block would give other drafts.
        let chains = shares(
            &|length| if let DraftLen::Fixed(drafts) = length { drafts.min(self.max_drafts()) } else { 0 },
            room,
        );
        let wish = |length| match length {
            DraftLen::Fixed(_) => 0,
            DraftLen::Tree(size) => size.min(self.max_tree_drafts()),
            DraftLen::Auto => MAX_BLOCK - 1,
        };
        let others = shares(&wish, room - chains.iter().sum::<usize>());
        (0..sequences.len()).map(|at| if sequences[at].is_auto() { 0 } else { chains[at] + others[at] }).collect()
    }

    /// Appends the likeliest drafts of each offer: a fixed number, or under `auto` as many as pay for their rows.
    fn append_what_pays(
        &self,
        sequences: &mut [&mut Sequence],
        offers: &[Offer],
        fixed: &[usize],
        round: (Load, &Plan),
    ) {
        let ranked: Vec<_> =
            sequences.iter().zip(offers).map(|(sequence, offer)| offer.ranked(sequence.room())).collect();
        let chances = |(sequence, ranked): (&&mut Sequence, &Vec<(usize, f32)>)| -> Vec<f32> {
            let most = if sequence.is_auto() { sequence.most_drafts(&self.model.capacity) } else { 0 };
            ranked.iter().take(most).map(|&(_, chance)| chance).collect()
        };
        let chances: Vec<_> = sequences.iter().zip(&ranked).map(chances).collect();
        let paying = self.policy.lengths(round.0, round.1, &chances.iter().map(Vec::as_slice).collect::<Vec<_>>());
        for (index, sequence) in sequences.iter_mut().enumerate() {
            let count = (paying[index] + fixed[index]).min(ranked[index].len());
            sequence.set_drafts(offers[index].only(&ranked[index][..count]));
        }
    }

    /// Asks one guesser for drafts, and returns each sequence's offer and the seconds that it took.
    fn propose(
        &mut self,
        guesser: Guesser,
        sequences: &mut [&mut Sequence],
        wishes: &[Wish],
        plan: Option<&Plan>,
    ) -> Result<(Vec<Offer>, f32)> {
        let mut offers = vec![Offer::default(); sequences.len()];
        let asked: Vec<usize> = (0..wishes.len()).filter(|&index| wishes[index].depth > 0).collect();
        let Some(drafter) = self.drafters.get_mut(guesser).as_mut().filter(|_| !asked.is_empty()) else {
            return Ok((offers, 0.0));
        };
        let can_stop = drafter.is_stepwise() && self.host_sync_is_cheap;
        let may_stop = plan.filter(|plan| !plan.is_trial && can_stop);
        let has_backlog = asked.iter().any(|&index| sequences[index].state.drafter_backlog().len() > MAX_BLOCK);
        let asks = sequences.iter_mut().zip(wishes).filter(|(_, wish)| wish.depth > 0);
        let asks = asks.map(|(sequence, &Wish { depth, branches })| {
            let ask = match may_stop {
                Some(plan) if sequence.is_auto() => {
                    ask_while_it_pays(sequence, drafter.max_drafts(), plan.least_chances)
                }
                _ if can_stop && branches > 0 && !sequence.is_auto() => ask_for_a_trunk(sequence, depth, branches),
                _ => sequence.ask(depth),
            };
            Ask { branches, ..ask }
        });
        let mut asks: Vec<Ask> = asks.collect();
        let began = Instant::now();
        let trees = drafter.propose(&mut self.model, &mut self.devices, &mut asks)?;
        drop(asks);
        let time = began.elapsed().saturating_sub(self.take_rollback_time(sequences.iter_mut().map(|it| &mut **it)));

        let depths: Vec<usize> = match can_stop {
            true => trees.iter().map(|tree| tree.trunk().count()).collect(),
            false => wishes.iter().map(|wish| wish.depth).collect(),
        };
        let mut seconds = time.as_secs_f32();
        match guesser {
            Guesser::Drafter if has_backlog => seconds = self.policy.drafted_after_backlog(&depths, seconds),
            Guesser::Drafter => self.policy.drafted(&depths, seconds),
            Guesser::Copy => {}
        }
        for (index, tree) in asked.into_iter().zip(trees) {
            sequences[index].stats.draft_time += time;
            let acceptance = sequences[index].acceptance.get_mut(guesser);
            acceptance.proposed(&tree);
            offers[index] = Offer::of(&tree, acceptance.rates(&tree), guesser);
        }
        Ok((offers, seconds))
    }

    /// Tells the policy what the drafter has earned in the round that ends with these tokens.
    pub(super) fn settle(&mut self, sequences: &[Sequence], taken: &[Vec<u32>]) {
        let Some((load, seconds)) = self.unsettled.take().filter(|(load, _)| load.anchors > 0) else { return };
        let (mut verified, mut accepted) = (0, 0);
        for (sequence, taken) in sequences.iter().zip(taken) {
            let is_drafted = |node: &usize| sequence.guesser_of(*node) == Some(Guesser::Drafter);
            verified += (0..sequence.drafts.len()).filter(is_drafted).count();
            accepted += sequence.drafts.follow(taken).into_iter().filter(is_drafted).count();
        }
        self.policy.settle(load, seconds, verified, accepted);
    }

    /// Warns, once, of a drafter that is almost never right.
    pub(super) fn warn_of_a_poor_drafter(&mut self, sequence: &mut Sequence) {
        let first_drafts = std::mem::take(&mut sequence.acceptance.drafter.first_drafts);
        let Some(drafter) = self.drafters.drafter.as_ref().filter(|_| is_fair_test(sequence)) else { return };
        if !self.probation.finds_poor(first_drafts) {
            return;
        }
        let causes = match self.model.has_drafter() {
            true => {
                "the drafter was trained for another target or revision, the target is a fine-tune or quantised too \
                 far, the drafter's file has wrong tap layers, mask token or RoPE base, or the text is unlike any that \
                 the drafter was trained on"
            }
            false => {
                "its ids are of another vocabulary, or its first guess is not for the token right after the context"
            }
        };
        tracing::warn!(
            "the first guess of the drafter {} was right in {} of {} rounds, so it is not speeding anything up. The \
             output is unaffected. Likely causes: {causes}",
            drafter.name(),
            self.probation.right,
            self.probation.judged
        );
    }
}

/// Above a temperature of 1, even a good drafter may seldom be right.
fn is_fair_test(sequence: &Sequence) -> bool {
    sequence.sampling.is_greedy() || sequence.sampling.temperature <= 1.0
}

/// Lets a stepwise drafter go on for as long as its confidence says that another draft pays.
fn ask_while_it_pays(sequence: &mut Sequence, most_drafts: usize, least_chances: [f32; MAX_BLOCK]) -> Ask<'_> {
    let (depth, acceptance) = (most_drafts.min(sequence.room()), sequence.acceptance.drafter.clone());
    let wants_more = move |chain: &Tree| acceptance.chance_after(chain) >= least_chances[chain.len()];
    Ask { wants_more: Some(Box::new(wants_more)), ..sequence.ask(depth) }
}

/// Stops a stepwise drafter once a tree of `size` has nodes enough, and would hardly take a deeper one.
fn ask_for_a_trunk(sequence: &mut Sequence, depth: usize, size: usize) -> Ask<'_> {
    let acceptance = sequence.acceptance.drafter.clone();
    let wants_more =
        move |chain: &Tree| chain.len() * WIDTH < size || acceptance.chance_after(chain) * size as f32 >= LEAST_SHARE;
    Ask { wants_more: Some(Box::new(wants_more)), ..sequence.ask(depth) }
}
