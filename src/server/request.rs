//! From OpenAI's request bodies to the engine's [`Request`].

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use serde_json::{Map, Value, json};

use super::error::ApiResult;
use super::fields::Fields;
use crate::{DraftLen, Message, Request, Role, SpeculativeConfig, ToolCall};

/// These cannot change the answer. Any `model` is taken for the one that is loaded.
const WITHOUT_EFFECT: [&str; 11] = [
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_prompt",
    "prediction",
];
const MAX_TOP_LOGPROBS: usize = 20;
/// The switch of Qwen's templates, which its clients also send as a parameter.
const THINKING: &str = "enable_thinking";

type SetNumber = fn(Request, f32) -> Request;
const NUMBERS: [(&str, SetNumber); 6] = [
    ("temperature", Request::temperature),
    ("top_p", Request::top_p),
    ("min_p", Request::min_p),
    ("presence_penalty", Request::presence_penalty),
    ("frequency_penalty", Request::frequency_penalty),
    ("repetition_penalty", Request::repetition_penalty),
];

/// What is not implemented, each with the value at which it changes nothing. Clients send these unasked, and some
/// send those of vLLM and llama.cpp too.
fn neutral_values() -> Value {
    json!({
        "n": 1, "best_of": 1, "echo": false, "suffix": "", "response_format": {"type": "text"}, "modalities": ["text"],
        "verbosity": "medium", "tools": [], "functions": [], "function_call": "none",
        "add_generation_prompt": true, "continue_final_message": false, "skip_special_tokens": true,
        "include_stop_str_in_output": false, "stop_token_ids": [], "min_tokens": 0, "use_beam_search": false,
        "length_penalty": 1, "repeat_penalty": 1, "typical_p": 1, "top_a": 0, "mirostat": 0, "grammar": "",
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Route {
    Chat,
    Completion,
}

/// How the client wants its answer.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub route: Route,
    pub stream: bool,
    pub include_usage: bool,
    pub most_calls: usize,
}

pub(super) fn parse(route: Route, body: &[u8], speculation: SpeculativeConfig) -> ApiResult<(Request, Delivery)> {
    let mut fields = Fields::parse(body)?;
    let request = match route {
        Route::Chat => chat(&mut fields)?,
        Route::Completion => completion(&mut fields)?,
    };
    let request = sampling(&mut fields, request)?;
    let request = ending(&mut fields, request)?;
    let draft_len = draft_len(&mut fields)?.unwrap_or(speculation.draft_len);
    let delivery = delivery(&mut fields, route)?;
    WITHOUT_EFFECT.into_iter().for_each(|name| drop(fields.value(name)));
    for (name, neutral) in neutral_values().as_object().into_iter().flatten() {
        fields.only(name, neutral.clone())?;
    }
    fields.finish()?;
    Ok((request.speculation(SpeculativeConfig { draft_len, ..speculation }), delivery))
}

fn chat(fields: &mut Fields) -> ApiResult<Request> {
    let messages = fields.required("messages")?;
    let mut request = Request::chat(join_instructions(fields.each("messages", messages, message)?));

    let tools: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
    fields.each("tools", tools.clone(), check_tool)?;
    match fields.value("tool_choice").as_ref().map_or(Some("auto"), Value::as_str) {
        Some("auto") => request = request.tools(tools),
        // A model that is shown tools cannot be kept from calling them.
        Some("none") => {}
        _ => return Err(fields.unsupported("tool_choice", "is supported only as \"auto\" or \"none\"")),
    }
    match fields.value("reasoning_effort").as_ref().map_or(Some("medium"), Value::as_str) {
        // OpenAI's default leaves the model as it is.
        Some("medium") => {}
        Some("none") => request = request.template_arg(THINKING, false),
        _ => return Err(fields.unsupported("reasoning_effort", "is supported only as \"medium\" or \"none\"")),
    }
    if let Some(thinking) = fields.optional::<bool>(THINKING)? {
        request = request.template_arg(THINKING, thinking);
    }
    for (name, value) in fields.optional::<Map<_, _>>("chat_template_kwargs")?.unwrap_or_default() {
        request = request.template_arg(name, value);
    }
    match (fields.optional("logprobs")?, top_logprobs(fields, "top_logprobs")?) {
        (Some(true), top) => Ok(request.logprobs(top.unwrap_or(0))),
        (_, None | Some(0)) => Ok(request),
        _ => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    }
}

/// Coding agents open with several system messages, and Qwen3.5's template takes only one.
fn join_instructions(mut messages: Vec<Message>) -> Vec<Message> {
    let count = messages.iter().take_while(|message| message.role == Role::System).count();
    if count > 1 {
        let texts: Vec<String> = messages.drain(..count).map(|message| message.content).collect();
        messages.insert(0, Message::system(texts.join("\n\n")));
    }
    messages
}

/// Clients send back whole replies with fields of their own, so unknown fields of a message are passed over.
fn message(mut fields: Fields) -> ApiResult<Message> {
    let content = match fields.value("content") {
        None => None,
        Some(Value::String(text)) => Some(text),
        Some(Value::Array(parts)) => Some(fields.each("content", parts, text_part)?.concat()),
        Some(_) => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    let mut message = match (fields.required::<String>("role")?.as_str(), content) {
        ("assistant", content) => Message::assistant(content.unwrap_or_default()),
        ("system" | "developer", Some(content)) => Message::system(content),
        ("user", Some(content)) => Message::user(content),
        ("tool", Some(content)) => Message::tool(content),
        (_, None) => return Err(fields.invalid("content", "is required")),
        _ => return Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    message.reasoning = fields.optional("reasoning_content")?.or(fields.optional("reasoning")?);
    message.tool_call_id = fields.optional("tool_call_id")?;
    let calls = fields.optional("tool_calls")?.unwrap_or_default();
    message.tool_calls = fields.each("tool_calls", calls, tool_call)?;
    fields.only("function_call", Value::Null)?;
    fields.only("audio", Value::Null)?;
    Ok(message)
}

fn text_part(mut fields: Fields) -> ApiResult<String> {
    fields.only("type", json!("text"))?;
    fields.required("text")
}

/// The `function` of a tool or of a call.
fn function(fields: &mut Fields) -> ApiResult<Fields> {
    fields.only("type", json!("function"))?;
    let function = fields.required("function")?;
    fields.nested("function", function)
}

fn check_tool(mut fields: Fields) -> ApiResult<()> {
    let mut function = function(&mut fields)?;
    function.required::<String>("name")?;
    function.optional::<Map<_, _>>("parameters")?;
    function.only("strict", json!(false))
}

fn tool_call(mut fields: Fields) -> ApiResult<ToolCall> {
    let mut function = function(&mut fields)?;
    // Templates need the arguments as an object; clients send them as a string.
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if !text.trim().is_empty() => serde_json::from_str(&text).unwrap_or_default(),
        Some(Value::String(_)) | None => json!({}),
        Some(other) => other,
    };
    if !arguments.is_object() {
        return Err(function.invalid("arguments", "must hold a JSON object"));
    }
    let mut call = ToolCall::new(function.required::<String>("name")?, arguments);
    call.id = fields.optional("id")?;
    Ok(call)
}

fn completion(fields: &mut Fields) -> ApiResult<Request> {
    let prompt = match fields.required("prompt")? {
        Value::Array(mut batch) if batch.first().is_some_and(|first| !first.is_number()) => match batch.len() {
            1 => batch.remove(0),
            _ => return Err(fields.unsupported("prompt", "must be one prompt; send a request for each")),
        },
        prompt => prompt,
    };
    let request = match prompt {
        Value::String(text) => Request::text(text),
        ids => Request::tokens(fields.convert::<Vec<u32>>("prompt", ids)?),
    };
    Ok(top_logprobs(fields, "logprobs")?.into_iter().fold(request, Request::logprobs))
}

fn top_logprobs(fields: &mut Fields, name: &str) -> ApiResult<Option<usize>> {
    match fields.optional(name)? {
        Some(top) if top > MAX_TOP_LOGPROBS => {
            Err(fields.invalid(name, &format!("must be at most {MAX_TOP_LOGPROBS}")))
        }
        top => Ok(top),
    }
}

/// The engine checks the ranges.
fn sampling(fields: &mut Fields, mut request: Request) -> ApiResult<Request> {
    for (name, set) in NUMBERS {
        request = fields.optional(name)?.into_iter().fold(request, set);
    }
    match fields.optional::<isize>("top_k")? {
        None => {}
        // Other servers spell "all tokens" as -1.
        Some(top_k @ -1..) => request = request.top_k(top_k.try_into().unwrap_or(0)),
        Some(_) => return Err(fields.invalid("top_k", "must be at least -1")),
    }
    if let Some(seed) = fields.value("seed") {
        let seed = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        request = request.seed(seed.ok_or_else(|| fields.invalid("seed", "must be a 64-bit integer"))?);
    }
    for (token, bias) in fields.optional::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default() {
        request = request.logit_bias(token, bias);
    }
    Ok(request.model_sampling(true))
}

fn ending(fields: &mut Fields, mut request: Request) -> ApiResult<Request> {
    // The newer name comes last, and so wins.
    for name in ["max_tokens", "max_completion_tokens"] {
        request = fields.optional(name)?.map(NonZeroUsize::get).into_iter().fold(request, Request::max_tokens);
    }
    let stops: Vec<String> = match fields.value("stop") {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => fields.convert("stop", list)?,
    };
    let stops = stops.into_iter().filter(|stop| !stop.is_empty());
    Ok(stops.fold(request, Request::stop).ignore_eos(fields.optional("ignore_eos")? == Some(true)))
}

fn draft_len(fields: &mut Fields) -> ApiResult<Option<DraftLen>> {
    match fields.value("draft") {
        None => Ok(None),
        Some(value) if value == "auto" => Ok(Some(DraftLen::Auto)),
        Some(value) => Ok(Some(DraftLen::Fixed(fields.convert("draft", value)?))),
    }
}

fn delivery(fields: &mut Fields, route: Route) -> ApiResult<Delivery> {
    let options = fields.value("stream_options").unwrap_or(json!({}));
    Ok(Delivery {
        route,
        stream: fields.optional("stream")? == Some(true),
        include_usage: fields.nested("stream_options", options)?.optional("include_usage")? == Some(true),
        most_calls: if fields.optional("parallel_tool_calls")? == Some(false) { 1 } else { usize::MAX },
    })
}
