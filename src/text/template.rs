//! Chat templates, rendered as transformers renders them.

use std::sync::{Arc, OnceLock};

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind as JinjaErrorKind, Value};
use serde_json::{Map, Value as Json, json};

use super::format::{ChatFormat, Plain};
use super::{Chat, Effort, MAX_PROMPT_BYTES, Message, Role, python};
use crate::error::{Error, Result, ensure, error};

const NAME: &str = "chat template";
pub(super) const EFFORT: &str = "reasoning_effort";
pub(super) const THINKING: &str = "enable_thinking";
/// Published templates are under 20 KiB.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// One step is an instruction or 64 bytes of data, so this bounds both time and memory.
const MAX_STEPS: u64 = 4_000_000;
/// A template can nest a list once for every few steps, and MiniJinja walks and frees lists by recursion.
/// Only the part that is used takes memory.
const STACK_BYTES: usize = 512 << 20;

pub(super) struct Template {
    environment: Environment<'static>,
    /// Without this, the model would answer as if it had no tools.
    reads_tools: bool,
    /// Without this, the calls of earlier turns would leave no trace.
    pub reads_calls: bool,
    pub format: Arc<dyn ChatFormat>,
    /// The levels of `reasoning_effort` that it knows, once they have been needed.
    efforts: OnceLock<Vec<Effort>>,
}

pub(super) enum Failure {
    /// The template itself gave up, and might take the conversation in another shape.
    Refused(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Marks the errors that a template raises on purpose.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

impl Template {
    pub fn new(source: Option<String>, bos_token: Option<String>, eos_token: Option<String>) -> Result<Self> {
        let remedy = "give one with `chat_template_file`, or use a raw prompt";
        let source = source.ok_or_else(|| error!(InvalidInput, "the model has no chat template; {remedy}"))?;
        Self::compile(&source, bos_token, eos_token).map_err(|error| error.context("the model's chat template"))
    }

    pub fn compile(source: &str, bos_token: Option<String>, eos_token: Option<String>) -> Result<Self> {
        let size = source.len();
        ensure!(size <= MAX_SOURCE_BYTES, Load, "it has {size} bytes; the limit is {MAX_SOURCE_BYTES}");
        let broken = |error| error!(Load, "its Jinja is broken: {error}");

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(broken)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // Debug information would copy the conversation into errors.
        environment.set_debug(false);
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_recursion_limit(100);
        python::install(&mut environment);
        environment.add_function("raise_exception", |message: String| -> Result<Value, minijinja::Error> {
            Err(minijinja::Error::from(JinjaErrorKind::InvalidOperation).with_source(Refusal(message)))
        });
        for (name, token) in [("bos_token", bos_token), ("eos_token", eos_token)] {
            environment.add_global(name, token.map_or(Value::UNDEFINED, Value::from));
        }
        environment.add_template_owned(NAME, plain_jinja(source)).map_err(broken)?;
        Ok(Self {
            environment,
            reads_tools: takes_tools(source),
            reads_calls: source.contains("tool_calls"),
            format: Arc::new(Plain),
            efforts: OnceLock::new(),
        })
    }

    pub fn in_format(self, format: Arc<dyn ChatFormat>) -> Self {
        Self { format, ..self }
    }

    /// Whether a chat may have tools, in the template's way or as plain text.
    pub fn shows_tools(&self) -> bool {
        self.reads_tools || self.has_plain_tools()
    }

    /// Whether tools reach the model as [`plain_tools`](super::plain_tools) writes them.
    pub fn has_plain_tools(&self) -> bool {
        !self.reads_tools && self.format.reads_plain_calls()
    }

    /// Sets the variables for `effort`, or for the nearest level that the template knows. Those given stay as they are.
    pub fn set_effort(&self, effort: Effort, variables: &mut Map<String, Json>) {
        let known = self.efforts.get_or_init(|| self.find_efforts());
        if effort == Effort::None {
            variables.entry(THINKING).or_insert(false.into());
        }
        let levels = known.iter().copied().filter(|&level| (level == Effort::None) == (effort == Effort::None));
        // Of two that are equally near, the one further from medium is what was meant.
        let distance = |level: Effort, from: Effort| (level as i8 - from as i8).abs();
        let nearest = levels.min_by_key(|&level| (distance(level, effort), -distance(level, Effort::Medium)));
        if let Some(level) = nearest.or((effort != Effort::None).then_some(effort)) {
            variables.entry(EFFORT).or_insert(json!(level));
        }
    }

    /// A template refuses a level that it lacks, or treats it as it does a made-up one.
    fn find_efforts(&self) -> Vec<Effort> {
        use Effort::*;
        let Ok(template) = self.environment.get_template(NAME) else { return Vec::new() };
        let render = |level: &Json| {
            let template_args = Map::from_iter([(EFFORT.into(), level.clone())]);
            self.render(&Chat { messages: vec![Message::user("?")], template_args, ..Chat::default() }).ok()
        };
        let Some(made_up) = template.source().contains(EFFORT).then(|| render(&"unknown".into())) else {
            return Vec::new();
        };
        let is_known = |level: &Effort| {
            let name = json!(level);
            let quoted = [name.to_string(), name.to_string().replace('"', "'")];
            let is_named = *level != None && quoted.iter().any(|it| template.source().contains(it));
            render(&name).is_some_and(|prompt| is_named || made_up.as_ref() != Some(&prompt))
        };
        [None, Minimal, Low, Medium, High, XHigh, Max].into_iter().filter(is_known).collect()
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.try_render(chat).map_err(|(Failure::Refused(error) | Failure::Other(error))| error)
    }

    fn variables(&self, chat: &Chat) -> Result<Value> {
        ensure!(self.reads_tools || chat.tools.is_empty(), InvalidInput, "the model's chat template takes no `tools`");
        let (mut chat, mut variables) = (chat.clone(), Map::new());
        self.format.adapt(&mut chat);
        variables.insert("messages".into(), chat.messages.iter().map(|it| message_json(it, &*self.format)).collect());
        variables.insert("tools".into(), json!((!chat.tools.is_empty()).then_some(&chat.tools)));
        variables.insert("add_generation_prompt".into(), (!chat.continues).into());
        for (name, value) in &chat.template_args {
            let is_new = variables.insert(name.clone(), value.clone()).is_none();
            ensure!(is_new, InvalidInput, "`{name}` cannot be set as a template argument");
        }
        variables.entry("documents").or_insert(Json::Null);
        Ok(python::from_json(&Json::Object(variables)))
    }

    pub fn try_render(&self, chat: &Chat) -> Result<String, Failure> {
        let variables = self.variables(chat)?;
        let render = || self.environment.get_template(NAME)?.render(&variables);
        let mut prompt = std::thread::scope(|scope| {
            match std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, render) {
                Ok(thread) => thread.join().map_err(|_| error!(Internal, "the chat template's renderer crashed")),
                // Address space may be capped, and no real template needs the large stack.
                Err(_) => Ok(render()),
            }
        })?
        .map_err(render_error)?;
        self.format.finish_prompt(&mut prompt, chat);
        let size = prompt.len();
        if size > MAX_PROMPT_BYTES {
            return Err(error!(TooLong, "the chat has {size} bytes; the limit is {MAX_PROMPT_BYTES}").into());
        }
        Ok(prompt)
    }
}

pub(super) fn takes_tools(source: &str) -> bool {
    source.contains("tools")
}

/// Evens out line ends as Python's Jinja does, and disarms transformers' `generation` tag, which only serves training.
fn plain_jinja(source: &str) -> String {
    let mut source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    for (tag, replacement) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {replacement} {close}"));
        }
    }
    source
}

/// Absent fields are left out, because templates test them with `in` and `is defined`.
fn message_json(message: &Message, format: &dyn ChatFormat) -> Json {
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut object = json!({"role": role, "content": message.content});
    if let Some(reasoning) = &message.reasoning {
        format.add_reasoning(&mut object, reasoning);
    }
    if let Some(id) = &message.tool_call_id {
        object["tool_call_id"] = json!(id);
    }
    if !message.tool_calls.is_empty() {
        let calls = message.tool_calls.iter().map(|call| {
            let mut object = json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}});
            if let Some(id) = &call.id {
                object["id"] = json!(id);
            }
            object
        });
        object["tool_calls"] = calls.collect();
    }
    object
}

fn render_error(error: minijinja::Error) -> Failure {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<Refusal>()) {
        Failure::Refused(error!(InvalidInput, "the chat template refuses this conversation: {refusal}"))
    } else if error.kind() == JinjaErrorKind::OutOfFuel {
        error!(InvalidInput, "the chat template needs more than the limit of {MAX_STEPS} steps for this conversation")
            .into()
    } else {
        error!(InvalidInput, "the chat template fails on this conversation: {error}").into()
    }
}
