//! Tokenizer, chat template, streamed decoding, and the parsing of reasoning and tool calls.

mod escape;
pub(crate) mod format;
mod history;
mod infill;
mod lenient;
mod marks;
mod message;
mod message_json;
mod output;
mod pictures;
mod plain_tools;
mod probe;
mod prompt;
mod python;
mod spec;
mod template;
mod template_file;
mod terminal;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::sync::{Arc, OnceLock};

pub(crate) use infill::{Gap, Infill, RelatedFile};
pub(crate) use marks::{Mark, Marks, ReasoningTokens};
pub(crate) use message::Chat;
pub use message::{Effort, Message, Role, ToolCall};
#[cfg(feature = "grammar")]
pub(crate) use output::Symbol;
#[cfg(fuzzing)]
pub use output::fuzz_streams;
pub(crate) use output::{Binding, Ending, Parsing, Piece, ReasoningBudget, ReplyText, Section};
pub(crate) use prompt::Prompt;
pub(crate) use spec::{BuiltText, GgufVocabulary, TOOL_USE, TextSpec, VocabularySpec, named_template};
pub use terminal::printable;

use crate::error::{Result, ensure, error};
use crate::images::Image;
use escape::Markers;
use format::{ChatFormat, Clues, END_TOKENS, TURN_OPENERS};
use template::Template;
use vocabulary::Vocabulary;

/// 16 bytes for each token of the longest published context.
const MAX_PROMPT_BYTES: usize = 4 << 20;

/// An image, after its place in a text or a list of tokens.
pub(crate) type ImageAt = (usize, Image);

/// A model's tokenizer and chat template.
pub(crate) struct Text {
    vocabulary: Vocabulary,
    format: Arc<dyn ChatFormat>,
    marks: Marks,
    /// Raw prompts work without a template, so its faults wait until a chat needs it.
    template: Result<Template>,
    tool_template: Option<Result<Template>>,
    /// A call in the template's format, if that format is not read.
    unread_call: OnceLock<Option<String>>,
    markers: OnceLock<Markers>,
    /// Whether the template reads `/think` and `/no_think` in a system message, and deletes them.
    has_switches: bool,
    end_ids: Vec<u32>,
    checkpoint_ids: Vec<u32>,
}

impl Text {
    pub fn new(spec: TextSpec) -> Result<Self> {
        let vocabulary = Vocabulary::new(spec.vocabulary).map_err(|error| error.context("tokenizer"))?;
        let sources = [&spec.chat_template, &spec.tool_template].map(|source| source.as_deref().unwrap_or_default());
        let has_token = |name: &str| vocabulary.id(name).is_some();
        let format = format::recognise(&Clues { template: &sources.concat(), has_token: &has_token });
        let (markup, has_switches) = (format.markup(), sources.iter().any(|source| source.contains("/no_think")));
        let marks = Marks::new(markup, &vocabulary);
        let mut end_ids = spec.end_ids;
        let ends = END_TOKENS.iter().chain(markup.end_tokens).copied().chain(spec.eos_token.as_deref());
        end_ids.extend(ends.filter_map(|name| vocabulary.id(name)));
        // Converters take some marks, which end only a part of a reply, for end tokens.
        end_ids.retain(|&id| !marks.is_exclusive(id));
        end_ids.sort_unstable();
        end_ids.dedup();
        let openers = TURN_OPENERS.iter().chain(markup.turn_openers);
        let checkpoint_ids = openers.filter_map(|name| vocabulary.id(name)).collect();
        let compile = |source| {
            Template::new(source, spec.bos_token.clone(), spec.eos_token.clone()).map(|it| it.in_format(format.clone()))
        };
        Ok(Self {
            vocabulary,
            template: compile(spec.chat_template),
            tool_template: spec.tool_template.map(|source| compile(Some(source))),
            format,
            marks,
            unread_call: OnceLock::new(),
            markers: OnceLock::new(),
            has_switches,
            end_ids,
            checkpoint_ids,
        })
    }

    /// Special tokens in `text` are recognised. `add_bos` adds one only if the model wants it and `text` has none.
    pub fn encode(&self, text: &str, add_bos: bool) -> Result<Vec<u32>> {
        let size = text.len();
        ensure!(size <= MAX_PROMPT_BYTES, TooLong, "the prompt has {size} bytes; the limit is {MAX_PROMPT_BYTES}");
        let mut ids = self.vocabulary.encode(text)?;
        if let Some(bos) = self.vocabulary.bos().filter(|bos| add_bos && ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The tokens of text within a reply.
    pub fn encode_sequel(&self, text: &str) -> Result<Vec<u32>> {
        let mark = self.id(text).filter(|&id| self.marks.get(id).is_some());
        mark.map_or_else(|| self.vocabulary.encode_sequel(text), |id| Ok(vec![id]))
    }

    /// The same for bytes that need not be whole characters. It is for guesses: what has no token is left out.
    pub fn encode_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let mut ids = Vec::new();
        for chunk in bytes.utf8_chunks() {
            ids.extend(self.encode_sequel(chunk.valid()).unwrap_or_default());
            let mut rest = chunk.invalid();
            while let Some((len, id)) =
                (1..=rest.len()).rev().find_map(|len| Some((len, self.id_of_bytes(&rest[..len])?)))
            {
                ids.push(id);
                rest = &rest[len..];
            }
        }
        ids
    }

    /// The tokens whose bytes begin with these, the shortest first.
    pub fn ids_starting_with(&self, bytes: &[u8]) -> &[u32] {
        self.vocabulary.ids_starting_with(bytes)
    }

    pub fn id_of_bytes(&self, bytes: &[u8]) -> Option<u32> {
        self.ids_starting_with(bytes).first().copied().filter(|&id| self.token_bytes(id) == bytes)
    }

    /// The special tokens and added tags, less those that are only reserved, in the order of their ids.
    pub fn markers_in_use(&self) -> Vec<u32> {
        let is_reserved = |id: u32| {
            let name = String::from_utf8_lossy(self.token_bytes(id)).to_lowercase();
            ["reserved", "unused", "<special_"].iter().any(|word| name.contains(word))
        };
        let mut ids: Vec<u32> = self.vocabulary.markers().filter(|&id| !is_reserved(id)).collect();
        ids.sort_unstable();
        ids
    }

    /// Whether the tokenizer puts a space before a text, so that the model writes one before its own.
    pub fn adds_space(&self) -> bool {
        self.vocabulary.adds_space()
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn prompt(&self, chat: Chat) -> Result<Prompt> {
        if chat.messages.iter().any(|message| message.images().len() > 0) {
            ensure!(self.image_pad_id().is_some(), Unsupported, "the model takes no images");
        }
        prompt::build(self.template(!chat.tools.is_empty())?, self.markers(), chat)
    }

    fn template(&self, has_tools: bool) -> Result<&Template> {
        self.tool_template.as_ref().filter(|_| has_tools).unwrap_or(&self.template).as_ref().map_err(Clone::clone)
    }

    fn markers(&self) -> &Markers {
        self.markers.get_or_init(|| {
            let frames_turn = |id| self.end_ids.contains(&id) || self.checkpoint_ids.contains(&id);
            let is_hidden = |id| self.is_special(id) || frames_turn(id) || !self.format.markup().marks_may_be_spelled;
            let marker = |id| Some((str::from_utf8(self.token_bytes(id)).ok()?, is_hidden(id)));
            Markers::new(&self.vocabulary.markers().filter_map(marker).collect::<Vec<_>>(), self.has_switches)
        })
    }

    /// Whether tools reach the model as text of ours, since its template has no place for them.
    pub fn has_plain_tools(&self) -> bool {
        self.template(true).is_ok_and(Template::has_plain_tools)
    }

    /// Whether a chat may have tools.
    pub fn shows_tools(&self) -> bool {
        self.template(true).is_ok_and(Template::shows_tools)
    }

    /// Refuses tools whose calls would come back as text, when the model is free to write them in its own way.
    pub fn check_calls_are_read(&self) -> Result<()> {
        let template = self.template(true)?;
        if let Some(call) = self.unread_call.get_or_init(|| probe::unread_call(self, template)) {
            return Err(error!(
                InvalidInput,
                "`tools` cannot be used: the chat template writes calls in a format that is not read, as in {call:?}"
            ));
        }
        Ok(())
    }

    /// The ids, and each image with the index of the one pad token that stands for it. A template writes its own first
    /// token, as in transformers.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<(Vec<u32>, Vec<ImageAt>)> {
        let Prompt { text, has_breaks, images, .. } = prompt;
        let ids = if *has_breaks { self.vocabulary.encode_broken(text) } else { self.encode(text, false) }?;
        let pad = self.image_pad_id().filter(|_| !images.is_empty());
        let places: Vec<usize> = (0..ids.len()).filter(|&at| Some(ids[at]) == pad).collect();
        ensure!(places.len() == images.len(), Unsupported, "the tokenizer does not keep {} whole", pictures::PAD);
        Ok((ids, places.into_iter().zip(images.iter().cloned()).collect()))
    }

    /// The token that stands for an image's rows, if the vocabulary has it and the two that go round it.
    pub fn image_pad_id(&self) -> Option<u32> {
        self.id(pictures::START).and(self.id(pictures::END)).and(self.id(pictures::PAD))
    }

    pub fn format(&self) -> &Arc<dyn ChatFormat> {
        &self.format
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    /// The token that is exactly this text.
    pub fn id(&self, token: &str) -> Option<u32> {
        self.vocabulary.id(token)
    }

    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// The ids that open a chat turn.
    pub fn checkpoint_ids(&self) -> &[u32] {
        &self.checkpoint_ids
    }

    /// Empty for an id without text. The bytes need not be whole characters.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.vocabulary.bytes(id)
    }

    /// Whether a reply's text leaves the token out.
    pub fn is_special(&self, id: u32) -> bool {
        self.vocabulary.is_special(id) && self.marks.get(id).is_none()
    }

    pub fn bytes_of(&self, ids: &[u32]) -> Vec<u8> {
        ids.iter().flat_map(|&id| self.token_bytes(id)).copied().collect()
    }

    /// The text of `ids`, special tokens included, without a space that the tokenizer would have put before it.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes = self.bytes_of(ids);
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| self.adds_space()).unwrap_or(&bytes)).into_owned()
    }

    /// The embeddings that the model needs. Gemma 3 1B has none for its last token, which stands for images.
    pub fn needed_size(&self) -> usize {
        let is_needed = |&id: &usize| !self.is_special(id as u32) && !self.token_bytes(id as u32).is_empty();
        let last_used = self.end_ids.iter().chain(&self.checkpoint_ids).map(|&id| id as usize).max();
        (0..self.size()).rfind(is_needed).max(last_used).map_or(0, |id| id + 1)
    }

    /// One more than the highest id with text.
    pub fn size(&self) -> usize {
        self.vocabulary.size()
    }
}
