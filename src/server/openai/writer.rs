//! From the engine's events to the bodies and stream chunks of the chat and completion routes.

use std::io::Write;

use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::{Offsets, Scored, Table};
use crate::server::call::{Context, Frames, Writer, joined, unique_id, unix_time};
use crate::server::error::ApiError;
use crate::server::timings::{Timings, final_timings};
use crate::{Engine, Event, FinishReason, Logprobs, Reply};

pub(in crate::server) fn finish_reason(reply: &Reply) -> &'static str {
    match reply.finish_reason {
        FinishReason::Length => "length",
        _ if reply.tool_calls.is_empty() => "stop",
        _ => "tool_calls",
    }
}

/// How the client wants its answer.
#[derive(Default)]
pub(super) struct Delivery {
    pub is_chat: bool,
    pub stream: bool,
    pub include_usage: bool,
    /// llama.cpp's `timings`, in every chunk.
    pub timings: bool,
    /// llama.cpp's `prompt_progress`, in a chunk for each part of the prompt.
    pub reports_progress: bool,
    pub shows_special: bool,
    /// For each prompt, and in all.
    pub choices: usize,
    pub replies: usize,
    /// The prompts, if the choices are to start with them.
    pub echoes: Vec<Echo>,
    /// Whether an echo has log-probabilities, and whether nothing is to follow it.
    pub scores: bool,
    pub only_prompt: bool,
}

pub(super) struct Echo {
    pub text: String,
    pub ids: Vec<u32>,
}

/// One choice, as far as it has been written.
#[derive(Default)]
struct Progress {
    calls: usize,
    /// Whether the last call has been begun, and has not ended.
    is_in_call: bool,
    characters: usize,
    offsets: Offsets,
    /// Tokens whose log-probabilities go out with the next chunk.
    scored: Vec<Scored>,
    timings: Timings,
}

impl Progress {
    /// The delta that starts a call.
    fn next_call(&mut self, name: &str, arguments: &str) -> Value {
        self.calls += 1;
        json!({"tool_calls": [joined(call_json(name, arguments), json!({"index": self.calls - 1}))]})
    }
}

#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
    reasoning: usize,
    drafted: usize,
    accepted: usize,
}

#[derive(Serialize)]
struct Choice<'a> {
    #[serde(flatten)]
    fields: Value,
    logprobs: Option<Table<'a>>,
}

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    fields: Value,
    choices: Vec<Choice<'a>>,
}

pub(super) struct ChoiceWriter {
    id: String,
    delivery: Delivery,
    engine: Engine,
    model: String,
    created: u64,
    progress: Vec<Progress>,
    usage: Usage,
}

impl ChoiceWriter {
    pub fn new(context: &Context, delivery: Delivery) -> Self {
        let id = unique_id(if delivery.is_chat { "chatcmpl-" } else { "cmpl-" });
        let (engine, model) = (context.engine.clone(), context.model.clone());
        let progress = std::iter::repeat_with(Progress::default).take(delivery.replies).collect();
        Self { id, delivery, engine, model, created: unix_time(), progress, usage: Usage::default() }
    }

    /// Notes the tokens of the choice's prompt, and returns its text. Empty if it is not to be echoed.
    fn echo(&mut self, index: usize, logprobs: &[Logprobs]) -> String {
        let Some(Echo { text, ids }) = self.delivery.echoes.get(index / self.delivery.choices) else {
            return "".into();
        };
        let (progress, scores) = (&mut self.progress[index], std::iter::once(None).chain(logprobs.iter().map(Some)));
        // The tokenizer may have put a token before the text, and a space.
        let bytes_of = |&id: &u32| self.engine.token_bytes(id);
        let is_added = |id: &&u32| self.engine.is_special(**id) && !text.as_bytes().starts_with(bytes_of(id));
        let first = usize::from(ids.first().filter(is_added).is_some());
        let spaces = ids[first..].iter().flat_map(bytes_of).take_while(|&&byte| byte == b' ').count();
        let has_added_space = spaces > text.bytes().take_while(|&byte| byte == b' ').count();
        for (at, (&id, logprobs)) in ids.iter().zip(scores).enumerate().filter(|_| self.delivery.scores) {
            let bytes = if at < first { &[] } else { bytes_of(&id) };
            let offset =
                progress.offsets.push(bytes.get(usize::from(at == first && has_added_space)..).unwrap_or(bytes));
            progress.scored.push(Scored { id, logprobs: logprobs.cloned(), offset });
        }
        text.clone()
    }

    fn score(&mut self, index: usize, id: u32, logprobs: Logprobs) {
        let is_shown = self.delivery.shows_special || !self.engine.is_special(id);
        let offset = self.progress[index].offsets.push(if is_shown { self.engine.token_bytes(id) } else { &[] });
        self.progress[index].scored.push(Scored { id, logprobs: Some(logprobs), offset });
    }

    /// Counts a reply that has ended, and returns why it did.
    fn end(&mut self, index: usize, reply: &Reply) -> &'static str {
        let (usage, stats) = (&mut self.usage, &reply.stats);
        if index.is_multiple_of(self.delivery.choices) {
            (usage.prompt, usage.cached) = (usage.prompt + reply.prompt_ids.len(), usage.cached + stats.cached_tokens);
        }
        if self.delivery.only_prompt {
            return "length";
        }
        usage.completion += reply.tokens.len();
        usage.reasoning += reply.reasoning_tokens;
        (usage.drafted, usage.accepted) = (usage.drafted + stats.drafted(), usage.accepted + stats.accepted());
        finish_reason(reply)
    }

    fn choice<'a>(&mut self, engine: &'a Engine, index: usize, message: Value, ending: Option<&str>) -> Choice<'a> {
        let (progress, Delivery { is_chat, stream, .. }) = (&mut self.progress[index], &self.delivery);
        let text = message["content"].as_str().unwrap_or_default();
        progress.characters += text.chars().count();
        let (key, value) = match (is_chat, stream) {
            (true, false) => ("message", message),
            (true, true) => ("delta", message),
            (false, _) => ("text", json!(text)),
        };
        // A token whose text is held back waits for it, and one that a stop string cut off stands at the end.
        let is_out = |token: &Scored| *is_chat || ending.is_some() || token.offset <= progress.characters;
        let mut tokens: Vec<_> = progress.scored.drain(..progress.scored.partition_point(is_out)).collect();
        tokens.iter_mut().for_each(|token| token.offset = token.offset.min(progress.characters));
        let logprobs = (!tokens.is_empty()).then_some(Table { engine, tokens, is_chat: *is_chat });
        Choice { fields: json!({"index": index, key: value, "finish_reason": ending}), logprobs }
    }

    fn body<'a>(&self, choices: Vec<Choice<'a>>, usage: Value, timings: impl FnOnce() -> Value) -> Body<'a> {
        let object = match (self.delivery.is_chat, self.delivery.stream) {
            (true, false) => "chat.completion",
            (true, true) => "chat.completion.chunk",
            (false, _) => "text_completion",
        };
        let mut fields = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        if !self.delivery.stream || self.delivery.include_usage {
            fields["usage"] = usage;
        }
        if let Some(timings) = self.delivery.timings.then(timings).filter(Value::is_object) {
            fields["timings"] = timings;
        }
        Body { fields, choices }
    }

    fn chunk(&mut self, index: usize, delta: Value, reply: Option<&Reply>, out: &mut Frames) {
        let (engine, ending) = (self.engine.clone(), reply.map(|reply| self.end(index, reply)));
        let choice = self.choice(&engine, index, delta, ending);
        let timings = || reply.map_or_else(|| self.progress[index].timings.so_far(), final_timings);
        out.data(&self.body(vec![choice], Value::Null, timings));
    }

    fn report_progress(&mut self, index: usize, report: Value, out: &mut Frames) {
        let engine = self.engine.clone();
        let choice = self.choice(&engine, index, json!({}), None);
        let mut body = self.body(vec![choice], Value::Null, || Value::Null);
        body.fields["prompt_progress"] = report;
        out.data(&body);
    }
}

impl Writer for ChoiceWriter {
    fn id(&self) -> &str {
        &self.id
    }

    fn whole(&mut self, replies: &[Reply], out: &mut dyn Write) -> serde_json::Result<()> {
        let (engine, mut choices) = (self.engine.clone(), Vec::new());
        for (index, reply) in replies.iter().enumerate() {
            let mut text = self.echo(index, &reply.prompt_logprobs);
            if !self.delivery.only_prompt {
                text += &reply.text;
                reply.tokens.iter().zip(&reply.logprobs).for_each(|(&id, it)| self.score(index, id, it.clone()));
            }
            let content = Some(text).filter(|text| !text.is_empty() || reply.tool_calls.is_empty());
            let mut message = json!({"role": "assistant", "content": content, "refusal": null});
            if !reply.reasoning.is_empty() {
                message["reasoning_content"] = json!(reply.reasoning);
            }
            if !reply.tool_calls.is_empty() {
                message["tool_calls"] =
                    reply.tool_calls.iter().map(|call| call_json(&call.name, &call.arguments_json())).collect();
            }
            let ending = self.end(index, reply);
            choices.push(self.choice(&engine, index, message, Some(ending)));
        }
        serde_json::to_writer(out, &self.body(choices, self.usage.json(), || final_timings(&replies[0])))
    }

    fn open(&mut self, out: &mut Frames) {
        for index in 0..self.delivery.replies {
            if self.delivery.is_chat {
                self.chunk(index, json!({"role": "assistant", "content": ""}), None, out);
            } else if !self.delivery.echoes.is_empty() && !self.delivery.scores {
                self.event(index, Event::PromptLogprobs(Vec::new()), out);
            }
        }
    }

    fn event(&mut self, index: usize, event: Event, out: &mut Frames) {
        let progress = &mut self.progress[index];
        let delta = match event {
            Event::Prefill { done, total, .. } => {
                let report = progress.timings.prefill(done, total);
                if self.delivery.reports_progress {
                    self.report_progress(index, report, out);
                }
                return;
            }
            Event::PromptLogprobs(logprobs) => json!({"content": self.echo(index, &logprobs)}),
            Event::Done(reply) => return self.chunk(index, json!({}), Some(&reply), out),
            _ if self.delivery.only_prompt => return,
            Event::Token(token) => {
                progress.timings.token(token.origin);
                return token.logprobs.into_iter().for_each(|logprobs| self.score(index, token.id, logprobs));
            }
            Event::Text(text) => json!({"content": text}),
            Event::Reasoning(text) => json!({"reasoning_content": text}),
            Event::ToolCall(_) | Event::ToolCallAbandoned if std::mem::take(&mut progress.is_in_call) => return,
            Event::ToolCallAbandoned => return,
            Event::ToolCall(call) => progress.next_call(&call.name, &call.arguments_json()),
            Event::ToolCallBegun { name, .. } => {
                progress.is_in_call = true;
                progress.next_call(&name, "")
            }
            Event::ToolCallArguments(text) => {
                json!({"tool_calls": [{"index": progress.calls - 1, "function": {"arguments": text}}]})
            }
        };
        self.chunk(index, delta, None, out);
    }

    fn close(&mut self, out: &mut Frames) {
        if self.delivery.include_usage {
            out.data(&self.body(Vec::new(), self.usage.json(), || Value::Null));
        }
        out.0.extend(b"data: [DONE]\n\n");
    }

    /// A failure gets no `[DONE]`.
    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        out.data(&error.json());
    }
}

fn call_json(name: &str, arguments: &str) -> Value {
    json!({"id": unique_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}})
}

impl Usage {
    fn json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {
                "reasoning_tokens": self.reasoning,
                "accepted_prediction_tokens": self.accepted,
                "rejected_prediction_tokens": self.drafted - self.accepted,
            },
        })
    }
}
