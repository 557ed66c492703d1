//! From the engine's events to a message's content blocks, and the events that build them.

use std::io::Write;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::server::call::{Context, Frames, Writer, joined, unique_id};
use crate::server::error::ApiError;
use crate::{Event, FinishReason, Reply};

const TEXT: &str = "text";
const THINKING: &str = "thinking";
const TOOL_USE: &str = "tool_use";
/// Clients send back only thinking that has a signature. Nothing checks it.
const SIGNATURE: &str = "unsigned";

pub(super) struct BlockWriter {
    id: String,
    model: String,
    context: usize,
    /// Whether the request is only there to fill the cache.
    only_prompt: bool,
    has_started: bool,
    /// The blocks that have been stopped, and the type of the next if it is open.
    index: usize,
    open: Option<&'static str>,
}

/// A block whose `input` keeps the digits of its numbers.
#[derive(Serialize)]
struct Block {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    fields: Value,
    content: Vec<Block>,
}

fn text_block(kind: &str, text: &str, signature: &str) -> Value {
    joined(json!({"type": kind, kind: text}), json!((kind == THINKING).then(|| json!({"signature": signature}))))
}

fn call_block(name: &str) -> Value {
    json!({"type": TOOL_USE, "id": unique_id("toolu_"), "name": name})
}

/// `input_tokens` leaves out those that were cached.
fn usage(prompt: usize, cached: usize, output: usize) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
    })
}

impl BlockWriter {
    pub fn new(context: &Context, only_prompt: bool) -> Self {
        let (id, model, context) = (unique_id("msg_"), context.model.clone(), context.engine.info().context);
        Self { id, model, context, only_prompt, has_started: false, index: 0, open: None }
    }

    fn final_usage(&self, reply: &Reply) -> Value {
        usage(reply.prompt_ids.len(), reply.stats.cached_tokens, if self.only_prompt { 0 } else { reply.tokens.len() })
    }

    fn ending(&self, reply: &Reply) -> Value {
        let fills_context = reply.prompt_ids.len() + reply.tokens.len() >= self.context;
        let reason = match reply.finish_reason {
            _ if self.only_prompt => "max_tokens",
            FinishReason::Length if fills_context => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
            _ if !reply.tool_calls.is_empty() => "tool_use",
            _ if reply.stop.is_some() => "stop_sequence",
            _ => "end_turn",
        };
        json!({"stop_reason": reason, "stop_sequence": reply.stop.as_ref().filter(|_| reason == "stop_sequence")})
    }

    fn message(&self, usage: Value, more: Value) -> Value {
        joined(
            json!({"id": self.id, "type": "message", "role": "assistant", "model": self.model, "usage": usage}),
            more,
        )
    }

    fn start_block(&mut self, kind: &'static str, block: Value, out: &mut Frames) {
        self.stop_block(out);
        out.typed("content_block_start", json!({"index": self.index, "content_block": block}));
        self.open = Some(kind);
    }

    fn delta(&self, kind: &str, key: &str, text: &str, out: &mut Frames) {
        let delta = json!({"type": format!("{kind}_delta"), key: text});
        out.typed("content_block_delta", json!({"index": self.index, "delta": delta}));
    }

    fn stop_block(&mut self, out: &mut Frames) {
        let Some(kind) = self.open.take() else { return };
        if kind == THINKING {
            self.delta("signature", "signature", SIGNATURE, out);
        }
        out.typed("content_block_stop", json!({"index": self.index}));
        self.index += 1;
    }

    fn add_text(&mut self, kind: &'static str, text: &str, out: &mut Frames) {
        if self.open != Some(kind) {
            self.start_block(kind, text_block(kind, "", ""), out);
        }
        self.delta(kind, kind, text, out);
    }

    fn start_call(&mut self, name: &str, out: &mut Frames) {
        self.start_block(TOOL_USE, joined(call_block(name), json!({"input": {}})), out);
    }

    fn add_arguments(&self, json: &str, out: &mut Frames) {
        self.delta("input_json", "partial_json", json, out);
    }
}

impl Writer for BlockWriter {
    fn id(&self) -> &str {
        &self.id
    }

    fn whole(&mut self, replies: &[Reply], out: &mut dyn Write) -> serde_json::Result<()> {
        let reply = &replies[0];
        let texts =
            [(THINKING, &reply.reasoning), (TEXT, &reply.text)].into_iter().filter(|(_, text)| !text.is_empty());
        let mut content: Vec<_> =
            texts.map(|(kind, text)| Block { fields: text_block(kind, text, SIGNATURE), input: None }).collect();
        for call in &reply.tool_calls {
            let input = Some(RawValue::from_string(call.arguments_json())?);
            content.push(Block { fields: call_block(&call.name), input });
        }
        content.retain(|_| !self.only_prompt);
        serde_json::to_writer(out, &Body { fields: self.message(self.final_usage(reply), self.ending(reply)), content })
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Frames) {
        match event {
            // Only now is it known how much was cached.
            Event::Prefill { done, total, .. } if !self.has_started => {
                let empty = json!({"content": [], "stop_reason": null, "stop_sequence": null});
                out.typed("message_start", json!({"message": self.message(usage(total, done, 0), empty)}));
                self.has_started = true;
            }
            Event::Done(reply) => {
                self.stop_block(out);
                out.typed("message_delta", json!({"delta": self.ending(&reply), "usage": self.final_usage(&reply)}));
                out.typed("message_stop", Value::Null);
            }
            _ if self.only_prompt => {}
            Event::Reasoning(text) => self.add_text(THINKING, &text, out),
            Event::Text(text) => self.add_text(TEXT, &text, out),
            Event::ToolCallBegun { name, .. } => self.start_call(&name, out),
            Event::ToolCallArguments(json) => self.add_arguments(&json, out),
            Event::ToolCall(call) if self.open != Some(TOOL_USE) => {
                self.start_call(&call.name, out);
                self.add_arguments(&call.arguments_json(), out);
                self.stop_block(out);
            }
            Event::ToolCall(_) | Event::ToolCallAbandoned => self.stop_block(out),
            _ => {}
        }
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        out.typed("ping", Value::Null);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        out.typed("error", error.anthropic_json());
    }
}
