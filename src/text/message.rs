//! The parts of a conversation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{ImageAt, lenient};
use crate::images::Image;

/// Who wrote a [`Message`].
///
/// ```
/// use redraft::{Message, Role};
///
/// assert_eq!(Message::user("Hello").role, Role::User);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the model.
    #[serde(alias = "developer")]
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
///
/// With serde it has the fields below, and with images its `content` is a list of OpenAI's `text` and `image_url` parts.
/// It also reads the messages of OpenAI's chats as they are sent and as SDKs dump them. An image must be a `data:` URL,
/// and a field that would be lost, such as `audio`, is an error.
///
/// ```
/// let message: redraft::Message = serde_json::from_str(
///     r#"{"role": "assistant", "content": null, "refusal": null, "tool_calls":
///         [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{\"days\": 2}"}}]}"#,
/// )?;
/// assert_eq!(message.tool_calls[0].arguments["days"], 2);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// The text, without reasoning, tool calls or images.
    pub content: String,
    /// The assistant's reasoning. The chat template decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// The calls that the assistant made in this turn.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's message answers. Only some chat templates use it.
    pub tool_call_id: Option<String>,
    /// Each with the bytes of `content` that came before it.
    pub(super) images: Vec<ImageAt>,
}

/// The images count by their places in the text as it is now.
impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        let Self { role, content: _, reasoning, tool_calls, tool_call_id, images: _ } = self;
        (role, reasoning, tool_calls, tool_call_id)
            == (&other.role, &other.reasoning, &other.tool_calls, &other.tool_call_id)
            && self.parts() == other.parts()
    }
}

/// A stretch of a [`Message`].
#[derive(PartialEq)]
pub(super) enum Part<'a> {
    Text(&'a str),
    Image(&'a Image),
}

impl Message {
    fn new(role: Role, content: String) -> Self {
        Self { role, content, reasoning: None, tool_calls: Vec::new(), tool_call_id: None, images: Vec::new() }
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

    /// Adds an image after the text so far. A system message cannot have one.
    ///
    /// The image stays that many bytes into [`content`](Self::content), or at its end if that is made shorter.
    ///
    /// ```
    /// use redraft::{Image, Message};
    ///
    /// let red = Image::from_rgb(1, 1, [255, 0, 0])?;
    /// let message = Message::user("Is ").with_image(red).with_text(" red?");
    /// assert_eq!((message.content.as_str(), message.images().len()), ("Is  red?", 1));
    /// # Ok::<(), redraft::Error>(())
    /// ```
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        self.settle_images();
        self.images.push((self.content.len(), image));
        self
    }

    /// Adds text after the text and the images so far, with nothing in between.
    #[must_use]
    pub fn with_text(mut self, text: impl AsRef<str>) -> Self {
        self.settle_images();
        self.content += text.as_ref();
        self
    }

    /// The images, in their order.
    pub fn images(&self) -> impl ExactSizeIterator<Item = &Image> {
        self.images.iter().map(|(_, image)| image)
    }

    /// `content` may have been edited since the images were placed.
    fn settle_images(&mut self) {
        self.images.iter_mut().for_each(|(at, _)| *at = self.content.floor_char_boundary(*at));
    }

    /// The text and the images in their order, without empty texts.
    pub(super) fn parts(&self) -> Vec<Part<'_>> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for (at, image) in &self.images {
            let end = self.content.floor_char_boundary(*at).max(start);
            parts.extend([Part::Text(&self.content[start..end]), Part::Image(image)]);
            start = end;
        }
        parts.push(Part::Text(&self.content[start..]));
        parts.retain(|part| !matches!(part, Part::Text("")));
        parts
    }
}

/// A function that the model asks to have run.
///
/// ```
/// let call = redraft::ToolCall::new("weather", serde_json::json!({"days": 2}));
/// assert_eq!(call.arguments["days"], 2);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ToolCall {
    /// The caller's name for this call. Calls read from a reply have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The function's name as the model wrote it, which need not be one of the tools offered.
    pub name: String,
    /// A JSON object. A value has the type that the tool's schema gives it, or is a string if it does not fit.
    /// So is a number with too many digits for a [`Value`]; [`arguments_json`](Self::arguments_json) has it as a number.
    pub arguments: Value,
    /// The arguments as text, if they hold such a number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) exact_arguments: Option<String>,
}

impl ToolCall {
    /// A call without an id.
    pub fn new(name: impl Into<String>, arguments: Value) -> Self {
        Self { id: None, name: name.into(), arguments, exact_arguments: None }
    }

    /// A call from arguments as a client sends them back. Text that is no JSON object, such as one that was cut off,
    /// becomes the one argument `raw_arguments`.
    pub fn from_json(name: impl Into<String>, arguments: &str) -> Self {
        match lenient::parse(if arguments.trim().is_empty() { "{}" } else { arguments }) {
            Some(object @ Value::Object(_)) => Self::settled(name, object),
            Some(Value::Null) => Self::new(name, Map::new().into()),
            _ => Self::new(name, serde_json::json!({"raw_arguments": arguments})),
        }
    }

    /// From arguments whose numbers are still as [`lenient::parse`] leaves them.
    pub(super) fn settled(name: impl Into<String>, arguments: Value) -> Self {
        let (arguments, exact_arguments) = lenient::settle(arguments);
        Self { exact_arguments, ..Self::new(name, arguments) }
    }

    /// The arguments as JSON text, in which every number has all the digits that the model wrote.
    pub fn arguments_json(&self) -> String {
        let is_current = |text: &&String| {
            serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
                && lenient::parse(text).is_some_and(|it| lenient::settle(it).0 == self.arguments)
        };
        self.exact_arguments.as_ref().filter(is_current).cloned().unwrap_or_else(|| self.arguments.to_string())
    }
}

/// JSON as models write it, with a space after each comma and colon.
pub(super) fn spaced(json: &str) -> String {
    let (mut spaced, mut strings) = (String::new(), lenient::Nesting::default());
    for c in json.chars() {
        strings.push(c);
        spaced.push(c);
        spaced.extend((matches!(c, ',' | ':') && !strings.is_in_string()).then_some(' '));
    }
    spaced
}

/// How long a model is asked to reason. See [`Request::reasoning_effort`](crate::Request::reasoning_effort).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Effort {
    /// Not at all.
    None,
    /// The least.
    Minimal,
    /// Briefly.
    Low,
    /// Moderately.
    Medium,
    /// At length.
    High,
    /// At great length.
    XHigh,
    /// The most.
    Max,
}

/// Everything that goes into a chat's prompt.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chat {
    pub messages: Vec<Message>,
    /// OpenAI's tool objects.
    pub tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`.
    pub template_args: Map<String, Value>,
    pub effort: Option<Effort>,
    /// Whether the reply is the rest of the last message, and not a new turn.
    pub continues: bool,
    /// Whether a special token's name in the chat's text is that token.
    pub reads_special_tokens: bool,
}

impl Chat {
    pub fn without_images(mut self) -> Self {
        self.messages.iter_mut().for_each(|message| message.images.clear());
        self
    }
}
