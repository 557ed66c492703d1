//! The first step of a round. Start at [`Decoder::add_drafts`].

use std::time::{Duration, Instant};

use super::offer::Offer;
use super::policy::{Load, Plan, Prospects, spread};
use super::proposers::Guesser;
use super::{Decoder, DraftLen, Sequence};
use crate::Result;
use crate::draft::{Ask, Tree, WIDTH, WantsMore};
use crate::model::MAX_BLOCK;

/// The least likely node of a tree of n has a chance of about this, divided by n.
const LEAST_SHARE: f32 = 0.5;

/// A sequence, while it gets its drafts.
struct Drafting<'a> {
    sequence: &'a mut Sequence,
    /// The drafts that it gets whatever they cost. Under `auto` there are none.
    fixed: usize,
    /// The most drafts that the policy may give it. There are none unless it is under `auto`.
    optional: usize,
    /// All that has been proposed so far.
    offer: Offer,
}

/// What a sequence asks of a proposer: a chain of this depth, and so many drafts beside it.
#[derive(Clone, Copy, Default)]
struct Wish {
    depth: usize,
    branches: usize,
}

impl Decoder {
    /// Appends drafts to the rows of these decoding sequences, at most `room` in all.
    pub(super) fn add_drafts(&mut self, sequences: Vec<&mut Sequence>, room: usize) -> Result<()> {
        let (mut batch, load) = self.share_rows(sequences, room);
        self.look_up(&mut batch, load)?;
        let plan = self.plan(&batch, load);
        self.run_drafter(&mut batch, load, &plan)?;
        self.keep_what_pays(batch, load, &plan);
        Ok(())
    }

    /// Fixed lengths get their rows first: chains, and then trees, which leave `auto` a block each.
    fn share_rows<'a>(&self, sequences: Vec<&'a mut Sequence>, room: usize) -> (Vec<Drafting<'a>>, Load) {
        let capacity = &self.model.capacity;
        let shares = |wish: &dyn Fn(DraftLen) -> usize, room| {
            spread(sequences.iter().map(|it| wish(it.config.draft_len).min(it.most_drafts(capacity))), room)
        };
        // A fixed length is drafted in full to the end, since a shorter block would give other drafts.
        let chain = |length| if let DraftLen::Fixed(drafts) = length { drafts.min(self.max_drafts()) } else { 0 };
        let other = |length| match length {
            DraftLen::Fixed(_) => 0,
            DraftLen::Tree(size) => size.min(self.max_tree_drafts()),
            DraftLen::Auto => MAX_BLOCK - 1,
        };
        let chains = shares(&chain, room);
        let others = shares(&other, room - chains.iter().sum::<usize>());

        let mut batch = Vec::new();
        for ((sequence, chain), other) in sequences.into_iter().zip(chains).zip(others) {
            let (fixed, optional) =
                if sequence.is_auto() { (0, sequence.most_drafts(capacity)) } else { (chain + other, 0) };
            batch.push(Drafting { sequence, fixed, optional, offer: Offer::default() });
        }
        let fixed_drafts = batch.iter().map(|it| it.fixed).sum();
        let load = Load { anchors: batch.len(), fixed_drafts, room: room - fixed_drafts };
        (batch, load)
    }

    /// First, the proposers that cost nothing make their offers.
    fn look_up(&mut self, batch: &mut [Drafting], load: Load) -> Result<()> {
        for index in 0..self.proposers.lookups.len() {
            let wish = |it: &Drafting| match it.sequence.config.draft_len {
                DraftLen::Auto => Wish { depth: it.optional_depth(load.room), branches: self.auto_branches(it, load) },
                DraftLen::Fixed(_) if self.proposers.drafter.is_some() || index > 0 => Wish::default(),
                DraftLen::Fixed(_) => Wish { depth: it.fixed, branches: 0 },
                DraftLen::Tree(_) => Wish { depth: it.fixed, branches: it.fixed },
            };
            let wishes: Vec<_> = batch.iter().map(wish).collect();
            let mut asks = asks(batch, &wishes, |_, _| None);
            let began = Instant::now();
            let trees = self.proposers.lookups[index].propose(&mut self.model, &mut self.devices, &mut asks)?;
            drop(asks);
            add_offers(batch, &wishes, Guesser::Lookup(index), &trees, began.elapsed());
        }
        Ok(())
    }

    /// Second, the policy decides how far the drafter runs, given what is on offer for nothing.
    fn plan(&mut self, batch: &[Drafting], load: Load) -> Plan {
        let most = self.proposers.drafter.as_ref().map_or(0, |drafter| drafter.max_drafts());
        let prospects = batch.iter().map(|it| {
            let ranked = it.ranked();
            Prospects {
                expected: it.sequence.records.drafter.expected(it.optional_depth(most)),
                looked_up: it.optional_chances(&ranked),
                looked_up_chain: it.optional_chances(&it.offer.likeliest_path(&ranked)),
                needs_evidence: self.probation.needs_evidence() && it.sequence.is_fair_test(),
            }
        });
        let plan = self.policy.plan(load, &prospects.collect::<Vec<_>>());
        if plan.is_probe {
            self.probation.count_probe();
        }
        plan
    }

    /// Third, the drafter makes its offers, and the policy learns what they cost.
    fn run_drafter(&mut self, batch: &mut [Drafting], load: Load, plan: &Plan) -> Result<()> {
        self.unsettled = batch.iter().all(|it| it.sequence.is_auto()).then_some((load, 0.0));
        let wishes = self.wishes_of_the_drafter(batch, load, plan);
        let asked = || batch.iter().zip(&wishes).filter(|(_, wish)| wish.depth > 0);
        let Some(drafter) = self.proposers.drafter.as_mut().filter(|_| asked().next().is_some()) else { return Ok(()) };
        let has_backlog = asked().any(|(it, _)| drafter.has_backlog(&it.sequence.state));
        let (can_stop, most) = (drafter.is_stepwise() && self.host_sync_is_cheap, drafter.max_drafts());

        let mut asks = asks(batch, &wishes, |sequence, wish| match sequence.config.draft_len {
            DraftLen::Auto if can_stop && !plan.is_trial => {
                Some((most.min(sequence.room()), while_it_pays(sequence, plan)))
            }
            DraftLen::Tree(_) if can_stop => Some((wish.depth, until_a_tree_is_full(sequence, wish.branches))),
            _ => None,
        });
        let began = Instant::now();
        let trees = drafter.propose(&mut self.model, &mut self.devices, &mut asks)?;
        drop(asks);
        let time =
            began.elapsed().saturating_sub(self.take_rollback_time(batch.iter_mut().map(|it| &mut *it.sequence)));
        add_offers(batch, &wishes, Guesser::Drafter, &trees, time);

        let depths: Vec<usize> = match can_stop {
            true => trees.iter().map(|tree| tree.trunk().count()).collect(),
            false => wishes.iter().map(|wish| wish.depth).collect(),
        };
        let mut seconds = time.as_secs_f32();
        match has_backlog {
            true => seconds = self.policy.drafted_after_backlog(load, &depths, seconds),
            false => self.policy.drafted(&depths, seconds),
        }
        self.unsettled = self.unsettled.and(Some((load, seconds)));
        Ok(())
    }

    /// Fourth, each sequence takes its likeliest drafts: a fixed number, or under `auto` as many as pay for their rows.
    fn keep_what_pays(&self, batch: Vec<Drafting>, load: Load, plan: &Plan) {
        let ranked: Vec<_> = batch.iter().map(Drafting::ranked).collect();
        let chances: Vec<_> = batch.iter().zip(&ranked).map(|(it, ranked)| it.optional_chances(ranked)).collect();
        let paying = self.policy.lengths(load, plan, &chances.iter().map(Vec::as_slice).collect::<Vec<_>>());
        for ((it, ranked), paying) in batch.into_iter().zip(ranked).zip(paying) {
            it.sequence.set_drafts(it.offer.only(&ranked[..ranked.len().min(it.fixed + paying)]));
        }
    }

    fn wishes_of_the_drafter(&self, batch: &[Drafting], load: Load, plan: &Plan) -> Vec<Wish> {
        let deepest = self.proposers.drafter.as_ref().map_or(0, |drafter| drafter.max_depth());
        let wish = |(it, &planned): (&Drafting, &usize)| match it.sequence.config.draft_len {
            DraftLen::Auto if plan.is_trial => Wish { depth: planned, branches: 0 },
            DraftLen::Auto => Wish { depth: planned, branches: self.auto_branches(it, load) },
            DraftLen::Fixed(_) => Wish { depth: it.fixed, branches: 0 },
            DraftLen::Tree(_) => Wish { depth: it.fixed.min(deepest), branches: it.fixed },
        };
        batch.iter().zip(&plan.depths).map(wish).collect()
    }

    fn auto_branches(&self, drafting: &Drafting, load: Load) -> usize {
        if self.auto_trees { load.room.min(drafting.optional) } else { 0 }
    }
}

impl Drafting<'_> {
    /// How deep the policy may let a proposer go that can go `most` deep.
    fn optional_depth(&self, most: usize) -> usize {
        most.min(self.sequence.room()).min(self.optional)
    }

    fn ranked(&self) -> Vec<(usize, f32)> {
        self.offer.ranked(self.sequence.room())
    }

    /// The chances of the `ranked` drafts that the policy may choose from.
    fn optional_chances(&self, ranked: &[(usize, f32)]) -> Vec<f32> {
        ranked.iter().take(self.optional).map(|&(_, chance)| chance).collect()
    }
}

/// The sequences that wish for drafts. `stop_rule` may give one another depth, with a rule for stopping short of it.
fn asks<'a>(
    batch: &'a mut [Drafting],
    wishes: &[Wish],
    stop_rule: impl Fn(&Sequence, Wish) -> Option<(usize, WantsMore<'static>)>,
) -> Vec<Ask<'a>> {
    let asked = batch.iter_mut().zip(wishes).filter(|(_, wish)| wish.depth > 0);
    let asks = asked.map(|(it, &wish)| {
        let (depth, wants_more) = stop_rule(it.sequence, wish).unzip();
        Ask { branches: wish.branches, wants_more, ..it.sequence.ask(depth.unwrap_or(wish.depth)) }
    });
    asks.collect()
}

/// Gives one proposer's drafts their chances, by its record, and merges them into what is on offer.
fn add_offers(batch: &mut [Drafting], wishes: &[Wish], guesser: Guesser, trees: &[Tree], time: Duration) {
    let asked = batch.iter_mut().zip(wishes).filter(|(_, wish)| wish.depth > 0);
    for ((it, wish), tree) in asked.zip(trees) {
        it.sequence.stats.draft_time += time;
        if guesser == Guesser::Drafter {
            it.offer.discount_dissent(tree, &mut it.sequence.records);
        }
        let acceptance = it.sequence.records.of(guesser);
        acceptance.proposed(tree);
        let offer = Offer::of(tree, acceptance.rates(tree), guesser);
        it.offer = offer.merged(std::mem::take(&mut it.offer), wish.branches > 0);
    }
}

/// Lets a stepwise drafter go on for as long as its confidence says that another draft pays.
fn while_it_pays(sequence: &Sequence, &Plan { least_chances, .. }: &Plan) -> WantsMore<'static> {
    let acceptance = sequence.records.drafter.clone();
    Box::new(move |chain| acceptance.chance_after(chain) >= least_chances[chain.len()])
}

/// Stops a stepwise drafter once a tree of `size` has nodes enough, and would hardly take a deeper one.
fn until_a_tree_is_full(sequence: &Sequence, size: usize) -> WantsMore<'static> {
    let acceptance = sequence.records.drafter.clone();
    Box::new(move |chain| chain.len() * WIDTH < size || acceptance.chance_after(chain) * size as f32 >= LEAST_SHARE)
}
