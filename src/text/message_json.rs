//! A message as JSON. It is read in its own form, and in that of OpenAI's chats, as clients and their SDKs write it.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::message::Part;
use super::{Message, Role, ToolCall};
use crate::images::Image;

/// What SDKs and gateways add to a message or a call, and no prompt shows.
const PASSED_OVER: [&str; 8] = [
    "name",
    "annotations",
    "parsed",
    "index",
    "cache_control",
    "provider_specific_fields",
    "reasoning_details",
    "thinking_blocks",
];

#[derive(Serialize)]
struct Written<'a> {
    role: Role,
    content: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: &'a Option<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    tool_calls: &'a [ToolCall],
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: &'a Option<String>,
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { role, content, reasoning, tool_calls, tool_call_id, images } = self;
        let part = |part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image(image) => json!({"type": "image_url", "image_url": {"url": image}}),
        };
        let content = if images.is_empty() { json!(content) } else { self.parts().into_iter().map(part).collect() };
        Written { role: *role, content, reasoning, tool_calls, tool_call_id }.serialize(serializer)
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct Read {
    role: Role,
    #[serde(default)]
    content: Value,
    refusal: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Map<String, Value>>>,
    tool_call_id: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "a part with a `type`")]
enum ReadPart {
    Text { text: String },
    Refusal { refusal: String },
    ImageUrl { image_url: Value },
}

#[derive(Deserialize)]
#[serde(expecting = "a function's name and arguments")]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        message(Read::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

fn message(read: Read) -> serde_json::Result<Message> {
    refuse_unknown(&read.others)?;
    let empty = Message {
        role: read.role,
        reasoning: read.reasoning_content.or(read.reasoning),
        tool_calls: read.tool_calls.into_iter().flatten().map(call).collect::<Result<_, _>>()?,
        tool_call_id: read.tool_call_id,
        ..Message::user("")
    };
    match read.content {
        Value::Null => Ok(empty.with_text(read.refusal.unwrap_or_default())),
        Value::String(text) => Ok(empty.with_text(text)),
        Value::Array(parts) => parts.into_iter().try_fold(empty, with_part),
        _ => Err(serde_json::Error::custom("`content` must be a string or a list of parts")),
    }
}

fn with_part(message: Message, part: Value) -> serde_json::Result<Message> {
    Ok(match serde_json::from_value(part)? {
        ReadPart::Text { text } | ReadPart::Refusal { refusal: text } => message.with_text(text),
        ReadPart::ImageUrl { image_url } => {
            message.with_image(Image::deserialize(image_url.get("url").unwrap_or(&image_url))?)
        }
    })
}

fn call(mut fields: Map<String, Value>) -> serde_json::Result<ToolCall> {
    let Some(function) = fields.shift_remove("function") else { return serde_json::from_value(fields.into()) };
    let Function { name, arguments } = serde_json::from_value(function)?;
    let id = serde_json::from_value(fields.shift_remove("id").unwrap_or_default())?;
    fields.shift_remove("type");
    refuse_unknown(&fields)?;
    let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
    Ok(ToolCall { id, ..ToolCall::from_json(name, &arguments) })
}

/// A misspelt field would be lost without a word. SDKs write null for each field that a message lacks.
fn refuse_unknown(fields: &Map<String, Value>) -> serde_json::Result<()> {
    match fields.iter().find(|(name, value)| !value.is_null() && !PASSED_OVER.contains(&name.as_str())) {
        Some((name, _)) => Err(serde_json::Error::custom(format!("unknown field `{name}`"))),
        None => Ok(()),
    }
}
