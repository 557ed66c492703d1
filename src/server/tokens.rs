//! The routes that use the tokenizer and the template without the model. They take llama.cpp's fields and vLLM's.

use serde_json::{Value, json};

use super::call::Context;
use super::error::ApiResult;
use super::fields::Fields;
use super::{openai, settings};
use crate::Request;

pub(super) fn tokenize(mut fields: Fields, context: &Context) -> ApiResult<Value> {
    let engine = &context.engine;
    let adds_special = fields.optional("add_special")?.or(fields.optional("add_special_tokens")?);
    let ids = if fields.peek("messages").is_some() {
        engine.tokenize(&openai::conversation(&mut fields, context)?.request(&context.config))?
    } else {
        // vLLM adds a model's first token unless it is told not to, and llama.cpp only if it is told to.
        let is_vllms = fields.peek("prompt").is_some();
        let text: String = fields.required(if is_vllms { "prompt" } else { "content" })?;
        if adds_special.unwrap_or(is_vllms) { engine.tokenize(&Request::text(text))? } else { engine.encode(&text)? }
    };
    let with_piece = |&id: &u32| {
        let bytes = engine.token_bytes(id);
        json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
    };
    let with_pieces = fields.optional("with_pieces")? == Some(true);
    settings::finish(
        fields,
        json!({"parse_special": true, "add_generation_prompt": true, "return_token_strs": false}),
    )?;
    let tokens = if with_pieces { ids.iter().map(with_piece).collect() } else { json!(ids) };
    Ok(json!({"tokens": tokens, "count": ids.len(), "max_model_len": engine.info().context}))
}

pub(super) fn detokenize(mut fields: Fields, context: &Context) -> ApiResult<Value> {
    let (ids, vocabulary): (Vec<u32>, _) = (fields.required("tokens")?, context.engine.info().vocabulary);
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        return Err(fields.invalid("tokens", &format!("has token {id}; the vocabulary has {vocabulary}")));
    }
    settings::finish(fields, Value::Null)?;
    let text = context.engine.decode(&ids);
    Ok(json!({"content": text, "prompt": text}))
}

/// Takes a whole chat request, and passes over what does not go into the prompt.
pub(super) fn apply_template(mut fields: Fields, context: &Context) -> ApiResult<Value> {
    let request = openai::conversation(&mut fields, context)?.request(&context.config);
    fields.only("add_generation_prompt", true.into())?;
    Ok(json!({"prompt": context.engine.render(&request)?}))
}
