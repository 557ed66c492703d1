//! Log-probabilities in OpenAI's two shapes. They are most of a reply's bytes, so each is made only as it is written.

use std::collections::HashSet;

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::{Engine, Logprobs};

/// One token of a choice.
pub(super) struct Scored {
    pub id: u32,
    /// A prompt's first token has none.
    pub logprobs: Option<Logprobs>,
    /// Where it begins in the choice's text, in characters.
    pub offset: usize,
}

/// Counts the characters of a text that comes as tokens.
#[derive(Default)]
pub(super) struct Offsets {
    whole: usize,
    /// The last bytes, if they are no character yet.
    partial: Vec<u8>,
}

impl Offsets {
    /// Returns the characters before these bytes.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        let before = self.whole + usize::from(!self.partial.is_empty());
        self.partial.extend(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let done = self.partial.len() - tail;
        self.whole += String::from_utf8_lossy(&self.partial[..done]).chars().count();
        self.partial.drain(..done);
        before
    }
}

/// Is written as the list that its function gives.
struct List<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for List<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

/// The `logprobs` of a choice.
pub(super) struct Table<'a> {
    pub engine: &'a Engine,
    pub tokens: Vec<Scored>,
    pub is_chat: bool,
}

#[derive(serde::Serialize)]
struct Entry<'a> {
    token: String,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

/// Is written as an object.
struct Alternatives(Vec<(String, f64)>);

impl Serialize for Alternatives {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

impl Table<'_> {
    fn spelling(&self, id: u32) -> String {
        String::from_utf8_lossy(self.engine.token_bytes(id)).into_owned()
    }

    fn entry(&self, &(id, logprob): &(u32, f32)) -> Entry<'_> {
        let (token, bytes) = (self.spelling(id), self.engine.token_bytes(id));
        Entry { token, logprob: logprob.into(), bytes, top_logprobs: None }
    }

    fn chat_entry(&self, token: &Scored) -> Option<Entry<'_>> {
        let logprobs = token.logprobs.as_ref()?;
        let top_logprobs = Some(logprobs.top.iter().map(|it| self.entry(it)).collect());
        Some(Entry { top_logprobs, ..self.entry(&(token.id, logprobs.logprob)) })
    }

    /// The completion route lists the chosen token even when it is not among the likeliest.
    fn alternatives(&self, token: &Scored) -> Option<Alternatives> {
        let (logprobs, mut spellings) = (token.logprobs.as_ref()?, HashSet::new());
        let all = logprobs.top.iter().copied().chain([(token.id, logprobs.logprob)]);
        let spelled = all.map(|(id, logprob)| (self.spelling(id), logprob.into()));
        // Parts of characters share one spelling; the likeliest keeps it.
        Some(Alternatives(spelled.filter(|(token, _)| spellings.insert(token.clone())).collect()))
    }
}

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, tokens) = (serializer.serialize_map(None)?, || self.tokens.iter());
        if self.is_chat {
            map.serialize_entry("content", &List(|| tokens().filter_map(|token| self.chat_entry(token))))?;
            map.serialize_entry("refusal", &())?;
        } else {
            let logprob = |token: &Scored| token.logprobs.as_ref().map(|it| f64::from(it.logprob));
            map.serialize_entry("tokens", &List(|| tokens().map(|token| self.spelling(token.id))))?;
            map.serialize_entry("token_logprobs", &List(|| tokens().map(logprob)))?;
            map.serialize_entry("top_logprobs", &List(|| tokens().map(|token| self.alternatives(token))))?;
            map.serialize_entry("text_offset", &List(|| tokens().map(|token| token.offset)))?;
        }
        map.end()
    }
}
