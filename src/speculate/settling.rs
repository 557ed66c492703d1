//! What a round teaches about the drafter.

use super::proposers::Guesser;
use super::{Decoder, Sequence};

impl Decoder {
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
        let first_drafts = std::mem::take(&mut sequence.records.drafter.first_drafts);
        let Some(drafter) = self.proposers.drafter.as_ref().filter(|_| sequence.is_fair_test()) else { return };
        if !self.probation.finds_poor(first_drafts) {
            return;
        }
        let causes = match drafter.kind() {
            "model" => "the drafter is too weak for this text or its language, or is no chat model",
            "custom" => {
                "its ids are of another vocabulary, or its first guess is not for the token right after the context"
            }
            _ => {
                "the drafter was trained for another target or revision, the target is a fine-tune or quantised too \
                 far, the drafter's file has wrong tap layers, mask token or RoPE base, or the text is unlike any that \
                 the drafter was trained on"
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
