//! From the body of a Responses request to a [`Call`].

use serde_json::{Value, json};

use super::input::Input;
use super::native::Native;
use super::writer::ItemWriter;
use crate::server::call::{Call, Context, Conversation};
use crate::server::content::Images;
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::{instructions, openai, settings};
use crate::{Message, Request};

/// The parameters that a response repeats, with their defaults.
fn repeated() -> Value {
    json!({
        "instructions": null, "metadata": {}, "max_output_tokens": null, "temperature": null, "top_p": null,
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "reasoning": null,
        "text": {"format": {"type": "text"}}, "truncation": "disabled",
    })
}

pub(in crate::server) fn create(mut fields: Fields, context: &Context) -> ApiResult<Call> {
    for name in ["previous_response_id", "conversation"] {
        if fields.value(name).is_some() {
            return Err(fields.unsupported(name, "needs stored responses; send the whole conversation as `input`"));
        }
    }
    let mut repeated = repeated();
    for (name, value) in repeated.as_object_mut().into_iter().flatten() {
        fields.peek(name).into_iter().for_each(|given| *value = given.clone());
    }

    let (mut input, images) = (Input::default(), Images::new(context.sight));
    input.tools.add(fields.objects("tools")?, None)?;
    input.configure(&mut fields)?;
    let opening = fields.optional("instructions")?;
    input.messages.extend(opening.and_then(|text| instructions::message(&[text], "")));
    if fields.peek("input").is_none_or(Value::is_string) {
        input.messages.push(Message::user(fields.required::<String>("input")?));
    }
    let mut items = fields.objects("input")?.into_iter().peekable();
    while let Some(item) = items.next() {
        input.add(item, items.peek().is_none(), &images)?;
    }
    let Input { messages, tools, effort, schema } = input;
    let template_args = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    let mut chat = Conversation { messages, tools: tools.offered(), effort, template_args, ..Conversation::default() };
    // The choice of a native tool has only its type.
    if let Some(native) = fields.peek("tool_choice").and_then(|choice| Native::named(choice["type"].as_str()?)) {
        fields.set("tool_choice", json!({"name": tools.name_for_model(native.into())}));
    }
    openai::tool_choice(&mut fields, &mut chat)?;

    let is_constrained = schema.is_some() || chat.constrains_calls(&context.engine);
    let awaits_prompt = chat.has_images();
    let request = schema.into_iter().fold(chat.request(&context.config), Request::json_schema);
    let requests = vec![settings::apply(&mut fields, request, context)?];
    let stream = fields.optional("stream")? == Some(true);
    if fields.optional::<Vec<String>>("include")?.is_some_and(|all| all.iter().any(|it| it.ends_with("logprobs"))) {
        return Err(fields.unsupported("include", "cannot ask for log-probabilities; the chat route has them"));
    }
    // The second limits only the tools that run on OpenAI's side. What is too long is refused, and never cut.
    fields.ignore(&["stream_options", "max_tool_calls", "truncation", "context_management"]);
    settings::finish(fields, json!({"background": false, "top_logprobs": 0}))?;
    Ok(Call {
        requests,
        choices: 1,
        stream,
        is_constrained,
        awaits_prompt,
        writer: Box::new(ItemWriter::new(context, repeated, tools)),
    })
}
