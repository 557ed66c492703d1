//! Gives a tool's arguments, which the model writes as bare text, the types that the tool's schema asks for.

use std::collections::HashMap;

use serde_json::Value;

/// Schemas looked at for one parameter. References may form cycles.
const MAX_VISITS: usize = 64;

/// The types of each parameter of each tool.
#[derive(Debug)]
pub(crate) struct Schemas(HashMap<String, HashMap<String, Types>>);

impl Schemas {
    pub(super) fn new(tools: &[Value]) -> Self {
        let read = |tool: &Value| {
            let function = tool.get("function").unwrap_or(tool);
            let root = &function["parameters"];
            let parameters = root["properties"].as_object()?.iter();
            let types = parameters.map(|(key, schema)| (key.clone(), Types::allowed_by(schema, root))).collect();
            Some((function["name"].as_str()?.to_owned(), types))
        };
        Self(tools.iter().filter_map(read).collect())
    }

    pub(super) fn types(&self, tool: &str, parameter: &str) -> Types {
        self.0.get(tool).and_then(|parameters| parameters.get(parameter)).copied().unwrap_or(Types::UNKNOWN)
    }
}

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Types(u8);

impl Types {
    const UNKNOWN: Self = Self(0);

    fn named(name: &str) -> Self {
        let name = if name == "integer" { "number" } else { name };
        let names = ["null", "boolean", "number", "string", "array", "object"];
        Self(names.iter().position(|known| *known == name).map_or(0, |bit| 1 << bit))
    }

    fn of(value: &Value) -> Self {
        Self::named(match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        })
    }

    fn allowed_by(schema: &Value, root: &Value) -> Self {
        let mut bits = 0;
        let mut pending = vec![schema];
        for _ in 0..MAX_VISITS {
            let Some(schema) = pending.pop() else { break };
            let list = |key| schema[key].as_array().into_iter().flatten().take(MAX_VISITS);
            let named = list("type").chain([&schema["type"]]).filter_map(Value::as_str).map(Self::named);
            let listed = list("enum").chain(schema.get("const")).map(Self::of);
            bits = named.chain(listed).fold(bits, |bits, types| bits | types.0);
            pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
            pending.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
        }
        Self(bits)
    }

    pub fn excludes_strings(self) -> bool {
        self != Self::UNKNOWN && self.0 & Self::named("string").0 == 0
    }

    /// `text` as one of these types, or else as the string that it is.
    pub fn read(self, text: &str) -> Value {
        // Templates show earlier calls in Python's spelling, and models copy it.
        let parsed = match text.trim() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            json => serde_json::from_str(json).ok(),
        };
        let fits = |value: &Value| !value.is_string() && (self == Self::UNKNOWN || self.0 & Self::of(value).0 != 0);
        parsed.filter(fits).unwrap_or_else(|| text.into())
    }
}
