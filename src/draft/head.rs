//! A drafter's output matrix, and shortlists of it.
//!
//! With a large vocabulary the head is most of a drafter's work. BPE numbers its tokens in the order of their merges,
//! so the common ones come first, and the head's first rows are a shortlist under which every id stays the same.

use super::{Ask, last};
use crate::backend::Weights;
use crate::sampling::Sampling;

/// A shortlist holds one token in this many.
const SHORTLISTS: [usize; 3] = [8, 4, 2];
/// A head with fewer rows costs too little to shorten.
const LEAST_VOCABULARY: usize = 16384;
/// A shortlist is used while it holds all but `MOST_MISSES` of the last `RECENT_TOKENS`.
const RECENT_TOKENS: usize = 64;
const MOST_MISSES: usize = 2;
/// Special tokens are numbered last. Every chat has some, and they say nothing of its words.
const SPECIAL_IDS: usize = 512;

pub(super) struct Head {
    /// Shortest first.
    shortlists: Vec<Weights>,
    pub whole: Weights,
}

impl Head {
    pub fn new(whole: Weights, with_shortlists: bool) -> Self {
        let divisors = if with_shortlists && whole.shape.rows >= LEAST_VOCABULARY { &SHORTLISTS[..] } else { &[] };
        Self {
            shortlists: divisors.iter().map(|divisor| whole.first_rows(whole.shape.rows / divisor)).collect(),
            whole,
        }
    }

    /// The shortest that suits the recent text of all these sequences.
    pub fn for_asks(&self, asks: &[Ask]) -> Weights {
        self.for_texts(asks.iter().map(|ask| (ask.tokens, ask.sampling)))
    }

    fn for_texts<'a>(&self, texts: impl IntoIterator<Item = (&'a [u32], &'a Sampling)> + Clone) -> Weights {
        let suits = |shortlist: &Weights, (tokens, sampling): (&[u32], &Sampling)| {
            let left_out = shortlist.shape.rows..self.whole.shape.rows - SPECIAL_IDS;
            let recent = last(tokens, Some(RECENT_TOKENS)).iter();
            let is_favoured = |(_, &bias): (_, &f32)| bias > 0.0;
            recent.filter(|&&id| left_out.contains(&(id as usize))).count() <= MOST_MISSES
                && !sampling.logit_bias.range(left_out.start as u32..).any(is_favoured)
        };
        let suitable =
            self.shortlists.iter().find(|shortlist| texts.clone().into_iter().all(|text| suits(shortlist, text)));
        *suitable.unwrap_or(&self.whole)
    }

    pub fn all(&self) -> Vec<Weights> {
        self.shortlists.iter().copied().chain([self.whole]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::WeightShape;
    use crate::weights::DType;

    #[test]
    fn the_shortlist_follows_the_recent_text() {
        let shape = WeightShape { dtype: DType::Q8_0, rows: 32000, cols: 32, experts: 1 };
        let head = Head::new(Weights { id: 0, shape }, true);
        let rows = |tokens: &[&[u32]]| head.for_texts([(&tokens.concat()[..], &Sampling::default())]).shape.rows;
        assert_eq!(rows(&[&[5; 100], &[20_000; 2]]), 4000);
        assert_eq!(rows(&[&[5; 100], &[20_000; 2], &[4000]]), 8000);
        assert_eq!(rows(&[&[20_000; 3], &[5; 61]]), 32000);
        assert_eq!(rows(&[&[20_000; 3], &[5; 62]]), 4000, "the text has moved on");
        assert_eq!(rows(&[&[31_900; 9], &[5; 9]]), 4000, "special tokens do not count");
    }
}
