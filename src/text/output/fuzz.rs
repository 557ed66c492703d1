//! The properties of [`Output`] that hold for any bytes, for property tests and for the fuzzer.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Output, Parsing, Piece, Section};
use crate::text::format::{ChatFormat, Clues, recognise};

/// Input bytes from 0xC0 up stand for these, so that random input reaches deep into the markup.
const FRAGMENTS: [&str; 30] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function=",
    "</function>",
    "<parameter=",
    "</parameter>",
    "<tool_call>\n<function=run>\n",
    "<parameter=text>\n",
    "<parameter=count>\n",
    "\n</parameter>\n",
    "\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>\n{\"name\": \"run\", \"arguments\": {\"text\": \"",
    "\"}}\n</tool_call>",
    "\n",
    "\n\n",
    "<",
    ">",
    "\\",
    "7",
    "ab",
    "é",
    "🦊",
    "`",
    "\n```\n",
    "\n```xml\n",
    "<function name=\"run\">",
    "<param name=\"text\">",
    "</param>",
];

pub(super) fn tools() -> Vec<Value> {
    let properties = json!({"text": {"type": "string"}, "count": {"type": "integer"}});
    vec![json!({"type": "function", "function": {"name": "run", "parameters": {"properties": properties}}})]
}

pub(super) fn chat(start: Section, tools: &[Value]) -> Parsing {
    Parsing::chat(qwen(), start, tools, Default::default())
}

pub(super) fn qwen() -> Arc<dyn ChatFormat> {
    recognise(&Clues { template: "<tool_call>", has_token: &|_| false })
}

impl Output {
    pub(super) fn push(&mut self, bytes: &[u8], pieces: &mut Vec<Piece>) -> bool {
        self.push_bytes(bytes);
        self.take(pieces)
    }
}

/// The pieces, with neighbours of one kind joined, and whether a stop string ended them.
pub(super) fn run<'a>(cuts: impl Iterator<Item = &'a [u8]>, stops: &[String], parsing: &Parsing) -> (Vec<Piece>, bool) {
    let mut output = Output::new(&Vec::from_iter(stops.iter().map(|stop| stop.as_str().into())), parsing.clone());
    let mut pieces = Vec::new();
    let stopped = cuts.fold(false, |_, cut| output.push(cut, &mut pieces));
    output.finish(&mut pieces);
    let mut joined = Vec::new();
    for piece in pieces {
        assert!(!matches!(&piece, Piece::Text(text) | Piece::Reasoning(text) if text.is_empty()), "an empty piece");
        match (joined.last_mut(), piece) {
            (Some(Piece::Text(last)), Piece::Text(text)) | (Some(Piece::Reasoning(last)), Piece::Reasoning(text)) => {
                *last += &text;
            }
            (_, piece) => joined.push(piece),
        }
    }
    (joined, stopped)
}

fn expand(data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &byte in data {
        match byte.checked_sub(0xc0) {
            Some(index @ 0..60) => bytes.extend(FRAGMENTS[usize::from(index / 2)].as_bytes()),
            _ => bytes.push(byte),
        }
    }
    bytes
}

/// Reads `data` as a cut size, two stop strings and a reply, and panics if streaming that reply breaks a promise.
pub fn fuzz_streams(data: &[u8]) {
    let Some((&[cut, first, second], data)) = data.split_first_chunk() else { return };
    let bytes = expand(data);
    let text = String::from_utf8_lossy(&bytes);
    // Stop strings are taken from the reply, so that they occur; the second often goes wrong at its end.
    let excerpt = |at: u8| text.chars().skip(usize::from(at / 4) * 4).take(usize::from(at % 4) * 2).collect::<String>();
    let stops = [excerpt(first), excerpt(second) + "a"];
    let matches = stops.iter().filter(|stop| !stop.is_empty());
    let stop_at = matches.filter_map(|stop| text.find(stop.as_str()).map(|at| (at + stop.len(), at))).min();
    let kept = &text[..stop_at.map_or(text.len(), |(_, start)| start)];
    let unchanged: Vec<Piece> = (!kept.is_empty()).then(|| Piece::Text(kept.into())).into_iter().collect();

    let tools = tools();
    let modes = [
        (Parsing::plain(), true),
        (chat(Section::Undecided, &[]), !kept.contains("<think>")),
        (
            chat(Section::Undecided, &tools),
            ["<think>", "<tool_call>", "<function=run>", "\"run\""].iter().all(|it| !kept.contains(it)),
        ),
        (chat(Section::Reasoning, &tools), false),
    ];
    for (parsing, is_plain) in modes {
        let (whole, stopped) = run([&bytes[..]].into_iter(), &stops, &parsing);
        // A reply that ends inside a character gets its last one only when it is finished.
        assert!(stopped == stop_at.is_some() || text.ends_with(char::REPLACEMENT_CHARACTER));
        for size in [1, usize::from(cut % 16) + 2] {
            assert_eq!(run(bytes.chunks(size), &stops, &parsing), (whole.clone(), stopped), "cut every {size} bytes");
        }
        assert_eq!(run([kept.as_bytes()].into_iter(), &[], &parsing).0, whole, "a stop string only cuts the text");
        if is_plain {
            assert_eq!(whole, unchanged);
        }
    }
}
