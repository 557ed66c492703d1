//! A [`Request`] as `serde` writes and reads it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};

use super::request::{Prompt, Request};
use crate::constraint::{Rules, Shape, ToolChoice};
use crate::sampling::Sampling;
use crate::speculate::SpeculativeConfig;
use crate::text::{Chat, Effort, Gap, Message, RelatedFile};
use crate::weights::SamplingDefaults;

/// Each field has the name of the method that sets it, so that the request's own fields are free to change.
#[derive(Serialize, Deserialize)]
#[serde(default = "Form::without_prompt", deny_unknown_fields, expecting = "a request")]
struct Form {
    chat: Option<Vec<Message>>,
    text: Option<String>,
    tokens: Option<Vec<u32>>,
    infill: Option<Gap>,
    related_files: Vec<RelatedFile>,
    tools: Vec<Value>,
    tool_choice: ToolChoice,
    allowed_tools: Option<Vec<String>>,
    parallel_tool_calls: bool,
    template_args: Map<String, Value>,
    reasoning_effort: Option<Effort>,
    reasoning_budget: Option<usize>,
    continue_final_message: bool,
    escape_special_tokens: bool,
    parse_reasoning: bool,
    parse_tool_calls: bool,
    json_schema: Option<Value>,
    regex: Option<String>,
    lark: Option<String>,
    choice: Option<Vec<String>>,
    max_tokens: Option<usize>,
    min_tokens: usize,
    #[serde(deserialize_with = "super::forms::one_or_more")]
    stop: Vec<String>,
    stop_token_ids: Vec<u32>,
    min_indent: usize,
    ignore_eos: bool,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    seed: Option<u64>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    repeat_last_n: Option<usize>,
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
        let (messages, text, tokens, infill) = match request.prompt {
            Prompt::Chat => (Some(chat.messages), None, None, None),
            Prompt::Text(text) => (None, Some(text), None, None),
            Prompt::Tokens(ids) => (None, None, Some(ids), None),
            Prompt::Infill(gap) => (None, None, None, Some(gap)),
        };
        let (json_schema, regex, lark, choice) = match rules.shape {
            None => (None, None, None, None),
            Some(Shape::JsonSchema(schema)) => (Some(schema), None, None, None),
            Some(Shape::Regex(pattern)) => (None, Some(pattern), None, None),
            Some(Shape::Lark(grammar)) => (None, None, Some(grammar), None),
            Some(Shape::Choice(answers)) => (None, None, None, Some(answers)),
        };
        Self {
            chat: messages,
            text,
            tokens,
            infill,
            related_files: request.related_files,
            tools: chat.tools,
            tool_choice: rules.tool_choice,
            allowed_tools: rules.allowed_tools,
            parallel_tool_calls: !rules.one_call,
            template_args: chat.template_args,
            reasoning_effort: chat.effort,
            reasoning_budget: request.reasoning_budget,
            continue_final_message: chat.continues,
            escape_special_tokens: !chat.reads_special_tokens,
            parse_reasoning: request.parse_reasoning,
            parse_tool_calls: request.parse_tool_calls,
            json_schema,
            regex,
            lark,
            choice,
            max_tokens: Some(request.max_tokens).filter(|&most| most < usize::MAX),
            min_tokens: request.min_tokens,
            stop: request.stops.iter().map(ToString::to_string).collect(),
            stop_token_ids: request.stop_token_ids,
            min_indent: request.min_indent,
            ignore_eos: request.ignore_eos,
            temperature: chosen.temperature,
            top_k: chosen.top_k,
            top_p: chosen.top_p,
            min_p: chosen.min_p,
            seed: request.seed,
            repetition_penalty: chosen.repetition_penalty,
            presence_penalty: others.presence_penalty,
            frequency_penalty: others.frequency_penalty,
            repeat_last_n: others.repeat_last_n,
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
        let (prompt, messages) = match (self.chat, self.text, self.tokens, self.infill) {
            (Some(messages), None, None, None) => (Prompt::Chat, messages),
            (None, Some(text), None, None) => (Prompt::Text(text), Vec::new()),
            (None, None, Some(ids), None) => (Prompt::Tokens(ids), Vec::new()),
            (None, None, None, Some(gap)) => (Prompt::Infill(gap), Vec::new()),
            _ => return Err("a request needs exactly one of `chat`, `text`, `tokens` and `infill`"),
        };
        let shape = match (self.json_schema, self.regex, self.lark, self.choice) {
            (None, None, None, None) => None,
            (Some(schema), None, None, None) => Some(Shape::JsonSchema(schema)),
            (None, Some(pattern), None, None) => Some(Shape::Regex(pattern)),
            (None, None, Some(grammar), None) => Some(Shape::Lark(grammar)),
            (None, None, None, Some(answers)) => Some(Shape::Choice(answers)),
            _ => return Err("a request may have only one of `json_schema`, `regex`, `lark` and `choice`"),
        };
        let Self { temperature, top_k, top_p, min_p, repetition_penalty, .. } = self;
        let Self { presence_penalty, frequency_penalty, repeat_last_n, logit_bias, logprobs, .. } = self;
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
            related_files: self.related_files,
            max_tokens: self.max_tokens.unwrap_or(usize::MAX),
            min_tokens: self.min_tokens,
            reasoning_budget: self.reasoning_budget,
            stops: self.stop.into_iter().map(Into::into).collect(),
            stop_token_ids: self.stop_token_ids,
            min_indent: self.min_indent,
            ignore_eos: self.ignore_eos,
            parse_reasoning: self.parse_reasoning,
            parse_tool_calls: self.parse_tool_calls,
            logits: self.logits,
            prompt_logprobs: self.prompt_logprobs,
            rules: Rules {
                shape,
                tool_choice: self.tool_choice,
                allowed_tools: self.allowed_tools,
                one_call: !self.parallel_tool_calls,
                mask: None,
            },
            cache: self.cache,
            cache_salt: self.cache_salt.map(Into::into),
            prediction: self.prediction.map(Into::into),
            speculation: self.speculation,
            chosen: SamplingDefaults { temperature, top_k, top_p, min_p, repetition_penalty },
            model_sampling: self.model_sampling,
            seed: self.seed,
            others: Sampling {
                presence_penalty,
                frequency_penalty,
                repeat_last_n,
                logit_bias,
                logprobs,
                ..Sampling::default()
            },
        })
    }
}

impl Request {
    /// Reads a request's `serde` form from JSON. An error names the field at fault.
    ///
    /// ```
    /// let error = redraft::Request::from_json(r#"{"text": "Hello", "max_tokens": -1}"#).unwrap_err();
    /// assert!(error.to_string().starts_with("the request: max_tokens: invalid value"));
    /// ```
    pub fn from_json(json: &str) -> crate::Result<Self> {
        super::forms::from_json("the request", json)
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
