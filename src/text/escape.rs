//! Keeps the names of special tokens in a chat's own text from being read as those tokens.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use serde_json::Value;

use super::vocabulary::BREAK;
use super::{Chat, Role};

/// The names of the tokens that a template builds its turns from.
pub(super) struct Markers {
    all: Names,
    /// The markers that a reply's text leaves out. The others are the assistant's own markup.
    hidden: Names,
    /// All markers again, for system messages.
    in_system: Names,
}

impl Markers {
    /// Takes each name with whether it is hidden. `has_switches` says that the template deletes words such as `/think`
    /// from a system message, which could join the two halves of a name.
    pub fn new(markers: &[(&str, bool)], has_switches: bool) -> Self {
        let all = || Names::new(markers.iter().map(|&(name, _)| name));
        Self {
            all: all(),
            hidden: Names::new(markers.iter().filter_map(|&(name, is_hidden)| is_hidden.then_some(name))),
            in_system: Names { has_switches, ..all() },
        }
    }

    /// Puts a [`BREAK`] into each marker in `chat`, and returns whether there was one. Other chats stay as they are.
    pub fn escape(&self, chat: &mut Chat) -> bool {
        let mut has_marker = false;
        self.visit(chat, &mut |text, names| has_marker = has_marker || names.starts(text).next().is_some());
        if has_marker {
            self.visit(chat, &mut |text, names| *text = names.broken(text));
        }
        has_marker
    }

    /// `text` with a [`BREAK`] in each marker.
    pub fn escape_text(&self, text: &str) -> String {
        self.all.broken(text)
    }

    /// Takes a character that is to have a meaning of its own out of all text in `chat`.
    pub fn reserve(&self, reserved: char, chat: &mut Chat) {
        self.visit(chat, &mut |text, _| *text = text.replace(reserved, "\u{fffd}"));
    }

    fn visit(&self, chat: &mut Chat, each: &mut dyn FnMut(&mut String, &Names)) {
        let Self { all, hidden, in_system } = self;
        for message in &mut chat.messages {
            let names = match message.role {
                Role::Assistant => hidden,
                Role::System => in_system,
                _ => all,
            };
            message.reasoning.iter_mut().chain([&mut message.content]).for_each(|text| each(text, names));
            message.tool_call_id.iter_mut().for_each(|id| each(id, all));
            for call in &mut message.tool_calls {
                call.id.iter_mut().chain([&mut call.name]).for_each(|text| each(text, all));
                visit_strings(&mut call.arguments, &mut |text| each(text, all));
            }
        }
        for value in chat.tools.iter_mut().chain(chat.template_args.values_mut()) {
            visit_strings(value, &mut |text| each(text, all));
        }
    }
}

fn visit_strings(value: &mut Value, each: &mut dyn FnMut(&mut String)) {
    match value {
        Value::String(text) => each(text),
        Value::Array(items) => items.iter_mut().for_each(|item| visit_strings(item, each)),
        Value::Object(fields) => {
            for (mut key, mut item) in std::mem::take(fields) {
                each(&mut key);
                visit_strings(&mut item, each);
                fields.insert(key, item);
            }
        }
        _ => {}
    }
}

struct Names {
    sorted: BTreeSet<String>,
    first_chars: BTreeSet<char>,
    /// Whether the start of a name counts if a slash follows it.
    has_switches: bool,
}

impl Names {
    fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let sorted: BTreeSet<String> = names.map(String::from).collect();
        Self {
            first_chars: sorted.iter().filter_map(|name| name.chars().next()).collect(),
            sorted,
            has_switches: false,
        }
    }

    /// Where the first character of each name in `text` ends. Templates trim texts and join them, so a name that is
    /// only begun at the end counts too.
    fn starts<'a>(&'a self, text: &'a str) -> impl Iterator<Item = usize> {
        let end = text.trim_end().len();
        let starts_name = move |&(at, c): &(usize, char)| self.first_chars.contains(&c) && self.opens(&text[at..end]);
        text[..end].char_indices().filter(starts_name).map(|(at, c)| at + c.len_utf8())
    }

    /// Whether `text` starts with a name, or is the start of one.
    fn opens(&self, text: &str) -> bool {
        for prefix in text.char_indices().map(|(at, c)| &text[..at + c.len_utf8()]) {
            match self.sorted.range::<str, _>((Included(prefix), Unbounded)).next() {
                Some(name) if name == prefix => break,
                Some(name)
                    if name.starts_with(prefix) && self.has_switches && text[prefix.len()..].starts_with('/') =>
                {
                    break;
                }
                Some(name) if name.starts_with(prefix) => {}
                _ => return false,
            }
        }
        true
    }

    fn broken(&self, text: &str) -> String {
        let text = text.replace(BREAK, "\u{fffd}");
        let (mut broken, mut copied) = (String::with_capacity(text.len()), 0);
        for at in self.starts(&text) {
            broken += &text[copied..at];
            broken.push(BREAK);
            copied = at;
        }
        broken + &text[copied..]
    }
}
