//! Tokenizer, chat template, streamed decoding, and the parsing of reasoning and tool calls.

mod spec;

pub(crate) use spec::{TextSpec, VocabularySpec};
