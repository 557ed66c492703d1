//! How often one request's drafts have been right.
//!
//! Drafts are judged against the tokens that really follow, whether or not they were verified. So a drafter can be
//! tried at the cost of drafting alone.

use std::collections::VecDeque;

/// The upper ends of the classes of confidence.
const CLASSES: [f32; 5] = [0.35, 0.6, 0.8, 0.95, f32::INFINITY];

/// A moving average of hits, which forgets its start quickly and its history slowly.
#[derive(Clone, Copy, Debug)]
struct Rate {
    value: f32,
    trials: f32,
}

impl Rate {
    fn new(value: f32) -> Self {
        Self { value, trials: 0.0 }
    }

    fn add(&mut self, hit: bool, memory: f32) {
        self.trials += 1.0;
        self.value += (f32::from(u8::from(hit)) - self.value) / (self.trials + 1.5).min(memory);
    }
}

#[derive(Clone, Debug)]
pub(super) struct Acceptance {
    /// Of a block's first draft, and of each later one given those before it.
    first: Rate,
    later: Rate,
    by_confidence: [Rate; CLASSES.len()],
    /// The drafts that are right so far, and whether any of each has been judged.
    open: Vec<(VecDeque<(u32, f32)>, bool)>,
    /// First drafts judged and right, since they were last collected.
    pub first_drafts: (u32, u32),
}

fn class(confidence: f32) -> usize {
    CLASSES.iter().position(|&end| confidence < end).unwrap_or(0)
}

impl Default for Acceptance {
    fn default() -> Self {
        Self {
            first: Rate::new(0.8),
            later: Rate::new(0.85),
            by_confidence: [0.25, 0.45, 0.7, 0.87, 0.97].map(Rate::new),
            open: Vec::new(),
            first_drafts: (0, 0),
        }
    }
}

impl Acceptance {
    pub fn proposed(&mut self, drafts: &[(u32, f32)]) {
        if !drafts.is_empty() {
            self.open.push((drafts.iter().copied().collect(), false));
        }
    }

    /// Judges the open drafts by the next real token.
    pub fn observe(&mut self, token: u32) {
        self.open.retain_mut(|(drafts, begun)| {
            let Some((draft, confidence)) = drafts.pop_front() else { return false };
            let hit = draft == token;
            self.by_confidence[class(confidence)].add(hit, 24.0);
            if std::mem::replace(begun, true) {
                self.later.add(hit, 32.0);
                // A run of hits is the earliest sign that the text has turned predictable.
                if hit && self.first.value < self.later.value {
                    self.first.add(true, 8.0);
                }
            } else {
                self.first.add(hit, 8.0);
                // Until later drafts have a record of their own, a miss here speaks against them too.
                if !hit && self.later.trials < 4.0 {
                    self.later.value *= 0.8;
                }
                self.first_drafts = (self.first_drafts.0 + 1, self.first_drafts.1 + u32::from(hit));
            }
            hit && !drafts.is_empty()
        });
    }

    /// For each of `count` drafts not yet made, the chance that it is accepted.
    pub fn expected(&self, count: usize) -> Vec<f32> {
        std::iter::successors(Some(self.first.value), |chance| Some(chance * self.later.value)).take(count).collect()
    }

    /// For each of these drafts, the chance that it is accepted.
    pub fn chances(&self, drafts: &[(u32, f32)]) -> Vec<f32> {
        // Confidence that has not been tested yet is trusted no further than first drafts have earned.
        let trust = (4.0 * self.first.value).min(1.0);
        let step = |chance: &mut f32, &(_, confidence): &(u32, f32)| {
            let rate = self.by_confidence[class(confidence)];
            *chance *= if rate.trials < 4.0 { rate.value * trust } else { rate.value };
            Some(*chance)
        };
        drafts.iter().scan(1.0, step).collect()
    }
}
