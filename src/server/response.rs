//! From the engine's events to OpenAI's response bodies and stream chunks.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::request::{Delivery, Route};
use crate::{Engine, Event, FinishReason, Logprobs, Reply, ToolCall};

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}

pub(super) fn finish_reason(reply: &Reply) -> &'static str {
    match reply.finish_reason {
        FinishReason::Length => "length",
        _ if reply.tool_calls.is_empty() => "stop",
        _ => "tool_calls",
    }
}

/// Writes one response.
pub(super) struct Responder {
    pub id: String,
    pub delivery: Delivery,
    engine: Engine,
    model: String,
    created: u64,
    calls_sent: usize,
    /// Tokens whose log-probabilities go out with the next chunk.
    scored: Vec<(u32, Logprobs)>,
    /// The characters in the tokens whose log-probabilities are out.
    text_offset: usize,
}

impl Responder {
    pub fn new(engine: Engine, model: String, delivery: Delivery) -> Self {
        let id = unique_id(if delivery.route == Route::Chat { "chatcmpl-" } else { "cmpl-" });
        Self { id, delivery, engine, model, created: unix_time(), calls_sent: 0, scored: Vec::new(), text_offset: 0 }
    }

    pub fn whole(&mut self, reply: Reply) -> Value {
        let mut message = json!({"role": "assistant", "content": reply.text, "refusal": null});
        if !reply.reasoning.is_empty() {
            message["reasoning_content"] = json!(reply.reasoning);
        }
        if !reply.tool_calls.is_empty() {
            message["tool_calls"] = reply.tool_calls.iter().take(self.delivery.most_calls).map(call_json).collect();
            message["content"] = json!(Some(&reply.text).filter(|text| !text.is_empty()));
        }
        self.scored = reply.tokens.iter().copied().zip(reply.logprobs.iter().cloned()).collect();
        let choice = self.choice(message, Some(finish_reason(&reply)));
        self.envelope(vec![choice], usage(&reply))
    }

    /// What a stream starts with.
    pub fn opening(&mut self) -> Option<Value> {
        (self.delivery.route == Route::Chat).then(|| self.chunk(json!({"role": "assistant", "content": ""}), None))
    }

    pub fn chunks(&mut self, event: Event) -> Vec<Value> {
        match event {
            Event::Token(token) => {
                self.scored.extend(token.logprobs.map(|logprobs| (token.id, logprobs)));
                Vec::new()
            }
            Event::Text(text) => vec![self.chunk(json!({"content": text}), None)],
            Event::Reasoning(text) => vec![self.chunk(json!({"reasoning_content": text}), None)],
            Event::ToolCall(call) if self.calls_sent < self.delivery.most_calls => {
                let mut call = call_json(&call);
                call["index"] = json!(self.calls_sent);
                self.calls_sent += 1;
                vec![self.chunk(json!({"tool_calls": [call]}), None)]
            }
            Event::Done(reply) => {
                let mut chunks = vec![self.chunk(json!({}), Some(finish_reason(&reply)))];
                chunks.extend(self.delivery.include_usage.then(|| self.envelope(Vec::new(), usage(&reply))));
                chunks
            }
            _ => Vec::new(),
        }
    }

    fn chunk(&mut self, delta: Value, finish_reason: Option<&str>) -> Value {
        let choice = self.choice(delta, finish_reason);
        self.envelope(vec![choice], Value::Null)
    }

    fn choice(&mut self, message: Value, finish_reason: Option<&str>) -> Value {
        let (key, value) = match (self.delivery.route, self.delivery.stream) {
            (Route::Chat, false) => ("message", message),
            (Route::Chat, true) => ("delta", message),
            (Route::Completion, _) => ("text", json!(message["content"].as_str().unwrap_or_default())),
        };
        let scored = std::mem::take(&mut self.scored);
        let logprobs = (!scored.is_empty()).then(|| match self.delivery.route {
            Route::Chat => self.chat_logprobs(&scored),
            Route::Completion => self.completion_logprobs(&scored),
        });
        json!({"index": 0, key: value, "logprobs": logprobs, "finish_reason": finish_reason})
    }

    fn envelope(&self, choices: Vec<Value>, usage: Value) -> Value {
        let object = match (self.delivery.route, self.delivery.stream) {
            (Route::Chat, false) => "chat.completion",
            (Route::Chat, true) => "chat.completion.chunk",
            (Route::Completion, _) => "text_completion",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        body["choices"] = choices.into();
        if !self.delivery.stream || self.delivery.include_usage {
            body["usage"] = usage;
        }
        body
    }

    fn chat_logprobs(&self, scored: &[(u32, Logprobs)]) -> Value {
        let entry = |id: u32, logprob: f32| {
            let (token, bytes) = (self.engine.decode(&[id]), self.engine.token_bytes(id));
            json!({"token": token, "logprob": logprob, "bytes": bytes})
        };
        let content = scored.iter().map(|(id, logprobs)| {
            let mut chosen = entry(*id, logprobs.logprob);
            chosen["top_logprobs"] = logprobs.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            chosen
        });
        json!({"content": Value::from_iter(content), "refusal": null})
    }

    fn completion_logprobs(&mut self, scored: &[(u32, Logprobs)]) -> Value {
        let (mut tokens, mut chosen, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (id, logprobs) in scored {
            let mut top = Map::new();
            // This route lists the chosen token even when it is not among the likeliest.
            for &(id, logprob) in logprobs.top.iter().chain([&(*id, logprobs.logprob)]) {
                // Parts of characters share one spelling; the likeliest keeps it.
                top.entry(self.engine.decode(&[id])).or_insert(json!(logprob));
            }
            tops.push(top);
            tokens.push(self.engine.decode(&[*id]));
            chosen.push(logprobs.logprob);
            offsets.push(self.text_offset);
            self.text_offset += self.engine.token_bytes(*id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        }
        json!({"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets})
    }
}

fn call_json(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
    json!({"id": unique_id("call_"), "type": "function", "function": function})
}

fn usage(reply: &Reply) -> Value {
    let (prompt, completion, stats) = (reply.prompt_ids.len(), reply.tokens.len(), &reply.stats);
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": stats.accepted(),
            "rejected_prediction_tokens": stats.drafted() - stats.accepted(),
        },
    })
}
