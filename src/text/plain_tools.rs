//! Tools for a model whose template has no place for them. Definitions, calls and results become ordinary text, in the
//! tags that the most models have seen, and a grammar holds the calls to their schemas.

use super::format::ChatFormat;
use super::history::calls_to_text;
use super::message::spaced;
use super::{Chat, Message, Role};

const BEFORE_TOOLS: &str = "You can call these tools:";
/// A small model that is told of [`RESULT`] here writes results of its own.
const AFTER_TOOLS: &str = "To call a tool, reply with:\n\
    <tool_call>\n{\"name\": \"TOOL_NAME\", \"arguments\": {\"PARAMETER\": \"VALUE\"}}\n</tool_call>";
const RESULT: &str = "<tool_response>";
const END_RESULT: &str = "</tool_response>";

/// Leaves a chat with no tools, no calls and no turns of tools. Its own text must have been escaped already.
pub(super) fn write_as_text(format: &dyn ChatFormat, chat: &mut Chat) {
    calls_to_text(format, &mut chat.messages);
    let runs = chat.messages.chunk_by(|turn, next| (turn.role, next.role) == (Role::Tool, Role::Tool));
    let turn = |run: &[Message]| if run[0].role == Role::Tool { results(run) } else { run[0].clone() };
    chat.messages = runs.map(turn).collect();

    let definitions = chat.tools.drain(..).map(|tool| {
        let mut function = tool.get("function").unwrap_or(&tool).clone();
        function.as_object_mut().map(|fields| fields.shift_remove("strict"));
        spaced(&function.to_string())
    });
    let instructions = format!("{BEFORE_TOOLS}\n{}\n\n{AFTER_TOOLS}", definitions.collect::<Vec<_>>().join("\n"));
    match chat.messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => system.content.extend(["\n\n", &instructions]),
        None => chat.messages.insert(0, Message::system(instructions)),
    }
}

fn results(run: &[Message]) -> Message {
    // These tags are seldom tokens, so a result that held the closer could go on as if it were the user.
    let closer = END_RESULT.trim_end_matches('>');
    let wrapped = |result: &Message| {
        format!("{RESULT}\n{}\n{END_RESULT}", result.content.replace(closer, &closer.replace('/', "\\/")))
    };
    Message::user(run.iter().map(wrapped).collect::<Vec<_>>().join("\n"))
}
