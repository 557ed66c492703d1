//! Drafters that see tokens only.

/// A source of guesses at the next tokens. A wrong guess costs time and never changes the output.
///
/// One drafter serves all slots, and is called on the engine's own thread.
///
/// ```
/// use redraft::{Draft, Drafter, Engine, Request};
///
/// /// Guesses that the last token repeats.
/// struct Stutter;
///
/// impl Drafter for Stutter {
///     fn propose(&mut self, context: &[u32], draft: &mut Draft) {
///         while draft.room() > 0 {
///             draft.push(context[context.len() - 1], 0.5);
///         }
///     }
/// }
///
/// let mut draft = Draft::new(2, 768);
/// Stutter.propose(&[4, 5], &mut draft);
/// assert!(draft.tokens().eq([5, 5]));
///
/// let engine = Engine::demo().custom_drafter(Stutter).build()?;
/// let reply = engine.generate(Request::text("Ada the fox").max_tokens(8).ignore_eos(true))?;
/// assert!(reply.stats.drafted() > 0);
/// # Ok::<(), redraft::Error>(())
/// ```
pub trait Drafter: Send + 'static {
    /// Guesses what follows `context`, which is the prompt and the reply so far, and is never empty.
    fn propose(&mut self, context: &[u32], draft: &mut Draft);
}

/// The guesses of one round. See [`Drafter`].
#[derive(Clone, Debug)]
pub struct Draft {
    pub(super) tokens: Vec<(u32, f32)>,
    room: usize,
    vocabulary: usize,
}

impl Draft {
    /// An empty draft for `room` tokens of a vocabulary of this size, to test a drafter with.
    pub fn new(room: usize, vocabulary: usize) -> Self {
        Self { tokens: Vec::new(), room, vocabulary }
    }

    /// The guesses so far.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.tokens.iter().map(|(token, _)| *token)
    }

    /// How many more tokens are wanted.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Adds a guess. `confidence`, from 0 to 1, is its chance of being right if those before it are; the engine
    /// corrects it from experience. A token outside the vocabulary ends the draft, and tokens past the end are ignored.
    pub fn push(&mut self, token: u32, confidence: f32) {
        if self.room == 0 || token as usize >= self.vocabulary {
            self.room = 0;
            return;
        }
        self.room -= 1;
        self.tokens.push((token, if confidence > 0.0 { confidence.min(1.0) } else { 0.0 }));
    }
}

/// Copies what followed the longest earlier occurrence of the context's end.
pub(crate) struct CopyDrafter;

/// A longer match says no more, and the bound keeps the search linear.
const LONGEST_MATCH: usize = 24;

impl Drafter for CopyDrafter {
    fn propose(&mut self, context: &[u32], draft: &mut Draft) {
        let (mut matched, mut source) = (0, 0);
        for end in (1..context.len()).rev() {
            let pairs = context[..end].iter().rev().zip(context.iter().rev());
            let length = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
            if length > matched {
                (matched, source) = (length, end);
            }
            if matched == LONGEST_MATCH {
                break;
            }
        }
        if matched > 0 {
            for (&token, run) in context[source..].iter().cycle().take(draft.room()).zip(matched..) {
                draft.push(token, run as f32 / (run as f32 + 1.5));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copied(context: &[u32], room: usize) -> Vec<u32> {
        let mut draft = Draft::new(room, 100);
        CopyDrafter.propose(context, &mut draft);
        draft.tokens().collect()
    }

    #[test]
    fn copies_after_the_longest_match_and_then_the_latest() {
        assert_eq!(copied(&[1, 2, 3, 4, 9, 2, 5, 1, 2], 2), [3, 4]);
        assert_eq!(copied(&[2, 3, 2, 5, 8, 2], 2), [5, 8]);
        assert_eq!(copied(&[7, 1, 2, 1, 2], 5), [1, 2, 1, 2, 1]);
        assert!(copied(&[1, 2, 3], 4).is_empty());
    }

    #[test]
    fn a_token_outside_the_vocabulary_ends_the_draft() {
        let mut draft = Draft::new(3, 10);
        for token in [1, 10, 2] {
            draft.push(token, f32::NAN);
        }
        assert_eq!(draft.tokens, [(1, 0.0)]);
    }
}
