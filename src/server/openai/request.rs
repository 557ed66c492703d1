//! From the bodies of chat and completion requests to a [`Call`].

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::writer::{ChoiceWriter, Delivery, Echo};
use crate::server::call::{Call, Context, Conversation, THINKING};
use crate::server::content::{self, Images, NOT_TEXT, Part};
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::server::shape::Shape;
use crate::server::{instructions, settings};
use crate::{Effort, Message, Request, ToolCall, ToolChoice};

const MAX_TOP_LOGPROBS: usize = 20;
const MAX_PROMPTS: usize = 1024;
const MAX_SETTINGS_BYTES: usize = 4 << 20;

/// What is not implemented, each with the value at which it changes nothing. Clients send these unasked, and some
/// send those of vLLM and llama.cpp too.
fn neutral_values() -> Value {
    json!({
        "best_of": 1, "echo": false, "suffix": "", "modalities": ["text"], "verbosity": "medium", "tools": [],
        "functions": [], "function_call": "none", "add_generation_prompt": true, "continue_final_message": false,
        "skip_special_tokens": true, "include_stop_str_in_output": false, "use_beam_search": false, "length_penalty": 1,
        "n_probs": 0, "grammar": "", "post_sampling_probs": false, "reasoning_format": "auto", "return_tokens": false,
    })
}

pub(in crate::server) fn chat(mut fields: Fields, context: &Context) -> ApiResult<Call> {
    let conversation = conversation(&mut fields, context)?;
    // A client that asks for the prompt's progress wants it as it comes.
    let awaits_prompt = conversation.has_images() && fields.peek("return_progress").is_none_or(|it| it == false);
    let constrains_calls = conversation.constrains_calls(&context.engine);
    let request = conversation.request(&context.config);
    let request = match (fields.optional("logprobs")?, top_logprobs(&mut fields, "top_logprobs")?) {
        (Some(true), top) => request.logprobs(top.unwrap_or(0)),
        (_, None | Some(0)) => request,
        _ => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    };
    let call = call(fields, context, vec![request], Delivery { is_chat: true, ..Delivery::default() })?;
    Ok(Call { is_constrained: call.is_constrained || constrains_calls, awaits_prompt, ..call })
}

pub(in crate::server) fn completion(mut fields: Fields, context: &Context) -> ApiResult<Call> {
    let prompts = match fields.required("prompt")? {
        Value::Array(batch) if batch.first().is_some_and(|first| !first.is_number()) => batch,
        prompt => vec![prompt],
    };
    if prompts.len() > MAX_PROMPTS {
        return Err(fields.invalid("prompt", &format!("may hold at most {MAX_PROMPTS} prompts")));
    }
    let (top, echoes) = (top_logprobs(&mut fields, "logprobs")?, fields.optional("echo")? == Some(true));
    let suffix = fields.optional::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
    if suffix.is_some() {
        if echoes || !matches!(prompts[..], [Value::String(_)]) {
            return Err(fields.invalid("suffix", "needs a `prompt` that is one text, and no `echo`"));
        }
        let refusal = |error| fields.unsupported("suffix", &format!("cannot be used: {error}"));
        context.engine.tokenize(&Request::infill("", "")).map_err(refusal)?;
    }
    let read = |prompt| {
        let request = match (prompt, &suffix) {
            (Value::String(prefix), Some(suffix)) => {
                Request::infill(prefix, suffix).escape_special_tokens(context.config.escape_special_tokens)
            }
            (Value::String(text), None) => Request::text(text),
            (ids, _) => Request::tokens(fields.convert::<Vec<u32>>("prompt", ids)?),
        };
        Ok(top.into_iter().fold(request, Request::logprobs).prompt_logprobs(echoes && top.is_some()))
    };
    let requests: Vec<Request> = prompts.into_iter().map(read).collect::<ApiResult<_>>()?;
    // The engine always generates a token, which is then left out.
    let only_prompt = echoes && fields.replace("max_tokens", json!(0), json!(1));
    let echo = |request| Ok(Echo { text: context.engine.render(request)?, ids: context.engine.tokenize(request)? });
    let echoes = requests.iter().filter(|_| echoes).map(echo).collect::<ApiResult<_>>()?;
    call(fields, context, requests, Delivery { echoes, only_prompt, scores: top.is_some(), ..Delivery::default() })
}

/// Reads what both routes share.
fn call(mut fields: Fields, context: &Context, requests: Vec<Request>, mut delivery: Delivery) -> ApiResult<Call> {
    delivery.choices = settings::choices(&mut fields, "n")?;
    delivery.replies = requests.len() * delivery.choices;
    delivery.stream = fields.optional("stream")? == Some(true);
    if let Some(mut options) = fields.object("stream_options")? {
        delivery.include_usage = options.optional("include_usage")? == Some(true);
    }
    delivery.timings = fields.optional("timings_per_token")? == Some(true);
    delivery.reports_progress = fields.optional("return_progress")? == Some(true);
    delivery.shows_special = fields.peek("ignore_eos").is_some_and(|ignores| ignores == true);
    fields.optional::<bool>("parallel_tool_calls")?;

    // Each prompt gets the same settings, so each reads its own copy of them.
    fields.ignore(&["metadata", "user"]);
    if requests.len() > 1 && requests.len() * fields.bytes() > MAX_SETTINGS_BYTES {
        let problem = format!("has so many prompts that their settings are over {MAX_SETTINGS_BYTES} bytes");
        return Err(fields.invalid("prompt", &problem));
    }
    let (mut settled, mut is_constrained) = (Vec::new(), false);
    for request in requests {
        let mut fields = fields.clone();
        let request = prediction(&mut fields)?.into_iter().fold(request, Request::prediction);
        let shape = Shape::read(&mut fields)?;
        is_constrained = shape.is_some();
        settled.push(settings::apply(&mut fields, shape.into_iter().fold(request, Shape::apply), context)?);
        settings::finish(fields, neutral_values())?;
        if is_constrained && delivery.replies > delivery.choices {
            return Err(ApiError::parameter("invalid_value", "prompt".into(), "must be one prompt under a constraint"));
        }
    }
    let (choices, stream) = (delivery.choices, delivery.stream);
    Ok(Call {
        requests: settled,
        choices,
        stream,
        is_constrained,
        awaits_prompt: false,
        writer: Box::new(ChoiceWriter::new(context, delivery)),
    })
}

fn prediction(fields: &mut Fields) -> ApiResult<Option<String>> {
    let Some(mut prediction) = fields.object("prediction")? else { return Ok(None) };
    prediction.only("type", json!("content"))?;
    let parts = parts(&mut prediction, |part| text_part(part, true))?;
    parts.map(|parts| Ok(content::only_texts(parts, &prediction, "content")?.concat())).transpose()
}

/// Reads `content`.
fn parts(fields: &mut Fields, read: impl Fn(Fields) -> ApiResult<Part>) -> ApiResult<Option<Vec<Part>>> {
    match fields.value("content") {
        None => Ok(None),
        Some(Value::String(text)) => Ok(Some(vec![Part::Text(text)])),
        Some(Value::Array(parts)) => fields.each("content", parts, read).map(Some),
        Some(_) => Err(fields.invalid("content", "must be a string or a list of parts")),
    }
}

/// Reads all that goes into a chat's prompt.
pub(in crate::server) fn conversation(fields: &mut Fields, context: &Context) -> ApiResult<Conversation> {
    fields.require("messages")?;
    let turns = fields.objects("messages")?;
    let (count, images) = (turns.len(), Images::new(context.sight));
    let messages =
        turns.into_iter().zip(1..).filter_map(|(turn, number)| message(turn, number == count, &images).transpose());
    let messages = messages.collect::<ApiResult<_>>()?;
    let tools: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
    fields.each("tools", tools.clone(), |mut fields| tool(&mut function(&mut fields)?))?;
    let mut conversation = Conversation {
        messages,
        tools,
        effort: fields.optional("reasoning_effort")?,
        thinking: fields.optional(THINKING)?,
        template_args: fields.optional("chat_template_kwargs")?.unwrap_or_default(),
        continues: fields.optional("continue_final_message")? == Some(true),
        ..Conversation::default()
    };
    tool_choice(fields, &mut conversation)?;
    for name in ["thinking_budget_tokens", "reasoning_budget_tokens"] {
        conversation.reasoning_budget = settings::limit(fields, name)?.or(conversation.reasoning_budget);
    }
    // OpenRouter's and Ollama's spelling.
    if let Some(mut reasoning) = fields.object("reasoning")? {
        conversation.effort = conversation.effort.or(reasoning.optional::<Effort>("effort")?);
        conversation.thinking = conversation.thinking.or(reasoning.optional("enabled")?);
    }
    if conversation.continues {
        fields.ignore(&["add_generation_prompt"]);
    }
    Ok(conversation)
}

/// Reads `tool_choice` and `parallel_tool_calls`, as the chat route and the Responses route have them.
pub(in crate::server) fn tool_choice(fields: &mut Fields, chat: &mut Conversation) -> ApiResult<()> {
    let name_of = |tool: &Value| tool.get("function").unwrap_or(tool)["name"].clone();
    let mut choice = fields.value("tool_choice").unwrap_or("auto".into());
    if choice["type"] == "allowed_tools" {
        let allowed = choice.get("allowed_tools").unwrap_or(&choice);
        // A tool that OpenAI defines has only its type. One that runs at OpenAI is not among the chat's.
        let listed = allowed["tools"].as_array().into_iter().flatten();
        let names: HashSet<Value> =
            listed.map(|tool| Some(name_of(tool)).filter(Value::is_string).unwrap_or(tool["type"].clone())).collect();
        let offered = chat.tools.iter().map(name_of).filter(|name| names.contains(name));
        chat.allowed_tools = Some(offered.filter_map(|name| name.as_str().map(String::from)).collect());
        choice = allowed["mode"].clone();
    }
    let has_tools = chat.allowed_tools.as_ref().map_or(chat.tools.len(), Vec::len) > 0;
    match (choice.as_str(), name_of(&choice)) {
        (Some("auto"), _) => {}
        (Some("none"), _) => chat.tool_choice = ToolChoice::None,
        (Some("required"), _) if has_tools => chat.tool_choice = ToolChoice::Required,
        (None, Value::String(name)) if chat.tools.iter().any(|tool| name_of(tool) == name) => {
            chat.tool_choice = ToolChoice::Named(name);
        }
        _ => return Err(fields.invalid("tool_choice", "must be auto or none, or be required or name one of the tools")),
    }
    chat.one_call = fields.optional("parallel_tool_calls")? == Some(false);
    Ok(())
}

/// Clients send back whole replies with fields of their own, so unknown fields of a message are passed over.
fn message(mut fields: Fields, is_last: bool, images: &Images) -> ApiResult<Option<Message>> {
    let role: String = fields.required("role")?;
    let is_new = is_last && role != "tool";
    let parts = parts(&mut fields, |part| match part.peek("type").and_then(Value::as_str) {
        Some("image_url") => images.read(part, is_new, content::image_url),
        _ => text_part(part, is_new),
    })?;
    let mut message = match (role.as_str(), parts) {
        ("assistant", parts) => content::append(Message::assistant(""), parts.unwrap_or_default(), ""),
        ("system" | "developer", Some(parts)) => {
            return Ok(instructions::message(&content::only_texts(parts, &fields, "content")?, ""));
        }
        ("user", Some(parts)) => content::append(Message::user(""), parts, ""),
        ("tool", parts) => content::append(Message::tool(""), parts.unwrap_or_default(), ""),
        (_, None) => return Err(fields.invalid("content", "is required")),
        _ => return Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    message.reasoning = fields.optional("reasoning_content")?.or(fields.optional("reasoning")?);
    message.tool_call_id = fields.optional("tool_call_id")?;
    let calls = fields.optional("tool_calls")?.unwrap_or_default();
    message.tool_calls = fields.each("tool_calls", calls, tool_call)?;
    fields.only("function_call", Value::Null)?;
    if !is_new && fields.value("audio").is_some() {
        message.content += NOT_TEXT;
    }
    fields.only("audio", Value::Null)?;
    Ok(Some(message))
}

fn text_part(mut fields: Fields, is_new: bool) -> ApiResult<Part> {
    match fields.optional::<String>("type")?.as_deref() {
        None | Some("text") => fields.required("text").map(Part::Text),
        Some("refusal") => fields.required("refusal").map(Part::Text),
        _ => content::unreadable(&fields, is_new, "must be \"text\", or in a message \"image_url\""),
    }
}

/// The `function` of a tool or of a call.
fn function(fields: &mut Fields) -> ApiResult<Fields> {
    fields.only("type", json!("function"))?;
    let function = fields.required("function")?;
    fields.nested("function", function)
}

/// The tool object that a function's fields describe.
pub(in crate::server) fn tool(function: &mut Fields) -> ApiResult<Value> {
    let mut object = json!({"name": function.required::<String>("name")?});
    if let Some(description) = function.value("description") {
        object["description"] = description;
    }
    for name in ["parameters", "input_schema"] {
        function.optional::<Map<_, _>>(name)?.into_iter().for_each(|schema| object["parameters"] = schema.into());
    }
    if function.optional("strict")? == Some(true) {
        object["strict"] = true.into();
    }
    Ok(json!({"type": "function", "function": object}))
}

fn tool_call(mut fields: Fields) -> ApiResult<ToolCall> {
    let mut function = function(&mut fields)?;
    let mut call = ToolCall::from_json(function.required::<String>("name")?, &function.json_text("arguments"));
    call.id = fields.optional("id")?;
    Ok(call)
}

fn top_logprobs(fields: &mut Fields, name: &str) -> ApiResult<Option<usize>> {
    match fields.optional(name)? {
        Some(top) if top > MAX_TOP_LOGPROBS => {
            Err(fields.invalid(name, &format!("must be at most {MAX_TOP_LOGPROBS}")))
        }
        top => Ok(top),
    }
}
