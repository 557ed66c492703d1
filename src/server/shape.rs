//! The parameters that give an answer its form, as OpenAI, Anthropic, vLLM and llama.cpp spell them.

use serde_json::{Value, json};

use super::error::ApiResult;
use super::fields::Fields;
use crate::Request;

/// The keywords of a schema that hold data, and those that hold schemas by name.
const DATA_KEYWORDS: [&str; 4] = ["const", "enum", "default", "examples"];
const MAP_KEYWORDS: [&str; 5] = ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];

pub(super) enum Shape {
    Schema(Value),
    Regex(String),
    Lark(String),
    Choice(Vec<String>),
}

impl Shape {
    /// Reads OpenAI's `response_format`, vLLM's `structured_outputs` and llama.cpp's `json_schema`.
    pub fn read(fields: &mut Fields) -> ApiResult<Option<Self>> {
        let format = format_schema(fields.object("response_format")?)?;
        let outputs = fields.object("structured_outputs")?.map(structured_outputs).transpose()?;
        // To llama.cpp, the empty schema means any object.
        fields.replace("json_schema", json!({}), any_object());
        let shapes = [
            ("response_format", format.map(Self::Schema)),
            ("structured_outputs", outputs.flatten()),
            ("json_schema", schema(fields, "json_schema")?.map(Self::Schema)),
        ];
        at_most_one(fields, shapes)
    }

    pub fn apply(request: Request, shape: Self) -> Request {
        match shape {
            Self::Schema(schema) => request.json_schema(schema),
            Self::Regex(pattern) => request.regex(pattern),
            Self::Lark(grammar) => request.lark(grammar),
            Self::Choice(answers) => request.choice(answers),
        }
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}

/// The JSON schema that an output format asks for, in the shape of any route.
pub(super) fn format_schema(format: Option<Fields>) -> ApiResult<Option<Value>> {
    let Some(mut format) = format else { return Ok(None) };
    match format.required::<String>("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => Ok(Some(format.value("schema").unwrap_or_else(any_object))),
        "json_schema" => format.object("json_schema")?.unwrap_or(format).required("schema").map(Some),
        _ => Err(format.unsupported("type", "must be text, json_object or json_schema")),
    }
}

fn at_most_one<const N: usize>(fields: &Fields, shapes: [(&str, Option<Shape>); N]) -> ApiResult<Option<Shape>> {
    let mut given = shapes.into_iter().filter_map(|(name, shape)| Some((name, shape?)));
    match (given.next(), given.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(fields.invalid(second, &format!("cannot be given with `{first}`")))
        }
        (only, _) => Ok(only.map(|(_, shape)| shape)),
    }
}

/// A schema, or a string that holds one.
fn schema(fields: &mut Fields, name: &str) -> ApiResult<Option<Value>> {
    let schema = match fields.value(name) {
        None => return Ok(None),
        Some(Value::String(text)) => {
            serde_json::from_str(&text).map_err(|error| fields.invalid(name, &format!("is not JSON: {error}")))?
        }
        Some(schema) => schema,
    };
    match schema {
        Value::Bool(true) => Ok(Some(json!({}))),
        Value::Object(_) => Ok(Some(schema)),
        _ => Err(fields.invalid(name, "must be a JSON schema")),
    }
}

fn structured_outputs(mut outputs: Fields) -> ApiResult<Option<Shape>> {
    let wants_object = outputs.optional("json_object")? == Some(true);
    let shapes = [
        ("json", schema(&mut outputs, "json")?.map(Shape::Schema)),
        ("json_object", wants_object.then(any_object).map(Shape::Schema)),
        ("regex", outputs.optional("regex")?.map(Shape::Regex)),
        ("grammar", outputs.optional("grammar")?.map(Shape::Lark)),
        ("choice", outputs.optional("choice")?.map(Shape::Choice)),
    ];
    let mut shape = at_most_one(&outputs, shapes)?;
    let is_compact = outputs.optional("disable_any_whitespace")? == Some(true);
    let spaces: Option<String> = outputs.optional("whitespace_pattern")?;
    let is_closed = outputs.optional("disable_additional_properties")? == Some(true);
    if let Some(Shape::Schema(schema)) = &mut shape {
        if is_closed {
            close_objects(schema);
        }
        if is_compact {
            schema["x-guidance"] = json!({"whitespace_flexible": false});
        } else if let Some(pattern) = spaces {
            schema["x-guidance"] = json!({"whitespace_pattern": pattern});
        }
    }
    outputs.finish().map(|()| shape)
}

/// Makes each object that lists properties take no others, unless it says that it does.
fn close_objects(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(close_objects),
        Value::Object(fields) => {
            for (key, value) in fields.iter_mut().filter(|(key, _)| !DATA_KEYWORDS.contains(&key.as_str())) {
                match value {
                    Value::Object(map) if MAP_KEYWORDS.contains(&key.as_str()) => {
                        map.values_mut().for_each(close_objects)
                    }
                    inner => close_objects(inner),
                }
            }
            if fields.contains_key("properties") || fields.contains_key("patternProperties") {
                fields.entry("additionalProperties").or_insert(false.into());
            }
        }
        _ => {}
    }
}
