//! Reads what may be a tool call, in any of these syntaxes:
//!
//! ```text
//! Qwen3:     <tool_call> {"name": "weather", "arguments": {"city": "Oslo"}} </tool_call>
//! Qwen3.5:   <tool_call> <function=weather> <parameter=city> Oslo </parameter> </function> </tool_call>
//! Llama 3:   {"name": "weather", "parameters": {"city": "Oslo"}}
//! Llama 3.1: <function=weather>{"city": "Oslo"}</function>
//! MiniCPM5:  <function name="weather"><param name="city">Oslo</param></function>
//! ```
//!
//! Without `<tool_call>` before it, a call must name a tool that was offered. A reader finds the end with constant work
//! for each character, and the call is then parsed.

use super::minicpm::{XML_FUNCTION, XmlReader};
use super::qwen3::{CALL, JsonReader};
use super::qwen35::{FUNCTION, TagReader};
use crate::text::output::Schemas;
use crate::text::{ToolCall, lenient};

pub(super) enum Progress {
    Open,
    /// The call is complete, or can no longer become one.
    Ended,
}

/// What became of the text that a reader took.
pub(super) enum Reading {
    /// The first bytes of the text, so many, are this call.
    Call(ToolCall, usize),
    /// The text is no call, and another call can begin only from this byte on.
    Text(usize),
}

#[derive(Clone)]
enum Syntax {
    /// After `<tool_call>`, whose length with the white space so far is this.
    Undecided(usize),
    Json(JsonReader),
    Tags(TagReader),
    /// The arguments of the function with this name.
    Arguments(String, JsonReader),
    Xml(XmlReader),
}

#[derive(Clone)]
pub(super) struct CallReader {
    text: String,
    syntax: Syntax,
}

impl CallReader {
    /// `opener` is `<tool_call>`, `<function=`, `<function name=` or `{`.
    pub fn new(opener: &str) -> Self {
        let syntax = match opener {
            CALL => Syntax::Undecided(CALL.len()),
            FUNCTION => Syntax::Tags(TagReader::new(0)),
            XML_FUNCTION => Syntax::Xml(XmlReader::new(0)),
            _ => Syntax::Json(JsonReader::new(0)),
        };
        Self { text: opener.into(), syntax }
    }

    pub fn push(&mut self, c: char, tools: &Schemas) -> Progress {
        self.text.push(c);
        match &mut self.syntax {
            Syntax::Json(reader) | Syntax::Arguments(_, reader) => return reader.push(&self.text, c),
            Syntax::Xml(reader) => return reader.push(&self.text, c, tools),
            Syntax::Tags(reader) => match (c == '{').then(|| reader.lone_name(&self.text)).flatten() {
                Some(name) => self.syntax = Syntax::Arguments(name.into(), JsonReader::new(self.text.len() - 1)),
                None => return reader.push(&self.text, c, tools),
            },
            &mut Syntax::Undecided(start) => match &self.text[start..] {
                "{" => self.syntax = Syntax::Json(JsonReader::new(start)),
                FUNCTION => self.syntax = Syntax::Tags(TagReader::new(start)),
                XML_FUNCTION => self.syntax = Syntax::Xml(XmlReader::new(start)),
                so_far if so_far.trim().is_empty() => self.syntax = Syntax::Undecided(self.text.len()),
                so_far if FUNCTION.starts_with(so_far) || XML_FUNCTION.starts_with(so_far) => {}
                _ => return Progress::Ended,
            },
        }
        Progress::Open
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// See [`Reader::begun_call`](crate::text::output::Reader::begun_call).
    pub fn begun(&self, tools: &Schemas) -> Option<ToolCall> {
        let call = match &self.syntax {
            Syntax::Undecided(_) => None,
            Syntax::Json(reader) => reader.parse(&self.text, tools, lenient::parse_begun),
            Syntax::Arguments(name, reader) => reader.parse_arguments(name, &self.text, tools, lenient::parse_begun),
            Syntax::Xml(reader) => reader.parse_begun(&self.text, tools),
            Syntax::Tags(reader) => reader.parse_begun(&self.text, tools),
        };
        call.filter(|call| !call.name.is_empty())
    }

    /// All the text that it took, and what that is.
    pub fn finish(self, tools: &Schemas) -> (String, Reading) {
        let whole = |call: Option<ToolCall>| (call.map(|call| (call, self.text.len())), None);
        let (call, next_call) = match &self.syntax {
            Syntax::Undecided(_) => (None, None),
            Syntax::Json(reader) => whole(reader.parse(&self.text, tools, lenient::parse)),
            Syntax::Arguments(name, reader) => whole(reader.parse_arguments(name, &self.text, tools, lenient::parse)),
            Syntax::Xml(reader) => whole(reader.parse(&self.text, tools)),
            Syntax::Tags(reader) => (reader.parse(&self.text, tools), reader.next_call),
        };
        let reading = match call.filter(|(call, _)| !call.name.is_empty()) {
            Some((call, length)) => Reading::Call(call, length),
            // Only its last tag may open another call, which keeps the work linear.
            None => Reading::Text(next_call.or(self.text.rfind('<').filter(|&at| at > 0)).unwrap_or(self.text.len())),
        };
        (self.text, reading)
    }
}
