//! The output item of a call, while its text is being written.

use serde_json::{Value, json};

use super::tools::{Address, INPUT};
use crate::ToolCall;
use crate::server::call::{joined, unique_id};

/// A function's text is its arguments in JSON, and a custom tool's is the string that is its one argument.
pub(super) struct CallItem {
    /// The fields that never change.
    fixed: Value,
    is_custom: bool,
    text: String,
    /// For a custom tool, the JSON that has come and is not in `text` yet.
    unread: String,
}

impl CallItem {
    pub fn new(Address { namespace, name }: Address, is_custom: bool) -> Self {
        let (kind, prefix) = if is_custom { ("custom_tool_call", "ctc_") } else { ("function_call", "fc_") };
        let mut fixed = json!({"type": kind, "id": unique_id(prefix), "call_id": unique_id("call_"), "name": name});
        namespace.into_iter().for_each(|namespace| fixed["namespace"] = namespace.into());
        Self { fixed, is_custom, text: String::new(), unread: String::new() }
    }

    fn key(&self) -> &'static str {
        if self.is_custom { "input" } else { "arguments" }
    }

    pub fn item(&self, status: &str) -> Value {
        joined(self.fixed.clone(), json!({self.key(): self.text, "status": status}))
    }

    /// The name and the fields of an event about the text.
    fn event(&self, stage: &str, fields: Value) -> (String, Value) {
        let kind = if self.is_custom { "custom_tool_call_input" } else { "function_call_arguments" };
        (format!("{kind}.{stage}"), joined(json!({"item_id": self.fixed["id"]}), fields))
    }

    fn delta(&mut self, text: &str) -> Option<(String, Value)> {
        self.text += text;
        (!text.is_empty()).then(|| self.event("delta", json!({"delta": text})))
    }

    /// The event for more of the arguments, if they add to the text.
    pub fn add(&mut self, json: &str) -> Option<(String, Value)> {
        if !self.is_custom {
            return self.delta(json);
        }
        self.unread += json;
        // A piece never ends within an escape. One that closes the string is not read, and comes with the whole call.
        let opener = if self.text.is_empty() { format!("{{\"{INPUT}\":\"") } else { String::new() };
        let text: String = serde_json::from_str(&format!("\"{}\"", self.unread.strip_prefix(&opener)?)).ok()?;
        self.unread.retain(|_| text.is_empty());
        self.delta(&text)
    }

    /// The events that bring the text to that of the whole call.
    pub fn complete(&mut self, call: &ToolCall) -> Vec<(String, Value)> {
        let input = call.arguments[INPUT].as_str().filter(|_| self.is_custom);
        let whole = input.map_or_else(|| call.arguments_json(), Into::into);
        let rest = self.delta(whole.strip_prefix(&self.text).unwrap_or_default());
        let done = self.event("done", json!({"name": self.fixed["name"], self.key(): whole}));
        self.text = whole;
        rest.into_iter().chain([done]).collect()
    }
}
