//! From the body of a Messages request to a [`Call`].

use serde_json::{Value, json};

use super::tools;
use super::writer::BlockWriter;
use crate::server::call::{Call, Context, Conversation, NOT_TEXT};
use crate::server::error::{ApiError, ApiResult, NO_THREADS};
use crate::server::fields::Fields;
use crate::server::{instructions, settings, shape};
use crate::{Message, Request, Role, ToolCall, ToolChoice};

pub(in crate::server) fn create(mut fields: Fields, context: &Context) -> ApiResult<Call> {
    if fields.peek("thread").is_some() {
        let problem = "needs stored messages; send the whole conversation";
        return Err(ApiError::parameter(NO_THREADS, "thread".into(), problem));
    }
    let (chat, schema) = conversation(&mut fields)?;
    let is_constrained = schema.is_some() || chat.constrains_calls(&context.engine);
    let request = schema.into_iter().fold(chat.request(&context.config), Request::json_schema);
    // The engine always generates a token, which is then left out.
    let only_prompt = fields.replace("max_tokens", json!(0), json!(1));
    let requests = vec![settings::apply(&mut fields, request, context)?];
    let stream = fields.optional("stream")? == Some(true);
    // The first only lets Anthropic shorten the prompt.
    fields.ignore(&["context_management", "speed", "inference_geo", "diagnostics", "user_profile_id"]);
    settings::finish(fields, json!({"mcp_servers": []}))?;
    Ok(Call { requests, choices: 1, stream, is_constrained, writer: Box::new(BlockWriter::new(context, only_prompt)) })
}

pub(in crate::server) fn count_tokens(mut fields: Fields, context: &Context) -> ApiResult<Value> {
    let request = conversation(&mut fields)?.0.request(&context.config);
    Ok(json!({"input_tokens": context.engine.tokenize(&request)?.len()}))
}

/// Also the JSON schema of the answer, if it has one.
fn conversation(fields: &mut Fields) -> ApiResult<(Conversation, Option<Value>)> {
    let mut chat = Conversation::default();
    let mut system = blocks(fields, "system")?.into_iter().map(text).collect::<ApiResult<Vec<_>>>()?;
    system.retain(|text| !text.is_empty());
    chat.messages.extend(instructions::message(&system, "\n\n").filter(|_| !system.is_empty()));
    fields.require("messages")?;
    let mut messages = fields.objects("messages")?.into_iter().peekable();
    while let Some(message) = messages.next() {
        add_message(message, messages.peek().is_none(), &mut chat.messages)?;
    }
    let is_begun = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    chat.messages.pop_if(|last| is_begun(last) && last.content.is_empty());
    chat.continues = chat.messages.last().is_some_and(is_begun);

    for tool in fields.objects("tools")? {
        chat.tools.extend(tools::read(tool)?);
    }
    if let Some(choice) = fields.object("tool_choice")? {
        tool_choice(choice, &mut chat)?;
    }
    // On this route a model reasons only when it is asked to.
    chat.thinking = Some(false);
    if let Some(mut thinking) = fields.object("thinking")? {
        chat.thinking = Some(thinking.required::<String>("type")? != "disabled");
        chat.reasoning_budget = settings::limit(&mut thinking, "budget_tokens")?;
    }
    chat.template_args = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    let mut format = fields.object("output_format")?;
    if let Some(mut output) = fields.object("output_config")? {
        chat.effort = output.optional("effort")?;
        format = output.object("format")?.or(format);
    }
    Ok((chat, shape::format_schema(format)?))
}

fn tool_choice(mut choice: Fields, chat: &mut Conversation) -> ApiResult<()> {
    match choice.required::<String>("type")?.as_str() {
        "auto" => {}
        "none" => chat.tool_choice = ToolChoice::None,
        "any" => chat.tool_choice = ToolChoice::Required,
        "tool" => chat.tool_choice = ToolChoice::Named(choice.required("name")?),
        _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
    }
    chat.one_call = choice.optional("disable_parallel_tool_use")? == Some(true);
    Ok(())
}

/// A field that is a list of blocks, or a string that stands for one.
fn blocks(fields: &mut Fields, name: &str) -> ApiResult<Vec<Fields>> {
    if fields.peek(name).is_some_and(Value::is_string) {
        let block = json!({"type": "text", "text": fields.value(name)});
        return Ok(vec![fields.nested(name, block)?]);
    }
    fields.objects(name)
}

fn text(mut block: Fields) -> ApiResult<String> {
    match block.required::<String>("type")?.as_str() {
        "text" => block.required("text"),
        "tool_reference" => block.required("tool_name"),
        "document" if block.peek("source").is_some_and(|source| source["type"] == "text") => {
            block.object("source")?.map_or(Ok(String::new()), |mut source| source.required("data"))
        }
        "document" if block.peek("source").is_some_and(|source| source["type"] == "content") => {
            block.object("source")?.map_or(Ok(String::new()), |mut source| content_text(&mut source))
        }
        "search_result" => {
            let (title, source) = (block.required::<String>("title")?, block.required::<String>("source")?);
            Ok(format!("{title} ({source})\n{}", content_text(&mut block)?))
        }
        _ => Err(block.unsupported("type", "must be text, thinking, a tool's use or its result")),
    }
}

/// The `content` of a block that holds others.
fn content_text(block: &mut Fields) -> ApiResult<String> {
    let parts = blocks(block, "content")?.into_iter().map(|part| text(part).unwrap_or_else(|_| NOT_TEXT.into()));
    Ok(parts.collect::<Vec<_>>().join("\n"))
}

/// Tools' results come inside the user's message, and become messages of their own before it.
fn add_message(mut fields: Fields, is_last: bool, messages: &mut Vec<Message>) -> ApiResult<()> {
    let mut message = match fields.required::<String>("role")?.as_str() {
        "user" => Message::user(""),
        "assistant" => Message::assistant(""),
        "system" => Message::system(""),
        _ => return Err(fields.invalid("role", "must be user, assistant or system")),
    };
    let (mut texts, before) = (Vec::new(), messages.len());
    fields.require("content")?;
    for mut block in blocks(&mut fields, "content")? {
        match block.peek("type").and_then(Value::as_str) {
            Some("thinking") => *message.reasoning.get_or_insert_default() += &block.required::<String>("thinking")?,
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let mut call = ToolCall::from_json(block.required::<String>("name")?, &block.json_text("input"));
                call.id = block.optional("id")?;
                message.tool_calls.push(call);
            }
            Some("tool_result") => messages.push(tool_result(block)?),
            // A tool that ran at Anthropic, in a conversation that began there.
            Some(kind) if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
            Some(kind) if kind != "text" && !is_last => texts.push(text(block).unwrap_or_else(|_| NOT_TEXT.into())),
            _ => texts.push(text(block)?),
        }
    }
    if message.role == Role::System {
        messages.extend(instructions::message(&texts, "\n"));
    } else if !texts.is_empty() || messages.len() == before {
        message.content = texts.join(if message.role == Role::Assistant { "" } else { "\n" });
        messages.push(message);
    }
    Ok(())
}

fn tool_result(mut block: Fields) -> ApiResult<Message> {
    let content = content_text(&mut block)?;
    // Templates have no other place for this.
    let mut message =
        Message::tool(if block.optional("is_error")? == Some(true) { format!("Error: {content}") } else { content });
    message.tool_call_id = block.optional("tool_use_id")?;
    Ok(message)
}
