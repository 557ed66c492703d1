//! From the body of an infill request to a [`Call`].

use serde_json::{Value, json};

use super::writer::{Delivery, InfillWriter};
use crate::Request;
use crate::server::call::{Call, Context};
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::settings;
use crate::server::shape::Shape;

const MAX_RESPONSE_FIELDS: usize = 64;

pub(in crate::server) fn create(mut fields: Fields, context: &Context) -> ApiResult<Call> {
    let request = prompt(&mut fields)?.escape_special_tokens(context.config.escape_special_tokens);
    let request = fields.optional("n_indent")?.into_iter().fold(request, Request::min_indent);
    let shape = Shape::read(&mut fields)?;
    let is_constrained = shape.is_some();
    let request = shape.into_iter().fold(request, Shape::apply);

    let choices = if fields.peek("n_cmpl").is_some() { "n_cmpl" } else { "n" };
    let delivery = Delivery {
        choices: settings::choices(&mut fields, choices)?,
        // The engine always generates a token, which is then left out.
        only_prompt: fields.replace("n_predict", json!(0), json!(1)),
        returns_tokens: fields.optional("return_tokens")? == Some(true),
        has_timings: fields.optional("timings_per_token")? == Some(true),
        paths: fields.optional("response_fields")?.unwrap_or_default(),
    };
    if delivery.paths.len() > MAX_RESPONSE_FIELDS {
        return Err(fields.invalid("response_fields", &format!("may name at most {MAX_RESPONSE_FIELDS} fields")));
    }
    // The sampler `infill` keeps only very likely tokens. The likeliest stands in for it, unless replies are to differ.
    let samplers = fields.peek("samplers").and_then(Value::as_array);
    let is_greedy = delivery.choices == 1 && samplers.is_some_and(|names| names.contains(&"infill".into()));
    let request = settings::apply(&mut fields, request, context)?;
    let requests = vec![if is_greedy { request.top_k(1) } else { request }];

    let stream = fields.optional("stream")? == Some(true);
    // A limit in time would let the drafts decide where a reply ends.
    fields.ignore(&["t_max_prompt_ms", "t_max_predict_ms", "n_cache_reuse"]);
    let neutral = json!({"n_probs": 0, "grammar": "", "post_sampling_probs": false, "return_progress": false});
    settings::finish(fields, neutral)?;
    let choices = delivery.choices;
    let writer = Box::new(InfillWriter::new(context, delivery));
    Ok(Call { requests, choices, stream, is_constrained, awaits_prompt: false, writer })
}

fn prompt(fields: &mut Fields) -> ApiResult<Request> {
    // `prompt` is the cursor's own line, up to the cursor.
    let prefix = fields.required::<String>("input_prefix")? + &fields.optional::<String>("prompt")?.unwrap_or_default();
    let mut request = Request::infill(prefix, fields.required::<String>("input_suffix")?);
    for mut file in fields.objects("input_extra")? {
        let name: String = file.optional("filename")?.unwrap_or_default();
        request = request.related_file(name, file.required::<String>("text")?);
    }
    Ok(request)
}
