//! The items of a request's `input`: its turns, and the tools and settings that they bring.

use serde_json::{Value, json};

use super::native::Native;
use super::tools::{Address, INPUT, Tools};
use crate::server::content::{self, Images, Part};
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::{instructions, shape};
use crate::{Effort, Message, Role, ToolCall};

#[derive(Default)]
pub(super) struct Input {
    pub messages: Vec<Message>,
    pub tools: Tools,
    pub effort: Option<Effort>,
    /// The JSON schema of the answer.
    pub schema: Option<Value>,
}

impl Input {
    /// Reads what both the request and a `configuration_update` may set.
    pub fn configure(&mut self, fields: &mut Fields) -> ApiResult<()> {
        if let Some(mut reasoning) = fields.object("reasoning")? {
            self.effort = reasoning.optional("effort")?.or(self.effort);
        }
        if let Some(format) = fields.object("text")?.map(|mut text| text.object("format")).transpose()?.flatten() {
            self.schema = shape::format_schema(Some(format))?;
        }
        Ok(())
    }

    /// An assistant's turn comes as several items: its reasoning, its text and each call.
    pub fn add(&mut self, mut item: Fields, is_last: bool, images: &Images) -> ApiResult<()> {
        let untyped =
            if item.peek("role").is_none() && item.peek("id").is_some() { "item_reference" } else { "message" };
        match item.optional::<String>("type")?.as_deref().unwrap_or(untyped) {
            "message" => self.add_message(item, is_last, images)?,
            "reasoning" => {
                let texts = [text(&mut item, "content", images)?, text(&mut item, "summary", images)?];
                if let Some(reasoning) = texts.into_iter().find(|text| !text.is_empty()) {
                    self.assistant_turn(|turn| turn.reasoning.is_none()).reasoning = Some(reasoning);
                }
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let address = Address { namespace: item.optional("namespace")?, name: item.required("name")? };
                let name = self.tools.name_for_model(address);
                let call = match kind {
                    "function_call" => ToolCall::from_json(name, &item.json_text("arguments")),
                    _ => ToolCall::new(name, json!({INPUT: item.value("input")})),
                };
                self.add_call(call, item)?;
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = parts(&mut item, "output", false, images)?;
                self.add_result(content::append(Message::tool(""), output, "\n"), item)?;
            }
            "additional_tools" => self.tools.add(item.objects("tools")?, None)?,
            "tool_search_output" => self.add_found_tools(item)?,
            "configuration_update" => {
                self.configure(&mut item)?;
                item.object("tools")?.into_iter().try_for_each(|update| self.tools.update(update))?;
            }
            "item_reference" => {
                let problem = "refers to a stored item, and nothing is stored here; \
                               send whole items, as clients do with `store: false`";
                return Err(item.unsupported("id", problem));
            }
            kind => self.add_typed(kind, item)?,
        }
        Ok(())
    }

    fn add_message(&mut self, mut item: Fields, is_new: bool, images: &Images) -> ApiResult<()> {
        let (role, parts) = (item.required::<String>("role")?, parts(&mut item, "content", is_new, images)?);
        match &*role {
            "system" | "developer" => {
                self.messages.extend(instructions::message(&content::only_texts(parts, &item, "content")?, "\n"));
            }
            "user" => self.messages.push(content::append(Message::user(""), parts, "\n")),
            "assistant" => {
                let turn = self.assistant_turn(|turn| turn.content.is_empty() || !turn.tool_calls.is_empty());
                *turn = content::append(std::mem::replace(turn, Message::assistant("")), parts, "\n");
            }
            _ => return Err(item.invalid("role", "must be system, developer, user or assistant")),
        }
        Ok(())
    }

    /// The call or the output of one of OpenAI's tools. Those that ran at OpenAI are left out.
    fn add_typed(&mut self, kind: &str, mut item: Fields) -> ApiResult<()> {
        let on_client = |tool| Native::named(tool).filter(|native| native.runs_on_client(&item));
        match kind.split_once("_call").map(|(tool, part)| (on_client(tool), part)) {
            Some((Some(native), "")) => {
                let arguments = item.json_text(native.arguments_field());
                self.add_call(ToolCall::from_json(self.tools.name_for_model(native.into()), &arguments), item)
            }
            Some((Some(native), "_output")) => {
                // A local shell's output names its call as `id`.
                let id = item.value("call_id").or(item.value("id").filter(|_| native == Native::LocalShell));
                item.set("call_id", id.unwrap_or_default());
                let output = item.json_text(if item.peek("output").is_some() { "output" } else { "status" });
                let has_failed = item.peek("status").is_some_and(|status| status == "failed");
                self.add_result(Message::tool(if has_failed { "Error: " } else { "" }).with_text(output), item)
            }
            Some((None, "" | "_output")) => Ok(()),
            _ if kind.starts_with("mcp_") => Ok(()),
            _ => Err(item.unsupported("type", "must be a message, reasoning, tools, a tool's call or its output")),
        }
    }

    fn add_found_tools(&mut self, mut item: Fields) -> ApiResult<()> {
        let tools = item.objects("tools")?;
        let names: Vec<_> = tools.iter().filter_map(|tool| tool.peek("name")).collect();
        let result = json!({"now_available": names}).to_string();
        self.tools.add(tools, None)?;
        if Native::ToolSearch.runs_on_client(&item) { self.add_result(Message::tool(result), item) } else { Ok(()) }
    }

    fn add_call(&mut self, mut call: ToolCall, mut item: Fields) -> ApiResult<()> {
        call.id = item.optional("call_id")?;
        self.assistant_turn(|_| true).tool_calls.push(call);
        Ok(())
    }

    fn add_result(&mut self, result: Message, mut item: Fields) -> ApiResult<()> {
        self.messages.push_mut(result).tool_call_id = item.optional("call_id")?;
        Ok(())
    }

    /// The assistant's turn that is under way, if it has room for the next item, or else a new one.
    fn assistant_turn(&mut self, has_room: fn(&Message) -> bool) -> &mut Message {
        let open = self.messages.pop_if(|last| last.role == Role::Assistant && has_room(last));
        self.messages.push_mut(open.unwrap_or_else(|| Message::assistant("")))
    }
}

fn text(item: &mut Fields, name: &str, images: &Images) -> ApiResult<String> {
    Ok(content::only_texts(parts(item, name, false, images)?, item, name)?.join("\n"))
}

/// A field that is a string or a list of parts. One that `is_new` is in the last message, and no tool's.
fn parts(item: &mut Fields, name: &str, is_new: bool, images: &Images) -> ApiResult<Vec<Part>> {
    if item.peek(name).is_some_and(Value::is_string) {
        return Ok(vec![Part::Text(item.required(name)?)]);
    }
    let read = |mut part: Fields| match part.required::<String>("type")?.as_str() {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
            part.required("text").map(Part::Text)
        }
        "refusal" => part.required("refusal").map(Part::Text),
        "input_image" => images.read(part, is_new, content::image_url),
        _ => content::unreadable(&part, is_new, "must be a kind of text, or input_image"),
    };
    item.objects(name)?.into_iter().map(read).collect()
}
