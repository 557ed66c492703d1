//! A long call is streamed while it is written, and its pieces join to its arguments.

use redraft::{Engine, Event, Reply, Request};
use serde_json::{Value, json};

use crate::constraints::saying;
use crate::formats::with_marks;
use crate::support::*;
use crate::templates::{Format, GEMMA4, HARMONY, MISTRAL, MISTRAL_LIST};

const TAGS: Format = Format { template: "{# tools #}{{ messages[0].content }}", tokens: &[] };
const AWKWARD: [&str; 14] =
    ["plain words ", "\"", "\\", "\n", "\r\n", "\t", "é🦊", "<b>", "a < b", "]]", "},", "\\u12", "'", "`"];

/// A format, and how it writes a call of `save` with these arguments.
type Syntax = (Format<'static>, fn(&Value) -> String);
const SYNTAXES: [Syntax; 10] = [
    (TAGS, |arguments| in_tags(&arguments.to_string())),
    (TAGS, |arguments| in_tags(&in_ascii(arguments))),
    (TAGS, |arguments| format!("{{\"name\": \"save\", \"parameters\": {arguments:#}}}")),
    (TAGS, |arguments| format!("<function=save>{arguments}</function>")),
    (TAGS, |arguments| {
        let parameters = each(arguments, |key, text| format!("<parameter={key}>\n{text}\n</parameter>\n"));
        format!("<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>")
    }),
    (TAGS, |arguments| {
        let parameters = each(arguments, |key, text| format!("<param name=\"{key}\"><![CDATA[{text}]]></param>"));
        format!("<function name=\"save\">{parameters}</function>")
    }),
    (MISTRAL, |arguments| format!("[TOOL_CALLS]save[ARGS]{arguments}")),
    (MISTRAL_LIST, |arguments| format!("[TOOL_CALLS][{{\"name\": \"save\", \"arguments\": {arguments}}}]")),
    (GEMMA4, |arguments| format!("<|tool_call>call:save{}<tool_call|>", as_gemmas(arguments))),
    (HARMONY, |arguments| format!("<|channel|>commentary to=functions.save json<|message|>{arguments}")),
];

fn in_tags(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"save\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn in_ascii(value: &Value) -> String {
    let unit = |unit: u16| if unit < 128 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
    value.to_string().encode_utf16().map(unit).collect()
}

fn each(arguments: &Value, write: fn(&str, &str) -> String) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    arguments.as_object().unwrap().iter().map(|(key, value)| write(key, &text(value))).collect()
}

fn as_gemmas(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(as_gemmas).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let fields: Vec<_> = fields.iter().map(|(key, value)| format!("{key}:{}", as_gemmas(value))).collect();
            format!("{{{}}}", fields.join(","))
        }
        other => other.to_string(),
    }
}

fn request() -> Request {
    let (text, edits) = (json!({"type": "string"}), json!({"type": "array", "items": {"type": "object"}}));
    let properties = json!({"path": text, "line": {"type": "number"}, "text": text, "edits": edits});
    ask("?").tools([json!({"name": "save", "parameters": {"properties": properties}})])
}

#[derive(Default)]
struct Streamed {
    /// The kinds of the events other than tokens, with repeats left out.
    kinds: Vec<&'static str>,
    pieces: Vec<String>,
    /// The most tokens in a row that no piece followed, since the first piece.
    longest_wait: usize,
    reply: Reply,
}

fn stream(engine: &Engine, request: Request, text: &str) -> Streamed {
    let (mut streamed, mut wait) = (Streamed::default(), 0);
    for event in engine.stream(saying(engine, request, text)).unwrap() {
        match event.unwrap() {
            Event::Token(_) => wait += 1,
            Event::Text(_) => streamed.kinds.push("text"),
            Event::ToolCallBegun { name, .. } => {
                assert_eq!(name, "save");
                streamed.kinds.push("begun");
                wait = 0;
            }
            Event::ToolCallArguments(piece) => {
                streamed.longest_wait = streamed.longest_wait.max(std::mem::take(&mut wait));
                streamed.kinds.push("arguments");
                streamed.pieces.push(piece);
            }
            Event::ToolCallAbandoned => streamed.kinds.push("abandoned"),
            Event::ToolCall(_) => streamed.kinds.push("call"),
            Event::Done(reply) => streamed.reply = *reply,
            _ => {}
        }
    }
    streamed.kinds.dedup();
    streamed
}

#[test]
fn the_pieces_of_a_long_call_join_to_its_arguments_in_every_syntax() {
    let mut rng = Rng(7);
    for (format, write) in SYNTAXES {
        let engine = with_marks(format.template, format.tokens);
        for _ in 0..4 {
            let mut text = |parts| (0..parts).map(|_| AWKWARD[rng.below(AWKWARD.len())]).collect::<String>();
            let edits: Vec<_> = (0..6).map(|at| json!({"at": [at, 2.5], "new": text(4)})).collect();
            let arguments = json!({"path": "3.10", "text": text(120), "line": 7, "edits": edits});
            let written = write(&arguments);
            let streamed = stream(&engine, request().speculation(drafts(0)), &written);
            assert_eq!(streamed.kinds, ["begun", "arguments", "call"], "{written}");
            assert_eq!(streamed.pieces.concat(), arguments.to_string(), "{written}");
            assert_eq!(streamed.reply.tool_calls[0].arguments_json(), arguments.to_string());
            assert!(streamed.pieces.len() > 25 && streamed.longest_wait < 150, "{:?}", streamed.pieces);
            assert_eq!(stream(&engine, request().speculation(drafts(15)), &written).pieces, streamed.pieces);
        }
    }
}

#[test]
fn nothing_is_streamed_that_the_schema_may_yet_change() {
    let (engine, words) = (with_marks(TAGS.template, TAGS.tokens), "word ".repeat(40));
    let (edits, long) = (json!([{"new": words}]), "123456789012345678901234567890");
    for (written, expected) in [
        (
            json!({"text": words, "edits": edits.to_string()}).to_string(),
            json!({"text": words, "edits": edits}).to_string(),
        ),
        (
            format!("{{'edits': [{{'a': 1.50}}, {}], 'line': {long}, }}", "{},".repeat(60)),
            format!("{{\"edits\":[{{\"a\":1.5}}{}],\"line\":{long}}}", ",{}".repeat(60)),
        ),
    ] {
        let streamed = stream(&engine, request(), &in_tags(&written));
        assert_eq!((&streamed.kinds[..], streamed.pieces.concat()), (&["begun", "arguments", "call"][..], expected));
    }
}

#[test]
fn a_schema_that_is_dear_to_type_is_looked_at_less_often() {
    let engine = with_marks(TAGS.template, TAGS.tokens);
    let doubling = |level: usize| match level {
        0 => json!({"type": "string"}),
        _ => json!({"anyOf": vec![json!({"$ref": format!("#/$defs/{}", level - 1)}); 2]}),
    };
    let definitions: Value = (0..=20).map(|level| (level.to_string(), doubling(level))).collect();
    let arguments = json!({"text": "word ".repeat(150)});
    let pieces = [0, 20].map(|level| {
        let parameters = json!({"properties": {"text": {"$ref": format!("#/$defs/{level}")}}, "$defs": definitions});
        let request = ask("?").tools([json!({"name": "save", "parameters": parameters})]);
        let pieces = stream(&engine, request, &in_tags(&arguments.to_string())).pieces;
        assert_eq!(pieces.concat(), arguments.to_string());
        pieces.len()
    });
    assert!(pieces[0] > 50 && pieces[1] == 2, "{pieces:?}");
}

#[test]
fn a_call_that_is_short_or_may_not_count_is_not_begun() {
    let engine = with_marks(TAGS.template, TAGS.tokens);
    let (short, long) = (in_tags(r#"{"text": "a"}"#), in_tags(&json!({"text": "word ".repeat(60)}).to_string()));
    let kinds = |request, text: &str| stream(&engine, request, text).kinds;
    assert_eq!(kinds(request(), &short), ["call"]);
    assert_eq!(kinds(request(), &format!("```\n{long}\n```")), ["text"]);
    assert_eq!(kinds(request(), &format!("<think>{long}</think>No")), ["text"]);
    assert_eq!(kinds(request().parallel_tool_calls(false), &format!("{short}{long}")), ["call"]);
    let both = ["begun", "arguments", "call", "begun", "arguments", "call"];
    assert_eq!(kinds(request().allowed_tools(["save"]), &format!("{long}\n{long}")), both);
}

#[test]
fn a_begun_call_that_comes_to_nothing_is_abandoned() {
    let arguments = json!({"text": "word ".repeat(200)});
    for (format, write) in SYNTAXES {
        let (engine, written) = (with_marks(format.template, format.tokens), write(&arguments));
        let cut = stream(&engine, request().max_tokens(200), &written);
        assert_eq!(cut.kinds, ["begun", "arguments", "abandoned", "text"], "{written}");
        assert!(cut.reply.tool_calls.is_empty() && written.starts_with(&cut.reply.text), "{}", cut.reply.text);
    }
    let repeated = in_tags(&format!("{{\"text\": {}, \"text\": \"b\"}}", arguments["text"]));
    let streamed = stream(&with_marks(TAGS.template, TAGS.tokens), request(), &repeated);
    assert_eq!(streamed.kinds, ["begun", "arguments", "abandoned", "call"]);
    assert_eq!(streamed.reply.tool_calls[0].arguments, json!({"text": "b"}));
}
