//! The first step of a round: how much to draft, the drafts, and how many of them to verify.

use std::time::Instant;

use super::policy::{Load, spread};
use super::{Decoder, Draft, DraftLen, Track};
use crate::Result;
use crate::model::{Block, MAX_BLOCK};

/// A pair whose first drafts are right less often than one in this many is reported, once that many have been judged.
const HOPELESS: u32 = 12;

impl Decoder {
    /// The most drafts in a round; 0 without a drafter.
    pub fn max_drafts(&self) -> usize {
        self.model.max_drafts().unwrap_or(if self.drafter.is_some() { MAX_BLOCK - 1 } else { 0 })
    }

    /// Appends drafts to the rows of these decoding tracks, at most `room` in all.
    pub(super) fn draft(&mut self, tracks: &mut [&mut Track], room: usize, timed: bool) -> Result<()> {
        let most = self.max_drafts();
        let is_auto = |track: &Track| track.config.draft_len == DraftLen::Auto && most.min(track.room()) > 0;
        // A fixed length is drafted in full to the end, since a shorter block would give other drafts.
        let fixed = |track: &&mut Track| match track.config.draft_len {
            DraftLen::Fixed(length) if track.room() > 0 => length.min(most),
            _ => 0,
        };
        let mut depths = spread(tracks.iter().map(fixed), room);
        let fixed_drafts = depths.iter().sum();
        let load = Load { anchors: tracks.len(), fixed_drafts, room: room - fixed_drafts, timed };
        let auto: Vec<usize> = (0..tracks.len()).filter(|&index| is_auto(tracks[index])).collect();
        if !auto.is_empty() {
            let expected = |&index: &usize| tracks[index].acceptance.expected(most.min(tracks[index].room()));
            let chosen = self.policy.depths(load, &auto.iter().map(expected).collect::<Vec<_>>());
            auto.iter().zip(chosen).for_each(|(&index, depth)| depths[index] = depth);
        }
        if depths.iter().all(|&depth| depth == 0) {
            return Ok(());
        }

        let began = Instant::now();
        let mut drafts = self.propose(tracks, &depths)?;
        let time = began.elapsed().saturating_sub(self.take_rollback_time(tracks));
        self.policy.drafted(depths.iter().map(|&depth| depth + depth.min(1)).sum(), time.as_secs_f32());

        for (track, drafts) in tracks.iter_mut().zip(&drafts) {
            track.stats.draft_time += time;
            track.acceptance.proposed(drafts);
        }
        let chances: Vec<_> = auto.iter().map(|&index| tracks[index].acceptance.chances(&drafts[index])).collect();
        auto.iter()
            .zip(self.policy.lengths(load, &chances))
            .for_each(|(&index, length)| drafts[index].truncate(length));
        for (track, drafts) in tracks.iter_mut().zip(drafts) {
            let room = track.room();
            track.rows.extend(drafts.into_iter().take(room).map(|(token, _)| token));
        }
        Ok(())
    }

    /// Each track's drafts, with the drafter's confidence in them.
    fn propose(&mut self, tracks: &mut [&mut Track], depths: &[usize]) -> Result<Vec<Vec<(u32, f32)>>> {
        if let Some(drafter) = &mut self.drafter {
            let propose = |(track, &depth): (&&mut Track, &usize)| {
                let mut draft = Draft::new(depth, self.model.logits.vocabulary);
                if depth > 0 {
                    drafter.propose(&track.tokens, &mut draft);
                }
                draft.tokens
            };
            return Ok(tracks.iter().zip(depths).map(propose).collect());
        }
        let mut blocks = Vec::new();
        for (track, &depth) in tracks.iter_mut().zip(depths).filter(|(_, depth)| **depth > 0) {
            let next = track.tokens.len();
            let queries = (next..next + depth).map(|position| track.sampling.draw(0, position)).collect();
            blocks.push(Block { sequence: &mut track.sequence, anchor: track.rows[0], queries });
        }
        self.model.draft(&mut blocks)?;
        self.run()?;
        let mut all = self.model.drafts(&blocks, &self.results.words).into_iter();
        let propose = |&depth: &usize| {
            let mut draft = Draft::new(depth, self.model.logits.vocabulary);
            all.by_ref().take(depth).for_each(|(token, confidence)| draft.push(token, confidence));
            draft.tokens
        };
        Ok(depths.iter().map(propose).collect())
    }

    /// Warns, once, of a DFlash drafter that loads but is almost never right.
    pub(super) fn watch_acceptance(&mut self, track: &mut Track) {
        let (judged, right) = std::mem::take(&mut track.acceptance.first_drafts);
        let Some(total) = self.first_drafts.as_mut().filter(|_| track.sampling.is_greedy()) else { return };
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
