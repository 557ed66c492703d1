//! Reads what may be a tool call, in any of these formats:
//!
//! ```text
//! Qwen3:   <tool_call> {"name": "weather", "arguments": {"city": "Oslo"}} </tool_call>
//! Qwen3.5: <tool_call> <function=weather> <parameter=city> Oslo </parameter> </function> </tool_call>
//! Llama 3: {"name": "weather", "parameters": {"city": "Oslo"}}
//! ```
//!
//! Without `<tool_call>` before it, a call must name a tool that was offered. A reader finds the end with constant work
//! for each character, and the call is then parsed once.

use super::json_call::JsonReader;
use super::schema::Schemas;
use super::tagged_call::TagReader;
use crate::text::ToolCall;
use crate::text::markup::{CALL, FUNCTION};

pub(super) enum Progress {
    Open,
    /// The call is complete, or can no longer become one.
    Ended,
}

/// What became of the text that a reader took.
pub(super) enum Reading {
    /// Its first bytes, so many, are this call.
    Call(ToolCall, usize),
    /// It is text, and another call can begin only from this byte on.
    Text(usize),
}

enum Format {
    /// After `<tool_call>`, whose length with the white space so far is this.
    Undecided(usize),
    Json(JsonReader),
    Tags(TagReader),
}

pub(super) struct CallReader {
    text: String,
    format: Format,
}

impl CallReader {
    /// `opener` is `<tool_call>`, `<function=` or `{`.
    pub fn new(opener: &str) -> Self {
        let format = match opener {
            CALL => Format::Undecided(CALL.len()),
            FUNCTION => Format::Tags(TagReader::new(0)),
            _ => Format::Json(JsonReader::new(0)),
        };
        Self { text: opener.into(), format }
    }

    pub fn push(&mut self, c: char, tools: &Schemas) -> Progress {
        self.text.push(c);
        match &mut self.format {
            Format::Json(reader) => return reader.push(&self.text, c),
            Format::Tags(reader) => return reader.push(&self.text, c, tools),
            &mut Format::Undecided(start) => match &self.text[start..] {
                "{" => self.format = Format::Json(JsonReader::new(start)),
                FUNCTION => self.format = Format::Tags(TagReader::new(start)),
                so_far if so_far.trim().is_empty() => self.format = Format::Undecided(self.text.len()),
                so_far if FUNCTION.starts_with(so_far) => {}
                _ => return Progress::Ended,
            },
        }
        Progress::Open
    }

    /// All the text that it took, and what that is.
    pub fn finish(self, tools: &Schemas) -> (String, Reading) {
        let (call, next_call) = match &self.format {
            Format::Undecided(_) => (None, None),
            Format::Json(reader) => (reader.parse(&self.text, tools).map(|call| (call, self.text.len())), None),
            Format::Tags(reader) => (reader.parse(&self.text, tools), reader.next_call),
        };
        let reading = match call.filter(|(call, _)| !call.name.is_empty()) {
            Some((call, length)) => Reading::Call(call, length),
            // Only its last tag may open another call, which keeps the work linear.
            None => Reading::Text(next_call.or(self.text.rfind('<').filter(|&at| at > 0)).unwrap_or(self.text.len())),
        };
        (self.text, reading)
    }
}
