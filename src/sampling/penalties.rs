//! Penalties and bias. The repetition penalty counts the prompt too; the others count the reply only. With a window,
//! all three forget the tokens before it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Sampling;

/// The device gets a table with an entry per row and penalised token. This bounds that table for one block.
const MAX_BLOCK_ENTRIES: usize = 1 << 17;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Record {
    bias: f32,
    times_in_prompt: u32,
    times_in_reply: u32,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Prompt,
    Reply,
}

impl Record {
    fn times(&mut self, place: Place) -> &mut u32 {
        match place {
            Place::Prompt => &mut self.times_in_prompt,
            Place::Reply => &mut self.times_in_reply,
        }
    }
}

/// What one request has written so far, as far as its penalties care.
#[derive(Debug)]
pub(crate) struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// Each token that is counted or biased.
    records: BTreeMap<u32, Record>,
    window: Option<usize>,
    /// With a window, the tokens in it, oldest first.
    recent: VecDeque<(u32, Place)>,
}

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Self {
        let biased = sampling.logit_bias.iter().map(|(&id, &bias)| (id, Record { bias, ..Record::default() }));
        let mut this = Self {
            repetition: sampling.repetition_penalty,
            presence: sampling.presence_penalty,
            frequency: sampling.frequency_penalty,
            records: biased.collect(),
            window: sampling.repeat_last_n,
            recent: VecDeque::new(),
        };
        if this.repetition != 1.0 {
            prompt.iter().for_each(|&id| this.add(id, Place::Prompt));
        }
        this
    }

    /// Whether a token changes the logits after it. A bias alone does not.
    pub fn depend_on_tokens(&self) -> bool {
        self.window != Some(0) && (self.repetition != 1.0 || self.presence != 0.0 || self.frequency != 0.0)
    }

    /// A request with very many penalised tokens gets fewer drafts, so that its table stays small.
    pub fn most_drafts(&self) -> usize {
        MAX_BLOCK_ENTRIES / self.records.len().max(1)
    }

    pub fn count(&mut self, token: u32) {
        if self.depend_on_tokens() {
            self.add(token, Place::Reply);
        }
    }

    fn add(&mut self, token: u32, place: Place) {
        *self.records.entry(token).or_default().times(place) += 1;
        let Some(window) = self.window else { return };
        self.recent.push_back((token, place));
        for (oldest, place) in self.recent.drain(..self.recent.len().saturating_sub(window)) {
            let record = self.records.entry(oldest).or_default();
            *record.times(place) -= 1;
            if *record == Record::default() {
                self.records.remove(&oldest);
            }
        }
    }

    /// The repetition penalty and the bias of a token, if `drafts` follow the reply so far.
    fn terms(&self, id: u32, drafts: &[u32]) -> (f32, f32) {
        let mut record = self.records.get(&id).copied().unwrap_or_default();
        record.times_in_reply += drafts.iter().filter(|&&draft| draft == id).count() as u32;
        let pushed_out = self.window.map_or(0, |window| (self.recent.len() + drafts.len()).saturating_sub(window));
        let counted = self.recent.iter().copied().chain(drafts.iter().map(|&draft| (draft, Place::Reply)));
        counted.take(pushed_out).filter(|&(token, _)| token == id).for_each(|(_, place)| *record.times(place) -= 1);

        let times = record.times_in_reply;
        let repetition = if record.times_in_prompt + times > 0 { self.repetition } else { 1.0 };
        (repetition, record.bias - (self.frequency * times as f32 + self.presence * times.min(1) as f32))
    }

    /// Appends the [`Adjust`](crate::backend::Adjust) entries of the row of logits that comes after `drafts`.
    pub fn add_entries(&self, drafts: &[u32], row: usize, vocabulary: usize, entries: &mut Vec<u32>) {
        let drafts = if self.depend_on_tokens() { drafts } else { &[] };
        let new: BTreeSet<&u32> = drafts.iter().filter(|id| !self.records.contains_key(id)).collect();
        for &id in self.records.keys().chain(new).filter(|&&id| (id as usize) < vocabulary) {
            let (repetition, bias) = self.terms(id, drafts);
            // Plain decoding has no entry for a token that has left the window, and even this one would turn -0 into 0.
            if (repetition, bias) == (1.0, 0.0) {
                continue;
            }
            let word = (row * vocabulary) as u32 + id;
            entries.extend([word, repetition.recip().to_bits(), repetition.to_bits(), bias.to_bits()]);
        }
    }

    /// A token's logit after `drafts`, for one that the device has not adjusted.
    pub fn apply(&self, id: u32, logit: f32, drafts: &[u32]) -> f32 {
        let (repetition, bias) = self.terms(id, drafts);
        bias + if logit > 0.0 { logit / repetition } else { logit * repetition }
    }

    /// Turns a logit that was adjusted for the reply so far into one that counts `drafts` too, up to rounding.
    pub fn recount(&self, id: u32, logit: f32, drafts: &[u32]) -> f32 {
        let ((old_repetition, old_bias), (repetition, bias)) = (self.terms(id, &[]), self.terms(id, drafts));
        if (old_repetition, old_bias) == (repetition, bias) {
            return logit;
        }
        let (unbiased, change) = (logit - old_bias, repetition / old_repetition);
        bias + if unbiased > 0.0 { unbiased / change } else { unbiased * change }
    }
}
