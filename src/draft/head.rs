//! A drafter's output matrix, and shortlists of it.
//!
//! With a large vocabulary the head is most of a drafter's work. BPE numbers its tokens in the order of their merges, so
//! the common ones come first. A shortlist is the head's first rows, the special tokens, and the rarer tokens that a
//! sequence's own context holds. Every other token gets a logit that is never chosen.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Range;

use super::{Ask, last};
use crate::Result;
use crate::backend::{Activations, Buffer, Embed, Op, Program, Score, Side, Spread, Weights};
use crate::model::{Loader, Recorder, Use, is_image_row};
use crate::sampling::Sampling;
use crate::text::BuiltText;

/// A shortlist's first rows are one in this many.
const SHORTLISTS: [usize; 3] = [8, 4, 2];
/// A head with fewer rows costs too little to shorten.
const LEAST_VOCABULARY: usize = 16384;
/// A shortlist is used while its first rows lack at most `MOST_MISSES` different ones of the last `RECENT_TOKENS`.
const RECENT_TOKENS: usize = 64;
const MOST_MISSES: usize = 2;
/// The most other tokens that a sequence gets, the most of them that are special, and how far back they are looked for.
const MOST_EXTRAS: usize = 256;
const MOST_SPECIALS: usize = 64;
const CONTEXT_TOKENS: usize = 8192;

pub(super) struct Head {
    pub whole: Weights,
    shortening: Option<Shortening>,
}

/// What shortlists need.
struct Shortening {
    text: BuiltText,
    specials: OnceCell<Vec<u32>>,
    /// The product with the first rows.
    first: Buffer,
    /// The extra tokens of all sequences, and their rows of the head in floats.
    ids: Buffer,
    rows: Buffer,
}

/// The part of a head that one round uses.
pub(super) struct Shortlist<'a> {
    head: &'a Head,
    first_rows: usize,
    /// Each slot's other tokens, in the order in which the device has them.
    extras: Vec<(usize, Vec<u32>)>,
}

impl Head {
    pub fn whole(whole: Weights) -> Self {
        Self { whole, shortening: None }
    }

    /// With the target's `text`, a large head gets shortlists, for passes of at most `most_rows`.
    pub fn new(loader: &mut Loader, whole: Weights, text: Option<BuiltText>, most_rows: usize) -> Result<Self> {
        let extras = loader.capacity.slots * MOST_EXTRAS;
        let mut buffer = |words| loader.buffer(Side::MAIN, Use::Scratch, 1, words);
        let shortening = text.filter(|_| whole.shape.rows >= LEAST_VOCABULARY).map(|text| {
            let (first, rows) = (buffer(most_rows * whole.shape.rows / 2)?, buffer(extras * whole.shape.cols)?);
            Result::Ok(Shortening { text, specials: OnceCell::new(), first, ids: buffer(extras)?, rows })
        });
        Ok(Self { whole, shortening: shortening.transpose()? })
    }

    /// Records the making of the shortest shortlist that suits the recent text of all these sequences.
    pub fn shortlist(&self, program: &mut Program, asks: &[Ask]) -> Shortlist<'_> {
        let vocabulary = self.whole.shape.rows;
        let Some(Shortening { text, specials, .. }) = &self.shortening else {
            return self.listed(program, vocabulary, Vec::new());
        };
        let specials = specials.get_or_init(|| text.get().map(|text| text.markers_in_use()).unwrap_or_default());
        let suits = |&rows: &usize| asks.iter().all(|ask| suits(rows, specials, ask.tokens, ask.sampling));
        let rows = SHORTLISTS.map(|divisor| vocabulary / divisor).into_iter().find(suits).unwrap_or(vocabulary);
        let extras = asks.iter().map(|ask| (ask.state.slot(), extras(rows..vocabulary, specials, ask.tokens)));
        self.listed(program, rows, extras.collect())
    }

    /// Records the making of the shortlist with the same tokens as one of another head.
    pub fn like(&self, program: &mut Program, other: &Shortlist) -> Shortlist<'_> {
        self.listed(program, other.first_rows, other.extras.clone())
    }

    /// Records the making of every size of shortlist at its fullest, for rehearsals.
    pub fn all(&self, program: &mut Program, slots: usize) -> Vec<Shortlist<'_>> {
        let divisors = if self.shortening.is_some() { &SHORTLISTS[..] } else { &[] };
        let full = || (0..slots).map(|slot| (slot, vec![0; MOST_EXTRAS])).collect();
        divisors
            .iter()
            .chain(&[1])
            .map(|divisor| self.listed(program, self.whole.shape.rows / divisor, full()))
            .collect()
    }

    fn listed(&self, program: &mut Program, first_rows: usize, extras: Vec<(usize, Vec<u32>)>) -> Shortlist<'_> {
        let all: Vec<u32> = extras.iter().flat_map(|(_, ids)| ids).copied().collect();
        let (rows, shortlist) = (all.len(), Shortlist { head: self, first_rows, extras });
        if let Some(&Shortening { ids, rows: output, .. }) = shortlist.shortening().filter(|_| rows > 0) {
            program.write(ids, all);
            program.push(Op::Embed(Embed { table: self.whole, ids, rows, output }));
        }
        shortlist
    }
}

impl<'a> Shortlist<'a> {
    /// For the input's form and the length of the logits, which are those of the whole head.
    pub fn whole(&self) -> Weights {
        self.head.whole
    }

    fn shortening(&self) -> Option<&'a Shortening> {
        self.head.shortening.as_ref().filter(|_| self.first_rows < self.whole().shape.rows)
    }

    /// Where the device has a slot's extra tokens.
    fn places_of(&self, slot: usize) -> Range<usize> {
        let mut counts = self.extras.iter().map(|(own, ids)| (*own, ids.len()));
        let start = counts.clone().take_while(|&(own, _)| own != slot).map(|(_, count)| count).sum();
        start..start + counts.find(|&(own, _)| own == slot).map_or(0, |(_, count)| count)
    }

    /// Records the logits of the recorder's rows, which are so many of each slot in turn.
    pub fn project(
        &self,
        recorder: &mut Recorder,
        input: Activations,
        rows_by_slot: impl IntoIterator<Item = (usize, usize)>,
        output: Buffer,
    ) {
        let Some(&Shortening { first, ids, rows: table, .. }) = self.shortening() else {
            return recorder.project(self.whole(), input, output);
        };
        let (vocabulary, width) = (self.whole().shape.rows, self.whole().shape.cols);
        recorder.project(self.whole().first_rows(self.first_rows), input, first);
        let rows = recorder.program.add_words(0..recorder.rows as u32);
        let spread = Spread { base: first, bias: None, rows, width: self.first_rows, places: None, vocabulary, output };
        recorder.push(Op::Spread(spread));
        let mut first_row = 0;
        for (slot, rows) in rows_by_slot {
            let (Range { start: first, end }, input) = (self.places_of(slot), input.values);
            if let count @ 1.. = end - first {
                recorder.push(Op::Score(Score {
                    table,
                    ids,
                    first,
                    count,
                    input,
                    first_row,
                    rows,
                    width,
                    vocabulary,
                    output,
                }));
            }
            first_row += rows;
        }
    }

    /// The same for a row of each sequence.
    pub fn project_each(&self, recorder: &mut Recorder, input: Activations, asks: &[&mut Ask], output: Buffer) {
        self.project(recorder, input, asks.iter().map(|ask| (ask.state.slot(), 1)), output);
    }
}

/// Whether the head's first `rows` hold nearly all of the recent text. Special tokens say nothing of its words.
fn suits(rows: usize, specials: &[u32], tokens: &[u32], sampling: &Sampling) -> bool {
    let is_missed = |id: &&u32| **id as usize >= rows && !is_image_row(**id) && !specials.contains(id);
    let missed: BTreeSet<_> = last(tokens, Some(RECENT_TOKENS)).iter().filter(is_missed).collect();
    missed.len() <= MOST_MISSES && !sampling.logit_bias.range(rows as u32..).any(|(_, &bias)| bias > 0.0)
}

/// Of the tokens that are `left_out`, the special ones and then the latest of the context.
fn extras(left_out: Range<usize>, specials: &[u32], tokens: &[u32]) -> Vec<u32> {
    let (is_left_out, mut seen) = (|id: &u32| left_out.contains(&(*id as usize)), BTreeSet::new());
    let specials = specials.iter().copied().filter(is_left_out).take(MOST_SPECIALS);
    let context = last(tokens, Some(CONTEXT_TOKENS)).iter().rev().copied().filter(is_left_out);
    specials.chain(context).filter(|&id| seen.insert(id)).take(MOST_EXTRAS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rows_follow_the_recent_text() {
        let suit = |tokens: &[&[u32]]| suits(4000, &[31_900, 31_901], &tokens.concat(), &Sampling::default());
        assert!(suit(&[&[5; 100], &[4000; 9], &[4001]]));
        assert!(!suit(&[&[4000, 4001, 4002], &[5; 61]]));
        assert!(suit(&[&[4000, 4001, 4002], &[5; 62]]), "the text has moved on");
        assert!(suit(&[&[31_900, 31_901, 4000, 4001]]), "special tokens do not count");
    }

    #[test]
    fn the_extras_are_the_special_tokens_and_the_latest_rare_ones() {
        assert_eq!(extras(100..900, &[2, 800], &[500, 5, 800, 600, 500, 900]), [800, 500, 600]);
        let many = extras(100..900, &[899], &(0..800).collect::<Vec<_>>());
        assert!(many.len() == MOST_EXTRAS && many[..2] == [899, 799]);
    }
}
