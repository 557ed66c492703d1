//! Brings a JSON schema, as people send it, into a form that `llguidance` takes.

use llguidance::derivre::RegexAst;
use serde_json::{Map, Value, json};

use super::cost::{Costs, as_in_schemas};
use super::pattern::disambiguate;
use crate::Result;
use crate::error::{ensure, error};
use crate::text::format::{ANNOTATIONS, DEFINITIONS};

const OTHER_ANNOTATIONS: [&str; 6] = ["id", "readOnly", "writeOnly", "contentMediaType", "contentEncoding", "example"];

/// The keywords that can forbid a value, by what they hold: a schema or a list of them, a map of them, or data.
const OF_SCHEMAS: [&str; 15] = [
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
];
const OF_MAPS: [&str; 4] = ["properties", "patternProperties", "dependentSchemas", "dependencies"];
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
const OF_DATA: [&str; 20] = [
    "type",
    "enum",
    "const",
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "required",
    "dependentRequired",
    "minProperties",
    "maxProperties",
    "minItems",
    "maxItems",
    "uniqueItems",
    "minContains",
    "maxContains",
    "minLength",
    "maxLength",
    "pattern",
    "format",
    "multipleOf",
];

/// One space, or a new line and its indent. Unbounded, it lets a model that has lost its way write nothing else.
const JSON_SPACE: &str = r" |\n{1,2}[ \t]{0,40}";
/// `llguidance` holds bounds as `f64`, and overflows on a range that reaches from 18 digits to 19. These are the
/// floats on either side of that step, and the last one within 64 bits.
const LAST_OF_18_DIGITS: i64 = 999_999_999_999_999_872;
const FIRST_OF_19_DIGITS: i64 = 1_000_000_000_000_000_000;
const LAST_OF_64_BITS: i64 = 9_223_372_036_854_774_784;
/// A bound from here on is a float type's own.
const FLOAT_LIMIT: f64 = 3.4e38;

/// Whether a key is a keyword that can forbid a value.
pub(super) fn constrains(key: &str) -> bool {
    [&OF_SCHEMAS[..], &OF_MAPS, &BOUNDS, &OF_DATA].iter().any(|keywords| keywords.contains(&key))
}

/// Follows a reference as `llguidance` does.
pub(super) fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    if matches!(reference, "#" | "#/") {
        return Some(root);
    }
    reference.strip_prefix("#/")?.split('/').try_fold(root, |parent, key| match parent {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => parent.get(key),
    })
}

/// The schemas directly within one.
pub(super) fn subschemas(schema: &mut Map<String, Value>) -> impl Iterator<Item = &mut Value> {
    schema.iter_mut().flat_map(|(key, value)| {
        let is_map = OF_MAPS.contains(&key.as_str()) || DEFINITIONS.contains(&key.as_str());
        match (is_map, OF_SCHEMAS.contains(&key.as_str()), value) {
            (true, _, Value::Object(map)) => map.values_mut().collect(),
            (_, true, Value::Array(list)) => list.iter_mut().collect(),
            (_, true, schema) => vec![schema],
            _ => Vec::new(),
        }
    })
}

/// Takes a schema out of OpenAI's wrappers. An object that is no schema would allow any JSON, so it is refused.
pub(super) fn unwrap(schema: &Value) -> Result<&Value> {
    let Some(fields) = schema.as_object() else { return Ok(schema) };
    if schema["type"] != "json_schema" && fields.keys().any(|key| constrains(key)) {
        return Ok(schema);
    }
    let is_schema = |inner: &&Value| inner.is_object() || inner.is_boolean();
    if let Some(inner) = fields.get("json_schema").or(fields.get("schema")).filter(is_schema) {
        return unwrap(inner);
    }
    let is_known = |key: &str| {
        let is_listed = [&ANNOTATIONS[..], &OTHER_ANNOTATIONS, &DEFINITIONS].iter().any(|keys| keys.contains(&key));
        is_listed || key.starts_with('$') || key.starts_with("x-")
    };
    let Some(unknown) = fields.keys().find(|key| !is_known(key) && !constrains(key)) else { return Ok(schema) };
    Err(error!(
        InvalidInput,
        "{unknown:?} is no keyword, so any JSON would fit; an object's fields go under \"properties\", as in {}",
        json!({"type": "object", "properties": {"name": {"type": "string"}}})
    ))
}

/// Adds our defaults to the options that a schema may give `llguidance`. `lenient` passes over keywords that it lacks.
pub(super) fn with_options(schema: Value, lenient: bool) -> Value {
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

/// Says the same in terms that `llguidance` can follow. That copies parts, so a costly schema is refused first.
pub(super) fn simplify(schema: &mut Value) -> Result<()> {
    let mut costs = Costs::default();
    costs.add_schema(schema)?;
    costs.finish().map(|_| simplify_each(schema))
}

fn simplify_each(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    subschemas(fields).for_each(simplify_each);
    let idle: Vec<String> = fields.keys().filter(|key| forbids_nothing(key, fields)).cloned().collect();
    fields.retain(|key, _| !idle.contains(key));
    if let Some(Value::String(pattern)) = fields.get_mut("pattern") {
        *pattern = disambiguate(pattern);
    }
    if BOUNDS.iter().filter_map(|key| fields.get(*key)?.as_f64()).any(|it| it.abs() >= FIRST_OF_19_DIGITS as f64) {
        let range = |least: i64, most: i64| json!({"minimum": least, "maximum": most});
        let ranges = [
            range(-LAST_OF_64_BITS, -FIRST_OF_19_DIGITS),
            range(-LAST_OF_18_DIGITS, LAST_OF_18_DIGITS),
            range(FIRST_OF_19_DIGITS, LAST_OF_64_BITS),
        ];
        add_part(schema, json!({"anyOf": ranges}));
    }
    fold_exhausted_patterns(schema);
}

fn allows_all(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(|fields| !fields.keys().any(|key| constrains(key)))
}

fn forbids_nothing(key: &str, schema: &Map<String, Value>) -> bool {
    let (value, lacks) = (&schema[key], |key: &str| !schema.contains_key(key));
    let is = |key: &str, holds: &dyn Fn(&Value) -> bool| schema.get(key).is_some_and(holds);
    let contains_is_idle = || lacks("contains") || (is("minContains", &|least| least == 0) && lacks("maxContains"));
    let branches_are_idle = || ["then", "else"].iter().all(|branch| lacks(branch) || is(branch, &allows_all));
    match key {
        "uniqueItems" => value == false || is("maxItems", &|most| most == 0 || most == 1),
        "not" => value == false,
        "unevaluatedItems" | "unevaluatedProperties" => allows_all(value),
        "propertyNames" => {
            let fits_any_name = |(key, value): (&String, &Value)| {
                !constrains(key) || (key == "type" && value == "string") || (key == "minLength" && value == 0)
            };
            value == true || value.as_object().is_some_and(|fields| fields.iter().all(fits_any_name))
        }
        "dependencies" | "dependentRequired" | "dependentSchemas" => {
            value.as_object().is_some_and(|all| all.values().all(|one| allows_all(one) || *one == json!([])))
        }
        "if" | "then" | "else" => lacks("if") || branches_are_idle(),
        "contains" | "minContains" | "maxContains" => contains_is_idle(),
        "minimum" | "exclusiveMinimum" => value.as_f64().is_some_and(|least| least <= -FLOAT_LIMIT),
        "maximum" | "exclusiveMaximum" => value.as_f64().is_some_and(|most| most >= FLOAT_LIMIT),
        _ => false,
    }
}

/// Makes `schema` demand `part` too.
fn add_part(schema: &mut Value, part: Value) {
    if *schema == true {
        *schema = part;
    } else if let Some(parts) =
        schema.as_object_mut().and_then(|it| it.entry("allOf").or_insert(json!([])).as_array_mut())
    {
        parts.push(part);
    }
}

/// A pattern that matches only listed properties would let a comma be written after which no name can come. Its
/// schema goes to those properties instead.
fn fold_exhausted_patterns(schema: &mut Value) {
    let Some(patterns) = schema["patternProperties"].as_object().cloned() else { return };
    let listed = schema["properties"].as_object().into_iter().flatten().map(|(name, _)| &**name);
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let names: Vec<String> = listed.chain(required).map(Into::into).collect();
    for (pattern, of_pattern) in patterns {
        // The compiler will name a pattern that it cannot take.
        let Ok(matches) = all_matches(&pattern, &names) else { continue };
        let Some(fields) = schema.as_object_mut() else { return };
        let Value::Object(properties) = fields.entry("properties").or_insert(json!({})) else { return };
        for name in matches {
            add_part(properties.entry(name).or_insert(true.into()), of_pattern.clone());
        }
        fields["patternProperties"].as_object_mut().map(|patterns| patterns.shift_remove(&pattern));
    }
}

/// The names that a pattern matches, or an error if it may match others too.
fn all_matches<'a>(pattern: &str, names: &'a [String]) -> Result<Vec<&'a String>> {
    const FUEL: u64 = 100_000;
    let unknown = || error!(InvalidInput, "the pattern cannot be compared with the names");
    let mut costs = Costs::default();
    let expression = costs.add_pattern(&as_in_schemas(pattern))?.ok_or_else(unknown)?;
    let mut builder = costs.finish()?;
    let listed = RegexAst::Or(names.iter().cloned().map(RegexAst::Literal).collect());
    let others = builder.mk(&RegexAst::ExprRef(expression).contained_in(&listed)).map_err(|_| unknown())?;
    let compile = |expression| builder.to_regex_limited(expression, FUEL).map_err(|_| unknown());
    ensure!(compile(others)?.always_empty(), InvalidInput, "the pattern matches other names");
    let mut regex = compile(expression)?;
    Ok(names.iter().filter(|name| regex.is_match(name)).collect())
}
