//! Compiles a request's rules with `llguidance`, while only its caller waits.

mod calls;
mod guide;
mod lexicon;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::rules::is_strict;
use super::{Compiled, Guide, Rules, Setting, Shape, ToolChoice};
use crate::error::{ensure, error};
use crate::text::{Binding, Text};
use crate::{Error, Result};
use calls::Calls;
use guide::{ANSWER_START, ReplyGuide};
use lexicon::Lexicon;

/// Of a schema, a pattern, a grammar, or the schemas of the tools that are enforced.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// `llguidance`'s work grows with the square of an object's properties, and with the digits of a divisor.
const MAX_PROPERTIES: usize = 1000;
const MAX_DIVISOR_DIGITS: usize = 5;
/// For whatever else its own limits miss. It cannot be interrupted, so few such compilations may run on.
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_ABANDONED: usize = 2;
/// `llguidance` follows references and nested rules by recursion. Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;
const MAX_MESSAGE_CHARS: usize = 400;
/// One space, or a new line and its indent. Unbounded, it lets a model that has lost its way write nothing else.
const JSON_SPACE: &str = r" |\n{1,2}[ \t]{0,40}";

pub(crate) struct Compiler {
    text: Arc<Text>,
    vocabulary: usize,
    /// A large vocabulary takes most of a second to index, so that waits for the first constraint.
    lexicon: OnceLock<Result<Arc<Lexicon>>>,
    abandoned: Mutex<Vec<JoinHandle<()>>>,
}

impl Compiler {
    pub fn new(text: Arc<Text>, vocabulary: usize) -> Self {
        Self { text, vocabulary, lexicon: OnceLock::new(), abandoned: Mutex::default() }
    }

    pub fn compile(&self, rules: &Rules, setting: Setting) -> Result<Compiled> {
        let mut calls = Calls::new(self.text.call_format());
        let (is_forced, tools) = (rules.tool_choice != ToolChoice::Auto, setting.tools);
        let (what, grammar) = match &rules.shape {
            Some(Shape::Regex(_) | Shape::Lark(_)) if is_forced => {
                return Err(error!(InvalidInput, "a reply cannot both follow a pattern or a grammar and be a call"));
            }
            _ if is_forced => ("the tools' parameters", TopLevelGrammar::from_lark(calls.forced(tools, rules)?)),
            None => ("the tools' parameters", TopLevelGrammar::from_lark(calls.once_begun(tools)?)),
            Some(Shape::JsonSchema(schema)) => {
                check_size("the JSON schema", schema.to_string().len())?;
                check_cost(schema)?;
                let schema = with_options(schema.clone(), false);
                match tools {
                    [] => ("the JSON schema", TopLevelGrammar::from_json_schema(schema)),
                    _ => {
                        ("the JSON schema or a tool", TopLevelGrammar::from_lark(calls.or_json(tools, rules, &schema)?))
                    }
                }
            }
            Some(Shape::Regex(pattern)) => {
                check_size("the regular expression", pattern.len())?;
                ("the regular expression", TopLevelGrammar::from_regex(pattern))
            }
            Some(Shape::Lark(source)) => {
                check_size("the grammar", source.len())?;
                ("the grammar", TopLevelGrammar::from_lark(source.clone()))
            }
        };
        let lexicon = self.lexicon.get_or_init(|| Lexicon::new(self.text.clone(), self.vocabulary).map(Arc::new));
        let lexicon = lexicon.clone()?;
        let matcher = self.build(what, lexicon.clone(), grammar)?;
        let triggers = (!is_forced && rules.shape.is_none()).then(|| calls.triggers());
        let enforced = tools.iter().filter(|tool| is_forced || is_strict(tool));
        let enforced = enforced.filter_map(|tool| Some(tool.get("function").unwrap_or(tool)["name"].as_str()?.into()));
        // Without triggers, all of the answer is bound.
        let opener = |trigger: &Vec<u8>| {
            String::from_utf8_lossy(trigger.strip_prefix(&[ANSWER_START]).unwrap_or(trigger)).into()
        };
        let openers = triggers.as_ref().map_or(vec![String::new()], |triggers| triggers.iter().map(opener).collect());
        let binding = Binding { quoted: calls.quoted, enforced: enforced.collect(), openers };
        let mut guide = ReplyGuide::new(lexicon, matcher, triggers, setting.start);
        guide.allowed()?;
        Ok(Compiled { guide: Box::new(guide), binding })
    }

    fn build(&self, what: &str, lexicon: Arc<Lexicon>, grammar: TopLevelGrammar) -> Result<Matcher> {
        let mut abandoned = self.abandoned.lock();
        abandoned.retain(|thread| !thread.is_finished());
        ensure!(abandoned.len() < MAX_ABANDONED, Busy, "earlier grammars are still being compiled");
        drop(abandoned);
        let (sender, built) = channel();
        let work = move || {
            let matcher = lexicon.factory.create_parser(grammar).map(|parser| Matcher::new(Ok(parser)));
            // A grammar that is too costly, or that nothing can satisfy, mostly shows it at its first token.
            drop(sender.send(matcher.and_then(|mut matcher| matcher.compute_mask_or_eos().map(|_| matcher))));
        };
        let thread = Builder::new().stack_size(STACK_BYTES).spawn(work);
        let thread = thread.map_err(|cause| error!(Busy, "no thread could be started for a grammar: {cause}"))?;
        let what = format!("{what} cannot be enforced");
        match built.recv_timeout(DEADLINE) {
            Ok(matcher) => matcher.map_err(|cause| refusal(&what, cause)),
            Err(RecvTimeoutError::Disconnected) => Err(refusal(&what, "its compiler crashed")),
            Err(RecvTimeoutError::Timeout) => {
                self.abandoned.lock().push(thread);
                Err(refusal(&what, format!("it takes more than {DEADLINE:?} to compile")))
            }
        }
    }
}

fn check_cost(schema: &Value) -> Result<()> {
    let listed = schema["properties"].as_object().map_or(0, |properties| properties.len());
    let count = listed.max(schema["required"].as_array().map_or(0, Vec::len));
    ensure!(count <= MAX_PROPERTIES, InvalidInput, "an object has {count} `properties`; the limit is {MAX_PROPERTIES}");
    let divisor = schema["multipleOf"].as_f64().map_or(String::new(), |divisor| divisor.to_string().replace('.', ""));
    let digits = divisor.trim_start_matches('0').len();
    ensure!(digits <= MAX_DIVISOR_DIGITS, InvalidInput, "`multipleOf` may have at most {MAX_DIVISOR_DIGITS} digits");
    match schema {
        Value::Array(items) => items.iter().try_for_each(check_cost),
        Value::Object(fields) => fields.values().try_for_each(check_cost),
        _ => Ok(()),
    }
}

fn check_size(what: &str, bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_SOURCE_BYTES, InvalidInput, "{what}: {bytes} bytes are over the limit of {MAX_SOURCE_BYTES}");
    Ok(())
}

/// Adds our defaults to the options that a schema may give `llguidance`. `lenient` passes over keywords that it lacks.
fn with_options(schema: Value, lenient: bool) -> Value {
    let mut schema = if schema == true { json!({}) } else { schema };
    let options = schema.as_object_mut().map(|schema| schema.entry("x-guidance").or_insert(json!({})));
    if let Some(options) = options.and_then(Value::as_object_mut) {
        if !options.contains_key("whitespace_flexible") {
            options.entry("whitespace_pattern").or_insert(JSON_SPACE.into());
        }
        options.entry("lenient").or_insert(lenient.into());
    }
    schema
}

/// `llguidance` follows its message with the source, or with a backtrace.
fn refusal(what: &str, cause: impl std::fmt::Display) -> Error {
    let cause = format!("{cause:#}");
    let is_message = |line: &&str| !line.starts_with('<') && !line.trim_start().starts_with(char::is_numeric);
    let lines: Vec<&str> = cause.lines().take_while(is_message).map(str::trim).collect();
    error!(InvalidInput, "{what}: {}", lines.join(" ").chars().take(MAX_MESSAGE_CHARS).collect::<String>())
}
