//! From the engine's events to a response's output items, and the events that build them.

use std::io::Write;

use serde_json::{Value, json};

use super::call_item::CallItem;
use super::native::Native;
use super::tools::{self, Tools};
use crate::server::call::{Context, Frames, Writer, joined, unique_id, unix_time};
use crate::server::error::ApiError;
use crate::{Event, FinishReason, Reply, ToolCall};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
}

/// The item whose text is being written.
struct Open {
    kind: Kind,
    id: String,
    text: String,
}

impl Open {
    fn part(&self) -> Value {
        match self.kind {
            Kind::Reasoning => json!({"type": "reasoning_text", "text": self.text}),
            Kind::Message => json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}),
        }
    }

    fn item(&self, content: &[Value], status: &str) -> Value {
        let own = match self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": []}),
            Kind::Message => json!({"type": "message", "role": "assistant"}),
        };
        joined(own, json!({"id": self.id, "status": status, "content": content}))
    }
}

pub(super) struct ItemWriter {
    id: String,
    /// The fields of the response that never change.
    fixed: Value,
    tools: Tools,
    output: Vec<Value>,
    open: Option<Open>,
    call: Option<CallItem>,
    events: usize,
}

impl ItemWriter {
    pub fn new(context: &Context, repeated: Value, tools: Tools) -> Self {
        let id = unique_id("resp_");
        let own = json!({"id": id, "object": "response", "created_at": unix_time(), "model": context.model});
        let fixed = joined(joined(own, repeated), json!({"store": false, "previous_response_id": null}));
        Self { id, fixed, tools, output: Vec::new(), open: None, call: None, events: 0 }
    }

    fn send(&mut self, kind: &str, fields: Value, out: &mut Frames) {
        out.typed(&format!("response.{kind}"), joined(json!({"sequence_number": self.events}), fields));
        self.events += 1;
    }

    /// An event about the item that comes next in the output.
    fn send_for_item(&mut self, kind: &str, fields: Value, out: &mut Frames) {
        self.send(kind, joined(json!({"output_index": self.output.len()}), fields), out);
    }

    fn send_for_part(&mut self, kind: &str, open: &Open, fields: Value, out: &mut Frames) {
        self.send_for_item(kind, joined(json!({"item_id": open.id, "content_index": 0}), fields), out);
    }

    fn send_for_text(&mut self, stage: &str, open: &Open, fields: Value, out: &mut Frames) {
        let (kind, fields) = match open.kind {
            Kind::Reasoning => ("reasoning_text", fields),
            Kind::Message => ("output_text", joined(fields, json!({"logprobs": []}))),
        };
        self.send_for_part(&format!("{kind}.{stage}"), open, fields, out);
    }

    fn add_text(&mut self, kind: Kind, text: &str, out: &mut Frames) {
        let mut open = self.open.take_if(|open| open.kind == kind).unwrap_or_else(|| {
            self.close_item("completed", out);
            let open =
                Open { kind, id: unique_id(if kind == Kind::Message { "msg_" } else { "rs_" }), text: "".into() };
            self.send_for_item("output_item.added", json!({"item": open.item(&[], "in_progress")}), out);
            self.send_for_part("content_part.added", &open, json!({"part": open.part()}), out);
            open
        });
        open.text += text;
        self.send_for_text("delta", &open, json!({"delta": text}), out);
        self.open = Some(open);
    }

    fn close_item(&mut self, status: &str, out: &mut Frames) {
        let Some(open) = self.open.take() else { return };
        self.send_for_text("done", &open, json!({"text": open.text}), out);
        self.send_for_part("content_part.done", &open, json!({"part": open.part()}), out);
        self.finish_item(open.item(&[open.part()], status), out);
    }

    fn finish_item(&mut self, item: Value, out: &mut Frames) {
        self.send_for_item("output_item.done", json!({"item": item}), out);
        self.output.push(item);
    }

    /// A native tool's item has no events for its parts, so it waits for the whole call.
    fn begin_call(&mut self, name: &str, out: &mut Frames) {
        self.close_item("completed", out);
        let (address, kind) = self.tools.address_for_client(name);
        if !matches!(kind, tools::Kind::Native(_)) {
            let item = CallItem::new(address, matches!(kind, tools::Kind::Custom));
            self.send_for_item("output_item.added", json!({"item": item.item("in_progress")}), out);
            self.call = Some(item);
        }
    }

    fn add_arguments(&mut self, json: &str, out: &mut Frames) {
        if let Some((kind, fields)) = self.call.as_mut().and_then(|item| item.add(json)) {
            self.send_for_item(&kind, fields, out);
        }
    }

    fn add_call(&mut self, call: &ToolCall, out: &mut Frames) {
        if self.call.is_none() {
            self.begin_call(&call.name, out);
        }
        if let (_, tools::Kind::Native(native)) = self.tools.address_for_client(&call.name) {
            return self.add_native_call(native, call, out);
        }
        for (kind, fields) in self.call.as_mut().map(|item| item.complete(call)).unwrap_or_default() {
            self.send_for_item(&kind, fields, out);
        }
        self.close_call("completed", out);
    }

    fn close_call(&mut self, status: &str, out: &mut Frames) {
        if let Some(item) = self.call.take() {
            self.finish_item(item.item(status), out);
        }
    }

    fn add_native_call(&mut self, native: Native, call: &ToolCall, out: &mut Frames) {
        let ids = json!({"id": unique_id("item_"), "call_id": unique_id("call_")});
        let item = joined(native.item(call.arguments.clone()), ids);
        let begun = joined(item.clone(), json!({"status": "in_progress"}));
        self.send_for_item("output_item.added", json!({"item": begun}), out);
        self.finish_item(joined(item, json!({"status": "completed"})), out);
    }

    fn response(&self, status: &str, fields: Value) -> Value {
        let state =
            json!({"status": status, "output": self.output, "error": null, "incomplete_details": null, "usage": null});
        joined(joined(self.fixed.clone(), state), fields)
    }

    /// The response's status, and all of it.
    fn end(&mut self, reply: &Reply, out: &mut Frames) -> (&'static str, Value) {
        let is_cut = reply.finish_reason == FinishReason::Length;
        let status = if is_cut { "incomplete" } else { "completed" };
        if self.output.is_empty() && self.open.is_none() {
            self.add_text(Kind::Message, "", out);
        }
        self.close_item(status, out);
        let (input, output) = (reply.prompt_ids.len(), reply.tokens.len());
        let usage = json!({
            "input_tokens": input,
            "input_tokens_details": {"cached_tokens": reply.stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": input + output,
        });
        let details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
        (status, self.response(status, json!({"usage": usage, "incomplete_details": details})))
    }
}

impl Writer for ItemWriter {
    fn id(&self) -> &str {
        &self.id
    }

    fn can_take_a_call_back(&self) -> bool {
        true
    }

    /// Builds the items as a stream would, and drops its events.
    fn whole(&mut self, replies: &[Reply], out: &mut dyn Write) -> serde_json::Result<()> {
        let (reply, unsent) = (&replies[0], &mut Frames::default());
        let texts = [(Kind::Reasoning, &reply.reasoning), (Kind::Message, &reply.text)];
        texts
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .for_each(|(kind, text)| self.add_text(kind, text, unsent));
        reply.tool_calls.iter().for_each(|call| self.add_call(call, unsent));
        serde_json::to_writer(out, &self.end(reply, unsent).1)
    }

    fn open(&mut self, out: &mut Frames) {
        for kind in ["created", "in_progress"] {
            self.send(kind, json!({"response": self.response("in_progress", Value::Null)}), out);
        }
    }

    fn keep_alive(&mut self, out: &mut Frames) {
        self.send("in_progress", json!({"response": self.response("in_progress", Value::Null)}), out);
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Frames) {
        match event {
            Event::Reasoning(text) => self.add_text(Kind::Reasoning, &text, out),
            Event::Text(text) => self.add_text(Kind::Message, &text, out),
            Event::ToolCallBegun { name, .. } => self.begin_call(&name, out),
            Event::ToolCallArguments(json) => self.add_arguments(&json, out),
            Event::ToolCallAbandoned => self.close_call("incomplete", out),
            Event::ToolCall(call) => self.add_call(&call, out),
            Event::Done(reply) => {
                let (status, response) = self.end(&reply, out);
                self.send(status, json!({"response": response}), out);
            }
            _ => {}
        }
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        self.close_item("incomplete", out);
        self.close_call("incomplete", out);
        let code = if error.status.as_u16() == 400 { "invalid_prompt" } else { "server_error" };
        let response = self.response("failed", json!({"error": {"code": code, "message": error.message}}));
        self.send("failed", json!({"response": response}), out);
    }
}
