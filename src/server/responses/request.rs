//! From the body of a Responses request to a [`Call`].

use serde_json::{Value, json};

use super::tools::{Address, INPUT, Tools};
use super::writer::ItemWriter;
use crate::server::call::{Call, Context, Conversation, NOT_TEXT};
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::{openai, settings};
use crate::{Message, Request, Role, ToolCall};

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

    let (mut chat, mut tools) = (Conversation::default(), Tools::default());
    tools.read(fields.objects("tools")?, None, &mut chat.tools)?;
    openai::tool_choice(&mut fields, &mut chat)?;
    chat.messages.extend(fields.optional::<String>("instructions")?.map(Message::system));
    if fields.peek("input").is_none_or(Value::is_string) {
        chat.messages.push(Message::user(fields.required::<String>("input")?));
    }
    let mut items = fields.objects("input")?.into_iter().peekable();
    while let Some(item) = items.next() {
        add_item(item, items.peek().is_none(), &tools, &mut chat.messages)?;
    }
    if let Some(mut reasoning) = fields.object("reasoning")? {
        chat.effort = reasoning.optional("effort")?;
    }
    chat.template_args = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    let format = fields.object("text")?.map(|mut text| text.object("format")).transpose()?;
    let schema = settings::format_schema(format.flatten())?;

    let is_constrained = schema.is_some() || chat.constrains_calls();
    let request = schema.into_iter().fold(chat.request(&context.config), Request::json_schema);
    let requests = vec![settings::apply(&mut fields, request, &context.config)?];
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
        writer: Box::new(ItemWriter::new(context, repeated, tools)),
    })
}

/// An assistant's turn comes as several items: its reasoning, its text and each call.
fn add_item(mut item: Fields, is_last: bool, tools: &Tools, messages: &mut Vec<Message>) -> ApiResult<()> {
    let text = |item: &mut Fields, name| text(item, name, is_last && name != "output");
    match item.optional::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match item.required::<String>("role")?.as_str() {
            "system" | "developer" => messages.push(Message::system(text(&mut item, "content")?)),
            "user" => messages.push(Message::user(text(&mut item, "content")?)),
            "assistant" => {
                let content = text(&mut item, "content")?;
                assistant_turn(messages, |turn| turn.content.is_empty() || !turn.tool_calls.is_empty()).content +=
                    &content;
            }
            _ => return Err(item.invalid("role", "must be system, developer, user or assistant")),
        },
        "reasoning" => {
            let texts = [text(&mut item, "content")?, text(&mut item, "summary")?];
            if let Some(reasoning) = texts.into_iter().find(|text| !text.is_empty()) {
                assistant_turn(messages, |turn| turn.reasoning.is_none()).reasoning = Some(reasoning);
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let address = Address { namespace: item.optional("namespace")?, name: item.required("name")? };
            let mut call = match kind {
                "function_call" => ToolCall::from_json(tools.name_for_model(address), &item.json_text("arguments")),
                _ => ToolCall::new(tools.name_for_model(address), json!({INPUT: item.value("input")})),
            };
            call.id = item.optional("call_id")?;
            assistant_turn(messages, |_| true).tool_calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let mut message = Message::tool(text(&mut item, "output")?);
            message.tool_call_id = item.optional("call_id")?;
            messages.push(message);
        }
        // A tool that ran at OpenAI, in a conversation that began there.
        kind if kind.ends_with("_call") || kind.ends_with("_call_output") => {}
        _ => return Err(item.unsupported("type", "must be a message, reasoning, a tool's call or its output")),
    }
    Ok(())
}

/// The assistant's turn that is under way, if it has room for the next item, or else a new one.
fn assistant_turn(messages: &mut Vec<Message>, has_room: fn(&Message) -> bool) -> &mut Message {
    let open = messages.pop_if(|last| last.role == Role::Assistant && has_room(last));
    messages.push_mut(open.unwrap_or_else(|| Message::assistant("")))
}

/// A field that is a string or a list of parts.
fn text(item: &mut Fields, name: &str, only_text: bool) -> ApiResult<String> {
    if item.peek(name).is_some_and(Value::is_string) {
        return item.required(name);
    }
    let read = |mut part: Fields| match part.required::<String>("type")?.as_str() {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => part.required("text"),
        "refusal" => part.required("refusal"),
        _ if !only_text => Ok(NOT_TEXT.to_owned()),
        _ => Err(part.unsupported("type", "must be a kind of text")),
    };
    Ok(item.objects(name)?.into_iter().map(read).collect::<ApiResult<Vec<_>>>()?.join("\n"))
}
