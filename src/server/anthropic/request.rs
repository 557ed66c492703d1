//! From the body of a Messages request to a [`Call`].

use serde_json::{Value, json};

use super::tools;
use super::writer::BlockWriter;
use crate::server::call::{Call, Context, Conversation};
use crate::server::content::{self, Images, NOT_TEXT, Part};
use crate::server::error::{ApiError, ApiResult, NO_THREADS};
use crate::server::fields::Fields;
use crate::server::{instructions, settings, shape};
use crate::{Image, Message, Request, Role, ToolCall, ToolChoice};

pub(in crate::server) fn create(mut fields: Fields, context: &Context) -> ApiResult<Call> {
    if fields.peek("thread").is_some() {
        let problem = "needs stored messages; send the whole conversation";
        return Err(ApiError::parameter(NO_THREADS, "thread".into(), problem));
    }
    let (chat, schema) = conversation(&mut fields, context)?;
    let is_constrained = schema.is_some() || chat.constrains_calls(&context.engine);
    let awaits_prompt = chat.has_images();
    let request = schema.into_iter().fold(chat.request(&context.config), Request::json_schema);
    // The engine always generates a token, which is then left out.
    let only_prompt = fields.replace("max_tokens", json!(0), json!(1));
    let requests = vec![settings::apply(&mut fields, request, context)?];
    let stream = fields.optional("stream")? == Some(true);
    // The first only lets Anthropic shorten the prompt.
    fields.ignore(&["context_management", "speed", "inference_geo", "diagnostics", "user_profile_id"]);
    settings::finish(fields, json!({"mcp_servers": []}))?;
    let writer = Box::new(BlockWriter::new(context, only_prompt));
    Ok(Call { requests, choices: 1, stream, is_constrained, awaits_prompt, writer })
}

pub(in crate::server) fn count_tokens(mut fields: Fields, context: &Context) -> ApiResult<Value> {
    let request = conversation(&mut fields, context)?.0.request(&context.config);
    Ok(json!({"input_tokens": context.engine.tokenize(&request)?.len()}))
}

/// Also the JSON schema of the answer, if it has one.
fn conversation(fields: &mut Fields, context: &Context) -> ApiResult<(Conversation, Option<Value>)> {
    let (mut chat, images) = (Conversation::default(), Images::new(context.sight));
    let mut system = content::only_texts(inner_parts(fields, "system", true, &images)?, fields, "system")?;
    system.retain(|text| !text.is_empty());
    chat.messages.extend(instructions::message(&system, "\n\n").filter(|_| !system.is_empty()));
    fields.require("messages")?;
    let mut messages = fields.objects("messages")?.into_iter().peekable();
    while let Some(message) = messages.next() {
        add_message(message, messages.peek().is_none(), &images, &mut chat.messages)?;
    }
    let is_begun = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    chat.messages.pop_if(|last| is_begun(last) && last.content.is_empty() && last.images().len() == 0);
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

/// What a block shows the model. One that `is_new` is in the last message, and no tool's.
fn parts(mut block: Fields, is_new: bool, images: &Images) -> ApiResult<Vec<Part>> {
    let has_source = |kind: &str| block.peek("source").is_some_and(|source| source["type"] == kind);
    let part = match block.peek("type").and_then(Value::as_str) {
        Some("text") => Part::Text(block.required("text")?),
        Some("image") => images.read(block, is_new, image)?,
        Some("tool_reference") => Part::Text(block.required("tool_name")?),
        Some("document") if has_source("text") => Part::Text(source(&mut block)?.required("data")?),
        Some("document") if has_source("content") => {
            return inner_parts(&mut source(&mut block)?, "content", false, images);
        }
        Some("search_result") => {
            let (title, source) = (block.required::<String>("title")?, block.required::<String>("source")?);
            let mut parts = inner_parts(&mut block, "content", false, images)?;
            parts.insert(0, Part::Text(format!("{title} ({source})")));
            return Ok(parts);
        }
        _ => content::unreadable(&block, is_new, "must be text, an image, thinking, a tool's use or its result")?,
    };
    Ok(vec![part])
}

/// A malformed block of a tool's or of an earlier turn would fail every later request too.
fn parts_or_sentence(block: Fields, is_new: bool, images: &Images) -> ApiResult<Vec<Part>> {
    match parts(block, is_new, images) {
        Err(_) if !is_new && !images.has_refused() => Ok(vec![Part::Text(NOT_TEXT.into())]),
        read => read,
    }
}

/// The parts of all blocks in the field `name`.
fn inner_parts(fields: &mut Fields, name: &str, is_new: bool, images: &Images) -> ApiResult<Vec<Part>> {
    let mut all = Vec::new();
    for block in blocks(fields, name)? {
        all.extend(parts_or_sentence(block, is_new, images)?);
    }
    Ok(all)
}

fn source(block: &mut Fields) -> ApiResult<Fields> {
    let source = block.required("source")?;
    block.nested("source", source)
}

fn image(block: &mut Fields) -> ApiResult<Image> {
    let mut source = source(block)?;
    match source.required::<String>("type")?.as_str() {
        "base64" => content::image(&mut source, "data", Image::from_base64),
        "url" => content::image(&mut source, "url", Image::from_data_url),
        _ => Err(source.unsupported("type", "must be base64, since no files are stored")),
    }
}

/// Tools' results come inside the user's message, and become messages of their own before it.
fn add_message(mut fields: Fields, is_last: bool, images: &Images, messages: &mut Vec<Message>) -> ApiResult<()> {
    let mut message = match fields.required::<String>("role")?.as_str() {
        "user" => Message::user(""),
        "assistant" => Message::assistant(""),
        "system" => Message::system(""),
        _ => return Err(fields.invalid("role", "must be user, assistant or system")),
    };
    let (mut shown, before) = (Vec::new(), messages.len());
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
            Some("tool_result") => messages.push(tool_result(block, images)?),
            // A tool that ran at Anthropic, in a conversation that began there.
            Some(kind) if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
            Some(kind) if kind != "text" => shown.extend(parts_or_sentence(block, is_last, images)?),
            _ => shown.extend(parts(block, is_last, images)?),
        }
    }
    if message.role == Role::System {
        messages.extend(instructions::message(&content::only_texts(shown, &fields, "content")?, "\n"));
    } else if !shown.is_empty() || messages.len() == before {
        let separator = if message.role == Role::Assistant { "" } else { "\n" };
        messages.push(content::append(message, shown, separator));
    }
    Ok(())
}

fn tool_result(mut block: Fields, images: &Images) -> ApiResult<Message> {
    // Templates have no other place for this.
    let opening = if block.optional("is_error")? == Some(true) { "Error: " } else { "" };
    let mut message = content::append(Message::tool(opening), inner_parts(&mut block, "content", false, images)?, "\n");
    message.tool_call_id = block.optional("tool_use_id")?;
    Ok(message)
}
