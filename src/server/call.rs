//! What every route translates its request into, and how it gets to write the answer.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::access::Caller;
use super::error::ApiError;
use super::sight::Sight;
use super::{ServerConfig, instructions};
use crate::{Effort, Engine, Event, Message, Reply, Request, ToolChoice};

/// The switch of Qwen's templates, which its clients also send as a parameter.
pub(super) const THINKING: &str = "enable_thinking";
pub(super) const NEEDS_SCREEN: &str = "is a tool that works a computer from screenshots, which is not supported";

/// What a translation may look at.
#[derive(Clone)]
pub(super) struct Context {
    pub engine: Engine,
    pub config: Arc<ServerConfig>,
    pub model: String,
    pub caller: Caller,
    pub sight: Sight,
}

pub(super) struct Call {
    pub requests: Vec<Request>,
    /// The replies to each request.
    pub choices: usize,
    pub stream: bool,
    /// Whether a grammar has to be compiled.
    pub is_constrained: bool,
    /// Whether a stream's status waits for the prompt to be read. A damaged image comes to light only then.
    pub awaits_prompt: bool,
    pub writer: Box<dyn Writer>,
}

/// Writes one response in its route's own terms: by `whole`, or else by the other methods.
pub(super) trait Writer: Send {
    fn id(&self) -> &str;

    fn whole(&mut self, replies: &[Reply], out: &mut dyn Write) -> serde_json::Result<()>;

    fn open(&mut self, _out: &mut Frames) {}

    /// `index` counts the replies of a [`Call`].
    fn event(&mut self, index: usize, event: Event, out: &mut Frames);

    /// Whether its stream can tell a client not to run a call that it has begun.
    fn can_take_a_call_back(&self) -> bool {
        false
    }

    /// The stream has been silent. Clients that give up on one without events need more than a comment.
    fn keep_alive(&mut self, out: &mut Frames) {
        out.0.extend(b":\n\n");
    }

    /// Every reply is done.
    fn close(&mut self, _out: &mut Frames) {}

    fn fail(&mut self, error: &ApiError, out: &mut Frames);
}

/// Server-sent events. The data of each is one line of JSON, in which a model's line breaks are escaped.
#[derive(Default)]
pub(super) struct Frames(pub Vec<u8>);

impl Frames {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("a Vec takes any bytes, and every key is a string");
        self.0.extend(b"\n\n");
    }

    /// An event that is named by its `type`, with these further fields.
    pub fn typed(&mut self, kind: &str, fields: Value) {
        self.0.extend(format!("event: {kind}\n").bytes());
        self.data(&joined(json!({"type": kind}), fields));
    }
}

/// The fields of two objects.
pub(super) fn joined(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}

/// OpenAI's tool object.
pub(super) fn function_tool(name: &str, description: &str, properties: Value, required: &[&str]) -> Value {
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

pub(super) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

pub(super) fn unique_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}

/// A chat, as all three of its routes describe one.
#[derive(Default)]
pub(super) struct Conversation {
    pub messages: Vec<Message>,
    /// OpenAI's tool objects.
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub allowed_tools: Option<Vec<String>>,
    pub one_call: bool,
    pub effort: Option<Effort>,
    pub reasoning_budget: Option<usize>,
    pub thinking: Option<bool>,
    pub template_args: Map<String, Value>,
    pub continues: bool,
}

impl Conversation {
    pub fn constrains_calls(&self, engine: &Engine) -> bool {
        let binds_all =
            self.tool_choice != ToolChoice::Auto || self.allowed_tools.is_some() || engine.has_plain_tools();
        self.tools.iter().any(|tool| binds_all || tool["function"]["strict"] == true)
    }

    pub fn has_images(&self) -> bool {
        self.messages.iter().any(|message| message.images().len() > 0)
    }

    pub fn request(self, config: &ServerConfig) -> Request {
        let request = Request::chat(instructions::join_leading(self.messages))
            .tools(self.tools)
            .tool_choice(self.tool_choice)
            .parallel_tool_calls(!self.one_call)
            .continue_final_message(self.continues)
            .escape_special_tokens(config.escape_special_tokens);
        let request = self.allowed_tools.into_iter().fold(request, Request::allowed_tools);
        let request = self.reasoning_budget.into_iter().fold(request, Request::reasoning_budget);
        let request = self.effort.into_iter().fold(request, Request::reasoning_effort);
        let thinking = self.thinking.or((config.no_thinking && self.effort.is_none()).then_some(false));
        let arguments = thinking.map(|on| (THINKING.to_owned(), on.into())).into_iter().chain(self.template_args);
        arguments.fold(request, |request, (name, value)| request.template_arg(name, value))
    }
}
