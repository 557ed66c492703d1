//! Fill-in-the-middle: the prompt that asks a code model for the text between a prefix and a suffix.

use serde::{Deserialize, Serialize};

use super::{MAX_PROMPT_BYTES, Text};
use crate::error::{Result, ensure, error};

/// The tokens before the prefix, before the suffix and before the middle, as each family of models names them.
const FRAMES: [[&str; 3]; 9] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<|prefix|>", "<|suffix|>", "<|middle|>"],
    ["<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"],
];
const REPOSITORY: [&str; 5] = ["<|repo_name|>", "<|fim_repo|>", "<reponame>", "<fim-repo>", "<REPO>"];
const FILE: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|plamo:file_separator|>"];
/// A model may write these after the middle, in place of an end token.
const AFTER_MIDDLE: [&str; 5] = ["<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>"];
/// The repository and the file that is being edited have no names of their own in a request.
const REPOSITORY_NAME: &str = "project\n";
const FILE_NAME: &str = "current\n";

/// The text on both sides of the reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Gap {
    pub prefix: String,
    pub suffix: String,
}

/// Another file, which the model reads first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RelatedFile {
    pub name: String,
    pub text: String,
}

/// A vocabulary's tokens for filling in.
pub(crate) struct Infill<'a> {
    text: &'a Text,
    frame: [u32; 3],
    repository: Option<u32>,
    file: Option<u32>,
    /// Whether a special token's name in a request's text is that token.
    reads_special_tokens: bool,
}

impl<'a> Infill<'a> {
    pub fn new(text: &'a Text, reads_special_tokens: bool) -> Result<Self> {
        let ids = |[prefix, suffix, middle]: [&str; 3]| Some([text.id(prefix)?, text.id(suffix)?, text.id(middle)?]);
        let frame = FRAMES.into_iter().find_map(ids).ok_or_else(|| {
            let example = FRAMES[0][0];
            error!(InvalidInput, "the model cannot fill in the middle: its vocabulary has no tokens such as {example}")
        })?;
        let first_of = |names: &[&str]| names.iter().find_map(|name| text.id(name));
        Ok(Self { text, frame, repository: first_of(&REPOSITORY), file: first_of(&FILE), reads_special_tokens })
    }

    /// The tokens that end the middle, beside the model's end tokens.
    pub fn end_ids(&self) -> impl Iterator<Item = u32> {
        let others = AFTER_MIDDLE.iter().filter_map(|name| self.text.id(name));
        self.frame.into_iter().chain(self.repository).chain(self.file).chain(others)
    }

    /// Of `files`, it has as many of the last as leave it within `room` tokens.
    pub fn prompt(&self, gap: &Gap, files: &[RelatedFile], room: usize) -> Result<Vec<u32>> {
        let in_files: usize = files.iter().map(|file| file.name.len() + file.text.len()).sum();
        let size = gap.prefix.len() + gap.suffix.len() + in_files;
        ensure!(size <= MAX_PROMPT_BYTES, TooLong, "the prompt has {size} bytes; the limit is {MAX_PROMPT_BYTES}");
        let ([prefix, suffix, middle], start) = (self.frame.map(Some), self.text.encode("", true)?);
        let around =
            [self.part(prefix, &gap.prefix)?, self.part(suffix, &gap.suffix)?, self.part(middle, "")?].concat();

        let heading = |token: Option<u32>, name| if token.is_some() { self.part(token, name) } else { Ok(Vec::new()) };
        let (first, last) = (heading(self.repository, REPOSITORY_NAME)?, heading(self.file, FILE_NAME)?);
        let (mut kept, mut length) = (Vec::new(), start.len() + first.len() + last.len() + around.len());
        for RelatedFile { name, text } in files.iter().rev() {
            let parting = if self.file.is_some() { "" } else { "\n\n" };
            let ids = self.part(self.file, &format!("{name}\n{text}{parting}"))?;
            length += ids.len();
            if length > room {
                break;
            }
            kept.push(ids);
        }
        kept.reverse();
        let related = if kept.is_empty() { Vec::new() } else { [first, kept.concat(), last].concat() };
        Ok([start, related, around].concat())
    }

    fn part(&self, token: Option<u32>, text: &str) -> Result<Vec<u32>> {
        let ids = match self.reads_special_tokens {
            true => self.text.encode(text, false)?,
            false => self.text.vocabulary.encode_broken(&self.text.markers().escape_text(text))?,
        };
        Ok(token.into_iter().chain(ids).collect())
    }
}
