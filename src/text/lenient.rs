//! JSON as models write it: with Python's words, single quotes or raw line breaks, and with numbers of any length.

use serde_json::Value;

/// A noncharacter. A string that starts with it stands for the number whose digits follow.
const NUMBER: char = '\u{fdd0}';
/// Stands for the rest of a value that is still being written. It starts with a noncharacter, so no text has it.
pub(super) const REST: &str = "\u{fdd2}rest";
/// The limit on nesting that `serde_json` has. `json5` has none of its own.
const MAX_DEPTH: usize = 128;
/// A float holds this many decimal digits, and its shortest spelling never has more than two beyond them.
const FLOAT_DIGITS: usize = 17;

/// Reads a value in which every number is still as it was written; see [`literal`] and [`settle`].
pub(super) fn parse(text: &str) -> Option<Value> {
    let text = normalize(text)?;
    serde_json::from_str(&text).ok().or_else(|| json5::from_str(&text).ok())
}

/// Reads the start of a value as far as it is certain. The last string in the result ends with [`REST`].
pub(super) fn parse_begun(text: &str) -> Option<Value> {
    let (mut nesting, mut closers, mut last_sign, mut last_comma) = (Nesting::default(), Vec::new(), ' ', None);
    for (at, c) in text.char_indices() {
        let was_in_string = nesting.is_in_string();
        nesting.push(c);
        match c {
            _ if was_in_string || nesting.is_in_string() || c.is_whitespace() => continue,
            '{' => closers.push('}'),
            '[' => closers.push(']'),
            '}' | ']' => drop(closers.pop()),
            ',' => last_comma = Some(at),
            _ => {}
        }
        last_sign = c;
    }
    let awaits_key = closers.last() == Some(&'}') && last_sign != ':';
    let mut closed = match nesting.quote {
        Some(quote) if !awaits_key => format!("{}{REST}{quote}", without_open_escape(text, nesting.is_escaped)),
        None if text.ends_with(',') => format!("{text}\"{REST}\"{}", if awaits_key { ":0" } else { "" }),
        _ => return parse_begun(&text[..=last_comma?]),
    };
    closed.extend(closers.into_iter().rev());
    parse(&closed)
}

/// [`parse`] or [`parse_begun`].
pub(super) type Parse = fn(&str) -> Option<Value>;

fn without_open_escape(text: &str, ends_with_backslash: bool) -> &str {
    let text = &text[..text.len() - usize::from(ends_with_backslash)];
    let lacks_digits = |&at: &usize| text.len() - at < r"\u0000".len() && text[at + 1..].starts_with(['u', 'x']);
    &text[..text.rfind('\\').filter(lacks_digits).unwrap_or(text.len())]
}

/// Follows the strings and brackets of a value as it is written.
#[derive(Clone, Default)]
pub(super) struct Nesting {
    depth: usize,
    /// The quote that opened the current string.
    quote: Option<char>,
    is_escaped: bool,
}

impl Nesting {
    /// Returns whether `c` closes the outermost bracket.
    pub fn push(&mut self, c: char) -> bool {
        let is_escaped = std::mem::take(&mut self.is_escaped);
        match (self.quote, c) {
            (Some(_), _) if is_escaped => {}
            (Some(_), '\\') => self.is_escaped = true,
            (Some(quote), _) => self.quote = Some(quote).filter(|&quote| quote != c),
            (None, '"' | '\'') => self.quote = Some(c),
            (None, '{' | '[') => self.depth += 1,
            (None, '}' | ']') => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            (None, _) => {}
        }
        false
    }

    pub fn is_in_string(&self) -> bool {
        self.quote.is_some()
    }
}

/// The digits of a number from [`parse`].
pub(super) fn literal(value: &Value) -> Option<&str> {
    value.as_str()?.strip_prefix(NUMBER).filter(|digits| is_number(digits))
}

/// The opposite of [`literal`].
pub(super) fn number(digits: &str) -> Value {
    format!("{NUMBER}{digits}").into()
}

fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
        && word.ends_with(|c: char| c.is_ascii_digit())
        && serde_json::from_str::<serde::de::IgnoredAny>(word).is_ok()
}

/// Rewrites what lies between strings, word by word, and escapes the line breaks inside them.
fn normalize(text: &str) -> Option<String> {
    let (mut out, mut rest, mut depth) = (String::with_capacity(text.len()), text, 0_usize);
    let in_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '+' | '.');
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' | '\'' => string_length(rest, first)?,
            _ if in_word(first) => rest.find(|c| !in_word(c)).unwrap_or(rest.len()),
            // A comment, which could hide brackets or quotes from this count.
            '/' if rest.starts_with("//") => rest.find(['\n', '\r']).unwrap_or(rest.len()),
            '/' => rest.strip_prefix("/*")?.find("*/")? + 4,
            _ => first.len_utf8(),
        };
        let word;
        (word, rest) = rest.split_at(length);
        match word {
            "True" | "False" => out += &word.to_lowercase(),
            "None" => out += "null",
            "NaN" | "Infinity" | "-Infinity" | "+Infinity" => return None,
            _ if first == '/' => out.push(' '),
            _ if is_number(word) => out.extend(["\"", NUMBER.encode_utf8(&mut [0; 4]), word, "\""]),
            _ if matches!(first, '"' | '\'') => out += &escaped(word),
            _ => out += word,
        }
        depth = (depth + usize::from(matches!(first, '[' | '{'))).saturating_sub(matches!(first, ']' | '}').into());
        if depth >= MAX_DEPTH {
            return None;
        }
    }
    Some(out)
}

/// As in Python, a backslash that starts no escape stands for itself. `json5` would drop it from `\d+` and `C:\Users`.
fn escaped(string: &str) -> String {
    let (mut out, mut chars) = (String::with_capacity(string.len()), string.chars());
    while let Some(c) = chars.next() {
        let rest = chars.as_str().as_bytes();
        let has_digits =
            |count: usize| rest.get(1..=count).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit));
        let escapes = |next: &u8| {
            b"\"'\\/bfnrt".contains(next) || *next == b'u' && has_digits(4) || *next == b'x' && has_digits(2)
        };
        match c {
            '\\' if rest.first().is_some_and(escapes) => out.extend([c].into_iter().chain(chars.next())),
            '\\' => out += "\\\\",
            '\n' => out += "\\n",
            '\r' => out += "\\r",
            _ => out.push(c),
        }
    }
    out
}

fn string_length(text: &str, quote: char) -> Option<usize> {
    let mut escaped = true;
    let closes = |&(_, c): &(usize, char)| {
        let is_plain = !std::mem::take(&mut escaped);
        escaped = is_plain && c == '\\';
        is_plain && c == quote
    };
    text.char_indices().find(closes).map(|(at, _)| at + 1)
}

/// The number, if a [`Value`] can hold it without changing it.
fn held_exactly(digits: &str) -> Option<Value> {
    // `serde_json` would make a float of the integer -0.
    let value: Value = serde_json::from_str(if digits == "-0" { "0" } else { digits }).ok()?;
    let mantissa = digits.split(['e', 'E']).next()?.replace(['-', '.'], "");
    let is_short = mantissa.trim_matches('0').len() <= FLOAT_DIGITS;
    (!value.is_f64() || digits.contains(['.', 'e', 'E']) && is_short).then_some(value)
}

/// Makes ordinary numbers of those in `value`. One that is too long becomes the string of its digits, and then the
/// JSON text that has it as a number is returned too.
pub(super) fn settle(mut value: Value) -> (Value, Option<String>) {
    let mut text = String::new();
    let is_exact = settle_and_write(&mut value, &mut text);
    (value, (!is_exact).then_some(text))
}

fn settle_and_write(value: &mut Value, text: &mut String) -> bool {
    if let Some(digits) = literal(value) {
        let number = held_exactly(digits);
        // A number is spelled the same with and without a long one after it, so that the text can be streamed.
        *text += &number.as_ref().map_or_else(|| digits.into(), Value::to_string);
        let is_exact = number.is_some();
        *value = number.unwrap_or_else(|| digits.into());
        return is_exact;
    }
    let (brackets, entries): (_, Vec<_>) = match value {
        Value::Array(items) => (['[', ']'], items.iter_mut().map(|item| (String::new(), item)).collect()),
        Value::Object(fields) => {
            (['{', '}'], fields.iter_mut().map(|(key, item)| (format!("{}:", Value::from(&**key)), item)).collect())
        }
        _ => {
            *text += &value.to_string();
            return true;
        }
    };
    let mut is_exact = true;
    text.push(brackets[0]);
    for (index, (key, item)) in entries.into_iter().enumerate() {
        text.extend([if index > 0 { "," } else { "" }, &key]);
        is_exact &= settle_and_write(item, text);
    }
    text.push(brackets[1]);
    is_exact
}
