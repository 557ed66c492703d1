//! Made-up chats that show what a template does.

use serde_json::{Value, json};

use super::output::{Binding, Output, Parsing, Piece, Section};
use super::template::Template;
use super::{Chat, Message, Text, ToolCall};

/// No template has this word of its own, and none trims or escapes it.
pub(super) const WORD: &str = "Qx7probe7xQ";
const TOOL: &str = "look";

pub(super) fn tool() -> Value {
    let path = json!({"type": "string", "description": "A file."});
    let parameters = json!({"type": "object", "properties": {"path": path}, "required": ["path"]});
    json!({"type": "function", "function": {"name": TOOL, "description": "Shows a file.", "parameters": parameters}})
}

fn call() -> ToolCall {
    ToolCall::new(TOOL, json!({"path": WORD}))
}

/// A model writes calls as its template shows them. Returns one so written, if [`Output`] does not read it.
pub(super) fn unread_call(text: &Text, template: &Template) -> Option<String> {
    let written = written_call(template)?;
    let parsing = Parsing::chat(text.format.clone(), Section::Undecided, &[tool()], Binding::default());
    let (mut output, mut pieces) = (Output::new(&[], parsing), Vec::new());
    for id in text.encode(&written, false).ok()? {
        output.push_token(text, id, false, &mut pieces);
    }
    output.finish(&mut pieces);
    (!pieces.contains(&Piece::ToolCall(call()))).then(|| written.trim().replace(WORD, "a"))
}

/// The assistant's turn with a call, from where it differs from a turn with an answer.
fn written_call(template: &Template) -> Option<String> {
    let render = |turn| {
        let chat = Chat { messages: vec![Message::user("?"), turn], tools: vec![tool()], ..Chat::default() };
        template.render(&Chat { continues: true, ..chat }).ok()
    };
    // Some templates want ids of nine characters.
    let tool_calls = vec![ToolCall { id: Some("call00001".into()), ..call() }];
    let (called, answered) =
        (render(Message { tool_calls, ..Message::assistant("") })?, render(Message::assistant(WORD))?);
    let (start, _) = called.char_indices().zip(answered.chars()).find(|((_, ours), theirs)| ours != theirs)?.0;
    // The two may part in the middle of a tag.
    let start = called[..start].rfind('<').filter(|&open| !called[open..start].contains('>')).unwrap_or(start);
    called[start..].contains(WORD).then(|| called[start..].into())
}
