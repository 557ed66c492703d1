//! Gives a tool's arguments, which the model may write as bare text, the types that the tool's schema asks for.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Map, Value};

use crate::text::ToolCall;
use crate::text::lenient::{self, REST};

/// The most work on one call, in schemas visited and bytes of their references. Beyond it types are unknown.
const MAX_WORK: usize = 1 << 20;
const MAX_NESTING: usize = 64;

/// The tools that were offered.
#[derive(Debug)]
pub(crate) struct Schemas {
    parameters: Arc<HashMap<String, Value>>,
    binding: Arc<Binding>,
    /// Of all calls that have been typed through this copy.
    work: AtomicUsize,
}

/// What a grammar does to the calls of a reply.
#[derive(Debug, Default)]
pub(crate) struct Binding {
    /// The tools and parameters whose strings it makes the model put in quotes, although they stand in tags.
    pub quoted: HashSet<(String, String)>,
    /// The tools whose calls must have been written under it.
    pub enforced: HashSet<String>,
    /// How the calls of the answer begin that it takes over.
    pub openers: Vec<String>,
    /// Whether a call must name one of the tools.
    pub is_restricted: bool,
}

impl Schemas {
    pub(super) fn new(tools: &[Value], binding: Binding) -> Self {
        let read = |tool: &Value| {
            let function = tool.get("function").unwrap_or(tool);
            Some((function["name"].as_str()?.to_owned(), function["parameters"].clone()))
        };
        Self { parameters: Arc::new(tools.iter().filter_map(read).collect()), binding: binding.into(), work: 0.into() }
    }

    /// What `read` gives, and the work that it took to type its calls.
    pub(super) fn metered<T>(&self, read: impl FnOnce(&Self) -> T) -> (T, usize) {
        let copy = Self { parameters: self.parameters.clone(), binding: self.binding.clone(), work: 0.into() };
        (read(&copy), copy.work.into_inner())
    }

    pub fn offers(&self, tool: &str) -> bool {
        self.parameters.contains_key(tool)
    }

    /// Whether the tool's calls count only if they were written under the grammar.
    pub fn is_enforced(&self, tool: &str) -> bool {
        self.binding.enforced.contains(tool)
    }

    pub fn allows(&self, tool: &str) -> bool {
        !self.binding.is_restricted || self.offers(tool)
    }

    /// Whether a call that is written so may count. One in another shape, or in reasoning, has escaped the grammar.
    pub fn admits(&self, tool: &str, text: &str, in_reasoning: bool) -> bool {
        let is_bound = || !in_reasoning && self.binding.openers.iter().any(|opener| text.starts_with(opener));
        self.allows(tool) && (!self.is_enforced(tool) || is_bound())
    }

    pub fn typing<'a>(&'a self, tool: &'a str) -> Typing<'a> {
        let root = self.parameters.get(tool).unwrap_or(&Value::Null);
        Typing { schemas: self, tool, root, work: 0, visiting: Vec::new(), words: HashMap::new() }
    }
}

/// A set of JSON types. A number that may have a fraction has both `INTEGER` and `FRACTION`.
type Types = u8;
const NULL: Types = 1;
const BOOLEAN: Types = 2;
const INTEGER: Types = 4;
const FRACTION: Types = 8;
const STRING: Types = 16;
const ARRAY: Types = 32;
const OBJECT: Types = 64;
const ANY: Types = 127;

fn named(name: &str) -> Types {
    match name {
        "null" => NULL,
        "boolean" => BOOLEAN,
        "integer" => INTEGER,
        "number" => INTEGER | FRACTION,
        "string" => STRING,
        "array" => ARRAY,
        "object" => OBJECT,
        _ => ANY,
    }
}

fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(number) if !number.is_f64() => INTEGER,
        Value::Number(_) => INTEGER | FRACTION,
        Value::String(_) if lenient::literal(value).is_some() => INTEGER | FRACTION,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

/// One step from a value to a part of it.
#[derive(Clone)]
enum Step {
    Key(String),
    Index(usize),
}

/// Types the arguments of one call.
pub(crate) struct Typing<'a> {
    schemas: &'a Schemas,
    tool: &'a str,
    root: &'a Value,
    work: usize,
    /// The schemas under way, each with the steps left, since references may form cycles.
    visiting: Vec<(*const Value, usize)>,
    /// The arguments that are text. One of them may tell which of several alternatives is meant.
    words: HashMap<String, String>,
}

impl Drop for Typing<'_> {
    fn drop(&mut self) {
        self.schemas.work.fetch_add(self.work, Ordering::Relaxed);
    }
}

impl<'a> Typing<'a> {
    /// Whether the schema says anything of this parameter.
    pub fn declares(&mut self, key: &str) -> bool {
        self.types(self.root, &[Step::Key(key.into())]).is_some()
    }

    /// Whether `key` could be a parameter: it is declared, or the schema lists none.
    pub fn may_take(&mut self, key: &str) -> bool {
        let lists = ["properties", "$ref", "anyOf", "oneOf", "allOf"].iter().any(|key| self.root.get(key).is_some());
        !lists || self.declares(key)
    }

    /// The call whose arguments came from [`lenient::parse`].
    pub fn call_of_json(mut self, arguments: Map<String, Value>) -> ToolCall {
        let word = |(key, value): (&String, &Value)| Some((key.clone(), value.as_str()?.to_owned()));
        self.words = arguments.iter().filter(|(_, value)| type_of(value) == STRING).filter_map(word).collect();
        let mut arguments = Value::Object(arguments);
        self.conform_parts(&mut arguments, &mut Vec::new());
        ToolCall::settled(self.tool, arguments)
    }

    /// The call whose arguments are bare text. One that is still being written ends with [`REST`].
    pub fn call_of_text(mut self, texts: &[(&str, &str)]) -> ToolCall {
        self.words = texts.iter().map(|&(key, text)| (key.into(), text.trim_matches('"').into())).collect();
        let mut arguments = Map::new();
        for &(key, text) in texts {
            let path = &mut vec![Step::Key(key.into())];
            let is_quoted = self.schemas.binding.quoted.contains(&(self.tool.into(), key.into()));
            let types = self.types(self.root, path).unwrap_or(ANY);
            let parsed = match text.strip_suffix(REST) {
                Some(begun) => read_begun(begun, types, is_quoted),
                None if is_quoted => lenient::parse(text),
                None => read(text, types),
            };
            let conformed = parsed.map(|mut value| {
                self.conform(&mut value, path);
                value
            });
            arguments.insert(key.into(), conformed.unwrap_or_else(|| text.into()));
        }
        ToolCall::settled(self.tool, Value::Object(arguments))
    }

    fn conform(&mut self, value: &mut Value, path: &mut Vec<Step>) {
        if value.is_string() || value.is_boolean() {
            let types = self.types(self.root, path).unwrap_or(ANY);
            let fits = types & type_of(value) != 0;
            if let Some(text) = value.as_str().filter(|_| type_of(value) == STRING && !fits) {
                // A string that is still being written may yet be read as another type.
                let is_begun = text.ends_with(REST);
                *value = read(text, types).unwrap_or_else(|| if is_begun { REST } else { text }.into());
            }
            match lenient::literal(value) {
                Some(digits) if types & (INTEGER | FRACTION) == INTEGER => *value = whole(digits),
                Some(digits) if !fits && types & (STRING | FRACTION) == STRING => *value = digits.into(),
                None if value.is_boolean() && !fits && types & STRING != 0 => *value = value.to_string().into(),
                _ => {}
            }
        }
        self.conform_parts(value, path);
    }

    fn conform_parts(&mut self, value: &mut Value, path: &mut Vec<Step>) {
        let parts: Vec<_> = match value {
            Value::Array(items) => items.iter_mut().enumerate().map(|(at, item)| (Step::Index(at), item)).collect(),
            Value::Object(fields) => fields.iter_mut().map(|(key, item)| (Step::Key(key.clone()), item)).collect(),
            _ => return,
        };
        for (step, part) in parts {
            path.push(step);
            self.conform(part, path);
            path.pop();
        }
    }

    /// What `schema` allows at the end of `path`. `None` if it does not reach there.
    fn types(&mut self, schema: &'a Value, path: &[Step]) -> Option<Types> {
        let place = (std::ptr::from_ref(schema), path.len());
        self.work += 1 + schema["$ref"].as_str().map_or(0, str::len);
        if self.work > MAX_WORK || self.visiting.len() >= MAX_NESTING || self.visiting.contains(&place) {
            return None;
        }
        self.visiting.push(place);
        let mut all = Vec::from_iter(match path.split_first() {
            None => self.own_types(schema),
            Some((step, rest)) => part(schema, step).and_then(|part| self.types(part, rest)),
        });
        let referred = schema["$ref"].as_str().and_then(|target| self.root.pointer(target.strip_prefix('#')?));
        all.extend(list(&schema["allOf"]).chain(referred).filter_map(|other| self.types(other, path)));
        let conditional: Vec<_> = ["then", "else"].iter().filter_map(|key| schema.get(key)).collect();
        for choices in [list(&schema["anyOf"]).collect(), list(&schema["oneOf"]).collect(), conditional] {
            let at_root = self.visiting[0].1 == path.len();
            let meant: Vec<_> = choices.into_iter().filter(|choice| !at_root || self.may_be_meant(choice)).collect();
            all.extend(meant.into_iter().filter_map(|choice| self.types(choice, path)).reduce(|a, b| a | b));
        }
        self.visiting.pop();
        let nullable = if path.is_empty() && schema["nullable"] == true { NULL } else { 0 };
        all.into_iter().reduce(|a, b| a & b).map(|types| types | nullable)
    }

    fn own_types(&mut self, schema: &Value) -> Option<Types> {
        self.work += list(&schema["type"]).len() + list(&schema["enum"]).len();
        let names = list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str).map(named);
        let listed = list(&schema["enum"]).chain(schema.get("const")).map(type_of);
        let is_textual = ["pattern", "minLength", "maxLength"].iter().any(|key| schema.get(key).is_some());
        let stated = names.reduce(|a, b| a | b).or(listed.reduce(|a, b| a | b));
        (schema.is_object() || schema == true).then_some(stated.unwrap_or(if is_textual { STRING } else { ANY }))
    }

    /// Whether no argument differs from the words that this alternative has for it.
    fn may_be_meant(&mut self, choice: &'a Value) -> bool {
        self.work += 1 + choice["$ref"].as_str().map_or(0, str::len);
        if self.work > MAX_WORK {
            return false;
        }
        let referred = choice["$ref"].as_str().and_then(|target| self.root.pointer(target.strip_prefix('#')?));
        referred.unwrap_or(choice)["properties"].as_object().into_iter().flatten().all(|(key, schema)| {
            self.work += 1 + list(&schema["enum"]).len();
            let words: Option<Vec<_>> = list(&schema["enum"]).chain(schema.get("const")).map(Value::as_str).collect();
            words.zip(self.words.get(key)).is_none_or(|(words, word)| words.is_empty() || words.contains(&&**word))
        })
    }
}

fn list(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map_or(&[][..], Vec::as_slice).iter()
}

/// The schema of a field or an item.
fn part<'a>(schema: &'a Value, step: &Step) -> Option<&'a Value> {
    let (own, others) = match step {
        Step::Key(key) => (schema["properties"].get(key), ["additionalProperties", "unevaluatedProperties"]),
        Step::Index(at) => (schema["prefixItems"].get(at).or(schema["items"].get(at)), ["items", "unevaluatedItems"]),
    };
    // Patterns are not matched, so only a single one can tell.
    let patterns = schema["patternProperties"].as_object().filter(|all| all.len() == 1 && matches!(step, Step::Key(_)));
    let mut others = others.iter().filter_map(|key| schema.get(key)).chain(patterns.into_iter().flat_map(Map::values));
    own.or_else(|| others.find(|others| others.is_object()))
}

/// `text` as one of these types other than a string, if it is one.
fn read(text: &str, types: Types) -> Option<Value> {
    let value = lenient::parse(text.trim())?;
    // Where a string would do too, only what JSON would write the same way is something else: 3.10 is a version.
    let is_respelled =
        |digits: &str| serde_json::from_str(digits).map(|it: Value| it.to_string()).ok().as_deref() != Some(digits);
    let may_be_text = types & STRING != 0 && types != ANY;
    if may_be_text
        && lenient::literal(&value).is_some_and(|it| is_respelled(it) || it.contains('.') && types & FRACTION == 0)
    {
        return None;
    }
    if types == ANY
        && lenient::literal(&value).is_some_and(|it| it.contains('.') && it.ends_with('0') && is_respelled(it))
    {
        return None;
    }
    // Quotes are part of the text, unless no string is wanted: then they may wrap what is.
    match value.as_str().filter(|_| type_of(&value) == STRING) {
        Some(inner) if types & STRING == 0 => lenient::parse(inner).filter(|inner| types & type_of(inner) != 0),
        Some(_) => None,
        None => Some(value).filter(|value| types & type_of(value) != 0),
    }
}

/// As much of a value's first `text` as the rest cannot change. `None` if it is certain to be a string.
fn read_begun(text: &str, types: Types, is_quoted: bool) -> Option<Value> {
    if is_quoted || types & STRING == 0 {
        let is_json = is_quoted || text.trim_start().starts_with(['[', '{']);
        return Some(lenient::parse_begun(text).filter(|_| is_json).unwrap_or_else(|| REST.into()));
    }
    let (text, may_be_long) = (text.trim(), types & (INTEGER | ARRAY | OBJECT) != 0);
    let looks_like_json = text.starts_with(|c: char| c.is_ascii_digit() || "[{-/".contains(c));
    (text.len() <= "false".len() || may_be_long && looks_like_json).then(|| REST.into())
}

/// A number without a fraction, if it has none: 40.0 and 4e1 are 40.
fn whole(digits: &str) -> Value {
    /// Floats hold every integer up to this.
    const EXACT: f64 = (1_u64 << 53) as f64;
    match (digits.split_once('.'), digits.parse::<f64>()) {
        (Some((integer, fraction)), _) if fraction.bytes().all(|digit| digit == b'0') => lenient::number(integer),
        (_, Ok(number)) if digits.contains(['e', 'E']) && number.fract() == 0.0 && number.abs() < EXACT => {
            (number as i64).into()
        }
        _ => lenient::number(digits),
    }
}
