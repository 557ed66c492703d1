//! Typed, bounded reading of a model's settings, whether they come from JSON or from GGUF metadata.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::SamplingDefaults;
use crate::error::{Error, Result, error};

type Lookup<'a> = Box<dyn Fn(&str) -> Option<Value> + 'a>;

/// Settings by key. A null is as good as absent.
pub(super) struct Settings<'a> {
    prefix: String,
    lookup: Lookup<'a>,
}

impl<'a> Settings<'a> {
    /// `lookup` gets each key with `prefix` in front.
    pub fn new(prefix: &str, lookup: impl Fn(&str) -> Option<Value> + 'a) -> Self {
        Self { prefix: prefix.into(), lookup: Box::new(lookup) }
    }

    /// The first of `objects` that has a key gives its value.
    pub fn json(objects: &[&'a Value]) -> Self {
        let objects = objects.to_vec();
        Self::new("", move |key| objects.iter().map(|object| &object[key]).find(|value| !value.is_null()).cloned())
    }

    /// These settings, but for those that the JSON object `overrides` has.
    pub fn overridden(&self, overrides: Value) -> Settings<'_> {
        Settings::new(&self.prefix, move |key| {
            let own = overrides.get(&key[self.prefix.len()..]).filter(|value| !value.is_null());
            own.cloned().or_else(|| (self.lookup)(key))
        })
    }

    pub fn get(&self, key: &str) -> Option<Value> {
        (self.lookup)(&format!("{}{key}", self.prefix))
    }

    pub fn missing(&self, key: &str) -> Error {
        error!(Load, "the setting {}{key} is missing", self.prefix)
    }

    /// Refuses a key that has any value but those in `supported`.
    pub fn only(&self, key: &str, supported: &[Value]) -> Result<()> {
        match self.get(key) {
            Some(value) if !supported.contains(&value) => Err(unsupported(&format!("{}{key}", self.prefix), &value)),
            _ => Ok(()),
        }
    }

    fn read<T>(&self, key: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let wrong = || error!(Load, "the setting {}{key} is {}, but must be {expected}", self.prefix, brief(&value));
        convert(&value).map(Some).ok_or_else(wrong)
    }

    pub fn integer(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(key, &expected, |value| whole(value).filter(|number| range.contains(number)))
    }

    /// A whole number from 1 to `most` that must be there.
    pub fn count(&self, key: &str, most: usize) -> Result<usize> {
        self.integer(key, 1..=most)?.ok_or_else(|| self.missing(key))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|&it| it > 0.0 && (it as f32).is_normal()))
    }

    /// A number above 0, where 0 stands for none.
    pub fn unless_zero(&self, key: &str) -> Result<Option<f64>> {
        if self.get(key).is_some_and(|value| value.as_f64() == Some(0.0)) { Ok(None) } else { self.positive(key) }
    }

    pub fn required_positive(&self, key: &str) -> Result<f64> {
        self.positive(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", truth)
    }

    pub fn text(&self, key: &str) -> Result<Option<String>> {
        self.read(key, "text", |value| value.as_str().map(String::from))
    }

    pub fn integers(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.read(key, "a list of whole numbers", |value| value.as_array()?.iter().map(whole).collect())
    }

    /// A list with an entry for each layer. `entry` reads one, and `expected` says what it takes.
    pub fn per_layer<T>(
        &self,
        key: &str,
        layers: usize,
        expected: &str,
        entry: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.read(key, &format!("a list of {layers} entries, each {expected}"), |value| {
            value.as_array().filter(|list| list.len() == layers)?.iter().map(&entry).collect()
        })
    }

    /// One token id or a list of them. What is no id can never be generated, and is left out.
    pub fn token_ids(&self, key: &str) -> Vec<u32> {
        let values = match self.get(key) {
            Some(Value::Array(list)) => list,
            single => single.into_iter().collect(),
        };
        values.iter().filter_map(|value| whole(value)?.try_into().ok()).collect()
    }
}

/// What a model's files advise for sampling, and a note on each value that was left out.
pub(super) type Advice = (SamplingDefaults, Vec<String>);

impl Settings<'_> {
    /// The formats differ in two keys. This is only advice, so a value that makes no sense does not refuse the model.
    pub fn sampling(&self, temperature: &str, repetition_penalty: &str) -> Advice {
        let notes = RefCell::new(Vec::new());
        let note = |error| notes.borrow_mut().push(format!("some of the model's sampling advice is left out: {error}"));
        let number = |key, range: RangeInclusive<f32>| {
            let expected = format!("a number from {} to {}", range.start(), range.end());
            let convert = |value: &Value| value.as_f64().map(|it| it as f32).filter(|it| range.contains(it));
            self.read(key, &expected, convert).map_err(note).ok().flatten()
        };
        let is_greedy = self.flag("do_sample").map_err(note) == Ok(Some(false));
        // Both 0 and -1 stand for no limit.
        let top_k = self.read("top_k", "a whole number", |value| if *value == -1 { Some(0) } else { whole(value) });
        let defaults = SamplingDefaults {
            temperature: if is_greedy { Some(0.0) } else { number(temperature, 0.0..=100.0) },
            top_k: top_k.map_err(note).ok().flatten().filter(|&count| count > 0),
            top_p: number("top_p", 1e-6..=1.0),
            min_p: number("min_p", 0.0..=1.0),
            repetition_penalty: number(repetition_penalty, 0.01..=100.0),
        };
        (defaults, notes.take())
    }
}

/// Weights that were stored rotated have the usual names and shapes, and would give nonsense with no error.
pub(super) fn refuse_rotated_weights<'a>(mut keys: impl Iterator<Item = &'a str>) -> Result<()> {
    match keys.find(|key| key.contains("hadamard")) {
        Some(key) => Err(error!(Unsupported, "the setting {key} marks rotated weights, which are not supported")),
        None => Ok(()),
    }
}

pub(super) fn unsupported(key: &str, value: &Value) -> Error {
    error!(Unsupported, "the setting {key} = {} is not supported", brief(value))
}

pub(super) fn whole(value: &Value) -> Option<usize> {
    let exact = value.as_f64().filter(|number| number.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(number));
    exact.map(|number| number as usize)
}

/// Some GGUF writers store truth values as integers.
pub(super) fn truth(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| whole(value).filter(|&number| number <= 1).map(|number| number == 1))
}

fn brief(value: &Value) -> String {
    shorten(value.to_string(), 100)
}

pub(super) fn shorten(mut text: String, characters: usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(characters) {
        text.replace_range(end.., "...");
    }
    text
}
