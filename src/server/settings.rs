//! The parameters that every generating route takes: sampling, the reply's length, and drafts.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::ServerConfig;
use super::error::ApiResult;
use super::fields::Fields;
use crate::{DraftLen, Request, SpeculativeConfig};

/// These cannot change the answer. Any `model` is taken for the one that is loaded.
const WITHOUT_EFFECT: [&str; 15] = [
    "model",
    "user",
    "metadata",
    "client_metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_prompt",
    "cache_control",
    "prediction",
    "keep_alive",
    "id_slot",
];
/// Of several, the last wins.
const LENGTHS: [&str; 5] = ["n_predict", "num_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"];

type SetNumber = fn(Request, f32) -> Request;
const NUMBERS: [(&str, SetNumber); 7] = [
    ("temperature", Request::temperature),
    ("top_p", Request::top_p),
    ("min_p", Request::min_p),
    ("presence_penalty", Request::presence_penalty),
    ("frequency_penalty", Request::frequency_penalty),
    ("repeat_penalty", Request::repetition_penalty),
    ("repetition_penalty", Request::repetition_penalty),
];

/// Applies the operator's defaults, and over them what the request says.
pub(super) fn apply(fields: &mut Fields, request: Request, config: &ServerConfig) -> ApiResult<Request> {
    let request = config.temperature.into_iter().fold(request.model_sampling(true), Request::temperature);
    let request = config.max_tokens.into_iter().fold(request, Request::max_tokens);
    let request = sampling(fields, request)?;
    let request = ending(fields, request)?;
    let draft_len = draft_len(fields)?.unwrap_or(config.speculation.draft_len);
    Ok(request.speculation(SpeculativeConfig { draft_len, ..config.speculation }))
}

/// Takes what is without effect, and what is not implemented but has the value in `neutral`, at which it changes
/// nothing. Refuses the rest.
pub(super) fn finish(mut fields: Fields, neutral: Value) -> ApiResult<()> {
    fields.ignore(&WITHOUT_EFFECT);
    for (name, neutral) in neutral.as_object().into_iter().flatten() {
        fields.only(name, neutral.clone())?;
    }
    fields.finish()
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
    if let Some(seed) = fields.optional::<Value>("seed")? {
        let seed = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
        request = request.seed(seed.ok_or_else(|| fields.invalid("seed", "must be a 64-bit integer"))?);
    }
    for (token, bias) in fields.optional::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default() {
        request = request.logit_bias(token, bias);
    }
    Ok(request)
}

fn ending(fields: &mut Fields, mut request: Request) -> ApiResult<Request> {
    for name in LENGTHS {
        match fields.optional::<i128>(name)? {
            None => {}
            // In llama.cpp and Ollama, -1 is no limit and -2 is the context's.
            Some(-2 | -1) => request = request.max_tokens(usize::MAX),
            Some(most @ 1..) => request = request.max_tokens(most.try_into().unwrap_or(usize::MAX)),
            Some(_) => return Err(fields.invalid(name, "must be at least 1, or -1 for no limit")),
        }
    }
    for name in ["stop", "stop_sequences"] {
        let stops: Vec<String> = match fields.value(name) {
            None => Vec::new(),
            Some(Value::String(stop)) => vec![stop],
            Some(list) => fields.convert(name, list)?,
        };
        request = stops.into_iter().filter(|stop| !stop.is_empty()).fold(request, Request::stop);
    }
    Ok(request)
}

fn draft_len(fields: &mut Fields) -> ApiResult<Option<DraftLen>> {
    match fields.value("draft") {
        None => Ok(None),
        Some(Value::String(text)) => {
            text.parse().map(Some).map_err(|error| fields.invalid("draft", &format!("is not valid: {error}")))
        }
        Some(value) => Ok(Some(DraftLen::Fixed(fields.convert("draft", value)?))),
    }
}

/// The JSON schema that an output format asks for, in the shape of any route.
pub(super) fn format_schema(format: Option<Fields>) -> ApiResult<Option<Value>> {
    let Some(mut format) = format else { return Ok(None) };
    match format.required::<String>("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => Ok(Some(format.value("schema").unwrap_or(json!({"type": "object"})))),
        "json_schema" => format.object("json_schema")?.unwrap_or(format).required("schema").map(Some),
        _ => Err(format.unsupported("type", "must be text, json_object or json_schema")),
    }
}
