//! The parameters that every generating route takes: sampling, the reply's length, the cache and drafts.

use std::collections::BTreeMap;

use serde_json::Value;

use super::call::Context;
use super::error::ApiResult;
use super::fields::Fields;
use crate::{Request, SpeculativeConfig};

/// The fields that cannot change the answer. Any `model` is taken for the one that is loaded.
const WITHOUT_EFFECT: [&str; 21] = [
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
    "cache_control",
    // Only OpenAI's chat and completions routes read it.
    "prediction",
    "keep_alive",
    "id_slot",
    "backend_sampling",
    // The context is never shifted.
    "n_keep",
    "n_discard",
    // The AI SDK passes its options on as they are spelt.
    "promptCacheKey",
    "promptCacheRetention",
    "safetyIdentifier",
    "serviceTier",
];
/// Other servers' samplers, which front ends send unasked: each one's switch, the values at which it is off, and its
/// other settings.
const OTHER_SAMPLERS: [(&str, &[f64], &[&str]); 23] = [
    (
        "dry_multiplier",
        &[0.0],
        &["dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_range", "dry_sequence_breakers"],
    ),
    ("xtc_probability", &[0.0], &["xtc_threshold"]),
    ("dynatemp_range", &[0.0], &["dynatemp_exponent"]),
    ("mirostat", &[0.0], &["mirostat_tau", "mirostat_eta"]),
    ("mirostat_mode", &[0.0], &[]),
    ("adaptive_target", &[-1.0], &["adaptive_decay"]),
    ("smoothing_factor", &[0.0], &["smoothing_curve"]),
    ("top_n_sigma", &[-1.0, 0.0], &[]),
    ("nsigma", &[0.0], &[]),
    ("typical_p", &[1.0], &[]),
    ("typical", &[1.0], &[]),
    ("typ_p", &[1.0], &[]),
    ("tfs_z", &[1.0], &[]),
    ("tfs", &[1.0], &[]),
    ("top_a", &[0.0], &[]),
    ("epsilon_cutoff", &[0.0], &[]),
    ("eta_cutoff", &[0.0], &[]),
    ("min_keep", &[0.0, 1.0], &[]),
    ("no_repeat_ngram_size", &[0.0], &[]),
    ("encoder_repetition_penalty", &[1.0], &[]),
    ("penalty_alpha", &[0.0], &[]),
    ("guidance_scale", &[1.0], &[]),
    ("num_beams", &[1.0], &[]),
];
/// The samplers that llama.cpp's `samplers` can leave out: each one's letter, its names, and its parameters when it is
/// off. The cuts come first, in the order in which they are made.
type Listed = (char, &'static [&'static str], &'static [(&'static str, f64)]);
const LISTED_SAMPLERS: [Listed; 5] = [
    ('k', &["topk"], &[("top_k", 0.0)]),
    ('p', &["topp", "nucleus"], &[("top_p", 1.0)]),
    ('m', &["minp"], &[("min_p", 0.0)]),
    ('t', &["temperature", "temp"], &[("temperature", 1.0)]),
    (
        'e',
        &["penalties"],
        &[("presence_penalty", 0.0), ("frequency_penalty", 0.0), ("repeat_penalty", 1.0), ("repetition_penalty", 1.0)],
    ),
];
const CUTS: usize = 3;
/// Of several, the last wins.
const LENGTHS: [&str; 5] = ["n_predict", "num_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"];
const MAX_SALT_BYTES: usize = 1024;
const MAX_CHOICES: usize = 128;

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
pub(super) fn apply(fields: &mut Fields, request: Request, context: &Context) -> ApiResult<Request> {
    let config = &context.config;
    let request = config.temperature.into_iter().fold(request.model_sampling(true), Request::temperature);
    let request = config.max_tokens.into_iter().fold(request, Request::max_tokens);
    turn_off_unlisted_samplers(fields)?;
    refuse_other_samplers(fields)?;
    let request = sampling(fields, request)?;
    let request = caching(fields, request, context)?;
    let request = ending(fields, request)?;
    let draft_len = fields.optional("draft")?.unwrap_or(config.speculation.draft_len);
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

/// How many replies each prompt gets.
pub(super) fn choices(fields: &mut Fields, name: &str) -> ApiResult<usize> {
    let choices = Some(fields.optional(name)?.unwrap_or(1)).filter(|choices| (1..=MAX_CHOICES).contains(choices));
    choices.ok_or_else(|| fields.invalid(name, &format!("must be from 1 to {MAX_CHOICES}")))
}

/// Reads llama.cpp's `samplers`, a list of names or a string of letters. Any others in it are refused unless they are off.
fn turn_off_unlisted_samplers(fields: &mut Fields) -> ApiResult<()> {
    let by_letter = |letter| LISTED_SAMPLERS.iter().position(|sampler| sampler.0 == letter);
    let by_name = |name: &String| {
        LISTED_SAMPLERS.iter().position(|sampler| sampler.1.contains(&&*name.to_lowercase().replace(['_', '-'], "")))
    };
    let listed: Vec<usize> = match fields.value("samplers") {
        None => return Ok(()),
        Some(Value::String(letters)) => letters.chars().filter_map(by_letter).collect(),
        Some(names) => fields.convert::<Vec<String>>("samplers", names)?.iter().filter_map(by_name).collect(),
    };
    if !listed.iter().filter(|&&sampler| sampler < CUTS).is_sorted() {
        return Err(fields.unsupported("samplers", "must have top_k, top_p and min_p in that order"));
    }
    for (_, (.., off)) in LISTED_SAMPLERS.iter().enumerate().filter(|(sampler, _)| !listed.contains(sampler)) {
        off.iter().for_each(|&(name, value)| fields.set(name, value.into()));
    }
    Ok(())
}

fn refuse_other_samplers(fields: &mut Fields) -> ApiResult<()> {
    for (switch, off, settings) in OTHER_SAMPLERS {
        if fields.optional(switch)?.is_some_and(|value| !off.contains(&value)) {
            return Err(fields.unsupported(switch, &format!("is supported only as {}, which turns it off", off[0])));
        }
        fields.ignore(settings);
    }
    Ok(())
}

/// A count of tokens for which llama.cpp's -1 is no limit.
pub(super) fn limit(fields: &mut Fields, name: &str) -> ApiResult<Option<usize>> {
    match fields.optional::<i64>(name)? {
        Some(..-1) => Err(fields.invalid(name, "must be at least 0, or -1 for no limit")),
        count => Ok(count.and_then(|count| count.try_into().ok())),
    }
}

/// The engine checks the ranges.
fn sampling(fields: &mut Fields, mut request: Request) -> ApiResult<Request> {
    for (name, set) in NUMBERS {
        request = fields.optional(name)?.into_iter().fold(request, set);
    }
    request = limit(fields, "repeat_last_n")?.into_iter().fold(request, Request::repeat_last_n);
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
    let biases: Vec<(u32, f32)> = match fields.value("logit_bias") {
        None => Vec::new(),
        // llama.cpp's form.
        Some(pairs @ Value::Array(_)) => fields.convert("logit_bias", pairs)?,
        Some(map) => fields.convert::<BTreeMap<_, _>>("logit_bias", map)?.into_iter().collect(),
    };
    Ok(biases.into_iter().fold(request, |request, (token, bias)| request.logit_bias(token, bias)))
}

fn ending(fields: &mut Fields, mut request: Request) -> ApiResult<Request> {
    request = fields.optional("ignore_eos")?.into_iter().fold(request, Request::ignore_eos);
    request = fields.optional("min_tokens")?.into_iter().fold(request, Request::min_tokens);
    request = fields.optional::<Vec<u32>>("stop_token_ids")?.into_iter().fold(request, Request::stop_token_ids);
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

fn caching(fields: &mut Fields, request: Request, context: &Context) -> ApiResult<Request> {
    let salt: Option<String> = fields.optional("cache_salt")?;
    // An empty salt is most likely a variable that was never set, and would put all such users into one scope.
    if salt.as_ref().is_some_and(|salt| !(1..=MAX_SALT_BYTES).contains(&salt.len())) {
        return Err(fields.invalid("cache_salt", &format!("must have 1 to {MAX_SALT_BYTES} bytes")));
    }
    let request = context.caller.cache_scope(salt).into_iter().fold(request, Request::cache_salt);
    Ok(fields.optional("cache_prompt")?.into_iter().fold(request, Request::cache))
}
