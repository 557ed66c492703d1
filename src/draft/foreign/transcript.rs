//! A request's text in the tokens of a drafter that has another vocabulary.

use crate::Result;
use crate::text::{Chat, Section, Text};

/// Later text may merge so many tokens at the end, so they are tokenised again with it.
const UNSETTLED_TOKENS: usize = 4;
/// The bytes of a long text that are read, for each token of the drafter's window.
const BYTES_PER_TOKEN: usize = 3;

/// The drafter's text rules, and the target's.
#[derive(Clone, Copy)]
pub(super) struct Texts<'a> {
    pub own: &'a Text,
    pub target: &'a Text,
}

#[derive(Clone, Debug)]
pub(super) struct Transcript {
    /// In the drafter's vocabulary. There are at most `window`.
    pub tokens: Vec<u32>,
    /// No later text changes the tokens before this one.
    pub settled: usize,
    /// How many of the target's tokens it has read.
    pub read: usize,
    window: usize,
}

impl Transcript {
    /// Reads the target's `prompt`: as a chat in the drafter's own template if it can, and otherwise as the same text.
    pub fn open(texts: Texts, prompt: &[u32], chat: Option<(&Chat, bool)>, window: usize) -> Self {
        let in_template = chat.and_then(|(chat, is_reasoning)| {
            let text = render(texts, chat, is_reasoning).ok()?;
            let start = text.ceil_char_boundary(start_on_grid(text.len(), window * BYTES_PER_TOKEN));
            Some((texts.own.encode(&text[start..], false).ok()?, prompt.len()))
        });
        let as_text = || (texts.own.encode("", true).unwrap_or_default(), start_on_grid(prompt.len(), window / 2));
        let (tokens, read) = in_template.unwrap_or_else(as_text);
        let mut this = Self { settled: tokens.len(), tokens, read, window };
        this.read(texts, prompt);
        this
    }

    /// Goes on to the end of the target's `tokens`. Only the new text and the last few tokens are tokenised.
    pub fn read(&mut self, Texts { own, target }: Texts, tokens: &[u32]) {
        let new = &tokens[self.read.max(tokens.len().saturating_sub(self.window))..];
        let bytes = [own.bytes_of(&self.tokens[self.settled..]), target.bytes_of(new)].concat();
        self.tokens.splice(self.settled.., own.encode_bytes(&bytes));
        self.read = tokens.len();
        let starts_a_character = |&at: &usize| !matches!(own.token_bytes(self.tokens[at]), [0x80..0xc0, ..]);
        let mut places = self.settled..(self.tokens.len() + 1).saturating_sub(UNSETTLED_TOKENS);
        // Bytes that never make a character must not keep the rest unsettled.
        let least = self.tokens.len().saturating_sub(4 * UNSETTLED_TOKENS);
        self.settled = places.rfind(starts_a_character).unwrap_or(self.settled).max(least);
        self.slide();
    }

    /// A transcript that outgrows its window keeps the later half, which the drafter then reads anew.
    fn slide(&mut self) {
        if self.tokens.len() > self.window {
            let dropped = self.tokens.len() - self.window / 2;
            self.tokens.drain(..dropped);
            self.settled = self.settled.saturating_sub(dropped);
        }
    }
}

/// Where to start so as to keep at most `most` of `len`. The place moves in steps of half that, so that the next turn of
/// a conversation mostly starts at the same one, and finds its start in the drafter's memory.
fn start_on_grid(len: usize, most: usize) -> usize {
    len.saturating_sub(most).next_multiple_of(most / 2)
}

/// The reply's reasoning is text to the drafter, so its own template must open none, and the target's opener follows.
fn render(Texts { own, target }: Texts, chat: &Chat, is_reasoning: bool) -> Result<String> {
    let opener = |text: &Text| text.format().markup().reasoning.map_or("", |reasoning| reasoning.opener);
    let prompt = own.prompt(chat.clone().without_images())?;
    let opens_its_own = prompt.section == Section::Reasoning;
    let mut text = prompt.into_text();
    if !chat.continues {
        text.truncate(text.rfind(opener(own)).filter(|_| opens_its_own).unwrap_or(text.len()));
        text += if is_reasoning { opener(target) } else { "" };
    }
    Ok(text)
}
