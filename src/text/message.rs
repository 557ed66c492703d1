//! The parts of a conversation.

use serde_json::{Map, Value};

/// Who wrote a [`Message`].
///
/// ```
/// use redraft::{Message, Role};
///
/// assert_eq!(Message::user("Hello").role, Role::User);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the model.
    System,
    /// The person or program that asks.
    User,
    /// The model.
    Assistant,
    /// A tool that the model called.
    Tool,
}

/// One turn of a conversation.
///
/// ```
/// use redraft::{Message, ToolCall};
///
/// let mut turn = Message::assistant("");
/// turn.tool_calls.push(ToolCall::new("weather", serde_json::json!({"city": "Oslo"})));
/// let conversation = [Message::user("Is it cold in Oslo?"), turn, Message::tool("3 degrees")];
/// assert_eq!(conversation[2].content, "3 degrees");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// The text, without reasoning or tool calls.
    pub content: String,
    /// The assistant's reasoning. The chat template decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// The calls that the assistant made in this turn.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers. Only some chat templates use it.
    pub tool_call_id: Option<String>,
}

impl Message {
    fn new(role: Role, content: String) -> Self {
        Self { role, content, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new(Role::System, content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content.into())
    }

    /// An earlier reply of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content.into())
    }

    /// The result of a tool call.
    pub fn tool(content: impl Into<String>) -> Self {
        Self::new(Role::Tool, content.into())
    }
}

/// A function that the model asks to have run.
///
/// ```
/// let call = redraft::ToolCall::new("weather", serde_json::json!({"days": 2}));
/// assert_eq!(call.arguments["days"], 2);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The caller's name for this call. Calls read from a reply have none.
    pub id: Option<String>,
    /// The function's name as the model wrote it, which need not be one of the tools offered.
    pub name: String,
    /// A JSON object. A value has the type that the tool's schema gives it, or is a string if it does not fit.
    pub arguments: Value,
}

impl ToolCall {
    /// A call without an id.
    pub fn new(name: impl Into<String>, arguments: Value) -> Self {
        Self { id: None, name: name.into(), arguments }
    }
}

/// Everything that a chat template reads.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chat {
    pub messages: Vec<Message>,
    /// OpenAI's tool objects.
    pub tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`.
    pub template_args: Map<String, Value>,
}
