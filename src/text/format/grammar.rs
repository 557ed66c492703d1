//! The parts from which a format builds the Lark grammar of its calls.
#![cfg_attr(not(feature = "grammar"), allow(dead_code))]

use std::collections::HashSet;

use serde_json::{Map, Value};

use crate::error::{Result, ensure};
use crate::text::Text;
use crate::text::output::Symbol;

pub(crate) const ANNOTATIONS: [&str; 8] =
    ["title", "description", "default", "examples", "deprecated", "$comment", "$schema", "x-guidance"];
pub(crate) const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// The rule that takes properties in any order keeps one bit for each.
pub(super) const MAX_UNORDERED: usize = 64;
/// Each value in JSON has its own copy of the definitions that it may refer to.
const MAX_GRAMMAR_BYTES: usize = 2 << 20;

pub(crate) struct Tool<'a> {
    pub name: &'a str,
    /// The schema of an object, as far as it is to be enforced.
    pub parameters: Value,
    pub is_strict: bool,
}

/// The beginning of a call. It ends with a mark, or with one of `>`, `=` and `"`.
pub(crate) struct Trigger {
    pub text: String,
    /// Whether it counts only where nothing but white space is before it in the answer.
    pub opens_answer: bool,
}

impl Trigger {
    pub(super) fn anywhere(text: impl Into<String>) -> Self {
        Self { text: text.into(), opens_answer: false }
    }
}

/// A Lark expression for a call, and the beginnings at which it takes over.
pub(crate) type BegunCall = (String, Vec<Trigger>);

/// A grammar that takes no text, so that none of these beginnings can be completed.
pub(super) fn barring(triggers: impl IntoIterator<Item = Trigger>) -> BegunCall {
    (literal(""), triggers.into_iter().collect())
}

pub(crate) struct CallGrammar<'a> {
    text: &'a Text,
    /// Adds the compiler's options to a schema. The flag lets it pass over keywords that it lacks.
    with_options: fn(Value, bool) -> Value,
    rules: Vec<String>,
    bytes: usize,
    /// See [`Binding`](crate::text::Binding).
    pub quoted: HashSet<(String, String)>,
}

/// Lark spells strings as JSON does.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

impl<'a> CallGrammar<'a> {
    pub fn new(text: &'a Text, with_options: fn(Value, bool) -> Value) -> Self {
        Self { text, with_options, rules: Vec::new(), bytes: 0, quoted: HashSet::new() }
    }

    pub fn source(&self, start: &str) -> String {
        format!("start: {start}\n{}\n", self.rules.join("\n"))
    }

    /// A phrase of the format's own, in which each mark is its token.
    pub fn phrase(&self, phrase: &str) -> String {
        let symbols = self.text.marks().split(phrase);
        let parts = symbols.chunk_by(|a, b| matches!((a, b), (Symbol::Char(_), Symbol::Char(_))));
        let part = |part: &[Symbol]| match part[0] {
            Symbol::Mark(mark) => format!("<[{}]>", mark.id),
            Symbol::Char(_) => literal(&Symbol::spell(part)),
        };
        parts.map(part).collect::<Vec<_>>().join(" ")
    }

    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, body: String) -> Result<String> {
        self.define("rule", "", body)
    }

    /// Adds a rule whose body, which is given the rule's name, may refer to it.
    pub(super) fn recursive_rule(&mut self, body: impl FnOnce(&mut Self, &str) -> Result<String>) -> Result<String> {
        let (index, name) = (self.rules.len(), self.rule(String::new())?);
        let body = body(self, &name)?;
        self.rules[index] += &body;
        Ok(name)
    }

    /// Adds a lexeme, and returns its name.
    pub(super) fn lexeme(&mut self, body: String) -> Result<String> {
        self.define("TEXT", "", body)
    }

    /// Adds definitions with names of their own, unless they are there already.
    pub(super) fn include(&mut self, definitions: &str) {
        if !self.rules.iter().any(|rule| rule == definitions) {
            self.rules.push(definitions.into());
        }
    }

    fn define(&mut self, prefix: &str, parameter: &str, body: String) -> Result<String> {
        let name = format!("{prefix}_{}", self.rules.len());
        self.bytes += self.rules.push_mut(format!("{name}{parameter} : {body}")).len();
        ensure!(self.bytes <= MAX_GRAMMAR_BYTES, InvalidInput, "the tools' grammar is over {MAX_GRAMMAR_BYTES} bytes");
        Ok(name)
    }

    /// The tool's arguments in JSON.
    pub(super) fn arguments(&mut self, tool: &Tool) -> Result<String> {
        self.rule(format!("%json {}", (self.with_options)(tool.parameters.clone(), !tool.is_strict)))
    }

    /// A value in JSON, under a part of the tool's schema that [refers only to its definitions](Tool::can_be_divided).
    pub(super) fn json(&mut self, tool: &Tool, schema: &Value) -> Result<String> {
        let mut schema = (self.with_options)(schema.clone(), !tool.is_strict);
        if schema.is_object() && schema.to_string().contains("\"$ref\"") {
            for key in DEFINITIONS {
                tool.parameters.get(key).into_iter().for_each(|definitions| schema[key] = definitions.clone());
            }
        }
        self.rule(format!("%json {schema}"))
    }

    /// A call as an object with the tool's name and, under `key`, its arguments. The closing brace is left out.
    pub(super) fn open_json_call(&mut self, tool: &Tool, key: &str) -> Result<String> {
        let start = literal(&format!("{{\"name\": {}, \"{key}\": ", Value::from(tool.name)));
        Ok(format!("{start} {}", self.arguments(tool)?))
    }

    /// A rule for a call of any of `tools`.
    pub(super) fn any_of(
        &mut self,
        tools: &[Tool],
        mut call: impl FnMut(&mut Self, &Tool) -> Result<String>,
    ) -> Result<String> {
        let calls = tools.iter().map(|tool| call(self, tool)).collect::<Result<Vec<_>>>()?;
        self.rule(calls.join(" | "))
    }

    /// The listed properties of `object`, each at most once and in any order, and then `end`.
    pub(super) fn in_any_order(
        &mut self,
        object: &Value,
        (separator, end): (&str, &str),
        mut property: impl FnMut(&mut Self, &str, &Value) -> Result<String>,
    ) -> Result<String> {
        let is_required = |key: &str| list(&object["required"]).any(|name| name == key);
        let properties = object["properties"].as_object().into_iter().flatten();
        let (required, optional): (Vec<_>, Vec<_>) = properties.partition(|(key, _)| is_required(key));
        let possible = required.iter().chain(&optional).filter(|(_, schema)| **schema != false);
        let properties = possible.map(|(key, schema)| property(self, key, schema)).collect::<Result<Vec<_>>>()?;
        if properties.is_empty() {
            return Ok(end.into());
        }
        // Each bit says that a property has been given, and the lowest are those that must be.
        let rest = format!("rule_{}", self.rules.len());
        let done = if required.is_empty() { String::new() } else { format!(" %if is_ones([0:{}])", required.len()) };
        let choices = |before: &str| {
            let choice = |(bit, it)| format!("\n | {before} {it} {rest}::set_bit({bit}) %if bit_clear({bit})");
            format!("{end}{done}{}", properties.iter().enumerate().map(choice).collect::<String>())
        };
        let mut first = self.define("rule", "::_", choices(separator))?;
        if !separator.is_empty() {
            first = self.define("rule", "::_", choices(""))?;
        }
        Ok(format!("{first}::0x0"))
    }
}

/// One `call`, or else one or more with `separator` between them.
pub(super) fn repeated(call: &str, separator: &str, is_single: bool) -> String {
    if is_single { call.into() } else { format!("{call} ({separator} {call})*") }
}

pub(super) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(super) fn has_only(schema: &Map<String, Value>, keywords: &[&str]) -> bool {
    schema.keys().all(|key| keywords.contains(&&**key) || ANNOTATIONS.contains(&&**key))
}

/// The properties of an object that is no more than their list.
pub(crate) fn listed_properties(schema: &Value) -> Option<&Map<String, Value>> {
    let (fields, properties) = (schema.as_object()?, schema["properties"].as_object()?);
    let is_listed = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
    let is_plain =
        has_only(fields, &["type", "properties", "required", "additionalProperties", "$defs", "definitions"])
            && schema.get("additionalProperties").is_none_or(|others| others == false)
            && list(&schema["required"]).all(is_listed);
    is_plain.then_some(properties)
}

/// A pattern for any text of the length that a string's schema allows. `None` if it allows any.
pub(super) fn length_pattern(schema: &Value) -> Option<String> {
    match (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64()) {
        (0, None) => None,
        (least, most) => Some(format!("/(?s:.{{{least},{}}})/", most.map_or(String::new(), |most| most.to_string()))),
    }
}

impl Tool<'_> {
    /// Whether the parts of the schema can be compiled one by one.
    pub(super) fn can_be_divided(&self) -> bool {
        refers_only_to_definitions(&self.parameters)
    }

    /// The schema that `schema` stands for, if it is nothing but a reference.
    pub(super) fn referred(&self, schema: &Value) -> Option<&Value> {
        let target =
            schema["$ref"].as_str().filter(|_| schema.as_object().is_some_and(|it| has_only(it, &["$ref"])))?;
        self.parameters.pointer(target.strip_prefix('#')?)
    }
}

fn refers_only_to_definitions(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().all(refers_only_to_definitions),
        Value::Object(fields) => {
            let is_defined = |target: &str| DEFINITIONS.iter().any(|key| target.starts_with(&format!("#/{key}/")));
            schema["$ref"].as_str().is_none_or(is_defined) && fields.values().all(refers_only_to_definitions)
        }
        _ => true,
    }
}
