//! How often one drafter has been right in one request.
//!
//! Drafts are judged against the tokens that really follow, whether or not they were verified. So a drafter can be
//! tried at the cost of drafting alone.

use std::collections::VecDeque;

use super::tuning::Tuning;
use crate::draft::Tree;

/// The classes of confidence: where each ends, and the rate that it is first assumed to have.
const CLASSES: [(f32, f32); 7] =
    [(0.25, 0.2), (0.45, 0.37), (0.6, 0.52), (0.75, 0.67), (0.87, 0.8), (0.96, 0.88), (f32::INFINITY, 0.93)];
/// The hits that the trust in a drafter's other choices counts for at first.
const ALTERNATIVES_WEIGHT: f32 = 4.0;
/// The trust that a look-up first has where it contradicts the drafter, and the hits that this counts for.
const FIRST_TRUST_IN_DISSENT: (f32, f32) = (0.5, 2.0);
/// The most trials that a drafter's rates in earlier requests count for.
const INHERITED_TRIALS: f32 = 8.0;

/// Recent drafts, with the older ones counting less.
#[derive(Clone, Copy, Debug, Default)]
struct Record {
    hits: f32,
    trials: f32,
}

impl Record {
    fn add(&mut self, hit: bool, memory: f32) {
        self.add_weighted(hit, 1.0, memory);
    }

    /// Judges guesses at one token, which count for as many trials as the hits that they promise.
    fn add_choices(&mut self, choices: &[(u32, f32)], token: u32, memory: f32) {
        if !choices.is_empty() {
            let is_among = choices.iter().any(|&(choice, _)| choice == token);
            self.add_weighted(is_among, choices.iter().map(|(_, promise)| promise).sum(), memory);
        }
    }

    fn add_weighted(&mut self, hit: bool, trials: f32, memory: f32) {
        let kept = 1.0 - 1.0 / memory;
        *self = Self { hits: self.hits * kept + f32::from(u8::from(hit)), trials: self.trials * kept + trials };
    }

    /// The rate of hits, with an assumed rate that counts for `weight` trials.
    fn rate(self, assumed: f32, weight: f32) -> f32 {
        (self.hits + weight * assumed) / (self.trials + weight)
    }
}

/// Drafts that are right so far, and not all judged yet.
#[derive(Clone, Debug)]
struct Open {
    drafts: VecDeque<FirstChoice>,
    /// What preceded `drafts[0]`.
    place: Place,
}

#[derive(Clone, Debug)]
struct FirstChoice {
    token: u32,
    confidence: f32,
    /// The draft's siblings, with their shares of the confidence that it leaves.
    alternatives: Vec<(u32, f32)>,
}

fn share(confidence: f32, of_first_choice: f32) -> f32 {
    (confidence / (1.0 - of_first_choice).max(f32::EPSILON)).min(1.0)
}

/// What came before a draft. Hits and misses come in runs, as easy and hard passages do.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    /// A chain's first draft, when the last one judged was wrong.
    AfterMiss,
    /// A chain's first draft, when the last one judged was right.
    AfterHit,
    /// A draft that follows others in its chain.
    Later,
}

#[derive(Clone, Debug)]
pub(super) struct Acceptance {
    tuning: &'static Tuning,
    overall: Record,
    by_place: [Record; 3],
    /// For drafts after a miss, and for all others.
    by_confidence: [[Record; CLASSES.len()]; 2],
    /// After a first choice has missed: the hits among its siblings, and as trials the hits that they promised.
    alternatives: Record,
    /// The same for a look-up's first drafts where the drafter has chosen otherwise, and those that are not judged yet.
    dissent: Record,
    open_dissent: Vec<(u32, f32)>,
    /// What precedes the next chain's first draft.
    next: Place,
    open: Vec<Open>,
    /// First drafts judged and right, since they were last collected.
    pub first_drafts: (u32, u32),
}

fn class(confidence: f32) -> usize {
    CLASSES.iter().position(|&(end, _)| confidence < end).unwrap_or(0)
}

impl Acceptance {
    pub fn new(tuning: &'static Tuning) -> Self {
        Self {
            tuning,
            overall: Record::default(),
            by_place: Default::default(),
            by_confidence: Default::default(),
            alternatives: Record::default(),
            dissent: Record::default(),
            open_dissent: Vec::new(),
            next: Place::AfterMiss,
            open: Vec::new(),
            first_drafts: (0, 0),
        }
    }

    /// What the next request starts from.
    pub fn successor(&self) -> Self {
        Self { open: Vec::new(), open_dissent: Vec::new(), next: Place::AfterMiss, ..self.clone() }
    }

    /// The next request may be in another language, so the rates that decide whether a drafter runs must move quickly.
    pub fn loosened(mut self) -> Self {
        for Record { hits, trials } in self.by_place.iter_mut().chain([&mut self.overall]) {
            let kept = (INHERITED_TRIALS / *trials).min(1.0);
            (*hits, *trials) = (*hits * kept, *trials * kept);
        }
        self
    }

    pub fn proposed(&mut self, tree: &Tree) {
        let first_choice = |node: usize| {
            let first = tree.nodes[node];
            let siblings = tree.children(first.parent).skip(1).map(|sibling| tree.nodes[sibling]);
            let alternatives = siblings.map(|it| (it.token, share(it.estimate, first.estimate))).collect();
            FirstChoice { token: first.token, confidence: first.estimate, alternatives }
        };
        let drafts: VecDeque<_> = tree.trunk().map(first_choice).collect();
        if !drafts.is_empty() {
            self.open.push(Open { drafts, place: self.next });
        }
    }

    /// It has given this `rate` to a first draft that is not the drafter's.
    pub fn dissented(&mut self, token: u32, rate: f32) {
        self.open_dissent.push((token, rate));
    }

    /// The share of its rate that such a draft keeps. A drafter that sees the same text is mostly right to differ from a
    /// look-up, and one that cannot see the look-up's source is not.
    pub fn trust_in_dissent(&self) -> f32 {
        self.dissent.rate(FIRST_TRUST_IN_DISSENT.0, FIRST_TRUST_IN_DISSENT.1).min(1.0)
    }

    /// Judges the open drafts by the next real token.
    pub fn observe(&mut self, token: u32) {
        self.dissent.add_choices(&std::mem::take(&mut self.open_dissent), token, self.tuning.memory);
        self.open.retain_mut(|Open { drafts, place }| {
            let Some(FirstChoice { token: draft, confidence, alternatives }) = drafts.pop_front() else { return false };
            let (hit, place) = (draft == token, std::mem::replace(place, Place::Later));
            if !hit {
                self.alternatives.add_choices(&alternatives, token, self.tuning.memory);
            }
            self.overall.add(hit, self.tuning.memory);
            self.by_place[place as usize].add(hit, self.tuning.memory);
            self.by_confidence[usize::from(place != Place::AfterMiss)][class(confidence)].add(hit, self.tuning.memory);
            if place != Place::Later {
                self.first_drafts = (self.first_drafts.0 + 1, self.first_drafts.1 + u32::from(hit));
            }
            self.next = if hit { Place::AfterHit } else { Place::AfterMiss };
            hit && !drafts.is_empty()
        });
    }

    fn rate(&self, place: Place) -> f32 {
        let overall = self.overall.rate(self.tuning.first_rate, self.tuning.first_rate_weight);
        let gain = if place == Place::AfterHit { self.tuning.gain_after_hit } else { 0.0 };
        self.by_place[place as usize].rate(overall + gain * (1.0 - overall), self.tuning.place_weight)
    }

    /// For each of `count` drafts not yet made, the chance that it is accepted.
    pub fn expected(&self, count: usize) -> Vec<f32> {
        let next = |chance: &f32| Some(chance * self.rate(Place::Later));
        std::iter::successors(Some(self.rate(self.next)), next).take(count).collect()
    }

    /// The chance that a first choice is right if its parent is.
    fn calibrated(&self, confidence: f32, place: Place) -> f32 {
        let (class, usual) = (class(confidence), self.rate(place));
        let assumed = CLASSES[class].1.min(usual * self.tuning.trust);
        self.by_confidence[usize::from(place != Place::AfterMiss)][class].rate(assumed, self.tuning.class_weight)
    }

    /// For each draft of a chain, the chance that it is accepted.
    fn chances(&self, confidences: impl Iterator<Item = f32>) -> impl Iterator<Item = f32> {
        confidences.scan((self.next, 1.0), |(place, chance), confidence| {
            *chance *= self.calibrated(confidence, std::mem::replace(place, Place::Later));
            Some(*chance)
        })
    }

    /// For each draft of a tree, the chance that it is accepted if its parent is.
    pub fn rates(&self, tree: &Tree) -> Vec<f32> {
        let (trust, mut rates) = (self.alternatives.rate(1.0, ALTERNATIVES_WEIGHT), Vec::<f32>::new());
        let first_child = |parent| tree.children(parent).next().unwrap_or(0);
        for (index, node) in tree.nodes.iter().enumerate() {
            let place = match node.parent {
                None => self.next,
                Some(parent) if first_child(tree.nodes[parent].parent) == parent => Place::Later,
                Some(_) => Place::AfterMiss,
            };
            rates.push(match first_child(node.parent) {
                first if first == index => self.calibrated(node.estimate, place),
                first => (1.0 - rates[first]) * (trust * share(node.estimate, tree.nodes[first].estimate)).min(1.0),
            });
        }
        rates
    }

    /// The chance that one more draft after this chain would be accepted.
    pub fn chance_after(&self, chain: &Tree) -> f32 {
        let chance = self.chances(chain.nodes.iter().map(|node| node.estimate)).last();
        chance.map_or(self.rate(self.next), |chance| chance * self.rate(Place::Later))
    }
}
