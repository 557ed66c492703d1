//! A [`Request`] as `serde` writes and reads it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};

use super::request::{Prompt, Request};
use crate::constraint::{Rules, Shape, ToolChoice};
use crate::sampling::Sampling;
use crate::speculate::SpeculativeConfig;
use crate::text::{Chat, Effort, Message};
use crate::weights::SamplingDefaults;

/// Each field has the name of the method that sets it, so that the request's own fields are free to change.
#[derive(Serialize, Deserialize)]
#[serde(default = "Form::without_prompt", deny_unknown_fields, expecting = "a request")]
struct Form {
    chat: Option<Vec<Message>>,
    text: Option<String>,
    tokens: Option<Vec<u32>>,
    tools: Vec<Value>,
    tool_choice: ToolChoice,
    parallel_tool_calls: bool,
    template_args: Map<String, Value>,
    reasoning_effort: Option<Effort>,
    continue_final_message: bool,
    escape_special_tokens: bool,
    parse_reasoning: bool,
    parse_tool_calls: bool,
    json_schema: Option<Value>,
    regex: Option<String>,
    lark: Option<String>,
    max_tokens: Option<usize>,
    stop: Vec<String>,
    ignore_eos: bool,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<u64>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: BTreeMap<u32, f32>,
    model_sampling: bool,
    logprobs: Option<usize>,
    prompt_logprobs: bool,
    logits: bool,
    cache: bool,
    cache_salt: Option<String>,
    prediction: Option<String>,
    speculation: SpeculativeConfig,
}

impl Form {
    fn without_prompt() -> Self {
        Self { chat: None, ..Self::of(Request::chat([])) }
    }

    fn of(request: Request) -> Self {
        let Request { chat, rules, chosen, others, .. } = request;
        let (messages, text, tokens) = match request.prompt {
            Prompt::Chat => (Some(chat.messages), None, None),
            Prompt::Text(text) => (None, Some(text), None),
            Prompt::Tokens(ids) => (None, None, Some(ids)),
        };
        let (json_schema, regex, lark) = match rules.shape {
            None => (None, None, None),
            Some(Shape::JsonSchema(schema)) => (Some(schema), None, None),
            Some(Shape::Regex(pattern)) => (None, Some(pattern), None),
            Some(Shape::Lark(grammar)) => (None, None, Some(grammar)),
        };
        Self {
            chat: messages,
            text,
            tokens,
            tools: chat.tools,
            tool_choice: rules.tool_choice,
            parallel_tool_calls: !rules.one_call,
            template_args: chat.template_args,
            reasoning_effort: chat.effort,
            continue_final_message: chat.continues,
            escape_special_tokens: !chat.reads_special_tokens,
            parse_reasoning: request.parse_reasoning,
            parse_tool_calls: request.parse_tool_calls,
            json_schema,
            regex,
            lark,
            max_tokens: Some(request.max_tokens).filter(|&most| most < usize::MAX),
            stop: request.stops.iter().map(ToString::to_string).collect(),
            ignore_eos: request.ignore_eos,
            temperature: chosen.temperature,
            top_k: chosen.top_k,
            top_p: chosen.top_p,
            min_p: chosen.min_p,
            seed: request.seed,
            repetition_penalty: chosen.repetition_penalty,
            presence_penalty: others.presence_penalty,
            frequency_penalty: others.frequency_penalty,
            logit_bias: others.logit_bias,
            model_sampling: request.model_sampling,
            logprobs: others.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            logits: request.logits,
            cache: request.cache,
            cache_salt: request.cache_salt.as_deref().map(String::from),
            prediction: request.prediction.as_deref().map(String::from),
            speculation: request.speculation,
        }
    }

    fn into_request(self) -> Result<Request, &'static str> {
        let (prompt, messages) = match (self.chat, self.text, self.tokens) {
            (Some(messages), None, None) => (Prompt::Chat, messages),
            (None, Some(text), None) => (Prompt::Text(text), Vec::new()),
            (None, None, Some(ids)) => (Prompt::Tokens(ids), Vec::new()),
            _ => return Err("a request needs exactly one of `chat`, `text` and `tokens`"),
        };
        let shape = match (self.json_schema, self.regex, self.lark) {
            (None, None, None) => None,
            (Some(schema), None, None) => Some(Shape::JsonSchema(schema)),
            (None, Some(pattern), None) => Some(Shape::Regex(pattern)),
            (None, None, Some(grammar)) => Some(Shape::Lark(grammar)),
            _ => return Err("a request may have only one of `json_schema`, `regex` and `lark`"),
        };
        let Self { temperature, top_k, top_p, min_p, repetition_penalty, .. } = self;
        let Self { presence_penalty, frequency_penalty, logit_bias, logprobs, .. } = self;
        Ok(Request {
            prompt,
            chat: Chat {
                messages,
                tools: self.tools,
                template_args: self.template_args,
                effort: self.reasoning_effort,
                continues: self.continue_final_message,
                reads_special_tokens: !self.escape_special_tokens,
            },
            max_tokens: self.max_tokens.unwrap_or(usize::MAX),
            stops: self.stop.into_iter().map(Into::into).collect(),
            ignore_eos: self.ignore_eos,
            parse_reasoning: self.parse_reasoning,
            parse_tool_calls: self.parse_tool_calls,
            logits: self.logits,
            prompt_logprobs: self.prompt_logprobs,
            rules: Rules { shape, tool_choice: self.tool_choice, one_call: !self.parallel_tool_calls, mask: None },
            cache: self.cache,
            cache_salt: self.cache_salt.map(Into::into),
            prediction: self.prediction.map(Into::into),
            speculation: self.speculation,
            chosen: SamplingDefaults { temperature, top_k, top_p, min_p, repetition_penalty },
            model_sampling: self.model_sampling,
            seed: self.seed,
            others: Sampling { presence_penalty, frequency_penalty, logit_bias, logprobs, ..Sampling::default() },
        })
    }
}

impl Serialize for Request {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Without its mask the request would be read back as another one, which gives another reply.
        if self.rules.mask.is_some() {
            return Err(ser::Error::custom("a request with a `token_mask` cannot be serialised"));
        }
        Form::of(self.clone()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Request {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Form::deserialize(deserializer)?.into_request().map_err(de::Error::custom)
    }
}
