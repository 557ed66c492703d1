//! Where in a text to copy from: after the longest match, or where an edit has left off a long copy.

use std::sync::Arc;

use crate::model::is_image_row;

/// A longer match says no more, and the bound keeps the search linear.
pub(in crate::draft) const LONGEST_MATCH: usize = 24;
/// A copy that has run for so many tokens is taken up again after it breaks.
const LONG_RUN: usize = 8;
/// The most tokens that an edit adds, or leaves out.
const LONGEST_EDIT: usize = 16;
/// A match right after an edit counts as if it were longer by this much.
const RESUMED_RUN: usize = 3;

#[derive(Clone, Debug)]
pub(super) enum Source {
    Context,
    Other(Arc<[u32]>),
}

impl Source {
    fn text<'a>(&'a self, context: &'a [u32]) -> &'a [u32] {
        match self {
            Self::Context => context,
            Self::Other(text) => text,
        }
    }
}

/// A place to copy from.
#[derive(Clone, Debug)]
pub(super) struct Passage {
    pub source: Source,
    /// The index of the first token to copy.
    pub next: usize,
    /// How many tokens before it match the context's end.
    pub run: usize,
}

/// The length of the end that both share, up to [`LONGEST_MATCH`].
pub(super) fn shared_end(a: &[u32], b: &[u32]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
}

impl Passage {
    /// After the longest match from `start` on, and of several the latest.
    pub fn search(source: Source, start: usize, context: &[u32]) -> Option<Self> {
        let (text, mut run, mut next) = (source.text(context), 0, 0);
        for end in (start + 1..text.len()).rev() {
            let length = shared_end(&text[start..end], context);
            if length > run {
                (run, next) = (length, end);
            }
            if run == LONGEST_MATCH {
                break;
            }
        }
        (run > 0).then_some(Self { source, next, run })
    }

    /// The tokens with their confidences. A copy from the context goes on with what it has copied, and
    /// none goes into an image.
    pub fn guesses<'a>(&'a self, context: &'a [u32]) -> impl Iterator<Item = (u32, f32)> {
        let rest = &self.source.text(context)[self.next..];
        let count = if matches!(self.source, Source::Context) { usize::MAX } else { rest.len() };
        rest.iter().cycle().take(count).take_while(|&&id| !is_image_row(id)).zip(self.run..).map(|(&token, run)| {
            // The longer a copy has run, the likelier it is to go on: about even after three tokens.
            let odds = (run as f32).powf(1.5) / 5.0;
            (token, odds / (1.0 + odds))
        })
    }
}

/// A passage, and the length of the context that it matched.
type Mark = (Passage, usize);

/// What a reply has been copying.
#[derive(Clone, Default)]
pub(super) struct Trail {
    /// The best passage of the last round.
    lead: Option<Mark>,
    /// The latest that ran long, as far as it went.
    long: Option<Mark>,
}

impl Trail {
    /// For a reply that is expected to be `text`, after a prompt of this length.
    pub fn at_start_of(text: Arc<[u32]>, prompt_len: usize) -> Self {
        Self { lead: Some((Passage { source: Source::Other(text), next: 0, run: LONG_RUN }, prompt_len)), long: None }
    }

    pub fn lead(&mut self, passage: Option<Passage>, context_len: usize) {
        self.lead = passage.map(|passage| (passage, context_len));
    }

    /// The passages with which the long copy may go on.
    pub fn follow(&mut self, context: &[u32]) -> Vec<Passage> {
        if let Some((mut passage, len)) = self.lead.take() {
            let copied = passage.source.text(context)[passage.next..].iter().zip(&context[len..]);
            let agreed = copied.take_while(|(a, b)| a == b).count();
            (passage.next, passage.run) = (passage.next + agreed, passage.run + agreed);
            if passage.run >= LONG_RUN {
                self.long = Some((passage, len + agreed));
            }
        }
        let Some((passage, len)) = &self.long else { return Vec::new() };
        let mut passages = match &context[*len..] {
            [] => vec![passage.clone()],
            edit if edit.len() <= LONGEST_EDIT => resumptions(passage, edit, context),
            _ => Vec::new(),
        };
        passages.retain(|passage| passage.next < passage.source.text(context).len());
        passages
    }
}

/// Where `broken` may go on, now that the reply has `edit` in place of its next tokens.
fn resumptions(broken: &Passage, edit: &[u32], context: &[u32]) -> Vec<Passage> {
    let rest = &broken.source.text(context)[broken.next..];
    let after = |skipped: usize, run| Passage { source: broken.source.clone(), next: broken.next + skipped, run };
    let matches = (1..=rest.len().min(2 * LONGEST_EDIT)).map(|skipped| (shared_end(&rest[..skipped], edit), skipped));
    // Of equal matches, the likeliest replaces as many tokens as the edit has.
    match matches.max_by_key(|&(run, skipped)| (run, std::cmp::Reverse(skipped.abs_diff(edit.len())))) {
        Some((run @ 1.., skipped)) => vec![after(skipped, run + RESUMED_RUN)],
        // No token has matched again yet, so the edit may have replaced as many as it has, or none.
        _ => vec![after(edit.len(), if edit.len() == 1 { RESUMED_RUN } else { 1 }), after(0, 1)],
    }
}
