//! Where in a prompt and its reply to save checkpoints.

use std::collections::BTreeMap;

use crate::backend::MAX_TREE_ROWS;
use crate::model::CHECKPOINT_INTERVAL;

/// A checkpoint cuts the prefill into one more pass, which is not worth it for fewer tokens than this.
pub(super) const LEAST_GAIN: usize = 8;
/// A long message is often a document and then a question, of about this many tokens at most.
const QUESTION: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Kind {
    /// The end of the first message. Other conversations will start from it, if that is a system prompt.
    Opening,
    /// Where later prompts are likely to branch off: a turn, a question, a prompt's end, a seen divergence.
    Turn,
    /// In case the history is edited somewhere after it.
    Interval,
    /// The end of a reply to a prompt of this length. The next turn may or may not build on it.
    Reply(usize),
    /// A reply that its conversation went on without, as when reasoning is stripped.
    Superseded,
}

/// Where each turn begins.
fn turns(tokens: &[u32], turn_ids: &[u32]) -> impl DoubleEndedIterator<Item = usize> {
    (0..tokens.len()).filter(|&at| turn_ids.contains(&tokens[at]))
}

pub(super) fn end_of_opening(tokens: &[u32], turn_ids: &[u32]) -> Option<usize> {
    turns(tokens, turn_ids).nth(1)
}

#[derive(Debug, Default)]
pub(super) struct CheckpointPlan {
    /// The positions that are still to be saved.
    places: BTreeMap<usize, Kind>,
    /// The last that has been saved, or resumed from.
    reached: usize,
}

impl CheckpointPlan {
    /// For a prompt that has been `resumed` so far, and leaves the cached ones after `shared` tokens.
    pub fn new(prompt: &[u32], resumed: usize, shared: usize, turn_ids: &[u32]) -> Self {
        // The starts of the reply and of the last message.
        let likely = turns(prompt, turn_ids).rev().take(2).map(|at| (at, Kind::Turn));
        let likely = likely.chain(end_of_opening(prompt, turn_ids).map(|at| (at, Kind::Opening)));
        let places = likely.filter(|&(at, _)| at > resumed).collect();
        let mut plan = Self { places, reached: resumed };

        // The last token is always run again, for its logits.
        let last = prompt.len() - 1;
        plan.add(shared.min(last));
        plan.add(last);
        if plan.places.is_empty() && resumed == 0 && last > 0 {
            plan.places.insert(last, Kind::Turn);
        }
        let bounds: Vec<usize> = [resumed].into_iter().chain(plan.places.keys().copied()).collect();
        for &[start, end] in bounds.array_windows().filter(|[start, end]| end - start > CHECKPOINT_INTERVAL) {
            let intervals = (start + 1..=end - QUESTION).rev().step_by(CHECKPOINT_INTERVAL);
            plan.places.extend(intervals.map(|at| (at, Kind::Interval)));
            plan.places.insert(end - QUESTION, Kind::Turn);
        }
        plan
    }

    /// Plans a place where prompts branch off, unless there is one just before it.
    pub fn add(&mut self, position: usize) {
        if position >= self.last_up_to(position).unwrap_or(self.reached) + LEAST_GAIN {
            self.places.insert(position, Kind::Turn);
        }
    }

    pub fn last_up_to(&self, position: usize) -> Option<usize> {
        self.places.range(..=position).next_back().map(|(&at, _)| at)
    }

    pub fn next(&self) -> Option<usize> {
        self.places.keys().next().copied()
    }

    pub fn reach(&mut self, position: usize) -> Option<Kind> {
        self.places.remove(&position).inspect(|_| self.reached = position)
    }

    /// The checkpoint that a reply needs at `position`, if another round could take it past an interval.
    pub fn reach_in_reply(&mut self, position: usize) -> Option<Kind> {
        let is_due = position + MAX_TREE_ROWS > self.reached + CHECKPOINT_INTERVAL;
        is_due.then_some(Kind::Interval).inspect(|_| self.reached = position)
    }
}
