//! The first step of a round: how much to draft, the drafts, and how many of them to verify.

use std::time::Instant;

use super::policy::{Load, spread};
use super::{Decoder, DraftLen, Sequence};
use crate::Result;
use crate::draft::Chain;

/// A pair whose first drafts are right less often than one in this many is reported, once that many have been judged.
const HOPELESS: u32 = 12;

impl Decoder {
    /// The most drafts in a round; 0 without a drafter.
    pub fn max_drafts(&self) -> usize {
        self.drafter.as_ref().map_or(0, |drafter| drafter.max_drafts())
    }

    /// Appends drafts to the rows of these decoding sequences, at most `room` in all.
    pub(super) fn add_drafts(&mut self, sequences: &mut [&mut Sequence], room: usize, timed: bool) -> Result<()> {
        let most = self.max_drafts();
        let is_auto =
            |sequence: &Sequence| sequence.config.draft_len == DraftLen::Auto && most.min(sequence.room()) > 0;
        // A fixed length is drafted in full to the end, since a shorter block would give other drafts.
        let fixed = |sequence: &&mut Sequence| match sequence.config.draft_len {
            DraftLen::Fixed(length) if sequence.room() > 0 => length.min(most),
            _ => 0,
        };
        let mut depths = spread(sequences.iter().map(fixed), room);
        let fixed_drafts = depths.iter().sum();
        let load = Load { anchors: sequences.len(), fixed_drafts, room: room - fixed_drafts, timed };
        let auto: Vec<usize> = (0..sequences.len()).filter(|&index| is_auto(sequences[index])).collect();
        if !auto.is_empty() {
            let expected = |&index: &usize| sequences[index].acceptance.expected(most.min(sequences[index].room()));
            let chosen = self.policy.depths(load, &auto.iter().map(expected).collect::<Vec<_>>());
            auto.iter().zip(chosen).for_each(|(&index, depth)| depths[index] = depth);
        }
        if depths.iter().all(|&depth| depth == 0) {
            return Ok(());
        }

        let began = Instant::now();
        let mut drafts = self.propose(sequences, &depths)?;
        let time = began.elapsed().saturating_sub(self.take_rollback_time(sequences.iter_mut().map(|it| &mut **it)));
        self.policy.drafted(depths.iter().map(|&depth| depth + depth.min(1)).sum(), time.as_secs_f32());

        for (sequence, drafts) in sequences.iter_mut().zip(&drafts) {
            sequence.acceptance.proposed(drafts);
        }
        for (sequence, _) in sequences.iter_mut().zip(&depths).filter(|(_, depth)| **depth > 0) {
            sequence.stats.draft_time += time;
            sequence.drafted_by = self.drafter.as_ref().map(|drafter| drafter.kind());
        }
        let chances: Vec<_> = auto.iter().map(|&index| sequences[index].acceptance.chances(&drafts[index])).collect();
        auto.iter()
            .zip(self.policy.lengths(load, &chances))
            .for_each(|(&index, length)| drafts[index].truncate(length));
        for (sequence, drafts) in sequences.iter_mut().zip(drafts) {
            let room = sequence.room();
            sequence.rows.extend(drafts.into_iter().take(room).map(|(token, _)| token));
        }
        Ok(())
    }

    /// Each sequence's drafts, with the drafter's confidence in them.
    fn propose(&mut self, sequences: &mut [&mut Sequence], depths: &[usize]) -> Result<Vec<Vec<(u32, f32)>>> {
        let Some(drafter) = &mut self.drafter else { return Ok(vec![Vec::new(); depths.len()]) };
        let asked = sequences.iter_mut().zip(depths).filter(|(_, depth)| **depth > 0);
        let mut asks: Vec<_> = asked.map(|(sequence, &depth)| sequence.ask(depth)).collect();
        let mut chains = drafter.propose(&mut self.model, &mut self.devices, &mut asks)?.into_iter();
        let pairs = |chain: Chain| chain.tokens.into_iter().zip(chain.confidences).collect();
        Ok(depths
            .iter()
            .map(|&depth| if depth > 0 { chains.next().map_or(Vec::new(), pairs) } else { Vec::new() })
            .collect())
    }

    /// Warns, once, of a network that loads but is almost never right.
    pub(super) fn watch_acceptance(&mut self, sequence: &mut Sequence) {
        let (judged, right) = std::mem::take(&mut sequence.acceptance.first_drafts);
        let Some(total) = self.first_drafts.as_mut().filter(|_| sequence.sampling.is_greedy()) else { return };
        *total = (total.0 + judged, total.1 + right);
        if total.1 >= HOPELESS && total.1 * HOPELESS >= total.0 {
            self.first_drafts = None;
        } else if total.0 >= HOPELESS && total.1 * HOPELESS < total.0 {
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
